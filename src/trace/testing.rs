//! Builds events for unit tests.

use super::*;
use crate::x86::{Reg, RegValues};

/// A small seeded generator (SplitMix64).
pub struct Random(pub u64);

impl Random {
    #[allow(
        clippy::should_implement_trait,
        reason = "it never ends, so an Option would only be in the way"
    )]
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    /// Overwrites `count` of the bytes, each with a random value.
    pub fn damage(&mut self, bytes: &mut [u8], count: u64) {
        for _ in 0..count {
            let at = self.below(bytes.len());
            bytes[at] = self.next() as u8;
        }
    }

    /// The same, but mostly with 0 or 0xff.
    pub fn damage_with_extremes(&mut self, bytes: &mut [u8], count: u64) {
        for _ in 0..count {
            let at = self.below(bytes.len());
            bytes[at] = [0, 0xff, self.next() as u8][self.below(3)];
        }
    }
}

/// An event from a probe on vCPU 0, with no task.
pub fn event(time_ns: u64, kind: Kind) -> Event {
    Event { time_ns, source: Source::Probe, kind, ..block::blank() }
}

/// The same, in the task with this id.
pub fn task_event(time_ns: u64, task: u32, kind: Kind) -> Event {
    Event { task: Some(TaskId(task)), ..event(time_ns, kind) }
}

pub fn switch(prev: u32, next: u32, time_ns: u64) -> Event {
    let switch = Switch { prev: Some(TaskId(prev)), prev_runnable: None, waited_ns: None };
    task_event(time_ns, next, Kind::Switch(switch))
}

/// A single-threaded user process whose ids and pid are all `number`.
pub fn task(number: u32, name: &str, root: Option<u64>) -> Task {
    Task {
        id: TaskId(number),
        process: ProcessId(number),
        parent: None,
        pid: number,
        tid: number,
        ppid: None,
        container_pid: None,
        name: Some(name.into()),
        role: TaskRole::User,
        root,
        bits: Some(64),
    }
}

/// A timer sample with the default registers and a period of 1 ms.
pub fn sample(at: Frame, rsp: u64, cr3: u64) -> Sample {
    use Reg::*;
    let mask = [Rsp, Rip, Rflags, Cr0, Cr2, Cr3, Cr4, Efer].into_iter().collect();
    let words = [rsp, at.ip, 0x246, 0x8005_0033, 0x7f12_3456_7000, cr3, 0x35_06f0, 0xd01].into();
    let regs = RegValues { mask, words };
    let trigger = Trigger::Timer;
    Sample { trigger, period: 1_000_000, precise: false, bits: 64, at, regs, detail: None }
}

/// A trace file that holds `events`, in chunks of `each`.
pub fn file(header: &Header, events: &[Event], each: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, header).unwrap();
    for chunk in events.chunks(each) {
        for event in chunk {
            writer.write(event).unwrap();
        }
        writer.flush().unwrap();
    }
    bytes
}

/// `count` events of many kinds with extreme values, in no sensible order.
pub fn random_events(seed: u64, count: usize) -> Vec<Event> {
    let mut random = Random(seed);
    (0..count).map(|_| random_event(&mut random)).collect()
}

fn random_event(random: &mut Random) -> Event {
    let mut number = || match random.below(4) {
        0 => random.next() % 4,
        1 => u64::MAX - random.next() % 4,
        _ => random.next() >> random.below(64),
    };
    let [a, b, c, d, e, f, g, h] = std::array::from_fn(|_| number());
    let id = |value: u64| (value % 6) as u32;
    let text = GuestText::from(&a.to_le_bytes().repeat(b as usize % 40));
    let frame = Frame { ip: a, symbol: (b % 3 > 0).then_some(SymbolId(id(c))), user: d % 2 == 0 };
    let copied = Copied {
        memory: vec![(d, text.as_bytes().to_vec())],
        files: vec![(c as i32, text.clone())],
        summary: Some(b),
    };
    let notice = |notice| Kind::Notice(Box::new(notice));
    let kind = match random.below(24) {
        0 | 1 => {
            let mut task = task(id(a), "", (b % 3 > 0).then_some(c % 4 * 4096));
            task.process = ProcessId(id(b));
            task.parent = Some(ProcessId(id(c)));
            task.name = Some(text);
            Kind::Task(Box::new(task))
        }
        2 | 3 => Kind::Switch(Switch {
            prev: Some(TaskId(id(a))),
            prev_runnable: Some(b % 2 == 0),
            waited_ns: (c % 2 == 0).then_some(d),
        }),
        4 => Kind::Cr3 { prev: Some(a) },
        5 => Kind::SpaceFreed { root: a % 4 * 4096 },
        6 => Kind::Fork { child: TaskId(id(a)) },
        7 => Kind::Exec(Box::new(Exec { path: Some(text.clone()), argv: Some(vec![text; 3]) })),
        8 => Kind::Exit(ExitStatus::Code(a as i32)),
        9 => {
            let register = [Changed::Control(Reg::Cr4), Changed::Msr(a as u32)][d as usize % 2];
            Kind::Register(Box::new(RegisterChange { register, old: b, new: c, by: Some(frame) }))
        }
        10 => Kind::SyscallEnter(Box::new(SyscallEnter {
            abi: [Abi::X86_64, Abi::I386][a as usize % 2],
            number: if c % 4 == 0 { b as u32 } else { b as u32 % 450 },
            args: vec![c, d],
            strings: vec![(a as u8, text)],
            copied,
        })),
        11 => Kind::SyscallExit(SyscallExit {
            ret: a as i64,
            strings: vec![(1, text)],
            late: (b % 2 == 0).then(|| copied.clone().into()),
            copied: Some(copied.into()),
        }),
        12 if a % 2 == 0 => Kind::Signal(Box::new(Signal {
            number: b as u8,
            info: text.as_bytes().to_vec(),
            stops: c % 2 == 0,
        })),
        12 => Kind::Fault { address: a, error_code: b as u32, ip: c },
        13 => Kind::Lost { count: a, reason: "full".into() },
        14 => Kind::Console(text.as_bytes().to_vec()),
        15 => notice(Notice::Fact { name: "kernel".into(), value: text }),
        16 => notice([Notice::Exact, Notice::Booted][a as usize % 2].clone()),
        18 => {
            let extension = [Extension::Vmx, Extension::Svm][a as usize % 2];
            let cause = ExitCause { extension, code: b as u32, probe: c % 2 == 0 };
            let duration_ns = (c % 3 > 0).then_some(d);
            Kind::VmExit(Box::new(VmExit { cause, at: frame, duration_ns, port: Some(a as u16) }))
        }
        19 if a % 2 == 0 => Kind::SwitchCounts(vec![(TaskId(id(b)), c); 2]),
        19 => Kind::Gone,
        20 => Kind::Wakeup { target: TaskId(id(a)), in_interrupt: Some(b % 2 == 0) },
        21 => {
            let detail = SampleDetail { stack: vec![frame; 3], ..SampleDetail::default() };
            Kind::Sleep(Box::new(Sleep { state: a as u8, at: Some(frame), detail }))
        }
        choice => {
            let mut sample = sample(frame, b, c);
            if choice == 17 {
                sample.trigger = Trigger::Event(a as u16);
                sample.period = d;
                sample.regs = RegValues::collect(Reg::ALL[..30].iter().copied().collect(), |reg| {
                    Some(a ^ reg as u64)
                });
                let (user_regs, stack) = (Some(sample.regs.clone()), vec![frame; 20]);
                let fields = vec![(text.clone(), FieldValue::Text(text))];
                let returned = Some(Returned { value: Some(b as i64), duration_ns: c });
                let detail = SampleDetail { user_regs, stack, fields, returned, ..<_>::default() };
                sample.detail = Some(Box::new(detail));
            }
            Kind::Sample(sample)
        }
    };
    Event {
        time_ns: e,
        vcpu: [0, 1, 64, u16::MAX][f as usize % 4],
        source: [Source::Probe, Source::Sample, Source::Pt][g as usize % 3],
        mechanism: [None, Some(Mechanism::Patch), Some(Mechanism::Inline)][h as usize % 3],
        task: (g % 5 > 0).then_some(TaskId(id(g))),
        cr3: (h % 5 > 0).then_some([h, h % 4 * 4096][f as usize % 2]),
        tracer_ns: f,
        kind,
    }
}
