//! Side memory: reading and writing it, mapping it into the kernel, and sharing out its room for stubs.
//! It lasts as long as the guest, since a task that was preempted in a stub has to find it again.

use super::NotInline;
use super::layout::{self, BASE, CODE_END, HUGE_PAGE, WRITABLE};
use crate::target::{PatchedMemory, PhysMemoryMut};
use crate::util::{LogError, lock};
use crate::x86::paging::{self, LARGE, PRESENT};
use crate::x86::{PageTable, PhysAddr, PhysMemory, VirtAddr};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const NO_EXECUTE: u64 = 1 << 63;
const STUB_ALIGNMENT: u64 = 64;

pub struct SideMemory {
    memory: Arc<dyn PhysMemoryMut>,
    start: PhysAddr,
    pub vcpus: usize,
    code: Mutex<Code>,
}

/// The room for stubs, by their addresses in the guest.
#[derive(Default)]
struct Code {
    generation: u32,
    /// In order of address.
    used: Vec<Range<u64>>,
    /// Where the search for room goes on. Room is used again as late as can be, since a thread that
    /// is about to end is on no list, and may yet have been preempted in a stub.
    next: u64,
}

impl SideMemory {
    /// `memory` has [`layout::size`] bytes from `start`.
    pub fn new(memory: Arc<dyn PhysMemoryMut>, start: PhysAddr, vcpus: usize) -> Self {
        Self { memory, start, vcpus, code: Mutex::default() }
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        self.read_bytes(offset, value.as_mut_bytes());
        value
    }

    pub fn read_bytes(&self, offset: u64, bytes: &mut [u8]) {
        self.memory.read(self.start + offset, bytes).log_error("read side memory");
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: u64, value: &T) {
        self.memory.write(self.start + offset, value.as_bytes()).log_error("write side memory");
    }

    /// Puts it in the page directory of the kernel's image, which all the kernel's roots share.
    pub fn map(
        &self,
        memory: &PatchedMemory,
        tables: PageTable,
        has_no_execute: bool,
    ) -> Result<(), NotInline> {
        let mut first = None;
        // The walk fails where nothing is mapped yet, and has shown the entry by then.
        let _ = tables.walk(memory, VirtAddr(BASE), |step| {
            first = first.or((step.level == "PD").then_some(step.address));
        });
        let first = first.ok_or(NotInline::AddressesTaken)?;
        let mut entries = Vec::new();
        for offset in (0..layout::size(self.vcpus)).step_by(HUGE_PAGE as usize) {
            let mut entry = (self.start + offset).0 | PRESENT | LARGE | ACCESSED;
            if offset >= CODE_END && has_no_execute {
                entry |= NO_EXECUTE;
            }
            if offset >= WRITABLE {
                entry |= paging::WRITABLE | DIRTY;
            }
            let old = memory.read_u64(first + 8 * entries.len() as u64);
            if old != Ok(0) && old != Ok(entry) {
                return Err(NotInline::AddressesTaken);
            }
            entries.push(entry);
        }
        memory.write(first, entries.as_bytes()).or(Err(NotInline::AddressesTaken))
    }

    /// Begins a generation of stubs, and returns its number. Of the earlier ones, only those stay
    /// in which the guest will go on at one of the `interrupted` addresses; all, if those are unknown.
    pub fn new_generation(
        &self,
        memory: &PatchedMemory,
        interrupted: impl FnOnce() -> Option<BTreeSet<u64>>,
    ) -> u32 {
        let code = &mut *lock(&self.code);
        if !code.used.is_empty()
            && let Some(interrupted) = interrupted()
        {
            let is_free = |stub: &mut Range<u64>| interrupted.range(stub.clone()).next().is_none();
            for stub in code.used.extract_if(.., is_free) {
                memory.forget_stub(&stub);
            }
        }
        code.generation = code.generation.checked_add(1).unwrap_or(1);
        code.generation
    }

    /// The address of room for a stub of `length` bytes.
    pub(super) fn reserve(&self, length: u64) -> Result<u64, NotInline> {
        let code = &mut *lock(&self.code);
        let length = length.next_multiple_of(STUB_ALIGNMENT);
        let found =
            code.room_from(code.next.max(BASE), length).or_else(|| code.room_from(BASE, length));
        let (position, start) = found.ok_or(NotInline::NoRoom)?;
        code.next = start + length;
        code.used.insert(position, start..code.next);
        Ok(start)
    }
}

impl Code {
    /// The first gap of `length` bytes from `start` on: its position in `used`, and its address.
    fn room_from(&self, mut start: u64, length: u64) -> Option<(usize, u64)> {
        let mut position = self.used.partition_point(|stub| stub.end <= start);
        while let Some(stub) = self.used.get(position).filter(|stub| stub.start < start + length) {
            start = stub.end;
            position += 1;
        }
        (start + length <= BASE + CODE_END).then_some((position, start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_in_which_a_task_stands_is_not_written_over() {
        let ram = || Arc::new(Mutex::new(Vec::new()));
        let (side, memory) = (SideMemory::new(ram(), PhysAddr(0), 1), PatchedMemory::new(ram()));
        let reserve = |length| side.reserve(length).map(|start| start - BASE);
        assert_eq!([100, 64, 64].map(reserve), [Ok(0), Ok(128), Ok(192)]);
        side.new_generation(&memory, || Some([BASE + 130].into()));
        assert_eq!([CODE_END - 256, 128, 64].map(reserve), [Ok(256), Ok(0), Ok(192)]);
        side.new_generation(&memory, || None);
        assert_eq!(reserve(64), Err(NotInline::NoRoom));
    }
}
