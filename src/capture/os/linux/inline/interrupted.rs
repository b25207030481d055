//! The addresses at which a paused guest will go on with kernel code, other than behind a call.

use crate::guest::linux::{KERNEL_MAP, Kernel};
use crate::target::PatchedMemory;
use crate::x86::{CpuState, Reg, VirtAddr};
use std::collections::BTreeSet;
use zerocopy::IntoBytes;

const KERNEL_CS: u16 = 0x10;
/// No kernel stack is larger, even with KASAN.
const MAX_STACK: u64 = 32 << 10;
/// Far more than the stacks of a hundred thousand tasks hold.
const MAX_SCANNED: u64 = 256 << 20;
const MAX_FOUND: usize = 1 << 16;

struct Scan<'a> {
    kernel: &'a Kernel,
    memory: &'a PatchedMemory,
    bytes_left: u64,
    found: BTreeSet<u64>,
}

/// Those of the vCPUs, and of each interrupt's frame on a stack. A frame that is no longer in use
/// may be among them. None if the stacks of the tasks cannot be read.
pub fn addresses(
    kernel: &Kernel,
    memory: &PatchedMemory,
    vcpus: &[CpuState],
) -> Option<BTreeSet<u64>> {
    let found = vcpus.iter().map(|cpu| cpu.rip).collect();
    let mut scan = Scan { kernel, memory, bytes_left: MAX_SCANNED, found };
    let mut running = Vec::new();
    for (index, cpu) in vcpus.iter().enumerate().filter(|(_, cpu)| !cpu.in_user_mode()) {
        // This may be a stack for interrupts. A guard page ends it.
        scan.stack(cpu.general[Reg::Rsp as usize], MAX_STACK)?;
        running.extend(kernel.current_task(memory, index).ok());
    }
    let tasks = kernel.tasks(memory).ok()?;
    if tasks.is_empty() {
        return Some(scan.found);
    }
    let layout = kernel.layout.as_ref()?;
    // Without these, only the first thread of each process is listed.
    layout.task_signal.and(layout.signal_thread_head).and(layout.task_thread_node)?;
    let (stack, saved_sp) = (layout.task_stack?, layout.task_thread_sp?);
    let word = |address| kernel.tables.read_u64(memory, address).ok();
    for task in tasks.iter().map(|task| task.address).chain(running.iter().copied()) {
        // A task that has ended has no stack.
        let base @ 1.. = word(task + stack)? else { continue };
        let start = if running.contains(&task) { base } else { word(task + saved_sp)? };
        let top = kernel.user_frame(memory, task).ok()?;
        scan.stack(start, top.0.saturating_sub(start).min(MAX_STACK))?;
    }
    Some(scan.found)
}

impl Scan<'_> {
    /// None past a limit.
    fn stack(&mut self, start: u64, bytes: u64) -> Option<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes)?;
        let mut words = vec![0u64; bytes as usize / 8];
        let start = VirtAddr(start & !7);
        let present = self.kernel.tables.read_some(self.memory, start, words.as_mut_bytes());
        for pair in words[..present / 8].windows(2) {
            if pair[0] >= KERNEL_MAP.start && pair[1] as u16 == KERNEL_CS {
                self.found.insert(pair[0]);
            }
        }
        (self.found.len() <= MAX_FOUND).then_some(())
    }
}
