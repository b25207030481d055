//! The flight recorder: the newest events in a fixed amount of memory. What the overwritten events
//! said about tasks and symbols is kept aside, so that the rest still have their names.

use super::{
    Event, Kind, Notice, Source, SymbolId, TaskId, TaskRole, Writer, block, history::History,
};
use crate::util::push_bounded;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};

/// The reason of the `lost` event with which a wrapped ring begins. Stored traces hold it.
pub const OVERWRITTEN: &str = "overwritten in the ring";

/// The ring is overwritten in at least this many steps.
const MIN_BLOCKS: usize = 16;
const MAX_BLOCK_BYTES: usize = 64 << 10;
/// A task is still named in a few events after its exit.
const EXITED_KEPT: usize = 1024;
/// 64 MiB of them.
const PAGES_KEPT: usize = 16 * 1024;
const NOTICES_KEPT: usize = 256;

pub struct Ring {
    capacity: usize,
    /// Encoded, oldest first.
    blocks: VecDeque<Vec<u8>>,
    bytes: usize,
    open: Vec<u8>,
    history: History,
    overwritten: Overwritten,
}

/// The events that describe one thread.
struct Thread {
    task: Event,
    exec: Option<Event>,
    exit: Option<Event>,
}

/// What later events need from those that were overwritten.
#[derive(Default)]
struct Overwritten {
    count: u64,
    until_ns: u64,
    threads: BTreeMap<TaskId, Thread>,
    /// Without exit events, a thread is known to be gone when its tid comes back.
    by_tid: FxHashMap<u32, TaskId>,
    exited: VecDeque<TaskId>,
    symbols: Vec<Event>,
    /// Each new process has its functions at other addresses, so only the newest of these stay.
    file_symbols: VecDeque<Event>,
    notices: Vec<Event>,
    /// By root and vCPU.
    mappings: BTreeMap<(u64, u16), Event>,
    /// The pages that Intel PT is decoded with, by root and address.
    code: BTreeMap<(Option<u64>, u64), Event>,
}

impl Ring {
    pub fn new(capacity: usize) -> Self {
        let (blocks, open, history, overwritten) = Default::default();
        Self { capacity, blocks, bytes: 0, open, history, overwritten }
    }

    pub fn push(&mut self, event: &Event) {
        block::encode(event, &mut self.history, &mut self.open);
        let block_bytes = (self.capacity / MIN_BLOCKS).min(MAX_BLOCK_BYTES);
        if self.open.len() < block_bytes {
            return;
        }
        self.bytes += self.open.len();
        self.blocks.push_back(self.open.clone());
        self.open.clear();
        self.history = History::default();
        // The newest block stays, even if one event has made it larger than the ring.
        while self.bytes + block_bytes > self.capacity && self.blocks.len() > 1 {
            let Some(oldest) = self.blocks.pop_front() else { break };
            self.bytes -= oldest.len();
            for event in decoded(&oldest) {
                self.overwritten.absorb(event);
            }
        }
    }

    fn events(&self) -> impl Iterator<Item = Event> {
        self.blocks.iter().chain([&self.open]).flat_map(|block| decoded(block))
    }

    /// Writes the record as it stands, as a trace that has an end.
    pub fn save<W: Write>(&self, writer: &mut Writer<W>) -> io::Result<()> {
        let mut named = FxHashSet::default();
        for event in self.events() {
            named.extend(event.task);
            match event.kind {
                Kind::Switch(switch) => named.extend(switch.prev),
                Kind::SwitchCounts(counts) => named.extend(counts.iter().map(|(task, _)| *task)),
                Kind::Wakeup { target, .. } => named.extend([target]),
                _ => {}
            }
        }
        let mut time_ns = self.overwritten.until_ns;
        for event in self.overwritten.prologue(&named) {
            writer.write(&Event { time_ns, tracer_ns: 0, ..event })?;
        }
        for event in self.events().filter(|event| event.kind != Kind::End) {
            time_ns = event.time_ns;
            writer.write(&event)?;
        }
        writer.write(&Event { time_ns, ..block::blank() })
    }
}

fn decoded(block: &[u8]) -> impl Iterator<Item = Event> + use<> {
    block::decode_block(block).expect("the ring encoded this block").into_iter()
}

impl Overwritten {
    fn absorb(&mut self, event: Event) {
        self.until_ns = event.time_ns;
        match &event.kind {
            Kind::Task(task) => {
                let id = task.id;
                let before =
                    (task.role != TaskRole::Idle).then(|| self.by_tid.insert(task.tid, id));
                if let Some(gone) = before.flatten().filter(|&before| before != id) {
                    self.retire(gone);
                }
                let (exec, exit) = self.threads.remove(&id).map(|old| (old.exec, old.exit)).unzip();
                let (exec, exit) = (exec.flatten(), exit.flatten());
                self.threads.insert(id, Thread { task: event, exec, exit });
            }
            Kind::Symbol(symbol) if symbol.id.0 >= SymbolId::FIRST_FROM_FILES => {
                push_bounded(&mut self.file_symbols, event, SymbolId::FROM_FILES_IN_USE);
            }
            Kind::Symbol(_) => self.symbols.push(event),
            Kind::Notice(notice) if **notice == Notice::KernelEnded => {
                self.threads.clear();
                self.mappings.clear();
                self.notices.retain(|old| old.kind != Kind::Notice(Notice::Booted.into()));
            }
            Kind::Notice(notice) => {
                let replaced = |old: &Event| match (&old.kind, &**notice) {
                    (Kind::Notice(old), Notice::Fact { name, .. }) => {
                        matches!(&**old, Notice::Fact { name: old, .. } if old == name)
                    }
                    (old, _) => *old == event.kind,
                };
                self.notices.retain(|old| !replaced(old));
                if self.notices.len() < NOTICES_KEPT {
                    self.notices.push(event);
                }
            }
            Kind::Code(page) => {
                self.code.insert((page.root, page.address), event);
                if self.code.len() > PAGES_KEPT {
                    let oldest = self.code.iter().min_by_key(|(_, event)| event.time_ns);
                    let oldest = oldest.map(|(key, _)| *key).unwrap_or_default();
                    self.code.remove(&oldest);
                }
            }
            Kind::Mappings(_) => {
                self.mappings.extend(event.cr3.map(|root| ((root, event.vcpu), event)));
            }
            &Kind::SpaceFreed { root } => self.mappings.retain(|(of, _), _| *of != root),
            Kind::Lost { count, .. } => self.count = self.count.saturating_add(*count),
            kind => {
                self.count += 1;
                let Some(id) = event.task else { return };
                match (kind, self.threads.get_mut(&id)) {
                    (Kind::Exec(_), Some(thread)) => thread.exec = Some(event),
                    (Kind::Exit(_) | Kind::Gone, Some(thread)) => {
                        thread.exit = Some(event);
                        self.retire(id);
                    }
                    _ => {}
                }
            }
        }
    }

    fn retire(&mut self, id: TaskId) {
        let oldest = push_bounded(&mut self.exited, id, EXITED_KEPT);
        if let Some(Kind::Task(task)) =
            oldest.and_then(|id| self.threads.remove(&id)).map(|t| t.task.kind)
            && self.by_tid.get(&task.tid) == Some(&task.id)
        {
            self.by_tid.remove(&task.tid);
        }
    }

    /// The events that take the place of the overwritten ones. `named` are the tasks that the
    /// remaining events refer to.
    fn prologue(&self, named: &FxHashSet<TaskId>) -> impl Iterator<Item = Event> {
        let gone: FxHashSet<_> = self.exited.iter().filter(|id| !named.contains(id)).collect();
        let threads = self.threads.iter().filter(move |(id, _)| !gone.contains(id));
        let threads = threads.flat_map(|(_, thread)| {
            let described = Event { task: None, cr3: None, ..thread.task.clone() };
            let rest = thread.exec.iter().chain(&thread.exit);
            // With this source they only describe the task: their times are gone.
            let recalled = |event: &Event| Event {
                source: Source::Vmm,
                mechanism: None,
                cr3: None,
                ..event.clone()
            };
            [described].into_iter().chain(rest.map(recalled))
        });
        let lost = Kind::Lost { count: self.count, reason: OVERWRITTEN.into() };
        let lost = Event { source: Source::Vmm, kind: lost, ..block::blank() };
        let fixed = self.notices.iter().chain(&self.symbols).chain(&self.file_symbols);
        let fixed = fixed.chain(self.mappings.values()).chain(self.code.values());
        fixed.cloned().chain(threads).chain((self.count > 0).then_some(lost))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::testing::{switch, task, task_event};
    use crate::trace::{ExitStatus, Header, Reader, Symbol};

    fn describe(id: u32) -> Event {
        task_event(id.into(), id, Kind::Task(task(id, &format!("task{id}"), None).into()))
    }

    #[test]
    fn names_survive_the_wrap_and_every_event_is_kept_or_counted() {
        const CHILDREN: u32 = 20_000;
        let (name, object) = ("early".into(), "[kernel]".into());
        let symbol = Symbol {
            id: SymbolId(0),
            name,
            object,
            start: 1,
            file: None,
            line: None,
            offset: None,
        };
        let mut ring = Ring::new(8 << 10);
        ring.push(&describe(0));
        ring.push(&task_event(0, 0, Kind::Symbol(Box::new(symbol.clone()))));
        for child in 1..=CHILDREN {
            ring.push(&describe(child));
            ring.push(&task_event(child.into(), child, Kind::Exit(ExitStatus::Code(0))));
            ring.push(&switch(child, 0, child.into()));
            assert!(ring.bytes + ring.open.len() <= 8 << 10);
            let Overwritten { threads, by_tid, .. } = &ring.overwritten;
            assert!(threads.len().max(by_tid.len()) <= EXITED_KEPT + 2);
        }
        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file, &Header::default()).unwrap();
        ring.save(&mut writer).unwrap();
        writer.flush().unwrap();
        drop(writer);

        let mut reader = Reader::new(io::Cursor::new(file)).unwrap();
        let (mut described, mut lost, mut kept, mut symbols) = (Vec::new(), 0, 0, Vec::new());
        while let Some(event) = reader.next_event().unwrap() {
            match &event.kind {
                Kind::Task(task) => described.push(task.id),
                Kind::Symbol(symbol) => symbols.push((**symbol).clone()),
                Kind::Lost { count, .. } => lost = *count,
                Kind::Switch(switch) => assert!(described.contains(&switch.prev.unwrap())),
                _ => {}
            }
            kept += u64::from(lost > 0 && matches!(event.kind, Kind::Switch(_) | Kind::Exit(_)));
        }
        assert!(!reader.truncated());
        assert_eq!((described[0], described.last()), (TaskId(0), Some(&TaskId(CHILDREN))));
        assert_eq!((symbols, lost + kept), (vec![symbol], 2 * u64::from(CHILDREN)));
        assert!((100..1000).contains(&kept), "{kept}");
    }
}
