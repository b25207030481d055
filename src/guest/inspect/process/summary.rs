//! What `ps` shows of a process beyond its task, and the order of `ps --tree`.

use super::warnings::{Warnings, is_about_the_kernel};
use crate::guest::inspect::{InspectError, Inspector, Process, Processes, Scope};
use crate::guest::linux::process::ProcessReader;
use crate::guest::linux::{ReadError, TaskInfo};
use rustc_hash::{FxHashMap, FxHashSet};

/// Collects the failures of the parts of a row, none of which ends the question.
#[derive(Default)]
struct Parts {
    warnings: Warnings,
    /// The parts that this kernel does not give, and the first cause.
    unknown: Vec<&'static str>,
    cause: Option<ReadError>,
}

impl Parts {
    fn keep<T>(
        &mut self,
        what: &'static str,
        task: &TaskInfo,
        outcome: Result<T, ReadError>,
    ) -> Option<T> {
        self.warnings.keep(what, task, outcome).unwrap_or_else(|cause| {
            if !self.unknown.contains(&what) {
                self.unknown.push(what);
            }
            self.cause.get_or_insert(cause);
            None
        })
    }

    /// `with_memory` is the leader too, unless that has exited before the other threads.
    fn fill(
        &mut self,
        reader: &ProcessReader,
        process: &mut Process,
        leader: &TaskInfo,
        with_memory: &TaskInfo,
    ) {
        let ids = self.keep("uid", leader, reader.user_ids(leader.address));
        process.uid = ids.map(|ids| ids.real);
        process.euid = ids.map(|ids| ids.effective);
        process.start_ns = self.keep("start time", leader, reader.start_time(leader.address));
        let Some(mm) = with_memory.mm else {
            process.argv = Some(Vec::new());
            process.rss_bytes = Some(0);
            return;
        };
        let arguments = self.keep("arguments", leader, reader.arguments(mm));
        process.argv = arguments.map(|all| all.iter().map(Into::into).collect());
        process.exe = self.keep("exe", leader, reader.program(mm)).flatten().map(|it| (&it).into());
        process.rss_bytes = self.keep("resident size", leader, reader.resident_size(mm));
    }
}

impl Inspector<'_> {
    /// `tasks` has the leaders before the other threads.
    pub(in crate::guest::inspect) fn add_summaries(
        &self,
        list: &mut Processes,
        tasks: &[TaskInfo],
    ) {
        let mut threads = FxHashMap::default();
        for task in tasks {
            let (_, with_memory) = threads.entry(task.pid).or_insert((task, task));
            if with_memory.mm.is_none() {
                *with_memory = task;
            }
        }
        let mut parts = Parts::default();
        let outcome = self.with_reader("listing processes", |reader| {
            match reader.boot_time() {
                Ok(time) => list.boot_unix_ns = Some(time),
                Err(error) if is_about_the_kernel(&error) => log::debug!("no boot time: {error}"),
                Err(error) => parts.warnings.add(format!("cannot read the boot time: {error}")),
            }
            for process in &mut list.processes {
                if let Some((leader, with_memory)) = threads.get(&process.pid) {
                    parts.fill(reader, process, leader, with_memory);
                }
            }
            Ok(())
        });
        match outcome {
            Ok(()) => list.warnings.extend(parts.warnings.finish()),
            Err(error) => list.warnings.push(format!("some processes lack details: {error}")),
        }
        if let Some(cause) = parts.cause {
            list.warnings.push(format!("not shown: {}; {cause}", parts.unknown.join(", ")));
        }
    }

    /// The processes of `scope` and their descendants, each before its children.
    pub(in crate::guest::inspect) fn process_tree(
        &self,
        scope: Scope,
    ) -> Result<Processes, InspectError> {
        let mut list = self.processes(Scope::Machine)?;
        let all = std::mem::take(&mut list.processes);
        let chosen: FxHashSet<u32> = match scope {
            Scope::Machine => all.iter().map(|process| process.pid).collect(),
            _ => self.processes(scope)?.processes.iter().map(|process| process.pid).collect(),
        };
        let mut children = FxHashMap::<u32, Vec<u32>>::default();
        let (mut roots, mut others) = (Vec::new(), Vec::new());
        for process in &all {
            if let Some(parent) = process.ppid {
                children.entry(parent).or_default().push(process.pid);
            }
            match process.ppid.is_some_and(|parent| chosen.contains(&parent)) {
                _ if !chosen.contains(&process.pid) => {}
                true => others.push(process.pid),
                false => roots.push(process.pid),
            }
        }
        let mut left: FxHashMap<_, _> = all.into_iter().map(|it| (it.pid, it)).collect();
        // The others are still left only where a damaged kernel's parents form a circle.
        for root in roots.into_iter().chain(others) {
            let mut next = vec![(root, 0)];
            while let Some((pid, depth)) = next.pop() {
                let Some(process) = left.remove(&pid) else { continue };
                list.processes.push(Process { depth: Some(depth), ..process });
                let below = children.remove(&pid).unwrap_or_default();
                next.extend(below.into_iter().rev().map(|child| (child, depth + 1)));
            }
        }
        Ok(list)
    }
}
