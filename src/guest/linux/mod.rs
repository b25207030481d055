//! Linux, read from outside: finds the kernel that a vCPU maps, takes its symbols and types from
//! its own memory, and reads its tasks, mappings and modules. Every walk is bounded.

mod assumptions;
mod btf;
mod btf_types;
mod calls;
mod checks;
mod code;
mod descriptors;
mod dwarf;
mod dwarf_types;
mod error;
mod examine;
mod expected;
mod feature;
mod hidden;
mod image;
mod infer;
mod integrity;
mod kallsyms;
mod kernel;
mod layout;
mod log;
mod mappings;
mod modules;
mod page_cache;
mod paths;
pub mod process;
mod pt_regs;
pub mod resident;
mod rewritten;
mod roots;
mod search;
mod signals;
mod space;
mod symbols;
mod tasks;

pub use btf::{BtfError, KernelTypes};
pub use btf_types::BtfTypes;
pub use code::SYSCALL_ENTRY;
pub use dwarf::{VmlinuxError, member_offset};
pub use dwarf_types::with_vmlinux_types;
pub use error::{FindError, ReadError};
pub use examine::{Capability, KernelReport, examine};
pub use feature::{Feature, Mismatch, TurnedOff};
pub use image::KERNEL_MAP;
pub use kernel::Kernel;
pub use layout::{Layout, PF_KTHREAD};
pub use mappings::Mapping;
pub use modules::Module;
pub use pt_regs::{PtRegs, USER32_CS};
pub use rewritten::{JumpLabel, Rewritten};
pub use signals::QueuedSignal;
pub use symbols::Symbols;
pub use tasks::{TaskInfo, state_letter};
#[cfg(test)]
pub mod tests;
