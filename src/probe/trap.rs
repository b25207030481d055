//! The two ways to make a vCPU stop at an instruction: a patch, and a debug register.

use serde::{Deserialize, Serialize};

/// The port that a patch writes to. Linux uses it for nothing.
pub const PORT: u16 = 0xeb;
/// The longest instruction that there is, and so the longest patch.
pub const MAX_LENGTH: usize = 15;

/// The mechanisms that work on this host, each with what one exit costs the guest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mechanisms {
    pub patch_ns: Option<u64>,
    pub debug_register_ns: Option<u64>,
    /// What it costs the guest to read CR4. On AMD processors, KVM takes an exit for that.
    pub cr4_read_ns: u64,
    /// Whether a single step in ring 0 stops after exactly one instruction.
    pub steps_kernel: bool,
    /// Whether a trap flag in ring 3 stops the vCPU for us. If not, the guest gets the trap.
    pub steps_programs: bool,
}

/// Which mechanisms may be used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbePolicy {
    #[default]
    Auto,
    DebugRegs,
    Patch,
    None,
    Inline,
}

/// An `out imm8, al` of `length` bytes, from 2 to 15, padded with segment prefixes.
pub fn patch_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0x2e; length - 2];
    bytes.extend([0xe6, PORT as u8]);
    bytes
}
