//! Linux's tasks: naming the one that runs, and following switches, forks, renames and exits.
//! This is the hot path, so a task is read in full only when it is new or has changed.

use super::specs::NAME_BYTES;
use super::syscalls::{Caller, OpenCall};
use crate::capture::context::{Context, Running};
use crate::capture::tasks::{NewTask, TaskTable};
use crate::guest::linux::{Kernel, TaskInfo, state_letter};
use crate::probe::Hook;
use crate::target::PatchedMemory;
use crate::trace::{ExitStatus, GuestText, Kind, Notice, ProcessId, Source, Task, TaskRole};
use crate::x86::{PhysAddr, PhysMemory, VirtAddr};
use std::collections::VecDeque;
use std::sync::Arc;

pub(super) const TASK_RUNNING: u32 = 0;
pub(super) const TASK_DEAD: u32 = 0x80;
pub(super) const TASK_WAKING: u32 = 0x200;
const PF_IO_WORKER: u32 = 0x10;
/// The exits that are remembered for io_uring's threads, which end just after their process's own.
const RECENT_EXITS: usize = 256;
/// How many unknown ancestors of a task are looked up.
pub(super) const MAX_ANCESTORS: u32 = 32;

/// What lets us see cheaply whether a task has changed.
pub(super) struct CachedTask {
    /// A `task_struct` comes from the slab allocator, so it is contiguous in physical memory.
    pub place: PhysAddr,
    pub mm: u64,
    pub name: [u8; NAME_BYTES],
    pub run_delay: Option<u64>,
    pub voluntary_switches: Option<u64>,
    pub call: Option<OpenCall>,
    /// Where its last system call saved its registers.
    pub frame: Option<VirtAddr>,
    /// Where `get_signal` puts the `siginfo` of the signal that it takes.
    taken_signal: Option<VirtAddr>,
}

/// How a task has left its vCPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    Runnable,
    /// With the letter of its state.
    Asleep(u8),
    Dead,
}

fn read<const N: usize>(memory: &PatchedMemory, address: PhysAddr) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    memory.read_patched(address, &mut bytes).ok().map(|()| bytes)
}

fn role(info: &TaskInfo) -> TaskRole {
    match (info.tid, info.kernel_thread) {
        (0, _) => TaskRole::Idle,
        (_, true) => TaskRole::Kernel,
        (_, false) => TaskRole::User,
    }
}

pub struct Tasks {
    kernel: Arc<Kernel>,
    pub(super) table: TaskTable<CachedTask>,
    /// For each vCPU, where its `current_task` lies.
    current: Vec<Option<PhysAddr>>,
    /// The newest first.
    exits: VecDeque<(ProcessId, ExitStatus)>,
    listed: bool,
}

impl Tasks {
    pub fn new(kernel: Arc<Kernel>) -> Self {
        Self {
            kernel,
            table: TaskTable::default(),
            current: Vec::new(),
            exits: VecDeque::new(),
            listed: false,
        }
    }

    pub fn running(&self, cx: &Context<'_>) -> Option<&Task> {
        Some(&self.table.get(cx.running?.address)?.task)
    }

    /// The running task, and the system call that it is in.
    pub(super) fn open_call(
        &mut self,
        cx: &Context<'_>,
    ) -> Option<(Caller<'_>, &mut Option<OpenCall>)> {
        let address = cx.running?.address;
        let cached = &mut self.table.get_mut(address)?.extra;
        let caller = Caller { kernel: &self.kernel, task: VirtAddr(address), place: cached.place };
        Some((caller, &mut cached.call))
    }

    pub(super) fn note_frame(&mut self, cx: &Context<'_>, frame: VirtAddr) {
        if let Some(known) = cx.running.and_then(|running| self.table.get_mut(running.address)) {
            known.extra.frame = Some(frame);
        }
    }

    pub(super) fn taken_signal(&mut self, cx: &Context<'_>) -> Option<&mut Option<VirtAddr>> {
        Some(&mut self.table.get_mut(cx.running?.address)?.extra.taken_signal)
    }

    /// From the per-CPU variable, never through GS: in user mode and in entry code its base is the user's.
    pub fn identify(&mut self, cx: &mut Context<'_>) -> Option<Running> {
        self.kernel.layout.as_ref()?;
        if !std::mem::replace(&mut self.listed, true) {
            self.list_tasks(cx);
        }
        let cpu = usize::from(cx.vcpu);
        if self.current.len() <= cpu {
            self.current.resize(cpu + 1, None);
        }
        if self.current[cpu].is_none() {
            self.current[cpu] = self.kernel.current_task_place(cx.memory, cpu).ok();
        }
        let address = cx.memory.read_u64(self.current[cpu]?).ok()?;
        // Without a probe on forks, a new task at an old address shows only by its tid and name.
        self.look_up(cx, address, !cx.probes.serves(Hook::Fork))
    }

    /// Describes the tasks that are there when the recording starts.
    fn list_tasks(&mut self, cx: &mut Context<'_>) {
        let mut tasks = Vec::new();
        if let Err(error) = self.kernel.collect_tasks(cx.memory, &mut tasks) {
            cx.queue.notice(Notice::Warning(format!(
                "{error}; the remaining tasks are recorded when they next run"
            )));
        }
        for info in tasks {
            self.look_up(cx, info.address.0, false);
        }
    }

    /// The task at `address`, with its description in the trace brought up to date.
    pub(super) fn look_up(
        &mut self,
        cx: &mut Context<'_>,
        address: u64,
        check_name: bool,
    ) -> Option<Running> {
        let layout = self.kernel.layout.as_ref()?;
        self.table.mark_changed(address);
        let Some(known) = self.table.get_mut(address) else {
            return self.add(cx, address, MAX_ANCESTORS);
        };
        let place = known.extra.place;
        let tid = u32::from_le_bytes(read(cx.memory, place + layout.task_pid)?);
        // A thread that execs takes over its leader's tid. Any other change means another task.
        if tid != known.task.tid
            && (tid != known.task.pid || known.exited)
            && !cx.probes.serves(Hook::Fork)
        {
            return self.add(cx, address, MAX_ANCESTORS);
        }
        let mm = cx.memory.read_u64(place + layout.task_mm).ok()?;
        let name =
            if check_name { read(cx.memory, place + layout.task_comm)? } else { known.extra.name };
        let renamed = std::mem::replace(&mut known.extra.name, name) != name;
        // A task that exits drops its address space, and is still that process.
        let moved = std::mem::replace(&mut known.extra.mm, mm) != mm && mm != 0;
        if (renamed || moved || tid != known.task.tid) && !known.exited {
            self.refresh(cx, address, renamed);
        }
        Some(self.table.get(address)?.running(address))
    }

    /// Whether the task that is known at `address` is still there, and has not died.
    /// None if it is there, and this kernel's states cannot be read.
    pub(super) fn is_alive(&self, memory: &PatchedMemory, address: u64) -> Option<bool> {
        let layout = self.kernel.layout.as_ref()?;
        let Some(known) = self.table.get(address) else { return Some(false) };
        let member = |offset: u64| read(memory, known.extra.place + offset).map(u32::from_le_bytes);
        if member(layout.task_pid) != Some(known.task.tid) {
            return Some(false);
        }
        Some(member(layout.task_state?)? != TASK_DEAD)
    }

    fn refresh(&mut self, cx: &mut Context<'_>, address: u64, with_name: bool) {
        let Ok(info) = self.kernel.task(cx.memory, VirtAddr(address)) else { return };
        self.table.update(cx, address, |task| {
            task.tid = info.tid;
            task.container_pid = info.container_pid;
            if info.mm.is_some() {
                task.role = role(&info);
                task.root = info.root;
                task.bits = info.bits;
            }
            if with_name {
                task.name = Some(info.comm);
            }
        });
    }

    fn add(&mut self, cx: &mut Context<'_>, address: u64, ancestors: u32) -> Option<Running> {
        let info = self.kernel.task(cx.memory, VirtAddr(address)).ok()?;
        self.insert(cx, info, ancestors)
    }

    /// Starts the life of the task that `info` describes.
    pub(super) fn insert(
        &mut self,
        cx: &mut Context<'_>,
        info: TaskInfo,
        ancestors: u32,
    ) -> Option<Running> {
        let address = info.address.0;
        let role = role(&info);
        let parent = info.parent.map(|parent| parent.0).filter(|_| role != TaskRole::Idle);
        if let Some(parent) =
            parent.filter(|&parent| ancestors > 0 && self.table.get(parent).is_none())
        {
            self.add(cx, parent, ancestors - 1);
        }
        let (layout, memory) = (self.kernel.layout.as_ref()?, cx.memory);
        let place = self.kernel.tables.translate(memory, VirtAddr(address)).ok()?;
        let cached = CachedTask {
            place,
            mm: memory.read_u64(place + layout.task_mm).ok()?,
            name: read(memory, place + layout.task_comm)?,
            run_delay: layout
                .task_run_delay
                .and_then(|offset| memory.read_u64(place + offset).ok()),
            voluntary_switches: layout
                .task_voluntary_switches
                .and_then(|offset| memory.read_u64(place + offset).ok()),
            call: None,
            frame: None,
            taken_signal: None,
        };
        let TaskInfo { pid, tid, comm, root, bits, container_pid, .. } = info;
        let task = NewTask { pid, tid, name: Some(comm), role, root, bits, container_pid, parent };
        self.table.add(cx, address, task, cached)
    }

    /// To be asked at every switch, or at none. The state alone does not tell: a task can be preempted
    /// after it has set one, and another CPU can have begun to wake it since.
    pub fn departure(&mut self, cx: &Context<'_>) -> Option<Departure> {
        let layout = self.kernel.layout.as_ref()?;
        let prev = &mut self.table.get_mut(cx.state.switched_to?.address)?.extra;
        let state = u32::from_le_bytes(read(cx.memory, prev.place + layout.task_state?)?);
        let count = layout.task_voluntary_switches;
        let count = count.and_then(|offset| cx.memory.read_u64(prev.place + offset).ok());
        let before = std::mem::replace(&mut prev.voluntary_switches, count);
        Some(match state {
            TASK_DEAD => Departure::Dead,
            TASK_RUNNING | TASK_WAKING => Departure::Runnable,
            _ if count.is_some() && count == before => Departure::Runnable,
            _ => Departure::Asleep(state_letter(state) as u8),
        })
    }

    pub fn on_switch(&mut self, cx: &mut Context<'_>, departure: Option<Departure>) {
        let next = cx.running.and_then(|running| self.look_up(cx, running.address, true));
        let Some(layout) = &self.kernel.layout else { return };
        let prev = cx.state.switched_to.map(|prev| prev.address);
        let prev_state = prev.and_then(|prev| {
            read(cx.memory, self.table.get(prev)?.extra.place + layout.task_state?)
        });
        let prev_state = prev_state.map(u32::from_le_bytes);
        // The guest adds up each task's wait as it takes it off the run queue.
        let waited_ns = next.and_then(|next| {
            let cached = &mut self.table.get_mut(next.address)?.extra;
            let total = cx.memory.read_u64(cached.place + layout.task_run_delay?).ok()?;
            total.checked_sub(cached.run_delay.replace(total)?)
        });
        let runnable = departure.map(|departure| departure == Departure::Runnable);
        cx.switch_to(next, runnable.or(prev_state.map(|state| state == TASK_RUNNING)), waited_ns);
        if let (Some(prev), Some(TASK_DEAD)) = (prev, prev_state) {
            self.table.remove(prev);
        }
    }

    pub fn on_fork(&mut self, cx: &mut Context<'_>, child: u64) {
        if let Some(child) = self.add(cx, child, MAX_ANCESTORS) {
            cx.emit(Source::Probe, Kind::Fork { child: child.id });
        }
    }

    pub fn on_rename(&mut self, cx: &mut Context<'_>, address: u64, name: &[u8]) {
        self.table.update(cx, address, |task| task.name = Some(GuestText::from(name)));
    }

    pub fn on_exec(&mut self, cx: &mut Context<'_>, bits: u8) {
        let Some(running) = cx.running else { return };
        self.refresh(cx, running.address, true);
        self.table.update(cx, running.address, |task| task.bits = Some(bits));
    }

    /// `do_exit` is given the status as `wait` returns it, except by io_uring's threads: those give
    /// zero, and may be the last of their process.
    pub fn on_exit(&mut self, cx: &mut Context<'_>, wait_status: u64) {
        let Some(known) = cx.running.and_then(|running| self.table.get_mut(running.address)) else {
            return;
        };
        if !std::mem::replace(&mut known.exited, true) {
            let status = match wait_status.to_le_bytes() {
                [low, code, ..] if low & 0x7f == 0 => ExitStatus::Code(code.into()),
                [low, ..] => ExitStatus::Signal(low & 0x7f),
            };
            let flags = self.kernel.layout.as_ref().and_then(|layout| layout.task_flags);
            let flags = flags.and_then(|offset| read(cx.memory, known.extra.place + offset));
            let is_worker =
                flags.is_some_and(|flags| u32::from_le_bytes(flags) & PF_IO_WORKER != 0);
            let process = known.task.process;
            let earlier = self.exits.iter().filter(|_| is_worker).find(|exit| exit.0 == process);
            let status = earlier.map_or(status, |exit| exit.1);
            self.exits.truncate(RECENT_EXITS - 1);
            self.exits.push_front((process, status));
            cx.emit(Source::Probe, Kind::Exit(status));
        }
    }
}
