//! Results as JUnit XML, which CI services display.

use super::artifacts::escape_controls;
use super::{Outcome, Verdict};
use quick_junit::{NonSuccessKind, Report, SerializeError, TestCase, TestCaseStatus, TestSuite};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

const NAME: &str = "guestscope";

/// XML 1.0 cannot hold control characters or these two, even by number.
fn text(text: &str) -> String {
    escape_controls(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

/// Whether [`write`] made the file at `path`.
pub fn is_ours(path: &Path) -> bool {
    let mut head = String::new();
    let read = File::open(path).and_then(|file| file.take(100).read_to_string(&mut head));
    read.is_ok() && head.contains(&format!("<testsuites name=\"{NAME}\""))
}

pub fn write(
    out: impl Write,
    outcomes: &[Outcome],
    elapsed: Duration,
) -> Result<(), SerializeError> {
    let mut suite = TestSuite::new(NAME);
    for outcome in outcomes {
        let mut status = match outcome.verdict {
            Verdict::Passed => TestCaseStatus::success(),
            Verdict::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Verdict::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
            Verdict::Ignored => TestCaseStatus::skipped(),
        };
        status.set_message(text(outcome.details.lines().next().unwrap_or_default()));
        status.set_description(text(&outcome.details));
        let mut case = TestCase::new(text(&outcome.name), status);
        case.set_classname(NAME).set_time(outcome.duration);
        case.extra.insert("file".into(), text(&outcome.manifest.to_string_lossy()).into());
        suite.add_test_case(case);
    }
    suite.set_time(elapsed);
    Report::new(NAME).set_time(elapsed).add_test_suite(suite).serialize(out)
}
