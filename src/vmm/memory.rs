//! The guest's RAM.

use super::error::{KvmContext, VmError};
use super::layout;
use crate::target::PhysMemoryMut;
use crate::x86::{MemoryError, PhysAddr, PhysMemory};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use vm_memory::mmap::{FromRangesError, MmapRegion};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vm_memory::{GuestMemoryRegion, GuestRegionMmap};

const HUGE_PAGE: usize = 2 << 20;
/// One below the device hole, and one above.
const RAM_SLOTS: u32 = 2;

pub struct Memory {
    mapping: GuestMemoryMmap,
    ranges: Vec<Range<u64>>,
    /// `mapping` points into this, so a clone of it must not outlive `self`.
    _reserved: MmapRegion,
}

/// Cuts `ranges` out of one mapping. KVM gives a guest huge pages only if they are aligned here
/// too, and before Linux 6.7 mmap does not see to that.
#[allow(unsafe_code)]
fn map_aligned(ranges: Vec<Range<u64>>) -> Result<Memory, FromRangesError> {
    let size: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    let reserved = MmapRegion::new((size as usize).saturating_add(HUGE_PAGE))?;
    let mut next = reserved.as_ptr().wrapping_add(reserved.as_ptr().align_offset(HUGE_PAGE));
    let mut regions = Vec::new();
    for range in &ranges {
        let length = (range.end - range.start) as usize;
        // SAFETY: these bytes lie in `reserved`, which has room for all ranges after the alignment.
        let part =
            unsafe { MmapRegion::build_raw(next, length, reserved.prot(), reserved.flags())? };
        let region = GuestRegionMmap::new(part, GuestAddress(range.start));
        regions.push(region.ok_or(FromRangesError::InvalidGuestRegion)?);
        next = next.wrapping_add(length);
    }
    Ok(Memory { mapping: GuestMemoryMmap::from_regions(regions)?, ranges, _reserved: reserved })
}

impl Memory {
    pub fn new(size: u64) -> Result<Self, VmError> {
        map_aligned(layout::ram_ranges(size))
            .map_err(|cause| VmError::Reserve { mib: size >> 20, cause })
    }

    /// Memory that is not RAM, in the device hole. The guest can only read its first `read_only` bytes.
    pub(super) fn beside_ram(vm: &VmFd, read_only: u64, size: u64) -> Result<Self, VmError> {
        let [start, middle, end] = [0, read_only, size].map(|offset| layout::SIDE_MEMORY + offset);
        let memory = map_aligned(vec![start..middle, middle..end])
            .map_err(|cause| VmError::Reserve { mib: size >> 20, cause })?;
        memory.register_as(vm, &[(RAM_SLOTS, KVM_MEM_READONLY), (RAM_SLOTS + 1, 0)])?;
        Ok(memory)
    }

    /// Gives the RAM to a VM. Whoever can run that VM must keep `self` alive.
    pub(super) fn register(&self, vm: &VmFd) -> Result<(), VmError> {
        self.register_as(vm, &[(0, 0), (1, 0)])
    }

    /// With a slot and its flags for each range.
    #[allow(unsafe_code)]
    fn register_as(&self, vm: &VmFd, slots: &[(u32, u32)]) -> Result<(), VmError> {
        for (&(slot, flags), region) in slots.iter().zip(self.mapping.iter()) {
            let description = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the range is a mapping of ours, which every `Vcpu` keeps alive and
            // which is only accessed through vm-memory's volatile operations. The advice changes
            // no contents; if the host refuses it, the guest merely takes more page faults.
            unsafe {
                libc::madvise(region.as_ptr().cast(), region.len() as usize, libc::MADV_HUGEPAGE);
                vm.set_user_memory_region(description).to("map the guest's RAM")?;
            }
        }
        Ok(())
    }

    /// Replaces the RAM's contents with the start of `file`. A page is copied when it is first written.
    #[allow(unsafe_code)]
    pub(super) fn map_copy_on_write(&self, file: &File) -> io::Result<()> {
        let mut offset = 0;
        for region in self.mapping.iter() {
            let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
            let (start, length) = (region.as_ptr().cast(), region.len() as usize);
            // SAFETY: the range is a mapping of ours, which is only accessed through vm-memory's
            // volatile operations, and it stays mapped with the same rights.
            let mapped = unsafe {
                libc::mmap(start, length, region.prot(), flags, file.as_raw_fd(), offset)
            };
            if mapped == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            offset += length as libc::off_t;
        }
        Ok(())
    }

    /// For loaders and devices.
    pub fn mapping(&self) -> &GuestMemoryMmap {
        &self.mapping
    }

    /// The end of the RAM below the device hole.
    pub fn low_end(&self) -> u64 {
        self.ranges.first().map_or(0, |range| range.end)
    }

    pub fn write(&self, address: PhysAddr, bytes: &[u8]) -> Result<(), MemoryError> {
        let slice = self.mapping.get_slice(GuestAddress(address.0), bytes.len());
        slice.map_err(|_| MemoryError::OutsideRam(address))?.copy_from(bytes);
        Ok(())
    }
}

impl PhysMemoryMut for Memory {
    fn write(&self, address: PhysAddr, bytes: &[u8]) -> Result<(), MemoryError> {
        Memory::write(self, address, bytes)
    }

    fn compare_exchange(&self, address: PhysAddr, old: u64, new: u64) -> bool {
        let Ok(slice) = self.mapping.get_slice(GuestAddress(address.0), 8) else { return false };
        let Ok(word) = vm_memory::VolatileMemory::get_atomic_ref::<AtomicU64>(&slice, 0) else {
            return false;
        };
        word.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }
}

impl PhysMemory for Memory {
    #[inline]
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        let slice = self.mapping.get_slice(GuestAddress(address.0), buffer.len());
        slice.map_err(|_| MemoryError::OutsideRam(address))?.copy_to(buffer);
        Ok(())
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.ranges.clone()
    }

    /// One atomic load where it can be, as the guest may be changing the word.
    #[inline]
    fn read_u64(&self, address: PhysAddr) -> Result<u64, MemoryError> {
        if let Ok(word) = self.mapping.load(GuestAddress(address.0), Ordering::Relaxed) {
            return Ok(word);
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
    fn ram_goes_around_the_device_hole() {
        let memory = Memory::new(5 << 30).unwrap();
        assert_eq!(memory.ram(), [0..3 << 30, 4 << 30..6 << 30]);
        assert!(memory.read_u64(PhysAddr((3 << 30) - 4)).is_err());
        assert!(memory.read_u64(PhysAddr(u64::MAX - 3)).is_err());
        assert_eq!(memory.read_u64(PhysAddr((6 << 30) - 8)), Ok(0));
        let is_aligned =
            |region: &GuestRegionMmap| region.as_ptr().addr().is_multiple_of(HUGE_PAGE);
        assert!(memory.mapping.iter().all(is_aligned));
    }
}
