//! The number and field order of everything in a record. To add a kind, give it the next number;
//! to add a field, append it. Older files read it as zero, `None` or empty; older readers skip it.
//! A new variant may have fields only in `Kind`, `Notice` and `ExitStatus`, which end a record.
//! `block.rs` also decodes kinds 3 to 5 by itself, for speed.

use super::{
    copied::Copied,
    event::*,
    frame::*,
    pt::*,
    rings::*,
    vm_exit::*,
    wire::{Decoder, Encoder, UNKNOWN, Wire, wire_enum, wire_struct},
};
use crate::x86::{Reg, RegMask, RegValues};

wire_enum! {
    Kind {
        0 => End,
        1 => Task(task),
        2 => Symbol(symbol),
        3 => Sample(sample),
        4 => Switch(switch),
        5 => Cr3 { prev },
        6 => SpaceFreed { root },
        7 => Fork { child },
        8 => Exec(exec),
        9 => Exit(status),
        10 => Register(change),
        11 => SyscallEnter(call),
        12 => SyscallExit(result),
        13 => Fault { address, error_code, ip },
        14 => Crash(crash),
        15 => Lost { count, reason },
        16 => Console(bytes),
        17 => Notice(notice),
        20 => Pt(packets),
        21 => Code(page),
        22 => Executed(counts),
        23 => Stretch(flow),
        30 => Mappings(mappings),
        31 => GuestFile(file),
        32 => Counts { task, counts },
        33 => VmExit(exit),
        34 => SwitchCounts(counts),
        35 => Gone,
        36 => Signal(signal),
        39 => Wakeup { target, in_interrupt },
        40 => Sleep(sleep),
        41 => Rings(contents),
    }

    Notice {
        0 => Exact,
        1 => Inexact(reason),
        2 => Booted,
        3 => Warning(message),
        4 => Fact { name, value },
        5 => KernelEnded,
        9 => Waiting(message),
    }

    Source {
        0 => Probe,
        1 => Sample,
        2 => Step,
        3 => Pt,
        4 => PtSoft,
        5 => Vmm,
        6 => Tracepoint,
    }

    TaskRole { 0 => User, 1 => Kernel, 2 => Idle, }
    Trigger { 0 => Timer, 1 => Event(index), }
    ExitStatus { 0 => Code(code), 1 => Signal(signal), }
    Extension { 0 => Vmx, 1 => Svm, }
    FieldValue { 0 => Unreadable, 1 => Signed(number), 2 => Unsigned(number), 3 => Hex(number), 4 => Text(text), }
    Abi { 0 => X86_64, 1 => I386, }
    CrashKind { 0 => Panic, 1 => Oops, 2 => Warning, 3 => TripleFault, 4 => Unrunnable, }
}

wire_struct! {
    Task { id, process, parent, pid, tid, ppid, container_pid, name, role, root, bits }
    Symbol { id, name, object, start, file, line, offset }
    SampleDetail { user_regs, stack, stack_cut, args, instruction, stack_copy, fields, returned }
    Returned { value, duration_ns }
    Instruction { bytes, bits }
    StackSnapshot { regs, bits, user, bytes }
    Mapping { start, end, offset, path, build_id }
    GuestFile { path, build_id, bytes }
    Switch { prev, prev_runnable, waited_ns }
    Sleep { state, at, detail }
    Exec { path, argv }
    VmExit { cause, at, duration_ns, port }
    ExitCause { extension, code, probe }
    PtData { bytes, branches, after_loss, gaps, root_mask, tsc_mult, tsc_shift, tsc_zero, tsc_offset, mtc_period, crystal_ratio, nominal_ratio }
    Stretch { start_ns, packets, pages }
    CodePage { root, address, bytes, sites }
    RegisterChange { register, old, new, by }
    SyscallEnter { abi, number, args, strings, copied }
    SyscallExit { ret, strings, copied, late }
    Copied { memory, files, summary }
    Signal { number, info, stops }
    Crash { kind, message, regs, stack }
    RingContents { clock_ns, tsc, tsc_khz, rings }
    VcpuRecords { vcpu, first, bytes, bad_head, cr0, cr4, efer, tracer_ns }
}

macro_rules! wire_id {
    ($($name:ident),*) => {$(
        impl Wire for $name {
            fn put(&self, to: &mut Encoder) {
                self.0.put(to);
            }

            #[inline(always)]
            fn get(from: &mut Decoder) -> Self {
                Self(Wire::get(from))
            }
        }
    )*};
}

wire_id!(TaskId, ProcessId, SymbolId);

impl Wire for Frame {
    fn put(&self, to: &mut Encoder) {
        // Signed, so that a kernel address is as short as a user one.
        (self.ip as i64).put(to);
        self.symbol.put(to);
        self.user.put(to);
    }

    fn get(from: &mut Decoder) -> Self {
        Self { ip: i64::get(from) as u64, symbol: Wire::get(from), user: Wire::get(from) }
    }
}

/// By hand, since a register from a later release makes all of it unknown.
impl Wire for Changed {
    fn put(&self, to: &mut Encoder) {
        match *self {
            Self::Control(reg) => (0u64, reg as u8).put(to),
            Self::Msr(number) => (1u64, number).put(to),
            Self::Unknown => UNKNOWN.put(to),
        }
    }

    fn get(from: &mut Decoder) -> Self {
        match from.varint() {
            0 => match Reg::ALL.get(usize::from(from.byte())) {
                Some(&reg) => Self::Control(reg),
                None => Self::Unknown,
            },
            1 => Self::Msr(Wire::get(from)),
            _ => Self::Unknown,
        }
    }
}

impl Wire for RegMask {
    fn put(&self, to: &mut Encoder) {
        to.sized(|to| {
            for word in &self.0 {
                word.put(to);
            }
        });
    }

    fn get(from: &mut Decoder) -> Self {
        from.sized(|from| Self(std::array::from_fn(|_| from.varint())))
    }
}

impl Wire for RegValues {
    fn put(&self, to: &mut Encoder) {
        self.mask.put(to);
        u64::put_list(&self.words, to);
    }

    fn get(from: &mut Decoder) -> Self {
        Self { mask: Wire::get(from), words: u64::get_list(from).into() }
    }
}
