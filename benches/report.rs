//! How fast traces are read: `report` on 10 and 100 million events, `report` and `script` beside
//! perf's on the same samples, and the page in Chromium. The traces are made up: 4 vCPUs, 200
//! processes, 4,000 functions, and half of the events samples with the default registers.

#[path = "../tests/view/browser.rs"]
pub mod browser;
pub mod common;

use common::{Figure, skip, wall_seconds};
use guestscope::internals::{Reg, RegValues, trace::*};
use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
};

const GUESTSCOPE: &str = env!("CARGO_BIN_EXE_guestscope");
const VCPUS: u16 = 4;
const PROCESSES: u32 = 200;
const FUNCTIONS: u32 = 4000;

fn root(process: u32) -> u64 {
    0x100_0000 + u64::from(process) * 0x5000
}

fn function_start(function: u32) -> u64 {
    let base = if function.is_multiple_of(2) { 0xffff_ffff_8100_0000 } else { 0x5555_5555_0000 };
    base + u64::from(function) * 256
}

fn descriptions() -> impl Iterator<Item = Kind> {
    let tasks = (0..PROCESSES).map(|number| Task {
        id: TaskId(number),
        process: ProcessId(number),
        parent: None,
        pid: number + 100,
        tid: number + 100,
        ppid: Some(1),
        container_pid: None,
        name: Some((&format!("worker-{number}")).into()),
        role: TaskRole::User,
        root: Some(root(number)),
        bits: Some(64),
    });
    let symbols = (0..FUNCTIONS).map(|number| Symbol {
        id: SymbolId(number),
        name: (&format!("function_{number}")).into(),
        object: if number.is_multiple_of(2) { "[kernel]" } else { "/bin/worker" }.into(),
        start: function_start(number),
        file: None,
        line: None,
        offset: None,
    });
    let tasks = tasks.map(|task| Kind::Task(Box::new(task)));
    let symbols = symbols.map(|symbol| Kind::Symbol(Box::new(symbol)));
    tasks.chain(symbols).chain([Kind::Notice(Box::new(Notice::Exact))])
}

fn sample(random: u64, process: u32) -> Sample {
    use Reg::*;
    // Each process has 64 functions of its own, and is in the low ones more often.
    let function = (process * 19 + (random & random >> 6 & 63) as u32) % FUNCTIONS;
    let ip = function_start(function) + (random >> 12 & 255);
    let user = !function.is_multiple_of(2);
    let rsp = if user { 0x7ffc_0000_0000 } else { 0xffff_c900_0000_0000 } + (random >> 20 & 0x3f8);
    let mask = [Rsp, Rip, Rflags, Cr0, Cr2, Cr3, Cr4, Efer].into_iter().collect();
    let flags = 0x202 | random >> 30 & 0x44;
    let words = [rsp, ip, flags, 0x8005_0033, 0x7f00_0000_1000, root(process), 0x35_06f0, 0xd01];
    Sample {
        trigger: Trigger::Timer,
        period: 1_000_000,
        precise: false,
        bits: 64,
        at: Frame { ip, symbol: Some(SymbolId(function)), user },
        regs: RegValues { mask, words: words.into() },
        detail: None,
    }
}

/// Writes a trace of about `count` events, and gives the number of its samples.
fn make_trace(path: &Path, count: u64) -> u64 {
    let header = Header { vcpus: VCPUS, sample_hz: 1000, ..Header::default() };
    let mut writer = Writer::new(File::create(path).unwrap(), &header).unwrap();
    let plain = Event::of_vmm;
    descriptions().for_each(|kind| writer.write(&plain(0, kind)).unwrap());
    let mut running: Vec<u32> = (0..VCPUS.into()).collect();
    let (mut time_ns, mut random, mut written, mut samples) = (0, 1u64, 0, 0);
    while written < count {
        random ^= random << 13;
        random ^= random >> 7;
        random ^= random << 17;
        time_ns += 100_000 + (random >> 48);
        let vcpu = (random >> 40) as u16 % VCPUS;
        let prev = running[usize::from(vcpu)];
        let mut emit = |process, source, tracer_ns, kind| {
            let (task, cr3) = (Some(TaskId(process)), Some(root(process)));
            writer
                .write(&Event { vcpu, source, task, cr3, tracer_ns, ..plain(time_ns, kind) })
                .unwrap();
            written += 1;
        };
        let tracer_ns = 4000 + (random >> 33 & 1023);
        if (random >> 43).is_multiple_of(3) {
            let next = (random as u32 >> 8) % (PROCESSES / 4) * 4 + u32::from(vcpu);
            let switch =
                Switch { prev: Some(TaskId(prev)), prev_runnable: Some(true), waited_ns: None };
            emit(next, Source::Probe, tracer_ns, Kind::Switch(switch));
            emit(next, Source::Probe, 0, Kind::Cr3 { prev: Some(root(prev)) });
            running[usize::from(vcpu)] = next;
        } else {
            emit(prev, Source::Sample, tracer_ns, Kind::Sample(sample(random, prev)));
            samples += 1;
        }
    }
    writer.write(&plain(time_ns, Kind::End)).unwrap();
    writer.flush().unwrap();
    samples
}

/// Runs a command in `dir`, and gives its CPU seconds and its peak memory in MiB.
#[allow(unsafe_code)]
#[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
fn cost(dir: &Path, program: &str, args: &str) -> (f64, f64) {
    let mut command = Command::new(program);
    command.args(args.split(' ')).current_dir(dir).stdout(Stdio::null()).stderr(Stdio::null());
    let child = command.spawn().unwrap();
    let mut status = 0;
    // SAFETY: zeros are a valid rusage, and both pointers are to locals that outlive the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0);
        usage
    };
    assert_eq!(status, 0, "{program} {args} failed");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 * 1e-6;
    (seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss as f64 / 1024.0)
}

fn scaling(dir: &Path) {
    make_trace(&dir.join("guestscope.data"), 10_000_000);
    make_trace(&dir.join("long"), 100_000_000);
    let rate = |args| 10.0 / cost(dir, GUESTSCOPE, args).0;
    Figure::repeat("M events/s", 3, || rate("report --sort symbol")).show("report --sort symbol");
    // By turns and for equally long, so that a change in the machine's speed meets both alike.
    let (mut short, mut long, mut memory) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..3 {
        short.push((0..10).map(|_| cost(dir, GUESTSCOPE, "report").0).sum::<f64>() / 10.0);
        let (seconds, peak) = cost(dir, GUESTSCOPE, "report -i long");
        long.push(seconds);
        memory.push(peak);
    }
    let rates = Figure::new("M events/s", long.iter().map(|seconds| 100.0 / seconds));
    rates.show("report, 100 million events");
    Figure::new("MiB", memory).show("report, its peak memory");
    let short = Figure::new("s", short);
    Figure::new("s", long).compare("report, ten times the events", "10 million", &short);
}

fn compare_with_perf(dir: &Path) {
    if Command::new("perf").arg("--version").output().is_err() {
        return skip("report and script beside perf's", "perf is not installed");
    }
    let samples = make_trace(&dir.join("guestscope.data"), 2_000_000) as f64 / 1e6;
    cost(dir, GUESTSCOPE, "export --format perf -o perf.data");
    let rate = |program, args: &str| {
        Figure::repeat("M samples/s", 3, || samples / cost(dir, program, args).0)
    };
    let pairs = [
        ("report --sort symbol", "report --stdio --sort comm,sym"),
        ("script -e sample", "script"),
    ];
    for (ours, perfs) in pairs {
        let peer = rate("perf", &format!("{perfs} -i perf.data --kallsyms perf.data.kallsyms"));
        rate(GUESTSCOPE, ours).compare(ours, "perf", &peer);
    }
}

fn page(dir: &Path) {
    let Some(chromium) = browser::find() else {
        return skip("the page, a million events", "Chromium is not installed");
    };
    // A quarter of the events are `cr3`, which the page does not hold.
    make_trace(&dir.join("guestscope.data"), 1_340_000);
    let export = || cost(dir, GUESTSCOPE, "export --format html -o page.html").0;
    Figure::repeat("s", 3, export).show("the page, a million events: export");
    let page = dir.join("page.html");
    Figure::new("MB", [page.metadata().unwrap().len() as f64 / 1e6]).show("the page: size");
    let mut opened = None;
    let seconds = wall_seconds(|| opened = Some(browser::Browser::open(&chromium, &page)));
    Figure::new("s", [seconds]).show("the page: start Chromium and load");
    let frames = opened.unwrap().eval(
        "(async () => {
            const frame = () => new Promise(requestAnimationFrame);
            await new Promise((resume) => setTimeout(resume, 2000));
            const times = [];
            for (const key of '+ad+da'.repeat(6) + '-ad-da'.repeat(6)) {
                const start = performance.now();
                dispatchEvent(new KeyboardEvent('keydown', {key}));
                await frame();
                times.push(performance.now() - start);
            }
            return times;
        })()",
    );
    let frames = frames.as_array().unwrap().iter().filter_map(|time| time.as_f64());
    Figure::new("ms", frames).show("the page: a frame of zoom or pan, no GPU");
}

fn main() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let chosen = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let parts = [("scaling", scaling as fn(&Path)), ("perf", compare_with_perf), ("page", page)];
    for (_, part) in parts.iter().filter(|(name, _)| chosen.as_ref().is_none_or(|c| c == name)) {
        part(dir.path());
    }
}
