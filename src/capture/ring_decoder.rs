//! Turns the raw records of inline probes into events. It runs on the user's side, where code is
//! never emulated. The guest can write records itself, so each is checked, and all are compared with
//! what samples and exits show.

use super::sample::DEFAULT_REGS;
use crate::guest::syscall::{self, Process};
use crate::probe::inline::layout::{self, Record, RecordKind, UNKNOWN};
use crate::trace::{
    Abi, Event, Frame, GuestText, Kind, Mechanism, Notice, RingContents, Sample, SampleDetail,
    Source, Switch, SymbolId, SyscallExit, TaskId, Trigger, VcpuRecords,
};
use crate::x86::paging::FRAME;
use crate::x86::{Reg, RegValues};
use linux_raw_sys::general::{PIPEFS_MAGIC, SOCKFS_MAGIC};
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use zerocopy::IntoBytes;

/// Without `process` events, no task is seen to end.
const MAX_ROOTS: usize = 1 << 17;
const DAMAGED: &str = "the guest has written to the rings of the inline probes";
const LOST: &str = "their records were damaged, and more may be missing";
const CONTRADICTED: &str = "the records of the inline probes contradict a sample or an exit, so \
    the guest may have forged or removed some";

/// What the events so far say of one vCPU.
#[derive(Default)]
struct VcpuView {
    task: Option<TaskId>,
    root: Option<u64>,
    /// The tracer's time that no event has carried yet.
    tracer_ns: u64,
}

#[derive(Default)]
pub struct RingDecoder {
    vcpus: FxHashMap<u16, VcpuView>,
    /// Those of the tasks that have not ended.
    roots: FxHashMap<TaskId, u64>,
    /// How many of each have been described.
    tasks: u32,
    symbols: u32,
    last_ns: u64,
    has_inline: bool,
    is_inexact: bool,
    has_damage: bool,
}

/// The process of a call that needs none of its memory.
struct Recorded<'a>(&'a Record);

impl Process for Recorded<'_> {
    fn read(&self, _: u64, _: &mut [u8]) -> Option<()> {
        None
    }

    fn string(&self, _: u64, _: usize) -> Option<Vec<u8>> {
        None
    }

    fn file(&self, _: i32) -> Option<GuestText> {
        let kind = match (self.0.values[0] >> 32) as u32 {
            PIPEFS_MAGIC => "pipe",
            SOCKFS_MAGIC => "socket",
            _ => return None,
        };
        Some(GuestText::from(&format!("{kind}:[{}]", self.0.values[1])))
    }
}

/// None for a value that no stub writes.
fn truth(value: u64) -> Option<Option<bool>> {
    match value {
        0 | 1 => Some(Some(value == 1)),
        UNKNOWN => Some(None),
        _ => None,
    }
}

/// None stands for a record that is out of place, or for all the rest once their lengths are lost.
fn records(ring: &VcpuRecords) -> impl Iterator<Item = Option<Record>> {
    let mut position = ring.first;
    let mut rest = &ring.bytes[..];
    std::iter::from_fn(move || {
        let count = rest.get(offset_of!(Record, count))?;
        let length = layout::HEADER_BYTES + 8 * u32::from(*count);
        let mut record = Record::default();
        let (to, from) =
            (record.as_mut_bytes().get_mut(..length as usize), rest.get(..length as usize));
        let Some((to, from)) = to.zip(from) else {
            rest = &[];
            return Some(None);
        };
        to.copy_from_slice(from);
        let is_in_place = record.position == (position >> 3) as u16;
        let next = layout::next_position(position.wrapping_add(length));
        rest = rest.get(next.wrapping_sub(position) as usize..).unwrap_or_default();
        position = next;
        Some(is_in_place.then_some(record))
    })
}

impl RingDecoder {
    /// `events`, with the records of each [`Kind::Rings`] in its place.
    pub fn apply(&mut self, events: Vec<Event>) -> Vec<Event> {
        let mut out = Vec::with_capacity(events.len());
        for event in events {
            match &event.kind {
                Kind::Rings(contents) => self.decode(contents, event.time_ns, &mut out),
                _ => self.push(event, &mut out),
            }
        }
        out
    }

    fn push(&mut self, event: Event, out: &mut Vec<Event>) {
        self.last_ns = event.time_ns;
        self.has_inline |= event.mechanism == Some(Mechanism::Inline);
        // Once a probe is lost, the two are bound to differ.
        if !self.follow(&event) && self.has_inline && !self.is_inexact {
            self.give_up(CONTRADICTED, out);
        }
        out.push(event);
    }

    fn give_up(&mut self, reason: &str, out: &mut Vec<Event>) {
        self.is_inexact = true;
        out.push(Event::of_vmm(self.last_ns, Kind::Notice(Notice::Inexact(reason.into()).into())));
    }

    /// Whether `event` agrees with the switches and changes of CR3 before it. In the kernel, a
    /// sample can fall between such a change and its probe.
    fn follow(&mut self, event: &Event) -> bool {
        fn agree<T: PartialEq>(first: Option<T>, second: Option<T>) -> bool {
            first.is_none() || second.is_none() || first == second
        }
        let vcpu = self.vcpus.entry(event.vcpu).or_default();
        match &event.kind {
            Kind::Switch(switch) => {
                return agree(std::mem::replace(&mut vcpu.task, event.task), switch.prev);
            }
            Kind::Cr3 { .. } => vcpu.root = event.cr3.filter(|_| event.source == Source::Probe),
            Kind::Sample(sample) if sample.at.user => {
                // A task that runs a virtual machine is also seen with that machine's roots.
                let own_root = event.task.and_then(|task| self.roots.get(&task).copied());
                let root = event.cr3.filter(|_| event.cr3 == own_root);
                return agree(vcpu.task, event.task) && agree(vcpu.root, root);
            }
            Kind::Exit(_) => {
                event.task.and_then(|task| self.roots.remove(&task));
                return agree(vcpu.task, event.task);
            }
            Kind::Fork { .. } | Kind::Exec(_) | Kind::SyscallEnter(_) => {
                return agree(vcpu.task, event.task);
            }
            Kind::Task(task) => {
                self.tasks = self.tasks.max(task.id.0.saturating_add(1));
                if let Some(root) = task.root.filter(|_| self.roots.len() < MAX_ROOTS) {
                    self.roots.insert(task.id, root);
                }
            }
            Kind::Symbol(symbol) => self.symbols = self.symbols.max(symbol.id.0.saturating_add(1)),
            Kind::Notice(notice) if **notice == Notice::KernelEnded => self.vcpus.clear(),
            Kind::Notice(notice) => self.is_inexact |= matches!(**notice, Notice::Inexact(_)),
            Kind::End => *self = Self::default(),
            _ => {}
        }
        true
    }

    /// No record is later than `latest_ns`.
    fn decode(&mut self, contents: &RingContents, latest_ns: u64, out: &mut Vec<Event>) {
        let mut events = Vec::new();
        let mut damaged = 0;
        for ring in &contents.rings {
            damaged += u64::from(ring.bad_head);
            let mut age = u64::MAX;
            let mut tracer_ns = ring.tracer_ns + self.vcpus.entry(ring.vcpu).or_default().tracer_ns;
            for record in records(ring) {
                let event =
                    record.and_then(|record| Some((self.event(&record, ring)?, record.tsc)));
                let Some((mut event, tsc)) = event else {
                    damaged += 1;
                    continue;
                };
                if event.kind != (Kind::Cr3 { prev: event.cr3 }) {
                    age = age.min((contents.tsc.wrapping_sub(tsc) as i64).max(0) as u64);
                    event.tracer_ns = std::mem::take(&mut tracer_ns);
                    events.push((age, event));
                }
            }
            self.vcpus.entry(ring.vcpu).or_default().tracer_ns = tracer_ns;
        }
        if damaged > 0 && !std::mem::replace(&mut self.has_damage, true) {
            self.give_up(DAMAGED, out);
        }
        if damaged > 0 {
            let lost = Kind::Lost { count: damaged, reason: LOST.into() };
            out.push(Event::of_vmm(self.last_ns, lost));
        }
        events.sort_by_key(|(age, _)| std::cmp::Reverse(*age));
        for (age, mut event) in events {
            let age_ns = age.saturating_mul(1_000_000) / u64::from(contents.tsc_khz.max(1));
            event.time_ns =
                contents.clock_ns.saturating_sub(age_ns).min(latest_ns).max(self.last_ns);
            self.push(event, out);
        }
    }

    fn task(&self, id: u64) -> Option<TaskId> {
        (id < self.tasks.into()).then_some(TaskId(id as u32))
    }

    /// None for a record that no stub writes.
    fn event(&self, record: &Record, ring: &VcpuRecords) -> Option<Event> {
        let values = &record.values;
        let mut root = record.cr3 & FRAME;
        let kind = match RecordKind::of(record.kind)? {
            RecordKind::Switch => Kind::Switch(Switch {
                prev: Some(self.task(values[0])?),
                prev_runnable: truth(values[1])?,
                waited_ns: values[2].checked_sub(values[3]),
            }),
            RecordKind::Root => {
                Kind::Cr3 { prev: Some(std::mem::replace(&mut root, values[0] & FRAME)) }
            }
            RecordKind::Wakeup => {
                Kind::Wakeup { target: self.task(values[0])?, in_interrupt: truth(values[1])? }
            }
            RecordKind::CallEntry => {
                let (call, registers) =
                    ((Abi::X86_64, values[0] as u32), values[2..].first_chunk()?);
                let (entry, _) = syscall::copy_entry(&Recorded(record), call, registers, 0, 0);
                Kind::SyscallEnter(entry.into())
            }
            RecordKind::CallReturn => Kind::SyscallExit(SyscallExit::plain(values[0] as i64)),
            RecordKind::Fault => {
                Kind::Fault { address: values[0], error_code: values[1] as u32, ip: values[2] }
            }
            RecordKind::Function => Kind::Sample(self.function_hit(record, ring)?),
        };
        Some(Event {
            vcpu: ring.vcpu,
            source: Source::Probe,
            mechanism: Some(Mechanism::Inline),
            task: Some(self.task(record.task.into())?),
            cr3: Some(root),
            ..Event::of_vmm(0, kind)
        })
    }

    fn function_hit(&self, record: &Record, ring: &VcpuRecords) -> Option<Sample> {
        let [args @ .., rsp, rflags, cr2, ip, event, symbol] = record.values;
        let symbol = match symbol {
            UNKNOWN => None,
            id => Some((id < self.symbols.into()).then_some(SymbolId(id as u32))?),
        };
        let value = |reg| match reg {
            Reg::Rsp => Some(rsp),
            Reg::Rip => Some(ip),
            Reg::Rflags => Some(rflags),
            Reg::Cr0 => Some(ring.cr0),
            Reg::Cr2 => Some(cr2),
            Reg::Cr3 => Some(record.cr3),
            Reg::Cr4 => Some(ring.cr4),
            Reg::Efer => Some(ring.efer),
            _ => None,
        };
        Some(Sample {
            trigger: Trigger::Event(event as u16),
            period: 1,
            precise: true,
            bits: Some((event >> 32) as u8).filter(|bits| [32, 64].contains(bits))?,
            at: Frame { ip, symbol, user: false },
            regs: RegValues::collect(DEFAULT_REGS.into_iter().collect(), value),
            detail: Some(SampleDetail { args: args.into(), ..SampleDetail::default() }.into()),
        })
    }
}
