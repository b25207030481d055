//! The answers about processes, for people.

use super::{Credentials, Environment, OpenFiles, Owner, SavedThread, Socket};
use crate::guest::inspect::{Attribution, Hex, Process, Processes, Text};
use crate::guest::linux::process::Ids;
use crate::util::or_dash;
use crate::x86::GuestText;
use linux_raw_sys::general::{O_ACCMODE, O_PATH};
use std::collections::BTreeMap;
use std::io::{Result, Write};
use std::net::{IpAddr, SocketAddr};

/// A longer cell pushes the rest of its own row aside, and no other row.
const WIDEST_COLUMN: usize = 48;
const DEEPEST_INDENT: u32 = 64;
const OWNERS_SHOWN: usize = 4;
/// By number, without `CAP_`.
const CAPABILITIES: &str = "chown dac_override dac_read_search fowner fsetid kill setgid setuid \
    setpcap linux_immutable net_bind_service net_broadcast net_admin net_raw ipc_lock ipc_owner \
    sys_module sys_rawio sys_chroot sys_ptrace sys_pacct sys_admin sys_boot sys_nice sys_resource \
    sys_time sys_tty_config mknod lease audit_write audit_control setfcap mac_override mac_admin \
    syslog wake_alarm block_suspend audit_read perfmon bpf checkpoint_restore";

/// A title that starts with `>` is that of a column of numbers.
fn table<const N: usize>(
    out: &mut dyn Write,
    titles: [&str; N],
    rows: &[[String; N]],
) -> Result<()> {
    let header = titles.map(|title| title.trim_start_matches('>').to_owned());
    let lines = || std::iter::once(&header).chain(rows);
    let mut widths = [0; N];
    for cells in lines() {
        for (width, cell) in widths.iter_mut().zip(cells) {
            *width = cell.chars().count().min(WIDEST_COLUMN).max(*width);
        }
    }
    let mut line = String::new();
    for cells in lines() {
        line.clear();
        for ((cell, width), title) in cells.iter().zip(widths).zip(titles) {
            let padding = std::iter::repeat_n(' ', width.saturating_sub(cell.chars().count()));
            match title.starts_with('>') {
                true => line.extend(padding.chain(cell.chars())),
                false => line.extend(cell.chars().chain(padding)),
            }
            line.push_str("  ");
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

fn start_time(process: &Process, boot_unix_ns: Option<i64>) -> Option<String> {
    let since_boot = process.start_ns?;
    let Some(boot) = boot_unix_ns else { return Some(format!("{:.2}s", since_boot as f64 / 1e9)) };
    let nanos = i128::from(boot) + i128::from(since_boot);
    let start = time::OffsetDateTime::from_unix_timestamp_nanos(nanos).ok()?;
    let (hour, minute, second) = start.to_hms();
    Some(format!("{}T{hour:02}:{minute:02}:{second:02}Z", start.date()))
}

fn name_with_notes(process: &Process) -> String {
    let mut name = "  ".repeat(process.depth.unwrap_or(0).min(DEEPEST_INDENT) as usize);
    name += &if process.kernel { format!("[{}]", process.name) } else { process.name.to_string() };
    if let Some(pid) = process.container_pid {
        name += &format!("  (pid {pid} in its container)");
    }
    if let Some(place) = &process.found_in {
        name += &format!("  HIDDEN: not on the task list, but in the {place}");
    }
    name
}

pub fn processes(out: &mut dyn Write, list: &Processes) -> Result<()> {
    let row = |process: &Process| {
        let vcpus: Vec<_> = process.vcpus.iter().map(usize::to_string).collect();
        let words: Vec<_> = process.argv.iter().flatten().map(Text::to_string).collect();
        let effective = process.euid.filter(|_| process.euid != process.uid);
        [
            process.pid.to_string(),
            or_dash(process.ppid),
            or_dash(process.state),
            process.threads.to_string(),
            or_dash(process.cr3),
            or_dash((!vcpus.is_empty()).then(|| vcpus.join(","))),
            or_dash(process.uid) + &effective.map(|id| format!("/{id}")).unwrap_or_default(),
            or_dash(start_time(process, list.boot_unix_ns)),
            or_dash(process.rss_bytes.map(|bytes| format!("{}K", bytes >> 10))),
            name_with_notes(process),
            process.exe.as_ref().map(Text::to_string).unwrap_or_default(),
            words.join(" "),
        ]
    };
    #[rustfmt::skip]
    let titles = [
        ">PID", ">PPID", "S", ">THREADS", ">CR3", ">VCPU", ">UID", "START", ">RSS", "NAME", "EXE", "ARGV",
    ];
    table(out, titles, &list.processes.iter().map(row).collect::<Vec<_>>())
}

fn heading(task: &Attribution) -> String {
    match task.pid == task.tid {
        true => format!("{} (pid {})", task.name, task.pid),
        false => format!("{} (pid {}, tid {})", task.name, task.pid, task.tid),
    }
}

/// One process's is shown as `env` shows it.
pub fn environments(out: &mut dyn Write, list: &[Environment]) -> Result<()> {
    let indent = if list.len() > 1 { "  " } else { "" };
    for process in list {
        if list.len() > 1 {
            writeln!(out, "{}", heading(&process.task))?;
        }
        for variable in &process.env {
            writeln!(out, "{indent}{variable}")?;
        }
    }
    Ok(())
}

pub fn files(out: &mut dyn Write, list: &[OpenFiles]) -> Result<()> {
    let mut rows = Vec::new();
    for OpenFiles { task, exe, cwd, root, files } in list {
        let thread = if task.pid == task.tid { String::new() } else { format!("/{}", task.tid) };
        let (id, name) = (format!("{}{thread}", task.pid), task.name.to_string());
        let mut add =
            |fd: String, mode: &str, kind: &str, position: Option<i64>, path: Option<&Text>| {
                let (id, name, position) = (id.clone(), name.clone(), or_dash(position));
                rows.push([id, name, fd, mode.into(), kind.into(), position, or_dash(path)]);
            };
        let own = [("exe", "file", exe), ("cwd", "directory", cwd), ("root", "directory", root)];
        for (label, kind, path) in own.into_iter().filter(|(.., path)| path.is_some()) {
            add(label.into(), "-", kind, None, path.as_ref());
        }
        for file in files {
            let mode = ["r", "w", "rw", "-"][(file.flags & O_ACCMODE) as usize];
            let mode = if file.flags & O_PATH == 0 { mode } else { "-" };
            add(file.fd.to_string(), mode, &file.kind, Some(file.position), file.path.as_ref());
        }
    }
    table(out, [">PID", "NAME", ">FD", "MODE", "KIND", ">POSITION", "PATH"], &rows)
}

fn owner(owner: &Owner) -> String {
    format!("{}(pid={},fd={})", owner.name, owner.pid, owner.fd)
}

fn endpoint(address: Option<IpAddr>, port: Option<u16>) -> Option<String> {
    let whole = SocketAddr::new(address?, port?).to_string();
    Some(whole.strip_suffix(":0").map_or(whole.clone(), |address| format!("{address}:*")))
}

pub fn sockets(out: &mut dyn Write, list: &[Socket]) -> Result<()> {
    let row = |socket: &Socket| {
        let path = || socket.path.as_ref().map(Text::to_string);
        let peer = || socket.peer.as_ref().map(owner);
        let mut owners: Vec<_> = socket.owners.iter().take(OWNERS_SHOWN).map(owner).collect();
        if let more @ 1.. = socket.owners.len() - owners.len() {
            owners.push(format!("and {more} more"));
        }
        [
            or_dash(socket.net_namespace),
            format!("{}{}", socket.protocol, if socket.family == "ipv6" { "6" } else { "" }),
            socket.kind.clone(),
            socket.state.clone(),
            or_dash(endpoint(socket.local_address, socket.local_port).or_else(path)),
            or_dash(endpoint(socket.remote_address, socket.remote_port).or_else(peer)),
            or_dash(socket.inode),
            or_dash(socket.uid),
            or_dash((!owners.is_empty()).then(|| owners.join(" "))),
        ]
    };
    let titles = ["NETNS", "PROTO", "TYPE", "STATE", "LOCAL", "PEER", ">INODE", ">UID", "OWNERS"];
    table(out, titles, &list.iter().map(row).collect::<Vec<_>>())
}

/// The names in a set of capabilities, or those that it lacks if they are fewer.
fn capability_names(set: u64) -> String {
    let known: Vec<_> = CAPABILITIES.split(' ').collect();
    let names = |set: u64| {
        let bits = (0..64).filter(|bit| set >> bit & 1 != 0);
        let name = |bit: usize| known.get(bit).map_or(bit.to_string(), |name| (*name).into());
        bits.map(name).collect::<Vec<_>>().join(" ")
    };
    let all = (1 << known.len()) - 1;
    match all & !set {
        _ if set == 0 => "none".into(),
        0 => "all".into(),
        lacking if lacking.count_ones() < set.count_ones() => format!("all but {}", names(lacking)),
        _ => names(set),
    }
}

pub fn credentials(out: &mut dyn Write, of: &Credentials) -> Result<()> {
    writeln!(out, "{}", heading(&of.task))?;
    let mut line = |label: &str, text: String| writeln!(out, "  {label:<18} {text}");
    for (label, Ids { real, effective, saved, filesystem }) in [("uid", of.uid), ("gid", of.gid)] {
        line(
            label,
            format!("{real}, effective {effective}, saved {saved}, filesystem {filesystem}"),
        )?;
    }
    let groups: Vec<_> = of.groups.iter().map(u32::to_string).collect();
    line("groups", if groups.is_empty() { "none".into() } else { groups.join(" ") })?;
    let sets = [
        ("effective caps", of.capabilities.effective),
        ("permitted caps", of.capabilities.permitted),
        ("inheritable caps", of.capabilities.inheritable),
        ("ambient caps", of.capabilities.ambient),
        ("bounding caps", of.capabilities.bounding),
    ];
    for (label, Hex(set)) in sets {
        line(label, format!("{set:016x} {}", capability_names(set)))?;
    }
    line("no_new_privs", if of.no_new_privs { "yes" } else { "no" }.into())?;
    let mode = ["off", "strict", "filter"].get(of.seccomp as usize);
    line("seccomp", mode.map_or(of.seccomp.to_string(), |mode| (*mode).into()))?;
    for (name, id) in &of.namespaces {
        line(name, format!("{}:[{id}]", name.trim_end_matches("_for_children")))?;
    }
    Ok(())
}

fn register_rows(out: &mut dyn Write, regs: &BTreeMap<String, Hex>) -> Result<()> {
    const ORDER: &str = "rax rbx rcx rdx rsi rdi rbp rsp rip r8 r9 r10 r11 r12 r13 r14 r15 rflags \
        fs_base gs_base";
    let cell = |name: &str| Some(format!("{name:<8} {:016x}", regs.get(name)?.0));
    for row in ORDER.split(' ').filter_map(cell).collect::<Vec<_>>().chunks(3) {
        writeln!(out, "  {}", row.join("   "))?;
    }
    let selector = |name: &str| Some(format!("{name} {:04x}", regs.get(name)?.0));
    let selectors: Vec<_> = "cs ss ds es fs gs".split(' ').filter_map(selector).collect();
    if !selectors.is_empty() {
        writeln!(out, "  {}", selectors.join("  "))?;
    }
    Ok(())
}

pub fn saved_thread(out: &mut dyn Write, thread: &SavedThread) -> Result<()> {
    write!(out, "{}: state {}", heading(&thread.task), or_dash(thread.state))?;
    if let Some(regs) = &thread.regs {
        write!(out, ", {}-bit code", or_dash(thread.bits))?;
        if let Some(symbol) = &thread.symbol {
            write!(out, " in {symbol}")?;
        }
        if let Some(number) = thread.syscall {
            write!(out, ", in system call {number}")?;
        }
        writeln!(out, "\n  The program's registers, as it entered the kernel:")?;
        register_rows(out, regs)?;
    }
    if let Some(cause) = &thread.unreadable {
        writeln!(out, "\n  Not all registers can be read: {}", GuestText::from(cause))?;
    }
    writeln!(out, "\n  The kernel's registers, as it switched to another task:")?;
    register_rows(out, &thread.kernel_regs)
}
