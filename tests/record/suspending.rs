//! Ctrl-Z and `fg`.

use crate::common::{Ran, Scratch};
use crate::failures::{qemu_of, signal, wait_until};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

/// Prints a dot, waits for a key, and ends with status 7.
const WAITS_FOR_KEY: &str = "mov $46, %al; out %al, $0xe9; mov $0x3fd, %dx
    1: in %dx, %al; test $1, %al; jz 1b; mov $7, %al; out %al, $0xf4";
const TIMEOUT: Duration = Duration::from_secs(4);

fn is_stopped(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

fn suspend_for_longer_than_the_timeout(host: &str) {
    let scratch = Scratch::default();
    scratch.assemble("k", WAITS_FOR_KEY);
    let timeout = format!("--timeout={TIMEOUT:?}");
    let mut command = scratch.command(&["record", &timeout, "--host", host, "--kernel=k"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // As a shell starts a job.
    let mut child = command.process_group(0).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let own = child.id().to_string();
    let mut all = vec![own.clone()];
    all.extend((host == "emulated").then(|| qemu_of(&child)));
    for time in [Duration::ZERO, TIMEOUT] {
        signal("TSTP", &own);
        wait_until("all have stopped", || all.iter().all(|pid| is_stopped(pid)));
        std::thread::sleep(time);
        signal("CONT", &own);
        wait_until("all go on", || !all.iter().any(|pid| is_stopped(pid)));
        // Time for a wrong timeout to strike.
        std::thread::sleep(Duration::from_millis(200));
    }
    child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
    Ran::from(child.wait_with_output().unwrap()).expect(7);
    assert_eq!(scratch.report()["truncated"], false);
}

#[test]
fn ctrl_z_stops_the_emulated_host_and_the_timeout() {
    std::thread::scope(|scope| {
        for host in ["auto", "emulated"] {
            scope.spawn(|| suspend_for_longer_than_the_timeout(host));
        }
    });
}
