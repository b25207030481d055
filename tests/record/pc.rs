//! What guests expect of a PC: that a halt is noticed, the date, and time to run between samples.

use crate::common::{Scratch, TIMEOUT, host_has};
use crate::guest_output::record_program;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::SystemTime;

const HALTED: &str = "the guest's kernel halted";

#[test]
fn linux_that_halts_ends_the_run_and_linux_that_sleeps_does_not() {
    let scratch = Scratch::default();
    let program = ["sh", "-c", "sleep 0.5; echo awake; sleep 0.1; halt -f"];
    let ran = scratch.run(&[&["run", TIMEOUT, "--warm", "--"], &program[..]].concat());
    assert_eq!(ran.expect(123).saying(HALTED).stdout, "awake\n");
    // The kernel says nothing of its halt here.
    let ran = record_program(&scratch, &["--cpus=2", "--cmdline=loglevel=0"], &program);
    assert_eq!(ran.expect(123).saying(HALTED).stdout, "awake\n");
    assert_eq!(scratch.report()["truncated"], false);
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// The emulated host starts from a state that was saved some time ago.
#[test]
fn linux_has_the_hosts_date() {
    let scratch = Scratch::default();
    let script = "echo ready; read go; date +%s";
    let mut command =
        scratch.command(&["run", TIMEOUT, "--host=emulated", "--", "sh", "-c", script]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    let before = unix_seconds();
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let date: u64 = lines.next().unwrap().unwrap().parse().unwrap();
    let after = unix_seconds();
    assert!(child.wait().unwrap().success());
    assert!((before - 2..=after + 2).contains(&date), "{date} is not from {before} to {after}");
}

#[test]
fn many_vcpus_lower_the_default_rate_and_a_given_rate_is_kept() {
    let scratch = Scratch::default();
    scratch.assemble("kernel", "1: jmp 1b");
    let record = |flags: &[&str]| {
        let guest = ["record", "--host=emulated", "--timeout=1s", "--kernel=kernel"];
        scratch.run(&[&guest, flags].concat()).expect(124)
    };
    record(&["--cpus=32"]).saying("sampling at 23 Hz").saying("samples at 23 Hz");
    let report = scratch.report();
    assert_eq!(report["sample_hz"], 23);
    // Only the first vCPU has been started.
    let seconds = report["duration_ns"].as_f64().unwrap() / 1e9;
    let samples = report["samples"].as_f64().unwrap();
    assert!(samples > 0.0 && samples <= 23.0 * seconds + 1.0, "{samples} in {seconds} s");

    record(&["--cpus=12", "-F199"]).saying("may leave the guest no time");
    assert_eq!(scratch.report()["sample_hz"], 199);
}

#[test]
fn a_compressed_kernel_boots_and_a_compressed_initrd_is_named() {
    let scratch = Scratch::default();
    scratch.assemble("kernel", "mov $7, %al; out %al, $0xf4");
    let pack = "gzip -k kernel; head -c 60 kernel.gz > cut.gz
        echo kernel | cpio -o -H newc | gzip > initrd.gz; sha256sum kernel.gz";
    let hash = &scratch.tool("sh", &["-ec", pack]).stdout[..64];
    let run = |guest| scratch.run(&["run", TIMEOUT, guest]);
    run("--kernel=kernel.gz").expect(7);
    run("--kernel=cut.gz").expect(125).saying("cannot unpack cut.gz");
    run("--kernel=initrd.gz").expect(125).saying("a cpio archive (an initrd?)");
    // A manifest pins the file as it is stored.
    let manifest = format!("version = 1\n[kernel]\nfile = 'kernel.gz'\nsha256 = '{hash}'\n");
    scratch.write("guest.toml", manifest);
    run("--image=guest.toml").expect(7);
}

#[test]
fn the_cmos_clock_shows_the_hosts_time() {
    let scratch = Scratch::default();
    let image = concat!("--image=", env!("CARGO_MANIFEST_DIR"), "/guest-images/pc.toml");
    let now = || scratch.tool("date", &["-u", "+date %Y%m%d%H%M%S"]).stdout;
    for host in ["--host=native", "--host=emulated"] {
        if host == "--host=native" && !host_has("kvm", "the_cmos_clock_shows_the_hosts_time") {
            continue;
        }
        let before = now();
        let console = scratch.run(&["run", TIMEOUT, host, image]).expect(0).stdout;
        let after = now();
        let date = console.lines().next().unwrap();
        assert!(before.trim() <= date && date <= after.trim(), "{before}{date}\n{after}");
    }
}

/// As xv6 does, it enables the receive interrupt, empties the port, and leaves RTS alone.
#[test]
fn the_console_takes_input_from_a_driver_that_never_raises_rts() {
    let scratch = Scratch::default();
    let set_up = "mov $0x3f9, %dx; mov $1, %al; out %al, %dx; mov $0x3f8, %dx; in %dx, %al";
    let await_interrupt = "mov $0x3fa, %dx; 1: in %dx, %al; test $1, %al; jnz 1b";
    let exit_with_input = "mov $0x3f8, %dx; in %dx, %al; out %al, $0xf4";
    scratch.assemble("kernel", &format!("{set_up}; {await_interrupt}; {exit_with_input}"));
    scratch.write("input", "**");
    let mut command = scratch.command(&["run", "--timeout=30s", "--kernel=kernel"]);
    command.stdin(std::fs::File::open(scratch.path("input")).unwrap());
    assert_eq!(command.output().unwrap().status.code(), Some(b'*'.into()));
}
