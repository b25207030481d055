//! Putting a virtual machine together: RAM, interrupt controllers, devices, a kernel and vCPUs.

use super::boot::{self, BootSource, Entry};
use super::config::VmConfig;
use super::devices::Bus;
use super::error::{KvmContext, VmError};
use super::memory::Memory;
use super::vcpu::Vcpu;
use super::{acpi, cpuid, firmware, layout, mp_table};
use crate::x86::PhysAddr;
use kvm_bindings::{
    KVM_CAP_X86_USER_SPACE_MSR, KVM_PIT_SPEAKER_DUMMY, kvm_enable_cap, kvm_pit_config,
};
use kvm_ioctls::{
    Cap, Kvm, MsrExitReason, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd,
};
use std::{env, ffi::CString, io, sync::Arc};

/// Opens `/dev/kvm`, or the device that `GUESTSCOPE_KVM` names.
pub fn open_kvm() -> Result<Kvm, VmError> {
    let path = env::var("GUESTSCOPE_KVM").unwrap_or_else(|_| "/dev/kvm".into());
    let opened = Kvm::new_with_path(CString::new(path.as_str()).unwrap_or_default());
    Err(match opened.map_err(io::Error::from) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => VmError::KvmMissing { path },
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            VmError::KvmForbidden { path }
        }
        Err(cause) => VmError::KvmUnopenable { path, cause },
        Ok(kvm) if kvm.get_api_version() != 12 => VmError::NotKvm { path },
        Ok(kvm) if !kvm.check_extension(Cap::SyncRegs) => VmError::KvmTooOld { path },
        Ok(kvm) => return Ok(kvm),
    })
}

/// What the vCPUs of one machine share.
pub struct Vm {
    pub(super) fd: Arc<VmFd>,
    pub memory: Arc<Memory>,
    pub bus: Arc<Bus>,
}

impl Vm {
    /// A machine with `source` loaded, and its vCPUs, the first at the kernel's entry point.
    pub fn new(
        kvm: &Kvm,
        config: &VmConfig,
        source: &BootSource<'_>,
    ) -> Result<(Self, Vec<Vcpu>), VmError> {
        let vm = Self::empty(kvm, config)?;
        let acpi = acpi::tables(config.cpus as u8, vm.bus.pci_devices());
        let mp = mp_table::tables(config.cpus as u8);
        // Too little RAM for the tables is reported below, with what the kernel needs.
        let written = boot::write(&vm.memory, PhysAddr(layout::ACPI_TABLES), &acpi)
            .and_then(|()| boot::write(&vm.memory, PhysAddr(layout::MP_TABLE), &mp));
        let entry = boot::load(&vm.memory, source)?;
        written?;
        vm.create_chipset()?;
        let vcpus = vm.create_vcpus(kvm, config, &entry)?;
        firmware::set_virtual_wire(&vcpus[0])?;
        Ok((vm, vcpus))
    }

    /// The same machine, for a saved state to be put into.
    pub(super) fn without_kernel(
        kvm: &Kvm,
        config: &VmConfig,
    ) -> Result<(Self, Vec<Vcpu>), VmError> {
        let vm = Self::empty(kvm, config)?;
        vm.create_chipset()?;
        let vcpus = vm.create_vcpus(kvm, config, &Entry::Long { rip: 0, rsi: 0 })?;
        Ok((vm, vcpus))
    }

    fn create_chipset(&self) -> Result<(), VmError> {
        self.fd.create_irq_chip().to("create the interrupt controllers")?;
        let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
        self.fd.create_pit2(pit).to("create the timer")?;
        self.bus.connect_interrupts()
    }

    /// KVM makes up for each tick of the PIT that the guest missed. Where exits are slow, a guest
    /// that has once fallen behind then does nothing but take ticks.
    #[allow(unsafe_code)]
    pub fn drop_missed_ticks(&self) -> Result<(), VmError> {
        const KVM_REINJECT_CONTROL: libc::c_ulong = 0xae71;
        let off = kvm_bindings::kvm_reinject_control::default();
        // SAFETY: the request reads one structure of this type.
        match unsafe { vmm_sys_util::ioctl::ioctl_with_ref(&*self.fd, KVM_REINJECT_CONTROL, &off) }
        {
            0 => Ok(()),
            _ => Err(kvm_ioctls::Error::last()).to("set up the timer"),
        }
    }

    /// A machine with one vCPU and no interrupts, about to run `code` in 64-bit ring 0.
    pub fn bare(kvm: &Kvm, code: &[u8], address: PhysAddr) -> Result<(Self, Vcpu), VmError> {
        let config = VmConfig { cpus: 1, memory: layout::HIGH_RAM_START, ..VmConfig::default() };
        let vm = Self::empty(kvm, &config)?;
        boot::write(&vm.memory, address, code)?;
        let vcpu =
            vm.create_vcpus(kvm, &config, &Entry::Long { rip: address.0, rsi: 0 })?.remove(0);
        Ok((vm, vcpu))
    }

    /// RAM is registered first: once there are interrupt controllers, that waits for a grace period.
    fn empty(kvm: &Kvm, config: &VmConfig) -> Result<Self, VmError> {
        let fd = Arc::new(kvm.create_vm().to("create a virtual machine")?);
        let memory = Arc::new(Memory::new(config.memory)?);
        memory.register(&fd)?;
        fd.set_tss_address(layout::KVM_TSS).to("place its task-state segment")?;
        let bus = Arc::new(Bus::new(fd.clone(), memory.clone(), config)?);
        Ok(Self { fd, memory, bus })
    }

    fn create_vcpus(
        &self,
        kvm: &Kvm,
        config: &VmConfig,
        entry: &Entry,
    ) -> Result<Vec<Vcpu>, VmError> {
        let shared = cpuid::shared(kvm, &config.cpu_features)?;
        let mut vcpus = Vec::new();
        for index in 0..config.cpus {
            let fd = self.fd.create_vcpu(index.into()).to("create a vCPU")?;
            let tsc_khz = fd.get_tsc_khz().ok();
            let table = cpuid::for_vcpu(&shared, index.into(), config.cpus.into(), tsc_khz);
            fd.set_cpuid2(&table.to_kvm()?).to("set a vCPU's features")?;
            if index == 0 {
                entry.prepare(&fd, &self.memory)?;
            }
            let vcpu = Vcpu::new(index, fd, self.bus.clone())?;
            firmware::set_msrs(&vcpu, shared.is_amd())?;
            vcpus.push(vcpu);
        }
        Ok(vcpus)
    }

    /// Adds `size` bytes at [`layout::SIDE_MEMORY`], of which the guest cannot write the first
    /// `read_only`. A machine can be given them only once.
    pub fn add_side_memory(&self, read_only: u64, size: u64) -> Result<Arc<Memory>, VmError> {
        let memory = Arc::new(Memory::beside_ram(&self.fd, read_only, size)?);
        Ok(self.bus.side_memory.get_or_init(|| memory).clone())
    }

    /// Makes writes to these MSRs, and no others, come to us as [`super::Exit::MsrWrite`].
    pub fn trap_msr_writes(&self, msrs: &[u32]) -> Result<(), VmError> {
        let args = [MsrExitReason::Filter.bits().into(), 0, 0, 0];
        let cap = kvm_enable_cap { cap: KVM_CAP_X86_USER_SPACE_MSR, args, ..Default::default() };
        self.fd.enable_cap(&cap).to("report MSR writes (this needs Linux 5.10)")?;
        // The kernel reads a bitmap in whole words.
        let deny = |&base: &u32| MsrFilterRange {
            flags: MsrFilterRangeFlags::WRITE,
            base,
            msr_count: 1,
            bitmap: &[0; 8],
        };
        let ranges: Vec<_> = msrs.iter().map(deny).collect();
        self.fd.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges).to("filter MSR writes")
    }
}
