//! What this host's KVM can do, found by trying each thing on a tiny guest. Back ends differ in
//! ways that neither their name nor a capability flag tells.

use crate::probe::{self, Mechanism, Mechanisms};
use crate::util::{LogError, spawn};
use crate::vmm::{DebugSetup, Exit, Halt, Vcpu, Vm, VmError};
use crate::x86::paging::{USER, WalkStep};
use crate::x86::{PhysAddr, Reg, VirtAddr};
use kvm_ioctls::Kvm;
use std::time::Instant;

const CODE: u64 = 0x4_0000;
/// Exits that are timed, of which the median counts.
const ROUNDS: usize = 15;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub mechanisms: Mechanisms,
    /// Whether ring 0 runs the instructions that Linux needs. A back end that emulates ring 0 lacks some.
    pub linux: bool,
    /// Whether KVM learns of the guest's `xsetbv`. QEMU's SVM lets it pass, and KVM then undoes it.
    pub xsetbv: bool,
}

struct TestVm {
    vm: Vm,
    vcpu: Vcpu,
    next_code: u64,
}

impl TestVm {
    fn new(kvm: &Kvm) -> Result<Self, VmError> {
        let (vm, vcpu) = Vm::bare(kvm, &[0xf4], PhysAddr(CODE))?;
        Ok(Self { vm, vcpu, next_code: CODE })
    }

    /// Puts the vCPU at `code`, which is followed by `hlt`, and returns its address.
    fn load(&mut self, code: &[u8]) -> u64 {
        self.next_code += 0x1000;
        let code = [code, &[0xf4]].concat();
        self.vm.memory.write(PhysAddr(self.next_code), &code).log_error("load a self-test");
        self.jump(self.next_code);
        self.next_code
    }

    fn jump(&mut self, address: u64) {
        let mut cpu = self.vcpu.state();
        cpu.rip = address;
        cpu.rflags = 2;
        self.vcpu.set_general(&cpu);
    }

    /// Handles a loop of `inc rbx` and a probed three-byte instruction as a probe would.
    /// If each round stops once, gives the median time of an exit.
    fn time_probe(&mut self, mechanism: Mechanism) -> Option<u64> {
        // Where breakpoints never fire, the `out` under one keeps the loop from running for ever.
        let site: &[u8] = &probe::patch_bytes(3);
        let at = self.load(&[&[0x48, 0xff, 0xc3], site, &[0xeb, 0xf8]].concat()) + 3;
        let breakpoints = [(mechanism == Mechanism::DebugRegister).then_some(at), None, None, None];
        self.vcpu.set_debug(DebugSetup { breakpoints, ..DebugSetup::default() }).ok()?;
        let first = self.vcpu.state().general[Reg::Rbx as usize];
        let mut times = [0; ROUNDS];
        for (round, time) in (1..).zip(&mut times) {
            let start = Instant::now();
            let exit = next_exit(&mut self.vcpu)?;
            *time = start.elapsed().as_nanos() as u64;
            let cpu = self.vcpu.state();
            let stopped = matches!(
                (mechanism, exit, cpu.rip.wrapping_sub(at)),
                (Mechanism::Patch, Exit::UnclaimedOut { port: probe::PORT }, 0 | 3)
                    | (Mechanism::DebugRegister, Exit::Debug { .. }, 0)
            );
            if !stopped || cpu.general[Reg::Rbx as usize] != first + round {
                return None;
            }
            self.jump(at + 3);
        }
        times.sort_unstable();
        Some(times[ROUNDS / 2])
    }

    /// What a `mov rax, cr4` takes, from loops with and without some. The quickest round counts.
    fn time_cr4_read(&mut self) -> Option<u64> {
        const READS: usize = 4;
        self.vcpu.set_debug(DebugSetup::default()).ok()?;
        let mut time = |reads: usize| {
            let code = [[0x0f, 0x20, 0xe0].repeat(reads), probe::patch_bytes(2)].concat();
            let back = 0u8.wrapping_sub(code.len() as u8 + 2);
            self.load(&[&code[..], &[0xeb, back]].concat());
            let round = |_| {
                let start = Instant::now();
                next_exit(&mut self.vcpu).map(|_| start.elapsed().as_nanos() as u64)
            };
            (0..ROUNDS / 3).filter_map(round).min()
        };
        Some(time(READS)?.saturating_sub(time(0)?) / READS as u64)
    }

    /// The code is on a page that the guest has not touched, so the first step meets a nested page
    /// fault. Bochs before 2.8 takes any such exit for the end of the step.
    fn step(&mut self) -> bool {
        let at = self.load(&[0x90, 0x90, 0x90]);
        let on = self.vcpu.set_debug(DebugSetup { step: true, ..DebugSetup::default() }).is_ok();
        on && (1..3).all(|steps| {
            matches!(next_exit(&mut self.vcpu), Some(Exit::Debug { .. }))
                && self.vcpu.state().rip == at + steps
        })
    }

    /// Opens the code's page to ring 3, and goes there.
    fn enter_ring_3(&mut self) -> Option<()> {
        let (memory, tables) = (&*self.vm.memory, self.vcpu.state().page_table());
        let open = |step: WalkStep| {
            memory.write(step.address, &(step.entry | USER).to_le_bytes()).log_error("open a page")
        };
        tables.walk(memory, VirtAddr(CODE), open).ok()?;
        let mut system = self.vcpu.fd().get_sregs().ok()?;
        for segment in [&mut system.cs, &mut system.ss] {
            segment.dpl = 3;
            segment.selector |= 3;
        }
        self.vcpu.fd().set_sregs(&system).ok()
    }

    /// Sets CR4.OSXSAVE, and XCR0 to x87 and SSE. Without XSAVE there is nothing to miss.
    fn xsetbv(&mut self) -> bool {
        let osxsave = [0x0f, 0x20, 0xe0, 0x0d, 0, 0, 4, 0, 0x0f, 0x22, 0xe0];
        self.load(
            &[&osxsave[..], &[0x31, 0xc9, 0x31, 0xd2, 0xb8, 3, 0, 0, 0, 0x0f, 0x01, 0xd1]].concat(),
        );
        next_exit(&mut self.vcpu) != Some(Exit::Halt(Halt::PowerOff))
            || self.vcpu.fd().get_xcrs().is_ok_and(|xcrs| xcrs.xcrs[0].value == 3)
    }

    /// `mov edi, 0x8000; lock cmpxchg16b [rdi]`, which the slab allocator uses.
    fn linux(&mut self) -> bool {
        self.load(&[0xbf, 0, 0x80, 0, 0, 0xf0, 0x48, 0x0f, 0xc7, 0x0f]);
        self.vcpu.set_debug(DebugSetup::default()).is_ok()
            && next_exit(&mut self.vcpu) == Some(Exit::Halt(Halt::PowerOff))
    }
}

/// The first exit of a test guest that is not for a signal.
pub fn next_exit(vcpu: &mut Vcpu) -> Option<Exit> {
    let mut exits = (0..100).map_while(|_| vcpu.run(|| false).ok());
    exits.find(|exit| !matches!(exit, Exit::Interrupted(_)))
}

/// Taking a VM down waits for the kernel's grace periods, which the user's guest need not.
pub fn drop_in_background(vm: impl Send + 'static) {
    spawn("teardown", move || drop(vm)).log_error("take a test guest down in the background");
}

/// Whether ring 3 can be single-stepped. Few recordings need to know, so it is tried on demand.
pub fn can_step_programs(kvm: &Kvm) -> Result<bool, VmError> {
    let mut test_vm = TestVm::new(kvm)?;
    Ok(test_vm.enter_ring_3().is_some() && test_vm.step())
}

impl Capabilities {
    pub fn test(kvm: &Kvm) -> Result<Self, VmError> {
        let mut test_vm = TestVm::new(kvm)?;
        let patch_ns = test_vm.time_probe(Mechanism::Patch);
        let debug_register_ns = test_vm.time_probe(Mechanism::DebugRegister);
        let (step, linux) = (test_vm.step(), test_vm.linux());
        // A back end that emulates ring 0 steps in its emulator, which never sees ring 3.
        let steps_programs = step && linux;
        // Only Linux has inline probes, whose stubs read CR4.
        let cr4_read_ns = if linux { test_vm.time_cr4_read().unwrap_or(0) } else { 0 };
        let mechanisms = Mechanisms {
            patch_ns,
            debug_register_ns,
            cr4_read_ns,
            steps_kernel: step,
            steps_programs,
        };
        let capabilities = Self { mechanisms, linux, xsetbv: !linux || test_vm.xsetbv() };
        drop_in_background(test_vm);
        Ok(capabilities)
    }
}
