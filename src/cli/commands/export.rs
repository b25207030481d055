//! `guestscope export`.

use crate::analysis::{Calls, event_name};
use crate::cli::{
    args::Input,
    messages::{unknown, usage_error},
    outputs,
};
use crate::util::{FileKind, NewFile};
use crate::view::{
    export::{EventCounts, Exporter, FirstPass, Html, Perf, Perfetto, StackTotals, folded, pprof},
    report::limitations,
};
use anyhow::{Context, bail, ensure};
use std::{
    fs::{self, File},
    io::{self, BufWriter, IsTerminal, Seek, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

/// Write a trace as a web page, or for Perfetto, perf, pprof or a flame graph tool
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope export --format html -o trace.html
  guestscope export --format perfetto -o trace.pftrace --time 1s..2s
  guestscope export --format folded -o - --comm gzip
  guestscope export --format folded --off-cpu -o asleep.folded")]
pub struct Args {
    #[arg(short, long, ignore_case = true)]
    format: Format,

    /// The file to write, or - for stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// The samples to export: timer, or an event as it was named to `record` [default: the most frequent]
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,

    /// Export where threads slept, weighted by microseconds asleep, in place of samples; for
    /// folded and pprof, of a trace from `record --off-cpu`
    #[arg(long, conflicts_with = "event")]
    off_cpu: bool,

    #[command(flatten)]
    input: Input,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq)]
enum Format {
    /// One page with a timeline, a flame graph and a table; it needs no network
    Html,
    /// For ui.perfetto.dev and its trace processor
    Perfetto,
    /// A perf.data for `perf report` and `perf script`
    Perf,
    /// For `pprof` and profile stores
    Pprof,
    /// One line for each call chain, for flame graph tools
    Folded,
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if args.off_cpu && !matches!(args.format, Format::Folded | Format::Pprof) {
        let message = "--off-cpu is for --format folded and pprof; perfetto and html show wake-ups without it";
        usage_error(message.into());
    }
    args.input.pt_stretches = args.format == Format::Perf;
    let input = &args.input;
    let (mut reader, mut analysis) = input.open()?;
    ensure!(
        input.input.is_file(),
        "export reads its input twice, so save {} to a file first",
        input.input.display()
    );
    input.warn_of_ignored_flags();
    let kind = if args.format == Format::Perf { FileKind::PerfData } else { FileKind::Unknown };
    let is_stdout = args.output == Path::new("-");
    outputs::claim("-o", if is_stdout { "/dev/stdout".as_ref() } else { &args.output }, kind)?;
    if is_stdout && args.format != Format::Folded && io::stdout().is_terminal() {
        bail!(
            "this format cannot be written to a terminal; name a file with -o, or redirect stdout"
        );
    }
    let output = Output::create(&args.output)?;
    let kallsyms = args.output.with_added_extension("kallsyms");
    if args.format == Format::Perf && matches!(output, Output::Replace(..)) {
        outputs::claim("-o", &kallsyms, FileKind::Unknown)?;
    }

    let mut counts = EventCounts::default();
    let mut events = 0;
    let outcome = input.analyse(&mut reader, &mut analysis, |analysis, event| {
        events += 1;
        if analysis.scope.holds(event) {
            counts.feed(event);
        }
    });
    let known = || analysis.header.events.iter().map(|it| event_name(it)).chain(["timer"]);
    let event = args.event.as_deref().map(event_name);
    if let Some(name) = event.filter(|name| !known().any(|known| known == *name)) {
        usage_error(unknown("event", name, known()));
    }
    ensure!(
        !args.off_cpu || analysis.sleeps.are_known,
        "{} has no sleeps and wake-ups; make it with `guestscope record --off-cpu -g`",
        input.input.display()
    );
    let mut first_pass = FirstPass::new(&analysis, counts, &input.filter(), event);
    first_pass.off_cpu = args.off_cpu;
    let mut notes = limitations(&analysis, reader.skipped());
    notes.extend_from_slice(&first_pass.report.unmatched);
    if first_pass.report.owners.is_empty() {
        notes.push("Nothing ran in the chosen part of the trace, so the export is empty.".into());
    } else if first_pass.sampled.is_empty()
        && !args.off_cpu
        && matches!(args.format, Format::Pprof | Format::Folded)
    {
        notes.push("The trace has no samples of the chosen event, so the export is empty.".into());
    }

    let cannot_write = || format!("cannot write {}", args.output.display());
    let out = BufWriter::new(output.file());
    let export = |exporter: &mut dyn Exporter| {
        replay(input, events, &first_pass, exporter).with_context(cannot_write)
    };
    match args.format {
        Format::Html => {
            let mut page = Html::new(&first_pass, out).with_context(cannot_write)?;
            notes.extend(page.note());
            export(&mut page)?;
        }
        Format::Perfetto => export(&mut Perfetto::new(&first_pass, out))?,
        Format::Pprof => export(&mut StackTotals::new(&first_pass, out, pprof::encode))?,
        Format::Folded => export(&mut StackTotals::new(&first_pass, out, folded::encode))?,
        Format::Perf => {
            let code = match (&output, analysis.executed.source) {
                (Output::Replace(_, path), Some(_)) => Some(path.with_added_extension("code")),
                (_, Some(_)) => bail!(
                    "an export with Intel PT also writes a folder of code, so it cannot go to a pipe; name a file with -o"
                ),
                _ => None,
            };
            notes.extend(code.iter().map(|code| {
                format!("`perf script` decodes its Intel PT with the code in {}", code.display())
            }));
            let mut perf = Perf::new(&first_pass, out, code).with_context(cannot_write)?;
            export(&mut perf)?;
            if matches!(output, Output::Replace(..)) {
                notes.push(write_kallsyms(&args.output, &kallsyms, &perf.kallsyms())?);
            }
        }
    }
    output.commit().with_context(cannot_write)?;
    for note in notes.iter() {
        writeln!(io::stderr(), "note: {note}")?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Reads the trace again for `exporter`, but only the `events` of the first pass: it may be growing.
fn replay(
    input: &Input,
    events: u64,
    first_pass: &FirstPass,
    exporter: &mut dyn Exporter,
) -> anyhow::Result<()> {
    let (reader, mut analysis) = input.open()?;
    ensure!(
        analysis.header == first_pass.analysis.header,
        "the trace was replaced during the export; try again"
    );
    analysis.slices = Some(Vec::new());
    let mut progress = input.progress();
    let mut calls = Calls::new(reader, || input.reader().ok());
    for _ in 0..events {
        let Some(next) = calls.next() else { break };
        let (event, result) = next.map_err(|error| input.explain(error))?;
        first_pass.export_event(&mut analysis, &event, result.as_ref(), exporter)?;
        progress.update(&calls.reader);
    }
    analysis.settle();
    first_pass.export_slices(&mut analysis, exporter)?;
    Ok(exporter.finish()?)
}

/// Writes the kernel's symbols beside `perf_data`, and says how to use them.
fn write_kallsyms(perf_data: &Path, path: &Path, text: &str) -> anyhow::Result<String> {
    let output = Output::create(path)?;
    let written = output.file().write_all(text.as_bytes()).and_then(|()| output.commit());
    let (perf_data, path) = (perf_data.display(), path.display());
    written.with_context(|| format!("cannot write {path}"))?;
    Ok(format!("Read it with: perf report -i {perf_data} --kallsyms {path}"))
}

/// An export goes to a temporary file, readable only by its owner as the trace is, so that a
/// failure leaves the older output as it was.
enum Output {
    Replace(NewFile, PathBuf),
    /// For stdout, a pipe or a device, none of which can be replaced or rewound.
    Copy(File, Box<dyn Write>),
}

impl Output {
    fn create(path: &Path) -> anyhow::Result<Self> {
        let create = || -> io::Result<Self> {
            if path == Path::new("-") || path == Path::new("/dev/stdout") {
                return Ok(Self::Copy(tempfile::tempfile()?, Box::new(io::stdout())));
            }
            let descriptors = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];
            let is_open = descriptors.iter().any(|name| path.starts_with(name));
            if is_open || fs::metadata(path).is_ok_and(|file| !file.is_file()) {
                let target = File::options().append(true).open(path)?;
                return Ok(Self::Copy(tempfile::tempfile()?, Box::new(target)));
            }
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            Ok(Self::Replace(NewFile::create(&path, NewFile::PRIVATE)?, path))
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }

    fn file(&self) -> &File {
        match self {
            Self::Replace(new, _) => &new.file,
            Self::Copy(file, _) => file,
        }
    }

    fn commit(self) -> io::Result<()> {
        match self {
            Self::Replace(new, _) => new.commit(),
            Self::Copy(mut file, mut target) => {
                file.rewind()?;
                io::copy(&mut file, &mut target)?;
                target.flush()
            }
        }
    }
}
