//! The guest's living tasks, by the address of their structure. Addresses and pids come back as
//! other tasks, so each life gets ids of its own.

use super::context::{Context, Running};
use crate::trace::{GuestText, Kind, Notice, ProcessId, Task, TaskRole};
use rustc_hash::FxHashMap;

/// Far more than a guest of several GiB can hold at once.
const MAX_TASKS: usize = 1 << 17;
/// With this many still alive, dropping those that have exited makes too little room.
const NEARLY_FULL: usize = MAX_TASKS / 8 * 7;
/// Linux keeps this much of a name, so a longer `--comm` is matched by its start.
const SHORT_NAME: usize = 15;

/// A task as it was read from the guest.
pub struct NewTask {
    pub pid: u32,
    pub tid: u32,
    pub name: Option<GuestText>,
    pub role: TaskRole,
    pub root: Option<u64>,
    pub bits: Option<u8>,
    pub container_pid: Option<u32>,
    /// The address of its parent.
    pub parent: Option<u64>,
}

/// A task, with what the OS's own code keeps about it.
pub struct Known<T> {
    pub task: Task,
    pub exited: bool,
    selected: bool,
    pub extra: T,
}

impl<T> Known<T> {
    pub fn running(&self, address: u64) -> Running {
        Running { address, id: self.task.id, selected: self.selected }
    }
}

struct Process {
    id: ProcessId,
    threads: u32,
    has_leader: bool,
    selected: bool,
}

pub struct TaskTable<T> {
    tasks: FxHashMap<u64, Known<T>>,
    /// By pid.
    processes: FxHashMap<u32, Process>,
    overflowed: bool,
    /// The addresses of the tasks that may have come, changed or gone, once those are asked for.
    changes: Option<Vec<u64>>,
}

impl<T> Default for TaskTable<T> {
    fn default() -> Self {
        Self {
            tasks: FxHashMap::default(),
            processes: FxHashMap::default(),
            overflowed: false,
            changes: None,
        }
    }
}

fn matches_filter(cx: &mut Context<'_>, task: &Task) -> bool {
    let filter = &cx.config.filter;
    let name = task.name.as_ref().map_or(&[][..], GuestText::as_bytes);
    let named = |wanted: &String| {
        wanted.as_bytes() == name
            || (name.len() == SHORT_NAME && wanted.as_bytes().starts_with(name))
    };
    cx.unmatched.names.retain(|wanted| !named(wanted));
    cx.unmatched.pids.retain(|&pid| pid != task.pid);
    filter.keeps_all() || filter.pids.contains(&task.pid) || filter.names.iter().any(named)
}

impl<T> TaskTable<T> {
    pub fn get(&self, address: u64) -> Option<&Known<T>> {
        self.tasks.get(&address)
    }

    pub fn get_mut(&mut self, address: u64) -> Option<&mut Known<T>> {
        self.tasks.get_mut(&address)
    }

    /// Begins to keep the changes, with each task that is known.
    pub fn note_changes(&mut self) {
        self.changes = Some(self.tasks.keys().copied().collect());
    }

    pub fn mark_changed(&mut self, address: u64) {
        if let Some(changes) = &mut self.changes {
            changes.push(address);
        }
    }

    pub fn next_change(&mut self) -> Option<u64> {
        self.changes.as_mut()?.pop()
    }

    /// Starts a new life at `address`, and describes it in the trace.
    pub fn add(
        &mut self,
        cx: &mut Context<'_>,
        address: u64,
        new: NewTask,
        extra: T,
    ) -> Option<Running> {
        self.remove(address);
        if !self.make_room(cx) {
            return None;
        }
        let id = cx.queue.new_task_id()?;
        let parent = new.parent.and_then(|parent| self.tasks.get(&parent));
        let inherited = parent.is_some_and(|parent| parent.selected);
        let (parent, ppid) = parent.map(|parent| (parent.task.process, parent.task.pid)).unzip();
        let leads = new.pid == new.tid && new.role != TaskRole::Idle;
        if leads && self.processes.get(&new.pid).is_some_and(|process| process.has_leader) {
            self.processes.remove(&new.pid);
        }
        let process = self.processes.entry(new.pid).or_insert_with(|| Process {
            id: cx.queue.new_process_id(),
            threads: 0,
            has_leader: false,
            selected: inherited,
        });
        process.threads += 1;
        process.has_leader |= leads;
        let NewTask { pid, tid, name, role, root, bits, container_pid, .. } = new;
        let task = Task {
            id,
            process: process.id,
            parent,
            pid,
            tid,
            ppid,
            container_pid,
            name,
            role,
            root,
            bits,
        };
        process.selected |= matches_filter(cx, &task);
        cx.queue.note(Kind::Task(Box::new(task.clone())));
        let known = Known { task, exited: false, selected: process.selected, extra };
        let running = known.running(address);
        self.tasks.insert(address, known);
        Some(running)
    }

    fn make_room(&mut self, cx: &mut Context<'_>) -> bool {
        if self.tasks.len() >= MAX_TASKS && !self.overflowed {
            let exited = self.tasks.iter().filter(|(_, known)| known.exited);
            let addresses: Vec<_> = exited.map(|(&address, _)| address).collect();
            for address in addresses {
                self.remove(address);
            }
            self.overflowed = self.tasks.len() >= NEARLY_FULL;
            if self.overflowed {
                let reason = format!("the guest has over {NEARLY_FULL} tasks at once");
                cx.queue.notice(Notice::Inexact(reason));
            }
        }
        self.tasks.len() < MAX_TASKS
    }

    /// Describes the task anew if `change` changes it.
    pub fn update(&mut self, cx: &mut Context<'_>, address: u64, change: impl FnOnce(&mut Task)) {
        self.mark_changed(address);
        let Some(known) = self.tasks.get_mut(&address) else { return };
        let before = known.task.clone();
        change(&mut known.task);
        if known.task == before {
            return;
        }
        cx.queue.note(Kind::Task(Box::new(known.task.clone())));
        if matches_filter(cx, &known.task) && !known.selected {
            let process = known.task.process;
            self.processes.entry(known.task.pid).and_modify(|process| process.selected = true);
            for (&address, known) in self.tasks.iter_mut().filter(|it| it.1.task.process == process)
            {
                known.selected = true;
                self.changes.iter_mut().for_each(|changes| changes.push(address));
            }
            if let Some(running) = &mut cx.running {
                running.selected |=
                    self.tasks.get(&running.address).is_some_and(|known| known.selected);
            }
        }
    }

    /// The task will never run again.
    pub fn remove(&mut self, address: u64) {
        self.mark_changed(address);
        let Some(Known { task, .. }) = self.tasks.remove(&address) else { return };
        if let Some(process) =
            self.processes.get_mut(&task.pid).filter(|process| process.id == task.process)
        {
            process.threads -= 1;
            if process.threads == 0 {
                self.processes.remove(&task.pid);
            }
        }
    }
}
