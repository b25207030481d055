//! The ranges of RAM that a dump holds, and those that it is known to lack.

use super::error::Partial;
use crate::x86::{MemoryError, PAGE_SIZE, PhysAddr};
use std::ops::Range;

/// A range of guest RAM, and where its first byte lies among those that the dump stores.
pub(super) struct Segment {
    pub ram: Range<u64>,
    pub offset: u64,
}

pub(super) struct Segments {
    /// In order, without overlaps.
    stored: Vec<Segment>,
    /// All that the guest had, in order.
    ram: Vec<Range<u64>>,
    pub partial: Option<Partial>,
}

/// Joins the ranges that touch or overlap. They come in order of their starts.
fn joined(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    joined
}

impl Segments {
    pub fn new(mut stored: Vec<Segment>, mut ram: Vec<Range<u64>>) -> Self {
        // A dump by virtual address (`dump-guest-memory -p`) lists the same RAM many times.
        stored.sort_by_key(|segment| segment.ram.start);
        let mut covered = 0;
        stored.retain_mut(|segment| {
            if segment.ram.is_empty() || segment.ram.end <= covered {
                return false;
            }
            let overlap = covered.saturating_sub(segment.ram.start);
            segment.ram.start += overlap;
            segment.offset += overlap;
            covered = segment.ram.end;
            true
        });
        ram.sort_by_key(|range| range.start);
        let ram = joined(ram.into_iter());
        let all = ram.iter().map(|range| range.end - range.start).sum::<u64>() / PAGE_SIZE;
        let held = stored.iter().map(|it| it.ram.end - it.ram.start).sum::<u64>() / PAGE_SIZE;
        let partial = (held < all).then(|| Partial::Filtered { absent: all - held, all });
        Self { stored, ram, partial }
    }

    /// Where the byte at `address` is stored, and how many bytes lie in order from there.
    pub fn find(&self, address: PhysAddr) -> Result<(u64, u64), MemoryError> {
        let next = self.stored.partition_point(|segment| segment.ram.end <= address.0);
        match self.stored.get(next).filter(|segment| segment.ram.contains(&address.0)) {
            Some(Segment { ram, offset }) => {
                Ok((offset + (address.0 - ram.start), ram.end - address.0))
            }
            None if self.may_be_ram(address) => Err(MemoryError::NotInDump(address)),
            None => Err(MemoryError::OutsideRam(address)),
        }
    }

    fn may_be_ram(&self, address: PhysAddr) -> bool {
        let next = self.ram.partition_point(|range| range.end <= address.0);
        matches!(self.partial, Some(Partial::NoPageTables(_) | Partial::Unfinished))
            || self.ram.get(next).is_some_and(|range| range.contains(&address.0))
    }

    pub fn stored(&self) -> Vec<Range<u64>> {
        joined(self.stored.iter().map(|segment| segment.ram.clone()))
    }
}
