//! Memory dumps: reading ELF cores and kdump-compressed files, and writing our own ELF cores.
//! `docs/dumps.md` specifies the notes.

mod cpu_notes;
mod elf;
mod error;
mod flattened;
mod header;
mod kdump;
#[cfg(test)]
mod kdump_tests;
mod notes;
mod process;
mod process_notes;
mod read;
mod segments;
#[cfg(test)]
mod tests;
mod write;

pub use error::CoreError;
pub use header::{DumpHeader, each_used_run};
pub use process::{ProcessCore, read_batch};
pub use process_notes::ProcessNotes;
pub use read::Core;
pub use write::DumpFile;

/// The owner of our own notes.
const OWNER: &[u8] = b"GUESTSCOPE";
/// One for each vCPU: its whole state, as JSON.
const NOTE_CPU: u32 = 0x4753_0001;
/// The offset and the length of the flight record in the file, as two 64-bit words.
const NOTE_RECORD: u32 = 0x4753_0002;
/// An empty note: the guest was paused by another VMM, and gave no registers.
const NOTE_NO_REGISTERS: u32 = 0x6773_0003;
/// Each vCPU's LSTAR, as 64-bit words.
const NOTE_LSTAR: u32 = 0x4753_0004;
