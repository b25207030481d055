//! The flags that say what to record.

use super::pt::PtArgs;
use super::sampling::SamplingArgs;
use crate::capture::{self, EventClass, TaskFilter, sample_rate};
use crate::cli::messages::{warn_all_ignored, warn_ignored};
use crate::guest::syscall::MAX_BYTES;
use crate::probe::ProbePolicy;
use crate::session::RecordOptions;
use crate::trace::HostKind;

const MAX_HZ: u32 = sample_rate::max_hz(HostKind::Native);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Events")]
pub struct CaptureArgs {
    /// More events to record: msr, syscall[:NAME], fault, vmexit, 'probe:SYMBOL[%return] [EXPRESSION...]', step[:FUNCTION], or a perf event
    /// to sample on, such as cycles or cpu-clock [on by default: switch, cr3, process, cr]
    #[arg(short = 'e', long = "event", value_name = "LIST", value_delimiter = ',', value_parser = capture::parse_event)]
    events: Vec<String>,
    /// Do not record these events
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = capture::parse_event)]
    without: Vec<String>,
    /// Bytes to keep of each buffer that a system call reads or writes; 0 for none [default: 32]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_BYTES)))]
    syscall_bytes: Option<u32>,
    /// Also record where each thread sleeps and who wakes it: the sleep and wakeup events
    #[arg(long)]
    off_cpu: bool,
    /// Samples per second on each vCPU; 0 for none [default: 997, or 199 inside a VM and on the emulated host; less if many vCPUs share a processor]
    #[arg(short = 'F', long = "freq", value_name = "HZ", value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_HZ)))]
    frequency: Option<u32>,
    /// How to place the probes that record switches and other events
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    probes: ProbePolicy,
    /// Keep samples, system calls, faults and probe hits only of processes with these names, and their children
    #[arg(long = "comm", value_name = "S", value_delimiter = ',')]
    names: Vec<String>,
    /// Like --comm, but for the processes with these pids
    #[arg(long = "pid", value_name = "N", value_delimiter = ',')]
    pids: Vec<u32>,
    #[command(flatten)]
    pub sampling: SamplingArgs,
    #[command(flatten)]
    pt: PtArgs,
}

impl CaptureArgs {
    pub fn options(mut self) -> RecordOptions {
        if self.off_cpu {
            self.events
                .extend([EventClass::Sleep, EventClass::Wakeup].map(|class| class.name().into()));
        }
        let options = self.sampling.add_to(RecordOptions {
            events: self.events,
            without: self.without,
            sample_hz: self.frequency,
            probes: self.probes,
            syscall_bytes: self.syscall_bytes,
            filter: TaskFilter { names: self.names, pids: self.pids },
            pt: self.pt.options(),
            ..RecordOptions::default()
        });
        warn_of_ignored_flags(&options);
        options
    }
}

fn warn_of_ignored_flags(options: &RecordOptions) {
    let (dropped, events): (Vec<_>, Vec<_>) =
        options.events.iter().partition(|event| options.without.contains(event));
    for event in dropped {
        warn_ignored(&format!("-e {event}"), "because --without names it too");
    }
    if !events.iter().any(|event| capture::is_step_event(event)) {
        let flags = [
            ("--step-count", options.step_count.is_some()),
            ("--step-blocks", options.step_blocks),
        ];
        warn_all_ignored(&flags, "without -e step");
    }
    if options.sample_hz == Some(0) && events.is_empty() && options.pt.is_none() {
        let flags = [
            ("--call-graph", options.call_graph.is_some()),
            ("--intr-regs", options.intr_regs.is_some()),
            ("--user-regs", !options.user_regs.is_empty()),
            ("--symfs", options.symfs.is_some()),
            ("--comm", !options.filter.names.is_empty()),
            ("--pid", !options.filter.pids.is_empty()),
        ];
        warn_all_ignored(&flags, "with -F 0 and no -e, as there are no samples");
    }
}
