//! What can be recorded of another VMM's guest. All else is refused by name, before the guest is touched.

use super::RecordOptions;
use crate::capture::{EventClass, PerfSpec, PtMode};
use crate::probe::ProbePolicy;
use crate::x86::{CpuState, RegMask, register_set};

/// A pause takes a fraction of a millisecond or more, so far fewer are taken than other samples.
const DEFAULT_PAUSE_HZ: u32 = 19;
const MAX_PAUSE_HZ: u32 = 499;

#[derive(Debug, thiserror::Error)]
pub enum AttachedOptionError {
    #[error("{0} does not work on an attached guest, which cannot be stopped at an instruction")]
    NeedsTraps(String),
    #[error("--probes inline does not work on an attached guest; use --probes patch")]
    Inline,
    #[error("-e {0} needs --probes patch on an attached guest, which changes its kernel's code")]
    NeedsPatch(String),
    #[error(
        "--probes patch always records switches on an attached guest; leave out --without switch"
    )]
    PatchWithoutSwitch,
    #[error("--intr-regs cannot read {} on an attached guest", register_set::names(*.0))]
    Registers(RegMask),
    #[error(
        "{flag} samples an attached guest by timed pauses, so it cannot go with -e {event}; \
         leave out one of them"
    )]
    PauseWithEvent { flag: &'static str, event: String },
    #[error(
        "{0} pauses an attached guest for each sample, from 1 to {MAX_PAUSE_HZ} times a second; change -F"
    )]
    PauseRate(&'static str),
}

impl RecordOptions {
    fn names(&self, class: EventClass) -> bool {
        let is_it = |event: &String| event == class.name();
        self.events.iter().any(is_it) && !self.without.iter().any(is_it)
    }

    /// The option that needs real registers, and so pauses.
    fn pausing_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--call-graph", self.call_graph.is_some()),
            ("--intr-regs", self.intr_regs.is_some()),
            ("--user-regs", !self.user_regs.is_empty()),
            ("-e cr", self.names(EventClass::Cr)),
        ];
        flags.into_iter().find(|(_, given)| *given).map(|(flag, _)| flag)
    }

    /// Checks the options, and takes out the default events that an attached guest cannot give.
    pub(super) fn fit_to_attached(&mut self) -> Result<(), AttachedOptionError> {
        self.check_attached_events()?;
        self.check_attached_registers()?;
        if self.probes != ProbePolicy::Patch {
            self.without.push(EventClass::Process.name().into());
        }
        let Some(flag) = self.pausing_flag() else {
            self.without.push(EventClass::Cr.name().into());
            return Ok(());
        };
        let hz = match self.period {
            Some(period_ns) => 1_000_000_000 / period_ns.max(1),
            None => (*self.sample_hz.get_or_insert(DEFAULT_PAUSE_HZ)).into(),
        };
        if !(1..=MAX_PAUSE_HZ.into()).contains(&hz) {
            return Err(AttachedOptionError::PauseRate(flag));
        }
        Ok(())
    }

    fn check_attached_events(&self) -> Result<(), AttachedOptionError> {
        use AttachedOptionError::*;
        let patches = self.probes == ProbePolicy::Patch;
        if self.probes == ProbePolicy::DebugRegs {
            return Err(NeedsTraps("--probes debug-regs".into()));
        }
        if self.probes == ProbePolicy::Inline {
            return Err(Inline);
        }
        if self.pt.is_some_and(|pt| pt.mode == PtMode::Soft) {
            return Err(NeedsTraps("--pt soft".into()));
        }
        if patches && self.without.iter().any(|event| event == EventClass::Switch.name()) {
            return Err(PatchWithoutSwitch);
        }
        for event in self.events.iter().filter(|event| !self.without.contains(event)) {
            let class = EventClass::ALL.into_iter().find(|class| class.name() == event);
            match (class, self.pausing_flag()) {
                (Some(EventClass::VmExit | EventClass::Cr | EventClass::Cr3), _) => {}
                (Some(EventClass::Switch | EventClass::Process), _) if patches => {}
                (Some(EventClass::Switch | EventClass::Process), _) => {
                    return Err(NeedsPatch(event.clone()));
                }
                _ if PerfSpec::parse(event).is_none() => {
                    return Err(NeedsTraps(format!("-e {event}")));
                }
                (_, Some(flag)) => return Err(PauseWithEvent { flag, event: event.clone() }),
                (_, None) => {}
            }
        }
        Ok(())
    }

    /// A group stands for as many of its registers as a pause gives.
    fn check_attached_registers(&self) -> Result<(), AttachedOptionError> {
        let Some(list) = self.intr_regs else { return Ok(()) };
        let cpu = CpuState::default();
        let missing: RegMask = list.all.iter().filter(|&reg| cpu.get(reg).is_none()).collect();
        let refused = if missing == list.all { missing } else { missing & list.named };
        if refused.is_empty() { Ok(()) } else { Err(AttachedOptionError::Registers(refused)) }
    }
}
