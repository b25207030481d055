//! Copies the memory that a call's arguments point to, and the names of its descriptors' files.
//! Nothing is turned into text here.

use super::call::{self, Argument, Call};
use super::extent::{MAX_ITEMS, Scope, control_messages, iovecs, set_bits};
use super::types::{Format, Record, Type, When, Width, by_abi};
use crate::trace::{Abi, Copied, GuestText, SyscallEnter, SyscallExit};
use linux_raw_sys::general::AT_FDCWD;
use smallvec::SmallVec;
use std::ops::Range;

/// Of each buffer. It is also the least that is kept of a string's bytes and an array's items.
pub const DEFAULT_BYTES: u32 = 32;
pub const MAX_BYTES: u32 = 64 << 10;
pub const PATH_MAX: usize = 4096;
/// What is copied at one entry or one return, however many buffers the call has.
const MAX_TOTAL: usize = 1 << 20;
/// Variables are counted up to here.
const MAX_VARIABLES: u64 = 1 << 16;

/// The process that makes a call. Its memory ends where the kernel's begins.
pub trait Process {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()>;
    /// Up to a NUL, which is left out, or to `limit`.
    fn string(&self, address: u64, limit: usize) -> Option<Vec<u8>>;
    /// The file that a descriptor or `AT_FDCWD` stands for.
    fn file(&self, descriptor: i32) -> Option<GuestText>;
}

/// What is kept from a call's entry to its return.
pub struct Reading {
    call: Call,
    limit: usize,
    /// The memory that was copied at entry, if the return needs it.
    entry: Copied,
    /// The paths that were not in memory at entry. The call itself pages them in.
    unread_paths: Vec<(u8, u64)>,
    /// Whether other input was not.
    unread_memory: bool,
    late_paths: Vec<(u8, GuestText)>,
    late: Option<Box<Copied>>,
}

/// `stack` is the program's stack pointer, and `limit` the bytes to keep of each buffer.
pub fn copy_entry(
    process: &dyn Process,
    (abi, number): (Abi, u32),
    registers: &[u64; 6],
    stack: u64,
    limit: u32,
) -> (SyscallEnter, Reading) {
    let mut copied = Copied::default();
    if let Some((_, row)) = call::socket_call(abi, number, registers[0]) {
        let mut block = vec![0; 4 * row.registers(abi)];
        let read = process.read(registers[1], &mut block);
        copied.memory.push((registers[1], read.map_or(Vec::new(), |()| block)));
    }
    let call = Call::new(abi, number, registers, &copied);
    let mut copier = Copier::new(process, &call, limit as usize, Copied::NOTHING, copied);
    let (mut strings, mut unread_paths) = (Vec::new(), Vec::new());
    let mut is_updated = false;
    for argument in &call.arguments {
        let address = argument.value;
        match *argument.kind {
            Type::Number(_, format) => copier.number(format, address),
            Type::Path => match process.string(address, PATH_MAX) {
                Some(text) => strings.push((argument.register as u8, GuestText::from(&text))),
                None if address == 0 => {}
                None => unread_paths.push((argument.register as u8, address)),
            },
            Type::Pointer(When::Entry | When::Both | When::Changed(_), kind) => {
                copier.follow(kind, address, None);
            }
            Type::Pointer(When::Updated, kind) => {
                is_updated = true;
                copier.copy_alone(kind, address);
            }
            Type::SavedMask(halves) => copier.saved_mask(stack, halves),
            _ => {}
        }
    }
    let Copier { copied, failed, .. } = copier;
    let memory = if is_updated || failed { copied.memory.clone() } else { Vec::new() };
    let reading = Reading {
        call,
        limit: limit as usize,
        entry: Copied { memory, ..Copied::default() },
        unread_paths,
        unread_memory: failed,
        late_paths: Vec::new(),
        late: None,
    };
    let args = registers[..Call::register_count(abi, number)].to_vec();
    (SyscallEnter { abi, number, args, strings, copied }, reading)
}

impl Reading {
    /// Whether the call's return can add anything to its result.
    pub fn has_more(&self) -> bool {
        let is_output = |argument: &Argument| match *argument.kind {
            Type::Pointer(When::Entry, _) => false,
            Type::Pointer(When::Changed(_), _) => argument.value != 0,
            Type::Pointer(_, kind) => argument.value != 0 && !kind.is_left_out(self.limit),
            _ => false,
        };
        self.unread_memory
            || !self.unread_paths.is_empty()
            || !self.late_paths.is_empty()
            || self.late.is_some()
            || self.call.returns_descriptor()
            || self.call.arguments.iter().any(is_output)
    }

    /// Reads the input that was not in memory at entry, unless the call has `written` over it.
    /// The process must still have the address space that it had then.
    pub fn read_late(&mut self, process: &dyn Process, written: &[Range<u64>]) {
        for (register, address) in std::mem::take(&mut self.unread_paths) {
            if let Some(text) = process.string(address, PATH_MAX)
                && !overlaps(written, address, text.len() + 1)
            {
                self.late_paths.push((register, GuestText::from(&text)));
            }
        }
        if !std::mem::take(&mut self.unread_memory) {
            return;
        }
        let mut copier =
            Copier::new(process, &self.call, self.limit, &self.entry, Copied::default());
        copier.overwritten = Some(written);
        for argument in &self.call.arguments {
            if let Type::Pointer(When::Entry, kind) = *argument.kind {
                copier.follow(kind, argument.value, None);
            }
        }
        self.late = Some(Box::new(copier.copied));
    }

    /// `same_space` is false once an exec has replaced the memory that the arguments point to.
    pub fn finish(mut self, process: &dyn Process, ret: i64, same_space: bool) -> SyscallExit {
        let mut copier =
            Copier::new(process, &self.call, self.limit, &self.entry, Copied::default());
        copier.ret = Some(ret);
        if self.call.returns_descriptor() && ret >= 0 {
            copier.number(Format::Descriptor, ret as u64);
        }
        if same_space && self.call.needs_memory() {
            copier.output(ret);
        }
        let Copier { copied, written, .. } = copier;
        if same_space {
            self.read_late(process, &written);
        }
        let copied = (copied != *Copied::NOTHING).then(|| Box::new(copied));
        SyscallExit { ret, strings: self.late_paths, copied, late: self.late }
    }
}

fn overlaps(ranges: &[Range<u64>], address: u64, length: usize) -> bool {
    let end = address.saturating_add(length as u64);
    ranges.iter().any(|range| range.start < end && address < range.end)
}

/// One pass over a call's arguments.
struct Copier<'a> {
    process: &'a dyn Process,
    call: &'a Call,
    limit: usize,
    entry: &'a Copied,
    /// None while input is copied.
    ret: Option<i64>,
    /// In the late pass over the input, the memory that no longer holds it.
    overwritten: Option<&'a [Range<u64>]>,
    copied: Copied,
    /// What the output that has been met covers, copied or not.
    written: SmallVec<[Range<u64>; 2]>,
    room: usize,
    failed: bool,
}

impl<'a> Copier<'a> {
    fn new(
        process: &'a dyn Process,
        call: &'a Call,
        limit: usize,
        entry: &'a Copied,
        copied: Copied,
    ) -> Self {
        Self {
            process,
            call,
            limit,
            entry,
            ret: None,
            overwritten: None,
            copied,
            written: SmallVec::new(),
            room: MAX_TOTAL,
            failed: false,
        }
    }

    fn scope<'b>(&'b self, record: Option<Record<'b>>) -> Scope<'b> {
        let ret = self.ret.unwrap_or(0);
        Scope { call: self.call, entry: self.entry, exit: &self.copied, ret, record }
    }

    /// The most bytes of a string, or items of an array.
    fn items(&self) -> usize {
        self.limit.max(DEFAULT_BYTES as usize)
    }

    fn output(&mut self, ret: i64) {
        // A length that the kernel updates follows its buffer.
        for argument in self.call.arguments.iter().rev() {
            match *argument.kind {
                Type::Pointer(when, _) if !when.is_filled(ret) => {}
                Type::Pointer(When::Both, kind) => self.copy_alone(kind, argument.value),
                Type::Pointer(When::Changed(kind), _) | Type::Pointer(_, kind) => {
                    self.follow(kind, argument.value, None);
                }
                _ => {}
            }
        }
    }

    fn number(&mut self, format: Format, value: u64) {
        let descriptor = value as i32;
        let is_file = match format {
            Format::Descriptor => descriptor >= 0,
            Format::Directory => descriptor >= 0 || descriptor == AT_FDCWD,
            _ => false,
        };
        if is_file
            && self.room > 0
            && self.copied.file(descriptor).is_none()
            && let Some(path) = self.process.file(descriptor)
        {
            self.room = self.room.saturating_sub(path.as_bytes().len());
            self.copied.files.push((descriptor, path));
        }
    }

    /// Keeps what `read` gives, or a mark that it failed. Returns the bytes, unless it did.
    fn keep(&mut self, address: u64, read: impl FnOnce() -> Option<Vec<u8>>) -> Option<&[u8]> {
        if self.overwritten.is_some()
            && let Some(bytes) = self.entry.bytes(address).filter(|bytes| !bytes.is_empty())
        {
            return Some(bytes);
        }
        if address == 0 || self.room == 0 {
            return None;
        }
        let overwritten = self.overwritten.unwrap_or_default();
        let bytes = read().filter(|bytes| !overlaps(overwritten, address, bytes.len()));
        self.failed |= bytes.is_none();
        let bytes = bytes.unwrap_or_default();
        self.room = self.room.saturating_sub(bytes.len());
        let (_, bytes) = self.copied.memory.push_mut((address, bytes));
        (!bytes.is_empty()).then_some(&bytes[..])
    }

    /// Copies `kept` of the `size` bytes at `address`.
    fn copy(&mut self, address: u64, size: u64, kept: usize) -> Option<&[u8]> {
        if self.ret.is_some() {
            self.written.push(address..address.saturating_add(size));
        }
        let (process, length) = (self.process, size.min(kept as u64) as usize);
        if length == 0 {
            return None;
        }
        self.keep(address, || {
            let mut bytes = vec![0; length];
            process.read(address, &mut bytes).map(|()| bytes)
        })
    }

    /// Copies a value, up to the limit of its type.
    fn copy_value(&mut self, kind: &Type, address: u64, record: Option<Record>) -> Option<&[u8]> {
        let scope = self.scope(record);
        let items = self.items().min(MAX_ITEMS);
        let kept = match *kind {
            Type::Bytes(_) | Type::RandomBytes(_) => self.limit,
            Type::Array(item, _) => items * scope.size(item) as usize,
            Type::Iovecs(_) => items * 2 * Width::Long.bytes(self.call.abi),
            Type::SocketAddress(_) => size_of::<libc::sockaddr_storage>(),
            _ => PATH_MAX,
        };
        let size = scope.size(kind);
        self.copy(address, size, kept)
    }

    /// Copies a value without what it points to.
    fn copy_alone(&mut self, kind: &Type, address: u64) {
        self.copy_value(kind, address, None);
    }

    /// Copies a value and all that it points to.
    fn follow(&mut self, kind: &'static Type, address: u64, record: Option<Record>) {
        if address == 0 {
            return;
        }
        let kind = self.scope(record).resolve(kind);
        match *kind {
            Type::Text => self.text(address),
            Type::Texts => self.texts(address),
            Type::Variables => self.variables(address),
            Type::Entries(offset) => self.entries(address, by_abi(offset, self.call.abi)),
            _ if !leads_on(kind) => _ = self.copy_value(kind, address, record),
            _ => {
                let Some(bytes) = self.copy_value(kind, address, record) else { return };
                let bytes = SmallVec::<[u8; 128]>::from_slice(bytes);
                let before = self.entry.bytes(address).filter(|_| self.ret.is_some());
                self.visit(kind, &bytes, before, record);
            }
        }
    }

    /// Finds the pointers and descriptors in a value.
    fn visit(&mut self, kind: &Type, bytes: &[u8], before: Option<&[u8]>, outer: Option<Record>) {
        let abi = self.call.abi;
        match *kind {
            Type::Number(width, format) => self.number(format, width.read(abi, bytes)),
            Type::Pointer(_, kind) => self.follow(kind, Width::Long.read(abi, bytes), outer),
            Type::Struct(layout) => {
                let record = Record { layout, abi, bytes, before };
                for (field, offset) in record.fields() {
                    let bytes = bytes.get(offset..).unwrap_or_default();
                    self.visit(&field.kind, bytes, None, Some(record));
                }
            }
            Type::Array(item, _) if leads_on(item) => self.visit_each(item, bytes),
            Type::Iovecs(_) => {
                let total = self.ret.map_or(u64::MAX, |ret| ret as u64);
                for (address, _, used) in iovecs(abi, bytes, total) {
                    self.copy(address, used, self.limit);
                }
            }
            Type::ControlMessages(_) => {
                for message in control_messages(abi, bytes) {
                    if let Some(item) = message.item() {
                        self.visit_each(item, message.data);
                    }
                }
            }
            Type::DescriptorSet => {
                for descriptor in set_bits(bytes, self.scope(None).descriptors()) {
                    self.number(Format::Descriptor, descriptor);
                }
            }
            _ => {}
        }
    }

    fn visit_each(&mut self, item: &Type, bytes: &[u8]) {
        for bytes in bytes.chunks_exact(self.scope(None).size(item) as usize) {
            self.visit(item, bytes, None, None);
        }
    }

    /// Keeps the NUL too, or else one byte more than is shown.
    fn text(&mut self, address: u64) {
        let (process, limit) = (self.process, self.items() + 1);
        self.keep(address, || {
            let mut text = process.string(address, limit)?;
            text.extend((text.len() < limit).then_some(0));
            Some(text)
        });
    }

    /// The pointers at `address`, up to a null one or to `limit`, which counts the null one too.
    fn pointers(process: &dyn Process, abi: Abi, address: u64, limit: u64) -> Option<Vec<u8>> {
        let word = Width::Long.bytes(abi);
        let mut bytes = Vec::new();
        for index in 0..limit {
            let mut pointer = [0; 8];
            process.read(address.wrapping_add(index * word as u64), &mut pointer[..word])?;
            bytes.extend_from_slice(&pointer[..word]);
            if pointer == [0; 8] {
                break;
            }
        }
        Some(bytes)
    }

    fn texts(&mut self, address: u64) {
        let (process, abi, items) = (self.process, self.call.abi, self.items().min(MAX_ITEMS));
        let read = || Self::pointers(process, abi, address, items as u64 + 1);
        let Some(pointers) = self.keep(address, read).map(<[u8]>::to_vec) else { return };
        for pointer in pointers.chunks_exact(Width::Long.bytes(abi)).take(items) {
            self.text(Width::Long.read(abi, pointer));
        }
    }

    fn variables(&mut self, address: u64) {
        let word = Width::Long.bytes(self.call.abi);
        match Self::pointers(self.process, self.call.abi, address, MAX_VARIABLES) {
            Some(bytes) if bytes.ends_with(&[0; 8][..word]) => {
                self.copied.summary = Some((bytes.len() / word - 1) as u64);
            }
            Some(_) => {}
            None => _ = self.keep(address, || None),
        }
    }

    /// Counts the directory entries, each of which has its length at `offset`.
    fn entries(&mut self, address: u64, offset: usize) {
        let size = self.ret.unwrap_or(0) as usize;
        let mut bytes = vec![0; size.min(MAX_TOTAL)];
        if size > MAX_TOTAL || self.process.read(address, &mut bytes).is_none() {
            return;
        }
        let (mut rest, mut count) = (&bytes[..], 0);
        while let Some(field) = rest.get(offset..) {
            let length = Width::Short.read(self.call.abi, field).max(1);
            rest = rest.get(length as usize..).unwrap_or_default();
            count += 1;
        }
        self.copied.summary = Some(count);
    }

    fn saved_mask(&mut self, stack: u64, halves: [u64; 2]) {
        let mut mask = [0; 8];
        for (half, offset) in mask.chunks_mut(4).zip(halves) {
            if self.process.read(stack.wrapping_add(offset), half).is_none() {
                return;
            }
        }
        self.copied.summary = Some(u64::from_le_bytes(mask));
    }
}

/// Whether a value of this type can hold a pointer or a descriptor.
fn leads_on(kind: &Type) -> bool {
    match *kind {
        Type::Number(_, format) => matches!(format, Format::Descriptor),
        Type::Struct(layout) => layout.fields.iter().any(|field| leads_on(&field.kind)),
        Type::Array(item, _) => leads_on(item),
        Type::Pointer(..) | Type::Iovecs(_) | Type::ControlMessages(_) | Type::DescriptorSet => {
            true
        }
        _ => false,
    }
}
