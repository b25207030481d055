//! Where a guest's output goes: standard output is its console, or its program's output alone.

use super::guest_output::GuestOutput;
use super::messages::{SETUP_FAILED, say, warn_ignored};
use super::{interactive, outputs, signals, terminal};
use crate::backend::{ExitReason, Hosts};
use crate::image::{InitrdFile, ResultFiles};
use crate::session::{Guest, Observer, Session, SessionOptions};
use crate::trace::{GuestText, HostKind};
use crate::util::{FileKind, LogError, clock, for_stderr};
use crate::vmm::devices::Stream;
use crate::vmm::disk::DiskConfig;
use anyhow::Context;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How much of a console that is not shown is kept, for when the guest crashes.
const TAIL_BYTES: usize = 6000;

pub struct ConsoleOptions {
    /// `--console`.
    pub file: Option<PathBuf>,
    pub results: Option<PathBuf>,
    pub runs_program: bool,
    /// Whether the program runs without the other files of the system that it comes from.
    pub program_is_copied: bool,
    pub timeout: Option<Duration>,
    pub interactive: bool,
    pub is_linux: bool,
    pub disks: Vec<DiskConfig>,
    /// Linux's, if the user has named one.
    pub initrd: Option<InitrdFile>,
    pub names_outer_kernel: bool,
}

impl ConsoleOptions {
    pub fn warn_of_ignored_flags(&self, session: &Session) {
        if self.names_outer_kernel && session.header.host == HostKind::Native {
            warn_ignored("--outer-kernel", "on this machine's KVM; add --host emulated");
        }
    }
}

/// Runs `guest` to its end with the user's terminal as its console, and tells the user if that end
/// was not a plain one. Returns the exit status.
pub fn run_on_terminal(
    guest: Guest,
    options: SessionOptions,
    console: &ConsoleOptions,
) -> anyhow::Result<u8> {
    let mut output = Console::new(console, console.runs_program)?;
    let mut hosts = Hosts::default();
    let options = SessionOptions { user: signals::catch_interrupts()?, ..options };
    let mut session = Session::start(guest, options, &mut hosts)?;
    console.warn_of_ignored_flags(&session);
    output.due = console.timeout.and_then(|timeout| clock::now().checked_add(timeout));
    let keyboard = match console.interactive {
        true => Some(terminal::Keyboard::take_all(console.is_linux)),
        false => (!console.runs_program).then(terminal::Keyboard::take),
    };
    if terminal::in_background() {
        if console.interactive {
            warn_ignored("--interactive", "in the background");
        }
        session.end_input();
    } else if console.interactive {
        interactive::start(&mut session)?;
    } else {
        session.forward_stdin()?;
    }
    let reason = session.wait(&mut output)?;
    drop(keyboard);
    output.report_dropped();
    if reason.is_crash() || reason == ExitReason::Timeout {
        output.show_hidden_tail();
    }
    if let Some(message) = reason.message() {
        say(message);
    }
    output.report_failures(&reason);
    if console.program_is_copied && matches!(reason, ExitReason::Status(1..)) {
        say(
            "the guest had only the program and its libraries; if it needs other files of this machine, add --host-root",
        );
    }
    Ok(output.status(&reason))
}

pub struct Console {
    file: Option<File>,
    /// The end of the console, where it goes nowhere else.
    tail: Option<Vec<u8>>,
    /// Standard output and standard error.
    outputs: [GuestOutput; 2],
    due: Option<Instant>,
    initrd: Option<InitrdFile>,
    interactive: bool,
    results: Option<ResultFiles>,
    disks: Vec<DiskConfig>,
}

impl Console {
    /// If `hidden`, the guest's console goes to `--console` or nowhere.
    pub fn new(options: &ConsoleOptions, hidden: bool) -> anyhow::Result<Self> {
        if let Some(path) = &options.file {
            outputs::claim("--console", path, FileKind::Log)?;
        }
        if let Some(folder) = &options.results {
            outputs::warn_of_dash("--results", folder);
        }
        let unwritable =
            |what, path: &Path| format!("cannot write the {what} to {}", path.display());
        let file = |path| File::create(path).with_context(|| unwritable("console", path));
        let results = |path| ResultFiles::create(path).with_context(|| unwritable("results", path));
        Ok(Self {
            tail: (hidden && options.file.is_none()).then(Vec::new),
            file: options.file.as_deref().map(file).transpose()?,
            outputs: [
                GuestOutput::new(io::stdout(), options.interactive)?,
                GuestOutput::new(io::stderr(), options.interactive)?,
            ],
            due: None,
            initrd: options.initrd.clone(),
            interactive: options.interactive,
            results: options.results.as_deref().map(results).transpose()?,
            disks: options.disks.clone(),
        })
    }

    /// The guest's own status, unless that is 0 although some of its output was lost.
    pub fn status(&self, reason: &ExitReason) -> u8 {
        let was_dropped = self.outputs.iter().any(|output| output.dropped > 0);
        let lacks_results = self.results.as_ref().is_some_and(|results| !results.is_complete());
        let was_not_saved = self.disks.iter().any(DiskConfig::lacked_room);
        match reason.status() {
            0 if was_dropped || lacks_results || was_not_saved => SETUP_FAILED,
            status => status,
        }
    }

    /// Says what is wrong with the initrd of a kernel that panicked, why the guest's disks gave it
    /// errors, and why its result files did not all arrive.
    pub fn report_failures(&self, reason: &ExitReason) {
        if matches!(reason, ExitReason::Panic(_))
            && let Some(problem) = self.initrd.as_ref().and_then(InitrdFile::problem)
        {
            say(problem);
        }
        for failure in self.disks.iter().filter_map(DiskConfig::failure) {
            say(failure);
        }
        if self.results.as_ref().is_some_and(|results| !results.is_complete()) {
            let why = match reason {
                ExitReason::Timeout | ExitReason::Stopped => {
                    "the guest was still booting, or did not send them within 10 s of being asked"
                }
                ExitReason::ShutDown | ExitReason::ShutDownEarly => {
                    "the guest shut down before they were sent"
                }
                ExitReason::Status(_) => "the guest ended before they were sent",
                _ => "the guest crashed before they were sent",
            };
            say(format_args!("the files of --results are missing or incomplete: {why}"));
        }
    }

    /// Prints the last lines of a console that the user has not seen.
    fn show_hidden_tail(&self) {
        let Some(tail) = self.tail.as_ref().filter(|tail| !tail.is_empty()) else { return };
        say("the guest's console ended with:");
        let cut = tail.len().saturating_sub(TAIL_BYTES);
        for line in tail[cut..].trim_ascii_end().split(|&byte| byte == b'\n').skip((cut > 0).into())
        {
            writeln!(io::stderr(), "  {}", GuestText::from(line.trim_ascii_end()))
                .log_error("print");
        }
    }

    /// Says so if output was given up on, unless it is standard error that is stuck.
    fn report_dropped(&self) {
        if let [dropped @ (1..), 0] = self.outputs.each_ref().map(|output| output.dropped) {
            say(format_args!(
                "nothing reads standard output, so the guest's last {dropped} bytes were not written to it"
            ));
        }
    }

    fn show(&mut self, which: usize, bytes: &[u8]) -> io::Result<()> {
        let overdue = || signals::interrupted() || self.due.is_some_and(|due| clock::now() > due);
        self.outputs[which].write(bytes, overdue)
    }
}

impl Observer for Console {
    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        match (stream, &mut self.file, &mut self.tail) {
            (Stream::Console, Some(file), _) => file.write_all(bytes),
            (Stream::Console, None, Some(tail)) => {
                tail.drain(..tail.len().saturating_sub(2 * TAIL_BYTES));
                tail.write_all(bytes)
            }
            (Stream::Console | Stream::Stdout, ..) => self.show(0, bytes),
            (Stream::Stderr, ..) if self.interactive => self.show(1, &for_stderr(bytes)),
            (Stream::Stderr, ..) => self.show(1, bytes),
            (Stream::Files, ..) => self.results.as_mut().map_or(Ok(()), |to| to.write_all(bytes)),
        }
    }
}
