//! What the commands that read a trace share: `-i`, ranges and filters, and progress.

use crate::{
    analysis::{self, Analysis, Filter, Scope, TimeRange},
    cli::messages::warn_ignored,
    guest::dump::{Core, CoreError},
    symbolize::LateSymbolizer,
    trace::{Event, ReadError, Reader},
    util::{overwrite::note_input, time_in_ns},
};
use anyhow::{Context, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

/// A shorter file is read before a progress bar could be seen.
const LONG_FILE_BYTES: u64 = 16 << 20;

#[derive(clap::Args, Debug, Clone, Default)]
pub struct Input {
    /// The trace, or a dump that holds one
    #[arg(short, long, value_name = "FILE", default_value = "guestscope.data")]
    pub input: PathBuf,

    /// A folder with the guest's programs or their debug files, for frames that have no name yet
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,

    /// Leave out the boot: start where the guest's program does
    #[arg(long, help_heading = "Filters")]
    program_only: bool,

    /// Only this part of the trace: 1.5s..2s, 300ms.. or ..2s
    #[arg(long, value_name = "FROM..TO", value_parser = time_range, help_heading = "Filters")]
    time: Option<TimeRange>,

    /// Only processes with these names
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Filters")]
    comm: Vec<String>,

    /// Only processes with these pids
    #[arg(long, value_name = "N", value_delimiter = ',', help_heading = "Filters")]
    pid: Vec<u32>,

    /// With --comm or --pid, also what those processes forked
    #[arg(long, help_heading = "Filters")]
    children: bool,

    /// Only these vCPUs
    #[arg(short = 'C', long, visible_alias = "cpu", value_name = "N", value_delimiter = ',')]
    #[arg(help_heading = "Filters")]
    vcpu: Vec<u16>,

    /// Whether the flow of Intel PT is wanted among the events
    #[arg(skip)]
    pub pt_stretches: bool,
}

impl Input {
    /// The whole of the trace at `path`.
    pub fn whole(path: &Path) -> Self {
        Self { input: path.into(), ..Self::default() }
    }

    pub fn warn_of_ignored_flags(&self) {
        if self.children && self.pid.is_empty() && self.comm.is_empty() {
            warn_ignored("--children", "without --comm or --pid");
        }
    }

    pub fn filter(&self) -> Filter {
        Filter { pids: self.pid.clone(), names: self.comm.clone(), children: self.children }
    }

    pub fn reader(&self) -> anyhow::Result<Reader> {
        let again = || self.input.is_file().then(|| self.stored().ok())?;
        let reader = analysis::pt::correlated(self.stored()?, again, self.pt_stretches);
        let Some(symfs) = &self.symfs else { return Ok(reader) };
        symfs.read_dir().with_context(|| format!("cannot use {} for --symfs", symfs.display()))?;
        Ok(reader.with_stage(LateSymbolizer::new(symfs)))
    }

    /// The events as they are in the file.
    pub fn stored(&self) -> anyhow::Result<Reader> {
        note_input(&self.input);
        let reader = match Core::open(&self.input) {
            Ok(dump) => {
                let absent = || format!("the dump {} has no trace in it", self.input.display());
                Reader::open_range(&self.input, dump.record().with_context(absent)?)
            }
            Err(error @ (CoreError::CutShort { .. } | CoreError::Damaged(_))) => {
                return Err(error).with_context(|| format!("cannot read {}", self.input.display()));
            }
            Err(_) => Reader::open(&self.input),
        };
        reader.map_err(|error| self.explain(error))
    }

    /// The trace, and an analysis that is ready for its events.
    pub fn open(&self) -> anyhow::Result<(Reader, Analysis)> {
        let reader = self.reader()?;
        let vcpus = reader.header().vcpus.max(1);
        if let Some(vcpu) = self.vcpu.iter().find(|&&vcpu| vcpu >= vcpus) {
            bail!("--vcpu {vcpu}: the last vCPU of {} is {}", self.input.display(), vcpus - 1);
        }
        let mut scope = Scope { time: self.time.unwrap_or_default(), vcpus: self.vcpu.clone() };
        if self.program_only {
            scope.time.start_ns = scope.time.start_ns.max(self.program_start_ns()?);
        }
        let mut analysis = Analysis::within(reader.header(), scope);
        analysis.active_only = self.program_only;
        Ok((reader, analysis))
    }

    fn program_start_ns(&self) -> anyhow::Result<u64> {
        let path = self.input.display();
        ensure!(
            self.input.is_file(),
            "--program-only reads its input twice, so save {path} to a file first"
        );
        analysis::program_start_ns(self.stored()?)
            .with_context(|| format!("--program-only: no program is seen to start in {path}"))
    }

    pub fn explain(&self, error: ReadError) -> anyhow::Error {
        let path = self.input.display();
        match error {
            ReadError::Io(error) if error.kind() == io::ErrorKind::NotFound => anyhow!(
                "{path} does not exist; make it with `guestscope record`, or name a trace with -i"
            ),
            error => anyhow!(error).context(format!("cannot read {path}")),
        }
    }

    /// Feeds the whole trace to `analysis`, calling `each` after every event. Damage ends it early,
    /// and the caller can still show what came before.
    pub fn analyse(
        &self,
        reader: &mut Reader,
        analysis: &mut Analysis,
        mut each: impl FnMut(&Analysis, &Event),
    ) -> anyhow::Result<()> {
        let mut progress = self.progress();
        let outcome = loop {
            match reader.next_event() {
                Ok(Some(event)) => {
                    analysis.feed(event);
                    each(analysis, event);
                    progress.update(reader);
                }
                Ok(None) => break Ok(()),
                Err(error) => break Err(self.explain(error)),
            }
        };
        analysis.settle();
        outcome
    }

    pub fn progress(&self) -> Progress {
        let bytes = self.input.metadata().map_or(0, |metadata| metadata.len());
        let bar = (bytes >= LONG_FILE_BYTES && io::stderr().is_terminal()).then(|| {
            let style = ProgressStyle::with_template("reading {wide_bar} {percent}%, {eta} left");
            ProgressBar::new(bytes).with_style(style.expect("the template is valid"))
        });
        Progress { bar, position: 0 }
    }
}

/// A bar on stderr, for a long file and a terminal. It leaves nothing behind.
#[derive(Default)]
pub struct Progress {
    bar: Option<ProgressBar>,
    position: u64,
}

impl Progress {
    #[inline]
    pub fn update(&mut self, reader: &Reader) {
        if let Some(bar) = self.bar.as_ref().filter(|_| self.position != reader.position()) {
            self.position = reader.position();
            bar.set_position(self.position);
        }
    }
}

/// `FROM..TO`, or `FROM,TO` as perf has it; either end may be left out.
fn time_range(text: &str) -> anyhow::Result<TimeRange> {
    let ends = text.split_once("..").or(text.split_once(','));
    let (from, to) = ends.context("give a range, such as 1.5s..2s, 300ms.. or ..2s")?;
    let whole = TimeRange::default();
    let start_ns = instant(from)?.unwrap_or(whole.start_ns);
    let end_ns = instant(to)?.unwrap_or(whole.end_ns);
    if start_ns > end_ns {
        bail!("the range ends before it starts");
    }
    Ok(TimeRange { start_ns, end_ns })
}

/// A number without a unit is in seconds, as `script` prints times.
fn instant(text: &str) -> anyhow::Result<Option<u64>> {
    let text = text.trim().to_lowercase();
    if text.is_empty() {
        return Ok(None);
    }
    let seconds = text.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
    let ns =
        seconds.map(|seconds| seconds * 1e9).or_else(|| time_in_ns(&text)).with_context(|| {
            format!("{text:?} is not a time, such as 1.5s; the units are ns, us, ms, s, m and h")
        })?;
    Ok(Some(ns.round() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_read_as_people_write_them() {
        let ends = |text| time_range(text).ok().map(|range| (range.start_ns, range.end_ns));
        assert_eq!(ends("1.5s..2S"), Some((1_500_000_000, 2_000_000_000)));
        assert_eq!(ends("0.000123, 7 ms"), Some((123_000, 7_000_000)));
        assert_eq!(ends("300ms.."), Some((300_000_000, u64::MAX)));
        assert_eq!(ends("1m30s..2m"), Some((90_000_000_000, 120_000_000_000)));
        assert_eq!(ends("..5ns"), Some((0, 5)));
        for wrong in ["", "1s", "2s..1s", "-1s..", "1 week..", "nan..", "s.."] {
            assert_eq!(ends(wrong), None, "{wrong}");
        }
    }
}
