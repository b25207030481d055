//! The Linux kernel's stacks: through ORC, or frame pointers in a kernel built with those,
//! across interrupts and stack switches, up to the registers of the user program.

use super::known::KnownFrame;
use super::orc::{Base, Entry, Format, FrameKind, OrcTable};
use super::{Chain, CodeAddress, MAX_FRAMES, Registers, Stack};
use crate::guest::linux::{Mismatch, PtRegs};
use crate::x86::Reg;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Kernel code and modules lie in the top 2 GiB.
const CODE: Range<u64> = 0xffff_ffff_8000_0000..u64::MAX;
const MAX_CACHED: usize = 1 << 16;

/// A kernel call chain, and where it leads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KernelChain {
    pub chain: Chain,
    /// The user program's registers, if the chain ends in an entry from user mode.
    pub user: Option<Registers>,
}

/// Unwinds the stacks of one running kernel.
#[derive(Debug, Clone)]
pub struct KernelUnwinder {
    method: Result<Method, Mismatch>,
    /// The kernel's own code; outside it are modules and generated code.
    text: [Range<u64>; 2],
    /// The return address of a task that has not run yet.
    first_return: Option<u64>,
    cache: FxHashMap<u64, Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Method {
    Orc(OrcTable, Format),
    FramePointers,
}

impl Method {
    /// The method by which all `known` frames unwind to their callers.
    fn choose(
        memory: &impl Stack,
        orc: Option<OrcTable>,
        known: &[KnownFrame],
    ) -> Result<Self, Mismatch> {
        let Some(table) = orc else {
            // Any function may use RBP so, and a few set up their frame too late for us to follow.
            let kept = known.iter().filter(|frame| frame.has_frame_pointer);
            let unwound = kept.filter(|frame| unwinds(frame, Some(FRAME_POINTER))).count();
            let mostly = 2 * unwound >= known.len().max(1);
            return mostly.then_some(Self::FramePointers).ok_or(Mismatch::NoUnwinder);
        };
        // The format that came furthest names the frame that fails.
        let mut furthest = 0;
        for format in Format::ALL {
            let entry =
                |frame: &KnownFrame| table.find(memory, format, frame.registers.get(Reg::Rip)?);
            let unwound = known.iter().take_while(|frame| unwinds(frame, entry(frame))).count();
            if unwound == known.len().max(1) {
                return Ok(Self::Orc(table, format));
            }
            furthest = furthest.max(unwound);
        }
        Err(Mismatch::Orc(known.get(furthest).map_or("any function", |frame| frame.function)))
    }
}

fn unwinds(frame: &KnownFrame, entry: Option<Entry>) -> bool {
    let mut registers = frame.registers;
    let step = entry.and_then(|entry| follow(frame, entry, &mut registers));
    step.is_some() && KnownFrame::is_caller(&registers)
}

/// Where one step of the walk arrives.
enum Step {
    Caller { after_call: bool },
    User,
    End,
}

impl KernelUnwinder {
    /// `symbol` gives the address of a kernel symbol.
    pub(super) fn new(
        memory: &impl Stack,
        symbol: impl Fn(&str) -> Option<u64>,
        known: &[KnownFrame],
    ) -> Self {
        let range = |start, end| Some(symbol(start)?..symbol(end)?);
        let orc = || {
            let addresses = range("__start_orc_unwind_ip", "__stop_orc_unwind_ip")?;
            let count = u32::try_from(addresses.end.checked_sub(addresses.start)? / 4).ok()?;
            let entries = symbol("__start_orc_unwind")?;
            Some(OrcTable { addresses: addresses.start, entries, count })
        };
        Self {
            method: Method::choose(memory, orc(), known),
            text: [range("_stext", "_etext"), range("_sinittext", "_einittext")]
                .map(Option::unwrap_or_default),
            first_return: symbol("ret_from_fork_asm").or_else(|| symbol("ret_from_fork")),
            cache: FxHashMap::default(),
        }
    }

    pub(super) fn checked(&self) -> Result<&'static str, &Mismatch> {
        match self.method.as_ref()? {
            Method::Orc(..) => Ok("ORC"),
            Method::FramePointers => Ok("frame pointers"),
        }
    }

    /// The chain of a task that is switched out, whose `thread.sp` is `sp`. There lie R15 to R12,
    /// RBX, RBP and a return address.
    pub fn switched_out(
        &mut self,
        memory: &impl Stack,
        sp: u64,
        module: impl FnMut(u64) -> Option<OrcTable>,
    ) -> KernelChain {
        let mut registers = Registers::default();
        registers.set(Reg::Rbp, memory.word(sp.wrapping_add(5 * 8), 8));
        registers.set(Reg::Rip, memory.word(sp.wrapping_add(6 * 8), 8));
        registers.set(Reg::Rsp, Some(sp.wrapping_add(7 * 8)));
        self.walk(memory, registers, registers.get(Reg::Rip) != self.first_return, module)
    }

    /// The chain of code that runs with `registers`. `module` finds the ORC table of the module
    /// that holds an address.
    pub fn walk(
        &mut self,
        memory: &impl Stack,
        mut registers: Registers,
        mut after_call: bool,
        mut module: impl FnMut(u64) -> Option<OrcTable>,
    ) -> KernelChain {
        let mut found = KernelChain { chain: Chain { frames: Vec::new(), cut: true }, user: None };
        let mut visited = Vec::new();
        while let Some(mut ip) = registers.get(Reg::Rip) {
            // A stub calls nothing, and counts as a part of the function that jumped to it.
            if !after_call && let Some(place) = memory.probed_place(ip) {
                ip = place.ip;
                let top = registers.get(Reg::Rsp).map(|top| top.wrapping_add(place.stack_bytes));
                registers.set(Reg::Rsp, top);
            }
            let place = (ip, registers.get(Reg::Rsp));
            let wild = after_call && !CODE.contains(&ip);
            if wild || visited.len() == MAX_FRAMES || visited.contains(&place) {
                break;
            }
            visited.push(place);
            let at = CodeAddress { ip, after_call };
            found.chain.frames.push(at);
            let Ok(method) = self.method else { break };
            let step = match self.entry(memory, at.within(), &mut module) {
                Some(entry) => follow(memory, entry, &mut registers),
                // A call through a wild pointer: its return address is on top of the stack.
                None if !CODE.contains(&ip) => follow(memory, JUST_CALLED, &mut registers),
                None => {
                    follow_frame_pointer(memory, &mut registers, method == Method::FramePointers)
                }
            };
            match step {
                Some(Step::Caller { after_call: called }) => after_call = called,
                Some(end) => {
                    found.user = matches!(end, Step::User).then_some(registers);
                    found.chain.cut = false;
                    break;
                }
                None => break,
            }
        }
        found
    }

    fn entry(
        &mut self,
        memory: &impl Stack,
        ip: u64,
        module: &mut impl FnMut(u64) -> Option<OrcTable>,
    ) -> Option<Entry> {
        let Ok(Method::Orc(table, format)) = self.method else { return None };
        if !self.text.iter().any(|text| text.contains(&ip)) {
            // Not cached: another module can be loaded at the same address.
            return module(ip)?.find(memory, format, ip).filter(|entry| *entry != Entry::Undefined);
        }
        if let Some(&entry) = self.cache.get(&ip) {
            return Some(entry);
        }
        if self.cache.len() == MAX_CACHED {
            self.cache.clear();
        }
        let entry = table.find(memory, format, ip)?;
        self.cache.insert(ip, entry);
        Some(entry)
    }
}

const JUST_CALLED: Entry = Entry::Frame {
    kind: FrameKind::Call,
    sp: (Base::Register(Reg::Rsp), 8),
    bp: (Base::Undefined, 0),
};

const FRAME_POINTER: Entry = Entry::Frame {
    kind: FrameKind::Call,
    sp: (Base::Register(Reg::Rbp), 16),
    bp: (Base::CallerSp, -16),
};

/// Turns `registers` into the caller's, as `entry` says.
fn follow(memory: &impl Stack, entry: Entry, registers: &mut Registers) -> Option<Step> {
    let (kind, sp, bp) = match entry {
        Entry::End => return Some(Step::End),
        Entry::Undefined => return None,
        Entry::Frame { kind, sp, bp } => (kind, sp, bp),
    };
    let read = |base: u64, offset: i64| memory.word(base.wrapping_add_signed(offset), 8);
    let old_bp = registers.get(Reg::Rbp);
    let sp = match sp {
        (Base::Register(base), offset) => registers.get(base)?.wrapping_add_signed(offset),
        (Base::AtBp, offset) => read(old_bp?, offset)?,
        (Base::AtSp, offset) => read(registers.get(Reg::Rsp)?, 0)?.wrapping_add_signed(offset),
        (Base::Undefined | Base::CallerSp, _) => return None,
    };
    let step = match kind {
        FrameKind::Call => {
            *registers = [(Reg::Rip, read(sp, -8)?), (Reg::Rsp, sp)].into_iter().collect();
            registers.set(Reg::Rbp, old_bp);
            Step::Caller { after_call: true }
        }
        FrameKind::Registers => leave_saved_registers(memory, sp, registers)?,
        FrameKind::Interrupt => leave_interrupt(memory, sp, registers)?,
    };
    match bp {
        (Base::Undefined, _) => {}
        (Base::CallerSp, offset) => registers.set(Reg::Rbp, Some(read(sp, offset)?)),
        (_, offset) => registers.set(Reg::Rbp, Some(read(old_bp?, offset)?)),
    }
    Some(step)
}

/// One step where no table says anything: generated code such as BPF keeps a frame pointer.
/// In a kernel that keeps them everywhere, a zero one ends the chain, and entry code leaves
/// the address of its `pt_regs` in RBP with the low bit set.
fn follow_frame_pointer(
    memory: &impl Stack,
    registers: &mut Registers,
    everywhere: bool,
) -> Option<Step> {
    match registers.get(Reg::Rbp)? {
        0 if everywhere => Some(Step::End),
        bp if everywhere && bp & 1 != 0 => leave_saved_registers(memory, bp - 1, registers),
        _ => follow(memory, FRAME_POINTER, registers),
    }
}

fn leave_saved_registers(memory: &impl Stack, at: u64, registers: &mut Registers) -> Option<Step> {
    for (index, reg) in (0..).zip(PtRegs::ORDER.into_iter().map_while(|slot| slot)) {
        registers.set(reg, Some(memory.word(at.wrapping_add(index * 8), 8)?));
    }
    leave_interrupt(memory, at.wrapping_add(PtRegs::RIP), registers)
}

fn leave_interrupt(memory: &impl Stack, at: u64, registers: &mut Registers) -> Option<Step> {
    let word = |index: u64| memory.word(at.wrapping_add(index * 8), 8);
    registers.set(Reg::Rip, Some(word(0)?));
    registers.set(Reg::Rsp, Some(word(3)?));
    match word(1)? as u16 {
        // A kernel thread's outermost frame is all zeros.
        0 if word(0)? == 0 => Some(Step::End),
        cs if cs & 3 == 3 => Some(Step::User),
        _ => Some(Step::Caller { after_call: false }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::unwind::StackCopy;
    use proptest::prelude::*;

    const BASE: u64 = 0xffff_ffff_8100_0000;
    const ADDRESSES: u64 = BASE + 0x1000;
    const ENTRIES: u64 = BASE + 0x1100;
    const STACK: u64 = BASE + 0x1200;
    const MODULE: u64 = 0xffff_ffff_c000_0000;

    /// A kernel with a function each 0x100 bytes, a module, and a stack on which the module's
    /// interrupt handler has broken into a system call.
    fn machine(format: Format) -> Vec<u8> {
        let mut bytes = vec![0; 0x2000];
        let mut put = |at: u64, value: &[u8]| {
            bytes[(at - BASE) as usize..][..value.len()].copy_from_slice(value);
        };
        let [call, regs, end] = if format == Format::EndBit { [0, 1, 4] } else { [2, 3, 1] };
        // The numbers of RSP and of the caller's stack pointer, from asm/orc_types.h.
        let [sp, caller] = if format == Format::Renumbered { [3, 0x80] } else { [5, 0x10] };
        // Code address, SP offset, BP offset, SP base | BP base << 4, flags.
        let rows = [
            (BASE, 24, -16, caller | sp, call),
            (BASE + 0x100, 16, -16, caller | 4, call),
            (BASE + 0x200, 0, 0, sp, regs),
            (BASE + 0x300, 8, 0, 0x09, call),
            (BASE + 0x400, 0, 0, 0x00, end),
            (BASE + 0x500, 0, 0, 0x00, 0),
            (MODULE, 8i16, 0i16, sp, call),
        ];
        for (index, (ip, sp, bp, bases, flags)) in (0..).zip(rows) {
            let at = ADDRESSES + index * 4;
            put(at, &(ip.wrapping_sub(at) as u32).to_le_bytes());
            put(
                ENTRIES + index * 6,
                &[sp.to_le_bytes(), bp.to_le_bytes(), [bases, flags]].concat(),
            );
        }
        let (interrupt, syscall) = (STACK + 0x108, STACK + 0x410);
        let words = [
            (STACK, BASE + 0x310),
            (STACK + 8, STACK + 0x100),
            (STACK + 0x100, BASE + 0x210),
            (interrupt + 128, BASE),
            (interrupt + 136, 0x10),
            (interrupt + 152, STACK + 0x300),
            (STACK + 0x308, STACK + 0x400),
            // The call is the last instruction of the function at 0x100.
            (STACK + 0x310, BASE + 0x200),
            (STACK + 0x408, BASE + 0x220),
            (syscall + 40, 0xb0b),
            (syscall + 128, 0x40_1000),
            (syscall + 136, 0x33),
            (syscall + 152, 0x7ffc_0000),
        ];
        for (at, value) in words {
            put(at, &value.to_le_bytes());
        }
        bytes
    }

    fn unwinder(memory: &StackCopy) -> KernelUnwinder {
        // push rbp; push rbx; ret
        let code = iced_x86::Decoder::with_ip(64, b"\x55\x53\xc3", BASE, 0).into_iter();
        let known = KnownFrame::after_prologue("first", &code.collect::<Vec<_>>()).unwrap();
        let symbol = |name: &str| match name {
            "_stext" => Some(BASE),
            "_etext" | "__start_orc_unwind_ip" => Some(ADDRESSES),
            "__stop_orc_unwind_ip" => Some(ADDRESSES + 6 * 4),
            "__start_orc_unwind" => Some(ENTRIES),
            _ => None,
        };
        KernelUnwinder::new(memory, symbol, &[known])
    }

    fn unwind(bytes: &[u8], ip: u64) -> KernelChain {
        let memory = StackCopy { start: BASE, bytes };
        let mut unwinder = unwinder(&memory);
        let module = OrcTable { addresses: ADDRESSES + 6 * 4, entries: ENTRIES + 6 * 6, count: 1 };
        let registers = [(Reg::Rip, ip), (Reg::Rsp, STACK)].into_iter().collect();
        unwinder.walk(&memory, registers, false, |ip| (ip >= MODULE).then_some(module))
    }

    fn ips(found: &KernelChain) -> Vec<u64> {
        found.chain.frames.iter().map(|frame| frame.ip).collect()
    }

    #[test]
    fn each_orc_format_leads_from_a_module_through_an_interrupt_to_user_mode() {
        for format in Format::ALL {
            let found = unwind(&machine(format), MODULE + 4);
            let callers = [0x310, 0x210, 0, 0x200, 0x220].map(|offset| BASE + offset);
            assert_eq!(ips(&found), [&[MODULE + 4], &callers[..]].concat());
            assert!(!found.chain.cut);
            let user = [Reg::Rip, Reg::Rsp, Reg::Rbx].map(|reg| found.user.unwrap().get(reg));
            assert_eq!(user, [Some(0x40_1000), Some(0x7ffc_0000), Some(0xb0b)]);

            assert!(!unwind(&machine(format), BASE + 0x400).chain.cut);
            assert!(unwind(&machine(format), BASE + 0x500).chain.cut);
        }
    }

    #[test]
    fn a_format_that_fails_the_known_frame_gives_no_callers() {
        let mut bytes = machine(Format::Renumbered);
        // A later kernel might call RSP 11.
        bytes[(ENTRIES - BASE) as usize + 4] = 0x8b;
        let memory = StackCopy { start: BASE, bytes: &bytes };
        assert_eq!(unwinder(&memory).checked(), Err(&Mismatch::Orc("first")));
        let found = unwind(&bytes, MODULE);
        assert_eq!((ips(&found), found.chain.cut), (vec![MODULE], true));
    }

    #[test]
    fn a_call_through_a_null_pointer_keeps_its_callers() {
        assert_eq!(ips(&unwind(&machine(Format::EndType), 0))[..2], [0, BASE + 0x310]);
    }

    #[test]
    fn a_missing_page_or_a_loop_cuts_the_chain() {
        let mut bytes = machine(Format::EndType);
        let found = unwind(&bytes[..0x1500], MODULE);
        assert_eq!((found.chain.frames.len(), found.chain.cut, found.user), (4, true, None));

        // The interrupt's frame names the handler itself.
        bytes[0x1388..][..8].copy_from_slice(&MODULE.to_le_bytes());
        bytes[0x13a0..][..8].copy_from_slice(&STACK.to_le_bytes());
        let found = unwind(&bytes, MODULE);
        assert_eq!((found.chain.frames.len(), found.chain.cut), (3, true));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(5),
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_tables_and_stacks_give_a_bounded_chain(
            damage in prop::collection::vec((0x1000..0x1700usize, any::<u8>()), 1..200),
        ) {
            let mut bytes = machine(Format::EndType);
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            let frames = unwind(&bytes, MODULE).chain.frames.len();
            prop_assert!((1..=MAX_FRAMES).contains(&frames));
        }
    }
}
