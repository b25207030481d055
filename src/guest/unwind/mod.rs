//! Call chains: by frame pointer, by DWARF call-frame information, and by the kernel's ORC tables.
//! Stacks belong to the guest, so every walk is bounded, and one that cannot go on is marked as cut.

mod cfi;
mod kernel;
mod known;
mod linux;
mod orc;
mod program;

pub use cfi::CallFrames;
pub use kernel::{KernelChain, KernelUnwinder};
pub use linux::LinuxStacks;
pub use orc::OrcTable;
pub use program::{Code, StackCopy, by_call_frames, by_frame_pointer, skipped_caller};

use crate::guest::linux::resident;
use crate::x86::{CpuState, PageTable, PhysMemory, ProbedPlace, Reg, RegValues, VirtAddr};

/// The most frames that one walk returns.
pub const MAX_FRAMES: usize = 512;

/// One frame's place in the code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CodeAddress {
    pub ip: u64,
    /// Whether `ip` follows a call. Otherwise it is the instruction that was about to run.
    pub after_call: bool,
}

impl CodeAddress {
    /// An address inside the instruction that this frame is executing. A call that never
    /// returns can be its function's last instruction, so its return address names the wrong one.
    pub fn within(self) -> u64 {
        self.ip.wrapping_sub(self.after_call.into())
    }
}

/// A call chain, innermost frame first.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Chain {
    pub frames: Vec<CodeAddress>,
    /// Whether the walk stopped before the outermost frame.
    pub cut: bool,
}

/// The general registers and RIP of one frame, as far as they are known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Registers {
    values: [u64; Self::COUNT],
    known: u32,
}

impl Registers {
    const COUNT: usize = Reg::Rip as usize + 1;

    pub fn get(&self, reg: Reg) -> Option<u64> {
        let value = self.values.get(reg as usize)?;
        (self.known >> reg as usize & 1 != 0).then_some(*value)
    }

    /// Sets a general register or RIP, or forgets it. Other registers play no part in unwinding.
    pub fn set(&mut self, reg: Reg, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(reg as usize) {
            *slot = value.unwrap_or(0);
            self.known &= !(1 << reg as usize);
            self.known |= u32::from(value.is_some()) << reg as usize;
        }
    }
}

impl FromIterator<(Reg, u64)> for Registers {
    fn from_iter<I: IntoIterator<Item = (Reg, u64)>>(values: I) -> Self {
        let mut registers = Self::default();
        for (reg, value) in values {
            registers.set(reg, Some(value));
        }
        registers
    }
}

impl From<&CpuState> for Registers {
    fn from(cpu: &CpuState) -> Self {
        Reg::ALL[..Self::COUNT].iter().filter_map(|&reg| Some((reg, cpu.get(reg)?))).collect()
    }
}

impl From<&RegValues> for Registers {
    fn from(values: &RegValues) -> Self {
        values.iter().map(|(reg, words)| (reg, words[0])).collect()
    }
}

/// Memory that holds a stack.
pub trait Stack {
    /// The little-endian value of `size` bytes, at most eight, at `address`.
    fn word(&self, address: u64, size: u8) -> Option<u64>;

    /// As [`PhysMemory::probed_place`].
    fn probed_place(&self, _ip: u64) -> Option<ProbedPlace> {
        None
    }
}

/// The stack of a machine that stands still, read through its page tables.
pub struct LiveStack<'a, M: ?Sized> {
    pub memory: &'a M,
    pub tables: PageTable,
}

impl<M: PhysMemory + ?Sized> Stack for LiveStack<'_, M> {
    fn word(&self, address: u64, size: u8) -> Option<u64> {
        let mut bytes = [0; 8];
        let wanted = bytes.get_mut(..size.into())?;
        resident::read(self.tables, self.memory, VirtAddr(address), wanted).ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    fn probed_place(&self, ip: u64) -> Option<ProbedPlace> {
        self.memory.probed_place(ip)
    }
}
