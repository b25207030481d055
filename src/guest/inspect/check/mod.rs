//! `inspect check`: signs that the kernel has been tampered with. `docs/check.md` lists them.

mod cpus;
mod evidence;
mod kernel;
#[cfg(test)]
mod tests;

use super::{Check, CheckStatus, Checks, InspectError, Inspector};
use evidence::{Evidence, MAX_FINDINGS, Outcome};

type Checker = fn(&mut Evidence) -> Outcome;

const CHECKS: [(&str, Checker); 11] = [
    ("wp", cpus::write_protection),
    ("smep", cpus::smep),
    ("smap", cpus::smap),
    ("nxe", cpus::no_execute),
    ("lstar", cpus::lstar),
    ("idt", cpus::idt),
    ("cr3", cpus::roots),
    ("syscall-table", kernel::syscall_tables),
    ("hidden-processes", kernel::hidden_processes),
    ("hidden-modules", kernel::hidden_modules),
    ("writable-code", kernel::writable_code),
];

impl Inspector<'_> {
    pub(super) fn check(&self) -> Result<Checks, InspectError> {
        let mut evidence = Evidence::new(self, self.kernel("check")?);
        let mut answer = Checks { checks: Vec::new(), findings: Vec::new() };
        for (name, checker) in CHECKS {
            evidence.check = name;
            let outcome = checker(&mut evidence);
            let mut findings = std::mem::take(&mut evidence.findings);
            let (status, detail) = match (findings.len(), outcome, evidence.memory.missed.take()) {
                (0, _, Some(missed)) => (CheckStatus::NotChecked, missed.to_string()),
                (0, Err(reason), _) => (CheckStatus::NotChecked, reason.to_string()),
                (0, Ok(covered), _) => (CheckStatus::Passed, covered),
                (1, ..) => (CheckStatus::Failed, "1 finding".to_owned()),
                (count @ ..=MAX_FINDINGS, ..) => (CheckStatus::Failed, format!("{count} findings")),
                _ => (CheckStatus::Failed, format!("over {MAX_FINDINGS} findings")),
            };
            findings.truncate(MAX_FINDINGS);
            answer.findings.extend(findings);
            answer.checks.push(Check { check: name.to_owned(), status, detail });
        }
        Ok(answer)
    }
}
