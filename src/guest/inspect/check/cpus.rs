//! The checks of each vCPU's registers, and of the tables that they name.

use super::evidence::NotChecked::{self, Because};
use super::evidence::{Evidence, Outcome, counted};
use crate::guest::inspect::Hex;
use crate::guest::linux::ReadError;
use crate::x86::{CpuState, VirtAddr, bits, bytes::value};
use rustc_hash::FxHashSet;

const SYSCALL_ENTRY: &str = "entry_SYSCALL_64";
const CR4_FRED: u64 = 1 << 32;
const RFLAGS_IF: u64 = 1 << 9;
/// The bits of EBX in CPUID leaf 7.
const FEATURE_SMEP: u32 = 7;
const FEATURE_SMAP: u32 = 20;
const GATE_SIZE: usize = 16;
const GATE_PRESENT: u8 = 0x80;
const VECTORS: usize = 256;
const EXCEPTION_VECTORS: usize = 32;
const NEVER_ON: &str = "the kernel has not turned it on: the processor lacks it, or boot has not";
const OUTSIDE_TEXT: &str = "which is outside the kernel's code";

/// The vCPUs that Linux has started, with their indexes.
fn started<'a>(evidence: &Evidence<'a>) -> Result<Vec<(usize, &'a CpuState)>, NotChecked> {
    let (kernel, memory) = (evidence.kernel, &evidence.memory);
    let all = evidence.inspector.target.vcpus();
    if all.is_empty() {
        return Err(Because("the vCPUs' registers are not available"));
    }
    let mut started = Vec::new();
    for (index, cpu) in all.iter().enumerate() {
        // A CPU that a panic has stopped is offline, but still has Linux's GDT.
        let is_linuxs = || {
            kernel.cpu_number(memory, cpu).is_some() || kernel.is_online(memory, index) != Ok(false)
        };
        if cpu.cr0 & bits::CR0_PG != 0 && is_linuxs() {
            started.push((index, cpu));
        }
    }
    if started.is_empty() { Err(Because("no vCPU runs the kernel")) } else { Ok(started) }
}

/// `is_expected` says whether the kernel ever turned the protection on.
fn protection(
    evidence: &mut Evidence,
    name: &str,
    is_on: fn(&CpuState) -> bool,
    is_expected: fn(&Evidence) -> Result<bool, ReadError>,
) -> Outcome {
    let vcpus = started(evidence)?;
    for &(index, _) in vcpus.iter().filter(|(_, cpu)| !is_on(cpu)) {
        if !is_expected(evidence)? {
            return Err(Because(NEVER_ON));
        }
        evidence.report(format!("{name} is off on vCPU {index}")).vcpu = Some(index);
    }
    Ok(format!("{name} is on, on {}", counted(vcpus.len(), "vCPU")))
}

pub fn write_protection(evidence: &mut Evidence) -> Outcome {
    protection(evidence, "CR0.WP", |cpu| cpu.cr0 & bits::CR0_WP != 0, |_| Ok(true))
}

pub fn smep(evidence: &mut Evidence) -> Outcome {
    let is_expected =
        |it: &Evidence| it.kernel.uses_cr4_bit(&it.memory, bits::CR4_SMEP, FEATURE_SMEP);
    protection(evidence, "CR4.SMEP", |cpu| cpu.cr4 & bits::CR4_SMEP != 0, is_expected)
}

pub fn smap(evidence: &mut Evidence) -> Outcome {
    let is_expected =
        |it: &Evidence| it.kernel.uses_cr4_bit(&it.memory, bits::CR4_SMAP, FEATURE_SMAP);
    protection(evidence, "CR4.SMAP", |cpu| cpu.cr4 & bits::CR4_SMAP != 0, is_expected)
}

pub fn no_execute(evidence: &mut Evidence) -> Outcome {
    started(evidence)?;
    if !evidence.inspector.has_efer {
        return Err(Because("this dump lacks EFER"));
    }
    let is_expected = |it: &Evidence| it.kernel.uses_no_execute(&it.memory);
    protection(evidence, "EFER.NXE", |cpu| cpu.efer & bits::EFER_NXE != 0, is_expected)
}

/// The vCPUs that enter the kernel through LSTAR and the IDT.
fn without_fred<'a>(evidence: &Evidence<'a>) -> Result<Vec<(usize, &'a CpuState)>, NotChecked> {
    let mut vcpus = started(evidence)?;
    vcpus.retain(|(_, cpu)| cpu.cr4 & CR4_FRED == 0);
    if vcpus.is_empty() { Err(Because("the kernel uses FRED in its place")) } else { Ok(vcpus) }
}

pub fn lstar(evidence: &mut Evidence) -> Outcome {
    let vcpus = without_fred(evidence)?;
    let entry = evidence.kernel.symbols.address(SYSCALL_ENTRY);
    let entry = entry.ok_or(ReadError::MissingSymbol(SYSCALL_ENTRY))?;
    for &(index, _) in &vcpus {
        let Some(&lstar) = evidence.inspector.lstar.get(index) else {
            return Err(Because("this dump or host does not give LSTAR"));
        };
        if lstar == 0 && evidence.kernel.has_booted(&evidence.memory) == Ok(false) {
            return Err(Because("the kernel has not set it yet"));
        }
        if lstar != entry.0 {
            let (what, expected) =
                (format!("LSTAR of vCPU {index}"), format!("not to {SYSCALL_ENTRY}"));
            evidence.report_pointer(&what, lstar, &expected).vcpu = Some(index);
        }
    }
    Ok(format!("LSTAR is {SYSCALL_ENTRY}, on {}", counted(vcpus.len(), "vCPU")))
}

pub fn idt(evidence: &mut Evidence) -> Outcome {
    let kernel = evidence.kernel;
    let own = kernel.symbols.address("idt_table").ok_or(ReadError::MissingSymbol("idt_table"))?;
    let own = kernel.tables.translate(&evidence.memory, own)?;
    let mut seen = FxHashSet::default();
    let mut gates = 0;
    let mut is_undecided = false;
    for (index, cpu) in without_fred(evidence)? {
        let length = (usize::from(cpu.idt.limit) + 1).min(VECTORS * GATE_SIZE);
        // Linux takes the table away before it reboots.
        if length < GATE_SIZE {
            continue;
        }
        let (tables, base) = (cpu.page_table(), VirtAddr(cpu.idt.base));
        let place = tables.translate(&evidence.memory, base);
        if place.is_err_and(|error| error.is_the_dumps_fault()) {
            continue;
        }
        if place != Ok(own) && kernel.has_booted(&evidence.memory) == Ok(false) {
            is_undecided = true;
        } else if place != Ok(own) {
            let what = format!("IDTR of vCPU {index}");
            evidence.report_pointer(&what, base.0, "not to idt_table").vcpu = Some(index);
        }
        if place.is_ok_and(|place| seen.insert((place, length))) && !evidence.has_enough() {
            let mut table = vec![0; length];
            tables.read(&evidence.memory, base, &mut table)?;
            gates += check_gates(evidence, &table)?;
        }
    }
    if is_undecided {
        return Err(Because("a vCPU has another IDT, but the kernel is booting or has rodata=off"));
    }
    match gates {
        0 => Err(Because("no vCPU has an IDT")),
        _ => Ok(format!("{gates} gates lead into the kernel's code")),
    }
}

/// Says how many gates are present. SDM vol. 3, 7.14.1 has their layout.
fn check_gates(evidence: &mut Evidence, table: &[u8]) -> Result<usize, NotChecked> {
    let (text, symbols) = (evidence.kernel.text()?, &evidence.kernel.symbols);
    // The reserved exceptions keep their handlers from boot, although that code is freed.
    let early = symbols.address("early_idt_handler_array");
    let early = early.map_or(0..0, |start| start.0..start.0.saturating_add(symbols.size_at(start)));
    let mut present = 0;
    for (vector, gate) in table.as_chunks::<GATE_SIZE>().0.iter().enumerate() {
        if gate[5] & GATE_PRESENT == 0 {
            continue;
        }
        present += 1;
        let handler = value(&gate[..2]) | value(&gate[6..12]) << 16;
        if !(text.contains(&handler) || vector < EXCEPTION_VECTORS && early.contains(&handler)) {
            let what = format!("IDT gate {vector}");
            evidence.report_pointer(&what, handler, OUTSIDE_TEXT).index = Some(vector);
        }
    }
    Ok(present)
}

pub fn roots(evidence: &mut Evidence) -> Outcome {
    let vcpus = started(evidence)?;
    let (inspector, kernel) = (evidence.inspector, evidence.kernel);
    let mut tasks = kernel.tasks(&evidence.memory)?;
    let hidden = kernel.cross_check(&evidence.memory, &tasks, &[]).hidden;
    tasks.extend(hidden.into_iter().map(|(task, _)| task));
    tasks.extend(inspector.running_tasks().into_iter().map(|(_, task)| task));
    let owned = kernel.owned_roots(&evidence.memory, &tasks)?;
    for &(index, cpu) in &vcpus {
        let tables = cpu.page_table();
        let root = inspector.root_of(tables.mode, cpu.cr3);
        if owned.contains(&root) || owned.contains(&tables.root.0) {
            continue;
        }
        if let Some(missed) = evidence.memory.missed.get() {
            return Err(missed.into());
        }
        // In a task switch or an exec, a root stays loaded for a moment after its task let go of it.
        let may_be_switching = !cpu.in_user_mode() && cpu.rflags & RFLAGS_IF == 0;
        if may_be_switching && kernel.has_allocated_root(&evidence.memory, root)? {
            continue;
        }
        let text =
            format!("CR3 of vCPU {index} names the root {}, which has no owner", tables.root);
        let finding = evidence.report(text);
        finding.vcpu = Some(index);
        finding.address = Some(Hex(tables.root.0));
    }
    Ok(format!("CR3 belongs to a task or to the kernel, on {}", counted(vcpus.len(), "vCPU")))
}
