//! The seccomp filters of the threads that read what a guest writes, where a hostile guest would
//! get in. A vCPU's thread keeps the descriptors that the process has open, and can open, connect
//! to, map as code or execute nothing. A device's thread has the calls of its device, and no ioctl.

use crate::util::{LogError, spawn};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use std::io;
use std::sync::mpsc;
use std::thread::JoinHandle;
use vmm_sys_util::signal::block_signal;

#[rustfmt::skip]
const ALLOWED: &[libc::c_long] = {
    use libc::*;
    &[
        // Memory, locks, time and signals.
        SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_sched_yield, SYS_getrandom,
        SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_restart_syscall,
        SYS_rt_sigreturn, SYS_rt_sigprocmask, SYS_sigaltstack, SYS_getpid, SYS_gettid,
        // Eventfds, perf counters and the log.
        SYS_read, SYS_write,
        // The last thread to end takes the machine down.
        SYS_close, SYS_timer_delete, SYS_exit, SYS_exit_group,
    ]
};

/// `device_calls` is `None` for a vCPU's thread.
fn program(device_calls: Option<&[libc::c_long]>) -> Result<BpfProgram, seccompiler::BackendError> {
    let masked = |argument, mask: u64, value: u64| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(mask),
            value,
        )?])
    };
    let not_code = || masked(2, libc::PROT_EXEC as u64, 0);
    let ioctls_of = |driver: u64| masked(1, 0xff00, driver << 8);
    let fcntl = |command: libc::c_int| masked(1, u32::MAX.into(), command as u64);
    let mut limited = vec![
        (libc::SYS_mmap, vec![not_code()?]),
        (libc::SYS_mprotect, vec![not_code()?]),
        (libc::SYS_tgkill, vec![masked(0, u32::MAX.into(), std::process::id().into())?]),
    ];
    if device_calls.is_some() {
        // musl's pwrite asks for a file's flags.
        let commands =
            vec![fcntl(libc::F_GETFD)?, fcntl(libc::F_GETFL)?, fcntl(libc::F_DUPFD_CLOEXEC)?];
        limited.push((libc::SYS_fcntl, commands));
    } else {
        limited.push((libc::SYS_fcntl, vec![fcntl(libc::F_GETFD)?]));
        let drivers = vec![ioctls_of(kvm_bindings::KVMIO.into())?, ioctls_of(b'$'.into())?];
        limited.push((libc::SYS_ioctl, drivers));
    }
    let allowed = ALLOWED.iter().chain(device_calls.unwrap_or_default());
    let rules = allowed.map(|&call| (call, Vec::new())).chain(limited).collect();
    // An error rather than death: the C library now and then tries calls that it can do without.
    SeccompFilter::new(
        rules,
        SeccompAction::Errno(libc::EPERM as u32),
        SeccompAction::Allow,
        TargetArch::x86_64,
    )?
    .try_into()
}

/// Signals that are sent to the whole process. Their handlers may need calls that the filter refuses,
/// so the signal would be lost if the kernel chose a confined thread for it.
const PROCESS_SIGNALS: [libc::c_int; 10] = {
    use libc::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGCHLD, SIGWINCH, SIGTSTP]
};

/// Confines the calling thread for good, to what a vCPU needs.
pub fn confine_this_thread() -> io::Result<()> {
    confine(None)
}

/// Starts a thread that does `work`, confined to what a device needs that makes these calls.
pub fn spawn_device_thread(
    name: &str,
    calls: Vec<libc::c_long>,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (report, confined) = mpsc::channel();
    let thread = spawn(name, move || {
        let outcome = confine(Some(&calls));
        let is_confined = outcome.is_ok();
        report.send(outcome).log_error("report a thread's start");
        if is_confined {
            work();
        }
    });
    let thread = thread.map_err(io::Error::other)?;
    confined.recv().map_err(io::Error::other)??;
    Ok(thread)
}

fn confine(device_calls: Option<&[libc::c_long]>) -> io::Result<()> {
    for signal in PROCESS_SIGNALS {
        block_signal(signal).log_error("block a signal");
    }
    let program = program(device_calls).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::PermissionDenied;

    #[test]
    fn a_confined_thread_leaves_ctrl_c_to_other_threads() {
        let confined = std::thread::spawn(|| {
            super::confine_this_thread().unwrap();
            vmm_sys_util::signal::get_blocked_signals().unwrap()
        });
        let blocked = confined.join().unwrap();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGTSTP] {
            assert!(blocked.contains(&signal), "{blocked:?}");
        }
    }

    #[test]
    fn only_a_device_thread_that_asks_for_it_writes_into_a_file() {
        use std::os::unix::fs::FileExt;
        let write = |calls: Option<&'static [libc::c_long]>| {
            let file = tempfile::tempfile().unwrap();
            let confined = std::thread::spawn(move || {
                super::confine(calls).unwrap();
                file.write_at(b"x", 0).map_err(|error| error.kind())
            });
            confined.join().unwrap()
        };
        assert_eq!(write(None), Err(PermissionDenied));
        assert_eq!(write(Some(&[])), Err(PermissionDenied));
        assert_eq!(write(Some(&[libc::SYS_pwrite64])), Ok(1));
    }

    #[test]
    fn a_confined_thread_opens_nothing_and_its_process_still_can() {
        let confined = std::thread::spawn(|| {
            super::confine_this_thread().unwrap();
            assert_eq!(std::fs::File::open("/dev/null").unwrap_err().kind(), PermissionDenied);
            assert_eq!(
                std::os::unix::net::UnixStream::pair().unwrap_err().kind(),
                PermissionDenied
            );
            let memory = memmap2::MmapMut::map_anon(4096).unwrap();
            assert_eq!(memory.make_exec().unwrap_err().kind(), PermissionDenied);
        });
        confined.join().unwrap();
        std::fs::File::open("/dev/null").unwrap();
    }
}
