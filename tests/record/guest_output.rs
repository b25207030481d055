//! What a guest says about itself, as lines of `WHAT key=value ...`, and which kernel says it.

use crate::common::{Ran, Scratch, TIMEOUT};
use std::collections::BTreeMap;

pub struct Line(BTreeMap<String, String>);

impl Line {
    #[track_caller]
    pub fn text(&self, key: &str) -> &str {
        &self.0[key]
    }

    #[track_caller]
    pub fn number(&self, key: &str) -> i64 {
        self.text(key).parse().unwrap()
    }

    /// A number that the guest gives as -1 where there is none.
    pub fn optional(&self, key: &str) -> Option<i64> {
        Some(self.number(key)).filter(|&number| number >= 0)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }
}

pub fn lines(output: &str, what: &str) -> Vec<Line> {
    let line = |text: &str| {
        let pairs = text
            .strip_prefix(what)?
            .strip_prefix(' ')?
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='));
        Some(Line(pairs.map(|(key, value)| (key.into(), value.into())).collect()))
    };
    output.lines().filter_map(line).collect()
}

#[track_caller]
pub fn line(output: &str, what: &str) -> Line {
    lines(output, what).pop().unwrap_or_else(|| panic!("no {what} line in:\n{output}"))
}

/// The kernel that scripts/kernel-matrix has named.
pub fn chosen_kernel() -> Option<String> {
    std::env::var("GUESTSCOPE_TEST_KERNEL").ok()
}

/// The flags that scripts/kernel-matrix has named, which replace a test's own choice of machine.
pub fn chosen_machine() -> Option<Vec<String>> {
    std::env::var("GUESTSCOPE_TEST_MACHINE")
        .ok()
        .map(|flags| flags.split_whitespace().map(Into::into).collect())
}

/// The flag for the mechanism that scripts/kernel-matrix has named.
pub fn chosen_probes() -> Option<String> {
    std::env::var("GUESTSCOPE_TEST_PROBES").ok().map(|mechanism| format!("--probes={mechanism}"))
}

/// Records a program in Linux, on the stock kernel unless another has been chosen.
pub fn record_program(scratch: &Scratch, flags: &[&str], program: &[&str]) -> Ran {
    let mut command = scratch.command(&["record"]);
    let lacks = |name: &str| !flags.iter().any(|flag| flag.starts_with(name));
    command.args(lacks("--timeout").then_some(TIMEOUT));
    command.args(chosen_kernel().map(|kernel| format!("--kernel={kernel}")));
    command.args(chosen_probes().filter(|_| lacks("--probes")));
    command.args(flags).arg("--").args(program).output().unwrap().into()
}
