//! `env`, `files` and `creds`.

use super::{
    Capabilities, Credentials, Environment, MAX_DESCRIPTORS, OpenFile, OpenFiles, PerProcess,
    Warnings,
};
use crate::guest::inspect::{Hex, InspectError, Inspector, Scope};
use crate::guest::linux::process::{self, ProcessReader};
use crate::guest::linux::{ReadError, TaskInfo};
use crate::x86::VirtAddr;
use rustc_hash::FxHashSet;

/// Each table of descriptors of each process, with the first thread that uses it.
pub(super) fn descriptor_tables<'t>(
    reader: &ProcessReader,
    threads: &'t [TaskInfo],
    warnings: &mut Warnings,
) -> Result<Vec<(&'t TaskInfo, VirtAddr)>, ReadError> {
    let (mut tables, mut seen) = (Vec::new(), FxHashSet::default());
    for task in threads {
        let table = warnings.keep("files", task, reader.descriptor_table(task.address))?.flatten();
        tables.extend(table.filter(|&table| seen.insert((task.pid, table))).map(|it| (task, it)));
    }
    Ok(tables)
}

fn open_files(
    reader: &ProcessReader,
    task: &TaskInfo,
    descriptors: Vec<process::Descriptor>,
    warnings: &mut Warnings,
) -> Result<OpenFiles, ReadError> {
    let mut files = Vec::new();
    for descriptor in descriptors {
        let Some(file) = warnings.keep("files", task, reader.open_file(descriptor))? else {
            continue;
        };
        let path = warnings.keep("path of a file", task, file.path)?;
        files.push(OpenFile {
            fd: descriptor.number,
            kind: file.kind.into(),
            path: path.as_ref().map(Into::into),
            flags: file.flags,
            position: file.position,
            device: format!("{:02x}:{:02x}", file.device.0, file.device.1),
            inode: file.inode,
            mount_id: file.mount_id,
        });
    }
    let exe = task.mm.map_or(Ok(None), |mm| reader.program(mm));
    let exe = warnings.keep("exe", task, exe)?.flatten();
    let directories =
        warnings.keep("directories", task, reader.directories(task.address))?.flatten();
    Ok(OpenFiles {
        task: task.into(),
        exe: exe.as_ref().map(Into::into),
        cwd: directories.as_ref().map(|[cwd, _]| cwd.into()),
        root: directories.as_ref().map(|[_, root]| root.into()),
        files,
    })
}

fn describe(task: &TaskInfo, read: process::Credentials) -> Credentials {
    let [inheritable, permitted, effective, bounding, ambient] = read.capabilities.map(Hex);
    Credentials {
        task: task.into(),
        uid: read.uid,
        gid: read.gid,
        groups: read.groups,
        capabilities: Capabilities { inheritable, permitted, effective, bounding, ambient },
        no_new_privs: read.no_new_privs,
        seccomp: read.seccomp,
        namespaces: read.namespaces.into_iter().map(|(name, id)| (name.into(), id)).collect(),
    }
}

impl Inspector<'_> {
    fn per_process<T>(
        &self,
        what: &'static str,
        scope: Scope,
        work: impl FnOnce(&ProcessReader, &[TaskInfo], &mut Warnings) -> Result<Vec<T>, InspectError>,
    ) -> Result<PerProcess<T>, InspectError> {
        self.with_reader(what, |reader| {
            let mut warnings = Warnings::default();
            let threads = self.chosen(&self.every_thread(&mut warnings)?, scope)?;
            let processes = work(reader, &threads, &mut warnings)?;
            Ok(PerProcess { processes, warnings: warnings.finish() })
        })
    }

    pub(in crate::guest::inspect) fn environments(
        &self,
        scope: Scope,
    ) -> Result<PerProcess<Environment>, InspectError> {
        self.per_process("reading an environment", scope, |reader, threads, warnings| {
            let (mut list, mut seen) = (Vec::new(), FxHashSet::default());
            for task in threads {
                let Some(mm) = task.mm.filter(|_| seen.insert(task.pid)) else { continue };
                if let Some(env) = warnings.keep("environment", task, reader.environment(mm))? {
                    let env = env.iter().map(Into::into).collect();
                    list.push(Environment { task: task.into(), env });
                }
            }
            match scope {
                Scope::Pid(id) if seen.is_empty() => Err(InspectError::NoAddressSpace(id)),
                _ => Ok(list),
            }
        })
    }

    pub(in crate::guest::inspect) fn files(
        &self,
        scope: Scope,
    ) -> Result<PerProcess<OpenFiles>, InspectError> {
        self.per_process("listing files", scope, |reader, threads, warnings| {
            let (mut list, mut room) = (Vec::new(), MAX_DESCRIPTORS);
            for (task, table) in descriptor_tables(reader, threads, warnings)? {
                let open = warnings.keep("files", task, reader.descriptors(table, room))?;
                let open = open.unwrap_or_default();
                room -= open.len();
                if !(task.kernel_thread && open.is_empty() && scope == Scope::Machine) {
                    list.push(open_files(reader, task, open, warnings)?);
                }
            }
            Ok(list)
        })
    }

    pub(in crate::guest::inspect) fn credentials(
        &self,
        scope: Scope,
    ) -> Result<PerProcess<Credentials>, InspectError> {
        self.per_process("reading credentials", scope, |reader, threads, warnings| {
            let mut list = Vec::new();
            for process in threads.chunk_by(|a, b| a.pid == b.pid) {
                let mut first = None;
                for task in process {
                    let read =
                        warnings.keep("credentials", task, reader.credentials(task.address))?;
                    if let Some(read) = read.filter(|read| Some(read) != first.as_ref()) {
                        first.get_or_insert_with(|| read.clone());
                        list.push(describe(task, read));
                    }
                }
            }
            Ok(list)
        })
    }
}
