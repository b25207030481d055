//! Building a sample: where the vCPU is, its registers, the task's user state and the call chain.
//! Kernel frames are unwound and named here; a program's are left to the user's side.

use super::{CallGraph, Context, GuestOs};
use crate::guest::linux::USER32_CS;
use crate::guest::unwind::{self, LiveStack, Registers};
use crate::target::VcpuAccess;
use crate::trace::{Frame, Sample, SampleDetail, StackSnapshot, Trigger};
use crate::x86::{PageTable, Reg, RegMask, RegValues, VirtAddr};

/// All of them come with the exit, so a sample costs no ioctl.
pub(super) const DEFAULT_REGS: [Reg; 8] =
    [Reg::Rsp, Reg::Rip, Reg::Rflags, Reg::Cr0, Reg::Cr2, Reg::Cr3, Reg::Cr4, Reg::Efer];
/// With frame pointers, this much stack is copied to find the caller of a function that has no frame.
const INNERMOST_FRAME: usize = 256;

/// A sample of the vCPU as it stands. What has to come before it in the trace is emitted.
pub fn take(
    cx: &mut Context<'_>,
    os: &mut dyn GuestOs,
    vcpu: &dyn VcpuAccess,
    trigger: Trigger,
    period: u64,
    precise: bool,
) -> Sample {
    let ip = cx.cpu.ip().0;
    let user = cx.cpu.in_user_mode();
    let task_bits = if user { None } else { os.task_bits(cx) };
    let bits = task_bits.unwrap_or(cx.cpu.code_bits());
    let at = os.frame(cx, ip, ip, user);
    let defaults = || RegValues::collect(DEFAULT_REGS.into_iter().collect(), |reg| cx.cpu.get(reg));
    let regs = vcpu.chosen_registers(&cx.cpu).unwrap_or_else(defaults);
    let sampling = &cx.config.sampling;
    if user && sampling.call_graph.is_none() {
        os.describe_code(cx, ip, bits);
    }
    let detailed = sampling.call_graph.is_some() || !sampling.user_regs.is_empty();
    let detail = detailed.then(|| Box::new(detail(cx, os, bits)));
    Sample { trigger, period, precise, bits, at, regs, detail }
}

/// The user registers and the call chain, as far as they are asked for.
pub fn detail(cx: &mut Context<'_>, os: &mut dyn GuestOs, bits: u8) -> SampleDetail {
    let mut detail = SampleDetail::default();
    let saved = user_state(cx, os);
    let wanted = cx.config.sampling.user_regs;
    if let Some(saved) = saved.as_ref().filter(|_| !wanted.is_empty()) {
        detail.user_regs = Some(RegValues::collect(wanted, |reg| saved.get(reg)));
    }
    let Some(graph) = cx.config.sampling.call_graph else { return detail };
    let program = match os.kernel_tables() {
        Some(_) => unwind_to_program(cx, os, saved, bits, &mut detail),
        None => Some(Program {
            tables: cx.cpu.page_table(),
            registers: Registers::from(&cx.cpu),
            bits: cx.cpu.code_bits(),
            user: cx.cpu.in_user_mode(),
        }),
    };
    if let Some(program) = program {
        program.record(cx, os, graph, &mut detail);
    }
    detail
}

/// The task's registers in user mode: the live ones, or those that the kernel saved on entry.
fn user_state(cx: &Context<'_>, os: &mut dyn GuestOs) -> Option<RegValues> {
    let saved = if cx.cpu.in_user_mode() { None } else { Some(os.saved_user_registers(cx)?) };
    let value = |reg| saved.and_then(|saved| saved.get(reg)).or_else(|| cx.cpu.get(reg));
    Some(RegValues::collect(user_registers(), value))
}

/// Adds the kernel's frames to `detail`, and returns the program that they lead to.
fn unwind_to_program(
    cx: &mut Context<'_>,
    os: &mut dyn GuestOs,
    saved: Option<RegValues>,
    task_bits: u8,
    detail: &mut SampleDetail,
) -> Option<Program> {
    let mut registers = saved.as_ref().map(Registers::from);
    let narrow = saved.is_some_and(|saved| saved.get(Reg::Cs) == Some(USER32_CS));
    let bits = if narrow { 32 } else { task_bits };
    if !cx.cpu.in_user_mode() {
        let found = os.kernel_chain(cx.memory, &cx.cpu);
        // A whole chain that leads to no program is not this task's: the stacks are being switched.
        registers = found.user.or(registers.filter(|_| found.chain.cut));
        for at in &found.chain.frames {
            detail.stack.push(os.frame(cx, at.ip, at.within(), false));
        }
        // In the first and last instructions of the kernel, the program's state is in flux.
        detail.stack_cut = found.chain.cut || (os.runs_program(cx) && registers.is_none());
    }
    let registers = registers?;
    let ip = registers.get(Reg::Rip)?;
    let Some(tables) = os.describe_code(cx, ip, bits) else {
        detail.stack.push(Frame { ip, symbol: None, user: true });
        detail.stack_cut = true;
        return None;
    };
    Some(Program { tables, registers, bits, user: true })
}

/// The registers that are known for a task that is in the kernel, too.
pub fn user_registers() -> RegMask {
    let mut mask = RegMask::span(Reg::Rax, Reg::Rflags) | RegMask::span(Reg::Cs, Reg::Gs);
    mask.insert(Reg::FsBase);
    mask
}

/// A program, or a freestanding kernel, as it stands.
struct Program {
    tables: PageTable,
    registers: Registers,
    bits: u8,
    user: bool,
}

impl Program {
    fn record(
        &self,
        cx: &mut Context<'_>,
        os: &mut dyn GuestOs,
        graph: CallGraph,
        detail: &mut SampleDetail,
    ) {
        let Self { tables, registers, bits, user } = *self;
        let size = match graph {
            CallGraph::Dwarf(size) => size as usize,
            CallGraph::FramePointer => {
                let stack = LiveStack { memory: cx.memory, tables };
                let chain = unwind::by_frame_pointer(&stack, registers, bits);
                detail
                    .stack
                    .extend(chain.frames.iter().map(|at| os.frame(cx, at.ip, at.within(), user)));
                detail.stack_cut |= chain.cut;
                INNERMOST_FRAME
            }
        };
        let mut bytes = vec![0; size];
        let top = VirtAddr(registers.get(Reg::Rsp).unwrap_or(0));
        let present = tables.read_some(cx.memory, top, &mut bytes);
        bytes.truncate(present);
        let regs = RegValues::collect(user_registers(), |reg| registers.get(reg));
        detail.stack_copy = Some(StackSnapshot { regs, bits, user, bytes });
    }
}
