//! Test images: building them, testing them, and the kinds of guest that people bring.

#[path = "../common/mod.rs"]
pub mod common;

mod building;
mod disks;
mod distributions;
mod guests;
mod interactive;
mod shares;
mod testing;
mod warm;

use std::path::Path;
use std::process::{Command, Output, Stdio};

const GUESTSCOPE: &str = env!("CARGO_BIN_EXE_guestscope");
const SUITE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/guest-images");

/// Runs a shell script in which `$G` is guestscope and `$SUITE` is the folder of the suite.
fn shell(folder: &Path, script: &str) -> Output {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).env("G", GUESTSCOPE).env("SUITE", SUITE);
    command.current_dir(folder).stdin(Stdio::null()).output().unwrap()
}

/// The standard output of a command that must have ended with `status`.
#[track_caller]
fn stdout_with(status: i32, output: Output) -> String {
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert_eq!(output.status.code(), Some(status), "{out}\n{err}");
    out.into_owned()
}

#[track_caller]
fn stdout(output: Output) -> String {
    stdout_with(0, output)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
