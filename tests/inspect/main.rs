//! `inspect`, dumps, the flight recorder and the gdb stub, against the guest's own /proc, QEMU's
//! monitor and gdb.

#[path = "../common/mod.rs"]
pub mod common;
mod dump_formats;
mod flight;
mod format_v1;
mod gdb;
mod kexec;
mod live;
mod process_memory;
mod processes;
mod qemu_dump;
mod running;
mod tampering;
mod target;
mod witness;
