//! Reading a machine from outside: its kernel, tasks, mappings, symbols and stacks.

pub mod dump;
pub mod expression;
pub mod inspect;
pub mod linux;
pub mod profile;
pub mod spelling;
pub mod symbols;
pub mod syscall;
pub mod types;
pub mod unwind;
