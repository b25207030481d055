//! What capture needs of an operating system: which probes it wants, what a hit means, who runs,
//! and what an address is called. The defaults are those of a system of which nothing is known.

use crate::capture::context::Running;
use crate::capture::queue::EventQueue;
use crate::capture::seen::{SeenHit, SeenTask, TaskScan};
use crate::capture::{CaptureConfig, Context, ProbeChange, VcpuTraceState};
use crate::guest::linux::{BtfTypes, PtRegs};
use crate::guest::unwind::{self, KernelChain, LiveStack};
use crate::probe::inline::{NotInline, PlacedStub, Rings, SideMemory};
use crate::probe::{FixedCode, Ftrace, Hit, ProbeSpec};
use crate::target::PatchedMemory;
use crate::trace::{Crash, CrashKind, Frame, GuestText, Kind, Notice, Source, SymbolId, Task};
use crate::x86::{
    CpuState, PAGE_SIZE, PageTable, PagingMode, PhysAddr, Reg, RegMask, RegValues, VirtAddr,
};
use std::ops::Range;
use std::sync::Arc;

/// Patches that may become inline probes. All vCPUs are paused.
pub struct InlineRequest<'a> {
    pub side: Arc<SideMemory>,
    /// Each with its site.
    pub patches: &'a [(u64, Vec<ProbeSpec>)],
    pub vcpus: &'a [CpuState],
    /// As in [`crate::probe::inline::StubConfig`].
    pub cr4_period: Option<u32>,
}

pub struct InlineOutcome {
    /// That of the probed function.
    pub name: String,
    pub stub: Result<PlacedStub, NotInline>,
}

pub trait GuestOs: Send {
    /// The probes to begin with, in the order in which they get debug registers. `unlimited` says
    /// that there is room for any number.
    fn probes(
        &mut self,
        _: &CaptureConfig,
        _unlimited: bool,
        _: &PatchedMemory,
        _: &mut EventQueue,
    ) -> Vec<ProbeSpec> {
        Vec::new()
    }

    /// Names what the recording would use, and this kernel cannot give.
    fn missing_probes(&self, _: &CaptureConfig) -> Vec<Notice> {
        Vec::new()
    }

    /// Turns a hit of one of its probes into events. None means that it had nothing to show.
    fn on_hit(&mut self, _: &mut Context<'_>, _: &Hit) -> Option<()> {
        None
    }

    /// Whether jumps to stubs may be put in the kernel's code by now.
    fn takes_stubs(&self) -> bool {
        false
    }

    /// Readies side memory for this kernel's stubs.
    fn start_inline(&mut self, _: &Context<'_>, _: &InlineRequest<'_>) -> Result<Rings, NotInline> {
        Err(NotInline::Layout)
    }

    /// Writes a stub for each patch that has any use for one.
    fn place_stubs(&mut self, _: &mut Context<'_>, _: &InlineRequest<'_>) -> Vec<InlineOutcome> {
        Vec::new()
    }

    /// Tells the stubs what the stop of this vCPU has changed.
    fn update_stubs(&mut self, _: &VcpuTraceState) {}

    /// The vCPU sets the entry point of system calls.
    fn on_lstar_write(&mut self, _: &mut Context<'_>, _entry: VirtAddr) {}

    /// Where the kernel's code lies.
    fn translate(&self, memory: &PatchedMemory, address: VirtAddr) -> Option<PhysAddr> {
        self.kernel_tables()?.translate(memory, address).ok()
    }

    fn ftrace(&self) -> Option<Ftrace> {
        None
    }

    /// Whether the function with this symbol must never be probed.
    fn is_special(&self, _symbol: &str) -> bool {
        false
    }

    /// The function that holds `address`, if probes may be placed anywhere in it.
    fn fixed_function(
        &mut self,
        _: &mut Context<'_>,
        _address: u64,
    ) -> Option<(Range<u64>, Arc<FixedCode>)> {
        None
    }

    /// The types that describe `function`.
    fn types(&mut self, _: &PatchedMemory, _function: VirtAddr) -> Option<Arc<BtfTypes>> {
        None
    }

    /// The end of a message about a function that the kernel lacks.
    fn did_you_mean(&self, _function: &str) -> String {
        String::new()
    }

    /// The code that the kernel frees once it has booted.
    fn boot_code(&self) -> Range<u64> {
        0..0
    }

    /// Page tables that map the kernel for as long as it runs, unlike a process's.
    fn kernel_tables(&self) -> Option<PageTable> {
        None
    }

    /// The loaded page-table root, as events give it.
    fn root(&self, cpu: &CpuState) -> Option<u64> {
        root_of(cpu, false)
    }

    /// The task that runs on the stopped vCPU, read from the guest.
    fn identify(&mut self, _: &mut Context<'_>) -> Option<Running> {
        None
    }

    /// Makes the task that the host saw the running one, with the root that it had loaded.
    fn recognise(&mut self, _: &mut Context<'_>, _: &SeenTask) {}

    /// Turns what that task was seen to do into events.
    fn on_seen_hit(&mut self, _: &mut Context<'_>, _: &SeenTask, _: &SeenHit) {}

    /// Records what the guest's own lists and counters say of its tasks. It may be running.
    fn scan_tasks(&mut self, _: &mut Context<'_>, _: TaskScan) {}

    /// The running task, as the trace has it.
    fn task(&self, _: &Context<'_>) -> Option<&Task> {
        None
    }

    /// Whether the running task has an address space of its own.
    fn runs_program(&self, cx: &Context<'_>) -> bool {
        self.task(cx).is_some_and(|task| task.root.is_some())
    }

    /// The width of the running task's code.
    fn task_bits(&self, cx: &Context<'_>) -> Option<u8> {
        self.task(cx)?.bits
    }

    /// The function that holds `address`. Programs are left to the user's side.
    fn symbol(&mut self, _: &mut Context<'_>, _address: u64, _user: bool) -> Option<SymbolId> {
        None
    }

    /// Names the code at `ip` by the function that holds `within`, which for a return address
    /// is the byte before it.
    fn frame(&mut self, cx: &mut Context<'_>, ip: u64, within: u64, user: bool) -> Frame {
        Frame { ip, symbol: self.symbol(cx, within, user), user }
    }

    /// Whether `name` is a function of the kernel, and not of a program; none while that is unknown.
    fn is_kernel_function(&self, _name: &str) -> Option<bool> {
        None
    }

    /// Where the running program has the function `name`.
    fn program_function(&mut self, _: &Context<'_>, _name: &str) -> Option<Range<u64>> {
        None
    }

    /// Makes known what the running program has mapped, and returns its page tables.
    fn describe_code(&mut self, _: &mut Context<'_>, _ip: u64, _bits: u8) -> Option<PageTable> {
        None
    }

    /// The same for a task that ran some time ago, and may have ended since.
    fn describe_past_code(&mut self, _: &mut Context<'_>, _ip: u64) {}

    /// The registers with which the running task will return to user mode, and their address.
    fn user_frame(&self, _: &Context<'_>) -> Option<(PtRegs, VirtAddr)> {
        None
    }

    /// The same, only if they are a program's and are not just being saved or restored.
    fn saved_user_registers(&mut self, _: &Context<'_>) -> Option<PtRegs> {
        None
    }

    /// The kernel's call chain from `cpu`.
    fn kernel_chain(&mut self, memory: &PatchedMemory, cpu: &CpuState) -> KernelChain {
        let stack = LiveStack { memory, tables: cpu.page_table() };
        let chain = unwind::by_frame_pointer(&stack, cpu.into(), cpu.code_bits());
        KernelChain { chain, user: None }
    }

    /// Records a crash with the registers and the call chain of `cpu`.
    fn record_crash(
        &mut self,
        cx: &mut Context<'_>,
        source: Source,
        kind: CrashKind,
        message: GuestText,
        cpu: &CpuState,
    ) {
        let mut crash = Crash { kind, message, regs: RegValues::default(), stack: Vec::new() };
        // After a triple fault, KVM on AMD processors has only a reset vCPU to show.
        if !cpu.is_at_reset() {
            crash.regs = RegValues::collect(RegMask::span(Reg::Rax, Reg::Efer), |reg| cpu.get(reg));
            for at in self.kernel_chain(cx.memory, cpu).chain.frames {
                crash.stack.push(self.frame(cx, at.ip, at.within(), cpu.in_user_mode()));
            }
        }
        cx.emit(source, Kind::Crash(crash.into()));
    }
}

/// A guest in which Linux has not been found, or not yet.
pub struct UnknownOs;

impl GuestOs for UnknownOs {
    /// Linux writes LSTAR once its per-CPU areas are in place, and before it starts any task.
    fn on_lstar_write(&mut self, cx: &mut Context<'_>, entry: VirtAddr) {
        if cx.vcpu == 0 {
            cx.changes.push(ProbeChange::FindKernel { cpu: cx.cpu.clone().into(), entry });
        }
    }
}

/// The loaded page-table root, without PCID, bit 63 or LAM bits. Under PTI a process has two
/// roots in adjacent pages, and goes by the kernel's, which is the lower.
pub fn root_of(cpu: &CpuState, pti: bool) -> Option<u64> {
    let tables = cpu.page_table();
    let root = if pti { tables.root.0 & !PAGE_SIZE } else { tables.root.0 };
    (tables.mode != PagingMode::Off).then_some(root)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::bits;

    fn root(cr3: u64, pti: bool) -> Option<u64> {
        root_of(
            &CpuState {
                cr3,
                cr0: bits::CR0_PG,
                cr4: bits::CR4_PAE,
                efer: bits::EFER_LMA,
                ..Default::default()
            },
            pti,
        )
    }

    #[test]
    fn one_root_under_any_pcid_is_one_address_space() {
        for cr3 in [0x1a2_a000, 0x1a2_a001, 0x1a2_a806, 1 << 63 | 0x1a2_a003, 1 << 61 | 0x1a2_a000]
        {
            assert_eq!(root(cr3, false), Some(0x1a2_a000));
            assert_eq!(root(cr3 | 0x1000, true), Some(0x1a2_a000));
        }
    }

    #[test]
    fn without_pti_bit_12_tells_two_roots_apart() {
        assert_eq!(
            (root(0x1a2_a000, false), root(0x1a2_b000, false)),
            (Some(0x1a2_a000), Some(0x1a2_b000))
        );
        assert_eq!(root_of(&CpuState { cr3: 0x1000, ..Default::default() }, false), None);
    }
}
