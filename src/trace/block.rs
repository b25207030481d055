//! A block is a run of records that needs nothing outside itself to be decoded. It is the content
//! of a file's chunk, the form in which events leave the emulated host, and the flight recorder's unit.

use super::{
    Event, Kind, Mechanism,
    history::History,
    sample_wire,
    wire::{Decoder, Encoder, Wire},
};

const NEW_VCPU: u8 = 1;
const NEW_TASK: u8 = 2;
const NEW_CR3: u8 = 4;
const TRACER: u8 = 8;
/// A structure with further fields that all kinds share follows. This release writes none.
const MORE: u8 = 16;
/// The three highest bits are an index into this. A later release's mechanism reads as none.
const MECHANISMS: [Option<Mechanism>; 8] = {
    use Mechanism::*;
    [None, Some(Patch), Some(DebugRegister), Some(Inline), None, None, None, None]
};
const MECHANISM_SHIFT: u8 = 5;

/// A record that no release of guestscope writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the record at byte {offset} of a block of events is malformed")]
pub struct BlockError {
    pub offset: usize,
}

/// Appends `events` to `out` as one block.
pub fn encode_block(events: &[Event], out: &mut Vec<u8>) {
    let mut history = History::default();
    for event in events {
        encode(event, &mut history, out);
    }
}

/// The events of one block.
pub fn decode_block(block: &[u8]) -> Result<Vec<Event>, BlockError> {
    let mut cursor = Cursor::default();
    let mut events = Vec::new();
    let mut event = blank();
    while cursor.next(block, &mut event)? {
        events.push(std::mem::replace(&mut event, blank()));
    }
    Ok(events)
}

/// An event to decode into.
pub(super) fn blank() -> Event {
    Event::of_vmm(0, Kind::End)
}

pub(super) fn encode(event: &Event, history: &mut History, out: &mut Vec<u8>) {
    let new_vcpu = event.vcpu != history.vcpu;
    history.set_vcpu(event.vcpu);
    let last_ns = std::mem::replace(&mut history.time_ns, event.time_ns);
    let new_task = std::mem::replace(&mut history.lane().task, event.task) != event.task;
    let new_cr3 = std::mem::replace(&mut history.lane().cr3, event.cr3) != event.cr3;
    let mechanism = MECHANISMS.iter().position(|&it| it == event.mechanism).unwrap_or(0) as u8;
    let flags = (mechanism << MECHANISM_SHIFT)
        + NEW_VCPU * u8::from(new_vcpu)
        + NEW_TASK * u8::from(new_task)
        + NEW_CR3 * u8::from(new_cr3)
        + TRACER * u8::from(event.tracer_ns != 0);
    Encoder { out, history }.sized(|to| {
        flags.put(to);
        to.delta(event.time_ns, last_ns);
        if new_vcpu {
            event.vcpu.put(to);
        }
        if new_task {
            event.task.put(to);
        }
        if new_cr3 {
            event.cr3.map(|root| root.rotate_right(12)).put(to);
        }
        if event.tracer_ns != 0 {
            event.tracer_ns.put(to);
        }
        event.source.put(to);
        event.kind.put(to);
    });
}

/// A position in a block.
#[derive(Default)]
pub(super) struct Cursor {
    offset: usize,
    history: History,
}

impl Cursor {
    /// Moves to the start of another block.
    pub fn restart(&mut self) {
        let no_registers = self.history.no_registers;
        self.offset = 0;
        self.history = History::default();
        self.history.no_registers = no_registers;
    }

    pub fn leave_out_registers(&mut self) {
        self.history.no_registers = true;
    }

    /// Decodes the next record of `block` into `event`; false at the block's end.
    #[inline(always)]
    pub fn next(&mut self, block: &[u8], event: &mut Event) -> Result<bool, BlockError> {
        if self.offset >= block.len() {
            return Ok(false);
        }
        let bytes = &block[self.offset..];
        let mut from = Decoder { bytes, history: &mut self.history, malformed: false };
        let record = from.string();
        let end = block.len() - from.bytes.len();
        from.bytes = record;
        decode(&mut from, event);
        if from.malformed || record.len() < 4 {
            return Err(BlockError { offset: self.offset });
        }
        self.offset = end;
        Ok(true)
    }
}

#[inline(always)]
fn decode(from: &mut Decoder, event: &mut Event) {
    let flags = from.byte();
    event.time_ns = from.delta(from.history.time_ns);
    from.history.time_ns = event.time_ns;
    if flags & NEW_VCPU != 0 {
        let vcpu = Wire::get(from);
        from.history.set_vcpu(vcpu);
    }
    if flags & NEW_TASK != 0 {
        from.history.lane().task = Wire::get(from);
    }
    if flags & NEW_CR3 != 0 {
        from.history.lane().cr3 = Option::<u64>::get(from).map(|root| root.rotate_left(12));
    }
    event.tracer_ns = if flags & TRACER != 0 { from.varint() } else { 0 };
    if flags & MORE != 0 {
        from.string();
    }
    event.vcpu = from.history.vcpu;
    let lane = from.history.lane();
    event.task = lane.task;
    event.cr3 = lane.cr3;
    event.source = Wire::get(from);
    event.mechanism = MECHANISMS[usize::from(flags >> MECHANISM_SHIFT)];
    // Nearly all records are of three kinds, which are built in place. `schema.rs` has the numbers.
    match from.bytes.split_first() {
        Some((3, rest)) => {
            from.bytes = rest;
            sample_wire::get_into(from, &mut event.kind);
        }
        Some((4, rest)) => {
            from.bytes = rest;
            let switch = Wire::get(from);
            event.kind = Kind::Switch(switch);
        }
        Some((5, rest)) => {
            from.bytes = rest;
            let prev = Wire::get(from);
            event.kind = Kind::Cr3 { prev };
        }
        _ => decode_any(from, &mut event.kind),
    }
}

#[inline(never)]
fn decode_any(from: &mut Decoder, kind: &mut Kind) {
    *kind = Wire::get(from);
}
