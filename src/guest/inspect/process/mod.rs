//! The questions about what processes have: their environment, files, sockets and credentials, their
//! threads' saved registers, and a core of one of them.

mod answer;
mod core_file;
mod lists;
mod reading;
mod sockets;
mod summary;
pub mod text;
mod threads;
mod warnings;

pub use answer::*;
pub(super) use reading::Pages;

use super::{InspectError, Inspector, Scope};
use crate::guest::linux::TaskInfo;
use crate::guest::linux::process::{Meter, ProcessReader};
use warnings::Warnings;

/// In all processes together.
const MAX_DESCRIPTORS: usize = 1 << 22;

impl Inspector<'_> {
    /// Does `work` within the limit on what one question may read.
    fn with_reader<T>(
        &self,
        what: &'static str,
        work: impl FnOnce(&ProcessReader) -> Result<T, InspectError>,
    ) -> Result<T, InspectError> {
        let meter = Meter::new(self.target);
        let outcome = work(&ProcessReader::new(self.kernel(what)?, &meter)?);
        match meter.passed_limit() {
            Some(limit) => Err(InspectError::TooMuchRead(limit)),
            None => outcome,
        }
    }

    /// Every thread, hidden ones too: by process, with each leader first.
    fn every_thread(&self, warnings: &mut Warnings) -> Result<Vec<TaskInfo>, InspectError> {
        let kernel = self.kernel("finding a process")?;
        let mut tasks = Vec::new();
        match kernel.collect_tasks(self.target, &mut tasks) {
            Err(error) if tasks.is_empty() => return Err(error.into()),
            Err(error) => warnings.add(error.to_string()),
            Ok(()) => {}
        }
        let running: Vec<_> = self.running_tasks().iter().map(|(_, task)| task.address).collect();
        let hidden = kernel.cross_check(self.target, &tasks, &running).hidden;
        tasks.extend(hidden.into_iter().map(|(task, _)| task));
        tasks.sort_by_key(|task| (task.pid, task.pid != task.tid, task.tid));
        Ok(tasks)
    }

    /// Those of `threads` that `scope` means.
    fn chosen(&self, threads: &[TaskInfo], scope: Scope) -> Result<Vec<TaskInfo>, InspectError> {
        let all = threads.iter().cloned();
        let chosen: Vec<_> = match scope {
            Scope::Machine => all.collect(),
            Scope::Pid(id) => all.filter(|task| task.pid == id || task.tid == id).collect(),
            Scope::Vcpu(index) if index >= self.vcpu_count() => {
                return Err(InspectError::NoVcpu { index, count: self.vcpu_count() });
            }
            Scope::Vcpu(index) => self.running_task(index).into_iter().collect(),
            Scope::Cr3(cr3) => {
                let root = self.root_of(self.mode_of(scope)?, cr3);
                all.filter(|task| task.root == Some(root)).collect()
            }
        };
        match scope {
            Scope::Pid(id) if chosen.is_empty() => Err(InspectError::NoProcess(id)),
            Scope::Cr3(cr3) if chosen.is_empty() => Err(InspectError::NoOwner(cr3)),
            _ => Ok(chosen),
        }
    }
}
