//! Probes that take no exit. A jump leads from the kernel's code to a stub in side memory, which is
//! no part of the guest's RAM. The stub writes a record to its vCPU's ring. Whatever it cannot
//! record, it leaves to an exit, where the hit is handled as a patch's is.

mod displaced;
pub mod layout;
mod rings;
mod side_memory;
mod stub;

pub use displaced::{Displaced, NotInline};
pub use rings::{Rings, Tsc};
pub use side_memory::SideMemory;
pub use stub::{PlacedStub, Stub, StubConfig};
