//! What sampling at 997 Hz costs a guest that only computes, by the guest's own clock, and the size
//! of a sample on disk. The peer is the host's perf, which needs no exit to user space.

#[path = "../src/image/cflags.rs"]
mod cflags;
pub mod common;

use common::Figure;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

const RUNS: usize = 21;
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const SAMPLES: &str = "guestscope record -F 997";
const PERF: &str =
    "perf record -qBN -o perf.data --no-bpf-event -e cpu-clock:HG -F 997 guestscope run";
const MODES: [(&str, &str); 3] = [
    ("samples", SAMPLES),
    ("frame-pointer chains", "guestscope record -F 997 -g"),
    ("DWARF chains", "guestscope record -F 997 --call-graph dwarf"),
];
/// How long `pauses.c` watches its clock.
const WATCH: Duration = Duration::from_millis(100);

fn run(folder: &Path, command: &str) -> std::io::Result<Output> {
    let ours = env!("CARGO_BIN_EXE_guestscope");
    let mut words = command.split(' ').map(|word| if word == "guestscope" { ours } else { word });
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(folder).stdin(Stdio::null()).output()
}

/// The time that the guest has measured, in TSC ticks, or why it did not run.
fn ticks(folder: &Path, command: &str) -> Result<f64, String> {
    let guest = "--host native --timeout 60s --kernel guest --os-profile profile.toml";
    let output = run(folder, &format!("{command} {guest}")).map_err(|error| error.to_string())?;
    // The exit status says nothing: it is the low byte of the guest's time.
    let console = String::from_utf8_lossy(&output.stdout);
    let code = |line: &str| line.split_once(" code=")?.1.split(' ').next()?.parse::<f64>().ok();
    let code = console.lines().find(|line| line.contains("name=init")).and_then(code);
    code.map(|code| code * 16.0)
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).trim().into())
}

/// The size of the last trace, over the number of its samples.
fn bytes_per_sample(folder: &Path) -> f64 {
    let report: serde_json::Value =
        serde_json::from_slice(&run(folder, "guestscope report --json").unwrap().stdout).unwrap();
    folder.join("guestscope.data").metadata().unwrap().len() as f64
        / report["samples"].as_f64().unwrap()
}

/// Builds the demo's kernel with `program` as `guest`.
fn build(folder: &Path, program: &str, definitions: &[String]) {
    let demo = Path::new(SOURCE).join("guest-images/demo");
    let mut compile = Command::new("cc");
    compile
        .current_dir(&demo)
        .args(cflags::FREESTANDING)
        .args(definitions)
        .args("-I. -T link.ld entry.S cpu.c memory.c tasks.c".split(' '));
    compile
        .arg(Path::new(SOURCE).join("benches/guests").join(program))
        .arg("-o")
        .arg(folder.join("guest"));
    assert!(compile.status().unwrap().success());
    std::fs::copy(demo.join("profile.toml"), folder.join("profile.toml")).unwrap();
}

#[allow(unsafe_code)]
fn ticks_per_second() -> f64 {
    // SAFETY: every x86-64 processor has the instruction.
    let tsc = || unsafe { std::arch::x86_64::_rdtsc() };
    let (start, first) = (Instant::now(), tsc());
    std::thread::sleep(WATCH);
    (tsc() - first) as f64 / start.elapsed().as_secs_f64()
}

/// How long one sample keeps the guest from running. Other load disturbs this less than a slowdown.
fn pauses(folder: &Path) {
    let (rate, seconds) = (ticks_per_second(), WATCH.as_secs_f64());
    let watch = format!("-DWATCH={}", (rate * seconds) as u64);
    build(folder, "pauses.c", &[watch, format!("-DSAMPLES={}", (997.0 * seconds) as u64)]);
    let one_processor = format!("taskset -c 0 {SAMPLES}");
    let mut ways = vec![
        ("a sample", SAMPLES, Vec::new()),
        ("a sample, with no processor to spare", &one_processor, Vec::new()),
        ("a sample by the host's perf", PERF, Vec::new()),
    ];
    ways.retain(|(name, command, _)| {
        ticks(folder, command).inspect_err(|reason| common::skip(name, reason)).is_ok()
    });
    for _ in 0..RUNS {
        for (_, command, pauses) in &mut ways {
            pauses.push(ticks(folder, command).unwrap() / rate * 1e6);
        }
    }
    for (name, _, pauses) in ways {
        Figure::new("us", pauses).show(&format!("pause for {name}"));
    }
}

fn main() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    build(folder, "compute.c", &[]);
    if let Err(reason) = ticks(folder, "guestscope run") {
        return common::skip("sampling", &reason);
    }

    let baseline = folder.join("timer_baseline");
    let mut compile = Command::new("cc");
    compile
        .current_dir(SOURCE)
        .args(["-O2", "benches/guests/timer_baseline.c", "-o"])
        .arg(&baseline);
    assert!(compile.status().unwrap().success());
    let baseline = || {
        String::from_utf8(Command::new(&baseline).output().unwrap().stdout)
            .unwrap()
            .parse()
            .unwrap()
    };
    Figure::repeat("%", RUNS, baseline).show("slowdown at 997 Hz, a timer signal with no guest");

    let mut results = MODES.map(|_| (Vec::new(), Vec::new()));
    for _ in 0..RUNS {
        let plain = ticks(folder, "guestscope run").unwrap();
        for ((_, command), (slowdowns, sizes)) in MODES.iter().zip(&mut results) {
            slowdowns.push((ticks(folder, command).unwrap() / plain - 1.0) * 100.0);
            sizes.push(bytes_per_sample(folder));
        }
    }
    for ((name, _), (slowdowns, sizes)) in MODES.into_iter().zip(results) {
        Figure::new("%", slowdowns).show(&format!("slowdown at 997 Hz, {name}"));
        Figure::new("bytes", sizes).show(&format!("trace size for each sample, {name}"));
    }
    pauses(folder);
}
