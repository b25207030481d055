//! One well-filled boot of a kernel other than the stock one: Debian's newest, or the one that
//! scripts/kernel-matrix names. It ends in a panic, whose dump is then inspected.

use crate::common::{Ran, Scratch, list, process};
use crate::guest_output::{self, chosen_kernel, chosen_probes};
use crate::inspect_target::{Target, symbols};
use serde_json::{Value, json};
use std::sync::LazyLock;

struct Recording {
    scratch: Scratch,
    ran: Ran,
    report: Value,
}

const SCRIPT: &str = r#"
    # A small kernel has few tasks and messages of its own.
    for n in $(seq 12); do sleep 1000 & done; sleeper=$!
    for n in $(seq 60); do echo "message $n" > /dev/kmsg; done
    for bits in 64 32; do strace -f -qq -e signal=none -e abbrev=all -e raw=mmap,mmap2,brk -o /tmp/$bits ./calls$bits; done
    sed 's/^/strace /' /tmp/64 /tmp/32
    cat /no/such 2> /dev/null
    ./workload short_pingpong machine
    ./chains reader 50
    ./chains leaf 200
    sed "s/.* /stack pid=$sleeper function=/; s/+.*//" /proc/$sleeper/stack
    sleep 0.1
    exec ./inspected nmi"#;

static KERNEL: LazyLock<String> =
    LazyLock::new(|| chosen_kernel().unwrap_or_else(|| crate::common::fetch_kernel("newest")));

static RUN: LazyLock<Recording> = LazyLock::new(|| {
    let scratch = Scratch::default();
    scratch.compile("workload.c", "workload", &["-static", "-pthread"]);
    scratch.compile("calls.c", "calls64", &["-static"]);
    scratch.compile("calls.c", "calls32", &["-static", "-m32"]);
    scratch.compile("chains.c", "chains", &["-static", "-O0", "-w"]);
    scratch.compile("inspected.c", "inspected", &["-static"]);
    let strace = scratch.tool("sh", &["-c", "command -v strace"]).stdout;
    let mut command = scratch.command(&["record", crate::common::TIMEOUT, "--kernel", &KERNEL]);
    command.args(chosen_probes());
    command.args(["-g", "-F400", "-e", "syscall,probe:read_zero", "--dump=core"]);
    command.arg("--cmdline=pti=on nox2apic iomem=relaxed unknown_nmi_panic printk.devkmsg=on");
    command.arg(format!("--copy={}:/bin/strace", strace.trim()));
    for program in ["workload", "calls64", "calls32", "chains", "inspected"] {
        command.arg(format!("--copy={program}"));
    }
    for name in ["calls64", "calls32", "chains", "cat"] {
        command.arg(format!("--comm={name}"));
    }
    let ran = Ran::from(command.args(["--", "sh", "-c", SCRIPT]).output().unwrap()).expect(123);
    Recording { report: scratch.report(), scratch, ran }
});

fn dump() -> Target {
    Target { folder: RUN.scratch.path(""), flags: ["--core", "core"] }
}

/// The kernel's part of `doctor --kernel`.
static DOCTOR: LazyLock<Value> = LazyLock::new(|| {
    let ran = Scratch::default().run(&["doctor", "--json", "--kernel", &KERNEL]).expect(0);
    serde_json::from_str::<Value>(&ran.stdout).unwrap()["kernel"].take()
});

fn works(name: &str) -> &'static Value {
    &list(&DOCTOR["abilities"]).iter().find(|one| one["name"] == name).unwrap()["works"]
}

#[test]
fn nothing_is_turned_off_that_doctor_does_not_name() {
    // Without ftrace, clang starts these two functions with the write itself.
    let expected = match works("CR0, CR4 writers").as_bool() {
        Some(false) => &["native_write_cr0 has no probe", "native_write_cr4 has no probe"][..],
        _ => &[],
    };
    let warnings = list(&RUN.report["warnings"]);
    let subjects = warnings.iter().map(|text| text.as_str().unwrap().split(':').next().unwrap());
    assert_eq!(subjects.collect::<Vec<_>>(), expected, "{warnings:?}");
    assert_eq!(RUN.report["exact"], true);
    let machine = guest_output::line(&RUN.ran.stdout, "machine");
    assert_eq!(machine.number("warnings"), 0, "{}", RUN.ran.stdout);
    assert_eq!(RUN.report["facts"]["pti"] == "on", machine.number("pti") == 1);
    if chosen_kernel().is_none() {
        let banner = RUN.report["facts"]["kernel"].as_str().unwrap();
        let release = banner.strip_prefix("Linux version ").unwrap().split('.').take(2);
        assert!(release.map(|number| number.parse::<u32>().unwrap()).ge([7, 1]), "{banner}");
    }
}

#[test]
fn doctor_confirms_what_the_other_tests_use() {
    let kernel = &*DOCTOR;
    let abilities = list(&kernel["abilities"]);
    for name in ["processes", "saved registers", "their results", "kernel call chains"] {
        assert_eq!(works(name), true, "{name}: {kernel:#}");
    }
    // Only BTF says what arguments a function takes, and that of 5.10 leaves some functions out.
    if kernel["layout"] == "BTF" {
        assert!(abilities.iter().all(|one| one["works"] != false), "{kernel:#}");
        assert_eq!(works("exact switches"), true);
    } else {
        assert!(works("system calls").is_null(), "{kernel:#}");
    }
}

#[test]
fn switches_equal_proc() {
    let tasks = guest_output::lines(&RUN.ran.stdout, "pingpong");
    assert_eq!(tasks.len(), 2);
    for task in &tasks {
        let ours = process(&RUN.report, "pid", task.number("pid"));
        assert_eq!(ours["switches"], task.number("switches"));
    }
    assert!(tasks.iter().map(|task| task.number("switches")).sum::<i64>() >= 200);
}

#[test]
fn calls_and_results_equal_strace() {
    let calls = RUN.scratch.events("syscall");
    crate::syscalls::assert_equal_to_strace(&RUN.ran.stdout, &calls);
    let opens_it = |call: &&Value| list(&call["args"]).contains(&"/no/such".into());
    let errors: Vec<_> = calls.iter().filter(opens_it).map(|call| &call["errno"]).collect();
    assert_eq!(errors, ["ENOENT"]);
    if RUN.report["facts"]["types"] == "BTF" {
        let text = RUN.scratch.run(&["script", "--strace", "--paths"]).expect(0).stdout;
        assert!(text.contains("</proc/version>"), "{text}");
    }

    let rows = list(&RUN.report["syscalls"]);
    for abi in ["x86_64", "i386"] {
        let row = |call| rows.iter().find(|row| row["call"] == call && row["abi"] == abi).unwrap();
        assert_eq!(
            (&row("syscall_0x3e7")["errors"], &row("rename")["errors"]),
            (&json!(1), &json!(0))
        );
        assert!(
            row("exit_group")["errors"].is_null() && row("exit_group")["duration_ns"].is_null()
        );
    }
}

#[test]
fn chains_lead_through_the_kernel_to_main() {
    let samples = RUN.scratch.events("sample,probe");
    let chains: Vec<_> = samples.iter().map(|sample| symbols(sample).join(" ")).collect();
    let expected: [(&str, &[&str]); 2] = [
        (
            "read_zero ",
            &[
                " vfs_read ",
                " do_syscall_64 entry_SYSCALL_64_after_hwframe reader middle outer main ",
            ],
        ),
        ("leaf ", &["leaf middle outer main "]),
    ];
    for (function, parts) in expected {
        let inside: Vec<_> = chains.iter().filter(|chain| chain.contains(function)).collect();
        let broken: Vec<_> =
            inside.iter().filter(|chain| !parts.iter().all(|part| chain.contains(part))).collect();
        assert!(inside.len() >= 10, "{} samples in {function}", inside.len());
        assert!(broken.len() * 20 <= inside.len(), "of {}: {broken:#?}", inside.len());
    }
}

/// The kernel's own unwinder leaves out the scheduler's frames, which are the innermost.
#[test]
fn a_sleeping_tasks_chain_equals_proc() {
    let lines = guest_output::lines(&RUN.ran.stdout, "stack");
    let theirs: Vec<_> = lines.iter().map(|line| line.text("function")).collect();
    assert!(theirs.len() >= 3, "{theirs:?}");
    let answer = dump().json(&format!("bt --pid {}", lines[0].text("pid")));
    let frames = list(&answer["threads"][0]["stack"]).iter().filter(|frame| frame["user"] == false);
    let ours: Vec<_> = frames.map(|frame| frame["symbol"].as_str().unwrap()).collect();
    assert!(ours.ends_with(&theirs) && ours.contains(&"schedule"), "{ours:?} {theirs:?}");
}

#[test]
fn a_panic_in_an_nmi_has_its_message_and_its_chain() {
    let crashes = RUN.scratch.events("crash");
    let [crash] = &crashes[..] else { panic!("{crashes:?}") };
    assert_eq!(
        ["kind", "message", "source", "name"].map(|key| &crash[key]),
        ["panic", "NMI: Not continuing", "probe", "inspected"]
    );
    let chain = symbols(crash);
    assert!(chain[0].ends_with("panic") && chain[1].starts_with("nmi_panic"), "{chain:?}");
    assert!(chain.contains(&"exc_nmi") && chain.last() != Some(&"exc_nmi"), "{chain:?}");
}

#[test]
fn the_dumps_processes_mappings_and_log_equal_proc() {
    let dump = dump();
    dump.check_against_proc(&dump.process("inspected")["pid"]);
}

#[test]
fn check_finds_nothing_in_the_dump() {
    // Without types, the offsets that two of the checks need are not known.
    let has_types = DOCTOR["layout"] == "BTF";
    let answer = dump().json("check");
    for check in list(&answer["checks"]) {
        let needs_types = check["check"].as_str().unwrap().starts_with("hidden-");
        assert!(check["status"] == "passed" || needs_types && !has_types, "{check}");
    }
}

#[test]
fn fewer_than_one_function_in_a_hundred_cannot_be_probed() {
    dump().check_what_can_be_probed();
}
