//! The registers that the kernel keeps for a thread: its program's, from when it entered the kernel,
//! and the kernel's own, from when it was switched out.

use super::ProcessReader;
use crate::guest::linux::{PtRegs, ReadError, error::need, space::u64_at};
use crate::x86::{Reg, VirtAddr};

/// What a switch leaves on top of the stack, from the lowest address on.
const SWITCH_FRAME: [Reg; 7] =
    [Reg::R15, Reg::R14, Reg::R13, Reg::R12, Reg::Rbx, Reg::Rbp, Reg::Rip];
/// The area of FXSAVE, with which that of XSAVE starts (Intel SDM vol. 1, 10.5.1 and 13.4.2).
const FXSAVE_SIZE: usize = 512;
const MXCSR: std::ops::Range<usize> = 24..32;
const XMM: std::ops::Range<usize> = 160..416;

#[derive(Debug, Clone)]
pub struct UserState {
    pub registers: Vec<(Reg, u64)>,
    /// The number of the system call that the thread is in, and else -1.
    pub orig_ax: u64,
}

impl UserState {
    pub fn get(&self, reg: Reg) -> Option<u64> {
        self.registers.iter().find(|(known, _)| *known == reg).map(|(_, value)| *value)
    }
}

impl ProcessReader<'_> {
    /// Without types, the segment registers other than CS and SS are left out.
    pub fn user_state(&self, task: VirtAddr) -> Result<UserState, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let at = self.kernel.user_frame(space.memory, task)?;
        let frame = PtRegs::read(space.memory, space.tables, at);
        let frame = frame.ok_or(ReadError::Damaged { what: "stack of a thread", at })?;
        let saved = PtRegs::ORDER.into_iter().flatten();
        let mut registers: Vec<_> = saved.map(|reg| (reg, frame.value(reg))).collect();
        let segments = [
            (Reg::FsBase, layout.task_fs_base, u64::MAX),
            (Reg::GsBase, layout.task_gs_base, u64::MAX),
            (Reg::Ds, layout.task_ds, 0xffff),
            (Reg::Es, layout.task_es, 0xffff),
            (Reg::Fs, layout.task_fs_selector, 0xffff),
            (Reg::Gs, layout.task_gs_selector, 0xffff),
        ];
        for (reg, offset, mask) in segments {
            if let Some(offset) = offset {
                registers.push((reg, space.u64(task + offset)? & mask));
            }
        }
        Ok(UserState { registers, orig_ax: frame.orig_ax() })
    }

    /// Those with which a thread that is not running will go on in the kernel.
    pub fn kernel_registers(&self, task: VirtAddr) -> Result<Vec<(Reg, u64)>, ReadError> {
        let layout = self.layout;
        let frame = self.space.pointer(task + need!(layout.task_thread_sp))?;
        let words = self.space.words(frame, SWITCH_FRAME.len())?;
        let above = (Reg::Rsp, (frame + words.len() as u64 * 8).0);
        Ok(SWITCH_FRAME.into_iter().zip(words).chain([above]).collect())
    }

    /// The x87 and SSE registers of a thread that is not running, in the format of FXSAVE.
    pub fn floating_point(&self, task: VirtAddr, has_xsave: bool) -> Result<Vec<u8>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        // From Linux 6.16 it follows the task.
        let fpu = task + layout.task_fpu.unwrap_or(need!(layout.task_size));
        let area = match layout.fpu_state {
            Some(pointer) => space.pointer(fpu + pointer)? + need!(layout.fpu_state_registers),
            None => fpu + need!(layout.fpu_inline_state),
        };
        let mut bytes = space.bytes(area, FXSAVE_SIZE + if has_xsave { 8 } else { 0 })?;
        // XSAVE does not write the parts that are in their initial state.
        let written = u64_at(&bytes, FXSAVE_SIZE).unwrap_or(u64::MAX);
        bytes.truncate(FXSAVE_SIZE);
        if written & 1 == 0 {
            bytes[..MXCSR.start].fill(0);
            bytes[MXCSR.end..XMM.start].fill(0);
            bytes[..2].copy_from_slice(&0x37f_u16.to_le_bytes());
        }
        if written & 2 == 0 {
            bytes[XMM].fill(0);
        }
        Ok(bytes)
    }
}
