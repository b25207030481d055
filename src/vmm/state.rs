//! All of a booted machine but its RAM: reading it out of KVM, and putting it into a new machine.
//! Only this build on this boot of the host reads it again, so the encoding is free to change.

use super::config::VmConfig;
use super::cpuid;
use super::devices::Access;
use super::error::{KvmContext, VmError};
use super::vcpu::Vcpu;
use super::vm::Vm;
use crate::x86::bits::MSR_TSC;
use kvm_bindings::nested::KvmNestedStateBuffer;
use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::fs::File;
use std::ops::RangeInclusive;
use vm_memory::ByteValued;

/// KVM's list of MSRs leaves out the MTRRs: the variable ones, the fixed ones and the default type.
const MTRRS: [RangeInclusive<u32>; 5] =
    [0x200..=0x20f, 0x250..=0x250, 0x258..=0x259, 0x268..=0x26f, 0x2ff..=0x2ff];
/// It has those of Hyper-V, which our guests are not offered.
const HYPER_V_MSRS: RangeInclusive<u32> = 0x4000_0000..=0x4000_ffff;
/// Days later than the end of any boot.
const DISTANT_TSC: u64 = 1 << 50;
/// A time on the TSC, so it is written after that.
const MSR_TSC_DEADLINE: u32 = 0x6e0;
const TSS_BUSY: u8 = 2;
const CHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

#[derive(Clone, Copy)]
#[repr(C)]
struct Chipset {
    chips: [kvm_irqchip; 3],
    pit: kvm_pit_state2,
    clock_ns: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Processor {
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: [u32; 1024],
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    lapic: kvm_lapic_state,
    events: kvm_vcpu_events,
    /// A guest that has loaded its own KVM may have switched VMX on.
    nested: KvmNestedStateBuffer,
    mp_state: kvm_mp_state,
    has_nested: u32,
}

// SAFETY: KVM's structures are integers, with any padding spelled out, and end on 8 bytes.
#[allow(unsafe_code)]
unsafe impl ByteValued for Chipset {}
// SAFETY: as above; the last two members share one word.
#[allow(unsafe_code)]
unsafe impl ByteValued for Processor {}

#[derive(Serialize, Deserialize)]
struct VcpuState {
    processor: ByteBuf,
    msrs: Vec<(u32, u64)>,
}

#[derive(Serialize, Deserialize)]
struct State {
    accesses: Vec<Access>,
    chipset: ByteBuf,
    vcpus: Vec<VcpuState>,
}

fn from_bytes<T: ByteValued>(bytes: &[u8]) -> Result<T, VmError> {
    let mut value = T::zeroed();
    if bytes.len() != size_of::<T>() {
        return Err(VmError::BadState);
    }
    value.as_mut_slice().copy_from_slice(bytes);
    Ok(value)
}

impl Vm {
    /// The bus's journal must have been open from the start, and `vcpus` must stand between two instructions.
    pub fn save(&self, kvm: &Kvm, vcpus: &[Vcpu]) -> Result<Vec<u8>, VmError> {
        let accesses = self.bus.journal.close().ok_or(VmError::TooManyAccesses)?;
        let mut chipset = Chipset::zeroed();
        for (chip, id) in chipset.chips.iter_mut().zip(CHIPS) {
            chip.chip_id = id;
            self.fd.get_irqchip(chip).to("read an interrupt controller")?;
        }
        chipset.pit = self.fd.get_pit2().to("read the timer")?;
        let msrs = msrs_to_save(kvm)?;
        let mut states = Vec::new();
        for vcpu in vcpus {
            states.push(save_vcpu(vcpu, &msrs, kvm.check_extension(Cap::NestedState))?);
        }
        chipset.clock_ns = self.fd.get_clock().to("read the clock")?.clock;
        let state = State { accesses, chipset: chipset.as_slice().to_vec().into(), vcpus: states };
        postcard::to_stdvec(&state).or(Err(VmError::BadState))
    }

    /// The machine that [`Self::save`] gave `state` for. Its RAM is `ram`, which is never written.
    pub fn restore(
        kvm: &Kvm,
        config: &VmConfig,
        ram: &File,
        state: &[u8],
    ) -> Result<(Self, Vec<Vcpu>), VmError> {
        let state: State = postcard::from_bytes(state).or(Err(VmError::BadState))?;
        let (vm, vcpus) = Self::without_kernel(kvm, config)?;
        if state.vcpus.len() != vcpus.len() {
            return Err(VmError::BadState);
        }
        vm.memory.map_copy_on_write(ram).map_err(VmError::MapSaved)?;
        // The interrupts that this raises are overwritten below.
        vm.bus.replay(&state.accesses);
        let is_amd = cpuid::shared(kvm, &[])?.is_amd();
        // KVM keeps the TSC as it is if a write is within a second of it. Older kernels do so even
        // for the first write, and the TSC of a guest that booted in a second would go back to 0.
        vcpus[0].set_msr(MSR_TSC, DISTANT_TSC)?;
        for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
            restore_vcpu(vcpu, saved, is_amd)?;
        }
        let chipset: Chipset = from_bytes(&state.chipset)?;
        for chip in &chipset.chips {
            vm.fd.set_irqchip(chip).to("restore an interrupt controller")?;
        }
        vm.fd.set_pit2(&chipset.pit).to("restore the timer")?;
        let clock = kvm_clock_data { clock: chipset.clock_ns, ..Default::default() };
        vm.fd.set_clock(&clock).to("restore the clock")?;
        Ok((vm, vcpus))
    }
}

fn msrs_to_save(kvm: &Kvm) -> Result<Vec<u32>, VmError> {
    let mut msrs = kvm.get_msr_index_list().to("list its MSRs")?.as_slice().to_vec();
    msrs.retain(|msr| !HYPER_V_MSRS.contains(msr));
    msrs.extend(MTRRS.into_iter().flatten());
    msrs.sort_by_key(|&msr| msr == MSR_TSC_DEADLINE);
    Ok(msrs)
}

fn save_vcpu(vcpu: &Vcpu, msrs: &[u32], may_nest: bool) -> Result<VcpuState, VmError> {
    const READ: &str = "read a vCPU's state";
    let fd = vcpu.fd();
    // Asking for this makes KVM act on a pending INIT or SIPI, which changes the rest.
    let mp_state = fd.get_mp_state().to(READ)?;
    let mut nested = KvmNestedStateBuffer::empty();
    if may_nest {
        fd.nested_state(&mut nested).to(READ)?;
    }
    let processor = Processor {
        regs: fd.get_regs().to(READ)?,
        sregs: fd.get_sregs().to(READ)?,
        xsave: fd.get_xsave().to(READ)?.region,
        xcrs: fd.get_xcrs().to(READ)?,
        debug: fd.get_debug_regs().to(READ)?,
        lapic: fd.get_lapic().to(READ)?,
        events: fd.get_vcpu_events().to(READ)?,
        nested,
        mp_state,
        has_nested: may_nest.into(),
    };
    let mut values = Vec::new();
    for &msr in msrs {
        values.extend(vcpu.read_msr(msr)?.map(|value| (msr, value)));
    }
    Ok(VcpuState { processor: processor.as_slice().to_vec().into(), msrs: values })
}

/// KVM judges each part by those before it: the APIC by its base, and the timer's deadline by the APIC.
#[allow(unsafe_code)]
fn restore_vcpu(vcpu: &Vcpu, saved: &VcpuState, is_amd: bool) -> Result<(), VmError> {
    let fd = vcpu.fd();
    let mut processor: Processor = from_bytes(&saved.processor)?;
    // SVM keeps TR without this bit, and KVM adds it to what it reports. With the bit, QEMU's SVM
    // ignores the I/O bitmap, and init would lose the mailbox.
    if is_amd {
        processor.sregs.tr.type_ &= !TSS_BUSY;
    }
    fd.set_regs(&processor.regs).to("restore the registers")?;
    fd.set_sregs(&processor.sregs).to("restore the system registers")?;
    let xsave = kvm_xsave { region: processor.xsave, ..Default::default() };
    // SAFETY: KVM reads more than these 4 KiB only for a process that has asked for AMX.
    unsafe { fd.set_xsave(&xsave) }.to("restore the vector registers")?;
    fd.set_xcrs(&processor.xcrs).to("restore XCR0")?;
    fd.set_debug_regs(&processor.debug).to("restore the debug registers")?;
    fd.set_lapic(&processor.lapic).to("restore the local APIC")?;
    for &(msr, value) in &saved.msrs {
        // KVM lists some that it does not let us write.
        if vcpu.read_msr(msr)? != Some(value) && !vcpu.set_msr(msr, value)? {
            return Err(VmError::MsrRefused(msr));
        }
    }
    if processor.has_nested != 0 {
        fd.set_nested_state(&processor.nested).to("restore the state of nested virtualisation")?;
    }
    fd.set_mp_state(processor.mp_state).to("restore whether a vCPU runs")?;
    fd.set_vcpu_events(&processor.events).to("restore the pending interrupts")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vmm::devices::Stream;
    use crate::vmm::{Exit, Halt, open_kvm};
    use crate::x86::bits::MSR_LSTAR;
    use crate::x86::{PhysAddr, PhysMemory};
    use iced_x86::code_asm::*;
    use std::io::Write;
    use std::os::unix::fs::FileExt;

    const RAM: usize = 1 << 20;
    const VARIABLE: u64 = 0x8_0000;
    const UART_SCRATCH: u32 = 0x3ff;

    /// It leaves 1, 2, 4 and 8 in four places, stops at port 0x80, and then ends with their sum.
    fn guest() -> Result<Vec<u8>, IcedError> {
        let mut code = CodeAssembler::new(64)?;
        code.mov(ebx, 1)?;
        code.mov(dword_ptr(VARIABLE), 2)?;
        code.mov(edx, UART_SCRATCH)?;
        code.mov(eax, 4)?;
        code.out(dx, al)?;
        code.mov(ecx, MSR_LSTAR)?;
        code.mov(edx, 0)?;
        code.mov(eax, 8)?;
        code.wrmsr()?;
        code.mov(eax, u32::from(b'!'))?;
        code.out(0xe9, al)?;
        code.out(0x80, al)?;
        code.rdmsr()?;
        code.add(ebx, eax)?;
        code.mov(edx, UART_SCRATCH)?;
        code.in_(al, dx)?;
        code.add(eax, ebx)?;
        code.add(dword_ptr(VARIABLE), eax)?;
        code.mov(eax, dword_ptr(VARIABLE))?;
        code.out(0xf4, al)?;
        code.assemble(0)
    }

    fn run_to_stop(vcpu: &mut Vcpu) -> Exit {
        let exits = std::iter::repeat_with(|| vcpu.run(|| false).unwrap());
        exits
            .take(100)
            .find(|exit| matches!(exit, Exit::UnclaimedOut { .. } | Exit::Halt(_)))
            .unwrap()
    }

    #[test]
    fn each_restored_machine_goes_on_with_the_saved_registers_memory_and_devices() {
        let Ok(kvm) = open_kvm() else {
            return writeln!(std::io::stderr(), "SKIPPED restoring a machine: no /dev/kvm")
                .unwrap();
        };
        let config = VmConfig { cpus: 2, memory: RAM as u64, ..VmConfig::default() };
        let (vm, mut vcpus) = Vm::without_kernel(&kvm, &config).unwrap();
        vm.memory.write(PhysAddr(0), &guest().unwrap()).unwrap();
        vm.bus.journal.open();
        assert_eq!(run_to_stop(&mut vcpus[0]), Exit::UnclaimedOut { port: 0x80 });
        vcpus[0].complete_io().unwrap();
        let state = vm.save(&kvm, &vcpus).unwrap();
        let mut bytes = vec![0; RAM];
        vm.memory.read(PhysAddr(0), &mut bytes).unwrap();
        let ram = tempfile::tempfile().unwrap();
        ram.write_all_at(&bytes, 0).unwrap();

        for _ in 0..2 {
            let (vm, mut vcpus) = Vm::restore(&kvm, &config, &ram, &state).unwrap();
            assert_eq!(run_to_stop(&mut vcpus[0]), Exit::Halt(Halt::Status(15)));
            assert_eq!(vm.bus.streams.take_output(), [(Stream::Console, b"!".to_vec())]);
            assert!(!vcpus[1].is_started());
        }
        assert!(Vm::restore(&kvm, &config, &ram, &state[..state.len() - 1]).is_err());
    }
}
