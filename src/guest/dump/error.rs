//! Why a file cannot be read as a dump, and how a dump falls short of the whole machine.

use std::io;

/// Why a file cannot be read as a dump.
#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "it is {0}; only ELF and kdump-compressed dumps of an x86 machine are read, from \
         `inspect dump`, --dump, QEMU's `dump-guest-memory`, `virsh dump --memory-only` or makedumpfile"
    )]
    Foreign(&'static str),
    #[error("it is cut short: it has {length} bytes and needs {needed}; take the dump again")]
    CutShort { length: u64, needed: u64 },
    #[error("it is cut short or damaged: {0}")]
    Damaged(String),
}

impl From<object::Error> for CoreError {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// What shows that a dump holds only a part of the guest's RAM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Partial {
    #[error(
        "the dump is partial: it lacks the page tables of vCPU {0}; \
         take it again without -p and without a range of addresses"
    )]
    NoPageTables(usize),
    #[error("the dump is partial: its dump level left out {absent} of the guest's {all} pages")]
    Filtered { absent: u64, all: u64 },
    #[error("the dump is partial: it was not written to its end, as happens when a disk is full")]
    Unfinished,
}
