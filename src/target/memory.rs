//! A machine that can be read, and memory that can be written.

use crate::x86::{CpuState, MemoryError, PageTable, PhysAddr, PhysMemory};

/// A machine that stands still.
pub trait Target: PhysMemory {
    /// The registers of each vCPU, by index. None for a guest that another VMM has paused.
    fn vcpus(&self) -> &[CpuState];

    /// The kernel's own page tables, where a dump names them.
    fn kernel_tables(&self) -> Option<PageTable> {
        None
    }
}

/// The RAM of a running guest.
pub trait PhysMemoryMut: PhysMemory + Send + Sync {
    fn write(&self, address: PhysAddr, bytes: &[u8]) -> Result<(), MemoryError>;

    /// Replaces the aligned word at `address` in one step, if it is still `old`, and says whether it did.
    fn compare_exchange(&self, _address: PhysAddr, _old: u64, _new: u64) -> bool {
        false
    }
}

/// RAM that starts at address zero.
#[cfg(test)]
mod fixture {
    use super::*;
    use crate::util::lock;
    use std::sync::Mutex;

    impl PhysMemory for Mutex<Vec<u8>> {
        fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
            lock(self).read(address, buffer)
        }

        fn ram(&self) -> Vec<std::ops::Range<u64>> {
            lock(self).ram()
        }
    }

    impl PhysMemoryMut for Mutex<Vec<u8>> {
        fn write(&self, address: PhysAddr, bytes: &[u8]) -> Result<(), MemoryError> {
            lock(self)[address.0 as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }
    }
}
