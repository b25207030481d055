//! Command lines as a user types them, with `gs` for guestscope.

use crate::common::{Ran, Scratch};
use std::process::{Command, Stdio};

/// `$T` is a timeout, and `$FIXTURES` the folder of stored traces and dumps.
pub fn bash(scratch: &Scratch, script: &str) -> Ran {
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("set -o pipefail; gs() {{ \"$G\" \"$@\"; }}; {script}")]);
    shell.env("G", env!("CARGO_BIN_EXE_guestscope")).env("T", crate::common::TIMEOUT);
    shell.env("FIXTURES", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
    shell.env_remove("RUST_LOG").current_dir(scratch.path("")).stdin(Stdio::null());
    let mut ran = Ran::from(shell.output().unwrap());
    ran.stdout.push_str(if ran.status == Some(0) { "" } else { script });
    ran
}

/// A folder with the kernel `k`, which prints a dot and ends, its manifest `m.toml`, the traces
/// `t` and `pt`, and the dump `core`.
pub fn with_inputs() -> Scratch {
    let scratch = Scratch::default();
    scratch.assemble("k", "mov $46, %al; out %al, $0xe9; mov $0, %al; out %al, $0xf4");
    scratch.write("m.toml", "version = 1\nkernel.file = 'k'\n");
    let copy = "cp $FIXTURES/trace-v1/demo.data t; cp $FIXTURES/trace-v1/pt-soft.data pt
        zcat $FIXTURES/dump-v1/wild-jump.core.gz > core";
    bash(&scratch, copy).expect(0);
    scratch
}

/// The name and checksum of every file.
pub fn contents(scratch: &Scratch) -> String {
    bash(scratch, "find . -type f -print0 | sort -z | xargs -0 cksum").expect(0).stdout
}
