//! `guestscope run`: a guest without a recording.

use crate::cli::args::GuestArgs;
use crate::cli::console::run_on_terminal;
use crate::session::SessionOptions;
use std::process::ExitCode;

/// Run a guest, and record nothing
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  guestscope run -- uname -a")]
pub struct Args {
    #[command(flatten)]
    guest: GuestArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.guest.warn_of_flags_for_recording();
    let (guest, console) = args.guest.resolve()?;
    Ok(run_on_terminal(guest, SessionOptions::default(), &console)?.into())
}
