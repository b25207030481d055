//! What inline probes cost a Linux guest by its own clock, beside patches, its ftrace and its strace.
//! All take turns in one boot, and each run is compared with the untraced runs before and after it.

pub mod common;
#[path = "../tests/common/mod.rs"]
pub mod tools;

use common::Figure;
use tools::Scratch;
use tools::guest_shell::GuestShell;

const TURNS: usize = 21;
const COMPILE_TURNS: usize = 7;
const TRACING: &str = "/sys/kernel/tracing";
/// The guest's own events for a switch, a load of CR3 and a task's life, and for system calls.
const DEFAULT_EVENTS: &str = "sched:sched_switch tlb:tlb_flush sched:sched_process_fork \
    sched:sched_process_exec sched:sched_process_exit";
const CALL_EVENTS: &str = "raw_syscalls:sys_enter raw_syscalls:sys_exit";

struct Case {
    name: &'static str,
    work: &'static str,
    /// Enough to fill the rings many times. The slow tracers do a twentieth.
    rounds: usize,
    flags: &'static [&'static str],
    has_calls: bool,
}

const CASES: [Case; 3] = [
    Case {
        name: "getppid, -e syscall",
        work: "getppid",
        rounds: 20_000,
        flags: &["-e", "syscall"],
        has_calls: true,
    },
    Case {
        name: "A pipe round trip, default events",
        work: "pipe",
        rounds: 1000,
        flags: &[],
        has_calls: false,
    },
    Case {
        name: "A pipe round trip, with its calls",
        work: "pipe",
        rounds: 1000,
        flags: &["-e", "syscall", "--syscall-bytes=0"],
        has_calls: true,
    },
];

fn micros(output: String) -> f64 {
    output.trim().parse::<f64>().unwrap_or_else(|_| panic!("{output}")) / 1e3
}

fn added_cost(shell: &mut GuestShell, case: &Case) {
    let [long, short] =
        [case.rounds, case.rounds / 20].map(|n| format!("/tmp/events {} {n}", case.work));
    let events = format!("{DEFAULT_EVENTS} {}", if case.has_calls { CALL_EVENTS } else { "" });
    let flags = |probes| [&["--freq=0", probes], case.flags].concat();
    let mut added: [Vec<f64>; 4] = Default::default();
    let mut untraced = vec![micros(shell.run(&long))];
    for _ in 0..TURNS {
        let inline = micros(shell.record(&flags("--probes=inline"), &long));
        assert_eq!(shell.scratch.report()["exact"], true);
        untraced.push(micros(shell.run(&long)));
        let on = format!("echo {events} > {TRACING}/set_event");
        let ftrace = micros(shell.run(&format!("{on}; {long}; echo > {TRACING}/set_event")));
        untraced.push(micros(shell.run(&long)));
        let &[first, second, third] = untraced.last_chunk().unwrap();
        added[0].push(inline - (first + second) / 2.0);
        added[1].push(ftrace - (second + third) / 2.0);
        if added[2].len() < TURNS / 4 {
            added[2].push(micros(shell.record(&flags("--probes=patch"), &short)) - third);
            added[3]
                .push(micros(shell.run(&format!("strace -f -s0 -o /dev/null {short}"))) - third);
        }
    }
    let [inline, ftrace, patch, strace] = added.map(|values| Figure::new("us", values));
    Figure::new("us", untraced).show(&format!("{}: untraced", case.name));
    inline.compare("  added by inline probes", "the guest's ftrace", &ftrace);
    inline.compare("", "patches", &patch);
    if case.has_calls {
        inline.compare("", "the guest's strace", &strace);
    }
}

/// Two vCPUs compile the same small file, two at a time.
fn parallel_compile() {
    let scratch = Scratch::default();
    scratch.write("events.c", include_str!("guests/events.c"));
    let mut shell =
        GuestShell::start(scratch, &["--host-root", "--cpus=2", "--copy=events.c:/tmp/events.c"]);
    let compile = "start=$(date +%s%N); printf '%s\\n' 1 2 | \
        xargs -P2 -I{} cc -O1 -c /tmp/events.c -o /tmp/{}.o && echo $(($(date +%s%N) - start))";
    shell.run(compile);
    let mut before = micros(shell.run(compile));
    let mut slowdowns: [Vec<f64>; 2] = Default::default();
    for _ in 0..COMPILE_TURNS {
        for (flags, slowdowns) in [&["--freq=0"][..], &[]].into_iter().zip(&mut slowdowns) {
            let traced = micros(shell.record(flags, compile));
            let after = micros(shell.run(compile));
            slowdowns.push(100.0 * (2.0 * traced / (before + after) - 1.0));
            before = after;
        }
    }
    let [events, samples] = slowdowns.map(|values| Figure::new("% slower", values));
    events.show("A parallel compile, default events");
    samples.show("The same with the default samples");
}

fn main() {
    let chosen = |part: &str| std::env::var("GUESTSCOPE_BENCH_PART").map_or(true, |it| it == part);
    if chosen("events") {
        let scratch = Scratch::default();
        scratch.write("events.c", include_str!("guests/events.c"));
        scratch.tool("cc", &["-O2", "-static", "events.c", "-o", "events"]);
        let flags = ["--copy=events:/tmp/events", "--copy=/usr/bin/strace:/bin/strace"];
        let mut shell = GuestShell::start(scratch, &flags);
        shell.run(&format!("[ -e {TRACING}/trace ] || mount -t tracefs none {TRACING}"));
        for case in &CASES {
            added_cost(&mut shell, case);
        }
    }
    if chosen("compile") {
        parallel_compile();
    }
}
