//! What the kernel itself says it has set up, for `inspect check` to compare the machine with.

use super::error::need;
use super::space::{Space, words};
use super::{KERNEL_MAP, Kernel, ReadError, TaskInfo};
use crate::x86::pages::NO_EXECUTE;
use crate::x86::{GuestText, PAGE_SIZE, PhysMemory, VirtAddr};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// x86-64 has some 470 system calls, and x32 numbers them up to 547.
const MAX_SYSCALLS: u64 = 1024;
/// The last address at which a module can lie.
const MODULES_END: u64 = 0xffff_ffff_feff_ffff;
const MODULE_NAME_LENGTH: usize = 56;
/// MODULE_STATE_LIVE and MODULE_STATE_COMING. In its other states a module is on its way out.
const LOADED_STATES: [u32; 2] = [0, 1];
/// X86_FEATURE_SMEP and X86_FEATURE_SMAP are in this word of a capability array.
const LEAF_7_WORD: u64 = 9;

impl Kernel {
    /// The kernel's code, without that which is freed after boot.
    pub fn text(&self) -> Result<Range<u64>, ReadError> {
        Ok(self.variable("_stext")?.0..self.variable("_etext")?.0)
    }

    /// Whether the kernel has turned on `bit` of CR4, for which CPUID leaf 7 has `feature_bit`.
    pub fn uses_cr4_bit(
        &self,
        memory: &dyn PhysMemory,
        bit: u64,
        feature_bit: u32,
    ) -> Result<bool, ReadError> {
        let space = self.space(memory);
        // What clears the bit for good has to unpin it too, so the CPU's features count as well.
        let features = || -> Result<bool, ReadError> {
            let layout = self.known_layout()?;
            let array = self.variable("boot_cpu_data")? + need!(layout.cpu_features);
            Ok(space.u32(array + LEAF_7_WORD * 4)? >> feature_bit & 1 != 0)
        };
        let Ok(pinned) = self.variable("cr4_pinned_bits") else { return features() };
        Ok(space.u64(pinned)? & bit != 0 || self.has_booted(memory)? && features() == Ok(true))
    }

    /// Whether the kernel marks pages as not executable.
    pub fn uses_no_execute(&self, memory: &dyn PhysMemory) -> Result<bool, ReadError> {
        Ok(self.space(memory).u64(self.variable("__supported_pte_mask")?)? & NO_EXECUTE != 0)
    }

    /// Whether the kernel has made its code read-only, which is the last step of its boot.
    pub fn has_booted(&self, memory: &dyn PhysMemory) -> Result<bool, ReadError> {
        Ok(self.space(memory).u32(self.variable("kernel_set_to_readonly")?)? != 0)
    }

    pub fn is_online(&self, memory: &dyn PhysMemory, cpu: usize) -> Result<bool, ReadError> {
        let word = self.variable("__cpu_online_mask")? + cpu as u64 / 64 * 8;
        Ok(self.space(memory).u64(word)? >> (cpu % 64) & 1 != 0)
    }

    /// The handlers in the table of system calls that is called `name`.
    pub fn syscall_handlers(
        &self,
        memory: &dyn PhysMemory,
        name: &'static str,
    ) -> Result<Vec<u64>, ReadError> {
        let table = self.variable(name)?;
        let room = (self.symbols.size_at(table) / 8).min(MAX_SYSCALLS);
        let mut entries = self.space(memory).words(table, room as usize)?;
        // Constants without a symbol can follow the table. It reaches at least to the last handler
        // that is still the kernel's, and from there over whatever points out of the kernel.
        let is_handler = |&entry: &u64| {
            let found = self.symbols.resolve(VirtAddr(entry));
            found.is_some_and(|(name, start)| start.0 == entry && name.contains("sys_"))
        };
        let known = entries.iter().rposition(is_handler).map_or(0, |last| last + 1);
        let image = self.text()?.start..self.variable("_end")?.0;
        let is_foreign = |entry: &&u64| **entry >> 56 == 0xff && !image.contains(entry);
        entries.truncate(known + entries[known..].iter().take_while(is_foreign).count());
        if entries.is_empty() {
            return Err(ReadError::Damaged { what: "table of system calls", at: table });
        }
        Ok(entries)
    }

    /// The address and name of each loaded module whose `struct module` is in memory, whatever
    /// lists it is on. That structure holds a pointer to itself, which sysfs needs.
    pub fn modules_in_memory(
        &self,
        memory: &dyn PhysMemory,
    ) -> Result<Vec<(VirtAddr, GuestText)>, ReadError> {
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let (own_address, name) = (need!(layout.module_own_address), need!(layout.module_name));
        // The rest of the image's last large page stays mapped, and is put to other uses.
        let image_end = self.variable("_end")?.0.clamp(KERNEL_MAP.start, KERNEL_MAP.end);
        let start = image_end.next_multiple_of(2 << 20);
        let mut found = Vec::new();
        let mut bytes = [0; PAGE_SIZE as usize];
        self.tables.pages(memory, start..=MODULES_END, |page| {
            for offset in (0..page.size).step_by(bytes.len()) {
                if memory.read(page.physical + offset, &mut bytes).is_err() {
                    continue;
                }
                let first = (page.address + offset).0.wrapping_sub(own_address);
                for (index, word) in words(&bytes).into_iter().enumerate() {
                    if word == first.wrapping_add(index as u64 * 8) {
                        found.extend(loaded_module(space, VirtAddr(word), name));
                    }
                }
            }
            found.len() <= super::modules::MAX_MODULES
        });
        Ok(found)
    }

    /// The roots that a vCPU may have loaded: those that `tasks` own or borrow, and the kernel's own.
    pub fn owned_roots(
        &self,
        memory: &dyn PhysMemory,
        tasks: &[TaskInfo],
    ) -> Result<FxHashSet<u64>, ReadError> {
        let (layout, space) = (self.known_layout()?, self.space(memory));
        // `active_mm` follows `mm`, which inference relies on too.
        let borrowed = layout.task_active_mm.unwrap_or(layout.task_mm + 8);
        let mut spaces = FxHashSet::default();
        for task in tasks {
            spaces.extend(task.mm);
            spaces.extend(space.nullable(task.address + borrowed)?);
        }
        spaces.extend(self.symbols.address("efi_mm"));
        for name in ["poking_mm", "text_poke_mm"] {
            spaces.extend(self.symbols.address(name).and_then(|at| space.pointer(at).ok()));
        }
        let mut roots = FxHashSet::from_iter([self.tables.root.0]);
        roots.extend(spaces.into_iter().filter_map(|mm| self.mm_root(memory, mm).ok()));
        // The kernel starts on other tables, whose memory it frees when it has booted.
        if self.has_booted(memory) == Ok(false)
            && let Some(early) = self.symbols.address("early_top_pgt")
            && let Ok(root) = self.tables.translate(memory, early)
        {
            roots.insert(root.0);
        }
        Ok(roots)
    }

    /// Whether the kernel has allocated `root` for an address space, and not yet freed it.
    pub fn has_allocated_root(
        &self,
        memory: &dyn PhysMemory,
        root: u64,
    ) -> Result<bool, ReadError> {
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let (head, link) = (self.variable("pgd_list")?, need!(layout.page_list));
        let mut found = false;
        let limit = super::tasks::MAX_TASKS;
        space.each_in_list("list of address spaces", head, link, limit, |page| {
            found |= self.mm_root(memory, space.pointer(page + need!(layout.page_mm))?) == Ok(root);
            Ok(())
        })?;
        Ok(found)
    }
}

/// A `struct module` starts with its state.
fn loaded_module(space: Space, module: VirtAddr, name: u64) -> Option<(VirtAddr, GuestText)> {
    space.u32(module).ok().filter(|state| LOADED_STATES.contains(state))?;
    let name = space.text(module + name, MODULE_NAME_LENGTH).ok()?;
    let bytes = name.as_bytes();
    (!bytes.is_empty() && bytes.iter().all(u8::is_ascii_graphic)).then_some((module, name))
}
