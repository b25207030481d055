//! One limit for all the reads of a question. Each list has a limit of its own, but a hostile guest
//! can nest them: every task with a full table of descriptors, and every path as deep as can be.

use crate::x86::{MemoryError, PhysAddr, PhysMemory};
use std::cell::Cell;
use std::ops::Range;

/// The limit is this many times the size of RAM, since processes share much, within these bounds.
const TIMES_RAM: u64 = 4;
const LEAST: u64 = 1 << 20;
const MOST: u64 = 2 << 30;
const SMALLEST_READ: u64 = 8;

/// Memory in which every read fails once too much has been read.
pub struct Meter<'a> {
    memory: &'a dyn PhysMemory,
    limit: u64,
    used: Cell<u64>,
}

impl<'a> Meter<'a> {
    pub fn new(memory: &'a dyn PhysMemory) -> Self {
        let ram: u64 = memory.ram().iter().map(|range| range.end - range.start).sum();
        Self { memory, limit: ram.saturating_mul(TIMES_RAM).clamp(LEAST, MOST), used: Cell::new(0) }
    }

    /// The limit in bytes, if it has been passed.
    pub fn passed_limit(&self) -> Option<u64> {
        (self.used.get() > self.limit).then_some(self.limit)
    }
}

impl PhysMemory for Meter<'_> {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        self.used.set(self.used.get() + SMALLEST_READ.max(buffer.len() as u64));
        match self.passed_limit() {
            Some(_) => Err(MemoryError::OutsideRam(address)),
            None => self.memory.read(address, buffer),
        }
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.memory.ram()
    }
}
