//! Side memory: reading and writing it, mapping it into the kernel, and sharing out its room for stubs.
//! It lasts as long as the guest, since a task that was preempted in a stub has to find it again.

use super::NotInline;
use super::layout::{self, BASE, CODE_END, HUGE_PAGE, WRITABLE};
use crate::target::{PatchedMemory, PhysMemoryMut};
use crate::util::{LogError, lock};
use crate::x86::paging::{self, LARGE, PRESENT};
use crate::x86::{PageTable, PhysAddr, PhysMemory, VirtAddr};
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
    /// There is no room below this.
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
        interrupted: impl FnOnce() -> Option<Vec<u64>>,
    ) -> u32 {
        let code = &mut *lock(&self.code);
        if !code.used.is_empty()
            && let Some(interrupted) = interrupted()
        {
            let is_free = |stub: &mut Range<u64>| !interrupted.iter().any(|ip| stub.contains(ip));
            for stub in code.used.extract_if(.., is_free) {
                memory.forget_stub(&stub);
            }
        }
        code.next = BASE;
        code.generation = code.generation.checked_add(1).unwrap_or(1);
        code.generation
    }

    /// The address of room for a stub of `length` bytes.
    pub(super) fn reserve(&self, length: u64) -> Result<u64, NotInline> {
        let Code { used, next, .. } = &mut *lock(&self.code);
        let length = length.next_multiple_of(STUB_ALIGNMENT);
        let mut position = used.partition_point(|stub| stub.end <= *next);
        while let Some(stub) = used.get(position).filter(|stub| stub.start < *next + length) {
            *next = stub.end;
            position += 1;
        }
        let start = *next;
        if start + length > BASE + CODE_END {
            return Err(NotInline::NoRoom);
        }
        *next += length;
        used.insert(position, start..*next);
        Ok(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_in_which_a_task_stands_is_not_written_over() {
        let ram = || Arc::new(Mutex::new(Vec::new()));
        let (side, memory) = (SideMemory::new(ram(), PhysAddr(0), 1), PatchedMemory::new(ram()));
        let reserve = |lengths: [u64; 3]| lengths.map(|it| side.reserve(it).unwrap() - BASE);
        side.new_generation(&memory, || Some(Vec::new()));
        assert_eq!(reserve([100, 64, 64]), [0, 128, 192]);
        side.new_generation(&memory, || Some(vec![BASE + 130]));
        assert_eq!(reserve([64, 100, 64]), [0, 192, 320]);
        side.new_generation(&memory, || None);
        assert_eq!(reserve([100, 64, 64]), [384, 512, 576]);
        assert_eq!(side.reserve(CODE_END), Err(NotInline::NoRoom));
    }
}
