//! The addresses at which a paused guest will go on with kernel code, other than behind a call.

use crate::guest::linux::{KERNEL_MAP, Kernel};
use crate::target::PatchedMemory;
use crate::x86::{CpuState, Reg, VirtAddr};
use zerocopy::IntoBytes;

const KERNEL_CS: u16 = 0x10;
/// No kernel stack is larger, even with KASAN.
const MAX_STACK: u64 = 32 << 10;

/// Those of the vCPUs, and of each interrupt's frame on a stack. A frame that is no longer in use
/// may be among them. None if the stacks of the tasks cannot be read.
pub fn addresses(kernel: &Kernel, memory: &PatchedMemory, vcpus: &[CpuState]) -> Option<Vec<u64>> {
    let mut found: Vec<_> = vcpus.iter().map(|cpu| cpu.rip).collect();
    let mut running = Vec::new();
    for (index, cpu) in vcpus.iter().enumerate() {
        if !cpu.in_user_mode() {
            // This may be a stack for interrupts. A guard page ends it.
            scan(kernel, memory, cpu.general[Reg::Rsp as usize], MAX_STACK, &mut found);
            running.extend(kernel.current_task(memory, index).ok());
        }
    }
    let tasks = kernel.tasks(memory).ok()?;
    if tasks.is_empty() {
        return Some(found);
    }
    let layout = kernel.layout.as_ref()?;
    let (stack, saved_sp) = (layout.task_stack?, layout.task_thread_sp?);
    let word = |address| kernel.tables.read_u64(memory, address).ok();
    for task in tasks.iter().map(|task| task.address).chain(running.iter().copied()) {
        // A task that has ended has no stack.
        let base @ 1.. = word(task + stack)? else { continue };
        let start = if running.contains(&task) { base } else { word(task + saved_sp)? };
        let top = kernel.user_frame(memory, task).ok()?;
        scan(kernel, memory, start, top.0.saturating_sub(start), &mut found);
    }
    Some(found)
}

fn scan(kernel: &Kernel, memory: &PatchedMemory, start: u64, bytes: u64, found: &mut Vec<u64>) {
    let mut words = vec![0u64; (bytes.min(MAX_STACK) / 8) as usize];
    let present = kernel.tables.read_some(memory, VirtAddr(start & !7), words.as_mut_bytes());
    for pair in words[..present / 8].windows(2) {
        if pair[0] >= KERNEL_MAP.start && pair[1] as u16 == KERNEL_CS {
            found.push(pair[0]);
        }
    }
}
