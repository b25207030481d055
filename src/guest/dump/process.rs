//! The core of one process. Its plan is made beside the guest's memory, and the pages are then
//! fetched by their physical addresses. What is not known is in no segment, so that gdb says so.

use super::process_notes::{self, ProcessNotes, add_words};
use super::write::create_file;
use crate::guest::linux::Mapping;
use crate::x86::{MemoryError, PAGE_SIZE, PhysAddr, PhysMemory};
use object::elf;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::os::unix::fs::FileExt;
use std::{io, ops::Range, path::Path};

/// Segments and extents together. The plan has to fit a frame of the control socket.
const MAX_PARTS: usize = 1 << 21;
/// Up to this many zeros are a hole in the file, and do not start a new segment.
const LONGEST_HOLE: u64 = 64 * PAGE_SIZE;
/// The most that is fetched at once.
const BATCH: u64 = 8 << 20;
/// In the file header, this count says that the real one is in the first section header.
const MANY_SEGMENTS: u64 = 0xffff;

#[derive(Debug, Serialize, Deserialize)]
struct Segment {
    start: u64,
    size: u64,
    /// From the start of the first segment's bytes.
    offset: u64,
    /// The rest is zeros.
    stored: u64,
    flags: u8,
}

/// Bytes that are neighbours both in RAM and in the file.
#[derive(Debug, Serialize, Deserialize)]
struct Extent {
    offset: u64,
    ram: Range<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessCore {
    bits: u8,
    notes: ByteBuf,
    segments: Vec<Segment>,
    extents: Vec<Extent>,
    /// What the core lacks.
    pub warnings: Vec<String>,
}

/// The bytes of `ranges`, one after the other. What passes the size of a batch is left out.
pub fn read_batch(memory: &dyn PhysMemory, ranges: &[Range<u64>]) -> Result<Vec<u8>, MemoryError> {
    let mut bytes = Vec::new();
    for range in ranges {
        let start = bytes.len();
        let size = range.end.saturating_sub(range.start).min(BATCH - start as u64);
        bytes.resize(start + size as usize, 0);
        memory.read(PhysAddr(range.start), &mut bytes[start..])?;
    }
    Ok(bytes)
}

impl ProcessCore {
    pub fn new(notes: ProcessNotes) -> Self {
        let (bits, notes) = (notes.bits, notes.bytes.into());
        Self { bits, notes, segments: Vec::new(), extents: Vec::new(), warnings: Vec::new() }
    }

    fn stored_bytes(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.offset + last.stored)
    }

    /// Whether it has more than `bytes` of memory, or more parts than a plan may have.
    pub fn exceeds(&self, bytes: u64) -> bool {
        self.stored_bytes() > bytes
            || self.segments.len() + self.extents.len() > MAX_PARTS
            || self.notes.len() > process_notes::MAX_BYTES
    }

    /// Adds the next `range` of `mapping`, which lies at `place` or else is zeros.
    pub fn add(&mut self, mapping: &Mapping, range: Range<u64>, place: Option<PhysAddr>) {
        let continues = self.segments.last().is_some_and(|last| {
            range.start != mapping.range.start
                && last.start + last.size == range.start
                && (place.is_none() || last.size - last.stored <= LONGEST_HOLE)
        });
        if !continues {
            // ELF has the three bits in the other order.
            let flags = (mapping.flags as u8).reverse_bits() >> 5;
            let offset = self.stored_bytes();
            self.segments.push(Segment { start: range.start, size: 0, offset, stored: 0, flags });
        }
        let Some(segment) = self.segments.last_mut() else { return };
        let offset = segment.offset + segment.size;
        let size = range.end - range.start;
        segment.size += size;
        let Some(PhysAddr(place)) = place else { return };
        segment.stored = segment.size;
        for done in (0..size).step_by(BATCH as usize) {
            let ram = place + done..place + size.min(done + BATCH);
            self.extents.push(Extent { offset: offset + done, ram });
        }
    }

    /// `fetch` answers as [`read_batch`] does. `failed` describes a failure to write.
    pub fn write<E>(
        &self,
        path: &Path,
        failed: impl Fn(io::Error) -> E,
        mut fetch: impl FnMut(Vec<Range<u64>>) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        let start = (self.headers(0).len() as u64).next_multiple_of(PAGE_SIZE);
        let end = start + self.stored_bytes();
        if self.bits == 32 && end > u32::MAX.into() {
            return Err(failed(io::Error::other("a 32-bit core cannot hold 4 GiB")));
        }
        let out = create_file(path).map_err(&failed)?;
        out.file.set_len(end).map_err(&failed)?;
        out.file.write_all_at(&self.headers(start), 0).map_err(&failed)?;
        let size = |extent: &Extent| extent.ram.end - extent.ram.start;
        let mut rest = &self.extents[..];
        while !rest.is_empty() {
            let mut total = 0;
            let fits = |extent: &&Extent| {
                total += size(extent);
                total <= BATCH
            };
            let (batch, after) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let bytes = fetch(batch.iter().map(|extent| extent.ram.clone()).collect())?;
            let mut bytes = &bytes[..];
            for extent in batch {
                let part = bytes.split_off(..size(extent) as usize);
                let part = part.ok_or_else(|| failed(io::ErrorKind::UnexpectedEof.into()))?;
                if part.iter().any(|&byte| byte != 0) {
                    out.file.write_all_at(part, start + extent.offset).map_err(&failed)?;
                }
            }
            rest = after;
        }
        out.commit().map_err(failed)
    }

    /// The file header, the segment headers and the notes, for memory that starts at `data_at`.
    fn headers(&self, data_at: u64) -> Vec<u8> {
        let bits = self.bits;
        let (machine, [header_size, segment_size, section_size]) = match bits {
            64 => (elf::EM_X86_64, [64, 56, 64]),
            _ => (elf::EM_386, [52, 32, 40]),
        };
        let count = self.segments.len() as u64 + 1;
        let sections = u64::from(count >= MANY_SEGMENTS);
        let section_at = header_size + count * segment_size;
        let notes_at = section_at + sections * section_size;

        let mut out = vec![0x7f, b'E', b'L', b'F', bits / 32, 1, 1];
        out.resize(16, 0);
        add_words(&mut out, 16, [elf::ET_CORE.0.into(), machine.0.into()]);
        add_words(&mut out, 32, [1]);
        add_words(&mut out, bits, [0, header_size, sections * section_at]);
        add_words(&mut out, 32, [0]);
        add_words(&mut out, 16, [header_size, segment_size, count.min(MANY_SEGMENTS)]);
        add_words(&mut out, 16, [sections * section_size, sections, 0]);

        let mut add = |kind: u32,
                       flags: u8,
                       [offset, address, stored, size]: [u64; 4],
                       alignment| {
            let flags = u64::from(flags);
            add_words(&mut out, 32, [kind.into()].into_iter().chain((bits == 64).then_some(flags)));
            add_words(&mut out, bits, [offset, address, 0, stored, size]);
            add_words(&mut out, bits, (bits != 64).then_some(flags).into_iter().chain([alignment]));
        };
        add(elf::PT_NOTE.0, 0, [notes_at, 0, self.notes.len() as u64, 0], 4);
        for it in &self.segments {
            add(
                elf::PT_LOAD.0,
                it.flags,
                [data_at + it.offset, it.start, it.stored, it.size],
                PAGE_SIZE,
            );
        }
        if sections > 0 {
            add_words(&mut out, 32, [0, 0]);
            add_words(&mut out, bits, [0, 0, 0, sections]);
            add_words(&mut out, 32, [0, count]);
            add_words(&mut out, bits, [0, 0]);
        }
        out.extend(self.notes.iter());
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::testing::Random;
    use object::LittleEndian as Le;
    use object::read::elf::{FileHeader, ProgramHeader};

    /// The address, the size and the stored bytes of each segment of memory.
    fn segments<Elf: FileHeader<Endian = Le>>(file: &[u8]) -> Vec<(u64, u64, &[u8])> {
        let headers = &Elf::parse(file).unwrap().program_headers(Le, file).unwrap()[1..];
        let describe = |it: &Elf::ProgramHeader| {
            (it.p_vaddr(Le).into(), it.p_memsz(Le).into(), it.data(Le, file).unwrap())
        };
        headers.iter().map(describe).collect()
    }

    /// The `object` crate is the witness, also for more segments than the file header can count.
    #[test]
    fn each_page_is_at_its_address() {
        let ram: Vec<u8> = (0..16).flat_map(|page| [page + 1; PAGE_SIZE as usize]).collect();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("core");
        let mut random = Random(3);
        for (bits, empty_mappings) in [(64, 0), (32, 0), (64, 70_000), (32, 70_000)] {
            let mapping = |range| Mapping {
                range,
                flags: 3,
                offset: 0,
                path: None,
                file: None,
                inode: 0,
                device: (0, 0),
            };
            let mut core = ProcessCore::new(ProcessNotes::new(bits));
            let (mut expected, mut page) = (Vec::new(), 16);
            let whole = mapping(page * PAGE_SIZE..1 << 30);
            for _ in 0..200 {
                let (kind, from) = (random.below(3), random.below(14) as u64);
                let count = 1 + random.below(if kind == 0 { 2 } else { 100 }) as u64;
                let range = page * PAGE_SIZE..(page + count) * PAGE_SIZE;
                if kind < 2 {
                    core.add(&whole, range, (kind == 0).then_some(PhysAddr(from * PAGE_SIZE)));
                }
                let byte = |index| [Some((from + index + 1) as u8), Some(0), None][kind];
                expected.extend((0..count).map(|index| ((page + index) * PAGE_SIZE, byte(index))));
                page += count;
            }
            for page in (1 << 18..).take(empty_mappings) {
                let range = page * PAGE_SIZE..(page + 1) * PAGE_SIZE;
                core.add(&mapping(range.clone()), range, None);
            }
            core.write(&path, |error| error, |ranges| Ok(read_batch(&ram, &ranges).unwrap()))
                .unwrap();

            let bytes = std::fs::read(&path).unwrap();
            let mut low = match bits {
                64 => segments::<elf::FileHeader64<Le>>(&bytes),
                _ => segments::<elf::FileHeader32<Le>>(&bytes),
            };
            assert_eq!(low.extract_if(.., |(start, ..)| *start >= 1 << 30).count(), empty_mappings);
            for (address, byte) in expected {
                let found =
                    low.iter().find(|(start, size, _)| (*start..start + size).contains(&address));
                let found = found.map(|(start, _, data)| data.get((address - start) as usize));
                assert_eq!(found.map(|byte| byte.copied().unwrap_or(0)), byte, "{address:#x}");
            }
        }
    }
}
