//! The events that wait to be written, in time order, and the ids that they have given out.

use crate::trace::{
    Event, FieldValue, GuestText, Kind, Notice, ProcessId, SampleDetail, Symbol, SymbolId, TaskId,
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// With this many bytes waiting, the vCPUs wait for the writer. Nothing is dropped.
const BACKLOG_LIMIT: usize = 4 << 20;
/// What a boxed record is taken to weigh, where its size is not worth adding up.
const BOXED_BYTES: usize = 256;
const MAX_SYMBOLS: u32 = 1 << 20;

#[derive(Default)]
pub struct EventQueue {
    events: Vec<Event>,
    waiting_bytes: usize,
    last_ns: u64,
    console: Vec<u8>,
    /// By the function's start.
    symbols: FxHashMap<u64, SymbolId>,
    symbol_count: u32,
    task_count: u32,
    process_count: u32,
}

impl EventQueue {
    /// The time for what happens now. vCPUs read the clock before they take their turn here,
    /// so one that was overtaken is put level with the other.
    pub fn advance(&mut self, clock_ns: u64) -> u64 {
        self.last_ns = self.last_ns.max(clock_ns);
        self.last_ns
    }

    pub fn push(&mut self, event: Event) {
        self.waiting_bytes += size_of::<Event>() + heap_bytes(&event.kind);
        self.events.push(event);
    }

    /// Adds a record that belongs to no task.
    pub fn note(&mut self, kind: Kind) {
        self.push(Event::of_vmm(self.last_ns, kind));
    }

    pub fn notice(&mut self, notice: Notice) {
        self.note(Kind::Notice(Box::new(notice)));
    }

    pub fn fact(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.notice(Notice::Fact { name: name.into(), value: GuestText::from(&value) });
    }

    pub fn console(&mut self, byte: u8) {
        self.console.push(byte);
        if byte == b'\n' || self.console.len() >= 4096 {
            self.flush_console();
        }
    }

    pub fn flush_console(&mut self) {
        if !self.console.is_empty() {
            let bytes = std::mem::take(&mut self.console);
            self.note(Kind::Console(bytes));
        }
    }

    /// Ids are never used again, not even under the next kernel. None once they have run out.
    pub fn new_task_id(&mut self) -> Option<TaskId> {
        self.task_count = self.task_count.checked_add(1)?;
        Some(TaskId(self.task_count - 1))
    }

    /// There are never more processes than tasks.
    pub fn new_process_id(&mut self) -> ProcessId {
        self.process_count += 1;
        ProcessId(self.process_count - 1)
    }

    /// The id of the kernel function at `start`, which is described the first time.
    pub fn symbol(
        &mut self,
        start: u64,
        name: &str,
        object: impl FnOnce() -> GuestText,
    ) -> Option<SymbolId> {
        if let Some(&id) = self.symbols.get(&start) {
            return Some(id);
        }
        let id = SymbolId(Some(self.symbol_count).filter(|&count| count < MAX_SYMBOLS)?);
        self.symbol_count += 1;
        self.symbols.insert(start, id);
        let name = crate::guest::symbols::demangle(name.as_bytes())
            .map_or_else(|| name.into(), |plain| (&plain).into());
        let symbol =
            Symbol { id, name, object: object(), start, file: None, line: None, offset: None };
        self.note(Kind::Symbol(Box::new(symbol)));
        Some(id)
    }

    /// Other code may come to lie in `range`.
    pub fn forget_symbols(&mut self, range: &Range<u64>) {
        self.symbols.retain(|start, _| !range.contains(start));
    }

    pub fn is_backed_up(&self) -> bool {
        self.waiting_bytes > BACKLOG_LIMIT
    }

    pub fn take(&mut self) -> Vec<Event> {
        self.flush_console();
        self.waiting_bytes = 0;
        let room = Vec::with_capacity(self.events.len());
        std::mem::replace(&mut self.events, room)
    }
}

fn detail_bytes(detail: &SampleDetail) -> usize {
    let mut bytes = size_of_val(detail) + size_of_val(&detail.stack[..]);
    for (_, value) in &detail.fields {
        bytes += if let FieldValue::Text(text) = value { 64 + text.as_bytes().len() } else { 64 };
    }
    bytes + detail.stack_copy.as_ref().map_or(0, |copy| copy.bytes.len())
}

fn heap_bytes(kind: &Kind) -> usize {
    let texts = |strings: &[(u8, GuestText)]| {
        strings.iter().map(|(_, text)| text.as_bytes().len()).sum::<usize>()
    };
    match kind {
        Kind::Switch(_) | Kind::Cr3 { .. } | Kind::Fault { .. } => 0,
        Kind::Sample(sample) => {
            sample.detail.as_deref().map_or(0, detail_bytes) + size_of_val(&sample.regs.words[..])
        }
        Kind::Sleep(sleep) => detail_bytes(&sleep.detail),
        Kind::SyscallEnter(call) => BOXED_BYTES + texts(&call.strings) + call.copied.heap_bytes(),
        Kind::SyscallExit(exit) => {
            let copies = exit.copied.iter().chain(&exit.late);
            texts(&exit.strings) + copies.map(|copied| copied.heap_bytes()).sum::<usize>()
        }
        Kind::Exec(exec) => {
            exec.argv.iter().flatten().map(|argument| 32 + argument.as_bytes().len()).sum()
        }
        Kind::Crash(crash) => BOXED_BYTES + size_of_val(&crash.stack[..]),
        Kind::Console(bytes) => bytes.len(),
        Kind::Rings(contents) => contents.rings.iter().map(|ring| ring.bytes.len()).sum(),
        Kind::Pt(data) => data.bytes.len(),
        Kind::Code(page) => page.bytes.len() + size_of_val(&page.sites[..]),
        Kind::Mappings(mappings) => mappings.len() * BOXED_BYTES,
        Kind::GuestFile(file) => file.bytes.len(),
        _ => BOXED_BYTES,
    }
}
