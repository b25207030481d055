//! Plain x86 types that every other module shares: addresses, registers and their bits,
//! physical memory and the page walk.

mod address;
pub mod bits;
pub mod bytes;
mod cpu;
pub mod disassembly;
mod memory;
pub mod pages;
pub mod paging;
#[cfg(test)]
mod paging_tests;
mod register;
pub mod register_set;
mod text;

pub use address::{PAGE_SIZE, PhysAddr, VirtAddr};
pub use cpu::{CpuState, DescriptorTable, Segment};
pub use memory::{MemoryError, PhysMemory, ProbedPlace};
pub use paging::{PageTable, PagingMode};
pub use register::{Reg, RegMask, RegValues};
pub use text::GuestText;
