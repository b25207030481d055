//! The named bits of CR0, CR4, EFER and RFLAGS (Intel SDM vol. 3, 2.2 to 2.5; AMD APM vol. 2, 3.1),
//! and the numbers of the MSRs that are watched.

use super::Reg;

pub const CR0_PE: u64 = 1 << 0;
pub const CR0_WP: u64 = 1 << 16;
pub const CR0_PG: u64 = 1 << 31;
pub const CR4_PSE: u64 = 1 << 4;
pub const CR4_PAE: u64 = 1 << 5;
pub const CR4_PGE: u64 = 1 << 7;
pub const CR4_LA57: u64 = 1 << 12;
pub const CR4_SMEP: u64 = 1 << 20;
pub const CR4_SMAP: u64 = 1 << 21;
pub const CR4_PKE: u64 = 1 << 22;
pub const EFER_LME: u64 = 1 << 8;
pub const EFER_LMA: u64 = 1 << 10;
pub const EFER_NXE: u64 = 1 << 11;
pub const RFLAGS_TF: u64 = 1 << 8;
pub const RFLAGS_AC: u64 = 1 << 18;
pub const DR6_STEPPED: u64 = 1 << 14;

pub const MSR_TSC: u32 = 0x10;
pub const MSR_EFER: u32 = 0xc000_0080;
pub const MSR_LSTAR: u32 = 0xc000_0082;

/// A bit's position, name and meaning.
pub type Bit = (u8, &'static str, &'static str);

const CR0: &[Bit] = &[
    (0, "PE", "protected mode"),
    (1, "MP", "WAIT honours TS"),
    (2, "EM", "x87 instructions trap"),
    (3, "TS", "the next FPU instruction traps"),
    (4, "ET", "387-style coprocessor"),
    (5, "NE", "x87 errors raise #MF"),
    (16, "WP", "ring 0 cannot write read-only pages"),
    (18, "AM", "alignment checks allowed"),
    (29, "NW", "no write-through"),
    (30, "CD", "caches disabled"),
    (31, "PG", "paging"),
];

const CR4: &[Bit] = &[
    (0, "VME", "virtual-8086 extensions"),
    (1, "PVI", "virtual interrupt flag in protected mode"),
    (2, "TSD", "RDTSC only in ring 0"),
    (3, "DE", "debugging extensions"),
    (4, "PSE", "4 MiB pages in 32-bit paging"),
    (5, "PAE", "64-bit page-table entries"),
    (6, "MCE", "machine-check exceptions"),
    (7, "PGE", "global pages"),
    (8, "PCE", "RDPMC in any ring"),
    (9, "OSFXSR", "FXSAVE and SSE"),
    (10, "OSXMMEXCPT", "SIMD errors raise #XM"),
    (11, "UMIP", "descriptor tables hidden from ring 3"),
    (12, "LA57", "5-level paging"),
    (13, "VMXE", "VMX"),
    (14, "SMXE", "safer mode extensions"),
    (16, "FSGSBASE", "ring 3 can set the FS and GS bases"),
    (17, "PCIDE", "CR3 carries a context id"),
    (18, "OSXSAVE", "XSAVE and XCR0"),
    (19, "KL", "Key Locker"),
    (20, "SMEP", "ring 0 cannot execute user pages"),
    (21, "SMAP", "ring 0 can access user pages only with AC set"),
    (22, "PKE", "protection keys for user pages"),
    (23, "CET", "control-flow enforcement"),
    (24, "PKS", "protection keys for kernel pages"),
    (25, "UINTR", "user interrupts"),
    (27, "LASS", "linear address-space separation"),
    (28, "LAM_SUP", "address masking for kernel pointers"),
    (32, "FRED", "flexible return and event delivery"),
];

const EFER: &[Bit] = &[
    (0, "SCE", "SYSCALL"),
    (8, "LME", "long mode enabled"),
    (10, "LMA", "long mode active"),
    (11, "NXE", "no-execute pages"),
    (12, "SVME", "SVM"),
    (13, "LMSLE", "segment limits in long mode"),
    (14, "FFXSR", "fast FXSAVE"),
    (15, "TCE", "translation cache extension"),
    (21, "AIBRSE", "automatic IBRS"),
];

const RFLAGS: &[Bit] = &[
    (0, "CF", "carry"),
    (2, "PF", "even parity"),
    (4, "AF", "half carry"),
    (6, "ZF", "zero"),
    (7, "SF", "negative"),
    (8, "TF", "single step"),
    (9, "IF", "interrupts enabled"),
    (10, "DF", "strings run downwards"),
    (11, "OF", "overflow"),
    (12, "IOPL0", "I/O privilege level, low bit"),
    (13, "IOPL1", "I/O privilege level, high bit"),
    (14, "NT", "nested task"),
    (16, "RF", "resume past a breakpoint"),
    (17, "VM", "virtual-8086 mode"),
    (18, "AC", "alignment check, or SMAP lifted"),
    (19, "VIF", "virtual interrupts enabled"),
    (20, "VIP", "virtual interrupt pending"),
    (21, "ID", "CPUID present"),
];

/// The named bits of `reg`; none for a register that is only a number.
pub fn table(reg: Reg) -> &'static [Bit] {
    match reg {
        Reg::Cr0 => CR0,
        Reg::Cr4 => CR4,
        Reg::Efer => EFER,
        Reg::Rflags => RFLAGS,
        _ => &[],
    }
}

/// The names of the bits that are set in `value`.
pub fn names(reg: Reg, value: u64) -> Vec<&'static str> {
    let set = table(reg).iter().filter(|(bit, ..)| value >> bit & 1 != 0);
    set.map(|(_, name, _)| *name).collect()
}
