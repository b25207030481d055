//! What a dump's ELF notes say about the machine. A kdump-compressed file has the same notes.

use super::error::CoreError;
use super::{NOTE_CPU, NOTE_LSTAR, NOTE_NO_REGISTERS, NOTE_RECORD, OWNER, cpu_notes};
use crate::guest::linux::KERNEL_MAP;
use crate::x86::{CpuState, PageTable, PagingMode};
use object::LittleEndian as Le;
use object::read::elf::{FileHeader, NoteIterator};
use std::ops::Range;

const MAX_VCPUS: usize = 8192;
const NT_PRSTATUS: u32 = 1;
/// The size of that note for a machine that is not in long mode.
const I386_PRSTATUS_SIZE: usize = 144;

#[derive(Default)]
pub(super) struct Notes {
    pub vcpus: Vec<CpuState>,
    /// Whether guestscope wrote the registers, which then include EFER and CR8.
    pub has_efer: bool,
    pub lstar: Vec<u64>,
    pub record: Option<Range<u64>>,
    /// The kernel's own page tables, according to VMCOREINFO.
    pub kernel_tables: Option<PageTable>,
    pub is_32_bit: bool,
    from_qemu: Vec<CpuState>,
    is_memory_alone: bool,
}

impl Notes {
    pub fn add<Elf: FileHeader<Endian = Le>>(
        &mut self,
        mut notes: NoteIterator<'_, Elf>,
    ) -> Result<(), CoreError> {
        while let Some(note) = notes.next()? {
            let (kind, body) = (note.n_type(Le).0, note.desc());
            match note.name() {
                b"CORE" if kind == NT_PRSTATUS => {
                    self.is_32_bit |= body.len() == I386_PRSTATUS_SIZE;
                }
                b"QEMU" => self.from_qemu.extend(cpu_notes::from_qemu(body, !self.is_32_bit)),
                b"VMCOREINFO" => self.kernel_tables = kernel_tables(body),
                OWNER => self.add_own(kind, body)?,
                _ => {}
            }
            if self.from_qemu.len().max(self.vcpus.len()) > MAX_VCPUS {
                return Err(CoreError::Damaged(format!("over {MAX_VCPUS} vCPUs")));
            }
        }
        Ok(())
    }

    fn add_own(&mut self, kind: u32, body: &[u8]) -> Result<(), CoreError> {
        match (kind, body.as_chunks().0) {
            (NOTE_CPU, _) => self.vcpus.push(
                serde_json::from_slice(body)
                    .map_err(|_| CoreError::Damaged("a vCPU's note is unreadable".into()))?,
            ),
            (NOTE_NO_REGISTERS, _) => self.is_memory_alone = true,
            (NOTE_RECORD, &[offset, length, ..]) => {
                let offset = u64::from_le_bytes(offset);
                self.record = Some(offset..offset.saturating_add(u64::from_le_bytes(length)));
            }
            (NOTE_LSTAR, words) => {
                let words = words.iter().take(MAX_VCPUS);
                self.lstar = words.map(|word| u64::from_le_bytes(*word)).collect();
            }
            _ => {}
        }
        Ok(())
    }

    /// Chooses the best registers, and refuses notes that do not describe a whole machine.
    pub fn finish(&mut self) -> Result<(), CoreError> {
        self.has_efer = !self.vcpus.is_empty();
        if !self.has_efer {
            self.vcpus = std::mem::take(&mut self.from_qemu);
        }
        if self.vcpus.is_empty() && !self.is_memory_alone && self.kernel_tables.is_none() {
            let kind = "a core file without control registers or VMCOREINFO, such as a process's";
            return Err(CoreError::Foreign(kind));
        }
        Ok(())
    }
}

/// VMCOREINFO has lines of `KEY=VALUE`, with symbols in hex and numbers in decimal.
pub(super) fn kernel_tables(vmcoreinfo: &[u8]) -> Option<PageTable> {
    let text = String::from_utf8_lossy(vmcoreinfo);
    let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    let root = u64::from_str_radix(value("SYMBOL(init_top_pgt)")?, 16).ok()?;
    let base: i64 = value("NUMBER(phys_base)")?.parse().ok()?;
    let mode = match value("NUMBER(pgtable_l5_enabled)") {
        Some("1") => PagingMode::Level5,
        _ => PagingMode::Level4,
    };
    Some(PageTable::new(mode, root.wrapping_sub(KERNEL_MAP.start).wrapping_add_signed(base)))
}
