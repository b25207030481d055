//! `-e vmexit` on our own guests, against the instructions that they are known to run. It loads BPF,
//! so it runs only on the emulated host.

use crate::common::{Scratch, TIMEOUT, hex, host_has, list, process, skip};
use serde_json::Value;
use std::path::Path;

/// 800 CPUIDs, 3 writes to a port that KVM answers itself, and a triple fault to end with.
const KERNEL: &str = "mov $800, %esi
    again: xor %eax, %eax
    .globl ask; .type ask, @function
    ask: cpuid; dec %esi; jnz again
    .size ask, . - ask
    out %al, $0x21; out %al, $0x21; out %al, $0x21
    ud2";

fn rows<'a>(report: &'a Value, reason: &str) -> Vec<&'a Value> {
    list(&report["exits"]).iter().filter(|row| row["reason"] == reason).collect()
}

#[test]
fn each_exit_of_a_small_kernel_is_counted_and_timed() {
    let scratch = Scratch::default();
    scratch.assemble("kernel", KERNEL);
    let record = ["record", TIMEOUT, "--host=emulated", "--kernel=kernel", "-e", "vmexit", "-F0"];
    scratch.run(&record).saying("triple fault");
    let exits = scratch.events("vmexit");
    let cpuids: Vec<_> = exits.iter().filter(|exit| exit["reason"] == "cpuid").collect();
    assert_eq!(cpuids.len(), 800);
    for exit in &cpuids {
        assert_eq!(hex(&exit["ip"]), 0x20_0007, "{exit}");
        assert!(exit["symbol"] == "ask" && exit["source"] == "tracepoint", "{exit}");
    }
    assert_eq!(exits.iter().filter(|exit| exit["port"] == 0x21).count(), 3);
    assert_eq!(exits.last().unwrap()["reason"], "shutdown");

    let report = scratch.report();
    let [row] = rows(&report, "cpuid")[..] else { panic!("{}", report["exits"]) };
    let durations = cpuids.iter().map(|exit| exit["duration_ns"].as_u64().unwrap());
    assert_eq!((&row["count"], &row["duration_ns"]), (&800.into(), &durations.sum::<u64>().into()));
    assert_eq!((&report["samples"], &report["lost"]), (&0.into(), &0.into()));
    let text = scratch.run(&["report", "--exits"]).expect(0).stdout;
    assert!(
        text.lines().any(|line| line.split_whitespace().take(2).eq(["cpuid", "800"])),
        "{text}"
    );
}

#[test]
fn a_kvm_without_the_trace_event_is_refused() {
    const TEST: &str = "a_kvm_without_the_trace_event_is_refused";
    if ["/sys/module/kvm_intel", "/sys/module/kvm_amd"].iter().any(|it| Path::new(it).exists()) {
        return skip(TEST, "this machine's KVM has the trace event");
    }
    if host_has("kvm", TEST) {
        let ran = Scratch::default().run(&["record", TIMEOUT, "--host=native", "-e", "vmexit"]);
        ran.expect(125).saying("-e vmexit needs").saying("--host emulated");
    }
}

/// These are refused before any VM is looked for.
#[test]
fn what_an_attached_guest_cannot_give_is_refused_by_name() {
    for (flags, words) in [
        ("-e syscall", "-e syscall does not work"),
        ("-e vmexit,fault", "-e fault does not work"),
        ("-e msr", "-e msr does not work"),
        ("-e step", "-e step does not work"),
        ("-e probe:vfs_read --probes patch", "-e probe:vfs_read does not work"),
        ("-e switch", "-e switch needs --probes patch"),
        ("-e process", "-e process needs --probes patch"),
        ("--probes patch --without switch", "leave out --without switch"),
        ("--probes inline", "--probes inline does not work"),
        ("--probes debug-regs", "--probes debug-regs does not work"),
        ("--pt soft", "--pt soft does not work"),
        ("--intr-regs=cr3,lstar", "cannot read lstar on"),
        ("-g -e cycles", "cannot go with -e cycles"),
        ("-g -F 997", "from 1 to 499 times"),
        ("-e cr -F 0", "from 1 to 499 times"),
    ] {
        // No process can have this id.
        let mut arguments = vec!["record", "--attach=4294967295"];
        arguments.extend(flags.split(' '));
        Scratch::default().run(&arguments).expect(125).saying(words);
    }
}

#[test]
fn of_the_flags_for_a_new_guest_only_vmlinux_goes_with_attach() {
    for command in ["record", "top"] {
        let run = |flag: &str| Scratch::default().run(&[command, "--attach=4294967295", flag]);
        run("--vmlinux=absent.elf").expect(125).saying("absent.elf");
        run("--cpus=2").expect(2).saying("cannot be used with");
    }
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_a_linux_process_that_runs_800_cpuids_gets_800_exits() {
    let scratch = Scratch::default();
    scratch.compile("cpuids.c", "cpuids", &["-static"]);
    let record =
        ["record", TIMEOUT, "--host=emulated", "--cpus=2", "-e", "vmexit", "--", "./cpuids"];
    let pid: u64 = scratch.run(&record).expect(0).stdout.trim().parse().unwrap();
    let report = scratch.report();
    let row = rows(&report, "cpuid").into_iter().find(|row| row["pid"] == pid).unwrap();
    assert!(row["count"] == 800 && row["name"] == "cpuider" && row["symbol"] == "burst", "{row}");
    assert_eq!((&report["exact"], &report["lost"]), (&true.into(), &0.into()));

    // Each switch takes a probe, whose exit is marked as ours.
    let ours = list(&report["exits"]).iter().filter(|row| row["probe"] == true);
    let probes: u64 = ours.map(|row| row["count"].as_u64().unwrap()).sum();
    assert!(probes >= report["switches"].as_u64().unwrap(), "{probes}");
    assert!(process(&report, "pid", pid)["exits"].as_u64().unwrap() >= 800);
}
