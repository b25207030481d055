//! The flags of `record` that say when to record and what to keep.

use super::GuestArgs;
use crate::image::{parse_size, parse_time};
use crate::session::SessionOptions;
use std::path::{Path, PathBuf};
use std::time::Duration;

const MIN_RING: u64 = 4 << 10;
const MAX_RING: u64 = 64 << 30;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "When and what to keep")]
pub struct FlightArgs {
    /// Record a guest that was started with --listen NAME, and leave it running
    #[arg(long, value_name = "NAME", conflicts_with = "GuestArgs")]
    pub vm: Option<String>,
    /// Record a guest that another VMM runs, and leave it running; `list` shows them
    #[arg(long, value_name = "PID|NAME", conflicts_with = "vm", conflicts_with_all = GuestArgs::launch_flags())]
    pub attach: Option<String>,
    /// Start recording after this long, such as 10s
    #[arg(long, value_name = "T", value_parser = parse_time)]
    delay: Option<Duration>,
    /// End after recording for this long, with exit status 0
    #[arg(long, value_name = "T", value_parser = parse_time)]
    duration: Option<Duration>,
    /// Keep only the newest events, in a buffer of this size; a crash, a timeout or SIGUSR2 saves it
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    ring: Option<u64>,
    /// At a crash, a timeout or SIGUSR2, save the guest and its trace as an ELF core
    #[arg(long, value_name = "FILE")]
    dump: Option<PathBuf>,
}

fn ring_size(text: &str) -> Result<u64, String> {
    let size = Some(parse_size(text)?).filter(|size| (MIN_RING..=MAX_RING).contains(size));
    size.ok_or_else(|| "give a size from 4K to 64G".into())
}

impl FlightArgs {
    /// `output` is the trace's path.
    pub fn options(self, output: &Path) -> SessionOptions {
        let Self { delay, duration, ring, dump, .. } = self;
        let output = Some(output.into());
        SessionOptions { output, delay, duration, ring, dump, ..<_>::default() }
    }
}
