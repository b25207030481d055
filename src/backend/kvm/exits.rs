//! What a vCPU's thread does at each exit while it is being recorded.

use super::side_memory::tsc_offset;
use super::sources::{self, SampleTimer, SharedSteps, SourceError, VcpuSource, VcpuStop, VmExits};
use crate::capture::{EventClass, Next, OsConfig, ProbeChange, Recorder, VcpuTraceState, events};
use crate::probe::{self, Hook, Mechanism, Probe};
use crate::trace::{CrashKind, GuestText, Kind, Source, Trigger};
use crate::vmm::signals::{ThreadId, Wake};
use crate::vmm::{Exit, Halt, Vcpu};
use crate::x86::{PhysMemory, VirtAddr};
use std::{sync::Arc, time::Duration, time::Instant};

/// Without samples, a vCPU is still stopped this often for its VM exits to be read.
const EXITS_PERIOD: Duration = Duration::from_millis(20);

const OUT_BYTES: u64 = 2;
/// How often the guest's TSC, which it can set, is compared with the host's.
const TSC_PERIOD: Duration = Duration::from_millis(250);

pub struct VcpuTracer {
    pub recorder: Arc<Recorder>,
    /// Those that the guest would not have taken without the recording.
    pub exits: u64,
    /// None without inline probes.
    tsc_due: Option<Instant>,
    state: VcpuTraceState,
    handler: ExitHandler,
    _timer: Option<SampleTimer>,
}

struct ExitHandler {
    period_ns: u64,
    sources: Vec<Box<dyn VcpuSource>>,
    /// Where the guest goes on after the last exit, if that was a probe's.
    resume_ip: Option<u64>,
}

impl VcpuTracer {
    /// For the paused `vcpu`, which `thread` runs, and which is one of `vcpus`.
    pub fn new(
        recorder: &Arc<Recorder>,
        steps: &SharedSteps,
        vcpu: &mut Vcpu,
        thread: ThreadId,
        vcpus: usize,
        vm_exits: Option<VmExits>,
    ) -> Result<Self, SourceError> {
        let config = &recorder.config;
        let period = Duration::from_secs(1).checked_div(config.sample_hz);
        let stop_period = period.or(config.wants(EventClass::VmExit).then_some(EXITS_PERIOD));
        let timer = stop_period.map(|period| SampleTimer::start(thread, period, vcpus));
        vcpu.choose_registers(config.sampling.intr_regs)?;
        let is_linux = matches!(recorder.os, OsConfig::Linux(_));
        let mut tracer = Self {
            _timer: timer.transpose().map_err(SourceError::Timer)?,
            recorder: recorder.clone(),
            exits: 0,
            tsc_due: (config.wants_inline() && is_linux).then(Instant::now),
            state: VcpuTraceState::new(vcpu.index(), config),
            handler: ExitHandler {
                period_ns: period.map_or(0, |period| period.as_nanos() as u64),
                sources: sources::start(recorder, steps, vcpu, thread, vcpus)?,
                resume_ip: None,
            },
        };
        if let Some(vm_exits) = vm_exits {
            tracer.handler.sources.push(Box::new(vm_exits));
        }
        tracer.at_stop(vcpu, |handler, stop| {
            let started = stop.vcpu.is_started();
            events::on_start(&mut stop.cx, started);
            for source in handler.sources.iter_mut().filter(|_| started) {
                source.begin(stop)?;
            }
            Ok(())
        })?;
        Ok(tracer)
    }

    /// Records what there is to see at this exit.
    pub fn on_exit(&mut self, vcpu: &mut Vcpu, exit: &Exit) -> Result<Next, SourceError> {
        if !vcpu.is_started() {
            return Ok(Next::default());
        }
        if let Some(due) = self.tsc_due.as_mut().filter(|due| Instant::now() >= **due)
            && let Some((offset, error)) = tsc_offset(vcpu)
        {
            *due = Instant::now() + TSC_PERIOD;
            self.recorder.compare_tsc(vcpu.index(), offset, error);
        }
        let host = self.recorder.host;
        let mut is_ours = false;
        let next = self.at_stop(vcpu, |handler, stop| {
            handler.on_exit(stop, exit)?;
            let exit_ns = match exit {
                Exit::Debug { .. } => host.debug_register_ns.or(host.patch_ns),
                Exit::Interrupted(_) | Exit::MsrWrite { .. } => host.patch_ns,
                // An exit for a device is the guest's own cost.
                _ => host.patch_ns.filter(|_| !stop.hits.is_empty()),
            };
            stop.cx.state.tracer_ns += exit_ns.unwrap_or(0);
            is_ours = match exit {
                Exit::Interrupted(wakes) => {
                    wakes.contains(Wake::Timer) || wakes.contains(Wake::Counter)
                }
                _ => exit_ns.is_some(),
            };
            Ok(())
        });
        self.exits += u64::from(is_ours);
        next
    }

    pub fn on_console_crash(
        &mut self,
        vcpu: &mut Vcpu,
        kind: CrashKind,
        message: GuestText,
    ) -> Result<Next, SourceError> {
        self.at_stop(vcpu, |handler, stop| {
            handler.flush(stop)?;
            events::on_console_crash(&mut stop.cx, kind, message);
            Ok(())
        })
    }

    /// We have kept the vCPU from running since `then`.
    pub fn paused_since(&mut self, then: Instant) {
        let ns = (then.elapsed().as_nanos() as u64).min(self.recorder.now_ns());
        self.recorder.charge(&mut self.state, ns);
    }

    /// The recording ends. `vcpu` is paused.
    pub fn finish(mut self, vcpu: &mut Vcpu) -> Result<(), SourceError> {
        self.at_stop(vcpu, |handler, stop| {
            for source in &mut handler.sources {
                source.finish(stop)?;
            }
            Ok(())
        })?;
        Ok(())
    }

    fn at_stop(
        &mut self,
        vcpu: &mut Vcpu,
        work: impl FnOnce(&mut ExitHandler, &mut VcpuStop<'_>) -> Result<(), SourceError>,
    ) -> Result<Next, SourceError> {
        for source in &mut self.handler.sources {
            source.before_stop(&self.recorder, &mut self.state);
        }
        self.recorder.at_stop(&mut self.state, vcpu.state(), vcpu.is_started(), |cx, os| {
            let in_stub = cx.memory.probed_place(cx.cpu.rip).is_some();
            let mut stop = VcpuStop { cx, vcpu, os, hits: <_>::default(), emulated: None, in_stub };
            work(&mut self.handler, &mut stop)
        })
    }
}

impl ExitHandler {
    fn on_exit(&mut self, stop: &mut VcpuStop<'_>, exit: &Exit) -> Result<(), SourceError> {
        let probe = match exit {
            Exit::UnclaimedOut { port: probe::PORT } if stop.in_stub => {
                stop.cx.probes.at_trap(Mechanism::Inline, &stop.cx.cpu)
            }
            Exit::UnclaimedOut { port: probe::PORT } => {
                stop.cx.probes.at_trap(Mechanism::Patch, &stop.cx.cpu)
            }
            Exit::Debug { .. } => stop.cx.probes.at_trap(Mechanism::DebugRegister, &stop.cx.cpu),
            _ => None,
        };
        let resume_ip = self.resume_ip.take();
        events::compare_registers(&mut stop.cx, probe.is_some());
        if let Some(probe) = probe {
            self.on_probe(stop, probe)?;
        }
        match *exit {
            // The stub's time is ours. That of an exit from it has been counted already.
            Exit::Interrupted(wakes) if stop.in_stub && wakes.contains(Wake::Timer) => {
                let is_at_exit = |out: u64| stop.cx.cpu.rip.wrapping_sub(out) <= OUT_BYTES;
                let ns = if resume_ip.is_some_and(is_at_exit) { 0 } else { self.period_ns };
                stop.cx.state.tracer_ns += ns;
            }
            // A tick that finds the guest where we let it go fell due in our own time.
            Exit::Interrupted(wakes)
                if wakes.contains(Wake::Timer)
                    && self.period_ns > 0
                    && resume_ip != Some(stop.cx.cpu.rip)
                    && stop.cx.is_selected()
                    && !is_halted_without_task(stop) =>
            {
                let sample = stop.sample(Trigger::Timer, self.period_ns, false);
                stop.cx.emit(Source::Sample, Kind::Sample(sample));
            }
            Exit::Console { byte, .. } => stop.cx.queue.console(byte),
            Exit::MsrWrite { msr, old, new } => {
                events::on_msr_write(&mut stop.cx, stop.os, msr, old, new)
            }
            Exit::Halt(Halt::TripleFault) => crash(stop, CrashKind::TripleFault, "triple fault"),
            Exit::Halt(Halt::Unrunnable(ref reason)) => crash(stop, CrashKind::Unrunnable, reason),
            _ => {}
        }
        for source in &mut self.sources {
            source.on_exit(stop, exit)?;
        }
        Ok(())
    }

    /// Delivers the probe's hits, and carries out the instruction that it displaced.
    fn on_probe(&mut self, stop: &mut VcpuStop<'_>, probe: &Probe) -> Result<(), SourceError> {
        let site = probe.bytes().start;
        let trap_ip = std::mem::replace(&mut stop.cx.cpu.rip, site);
        stop.cx.mechanism = if stop.in_stub { Mechanism::Inline } else { probe.mechanism };
        stop.hits.extend(probe.hits(&stop.cx.cpu, stop.cx.memory));
        if stop.hits.iter().any(|hit| matches!(hit.hook, Hook::Panic | Hook::Vpanic | Hook::Oops)) {
            self.flush(stop)?;
        }
        for hit in &stop.hits {
            events::on_hit(&mut stop.cx, stop.os, stop.vcpu, hit);
        }
        // A stub goes on to the displaced instructions itself.
        if stop.in_stub {
            self.resume_ip = Some(trap_ip);
            return Ok(());
        }
        if probe.emulate(&mut stop.cx.cpu, stop.cx.memory).is_ok() {
            stop.emulated = Some(site);
            self.resume_ip = Some(stop.cx.cpu.rip);
            // A `ret` or a jump can lead to itself. KVM would take that for an unfinished `out`.
            if stop.cx.cpu.rip == site {
                stop.vcpu.complete_io()?;
            }
        } else {
            // The guest has to take this fault itself, so it gets its instruction back.
            let reason = "the probed instruction faulted, or accessed a device";
            stop.cx.changes.push(ProbeChange::GiveUp(site..site + 1, reason));
            stop.vcpu.complete_io()?;
        }
        stop.vcpu.set_general(&stop.cx.cpu);
        Ok(())
    }

    fn flush(&mut self, stop: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        for source in &mut self.sources {
            source.flush(stop)?;
        }
        Ok(())
    }
}

fn crash(stop: &mut VcpuStop<'_>, kind: CrashKind, message: &str) {
    let cpu = stop.cx.cpu.clone();
    stop.os.record_crash(&mut stop.cx, Source::Vmm, kind, message.into(), &cpu);
}

/// A kernel that has no idle task for us to see is idle where it waits behind a `hlt`.
fn is_halted_without_task(stop: &VcpuStop<'_>) -> bool {
    const HLT: u8 = 0xf4;
    let cx = &stop.cx;
    let before = VirtAddr(cx.cpu.ip().0.wrapping_sub(1));
    let mut byte = [0];
    cx.running.is_none()
        && !cx.cpu.in_user_mode()
        && cx.cpu.page_table().read(cx.memory, before, &mut byte).is_ok()
        && byte == [HLT]
        && stop.vcpu.is_halted()
}
