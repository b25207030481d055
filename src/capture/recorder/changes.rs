//! The changes that need all vCPUs paused: finding a kernel, and placing and removing its probes.

use super::{ALL_CODE, CaptureError, Recorder, Shared};
use crate::capture::os::{LinuxOs, UnknownOs};
use crate::capture::planning::Planner;
use crate::capture::{Context, GuestOs, OsConfig, ProbeChange, VcpuTraceState, arming};
use crate::guest::linux::{FindError, Kernel};
use crate::probe::{Hook, ProbeSpec};
use crate::trace::Notice;
use crate::util::lock;
use crate::x86::{CpuState, VirtAddr};

impl Recorder {
    /// Does what vCPUs have asked for. All of them must be paused, with the registers `vcpus`.
    pub fn apply_changes(&self, vcpus: &[CpuState]) -> Result<(), CaptureError> {
        let shared = &mut *lock(&self.shared);
        for change in std::mem::take(&mut shared.changes) {
            match change {
                ProbeChange::FindKernel { cpu, entry } => self.find_linux(shared, &cpu, entry)?,
                ProbeChange::EndKernel => self.end_kernel(shared),
                ProbeChange::Arm(specs) => {
                    for refused in self.arm(shared, specs) {
                        shared.queue.notice(refused.notice());
                    }
                }
                ProbeChange::ArmDeferred(specs) => {
                    for refused in self.arm_or_fail(shared, specs)? {
                        shared.queue.notice(refused.notice());
                    }
                }
                ProbeChange::DisarmHook(hook) => shared.probes.disarm_hook(&self.memory, hook),
                ProbeChange::Disarm(code) => drop(shared.probes.disarm(&self.memory, &code)),
                ProbeChange::GiveUp(code, reason) => {
                    for spec in shared.probes.give_up(&self.memory, &code) {
                        shared.queue.notice(arming::loss_notice(&spec, reason));
                    }
                }
            }
        }
        self.make_inline(shared, vcpus);
        Ok(())
    }

    /// Turns the new patches into inline probes, as far as that can be done.
    fn make_inline(&self, shared: &mut Shared, vcpus: &[CpuState]) {
        let Some(mut inline) = shared.inline.take_if(|_| shared.os.takes_stubs()) else { return };
        let (patches, before) = (shared.probes.take_new_patches(), shared.probes.describe());
        let state = &mut VcpuTraceState::default();
        let place =
            |mut cx: Context<'_>, os: &mut dyn GuestOs| inline.place(&mut cx, os, &patches, vcpus);
        let (stubs, _) = self.at_time(shared, state, 0, CpuState::default(), false, place);
        shared.inline = Some(inline);
        for stub in stubs {
            let translate = |address| shared.os.translate(&self.memory, address);
            shared.probes.make_inline(stub, &self.memory, &translate);
        }
        if shared.probes.describe() != before {
            shared.queue.fact("probes", shared.probes.describe());
        }
    }

    /// From now on each probe is a patch. All vCPUs must be paused.
    pub fn stop_inline(&self) {
        let shared = &mut *lock(&self.shared);
        shared.probes.remove_jumps(&self.memory);
        if let Some(inline) = &mut shared.inline {
            inline.is_stopped = true;
        }
    }

    pub(super) fn find_linux(
        &self,
        shared: &mut Shared,
        cpu: &CpuState,
        entry: VirtAddr,
    ) -> Result<(), CaptureError> {
        let OsConfig::Linux(layout) = &self.os else { return Ok(()) };
        let find = |layout| Kernel::find(&*self.memory, cpu, Some(entry), layout);
        let found = match find(layout.as_deref()) {
            // `--vmlinux` is the first kernel's.
            Err(FindError::WrongVmlinux { .. }) if shared.ended_kernels > 0 => find(None),
            found => found,
        };
        match found {
            Ok(kernel) => {
                let linux = LinuxOs::new(kernel, &self.memory, &mut shared.queue);
                self.probe_kernel(shared, Box::new(linux))
            }
            Err(error) => {
                let reason = format!("{error}; address spaces are reported by CR3, from samples");
                shared.queue.notice(Notice::Inexact(reason));
                Ok(())
            }
        }
    }

    pub(super) fn probe_kernel(
        &self,
        shared: &mut Shared,
        os: Box<dyn GuestOs>,
    ) -> Result<(), CaptureError> {
        shared.os = os;
        let unlimited = shared.probes.can_patch();
        let specs = shared.os.probes(&self.config, unlimited, &self.memory, &mut shared.queue);
        let refused = self.arm_or_fail(shared, specs)?;
        arming::report_coverage(&self.config, &shared.probes, &refused, &mut shared.queue);
        for notice in shared.os.missing_probes(&self.config) {
            shared.queue.notice(notice);
        }
        Ok(())
    }

    /// Fails if an event that the user has named is refused.
    fn arm_or_fail(
        &self,
        shared: &mut Shared,
        specs: Vec<ProbeSpec>,
    ) -> Result<Vec<arming::Refused>, CaptureError> {
        let refused = self.arm(shared, specs);
        // Under a later kernel the recording goes on, and says what it lacks.
        for refused in refused.iter().filter(|_| shared.ended_kernels == 0) {
            if let Some(event) = refused.named_event(&self.config) {
                shared.probes.disarm(&self.memory, &ALL_CODE);
                return Err(CaptureError::Refused { event, reason: refused.reason() });
            }
        }
        Ok(refused)
    }

    fn arm(&self, shared: &mut Shared, specs: Vec<ProbeSpec>) -> Vec<arming::Refused> {
        let is_placed = |index| specs.iter().any(|spec| spec.hook == Hook::Function(index));
        shared.unplaced.retain(|&index| !is_placed(index));
        let mut planner = Planner {
            config: &self.config,
            os: &mut *shared.os,
            memory: &self.memory,
            calls: &mut shared.calls,
            can_patch: shared.probes.can_patch(),
            is_first_kernel: shared.ended_kernels == 0,
        };
        let (specs, mut refused) = planner.plan(specs);
        let probes = &mut shared.probes;
        refused.extend(arming::arm(specs, probes, &*shared.os, &self.memory, shared.joined_late));
        arming::pass_over_matches(&self.config, &mut refused, &mut shared.queue);
        refused
    }

    fn end_kernel(&self, shared: &mut Shared) {
        shared.end_rings(self.now_ns());
        shared.os = Box::new(UnknownOs);
        shared.ended_kernels = shared.ended_kernels.saturating_add(1);
        shared.joined_late = false;
        shared.calls.forget_kernel();
        shared.probes.disarm(&self.memory, &ALL_CODE);
        shared.queue.forget_symbols(&ALL_CODE);
        shared.queue.notice(Notice::KernelEnded);
    }
}
