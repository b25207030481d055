//! `guestscope test`: runs manifests and checks what happened inside their guests.

use crate::backend::{HostChoice, emulated};
use crate::cli::messages::{FAILED, SETUP_FAILED, say, warn_all_ignored};
use crate::cli::{outputs, signals, terminal};
use crate::image::Manifest;
use crate::runner::{self, Options, Outcome, progress};
use crate::util::{FileKind, overwrite};
use crate::view::table::Screen;
use anyhow::Context;
use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// As a shell reports SIGINT.
const INTERRUPTED: u8 = 130;

/// Run the guests of manifests, and check their expectations
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  guestscope test guest-images --junit results.xml\n  \
    git bisect run guestscope test --kernel arch/x86/boot/bzImage bug.toml")]
pub struct Args {
    /// Manifests, or folders that hold them
    #[arg(value_name = "MANIFEST|FOLDER", required = true)]
    manifests: Vec<PathBuf>,
    /// Boot this kernel in place of each manifest's
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A vmlinux with DWARF, for a kernel without BTF
    #[arg(long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// Boot each kind of Linux guest once, and restore it for each test
    #[arg(long)]
    warm: bool,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Run each test this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    repeat: u32,
    /// How many guests run at once [default: the number of processors]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Stop each guest after this long, overriding its manifest
    #[arg(long, value_name = "T", value_parser = crate::image::parse_time)]
    timeout: Option<Duration>,
    /// Where the trace, console and dump of each failure are kept
    #[arg(long, value_name = "FOLDER", default_value = "guestscope-failures")]
    keep: PathBuf,
    /// Where the guests run
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    host: HostChoice,
    /// The emulated host's own kernel, which needs kvm-amd [default: the stock kernel]
    #[arg(long, value_name = "FILE")]
    outer_kernel: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { manifests, kernel, vmlinux, junit, repeat, jobs, timeout, keep, host, .. } = args;
    let manifests = super::image::find_manifests(&manifests)?;
    for input in manifests.iter().chain(&kernel).chain(&vmlinux) {
        overwrite::note_input(input);
    }
    emulated::note_outer_kernel(args.outer_kernel.as_deref());
    outputs::warn_of_dash("--keep", &keep);
    let junit = junit.map(JunitFile::open).transpose()?;
    let is_freestanding =
        |path: &PathBuf| Manifest::load(path).is_ok_and(|it| it.is_freestanding());
    let ignores_vmlinux = vmlinux.is_some() && manifests.iter().all(is_freestanding);
    warn_all_ignored(&[("--vmlinux", ignores_vmlinux)], "when no test boots Linux");
    let jobs = jobs
        .map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from);
    let options = Options {
        kernel,
        vmlinux,
        host,
        outer_kernel: args.outer_kernel,
        warm: args.warm,
        timeout,
        repeat,
        jobs,
        keep,
        interrupted: signals::interrupted,
    };

    let screen =
        Screen { width: None, colour: io::stdout().is_terminal() && !terminal::no_colour() };
    let start = Instant::now();
    signals::catch_interrupts()?;
    // The tests go on without a reader, for the sake of --junit and the exit status.
    let unprinted = OnceCell::new();
    let print = |text: String| {
        if let Err(error) = writeln!(io::stdout(), "{text}") {
            unprinted.get_or_init(|| error);
        }
    };
    print(progress::start(manifests.len()));
    let finished = |outcome: &_| print(progress::finished(outcome, screen));
    let mut was_emulated = host == HostChoice::Emulated;
    let emulated = |reason: &str| {
        was_emulated = true;
        say(format_args!("using the emulated host, as {reason}"));
    };
    let outcomes = runner::run_all(&manifests, &options, finished, emulated);
    print(progress::summary(&outcomes, start.elapsed(), screen));
    let ignored_outer_kernel = options.outer_kernel.is_some() && !was_emulated;
    warn_all_ignored(&[("--outer-kernel", ignored_outer_kernel)], "when no test is emulated");
    if let Some(junit) = junit {
        junit.write(&outcomes, start.elapsed())?;
    }
    let status = match runner::tally(&outcomes) {
        _ if signals::interrupted() => INTERRUPTED,
        [_, failed, ..] if failed > 0 => FAILED,
        [passed, _, 0, _] if passed > 0 => 0,
        // Nothing failed, but not all could run, or nothing did.
        _ => SETUP_FAILED,
    };
    match unprinted.into_inner() {
        Some(error) if status == 0 => Err(error).context("cannot print the results"),
        _ => Ok(status.into()),
    }
}

/// Opened before the tests, so that a wrong name fails at once, but written only after them, when
/// all that the manifests read is known. An earlier run's results go at once, or they would stand
/// for those of a run that is killed.
struct JunitFile {
    path: PathBuf,
    file: File,
}

fn unwritable(path: &Path) -> String {
    format!("cannot write the results to {}", path.display())
}

/// Such as /dev/stdout. What it leads to may hold other lines, so it is only added to.
fn is_descriptor(path: &Path) -> bool {
    path.starts_with("/dev") && path.is_symlink()
}

impl JunitFile {
    fn open(path: PathBuf) -> anyhow::Result<Self> {
        if !is_descriptor(&path) {
            outputs::claim("--junit", &path, FileKind::Xml)?;
        }
        let file = File::options().append(true).create(true).open(&path);
        let file = file.with_context(|| unwritable(&path))?;
        if path.is_file() && !path.is_symlink() && runner::junit::is_ours(&path) {
            file.set_len(0).with_context(|| unwritable(&path))?;
        }
        Ok(Self { file, path })
    }

    fn write(mut self, outcomes: &[Outcome], elapsed: Duration) -> anyhow::Result<()> {
        let mut xml = Vec::new();
        runner::junit::write(&mut xml, outcomes, elapsed)?;
        if self.path.is_file() && !is_descriptor(&self.path) {
            overwrite::check_output(&self.path, FileKind::Xml)
                .map_err(|conflict| outputs::refusal("--junit", &self.path, &conflict))?;
            self.file.set_len(0).with_context(|| unwritable(&self.path))?;
        }
        self.file.write_all(&xml).with_context(|| unwritable(&self.path))
    }
}
