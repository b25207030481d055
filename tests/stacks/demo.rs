//! The demo guest, and the flags themselves.

use super::common::{process, skip};
use super::{Shell, assert_nearly_all, chain, hex};
use serde_json::Value;

fn names(registers: &Value) -> Vec<&str> {
    let mut names: Vec<_> = registers.as_object().unwrap().keys().map(String::as_str).collect();
    names.sort_unstable();
    names
}

#[test]
fn a_sample_holds_the_registers_that_were_asked_for_and_no_others() {
    let shell = Shell::new();
    shell.record("-F 997 --intr-regs IP,cs,tables,CR0,dr7,mxcsr --user-regs sp,ss");
    let samples = shell.script("-e sample --comm primes");
    let in_program = || samples.iter().filter(|sample| sample["symbol"] == "count_primes");
    assert_nearly_all("registers", in_program(), |sample| {
        let (regs, user) = (&sample["regs"], &sample["user_regs"]);
        let asked =
            ["cr0", "cs", "dr7", "gdt_base", "gdt_limit", "idt_base", "idt_limit", "mxcsr", "rip"];
        assert_eq!((names(regs), names(user)), (asked.into(), vec!["rsp", "ss"]));
        // cpu.c has 7 descriptors and 48 gates, and sets CR0.WP. DR7 and MXCSR are as after a reset.
        let known = ["cs", "gdt_limit", "idt_limit", "dr7", "mxcsr"].map(|name| hex(&regs[name]));
        assert_eq!(known, [0x23, 7 * 8 - 1, 48 * 16 - 1, 0x400, 0x1f80]);
        assert_eq!((hex(&regs["cr0"]) >> 16 & 1, hex(&user["ss"])), (1, 0x1b));
        sample["precise"] == false && sample["bits"] == 64
    });
}

#[test]
fn every_register_that_is_listed_can_be_recorded() {
    let shell = Shell::new();
    let listing = shell.run("$G record --intr-regs '?'");
    let groups = listing.lines().filter(|line| line.starts_with("  "));
    let mut listed: Vec<_> = groups.flat_map(|line| line.split_whitespace().skip(1)).collect();
    listed.sort_unstable();
    assert!(
        ["cr8", "xcr0", "lstar", "xmm15"].iter().all(|name| listed.contains(name)),
        "{listing}"
    );
    shell.record(&format!("--intr-regs {} -e probe:end_task", listed.join(",")));
    let hits = shell.script("-e probe");
    assert_eq!((hits.len(), names(&hits[0]["regs"])), (8, listed));
    assert_eq!(hits[0]["precise"], true);
}

#[test]
fn what_cannot_be_done_is_refused_with_the_reason() {
    let cases = [
        ("--intr-regs rip,lsatr", 2, "did you mean lstar?"),
        ("--user-regs xmm0", 2, "does not save xmm0"),
        ("-e cycles:pp", 2, "PEBS"),
        ("-e cylces", 2, "did you mean cycles?"),
        ("--call-graph lbr", 2, "use fp or dwarf"),
        ("--call-graph dwarf,9G", 2, "from 64 to 1M"),
        ("-e cpu-clock -c 5", 125, "nanoseconds"),
        ("-e step:absent", 125, "no function of that name"),
        ("-c 5000000000", 125, "at least once a second"),
        ("--symfs absent", 125, "cannot use absent for --symfs"),
        ("--host emulated -e instructions", 125, "no hardware counter (PMU)"),
    ];
    let shell = Shell::new();
    for (arguments, status, reason) in cases {
        let output = shell.try_run(&format!("$G record --timeout 60s {arguments}"));
        let message = &output.stderr;
        assert!(
            output.status == Some(status) && message.contains(reason),
            "{arguments}: {message}"
        );
    }
}

#[test]
fn a_freestanding_guest_has_whole_chains_either_way() {
    let shell = Shell::new();
    for flag in ["-g", "--call-graph dwarf"] {
        shell.record(&format!("{flag} -F 997 -e probe:free_root"));
        let samples = shell.script("-e sample --comm primes");
        // The compiler gives `count_primes` no frame, so frame pointers alone would skip its caller.
        assert_nearly_all(
            flag,
            samples.iter().filter(|sample| sample["symbol"] == "count_primes"),
            |sample| chain(sample) == "count_primes primes_main" && sample["stack_cut"] == false,
        );
        let hit = chain(&shell.script("-e probe")[0]);
        assert!(
            hit.starts_with("free_root end_task ") && hit.ends_with(" trap trap_entry"),
            "{flag}: {hit}"
        );
    }
}

/// Records with a perf event, or says why this machine cannot.
fn record_counting(shell: &Shell, test: &str, arguments: &str) -> bool {
    let output = shell.try_run(&format!("$G record --timeout 60s {arguments}"));
    let message = &output.stderr;
    if message.contains("no hardware counter") || message.contains("perf_event_paranoid") {
        skip(test, message.trim());
        return false;
    }
    output.expect(0);
    true
}

#[test]
fn overflows_give_samples_with_cr3_and_each_process_gets_its_count() {
    let shell = Shell::new();
    if !record_counting(&shell, "cpu-clock", "-e cpu-clock -c 1000000 --console console") {
        return;
    }
    let root = shell.run("sed -n 's/.* name=primes root=\\([^ ]*\\) .*/\\1/p' console");
    let samples = shell.script("-e sample --comm primes");
    assert_nearly_all(
        "cpu-clock",
        samples.iter().filter(|sample| sample["mode"] == "user"),
        |sample| {
            sample["event"] == "cpu-clock"
                && sample["period"] == 1_000_000
                && sample["regs"]["cr3"] == root.trim()
        },
    );
    // The host's kernel counts the time and makes the overflows; the two must agree.
    let report = shell.report("");
    let count = |name| process(&report, "name", name)["counts"]["cpu-clock"].as_f64().unwrap();
    let share = samples.len() as f64 * 1e6 / count("primes");
    assert!((0.7..1.3).contains(&share), "{} samples for {} ns", samples.len(), count("primes"));
    // Five times as many numbers take about nine times as long.
    assert!(count("primes") > 3.0 * count("segfault"), "{report}");
    assert!(shell.run("$G report").contains("cpu-clock"));
}

#[test]
fn a_hardware_counter_counts_the_guests_instructions() {
    let shell = Shell::new();
    if !record_counting(&shell, "hardware counters", "-e instructions:u -c 1000000") {
        return;
    }
    // Each turn of the loop in `count_primes` takes from 5 to 20 instructions.
    let turns = |n: u64| (2..).take_while(|d| d * d <= n && !n.is_multiple_of(*d)).count() as u64;
    let turns: u64 = (2..1_000_000).map(turns).sum();
    let count =
        process(&shell.report(""), "name", "primes")["counts"]["instructions:u"].as_u64().unwrap();
    assert!((5 * turns..20 * turns).contains(&count), "{count} for {turns} turns");
    let samples = shell.script("-e sample --comm primes");
    let sampled: u64 = samples.iter().map(|sample| sample["period"].as_u64().unwrap()).sum();
    assert!(sampled.abs_diff(count) < count / 10, "{sampled} of {count}");
}

/// The value of `register` after each `ret` among `steps`.
fn at_returns(steps: &[Value], register: &str) -> Vec<u64> {
    let returns = steps.iter().filter(|step| step["instruction"] == "ret");
    returns.map(|step| hex(&step["regs"][register])).collect()
}

#[test]
fn a_stepped_program_computes_what_its_source_says() {
    let shell = Shell::new();
    shell.record("-e step:collatz_steps --step-count 1000");
    let steps = shell.script("-e step");
    assert_eq!(steps.len(), 1000);
    for step in &steps {
        assert_eq!(
            [&step["symbol"], &step["name"], &step["source"], &step["mode"]],
            ["collatz_steps", "collatz", "step", "user"]
        );
        assert!(step["precise"] == true && hex(&step["regs"]["rflags"]) & 0x100 == 0, "{step}");
    }
    // OEIS A006577, from n = 1. Timer interrupts and other processes come in between.
    assert_eq!(at_returns(&steps, "rax")[..12], [0, 1, 7, 2, 5, 8, 16, 3, 19, 6, 14, 9]);
    for pair in steps.windows(2).filter(|pair| pair[0]["instruction"] != "ret") {
        assert_eq!(pair[0]["regs"]["rip"], pair[1]["ip"], "an instruction is missing");
    }
}

#[test]
fn a_kernel_function_is_stepped_by_instruction_or_by_block() {
    let shell = Shell::new();
    shell.record("-e step:page_fault --comm segfault");
    let steps = shell.script("-e step");
    // Its stack is paged in, and then it writes to 0xdead0000.
    let reads: Vec<_> = steps
        .iter()
        .filter(|step| step["instruction"].as_str().unwrap().ends_with(", cr2"))
        .collect();
    let register = &reads[0]["instruction"].as_str().unwrap()[4..7];
    assert_eq!(
        reads.iter().map(|step| hex(&step["regs"][register]) >> 12).collect::<Vec<_>>(),
        [0x401ff, 0xdead0]
    );

    let changed = shell.script("-e step --changed");
    assert_eq!(changed.len(), steps.len());
    for (index, step) in changed.iter().enumerate().skip(1) {
        let (now, before) = (&steps[index]["regs"], &steps[index - 1]["regs"]);
        let differing: Vec<_> =
            names(now).into_iter().filter(|name| now[name] != before[name]).collect();
        assert_eq!(names(&step["regs"]), differing);
    }

    shell.record("-e step:page_fault --comm segfault --step-blocks");
    let blocks = shell.script("-e step");
    let is_branch = |step: &&Value| {
        ["j", "call", "ret"]
            .iter()
            .any(|start| step["instruction"].as_str().unwrap().starts_with(start))
    };
    let ips = |steps: &mut dyn Iterator<Item = &Value>| {
        steps.map(|step| hex(&step["ip"])).collect::<Vec<_>>()
    };
    assert_eq!(ips(&mut blocks.iter()), ips(&mut steps.iter().filter(is_branch)));
    assert_eq!(
        blocks.iter().map(|block| block["period"].as_u64().unwrap()).sum::<u64>(),
        steps.len() as u64
    );
}

#[test]
fn stepping_a_process_follows_it_across_its_system_calls() {
    let shell = Shell::new();
    shell.record("-e step --comm ping");
    let steps = shell.script("-e step");
    assert!(steps.iter().all(|step| step["name"] == "ping" && step["symbol"] == "rally_main"));
    // It yields 100 times, and exits.
    assert_eq!(steps.iter().filter(|step| step["instruction"] == "int3").count(), 101);
    assert_eq!(process(&shell.report(""), "name", "ping")["exit_code"], 0);
}
