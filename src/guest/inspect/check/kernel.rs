//! The checks that need the kernel's memory alone.

use super::evidence::NotChecked::Because;
use super::evidence::{Evidence, MAX_FINDINGS, NotChecked, Outcome, counted};
use crate::guest::inspect::Hex;
use crate::guest::linux::ReadError;
use crate::x86::VirtAddr;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A kernel has the last two only if it runs such programs, and dispatches through tables.
const SYSCALL_TABLES: [&str; 3] = ["sys_call_table", "ia32_sys_call_table", "x32_sys_call_table"];
const KERNEL_HALF: u64 = 1 << 63;

pub fn syscall_tables(evidence: &mut Evidence) -> Outcome {
    let (kernel, text) = (evidence.kernel, evidence.kernel.text()?);
    let mut covered = Vec::new();
    for table in SYSCALL_TABLES {
        if !covered.is_empty() && kernel.symbols.address(table).is_none() {
            continue;
        }
        let handlers = kernel.syscall_handlers(&evidence.memory, table)?;
        covered.push(format!("{} entries of {table}", handlers.len()));
        for (number, handler) in handlers.into_iter().enumerate() {
            if !text.contains(&handler) && !evidence.has_enough() {
                let (what, fault) =
                    (format!("{table}[{number}]"), "which is outside the kernel's code");
                evidence.report_pointer(&what, handler, fault).index = Some(number);
            }
        }
    }
    Ok(format!("{} lead into the kernel's code", covered.join(" and ")))
}

/// A list that leads nowhere hides what follows, so that is a finding and no mere failure to read.
fn whole_list<T>(evidence: &mut Evidence, list: Result<T, ReadError>) -> Result<T, NotChecked> {
    if let Err(error @ (ReadError::Loop { .. } | ReadError::BadPointer { .. })) = &list {
        evidence.report(error.to_string());
    }
    Ok(list?)
}

pub fn hidden_processes(evidence: &mut Evidence) -> Outcome {
    let kernel = evidence.kernel;
    let listed = whole_list(evidence, kernel.tasks(&evidence.memory))?;
    let running = evidence.inspector.running_tasks();
    let running: Vec<VirtAddr> = running.iter().map(|(_, task)| task.address).collect();
    let compared = kernel.cross_check(&evidence.memory, &listed, &running);
    let mut reported = FxHashSet::default();
    let listed_pids: FxHashSet<u32> = listed.iter().map(|task| task.pid).collect();
    for (task, place) in compared.hidden {
        let is_thread = listed_pids.contains(&task.pid) && task.pid != task.tid;
        let (kind, id) = if is_thread { ("thread", task.tid) } else { ("process", task.pid) };
        if reported.insert(id) {
            let name = &task.comm;
            let text = format!("{kind} {id} ({name}) is not on the task list, but in the {place}");
            let finding = evidence.report(text);
            finding.pid = Some(task.pid);
            finding.name = Some(name.into());
        }
    }
    let mut places = Vec::new();
    for (place, outcome) in compared.places {
        outcome?;
        places.push(place);
    }
    Ok(format!("{} compared with: {}", counted(listed.len(), "task"), places.join(", ")))
}

pub fn hidden_modules(evidence: &mut Evidence) -> Outcome {
    let kernel = evidence.kernel;
    if kernel.symbols.address("modules").is_none() {
        return Ok("the kernel cannot load modules".to_owned());
    }
    let listed = whole_list(evidence, kernel.modules(&evidence.memory))?;
    let listed: FxHashSet<VirtAddr> = listed.iter().map(|module| module.address).collect();
    let found = kernel.modules_in_memory(&evidence.memory)?;
    if found.is_empty() && !listed.is_empty() {
        return Err(Because("the search finds not even the listed modules; it needs CONFIG_SYSFS"));
    }
    for (address, name) in found.iter().filter(|(address, _)| !listed.contains(address)) {
        let text =
            format!("the module {name} is in memory at {address}, but not on the module list");
        let finding = evidence.report(text);
        finding.address = Some(Hex(address.0));
        finding.name = Some(name.into());
    }
    Ok(format!("{} in memory, and none that the list lacks", counted(found.len(), "module")))
}

pub fn writable_code(evidence: &mut Evidence) -> Outcome {
    let kernel = evidence.kernel;
    if !kernel.has_booted(&evidence.memory)? {
        return Err(Because(
            "the kernel has not protected its code: it is booting, or has rodata=off",
        ));
    }
    if !kernel.uses_no_execute(&evidence.memory)? {
        return Err(Because("the kernel cannot mark pages as not executable on this processor"));
    }
    let mut ranges: Vec<Range<u64>> = Vec::new();
    let mut pages = 0;
    let whole = kernel.tables.pages(&evidence.memory, KERNEL_HALF..=u64::MAX, |page| {
        pages += usize::from(page.access.execute);
        if page.access.write && page.access.execute {
            let end = (page.address + page.size).0;
            match ranges.last_mut() {
                Some(last) if last.end == page.address.0 => last.end = end,
                _ => ranges.push(page.address.0..end),
            }
        }
        ranges.len() <= MAX_FINDINGS
    });
    for Range { start, end } in ranges {
        let finding = evidence.report(format!("{start:#x}-{end:#x} is writable and executable"));
        finding.address = Some(Hex(start));
    }
    if !whole {
        return Err(Because("the kernel's page tables map more than can be listed"));
    }
    Ok(format!("none of {} is writable", counted(pages, "executable page")))
}
