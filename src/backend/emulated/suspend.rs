//! Ctrl-Z for the emulated hosts, which the terminal's signal does not reach. A stopped process
//! would find its clock far ahead when it goes on, so each machine is first paused through a
//! monitor that serves nothing else.

use super::qmp::Qmp;
use crate::util::{LogError, lock};
use rustix::process::{Pid, Signal, kill_process};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

/// A QEMU that takes longer is stopped all the same.
const MONITOR_TIMEOUT: Duration = Duration::from_secs(10);

struct Host {
    pid: Pid,
    monitor: Qmp,
    /// Whether it is we who have paused it.
    is_paused: bool,
}

static HOSTS: Mutex<Vec<Host>> = Mutex::new(Vec::new());

/// Keeps a QEMU in the list. It has to be dropped before the process is waited for.
pub(super) struct Listed(Pid);

impl Listed {
    pub fn new(pid: Pid, monitor: UnixStream) -> Self {
        monitor.set_read_timeout(Some(MONITOR_TIMEOUT)).log_error("set a timeout");
        lock(&HOSTS).push(Host { pid, monitor: Qmp::new(monitor), is_paused: false });
        Self(pid)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&HOSTS).retain(|host| host.pid != self.0);
    }
}

/// Calls `wait` while every emulated host of this process stands still, with its clock.
pub fn while_suspended(wait: impl FnOnce()) {
    let mut hosts = lock(&HOSTS);
    for host in hosts.iter_mut() {
        host.is_paused = host.monitor.is_running().unwrap_or(false);
        if host.is_paused {
            host.monitor.pause().log_error("pause the emulated host");
        }
        kill_process(host.pid, Signal::STOP).log_error("stop QEMU");
    }
    wait();
    for host in hosts.iter_mut() {
        kill_process(host.pid, Signal::CONT).log_error("continue QEMU");
        if host.is_paused {
            host.monitor.resume().log_error("resume the emulated host");
        }
    }
}
