//! What runs a guest: this machine's KVM, the emulated host at the other end of a byte stream, or another VMM.
//! A back end answers the requests of `protocol`, and a [`Machine`] is the same handle on each.

pub mod attach;
pub mod emulated;
mod error;
mod exit_reason;
mod handle;
mod host;
pub mod kvm;
mod launch;
mod protocol;
mod query;
pub mod remote;
mod replies;
mod warm;
mod wire;

pub use error::BackendError;
pub use exit_reason::{Detached, ExitReason, Fault};
pub use handle::{Control, Machine};
pub use host::{HostChoice, Hosts};
pub use launch::{Launch, Overrides, Settings, read_vmlinux};
pub use protocol::{DebugStop, Message, Query, QueryReply, Reply, Request, Resume};
pub use query::Record;
pub use warm::WarmGuest;
pub use wire::Frame;
