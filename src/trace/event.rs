//! The event model. A trace is one sequence of [`Event`]s in time order; a task or a symbol is
//! described by an event before any other event refers to it.
//!
//! Each enum has an `Unknown` variant. Readers give it for a value from a later release.

use super::{
    copied::Copied,
    frame::{Frame, SymbolId},
    pt::{CodePage, PtData, Stretch},
    rings::RingContents,
    vm_exit::VmExit,
};
use crate::x86::{GuestText, Reg, RegValues};

/// One thread for its whole life. Ids count up from 0 and, unlike pids, are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u32);

/// One process (thread group) for its whole life. Never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId(pub u32);

/// How an event was obtained.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// A probe saw it, at the very instruction.
    Probe,
    /// The vCPU was interrupted; what happened between two samples is unknown.
    Sample,
    /// The vCPU was single-stepped.
    Step,
    /// Intel PT, from the processor.
    Pt,
    /// Intel PT packets that we made by single-stepping.
    PtSoft,
    /// The VMM saw it: a device access, a filtered MSR, the end of the run.
    Vmm,
    /// A trace event of the host's KVM, which passes over none.
    Tracepoint,
    Unknown,
}

/// What kind of probe saw an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mechanism {
    /// An instruction is overwritten with an `out` of the same length.
    Patch,
    /// An execute breakpoint: four at most, and the guest's own do not work meanwhile.
    DebugRegister,
    /// A jump leads to a stub, which exits only for what it cannot record itself.
    Inline,
}

impl Mechanism {
    /// As `--probes` spells it.
    pub fn name(self) -> &'static str {
        ["patch", "debug-regs", "inline"][self as usize]
    }
}

/// Something that happened on one vCPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    /// From the trace's start.
    pub time_ns: u64,
    pub vcpu: u16,
    pub source: Source,
    /// None unless the source is a probe, and in traces of releases that did not keep it.
    pub mechanism: Option<Mechanism>,
    /// The task that runs on the vCPU; for a switch, the one that runs from now on.
    pub task: Option<TaskId>,
    /// The loaded page-table root, without PCID and with a PTI pair folded into one.
    pub cr3: Option<u64>,
    /// The tracer's share of the time on this vCPU since the last event that carried any.
    /// It is taken from the task that ran before this event.
    pub tracer_ns: u64,
    pub kind: Kind,
}

impl Event {
    /// A record that belongs to no task and no vCPU.
    pub fn of_vmm(time_ns: u64, kind: Kind) -> Self {
        let (source, mechanism) = (Source::Vmm, None);
        Self { time_ns, vcpu: 0, source, mechanism, task: None, cr3: None, tracer_ns: 0, kind }
    }
}

/// What happened. Rare, large records are boxed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kind {
    /// Describes a task, first or anew: after a rename, an exec or a change of address space.
    Task(Box<Task>),
    /// Describes a symbol.
    Symbol(Box<Symbol>),
    /// Registers at a timer tick, a counter overflow, a step or a `probe:SYMBOL`.
    Sample(Sample),
    /// Another task runs.
    Switch(Switch),
    /// Another address space is loaded; [`Event::cr3`] is the new root.
    Cr3 {
        prev: Option<u64>,
    },
    /// The address space with this root is destroyed; the root may come back as another.
    SpaceFreed {
        root: u64,
    },
    /// The running task made a process or a thread.
    Fork {
        child: TaskId,
    },
    /// The running task starts another program.
    Exec(Box<Exec>),
    /// The running thread ends. A process ends with its last thread, and has that thread's status.
    Exit(ExitStatus),
    /// A control register changed (`cr`) or an MSR was written (`msr`).
    Register(Box<RegisterChange>),
    SyscallEnter(Box<SyscallEnter>),
    /// The running task returns from the system call that it last entered.
    SyscallExit(SyscallExit),
    /// The running task takes a signal: it enters a handler, stops or ends.
    Signal(Box<Signal>),
    /// A page fault, with the processor's error code.
    Fault {
        address: u64,
        error_code: u32,
        ip: u64,
    },
    Crash(Box<Crash>),
    /// Events were dropped.
    Lost {
        count: u64,
        reason: String,
    },
    /// Bytes that the guest wrote to its console.
    Console(Vec<u8>),
    Notice(Box<Notice>),
    /// The executable mappings of the address space [`Event::cr3`], for this vCPU's later samples.
    Mappings(Vec<Mapping>),
    /// A file read out of guest memory. It serves to name frames, and is not kept in the trace.
    GuestFile(Box<GuestFile>),
    /// What the perf events counted on this vCPU since its last `Counts`, all of it for `task`.
    /// Each count comes with its index in `Header::events`.
    Counts {
        task: Option<TaskId>,
        counts: Vec<(u16, u64)>,
    },
    /// Intel PT packets from this vCPU, up to now.
    Pt(Box<PtData>),
    /// Code that later [`Kind::Pt`] records lead through.
    Code(Box<CodePage>),
    /// How many instructions ran in each of some functions, in [`Event::cr3`], up to now.
    /// Readers work it out from [`Kind::Pt`].
    Executed(Vec<(Frame, u64)>),
    /// The flow in [`Event::cr3`] up to now.
    Stretch(Box<Stretch>),
    /// The running task, or an interrupt that it takes, wakes `target`.
    Wakeup {
        target: TaskId,
        /// Whether an interrupt handler or a softirq does it, where that is known.
        in_interrupt: Option<bool>,
    },
    /// The running task leaves its vCPU to wait for something. The switch comes next.
    Sleep(Box<Sleep>),
    /// The vCPU has come back from the host. The task is the one that ran when it left the guest.
    VmExit(Box<VmExit>),
    /// How often each of some tasks was switched out since it was last listed, by the guest's own
    /// counters. They do not say on which vCPU.
    SwitchCounts(Vec<(TaskId, u64)>),
    /// The task is no longer in the guest's list. When and how it ended was not seen.
    Gone,
    /// Records of inline probes, up to now. They are decoded before the trace is written.
    Rings(Box<RingContents>),
    /// The recording ended in good order. A trace without it is truncated.
    End,
    /// Only the fields that all events share could be read.
    Unknown,
}

/// What kind of thread a task is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TaskRole {
    #[default]
    User,
    Kernel,
    /// A vCPU's idle loop. All of them form one process, with pid 0.
    Idle,
    Unknown,
}

/// A task as it is from this event on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Task {
    pub id: TaskId,
    pub process: ProcessId,
    /// The process that made this one.
    pub parent: Option<ProcessId>,
    pub pid: u32,
    pub tid: u32,
    pub ppid: Option<u32>,
    /// The pid inside the innermost pid namespace, where that is not the global one.
    pub container_pid: Option<u32>,
    /// The thread's name. A process goes by the name of the thread whose tid is its pid.
    pub name: Option<GuestText>,
    pub role: TaskRole,
    /// The root of its own address space; none for a kernel thread, which borrows one.
    pub root: Option<u64>,
    /// 32 or 64.
    pub bits: Option<u8>,
}

/// A function, or one source line of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Symbol {
    pub id: SymbolId,
    /// Demangled, without an offset.
    pub name: GuestText,
    /// `[kernel]`, `[module]` or the path of the mapped file.
    pub object: GuestText,
    /// Where the function starts in the guest.
    pub start: u64,
    pub file: Option<GuestText>,
    pub line: Option<u32>,
    /// Only for code that has no name: where `start` lies in `object`.
    pub offset: Option<u64>,
}

impl Symbol {
    /// The `name` of code that has none.
    pub const UNNAMED: &str = "[unknown]";
}

/// What made a [`Sample`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Trigger {
    /// The sampling timer; the period is in nanoseconds.
    Timer,
    /// The entry of `Header::events` with this index: a perf event, `step` or `probe:SYMBOL`.
    Event(u16),
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sample {
    pub trigger: Trigger,
    pub period: u64,
    /// Whether the registers are those at the event itself, not at a later interrupt.
    pub precise: bool,
    /// The width of the task's code, or of the running code where there is no task.
    pub bits: u8,
    /// Where the vCPU was.
    pub at: Frame,
    pub regs: RegValues,
    pub detail: Option<Box<SampleDetail>>,
}

impl Sample {
    /// The call chain, innermost first; without one, where the vCPU was.
    pub fn frames(&self) -> &[Frame] {
        match self.detail.as_deref() {
            Some(detail) if !detail.stack.is_empty() => &detail.stack,
            _ => std::slice::from_ref(&self.at),
        }
    }
}

/// The parts of a sample that have to be asked for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SampleDetail {
    pub user_regs: Option<RegValues>,
    /// The call chain, innermost first, starting with [`Sample::at`].
    pub stack: Vec<Frame>,
    /// Whether the chain ended before its outermost frame.
    pub stack_cut: bool,
    /// For `probe:SYMBOL`, the six argument registers.
    pub args: Vec<u64>,
    /// For a step, the instruction at [`Sample::at`], which has not run yet.
    pub instruction: Option<Instruction>,
    /// The rest of the chain, still to be unwound. It is not kept in the trace.
    pub stack_copy: Option<StackSnapshot>,
    /// For `probe:SYMBOL`, the expressions that were asked for, each under its key.
    pub fields: Vec<(GuestText, FieldValue)>,
    /// For `probe:SYMBOL%return`. [`Sample::at`] is then the function's start.
    pub returned: Option<Returned>,
}

/// What an expression was worth.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FieldValue {
    Unreadable,
    Signed(i64),
    Unsigned(u64),
    Hex(u64),
    Text(GuestText),
    Unknown,
}

/// How a call of a probed function ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Returned {
    /// None if the function has no result.
    pub value: Option<i64>,
    pub duration_ns: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Instruction {
    pub bytes: Vec<u8>,
    /// The width of the code: 16, 32 or 64.
    pub bits: u8,
}

/// What unwinding a program needs from the moment of a sample.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StackSnapshot {
    pub regs: RegValues,
    pub bits: u8,
    pub user: bool,
    /// The stack, from RSP upwards.
    pub bytes: Vec<u8>,
}

/// Executable memory of a process.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// Where in the file `start` lies.
    pub offset: u64,
    /// The file's path, or `[vdso]`; none for anonymous memory.
    pub path: Option<GuestText>,
    /// Empty if the file has none, or its first page was not in memory.
    pub build_id: Vec<u8>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GuestFile {
    pub path: GuestText,
    pub build_id: Vec<u8>,
    /// Pages that were not in memory are zeros.
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Switch {
    pub prev: Option<TaskId>,
    /// Whether `prev` could have run on, where that is known.
    pub prev_runnable: Option<bool>,
    /// How long the new task waited on a run queue, where that is known.
    pub waited_ns: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sleep {
    /// The letter that `ps` shows, in ASCII.
    pub state: u8,
    /// The innermost frame outside the scheduler, as in /proc/PID/wchan.
    pub at: Option<Frame>,
    /// With call chains, the whole chain. It starts in the scheduler.
    pub detail: SampleDetail,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exec {
    pub path: Option<GuestText>,
    pub argv: Option<Vec<GuestText>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitStatus {
    Code(i32),
    Signal(u8),
    Unknown,
}

/// Which register a [`RegisterChange`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Changed {
    /// CR0, CR4, or EFER where it was only noticed later: a `cr` event.
    Control(Reg),
    /// The MSR with this number: an `msr` event.
    Msr(u32),
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RegisterChange {
    pub register: Changed,
    pub old: u64,
    pub new: u64,
    /// The code that asked for it; none if it was only noticed later, and then the
    /// event's task is just the one that ran when it was noticed.
    pub by: Option<Frame>,
}

/// Which table a system call's number is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Abi {
    X86_64,
    I386,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SyscallEnter {
    pub abi: Abi,
    pub number: u32,
    /// As many as the call takes.
    pub args: Vec<u64>,
    /// The arguments that are strings, by index.
    pub strings: Vec<(u8, GuestText)>,
    /// The rest of its input.
    pub copied: Copied,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SyscallExit {
    /// The raw result: -4095 to -1 is an errno.
    pub ret: i64,
    /// String arguments that were not yet paged in at entry.
    pub strings: Vec<(u8, GuestText)>,
    /// Its output.
    pub copied: Option<Box<Copied>>,
    /// Other input that was not yet paged in at entry.
    pub late: Option<Box<Copied>>,
}

impl SyscallExit {
    /// For a call of which only the result is kept.
    pub fn plain(ret: i64) -> Self {
        Self { ret, strings: Vec::new(), copied: None, late: None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Signal {
    pub number: u8,
    /// The start of its `siginfo_t`, laid out as on x86-64 whatever the task's width.
    pub info: Vec<u8>,
    /// Whether it stops the process.
    pub stops: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CrashKind {
    Panic,
    Oops,
    Warning,
    TripleFault,
    /// KVM cannot go on, as after a jump to where there is no RAM.
    Unrunnable,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Crash {
    pub kind: CrashKind,
    pub message: GuestText,
    /// Empty where the crash was only read from the console.
    pub regs: RegValues,
    pub stack: Vec<Frame>,
}

/// The fact that says how often the tracer made a vCPU leave the guest.
pub const TRACER_EXITS: &str = "tracer exits";

/// Something that a reader of the trace needs to know about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notice {
    /// Every switch is recorded from here on. Before it, and without it, there are only samples.
    Exact,
    /// Counts are no longer exact, for this reason.
    Inexact(String),
    /// The guest has started its first user program: boot is over.
    Booted,
    /// Something that could not be done, or that limits what the trace shows.
    Warning(String),
    /// A named fact, such as `kernel` or `probes`. A later one replaces an earlier one.
    Fact {
        name: String,
        value: GuestText,
    },
    /// The kernel gives way to another, by kexec. Its tasks and address spaces end here.
    KernelEnded,
    /// Something that cannot be recorded yet, and is told at once. If it stays so, a warning follows.
    Waiting(String),
    Unknown,
}
