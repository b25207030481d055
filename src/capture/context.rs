//! One stop of one vCPU, as every event source sees it.

use super::control_registers::ControlRegisters;
use super::known_files::KnownFiles;
use super::open_calls::OpenCalls;
use super::queue::EventQueue;
use super::{CaptureConfig, EventClass, TaskFilter};
use crate::probe::{Hook, ProbeSpec, ProbeTable};
use crate::target::PatchedMemory;
use crate::trace::{Event, GuestText, Kind, Mechanism, Source, Switch, TaskId};
use crate::x86::{CpuState, Reg, VirtAddr};
use std::ops::Range;

/// A task, and whether `--comm` and `--pid` let its events through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Running {
    /// Of its structure in the guest.
    pub address: u64,
    pub id: TaskId,
    pub selected: bool,
}

/// A change that a vCPU has asked for, and that has to wait until all are paused.
pub enum ProbeChange {
    /// Look for the Linux that `cpu` maps, whose system calls come in at `entry`, and probe it.
    FindKernel {
        cpu: Box<CpuState>,
        entry: VirtAddr,
    },
    /// Forget the kernel, which gives way to another.
    EndKernel,
    Arm(Vec<ProbeSpec>),
    /// The same for probes that had to wait, and whose refusal ends the recording if the user named them.
    ArmDeferred(Vec<ProbeSpec>),
    DisarmHook(Hook),
    /// Take out the probes in code that is about to be freed.
    Disarm(Range<u64>),
    /// Take out the probes at these addresses although they are needed, and give this reason.
    GiveUp(Range<u64>, &'static str),
}

/// What is remembered about a vCPU from one stop to the next.
#[derive(Default)]
pub struct VcpuTraceState {
    pub(super) vcpu: u16,
    /// Our time that no event has carried yet.
    pub tracer_ns: u64,
    /// The root that the last `cr3` event gave.
    pub root: Option<u64>,
    /// The task that the last `switch` event gave, or that ran when recording began.
    pub switched_to: Option<Running>,
    /// How many kernels had ended at the last stop.
    pub(super) ended_kernels: u32,
    pub(super) registers: ControlRegisters,
    /// What the console said of an oops whose probe is still to be hit.
    pub(super) oops: Option<GuestText>,
    /// Looked up once, as every stop asks.
    pub(super) wants_cr: bool,
    pub(super) wants_cr3: bool,
    pub(super) wants_sleep: bool,
    /// Whether it matters if a task that leaves its vCPU sleeps.
    pub(super) wants_off_cpu: bool,
}

impl VcpuTraceState {
    pub fn new(vcpu: u16, config: &CaptureConfig) -> Self {
        let wants_cr = config.wants(EventClass::Cr);
        let wants_cr3 = config.wants(EventClass::Cr3);
        let wants_sleep = config.wants(EventClass::Sleep);
        let wants_off_cpu = wants_sleep || config.wants(EventClass::Wakeup);
        Self { vcpu, wants_cr, wants_cr3, wants_sleep, wants_off_cpu, ..Self::default() }
    }
}

pub struct Context<'a> {
    pub vcpu: u16,
    pub cpu: CpuState,
    pub memory: &'a PatchedMemory,
    pub config: &'a CaptureConfig,
    pub probes: &'a ProbeTable,
    pub changes: &'a mut Vec<ProbeChange>,
    pub queue: &'a mut EventQueue,
    pub state: &'a mut VcpuTraceState,
    pub time_ns: u64,
    /// That of the probe whose hit this is.
    pub mechanism: Mechanism,
    pub running: Option<Running>,
    /// The loaded root, as events give it.
    pub root: Option<u64>,
    /// The switch that this stop saw: the task that ran until now.
    pub switched_from: Option<Option<TaskId>>,
    /// The message of the panic that a probe has seen, on any vCPU.
    pub(super) panic: &'a mut Option<GuestText>,
    pub(super) files: &'a mut KnownFiles,
    pub(super) calls: &'a mut OpenCalls,
    /// The names and pids of the filter that no task has had yet.
    pub(super) unmatched: &'a mut TaskFilter,
}

impl Context<'_> {
    /// Records an event of the running task.
    pub fn emit(&mut self, source: Source, kind: Kind) {
        self.queue.push(Event {
            time_ns: self.time_ns,
            vcpu: self.vcpu,
            source,
            mechanism: (source == Source::Probe).then_some(self.mechanism),
            task: self.task(),
            cr3: self.root,
            tracer_ns: std::mem::take(&mut self.state.tracer_ns),
            kind,
        });
    }

    /// Records something that serves this vCPU's other events, and carries no time.
    pub fn describe(&mut self, kind: Kind) {
        let carried = std::mem::take(&mut self.state.tracer_ns);
        self.emit(Source::Vmm, kind);
        self.state.tracer_ns = carried;
    }

    pub fn task(&self) -> Option<TaskId> {
        self.running.map(|running| running.id)
    }

    /// Whether the filter keeps the running task's events.
    pub fn is_selected(&self) -> bool {
        self.running.map_or_else(|| self.config.filter.keeps_all(), |running| running.selected)
    }

    /// A general register.
    pub fn register(&self, reg: Reg) -> u64 {
        self.cpu.get(reg).unwrap_or(0)
    }

    /// Records that `next` runs from now on.
    pub fn switch_to(
        &mut self,
        next: Option<Running>,
        prev_runnable: Option<bool>,
        waited_ns: Option<u64>,
    ) {
        let prev = std::mem::replace(&mut self.state.switched_to, next).map(|prev| prev.id);
        self.running = next;
        self.switched_from = Some(prev);
        self.emit(Source::Probe, Kind::Switch(Switch { prev, prev_runnable, waited_ns }));
    }

    /// Records that `root` is loaded, unless it already was.
    pub fn load_root(&mut self, source: Source, root: Option<u64>) {
        let prev = std::mem::replace(&mut self.state.root, root);
        self.root = root;
        if prev != root && root.is_some() {
            self.emit(source, Kind::Cr3 { prev });
        }
    }
}
