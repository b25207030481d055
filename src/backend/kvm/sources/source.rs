//! What an event source with state of its own on each vCPU is given, and how it can fail.

use super::perf::CounterError;
use super::pt::PtError;
use crate::capture::{Context, GuestOs, Recorder, VcpuTraceState, sample};
use crate::probe::{Hit, Hook};
use crate::trace::{Sample, Trigger};
use crate::vmm::{Exit, NotOffered, Vcpu, VmError};
use smallvec::SmallVec;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Vm(#[from] VmError),
    #[error(transparent)]
    Pt(#[from] PtError),
    #[error("cannot start the sampling timer: {0}")]
    Timer(std::io::Error),
    #[error(transparent)]
    Counter(#[from] CounterError),
    #[error(transparent)]
    Registers(#[from] NotOffered),
}

/// A KVM vCPU at an exit.
pub struct VcpuStop<'a> {
    pub cx: Context<'a>,
    pub vcpu: &'a mut Vcpu,
    pub os: &'a mut dyn GuestOs,
    /// Those of the probe that made this exit.
    pub hits: SmallVec<[Hit; 1]>,
    /// The address of the probed instruction that we carried out at this exit.
    pub emulated: Option<u64>,
    /// Whether the vCPU stands in the stub of an inline probe.
    pub in_stub: bool,
}

impl VcpuStop<'_> {
    pub fn has_hit(&self, hook: Hook) -> bool {
        self.hits.iter().any(|hit| hit.hook == hook)
    }

    pub fn sample(&mut self, trigger: Trigger, period: u64, precise: bool) -> Sample {
        sample::take(&mut self.cx, self.os, self.vcpu, trigger, period, precise)
    }
}

/// It sees each exit after the probes have.
pub trait VcpuSource: Send {
    /// Records what happened before the stop that is about to be recorded.
    fn before_stop(&mut self, _: &Recorder, _: &mut VcpuTraceState) {}

    /// The recording begins.
    fn begin(&mut self, _: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        Ok(())
    }

    fn on_exit(&mut self, stop: &mut VcpuStop<'_>, exit: &Exit) -> Result<(), SourceError>;

    /// Emits what has been held back: a crash is about to freeze the flight record.
    fn flush(&mut self, _: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        Ok(())
    }

    /// The recording ends.
    fn finish(&mut self, stop: &mut VcpuStop<'_>) -> Result<(), SourceError>;
}
