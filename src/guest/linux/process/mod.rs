//! What /proc says of a process, read from the kernel's structures: its arguments, files, sockets,
//! credentials, saved registers and memory.

mod arguments;
mod contents;
mod credentials;
mod files;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod fuzz;
mod meter;
mod socket_tables;
mod sockets;
#[cfg(test)]
mod tests;
mod threads;
mod usage;

pub use contents::{Content, Run};
pub use credentials::{Credentials, Ids};
pub use files::Descriptor;
pub use meter::Meter;
pub use sockets::Endpoints;
pub use threads::UserState;

use super::{Kernel, Layout, ReadError, space::Space};
use crate::x86::{PageTable, PhysAddr, PhysMemory, VirtAddr};
use std::cell::{Cell, OnceCell};

/// Reads the processes of a kernel that stands still.
pub struct ProcessReader<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    space: Space<'a>,
    per_cpu_bases: OnceCell<Vec<VirtAddr>>,
    first_page_structure: OnceCell<Result<u64, ReadError>>,
    strings_read: Cell<usize>,
}

impl<'a> ProcessReader<'a> {
    pub fn new(kernel: &'a Kernel, memory: &'a dyn PhysMemory) -> Result<Self, ReadError> {
        let direct_map = kernel.direct_map(memory).map(|start| start.0);
        Ok(Self {
            kernel,
            layout: kernel.known_layout()?,
            space: Space { direct_map, ..kernel.space(memory) },
            per_cpu_bases: OnceCell::new(),
            first_page_structure: OnceCell::new(),
            strings_read: Cell::new(0),
        })
    }

    fn tables_of(&self, mm: VirtAddr) -> Result<PageTable, ReadError> {
        let root = PhysAddr(self.kernel.mm_root(self.space.memory, mm)?);
        Ok(PageTable { root, ..self.kernel.tables })
    }
}
