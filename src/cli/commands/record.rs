//! `guestscope record`: a guest, its trace, and the table of its processes.

use crate::backend::{ExitReason, Hosts};
use crate::cli::args::{CaptureArgs, FlightArgs, GuestArgs, Input};
use crate::cli::console::run_on_terminal;
use crate::cli::messages::{say, say_longest_pause};
use crate::cli::{crash_report, outputs, signals};
use crate::session::{Guest, Session, SessionOptions};
use crate::util::{FileKind, LogError};
use std::{path::PathBuf, process::ExitCode};

/// Run a guest and record what its processes do
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  guestscope record\n  guestscope record -e syscall -- sh -c 'ls / | wc -l'\n  \
    guestscope record --kernel vmlinuz --initrd initrd.img --timeout 30s"
)]
pub struct Args {
    /// The trace to write; an older one becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "guestscope.data")]
    output: PathBuf,
    #[command(flatten)]
    capture: CaptureArgs,
    #[command(flatten)]
    flight: FlightArgs,
    #[command(flatten)]
    guest: GuestArgs,
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if args.capture.sampling.list_registers()? {
        return Ok(ExitCode::SUCCESS);
    }
    let listening = args.flight.vm.take().map(Guest::Listening);
    let attached = |choice| Guest::Attached { choice, vmlinux: args.guest.vmlinux.clone() };
    let running = listening.or(args.flight.attach.take().map(attached));
    let mut options = args.flight.options(&args.output);
    options.record = Some(args.capture.options());
    let trace = Input::whole(&args.output);
    // The same is tried again when the run ends, and any failure is reported then.
    let report =
        move || crash_report::print(&trace, &mut std::io::stderr()).log_error("report an oops");
    options.on_oops = Some(Box::new(report));
    signals::catch_record_requests()?;
    let (guest, console) = match running {
        Some(guest) => (guest, None),
        None => args.guest.resolve().map(|(guest, console)| (guest, Some(console)))?,
    };
    outputs::claim_trace(&args.output)?;
    if let Some(dump) = &options.dump {
        outputs::claim("--dump", dump, FileKind::Dump)?;
    }
    let status = match console {
        Some(console) => run_on_terminal(guest, options, &console)?,
        None => record_running(guest, options)?.status(),
    };
    if args.output.is_file() {
        let input = Input::whole(&args.output);
        let (mut reader, mut analysis) = input.open()?;
        input.analyse(&mut reader, &mut analysis, |_, _| {})?;
        super::report::print_busiest(&analysis)?;
        crash_report::print_if_crashed(&analysis, &input, &mut std::io::stderr())?;
    }
    Ok(status.into())
}

/// Records until `--duration`, Ctrl-C or the guest's own end. Its output stays with the process that runs it.
fn record_running(guest: Guest, mut options: SessionOptions) -> anyhow::Result<ExitReason> {
    options.user = signals::catch_interrupts()?;
    let mut hosts = Hosts::default();
    let mut session = Session::start(guest, options, &mut hosts)?;
    let reason = session.wait(&mut ());
    say_longest_pause(session.longest_pause());
    let reason = reason?;
    // Ctrl-C is the usual end of such a recording, and does nothing to the guest.
    if reason == ExitReason::Stopped {
        return Ok(ExitReason::Status(0));
    }
    if let Some(message) = reason.message() {
        say(message);
    }
    Ok(reason)
}
