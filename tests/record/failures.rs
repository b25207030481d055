//! Things that go wrong around a recording: each gets a clear error, and loses nothing.

use crate::common::{Ran, Scratch, TIMEOUT, host_check, stock_kernel};
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// Prints a dot, and goes on for ever.
const ENDLESS: &str = "mov $46, %al; out %al, $0xe9; 1: jmp 1b";

pub fn wait_until(what: &str, done: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !done() {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A recording whose guest has started.
fn start_endless(scratch: &Scratch, host: &str) -> Child {
    scratch.assemble("endless", ENDLESS);
    let mut command = scratch.command(&["record", TIMEOUT, host, "--kernel=endless"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

pub fn qemu_of(child: &Child) -> String {
    let tasks = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
    let children: String = tasks
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("children")).ok())
        .collect();
    let qemu = children.trim().to_owned();
    assert!(fs::read_to_string(format!("/proc/{qemu}/comm")).unwrap().starts_with("qemu"));
    qemu
}

pub fn signal(name: &str, pid: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", "kill -s \"$0\" \"$1\"", name, pid])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn a_run_that_cannot_start_leaves_the_previous_trace() {
    let scratch = Scratch::default();
    scratch.write("guestscope.data", "previous");
    scratch.write("notes.txt", "not a kernel");
    scratch.write("cut", &fs::read(stock_kernel()).unwrap()[..1 << 20]);
    let cases: [(&[&str], &[&str]); 9] = [
        (&["--kernel=notes.txt"], &["notes.txt", "not a kernel"]),
        (&["--kernel=absent"], &["absent", "No such file"]),
        (&["--kernel=cut"], &["cut", "cut short"]),
        (&["--kernel=/bin/sh"], &["/bin/sh", "-- PROGRAM"]),
        (&["--memory=1M"], &["too little memory", "--memory"]),
        (&["--memory=32M", "--kernel", stock_kernel()], &["too little memory", "has 32 MiB"]),
        (&["-o", "absent/trace"], &["absent/trace", "No such file", "-o"]),
        (&["-o", "/dev/full"], &["/dev/full", "No space left"]),
        (&["--host=native"], &["/absent/kvm does not exist"]),
    ];
    for (flags, messages) in cases {
        let mut command = scratch.command(&[&["record", TIMEOUT], flags].concat());
        command.envs((flags == ["--host=native"]).then_some(("GUESTSCOPE_KVM", "/absent/kvm")));
        messages
            .iter()
            .fold(Ran::from(command.output().unwrap()).expect(125), |ran, words| ran.saying(words));
        assert_eq!(fs::read(scratch.path("guestscope.data")).unwrap(), b"previous");
        assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 3);
    }
    scratch.run(&["record", TIMEOUT]).expect(0);
    assert_eq!(fs::read(scratch.path("guestscope.data.old")).unwrap(), b"previous");
    assert_eq!(
        fs::metadata(scratch.path("guestscope.data")).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn without_kvm_the_emulated_host_is_chosen_and_without_qemu_the_fix_is_given() {
    let scratch = Scratch::default();
    scratch.assemble("kernel", "mov $3, %al; mov $0x501, %dx; out %al, %dx");
    let mut command = scratch.command(&["run", TIMEOUT, "--kernel=kernel"]);
    command.env("GUESTSCOPE_KVM", "/absent/kvm");
    Ran::from(command.output().unwrap())
        .expect(3)
        .saying("using the emulated host, as /absent/kvm does not exist");
    Ran::from(command.env("PATH", "/absent").output().unwrap())
        .expect(125)
        .saying("install it with `sudo ")
        .saying("qemu");

    let doctor = Ran::from(
        scratch
            .command(&["doctor"])
            .env("GUESTSCOPE_KVM", "/absent/kvm")
            .env("PATH", "/absent")
            .output()
            .unwrap(),
    )
    .expect(1);
    assert!(
        doctor.stdout.contains("/absent/kvm does not exist")
            && doctor.stdout.contains("fix: sudo "),
        "{}",
        doctor.stdout
    );
    assert_eq!(host_check("emulated-host")["works"], true);
}

/// The limit on a file's size stands in for a disk that fills up.
#[test]
fn a_disk_that_fills_up_keeps_both_traces_readable() {
    let scratch = Scratch::default();
    scratch.write("guestscope.data", "previous");
    scratch.assemble("endless", ENDLESS);
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "ulimit -f 16; exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_guestscope"),
        "record",
        TIMEOUT,
        "-F997",
        "--kernel=endless",
    ]);
    if crate::common::host_has("kvm", "a_disk_that_fills_up_keeps_both_traces_readable") {
        Ran::from(limited.current_dir(scratch.path("")).stdin(Stdio::null()).output().unwrap())
            .expect(125)
            .saying("free some space");
        assert_eq!(fs::read(scratch.path("guestscope.data.old")).unwrap(), b"previous");
        let report = scratch.report();
        assert!(report["truncated"] == true && report["samples"].as_u64() > Some(100), "{report}");
    }
}

#[test]
fn kill_9_costs_at_most_the_last_second_and_leaves_no_qemu() {
    let scratch = Scratch::default();
    let mut child = start_endless(&scratch, "--host=emulated");
    let (started, qemu) = (Instant::now(), qemu_of(&child));
    std::thread::sleep(Duration::from_millis(2500));
    // SCHED_BATCH, without which QEMU now and then delivers an interrupt twice.
    let stat = fs::read_to_string(format!("/proc/{qemu}/stat")).unwrap();
    assert_eq!(stat.split(' ').nth(40), Some("3"));
    let lived = started.elapsed();
    child.kill().unwrap();
    child.wait().unwrap();
    wait_until("QEMU is gone", || {
        fs::read_to_string(format!("/proc/{qemu}/stat")).map_or(true, |stat| stat.contains(") Z "))
    });
    let report = scratch.report();
    assert_eq!(report["truncated"], true);
    assert!(
        Duration::from_nanos(report["duration_ns"].as_u64().unwrap()) + Duration::from_secs(1)
            > lived,
        "{report}"
    );
}

#[test]
fn an_emulated_host_that_is_killed_is_reported() {
    let scratch = Scratch::default();
    let child = start_endless(&scratch, "--host=emulated");
    wait_until("there are samples", || scratch.report()["samples"].as_u64() > Some(0));
    signal("KILL", &qemu_of(&child));
    Ran::from(child.wait_with_output().unwrap())
        .expect(125)
        .saying("the emulated host ended while the guest was running");
    assert_eq!(scratch.report()["truncated"], true);
}

#[test]
fn ctrl_c_leaves_a_whole_trace_and_a_second_recording_is_refused() {
    for host in ["--host=auto", "--host=emulated"] {
        let scratch = Scratch::default();
        let child = start_endless(&scratch, host);
        scratch
            .run(&["record", TIMEOUT])
            .expect(125)
            .saying("another guestscope is recording to it");
        signal("INT", &child.id().to_string());
        Ran::from(child.wait_with_output().unwrap()).expect(130).saying("stopped");
        assert_eq!(scratch.report()["truncated"], false);
        assert!(!scratch.path("guestscope.data.old").exists());
    }
}

#[test]
fn vcpu_threads_have_a_seccomp_filter() {
    if !crate::common::host_has("kvm", "vcpu_threads_have_a_seccomp_filter") {
        return;
    }
    let scratch = Scratch::default();
    let mut child = start_endless(&scratch, "--host=native");
    let tasks = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
    let statuses: Vec<_> = tasks
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok())
        .collect();
    child.kill().unwrap();
    child.wait().unwrap();
    let filters = |name: &str| {
        let status =
            statuses.iter().find(|status| status.starts_with(&format!("Name:\t{name}"))).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("Seccomp_filters:\t"))
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    assert_eq!(filters("vcpu0"), filters("supervisor") + 1);
}

#[test]
fn a_closed_pipe_ends_quietly_and_a_full_one_does_not_outlast_the_timeout() {
    let scratch = Scratch::default();
    scratch.assemble("chatter", "mov $46, %al; 1: out %al, $0xe9; jmp 1b");
    let start = |timeout| {
        scratch
            .command(&["record", timeout, "--kernel=chatter"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut child = start(TIMEOUT);
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let ran = Ran::from(child.wait_with_output().unwrap()).expect(141);
    assert!(ran.stderr.lines().all(|line| line.contains("emulated host")), "{}", ran.stderr);
    let report = scratch.report();
    assert_eq!(report["truncated"], false);
    assert!(report["warnings"].to_string().contains("had closed the pipe"), "{report}");

    // A pipe that is full already.
    let (_unread, mut full) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut full, &[0; 1 << 16]).unwrap();
    let mut command = scratch.command(&["record", "--timeout=300ms", "--kernel=chatter"]);
    Ran::from(command.stdout(full).output().unwrap())
        .expect(124)
        .saying("nothing reads standard output");
    assert_eq!(scratch.report()["truncated"], false);
}

#[test]
fn no_output_replaces_a_file_of_another_kind() {
    let scratch = Scratch::default();
    scratch.write("precious", "not a dump");
    scratch.run(&["record", TIMEOUT, "--dump=precious"]).expect(125).saying("is not a dump");
    scratch.run(&["record", TIMEOUT, "--console=precious", "-o", "./precious"]).expect(2);
    assert_eq!(std::fs::read(scratch.path("precious")).unwrap(), b"not a dump");

    std::os::unix::fs::symlink("precious", scratch.path("guestscope.data")).unwrap();
    scratch.run(&["record", TIMEOUT]).expect(0);
    assert!(scratch.path("guestscope.data").is_symlink() && scratch.report()["truncated"] == false);
    assert_eq!(std::fs::read(scratch.path("precious.old")).unwrap(), b"not a dump");
}
