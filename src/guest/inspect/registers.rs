//! Each vCPU's registers, with what they mean: the bits by name, the paging mode, whose CR3 it is.

use super::names::Names;
use super::{Answer, Attribution, Hex, InspectError, Inspector, Scope, Vcpu};
use crate::guest::linux::TaskInfo;
use crate::x86::{CpuState, PagingMode, Reg, bits};

const CR4_PCIDE: u64 = 1 << 17;
/// CR3's flags. With PCIDs, the first two are part of the id.
const CR3_FLAGS: [(u32, &str); 4] = [(3, "PWT"), (4, "PCD"), (61, "LAM_U57"), (62, "LAM_U48")];

pub(super) fn paging_name(mode: PagingMode) -> String {
    let name = match mode {
        PagingMode::Off => "off",
        PagingMode::Bits32 { .. } => "32-bit",
        PagingMode::Pae => "PAE",
        PagingMode::Level4 => "4-level",
        PagingMode::Level5 => "5-level",
    };
    name.to_owned()
}

impl From<&TaskInfo> for Attribution {
    fn from(task: &TaskInfo) -> Self {
        Self { pid: task.pid, tid: task.tid, name: (&task.comm).into() }
    }
}

impl Inspector<'_> {
    pub(super) fn registers(&self, scope: Scope) -> Result<Answer, InspectError> {
        let threads = match scope {
            Scope::Pid(id) if self.linux.is_ok() => self.saved_threads(id)?,
            _ => Vec::new(),
        };
        match self.registers_of(scope) {
            Err(InspectError::NotRunning(_)) if !threads.is_empty() => {}
            outcome => _ = outcome?,
        }
        let tasks = self.all_tasks().unwrap_or_default();
        let all = self.target.vcpus().iter().enumerate();
        let vcpus = all.map(|(index, cpu)| self.explain(index, cpu, &tasks));
        let wanted = |vcpu: &Vcpu| match scope {
            Scope::Machine => true,
            Scope::Vcpu(index) => vcpu.vcpu == index,
            Scope::Pid(id) => {
                vcpu.task.as_ref().is_some_and(|task| [task.pid, task.tid].contains(&id))
            }
            Scope::Cr3(cr3) => {
                vcpu.cr3 == Some(Hex(self.root_of(self.target.vcpus()[0].page_table().mode, cr3)))
            }
        };
        Ok(Answer::Registers { vcpus: vcpus.filter(wanted).collect(), threads })
    }

    fn explain(&self, index: usize, cpu: &CpuState, tasks: &[TaskInfo]) -> Vcpu {
        let known = |reg: Reg| self.has_efer || !matches!(reg, Reg::Efer | Reg::Cr8);
        let regs = Reg::ALL.iter().filter_map(|&reg| {
            Some((reg.name().to_owned(), Some(Hex(cpu.get(reg)?)).filter(|_| known(reg))))
        });
        let pcid = (cpu.cr4 & CR4_PCIDE != 0).then_some(cpu.cr3 as u16 & 0xfff);
        let cr3_flags = CR3_FLAGS.iter().filter(|(bit, _)| cpu.cr3 >> bit & 1 != 0);
        let cr3_flags = cr3_flags.filter(|(bit, _)| *bit >= 12 || pcid.is_none());
        let flags = [Reg::Cr0, Reg::Cr4, Reg::Efer, Reg::Rflags]
            .map(|reg| (reg, bits::names(reg, cpu.get(reg).unwrap_or(0))))
            .into_iter()
            .chain([(Reg::Cr3, cr3_flags.map(|(_, name)| *name).collect())])
            .map(|(reg, names)| (reg.name().into(), names.into_iter().map(Into::into).collect()));

        let tables = cpu.page_table();
        let root = (tables.mode != PagingMode::Off).then(|| self.root_of(tables.mode, cpu.cr3));
        let running = self.running_task(index);
        // A process and the child that it made with `vfork` share a root: prefer the one that runs.
        let owners = || tasks.iter().filter(|task| root.is_some() && task.root == root);
        let runs =
            |task: &&TaskInfo| running.as_ref().is_some_and(|running| running.pid == task.pid);
        let owner =
            owners().find(runs).or_else(|| owners().next()).map(Attribution::from).or_else(|| {
                let mut known = self.profiled_processes().into_iter();
                let owner = known.find(|process| root.is_some() && process.cr3 == root.map(Hex))?;
                Some(Attribution { pid: owner.pid, tid: owner.pid, name: owner.name })
            });
        let mm = running.as_ref().and_then(|task| task.mm).filter(|_| cpu.in_user_mode());
        Vcpu {
            vcpu: index,
            regs: regs.collect(),
            flags: flags.collect(),
            paging: paging_name(tables.mode),
            mode: if cpu.in_user_mode() { "user" } else { "kernel" }.to_owned(),
            bits: cpu.code_bits(),
            symbol: Names::new(self, mm).place(cpu.ip().0).symbol,
            cr3: root.map(Hex),
            pcid,
            pti_user_root: root.is_some_and(|root| root != tables.root.0),
            task: running
                .as_ref()
                .map(Attribution::from)
                .or(owner.clone().filter(|_| self.linux.is_err())),
            owner,
        }
    }
}
