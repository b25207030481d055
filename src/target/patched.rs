//! A guest's RAM with probes in it. The guest executes the patched bytes, while our own reads, and
//! so every dump and disassembly, still show the original ones.

use super::PhysMemoryMut;
use crate::x86::{MemoryError, PhysAddr, PhysMemory, ProbedPlace};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

pub struct PatchedMemory {
    ram: Arc<dyn PhysMemoryMut>,
    /// For each patched byte, the guest's value and ours.
    patches: RwLock<BTreeMap<u64, (u8, u8)>>,
    /// The lowest and highest byte ever patched, so that most reads need no lock.
    lowest: AtomicU64,
    highest: AtomicU64,
    /// By the virtual address from which each holds. None is behind the end of a stub.
    stubs: RwLock<BTreeMap<u64, Option<ProbedPlace>>>,
}

impl PatchedMemory {
    pub fn new(ram: Arc<dyn PhysMemoryMut>) -> Self {
        let (patches, stubs) = (RwLock::default(), RwLock::default());
        Self { ram, patches, lowest: u64::MAX.into(), highest: 0.into(), stubs }
    }

    pub fn write(&self, address: PhysAddr, bytes: &[u8]) -> Result<(), MemoryError> {
        self.ram.write(address, bytes)
    }

    pub fn compare_exchange(&self, address: PhysAddr, old: u64, new: u64) -> bool {
        self.ram.compare_exchange(address, old, new)
    }

    /// Reads the bytes that the guest sees.
    #[inline]
    pub fn read_patched(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        self.ram.read(address, buffer)
    }

    /// Replaces one byte. No vCPU may be running.
    pub fn patch(&self, address: PhysAddr, ours: u8) -> Result<(), MemoryError> {
        let mut original = [0];
        self.read(address, &mut original)?;
        self.lowest.fetch_min(address.0, Relaxed);
        self.highest.fetch_max(address.0, Relaxed);
        let mut patches = self.patches.write().unwrap_or_else(PoisonError::into_inner);
        patches.insert(address.0, (original[0], ours));
        self.write(address, &[ours])
    }

    /// Forgets a patch: from now on reads show what the guest sees.
    pub fn unpatch(&self, address: PhysAddr) {
        self.patches.write().unwrap_or_else(PoisonError::into_inner).remove(&address.0);
    }

    /// Notes what the addresses of a stub stand for, each up to the next, or to the stub's `end`.
    pub fn describe_stub(&self, end: u64, places: &[(u64, ProbedPlace)]) {
        let mut stubs = self.stubs.write().unwrap_or_else(PoisonError::into_inner);
        stubs.entry(end).or_default();
        stubs.extend(places.iter().map(|&(address, place)| (address, Some(place))));
    }

    pub fn forget_stub(&self, stub: &Range<u64>) {
        let mut stubs = self.stubs.write().unwrap_or_else(PoisonError::into_inner);
        stubs.extract_if(stub.clone(), |_, _| true).for_each(drop);
    }

    #[inline]
    fn may_be_patched(&self, start: u64, length: usize) -> bool {
        start <= self.highest.load(Relaxed)
            && start.saturating_add(length as u64) > self.lowest.load(Relaxed)
    }
}

impl PhysMemory for PatchedMemory {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        self.read_patched(address, buffer)?;
        if self.may_be_patched(address.0, buffer.len()) {
            let patches = self.patches.read().unwrap_or_else(PoisonError::into_inner);
            let range = address.0..address.0 + buffer.len() as u64;
            for (at, &(original, ours)) in patches.range(range) {
                let byte = &mut buffer[(at - address.0) as usize];
                if *byte == ours {
                    *byte = original;
                }
            }
        }
        Ok(())
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.ram.ram()
    }

    fn probed_place(&self, ip: u64) -> Option<ProbedPlace> {
        let stubs = self.stubs.read().unwrap_or_else(PoisonError::into_inner);
        *stubs.range(..=ip).next_back()?.1
    }

    #[inline]
    fn read_u64(&self, address: PhysAddr) -> Result<u64, MemoryError> {
        if !self.may_be_patched(address.0, 8) {
            return self.ram.read_u64(address);
        }
        let mut bytes = [0; 8];
        self.read(address, &mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_show_the_original_of_a_patched_byte() {
        let memory = PatchedMemory::new(Arc::new(std::sync::Mutex::new(vec![0u8; 0x200])));
        memory.write(PhysAddr(0x100), &[1, 2, 3, 4, 5, 6, 7, 8]).unwrap();
        memory.patch(PhysAddr(0x101), 0xe6).unwrap();
        let mut raw = [0; 3];
        memory.read_patched(PhysAddr(0x100), &mut raw).unwrap();
        assert_eq!(raw, [1, 0xe6, 3]);
        assert_eq!(memory.read_u64(PhysAddr(0x100)), Ok(0x0807_0605_0403_0201));
        memory.unpatch(PhysAddr(0x101));
        assert_eq!(memory.read_u64(PhysAddr(0x100)), Ok(0x0807_0605_0403_e601));
    }
}
