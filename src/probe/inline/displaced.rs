//! The instructions that give way to the jump to a stub, and that the stub runs in their place.

use crate::probe::FixedCode;
use crate::probe::emulate::{self, Safety};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};
use std::ops::Range;

pub const JUMP_BYTES: u64 = 5;
/// The functions that one function may jump to: its rarely run parts, and those of its tail calls.
const MAX_PARTS: usize = 32;

/// Why a probe takes an exit at each hit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum NotInline {
    #[error("the kernel uses the addresses where the stubs would lie")]
    AddressesTaken,
    #[error("there is no room for more stubs")]
    NoRoom,
    #[error("its instructions cannot be moved to a stub")]
    Immovable,
    #[error("a branch may land among the instructions that a jump would replace")]
    BranchTarget,
    #[error("the guest may have been interrupted among the instructions that a jump would replace")]
    Interrupted,
    #[error("its code can run before the kernel's page tables and per-CPU data are in place")]
    EntryCode,
    #[error("what it records needs more than a stub can read")]
    NeedsHost,
    #[error("another probe is on the same instructions")]
    Shared,
    #[error("a stub needs more of the kernel's layout than is known")]
    Layout,
}

impl From<iced_x86::IcedError> for NotInline {
    fn from(error: iced_x86::IcedError) -> Self {
        log::debug!("cannot assemble a stub: {error}");
        Self::Immovable
    }
}

/// The start and the bytes of the function that holds an address.
pub type ReadFunction<'a> = &'a mut dyn FnMut(u64) -> Option<(u64, Vec<u8>)>;

#[derive(Debug, Clone)]
pub struct Displaced {
    pub instructions: Vec<Instruction>,
    pub bytes: Range<u64>,
}

fn decode(address: u64, code: &[u8]) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter()
}

impl Displaced {
    /// The instructions from `site` on. The kernel finds the handler of a fault by its address, so
    /// one that follows a pointer is moved only at a site that we know, and the user has not chosen: `is_known`.
    pub fn at(
        site: u64,
        is_known: bool,
        fixed: &FixedCode,
        read: ReadFunction,
    ) -> Result<Self, NotInline> {
        let (start, code) = read(site).ok_or(NotInline::Immovable)?;
        let function = start..start.saturating_add(code.len() as u64);
        let rest = code.get(site.wrapping_sub(start) as usize..).ok_or(NotInline::Immovable)?;
        let mut displaced = Self { instructions: Vec::new(), bytes: site..site };
        for instruction in decode(site, rest) {
            let is_last = instruction.next_ip().wrapping_sub(site) >= JUMP_BYTES;
            let is_movable = match instruction.flow_control() {
                FlowControl::Next => is_plain(&instruction, is_known),
                FlowControl::Call => is_last && is_plain(&instruction, false),
                FlowControl::ConditionalBranch => is_last && instruction.is_jcc_short_or_near(),
                // One that leaves the function may be a kprobe's, which the guest will take out.
                FlowControl::UnconditionalBranch => {
                    let is_ours = is_known && instruction.ip() == site && instruction.is_jmp_near();
                    is_last && (is_ours || function.contains(&instruction.near_branch_target()))
                }
                _ => false,
            };
            if !is_movable || fixed.rewritten.contains_key(&instruction.ip()) {
                break;
            }
            displaced.instructions.push(instruction);
            displaced.bytes.end = instruction.next_ip();
            if is_last {
                let is_entered = displaced.instructions.len() > 1
                    && displaced.may_be_entered((start, code.clone()), fixed, read);
                return if is_entered { Err(NotInline::BranchTarget) } else { Ok(displaced) };
            }
        }
        Err(NotInline::Immovable)
    }

    /// Whether code that goes on at `ip` would run a part of the jump.
    pub fn has_inside(&self, ip: u64) -> bool {
        ip > self.bytes.start && ip < self.bytes.end
    }

    /// Whether a branch of `function`, or of a part that the compiler has split off, can lead inside.
    fn may_be_entered(
        &self,
        function: (u64, Vec<u8>),
        fixed: &FixedCode,
        read: ReadFunction,
    ) -> bool {
        let mut parts = vec![function];
        let mut next = 0;
        while let Some((start, code)) = parts.get(next).cloned() {
            for instruction in decode(start, &code) {
                let is_table = instruction.flow_control() == FlowControl::IndirectBranch
                    && instruction.memory_index() != Register::None;
                let label = fixed.rewritten.get(&instruction.ip()).copied().flatten();
                let target = label.unwrap_or(instruction.near_branch_target());
                if (is_table && next == 0) || self.has_inside(target) {
                    return true;
                }
                let is_jump = target != 0 && instruction.mnemonic() != Mnemonic::Call;
                let holds = |(start, code): &(u64, Vec<u8>)| {
                    target.wrapping_sub(*start) < code.len() as u64
                };
                if next == 0 && is_jump && !parts.iter().any(holds) {
                    if parts.len() == MAX_PARTS {
                        return true;
                    }
                    parts.extend(read(target));
                }
            }
            next += 1;
        }
        false
    }
}

/// Linux changes a LOCK prefix in place when a second CPU comes online.
fn is_plain(instruction: &Instruction, may_fault: bool) -> bool {
    let is_locked = instruction.has_lock_prefix() || emulate::is_unlocked(instruction);
    let safety = emulate::safety_of_any(instruction).filter(|_| !is_locked);
    safety.is_some_and(|safety| may_fault || safety == Safety::Certain)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length of what is displaced at the start of `code`, whose cold part lies at 0x2000.
    fn length(code: &[u8], cold: &[u8], labels: &[(u64, Option<u64>)]) -> Result<u64, NotInline> {
        let fixed = FixedCode { rewritten: labels.iter().copied().collect(), may_store: true };
        let read = &mut |at: u64| match at >> 12 {
            1 => Some((0x1000, code.to_vec())),
            2 => Some((0x2000, cold.to_vec())),
            _ => None,
        };
        Displaced::at(0x1000, false, &fixed, read).map(|it| it.bytes.end - it.bytes.start)
    }

    #[test]
    fn whole_instructions_are_displaced_and_only_the_last_may_branch() {
        // push r15; push r14; mov rbx, rdi; ret
        assert_eq!(length(b"\x41\x57\x41\x56\x48\x89\xfb\xc3", b"", &[]), Ok(7));
        // mov rbx, rdi; call
        assert_eq!(length(b"\x48\x89\xfb\xe8\0\x70\0\0", b"", &[]), Ok(8));
        // test eax, eax; jz; xor eax, eax; ret
        assert_eq!(length(b"\x85\xc0\x74\x02\x31\xc0\xc3", b"", &[]), Err(NotInline::Immovable));
        // mov rbx, rdi; mov eax, [rdi]
        assert_eq!(length(b"\x48\x89\xfb\x8b\x07\xc3", b"", &[]), Err(NotInline::Immovable));
        // mov rbx, rdi; a jump label
        let label = [(0x1003, Some(0x1005))];
        assert_eq!(length(b"\x48\x89\xfb\x66\x90\xc3", b"", &label), Err(NotInline::Immovable));
    }

    #[test]
    fn no_branch_may_land_inside() {
        // mov rbx, rdi; again: xor eax, eax; then the end that is given
        let with = |end: &[u8], cold: &[u8], labels: &[(u64, Option<u64>)]| {
            length(&[b"\x48\x89\xfb\x31\xc0", end].concat(), cold, labels)
        };
        let to_cold = b"\xe9\xf6\x0f\0\0";
        assert_eq!(with(to_cold, b"\xc3", &[]), Ok(5));
        assert_eq!(with(to_cold, b"\xe9\xfe\xef\xff\xff", &[]), Err(NotInline::BranchTarget));
        assert_eq!(with(b"\xeb\xfc", b"", &[]), Err(NotInline::BranchTarget));
        assert_eq!(with(b"\x66\x90", b"", &[(0x1005, Some(0x1003))]), Err(NotInline::BranchTarget));
        // jmp [rax * 8]
        assert_eq!(with(b"\xff\x24\xc5\0\0\0\0", b"", &[]), Err(NotInline::BranchTarget));
    }
}
