//! The pages of a process that are in memory, which are more than the processor would find. Under
//! `PROT_NONE` or a NUMA hint, Linux clears the present bit, sets bit 8, and inverts the frame
//! number so that it is of no use to speculation (L1TF).

use crate::x86::paging::{FRAME, PRESENT};
use crate::x86::{MemoryError, PageTable, PagingMode, PhysAddr, PhysMemory, VirtAddr};
use std::ops::Range;

const PROT_NONE: u64 = 1 << 8;

/// What the page tables say of an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    At(PhysAddr),
    /// The entry is empty.
    Never,
    /// The entry names a place in swap, or a page that is being moved.
    Swapped,
}

/// The meaning of an entry that is not present, at the level with this `shift`.
fn not_present(mode: PagingMode, entry: u64, shift: u32) -> Residence {
    let page = mode.leaf(entry ^ FRAME, shift).filter(|_| entry & PROT_NONE != 0);
    match page {
        Some(page) => Residence::At(page),
        None if entry == 0 => Residence::Never,
        None => Residence::Swapped,
    }
}

pub fn locate<M: PhysMemory + ?Sized>(
    tables: PageTable,
    memory: &M,
    address: VirtAddr,
) -> Result<Residence, MemoryError> {
    let (mut entry, mut depth) = (0, 0);
    let outcome = tables.walk(memory, address, |step| {
        entry = step.entry;
        depth += 1;
    });
    let is_long = matches!(tables.mode, PagingMode::Level4 | PagingMode::Level5);
    match outcome {
        Err(MemoryError::NotMapped(_)) if is_long && depth > 0 && address.0 >> 63 == 0 => {
            let shift = tables.mode.levels()[depth - 1].1;
            Ok(match not_present(tables.mode, entry, shift) {
                Residence::At(page) => Residence::At(page + address.0 % (1 << shift)),
                absent => absent,
            })
        }
        outcome => outcome.map(Residence::At),
    }
}

/// Fills `buffer` from `address`.
pub fn read<M: PhysMemory + ?Sized>(
    tables: PageTable,
    memory: &M,
    address: VirtAddr,
    buffer: &mut [u8],
) -> Result<(), MemoryError> {
    let mut done = 0;
    while done < buffer.len() {
        let at = address + done as u64;
        let end = buffer.len().min(done + at.left_in_page() as usize);
        let Residence::At(place) = locate(tables, memory, at)? else {
            return Err(MemoryError::NotMapped(at));
        };
        memory.read(place, &mut buffer[done..end])?;
        done = end;
    }
    Ok(())
}

/// Reads as much as is resident from `address` on, and says how many bytes that was.
pub fn read_some(
    tables: PageTable,
    memory: &dyn PhysMemory,
    address: VirtAddr,
    buffer: &mut [u8],
) -> usize {
    let mut done = 0;
    while done < buffer.len() {
        let at = address + done as u64;
        let end = buffer.len().min(done + at.left_in_page() as usize);
        if read(tables, memory, at, &mut buffer[done..end]).is_err() {
            break;
        }
        done = end;
    }
    done
}

/// Shows `visit` the parts of `range` in order, one for each entry that names no table.
/// The tables are 64-bit ones, and `range` lies in their lower half.
pub(super) fn each_part<E: From<MemoryError>>(
    tables: PageTable,
    memory: &dyn PhysMemory,
    range: Range<u64>,
    visit: &mut dyn FnMut(Range<u64>, Residence) -> Result<(), E>,
) -> Result<(), E> {
    parts_of_table(tables, 0, memory, range, visit)
}

/// `table.root` is a table at the level `depth`.
fn parts_of_table<E: From<MemoryError>>(
    table: PageTable,
    depth: usize,
    memory: &dyn PhysMemory,
    range: Range<u64>,
    visit: &mut dyn FnMut(Range<u64>, Residence) -> Result<(), E>,
) -> Result<(), E> {
    let shift = table.mode.levels()[depth].1;
    let size = 1u64 << shift;
    let mut start = range.start;
    while start < range.end {
        let end = (start | (size - 1)).saturating_add(1).min(range.end);
        let entry = memory.read_u64(table.root + (start >> shift) % 512 * 8)?;
        let residence = match table.mode.leaf(entry, shift) {
            _ if entry & PRESENT == 0 => Some(not_present(table.mode, entry, shift)),
            page => page.map(Residence::At),
        };
        match residence {
            Some(Residence::At(page)) => visit(start..end, Residence::At(page + start % size))?,
            Some(absent) => visit(start..end, absent)?,
            None => {
                let below = PageTable { root: PhysAddr(entry & FRAME), ..table };
                parts_of_table(below, depth + 1, memory, start..end, visit)?;
            }
        }
        start = end;
    }
    Ok(())
}
