//! Linux's system calls on x86-64 and i386, described in one table. A recording copies the memory
//! that the table names, and a view later prints those bytes by the same table.

mod call;
mod choice;
mod commands;
pub mod constants;
mod copy;
mod extent;
mod needs;
mod structures;
mod table;
#[cfg(test)]
mod tests;
mod types;

pub use call::{Argument, Call, NUMBERS, name};
pub use choice::{Choice, ChoiceError, Selector};
pub use copy::{DEFAULT_BYTES, MAX_BYTES, PATH_MAX, Process, Reading, copy_entry};
pub use extent::{ControlMessage, MAX_ITEMS, Scope, control_messages, iovecs, set_bits};
pub use needs::Needs;
pub use structures::SIGINFO;
pub use types::{Format, Length, Names, Record, Returns, Struct, Type, When, Width};
