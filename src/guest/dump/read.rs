//! Opens a dump of a whole machine as a [`Target`], and names the formats that it is not.

use super::error::{CoreError, Partial};
use super::notes::Notes;
use super::segments::Segments;
use super::{elf, flattened, kdump};
use crate::target::Target;
use crate::x86::{CpuState, MemoryError, PageTable, PhysAddr, PhysMemory};
use object::LittleEndian as Le;
use object::elf::{FileHeader32, FileHeader64};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs::File, ops::Range, path::Path};

/// Other kinds of memory image, by their first bytes.
const OTHER_FORMATS: &[(&[u8], &str)] = &[
    (b"DISKDUMP", "a diskdump file"),
    (b"PAGEDU", "a Windows crash dump"),
    (b"MDMP", "a Windows minidump"),
    (b"EMiL", "a LiME image"),
    (b"QEVM", "a QEMU migration stream"),
    (b"QFI\xfb", "a qcow2 disk image"),
    (b"LibvirtQemud", "a libvirt save file"),
    (b"\xd2\xbe\xd2\xbe", "a VMware snapshot"),
    (b"\x1f\x8b", "a gzip file, to be unpacked first"),
    (b"\xfd7zXZ", "an xz file, to be unpacked first"),
    (b"\x28\xb5\x2f\xfd", "a zstd file, to be unpacked first"),
];

/// A dump of a stopped machine.
pub struct Core<B = memmap2::Mmap> {
    bytes: B,
    notes: Notes,
    segments: Segments,
    /// None for an ELF file, whose segments lie in it as they are.
    compressed: Option<kdump::Pages>,
    first_damaged: OnceLock<PhysAddr>,
    absent_reads: AtomicU64,
}

impl Core {
    pub fn open(path: &Path) -> Result<Self, CoreError> {
        // Before opening it, which waits for ever on a pipe.
        if !path.metadata()?.is_file() {
            return Err(CoreError::Foreign("not a regular file"));
        }
        let file = File::open(path)?;
        #[allow(unsafe_code)]
        // SAFETY: the mapping is private and read-only, and every byte of it is treated as
        // untrusted. Dumps are replaced by renaming, never rewritten in place.
        let bytes = unsafe { memmap2::Mmap::map(&file) }?;
        Self::parse(bytes)
    }
}

impl<B: AsRef<[u8]>> Core<B> {
    pub fn parse(bytes: B) -> Result<Self, CoreError> {
        let file = bytes.as_ref();
        let mut compressed = None;
        let (notes, segments) = match file {
            [0x7f, b'E', b'L', b'F', _, 2, ..] => Err(CoreError::Foreign("a big-endian ELF file")),
            [0x7f, b'E', b'L', b'F', 1, ..] => elf::index::<FileHeader32<Le>>(file),
            [0x7f, b'E', b'L', b'F', ..] => elf::index::<FileHeader64<Le>>(file),
            [] => Err(CoreError::Foreign("empty")),
            _ if file.starts_with(kdump::MAGIC) || file.starts_with(flattened::MAGIC) => {
                let (notes, segments, pages) = kdump::index(file)?;
                compressed = Some(pages);
                Ok((notes, segments))
            }
            _ => {
                let known = OTHER_FORMATS.iter().find(|(magic, _)| file.starts_with(magic));
                Err(CoreError::Foreign(known.map_or("not an ELF file", |(_, name)| name)))
            }
        }?;
        Ok(Self {
            bytes,
            notes,
            segments,
            compressed,
            first_damaged: OnceLock::new(),
            absent_reads: 0.into(),
        })
    }

    /// Whether the dump holds EFER and CR8. QEMU's do not, and only EFER's mode bits are deduced.
    pub fn has_efer(&self) -> bool {
        self.notes.has_efer
    }

    /// Each vCPU's LSTAR; empty if the dump lacks them.
    pub fn lstar(&self) -> &[u64] {
        &self.notes.lstar
    }

    /// None for a dump that holds all of the guest's RAM, as far as can be told.
    pub fn partial(&self) -> Option<Partial> {
        self.segments.partial
    }

    /// The first page so far that was read and could not be unpacked.
    pub fn first_damaged(&self) -> Option<PhysAddr> {
        self.first_damaged.get().copied()
    }

    /// How many reads so far have asked for a page that was left out.
    pub fn absent_reads(&self) -> u64 {
        self.absent_reads.load(Relaxed)
    }

    /// Where in the file the flight record lies, which is a whole trace file.
    pub fn record(&self) -> Option<Range<u64>> {
        self.notes.record.clone()
    }

    pub fn record_bytes(&self) -> Option<&[u8]> {
        self.record().map(|at| &self.bytes.as_ref()[at.start as usize..at.end as usize])
    }

    /// Fills the start of `buffer`, and says how many bytes that were.
    fn read_part(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<usize, MemoryError> {
        let file = self.bytes.as_ref();
        let (offset, available) = self.segments.find(address).inspect_err(|error| {
            self.absent_reads.fetch_add(error.is_the_dumps_fault().into(), Relaxed);
        })?;
        if let Some(pages) = &self.compressed {
            return pages.read(file, offset, buffer).ok_or_else(|| {
                self.first_damaged.get_or_init(|| address);
                MemoryError::DamagedInDump(address)
            });
        }
        let length = buffer.len().min(available as usize);
        buffer[..length].copy_from_slice(&file[offset as usize..][..length]);
        Ok(length)
    }
}

impl<B: AsRef<[u8]>> PhysMemory for Core<B> {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        let mut done = 0;
        while done < buffer.len() {
            done += self.read_part(address + done as u64, &mut buffer[done..])?;
        }
        Ok(())
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.segments.stored()
    }
}

impl<B: AsRef<[u8]>> Target for Core<B> {
    fn vcpus(&self) -> &[CpuState] {
        &self.notes.vcpus
    }

    fn kernel_tables(&self) -> Option<PageTable> {
        self.notes.kernel_tables
    }
}
