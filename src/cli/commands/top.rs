//! `guestscope top`.

use crate::cli::args::{CaptureArgs, GuestArgs};
use crate::cli::messages::{say, say_longest_pause, warn_all_ignored, warn_ignored};
use crate::cli::{console::Console, signals, terminal};
use crate::{
    backend::{ExitReason, Hosts},
    image,
    session::{Guest, Observer, Session, SessionOptions},
    trace::Event,
    view::top::{Interface, Live, Order, write_plain},
    vmm::devices::Stream,
};
use ratatui::{
    Terminal,
    backend::CrosstermBackend,
    crossterm::event::{self, Event as Input},
};
use std::{
    io::{self, IsTerminal, Stdout, Write},
    process::ExitCode,
    time::{Duration, Instant},
};

/// The screen is drawn this often even between intervals, for the console's sake.
const REDRAW: Duration = Duration::from_millis(200);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const LAST_CONSOLE_LINES: usize = 20;

/// Watch a guest's processes, live
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope top -- sh -c 'yes | gzip > /dev/null'
  guestscope top --kernel vmlinuz --initrd initrd.img --interval 2s > top.log")]
pub struct Args {
    /// The time between updates
    #[arg(short = 'd', long, value_name = "T", default_value = "1s", value_parser = image::parse_time)]
    interval: Duration,
    /// Stop after this many updates
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// The column to sort by
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    sort: Order,
    /// Watch a guest that was started with --listen NAME, and leave it running
    #[arg(long, value_name = "NAME", conflicts_with = "GuestArgs")]
    vm: Option<String>,
    /// Watch a guest that another VMM runs, and leave it running; `list` shows them
    #[arg(long, value_name = "PID|NAME", conflicts_with = "vm", conflicts_with_all = GuestArgs::launch_flags())]
    attach: Option<String>,
    #[command(flatten)]
    capture: CaptureArgs,
    #[command(flatten)]
    guest: GuestArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.capture.sampling.list_registers()? {
        return Ok(ExitCode::SUCCESS);
    }
    let record = args.capture.options();
    let not_shown = [
        // An attached guest is sampled in another way for these.
        ("--call-graph", record.call_graph.is_some() && args.attach.is_none()),
        ("--user-regs", !record.user_regs.is_empty() && args.attach.is_none()),
        ("--syscall-bytes", record.syscall_bytes.is_some()),
    ];
    warn_all_ignored(&not_shown, "by `top`, which does not show that; use `record`");
    if args.interval < SHORTEST_INTERVAL {
        warn_ignored("--interval", &format!("below {SHORTEST_INTERVAL:?}, which is used instead"));
    }
    let record = Some(record);
    let attached = |choice| Guest::Attached { choice, vmlinux: args.guest.vmlinux.clone() };
    let (guest, console) = match args.vm.map(Guest::Listening).or(args.attach.map(attached)) {
        Some(running) => (running, None),
        None => args.guest.resolve().map(|(guest, console)| (guest, Some(console)))?,
    };
    anyhow::ensure!(
        !console.as_ref().is_some_and(|console| console.interactive),
        "`top` needs the keyboard itself; use `run --interactive --listen NAME`, and `top --vm NAME` in another terminal"
    );
    let files = console.as_ref().map(|console| Console::new(console, true)).transpose()?;
    let options = SessionOptions { record, user: signals::catch_interrupts()?, ..<_>::default() };
    let mut hosts = Hosts::default();
    let mut session = Session::start(guest, options, &mut hosts)?;
    if let Some(console) = &console {
        console.warn_of_ignored_flags(&session);
    }
    // A terminal's keys are ours. A shell on the console would take the end of input for `exit`.
    match console {
        Some(_) if !io::stdin().is_terminal() => session.forward_stdin()?,
        Some(console) if console.runs_program => session.end_input(),
        _ => {}
    }
    let full_screen = FullScreen::enter()?;
    let mut view = LiveView {
        live: Live::new(&session.header),
        interface: Interface::new(args.sort),
        hid_output: full_screen.is_some(),
        full_screen,
        files,
        interval: args.interval.max(SHORTEST_INTERVAL),
        due: None,
        updates_left: args.iterations.unwrap_or(u64::MAX),
        failure: None,
    };
    let reason = session.wait(&mut view);
    view.full_screen = None;
    say_longest_pause(session.longest_pause());
    let mut reason = reason?;
    // Only the watching has stopped.
    if session.is_attached() && reason == ExitReason::Stopped {
        reason = ExitReason::Status(0);
    }
    view.finish(&reason)
}

struct FullScreen {
    terminal: Terminal<CrosstermBackend<Stdout>>,
    drawn: Instant,
    _taken: terminal::Keyboard,
}

impl FullScreen {
    /// None where standard output cannot show one.
    fn enter() -> io::Result<Option<Self>> {
        if !io::stdout().is_terminal() || terminal::is_dumb() || terminal::in_background() {
            return Ok(None);
        }
        let _taken = terminal::enter_full_screen()?;
        let terminal = Terminal::new(CrosstermBackend::new(io::stdout()))?;
        Ok(Some(Self { terminal, drawn: Instant::now(), _taken }))
    }
}

struct LiveView {
    live: Live,
    interface: Interface,
    full_screen: Option<FullScreen>,
    /// Whether the guest's output has been shown only on the full screen.
    hid_output: bool,
    /// For `--console` and `--results`.
    files: Option<Console>,
    interval: Duration,
    /// None until the first event.
    due: Option<Instant>,
    updates_left: u64,
    failure: Option<io::Error>,
}

impl LiveView {
    fn is_done(&self) -> bool {
        self.updates_left == 0 || self.interface.quit
    }

    fn tick(&mut self) -> io::Result<()> {
        let mut changed = self.due.is_some_and(|due| due <= Instant::now());
        if changed {
            self.due = Instant::now().checked_add(self.interval);
            self.updates_left = self.updates_left.saturating_sub(1);
            let snapshot = self.live.snapshot();
            match self.full_screen {
                Some(_) => self.interface.show(snapshot),
                None => write_plain(&snapshot, self.interface.order, &mut io::stdout().lock())?,
            }
        }
        let Some(screen) = &mut self.full_screen else { return Ok(()) };
        while io::stdin().is_terminal() && event::poll(Duration::ZERO)? {
            if let Input::Key(key) = event::read()? {
                self.interface.press(key.code);
            }
            changed = true;
        }
        if changed || screen.drawn.elapsed() >= REDRAW {
            screen.terminal.draw(|frame| self.interface.draw(frame))?;
            screen.drawn = Instant::now();
        }
        Ok(())
    }

    /// Leaves the totals on the ordinary screen, as `record` does.
    fn finish(mut self, reason: &ExitReason) -> anyhow::Result<ExitCode> {
        self.failure.take().map_or(Ok(()), Err)?;
        let console = &self.interface.console;
        if reason.is_crash() || (self.hid_output && !self.is_done()) {
            for line in console.last(LAST_CONSOLE_LINES) {
                writeln!(io::stderr(), "{line}")?;
            }
        }
        if !self.hid_output && !self.is_done() {
            write_plain(&self.live.snapshot(), self.interface.order, &mut io::stdout().lock())?;
        }
        let asked_for = self.is_done() && *reason == ExitReason::Stopped;
        if let Some(message) = reason.message().filter(|_| !asked_for) {
            say(message);
        }
        if let Some(files) = &self.files {
            files.report_failures(reason);
        }
        super::report::print_busiest(&self.live.analysis)?;
        let reason = if asked_for { &ExitReason::Status(0) } else { reason };
        Ok(self.files.map_or(reason.status(), |files| files.status(reason)).into())
    }
}

impl Observer for LiveView {
    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if !matches!(stream, Stream::Files) {
            self.interface.console.push(bytes);
        }
        match (&mut self.files, stream) {
            (Some(files), Stream::Console | Stream::Files) => files.output(stream, bytes),
            _ => Ok(()),
        }
    }

    fn events(&mut self, events: &[Event]) {
        self.due = self.due.or(Instant::now().checked_add(self.interval));
        for event in events {
            self.live.feed(event);
        }
    }

    fn wants_stop(&mut self) -> bool {
        self.failure = self.tick().err();
        self.is_done() || self.failure.is_some()
    }
}
