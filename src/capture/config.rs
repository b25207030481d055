//! What to record. It is decided on the user's side and travels to wherever the guest runs.

use super::probe_plan::{Plan, PlanError};
use super::probe_request::{ProbeRequest, function_of};
use super::{EventClass, PerfSpec, Rate};
use crate::guest::syscall::{self, Choice};
use crate::guest::{linux::Layout, profile::Profile};
use crate::probe::ProbePolicy;
use crate::x86::RegMask;
use crate::x86::register_set::RegList;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// The most functions that one `probe:` may match.
pub const MAX_MATCHES: usize = 4096;

/// By the index of the event and the function's symbol.
pub type VmlinuxPlans = BTreeMap<(u16, String), Result<Plan, PlanError>>;

/// How to name what runs in the guest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum OsConfig {
    /// Everything is read from its memory, but for a layout from `--vmlinux`.
    Linux(Option<Box<Layout>>),
    /// With an empty profile, address spaces are reported by CR3.
    Profiled(Box<Profile>),
}

/// Whose samples, system calls, faults and probe hits are kept. Children are followed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TaskFilter {
    pub names: Vec<String>,
    pub pids: Vec<u32>,
}

impl TaskFilter {
    pub fn keeps_all(&self) -> bool {
        self.names.is_empty() && self.pids.is_empty()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SyscallConfig {
    pub choice: Choice,
    /// How much is kept of each buffer.
    pub bytes: u32,
}

impl Default for SyscallConfig {
    fn default() -> Self {
        Self { choice: Choice::default(), bytes: syscall::DEFAULT_BYTES }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CaptureConfig {
    /// As in the trace's header: an event's index here is its number in the trace.
    pub events: Vec<String>,
    pub sample_hz: u32,
    pub probes: ProbePolicy,
    pub filter: TaskFilter,
    pub syscalls: SyscallConfig,
    pub pt: Option<PtConfig>,
    pub sampling: SamplingConfig,
    pub plans: VmlinuxPlans,
    /// Whether the trace names the modules that are loaded when it begins.
    pub lists_modules: bool,
}

impl CaptureConfig {
    /// Whether `--pt soft` does the single-stepping, also for `-e step`.
    pub fn steps_for_pt(&self) -> bool {
        self.pt.is_some_and(|pt| pt.mode == PtMode::Soft)
    }

    pub fn wants(&self, class: EventClass) -> bool {
        self.events.iter().any(|event| event.split(':').next() == Some(class.name()))
    }

    /// Why no probe can be inline in this recording, if that is so.
    pub fn hinders_inline(&self) -> Option<&'static str> {
        if self.pt.is_some() || self.sampling.step.is_some() {
            return Some("steps and Intel PT would lead through the stubs");
        }
        self.wants(EventClass::VmExit).then_some("-e vmexit needs an exit at each switch")
    }

    pub fn wants_inline(&self) -> bool {
        matches!(self.probes, ProbePolicy::Auto | ProbePolicy::Inline)
            && self.hinders_inline().is_none()
    }

    /// Whether a sample needs more than RIP, which on an attached guest takes a pause.
    pub fn samples_need_registers(&self) -> bool {
        let SamplingConfig { intr_regs, user_regs, call_graph, .. } = &self.sampling;
        intr_regs.is_some()
            || !user_regs.is_empty()
            || call_graph.is_some()
            || self.wants(EventClass::Cr)
    }

    /// Whether the event with this index is `step`, whose function may be a program's.
    pub fn is_step(&self, index: u16) -> bool {
        self.sampling.step.as_ref().is_some_and(|step| step.event == index)
    }

    /// The functions of `probe:SYMBOL` and `step:SYMBOL` events, each with its event's index.
    pub fn probed_functions(&self) -> impl Iterator<Item = (u16, &str)> {
        (0..).zip(&self.events).filter_map(|(index, event)| {
            Some((
                index,
                event.strip_prefix("probe:").map(function_of).or(event.strip_prefix("step:"))?,
            ))
        })
    }

    /// What the event with this index asks for, if it is a `probe:`.
    pub fn probe_request(&self, index: u16) -> Option<ProbeRequest> {
        self.events.get(usize::from(index))?.strip_prefix("probe:")?.parse().ok()
    }

    pub fn probe_requests(&self) -> impl Iterator<Item = (u16, ProbeRequest)> {
        self.probed_functions().filter_map(|(index, _)| Some((index, self.probe_request(index)?)))
    }
}

/// Whether `events` single-step user programs, which some KVM back ends cannot.
pub fn steps_programs(events: &[String], filter: &TaskFilter, os: &OsConfig) -> bool {
    events.iter().any(|event| match (event.strip_prefix("step:"), os) {
        (None, _) => event == "step" && !filter.keeps_all(),
        (Some(name), OsConfig::Profiled(profile)) => {
            profile.functions_named(name).any(|function| !profile.is_kernel_code(function.address))
        }
        (Some(_), OsConfig::Linux(_)) => true,
    })
}

/// How the call chains of programs are found. The kernel's come from its own tables either way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallGraph {
    FramePointer,
    /// From a copy of this many bytes of the stack.
    Dwarf(u32),
}

/// What `-e step` records.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepConfig {
    /// Its index among the trace's events.
    pub event: u16,
    pub function: Option<String>,
    /// The most records to make.
    pub count: u64,
    /// One record for each basic block, not for each instruction.
    pub blocks: bool,
}

impl StepConfig {
    /// A step costs an exit, so a guest that was stepped without end would hardly move.
    pub const DEFAULT_COUNT: u64 = 100_000;
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SamplingConfig {
    /// None for the default set.
    pub intr_regs: Option<RegList>,
    pub user_regs: RegMask,
    pub call_graph: Option<CallGraph>,
    /// Each perf event, with its index among the trace's events.
    pub counters: Vec<(u16, PerfSpec, Rate)>,
    pub step: Option<StepConfig>,
    /// The build id of each file that the user's side has.
    pub known_files: Vec<Vec<u8>>,
    /// Only the user's side looks there.
    #[serde(skip)]
    pub symfs: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PtMode {
    /// Each change of CR3 with its time, from the processor
    Cr3,
    /// Every branch too, from the processor
    Flow,
    /// The packets of `flow`, made by single-stepping: for any host, and very slow
    Soft,
}

impl PtMode {
    pub fn name(self) -> &'static str {
        ["cr3", "flow", "soft"][self as usize]
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PtConfig {
    pub mode: PtMode,
    /// Of each vCPU's AUX ring: a power of two.
    pub buffer_bytes: u64,
    /// Whether a smaller ring will do if the user may not lock that much.
    pub may_shrink: bool,
    /// Whether the processor overwrites the ring, which is then read only at the end.
    pub snapshot: bool,
    /// The most instructions to single-step on each vCPU.
    pub steps: u64,
}

impl PtConfig {
    pub fn new(mode: PtMode) -> Self {
        let buffer_bytes = if mode == PtMode::Flow { 64 << 20 } else { 4 << 20 };
        Self { mode, buffer_bytes, may_shrink: true, snapshot: false, steps: 1_000_000 }
    }
}
