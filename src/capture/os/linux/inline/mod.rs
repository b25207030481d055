//! Inline probes in Linux: what their stubs record, the tasks as the stubs know them, and when a
//! jump may be put in the kernel's code.

mod interrupted;
mod placement;
mod slots;
mod stubs;

pub use placement::{Inline, Placement};
