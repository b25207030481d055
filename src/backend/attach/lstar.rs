//! Each vCPU's LSTAR. KVM takes ioctls only from the VMM, and the `kvm_run` page has no MSRs, so it
//! is read from where `kvm-amd` or `kvm-intel` keeps it while the vCPU stands still.

use super::AttachError;
use super::host_kernel::{HostKernel, read_types};
use super::pause::Vcpu;
use crate::guest::linux::KernelTypes;

/// The places of LSTAR and STAR among the MSRs that `kvm-intel` swaps.
const VMX_LSTAR: u64 = 1;
const VMX_STAR: u64 = 5;
/// Linux's segment selectors, in the upper half of STAR.
const LINUX_STAR: u64 = 0x0023_0010;

pub enum LstarPlace {
    /// The offsets of the pointer to the VMCB, and of LSTAR in that.
    Svm { vmcb: u64, lstar: u64 },
    /// The offset of the first MSR's value, and the distance to the next.
    Vmx { first: u64, stride: u64 },
}

impl LstarPlace {
    /// None if the host's types do not describe it.
    pub fn find() -> Option<Self> {
        let own = read_types("vmlinux").ok()?;
        let query = |module, queries: &[&'static str]| {
            let module = read_types(module).ok();
            let answers = KernelTypes::new(&own, module.as_deref()).ok()?.query(queries).ok()?;
            answers.into_iter().collect::<Option<Vec<u64>>>()
        };
        if has_svm() {
            let found = query("kvm_amd", &["vcpu_svm.vmcb", "vmcb.save.lstar"])?;
            return Some(Self::Svm { vmcb: found[0], lstar: found[1] });
        }
        let queries = ["vcpu_vmx.guest_uret_msrs", "vmx_uret_msr.data", "vmx_uret_msr"];
        let found = query("kvm_intel", &queries)?;
        Some(Self::Vmx { first: found[0] + found[1], stride: found[2] })
    }

    /// Empty if any of them cannot be read.
    pub fn read(&self, host: &HostKernel, vcpus: &[Vcpu]) -> Vec<u64> {
        let values = vcpus.iter().map(|vcpu| self.read_one(host, vcpu).ok()?);
        values.collect::<Option<_>>().unwrap_or_default()
    }

    /// Both structures start with the `struct kvm_vcpu`.
    fn read_one(&self, host: &HostKernel, vcpu: &Vcpu) -> Result<Option<u64>, AttachError> {
        match *self {
            Self::Svm { vmcb, lstar } => {
                Ok(Some(host.member(host.member(vcpu.address, vmcb)?, lstar)?))
            }
            Self::Vmx { first, stride } => {
                let msr = |index: u64| host.member(vcpu.address, first + index * stride);
                // The order is not part of any interface, so STAR has to bear it out.
                let (lstar, star) = (msr(VMX_LSTAR)?, msr(VMX_STAR)?);
                Ok((star >> 32 == LINUX_STAR || (lstar, star) == (0, 0)).then_some(lstar))
            }
        }
    }
}

fn has_svm() -> bool {
    const SVM: u32 = 1 << 2;
    std::arch::x86_64::__cpuid(0x8000_0001).ecx & SVM != 0
}
