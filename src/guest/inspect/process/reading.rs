//! Reads an address space page by page, from wherever each page is, and says why one is absent.

use crate::guest::inspect::Inspector;
use crate::guest::linux::process::{Content, ProcessReader};
use crate::guest::linux::resident::{self, Residence};
use crate::guest::linux::{Mapping, ReadError};
use crate::x86::{MemoryError, PAGE_SIZE, PageTable, PhysAddr, VirtAddr};
use std::cell::OnceCell;

const NOT_MAPPED: &str = "not mapped";
const SWAPPED: &str = "swapped out";

/// Why a page cannot be read.
pub(in crate::guest::inspect) enum Absence {
    /// With what an address is, such as `swapped out`.
    Because(&'static str),
    Failed(MemoryError),
}

impl From<MemoryError> for Absence {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::NotMapped(_) => Self::Because(NOT_MAPPED),
            error => Self::Failed(error),
        }
    }
}

impl Absence {
    /// It names no address, so that it is the same for a run of pages.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Because(reason) => reason,
            Self::Failed(MemoryError::OutsideRam(_)) => "outside the guest's RAM",
            Self::Failed(_) => "missing from the dump",
        }
    }

    pub fn sentence(&self, address: VirtAddr) -> String {
        match self {
            Self::Because(reason) => format!("virtual address {address} is {reason}"),
            Self::Failed(error) => error.to_string(),
        }
    }
}

pub(in crate::guest::inspect) struct Pages<'a> {
    inspector: &'a Inspector<'a>,
    tables: PageTable,
    mm: Option<VirtAddr>,
    /// Read at the first page that the tables lack. None if that fails.
    mappings: OnceCell<Option<(ProcessReader<'a>, Vec<Mapping>)>>,
}

impl<'a> Pages<'a> {
    /// With the `mm_struct` that owns `tables`, the page cache is searched too.
    pub fn new(inspector: &'a Inspector<'a>, tables: PageTable, mm: Option<VirtAddr>) -> Self {
        Self { inspector, tables, mm, mappings: OnceCell::new() }
    }

    /// `buffer` lies within one page.
    pub fn read(&self, address: VirtAddr, buffer: &mut [u8]) -> Result<(), Absence> {
        Ok(self.inspector.target.read(self.locate(address)?, buffer)?)
    }

    fn locate(&self, address: VirtAddr) -> Result<PhysAddr, Absence> {
        let memory = self.inspector.target;
        if self.inspector.linux.is_err() {
            return Ok(self.tables.translate(memory, address)?);
        }
        let reason = match resident::locate(self.tables, memory, address)? {
            Residence::At(place) => return Ok(place),
            Residence::Swapped => SWAPPED,
            Residence::Never => match self.content(address) {
                Some(Ok(Content::At(page))) => return Ok(page + address.0 % PAGE_SIZE),
                Some(Ok(Content::Untouched)) => "not yet touched",
                Some(Ok(Content::NotLoaded)) => "not loaded from its file or device",
                Some(Ok(Content::Swapped)) => SWAPPED,
                Some(Err(error)) => {
                    log::debug!("cannot look up {address}: {error}");
                    "in a damaged mapping"
                }
                None => NOT_MAPPED,
            },
        };
        Err(Absence::Because(reason))
    }

    /// None if no mapping is known to have the address.
    fn content(&self, address: VirtAddr) -> Option<Result<Content, ReadError>> {
        let (kernel, memory, mm) = (self.inspector.linux.ok()?, self.inspector.target, self.mm?);
        let read = || ProcessReader::new(kernel, memory).ok().zip(kernel.mappings(memory, mm).ok());
        let (reader, mappings) = self.mappings.get_or_init(read).as_ref()?;
        let next = mappings.partition_point(|mapping| mapping.range.end <= address.0);
        let mapping = mappings.get(next).filter(|mapping| mapping.range.contains(&address.0))?;
        let page = address.0 - address.0 % PAGE_SIZE;
        let runs = reader.contents(mm, mapping, page..page + PAGE_SIZE);
        runs.map(|runs| runs.first().map(|run| run.content)).transpose()
    }
}
