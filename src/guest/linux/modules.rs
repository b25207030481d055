//! The loaded kernel modules, and the symbol table that the kernel keeps for each.

use super::{
    Feature, Kernel, ReadError, Symbols,
    error::need,
    space::{Space, c_string, u32_at, u64_at},
    symbols::SymbolsBuilder,
};
use crate::x86::{GuestText, PAGE_SIZE, PhysMemory, VirtAddr};
use std::ops::Range;

pub(super) const MAX_MODULES: usize = 16_384;
/// The largest modules (GPU drivers) have about 50,000.
const MAX_SYMBOLS: usize = 1 << 19;
const MAX_STRING_BYTES: usize = 32 << 20;
const MAX_SYMBOL_NAME: usize = 512;
const NAME_LENGTH: usize = 56;
/// More than any `struct module` takes, in words.
const MODULE_WORDS: usize = 256;
const ELF_SYMBOL_SIZE: usize = 24;
const STT_FUNC: u8 = 2;

/// A loaded module.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Module {
    /// Of its `struct module`.
    pub address: VirtAddr,
    pub name: GuestText,
    /// Its code, without the part that is freed once it has started.
    pub text: Range<u64>,
}

/// An entry of a module's ELF symbol table.
struct ElfSymbol {
    name: usize,
    function: bool,
    range: Range<u64>,
}

impl Kernel {
    /// The loaded modules, newest first, as in /proc/modules.
    pub fn modules(&self, memory: &dyn PhysMemory) -> Result<Vec<Module>, ReadError> {
        // A kernel without CONFIG_MODULES has no list.
        let Some(head) = self.symbols.address("modules") else { return Ok(Vec::new()) };
        self.require(Feature::Modules)?;
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let mut modules = Vec::new();
        let link = need!(layout.module_list);
        space.each_in_list("module list", head, link, MAX_MODULES, |address| {
            let name = space.text(address + need!(layout.module_name), NAME_LENGTH)?;
            modules.push(Module { address, name, text: self.module_text(space, address)? });
            Ok(())
        })?;
        Ok(modules)
    }

    fn module_text(&self, space: Space, module: VirtAddr) -> Result<Range<u64>, ReadError> {
        let layout = self.known_layout()?;
        // From 6.4 a module has an array of regions, of which the text is the first.
        let (base, size) = if let Some(regions) = layout.module_memory {
            (regions + need!(layout.module_memory_base), regions + need!(layout.module_memory_size))
        } else if let Some(base) = layout.module_core_base {
            (base, need!(layout.module_core_text_size))
        } else {
            // Without types, the text is the pages that its functions cover.
            let Ok((symbols, _)) = self.elf_symbols(space, module) else { return Ok(0..0) };
            let functions = || symbols.iter().filter(|symbol| symbol.function);
            let start = functions().map(|symbol| symbol.range.start).min().unwrap_or(0);
            let end = functions().map(|symbol| symbol.range.end).max().unwrap_or(0);
            return Ok(
                start & !(PAGE_SIZE - 1)..end.checked_next_multiple_of(PAGE_SIZE).unwrap_or(end)
            );
        };
        let start = space.u64(module + base)?;
        Ok(start..start.saturating_add(space.u32(module + size)?.into()))
    }

    /// A module's symbols, and the address of their names.
    fn elf_symbols(
        &self,
        space: Space,
        module: VirtAddr,
    ) -> Result<(Vec<ElfSymbol>, VirtAddr), ReadError> {
        let damaged = ReadError::Damaged { what: "symbol table of the module", at: module };
        let is_table = |at: VirtAddr| -> Result<bool, ReadError> {
            let (symbols, count) = (space.pointer(at)?, space.u64(at + 8)?);
            let fits = (1..=MAX_SYMBOLS as u64).contains(&count) && (symbols.0 as i64) < 0;
            Ok(fits && space.pointer(at + 16)? == symbols + count * ELF_SYMBOL_SIZE as u64)
        };
        let table = match self.known_layout()?.module_kallsyms {
            Some(offset) => space.pointer(module + offset)?,
            // Once a module has started, the member before it points at it. Until then it is told
            // by its names, which lie right behind its symbols.
            None => (1..=MODULE_WORDS as u64)
                .map(|word| module + word * 8)
                .find(|&at| {
                    space.pointer(at + 8u64.wrapping_neg()) == Ok(at) || is_table(at) == Ok(true)
                })
                .ok_or(damaged.clone())?,
        };
        // `struct mod_kallsyms`: the symbols, their number, their names.
        let count = space.u32(table + 8)? as usize;
        if count > MAX_SYMBOLS {
            return Err(damaged);
        }
        let entries = space.bytes(space.pointer(table)?, count * ELF_SYMBOL_SIZE)?;
        let symbols = entries.chunks(ELF_SYMBOL_SIZE).filter_map(|entry| {
            let start = u64_at(entry, 8).filter(|&start| start != 0)?;
            let range = start..start.saturating_add(u64_at(entry, 16)?);
            let function = entry[4] & 0xf == STT_FUNC;
            Some(ElfSymbol { name: u32_at(entry, 0)? as usize, function, range })
        });
        Ok((symbols.collect(), space.pointer(table + 16)?))
    }

    /// The functions and variables of `module`.
    pub fn module_symbols(
        &self,
        memory: &dyn PhysMemory,
        module: &Module,
    ) -> Result<Symbols, ReadError> {
        let damaged =
            || ReadError::Damaged { what: "symbol table of the module", at: module.address };
        let (symbols, strings_at) = self.elf_symbols(self.space(memory), module.address)?;
        let last_name = symbols.iter().map(|symbol| symbol.name).max().unwrap_or(0);
        if last_name > MAX_STRING_BYTES {
            return Err(damaged());
        }
        let mut strings = vec![0; last_name + MAX_SYMBOL_NAME];
        self.tables.read_some(memory, strings_at, &mut strings);
        let mut builder = SymbolsBuilder::with_capacity(symbols.len());
        let mut end = module.text.end;
        for symbol in symbols {
            let name = c_string(&strings[symbol.name..][..MAX_SYMBOL_NAME]);
            if !name.is_empty() {
                let code = symbol.function || module.text.contains(&symbol.range.start);
                let name = GuestText::from(name).to_string();
                builder.push(name.as_bytes(), symbol.range.start, code).ok_or_else(damaged)?;
                end = end.max(symbol.range.end);
            }
        }
        builder.finish(end).ok_or_else(damaged)
    }
}
