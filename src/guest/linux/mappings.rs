//! A process's memory mappings, from the maple tree of Linux 6.1 and later or the list before it.

use super::{Feature, Kernel, ReadError, error::need, space::Space};
use crate::x86::{GuestText, PAGE_SIZE, PhysMemory, VirtAddr};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::{Range, RangeInclusive};

/// Twice the `vm.max_map_count` that distributions have raised theirs to.
const MAX_MAPPINGS: usize = 1 << 21;
const MAX_TREE_HEIGHT: u32 = 31;
const MAX_GIVEN_NAME: usize = 80;
const NODE_WORDS: usize = 32;
/// Values of `enum maple_type`.
const LEAF: u64 = 1;
const BRANCH: u64 = 2;
const BRANCH_WITH_GAPS: u64 = 3;

/// One line of /proc/PID/maps.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    /// The kernel's `vm_flags`.
    pub flags: u64,
    /// Where the range starts in the file, in bytes.
    pub offset: u64,
    /// The file's path, or a name such as `[stack]` or `[vdso]`.
    pub path: Option<GuestText>,
    /// The address of the `struct file`.
    pub file: Option<VirtAddr>,
    /// 0 without a file.
    pub inode: u64,
    /// The major and minor number of the file system's device.
    pub device: (u32, u32),
}

impl Mapping {
    const READ: u64 = 1 << 0;
    const WRITE: u64 = 1 << 1;
    const EXECUTE: u64 = 1 << 2;
    const MAY_SHARE: u64 = 1 << 7;

    pub fn is_executable(&self) -> bool {
        self.flags & Self::EXECUTE != 0
    }

    /// As /proc spells them: `r-xp`.
    pub fn permissions(&self) -> String {
        let letter = |flag: u64, set, clear| if self.flags & flag != 0 { set } else { clear };
        String::from_iter([
            letter(Self::READ, 'r', '-'),
            letter(Self::WRITE, 'w', '-'),
            if self.is_executable() { 'x' } else { '-' },
            letter(Self::MAY_SHARE, 's', 'p'),
        ])
    }
}

/// A walk of a maple tree that collects the entries which overlap `wanted`.
struct TreeWalk<'a> {
    space: Space<'a>,
    wanted: RangeInclusive<u64>,
    nodes: FxHashSet<u64>,
    found: Vec<VirtAddr>,
}

impl TreeWalk<'_> {
    /// Visits the node that `tagged` points at, which covers the addresses `min..=max`.
    fn node(&mut self, tagged: u64, mut min: u64, max: u64, depth: u32) -> Result<(), ReadError> {
        let what = "tree of mappings";
        let (at, kind) = (VirtAddr(tagged & !0xff), tagged >> 3 & 0xf);
        let slot_count = match kind {
            LEAF | BRANCH if depth < MAX_TREE_HEIGHT => 16,
            BRANCH_WITH_GAPS if depth < MAX_TREE_HEIGHT => 10,
            _ => return Err(ReadError::Damaged { what, at }),
        };
        if !self.nodes.insert(at.0) {
            return Err(ReadError::Loop { what, at });
        }
        if self.nodes.len().max(self.found.len()) > MAX_MAPPINGS {
            return Err(ReadError::TooLong { what, limit: MAX_MAPPINGS });
        }
        // A parent pointer, the last address of each slot but the final one, and the slots.
        let words = self.space.words(at, NODE_WORDS);
        let words = words.map_err(|cause| ReadError::bad_pointer(what, cause))?;
        let (pivots, slots) = words[1..].split_at(slot_count - 1);
        for (index, &slot) in slots[..slot_count].iter().enumerate() {
            let pivot = pivots.get(index).copied().filter(|&pivot| pivot != 0 || index == 0);
            let last = pivot.unwrap_or(max);
            // Small values are the tree's own markers.
            if slot > PAGE_SIZE && min <= *self.wanted.end() && last >= *self.wanted.start() {
                match kind {
                    LEAF => self.found.push(VirtAddr(slot)),
                    _ => self.node(slot, min, last, depth + 1)?,
                }
            }
            if last >= max {
                break;
            }
            min = last + 1;
        }
        Ok(())
    }
}

impl Kernel {
    /// The mappings of the `mm_struct` at `mm`, in order of address.
    pub fn mappings(
        &self,
        memory: &dyn PhysMemory,
        mm: VirtAddr,
    ) -> Result<Vec<Mapping>, ReadError> {
        let space = self.space(memory);
        let mut paths = FxHashMap::default();
        let areas = self.areas(space, mm, 0..=u64::MAX)?;
        areas.into_iter().map(|area| self.mapping(space, mm, area, &mut paths)).collect()
    }

    /// The mapping of `mm` that holds `address`.
    pub fn mapping_at(
        &self,
        memory: &dyn PhysMemory,
        mm: VirtAddr,
        address: VirtAddr,
    ) -> Result<Option<Mapping>, ReadError> {
        let space = self.space(memory);
        let Some(area) = self.areas(space, mm, address.0..=address.0)?.pop() else {
            return Ok(None);
        };
        let mapping = self.mapping(space, mm, area, &mut FxHashMap::default())?;
        Ok(mapping.range.contains(&address.0).then_some(mapping))
    }

    /// The `vm_area_struct`s of `mm` that overlap `wanted`.
    fn areas(
        &self,
        space: Space,
        mm: VirtAddr,
        wanted: RangeInclusive<u64>,
    ) -> Result<Vec<VirtAddr>, ReadError> {
        self.require(Feature::Mappings)?;
        let layout = self.known_layout()?;
        let Some(head) = layout.mm_list_head else {
            let root = space.u64(mm + need!(layout.mm_tree_root))?;
            let mut walk = TreeWalk { space, wanted, nodes: <_>::default(), found: Vec::new() };
            if root & 3 == 2 && root > PAGE_SIZE {
                walk.node(root, 0, u64::MAX, 0)?;
            }
            return Ok(walk.found);
        };
        let what = "list of mappings";
        let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
        let mut next = space.nullable(mm + head)?;
        while let Some(area) = next {
            if !seen.insert(area) {
                return Err(ReadError::Loop { what, at: area });
            }
            if seen.len() > MAX_MAPPINGS {
                return Err(ReadError::TooLong { what, limit: MAX_MAPPINGS });
            }
            if space.u64(area + need!(layout.vma_start))? > *wanted.end() {
                break;
            }
            if space.u64(area + need!(layout.vma_end))? > *wanted.start() {
                found.push(area);
            }
            next = space.nullable(area + need!(layout.vma_next))?;
        }
        Ok(found)
    }

    fn mapping(
        &self,
        space: Space,
        mm: VirtAddr,
        area: VirtAddr,
        paths: &mut FxHashMap<VirtAddr, Option<GuestText>>,
    ) -> Result<Mapping, ReadError> {
        let layout = self.known_layout()?;
        let start = space.u64(area + need!(layout.vma_start))?;
        let mut mapping = Mapping {
            range: start..space.u64(area + need!(layout.vma_end))?,
            flags: space.u64(area + need!(layout.vma_flags))?,
            offset: 0,
            path: None,
            file: space.nullable(area + need!(layout.vma_file))?,
            inode: 0,
            device: (0, 0),
        };
        let Some(file) = mapping.file else {
            mapping.path = self.special_name(space, mm, area, &mapping.range);
            return Ok(mapping);
        };
        mapping.offset = space.u64(area + need!(layout.vma_pgoff))?.wrapping_mul(PAGE_SIZE);
        let mut inode = space.pointer(file + need!(layout.file_inode))?;
        let opened = self.path_as_opened(space, file)?;
        if let Some((_, dentry)) = opened {
            inode = space.pointer(dentry + need!(layout.dentry_inode))?;
        }
        let path = || match opened {
            Some((mount, dentry)) => self.path_at(space, mount, dentry).ok(),
            None => self.path_of(space, file).ok(),
        };
        // Before Linux 6.2, only a mapping without a file has room for a name.
        let can_be_named = layout.vma_name != layout.vma_shared;
        let given = can_be_named.then(|| self.given_name(space, area, "anon_shmem")).flatten();
        mapping.path = given.or_else(|| paths.entry(file).or_insert_with(path).clone());
        mapping.inode = space.u64(inode + need!(layout.inode_number))?;
        let file_system = space.pointer(inode + need!(layout.inode_super))?;
        let device = space.u32(file_system + need!(layout.super_device))?;
        mapping.device = (device >> 20, device & 0xf_ffff);
        Ok(mapping)
    }

    /// From Linux 6.7, overlayfs maps a file of one of its layers, which then keeps the mount and
    /// the directory entry that the program opened.
    fn path_as_opened(
        &self,
        space: Space,
        file: VirtAddr,
    ) -> Result<Option<(VirtAddr, VirtAddr)>, ReadError> {
        // `FMODE_BACKING` has been each of these bits, and always comes with `FMODE_NOACCOUNT`.
        const BACKING: u32 = 1 << 24 | 1 << 25;
        const NOT_COUNTED: u32 = 1 << 29;
        let layout = self.known_layout()?;
        let Some((mount, dentry)) = layout.backing_mount.zip(layout.backing_dentry) else {
            return Ok(None);
        };
        let mode = space.u32(file + need!(layout.file_mode))?;
        if mode & BACKING == 0 || mode & NOT_COUNTED == 0 {
            return Ok(None);
        }
        Ok(Some((space.pointer(file + mount)?, space.pointer(file + dentry)?)))
    }

    /// `[kind:name]`, if the program has named the mapping with `prctl`.
    fn given_name(&self, space: Space, area: VirtAddr, kind: &str) -> Option<GuestText> {
        let layout = self.layout.as_ref()?;
        let name = space.nullable(area + layout.vma_name?).ok()??;
        let name = space.text(name + layout.vma_name_text?, MAX_GIVEN_NAME).ok()?;
        Some(GuestText::from(&[b"[", kind.as_bytes(), b":", name.as_bytes(), b"]"].concat()))
    }

    /// The page that /proc adds to the mappings of each 64-bit process, unless it is turned off.
    pub fn vsyscall_mapping(&self, memory: &dyn PhysMemory) -> Option<Mapping> {
        const OFF: u32 = 2;
        let (layout, space) = (self.layout.as_ref()?, self.space(memory));
        space.u32(self.symbols.address("vsyscall_mode")?).ok().filter(|&mode| mode != OFF)?;
        let area = self.symbols.address("gate_vma")?;
        let word = |offset: Option<u64>| space.u64(area + offset?).ok();
        Some(Mapping {
            range: word(layout.vma_start)?..word(layout.vma_end)?,
            flags: word(layout.vma_flags)?,
            offset: 0,
            path: Some("[vsyscall]".into()),
            file: None,
            inode: 0,
            device: (0, 0),
        })
    }

    /// The name of a mapping that has no file.
    fn special_name(
        &self,
        space: Space,
        mm: VirtAddr,
        area: VirtAddr,
        range: &Range<u64>,
    ) -> Option<GuestText> {
        let layout = self.layout.as_ref()?;
        if Some(space.pointer(area + layout.vma_ops?).ok()?) == self.special_mapping_ops {
            // A `vm_special_mapping` starts with its name.
            let special = space.pointer(area + layout.vma_private?).ok()?;
            return space.text(space.pointer(special).ok()?, 64).ok();
        }
        let of_mm = |offset: Option<u64>| space.u64(mm + offset?).ok();
        let (start, end) = (of_mm(layout.mm_start_brk)?, of_mm(layout.mm_brk)?);
        let touches_heap = range.start <= end && range.end >= start;
        // Older kernels also count a mapping that only borders on the heap.
        if touches_heap && (range.start < end && range.end > start || self.is_older_than(6, 6)) {
            return Some("[heap]".into());
        }
        if (range.start..=range.end).contains(&of_mm(layout.mm_start_stack)?) {
            return Some("[stack]".into());
        }
        self.given_name(space, area, "anon")
    }
}
