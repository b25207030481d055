//! Changes of CR0, CR4 and EFER. A probe on the kernel's own writer names the code that did it;
//! any other change is noticed by comparing the registers at the next exit.

use crate::trace::{Changed, RegisterChange};
use crate::x86::{CpuState, Reg, bits};

const WATCHED: [Reg; 3] = [Reg::Cr0, Reg::Cr4, Reg::Efer];
/// Without INVPCID, each global TLB flush turns CR4.PGE off and on again. A change of that bit
/// alone counts once it has lasted for this many exits.
const PGE_SETTLE_EXITS: u8 = 16;

#[derive(Default)]
pub struct ControlRegisters {
    /// The values as the trace has them.
    reported: Option<[u64; 3]>,
    /// The value that a register keeps until a write that we have reported is carried out.
    outgoing: [Option<u64>; 3],
    pge_exits: u8,
    /// The CPU is on its way through a reset. Only what differs afterwards is a change.
    pub offline: bool,
    /// EFER is being written, which a stub cannot see.
    pub efer_is_stale: bool,
}

impl ControlRegisters {
    /// The changes since the last call. At a probe, any write that an earlier probe announced has
    /// happened, or never will.
    pub fn compare(&mut self, cpu: &CpuState, at_probe: bool) -> Vec<RegisterChange> {
        let mut changes = Vec::new();
        if self.offline {
            return changes;
        }
        let now = [cpu.cr0, cpu.cr4, cpu.efer];
        let reported = self.reported.get_or_insert(now);
        let only_pge = now[1] ^ reported[1] == bits::CR4_PGE;
        self.pge_exits = if only_pge { self.pge_exits + 1 } else { 0 };
        for (index, reg) in WATCHED.into_iter().enumerate() {
            let underway = self.outgoing[index] == Some(now[index]) && !at_probe;
            self.outgoing[index].take_if(|_| !underway);
            let flush = reg == Reg::Cr4 && only_pge && self.pge_exits < PGE_SETTLE_EXITS;
            if now[index] != reported[index] && !underway && !flush {
                let old = std::mem::replace(&mut reported[index], now[index]);
                let register = Changed::Control(reg);
                changes.push(RegisterChange { register, old, new: now[index], by: None });
            }
        }
        self.pge_exits %= PGE_SETTLE_EXITS;
        changes
    }

    /// CR0, CR4 and EFER as a stub may find them without an exit. `cpu` has them as they are.
    pub fn expected(&mut self, cpu: [u64; 3], compares: bool) -> [u64; 3] {
        let [cr0, cr4, efer] = self.reported.filter(|_| compares && !self.offline).unwrap_or(cpu);
        // No CR0 is zero, so the next stub exits.
        [if std::mem::take(&mut self.efer_is_stale) { 0 } else { cr0 }, cr4, efer]
    }

    /// The running code is about to write `new` to CR0 or CR4. Returns the change, if that is one.
    pub fn announce(&mut self, cpu: &CpuState, reg: Reg, new: u64) -> Option<RegisterChange> {
        let index = usize::from(reg == Reg::Cr4);
        let reported = self.reported.as_mut().filter(|_| !self.offline)?;
        let ignored = if reg == Reg::Cr4 { bits::CR4_PGE } else { 0 };
        if (new ^ reported[index]) & !ignored == 0 {
            return None;
        }
        let old = std::mem::replace(&mut reported[index], new);
        self.outgoing[index] = cpu.get(reg);
        Some(RegisterChange { register: Changed::Control(reg), old, new, by: None })
    }

    /// An `msr` event has told of this value. The `kvm_run` page shows it from the next exit on.
    pub fn efer_written(&mut self, value: u64) {
        if let (Some(reported), false) = (&mut self.reported, self.offline) {
            reported[2] = value & !bits::EFER_LMA | reported[2] & bits::EFER_LMA;
        }
    }
}
