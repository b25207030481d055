//! What the checks share: the machine, names for addresses, and the findings so far.

use crate::guest::inspect::names::Names;
use crate::guest::inspect::{Finding, Hex, Inspector};
use crate::guest::linux::{Kernel, ReadError};
use crate::x86::{MemoryError, PhysAddr, PhysMemory};
use std::{cell::Cell, ops::Range};

/// One check lists no more findings than this.
pub const MAX_FINDINGS: usize = 256;

/// What a check has covered, or why it could not be made in full.
pub type Outcome = Result<String, NotChecked>;

#[derive(Debug, thiserror::Error)]
pub enum NotChecked {
    #[error("{0}")]
    Because(&'static str),
    #[error(transparent)]
    Kernel(#[from] ReadError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// Memory that notes a read for which the dump is to blame, since a walk may pass over it.
pub struct WatchedMemory<'a> {
    memory: &'a dyn PhysMemory,
    pub missed: Cell<Option<MemoryError>>,
}

impl PhysMemory for WatchedMemory<'_> {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        self.memory.read(address, buffer).inspect_err(|error| {
            if error.is_the_dumps_fault() {
                self.missed.set(Some(*error));
            }
        })
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.memory.ram()
    }
}

pub struct Evidence<'a> {
    pub inspector: &'a Inspector<'a>,
    pub kernel: &'a Kernel,
    pub memory: WatchedMemory<'a>,
    /// The check that is being made, and what it has found.
    pub check: &'static str,
    pub findings: Vec<Finding>,
    names: Names<'a>,
}

impl<'a> Evidence<'a> {
    pub fn new(inspector: &'a Inspector<'a>, kernel: &'a Kernel) -> Self {
        let memory = WatchedMemory { memory: inspector.target, missed: Cell::new(None) };
        let names = Names::new(inspector, None);
        Self { inspector, kernel, memory, check: "", findings: Vec::new(), names }
    }

    /// Whether more findings would go unlisted.
    pub fn has_enough(&self) -> bool {
        self.findings.len() > MAX_FINDINGS
    }

    /// Adds a finding, for the caller to fill in. Guest text in `text` has been escaped.
    pub fn report(&mut self, text: String) -> &mut Finding {
        self.findings.push_mut(Finding { check: self.check.to_owned(), text, ..Finding::default() })
    }

    /// Reports that `what` leads to `address`, which it should not.
    pub fn report_pointer(&mut self, what: &str, address: u64, expected: &str) -> &mut Finding {
        let place = self.names.place(address);
        let name = match (place.symbol, place.object) {
            (Some(symbol), Some(module)) => format!(" ({symbol} in the module {module})"),
            (Some(symbol), None) => format!(" ({symbol})"),
            (None, _) => String::new(),
        };
        let finding = self.report(format!("{what} points to {address:#x}{name}, {expected}"));
        finding.address = Some(Hex(address));
        finding
    }
}

/// `3 vCPUs`, or `1 vCPU`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
