//! KVM: memory, boot protocols, devices and the vCPU loop. It knows nothing of tracing.

mod acpi;
pub mod boot;
mod config;
mod cpuid;
pub mod devices;
pub mod disk;
mod error;
mod exit;
mod firmware;
pub mod layout;
mod memory;
mod mp_table;
mod registers;
pub mod run_page;
mod seccomp;
pub mod share;
pub mod signals;
mod state;
mod vcpu;
mod vm;

pub use config::{MAX_CPUS, VmConfig};
pub use cpuid::UnknownFeature;
pub use error::VmError;
pub use exit::{Exit, Halt};
#[cfg(any(test, feature = "unstable-internals"))]
pub use memory::Memory;
pub use registers::{NotOffered, RegisterReader};
pub use seccomp::{confine_this_thread, spawn_device_thread};
pub use vcpu::{DebugSetup, Vcpu};
pub use vm::{Vm, open_kvm};
