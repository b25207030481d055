//! What the user asks to record, and the checks that turn that into a [`CaptureConfig`] for one host.

use crate::backend::kvm::sources::pt::{PtError, PtHost};
use crate::capture::{
    self, CallGraph, CaptureConfig, EventClass, OsConfig, PerfSpec, PtConfig, PtMode, Rate,
    SamplingConfig, StepConfig, SyscallConfig, TaskFilter, sample_rate,
};
use crate::guest::syscall::{self, Choice};
use crate::probe::ProbePolicy;
use crate::trace::{Header, HostKind};
use crate::x86::RegMask;
use crate::x86::register_set::RegList;
use std::{io, path::PathBuf};

const MAX_EVENTS: usize = 4096;
const MAX_PERF_EVENTS: usize = 32;
const SECOND_NS: u64 = 1_000_000_000;

/// The default is what `record` records when it is told nothing else.
#[derive(Debug, Clone, Default)]
pub struct RecordOptions {
    /// Added to the default events, as the trace spells them.
    pub events: Vec<String>,
    pub without: Vec<String>,
    pub sample_hz: Option<u32>,
    /// The perf events, or the timer's nanoseconds, from one sample to the next.
    pub period: Option<u64>,
    pub probes: ProbePolicy,
    pub filter: TaskFilter,
    pub syscall_bytes: Option<u32>,
    pub intr_regs: Option<RegList>,
    pub user_regs: RegMask,
    pub call_graph: Option<CallGraph>,
    pub symfs: Option<PathBuf>,
    pub step_count: Option<u64>,
    pub step_blocks: bool,
    pub pt: Option<PtOptions>,
}

#[derive(Debug, Clone, Copy)]
pub struct PtOptions {
    pub mode: PtMode,
    pub buffer_bytes: Option<u64>,
    pub snapshot: bool,
    pub steps: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("at most {MAX_EVENTS} events can be recorded at once")]
    TooManyEvents,
    #[error("at most {MAX_PERF_EVENTS} perf events can be counted at once")]
    TooManyPerfEvents,
    #[error(
        "-c counts nanoseconds for a clock, and this host needs {least} or more between samples"
    )]
    PeriodTooShort { least: u64 },
    #[error("the timer samples at least once a second; for a longer -c, add -e cpu-clock")]
    PeriodTooLong,
    #[error("cannot use {} for --symfs: {cause}; name a folder that holds the guest's programs", .path.display())]
    Symfs { path: PathBuf, cause: io::Error },
    #[error("--syscall-bytes and --without syscall:NAME need -e syscall")]
    NoSyscalls,
    #[error("--off-cpu needs the switch and process events; take them out of --without")]
    OffCpuWithout,
    #[error("-e step can be given only once, with one function at most")]
    StepTwice,
    #[error("cannot step {0}: the kernel's ELF file has no function of that name")]
    StepFunction(String),
    #[error(
        "with --pt soft, -e step lists every stepped instruction; limit the stepping with --comm and --pt-steps"
    )]
    StepWithSoftPt,
    #[error("--pt-buffer and --pt-snapshot are for --pt cr3 and flow")]
    BufferWithSoftPt,
    #[error("--pt-steps is for --pt soft")]
    StepsWithHardwarePt,
    #[error("--ring keeps the newest PT data itself; leave out --pt-snapshot")]
    SnapshotWithRing,
    #[error("the emulated host has no Intel PT; use --host native, or --pt soft")]
    PtOnEmulatedHost,
    #[error(transparent)]
    Pt(#[from] PtError),
}

type Result<T> = std::result::Result<T, OptionError>;

impl RecordOptions {
    /// Whether the host has to single-step user programs.
    pub(super) fn steps_programs(&self, os: &OsConfig) -> Result<bool> {
        for name in self.events.iter().filter_map(|event| event.strip_prefix("step:")) {
            if let OsConfig::Profiled(profile) = os
                && profile.functions_named(name).next().is_none()
            {
                return Err(OptionError::StepFunction(name.into()));
            }
        }
        Ok(capture::steps_programs(&self.events, &self.filter, os))
    }

    /// A flight record (`ring`) has to reach the crash, so there stepping has no limit unless one is given.
    pub(super) fn config(
        &self,
        guest: &Header,
        ring: bool,
        tell: fn(&str),
    ) -> Result<CaptureConfig> {
        if let Some(path) = &self.symfs {
            path.read_dir().map_err(|cause| OptionError::Symfs { path: path.clone(), cause })?;
        }
        let events = self.event_list()?;
        let mut config = CaptureConfig {
            pt: self.pt.map(|pt| pt.config(guest.host, ring)).transpose()?,
            sampling: SamplingConfig {
                step: self.step(&events, ring)?,
                intr_regs: self.intr_regs,
                user_regs: self.user_regs,
                call_graph: self.call_graph,
                symfs: self.symfs.clone(),
                ..SamplingConfig::default()
            },
            syscalls: self.syscalls(&events)?,
            events,
            sample_hz: 0,
            lists_modules: false,
            probes: self.probes,
            filter: self.filter.clone(),
            plans: Default::default(),
        };
        self.set_rates(&mut config, guest, tell)?;
        Ok(config)
    }

    fn event_list(&self) -> Result<Vec<String>> {
        if self.events.len() > MAX_EVENTS {
            return Err(OptionError::TooManyEvents);
        }
        // PT's own changes of CR3 take the place of the probe's, unless `-e` names those.
        let wanted = |class: &EventClass| *class != EventClass::Cr3 || self.pt.is_none();
        let defaults = EventClass::DEFAULT.into_iter().filter(wanted);
        let mut events: Vec<String> = defaults.map(|class| class.name().into()).collect();
        for event in &self.events {
            if !events.contains(event) {
                events.push(event.clone());
            }
        }
        events.retain(|event| !self.without.contains(event));
        if self.without.iter().any(|event| event == "syscall") {
            events.retain(|event| !event.starts_with("syscall:"));
        }
        let has = |class: EventClass| events.iter().any(|event| event == class.name());
        let off_cpu = has(EventClass::Wakeup) || has(EventClass::Sleep);
        if off_cpu && !(has(EventClass::Switch) && has(EventClass::Process)) {
            return Err(OptionError::OffCpuWithout);
        }
        Ok(events)
    }

    fn syscalls(&self, events: &[String]) -> Result<SyscallConfig> {
        let choice = Choice::new(events, &self.without);
        let is_narrowed = self.syscall_bytes.is_some() || choice.describe().is_some();
        if is_narrowed && !self.events.iter().any(|event| event.starts_with("syscall")) {
            return Err(OptionError::NoSyscalls);
        }
        Ok(SyscallConfig { choice, bytes: self.syscall_bytes.unwrap_or(syscall::DEFAULT_BYTES) })
    }

    /// Perf events take the place of the timer, at its rate unless a period is given.
    fn set_rates(&self, config: &mut CaptureConfig, guest: &Header, tell: fn(&str)) -> Result<()> {
        let mut specs = Vec::new();
        for (index, name) in (0..).zip(&config.events) {
            if let Some(Ok(spec)) = PerfSpec::parse(name) {
                specs.push((index, spec));
            }
        }
        if specs.len() > MAX_PERF_EVENTS {
            return Err(OptionError::TooManyPerfEvents);
        }
        let max_hz = sample_rate::max_hz(guest.host);
        let least = SECOND_NS / u64::from(max_hz);
        let counts_time = specs.is_empty() || specs.iter().any(|(_, spec)| spec.is_clock());
        // Perf events fire only while a vCPU runs, so only the timer's rate depends on their number.
        let hz = self.sample_hz.unwrap_or(sample_rate::default_hz(guest.host, 1));
        let rate = match (self.period, hz) {
            (Some(period), _) if counts_time && period < least => {
                return Err(OptionError::PeriodTooShort { least });
            }
            (Some(period), _) => Rate::Period(period),
            (None, 0) => Rate::Never,
            (None, hz) if hz > max_hz => {
                tell(&format!("sampling at {max_hz} Hz, the most that this host can take"));
                Rate::Hertz(max_hz)
            }
            (None, hz) => Rate::Hertz(hz),
        };
        if specs.is_empty() {
            config.sample_hz = self.timer_hz(rate, guest, tell)?;
        }
        config.sampling.counters =
            specs.into_iter().map(|(index, spec)| (index, spec, rate)).collect();
        Ok(())
    }

    fn timer_hz(&self, rate: Rate, guest: &Header, tell: fn(&str)) -> Result<u32> {
        let Header { host, vcpus, .. } = *guest;
        let hz = match rate {
            Rate::Never => 0,
            Rate::Hertz(hz) => hz,
            Rate::Period(ns) if ns > SECOND_NS => return Err(OptionError::PeriodTooLong),
            Rate::Period(ns) => ((SECOND_NS + ns / 2) / ns) as u32,
        };
        let default = sample_rate::default_hz(host, vcpus);
        let given = self.sample_hz.is_some() || self.period.is_some();
        if !given && default < hz {
            tell(&format!(
                "sampling at {default} Hz, so that {vcpus} vCPUs have time to run on this host"
            ));
            return Ok(default);
        }
        if hz > sample_rate::bearable_hz(host, vcpus) {
            tell(&format!(
                "warning: {hz} samples a second on each of {vcpus} vCPUs may leave the guest no time \
                 to run on this host; try -F {default}"
            ));
        }
        Ok(hz)
    }

    fn step(&self, events: &[String], ring: bool) -> Result<Option<StepConfig>> {
        let mut steps = (0..).zip(events).filter(|(_, name)| capture::is_step_event(name));
        let Some((event, name)) = steps.next() else { return Ok(None) };
        if steps.next().is_some() {
            return Err(OptionError::StepTwice);
        }
        let function = name.strip_prefix("step:").map(String::from);
        let narrowed = function.is_some() || self.step_blocks || self.step_count.is_some();
        if narrowed && self.pt.is_some_and(|pt| pt.mode == PtMode::Soft) {
            return Err(OptionError::StepWithSoftPt);
        }
        let default = if ring { u64::MAX } else { StepConfig::DEFAULT_COUNT };
        let count = self.step_count.unwrap_or(default);
        Ok(Some(StepConfig { event, function, count, blocks: self.step_blocks }))
    }
}

impl PtOptions {
    fn config(self, host: HostKind, ring: bool) -> Result<PtConfig> {
        if self.mode == PtMode::Soft {
            if self.buffer_bytes.is_some() || self.snapshot {
                return Err(OptionError::BufferWithSoftPt);
            }
        } else if self.steps.is_some() {
            return Err(OptionError::StepsWithHardwarePt);
        } else if ring && self.snapshot {
            return Err(OptionError::SnapshotWithRing);
        } else {
            PtHost::find()?;
            if host != HostKind::Native {
                return Err(OptionError::PtOnEmulatedHost);
            }
        }
        let default = PtConfig::new(self.mode);
        Ok(PtConfig {
            mode: self.mode,
            buffer_bytes: self.buffer_bytes.unwrap_or(default.buffer_bytes),
            may_shrink: self.buffer_bytes.is_none(),
            snapshot: self.snapshot,
            steps: self.steps.unwrap_or(if ring { u64::MAX } else { default.steps }),
        })
    }
}
