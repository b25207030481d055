//! What a recording sets up in KVM: the MSR filter, the debug registers and each vCPU's tracer.
//! All of it is changed with the vCPUs paused.

use super::exits::VcpuTracer;
use super::sources::{SharedSteps, VmExits};
use super::vcpu_threads::Paused;
use crate::backend::BackendError;
use crate::backend::attach::{OwnExits, host_traces_exits};
use crate::backend::error::KvmLimit;
use crate::capture::{EventClass, Recorder};
use crate::trace::{GuestText, Notice, TRACER_EXITS};
use crate::util::LogError;
use crate::vmm::Vm;
use crate::x86::VirtAddr;
use crate::x86::bits::MSR_LSTAR;
use std::sync::Arc;

pub struct Recording {
    pub recorder: Arc<Recorder>,
}

impl Recording {
    /// Begins before the guest's first instruction, or at any later time.
    pub fn start(
        recorder: Recorder,
        vm: &Vm,
        paused: &mut Paused<'_>,
    ) -> Result<Self, BackendError> {
        let mut recording = Self { recorder: Arc::new(recorder) };
        match recording.attach(vm, paused) {
            Ok(()) => Ok(recording),
            Err(error) => {
                recording.stop(paused).log_error("undo a recording that did not start");
                Err(error)
            }
        }
    }

    fn attach(&mut self, vm: &Vm, paused: &mut Paused<'_>) -> Result<(), BackendError> {
        let msrs = self.recorder.watched_msrs();
        if !msrs.is_empty() {
            vm.trap_msr_writes(&msrs)?;
        }
        let first = &mut paused.slots[0].vcpu;
        if let Some(entry @ 1..) = first.read_msr(MSR_LSTAR)? {
            self.recorder.find_running_kernel(&first.state(), VirtAddr(entry))?;
        }
        self.apply_changes(paused)?;
        if let Some(recorder) = Arc::get_mut(&mut self.recorder) {
            recorder.restart_clock();
        }
        let steps = SharedSteps::default();
        let vcpus = paused.slots.len();
        let mut vm_exits = self.watch_exits(paused)?.into_iter();
        for (thread, slot) in paused.thread_ids().into_iter().zip(&mut paused.slots) {
            slot.tracer = Some(VcpuTracer::new(
                &self.recorder,
                &steps,
                &mut slot.vcpu,
                thread,
                vcpus,
                vm_exits.next(),
            )?);
        }
        Ok(())
    }

    /// The source of each vCPU's VM exits, if those are recorded.
    fn watch_exits(&self, paused: &Paused<'_>) -> Result<Vec<VmExits>, BackendError> {
        if !self.recorder.config.wants(EventClass::VmExit) {
            return Ok(Vec::new());
        }
        if !host_traces_exits() {
            return Err(BackendError::Unsuitable(KvmLimit::Exits));
        }
        let threads: Vec<_> = paused.thread_ids().iter().map(|thread| thread.0 as u32).collect();
        let (events, rings) = OwnExits::start(&threads)?;
        let events = Arc::new(events);
        Ok(rings
            .into_iter()
            .map(|ring| VmExits::new(ring, events.clone(), &self.recorder))
            .collect())
    }

    /// Makes the changes to probes that vCPUs have asked for.
    pub fn apply_changes(&mut self, paused: &mut Paused<'_>) -> Result<(), BackendError> {
        self.recorder.apply_changes(&paused.registers())?;
        let probes = self.recorder.breakpoints();
        for slot in &mut paused.slots {
            let slot = &mut **slot;
            slot.traps.set_probes(&mut slot.vcpu, probes)?;
        }
        Ok(())
    }

    /// Takes the probes out and ends the trace, even if a part of that fails.
    pub fn stop(mut self, paused: &mut Paused<'_>) -> Result<(), BackendError> {
        let (mut finished, mut exits) = (Ok(()), 0);
        for slot in &mut paused.slots {
            if let Some(tracer) = slot.tracer.take() {
                exits += tracer.exits;
                finished = finished.and(tracer.finish(&mut slot.vcpu));
            }
        }
        let value = GuestText::from(&exits.to_string());
        self.recorder.notice(Notice::Fact { name: TRACER_EXITS.into(), value });
        self.recorder.finish();
        self.apply_changes(paused)?;
        Ok(finished?)
    }
}
