//! The guest's operating system: Linux, a kernel that an OS profile describes, or none that is known.

mod guest_os;
mod linux;
mod profile;

pub use guest_os::{GuestOs, InlineOutcome, InlineRequest, UnknownOs};
pub use linux::{LinuxOs, function_checker, probe_capabilities};
pub use profile::ProfiledOs;
