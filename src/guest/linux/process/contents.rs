//! Where the bytes of a mapping are. The page tables hold only what the process has touched since
//! its fork; the page cache often holds the rest of a file.

use super::ProcessReader;
use crate::guest::linux::page_cache::SLOT_BITS;
use crate::guest::linux::resident::{self, Residence};
use crate::guest::linux::{Feature, Mapping, ReadError, error::need};
use crate::x86::{PAGE_SIZE, PhysAddr, VirtAddr};
use std::ops::Range;

/// Enough for 16 GiB of which no two pages are neighbours.
const MAX_RUNS: usize = 1 << 22;
/// Flags of a mapping whose missing pages come from somewhere other than zeros or the page cache:
/// VM_UFFD_MISSING, VM_PFNMAP, VM_IO, VM_DONTEXPAND and VM_HUGETLB.
const FILLED_ELSEWHERE: u64 = 0x200 | 0x400 | 0x4000 | 0x4_0000 | 0x40_0000;
/// The end of the lower half with five levels.
const USER_END: u64 = 1 << 56;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    At(PhysAddr),
    /// Anonymous memory that has not been written, which the process would read as zeros.
    Untouched,
    Swapped,
    /// A part of a file that is not in the page cache, or what a driver would provide.
    NotLoaded,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub range: Range<u64>,
    pub content: Content,
}

/// Adds a run behind the others, or makes the last one longer.
fn append(runs: &mut Vec<Run>, range: Range<u64>, content: Content) -> Result<(), ReadError> {
    let continues = |last: &&mut Run| match last.content {
        Content::At(start) => content == Content::At(start + (last.range.end - last.range.start)),
        other => content == other,
    };
    if range.is_empty() {
        return Ok(());
    }
    match runs.last_mut().filter(continues) {
        Some(last) => last.range.end = range.end,
        None => runs.push(Run { range, content }),
    }
    if runs.len() > MAX_RUNS {
        return Err(ReadError::TooLong { what: "page table", limit: MAX_RUNS });
    }
    Ok(())
}

/// Takes a range of a file's page numbers, and where the first of them is.
type VisitCached<'a> = &'a mut dyn FnMut(Range<u64>, PhysAddr) -> Result<(), ReadError>;

impl ProcessReader<'_> {
    /// All of `range`, which is whole pages of `mapping`, in order.
    pub fn contents(
        &self,
        mm: VirtAddr,
        mapping: &Mapping,
        range: Range<u64>,
    ) -> Result<Vec<Run>, ReadError> {
        let is_aligned = (range.start | range.end | mapping.range.start).is_multiple_of(PAGE_SIZE);
        if !is_aligned || range.start < mapping.range.start || range.end > USER_END {
            return Err(ReadError::Damaged { what: "mapping", at: VirtAddr(mapping.range.start) });
        }
        let mut by_tables = Vec::new();
        resident::each_part(self.tables_of(mm)?, self.space.memory, range, &mut |part, place| {
            let content = match place {
                Residence::At(start) => Content::At(start),
                Residence::Never => Content::Untouched,
                Residence::Swapped => Content::Swapped,
            };
            append(&mut by_tables, part, content)
        })?;
        let mut runs = Vec::new();
        for Run { range, content } in by_tables {
            match content {
                Content::Untouched => self.append_unmapped(&mut runs, mapping, range)?,
                _ => append(&mut runs, range, content)?,
            }
        }
        Ok(runs)
    }

    /// What the kernel would map in `range` at the next fault, as far as that is in memory.
    fn append_unmapped(
        &self,
        runs: &mut Vec<Run>,
        mapping: &Mapping,
        range: Range<u64>,
    ) -> Result<(), ReadError> {
        let is_plain = mapping.flags & FILLED_ELSEWHERE == 0;
        let is_vdso = mapping.path.as_ref().is_some_and(|path| path.as_bytes() == b"[vdso]");
        let first = mapping.offset / PAGE_SIZE + (range.start - mapping.range.start) / PAGE_SIZE;
        let wanted = first..first + (range.end - range.start) / PAGE_SIZE;
        let mut done = range.start;
        let mut visit = |pages: Range<u64>, place| {
            let address = |page: u64| range.start + (page - first) * PAGE_SIZE;
            append(runs, done..address(pages.start), Content::NotLoaded)?;
            done = address(pages.end);
            append(runs, address(pages.start)..done, Content::At(place))
        };
        let outcome = match mapping.file {
            None if is_plain => return append(runs, range, Content::Untouched),
            None if is_vdso => self.each_vdso_page(mapping, wanted, &mut visit),
            Some(file) if is_plain => self.each_cached(file, wanted, &mut visit),
            _ => Ok(()),
        };
        match outcome {
            Ok(()) => {}
            Err(
                error @ (ReadError::UnknownOffset(_)
                | ReadError::MissingSymbol(_)
                | ReadError::TurnedOff(_)),
            ) => log::debug!("the page cache cannot be searched: {error}"),
            Err(error) => return Err(error),
        }
        append(runs, done..range.end, Content::NotLoaded)
    }

    fn each_vdso_page(
        &self,
        mapping: &Mapping,
        wanted: Range<u64>,
        visit: VisitCached,
    ) -> Result<(), ReadError> {
        let bits = if mapping.range.start >> 32 == 0 { 32 } else { 64 };
        let (start, size) = self.kernel.vdso_place(self.space, bits)?;
        for page in wanted.start..wanted.end.min(size / PAGE_SIZE) {
            let place = self.space.tables.translate(self.space.memory, start + page * PAGE_SIZE)?;
            visit(page..page + 1, place)?;
        }
        Ok(())
    }

    fn each_cached(
        &self,
        file: VirtAddr,
        wanted: Range<u64>,
        visit: VisitCached,
    ) -> Result<(), ReadError> {
        self.kernel.require(Feature::CachedFiles)?;
        let (layout, space) = (self.layout, self.space);
        let cache = space.pointer(file + need!(layout.file_cache))?;
        let root = space.u64(cache + need!(layout.cache_root))?;
        // A root that is no node is the entry of page 0.
        let covered = match root & 3 {
            2 if root > PAGE_SIZE => (space.u32(VirtAddr(root - 2))? & 0xff) + SLOT_BITS,
            _ => 0,
        };
        let end = wanted.end.min(1u64.checked_shl(covered).unwrap_or(u64::MAX));
        self.each_below(root, covered, wanted.start..end, visit)
    }

    /// The `wanted` pages of an xarray's `entry`, which covers `1 << covered` of them.
    fn each_below(
        &self,
        entry: u64,
        covered: u32,
        wanted: Range<u64>,
        visit: VisitCached,
    ) -> Result<(), ReadError> {
        let (layout, space) = (self.layout, self.space);
        // Small values are the array's own markers, and odd ones are left by evicted pages.
        if wanted.is_empty() || entry <= PAGE_SIZE || entry & 1 != 0 {
            return Ok(());
        }
        if entry & 2 == 0 {
            let place = self.place_in_folio(VirtAddr(entry), wanted.start)?;
            return place.map_or(Ok(()), |place| visit(wanted, place));
        }
        let node = VirtAddr(entry - 2);
        let shift = space.u32(node)? & 0xff;
        if shift + SLOT_BITS != covered || shift >= u64::BITS {
            return Err(ReadError::Damaged { what: "page cache", at: node });
        }
        let slots = node + need!(layout.xa_node_slots);
        let slot = |number: u64| space.u64(slots + number % (1 << SLOT_BITS) * 8);
        let mut start = wanted.start;
        while start < wanted.end {
            let end = (start | ((1 << shift) - 1)).saturating_add(1).min(wanted.end);
            let mut below = slot(start >> shift)?;
            // A large folio has one slot, and its other slots give that one's number.
            if below & 3 == 2 && below >> 2 < 1 << SLOT_BITS {
                below = slot(below >> 2)?;
            }
            self.each_below(below, shift, start..end, visit)?;
            start = end;
        }
        Ok(())
    }

    /// Where the file's page `index` is. None while the folio has not been filled.
    fn place_in_folio(&self, folio: VirtAddr, index: u64) -> Result<Option<PhysAddr>, ReadError> {
        let (kernel, layout, space) = (self.kernel, self.layout, self.space);
        let by_release = || if kernel.is_older_than(6, 6) { 2 } else { 3 };
        let filled = kernel.up_to_date_bit.unwrap_or_else(by_release) % u64::BITS;
        // A page starts with its flags.
        if space.u64(folio)? >> filled & 1 == 0 {
            return Ok(None);
        }
        let pages = self.first_page_structure.get_or_init(|| kernel.first_page_structure(space));
        let frame = folio.0.wrapping_sub(pages.clone()?) / need!(layout.page_size).max(1);
        let within = index.wrapping_sub(space.u64(folio + need!(layout.folio_index))?);
        Ok(Some(PhysAddr(frame.wrapping_add(within).wrapping_mul(PAGE_SIZE))))
    }
}
