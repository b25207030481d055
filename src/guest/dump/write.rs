//! Writes a dump: sparse, readable by its owner alone, and under its name only once it is whole.

use super::{DumpHeader, NOTE_CPU, NOTE_LSTAR, NOTE_NO_REGISTERS, NOTE_RECORD, OWNER, cpu_notes};
use crate::util::{FileKind, NewFile, overwrite::check_output};
use crate::x86::{PAGE_SIZE, PhysAddr};
use object::elf;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

const FILE_HEADER_SIZE: u64 = 64;
const SEGMENT_HEADER_SIZE: u64 = 56;
/// The count in the file header has 16 bits, and its highest value has another meaning.
const MAX_SEGMENTS: usize = 0xfffe;
const NT_PRSTATUS: u32 = 1;
/// Readable, writable and executable.
const ANY_ACCESS: u32 = 7;

/// The file that is to become the dump at `path`.
pub(super) fn create_file(path: &Path) -> io::Result<NewFile> {
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    check_output(path, FileKind::Dump)?;
    NewFile::create(path, NewFile::PRIVATE)
}

/// A dump on its way to disk. Dropped unfinished, it leaves nothing behind.
pub struct DumpFile {
    out: NewFile,
    header: DumpHeader,
    /// Where the first range of RAM lies; the others follow without gaps.
    ram_offset: u64,
}

impl DumpFile {
    /// Fails now if a dump could not be written to `path` later.
    pub fn check(path: &Path) -> io::Result<()> {
        create_file(path).map(drop)
    }

    pub fn create(path: &Path, header: DumpHeader) -> io::Result<Self> {
        if header.ram.len() + header.aliases.len() >= MAX_SEGMENTS {
            return Err(io::Error::other("the guest's RAM has too many ranges for an ELF file"));
        }
        let mut dump = Self { out: create_file(path)?, header, ram_offset: 0 };
        dump.ram_offset = (dump.headers(Some(0)).len() as u64).next_multiple_of(PAGE_SIZE);
        Ok(dump)
    }

    /// Stores a run of RAM. What is never stored reads as zeros and takes no room.
    pub fn store(&mut self, address: PhysAddr, bytes: &[u8]) -> io::Result<()> {
        let offset = self.offset_of(address.0, bytes.len() as u64);
        let offset = offset.ok_or_else(|| io::Error::other(format!("{address} is outside RAM")))?;
        self.out.file.write_all_at(bytes, offset)
    }

    /// Adds the flight record, a whole trace file, and gives the dump its name.
    pub fn finish(self, record: Option<&mut dyn Read>) -> io::Result<()> {
        let end = self.ram_end();
        let mut file = &self.out.file;
        file.set_len(end)?;
        file.seek(SeekFrom::Start(end))?;
        let length = record.map(|record| io::copy(record, &mut file)).transpose()?;
        file.write_all_at(&self.headers(length), 0)?;
        file.sync_data()?;
        self.out.commit()
    }

    fn ram_end(&self) -> u64 {
        self.ram_offset + self.header.ram.iter().map(|ram| ram.end - ram.start).sum::<u64>()
    }

    fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let mut offset = self.ram_offset;
        for ram in &self.header.ram {
            if ram.contains(&address) && length <= ram.end - address {
                return Some(offset + (address - ram.start));
            }
            offset += ram.end - ram.start;
        }
        None
    }

    /// The file header, the segment headers and the notes.
    fn headers(&self, record_length: Option<u64>) -> Vec<u8> {
        let header = &self.header;
        let notes = self.notes(record_length);
        let aliases = header.aliases.iter().map(|alias| (alias.address, &alias.ram));
        let ram = header.ram.iter().map(|ram| (header.direct_map.wrapping_add(ram.start), ram));
        let loads: Vec<_> = aliases.chain(ram).collect();
        let count = loads.len() as u64 + 1;

        let mut out = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
        out.extend([elf::ET_CORE.0, elf::EM_X86_64.0].map(u16::to_le_bytes).concat());
        out.extend(1u32.to_le_bytes());
        out.extend([0, FILE_HEADER_SIZE, 0].map(u64::to_le_bytes).concat());
        out.extend(0u32.to_le_bytes());
        let sizes = [FILE_HEADER_SIZE, SEGMENT_HEADER_SIZE, count, 0, 0, 0];
        out.extend(sizes.map(|size| (size as u16).to_le_bytes()).concat());

        let mut segment = |kind: u32, flags: u32, offset, address, physical, size| {
            out.extend([kind, flags].map(u32::to_le_bytes).concat());
            out.extend([offset, address, physical, size, size, 0].map(u64::to_le_bytes).concat());
        };
        let notes_at = FILE_HEADER_SIZE + count * SEGMENT_HEADER_SIZE;
        segment(elf::PT_NOTE.0, 0, notes_at, 0, 0, notes.len() as u64);
        for (address, ram) in loads {
            let offset = self.offset_of(ram.start, 0).unwrap_or(0);
            segment(elf::PT_LOAD.0, ANY_ACCESS, offset, address, ram.start, ram.end - ram.start);
        }
        out.extend(notes);
        out
    }

    fn notes(&self, record_length: Option<u64>) -> Vec<u8> {
        let mut out = Vec::new();
        let mut note = |owner: &[u8], kind: u32, body: &[u8]| {
            let sizes = [owner.len() as u32 + 1, body.len() as u32, kind];
            out.extend(sizes.map(u32::to_le_bytes).concat());
            for part in [&[owner, b"\0"].concat(), body] {
                out.extend(part);
                out.resize(out.len().next_multiple_of(4), 0);
            }
        };
        for (index, cpu) in self.header.vcpus.iter().enumerate() {
            note(b"CORE", NT_PRSTATUS, &cpu_notes::to_prstatus(cpu, index));
        }
        for cpu in &self.header.vcpus {
            note(b"QEMU", 0, &cpu_notes::to_qemu(cpu));
        }
        for cpu in self.header.vcpus.iter().filter(|_| self.header.has_efer) {
            note(OWNER, NOTE_CPU, &serde_json::to_vec(cpu).expect("registers are plain numbers"));
        }
        if !self.header.lstar.is_empty() {
            let words: Vec<_> = self.header.lstar.iter().map(|word| word.to_le_bytes()).collect();
            note(OWNER, NOTE_LSTAR, words.as_flattened());
        }
        if self.header.vcpus.is_empty() {
            note(OWNER, NOTE_NO_REGISTERS, &[]);
        }
        if let Some(text) = &self.header.vmcoreinfo {
            note(b"VMCOREINFO", 0, text);
        }
        if let Some(length) = record_length {
            note(OWNER, NOTE_RECORD, &[self.ram_end(), length].map(u64::to_le_bytes).concat());
        }
        out
    }
}
