//! System calls: the number and arguments at entry, the result on the way out. The table of
//! calls says which memory to copy.

use crate::capture::Context;
use crate::guest::linux::{Kernel, PtRegs};
use crate::guest::syscall::{self, Process, Reading};
use crate::probe::{Hit, SyscallEntry};
use crate::trace::{Abi, GuestText, Kind, Source, SyscallExit};
use crate::x86::{PhysAddr, Reg, VirtAddr};

pub(super) const ARGUMENTS_64: [Reg; 6] =
    [Reg::Rdi, Reg::Rsi, Reg::Rdx, Reg::R10, Reg::R8, Reg::R9];
const ARGUMENTS_32: [Reg; 6] = [Reg::Rbx, Reg::Rcx, Reg::Rdx, Reg::Rsi, Reg::Rdi, Reg::Rbp];

/// A call that a task has entered and not yet left.
pub(super) struct OpenCall {
    abi: Abi,
    /// The address of its `pt_regs`, where the result will be.
    frame: VirtAddr,
    /// What is still to be read, with the address space that it is in, which an exec replaces.
    reading: Option<(Reading, PhysAddr)>,
}

impl OpenCall {
    /// A 64-bit call of whose return only the result is recorded.
    pub fn plain(frame: VirtAddr) -> Self {
        Self { abi: Abi::X86_64, frame, reading: None }
    }

    /// None unless it is such a call.
    pub fn plain_frame(&self) -> Option<VirtAddr> {
        (self.abi == Abi::X86_64 && self.reading.is_none()).then_some(self.frame)
    }
}

/// The running task.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub kernel: &'a Kernel,
    pub task: VirtAddr,
    pub place: PhysAddr,
}

/// A [`Caller`] at one stop.
struct Stopped<'a, 'b>(Caller<'a>, &'a Context<'b>);

/// The kernel refuses a pointer into itself, so what lies there is no argument.
fn user_address(address: u64) -> Option<VirtAddr> {
    (address as i64 > 0).then_some(VirtAddr(address))
}

impl Process for Stopped<'_, '_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let Self(_, cx) = self;
        cx.cpu.page_table().read(cx.memory, user_address(address)?, buffer).ok()
    }

    fn string(&self, address: u64, limit: usize) -> Option<Vec<u8>> {
        let Self(_, cx) = self;
        cx.cpu.page_table().read_string(cx.memory, user_address(address)?, limit).ok()
    }

    fn file(&self, descriptor: i32) -> Option<GuestText> {
        let Self(Caller { kernel, task, place }, cx) = self;
        kernel.descriptor_path(cx.memory, *task, *place, descriptor).ok()?
    }
}

/// The registers that the handler of a call was given, and their address. None if they are not a program's.
pub(super) fn saved_registers(
    cx: &Context<'_>,
    hit: &Hit,
    entry: SyscallEntry,
) -> Option<(PtRegs, VirtAddr)> {
    // Before 5.14, do_syscall_64 takes the number first and the registers second.
    let swapped = entry == SyscallEntry::Syscall64 && hit.word(0)? >> 56 != 0xff;
    let frame = VirtAddr(hit.word(swapped.into())?);
    let saved = PtRegs::read(cx.memory, cx.cpu.page_table(), frame).filter(PtRegs::is_from_user)?;
    Some((saved, frame))
}

/// Records the call, if it is one of those that were chosen.
pub(super) fn on_entry(
    cx: &mut Context<'_>,
    caller: Caller<'_>,
    entry: SyscallEntry,
    (saved, frame): &(PtRegs, VirtAddr),
) -> Option<OpenCall> {
    // Where `int 0x80` comes in like any interrupt, the number has not been put aside yet.
    let number = match saved.orig_ax() {
        u64::MAX if entry == SyscallEntry::Int80 => saved.value(Reg::Rax),
        number => number,
    } as u32;
    let (abi, mut args) = match entry {
        SyscallEntry::Syscall64 => (Abi::X86_64, ARGUMENTS_64.map(|reg| saved.value(reg))),
        _ => (Abi::I386, ARGUMENTS_32.map(|reg| u64::from(saved.value(reg) as u32))),
    };
    let config = &cx.config.syscalls;
    if !config.choice.has(abi, number, args[0]) {
        return None;
    }
    let stack = saved.value(Reg::Rsp);
    if entry == SyscallEntry::Fast32 {
        // The vDSO has pushed the sixth argument, to use its register for something else.
        let top = VirtAddr(u64::from(stack as u32));
        args[5] = cx.cpu.page_table().read_u32(cx.memory, top).map_or(args[5], u64::from);
    }
    let process = Stopped(caller, cx);
    let (call, reading) = syscall::copy_entry(&process, (abi, number), &args, stack, config.bytes);
    cx.emit(Source::Probe, Kind::SyscallEnter(Box::new(call)));
    let reading = reading.has_more().then(|| (reading, cx.cpu.page_table().root));
    Some(OpenCall { abi, frame: *frame, reading })
}

/// An exec has paged in its arguments, and is about to give up the memory that they are in.
pub(super) fn before_exec(cx: &Context<'_>, caller: Caller<'_>, call: &mut OpenCall) {
    if let Some((reading, _)) = &mut call.reading {
        reading.read_late(&Stopped(caller, cx), &[]);
    }
}

pub(super) fn on_return(cx: &mut Context<'_>, caller: Caller<'_>, call: OpenCall) -> Option<()> {
    let tables = cx.cpu.page_table();
    let raw = PtRegs::read(cx.memory, tables, call.frame)?.value(Reg::Rax);
    let ret = match (call.abi, raw as i32) {
        (Abi::X86_64 | Abi::Unknown, _) => raw as i64,
        (Abi::I386, errno @ -4095..0) => errno.into(),
        (Abi::I386, _) => (raw as u32).into(),
    };
    let exit = match call.reading {
        Some((reading, root)) => reading.finish(&Stopped(caller, cx), ret, tables.root == root),
        None => SyscallExit::plain(ret),
    };
    cx.emit(Source::Probe, Kind::SyscallExit(exit));
    Some(())
}
