//! Kernel code that comes and goes: naming addresses in modules, and probing their functions.

use super::functions;
use crate::capture::Context;
use crate::capture::queue::EventQueue;
use crate::guest::linux::{BtfTypes, Kernel, Module, ReadError, Symbols};
use crate::probe::{FixedCode, ProbeSpec};
use crate::target::PatchedMemory;
use crate::trace::{GuestText, Notice, SymbolId};
use crate::x86::VirtAddr;
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

/// An address in no known module makes us read the list again, but not more often than this.
const REREAD_NS: u64 = 10_000_000;

struct Loaded {
    module: Module,
    /// Read when they are first needed; some modules have none.
    symbols: OnceCell<Option<Symbols>>,
    fixed: OnceCell<Option<Arc<FixedCode>>>,
    types: OnceCell<Option<Arc<BtfTypes>>>,
    probed: bool,
}

impl Loaded {
    fn symbols(&self, kernel: &Kernel, memory: &PatchedMemory) -> Option<&Symbols> {
        self.symbols.get_or_init(|| kernel.module_symbols(memory, &self.module).ok()).as_ref()
    }

    fn fixed(&self, kernel: &Kernel, memory: &PatchedMemory) -> Option<Arc<FixedCode>> {
        let read = || kernel.rewritten_in(memory, &self.module).map(functions::fixed_code);
        self.fixed.get_or_init(read).clone()
    }
}

#[derive(Default)]
pub struct Modules {
    loaded: Vec<Loaded>,
    /// The `probe:SYMBOL` events, with their indices, that have wildcards or whose functions the
    /// kernel itself lacks.
    pub wanted: Vec<(u16, String)>,
    read_at_ns: Option<u64>,
    warned: bool,
}

impl Modules {
    fn read(&mut self, kernel: &Kernel, memory: &PatchedMemory, queue: &mut EventQueue) {
        let mut before = std::mem::take(&mut self.loaded);
        let listed = kernel.modules(memory).unwrap_or_else(|error| {
            let unknown = matches!(error, ReadError::NoLayout(_) | ReadError::UnknownOffset(_));
            if !unknown && !self.warned {
                self.warned = true;
                queue
                    .notice(Notice::Warning(format!("{error}; code in modules may have no names")));
            }
            Vec::new()
        });
        for module in listed {
            self.loaded.push(match before.iter().position(|known| known.module == module) {
                Some(index) => before.swap_remove(index),
                None => Loaded {
                    module,
                    symbols: OnceCell::new(),
                    fixed: OnceCell::new(),
                    types: OnceCell::new(),
                    probed: false,
                },
            });
        }
        for gone in before {
            queue.forget_symbols(&gone.module.text);
        }
    }

    /// Names the loaded modules in the trace, if there are any.
    pub fn list(&mut self, kernel: &Kernel, memory: &PatchedMemory, queue: &mut EventQueue) {
        self.read(kernel, memory, queue);
        let names: Vec<_> =
            self.loaded.iter().map(|loaded| loaded.module.name.as_bytes()).collect();
        if !names.is_empty() {
            queue.fact("modules", names.join(&b' '));
        }
    }

    fn holding(&self, ip: u64) -> Option<&Loaded> {
        self.loaded.iter().find(|loaded| loaded.module.text.contains(&ip))
    }

    /// The same, but the module may be one that has been loaded without our knowing.
    fn find(&mut self, kernel: &Kernel, cx: &mut Context<'_>, ip: u64) -> Option<&Loaded> {
        if self.holding(ip).is_none()
            && self.read_at_ns.is_none_or(|then| cx.time_ns > then + REREAD_NS)
        {
            self.read_at_ns = Some(cx.time_ns);
            self.read(kernel, cx.memory, cx.queue);
        }
        self.holding(ip)
    }

    pub fn fixed_function(
        &mut self,
        kernel: &Kernel,
        cx: &mut Context<'_>,
        ip: u64,
    ) -> Option<(Range<u64>, Arc<FixedCode>)> {
        let loaded = self.find(kernel, cx, ip)?;
        let function = functions::ordinary_function(loaded.symbols(kernel, cx.memory)?, ip)?;
        Some((function, loaded.fixed(kernel, cx.memory)?))
    }

    /// The types of the module that holds `ip`. `base` are the kernel's.
    pub fn types(
        &self,
        kernel: &Kernel,
        memory: &PatchedMemory,
        ip: u64,
        base: Arc<BtfTypes>,
    ) -> Option<Arc<BtfTypes>> {
        let loaded = self.holding(ip)?;
        let read = || kernel.module_types(memory, &loaded.module, base).map(Arc::new);
        loaded.types.get_or_init(read).clone()
    }

    pub fn symbol(&mut self, kernel: &Kernel, cx: &mut Context<'_>, ip: u64) -> Option<SymbolId> {
        let loaded = self.find(kernel, cx, ip)?;
        let (name, start) = loaded.symbols(kernel, cx.memory)?.resolve(VirtAddr(ip))?;
        let object = || GuestText::from(&[b"[", loaded.module.name.as_bytes(), b"]"].concat());
        cx.queue.symbol(start.0, name, object)
    }

    /// The wanted functions of the modules that have been loaded since the last call.
    pub fn new_probes(
        &mut self,
        kernel: &Kernel,
        memory: &PatchedMemory,
        queue: &mut EventQueue,
    ) -> Vec<ProbeSpec> {
        let mut found = Vec::new();
        self.read(kernel, memory, queue);
        for loaded in self.loaded.iter_mut().filter(|loaded| !loaded.probed) {
            loaded.probed = true;
            let Some(symbols) = loaded.symbols(kernel, memory) else { continue };
            for (index, name) in &self.wanted {
                for spec in functions::specs(symbols, *index, name) {
                    // The module's `__init` code lies elsewhere, and is freed.
                    if loaded.module.text.contains(&spec.function.0) {
                        found.push(ProbeSpec { fixed: loaded.fixed(kernel, memory), ..spec });
                    }
                }
            }
        }
        found
    }

    /// Forgets the module whose structure is at `address`, and returns where its code was.
    pub fn remove(&mut self, address: VirtAddr, queue: &mut EventQueue) -> Option<Range<u64>> {
        let index = self.loaded.iter().position(|loaded| loaded.module.address == address)?;
        let text = self.loaded.swap_remove(index).module.text;
        queue.forget_symbols(&text);
        Some(text)
    }
}
