//! The devices that the guest sees, and the bus that finds them by port.

mod bus;
mod cmos;
mod fw_cfg;
mod gate;
mod handover;
mod interrupts;
mod journal;
mod mailbox;
mod pci;
mod requests;
mod serial;
mod streams;
mod vga;
mod virtio;
mod wiring;

pub use bus::Bus;
pub use handover::{Handover, Seed};
pub use journal::Access;
pub use streams::Stream;
