//! Linux under probes: where to stop, and what each hit means. All of it is found in the
//! guest's memory, so nothing needs to be known about the kernel beforehand.

mod capabilities;
mod crash;
mod exec;
mod functions;
mod inline;
mod modules;
mod os;
mod printf;
mod programs;
mod returns;
mod seen_tasks;
mod signals;
mod sites;
mod sleeps;
mod specs;
mod syscalls;
mod tasks;
mod wakeups;

pub use capabilities::probe_capabilities;
pub use functions::function_checker;
pub use os::LinuxOs;
