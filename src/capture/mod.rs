//! From probe hits and samples to the events of a trace, with no knowledge of what runs the guest.
//! A back end stops a vCPU and enters [`Recorder::at_stop`]; the guest's OS says what it sees there.

mod arming;
mod config;
pub mod console;
mod context;
mod control_registers;
mod event_names;
pub mod events;
mod function_hits;
mod inline_probes;
mod known_files;
mod listing;
mod open_calls;
mod os;
mod perf_event;
mod planning;
mod probe_plan;
mod probe_request;
mod queue;
mod recorder;
mod ring_decoder;
pub mod sample;
pub mod sample_rate;
pub mod seen;
pub mod seen_events;
mod tasks;
#[cfg(test)]
mod tests;

pub use config::{
    CallGraph, CaptureConfig, OsConfig, PtConfig, PtMode, SamplingConfig, StepConfig,
    SyscallConfig, TaskFilter, steps_programs,
};
pub use context::{Context, ProbeChange, Running, VcpuTraceState};
pub use event_names::{EventClass, is_step_event, parse_event, parse_probed_event};
pub use listing::inspect;
pub use os::{GuestOs, probe_capabilities};
pub use perf_event::{PerfSpec, Rate};
pub use planning::plans_from_vmlinux;
pub use recorder::{CaptureError, Next, Recorder};
pub use ring_decoder::RingDecoder;
pub use sample::user_registers;
