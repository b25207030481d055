//! What the runner is asked, and what it answers.

use crate::backend::HostChoice;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub struct Options {
    pub kernel: Option<PathBuf>,
    pub vmlinux: Option<PathBuf>,
    pub host: HostChoice,
    pub outer_kernel: Option<PathBuf>,
    pub warm: bool,
    pub timeout: Option<Duration>,
    pub repeat: u32,
    pub jobs: usize,
    /// The folder that gets a folder for each failure.
    pub keep: PathBuf,
    /// Whether the user has asked to stop.
    pub interrupted: fn() -> bool,
}

/// From the least to the most telling: of several runs, the greatest stands for the test.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    #[default]
    Passed,
    Ignored,
    /// The guest could not be run or checked, so nothing is known of it.
    Error,
    Failed,
}

/// The result of all runs of one manifest.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub name: String,
    pub manifest: PathBuf,
    pub verdict: Verdict,
    /// Why it did not pass, safe for a terminal.
    pub details: String,
    pub runs: u32,
    pub failed_runs: u32,
    pub duration: Duration,
}

/// How many passed, failed, could not run and were ignored.
pub fn tally(outcomes: &[Outcome]) -> [usize; 4] {
    [Verdict::Passed, Verdict::Failed, Verdict::Error, Verdict::Ignored]
        .map(|verdict| outcomes.iter().filter(|outcome| outcome.verdict == verdict).count())
}

/// What the runs of one manifest share.
#[derive(Default)]
pub struct Test {
    pub manifest: PathBuf,
    /// Where its first failure is kept.
    pub folder: PathBuf,
    pub has_failed: AtomicBool,
    /// Once it cannot be run, it is not tried again.
    pub given_up: AtomicBool,
    /// Whether the user has been told that it does not start warm.
    pub said_cold: AtomicBool,
}
