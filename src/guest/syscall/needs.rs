//! What recording a 64-bit call can need beyond its registers, whatever its arguments are.

use super::call::entry;
use super::types::{Format, Returns, Type};
use crate::trace::Abi;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Needs {
    /// A bit for each register that can point to memory which is copied.
    pub pointers: u8,
    /// A bit for each register that can hold a descriptor, whose file is named.
    pub descriptors: u8,
    /// How many of the registers matter.
    pub registers: usize,
    /// Whether it needs more than that, or what it needs cannot be told beforehand.
    pub more: bool,
}

impl Needs {
    /// `limit` is the bytes that are kept of each buffer.
    pub fn of(number: u32, limit: u32) -> Self {
        let (_, row) = entry(Abi::X86_64, number);
        let mut needs = Self::default();
        needs.add_all(row.arguments, 0, row.returns, limit);
        let descriptors = (u8::BITS - needs.descriptors.leading_zeros()) as usize;
        Self { registers: row.registers(Abi::X86_64).max(descriptors), ..needs }
    }

    fn add_all(&mut self, kinds: &[Type], mut register: usize, returns: Returns, limit: u32) {
        self.more |= matches!(returns, Returns::Plain(Format::Descriptor));
        for kind in kinds {
            self.add(kind, register, limit);
            register += kind.registers(Abi::X86_64);
        }
    }

    fn add(&mut self, kind: &Type, register: usize, limit: u32) {
        let bit = if register < 6 { 1 << register } else { 0 };
        match *kind {
            Type::Number(_, Format::Descriptor | Format::Directory) => self.descriptors |= bit,
            Type::Pointer(_, kind) if kind.is_left_out(limit as usize) => {}
            Type::Pointer(..) | Type::Path => self.pointers |= bit,
            Type::Labelled(_, register, kind) => self.add(kind, register, limit),
            Type::Command(commands) => {
                for row in commands.rows {
                    self.add_all(row.rest, register + 1, row.returns, limit);
                }
            }
            Type::Number(..) | Type::Offset(_) | Type::Unused | Type::Restarted => {}
            _ => self.more = true,
        }
    }
}

impl Type {
    /// Whether nothing is copied of memory of this type, if `limit` bytes of each buffer are kept.
    pub(super) fn is_left_out(&self, limit: usize) -> bool {
        limit == 0 && matches!(self, Self::Bytes(_) | Self::RandomBytes(_))
    }
}
