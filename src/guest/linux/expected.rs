//! The offsets, enumerators and parameters that guestscope takes for granted, and checks against BTF.

use super::Feature;

/// Offsets and sizes that are constants in our code, spelt as in the table of [`Layout`]. Those of a
/// structure that the kernel does not have are passed over.
#[rustfmt::skip]
pub(super) const CONSTANTS: &[(Feature, &[(&str, u64)])] = &[
    (Feature::SavedRegisters, &[
        ("pt_regs", 168), ("pt_regs.ax", 80), ("pt_regs.orig_ax", 120), ("pt_regs.ip", 128),
        ("pt_regs.cs", 136), ("pt_regs.flags", 144), ("pt_regs.sp", 152),
    ]),
    (Feature::Signals, &[("ksignal.info", 32), ("kernel_siginfo", 48)]),
    (Feature::Descriptors, &[("fdtable.max_fds", 0)]),
    (Feature::ContainerPids, &[("upid", 16), ("upid.nr", 0)]),
    (Feature::Mappings, &[
        ("maple_node", 256), ("maple_range_64.pivot", 8), ("maple_range_64.slot", 128),
        ("maple_arange_64.pivot", 8), ("maple_arange_64.slot", 80), ("vm_special_mapping.name", 0),
    ]),
    (Feature::CachedFiles, &[
        ("xa_node.shift", 0), ("xa_node.slots", 40), ("xa_node.marks", 552),
        ("vdso_image.data", 0), ("vdso_image.size", 8),
    ]),
    (Feature::HiddenProcesses, &[("xa_node.slots", 40), ("xa_node.marks", 552)]),
    (Feature::Modules, &[
        ("mod_kallsyms.symtab", 0), ("mod_kallsyms.num_symtab", 8), ("mod_kallsyms.strtab", 16),
    ]),
    (Feature::Log, &[
        ("printk_ringbuffer.desc_ring.head_id", 24), ("printk_ringbuffer.desc_ring.tail_id", 32),
        ("prb_desc", 24), ("prb_desc.text_blk_lpos.begin", 8), ("prb_desc.text_blk_lpos.next", 16),
        ("printk_info.ts_nsec", 8), ("printk_info.text_len", 16), ("printk_info.facility", 18),
        ("printk_log.ts_nsec", 0), ("printk_log.len", 8), ("printk_log.text_len", 10),
    ]),
];

/// The same for the values of enumerations.
pub(super) const ENUMERATORS: &[(Feature, &str, u64)] = &[
    (Feature::Mappings, "maple_leaf_64", 1),
    (Feature::Mappings, "maple_range_64", 2),
    (Feature::Mappings, "maple_arange_64", 3),
    (Feature::HiddenProcesses, "PIDTYPE_PID", 0),
    (Feature::Modules, "MOD_TEXT", 0),
    (Feature::Log, "desc_committed", 1),
    (Feature::Log, "desc_finalized", 2),
];

/// How the parameters of each function whose arguments a probe reads have to start. `int` is any
/// integer. Forms from different releases are separated by `|`.
pub(super) const PARAMETERS: &[(&str, &str)] = &[
    ("__mmdrop", "*mm_struct"),
    ("__set_task_comm", "*task_struct, *char"),
    ("__warn", "*char, int, *void, int, *pt_regs"),
    ("arch_prepare_kprobe", "*kprobe"),
    ("compat_start_thread", "*pt_regs, int, int"),
    ("do_exit", "int"),
    ("do_fast_syscall_32", "*pt_regs"),
    ("do_int80_emulation", "*pt_regs"),
    ("do_int80_syscall_32", "*pt_regs"),
    ("do_page_fault", "*pt_regs, int"),
    ("do_signal_stop", "int"),
    ("do_syscall_64", "*pt_regs|int, *pt_regs"),
    ("exc_page_fault", "*pt_regs, int"),
    ("free_module", "*module"),
    ("get_signal", "*ksignal"),
    ("int80_emulation", "*pt_regs"),
    ("module_bug_cleanup", "*module"),
    ("native_write_cr0", "int"),
    ("native_write_cr4", "int"),
    ("oops_end", "int, *pt_regs"),
    ("panic", "*char"),
    ("start_thread", "*pt_regs, int, int"),
    ("switch_mm_irqs_off", "*mm_struct, *mm_struct"),
    ("vpanic", "*char, *__va_list_tag"),
    ("wake_up_new_task", "*task_struct"),
];

/// The structures, enumerators and functions that BTF is asked about.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let constants = CONSTANTS.iter().flat_map(|(_, constants)| *constants);
    let structures = constants.map(|(path, _)| structure_of(path));
    let enumerators = ENUMERATORS.iter().map(|(_, name, _)| *name).chain(["PG_uptodate"]);
    structures.chain(enumerators).chain(PARAMETERS.iter().map(|(function, _)| *function))
}

pub(super) fn structure_of(path: &str) -> &str {
    path.split_once('.').map_or(path, |(structure, _)| structure)
}
