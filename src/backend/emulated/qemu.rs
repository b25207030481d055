//! The QEMU process. It has no network or display and opens no disk, and it dies with us.

use super::{
    disk::Drive,
    qmp::{Qmp, TIMEOUT},
    shares::SharePort,
    suspend::Listed,
};
use crate::backend::BackendError;
use crate::image::on_path;
use crate::trace::GuestText;
use crate::util::{LogError, spawn};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

const PROGRAM: &str = "qemu-system-x86_64";
/// The machine has one processor, which the vCPUs share. With more, they kick each other, and QEMU 7.2
/// then delivers interrupts twice (see [`spawn_child`]). The cause is still in the source of 11.1.
pub const ARGUMENTS: &str = "-accel tcg -cpu max -machine pc,smm=off -nodefaults -no-user-config -display none -no-reboot \
    -serial stdio -device virtio-serial-pci,max_ports=4 -device virtserialport,chardev=port \
    -device virtserialport,chardev=disk -device virtserialport,chardev=shares -qmp chardev:monitor";

/// QEMU's own messages and the outer kernel's console.
#[derive(Clone)]
pub struct Log(Arc<File>);

impl Log {
    fn tail(&self) -> String {
        let mut bytes = vec![0; 2000];
        let size = self.0.metadata().map_or(0, |metadata| metadata.len());
        let start = size.saturating_sub(bytes.len() as u64);
        let length = self.0.read_at(&mut bytes, start).unwrap_or(0);
        let lines = bytes[..length].split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let lines = lines.filter(|line| !line.is_empty());
        lines.map(|line| format!("  {}", GuestText::from(line))).collect::<Vec<_>>().join("\n")
    }

    /// The error for a port that failed while the host was doing `what`.
    pub fn port_error(&self, what: &str, error: &io::Error) -> BackendError {
        let why = match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                format!("no answer in {} s", TIMEOUT.as_secs())
            }
            io::ErrorKind::InvalidData => error.to_string(),
            _ => format!("{PROGRAM} has exited"),
        };
        BackendError::Emulator { what: format!("{what}: {why}"), log: self.tail() }
    }
}

/// The size of the machine's RAM, and what holds it.
#[derive(Clone, Copy)]
pub enum Ram<'a> {
    Anonymous(u64),
    Shared(u64, &'a File),
    CopyOnWrite(u64, &'a File),
}

impl Ram<'_> {
    /// Gives QEMU this RAM. Returns the descriptor that it has to inherit.
    fn add_to(self, command: &mut Command) -> Option<RawFd> {
        let (size, file) = match self {
            Self::Anonymous(size) => (size, None),
            Self::Shared(size, file) => (size, Some((file.as_raw_fd(), "on"))),
            Self::CopyOnWrite(size, file) => (size, Some((file.as_raw_fd(), "off"))),
        };
        command.args(["-m", &format!("{}M", size >> 20)]);
        let (fd, share) = file?;
        // With the name that QEMU gives to anonymous RAM, one saved state fits all three kinds.
        let backend = format!(
            "memory-backend-file,id=pc.ram,size={size},mem-path=/proc/self/fd/{fd},share={share}"
        );
        command.args(["-object", &backend, "-machine", "memory-backend=pc.ram"]);
        Some(fd)
    }
}

pub struct Qemu {
    pub port: UnixStream,
    pub log: Log,
    pub drive: Drive,
    pub shares: SharePort,
    pub qmp: Qmp,
    /// For the state of a warm start. QEMU has it open too.
    pub state: File,
    /// The thread that is QEMU's parent; dropping the sender has it kill QEMU.
    parent: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// Finds QEMU on PATH.
pub fn locate() -> Result<PathBuf, BackendError> {
    let installers = [
        ("/usr/bin/dnf", "sudo dnf install qemu-system-x86-core"),
        ("/usr/bin/pacman", "sudo pacman -S qemu-system-x86"),
        ("/usr/bin/zypper", "sudo zypper install qemu-x86"),
        ("/sbin/apk", "sudo apk add qemu-system-x86_64"),
    ];
    on_path(Path::new(PROGRAM)).ok_or_else(|| {
        let native = installers.into_iter().find(|(manager, _)| Path::new(manager).exists());
        BackendError::NoQemu(
            native.map_or("sudo apt-get install qemu-system-x86", |(_, command)| command),
        )
    })
}

impl Qemu {
    /// `files` stay open in QEMU, where `more` names them by number.
    pub fn spawn(
        program: &Path,
        ram: Ram<'_>,
        more: Vec<OsString>,
        files: &[&File],
    ) -> Result<Self, BackendError> {
        let failed = BackendError::io("start qemu-system-x86_64");
        let (port, their_port) = socket_pair().map_err(&failed)?;
        let (monitor, their_monitor) = socket_pair().map_err(&failed)?;
        let (suspender, their_suspender) = socket_pair().map_err(&failed)?;
        let (drive, their_disk) = Drive::start()?;
        let (shares, their_shares) = SharePort::new().map_err(&failed)?;
        let log = memory_file().map_err(&failed)?;
        let state = memory_file().map_err(&failed)?;
        let mut command = Command::new(program);
        command.args(ARGUMENTS.split_whitespace()).args(more);
        command.args(["-qmp", "chardev:suspend"]);
        let mut inherited: Vec<_> = files.iter().map(|file| file.as_raw_fd()).collect();
        inherited.push(state.as_raw_fd());
        inherited.extend(ram.add_to(&mut command));
        let sockets = [
            ("port", their_port),
            ("monitor", their_monitor),
            ("suspend", their_suspender),
            ("disk", their_disk),
            ("shares", their_shares),
        ];
        for (id, socket) in &sockets {
            command.args(["-chardev", &format!("socket,id={id},fd={}", socket.as_raw_fd())]);
            inherited.push(socket.as_raw_fd());
        }
        command.stdin(Stdio::null());
        command.stdout(log.try_clone().map_err(&failed)?);
        command.stderr(log.try_clone().map_err(&failed)?);

        // The kernel kills QEMU when the thread that started it ends, however that comes about.
        let (stop, stopped) = mpsc::channel::<()>();
        let (report, outcome) = mpsc::channel();
        let parent = spawn("qemu", move || match spawn_child(command, inherited) {
            Ok(mut child) => {
                let listed = Listed::new(Pid::from_child(&child), suspender);
                report.send(Ok(())).log_error("report QEMU's start");
                while stopped.recv().is_ok() {}
                drop(listed);
                // Both fail only if QEMU is gone already.
                child.kill().log_error("end QEMU");
                child.wait().log_error("wait for QEMU");
            }
            Err(error) => report.send(Err(error)).log_error("report QEMU's failure"),
        })?;
        outcome.recv().unwrap_or_else(|error| Err(io::Error::other(error))).map_err(&failed)?;
        Ok(Self {
            port,
            log: Log(Arc::new(log)),
            drive,
            shares,
            qmp: Qmp::new(monitor),
            state,
            parent: Some((stop, parent)),
        })
    }

    pub fn failure(&self, what: String) -> BackendError {
        BackendError::Emulator { what, log: self.log.tail() }
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        if let Some((stop, parent)) = self.parent.take() {
            drop(stop);
            parent.join().or(Err("it panicked")).log_error("join the thread that started QEMU");
        }
    }
}

/// Our end, which gives up on a silent peer, and theirs.
fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(TIMEOUT))?;
    ours.set_write_timeout(Some(TIMEOUT))?;
    Ok((ours, theirs))
}

/// A file that needs no disk.
pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("guestscope", MemfdFlags::CLOEXEC)?.into())
}

/// In a process group of its own, so that Ctrl-C reaches only us and the trace can be finished.
///
/// As a batch job, so that its threads do not preempt each other when they wake. QEMU's SVM leaves
/// an injected interrupt's vector behind as a pending exception. If its timer thread kicks a
/// processor thread between two particular loads, the guest gets that interrupt a second time,
/// even with interrupts off, and can die of it.
#[allow(unsafe_code)]
fn spawn_child(mut command: Command, inherited: Vec<RawFd>) -> io::Result<Child> {
    let parent = getpid();
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    // The inherited descriptors stay open until the child has started.
    unsafe {
        command.pre_exec(move || {
            // Where this is refused, guests still run.
            let priority = libc::sched_param { sched_priority: 0 };
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &priority);
            for &fd in &inherited {
                fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::empty())?;
            }
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
        });
    }
    command.process_group(0).spawn()
}
