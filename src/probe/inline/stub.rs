//! The code that all stubs share. It saves registers, finds the vCPU's ring and compares the control
//! registers. The guest's OS adds what is recorded, and then the stub runs the displaced instructions.
//!
//! The OS's code may change RAX, RCX, RDX, RSI and RDI. It writes to no state before its last jump
//! to [`Stub::exit`], since the exit handles the whole hit again.

use super::displaced::JUMP_BYTES;
use super::layout::{
    self, BASE, MAX_RECORD, RING_BYTES, Record, RecordKind, TaskSettings, VcpuSettings, VcpuState,
};
use super::{Displaced, NotInline, SideMemory};
use crate::probe::{Fetch, PORT};
use crate::target::PatchedMemory;
use crate::x86::{ProbedPlace, Reg};
use iced_x86::code_asm::{
    AsmMemoryOperand, AsmRegister64, CodeAssembler, CodeLabel, al, ax, byte_ptr, cr0, cr2, cr3,
    cr4, dil, dword_ptr, eax, ecx, edi, edx, esi, get_gpr64, qword_ptr, r8, r8d, r9, r9d, r10, r11,
    rax, rcx, rdi, rdx, rsi, rsp, word_ptr,
};
use iced_x86::{BlockEncoderOptions, Code, Encoder, Instruction, Mnemonic, Register};
use std::mem::offset_of;

type Assembled<T = ()> = Result<T, NotInline>;

const SAVED: [(Reg, AsmRegister64); 9] = [
    (Reg::Rax, rax),
    (Reg::Rcx, rcx),
    (Reg::Rdx, rdx),
    (Reg::Rsi, rsi),
    (Reg::Rdi, rdi),
    (Reg::R8, r8),
    (Reg::R9, r9),
    (Reg::R10, r10),
    (Reg::R11, r11),
];
const SAVED_BYTES: i32 = 8 * SAVED.len() as i32;
/// The saved registers and RFLAGS.
const FRAME_BYTES: i32 = SAVED_BYTES + 8;
/// The most that the displaced instructions and the jump back can take.
const TAIL_BYTES: u64 = 48;
const MSR_GS_BASE: u32 = 0xc000_0101;
/// The vCPU's offset in the tables of vCPUs.
const VCPU: AsmRegister64 = r8;
/// The next record's offset in the rings.
const RECORD: AsmRegister64 = r9;

/// What is the same for all stubs of one generation.
#[derive(Debug, Clone, Copy)]
pub struct StubConfig {
    pub generation: u32,
    pub vcpus: usize,
    /// Where KVM takes an exit for a read of CR4, the TSC ticks from one read to the next.
    pub cr4_period: Option<u32>,
}

pub struct Stub {
    pub code: CodeAssembler,
    /// Leaves the hit to an exit.
    pub exit: CodeLabel,
    /// Goes on without a record.
    pub skip: CodeLabel,
    /// The same two, for a stub that has not marked the vCPU as busy.
    early_exit: CodeLabel,
    early_skip: CodeLabel,
    /// From each of these on, RSP is so many bytes below the guest's.
    depths: Vec<(CodeLabel, i32)>,
}

/// A stub in side memory.
pub struct PlacedStub {
    pub displaced: Displaced,
    /// The bytes that take the place of the displaced instructions.
    pub jump: Vec<u8>,
    /// The address of its `out`.
    pub exit: u64,
}

/// The place `offset` in side memory, plus `index`.
fn side(index: impl Into<AsmMemoryOperand>, offset: u64) -> AsmMemoryOperand {
    index.into() + (BASE + offset) as i32
}

impl Stub {
    /// The running task's address, and its offset in the tables of tasks.
    pub const TASK: AsmRegister64 = r11;
    pub const SLOT: AsmRegister64 = r10;

    pub fn vcpu_state(member: usize) -> AsmMemoryOperand {
        side(VCPU, layout::VCPU_STATES + member as u64)
    }

    fn vcpu_setting(member: usize) -> AsmMemoryOperand {
        side(VCPU, layout::VCPU_SETTINGS + member as u64)
    }

    pub fn task_setting(slot: AsmRegister64, member: usize) -> AsmMemoryOperand {
        side(slot, layout::TASK_SETTINGS + member as u64)
    }

    pub fn task_state(slot: AsmRegister64, member: usize) -> AsmMemoryOperand {
        side(slot, layout::TASK_STATES + member as u64)
    }

    pub fn call_class(number: AsmRegister64) -> AsmMemoryOperand {
        side(number * 2, layout::CALL_CLASSES)
    }

    fn record(member: usize) -> AsmMemoryOperand {
        side(RECORD, layout::RINGS + member as u64)
    }

    /// One of the record's values.
    pub fn value(index: usize) -> AsmMemoryOperand {
        qword_ptr(Self::record(offset_of!(Record, values) + 8 * index))
    }

    /// The value whose index is `first` plus a register.
    pub fn value_at(first: usize, index: AsmRegister64) -> AsmMemoryOperand {
        side(RECORD + index * 8, layout::RINGS + (offset_of!(Record, values) + 8 * first) as u64)
    }

    pub fn begin(config: StubConfig) -> Assembled<Self> {
        let mut code = CodeAssembler::new(64)?;
        let [exit, skip, early_exit, early_skip] = std::array::from_fn(|_| code.create_label());
        let mut stub = Self { code, exit, skip, early_exit, early_skip, depths: Vec::new() };
        stub.save_registers()?;
        stub.find_vcpu(config)?;
        stub.find_record()?;
        stub.compare_control_registers(config)?;
        Ok(stub)
    }

    pub fn label(&mut self) -> CodeLabel {
        self.code.create_label()
    }

    /// Makes `label` stand for the next instruction.
    pub fn bind(&mut self, label: &mut CodeLabel) -> Assembled {
        self.code.set_label(label)?;
        Ok(self.code.zero_bytes()?)
    }

    fn here(&mut self) -> Assembled<CodeLabel> {
        let mut label = self.label();
        self.bind(&mut label)?;
        Ok(label)
    }

    fn note_depth(&mut self, bytes: i32) -> Assembled {
        let label = self.here()?;
        self.depths.push((label, bytes));
        Ok(())
    }

    fn save_registers(&mut self) -> Assembled {
        self.note_depth(0)?;
        self.code.pushfq()?;
        self.note_depth(8)?;
        self.code.cli()?;
        self.code.lea(rsp, rsp - SAVED_BYTES)?;
        self.note_depth(FRAME_BYTES)?;
        for (index, (_, register)) in (0..).zip(SAVED) {
            self.code.mov(qword_ptr(rsp + 8 * index), register)?;
        }
        Ok(())
    }

    fn restore_registers(&mut self) -> Assembled {
        for (index, (_, register)) in (0..).zip(SAVED) {
            self.code.mov(register, qword_ptr(rsp + 8 * index))?;
        }
        self.code.lea(rsp, rsp + SAVED_BYTES)?;
        self.note_depth(8)?;
        self.code.popfq()?;
        self.note_depth(0)
    }

    /// `rdtscp` gives the CPU's number. A CPU that is still starting has neither that nor its GS
    /// base, so the two have to agree. This leaves the TSC in RSI, and the number in R9.
    fn find_vcpu(&mut self, config: StubConfig) -> Assembled {
        let code = &mut self.code;
        code.rdtscp()?;
        code.shl(rdx, 32)?;
        code.lea(rsi, rdx + rax)?;
        code.and(ecx, 0xfff)?;
        code.cmp(ecx, config.vcpus as u32)?;
        code.jae(self.early_exit)?;
        code.mov(r9d, ecx)?;
        code.imul_3(r8d, ecx, layout::STRIDE as i32)?;
        let generation = Self::vcpu_setting(offset_of!(VcpuSettings, generation));
        code.cmp(dword_ptr(generation), config.generation)?;
        code.jne(self.early_skip)?;
        code.mov(ecx, MSR_GS_BASE)?;
        code.rdmsr()?;
        code.shl(rdx, 32)?;
        code.or(rax, rdx)?;
        code.cmp(rax, qword_ptr(Self::vcpu_setting(offset_of!(VcpuSettings, gs_base))))?;
        code.jne(self.early_exit)?;
        let busy = dword_ptr(Self::vcpu_state(offset_of!(VcpuState, busy)));
        code.cmp(busy, 0)?;
        code.jne(self.early_exit)?;
        Ok(code.mov(busy, 1)?)
    }

    /// A full ring is an exit, which drains it.
    fn find_record(&mut self) -> Assembled {
        let code = &mut self.code;
        code.mov(eax, dword_ptr(Self::vcpu_state(offset_of!(VcpuState, head))))?;
        code.mov(ecx, eax)?;
        code.sub(ecx, dword_ptr(Self::vcpu_setting(offset_of!(VcpuSettings, tail))))?;
        code.cmp(ecx, RING_BYTES - 2 * MAX_RECORD)?;
        code.jae(self.exit)?;
        code.and(eax, RING_BYTES - 1)?;
        code.shl(r9d, RING_BYTES.ilog2())?;
        code.add(r9d, eax)?;
        Ok(code.mov(qword_ptr(Self::record(offset_of!(Record, tsc))), rsi)?)
    }

    fn compare_control_registers(&mut self, config: StubConfig) -> Assembled {
        let mut compared = self.label();
        let code = &mut self.code;
        code.mov(rax, cr0)?;
        code.cmp(rax, qword_ptr(Self::vcpu_setting(offset_of!(VcpuSettings, cr0))))?;
        code.jne(self.exit)?;
        if let Some(period) = config.cr4_period {
            let read_at = qword_ptr(Self::vcpu_state(offset_of!(VcpuState, cr4_read_at)));
            code.mov(rax, rsi)?;
            code.sub(rax, read_at)?;
            code.mov(ecx, period)?;
            code.cmp(rax, rcx)?;
            code.jb(compared)?;
            code.mov(read_at, rsi)?;
        }
        code.mov(rax, cr4)?;
        code.cmp(rax, qword_ptr(Self::vcpu_setting(offset_of!(VcpuSettings, cr4))))?;
        code.jne(self.exit)?;
        self.bind(&mut compared)
    }

    /// Loads a register as the guest had it at the probe.
    pub fn load(&mut self, to: AsmRegister64, reg: Reg) -> Assembled {
        let saved = SAVED.iter().position(|(saved, _)| *saved == reg);
        let code = &mut self.code;
        Ok(match (reg, saved) {
            (_, Some(index)) => code.mov(to, qword_ptr(rsp + 8 * index as i32)),
            (Reg::Rsp, _) => code.lea(to, rsp + FRAME_BYTES),
            (Reg::Rflags, _) => code.mov(to, qword_ptr(rsp + SAVED_BYTES)),
            (Reg::Cr2, _) => code.mov(to, cr2),
            _ if reg as usize <= Reg::R15 as usize => {
                code.mov(to, get_gpr64(Register::RAX + reg as u32).ok_or(NotInline::NeedsHost)?)
            }
            _ => return Err(NotInline::NeedsHost),
        }?)
    }

    /// A load in a stub must not fault, so `fetch` may follow only a pointer that the kernel does.
    pub fn fetch(&mut self, to: AsmRegister64, fetch: Option<&Fetch>) -> Assembled {
        match fetch {
            Some(&Fetch::Reg(reg)) => self.load(to, reg),
            Some(&Fetch::Word(reg, offset)) => {
                self.load(to, reg)?;
                Ok(self.code.mov(to, qword_ptr(to + offset as i32))?)
            }
            _ => Err(NotInline::NeedsHost),
        }
    }

    /// Puts the offset of `task` in the tables of tasks in `slot`. It exits for an unknown task.
    pub fn find_task(&mut self, task: AsmRegister64, slot: AsmRegister64) -> Assembled {
        const BUCKET_BYTES: u32 = layout::BUCKET_SLOTS * layout::STRIDE as u32;
        let mut found = self.label();
        self.code.mov(rax, task)?;
        self.code.shr(rax, 6)?;
        self.code.imul_3(eax, eax, layout::HASH_FACTOR)?;
        self.code.shr(eax, layout::HASH_SHIFT)?;
        self.code.shl(eax, BUCKET_BYTES.ilog2())?;
        let again = self.here()?;
        self.code
            .cmp(task, qword_ptr(Self::task_setting(rax, offset_of!(TaskSettings, address))))?;
        self.code.je(found)?;
        self.code.add(eax, layout::STRIDE as u32)?;
        self.code.test(eax, BUCKET_BYTES - 1)?;
        self.code.jnz(again)?;
        self.code.jmp(self.exit)?;
        self.bind(&mut found)?;
        Ok(self.code.mov(slot, rax)?)
    }

    /// Completes the record, whose first `count` values are written, and lets the host see it.
    pub fn commit(&mut self, kind: RecordKind, count: u32) -> Assembled {
        self.code.mov(edi, count)?;
        self.commit_as_in_edi(kind)
    }

    /// The same, with the count in EDI.
    pub fn commit_as_in_edi(&mut self, kind: RecordKind) -> Assembled {
        let mut same_epoch = self.label();
        let state = |member| dword_ptr(Self::vcpu_state(member));
        let code = &mut self.code;
        code.mov(esi, state(offset_of!(VcpuState, head)))?;
        code.mov(byte_ptr(Self::record(offset_of!(Record, kind))), kind as u32)?;
        code.mov(byte_ptr(Self::record(offset_of!(Record, count))), dil)?;
        code.mov(eax, esi)?;
        code.shr(eax, 3)?;
        code.mov(word_ptr(Self::record(offset_of!(Record, position))), ax)?;
        code.mov(eax, dword_ptr(Self::task_setting(Self::SLOT, offset_of!(TaskSettings, id))))?;
        code.mov(dword_ptr(Self::record(offset_of!(Record, task))), eax)?;
        code.mov(rax, cr3)?;
        code.mov(qword_ptr(Self::record(offset_of!(Record, cr3))), rax)?;

        code.mov(eax, dword_ptr(Self::vcpu_setting(offset_of!(VcpuSettings, epoch))))?;
        code.cmp(eax, state(offset_of!(VcpuState, epoch)))?;
        code.je(same_epoch)?;
        code.mov(state(offset_of!(VcpuState, epoch_start)), esi)?;
        code.mov(state(offset_of!(VcpuState, epoch)), eax)?;
        self.bind(&mut same_epoch)?;

        // As `layout::next_position`.
        let code = &mut self.code;
        code.lea(eax, rsi + rdi * 8 + layout::HEADER_BYTES)?;
        code.mov(edx, eax)?;
        code.or(edx, RING_BYTES - 1)?;
        code.inc(edx)?;
        code.mov(ecx, eax)?;
        code.and(ecx, RING_BYTES - 1)?;
        code.cmp(ecx, RING_BYTES - MAX_RECORD)?;
        code.cmova(eax, edx)?;
        Ok(code.mov(state(offset_of!(VcpuState, head)), eax)?)
    }

    /// Adds the two ways out, and returns the label of the `out`.
    fn leave(&mut self) -> Assembled<CodeLabel> {
        let busy = dword_ptr(Self::vcpu_state(offset_of!(VcpuState, busy)));
        let Self { mut exit, mut skip, mut early_exit, mut early_skip, .. } = *self;
        let mut end = self.label();
        self.code.jmp(skip)?;

        self.bind(&mut exit)?;
        self.code.mov(busy, 0)?;
        self.bind(&mut early_exit)?;
        self.restore_registers()?;
        let out = self.here()?;
        self.code.out(u32::from(PORT), al)?;
        self.code.jmp(end)?;

        self.note_depth(FRAME_BYTES)?;
        self.bind(&mut skip)?;
        self.code.mov(busy, 0)?;
        self.bind(&mut early_skip)?;
        self.restore_registers()?;
        self.bind(&mut end)?;
        Ok(out)
    }

    /// Writes the stub to `side`, and tells `memory` which place each of its addresses stands for.
    pub fn place(
        mut self,
        displaced: Displaced,
        side: &SideMemory,
        memory: &PatchedMemory,
    ) -> Assembled<PlacedStub> {
        let out = self.leave()?;
        // Up to the displaced instructions, it can lie anywhere.
        let options = BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS;
        let assembled = self.code.assemble_options(BASE, options)?;
        let mut bytes = assembled.inner.code_buffer.clone();
        let start = side.reserve(bytes.len() as u64 + TAIL_BYTES)?;
        let address = |label| assembled.label_ip(label).map(|ip| ip - BASE + start);
        let site = displaced.bytes.start;
        let mut places = Vec::new();
        for (label, depth) in &self.depths {
            places.push((address(label)?, ProbedPlace { ip: site, stack_bytes: *depth as u64 }));
        }
        for (instruction, ip) in tail(&displaced)? {
            let at = start + bytes.len() as u64;
            places.push((at, ProbedPlace { ip, stack_bytes: 0 }));
            bytes.extend(encode(&instruction, at)?);
        }
        let mut jump = encode(&Instruction::with_branch(Code::Jmp_rel32_64, start)?, site)?;
        // Linux decodes a function before it puts a kprobe in it.
        jump.resize((displaced.bytes.end - site).max(JUMP_BYTES) as usize, NOP);
        side.write(start - BASE, &bytes[..]);
        memory.describe_stub(start + bytes.len() as u64, &places);
        Ok(PlacedStub { displaced, jump, exit: address(&out)? })
    }
}

const NOP: u8 = 0x90;

fn encode(instruction: &Instruction, at: u64) -> Assembled<Vec<u8>> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, at)?;
    Ok(encoder.take_buffer())
}

/// The displaced instructions and the jump back, each with the address that it stands for.
fn tail(displaced: &Displaced) -> Assembled<Vec<(Instruction, u64)>> {
    let mut tail = Vec::new();
    let mut back = displaced.bytes.end;
    for &(mut instruction) in &displaced.instructions {
        let ip = instruction.ip();
        // The callee returns to the kernel's own code, so backtraces stay as they are.
        if instruction.mnemonic() == Mnemonic::Call {
            let address = i32::try_from(back as i64).or(Err(NotInline::Immovable))?;
            back = instruction.near_branch_target();
            instruction = Instruction::with1(Code::Pushq_imm32, address)?;
        }
        instruction.as_near_branch();
        tail.push((instruction, ip));
    }
    tail.push((Instruction::with_branch(Code::Jmp_rel32_64, back)?, back));
    Ok(tail)
}
