//! A recording's inline probes: when patches become jumps, and when the rings are read.

use super::os::{InlineOutcome, InlineRequest};
use super::queue::EventQueue;
use super::{CaptureConfig, Context, GuestOs};
use crate::probe::inline::{PlacedStub, Rings, SideMemory, Tsc};
use crate::probe::{Mechanisms, ProbePolicy, ProbeSpec};
use crate::trace::{Kind, Notice};
use crate::x86::CpuState;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A read of CR4 that takes longer than this is an exit to KVM.
const DIRECT_READ_NS: u64 = 200;
/// Such reads then take a hundredth of a vCPU's time at most.
const READ_SPACING: u64 = 100;
/// How many of the probes that exit for one reason are named.
const NAMES_SHOWN: usize = 5;

pub struct InlineProbes {
    side: Arc<SideMemory>,
    tsc: Tsc,
    has_tsc_moved: bool,
    cr4_read_ns: u64,
    /// None until a kernel has stubs.
    pub rings: Option<Rings>,
    /// Whether no more stubs are placed.
    pub is_stopped: bool,
}

impl InlineProbes {
    pub fn new(side: Arc<SideMemory>, tsc: Tsc, host: Mechanisms) -> Self {
        Self {
            side,
            tsc,
            has_tsc_moved: false,
            cr4_read_ns: host.cr4_read_ns,
            rings: None,
            is_stopped: false,
        }
    }

    /// The stubs for those of `patches` that can have one. All `vcpus` are paused.
    pub fn place(
        &mut self,
        cx: &mut Context<'_>,
        os: &mut dyn GuestOs,
        patches: &[(u64, Vec<ProbeSpec>)],
        vcpus: &[CpuState],
    ) -> Vec<PlacedStub> {
        if self.is_stopped || patches.is_empty() {
            return Vec::new();
        }
        let ticks = self.cr4_read_ns * READ_SPACING * u64::from(self.tsc.khz) / 1_000_000;
        let period = u32::try_from(ticks).unwrap_or(u32::MAX);
        let cr4_period = (self.cr4_read_ns > DIRECT_READ_NS).then_some(period);
        let request = InlineRequest { side: self.side.clone(), patches, vcpus, cr4_period };
        if self.rings.is_none() {
            match os.start_inline(cx, &request) {
                Ok(rings) => self.rings = Some(rings),
                Err(reason) => {
                    self.is_stopped = true;
                    if cx.config.probes == ProbePolicy::Inline {
                        cx.queue.notice(none_inline(&reason));
                    }
                    return Vec::new();
                }
            }
        }
        let outcomes = os.place_stubs(cx, &request);
        report_exiting(cx.config, &outcomes, cx.queue);
        outcomes.into_iter().filter_map(|outcome| outcome.stub.ok()).collect()
    }

    /// Records are timed by the first vCPU's TSC, which all others should share. The guest can set
    /// them, and KVM moves them on a host whose own is unstable.
    pub fn compare_tsc(&mut self, vcpu: u16, offset: u64, error: u64, queue: &mut EventQueue) {
        let microsecond = u64::from(self.tsc.khz / 1000);
        let difference = (offset.wrapping_sub(self.tsc.offset) as i64).unsigned_abs();
        let has_moved =
            difference > error.saturating_add(self.tsc.error).saturating_add(microsecond);
        if vcpu == 0 && (has_moved || error < self.tsc.error) {
            (self.tsc.offset, self.tsc.error) = (offset, error);
        }
        if has_moved && self.rings.is_some() && !std::mem::replace(&mut self.has_tsc_moved, true) {
            let text = "the guest's TSC has jumped or differs between vCPUs, so inline events can be up \
                to 20 ms off, and out of order across vCPUs; --probes patch does not use the TSC";
            queue.notice(Notice::Warning(text.into()));
        }
    }

    /// Our time that the next record of `vcpu` is to carry.
    pub fn tracer_ns(&mut self, vcpu: u16) -> Option<&mut u64> {
        self.rings.as_mut()?.tracer_ns(vcpu)
    }

    /// Queues what the rings hold, as of `time_ns` at the latest.
    pub fn drain(&mut self, queue: &mut EventQueue, time_ns: u64, now_ns: impl FnOnce() -> u64) {
        let tsc = self.tsc;
        if let Some(contents) = self.rings.as_mut().and_then(|rings| rings.drain(tsc, now_ns)) {
            queue.advance(time_ns);
            queue.note(Kind::Rings(contents.into()));
        }
    }
}

/// A user who has asked for `--probes inline` is told which probes exit all the same.
fn report_exiting(config: &CaptureConfig, outcomes: &[InlineOutcome], queue: &mut EventQueue) {
    let mut by_reason = BTreeMap::<String, Vec<&str>>::new();
    for outcome in outcomes {
        if let Err(reason) = &outcome.stub {
            log::debug!("the probe on {} exits: {reason}", outcome.name);
            by_reason.entry(reason.to_string()).or_default().push(&outcome.name);
        }
    }
    for (reason, names) in by_reason.iter().filter(|_| config.probes == ProbePolicy::Inline) {
        let more = match names.len().saturating_sub(NAMES_SHOWN) {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        let names = names[..names.len().min(NAMES_SHOWN)].join(", ");
        let text = format!("the probe on {names}{more} is a patch, and not inline: {reason}");
        queue.notice(Notice::Warning(text));
    }
}

/// The same, where no probe is inline.
pub fn none_inline(reason: &dyn std::fmt::Display) -> Notice {
    Notice::Warning(format!("the probes are patches, and not inline: {reason}"))
}
