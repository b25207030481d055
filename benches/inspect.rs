//! Finding a kernel, `inspect ps` on a dump and on a running guest, and the memory of `--ring`.

pub mod common;

use common::{Figure, cpu_seconds, skip, wall_seconds};
use guestscope::internals::inspecting::{Core, Inspector, Question, Scope, find_kernel};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

fn guestscope(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_guestscope"));
    command.current_dir(folder).env("XDG_RUNTIME_DIR", folder).args(arguments.split(' '));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

fn inspect(folder: &Path, arguments: &str) -> serde_json::Value {
    let output = guestscope(folder, &format!("inspect {arguments} --json")).output().unwrap();
    assert!(output.status.success(), "inspect {arguments} failed");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn pauses(folder: &Path, question: &str) -> Figure {
    let pause =
        || inspect(folder, &format!("{question} --vm guest"))["paused_ns"].as_f64().unwrap() / 1e6;
    pause();
    Figure::repeat("ms", 21, pause)
}

fn stop(mut guest: Child) {
    guest.kill().unwrap();
    guest.wait().unwrap();
}

fn linux(folder: &Path) {
    // With an argument, this program only opens a few sockets.
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/holder.c");
    let flags = ["-static", source, "-o", "holder"];
    assert!(Command::new("cc").current_dir(folder).args(flags).status().unwrap().success());
    let script = "/holder few & for i in $(seq 50); do sleep 900 & done; sleep 2; echo ready; wait";
    let arguments = "run --memory 1G --copy holder:/holder --listen guest --timeout 600s -- sh -c";
    let mut run = guestscope(folder, arguments);
    let mut guest = run.arg(script).spawn().unwrap();
    let first_line = BufReader::new(guest.stdout.as_mut().unwrap()).lines().next();
    assert_eq!(first_line.unwrap().unwrap(), "ready");
    let live = pauses(folder, "ps");
    let dump =
        || assert!(guestscope(folder, "inspect dump core --vm guest").status().unwrap().success());
    Figure::repeat("s", 3, || wall_seconds(dump)).show("inspect dump, 1 GiB");
    stop(guest);

    let ps = || wall_seconds(|| inspect(folder, "ps --core core")) * 1e3;
    Figure::repeat("ms", 21, ps).show("inspect ps, 1 GiB dump, new process");
    let evicted = || {
        let evict = ["if=core", "iflag=nocache", "count=0", "status=none"];
        assert!(Command::new("dd").current_dir(folder).args(evict).status().unwrap().success());
        ps()
    };
    Figure::repeat("ms", 7, evicted).show("  and not in the page cache");

    let find = || {
        let core = Core::open(&folder.join("core")).unwrap();
        cpu_seconds(|| find_kernel(&core, None).unwrap()) * 1e3
    };
    Figure::repeat("ms", 21, find).show("find the kernel, its symbols and types");
    let core = Core::open(&folder.join("core")).unwrap();
    let kernel = find_kernel(&core, None).unwrap();
    let answer = || Inspector::new(&core, Ok(&kernel)).answer(&Question::Processes, Scope::Machine);
    let processes = inspect(folder, "ps --core core")["processes"].as_array().unwrap().len();
    Figure::repeat("ms", 21, || cpu_seconds(|| answer().unwrap()) * 1e3)
        .show(&format!("the work of ps, {processes} processes"));
    live.show("pause for ps, on the host that runs Linux here");
    beside_drgn(folder);
}

/// Both tools print the same lists from the dump. scripts/check-drgn fetches drgn and its debug data.
fn beside_drgn(folder: &Path) {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/target/check-drgn");
    let debug = std::env::var("DEBUG_FOLDER").unwrap_or(default.into());
    let banner =
        guestscope(folder, "inspect read linux_banner --raw --core core").output().unwrap();
    let release = String::from_utf8_lossy(&banner.stdout).split(' ').nth(2).unwrap().to_owned();
    let vmlinux = format!("{debug}/usr/lib/debug/boot/vmlinux-{release}");
    if !Path::new(&vmlinux).exists() {
        return skip("ps, files and sockets beside drgn", "run scripts/check-drgn first");
    }
    for question in ["ps", "files", "sockets"] {
        let mut ours = guestscope(folder, &format!("inspect {question} --core core"));
        let mut theirs = Command::new("python3");
        theirs.current_dir(folder).env("PYTHONPATH", format!("{debug}/python"));
        theirs.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/drgn_lists.py"));
        theirs.args([question, "core", &vmlinux]);
        let lines = |command: &mut Command| {
            let output = command.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout.lines().count()
        };
        // This first run also brings the files into the page cache. Only ours has a title line.
        let rows = lines(&mut ours) - 1;
        let their_rows = lines(&mut theirs);
        // Only ours finds the sockets that no process has open.
        assert!(rows == their_rows || question == "sockets" && (1..rows).contains(&their_rows));
        let time = |runs, command: &mut Command| {
            Figure::repeat("ms", runs, || wall_seconds(|| lines(command)) * 1e3)
        };
        let name = format!("inspect {question}, {rows} rows, new process");
        time(21, &mut ours).compare(&name, "drgn", &time(5, &mut theirs));
    }
}

/// The peak memory of a recording that runs for `time`, in MiB.
fn ring_peak(folder: &Path, time: Duration) -> f64 {
    let arguments = "record --kernel spin -e step --intr-regs general --ring 256K --timeout 600s";
    let guest = guestscope(folder, arguments).spawn().unwrap();
    std::thread::sleep(time);
    let status = std::fs::read_to_string(format!("/proc/{}/status", guest.id())).unwrap();
    stop(guest);
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

fn small_guest(folder: &Path) {
    std::fs::write(folder.join("spin.S"), ".globl _start\n_start: inc %rax\njmp _start\n").unwrap();
    let flags = "-nostdlib -static -Wl,-Ttext=0x200000,--build-id=none spin.S -o spin".split(' ');
    assert!(Command::new("cc").current_dir(folder).args(flags).status().unwrap().success());
    let guest =
        guestscope(folder, "run --kernel spin --listen guest --timeout 600s").spawn().unwrap();
    while !guestscope(folder, "inspect regs --vm guest").output().unwrap().status.success() {
        std::thread::sleep(Duration::from_millis(50));
    }
    pauses(folder, "regs").show("pause for regs, freestanding guest");
    stop(guest);

    let peaks =
        |seconds| Figure::repeat("MiB", 3, || ring_peak(folder, Duration::from_secs(seconds)));
    peaks(10).compare("memory under --ring, 10 s of steps", "1 s", &peaks(1));
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    linux(folder.path());
    small_guest(folder.path());
}
