//! Plans the core of one process: its threads' registers, and where in RAM each of its pages lies.

use super::Warnings;
use crate::guest::dump::{ProcessCore, ProcessNotes};
use crate::guest::inspect::{InspectError, Inspector};
use crate::guest::linux::process::{Content, ProcessReader, Run, UserState};
use crate::guest::linux::{Mapping, ReadError, TaskInfo};
use crate::x86::Reg;
use std::ops::Range;

const CR4_OSXSAVE: u64 = 1 << 18;
/// The same page can be mapped many times, but a core larger than this many times RAM is refused.
const TIMES_RAM: u64 = 4;

/// The bytes that a core lacks, by cause.
#[derive(Default)]
struct Missing {
    swapped: u64,
    in_files: u64,
    outside_ram: u64,
}

impl Missing {
    fn warn(&self, warnings: &mut Warnings) {
        let causes = [
            (
                self.swapped,
                "that are swapped out; where a file is mapped, gdb shows its bytes instead",
            ),
            (
                self.in_files,
                "of mapped files that are not in memory; gdb looks for them in the files",
            ),
            (self.outside_ram, "that are a device's memory, or missing from the dump"),
        ];
        for (bytes, cause) in causes.into_iter().filter(|(bytes, _)| *bytes > 0) {
            warnings.add(format!("the core lacks {} KiB {cause}", bytes >> 10));
        }
    }
}

fn add_runs(
    core: &mut ProcessCore,
    mapping: &Mapping,
    runs: Vec<Run>,
    ram: &[Range<u64>],
    missing: &mut Missing,
) {
    for Run { range, content } in runs {
        let size = range.end - range.start;
        let lacking = match content {
            Content::At(place) => {
                let next = ram.partition_point(|ram| ram.end <= place.0);
                if ram
                    .get(next)
                    .is_some_and(|ram| ram.start <= place.0 && size <= ram.end - place.0)
                {
                    core.add(mapping, range, Some(place));
                    continue;
                }
                &mut missing.outside_ram
            }
            Content::Untouched => {
                core.add(mapping, range, None);
                continue;
            }
            Content::Swapped => &mut missing.swapped,
            Content::NotLoaded if mapping.file.is_some() => &mut missing.in_files,
            Content::NotLoaded => continue,
        };
        *lacking = lacking.saturating_add(size);
    }
}

impl Inspector<'_> {
    /// The process that `id` is, or is a thread of. That thread comes first, so gdb starts in it.
    pub fn process_core(&self, id: u32) -> Result<ProcessCore, InspectError> {
        let kernel = self.kernel("a process's core")?;
        let pid = self.threads_of(id)?[0].pid;
        let mut threads = self.threads_of(pid)?;
        threads.retain(|task| task.mm.is_some());
        threads.sort_by_key(|task| task.tid != id);
        let first = threads.first().ok_or(InspectError::NoAddressSpace(id))?;
        let mm = first.mm.ok_or(InspectError::NoAddressSpace(id))?;
        let mappings = kernel.mappings(self.target, mm)?;
        let ram = self.target.ram();
        let most_bytes =
            ram.iter().map(|ram| ram.end - ram.start).sum::<u64>().saturating_mul(TIMES_RAM);
        self.with_reader("a process's core", |reader| {
            let mut warnings = Warnings::default();
            let mut notes = ProcessNotes::new(first.bits.unwrap_or(64));
            self.note_threads(reader, &threads, &mut notes, &mut warnings)?;
            let parent = first.parent.and_then(|parent| kernel.task(self.target, parent).ok());
            let arguments = warnings.keep("arguments", first, reader.arguments(mm))?;
            let ids = reader.user_ids(first.address).ok().zip(reader.group_ids(first.address).ok());
            let ids = ids.map_or((0, 0), |(user, group)| (user.real, group.real));
            let ppid = parent.filter(|_| first.container_pid.is_none()).map_or(0, |it| it.pid);
            notes.process(first, ppid, ids, &arguments.unwrap_or_default());
            let vector = reader.auxiliary_vector(mm, notes.bits);
            notes.auxiliary_vector(
                &warnings.keep("auxiliary vector", first, vector)?.unwrap_or_default(),
            );
            notes.files(&mappings);

            let (mut core, mut missing) = (ProcessCore::new(notes), Missing::default());
            for mapping in &mappings {
                let runs = reader.contents(mm, mapping, mapping.range.clone())?;
                add_runs(&mut core, mapping, runs, &ram, &mut missing);
                if core.exceeds(most_bytes) {
                    return Err(InspectError::CoreTooLarge(pid));
                }
            }
            missing.warn(&mut warnings);
            core.warnings = warnings.finish();
            Ok(core)
        })
    }

    fn note_threads(
        &self,
        reader: &ProcessReader,
        threads: &[TaskInfo],
        notes: &mut ProcessNotes,
        warnings: &mut Warnings,
    ) -> Result<(), ReadError> {
        let (running, vcpus) = (self.running_tasks(), self.target.vcpus());
        let has_xsave = vcpus.first().is_none_or(|cpu| cpu.cr4 & CR4_OSXSAVE != 0);
        for task in threads {
            let on = running.iter().find(|(_, running)| running.address == task.address);
            let state = match on.map(|(index, _)| vcpus.get(*index)) {
                Some(Some(cpu)) if cpu.in_user_mode() => UserState {
                    registers: Reg::ALL.iter().filter_map(|&it| Some((it, cpu.get(it)?))).collect(),
                    orig_ax: u64::MAX,
                },
                Some(None) => {
                    warnings.add(format!(
                        "thread {} was running, so the core has its registers from its last entry \
                         into the kernel",
                        task.tid
                    ));
                    reader.user_state(task.address)?
                }
                _ => reader.user_state(task.address)?,
            };
            if state.get(Reg::FsBase).is_none() {
                let cause = ReadError::UnknownOffset("task_fs_base");
                warnings.add(format!("the core has zeros for FS, GS and their bases: {cause}"));
            }
            // Those of a thread that runs are in the processor.
            let saved = on.is_none().then(|| reader.floating_point(task.address, has_xsave));
            let floating_point = saved.transpose().unwrap_or_else(|error| {
                warnings.add(format!("the core lacks floating-point registers: {error}"));
                None
            });
            // libthread_db knows the threads of a container by their ids inside it.
            notes.thread(
                reader.own_id(task.address).unwrap_or(task.tid),
                &state,
                floating_point.as_deref(),
            );
        }
        Ok(())
    }
}
