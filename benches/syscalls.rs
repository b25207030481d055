//! What a decoded system call costs the guest, and how fast `script --strace` prints calls.
//! `GUESTSCOPE_BENCH_PEER` may name another build of guestscope to compare the cost with.

pub mod common;

use common::{Figure, wall_seconds};
use std::path::Path;
use std::process::{Command, Stdio};

const OURS: &str = env!("CARGO_BIN_EXE_guestscope");
const BOOTS: usize = 3;
const COPIES: usize = 1000;

fn run(program: &str, folder: &Path, arguments: &str, stdout: Stdio) -> String {
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(folder).stdin(Stdio::null()).stdout(stdout);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The microseconds that a call on a file took in each round, and those that a `getppid` took.
fn rounds(program: &str, folder: &Path, events: &str) -> Vec<[f64; 2]> {
    let arguments = format!("record --timeout 120s -F 0 --probes patch -e {events} -- ./calls");
    let micros = |nanos: &str| nanos.trim().parse::<f64>().unwrap() / 1e3;
    let output = run(program, folder, &arguments, Stdio::piped());
    output
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(a, b)| [a, b].map(micros))
        .collect()
}

/// Repeats the trace's largest block of records, which is full of the guest's calls.
fn lengthen(path: &Path) {
    const FILE_HEADER: usize = 12;
    const CHUNK_PREFIX: usize = 20;
    let mut trace = std::fs::read(path).unwrap();
    let number = |at: usize| u32::from_le_bytes(trace[at..at + 4].try_into().unwrap()) as usize;
    let (mut at, mut chunks) = (FILE_HEADER, Vec::new());
    while at < trace.len() {
        let end = at + CHUNK_PREFIX + number(at + 4);
        chunks.push((number(at + 8), at..end));
        at = end;
    }
    // The last one ends the trace.
    chunks.pop();
    let (_, largest) = chunks.into_iter().max_by_key(|chunk| chunk.0).unwrap();
    let copies = trace[largest.clone()].repeat(COPIES);
    trace.splice(largest, copies);
    std::fs::write(path, trace).unwrap();
}

fn main() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/guests/calls.c");
    std::fs::copy(source, folder.join("calls.c")).unwrap();
    run("cc", folder, "-O2 -static calls.c -o calls", Stdio::null());

    let other = std::env::var("GUESTSCOPE_BENCH_PEER").ok();
    let (peer_name, peer_program, peer_events) = match &other {
        Some(program) => ("the other build", program.as_str(), "syscall"),
        None => ("stopped at, but not chosen", OURS, "syscall:reboot"),
    };
    let (mut ours, mut peer) = (Vec::new(), Vec::new());
    for _ in 0..BOOTS {
        peer.extend(rounds(peer_program, folder, peer_events));
        ours.extend(rounds(OURS, folder, "syscall"));
    }
    for (index, name) in ["A decoded call on a file", "getppid"].into_iter().enumerate() {
        let figure = |rounds: &[[f64; 2]]| Figure::new("us", rounds.iter().map(|it| it[index]));
        figure(&ours).compare(name, peer_name, &figure(&peer));
    }

    lengthen(&folder.join("guestscope.data"));
    for command in ["script --strace", "script --strace --paths"] {
        let calls = run(OURS, folder, command, Stdio::piped()).matches(" = ").count() as f64;
        let rate = || calls / 1e6 / wall_seconds(|| run(OURS, folder, command, Stdio::null()));
        Figure::repeat("million calls/s", 5, rate).show(command);
    }
}
