//! What inline probes need of KVM: side memory, and the guest's TSC.

use crate::capture::{CaptureConfig, OsConfig};
use crate::probe::inline::{SideMemory, Tsc, layout};
use crate::vmm::{self, Vcpu, Vm};
use crate::x86::PhysAddr;
use crate::x86::bits::MSR_TSC;
use std::sync::Arc;

/// A guest's side memory, which the first recording that can use it adds.
#[derive(Default)]
pub struct SideMemoryOwner(Option<Arc<SideMemory>>);

impl SideMemoryOwner {
    /// What a recording with `config` gets, or why its probes cannot be inline. `vcpu` is one of `vcpus`.
    pub fn offer(
        &mut self,
        (config, os): (&CaptureConfig, &OsConfig),
        vm: &Vm,
        vcpu: &Vcpu,
        vcpus: usize,
    ) -> Result<(Arc<SideMemory>, Tsc), &'static str> {
        if !matches!(os, OsConfig::Linux(_)) {
            return Err("the guest is not Linux");
        }
        if !config.wants_inline() {
            return Err(config.hinders_inline().unwrap_or("they were not asked for"));
        }
        if !has_rdtscp(vcpu) {
            return Err("the guest's processor has no RDTSCP");
        }
        let khz = vcpu.fd().get_tsc_khz().ok().filter(|&khz| khz > 0);
        let tsc =
            khz.zip(tsc_offset(vcpu)).map(|(khz, (offset, error))| Tsc { offset, error, khz });
        let tsc = tsc.ok_or("KVM does not give the guest's TSC")?;
        if self.0.is_none() {
            let memory = vm.add_side_memory(layout::WRITABLE, layout::size(vcpus));
            let memory = memory.inspect_err(|error| log::debug!("no side memory: {error}"));
            let start = PhysAddr(vmm::layout::SIDE_MEMORY);
            self.0 = memory.ok().map(|memory| Arc::new(SideMemory::new(memory, start, vcpus)));
        }
        Ok((self.0.clone().ok_or("KVM refuses the memory for the stubs")?, tsc))
    }
}

fn has_rdtscp(vcpu: &Vcpu) -> bool {
    let Ok(cpuid) = vcpu.fd().get_cpuid2(kvm_bindings::KVM_MAX_CPUID_ENTRIES) else { return false };
    cpuid.as_slice().iter().any(|leaf| leaf.function == 0x8000_0001 && leaf.edx >> 27 & 1 != 0)
}

/// What the guest's TSC is ahead of the host's, and the most by which that can be wrong.
pub fn tsc_offset(vcpu: &Vcpu) -> Option<(u64, u64)> {
    let measure = |_| {
        let before = Tsc::of_host();
        let guest = vcpu.read_msr(MSR_TSC).ok()??;
        let error = Tsc::of_host().wrapping_sub(before) / 2;
        Some((guest.wrapping_sub(before).wrapping_sub(error), error))
    };
    (0..3).filter_map(measure).min_by_key(|&(_, error)| error)
}
