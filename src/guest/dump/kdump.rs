//! The kdump-compressed format of makedumpfile and QEMU: two headers, a bitmap of the pages that are
//! RAM, another of those that are stored, a descriptor for each of these, and their data.

use super::error::{CoreError, Partial};
use super::flattened::Extents;
use super::notes::{self, Notes};
use super::segments::{Segment, Segments};
use crate::util::lock;
use crate::x86::{PAGE_SIZE, bytes::value};
use object::read::elf::NoteIterator;
use object::{LittleEndian as Le, elf::FileHeader64};
use std::ops::Range;
use std::sync::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

pub(super) const MAGIC: &[u8] = b"KDUMP   ";
const PAGE: usize = PAGE_SIZE as usize;
/// The first version that has notes.
const OLDEST_VERSION: u32 = 4;
const MAX_NOTE_BYTES: u64 = 64 << 20;
/// One bitmap of this size describes 8 TiB.
const MAX_BITMAP_BYTES: u64 = 256 << 20;
const MAX_RUNS: usize = 1 << 22;
const CACHED_PAGES: usize = 4093;

/// Bits of a descriptor's flags, and of the header's status.
const ZLIB: u32 = 0x1;
const LZO: u32 = 0x2;
const SNAPPY: u32 = 0x4;
const INCOMPLETE: u32 = 0x8;
const ZSTD: u32 = 0x20;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    /// As in `struct utsname`, whose fifth member is the machine.
    names: [[u8; 65]; 6],
    padding_and_time: [u8; 22],
    status: U32,
    block_size: U32,
    sub_header_blocks: U32,
    bitmap_blocks: U32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SubHeader {
    phys_base: U64,
    dump_level: U32,
    split: U32,
    split_pages: [U64; 2],
    /// Each is an offset and a size.
    vmcoreinfo: [U64; 2],
    notes: [U64; 2],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    offset: U64,
    size: U32,
    flags: U32,
    page_flags: U64,
}

const DESCRIPTOR_SIZE: u64 = size_of::<Descriptor>() as u64;

/// A page's index, and its bytes.
type CachedPage = (u64, Box<[u8]>);

/// The stored pages, which count as lying one behind the other.
pub(super) struct Pages {
    extents: Extents,
    descriptors: u64,
    /// Each page has one possible place here.
    cache: Mutex<Vec<Option<CachedPage>>>,
}

pub(super) fn index(file: &[u8]) -> Result<(Notes, Segments, Pages), CoreError> {
    let cache = Mutex::new(vec![None; CACHED_PAGES]);
    let mut pages = Pages { extents: Extents::of(file)?, descriptors: 0, cache };
    let header: Header = pages.structure(file, 0)?;
    check_kind(&header)?;
    let sub_header: SubHeader = pages.structure(file, PAGE_SIZE)?;
    if sub_header.split != 0 {
        return Err(CoreError::Foreign(
            "one part of a split dump, to be joined with `makedumpfile --reassemble` first",
        ));
    }
    let notes = pages.notes(file, &sub_header)?;

    let bitmaps = (1 + u64::from(header.sub_header_blocks.get())) * PAGE_SIZE;
    let size = u64::from(header.bitmap_blocks.get()) * PAGE_SIZE / 2;
    pages.descriptors = bitmaps + 2 * size;
    let ram = pages.runs(file, bitmaps, size)?;
    let mut stored = Vec::new();
    let mut offset = 0;
    for ram in pages.runs(file, bitmaps + size, size)? {
        let next = offset + (ram.end - ram.start);
        stored.push(Segment { ram, offset });
        offset = next;
    }
    let count = offset / PAGE_SIZE;
    if header.status.get() & INCOMPLETE == 0 {
        pages.check_length(file, count)?;
        return Ok((notes, Segments::new(stored, ram), pages));
    }
    let written = pages.written(file, count) * PAGE_SIZE;
    for Segment { ram, offset } in &mut stored {
        ram.end = ram.end.min(ram.start + written.saturating_sub(*offset));
    }
    let mut segments = Segments::new(stored, ram);
    segments.partial = Some(Partial::Unfinished);
    Ok((notes, segments, pages))
}

fn check_kind(header: &Header) -> Result<(), CoreError> {
    let machine = &header.names[4];
    let kind = if header.magic != MAGIC {
        "a flattened dump that is not kdump-compressed, to be rebuilt with `makedumpfile -R` first"
    } else if header.version.get() < OLDEST_VERSION {
        "a kdump-compressed dump of a version before 4"
    } else if !machine.starts_with(b"x86_64\0") && machine[0] != 0
        || u64::from(header.block_size.get()) != PAGE_SIZE
    {
        "a kdump-compressed dump of another architecture than x86-64"
    } else {
        return Ok(());
    };
    Err(CoreError::Foreign(kind))
}

impl Pages {
    fn structure<T: FromBytes + IntoBytes>(&self, file: &[u8], at: u64) -> Result<T, CoreError> {
        let mut structure = T::new_zeroed();
        self.extents.read(file, at, structure.as_mut_bytes())?;
        Ok(structure)
    }

    fn descriptor(&self, file: &[u8], index: u64) -> Result<Descriptor, CoreError> {
        self.structure(file, self.descriptors + index * DESCRIPTOR_SIZE)
    }

    fn notes(&self, file: &[u8], sub_header: &SubHeader) -> Result<Notes, CoreError> {
        let read = |[offset, size]: [U64; 2]| {
            if size.get() > MAX_NOTE_BYTES.min(file.len() as u64) {
                return Err(CoreError::Damaged(format!("its notes would take {size} bytes")));
            }
            let mut bytes = vec![0; size.get() as usize];
            self.extents.read(file, offset.get(), &mut bytes)?;
            Ok(bytes)
        };
        let mut notes = Notes::default();
        notes.kernel_tables = notes::kernel_tables(&read(sub_header.vmcoreinfo)?);
        notes.add(NoteIterator::<FileHeader64<Le>>::new(Le, 4, &read(sub_header.notes)?)?)?;
        notes.finish()?;
        // makedumpfile copies our note, but not the trace.
        notes.record = None;
        Ok(notes)
    }

    /// The ranges of addresses whose bits are set in the bitmap at `start`.
    fn runs(&self, file: &[u8], start: u64, size: u64) -> Result<Vec<Range<u64>>, CoreError> {
        let (length, needed) = (file.len() as u64, start + size);
        if size > MAX_BITMAP_BYTES {
            return Err(CoreError::Damaged("it describes over 8 TiB of addresses".into()));
        }
        if size > length {
            return Err(CoreError::CutShort { length, needed });
        }
        let mut runs: Vec<Range<u64>> = Vec::new();
        let mut chunk = [0; PAGE / 2];
        for done in (0..size).step_by(chunk.len()) {
            self.extents.read(file, start + done, &mut chunk)?;
            for (first_page, word) in (done * 8..).step_by(64).zip(chunk.chunks(8)) {
                add_runs(&mut runs, first_page, value(word));
            }
            if runs.len() > MAX_RUNS {
                return Err(CoreError::Damaged(format!("it has over {MAX_RUNS} runs of pages")));
            }
        }
        Ok(runs)
    }

    /// Data lies in the order of the descriptors. But all pages of zeros share the first page of
    /// data, so the end of the file belongs to the last descriptor that points elsewhere.
    fn check_length(&self, file: &[u8], count: u64) -> Result<(), CoreError> {
        let data = self.descriptors + count * DESCRIPTOR_SIZE;
        let length = self.extents.length();
        if count * DESCRIPTOR_SIZE > file.len() as u64 {
            return Err(CoreError::CutShort { length: file.len() as u64, needed: data });
        }
        for index in (0..count).rev() {
            let descriptor = self.descriptor(file, index)?;
            let needed = descriptor.offset.get().saturating_add(descriptor.size.get().into());
            if needed > length {
                return Err(CoreError::CutShort { length, needed });
            }
            if descriptor.offset.get() > data {
                break;
            }
        }
        Ok(())
    }

    /// How many pages were written before the tool gave up.
    fn written(&self, file: &[u8], count: u64) -> u64 {
        let is_whole = |descriptor: Descriptor| {
            let end = descriptor.offset.get().saturating_add(descriptor.size.get().into());
            descriptor.offset != 0 && end <= self.extents.length()
        };
        (0..count).find(|&index| !self.descriptor(file, index).is_ok_and(is_whole)).unwrap_or(count)
    }

    /// Copies from `offset` up to the end of its page at most, and says how many bytes that were.
    /// None if the page is damaged.
    pub fn read(&self, file: &[u8], offset: u64, buffer: &mut [u8]) -> Option<usize> {
        let index = offset / PAGE_SIZE;
        let mut cache = lock(&self.cache);
        let slot = &mut cache[index as usize % CACHED_PAGES];
        let (_, page) = match slot {
            Some(cached) if cached.0 == index => cached,
            _ => slot.insert((index, self.unpack(file, index)?)),
        };
        let rest = &page[offset as usize % PAGE..];
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        Some(length)
    }

    fn unpack(&self, file: &[u8], index: u64) -> Option<Box<[u8]>> {
        let descriptor = self.descriptor(file, index).ok()?;
        let mut packed = [0; PAGE];
        let packed = packed.get_mut(..descriptor.size.get() as usize)?;
        self.extents.read(file, descriptor.offset.get(), packed).ok()?;
        let mut page = vec![0; PAGE];
        let length = match descriptor.flags.get() {
            0 => return (packed.len() == PAGE).then(|| (*packed).into()),
            ZLIB => inflate(packed, &mut page)?,
            LZO => lzokay::decompress::decompress(packed, &mut page).ok()?,
            SNAPPY => snap::raw::Decoder::new().decompress(packed, &mut page).ok()?,
            ZSTD => zstd::bulk::decompress_to_buffer(packed, &mut page).ok()?,
            _ => return None,
        };
        (length == PAGE).then(|| page.into())
    }
}

/// Adds the pages whose bits are set in one word of a bitmap.
fn add_runs(runs: &mut Vec<Range<u64>>, mut page: u64, mut word: u64) {
    while word != 0 {
        let clear = word.trailing_zeros();
        let set = (word >> clear).trailing_ones();
        let start = (page + u64::from(clear)) * PAGE_SIZE;
        let end = start + u64::from(set) * PAGE_SIZE;
        match runs.last_mut() {
            Some(last) if last.end == start => last.end = end,
            _ => runs.push(start..end),
        }
        page += u64::from(clear + set);
        word = word.unbounded_shr(clear + set);
    }
}

fn inflate(packed: &[u8], page: &mut [u8]) -> Option<usize> {
    let mut stream = flate2::Decompress::new(true);
    let status = stream.decompress(packed, page, flate2::FlushDecompress::Finish).ok()?;
    (status == flate2::Status::StreamEnd).then(|| stream.total_out() as usize)
}
