//! Inline probes: beside patches and the guest's own account, under load, and in a hostile guest.

use crate::common::guest_shell::GuestShell;
use crate::common::{Scratch, hex, list};
use crate::guest_output::{chosen_kernel, line, record_program};
use serde_json::{Value, json};
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard};

/// Where the stubs lie.
const SIDE_MEMORY: Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_8100_0000;
/// What inline.c adds to the first argument of its calls.
const FIRST_CALL: u64 = 1_000_000;

fn start_guest() -> GuestShell {
    let scratch = Scratch::default();
    scratch.compile("inline.c", "inline", &["-static"]);
    scratch.compile("workload.c", "workload", &["-static", "-pthread"]);
    scratch.compile("load_module.c", "load_module", &["-static"]);
    scratch.compile_module("unprotect_module.c", "unprotect.ko");
    let kernel = chosen_kernel().map(|kernel| format!("--kernel={kernel}"));
    let mut flags = vec!["--cpus=2", "--cmdline=pti=on norandmaps preempt=full"];
    flags.extend(["--copy=inline:/bin/inline", "--copy=workload:/bin/workload"]);
    flags.extend(["--copy=load_module:/bin/load_module", "--copy=unprotect.ko:/unprotect.ko"]);
    flags.extend(kernel.as_deref());
    GuestShell::start(scratch, &flags)
}

fn guest() -> MutexGuard<'static, GuestShell> {
    static GUEST: LazyLock<Mutex<GuestShell>> = LazyLock::new(|| Mutex::new(start_guest()));
    GUEST.lock().unwrap_or_else(|failed| failed.into_inner())
}

/// The first argument of each of inline.c's numbered calls.
fn numbered(calls: &[Value]) -> Vec<u64> {
    let ours = calls.iter().filter(|call| call["call"] == "getpgid");
    ours.map(|call| hex(&call["args"][0]) - FIRST_CALL).collect()
}

#[test]
fn a_program_gives_the_same_events_under_both_mechanisms() {
    let mut guest = guest();
    // The first run pages the program in.
    guest.run("inline mixed 1");
    for bytes in ["--syscall-bytes=0", "--syscall-bytes=32"] {
        let [inline, patch] = ["inline", "patch"].map(|mechanism| {
            let probes = format!("--probes={mechanism}");
            let flags =
                [&probes, bytes, "-F0", "-e", "syscall,fault,probe:ksys_write", "--comm=inline"];
            let output = guest.record(&flags, "inline mixed 20");
            assert_eq!(guest.scratch.report()["exact"], true);
            let files = line(&output, "files");
            let paths = guest.scratch.run(&["script", "--strace", "--paths"]).expect(0).stdout;
            for (key, calls) in [("pipe", 4 * 20), ("socket", 20)] {
                let named = format!("<{}>", files.text(key));
                let naming = paths.lines().filter(|text| text.contains(&named));
                assert_eq!(naming.count(), 1 + calls, "{paths}");
            }
            let mut events = guest.scratch.events("syscall,fault,probe");
            // Only the loop is the same each time: what comes before and after it has random bytes and pids.
            let is_in_loop = |event: &Value| event["decoded"].to_string().contains("0x70000000");
            events.drain(..events.iter().position(is_in_loop).unwrap());
            events
                .truncate(events.iter().rposition(|event| event["call"] == "sched_yield").unwrap());
            assert!(
                events.iter().all(|it| it["source"] == "probe" && it["mechanism"] == mechanism)
            );
            for event in &mut events {
                for key in
                    ["time_ns", "duration_ns", "vcpu", "mechanism", "cr3", "pid", "tid", "regs"]
                {
                    event.as_object_mut().unwrap().remove(key);
                }
                // The other registers hold what earlier calls left in them.
                if event["type"] == "probe" {
                    event["args"] = json!(list(&event["args"])[..3]);
                }
            }
            events
        });
        assert!(inline.len() > 20 * 12, "{} events", inline.len());
        for (ours, theirs) in inline.iter().zip(&patch) {
            assert_eq!(ours, theirs);
        }
        assert_eq!(inline.len(), patch.len());
    }
}

/// The calls fill a ring more than twice.
#[test]
fn calls_take_hardly_any_exits_and_none_is_lost() {
    let mut guest = guest();
    let mut record = |flags: &[&str], calls: u64| {
        guest.record(&[flags, &["-F0"]].concat(), &format!("inline calls {calls}"));
        let report = guest.scratch.report();
        assert_eq!((&report["exact"], &report["lost"]), (&true.into(), &0.into()));
        (numbered(&guest.scratch.events("syscall")), report["tracer_exits"].as_u64().unwrap())
    };
    let (calls, exits) = record(&["-e", "syscall"], 5000);
    assert!(calls.iter().copied().eq(0..5000) && exits < 250, "{exits} exits");
    for filter in
        [&["-e", "syscall:openat"][..], &["-e", "syscall,probe:find_vpid $arg1", "--comm=other"]]
    {
        let (calls, exits) = record(filter, 5000);
        assert!(calls.is_empty() && exits < 250, "{filter:?}: {exits} exits");
    }
    let (calls, exits) = record(&["-e", "syscall", "--probes=patch"], 200);
    assert!(calls.iter().copied().eq(0..200) && exits > 400, "{exits} exits");
}

/// Much of this guest's time is in stubs, and its interrupts arrive there.
#[test]
fn no_sample_or_frame_lies_in_a_stub() {
    let mut guest = guest();
    guest.record(&["-g", "-F997", "-e", "syscall"], "inline calls 20000");
    let samples = guest.scratch.events("sample");
    let in_calls = |sample: &&Value| sample["name"] == "inline" && sample["mode"] == "kernel";
    assert!(samples.iter().filter(in_calls).count() > 20);
    for frame in samples.iter().flat_map(|sample| list(&sample["stack"])) {
        assert!(!SIDE_MEMORY.contains(&hex(&frame["ip"])), "{frame}");
    }
}

#[test]
fn a_module_that_sleeps_without_protections_is_caught_under_both_mechanisms() {
    let mut guest = guest();
    for probes in ["--probes=inline", "--probes=patch"] {
        let output = guest.record(&[probes, "-F0"], "echo | load_module /unprotect.ko || true");
        assert!(output.contains("No such device"), "{output}");
        let report = guest.scratch.report();
        let bits: Vec<_> =
            list(&report["protections_cleared"]).iter().map(|it| &it["bit"]).collect();
        assert_eq!(bits, ["CR0.WP", "CR4.SMEP"], "{probes}");
    }
}

#[test]
fn a_guest_that_scribbles_on_the_rings_gets_an_inexact_trace() {
    let mut guest = guest();
    let output = guest.record(&["-e", "syscall,wakeup"], "inline scribble 4");
    assert_eq!(line(&output, "scribble").number("code_changed"), 0);
    let report = guest.scratch.report();
    assert_eq!(report["exact"], false);
    assert!(report["inexact_reasons"].to_string().contains("inline probes"), "{report}");
    guest.record(&["-e", "syscall"], "inline calls 100");
    assert!(numbered(&guest.scratch.events("syscall")).into_iter().eq(0..100));
    assert_eq!(guest.scratch.report()["exact"], true);
}

fn arm_and_remove(guest: &mut GuestShell, times: usize) {
    guest.run("rm -f /tmp/stop; for pair in 1 2; do inline load 0 > /tmp/load$pair 2>&1 & done");
    let mut inline = 0;
    for _ in 0..times {
        guest.record(
            &["-e", "syscall,wakeup,fault,probe:vfs_read,probe:vfs_write", "--syscall-bytes=0"],
            "true",
        );
        let report = guest.scratch.report();
        assert_eq!(report["exact"], true, "{}", report["inexact_reasons"]);
        inline += usize::from(report["facts"]["probes"] == "inline, patch");
    }
    let output = guest.run("touch /tmp/stop; wait; cat /tmp/load?; workload machine");
    assert_eq!(output.matches("load rounds=").count(), 2, "{output}");
    assert_eq!(line(&output, "machine").number("warnings"), 0, "{output}");
    // A vCPU can stand in a stub of the last recording, and then the probes stay patches.
    assert!(inline * 10 >= times * 8, "{inline} of {times}");
}

#[test]
fn arming_and_removing_under_load_leaves_the_guest_healthy() {
    arm_and_remove(&mut guest(), 5);
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_arming_and_removing_a_thousand_times() {
    arm_and_remove(&mut start_guest(), 1000);
}

#[test]
fn a_crash_keeps_the_events_just_before_it() {
    let scratch = Scratch::default();
    scratch.compile("inline.c", "inline", &["-static"]);
    let flags = ["--probes=inline", "-e", "syscall", "--ring=1M", "--warm"];
    record_program(&scratch, &flags, &["./inline", "crash", "300"]).expect(123);
    let events = scratch.events("syscall,crash");
    assert!(numbered(&events).into_iter().eq(0..300));
    let [.., before, last, crash] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&before["mechanism"], &last["call"], &crash["kind"]], ["inline", "write", "panic"]);
}
