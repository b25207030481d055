//! The contents of a guest's files, as far as they are in its page cache. That holds far more of
//! a program than its own page tables do, and all of one that lies in the initramfs or a tmpfs.

use super::{Feature, Kernel, ReadError, error::need, space::Space};
use crate::x86::{PAGE_SIZE, PhysAddr, PhysMemory, VirtAddr};

/// Where `struct page`s start in a kernel that does not move them.
const FIXED_VMEMMAP: u64 = 0xffff_ea00_0000_0000;
/// An xarray node has 64 slots, so 11 levels cover every index.
pub(super) const SLOT_BITS: u32 = 6;
const MAX_LEVELS: usize = 11;

impl Kernel {
    /// The size of the file that the `struct file` at `file` has open.
    pub fn file_size(&self, memory: &dyn PhysMemory, file: VirtAddr) -> Result<u64, ReadError> {
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let inode = space.pointer(file + need!(layout.file_inode))?;
        Ok(space.u64(inode + need!(layout.inode_size))?)
    }

    /// The first `length` bytes of that file. Pages that are not in memory read as zeros.
    pub fn cached_file(
        &self,
        memory: &dyn PhysMemory,
        file: VirtAddr,
        length: usize,
    ) -> Result<Vec<u8>, ReadError> {
        self.require(Feature::CachedFiles)?;
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let cache = space.pointer(file + need!(layout.file_cache))?;
        let root = space.u64(cache + need!(layout.cache_root))?;
        let pages = self.first_page_structure(space)?;
        let mut bytes = vec![0; length];
        for (index, chunk) in (0u64..).zip(bytes.chunks_mut(PAGE_SIZE as usize)) {
            let Some(folio) = xarray_load(space, root, need!(layout.xa_node_slots), index)? else {
                continue;
            };
            let within = index.wrapping_sub(space.u64(folio + need!(layout.folio_index))?);
            let first = folio.0.wrapping_sub(pages) / need!(layout.page_size).max(1);
            memory.read(PhysAddr(first.wrapping_add(within).wrapping_mul(PAGE_SIZE)), chunk)?;
        }
        Ok(bytes)
    }

    /// Where the `struct page` of physical address zero lies.
    pub(super) fn first_page_structure(&self, space: Space) -> Result<u64, ReadError> {
        let base = self.symbols.address("vmemmap_base");
        Ok(base.map_or(Ok(FIXED_VMEMMAP), |base| space.u64(base))?)
    }

    /// The vDSO that the kernel maps into processes of this width.
    pub fn vdso(&self, memory: &dyn PhysMemory, bits: u8) -> Result<Vec<u8>, ReadError> {
        let space = self.space(memory);
        let (start, size) = self.vdso_place(space, bits)?;
        Ok(space.bytes(start, size as usize)?)
    }

    /// Its address in the kernel, and its size.
    pub(super) fn vdso_place(&self, space: Space, bits: u8) -> Result<(VirtAddr, u64), ReadError> {
        self.require(Feature::CachedFiles)?;
        let names = if bits == 64 {
            ["vdso_image_64", "vdso64_image"]
        } else {
            ["vdso_image_32", "vdso32_image"]
        };
        let image = self.variable(names[0]).or_else(|_| self.variable(names[1]))?;
        // `struct vdso_image` starts with the address and the size.
        Ok((space.pointer(image)?, space.u64(image + 8)?.min(64 * PAGE_SIZE)))
    }
}

/// The pointer stored at `index`. The two low bits of an entry are 2 for the array's own entries
/// (a node, or a small number that names a sibling slot), and odd for a page that has been evicted.
fn xarray_load(
    space: Space,
    mut entry: u64,
    slots: u64,
    index: u64,
) -> Result<Option<VirtAddr>, ReadError> {
    let mut covered = 0;
    for level in 0..MAX_LEVELS {
        if entry & 3 != 2 || entry < PAGE_SIZE {
            break;
        }
        let node = VirtAddr(entry - 2);
        let shift = space.u32(node)? & 63;
        if level == 0 {
            covered = shift + SLOT_BITS;
        }
        let slot = |number: u64| space.u64(node + slots + number % (1 << SLOT_BITS) * 8);
        entry = slot(index >> shift)?;
        if entry & 3 == 2 && entry >> 2 < 1 << SLOT_BITS {
            entry = slot(entry >> 2)?;
        }
    }
    let in_range = index.checked_shr(covered).unwrap_or(0) == 0;
    Ok((in_range && entry != 0 && entry & 3 == 0).then_some(VirtAddr(entry)))
}
