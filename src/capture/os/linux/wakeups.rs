//! Wake-ups, seen where the kernel's `sched_waking` tracepoint is. That is a jump label, which the
//! kernel rewrites, so the probes are on the two instructions to which it can lead.

use super::specs;
use super::tasks::Tasks;
use crate::capture::Context;
use crate::capture::queue::EventQueue;
use crate::guest::linux::{JumpLabel, Kernel};
use crate::probe::{Fetch, Hit, Hook, MAX_LENGTH, ProbeSpec, after_jump_label};
use crate::trace::{Kind, Notice, Source};
use crate::x86::{PhysMemory, Reg, VirtAddr};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

const WAKER: &str = "try_to_wake_up";
/// From a tracepoint's label to its call there are about 60.
const TRACEPOINT_BYTES: usize = 160;
pub const JUMPS: [u8; 2] = [0xe9, 0xeb];
/// In `preempt_count`.
const SERVING_SOFTIRQ: u32 = 1 << 8;
/// Four bits of it count hard interrupts and NMIs.
const MAX_INTERRUPT_DEPTH: u32 = 15;

pub fn specs(kernel: &Kernel, memory: &dyn PhysMemory, queue: &mut EventQueue) -> Vec<ProbeSpec> {
    if kernel.layout.as_ref().and_then(|layout| layout.task_state).is_none() {
        let text = "wake-ups and sleeps are not recorded: where a task's state lies is unknown";
        queue.notice(Notice::Warning(text.into()));
        return Vec::new();
    }
    at_tracepoint(kernel, memory).unwrap_or_else(|| {
        let specs = specs::in_kernel(kernel, WAKER, Hook::WakeupAttempt);
        let outcome = match specs.is_empty() {
            true => "are not recorded",
            false => "that race with their target's going to sleep may be missing or extra",
        };
        let text = format!("the sched_waking tracepoint was not found, so wake-ups {outcome}");
        queue.notice(Notice::Warning(text));
        specs
    })
}

/// A hit has the task that is woken, and behind the label also the label's address.
fn at_tracepoint(kernel: &Kernel, memory: &dyn PhysMemory) -> Option<Vec<ProbeSpec>> {
    let tracepoint = kernel.symbols.address("__tracepoint_sched_waking")?;
    let mut specs = Vec::new();
    for label in kernel.rewritten(memory)?.jump_labels {
        // The key is the first or the second member of a `struct tracepoint`.
        if !(tracepoint.0..=tracepoint.0.saturating_add(8)).contains(&label.key) {
            continue;
        }
        let task = Fetch::Reg(task_register(kernel, memory, label)?);
        let behind = after_jump_label(decode(kernel, memory, label.address).first()?)?;
        for (at, fetches) in
            [(label.target, vec![task]), (behind, vec![task, Fetch::Constant(label.address)])]
        {
            specs.push(ProbeSpec {
                name: WAKER.into(),
                function: VirtAddr(at),
                size: MAX_LENGTH as u64,
                hook: Hook::Wakeup,
                fetches,
                fixed: None,
            });
        }
    }
    (!specs.is_empty()).then_some(specs)
}

fn decode(kernel: &Kernel, memory: &dyn PhysMemory, at: u64) -> Vec<Instruction> {
    let mut code = [0; TRACEPOINT_BYTES];
    let length = kernel.tables.read_some(memory, VirtAddr(at), &mut code);
    Decoder::with_ip(64, &code[..length], at, DecoderOptions::NONE).into_iter().collect()
}

/// The register that holds the task at `label`: the one that the tracepoint passes on in RSI.
fn task_register(kernel: &Kernel, memory: &dyn PhysMemory, label: JumpLabel) -> Option<Reg> {
    let mut changed = Vec::new();
    let mut found = None;
    for instruction in decode(kernel, memory, label.target) {
        match instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall => return found,
            FlowControl::Next | FlowControl::ConditionalBranch => {}
            _ => return None,
        }
        let only_reads = matches!(instruction.mnemonic(), Mnemonic::Test | Mnemonic::Cmp);
        if instruction.op0_kind() != OpKind::Register || only_reads {
            continue;
        }
        let to = instruction.op0_register().full_register();
        let from = instruction.op1_register();
        if to == Register::RSI {
            let is_copy = instruction.mnemonic() == Mnemonic::Mov && from.is_gpr64();
            found = (is_copy && !changed.contains(&from)).then(|| Reg::ALL[from.number()]);
        }
        changed.push(to);
    }
    None
}

/// The word that says whether a CPU is in an interrupt.
#[derive(Clone, Copy)]
pub struct PreemptCount {
    /// From the CPU's GS base.
    pub address: VirtAddr,
    pub interrupt_bits: u32,
}

impl PreemptCount {
    /// Its bits differ between releases, so we look at what an interrupt adds to it.
    pub fn find(kernel: &Kernel, memory: &dyn PhysMemory) -> Option<Self> {
        let symbol = |name| kernel.symbols.address(name);
        let hot = || Some(symbol("pcpu_hot")? + kernel.layout.as_ref()?.hot_preempt_count?);
        let address = symbol("__preempt_count").or_else(hot)?;
        let entry = symbol("irq_enter_rcu").or_else(|| symbol("irq_enter"))?;
        let is_addition = |it: &Instruction| {
            it.mnemonic() == Mnemonic::Add
                && it.op0_kind() == OpKind::Memory
                && it.memory_displacement64() == address.0
        };
        let addition = decode(kernel, memory, entry.0).into_iter().find(is_addition)?;
        let unit = u32::try_from(addition.try_immediate(1).ok()?).ok()?;
        let interrupt_bits = unit.checked_mul(MAX_INTERRUPT_DEPTH)? | SERVING_SOFTIRQ;
        (unit.is_power_of_two() && unit > SERVING_SOFTIRQ)
            .then_some(Self { address, interrupt_bits })
    }

    fn is_in_interrupt(self, cx: &Context<'_>, kernel: &Kernel) -> Option<bool> {
        let count = kernel.tables.read_u32(cx.memory, self.address + cx.cpu.gs.base).ok()?;
        Some(count & self.interrupt_bits != 0)
    }
}

pub fn on_hit(
    cx: &mut Context<'_>,
    hit: &Hit,
    kernel: &Kernel,
    tasks: &mut Tasks,
    preempt_count: Option<PreemptCount>,
) -> Option<()> {
    let (task, tables) = (hit.word(0)?, kernel.tables);
    if hit.hook == Hook::WakeupAttempt {
        let state = VirtAddr(task) + kernel.layout.as_ref()?.task_state?;
        if tables.read_u32(cx.memory, state).ok()? & hit.word(1)? as u32 == 0 {
            return None;
        }
    } else if let Some(label) = hit.word(1) {
        // While the guest traces wake-ups itself, the probe at the label's target has seen this one.
        let mut opcode = [0];
        tables.read(cx.memory, VirtAddr(label), &mut opcode).ok()?;
        if JUMPS.contains(&opcode[0]) {
            return None;
        }
    }
    let target = tasks.look_up(cx, task, false)?.id;
    let in_interrupt = preempt_count.and_then(|count| count.is_in_interrupt(cx, kernel));
    cx.emit(Source::Probe, Kind::Wakeup { target, in_interrupt });
    Some(())
}
