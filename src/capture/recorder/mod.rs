//! One recording: what its vCPUs share, and what each of their stops does with it.
//! One lock gives events their order; a vCPU holds it for well under the cost of its exit.

mod changes;

use super::inline_probes::{self, InlineProbes};
use super::known_files::KnownFiles;
use super::open_calls::OpenCalls;
use super::os::{LinuxOs, ProfiledOs, UnknownOs};
use super::queue::EventQueue;
use super::{
    CaptureConfig, Context, EventClass, GuestOs, OsConfig, ProbeChange, TaskFilter, VcpuTraceState,
    arming,
};
use crate::guest::linux::Kernel;
use crate::probe::inline::{SideMemory, Tsc};
use crate::probe::{Hook, Mechanism, Mechanisms, ProbePolicy, ProbeTable};
use crate::target::PatchedMemory;
use crate::trace::{Event, GuestText, Kind, Notice};
use crate::util::{did_you_mean, lock};
use crate::x86::bits::{MSR_EFER, MSR_LSTAR};
use crate::x86::{CpuState, VirtAddr};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

const ALL_CODE: Range<u64> = 0..u64::MAX;

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error(
        "--probes {0} does not work on this host (`guestscope doctor` says what does); use --probes auto"
    )]
    Mechanism(&'static str),
    #[error(
        "single steps do not work on this host, and -e step and --pt soft need them; use --host emulated"
    )]
    CannotStep,
    #[error("cannot record probe:{0}: the kernel's symbols have no function {0}{1}")]
    NoFunction(String, String),
    #[error("--off-cpu needs a Linux guest")]
    OffCpu,
    #[error("cannot record {event}: {reason}")]
    Refused { event: String, reason: String },
}

/// What a vCPU's thread has to do after a stop. Each holds whatever the others are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Next {
    /// Have all vCPUs paused for [`Recorder::apply_changes`].
    pub probe_changes: bool,
    /// Wait while [`Recorder::is_backed_up`].
    pub wait: bool,
    /// The kernel panics: see [`Recorder::panic`].
    pub panic: bool,
}

struct Shared {
    queue: EventQueue,
    os: Box<dyn GuestOs>,
    probes: ProbeTable,
    changes: Vec<ProbeChange>,
    panic: Option<GuestText>,
    files: KnownFiles,
    /// Whether the kernel was running already when the recording began.
    joined_late: bool,
    ended_kernels: u32,
    /// The `probe:SYMBOL` events, by index, whose function has not been found yet.
    unplaced: Vec<u16>,
    calls: OpenCalls,
    unmatched: TaskFilter,
    inline: Option<InlineProbes>,
}

impl Shared {
    /// The vCPU's next event carries our time, and that may be the record of a stub.
    fn charge(&mut self, state: &mut VcpuTraceState, ns: u64) {
        state.tracer_ns += ns;
        if let Some(waiting) = self.inline.as_mut().and_then(|inline| inline.tracer_ns(state.vcpu))
        {
            *waiting += std::mem::take(&mut state.tracer_ns);
        }
    }

    /// Queues the last records of the stubs, and switches those off.
    fn end_rings(&mut self, now_ns: u64) {
        if let Some(inline) = &mut self.inline {
            inline.drain(&mut self.queue, now_ns, || now_ns);
            inline.rings = None;
        }
    }
}

pub struct Recorder {
    pub config: CaptureConfig,
    pub os: OsConfig,
    pub host: Mechanisms,
    pub memory: Arc<PatchedMemory>,
    start: Instant,
    shared: Mutex<Shared>,
}

impl Recorder {
    /// All vCPUs must be paused.
    pub fn start(
        config: CaptureConfig,
        os: OsConfig,
        host: Mechanisms,
        memory: Arc<PatchedMemory>,
    ) -> Result<Self, CaptureError> {
        if config.probes == ProbePolicy::Patch && host.patch_ns.is_none() {
            return Err(CaptureError::Mechanism("patch"));
        }
        if config.probes == ProbePolicy::Inline && host.patch_ns.is_none() {
            return Err(CaptureError::Mechanism("inline"));
        }
        if config.probes == ProbePolicy::DebugRegs && host.debug_register_ns.is_none() {
            return Err(CaptureError::Mechanism("debug-regs"));
        }
        if (config.steps_for_pt() || config.sampling.step.is_some()) && !host.steps_kernel {
            return Err(CaptureError::CannotStep);
        }
        let shared = Shared {
            queue: EventQueue::default(),
            os: Box::new(UnknownOs),
            probes: ProbeTable::new(config.probes, host),
            changes: Vec::new(),
            panic: None,
            files: KnownFiles::new(&config.sampling.known_files),
            joined_late: false,
            ended_kernels: 0,
            unplaced: config.probed_functions().map(|(index, _)| index).collect(),
            calls: OpenCalls::default(),
            unmatched: config.filter.clone(),
            inline: None,
        };
        let recorder =
            Self { config, os, host, memory, start: Instant::now(), shared: Mutex::new(shared) };
        if let OsConfig::Profiled(profile) = &recorder.os {
            if recorder.config.wants(EventClass::Wakeup) || recorder.config.wants(EventClass::Sleep)
            {
                return Err(CaptureError::OffCpu);
            }
            for (_, name) in recorder.config.probed_functions() {
                if profile.functions_matching(name).next().is_none() {
                    let names = profile.functions_matching("*").map(|it| it.name.as_str());
                    return Err(CaptureError::NoFunction(name.into(), did_you_mean(name, names)));
                }
            }
            let shared = &mut *lock(&recorder.shared);
            if let Some(name) = &profile.name {
                shared.queue.fact("kernel", name);
            }
            recorder.probe_kernel(shared, Box::new(ProfiledOs::new((**profile).clone())))?;
        }
        Ok(recorder)
    }

    /// Lets probes be inline, or says why the guest has no side memory.
    pub fn offer_side_memory(&self, offer: Result<(Arc<SideMemory>, Tsc), &str>) {
        let shared = &mut *lock(&self.shared);
        match offer {
            Ok((side, tsc)) => shared.inline = Some(InlineProbes::new(side, tsc, self.host)),
            Err(reason) if self.config.probes == ProbePolicy::Inline => {
                shared.queue.notice(inline_probes::none_inline(&reason));
            }
            Err(_) => {}
        }
    }

    /// The TSC of `vcpu` has been found to be this far from the host's, give or take `error`.
    pub fn compare_tsc(&self, vcpu: u16, offset: u64, error: u64) {
        let Shared { inline, queue, .. } = &mut *lock(&self.shared);
        if let Some(inline) = inline {
            inline.compare_tsc(vcpu, offset, error, queue);
        }
    }

    /// The MSRs whose writes the back end has to report.
    pub fn watched_msrs(&self) -> Vec<u32> {
        match self.os {
            _ if self.config.wants(EventClass::Msr) => vec![MSR_LSTAR, MSR_EFER],
            // Exits compare EFER, and stubs cannot.
            OsConfig::Linux(_) if self.config.wants_inline() => vec![MSR_LSTAR, MSR_EFER],
            OsConfig::Linux(_) => vec![MSR_LSTAR],
            OsConfig::Profiled(_) => Vec::new(),
        }
    }

    /// For a guest that has set its system-call `entry` before the recording began.
    pub fn find_running_kernel(&self, cpu: &CpuState, entry: VirtAddr) -> Result<(), CaptureError> {
        let shared = &mut *lock(&self.shared);
        shared.joined_late = true;
        self.find_linux(shared, cpu, entry)
    }

    /// Leaves the time that it took to get ready out of the trace. No event may have a time yet.
    pub fn restart_clock(&mut self) {
        self.start = Instant::now();
    }

    /// The time on the trace's clock.
    pub fn now_ns(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    /// Has `work` record what there is to see on a vCPU that stands with the registers `cpu`.
    /// One that the guest has not `started` runs no task.
    pub fn at_stop<E>(
        &self,
        state: &mut VcpuTraceState,
        cpu: CpuState,
        started: bool,
        work: impl FnOnce(Context<'_>, &mut dyn GuestOs) -> Result<(), E>,
    ) -> Result<Next, E> {
        let began_ns = self.now_ns();
        let shared = &mut *lock(&self.shared);
        // All that the stubs have recorded comes first, or this stop would change what it means.
        if let Some(inline) = &mut shared.inline {
            inline.drain(&mut shared.queue, began_ns, || self.now_ns());
            state.tracer_ns += inline.tracer_ns(state.vcpu).map_or(0, std::mem::take);
        }
        let registers = [cpu.cr0, cpu.cr4, cpu.efer];
        let (outcome, next) = self.at_time(shared, state, began_ns, cpu, started, work);
        if let Some(rings) = shared.inline.as_mut().and_then(|inline| inline.rings.as_mut()) {
            shared.os.update_stubs(state);
            rings.watch(state.vcpu, state.registers.expected(registers, state.wants_cr));
        }
        shared.charge(state, self.now_ns() - began_ns);
        outcome.map(|()| next)
    }

    /// We have kept the vCPU from running for `ns`.
    pub fn charge(&self, state: &mut VcpuTraceState, ns: u64) {
        lock(&self.shared).charge(state, ns);
    }

    /// Has `work` record what happened at `time_ns` on a vCPU that was not stopped for it.
    /// The context has no registers, and no task until `work` gives it one.
    pub fn in_past<T>(
        &self,
        state: &mut VcpuTraceState,
        time_ns: u64,
        work: impl FnOnce(&mut Context<'_>, &mut dyn GuestOs) -> T,
    ) -> T {
        let (shared, cpu) = (&mut *lock(&self.shared), CpuState::default());
        self.at_time(shared, state, time_ns, cpu, false, |mut cx, os| work(&mut cx, os)).0
    }

    /// Names what runs by `kernel`, and places no probe in it.
    pub fn use_kernel(&self, kernel: Kernel) {
        let shared = &mut *lock(&self.shared);
        shared.os = Box::new(LinuxOs::new(kernel, &self.memory, &mut shared.queue));
    }

    pub fn notice(&self, notice: Notice) {
        lock(&self.shared).queue.notice(notice);
    }

    fn at_time<T>(
        &self,
        shared: &mut Shared,
        state: &mut VcpuTraceState,
        began_ns: u64,
        cpu: CpuState,
        started: bool,
        work: impl FnOnce(Context<'_>, &mut dyn GuestOs) -> T,
    ) -> (T, Next) {
        let Shared {
            queue,
            os,
            probes,
            changes,
            panic,
            files,
            ended_kernels,
            calls,
            unmatched,
            ..
        } = shared;
        if state.ended_kernels != *ended_kernels {
            state.ended_kernels = *ended_kernels;
            state.switched_to = None;
            state.registers.offline = false;
        }
        let had_panicked = panic.is_some();
        let mut cx = Context {
            vcpu: state.vcpu,
            root: os.root(&cpu),
            time_ns: queue.advance(began_ns),
            mechanism: Mechanism::Patch,
            cpu,
            memory: &self.memory,
            config: &self.config,
            probes,
            changes,
            queue,
            state,
            running: None,
            switched_from: None,
            panic,
            files,
            calls,
            unmatched,
        };
        if started {
            cx.running = os.identify(&mut cx);
            cx.state.switched_to = cx.state.switched_to.or(cx.running);
        }
        let outcome = work(cx, &mut **os);
        let next = Next {
            probe_changes: !changes.is_empty(),
            wait: queue.is_backed_up(),
            panic: !had_panicked && panic.is_some(),
        };
        (outcome, next)
    }

    /// The sites that need a debug register on every vCPU.
    pub fn breakpoints(&self) -> [Option<u64>; 4] {
        lock(&self.shared).probes.breakpoints
    }

    /// Looks for probes that the guest has overwritten. The vCPUs may be running.
    pub fn check_probes(&self) {
        let shared = &mut *lock(&self.shared);
        for spec in shared.probes.newly_overwritten(&self.memory) {
            if !shared.os.boot_code().contains(&spec.function.0) {
                shared.queue.notice(arming::loss_notice(&spec, "the guest overwrote it"));
            }
        }
    }

    /// The events since the last call.
    pub fn take_events(&self) -> Vec<Event> {
        let Shared { inline, queue, .. } = &mut *lock(&self.shared);
        if let Some(inline) = inline {
            inline.drain(queue, self.now_ns(), || self.now_ns());
        }
        queue.take()
    }

    /// Whether so many events wait for the writer that the guest has to wait too.
    pub fn is_backed_up(&self) -> bool {
        lock(&self.shared).queue.is_backed_up()
    }

    /// Whether a probe tells of a panic. The console is then not believed: programs can write to the kernel's log.
    pub fn sees_panics(&self) -> bool {
        lock(&self.shared).probes.serves(Hook::Panic)
    }

    /// The message of the panic that a probe has seen.
    pub fn panic(&self) -> Option<GuestText> {
        lock(&self.shared).panic.clone()
    }

    /// What was asked for, and has turned out to give nothing or not everything.
    fn unrecorded(&self, shared: &Shared) -> Vec<String> {
        let mut warnings = Vec::new();
        for (index, name) in self.config.probed_functions() {
            if shared.unplaced.contains(&index) && !self.config.is_step(index) {
                warnings.push(format!(
                    "probe:{name} is not armed: neither the kernel nor a loaded module has that function{}",
                    shared.os.did_you_mean(name)
                ));
            }
            if let Some(count) = shared.calls.missed.get(&index) {
                warnings.push(format!(
                    "probe:{name}%return lacks {count} of its returns: no probe could be placed behind those calls"
                ));
            }
        }
        for name in &shared.unmatched.names {
            warnings.push(format!("record's --comm {name} matched no process"));
        }
        for pid in &shared.unmatched.pids {
            warnings.push(format!("record's --pid {pid} matched no process"));
        }
        warnings
    }

    /// Takes the probes out and ends the trace. All vCPUs must be paused.
    pub fn finish(&self) {
        self.check_probes();
        let shared = &mut *lock(&self.shared);
        shared.end_rings(self.now_ns());
        for warning in self.unrecorded(shared) {
            shared.queue.notice(Notice::Warning(warning));
        }
        shared.changes.clear();
        // It gives up its part of side memory, which the next recording needs.
        shared.os = Box::new(UnknownOs);
        shared.probes.disarm(&self.memory, &ALL_CODE);
        shared.queue.flush_console();
        shared.queue.advance(self.now_ns());
        shared.queue.note(Kind::End);
    }
}
