//! The files that a command's flags name for writing. Each is claimed before it is touched, and
//! after the command's inputs have been opened.

use super::messages::{usage_error, warn};
use crate::session::trace_side_files;
use crate::util::FileKind;
use crate::util::overwrite::{Conflict, check_output, note_output};
use anyhow::{Result, anyhow};
use std::path::Path;

pub fn refusal(flag: &str, path: &Path, conflict: &Conflict) -> anyhow::Error {
    anyhow!("cannot write {} for {flag}: {conflict}; choose another name", path.display())
}

/// For a flag that does not take `-` to mean standard output.
pub fn warn_of_dash(flag: &str, path: &Path) {
    if path == Path::new("-") {
        warn(format_args!("{flag} - makes a file named `-`, and does not mean standard output"));
    }
}

pub fn claim(flag: &'static str, path: &Path, kind: FileKind) -> Result<()> {
    warn_of_dash(flag, path);
    if let Err(Conflict::Output(other)) = note_output(flag, path) {
        usage_error(format!("{flag} and {other} name the same file, {}", path.display()));
    }
    check_output(path, kind).map_err(|conflict| refusal(flag, path, &conflict))
}

/// The trace of `-o`, with the names that it and the trace before it pass through.
pub fn claim_trace(path: &Path) -> Result<()> {
    claim("-o", path, FileKind::Trace)?;
    for side_file in trace_side_files(path) {
        claim("-o", &side_file, FileKind::Trace)?;
    }
    Ok(())
}
