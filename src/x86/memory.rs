//! Guest-physical memory, which is all that a page walk needs.

use super::{PhysAddr, VirtAddr};
use std::ops::Range;

/// Why guest memory could not be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum MemoryError {
    /// The physical address is not backed by RAM.
    #[error("physical address {0} is outside the guest's RAM")]
    OutsideRam(PhysAddr),
    /// The page walk found no present entry.
    #[error("virtual address {0} is not mapped")]
    NotMapped(VirtAddr),
    #[error("physical address {0} was left out of the dump")]
    NotInDump(PhysAddr),
    #[error("the dump's copy of physical address {0} is damaged")]
    DamagedInDump(PhysAddr),
}

impl MemoryError {
    /// Whether the guest itself could have read the address.
    pub fn is_the_dumps_fault(self) -> bool {
        matches!(self, Self::NotInDump(_) | Self::DamagedInDump(_))
    }
}

/// The place in the guest's own code for which an address in a probe's stub stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProbedPlace {
    pub ip: u64,
    /// What the stub has put on the stack.
    pub stack_bytes: u64,
}

/// Guest-physical memory. Reads show the guest's own bytes, never a probe's patch.
pub trait PhysMemory {
    /// Fills `buffer` from `address`, or fails if any part lies outside RAM.
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError>;

    /// The ranges that hold RAM, in ascending order. RAM has holes.
    fn ram(&self) -> Vec<Range<u64>>;

    /// Reads one little-endian word.
    fn read_u64(&self, address: PhysAddr) -> Result<u64, MemoryError> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// None unless the virtual address `ip` is in the stub of an inline probe.
    fn probed_place(&self, _ip: u64) -> Option<ProbedPlace> {
        None
    }
}

/// RAM that starts at address zero.
impl PhysMemory for Vec<u8> {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        let source = self
            .get(address.0 as usize..)
            .and_then(|rest| rest.get(..buffer.len()))
            .ok_or(MemoryError::OutsideRam(address))?;
        buffer.copy_from_slice(source);
        Ok(())
    }

    fn ram(&self) -> Vec<Range<u64>> {
        std::iter::once(0..self.len() as u64).collect()
    }
}
