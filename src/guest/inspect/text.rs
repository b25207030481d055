//! The answers of `inspect`, for people.

use super::text_kernel;
use super::{
    Answer, Backtrace, Bytes, Instruction, MappedRange, PageRange, PageRanges, Place, Translation,
    Vcpu, process,
};
use crate::util::or_dash;
use crate::x86::{Reg, bits};
use std::io::{Result, Write};

/// A run of at least this many evenly spaced ranges is shown as one line.
const FOLD_FROM: usize = 16;
const REFUSALS_SHOWN: usize = 5;

pub fn write(out: &mut dyn Write, answer: &Answer) -> Result<()> {
    match answer {
        Answer::Registers { vcpus, threads } => {
            separated(out, vcpus, registers)?;
            if !vcpus.is_empty() && !threads.is_empty() {
                writeln!(out)?;
            }
            separated(out, threads, process::text::saved_thread)
        }
        Answer::Processes(list) => process::text::processes(out, list),
        Answer::Environments(list) => process::text::environments(out, &list.processes),
        Answer::Files(list) => process::text::files(out, &list.processes),
        Answer::Sockets(list) => process::text::sockets(out, &list.sockets),
        Answer::Credentials(list) => separated(out, &list.processes, process::text::credentials),
        Answer::Check(checks) => text_kernel::checks(out, checks),
        Answer::Printed(printed) => text_kernel::typed_value(out, &printed.value),
        Answer::TypeLayout(layout) => text_kernel::type_layout(out, layout),
        Answer::Backtraces { threads } => separated(out, threads, backtrace),
        Answer::Mappings { mappings: list } => mappings(out, list),
        Answer::PageRanges(list) => page_ranges(out, list),
        Answer::Translation(walk) => translation(out, walk),
        Answer::Bytes(read) => bytes(out, read),
        Answer::Modules { modules } => {
            writeln!(out, "{:<24} TEXT", "MODULE")?;
            for module in modules {
                writeln!(out, "{:<24} {}-{}", module.name, module.text_start, module.text_end)?;
            }
            Ok(())
        }
        Answer::Log { messages } => {
            for message in messages {
                let micros = message.time_ns / 1000;
                let (seconds, micros) = (micros / 1_000_000, micros % 1_000_000);
                for line in message.text.lines() {
                    writeln!(out, "[{seconds:5}.{micros:06}] {line}")?;
                }
            }
            Ok(())
        }
        Answer::Functions(list) => {
            for function in &list.symbols {
                let module = function.module.as_ref().map(|module| format!(" [{module}]"));
                writeln!(
                    out,
                    "{} {}{}",
                    function.address,
                    function.name,
                    module.unwrap_or_default()
                )?;
            }
            Ok(())
        }
    }
}

/// What the user should know besides the answer.
pub fn warnings(answer: &Answer) -> Vec<String> {
    match answer {
        Answer::Processes(list) => {
            let unowned = list.unowned_cr3.iter().map(|root| {
                format!(
                    "the address space {root} is in use, but by no process: \
                     a fork, exec or exit is under way, or its process is hidden"
                )
            });
            list.warnings.iter().cloned().chain(unowned).collect()
        }
        Answer::Functions(list) => {
            let mut lines = Vec::new();
            for function in list.refused.iter().take(REFUSALS_SHOWN) {
                let reason = function.reason.as_deref().unwrap_or_default();
                lines.push(format!("{} cannot be probed: {reason}", function.name));
            }
            if let more @ 1.. = list.refused.len() - lines.len() {
                lines.push(format!("{more} more cannot be probed; --json lists them"));
            }
            lines
        }
        Answer::Printed(printed) => text_kernel::untyped_note(printed).into_iter().collect(),
        Answer::PageRanges(list) if list.truncated => {
            vec!["the page tables map more than can be listed; they may refer to themselves".into()]
        }
        Answer::Bytes(Bytes { failure: Some(failure), bytes, .. }) => {
            vec![format!("only {} bytes could be read: {failure}", bytes.0.len())]
        }
        Answer::Bytes(read) if !read.absent.is_empty() => {
            let skipped: u64 = read.absent.iter().map(|gap| gap.size).sum();
            vec![format!("{skipped} of the {} bytes are absent", read.bytes.0.len())]
        }
        Answer::Environments(list) => list.warnings.clone(),
        Answer::Files(list) => list.warnings.clone(),
        Answer::Sockets(list) => list.warnings.clone(),
        Answer::Credentials(list) => list.warnings.clone(),
        _ => Vec::new(),
    }
}

fn separated<T>(
    out: &mut dyn Write,
    items: &[T],
    show: fn(&mut dyn Write, &T) -> Result<()>,
) -> Result<()> {
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        show(out, item)?;
    }
    Ok(())
}

fn registers(out: &mut dyn Write, vcpu: &Vcpu) -> Result<()> {
    write!(out, "vCPU {}: {} mode, {}-bit code", vcpu.vcpu, vcpu.mode, vcpu.bits)?;
    if let Some(task) = &vcpu.task {
        write!(out, ", runs {} (pid {})", task.name, task.pid)?;
    }
    if let Some(symbol) = &vcpu.symbol {
        write!(out, " in {symbol}")?;
    }
    writeln!(out)?;
    let value = |name: &str| vcpu.regs.get(name).copied().flatten().map(|value| value.0);
    let cell = |name: &str| match value(name) {
        Some(value) => format!("{name:<8} {value:016x}"),
        None => format!("{name:<8} not in this dump"),
    };
    const ROWS: [&[&str]; 8] = [
        &["rax", "rbx", "rcx"],
        &["rdx", "rsi", "rdi"],
        &["rbp", "rsp", "rip"],
        &["r8", "r9", "r10"],
        &["r11", "r12", "r13"],
        &["r14", "r15", "cr2"],
        &["fs_base", "gs_base", "cr8"],
        &["gdt_base", "idt_base", "tr_base"],
    ];
    for row in ROWS {
        let cells: Vec<_> = row.iter().map(|name| cell(name)).collect();
        writeln!(out, "  {}", cells.join("   "))?;
    }
    let selector = |name| format!("{name} {:04x}", value(name).unwrap_or(0));
    writeln!(out, "  {}", ["cs", "ss", "ds", "es", "fs", "gs", "tr"].map(selector).join("  "))?;

    let set = |reg: Reg| vcpu.flags.get(reg.name()).map_or(&[][..], Vec::as_slice);
    writeln!(out, "\n  {}", format!("{}  {}", cell("cr3"), set(Reg::Cr3).join(" ")).trim_end())?;
    writeln!(out, "    paging  {}", vcpu.paging)?;
    if let Some(root) = vcpu.cr3 {
        let half =
            if vcpu.pti_user_root { " (CR3 holds the user half of its PTI pair)" } else { "" };
        writeln!(out, "    root    {root}{half}")?;
        let owner = vcpu.owner.as_ref().map(|owner| format!("{} (pid {})", owner.name, owner.pid));
        writeln!(out, "    owner   {}", owner.as_deref().unwrap_or("no known process"))?;
    }
    if let Some(pcid) = vcpu.pcid {
        writeln!(out, "    PCID    {pcid:#x}")?;
    }
    for reg in [Reg::Cr0, Reg::Cr4, Reg::Efer, Reg::Rflags] {
        let known = value(reg.name()).is_some();
        let note = if known { "" } else { "; these bits are inferred from the CPU mode" };
        writeln!(out, "  {}{note}", cell(reg.name()))?;
        let is_set = |name: &str| set(reg).iter().any(|set| set == name);
        let (on, off): (Vec<bits::Bit>, Vec<_>) =
            bits::table(reg).iter().partition(|bit| is_set(bit.1));
        for (bit, name, meaning) in on {
            writeln!(out, "    {bit:>2} {name:<10}  {meaning}")?;
        }
        let off: Vec<_> = off.iter().map(|(_, name, _)| *name).filter(|_| known).collect();
        for names in off.chunks(14) {
            writeln!(out, "    clear: {}", names.join(" "))?;
        }
    }
    Ok(())
}

/// `symbol+0x1f [object]`, as far as each part is known.
fn place(place: &Place) -> String {
    let offset = place.offset.map_or(String::new(), |offset| format!("+{offset:#x}"));
    match (&place.symbol, &place.object) {
        (Some(symbol), Some(object)) => format!("{symbol}{offset} [{object}]"),
        (Some(name), None) | (None, Some(name)) => format!("{name}{offset}"),
        (None, None) => "?".to_owned(),
    }
}

fn backtrace(out: &mut dyn Write, trace: &Backtrace) -> Result<()> {
    let task = trace
        .task
        .as_ref()
        .map(|task| format!("{} (pid {}, tid {})", task.name, task.pid, task.tid));
    let vcpu = trace.vcpu.map(|index| format!("vCPU {index}"));
    writeln!(out, "{}", task.into_iter().chain(vcpu).collect::<Vec<_>>().join(" on "))?;
    for (index, frame) in trace.stack.iter().enumerate() {
        let mode = if frame.user { 'u' } else { 'k' };
        writeln!(out, "  #{index:<3} {:016x} {mode} {}", frame.ip.0, place(&frame.place))?;
    }
    if trace.cut {
        writeln!(out, "  (cut: the next frame cannot be found)")?;
    }
    Ok(())
}

/// As /proc/PID/maps has them.
fn mappings(out: &mut dyn Write, list: &[MappedRange]) -> Result<()> {
    for map in list {
        let (start, end, offset) = (map.start.0, map.end.0, map.offset.0);
        let (permissions, device, inode) = (&map.permissions, &map.device, map.inode);
        let line = format!("{start:08x}-{end:08x} {permissions} {offset:08x} {device} {inode}");
        match &map.path {
            Some(path) => writeln!(out, "{line:<72} {path}")?,
            None => writeln!(out, "{line}")?,
        }
    }
    Ok(())
}

fn size(bytes: u64) -> String {
    let unit = (bytes.trailing_zeros() / 10).min(4);
    format!("{}{}", bytes >> (10 * unit), ["", "K", "M", "G", "T"][unit as usize])
}

fn page_ranges(out: &mut dyn Write, list: &PageRanges) -> Result<()> {
    writeln!(out, "{:<33} {:>9} ACCESS", format!("RANGES OF ROOT {}", list.cr3), "SIZE")?;
    let mut rest = &list.ranges[..];
    while let [first, after @ ..] = rest {
        let stride = after.first().map_or(0, |second| second.start.0.wrapping_sub(first.start.0));
        let repeats = |pair: &&[PageRange]| {
            pair[1].start.0.wrapping_sub(pair[0].start.0) == stride
                && PageRange { start: first.start, ..pair[1].clone() } == *first
        };
        let more = Some(rest.windows(2).take_while(repeats).count()).filter(|&n| n >= FOLD_FROM);
        write!(
            out,
            "{:016x}-{:016x} {:>9} r{}{} {}",
            first.start.0,
            first.start.0.wrapping_add(first.size),
            size(first.size),
            if first.writable { 'w' } else { '-' },
            if first.executable { 'x' } else { '-' },
            if first.user { "user" } else { "kernel" },
        )?;
        if first.writable && first.executable {
            write!(out, "  W+X")?;
        }
        if let Some(more) = more {
            write!(out, "  and {more} more, {} apart", size(stride))?;
        }
        writeln!(out)?;
        rest = &after[more.unwrap_or(0)..];
    }
    Ok(())
}

fn translation(out: &mut dyn Write, walk: &Translation) -> Result<()> {
    writeln!(out, "{} from the root {}, paging {}", walk.address, walk.cr3, walk.paging)?;
    for step in &walk.levels {
        let (level, index, flags) = (&step.level, step.index, step.flags.join(" "));
        let line = format!(
            "{level:<4} [{index:>4}] at {:>12}: {:016x}  {flags}",
            step.address, step.entry.0
        );
        writeln!(out, "  {}", line.trim_end())?;
    }
    let Some(physical) = walk.physical else {
        return writeln!(out, "not mapped: {}", or_dash(walk.failure.as_ref()));
    };
    write!(out, "physical {physical}")?;
    if let (Some(page), Some(permissions)) = (walk.page_size, &walk.permissions) {
        let ring = if walk.user == Some(true) { "user" } else { "kernel" };
        write!(out, ", in a {} page, {permissions} {ring}", size(page))?;
    }
    writeln!(out)
}

fn bytes(out: &mut dyn Write, read: &Bytes) -> Result<()> {
    let mut instructions = read.instructions.as_deref();
    for (start, bytes, gap) in read.runs() {
        match &mut instructions {
            Some(rest) => {
                let within =
                    |it: &&Instruction| it.address.0.wrapping_sub(start) < bytes.len() as u64;
                let (these, later) = rest.split_at(rest.iter().take_while(within).count());
                listing(out, these)?;
                *rest = later;
            }
            None => hex_rows(out, start, bytes)?,
        }
        if let Some(gap) = gap {
            writeln!(out, "{:016x}  absent: {} bytes, {}", gap.start.0, gap.size, gap.reason)?;
        }
    }
    Ok(())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x} ")).collect()
}

fn hex_rows(out: &mut dyn Write, start: u64, bytes: &[u8]) -> Result<()> {
    for (offset, row) in (0..).step_by(16).zip(bytes.chunks(16)) {
        let shown = |&byte: &u8| if matches!(byte, b' '..=b'~') { byte as char } else { '.' };
        let text: String = row.iter().map(shown).collect();
        writeln!(out, "{:016x}  {:<48} {text}", start.wrapping_add(offset), hex(row))?;
    }
    Ok(())
}

fn listing(out: &mut dyn Write, instructions: &[Instruction]) -> Result<()> {
    let mut function = None;
    for instruction in instructions {
        let symbol = instruction.place.symbol.as_ref();
        if std::mem::replace(&mut function, symbol) != symbol {
            writeln!(out, "{}:", place(&instruction.place))?;
        }
        let (address, bytes) = (instruction.address.0, hex(&instruction.bytes.0));
        let note = instruction.refers_to.as_ref().map_or(String::new(), |to| format!("  ; {to}"));
        writeln!(out, "  {address:016x}  {bytes:<30} {}{note}", instruction.text)?;
    }
    Ok(())
}
