//! Questions about a machine that stands still, and their answers. The same code answers for a
//! dump and for a paused guest; it runs beside the memory, so only the answer has to travel.

mod answer;
mod backtrace;
mod check;
mod functions;
mod layouts;
mod memory;
mod names;
mod print;
#[cfg(test)]
mod print_tests;
pub mod process;
mod processes;
mod registers;
pub mod text;
mod text_kernel;
mod values;

pub use answer::*;
pub use memory::parse_number;

use super::expression::{SyntaxError, TypeError};
use super::linux::{FindError, Kernel, Layout, ReadError, TaskInfo};
use super::profile::Profile;
use crate::target::Target;
use crate::x86::{CpuState, MemoryError, PAGE_SIZE, PageTable, PagingMode, bits};
use serde::{Deserialize, Serialize};

/// The most that one `read` returns.
pub const MAX_READ: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    Check,
    Print {
        expression: String,
    },
    Type {
        name: String,
    },
    Registers,
    Processes,
    /// The processes and their descendants, each before its children.
    ProcessTree,
    Environment,
    Files,
    Sockets,
    Credentials,
    Modules,
    Log,
    Backtrace,
    /// A process's mappings; or the ranges of the page tables, if there is no process.
    Maps,
    /// The ranges of the page tables, even for a process.
    PageRanges,
    Translate {
        address: String,
    },
    Read {
        address: String,
        length: u64,
        disassemble: bool,
        skip_absent: bool,
    },
    Functions {
        pattern: String,
    },
}

/// Whose address space or stack a question is about.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The kernel's addresses; otherwise, what the first vCPU has loaded.
    #[default]
    Machine,
    Vcpu(usize),
    /// A process, or one thread.
    Pid(u32),
    Cr3(u64),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InspectError {
    #[error("{what} needs a Linux guest, and {cause}")]
    NotLinux { what: &'static str, cause: FindError },
    #[error("no process or thread has the id {0}; `inspect ps` lists them")]
    NoProcess(u32),
    #[error("process {0} has no address space: it is a kernel thread, or has exited")]
    NoAddressSpace(u32),
    #[error(
        "process or thread {0} is not running, so no vCPU has its registers; see `inspect bt --pid {0}`"
    )]
    NotRunning(u32),
    #[error("there is no vCPU {index}; the guest has {count}, counted from 0")]
    NoVcpu { index: usize, count: usize },
    #[error(
        "this needs a vCPU's registers, which neither a guest that its VMM has paused nor a kdump \
         vmcore gives; resume such a guest, or name a process that is not running with --pid"
    )]
    NoRegisters,
    #[error("no process has the page-table root {0:#x}; give --pid")]
    NoOwner(u64),
    #[error("the page-table root {0:#x} is outside the guest's RAM")]
    RootOutsideRam(u64),
    #[error(
        "`{0}` is not a number, a register or a known symbol; for a program's symbols pass --pid, and for a dump of a kernel other than Linux pass --vmlinux"
    )]
    UnknownAddress(String),
    #[error(
        "{0} bytes are too many to read at once: the limit is 16M; `inspect dump` saves all of memory"
    )]
    TooLong(u64),
    #[error("{0}")]
    Absent(String),
    #[error(
        "gave up after reading {} MiB of the guest's structures, which may be damaged; \
         try one process, with --pid", .0 >> 20
    )]
    TooMuchRead(u64),
    #[error(
        "process {0} is too large for a core, or its page tables are damaged; \
         `inspect dump` without --pid saves all of memory"
    )]
    CoreTooLarge(u32),
    #[error("no function matches `{pattern}`{hint}")]
    NoFunction { pattern: String, hint: String },
    #[error("`{0}` is not a known symbol, a register such as $rip, $current or task(PID)")]
    UnknownName(String),
    #[error("the register {0} is not available")]
    NoRegister(&'static str),
    #[error("the kernel has no structure, union, enumeration or typedef `{0}`")]
    NoType(String),
    #[error(
        "the kernel's BTF lacks the type of `{0}`; cast it, as in ((struct NAME *)&{0})->MEMBER, \
         or pass --vmlinux"
    )]
    UntypedVariable(String),
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error(transparent)]
    Type(#[from] TypeError),
    #[error(transparent)]
    Kernel(#[from] ReadError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// Finds Linux through whichever vCPU maps it, or without registers by a search of all memory.
pub fn find_kernel(target: &dyn Target, vmlinux: Option<&Layout>) -> Result<Kernel, FindError> {
    if target.vcpus().is_empty() {
        return match target.kernel_tables() {
            Some(tables) => Kernel::mapped_by(target, tables, None, vmlinux),
            None => Kernel::search(target, vmlinux),
        };
    }
    let mut outcome = Err(FindError::NoKernel);
    for cpu in target.vcpus().iter().take(4) {
        outcome = Kernel::find(target, cpu, None, vmlinux);
        if !matches!(outcome, Err(FindError::NoKernel)) {
            break;
        }
    }
    outcome
}

/// A stopped machine, and what is known about its kernel.
pub struct Inspector<'a> {
    pub target: &'a dyn Target,
    pub linux: Result<&'a Kernel, &'a FindError>,
    /// The kernel's ELF file, for its types, and for its symbols if it is not Linux.
    pub elf: Option<&'a [u8]>,
    /// How to read such a kernel's tasks.
    pub profile: Option<&'a Profile>,
    /// Whether the registers include EFER and CR8, which QEMU's dumps lack.
    pub has_efer: bool,
    /// Each vCPU's LSTAR; empty if they are not known.
    pub lstar: &'a [u64],
}

impl<'a> Inspector<'a> {
    pub fn new(target: &'a dyn Target, linux: Result<&'a Kernel, &'a FindError>) -> Self {
        Self { target, linux, elf: None, profile: None, has_efer: true, lstar: &[] }
    }

    pub fn answer(&self, question: &Question, scope: Scope) -> Result<Answer, InspectError> {
        Ok(match question {
            Question::Registers => self.registers(scope)?,
            Question::Check => Answer::Check(self.check()?),
            Question::Print { expression } => Answer::Printed(self.print(expression, scope)?),
            Question::Type { name } => Answer::TypeLayout(self.type_layout(name)?),
            Question::Processes => Answer::Processes(self.processes(scope)?),
            Question::ProcessTree => Answer::Processes(self.process_tree(scope)?),
            Question::Environment => Answer::Environments(self.environments(scope)?),
            Question::Files => Answer::Files(self.files(scope)?),
            Question::Sockets => Answer::Sockets(self.sockets(scope)?),
            Question::Credentials => Answer::Credentials(self.credentials(scope)?),
            Question::Modules => self.modules()?,
            Question::Log => self.log()?,
            Question::Backtrace => Answer::Backtraces { threads: self.backtraces(scope)? },
            Question::Maps => match scope {
                Scope::Pid(pid) if self.linux.is_ok() => self.mappings(pid)?,
                _ => Answer::PageRanges(self.page_ranges(scope)?),
            },
            Question::Functions { pattern } => Answer::Functions(self.functions(pattern)?),
            Question::PageRanges => Answer::PageRanges(self.page_ranges(scope)?),
            Question::Translate { address } => Answer::Translation(self.translate(address, scope)?),
            Question::Read { address, length, disassemble, skip_absent } => {
                Answer::Bytes(self.read(address, *length, *disassemble, *skip_absent, scope)?)
            }
        })
    }

    fn kernel(&self, what: &'static str) -> Result<&'a Kernel, InspectError> {
        self.linux.map_err(|cause| InspectError::NotLinux { what, cause: cause.clone() })
    }

    fn vcpu(&self, index: usize) -> Result<&'a CpuState, InspectError> {
        let vcpus = self.target.vcpus();
        vcpus.get(index).ok_or(match vcpus.len() {
            0 => InspectError::NoRegisters,
            count => InspectError::NoVcpu { index, count },
        })
    }

    /// The kernel, if it has to stand in for registers that are missing.
    fn kernel_alone(&self) -> Option<&'a Kernel> {
        self.linux.ok().filter(|_| self.target.vcpus().is_empty())
    }

    fn vcpu_count(&self) -> usize {
        self.kernel_alone().map_or(self.target.vcpus().len(), |it| it.possible_cpus(self.target))
    }

    /// The paging mode of the vCPU that goes with `scope`.
    fn mode_of(&self, scope: Scope) -> Result<PagingMode, InspectError> {
        match self.kernel_alone() {
            Some(kernel) => Ok(kernel.tables.mode),
            None => Ok(self.vcpu_of(scope)?.page_table().mode),
        }
    }

    /// The vCPU whose registers go with `scope`.
    fn vcpu_of(&self, scope: Scope) -> Result<&'a CpuState, InspectError> {
        self.vcpu(if let Scope::Vcpu(index) = scope { index } else { 0 })
    }

    /// The registers that names such as `rip` mean in `scope`.
    fn registers_of(&self, scope: Scope) -> Result<&'a CpuState, InspectError> {
        let (Scope::Pid(id), Ok(_)) = (scope, self.linux) else { return self.vcpu_of(scope) };
        self.threads_of(id)?;
        let runs = |index: &usize| {
            self.running_task(*index).is_some_and(|task| [task.pid, task.tid].contains(&id))
        };
        self.vcpu((0..self.vcpu_count()).find(runs).ok_or(InspectError::NotRunning(id))?)
    }

    /// The root that the register value `cr3` names, with a PTI pair folded into one.
    fn root_of(&self, mode: PagingMode, cr3: u64) -> u64 {
        let pti = self.linux.is_ok_and(|kernel| kernel.pti(self.target));
        PageTable::new(mode, cr3).root.0 & if pti { !PAGE_SIZE } else { !0 }
    }

    /// The task that Linux runs on a vCPU, once it has started that vCPU.
    fn running_task(&self, index: usize) -> Option<TaskInfo> {
        let kernel = self.linux.ok()?;
        if self.kernel_alone().is_none() {
            self.vcpu(index).ok().filter(|cpu| cpu.cr0 & bits::CR0_PG != 0)?;
        }
        kernel.task(self.target, kernel.current_task(self.target, index).ok()?).ok()
    }

    fn modules(&self) -> Result<Answer, InspectError> {
        let modules = self.kernel("listing modules")?.modules(self.target)?;
        let describe = |module: super::linux::Module| LoadedModule {
            name: (&module.name).into(),
            text_start: Hex(module.text.start),
            text_end: Hex(module.text.end),
        };
        Ok(Answer::Modules { modules: modules.into_iter().map(describe).collect() })
    }

    fn log(&self) -> Result<Answer, InspectError> {
        let records = self.kernel("dmesg")?.log(self.target)?.into_iter();
        let messages = records.map(|record| Message {
            time_ns: record.time_ns,
            level: record.level,
            text: (&record.text).into(),
        });
        Ok(Answer::Log { messages: messages.collect() })
    }
}
