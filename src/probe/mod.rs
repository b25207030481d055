//! Probes: "stop at this kernel function, and read these values". A probe takes the place of one
//! simple instruction of the function's prologue, which we emulate, so a hit costs one exit.
//! A patch can later become an [`inline`] probe, which costs none.

mod emulate;
mod hit;
pub mod inline;
mod site;
mod spec;
mod table;
mod trap;

pub use crate::trace::Mechanism;
pub use hit::Hit;
#[cfg(test)]
pub use hit::Value;
pub use site::{Ftrace, Site, after_call, after_jump_label, is_return_address};
pub use spec::{ARGUMENTS, Fetch, FixedCode, Hook, ProbeSpec, SignalStep, SyscallEntry};
pub use table::{Probe, ProbeTable, Refusal, check_patch};
pub use trap::{MAX_LENGTH, Mechanisms, PORT, ProbePolicy, patch_bytes};
