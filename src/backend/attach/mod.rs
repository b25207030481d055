//! A guest that another VMM runs on this machine's KVM. Nothing is asked of that VMM: BPF reads
//! KVM's structures, `process_vm_readv` the guest's memory, and a short ptrace stop its registers.

mod bpf;
mod cache;
mod discover;
mod error;
mod host_kernel;
mod list;
mod lstar;
mod memory;
mod patch;
mod pause;
mod process;
mod programs;
mod ptrace;
mod queries;
mod recording;
mod records;
mod rescue;
mod slots;
mod stubs;
mod supervisor;
mod task_reader;
mod trace_events;
mod vcpu_recording;
mod vm;
mod watch;

pub use error::AttachError;
pub use list::list;
pub use patch::{leftover_warning, remove_patch};
pub use records::{RING_FULL, Record, RecordRing, What, trace_start_ns};
pub use supervisor::start;
pub use trace_events::{OwnExits, host_traces_exits};
pub use vm::AttachedVm;
