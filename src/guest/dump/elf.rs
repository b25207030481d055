//! Where an ELF core keeps each range of RAM.

use super::error::{CoreError, Partial};
use super::notes::Notes;
use super::segments::{Segment, Segments};
use crate::x86::PagingMode;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as Le, elf};

/// Set in `e_flags` by makedumpfile when it could not write the whole file.
const INCOMPLETE: u32 = 1;

/// Each segment's offset is one in the file.
pub(super) fn index<Elf: FileHeader<Endian = Le>>(
    file: &[u8],
) -> Result<(Notes, Segments), CoreError> {
    let header = Elf::parse(file)?;
    if header.e_type(Le) != elf::ET_CORE {
        return Err(CoreError::Foreign("an ELF program or library, not a core file"));
    }
    let mut notes = Notes::default();
    notes.is_32_bit = match header.e_machine(Le) {
        elf::EM_X86_64 => false,
        elf::EM_386 => true,
        _ => return Err(CoreError::Foreign("a core file of another architecture")),
    };
    let length = file.len() as u64;
    let is_unfinished = header.e_flags(Le).0 & INCOMPLETE != 0;
    let mut stored = Vec::new();
    let mut ram = Vec::new();
    let mut needed = 0;
    let mut note_bytes = 0;
    for segment in header.program_headers(Le, file)? {
        let (offset, mut size) = segment.file_range(Le);
        if is_unfinished {
            size = size.min(length.saturating_sub(offset));
        }
        let start: u64 = segment.p_paddr(Le).into();
        if size != 0 {
            needed = offset.saturating_add(size).max(needed);
        }
        if segment.p_type(Le) == elf::PT_LOAD {
            stored.push(Segment { ram: start..start.saturating_add(size), offset });
            // QEMU gives a mapping that is not RAM the offset -1.
            if offset != u64::MAX {
                ram.push(start..start.saturating_add(size.max(segment.p_memsz(Le).into())));
            }
        } else if needed <= length && note_bytes < length {
            note_bytes += size;
            if let Some(more) = segment.notes(Le, file)? {
                notes.add(more)?;
            }
        }
    }
    if needed > length {
        return Err(CoreError::CutShort { length, needed });
    }
    notes.finish()?;
    let mut segments = Segments::new(stored, ram);
    if is_unfinished {
        segments.partial = Some(Partial::Unfinished);
    }
    // A vCPU's root can lie outside RAM, but our own dumps are known to be whole.
    if let Some(vcpu) = vcpu_without_tables(&notes, &segments).filter(|_| !notes.has_efer) {
        segments.partial = Some(Partial::NoPageTables(vcpu));
    }
    match &notes.record {
        // makedumpfile copies the note, but not the trace.
        Some(_) if segments.partial.is_some() => notes.record = None,
        Some(record) if record.end > length => {
            return Err(CoreError::CutShort { length, needed: record.end });
        }
        _ => {}
    }
    Ok((notes, segments))
}

fn vcpu_without_tables(notes: &Notes, segments: &Segments) -> Option<usize> {
    notes.vcpus.iter().position(|cpu| {
        let tables = cpu.page_table();
        tables.mode != PagingMode::Off && segments.find(tables.root).is_err()
    })
}
