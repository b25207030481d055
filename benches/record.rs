//! What recording costs: the start, a sample, memory, and a switch. A switch is compared with a bare
//! exit in a two-task kernel and with gdb in Linux, where our handler's own time is also given.

pub mod common;
#[path = "../tests/common/mod.rs"]
pub mod tools;

use common::{Figure, skip, wall_seconds};
use guestscope::internals::bare_exit_loop;
use serde_json::Value;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tools::{Scratch, TIMEOUT, host_check, list, process, stock_kernel};

const ROUNDS: u32 = 200_000;

/// Two tasks that do nothing but switch. `site` is the instruction that a probe replaces.
fn switching(site: &str) -> String {
    format!(
        "mov ${ROUNDS}, %ebx; mov $tasks, %edi
        1: xor $32, %edi; call switch_to; dec %ebx; jnz 1b
        xor %eax, %eax; out %al, $0xf4
        .type switch_to, @function; switch_to: {site}; mov %rdi, current; ret; .size switch_to, . - switch_to
        .data; .balign 64; tasks: .long 1; .ascii \"one\"; .balign 32; .long 2; .ascii \"two\"; .balign 32
        current: .quad tasks"
    )
}

const PROFILE: &str = "version = 1
[task]
current = 'current'
pid = { offset = 0 }
name = { offset = 4 }
[probes]
switch = { function = 'switch_to', task = 'rdi' }";

/// The trace takes its name once the vCPU has been let go.
fn start(scratch: &Scratch) {
    let figure = Figure::repeat("ms", 21, || {
        let _ = std::fs::remove_file(scratch.path("guestscope.data"));
        let start = Instant::now();
        let mut child = scratch
            .command(&["record", TIMEOUT])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while !scratch.path("guestscope.data").exists() && start.elapsed().as_secs() < 10 {
            std::thread::sleep(Duration::from_micros(50));
        }
        let took = start.elapsed().as_secs_f64() * 1e3;
        assert!(child.wait().unwrap().success());
        took
    });
    figure.show("the demo, from exec to its first instruction");
    Figure::repeat("s", 5, || wall_seconds(|| scratch.run(&["record", TIMEOUT]).expect(0)))
        .show("the demo, recorded and reported");
}

/// Counted by strace, as the difference between a short run and a longer one.
fn sample(scratch: &Scratch) {
    scratch.assemble("spin", "1: jmp 1b");
    let count = |time: &str| {
        let script = "strace -f -e trace=ioctl -e signal=none -o calls \"$0\" record -F 997 --kernel spin --timeout $1; test $? = 124";
        scratch.tool("sh", &["-c", script, env!("CARGO_BIN_EXE_guestscope"), time]);
        let calls = std::fs::read_to_string(scratch.path("calls")).unwrap();
        let exits = calls.matches("KVM_RUN").count() as f64;
        [
            scratch.report()["samples"].as_f64().unwrap(),
            exits,
            calls.matches("ioctl(").count() as f64 - exits,
        ]
    };
    let runs: Vec<_> = (0..3).map(|_| (count("100ms"), count("1100ms"))).collect();
    let per_sample = |index: usize| {
        runs.iter().map(move |(short, long)| (long[index] - short[index]) / (long[0] - short[0]))
    };
    Figure::new("exits", per_sample(1)).show("a sample");
    Figure::new("other ioctls", per_sample(2)).show("a sample");
}

fn switch(scratch: &Scratch) {
    scratch.assemble("probed", &switching("mov %rdi, %rax"));
    scratch.assemble("bare", &switching(".byte 0x2e; out %al, $0xeb"));
    scratch.write("profile.toml", PROFILE);
    let bare = std::fs::read(scratch.path("bare")).unwrap();
    let each = |seconds: f64| seconds * 1e6 / f64::from(ROUNDS);
    let (mut ours, mut bare_exits) = (Vec::new(), Vec::new());
    for _ in 0..7 {
        bare_exits.push(each(bare_exit_loop(&bare, ROUNDS).as_secs_f64()));
        scratch
            .run(&[
                "record",
                TIMEOUT,
                "-F0",
                "--probes=patch",
                "--kernel=probed",
                "--os-profile=profile.toml",
            ])
            .expect(0);
        let report = scratch.report();
        assert_eq!(report["switches"], ROUNDS);
        ours.push(each(report["duration_ns"].as_f64().unwrap() / 1e9));
    }
    Figure::new("us", ours).compare(
        "a switch in a two-task kernel, by patch",
        "a bare port exit",
        &Figure::new("us", bare_exits),
    );
}

/// Guest RAM is left out by giving the guest next to none.
fn memory(scratch: &Scratch, seconds: u64) {
    // The other vCPUs are started into a loop of their own, so that they are sampled too.
    let others = "movw $0xfeeb, 0x40000; mov $0xfee00300, %eax; movl $0xc4500, (%rax); movl $0xc4640, (%rax)";
    scratch.assemble(
        "flood",
        &format!("{others}; {}", switching("mov %rdi, %rax").replace("jnz 1b", "jmp 1b")),
    );
    let timeout = format!("--timeout={seconds}s");
    let mut command = scratch.command(&[
        "record",
        &timeout,
        "--cpus=4",
        "--memory=4M",
        "--kernel=flood",
        "--os-profile=profile.toml",
    ]);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let peak_after = |time: u64| {
        std::thread::sleep(Duration::from_millis(time));
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        Figure::new("MiB", [kib.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0])
    };
    let (early, late) = (peak_after(seconds * 100), peak_after(seconds * 880));
    assert_eq!(child.wait().unwrap().code(), Some(124));
    let report = scratch.report();
    assert_eq!(list(&report["per_vcpu"]).len(), 4);
    assert!(
        report["exact"] == true
            && report["lost"] == 0
            && list(&report["per_vcpu"]).iter().all(|vcpu| vcpu["samples"] != 0)
    );
    late.show(&format!("memory, {} switches in {seconds} s, 4 vCPUs", report["switches"]));
    late.compare("memory at the end", "after a tenth", &early);
}

/// The same kernel and ping-pong. gdb's guest runs right on QEMU's emulator, and ours on KVM inside it.
fn compare_with_gdb(scratch: &Scratch) {
    let cmdline = "console=ttyS0 quiet nokaslr cryptomgr.notests -- pingpong";
    let mut site = 0;
    let ours = Figure::repeat("ms", 3, || {
        let probe = ["-e", "probe:finish_task_switch", "--pid=2"];
        let flags = [
            "record",
            "--probes=patch",
            TIMEOUT,
            "-F0",
            "--host=emulated",
            "--kernel",
            stock_kernel(),
            "--initrd=initrd",
            "--cmdline",
            cmdline,
        ];
        scratch.run(&[&flags[..], &probe].concat()).expect(0);
        site = tools::hex(&scratch.events("probe")[0]["ip"]);
        let switches = scratch.events("switch");
        let times: Vec<_> = switches
            .iter()
            .filter(|switch| switch["name"] == "ping" || switch["name"] == "pong")
            .map(|switch| switch["time_ns"].as_f64().unwrap())
            .collect();
        (times[times.len() - 1] - times[0]) / 1e6 / times.len() as f64
    });
    let qemu = format!(
        "timeout 200 qemu-system-x86_64 -accel tcg -cpu max -m 512 -nodefaults -display none -no-reboot -S -gdb stdio -kernel {} -initrd initrd -append '{cmdline}'",
        stock_kernel()
    );
    let commands = format!(
        "target remote | {qemu}\nhbreak *{site:#x}\nset $n = 0\nwhile $n < 2500\ncontinue\np/x $cr3\nset $n = $n + 1\nif $n % 250 == 0\nshell echo at $(date +%s.%N)\nend\nend\nkill"
    );
    scratch.write("commands", commands);
    let log = scratch.tool("gdb", &["-nx", "-batch", "-x", "commands"]).stdout;
    let times: Vec<f64> =
        log.lines().filter_map(|line| line.strip_prefix("at ")?.parse().ok()).collect();
    // The last thousand switches are the ping-pong's.
    let gdb = Figure::new(
        "ms",
        times.windows(2).rev().take(4).map(|pair| (pair[1] - pair[0]) * 1e3 / 250.0),
    );
    ours.compare("a Linux switch with its CR3, emulated host", "gdb on QEMU", &gdb);
}

/// Five times over: `doctor`'s answer, and the report of a ping-pong on the same KVM.
const DOCTOR_AND_PING_PONG: &str = "for run in 1 2 3 4 5; do
    guestscope doctor --json 2> /dev/null
    guestscope record --host native -F 0 --probes patch --timeout 240s --kernel kernel --initrd initrd \
        --cmdline 'quiet cryptomgr.notests -- pingpong' > log 2>&1 || { cat log; break; }
    guestscope report --json
done";

/// The time in our own code for one switch of a Linux ping-pong, which takes two exits: one for the
/// load of CR3 and one for the switch. A trace's `tracer_ns` is the time that the handlers took by
/// the clock, plus the cost of a bare exit for each. `doctor` measures that cost in the same way on
/// the same KVM, and it is subtracted. Encoding and writing events, on another thread, is left out.
/// Where this machine's KVM cannot run Linux, the handlers are emulated too, and so far slower.
fn linux_switch_handlers(scratch: &Scratch) {
    std::fs::copy(stock_kernel(), scratch.path("kernel")).unwrap();
    let (host, output) = if host_check("linux")["works"] == true {
        let script = format!("PATH=${{0%/*}}:$PATH; {DOCTOR_AND_PING_PONG}");
        ("native", scratch.tool("sh", &["-c", &script, env!("CARGO_BIN_EXE_guestscope")]).stdout)
    } else {
        let files = "[[file]]\npath = 'kernel'\nfrom = 'kernel'\n[[file]]\npath = 'initrd'\nfrom = 'initrd'";
        ("emulated", scratch.run_in_qemu(files, DOCTOR_AND_PING_PONG))
    };
    let answers = serde_json::Deserializer::from_str(&output).into_iter();
    let answers: Vec<Value> = answers.collect::<Result<_, _>>().expect(&output);

    let (mut totals, mut exits, mut handlers) = (Vec::new(), Vec::new(), Vec::new());
    for [doctor, report] in answers.as_chunks().0 {
        let patch = list(&doctor["host"]).iter().find(|check| check["name"] == "patch").unwrap();
        let exit = patch["detail"].as_str().unwrap().strip_suffix(" us an exit").unwrap();
        let two_exits_us = 2.0 * exit.parse::<f64>().unwrap();
        let tasks = ["ping", "pong"].map(|name| process(report, "name", name));
        let sum = |key: &str| tasks.iter().map(|task| task[key].as_f64().unwrap()).sum::<f64>();
        let total_us = sum("tracer_ns") / 1e3 / sum("switches");
        totals.push(total_us);
        exits.push(two_exits_us);
        handlers.push(total_us - two_exits_us);
    }
    Figure::new("us", totals).show(&format!("a Linux switch, {host}: tracer time"));
    Figure::new("us", handlers).compare(
        "  of which in our handlers",
        "in two bare exits",
        &Figure::new("us", exits),
    );
}

fn main() {
    let scratch = Scratch::default();
    if host_check("patch")["works"] == true {
        start(&scratch);
        sample(&scratch);
        switch(&scratch);
        let seconds =
            std::env::var("GUESTSCOPE_BENCH_SECONDS").map_or(600, |text| text.parse().unwrap());
        memory(&scratch, seconds);
    } else {
        skip("recording on this machine's KVM", host_check("patch")["detail"].as_str().unwrap());
    }
    scratch.compile("workload.c", "init", &["-static", "-pthread"]);
    scratch.tool("sh", &["-c", "echo init | cpio -o -H newc > initrd"]);
    compare_with_gdb(&scratch);
    linux_switch_handlers(&scratch);
}
