//! Reads tasks: one by its address, or all of them from the kernel's lists.

use super::{Feature, Kernel, ReadError, error::need, layout::PF_KTHREAD, space::Space};
use crate::x86::{GuestText, PhysMemory, VirtAddr};

/// Far above what a guest's memory can hold: each task has a 16 KiB stack.
pub(super) const MAX_TASKS: usize = 1 << 20;
const COMM_LENGTH: usize = 16;
/// MAX_PID_NS_LEVEL.
pub(super) const MAX_NAMESPACE_DEPTH: u32 = 32;
/// `struct upid`: a number, and a pointer to its namespace.
pub(super) const UPID_SIZE: u64 = 16;

/// One thread, as its `task_struct` describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaskInfo {
    pub address: VirtAddr,
    /// The process id, which the kernel calls `tgid`.
    pub pid: u32,
    pub tid: u32,
    pub comm: GuestText,
    /// The `real_parent` task; none for the first task, which is its own.
    pub parent: Option<VirtAddr>,
    /// None for a kernel thread, even while it borrows one, and for a task that has exited.
    pub mm: Option<VirtAddr>,
    /// The physical address of the page-table root of `mm`.
    pub root: Option<u64>,
    pub kernel_thread: bool,
    /// The process id in its own pid namespace, where that is not the first one.
    pub container_pid: Option<u32>,
    /// 32 or 64, for a task with an address space.
    pub bits: Option<u8>,
}

/// The letter that `ps` shows for a task's `__state`.
pub fn state_letter(state: u32) -> char {
    const IDLE: u32 = 0x402;
    const LETTERS: [(u32, char); 6] =
        [(1, 'S'), (2, 'D'), (4, 'T'), (8, 't'), (0x40, 'P'), (0x80, 'Z')];
    let letter = LETTERS.iter().find(|(bit, _)| state & bit != 0).map_or('R', |found| found.1);
    if state & IDLE == IDLE { 'I' } else { letter }
}

impl Kernel {
    /// Reads the task at `address`.
    pub fn task(&self, memory: &dyn PhysMemory, address: VirtAddr) -> Result<TaskInfo, ReadError> {
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let mm = space.nullable(address + layout.task_mm)?;
        let kernel_thread = match layout.task_flags {
            Some(flags) => space.u32(address + flags)? & PF_KTHREAD != 0,
            None => mm.is_none(),
        };
        let mm = mm.filter(|_| !kernel_thread);
        let parent = space.nullable(address + layout.task_real_parent)?;
        Ok(TaskInfo {
            address,
            pid: space.u32(address + layout.task_tgid)?,
            tid: space.u32(address + layout.task_pid)?,
            comm: space.text(address + layout.task_comm, COMM_LENGTH)?,
            parent: parent.filter(|&parent| parent != address),
            mm,
            root: mm.and_then(|mm| self.mm_root(memory, mm).ok()),
            kernel_thread,
            container_pid: self.container_pid(space, address),
            bits: mm.and_then(|mm| self.bits(space, address, mm)),
        })
    }

    fn container_pid(&self, space: Space, task: VirtAddr) -> Option<u32> {
        self.require(Feature::ContainerPids).ok()?;
        let layout = self.layout.as_ref()?;
        let leader = space.pointer(task + layout.task_group_leader?).ok()?;
        let pid = space.pointer(leader + layout.task_thread_pid?).ok()?;
        let level = space.u32(pid + layout.pid_level?).ok()?;
        if !(1..=MAX_NAMESPACE_DEPTH).contains(&level) {
            return None;
        }
        space.u32(pid + layout.pid_numbers? + u64::from(level) * UPID_SIZE).ok()
    }

    /// The width of the task at `task` now. It changes in the middle of an exec.
    pub fn task_bits(&self, memory: &dyn PhysMemory, task: VirtAddr) -> Option<u8> {
        let space = self.space(memory);
        self.bits(space, task, space.nullable(task + self.layout.as_ref()?.task_mm).ok()??)
    }

    fn bits(&self, space: Space, task: VirtAddr, mm: VirtAddr) -> Option<u8> {
        let narrow = match self.addr32_flag {
            // `thread_info.flags` is a task's first word.
            Some(flag) => space.u64(task).ok()? & flag != 0,
            None => {
                let size = space.u64(mm + self.layout.as_ref()?.mm_task_size?).ok();
                size.filter(|&size| size != 0)? <= 1 << 32
            }
        };
        Some(if narrow { 32 } else { 64 })
    }

    /// The task's state, as the letter that `ps` shows.
    pub fn task_state(&self, memory: &dyn PhysMemory, task: VirtAddr) -> Option<char> {
        let state = self.space(memory).u32(task + self.layout.as_ref()?.task_state?).ok()?;
        Some(state_letter(state))
    }

    /// The physical address of the page-table root of the `mm_struct` at `mm`.
    pub fn mm_root(&self, memory: &dyn PhysMemory, mm: VirtAddr) -> Result<u64, ReadError> {
        let pgd = self.space(memory).pointer(mm + self.known_layout()?.mm_pgd)?;
        Ok(self.tables.translate(memory, pgd)?.0)
    }

    /// Every thread of every process, oldest process first. As in /proc, idle tasks are left out.
    pub fn tasks(&self, memory: &dyn PhysMemory) -> Result<Vec<TaskInfo>, ReadError> {
        let mut tasks = Vec::new();
        self.collect_tasks(memory, &mut tasks).map(|()| tasks)
    }

    /// Like [`Kernel::tasks`], but what was read before any damage stays in `tasks`.
    pub fn collect_tasks(
        &self,
        memory: &dyn PhysMemory,
        tasks: &mut Vec<TaskInfo>,
    ) -> Result<(), ReadError> {
        let (layout, space) = (self.known_layout()?, self.space(memory));
        let mut add = |task| {
            if tasks.len() == MAX_TASKS {
                return Err(ReadError::TooLong { what: "task list", limit: MAX_TASKS });
            }
            self.task(memory, task).map(|task| tasks.push(task))
        };
        let threads = (layout.task_signal, layout.signal_thread_head, layout.task_thread_node);
        let head = self.init_task + layout.task_tasks;
        space.each_in_list("task list", head, layout.task_tasks, MAX_TASKS, |leader| {
            add(leader)?;
            let (Some(signal), Some(head), Some(link)) = threads else { return Ok(()) };
            let head = space.pointer(leader + signal)? + head;
            space.each_in_list("thread list", head, link, MAX_TASKS, |thread| {
                if thread == leader { Ok(()) } else { add(thread) }
            })
        })
    }

    /// The address of the `pt_regs` that `task` saved when it last entered the kernel.
    pub fn user_frame(
        &self,
        memory: &dyn PhysMemory,
        task: VirtAddr,
    ) -> Result<VirtAddr, ReadError> {
        self.require(Feature::SavedRegisters)?;
        let layout = self.known_layout()?;
        let offset = self.user_frame_offset.ok_or(ReadError::MissingSymbol("init_stack"))?;
        Ok(self.space(memory).pointer(task + need!(layout.task_stack))? + offset)
    }
}
