//! The list of commands, and what all of them share: logging, and turning an error into an exit status.

use super::commands::{
    doctor, export, image, inspect, list, manual, pt, record, report, run, script, test, top,
};
use super::messages::{CLOSED_PIPE, FAILED, SETUP_FAILED, say};
use super::signals;
use crate::session::SessionError;
use crate::util::{LogError, lost_message, overwrite};
use clap::{CommandFactory, Parser, Subcommand};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, Write};
use std::process::ExitCode;

/// perf and strace for a virtual machine, from the outside.
#[derive(Parser)]
#[command(name = "guestscope", version, max_term_width = 100)]
struct Cli {
    /// Log what guestscope does, and the errors that it ignores; set RUST_LOG for finer control
    #[arg(short, long, global = true, help_heading = "Logging")]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Doctor(doctor::Args),
    Run(run::Args),
    Record(record::Args),
    Top(top::Args),
    Report(report::Args),
    Script(script::Args),
    Export(export::Args),
    Inspect(inspect::Args),
    List(list::Args),
    Pt(pt::Args),
    Image(image::Image),
    Test(test::Args),
    Completions(manual::Completions),
    Man(manual::Man),
}

impl Command {
    /// The command's result, and the exit status that its failure gets.
    fn run(self) -> (anyhow::Result<ExitCode>, u8) {
        match self {
            Self::Run(args) => (run::run(args), SETUP_FAILED),
            Self::Top(args) => (top::run(args), SETUP_FAILED),
            Self::Doctor(args) => (doctor::run(args), FAILED),
            Self::Record(args) => (record::run(args), SETUP_FAILED),
            Self::Report(args) => (report::run(args), FAILED),
            Self::Inspect(args) => (inspect::run(args), FAILED),
            Self::List(args) => (list::run(args), FAILED),
            Self::Export(args) => (export::run(args), FAILED),
            Self::Completions(args) => (manual::completions(args, Cli::command()), FAILED),
            Self::Man(args) => (manual::man(args, Cli::command()), FAILED),
            Self::Pt(args) => (pt::run(args), FAILED),
            Self::Script(args) => (script::run(args), FAILED),
            Self::Image(command) => (command.run(), FAILED),
            Self::Test(args) => (test::run(args), SETUP_FAILED),
        }
    }
}

/// Runs the `guestscope` command with this process's arguments.
pub fn main() -> ExitCode {
    signals::catch().log_error("catch signals");
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => {
            return finish(help.print().map(|()| ExitCode::SUCCESS).map_err(Into::into), FAILED);
        }
    };
    let filter = if cli.verbose { "guestscope=debug" } else { "off" };
    env_logger::init_from_env(env_logger::Env::default().default_filter_or(filter));
    overwrite::start_noting_files();
    let (result, on_failure) = cli.command.run();
    finish(result, on_failure)
}

/// The exit status, which is 0 only if all output has been written.
fn finish(result: anyhow::Result<ExitCode>, on_failure: u8) -> ExitCode {
    let flushed = result.and_then(|status| Ok(io::stdout().flush().map(|()| status)?));
    match (flushed, lost_message()) {
        (Ok(status), Some(lost)) if status == ExitCode::SUCCESS => {
            if lost == io::ErrorKind::BrokenPipe { CLOSED_PIPE } else { on_failure }.into()
        }
        (Ok(status), _) => status,
        (Err(error), _) => {
            let closed_pipe = is_closed_pipe(&error);
            // `| head` needs no explanation.
            if !(closed_pipe && stdout_has_no_reader()) {
                say(format_args!("{error:#}"));
            }
            if closed_pipe { CLOSED_PIPE } else { on_failure }.into()
        }
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
            || cause.downcast_ref().is_some_and(SessionError::is_closed_pipe)
    })
}

fn stdout_has_no_reader() -> bool {
    let stdout = io::stdout();
    // Errors and hang-ups are reported without being asked for.
    let mut wanted = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut wanted, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
