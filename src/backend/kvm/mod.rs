//! A guest on this machine's KVM. One thread runs each vCPU, the forwarder carries events and output
//! away, and the supervisor does everything that needs the vCPUs to stand still.

mod debugger;
mod exits;
mod forwarder;
mod host;
mod legacy_paging;
mod queries;
mod ready;
mod recording;
mod selftest;
mod side_memory;
pub mod sources;
mod supervisor;
mod traps;
mod vcpu_threads;

pub use host::KvmHost;
pub use queries::PausedGuest;
pub use ready::{ReadyGuest, WaitLimit};
