//! The host's own kernel: where the members of KVM's structures lie, and the words in them.
//! The program that reads those is attached to nothing, and runs only when we call it.

use super::AttachError;
use super::bpf::Register::{R0, R1, R2, R3, R6};
use super::bpf::{Assembler, Condition, Helper, Map, MapKind, Program, ProgramKind, Size};
use crate::guest::linux::KernelTypes;
use crate::util::lock;
use rustix::fs::Access;
use std::sync::Mutex;

const TYPES: &str = "/sys/kernel/btf";
const CAP_SYS_ADMIN: u32 = 21;
/// Each right that attaching needs, and the capabilities that give it.
const RIGHTS: [(&str, u64); 3] = [
    ("CAP_BPF", 1 << 39 | 1 << CAP_SYS_ADMIN),
    ("CAP_PERFMON", 1 << 38 | 1 << CAP_SYS_ADMIN),
    ("CAP_SYS_PTRACE", 1 << 19),
];
/// In place of an address, this asks for that of our own `task_struct`.
const OWN_TASK: u64 = 1;

pub struct HostKernel {
    types: KernelTypes,
    reader: Program,
    /// Where the reader leaves its word.
    result: Mutex<Map>,
}

/// The capabilities that attaching needs, and this process lacks.
pub fn missing_rights() -> Vec<&'static str> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let held = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    RIGHTS.iter().filter(|(_, any_of)| held & any_of == 0).map(|(name, _)| *name).collect()
}

pub fn read_types(name: &str) -> Result<Vec<u8>, AttachError> {
    let path = format!("{TYPES}/{name}");
    std::fs::read(&path).map_err(|cause| AttachError::NoHostTypes { path, cause })
}

fn reader(result: &Map) -> Assembler {
    let mut code = Assembler::default();
    let read = code.label();
    code.load(Size::U64, R3, R1, 0);
    code.mov_map_value(R6, result);
    code.jump_if(R3, Condition::NotEqual, OWN_TASK as i32, read);
    code.call(Helper::GetCurrentTask);
    code.store(Size::U64, R6, 0, R0);
    code.mov(R0, 0);
    code.exit();
    code.bind(read);
    code.mov(R1, R6);
    code.mov(R2, 8);
    code.call(Helper::ProbeReadKernel);
    code.exit();
    code
}

impl HostKernel {
    pub fn open() -> Result<Self, AttachError> {
        let missing = missing_rights();
        if !missing.is_empty() {
            return Err(AttachError::Rights(missing));
        }
        let result = Map::new(MapKind::Value(8))?;
        let reader = Program::load(ProgramKind::RawTracepoint, reader(&result))?;
        // Only a KVM that was loaded as a module has this file.
        let is_module = rustix::fs::access("/sys/module/kvm/initstate", Access::EXISTS).is_ok();
        let module = is_module.then(|| read_types("kvm")).transpose()?;
        let types = KernelTypes::new(&read_types("vmlinux")?, module.as_deref())?;
        Ok(Self { types, reader, result: Mutex::new(result) })
    }

    /// Answers each `struct.member.member` with an offset, and a bare `struct` with its size.
    /// A call goes through all of the kernel's types, so ask for everything at once.
    pub fn offsets<const N: usize>(
        &self,
        queries: [&'static str; N],
    ) -> Result<[u64; N], AttachError> {
        Ok(self.offsets_and_optional(queries, [])?.0)
    }

    /// The same, and also members that only some releases have.
    pub fn offsets_and_optional<const N: usize, const M: usize>(
        &self,
        required: [&'static str; N],
        optional: [&'static str; M],
    ) -> Result<([u64; N], [Option<u64>; M]), AttachError> {
        let answers = self.types.query(&[&required[..], &optional[..]].concat())?;
        let mut offsets = [0; N];
        for (index, query) in required.into_iter().enumerate() {
            offsets[index] = answers[index].ok_or(AttachError::HostMember(query))?;
        }
        Ok((offsets, std::array::from_fn(|index| answers[N + index])))
    }

    /// The eight bytes at `address`.
    pub fn word(&self, address: u64) -> Result<u64, AttachError> {
        let result = lock(&self.result);
        match self.reader.run(&address)? {
            0 => result.value(),
            _ => Err(AttachError::HostMemory(address)),
        }
    }

    /// The member at `offset` of the structure at `base`.
    pub fn member(&self, base: u64, offset: u64) -> Result<u64, AttachError> {
        self.word(base.wrapping_add(offset))
    }

    /// The address of this thread's `task_struct`.
    pub fn own_task(&self) -> Result<u64, AttachError> {
        self.word(OWN_TASK)
    }
}
