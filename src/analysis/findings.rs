//! What a report must say beside its tables: how far the trace can be trusted, facts about the
//! guest, crashes, and protections that were switched off.

use super::{Scope, TaskContext, TimeRange};
use crate::x86::bits::MSR_EFER;
use crate::{
    trace::{
        Changed, Crash, Event, ExitStatus, Frame, GuestText, Kind, Notice, RegisterChange, Source,
        TRACER_EXITS, TaskRole,
    },
    x86::{Reg, bits},
};
use std::collections::BTreeMap;

/// Each list keeps this many entries, so that a guest that repeats itself costs no memory.
const KEPT: usize = 100;

const PROTECTIONS: [(Reg, u64, &str); 4] = [
    (Reg::Cr0, bits::CR0_WP, "CR0.WP"),
    (Reg::Cr4, bits::CR4_SMEP, "CR4.SMEP"),
    (Reg::Cr4, bits::CR4_SMAP, "CR4.SMAP"),
    (Reg::Efer, bits::EFER_NXE, "EFER.NXE"),
];

/// Holds from a kexec until the next kernel has its probes.
const UNTRACED_KERNEL: &str = "the kernel that a kexec started was not traced";

/// A protection bit that was seen going off after boot, and the first time that it did.
#[derive(Debug, Clone)]
pub struct ProtectionCleared {
    pub bit: &'static str,
    pub times: u64,
    pub time_ns: u64,
    pub vcpu: u16,
    /// None if the change was only noticed later.
    pub cleared_by: Option<(TaskContext, Frame)>,
}

#[derive(Debug, Clone)]
pub struct CrashRecord {
    pub time_ns: u64,
    pub vcpu: u16,
    pub context: TaskContext,
    pub crash: Box<Crash>,
}

#[derive(Debug, Default)]
pub struct Findings {
    pub exact_since_ns: Option<u64>,
    pub booted_ns: Option<u64>,
    /// Each reason why counts are not exact, in the order of the trace.
    pub inexact: Vec<String>,
    /// Whether the running kernel has started its first program.
    past_boot: bool,
    pub lost: u64,
    pub lost_by_reason: BTreeMap<String, u64>,
    pub warnings: Vec<String>,
    pub facts: BTreeMap<String, GuestText>,
    /// The first hundred, the last of which gives way to each later one.
    pub crashes: Vec<CrashRecord>,
    pub crash_count: u64,
    pub protections_cleared: Vec<ProtectionCleared>,
}

impl Changed {
    /// The register, if it is one whose bits have names.
    pub fn reg(self) -> Option<Reg> {
        match self {
            Self::Control(reg) => Some(reg),
            Self::Msr(number) => (number == MSR_EFER).then_some(Reg::Efer),
            Self::Unknown => None,
        }
    }
}

pub(super) fn add_once(list: &mut Vec<String>, text: &str) {
    if list.len() < KEPT && !list.iter().any(|known| known == text) {
        list.push(text.into());
    }
}

/// Why counts cannot be called exact, if they rest on `event` and a part of it is unknown.
fn unreadable(event: &Event) -> Option<&'static str> {
    const SWITCH: &str = "some switches come from a source that only a newer guestscope knows";
    const CR3: &str = "some changes of CR3 come from a source that only a newer guestscope knows";
    const LIFETIME: &str = "some tasks have records that only a newer guestscope can read in full";
    match &event.kind {
        Kind::Task(task) if task.role == TaskRole::Unknown => Some(LIFETIME),
        Kind::Exit(ExitStatus::Unknown) => Some(LIFETIME),
        _ if event.source != Source::Unknown => None,
        Kind::Switch(_) => Some(SWITCH),
        Kind::Cr3 { .. } | Kind::SpaceFreed { .. } => Some(CR3),
        Kind::Task(_) | Kind::Fork { .. } | Kind::Exec(_) | Kind::Exit(_) | Kind::Gone => {
            Some(LIFETIME)
        }
        _ => None,
    }
}

impl Findings {
    /// Of the whole recording. None if the trace does not say.
    pub fn tracer_exits(&self) -> Option<u64> {
        self.facts.get(TRACER_EXITS)?.to_string().parse().ok()
    }

    pub(super) fn feed(&mut self, event: &Event, context: TaskContext, scope: &Scope) {
        let (counted, range) = (scope.holds(event), scope.time);
        if event.time_ns <= range.end_ns
            && let Some(reason) = unreadable(event)
        {
            add_once(&mut self.inexact, reason);
        }
        match &event.kind {
            Kind::Notice(notice) => self.notice(notice, event.time_ns, range),
            Kind::Lost { count, reason } if counted => {
                self.lost = self.lost.saturating_add(*count);
                if self.lost_by_reason.len() < KEPT || self.lost_by_reason.contains_key(reason) {
                    let sum = self.lost_by_reason.entry(reason.clone()).or_default();
                    *sum = sum.saturating_add(*count);
                }
                // Lost samples or steps leave the counts whole. `Analysis` judges a loss of PT.
                if matches!(event.source, Source::Probe | Source::Vmm | Source::Unknown) {
                    add_once(&mut self.inexact, "events were lost");
                }
            }
            Kind::Crash(crash) if counted => {
                self.crash_count += 1;
                self.crashes.truncate(KEPT - 1);
                let (time_ns, vcpu) = (event.time_ns, event.vcpu);
                self.crashes.push(CrashRecord { time_ns, vcpu, context, crash: crash.clone() });
            }
            Kind::Register(change) if counted => self.register(change, event, context),
            _ => {}
        }
    }

    fn notice(&mut self, notice: &Notice, time_ns: u64, range: TimeRange) {
        match notice {
            Notice::Exact => {
                self.exact_since_ns.get_or_insert(time_ns);
                self.inexact.retain(|reason| reason != UNTRACED_KERNEL);
            }
            Notice::Booted => {
                self.booted_ns.get_or_insert(time_ns);
                self.past_boot = true;
            }
            Notice::KernelEnded => {
                self.past_boot = false;
                if self.exact_since_ns.is_some() && time_ns <= range.end_ns {
                    add_once(&mut self.inexact, UNTRACED_KERNEL);
                }
            }
            Notice::Inexact(reason) if time_ns <= range.end_ns => {
                add_once(&mut self.inexact, reason)
            }
            Notice::Warning(text) => add_once(&mut self.warnings, text),
            Notice::Fact { name, value }
                if self.facts.len() < KEPT || self.facts.contains_key(name) =>
            {
                self.facts.insert(name.clone(), value.clone());
            }
            _ => {}
        }
    }

    fn register(&mut self, change: &RegisterChange, event: &Event, context: TaskContext) {
        if !self.past_boot {
            return;
        }
        for (reg, mask, bit) in PROTECTIONS {
            if change.register.reg() != Some(reg) || change.old & !change.new & mask == 0 {
                continue;
            }
            match self.protections_cleared.iter_mut().find(|seen| seen.bit == bit) {
                Some(seen) => seen.times += 1,
                None => self.protections_cleared.push(ProtectionCleared {
                    bit,
                    times: 1,
                    time_ns: event.time_ns,
                    vcpu: event.vcpu,
                    cleared_by: change.by.map(|frame| (context, frame)),
                }),
            }
        }
    }
}
