//! An expression that is read once, with its type, and with the cause if it cannot be read.

use super::access::{Access, Output, Step};
use super::syntax::Format;
use crate::guest::types::{Type, TypeId};
use crate::x86::{MemoryError, PageTable, PhysMemory, VirtAddr};

pub struct Located {
    pub(super) access: Access,
    /// With one, the type is of no account.
    pub format: Option<Format>,
    pub of_type: Type,
    /// The same with its typedefs, where that is known.
    pub declared: Option<TypeId>,
    /// Whether it evaluates to its address, and not to its value.
    pub in_memory: bool,
}

impl Located {
    /// An input that is not known counts as zero.
    pub fn evaluate(
        &self,
        inputs: &[Option<u64>],
        memory: &dyn PhysMemory,
        tables: PageTable,
    ) -> Result<u64, MemoryError> {
        let mut value = self.access.input.and_then(|index| *inputs.get(index)?).unwrap_or(0);
        for &step in &self.access.steps {
            if let Step::Load(length) = step {
                tables.read(memory, VirtAddr(value), &mut vec![0; length.into()])?;
            }
            let one_step = Access { input: Some(0), steps: vec![step], output: Output::Hex };
            let next = one_step.word(&[Some(value)], memory, tables);
            value = next.ok_or(MemoryError::NotMapped(VirtAddr(value)))?;
        }
        Ok(value)
    }

    /// How long the string may be that [`Format::String`] reads.
    pub fn string_limit(&self) -> u64 {
        if let Output::String(limit) = self.access.output { limit.into() } else { 0 }
    }
}
