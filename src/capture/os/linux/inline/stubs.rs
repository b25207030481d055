//! What Linux's stubs record. Each does what the exit's handler of the same hook does, for the hits
//! that change no task and need none of a program's memory.

use crate::capture::os::linux::syscalls::ARGUMENTS_64;
use crate::capture::os::linux::tasks::{TASK_DEAD, TASK_RUNNING, TASK_WAKING};
use crate::capture::os::linux::wakeups::{JUMPS, PreemptCount};
use crate::capture::{CaptureConfig, EventClass};
use crate::guest::linux::{KERNEL_MAP, Layout, PtRegs};
use crate::guest::syscall::{NUMBERS, Needs};
use crate::probe::inline::layout::{self, RecordKind, TaskSettings, TaskState, UNKNOWN, VcpuState};
use crate::probe::inline::{NotInline, Stub, StubConfig};
use crate::probe::{ARGUMENTS, Fetch};
use crate::trace::{Abi, SymbolId};
use crate::x86::Reg;
use iced_x86::code_asm::{
    AsmMemoryOperand, AsmRegister64, CodeAssembler, al, byte_ptr, cl, dl, dword_ptr, eax, ecx, edi,
    edx, esi, qword_ptr, rax, rcx, rdi, rdx, rsi, word_ptr,
};
use linux_raw_sys::general::{PIPEFS_MAGIC, SOCKFS_MAGIC};
use std::mem::offset_of;
use std::ops::Range;

type Assembled<T = ()> = Result<T, NotInline>;

const TASK: AsmRegister64 = Stub::TASK;
const SLOT: AsmRegister64 = Stub::SLOT;
/// Among the values of a call's record.
const FIRST_ARGUMENT: usize = 2;

// The bits of a call's class. The lowest six are the registers that have to be null.
/// The register that holds a descriptor, counted from one, lies here.
const DESCRIPTOR_SHIFT: u32 = 6;
/// How many values its record has.
const COUNT_SHIFT: u32 = 9;
const ALWAYS_EXITS: u32 = 1 << 14;
const NOT_CHOSEN: u32 = 1 << 15;

/// For each number of a 64-bit call, what its stub has to look at.
pub fn call_classes(config: &CaptureConfig) -> Vec<u16> {
    let class = |number| {
        let needs = Needs::of(number, config.syscalls.bytes);
        if !config.syscalls.choice.has(Abi::X86_64, number, 0) {
            return NOT_CHOSEN;
        }
        if needs.more || needs.descriptors.count_ones() > 1 {
            return ALWAYS_EXITS;
        }
        let descriptor = needs.descriptors.checked_ilog2().map_or(0, |bit| bit + 1);
        let count = if needs.registers == 0 { 1 } else { FIRST_ARGUMENT + needs.registers } as u32;
        u32::from(needs.pointers) | descriptor << DESCRIPTOR_SHIFT | count << COUNT_SHIFT
    };
    (0..NUMBERS).map(|number| class(number) as u16).collect()
}

/// What stubs need to know of one kernel.
pub struct KernelFacts<'a> {
    pub layout: &'a Layout,
    /// From a CPU's GS base.
    pub current_task: u64,
    /// Where all of RAM is mapped.
    pub direct_map: Option<Range<u64>>,
    /// The physical address of the kernel's own root.
    pub root: u64,
    pub preempt_count: Option<PreemptCount>,
    /// Without a probe on forks, a new task at an old address may show only by its name.
    pub sees_forks: bool,
}

/// A stub that has found the running task.
pub struct LinuxStub<'a> {
    pub stub: Stub,
    kernel: &'a KernelFacts<'a>,
}

impl<'a> LinuxStub<'a> {
    pub fn begin(config: StubConfig, kernel: &'a KernelFacts<'a>) -> Assembled<Self> {
        let mut it = Self { stub: Stub::begin(config)?, kernel };
        it.stub.code.mov(rax, kernel.current_task)?;
        it.stub.code.mov(TASK, qword_ptr(rax).gs())?;
        it.find_unchanged(TASK, SLOT)?;
        if !kernel.sees_forks {
            it.compare_name()?;
        }
        Ok(it)
    }

    /// Exits unless the trace describes `task` as it is.
    fn find_unchanged(&mut self, task: AsmRegister64, slot: AsmRegister64) -> Assembled {
        self.stub.find_task(task, slot)?;
        let (layout, Stub { code, exit, .. }) = (self.kernel.layout, &mut self.stub);
        code.mov(rax, qword_ptr(task + layout.task_mm as i32))?;
        code.cmp(rax, qword_ptr(Stub::task_setting(slot, offset_of!(TaskSettings, mm))))?;
        code.jne(*exit)?;
        code.mov(eax, dword_ptr(task + layout.task_pid as i32))?;
        code.cmp(eax, dword_ptr(Stub::task_setting(slot, offset_of!(TaskSettings, tid))))?;
        Ok(code.jne(*exit)?)
    }

    fn compare_name(&mut self) -> Assembled {
        let Stub { code, exit, .. } = &mut self.stub;
        for half in [0, 8] {
            code.mov(rax, qword_ptr(TASK + (self.kernel.layout.task_comm as usize + half) as i32))?;
            code.cmp(
                rax,
                qword_ptr(Stub::task_setting(SLOT, offset_of!(TaskSettings, name) + half)),
            )?;
            code.jne(*exit)?;
        }
        Ok(())
    }

    fn skip_unless_selected(&mut self) -> Assembled {
        let Stub { code, skip, .. } = &mut self.stub;
        code.cmp(dword_ptr(Stub::task_setting(SLOT, offset_of!(TaskSettings, selected))), 0)?;
        Ok(code.je(*skip)?)
    }

    fn set_value(&mut self, index: usize, value: u64) -> Assembled {
        self.stub.code.mov(rax, value)?;
        Ok(self.stub.code.mov(Stub::value(index), rax)?)
    }

    /// For a hit that needs an exit, but only if the filter keeps its task.
    pub fn exit_if_selected(&mut self) -> Assembled {
        self.skip_unless_selected()?;
        Ok(self.stub.code.jmp(self.stub.exit)?)
    }

    pub fn switch(&mut self, config: &CaptureConfig) -> Assembled {
        self.compare_name()?;
        let switched_to = dword_ptr(Stub::vcpu_state(offset_of!(VcpuState, switched_to)));
        let Stub { code, exit, .. } = &mut self.stub;
        code.mov(esi, switched_to)?;
        code.cmp(esi, layout::TASK_SLOTS)?;
        code.jae(*exit)?;
        code.shl(esi, layout::STRIDE.ilog2())?;
        code.mov(rdi, qword_ptr(Stub::task_setting(rsi, offset_of!(TaskSettings, address))))?;
        code.test(rdi, rdi)?;
        code.jz(*exit)?;
        code.mov(eax, dword_ptr(Stub::task_setting(rsi, offset_of!(TaskSettings, id))))?;
        code.mov(Stub::value(0), rax)?;
        match self.kernel.layout.task_state {
            Some(state) => self.departure(state, config)?,
            None => self.set_value(1, UNKNOWN)?,
        }
        if let Some(run_delay) = self.kernel.layout.task_run_delay {
            let before = qword_ptr(Stub::task_state(SLOT, offset_of!(TaskState, run_delay)));
            let code = &mut self.stub.code;
            code.mov(rax, qword_ptr(TASK + run_delay as i32))?;
            code.mov(rcx, before)?;
            code.mov(before, rax)?;
            code.mov(Stub::value(2), rax)?;
            code.mov(Stub::value(3), rcx)?;
        } else {
            self.set_value(2, 0)?;
            self.set_value(3, UNKNOWN)?;
        }
        self.stub.code.mov(rax, SLOT)?;
        self.stub.code.shr(eax, layout::STRIDE.ilog2())?;
        self.stub.code.mov(switched_to, eax)?;
        self.stub.commit(RecordKind::Switch, 4)
    }

    /// Whether the task in RDI, whose slot is in RSI, could have run on. Its end and its sleep are exits.
    fn departure(&mut self, state: u64, config: &CaptureConfig) -> Assembled {
        let mut runnable = self.stub.label();
        let wants_sleep = config.wants(EventClass::Sleep);
        let wants_off_cpu = wants_sleep || config.wants(EventClass::Wakeup);
        let count = self.kernel.layout.task_voluntary_switches.filter(|_| wants_off_cpu);
        let before = qword_ptr(Stub::task_state(rsi, offset_of!(TaskState, voluntary_switches)));
        let Stub { code, exit, .. } = &mut self.stub;
        code.mov(eax, dword_ptr(rdi + state as i32))?;
        code.cmp(eax, TASK_DEAD)?;
        code.je(*exit)?;
        code.xor(edx, edx)?;
        code.cmp(eax, TASK_RUNNING)?;
        code.sete(dl)?;
        if wants_off_cpu {
            code.cmp(eax, TASK_WAKING)?;
            code.sete(cl)?;
            code.or(dl, cl)?;
        }
        if let Some(count) = count {
            code.mov(rax, qword_ptr(rdi + count as i32))?;
            code.cmp(rax, before)?;
            code.sete(cl)?;
            code.or(dl, cl)?;
        }
        if wants_sleep {
            code.test(edx, edx)?;
            code.jnz(runnable)?;
            code.cmp(dword_ptr(Stub::task_setting(rsi, offset_of!(TaskSettings, selected))), 0)?;
            code.jne(*exit)?;
        }
        self.stub.bind(&mut runnable)?;
        if count.is_some() {
            self.stub.code.mov(before, rax)?;
        }
        Ok(self.stub.code.mov(Stub::value(1), rdx)?)
    }

    /// Only the kernel's own root lies in its image.
    pub fn root(&mut self, fetches: &[Fetch]) -> Assembled {
        let direct_map = self.kernel.direct_map.as_ref().ok_or(NotInline::Layout)?;
        self.stub.fetch(rdi, fetches.first())?;
        let code = &mut self.stub.code;
        code.mov(rax, direct_map.start.wrapping_neg())?;
        code.add(rax, rdi)?;
        code.mov(rcx, KERNEL_MAP.start)?;
        code.mov(rdx, self.kernel.root)?;
        code.cmp(rdi, rcx)?;
        code.cmovae(rax, rdx)?;
        code.mov(Stub::value(0), rax)?;
        self.stub.commit(RecordKind::Root, 1)
    }

    pub fn wakeup(&mut self, fetches: &[Fetch]) -> Assembled {
        if let Some(&Fetch::Constant(label)) = fetches.get(1) {
            self.stub.code.mov(rax, label)?;
            self.stub.code.movzx(eax, byte_ptr(rax))?;
            for opcode in JUMPS {
                self.stub.code.cmp(eax, u32::from(opcode))?;
                self.stub.code.je(self.stub.skip)?;
            }
        }
        self.stub.fetch(rdi, fetches.first())?;
        self.find_unchanged(rdi, rsi)?;
        let code = &mut self.stub.code;
        code.mov(eax, dword_ptr(Stub::task_setting(rsi, offset_of!(TaskSettings, id))))?;
        code.mov(Stub::value(0), rax)?;
        if let Some(count) = self.kernel.preempt_count {
            code.mov(rax, count.address.0)?;
            code.xor(edx, edx)?;
            code.test(dword_ptr(rax).gs(), count.interrupt_bits)?;
            code.setnz(dl)?;
            code.mov(Stub::value(1), rdx)?;
        } else {
            self.set_value(1, UNKNOWN)?;
        }
        self.stub.commit(RecordKind::Wakeup, 2)
    }

    pub fn fault(&mut self, fetches: &[Fetch]) -> Assembled {
        self.skip_unless_selected()?;
        for index in 0..3 {
            self.stub.fetch(rax, fetches.get(index))?;
            self.stub.code.mov(Stub::value(index), rax)?;
        }
        self.stub.commit(RecordKind::Fault, 3)
    }

    pub fn call_entry(&mut self) -> Assembled {
        self.skip_unless_selected()?;
        let [mut chosen, mut complete] = std::array::from_fn(|_| self.stub.label());
        let call = qword_ptr(Stub::task_state(SLOT, offset_of!(TaskState, call)));
        // The saved registers are the first argument, or before Linux 5.14 the second.
        self.stub.load(rdi, Reg::Rdi)?;
        self.stub.load(rsi, Reg::Rsi)?;
        let Stub { code, exit, skip, .. } = &mut self.stub;
        code.test(rdi, rdi)?;
        code.cmovns(rdi, rsi)?;
        code.cmp(rdi, qword_ptr(Stub::task_setting(SLOT, offset_of!(TaskSettings, frame))))?;
        code.jne(*exit)?;
        code.mov(eax, dword_ptr(rdi + PtRegs::ORIG_AX as i32))?;
        code.cmp(eax, NUMBERS)?;
        code.jae(*exit)?;
        code.mov(Stub::value(0), rax)?;
        code.movzx(edx, word_ptr(Stub::call_class(rax)))?;
        code.test(edx, ALWAYS_EXITS)?;
        code.jnz(*exit)?;
        code.test(edx, NOT_CHOSEN)?;
        code.jz(chosen)?;
        code.mov(call, TaskState::NO_CALL as i32)?;
        code.jmp(*skip)?;

        self.stub.bind(&mut chosen)?;
        self.call_arguments()?;
        let code = &mut self.stub.code;
        code.shr(edx, DESCRIPTOR_SHIFT)?;
        code.mov(eax, edx)?;
        code.and(eax, 7)?;
        code.jz(complete)?;
        code.mov(ecx, dword_ptr(Stub::value_at(FIRST_ARGUMENT - 1, rax)))?;
        code.cmp(ecx, -1)?;
        code.je(complete)?;
        self.name_descriptor()?;
        self.stub.bind(&mut complete)?;
        let code = &mut self.stub.code;
        code.mov(call, TaskState::PLAIN_CALL as i32)?;
        code.mov(edi, edx)?;
        code.shr(edi, COUNT_SHIFT - DESCRIPTOR_SHIFT)?;
        self.stub.commit_as_in_edi(RecordKind::CallEntry)
    }

    /// Copies them from the frame in RDI. It exits if one that the class in EDX names is not null.
    fn call_arguments(&mut self) -> Assembled {
        let Stub { code, exit, .. } = &mut self.stub;
        code.xor(esi, esi)?;
        for (index, reg) in ARGUMENTS_64.into_iter().enumerate().rev() {
            code.mov(rax, qword_ptr(rdi + PtRegs::offset(reg).ok_or(NotInline::Layout)? as i32))?;
            code.mov(Stub::value(FIRST_ARGUMENT + index), rax)?;
            // The carry says that it is not null, and is shifted into ESI.
            code.neg(rax)?;
            code.adc(esi, esi)?;
        }
        code.test(esi, edx)?;
        Ok(code.jnz(*exit)?)
    }

    /// Names the pipe or socket whose descriptor is in ECX. Any other file has a path, which is an
    /// exit. Another thread may be closing it, so each pointer has to lie in RAM.
    fn name_descriptor(&mut self) -> Assembled {
        let layout = self.kernel.layout;
        let Stub { code, exit, .. } = &mut self.stub;
        let members = [layout.task_files, layout.files_table, layout.table_files];
        let (Some(ram), [Some(files), Some(table), Some(slots)]) =
            (&self.kernel.direct_map, members)
        else {
            return Ok(code.jmp(*exit)?);
        };
        let members =
            [layout.file_inode, layout.inode_number, layout.inode_super, layout.super_magic];
        let [Some(inode), Some(number), Some(file_system), Some(magic)] = members else {
            return Ok(code.jmp(*exit)?);
        };
        code.mov(rsi, ram.start)?;
        code.mov(rdi, ram.end)?;
        let follow = |code: &mut CodeAssembler, pointer: AsmMemoryOperand| -> Assembled {
            code.mov(rax, qword_ptr(pointer))?;
            code.cmp(rax, rsi)?;
            code.jb(*exit)?;
            code.cmp(rax, rdi)?;
            Ok(code.jae(*exit)?)
        };
        follow(code, TASK + files as i32)?;
        follow(code, rax + table as i32)?;
        // The table starts with its size.
        code.cmp(ecx, dword_ptr(rax))?;
        code.jae(*exit)?;
        follow(code, rax + slots as i32)?;
        follow(code, rax + rcx * 8)?;
        follow(code, rax + inode as i32)?;
        code.mov(rcx, qword_ptr(rax + number as i32))?;
        code.mov(Stub::value(1), rcx)?;
        follow(code, rax + file_system as i32)?;
        code.mov(eax, dword_ptr(rax + magic as i32))?;
        code.mov(dword_ptr(Stub::value(0) + 4), eax)?;
        code.cmp(eax, PIPEFS_MAGIC)?;
        code.sete(cl)?;
        code.cmp(eax, SOCKFS_MAGIC)?;
        code.sete(al)?;
        code.or(cl, al)?;
        Ok(code.jz(*exit)?)
    }

    pub fn call_return(&mut self) -> Assembled {
        let call = qword_ptr(Stub::task_state(SLOT, offset_of!(TaskState, call)));
        let Stub { code, exit, skip, .. } = &mut self.stub;
        code.mov(rax, call)?;
        code.cmp(rax, TaskState::NO_CALL as i32)?;
        code.je(*skip)?;
        code.cmp(rax, TaskState::PLAIN_CALL as i32)?;
        code.jne(*exit)?;
        code.mov(rdi, qword_ptr(Stub::task_setting(SLOT, offset_of!(TaskSettings, frame))))?;
        code.test(rdi, rdi)?;
        code.jz(*exit)?;
        code.mov(rax, qword_ptr(rdi + PtRegs::offset(Reg::Rax).ok_or(NotInline::Layout)? as i32))?;
        code.mov(Stub::value(0), rax)?;
        code.mov(call, TaskState::NO_CALL as i32)?;
        self.stub.commit(RecordKind::CallReturn, 1)
    }

    /// For the `probe:` event with this index, whose probe is at `ip`.
    pub fn function(&mut self, event: u16, ip: u64, symbol: Option<SymbolId>) -> Assembled {
        self.skip_unless_selected()?;
        let registers = ARGUMENTS.into_iter().chain([Reg::Rsp, Reg::Rflags, Reg::Cr2]);
        for (index, reg) in registers.enumerate() {
            self.stub.load(rax, reg)?;
            self.stub.code.mov(Stub::value(index), rax)?;
        }
        self.set_value(9, ip)?;
        let code = &mut self.stub.code;
        code.mov(eax, dword_ptr(Stub::task_setting(SLOT, offset_of!(TaskSettings, bits))))?;
        code.shl(rax, 32)?;
        code.or(rax, i32::from(event))?;
        code.mov(Stub::value(10), rax)?;
        self.set_value(11, symbol.map_or(UNKNOWN, |symbol| symbol.0.into()))?;
        self.stub.commit(RecordKind::Function, 12)
    }
}
