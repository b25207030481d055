//! Gives each source line of each function one [`Symbol`], when an address in it is first seen.
//! Code with no name gets one too, which keeps its file and offset.

use super::files::{FileId, Files};
use super::space::Space;
use crate::trace::{Event, GuestText, Kind, Notice, Symbol, SymbolId};
use rustc_hash::FxHashMap;

/// Past this many addresses the tables start afresh, and symbols are described again.
const MAX_REMEMBERED: usize = SymbolId::FROM_FILES_IN_USE;

type SourceLine = Option<(GuestText, u32)>;

#[derive(Default)]
pub struct Symbols {
    issued: u32,
    /// By file, address in the guest and address in the file.
    by_address: FxHashMap<(FileId, u64, u64), Option<SymbolId>>,
    /// By file, and the function's start in the guest and in the file.
    by_line: FxHashMap<(FileId, u64, u64, SourceLine), SymbolId>,
    /// By file, and the code's start in the guest and in the file.
    unnamed: FxHashMap<(FileId, u64, u64), SymbolId>,
    /// Symbols that the trace does not describe yet.
    pub unwritten: Vec<Symbol>,
}

impl Symbols {
    /// For a trace that has symbols from files already. These get higher ids.
    pub fn after_recording() -> Self {
        Self { issued: 1 << 30, ..Self::default() }
    }

    /// The function at `ip` or, for a program's code that has no name, its place in its file.
    pub fn at_or_in_file(&mut self, space: &mut Space, ip: u64) -> Option<SymbolId> {
        self.at(space, ip).or_else(|| self.unnamed(space, ip))
    }

    pub fn at(&mut self, space: &mut Space, ip: u64) -> Option<SymbolId> {
        let (file, linked) = space.locate(ip)?;
        if let Some(&known) = self.by_address.get(&(file, ip, linked)) {
            return known;
        }
        self.make_room();
        let id = self.describe(space, file, ip, linked);
        self.by_address.insert((file, ip, linked), id);
        id
    }

    /// The unwind tables, where there are any, tell which addresses are one function.
    fn unnamed(&mut self, space: &mut Space, ip: u64) -> Option<SymbolId> {
        let (file, offset) = space.file_offset(ip).filter(|_| !space.freestanding)?;
        let within = space.locate(ip).and_then(|(_, linked)| {
            Some(linked - space.files.contents(file)?.call_frames.function_start(linked)?)
        });
        let within = within.filter(|&within| within <= offset).unwrap_or(0);
        let (start, offset) = (ip.wrapping_sub(within), offset - within);
        if let Some(&known) = self.unnamed.get(&(file, start, offset)) {
            return Some(known);
        }
        self.make_room();
        let id = self.new_id()?;
        self.unnamed.insert((file, start, offset), id);
        self.unwritten.push(Symbol {
            id,
            name: Symbol::UNNAMED.into(),
            object: space.files.path(file).clone(),
            start,
            file: None,
            line: None,
            offset: Some(offset),
        });
        Some(id)
    }

    /// Adds `event` to `out`, after the symbols that it is the first to use and any new warnings.
    pub fn pass_on(&mut self, event: Event, files: &mut Files, out: &mut impl Extend<Event>) {
        let warnings =
            files.warnings.drain(..).map(|text| Kind::Notice(Notice::Warning(text).into()));
        let symbols = self.unwritten.drain(..).map(|symbol| Kind::Symbol(symbol.into()));
        out.extend(
            warnings
                .chain(symbols)
                .map(|kind| Event { vcpu: event.vcpu, ..Event::of_vmm(event.time_ns, kind) }),
        );
        out.extend([event]);
    }

    fn new_id(&mut self) -> Option<SymbolId> {
        let id = SymbolId(SymbolId::FIRST_FROM_FILES.checked_add(self.issued)?);
        self.issued += 1;
        Some(id)
    }

    fn make_room(&mut self) {
        if self.by_address.len() + self.unnamed.len() >= MAX_REMEMBERED {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.unnamed.clear();
        self.by_address.clear();
        self.by_line.clear();
    }

    fn describe(
        &mut self,
        space: &mut Space,
        file: FileId,
        ip: u64,
        linked: u64,
    ) -> Option<SymbolId> {
        let object = space.files.path(file).clone();
        let elf = space.files.contents(file)?;
        let function = elf.function(linked)?;
        let start = ip.wrapping_sub(linked - function.start);
        let place: SourceLine = elf.line(linked).map(|(source, line)| (source.into(), line));
        let key = (file, start, function.start, place.clone());
        if let Some(&known) = self.by_line.get(&key) {
            return Some(known);
        }
        let id = self.new_id()?;
        self.by_line.insert(key, id);
        let (file, line) = place.unzip();
        self.unwritten.push(Symbol {
            id,
            name: (&function.name()).into(),
            object,
            start,
            file,
            line,
            offset: None,
        });
        Some(id)
    }
}
