//! Typed reads of the kernel's address space, and the bounded walk of its linked lists.

use super::ReadError;
use crate::x86::{GuestText, MemoryError, PageTable, PhysAddr, PhysMemory, VirtAddr};
use rustc_hash::FxHashSet;

/// Guest memory, seen through the kernel's page tables.
#[derive(Clone, Copy)]
pub(super) struct Space<'a> {
    pub memory: &'a dyn PhysMemory,
    pub tables: PageTable,
    /// Where the kernel maps all of RAM in order, if that is known. Reads there need no page walk.
    pub direct_map: Option<u64>,
}

/// The direct map has at least this much of the address space to itself.
const DIRECT_MAP_BYTES: u64 = 1 << 40;

impl Space<'_> {
    fn direct(&self, at: VirtAddr) -> Option<PhysAddr> {
        let offset = at.0.wrapping_sub(self.direct_map?);
        (offset < DIRECT_MAP_BYTES).then_some(PhysAddr(offset))
    }

    fn read(&self, at: VirtAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        match self.direct(at) {
            Some(place) => self.memory.read(place, buffer),
            None => self.tables.read(self.memory, at, buffer),
        }
    }

    pub fn u64(&self, at: VirtAddr) -> Result<u64, MemoryError> {
        match self.direct(at) {
            Some(place) => self.memory.read_u64(place),
            None => self.tables.read_u64(self.memory, at),
        }
    }

    pub fn u32(&self, at: VirtAddr) -> Result<u32, MemoryError> {
        let mut bytes = [0; 4];
        self.read(at, &mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    }

    pub fn array<const N: usize>(&self, at: VirtAddr) -> Result<[u8; N], MemoryError> {
        let mut bytes = [0; N];
        self.read(at, &mut bytes)?;
        Ok(bytes)
    }

    pub fn u16(&self, at: VirtAddr) -> Result<u16, MemoryError> {
        self.array(at).map(u16::from_le_bytes)
    }

    pub fn pointer(&self, at: VirtAddr) -> Result<VirtAddr, MemoryError> {
        self.u64(at).map(VirtAddr)
    }

    /// A pointer that may be NULL.
    pub fn nullable(&self, at: VirtAddr) -> Result<Option<VirtAddr>, MemoryError> {
        Ok(Some(self.pointer(at)?).filter(|pointer| pointer.0 != 0))
    }

    pub fn bytes(&self, at: VirtAddr, length: usize) -> Result<Vec<u8>, MemoryError> {
        let mut bytes = vec![0; length];
        self.tables.read(self.memory, at, &mut bytes)?;
        Ok(bytes)
    }

    pub fn words(&self, at: VirtAddr, count: usize) -> Result<Vec<u64>, MemoryError> {
        Ok(words(&self.bytes(at, count * 8)?))
    }

    /// A C string, cut at `limit` bytes.
    pub fn text(&self, at: VirtAddr, limit: usize) -> Result<GuestText, MemoryError> {
        let mut start = [0; 64];
        if self.direct(at).is_some()
            && self.read(at, &mut start).is_ok()
            && let Some(end) = start.iter().position(|&byte| byte == 0)
        {
            return Ok(GuestText::from(&start[..end.min(limit)]));
        }
        Ok(GuestText::from(&self.tables.read_string(self.memory, at, limit)?))
    }

    /// Shows `visit` each structure that is on the `list_head` at `head` through its member at
    /// offset `link`.
    pub fn each_in_list(
        &self,
        what: &'static str,
        head: VirtAddr,
        link: u64,
        limit: usize,
        mut visit: impl FnMut(VirtAddr) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        let next = |at| self.pointer(at).map_err(|cause| ReadError::bad_pointer(what, cause));
        let mut seen = FxHashSet::default();
        let mut node = next(head)?;
        while node != head {
            if !seen.insert(node) {
                return Err(ReadError::Loop { what, at: node });
            }
            if seen.len() > limit {
                return Err(ReadError::TooLong { what, limit });
            }
            let after = next(node)?;
            visit(container_of(node, link))?;
            node = after;
        }
        Ok(())
    }
}

/// The structure whose member at `offset` lies at `member`.
pub(super) fn container_of(member: VirtAddr, offset: u64) -> VirtAddr {
    member + offset.wrapping_neg()
}

pub(super) fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

pub(super) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(super) fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// `bytes` up to the first NUL.
pub(super) fn c_string(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}
