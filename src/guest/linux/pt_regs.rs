//! `struct pt_regs`: the registers that Linux saves when a program or an interrupt enters it.

use crate::x86::{CpuState, PageTable, PhysMemory, Reg, VirtAddr};
use zerocopy::IntoBytes;

/// The code selector of 32-bit programs.
pub const USER32_CS: u64 = 0x23;

#[derive(Debug, Clone, Copy)]
pub struct PtRegs([u64; Self::ORDER.len()]);

impl PtRegs {
    /// Its words. `orig_ax` is no register.
    #[rustfmt::skip]
    pub const ORDER: [Option<Reg>; 21] = {
        use Reg::*;
        [
            Some(R15), Some(R14), Some(R13), Some(R12), Some(Rbp), Some(Rbx), Some(R11), Some(R10),
            Some(R9), Some(R8), Some(Rax), Some(Rcx), Some(Rdx), Some(Rsi), Some(Rdi), None,
            Some(Rip), Some(Cs), Some(Rflags), Some(Rsp), Some(Ss),
        ]
    };
    pub const SIZE: u64 = size_of::<Self>() as u64;
    /// Where RIP, CS, RFLAGS, RSP and SS start, which the processor pushes.
    pub const RIP: u64 = 16 * 8;
    pub const RFLAGS: u64 = 18 * 8;
    pub const ORIG_AX: u64 = 15 * 8;

    /// None for a register that is not saved.
    pub fn offset(reg: Reg) -> Option<u64> {
        Some(8 * Self::ORDER.iter().position(|&slot| slot == Some(reg))? as u64)
    }

    pub fn read(
        memory: &(impl PhysMemory + ?Sized),
        tables: PageTable,
        at: VirtAddr,
    ) -> Option<Self> {
        let mut words = [0; Self::ORDER.len()];
        tables.read(memory, at, words.as_mut_bytes()).ok()?;
        Some(Self(words))
    }

    /// None for a register that is not saved.
    pub fn get(&self, reg: Reg) -> Option<u64> {
        let word = self.0[Self::offset(reg)? as usize / 8];
        // FRED keeps more in the upper bits of the selectors.
        Some(if matches!(reg, Reg::Cs | Reg::Ss) { word & 0xffff } else { word })
    }

    /// A general register, RIP, RFLAGS or CS.
    pub fn value(&self, reg: Reg) -> u64 {
        self.get(reg).unwrap_or(0)
    }

    /// The number of the system call; -1 for an interrupt.
    pub fn orig_ax(&self) -> u64 {
        self.0[Self::ORIG_AX as usize / 8]
    }

    pub fn is_from_user(&self) -> bool {
        self.value(Reg::Cs) & 3 == 3
    }

    /// `cpu`, with the general registers, RIP and RFLAGS as they were saved.
    pub fn restore(&self, cpu: &CpuState) -> CpuState {
        CpuState {
            general: std::array::from_fn(|number| self.value(Reg::ALL[number])),
            rip: self.value(Reg::Rip),
            rflags: self.value(Reg::Rflags),
            ..cpu.clone()
        }
    }
}
