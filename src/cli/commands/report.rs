//! `guestscope report`, and the table with which `record` ends.

use crate::cli::{args::Input, crash_report, messages::warn_ignored, terminal::screen};
use crate::{
    analysis::{Analysis, Filter, Profile},
    view::report::{Limits, Report, Section, write_json},
};
use std::{
    io::{self, BufWriter, IsTerminal, Write},
    process::ExitCode,
};

/// Summarise a trace by process, thread, address space, function, library or vCPU
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope report
  guestscope report --tree
  guestscope report --merge --program-only
  guestscope report --sort symbol --comm gzip --time 1.5s..2s")]
pub struct Args {
    /// Print one table for each of these keys [default: process]
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', ignore_case = true)]
    sort: Vec<Key>,

    /// Show the process tree, with command lines
    #[arg(long)]
    tree: bool,

    /// Count system calls, as `strace -c` does
    #[arg(long)]
    syscalls: bool,

    /// Count and time VM exits by reason, as `perf kvm stat` does, and by process
    #[arg(long)]
    exits: bool,

    /// Join the processes of one name, and list the functions of all processes in one table
    #[arg(long)]
    merge: bool,

    /// List every kernel thread, function and caller, even on a terminal
    #[arg(short, long)]
    all: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    input: Input,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq)]
enum Key {
    #[value(alias = "comm")]
    Process,
    #[value(alias = "tid")]
    Thread,
    Cr3,
    #[value(alias = "sym")]
    Symbol,
    #[value(alias = "object")]
    Dso,
    #[value(alias = "cpu")]
    Vcpu,
}

impl Args {
    fn warn_of_ignored_flags(&self) {
        self.input.warn_of_ignored_flags();
        if self.json && self.tree {
            warn_ignored("--tree", "with --json, where each process names its parent");
        }
        let merges = |section: &_| {
            matches!(section, Section::Processes | Section::Functions | Section::Objects)
        };
        if self.merge && !self.json && !self.sections().iter().any(merges) {
            warn_ignored("--merge", "except in the tables of --sort process, symbol and dso");
        }
    }

    fn sections(&self) -> Vec<Section> {
        let mut sections = Vec::new();
        if self.tree && !self.sort.contains(&Key::Process) {
            sections.push(Section::Tree);
        }
        sections.extend(self.sort.iter().map(|key| match key {
            Key::Process if self.tree => Section::Tree,
            Key::Process => Section::Processes,
            Key::Thread => Section::Threads,
            Key::Cr3 => Section::Spaces,
            Key::Symbol => Section::Functions,
            Key::Dso => Section::Objects,
            Key::Vcpu => Section::Vcpus,
        }));
        sections.extend(self.syscalls.then_some(Section::Syscalls));
        sections.extend(self.exits.then_some(Section::Exits));
        if sections.is_empty() && self.merge {
            return vec![Section::Processes, Section::Functions];
        }
        if sections.is_empty() { vec![Section::Processes] } else { sections }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.warn_of_ignored_flags();
    let (mut reader, mut analysis) = args.input.open()?;
    reader.leave_out_registers();
    analysis.profile = args.sections().contains(&Section::Functions).then(Profile::default);
    analysis.object_profile = args.sort.contains(&Key::Dso).then(Profile::by_object);
    let outcome = args.input.analyse(&mut reader, &mut analysis, |_, _| {});
    let mut report = Report::new(&analysis, &args.input.filter());
    report.skipped = reader.skipped();
    report.merge = args.merge;

    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        write_json(&report, &mut out)?;
    } else {
        let brief = io::stdout().is_terminal() && !args.all;
        let limits = if brief { Limits::TERMINAL } else { Limits::NONE };
        write!(out, "{}", report.text(&args.sections(), limits, screen(&io::stdout())))?;
        crash_report::print_if_crashed(&analysis, &args.input, &mut out)?;
    }
    out.flush()?;
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Prints the busiest processes on stderr, as `record` and `top` do when they end.
pub fn print_busiest(analysis: &Analysis) -> io::Result<()> {
    let report = Report::new(analysis, &Filter::default());
    let text = report.text(&[Section::Processes], Limits::BRIEF, screen(&io::stderr()));
    io::stderr().write_all(text.as_bytes())
}
