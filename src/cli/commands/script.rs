//! `guestscope script`.

use crate::cli::{
    args::{Input, Progress},
    messages::{unknown, usage_error, warn_ignored},
    terminal::screen,
};
use crate::{
    analysis::{Analysis, Calls, Filter, Return, event_name},
    guest::syscall::{Choice, Selector},
    trace::{Event, Kind, Reader},
    view::{
        report::limitations,
        script::{Changes, EventView, FIELDS, Field, Format, TYPES},
        syscall::Strace,
        table::Screen,
    },
};
use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

const BUFFER_BYTES: usize = 64 << 10;

/// Print a trace's events, one by one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope script -e process
  guestscope script -e syscall --comm ls
  guestscope script --strace --paths -e syscall:%file
  guestscope script -e sample -F time,comm,sym,cr0,cr4
  guestscope script --json --time 1s..1.1s")]
pub struct Args {
    /// Only these events: sample, step, probe, switch, sleep, wakeup, cr3, process, fork, exec, exit, cr, msr,
    /// syscall[:NAME], signal, fault, vmexit, crash, lost, console, notice, or an event as it was named to `record`
    #[arg(short, long = "event", value_name = "LIST", value_delimiter = ',')]
    events: Vec<String>,

    /// Only these fields: keys of the JSON, perf's names for them, or registers
    #[arg(short = 'F', long, value_name = "LIST", value_delimiter = ',', value_parser = field)]
    fields: Vec<Field>,

    /// Show only the registers that changed since the thread's previous record
    #[arg(long)]
    changed: bool,

    /// Print one JSON object per line
    #[arg(long)]
    json: bool,

    /// Print system calls, signals and exits as `strace -f -o FILE` does
    #[arg(long, conflicts_with_all = ["json", "fields", "changed"])]
    strace: bool,

    /// Show the file of each descriptor in a system call, as `strace -y` does
    #[arg(long)]
    paths: bool,

    #[command(flatten)]
    input: Input,
}

fn field(name: &str) -> Result<Field, String> {
    let field = Field::named(&name.trim().to_lowercase());
    field.ok_or_else(|| unknown("field", name, FIELDS.iter().copied()))
}

struct Printer {
    analysis: Analysis,
    events: Vec<String>,
    calls: Choice,
    paths: bool,
    /// Whether `--paths` has had no file to show; none until there is a call.
    lacks_paths: Option<bool>,
    filter: Filter,
    /// The part of it that no task has matched yet.
    unmatched: Filter,
    format: Format,
    changes: Option<Changes>,
    /// The terminal whose width the lines are folded to.
    screen: Option<Screen>,
    text: Vec<u8>,
}

impl Printer {
    #[inline]
    fn print(&mut self, event: &Event, result: Option<&Return>) -> io::Result<()> {
        self.look_for_matches(event);
        let context = self.analysis.feed(event);
        let view =
            EventView { analysis: &self.analysis, event, context, result, paths: self.paths };
        if self.analysis.scope.holds(event) && view.is_among(&self.events) && self.wants(view) {
            let reduced = self.changes.as_mut().and_then(|changes| changes.reduce(event));
            let event = reduced.as_ref().unwrap_or(event);
            self.format.write(EventView { event, ..view }, &mut self.text);
        }
        self.look_for_paths(event);
        if self.text.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    /// As in strace, signals and exits are shown whichever calls are chosen.
    fn print_strace(&mut self, strace: &mut Strace, event: Event) -> io::Result<()> {
        self.look_for_paths(&event);
        self.look_for_matches(&event);
        let context = self.analysis.feed(&event);
        let view = EventView {
            analysis: &self.analysis,
            event: &event,
            context,
            result: None,
            paths: false,
        };
        let is_chosen = !matches!(event.kind, Kind::SyscallEnter(_)) || view.is_among(&self.events);
        let shown = is_chosen && self.analysis.scope.holds(&event) && self.wants(view);
        let tid = self.analysis.catalog.thread(context).map_or(0, |thread| thread.task.tid);
        strace.feed(event, tid, shown, &mut self.text);
        if self.text.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    #[inline]
    fn look_for_matches(&mut self, event: &Event) {
        if let Kind::Task(task) = &event.kind {
            self.unmatched.strike(task.pid, task.name.as_ref());
        }
    }

    #[inline]
    fn look_for_paths(&mut self, event: &Event) {
        if self.paths
            && let Kind::SyscallEnter(call) = &event.kind
        {
            self.lacks_paths =
                Some(self.lacks_paths != Some(false) && call.copied.files.is_empty());
        }
    }

    fn wants(&self, view: EventView) -> bool {
        if let Kind::SyscallEnter(call) = &view.event.kind
            && !self.calls.has(call.abi, call.number, call.args.first().copied().unwrap_or(0))
        {
            return false;
        }
        // What was lost may have been the chosen process's.
        matches!(view.event.kind, Kind::Lost { .. })
            || self.filter.shows_event(view.analysis, view.context)
            || view.woken().is_some_and(|woken| self.filter.shows_event(view.analysis, woken))
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match self.screen {
            Some(screen) => {
                for line in String::from_utf8_lossy(&self.text).lines() {
                    writeln!(out, "{}", screen.wrap(line))?;
                }
            }
            None => out.write_all(&self.text)?,
        }
        self.text.clear();
        out.flush()
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let input = &args.input;
    let (mut reader, analysis) = input.open()?;
    let mut events = event_names(&args.events, &reader);
    let calls = Choice::new(&events, &[]);
    if calls.describe().is_some() {
        events.push("syscall".into());
    }
    if args.strace
        && let Some(other) = events.iter().find(|name| !is_straced(name))
    {
        usage_error(format!("--strace shows only system calls, signals and exits, not {other}"));
    }
    let with_calls = events.is_empty() || events.iter().any(|name| name == "syscall");
    input.warn_of_ignored_flags();
    if args.paths && !with_calls {
        warn_ignored("--paths", "when -e leaves out system calls");
    }
    if args.changed && !events.is_empty() && !events.iter().any(|name| may_have_registers(name)) {
        warn_ignored("--changed", "when -e leaves out samples, steps and probes");
    }
    let format = Format { json: args.json, fields: args.fields };
    let mut printer = Printer {
        analysis,
        events,
        calls,
        paths: args.paths,
        lacks_paths: None,
        filter: input.filter(),
        unmatched: input.filter(),
        format,
        changes: args.changed.then(Changes::default),
        screen: Some(screen(&io::stdout()))
            .filter(|screen| screen.width.is_some() && !args.json && !args.strace),
        text: Vec::new(),
    };
    let mut progress =
        if io::stdout().is_terminal() { Progress::default() } else { input.progress() };

    let mut outcome = Ok(());
    if args.strace {
        let mut strace = Strace::new(args.paths);
        while let Some(next) = reader.next() {
            match next {
                Ok(event) => printer.print_strace(&mut strace, event)?,
                Err(error) => outcome = Err(error),
            }
            progress.update(&reader);
        }
        strace.finish(&mut printer.text);
    } else if with_calls {
        let reopen = || input.input.is_file().then(|| input.reader().ok()).flatten();
        let mut calls = Calls::new(reader, reopen);
        while let Some(next) = calls.next() {
            match next {
                Ok((event, result)) => printer.print(&event, result.as_ref())?,
                Err(error) => outcome = Err(error),
            }
            progress.update(&calls.reader);
        }
        reader = calls.reader;
    } else {
        while let Some(next) = reader.next_event().transpose() {
            match next {
                Ok(event) => printer.print(event, None)?,
                Err(error) => outcome = Err(error),
            }
            progress.update(&reader);
        }
    }
    drop(progress);
    printer.flush()?;
    outcome.map_err(|error| input.explain(error))?;
    let mut notes = limitations(&printer.analysis, reader.skipped());
    notes.extend(printer.unmatched.unmatched());
    if args.strace && !reader.header().events.iter().any(|name| name.starts_with("syscall")) {
        notes.push("No system calls; `guestscope record -e syscall` records them.".into());
    }
    if printer.lacks_paths == Some(true) {
        notes.push("The trace names no descriptor's file. That takes a kernel with BTF, or --vmlinux, and a recording by this release.".into());
    }
    for note in notes {
        writeln!(io::stderr(), "note: {note}")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn may_have_registers(event: &str) -> bool {
    let is_sampled_on = !TYPES.contains(&event) && !is_straced(event);
    is_sampled_on || matches!(event, "sample" | "step" | "probe")
}

fn is_straced(event: &str) -> bool {
    event.starts_with("syscall") || matches!(event, "signal" | "exit")
}

/// `-e` in the spelling of the trace.
fn event_names(asked: &[String], reader: &Reader) -> Vec<String> {
    let known =
        || TYPES.iter().copied().chain(reader.header().events.iter().map(|it| event_name(it)));
    let spelled = |name: &String| {
        let name = event_name(name.trim());
        match Selector::of_event(name) {
            Some(Ok(selector)) => return format!("syscall:{}", selector.name),
            Some(Err(problem)) => usage_error(format!("{name}: {problem}")),
            None => {}
        }
        let found = known().find(|known| *known == name);
        let found = found.or_else(|| known().find(|known| known.eq_ignore_ascii_case(name)));
        found.unwrap_or_else(|| usage_error(unknown("event", name, known()))).into()
    };
    asked.iter().map(spelled).collect()
}
