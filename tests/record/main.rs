//! `run`, `record` and `doctor` from end to end. Expected values are the guests' own.

#[path = "../common/mod.rs"]
pub mod common;

#[path = "../inspect/target.rs"]
pub mod inspect_target;

mod demo;
mod emulated;
mod failures;
mod freestanding;
mod guest_output;
mod hostile;
mod inline;
mod library;
mod linux;
mod logging;
mod lost_output;
mod odd_arguments;
mod off_cpu;
mod overwriting;
mod own_build;
mod pc;
mod probe_faults;
mod probed_guest;
mod probes;
mod processor;
mod release;
mod shell;
mod strace;
mod suspending;
mod syscalls;
mod terminal;
mod vm_exits;
