//! One call, looked up in the table: its name, and the type that each of its arguments has.

use super::table::{CALLS, CALLS_I386, Row, SOCKET_CALLS, UNLISTED};
use super::types::{Format, Returns, Split, Type, Width, by_abi};
use crate::trace::{Abi, Copied};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::{borrow::Cow, sync::LazyLock};

/// The newest calls, which the `syscalls` crate lacks. Both ABIs number them alike.
const NEWEST: [(u32, &str); 3] = [(470, "listns"), (471, "rseq_slice_yield"), (472, "fchroot")];
/// No call has a number as high.
pub const NUMBERS: u32 = 512;
const SOCKETCALL: u32 = syscalls::x86::Sysno::socketcall as u32;

/// A call's name, which is empty if it has none, and its row.
pub(super) type Entry = (&'static str, &'static Row);

pub(super) struct Index {
    /// By ABI and number.
    pub numbered: [Vec<Entry>; 2],
    pub socket_calls: Vec<Entry>,
}

pub(super) static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let mut rows = FxHashMap::default();
    let mut numbered = [Vec::new(), Vec::new()];
    let tables = [(Abi::X86_64, CALLS), (Abi::I386, CALLS_I386)];
    for ((abi, table), entries) in tables.into_iter().zip(&mut numbered) {
        for row in table {
            rows.extend(row.names.split_whitespace().map(|name| (name, row)));
        }
        for number in 0..NUMBERS {
            let name = known_name(abi, number).unwrap_or_default();
            entries.push((name, rows.get(name).copied().unwrap_or(&UNLISTED)));
        }
    }
    Index { numbered, socket_calls: SOCKET_CALLS.iter().map(|&name| (name, rows[name])).collect() }
});

fn known_name(abi: Abi, number: u32) -> Option<&'static str> {
    let known = match abi {
        Abi::X86_64 => syscalls::x86_64::Sysno::new(number as usize).map(|call| call.name()),
        Abi::I386 => syscalls::x86::Sysno::new(number as usize).map(|call| call.name()),
        Abi::Unknown => return None,
    };
    // The crate spells `break`, a keyword, as a raw identifier.
    let known = known.map(|name| name.trim_start_matches("r#"));
    known.or_else(|| NEWEST.iter().find(|call| call.0 == number).map(|call| call.1))
}

pub(super) fn entry(abi: Abi, number: u32) -> Entry {
    let entries = by_abi(INDEX.numbered.each_ref(), abi);
    let found = entries.get(number as usize).filter(|_| abi != Abi::Unknown);
    found.copied().unwrap_or(("", &UNLISTED))
}

/// The call that a `socketcall` with this first argument makes.
pub(super) fn socket_call(abi: Abi, number: u32, first: u64) -> Option<Entry> {
    let index = (first as usize).checked_sub(1)?;
    (abi == Abi::I386 && number == SOCKETCALL).then(|| INDEX.socket_calls.get(index).copied())?
}

/// The call's name, or `syscall_0xN` as strace has it.
pub fn name(abi: Abi, number: u32) -> Cow<'static, str> {
    match entry(abi, number).0 {
        "" => format!("syscall_{number:#x}").into(),
        name => name.into(),
    }
}

impl Type {
    /// How many registers an argument of this type takes.
    pub(super) fn registers(&self, abi: Abi) -> usize {
        match self {
            Self::SavedMask(_) | Self::Restarted => 0,
            Self::Offset(Split::OnI386) => by_abi([1, 2], abi),
            Self::Offset(_) => 2,
            _ => 1,
        }
    }
}

impl Row {
    pub(super) fn registers(&self, abi: Abi) -> usize {
        self.arguments.iter().map(|kind| kind.registers(abi)).sum::<usize>().min(6)
    }
}

#[derive(Clone, Copy)]
pub struct Argument {
    pub register: usize,
    pub value: u64,
    /// Never one that stands for another, such as [`Type::Chosen`].
    pub kind: &'static Type,
    pub label: Option<&'static str>,
    /// Its name, if it is a command.
    pub command: Option<&'static str>,
}

pub struct Call {
    /// Empty if the number is unknown. For a `socketcall`, that of the call which it makes.
    pub name: &'static str,
    pub abi: Abi,
    pub arguments: SmallVec<[Argument; 6]>,
    pub returns: Returns,
    /// Each cut to the width of its type.
    pub(super) registers: [u64; 6],
}

impl Call {
    /// `copied` is from the call's entry.
    pub fn new(abi: Abi, number: u32, args: &[u64], copied: &Copied) -> Self {
        let mut registers: [u64; 6] = std::array::from_fn(|at| args.get(at).copied().unwrap_or(0));
        let mut found = entry(abi, number);
        if let Some(inner) = socket_call(abi, number, registers[0])
            && let Some(block) = copied.bytes(registers[1]).filter(|block| !block.is_empty())
        {
            found = inner;
            for (register, word) in registers.iter_mut().zip(block.chunks(4)) {
                *register = Width::Int.read(abi, word);
            }
        }
        let (name, row) = found;
        let mut call =
            Self { name, abi, arguments: SmallVec::new(), returns: row.returns, registers };
        let mut rest = row.arguments;
        let mut register = 0;
        while let Some(kind) = rest.split_off_first() {
            rest = call.add(kind, register, None).unwrap_or(rest);
            register += kind.registers(abi);
        }
        call
    }

    /// How many registers a call takes.
    pub fn register_count(abi: Abi, number: u32) -> usize {
        entry(abi, number).1.registers(abi)
    }

    /// Adds an argument. For a command, gives the types of those that follow it.
    fn add(
        &mut self,
        kind: &'static Type,
        register: usize,
        label: Option<&'static str>,
    ) -> Option<&'static [Type]> {
        let word = |register: usize| self.registers.get(register).copied().unwrap_or(0);
        let mut argument = Argument { register, value: word(register), kind, label, command: None };
        let mut rest = None;
        match *kind {
            Type::Unused => return None,
            Type::Chosen(choose) => return self.add(choose(&self.registers), register, label),
            Type::Labelled(label, register, kind) => return self.add(kind, register, Some(label)),
            Type::Offset(Split::HighFirst) => {
                argument.value = (word(register) << 32) | word(register + 1);
            }
            Type::Offset(_) if self.abi == Abi::I386 => argument.value |= word(register + 1) << 32,
            Type::Number(width, _) => {
                argument.value = width.unsigned(self.abi, argument.value);
                self.registers[register] = argument.value;
            }
            Type::Command(commands) => {
                argument.value &= u64::from(u32::MAX);
                let wanted = argument.value & u64::from(commands.mask);
                for row in commands.rows {
                    if let Some(&(_, name)) = row.names.iter().find(|(value, _)| *value == wanted) {
                        argument.command = (wanted == argument.value).then_some(name);
                        self.returns = row.returns;
                        rest = Some(row.rest);
                        break;
                    }
                }
            }
            _ => {}
        }
        self.arguments.push(argument);
        rest
    }

    /// Whether decoding it takes any of the program's memory. If not, its registers say all.
    pub fn needs_memory(&self) -> bool {
        self.arguments.iter().any(|argument| match argument.kind {
            Type::Pointer(..) | Type::Path => argument.value != 0,
            Type::SavedMask(_) => true,
            _ => false,
        })
    }

    /// Whether the table leaves one of its arguments undescribed.
    #[cfg(test)]
    pub(super) fn is_raw(&self) -> bool {
        self.arguments.iter().any(|argument| matches!(argument.kind, Type::Number(_, Format::Raw)))
    }

    pub(super) fn returns_descriptor(&self) -> bool {
        matches!(self.returns, Returns::Plain(Format::Descriptor))
    }
}
