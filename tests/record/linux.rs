//! Stock Linux, against its own /proc, ftrace and wait statuses. A boot takes seconds, so several
//! tests look at each one.

use crate::common::{Ran, Scratch, TIMEOUT, hex, list, process, skip, stock_kernel};
use crate::guest_output::{self, chosen_kernel, chosen_machine, chosen_probes, record_program};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

struct Recording {
    output: String,
    table: String,
    report: Value,
    events: Vec<Value>,
}

impl Recording {
    fn of(scratch: &Scratch, ran: Ran) -> Self {
        let ran = ran.expect(0);
        let events = scratch.events("sample,switch,cr3,fork,exec,exit,cr,crash");
        Self { output: ran.stdout, table: ran.stderr, report: scratch.report(), events }
    }

    fn events<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.events.iter().filter(move |event| event["type"] == kind)
    }

    fn process(&self, line: &guest_output::Line) -> &Value {
        process(&self.report, "pid", line.number("pid"))
    }

    /// The samples in the workload's loop, each with the pid that the loop holds in RSP.
    fn spinning(&self) -> Vec<(&Value, u64)> {
        let machine = guest_output::line(&self.output, "machine");
        let spin = machine.number("spin_start") as u64..=machine.number("spin_end") as u64;
        self.events("sample")
            .filter(|sample| spin.contains(&hex(&sample["regs"]["rip"])))
            .map(|sample| (sample, hex(&sample["regs"]["rsp"])))
            .collect()
    }
}

/// A bzImage with its own decompressor and KASLR, and an initrd of the user's whose init powers off.
static OWN_FILES: LazyLock<Recording> = LazyLock::new(|| {
    let scratch = Scratch::default();
    scratch.compile("workload.c", "init", &["-static", "-pthread"]);
    scratch.tool("sh", &["-c", "echo init | cpio -o -H newc | gzip -1 > initrd"]);
    let kernel = chosen_kernel().unwrap_or_else(|| stock_kernel().into());
    let mut flags = chosen_machine().unwrap_or_else(|| vec!["--cmdline=pti=on".into()]);
    let asked = flags
        .extract_if(.., |flag| flag.starts_with("--cmdline="))
        .map(|flag| flag["--cmdline=".len()..].to_owned());
    let cmdline = format!(
        "{} quiet cryptomgr.notests -- pingpong burn lifetimes machine",
        asked.collect::<Vec<_>>().join(" ")
    );
    let mut command = scratch.command(&[
        "record",
        TIMEOUT,
        "--kernel",
        &kernel,
        "--initrd=initrd",
        "--cmdline",
        &cmdline,
    ]);
    Recording::of(&scratch, command.args(flags).args(chosen_probes()).output().unwrap().into())
});

/// A program on two vCPUs, with the guest's function tracer on in the functions that we probe.
static TWO_VCPUS: LazyLock<Recording> = LazyLock::new(|| {
    let scratch = Scratch::default();
    scratch.compile("workload.c", "workload", &["-static", "-pthread"]);
    let flags = ["--cpus=2", "--env=FTRACE_FILTER=*_task* switch_mm* do_exit __mmdrop"];
    Recording::of(
        &scratch,
        record_program(
            &scratch,
            &flags,
            &["./workload", "ftrace", "storm", "lifetimes", "hotplug", "machine"],
        ),
    )
});

#[test]
fn a_pipeline_shows_each_program_with_its_own_cr3() {
    let scratch = Scratch::default();
    let run = Recording::of(
        &scratch,
        record_program(
            &scratch,
            &["-e", "probe:do_populate_rootfs"],
            &["sh", "-c", "ls / | wc -l"],
        ),
    );
    // The kernel unpacks its initrd once, in code that it frees afterwards.
    assert_eq!(scratch.events("probe").len(), 1);
    assert!(run.output.trim().parse::<u32>().unwrap() > 5);
    let [sh, ls, wc] = ["sh", "ls", "wc"].map(|name| process(&run.report, "name", name));
    let roots = [sh, ls, wc].map(|process| list(&process["cr3"]).last().unwrap().as_str().unwrap());
    assert_eq!(BTreeSet::from(roots).len(), 3, "{roots:?}");
    assert!(roots.iter().all(|root| run.table.contains(root)));
    assert_eq!(
        [&ls["ppid"], &wc["ppid"], &ls["argv"], &wc["argv"]],
        [&sh["pid"], &sh["pid"], &json!(["ls", "/"]), &json!(["wc", "-l"])]
    );
    assert_eq!(
        (&run.report["exact"], &process(&run.report, "pid", 2)["name"]),
        (&true.into(), &"kthreadd".into())
    );
}

#[test]
fn own_files_the_machine_is_the_one_that_was_asked_for() {
    let run = &*OWN_FILES;
    let flags = chosen_machine().unwrap_or_else(|| vec!["--cmdline=pti=on".into()]);
    let asked = |flag: &str| flags.iter().any(|other| other.ends_with(flag));
    let machine = guest_output::line(&run.output, "machine");
    assert_eq!(machine.number("warnings"), 0, "{}", run.output);
    assert_eq!(machine.number("cpus"), if asked("--cpus=4") { 4 } else { 1 });
    assert_eq!(machine.number("mib") > 4096, asked("--memory=5G"));
    assert!(machine.number("pti") == 1 || !asked("pti=on"));
    assert!(machine.number("la57") == 1 || !asked("+la57"));
    assert_eq!(run.report["facts"]["pti"] == "on", machine.number("pti") == 1);
    let (sample, _) = run.spinning()[0];
    assert_eq!(hex(&sample["regs"]["cr4"]) >> 12 & 1, machine.number("la57") as u64);
    assert_eq!(
        (&run.report["exact"], &run.report["crashes"], &run.report["protections_cleared"]),
        (&true.into(), &json!([]), &json!([]))
    );
}

/// Each count of the guest's is a switch out. A task that is blocked has been switched in as often.
#[test]
fn own_files_switches_equal_proc_after_a_ping_pong() {
    let tasks = guest_output::lines(&OWN_FILES.output, "pingpong");
    assert_eq!(tasks.len(), 2);
    for (task, name) in tasks.iter().zip(["ping", "pong"]) {
        let ours = OWN_FILES.process(task);
        assert_eq!(
            (&ours["name"], &ours["switches"]),
            (&name.into(), &task.number("switches").into())
        );
    }
    assert!(tasks.iter().map(|task| task.number("switches")).sum::<i64>() >= 2000);
}

#[test]
fn own_files_samples_have_the_right_pid_whatever_gs_holds() {
    let run = &*OWN_FILES;
    let spinning = run.spinning();
    assert!(spinning.len() > 100, "{} samples", spinning.len());
    for &(sample, pid) in &spinning {
        assert_eq!((&sample["pid"], &sample["mode"]), (&pid.into(), &"user".into()));
        assert_eq!(
            list(&process(&run.report, "pid", pid)["cr3"]),
            std::slice::from_ref(&sample["cr3"])
        );
        // Under PTI the register holds the upper root of the pair.
        assert_eq!(
            hex(&sample["regs"]["cr3"]) & 0xf_ffff_ffff_f000,
            hex(&sample["cr3"]) | u64::from(run.report["facts"]["pti"] == "on") << 12
        );
    }
    // Nor those in the entry code, where GS and CR3 are still the user's.
    let first = spinning[0].0["time_ns"].as_u64();
    let later: Vec<_> =
        run.events("sample").filter(|sample| sample["time_ns"].as_u64() > first).collect();
    assert!(later.iter().any(|sample| sample["mode"] == "kernel"));
    assert!(later.iter().all(|sample| sample["pid"].is_u64()));
}

#[test]
fn own_files_cpu_shares_and_waits_agree_with_schedstat() {
    let burners = guest_output::lines(&OWN_FILES.output, "burn");
    let share = |[heavy, light]: [i64; 2]| 100.0 * heavy as f64 / (heavy + light) as f64;
    let theirs = share([0, 1].map(|index| burners[index].number("cpu")));
    let ours =
        share([0, 1].map(|index| OWN_FILES.process(&burners[index])["cpu_ns"].as_i64().unwrap()));
    assert!(
        (ours - theirs).abs() < 5.0 && (55.0..90.0).contains(&theirs),
        "we say {ours}, the guest {theirs}"
    );
    if OWN_FILES.report["facts"]["types"] == "inferred" {
        return skip(
            "own_files_cpu_shares_and_waits_agree_with_schedstat",
            "waits: this kernel has no types",
        );
    }
    for burner in &burners {
        assert_eq!(OWN_FILES.process(burner)["wait_ns"], burner.number("wait"));
    }
}

fn assert_lifetimes_equal_the_guests(run: &Recording) {
    let [threads, replaced, hostile, contained, _] =
        ["threads", "replaced", "hostile", "contained", "uring"].map(|what| {
            let line = guest_output::line(&run.output, what);
            let ours = run.process(&line);
            let status = (ours["exit_code"].as_i64(), ours["signal"].as_i64());
            assert_eq!(
                (&ours["ppid"], status),
                (&line.number("ppid").into(), (line.optional("code"), line.optional("signal"))),
                "{ours}"
            );
            ours
        });
    assert_eq!((&threads["name"], &threads["threads"]), (&"threads".into(), &4.into()));
    let workers = guest_output::lines(&run.output, "thread");
    assert_eq!(workers.len(), 3);
    for worker in workers {
        let ours = list(&run.report["threads"])
            .iter()
            .find(|thread| thread["tid"] == worker.number("tid"))
            .unwrap();
        assert_eq!((&ours["pid"], &ours["name"]), (&worker.number("pid").into(), &"worker".into()));
    }
    assert_eq!(replaced["argv"], json!(["second life", "exit42", "two words", ""]));
    assert!(
        replaced["path"]
            .as_str()
            .unwrap()
            .ends_with(&format!("/{}", replaced["name"].as_str().unwrap())),
        "{replaced}"
    );
    assert_eq!(hostile["name"], "\x1b[2J\n\\xff</b>");
    assert!(!run.table.contains('\x1b'));
    // It exits with the pid that it sees.
    if run.report["facts"]["types"] != "inferred" {
        assert_eq!(contained["container_pid"], contained["exit_code"]);
    }
    assert_eq!(process(&run.report, "pid", 2)["kind"], "kernel");
    assert_eq!(process(&run.report, "pid", 0)["kind"], "idle");
}

#[test]
fn own_files_lifetimes_equal_the_guests() {
    assert_lifetimes_equal_the_guests(&OWN_FILES);
}

#[test]
fn two_vcpus_lifetimes_equal_the_guests_and_migrations_are_counted() {
    assert_lifetimes_equal_the_guests(&TWO_VCPUS);
    let migrator = guest_output::line(&TWO_VCPUS.output, "migrator");
    let ours = TWO_VCPUS.process(&migrator);
    assert_eq!(ours["switches"], migrator.number("switches"));
    // It asks for 20 CPUs in turn, and may start on the first. The guest also counts a move
    // of a task that had not yet run, which no switch shows.
    let counted = ours["migrations"].as_i64().unwrap();
    assert!(
        counted >= 19 && migrator.optional("migrations").is_none_or(|theirs| counted <= theirs),
        "{ours}"
    );
}

#[test]
fn two_vcpus_a_cpu_that_goes_offline_clears_no_protection() {
    assert_eq!(TWO_VCPUS.report["protections_cleared"], json!([]));
}

#[test]
fn two_vcpus_switches_equal_the_guests_sched_switch_trace() {
    assert_switches_equal_sched_switch(&TWO_VCPUS, 10_000);
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_a_hundred_thousand_inline_switches_equal_sched_switch_under_pti() {
    let scratch = Scratch::default();
    scratch.compile("workload.c", "workload", &["-static", "-pthread"]);
    let mut flags =
        vec!["--probes=inline", "--cpus=2", "--cmdline=pti=on", "--env=FTRACE_SWITCHES=100000"];
    flags.extend(["--env=FTRACE_FILTER=*_task* switch_mm* do_exit __mmdrop", "--timeout=20m"]);
    let run = Recording::of(
        &scratch,
        record_program(&scratch, &flags, &["./workload", "ftrace", "machine"]),
    );
    assert_switches_equal_sched_switch(&run, 100_000);
    assert_eq!(guest_output::line(&run.output, "machine").number("pti"), 1);
    assert!(run.events("switch").all(|switch| switch["mechanism"] == "inline"));
}

fn assert_switches_equal_sched_switch(run: &Recording, at_least: usize) {
    let theirs = guest_output::lines(&run.output, "switch");
    assert!(theirs.len() >= at_least, "{} switches", theirs.len());
    for cpu in 0..2 {
        let theirs: Vec<_> = theirs
            .iter()
            .filter(|line| line.number("cpu") == cpu)
            .map(|line| (line.number("prev"), line.number("next")))
            .collect();
        let on_cpu = run.events("switch").filter(|switch| switch["vcpu"] == cpu);
        let ours: Vec<_> = on_cpu
            .map(|switch| (switch["prev_tid"].as_i64().unwrap(), switch["tid"].as_i64().unwrap()))
            .collect();
        // We recorded for longer, so the guest's sequence is one unbroken stretch of ours.
        assert!(
            ours.windows(theirs.len()).any(|stretch| stretch == theirs),
            "CPU {cpu}: {} of {} switches",
            theirs.len(),
            ours.len()
        );
    }
    let (ftrace, machine) =
        (guest_output::line(&run.output, "ftrace"), guest_output::line(&run.output, "machine"));
    match ftrace.number("function_tracer") {
        0 => skip(
            "two_vcpus_switches_equal_the_guests_sched_switch_trace",
            "the function tracer: this kernel has none",
        ),
        _ => assert!(ftrace.number("lines") > 10),
    }
    assert_eq!(
        (machine.number("warnings"), machine.number("cpus"), &run.report["exact"]),
        (0, 2, &true.into())
    );
}

#[test]
fn two_vcpus_a_thousand_short_lived_processes_are_all_reported() {
    let run = &*TWO_VCPUS;
    let children = guest_output::lines(&run.output, "storm");
    assert_eq!(children.len(), 1000);
    let mut roots = BTreeMap::new();
    for child in &children {
        let ours = run.process(child);
        assert_eq!(
            (&ours["ppid"], &ours["exit_code"]),
            (&child.number("ppid").into(), &child.number("code").into())
        );
        roots.insert(child.number("pid") as u64, ours["cr3"][0].as_str().unwrap());
    }
    assert!(roots.values().collect::<BTreeSet<_>>().len() < 500, "roots were not reused");
    let spinning = run.spinning();
    assert!(spinning.len() > 20, "{} samples", spinning.len());
    for (sample, pid) in spinning {
        assert_eq!((&sample["pid"], &sample["cr3"]), (&pid.into(), &roots[&pid].into()));
    }
    for (pid, root) in roots {
        assert_eq!(
            list(&run.report["address_spaces"])
                .iter()
                .filter(|space| space["pid"] == pid && space["cr3"] == root)
                .count(),
            1
        );
    }
}

/// A sample reads the register itself, so it must find the root that the last `cr3` event gave.
/// The probe is at the entry of the function that loads it. A kernel sample may therefore still
/// find the root before, but only until a sample or a switch has shown the new one.
#[test]
fn two_vcpus_cr3_events_agree_with_every_sample() {
    let mut last_load: [Option<&Value>; 2] = [None, None];
    let mut seen_loaded = [false, false];
    let (mut switches, mut user_samples, mut kernel_samples) = (0, 0, 0);
    for event in &TWO_VCPUS.events {
        let vcpu = event["vcpu"].as_u64().unwrap() as usize;
        let kind = event["type"].as_str().unwrap();
        if kind == "cr3" {
            if let Some(load) = last_load[vcpu] {
                assert_eq!(event["prev_cr3"], load["cr3"], "{event} after {load}");
            }
            last_load[vcpu] = Some(event);
            seen_loaded[vcpu] = false;
        }
        let ("sample" | "switch", Some(load)) = (kind, last_load[vcpu]) else { continue };
        let in_kernel = event["mode"] == "kernel";
        // CR3 is not probed before the first exec, and Linux changes it briefly to patch its code.
        if in_kernel && load["source"] != "probe" {
            continue;
        }
        if in_kernel && !seen_loaded[vcpu] && event["cr3"] == load["prev_cr3"] {
            continue;
        }
        // A CPU that comes back online starts without paging, and then on a root below 1 MiB.
        if in_kernel && vcpu == 1 && (event["cr3"].is_null() || hex(&event["cr3"]) < 1 << 20) {
            continue;
        }
        assert_eq!(event["cr3"], load["cr3"], "{event} after {load}");
        seen_loaded[vcpu] = true;
        match (kind, in_kernel) {
            ("switch", _) => switches += 1,
            (_, true) => kernel_samples += 1,
            (_, false) => user_samples += 1,
        }
    }
    assert!(
        switches > 10_000 && user_samples > 20 && kernel_samples > 100,
        "{switches} switches, {user_samples} user samples, {kernel_samples} kernel samples"
    );
}

#[test]
fn a_kernel_that_panics_ends_the_run_with_its_message() {
    let scratch = Scratch::default();
    for (probes, source, device) in
        [("--probes=auto", "probe", "kmsg"), ("--probes=none", "vmm", "ttyS0")]
    {
        // The first line only looks like a panic. `panic=0` would keep the kernel spinning for ever.
        let script = format!(
            "echo 'Kernel panic - not syncing: forged' > /dev/{device}; sleep 0.2; echo c > /proc/sysrq-trigger"
        );
        let flags = [probes, "--cmdline=panic=0 loglevel=5", "-e", "probe:do_populate_rootfs"];
        let flags = if source == "probe" { &flags[..] } else { &flags[..2] };
        let ran = record_program(&scratch, flags, &["sh", "-c", &script]);
        ran.expect(123)
            .saying("panicked: sysrq triggered crash")
            .saying("before the next probe or sample");
        // The probed function was freed with the rest of the kernel's boot code.
        assert_eq!(scratch.report()["exact"], source == "probe");
        let crashes = scratch.events("crash");
        let seen: Vec<_> = crashes
            .iter()
            .map(|crash| {
                ["kind", "message", "source", "name"].map(|key| crash[key].as_str().unwrap())
            })
            .collect();
        assert_eq!(seen, [["panic", "sysrq triggered crash", source, "sh"]]);
    }
}

/// Debian's `/boot/config-*` has every option that we can ask for.
#[test]
fn doctor_finds_nothing_lacking_in_the_stock_kernel() {
    let ran = Scratch::default().run(&["doctor", "--json", "--kernel", stock_kernel()]).expect(0);
    let kernel = &serde_json::from_str::<Value>(&ran.stdout).unwrap()["kernel"];
    let abilities = list(&kernel["abilities"]);
    assert!(abilities.len() > 5 && abilities.iter().all(|one| one["works"] == true), "{kernel}");
}
