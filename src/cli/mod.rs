//! The command line, which only parses and prints: `args` has the flags that commands share, and
//! `commands` one file for each command.

mod args;
mod commands;
mod console;
mod crash_report;
mod guest_output;
mod interactive;
mod main;
mod messages;
mod outputs;
mod signals;
mod terminal;

pub use main::main;
