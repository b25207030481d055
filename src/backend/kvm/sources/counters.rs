//! Perf events as an event source: a sample at each overflow, and each task's counts at a switch.

use super::perf::{Counter, CounterError};
use super::{SourceError, VcpuSource, VcpuStop};
use crate::capture::SamplingConfig;
use crate::trace::{Kind, Source, TaskId, Trigger};
use crate::vmm::Exit;
use crate::vmm::signals::{ThreadId, Wake};

/// Counts are also written this often, so that a task that never yields shows in a cut trace.
const REPORT_EVERY_NS: u64 = 500_000_000;

#[derive(Default)]
pub struct Counters {
    /// Each with its index among the trace's events.
    counters: Vec<(u16, Counter)>,
    reported_ns: u64,
    /// The task that has run since the last switch. Without a probe on switches none is known.
    running_task: Option<TaskId>,
    /// Where the guest goes on after the last exit, if that was a probe's.
    resume_ip: Option<u64>,
}

impl Counters {
    /// The counters of the vCPU that `thread` runs; none if no perf event is asked for.
    pub fn start(config: &SamplingConfig, thread: ThreadId) -> Result<Option<Self>, CounterError> {
        let mut counters = Vec::new();
        for (index, spec, rate) in &config.counters {
            counters.push((*index, Counter::start(spec, *rate, thread)?));
        }
        Ok((!counters.is_empty()).then(|| Self { counters, ..Self::default() }))
    }

    fn report(
        &mut self,
        stop: &mut VcpuStop<'_>,
        task: Option<TaskId>,
    ) -> Result<(), CounterError> {
        let counts =
            self.counters.iter_mut().map(|(index, counter)| Ok((*index, counter.take_count()?)));
        let counts = counts.collect::<Result<_, _>>()?;
        self.reported_ns = stop.cx.time_ns;
        stop.cx.describe(Kind::Counts { task, counts });
        Ok(())
    }
}

impl VcpuSource for Counters {
    fn on_exit(&mut self, stop: &mut VcpuStop<'_>, exit: &Exit) -> Result<(), SourceError> {
        let signalled = matches!(exit, Exit::Interrupted(wakes) if wakes.contains(Wake::Counter));
        let resume_ip =
            std::mem::replace(&mut self.resume_ip, stop.emulated.map(|_| stop.cx.cpu.rip));
        for (index, counter) in &mut self.counters {
            let Some(overflows) = counter.take_overflows() else { continue };
            // A hardware counter counts only in the guest, so each overflow is the guest's. A clock
            // runs on while we hold the vCPU, and a tick that did not stop the guest is ours.
            let period = match counter.spec.is_clock() {
                false => overflows.all,
                true if !signalled || resume_ip == Some(stop.cx.cpu.rip) => continue,
                true if !counter.spec.covers(stop.cx.cpu.in_user_mode()) => continue,
                true => overflows.last,
            };
            if stop.cx.is_selected() && !stop.in_stub {
                let sample = stop.sample(Trigger::Event(*index), period, false);
                stop.cx.emit(Source::Sample, Kind::Sample(sample));
            }
        }
        match stop.cx.switched_from {
            Some(prev) => {
                self.report(stop, prev)?;
                self.running_task = stop.cx.task();
            }
            None if stop.cx.time_ns - self.reported_ns > REPORT_EVERY_NS => {
                self.report(stop, self.running_task)?
            }
            None => {}
        }
        Ok(())
    }

    fn finish(&mut self, stop: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        Ok(self.report(stop, self.running_task)?)
    }
}
