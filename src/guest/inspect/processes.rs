//! The process list, with the processes that are hidden from the kernel's own.

use super::{Hex, InspectError, Inspector, Process, Processes, Scope};
use crate::guest::linux::{ReadError, TaskInfo};
use crate::x86::VirtAddr;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

const MAX_ANCESTORS: usize = 256;
/// The task list is walked before the other places are.
const TASK_LIST: Option<&str> = None;

impl Inspector<'_> {
    /// The listed tasks, as far as the list is undamaged.
    pub(super) fn all_tasks(&self) -> Result<Vec<TaskInfo>, InspectError> {
        let mut tasks = Vec::new();
        match self.kernel("finding a process")?.collect_tasks(self.target, &mut tasks) {
            Err(error) if tasks.is_empty() => Err(error.into()),
            _ => Ok(tasks),
        }
    }

    pub(super) fn running_tasks(&self) -> Vec<(usize, TaskInfo)> {
        let vcpus = 0..self.vcpu_count();
        vcpus.filter_map(|index| Some((index, self.running_task(index)?))).collect()
    }

    /// The threads of the process `id`, or the one thread `id`; hidden ones too.
    pub(super) fn threads_of(&self, id: u32) -> Result<Vec<TaskInfo>, InspectError> {
        let mut tasks = self.all_tasks()?;
        let wanted = |task: &TaskInfo| task.pid == id || task.tid == id;
        if !tasks.iter().any(wanted) {
            let check = self.kernel("finding a process")?.cross_check(self.target, &tasks, &[]);
            tasks = check.hidden.into_iter().map(|(task, _)| task).collect();
        }
        tasks.retain(wanted);
        if tasks.is_empty() { Err(InspectError::NoProcess(id)) } else { Ok(tasks) }
    }

    pub(super) fn processes(&self, scope: Scope) -> Result<Processes, InspectError> {
        if let Err(cause) = self.linux
            && self.target.vcpus().is_empty()
        {
            return Err(InspectError::NotLinux { what: "listing processes", cause: cause.clone() });
        }
        let mode = self.mode_of(scope)?;
        let mut tasks = Vec::new();
        let mut answer = match self.linux {
            Err(_) if self.profile.is_some_and(|profile| profile.has_tasks()) => Processes {
                processes: self.profiled_processes(),
                warnings: vec![
                    "with an OS profile, only running tasks and their ancestors are listed".into(),
                ],
                ..Processes::default()
            },
            _ => self.linux_processes(&mut tasks)?,
        };
        answer.processes.retain(|process| match scope {
            Scope::Machine => true,
            Scope::Vcpu(index) => process.vcpus.contains(&index),
            Scope::Pid(pid) => process.pid == pid,
            Scope::Cr3(cr3) => process.cr3 == Some(Hex(self.root_of(mode, cr3))),
        });
        if !tasks.is_empty() {
            self.add_summaries(&mut answer, &tasks);
        }
        match scope {
            Scope::Pid(pid) if answer.processes.is_empty() => Err(InspectError::NoProcess(pid)),
            _ => Ok(answer),
        }
    }

    /// What an OS profile can reach: each vCPU's task, and the parents above it.
    pub(super) fn profiled_processes(&self) -> Vec<Process> {
        let Some(profile) = self.profile else { return Vec::new() };
        let mut processes = BTreeMap::<u32, Process>::new();
        for (index, cpu) in self.target.vcpus().iter().enumerate() {
            let read = |address: Option<u64>| profile.task(self.target, cpu, address?);
            let running = read(profile.current_task(self.target, index as u16));
            let line = std::iter::successors(running, |task| read(task.parent));
            for (generation, task) in line.take(MAX_ANCESTORS).enumerate() {
                let root = task.root.filter(|&root| root != 0);
                let process = processes.entry(task.pid).or_insert_with(|| Process {
                    pid: task.pid,
                    ppid: read(task.parent).map(|parent| parent.pid),
                    name: (&task.name.clone().unwrap_or_default()).into(),
                    cr3: root.map(|root| Hex(self.root_of(cpu.page_table().mode, root))),
                    threads: 1,
                    kernel: task.root == Some(0),
                    ..Process::default()
                });
                process.vcpus.extend((generation == 0).then_some(index));
            }
        }
        processes.into_values().collect()
    }

    /// Also puts their threads in `threads`, the leaders first.
    fn linux_processes(&self, threads: &mut Vec<TaskInfo>) -> Result<Processes, InspectError> {
        let kernel = self.kernel("listing processes")?;
        let (mut listed, mut warnings, mut checked) = (Vec::new(), Vec::new(), Vec::new());
        match kernel.collect_tasks(self.target, &mut listed) {
            Err(error @ ReadError::NoLayout(_)) => return Err(error.into()),
            Err(error) => warnings.push(error.to_string()),
            Ok(()) => {}
        }
        let running = self.running_tasks();
        let addresses: Vec<VirtAddr> = running.iter().map(|(_, task)| task.address).collect();
        let check = kernel.cross_check(self.target, &listed, &addresses);
        for (place, outcome) in check.places {
            match outcome {
                Ok(()) => checked.push(place.to_owned()),
                Err(error) => warnings.push(format!("not compared with the {place}: {error}")),
            }
        }

        let hidden = check.hidden.iter().map(|(task, place)| (task, Some(*place)));
        let tasks: Vec<_> = listed.iter().map(|task| (task, TASK_LIST)).chain(hidden).collect();
        let pids: FxHashMap<_, _> =
            tasks.iter().map(|(task, _)| (task.address, task.pid)).collect();
        let pid_of = |task: VirtAddr| {
            pids.get(&task).copied().or_else(|| Some(kernel.task(self.target, task).ok()?.pid))
        };
        let mut processes = BTreeMap::<u32, Process>::new();
        // Leaders first, so that each process is described by its own.
        let (leaders, others): (Vec<_>, Vec<_>) = tasks.iter().partition(|(t, _)| t.pid == t.tid);
        for (task, found_in) in leaders.into_iter().chain(others) {
            let process = processes.entry(task.pid).or_insert_with(|| Process {
                pid: task.pid,
                ppid: task.parent.and_then(pid_of),
                name: (&task.comm).into(),
                state: kernel.task_state(self.target, task.address),
                kernel: task.kernel_thread,
                container_pid: task.container_pid,
                hidden: found_in.is_some(),
                found_in: found_in.map(str::to_owned),
                ..Process::default()
            });
            if found_in.is_some() && !process.hidden {
                warnings.push(format!("thread {} is hidden from process {}", task.tid, task.pid));
            }
            process.threads += 1;
            threads.push(task.clone());
            // A leader that has exited leaves its address space to the other threads.
            process.cr3 = process.cr3.or(task.root.map(Hex));
            process.bits = process.bits.or(task.bits);
            let on = running.iter().filter(|(_, running)| running.address == task.address);
            process.vcpus.extend(on.map(|(index, _)| index));
        }
        Ok(Processes {
            processes: processes.into_values().collect(),
            checked,
            unowned_cr3: check.unowned_roots.into_iter().map(Hex).collect(),
            warnings,
            boot_unix_ns: None,
        })
    }
}
