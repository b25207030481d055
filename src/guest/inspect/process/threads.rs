//! The registers of the threads that no vCPU runs.

use super::SavedThread;
use crate::guest::inspect::names::Names;
use crate::guest::inspect::{Hex, InspectError, Inspector};
use crate::guest::linux::TaskInfo;
use crate::x86::Reg;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

fn by_name(registers: &[(Reg, u64)]) -> BTreeMap<String, Hex> {
    registers.iter().map(|(reg, value)| (reg.name().to_owned(), Hex(*value))).collect()
}

impl Inspector<'_> {
    /// The threads of `id` that neither run nor have exited.
    fn switched_out(&self, id: u32) -> Result<Vec<TaskInfo>, InspectError> {
        let kernel = self.kernel("finding a process")?;
        let running: FxHashSet<_> = self.running_tasks().iter().map(|(_, it)| it.address).collect();
        let mut threads = self.threads_of(id)?;
        threads.retain(|task| {
            !running.contains(&task.address)
                && kernel.task_state(self.target, task.address) != Some('Z')
        });
        Ok(threads)
    }

    pub(in crate::guest::inspect) fn saved_threads(
        &self,
        id: u32,
    ) -> Result<Vec<SavedThread>, InspectError> {
        let kernel = self.kernel("finding a process")?;
        let threads = self.switched_out(id)?;
        let mut names = Names::new(self, threads.iter().find_map(|task| task.mm));
        self.with_reader("reading saved registers", |reader| {
            let mut saved = Vec::new();
            for task in &threads {
                let user = task.mm.map(|_| reader.user_state(task.address)).transpose();
                let in_kernel = reader.kernel_registers(task.address);
                let failure = user.as_ref().err().or(in_kernel.as_ref().err());
                let user = user.as_ref().ok().and_then(Option::as_ref);
                saved.push(SavedThread {
                    task: task.into(),
                    state: kernel.task_state(self.target, task.address),
                    bits: task.bits,
                    regs: user.map(|user| by_name(&user.registers)),
                    symbol: user.and_then(|user| names.place(user.get(Reg::Rip)?).symbol),
                    syscall: user.and_then(|user| u32::try_from(user.orig_ax as i32).ok()),
                    kernel_regs: in_kernel.as_ref().map(|saved| by_name(saved)).unwrap_or_default(),
                    unreadable: failure.map(ToString::to_string),
                });
            }
            Ok(saved)
        })
    }

    /// `reg` of the first such thread: its program's, or the kernel's if it has no program.
    pub(in crate::guest::inspect) fn saved_register(
        &self,
        id: u32,
        reg: Reg,
    ) -> Result<u64, InspectError> {
        let task = self.switched_out(id)?.into_iter().next().ok_or(InspectError::NotRunning(id))?;
        let registers = self.with_reader("reading saved registers", |reader| match task.mm {
            Some(_) => Ok(reader.user_state(task.address)?.registers),
            None => Ok(reader.kernel_registers(task.address)?),
        })?;
        let found = registers.into_iter().find(|(saved, _)| *saved == reg);
        Ok(found.ok_or(InspectError::NotRunning(id))?.1)
    }
}
