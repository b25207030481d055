//! `inspect print` and `inspect type`: a value by its type, and a type's layout.

use super::layouts;
use super::names::Names;
use super::values::Reader;
use super::{InspectError, Inspector, Printed, Scope, TypeLayout};
use crate::guest::expression::{self, Expression, Format, Operand, TypeError};
use crate::guest::linux::{Kernel, TaskInfo, with_vmlinux_types};
use crate::guest::types::{Type, TypeId, Types};
use crate::x86::{Reg, VirtAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long the search through the modules' types may keep a guest paused.
const MODULE_SEARCH_TIME: Duration = Duration::from_secs(5);

/// A kernel's BTF has at most the types of its per-CPU variables. These are the types of others
/// that have been the same from Linux 5.10 on.
#[rustfmt::skip]
const VARIABLES: &[(&str, &str)] = &[
    ("boot_cpu_data", "cpuinfo_x86"), ("boot_params", "boot_params"), ("init_cred", "cred"),
    ("init_files", "files_struct"), ("init_fs", "fs_struct"), ("init_ipc_ns", "ipc_namespace"),
    ("init_mm", "mm_struct"), ("init_net", "net"), ("init_nsproxy", "nsproxy"),
    ("init_pid_ns", "pid_namespace"), ("init_signals", "signal_struct"),
    ("init_struct_pid", "pid"), ("init_task", "task_struct"), ("init_user_ns", "user_namespace"),
    ("init_uts_ns", "uts_namespace"), ("iomem_resource", "resource"),
    ("ioport_resource", "resource"), ("jiffies", "u64"), ("jiffies_64", "u64"),
    ("modules", "list_head"), ("nr_cpu_ids", "u32"), ("nr_threads", "s32"),
    ("root_task_group", "task_group"), ("runqueues", "rq"), ("super_blocks", "list_head"),
    ("total_forks", "u64"),
];

/// What the names in one expression mean.
struct Operands<'a> {
    inspector: &'a Inspector<'a>,
    types: Option<&'a dyn Types>,
    scope: Scope,
    names: Names<'a>,
    /// An expression has one name at most. This is its value or its address.
    input: Option<u64>,
    declared: Option<TypeId>,
}

impl Operands<'_> {
    fn operand(&mut self, name: &str, argument: Option<u64>) -> Result<Operand, InspectError> {
        let unknown = || InspectError::UnknownName(name.to_owned());
        match (name, argument) {
            ("task", Some(id)) => self.task(self.thread(id.try_into().map_err(|_| unknown())?)?),
            (_, Some(_)) => Err(unknown()),
            ("$current", _) => match self.scope {
                Scope::Pid(id) => self.task(self.thread(id)?),
                _ => self.task(self.inspector.running_task(self.cpu()?).ok_or_else(unknown)?),
            },
            _ if name.starts_with(['$', '%']) => {
                let is_it = |reg: &&Reg| reg.name().eq_ignore_ascii_case(&name[1..]);
                let register = *Reg::ALL.iter().find(is_it).ok_or_else(unknown)?;
                let is_known = self.inspector.has_efer || !matches!(register, Reg::Efer | Reg::Cr8);
                let value = self.inspector.registers_of(self.scope)?.get(register);
                let value = value.filter(|_| is_known);
                self.input = Some(value.ok_or(InspectError::NoRegister(register.name()))?);
                Ok(Operand { input: 0, of_type: Type::Word, in_memory: false })
            }
            _ => {
                let address = self.names.address(name).ok_or_else(unknown)?;
                self.variable(name, VirtAddr(address))
            }
        }
    }

    fn cpu(&self) -> Result<usize, InspectError> {
        let count = self.inspector.vcpu_count();
        match self.scope {
            Scope::Vcpu(index) if index >= count => Err(InspectError::NoVcpu { index, count }),
            Scope::Vcpu(index) => Ok(index),
            _ => Ok(0),
        }
    }

    fn thread(&self, id: u32) -> Result<TaskInfo, InspectError> {
        let threads = self.inspector.threads_of(id)?;
        threads.into_iter().find(|task| task.tid == id).ok_or(InspectError::NoProcess(id))
    }

    fn task(&mut self, task: TaskInfo) -> Result<Operand, InspectError> {
        self.input = Some(task.address.0);
        let record = self.types.and_then(|types| types.record("task_struct"));
        Ok(Operand {
            input: 0,
            of_type: record.map_or(Type::Word, Type::Pointer),
            in_memory: false,
        })
    }

    fn variable(&mut self, name: &str, address: VirtAddr) -> Result<Operand, InspectError> {
        let per_cpu = |kernel: &&Kernel| kernel.is_per_cpu(name, address);
        self.input = Some(
            match self.inspector.linux.ok().filter(per_cpu) {
                Some(kernel) => {
                    kernel.per_cpu_base(self.inspector.target, self.cpu()?)? + address.0
                }
                None => address,
            }
            .0,
        );
        let mut of_type = Type::Word;
        if let Some(types) = self.types {
            let known = VARIABLES.iter().find(|(variable, _)| *variable == name);
            let known = || known.and_then(|(_, name)| types.record(name).or(types.named(name)));
            self.declared = types.variable(name).or_else(known);
            of_type = self.declared.map_or(Type::Word, |id| types.get(id));
        }
        Ok(Operand { input: 0, of_type, in_memory: true })
    }
}

impl Inspector<'_> {
    /// Gives `work` the types of the kernel's file, or those in its memory. If it misses a type
    /// there, it gets those of each module in turn.
    fn with_types<T>(
        &self,
        work: impl Fn(Option<&dyn Types>) -> Result<T, InspectError>,
    ) -> Result<T, InspectError> {
        if let Some(Ok(outcome)) = self.elf.map(|elf| with_vmlinux_types(elf, |it| work(Some(it))))
        {
            return outcome;
        }
        let Ok(kernel) = self.linux else { return work(None) };
        let Ok(own) = kernel.types(self.target).map(Arc::new) else { return work(None) };
        let lacks_type = |outcome: &Result<T, InspectError>| {
            matches!(
                outcome,
                Err(InspectError::NoType(_) | InspectError::Type(TypeError::NoRecord(_)))
            )
        };
        let mut outcome = work(Some(&*own));
        if lacks_type(&outcome) {
            let start = Instant::now();
            for module in kernel.modules(self.target).unwrap_or_default() {
                if let Some(types) = kernel.module_types(self.target, &module, own.clone()) {
                    outcome = work(Some(&types));
                }
                if !lacks_type(&outcome) || start.elapsed() > MODULE_SEARCH_TIME {
                    break;
                }
            }
        }
        outcome
    }

    pub(super) fn print(&self, text: &str, scope: Scope) -> Result<Printed, InspectError> {
        let (source, format) = match text.split_once(':') {
            Some((source, format)) => (source, Some(format.trim().parse::<Format>()?)),
            None => (text, None),
        };
        let expression: Expression = source.parse()?;
        let tables = self.tables(scope, true)?;
        self.with_types(|types| {
            let names = Names::new(self, None);
            let mut operands =
                Operands { inspector: self, types, scope, names, input: None, declared: None };
            let resolve = &mut |name: &str, argument| operands.operand(name, argument);
            let mut located = match expression::locate(&expression, format, types, resolve) {
                Err(InspectError::Type(TypeError::NotRecord(_) | TypeError::NotPointer))
                    if let Some(name) = operands.untyped_variable(&expression) =>
                {
                    return Err(InspectError::UntypedVariable(name));
                }
                outcome => outcome?,
            };
            if matches!(expression, Expression::Name { .. }) && format.is_none() {
                located.declared = operands.declared;
            }
            let word = located.evaluate(&[operands.input], self.target, tables)?;
            let mut reader = Reader::new(self.target, tables, types, operands.names);
            Ok(Printed { expression: text.to_owned(), value: reader.read(&located, word)? })
        })
    }

    pub(super) fn type_layout(&self, name: &str) -> Result<TypeLayout, InspectError> {
        self.with_types(|types| {
            let layout = layouts::layout(types.ok_or(TypeError::NoTypes)?, name);
            layout.ok_or_else(|| InspectError::NoType(name.escape_debug().to_string()))
        })
    }
}

impl Operands<'_> {
    /// The variable that `expression` goes into without a cast, if its type is unknown.
    fn untyped_variable(&self, mut expression: &Expression) -> Option<String> {
        loop {
            expression = match expression {
                Expression::Member(of, _) | Expression::Index(of, _) | Expression::Target(of) => of,
                Expression::Name { name, argument: None } if !name.starts_with(['$', '%']) => {
                    return self.declared.is_none().then(|| name.clone());
                }
                _ => return None,
            };
        }
    }
}
