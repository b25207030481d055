//! The clock that interrupts a vCPU's thread for its samples.
#![allow(unsafe_code)]

use crate::util::LogError;
use crate::vmm::signals::{ThreadId, Wake};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{fs, io, ptr, thread};

/// A sleeping thread wakes too loosely for shorter periods.
const SHORTEST_SLEEP: Duration = Duration::from_micros(500);
/// How often the ticking thread looks whether it shares a processor with its target.
const TICKS_PER_LOOK: u32 = 64;

/// Sends [`Wake::Timer`] to one thread at a fixed period, until it is dropped.
pub enum SampleTimer {
    Posix { _timer: PosixTimer },
    Thread { _stop: Sender<()> },
}

impl SampleTimer {
    /// A timer's interrupts go to the processor of the thread that it signals. With a processor to
    /// spare beside the `vcpus`, a thread there takes them instead, and the guest pays only for the kick.
    pub fn start(target: ThreadId, period: Duration, vcpus: usize) -> io::Result<Self> {
        if period < SHORTEST_SLEEP
            || thread::available_parallelism().map_or(1, usize::from) <= vcpus
        {
            return Ok(Self::Posix { _timer: PosixTimer::start(target, period)? });
        }
        let (stop_thread, stopped) = mpsc::channel();
        thread::Builder::new().name("ticker".into()).spawn(move || {
            let mut due = Instant::now() + period;
            let sleep =
                |due: Instant| stopped.recv_timeout(due.saturating_duration_since(Instant::now()));
            let mut ticks = 0;
            while sleep(due) == Err(RecvTimeoutError::Timeout) {
                target.send(Wake::Timer);
                if ticks == 0 {
                    leave_processor_of(target).log_error("move the sampling thread");
                }
                ticks = (ticks + 1) % TICKS_PER_LOOK;
                // Ticks that were missed are not made up for.
                due = (due + period).max(Instant::now() + period / 2);
            }
        })?;
        Ok(Self::Thread { _stop: stop_thread })
    }
}

/// Moves the calling thread to another processor if `target` is on this one. When none is idle,
/// the scheduler leaves the two together, and each tick also costs the guest two task switches.
fn leave_processor_of(target: ThreadId) -> io::Result<()> {
    // SAFETY: it takes no arguments.
    let here = unsafe { libc::sched_getcpu() } as usize;
    if here >= libc::CPU_SETSIZE as usize || last_processor(target)? != here {
        return Ok(());
    }
    let check = |status| if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // SAFETY: a zeroed set is valid, each has the size that is given, and `here` lies within it.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        check(libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed))?;
        let mut others = allowed;
        libc::CPU_CLR(here, &mut others);
        check(libc::sched_setaffinity(0, size_of_val(&others), &others))?;
        check(libc::sched_setaffinity(0, size_of_val(&allowed), &allowed))
    }
}

fn last_processor(thread: ThreadId) -> io::Result<usize> {
    const AFTER_NAME: usize = 36;
    let stat = fs::read_to_string(format!("/proc/self/task/{}/stat", thread.0))?;
    let field = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(AFTER_NAME));
    field.and_then(|field| field.parse().ok()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// A POSIX timer.
pub struct PosixTimer(libc::timer_t);

// SAFETY: a timer id is a handle of the process, not of a thread.
unsafe impl Send for PosixTimer {}

impl PosixTimer {
    fn start(thread: ThreadId, period: Duration) -> io::Result<Self> {
        let period = libc::timespec {
            tv_sec: period.as_secs() as i64,
            tv_nsec: period.subsec_nanos().into(),
        };
        // SAFETY: a zeroed sigevent is valid, and each pointer is to a live local.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = Wake::Timer.signal();
            event.sigev_notify_thread_id = thread.0;
            let mut id = ptr::null_mut();
            if libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id) != 0 {
                return Err(io::Error::last_os_error());
            }
            let timer = Self(id);
            let schedule = libc::itimerspec { it_interval: period, it_value: period };
            if libc::timer_settime(id, 0, &schedule, ptr::null_mut()) != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(timer)
        }
    }
}

impl Drop for PosixTimer {
    fn drop(&mut self) {
        // SAFETY: the timer was created by `start` and is deleted once.
        unsafe { libc::timer_delete(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel is the witness: the thread is allowed only one processor.
    #[test]
    fn a_threads_processor_is_read_whatever_its_name() {
        let check = || {
            // SAFETY: a zeroed set is valid, it has the size that is given, and `here` lies within it.
            let here = unsafe {
                let (here, mut only) = (libc::sched_getcpu() as usize, std::mem::zeroed());
                libc::CPU_SET(here, &mut only);
                assert_eq!(libc::sched_setaffinity(0, size_of_val(&only), &only), 0);
                here
            };
            assert_eq!(last_processor(ThreadId::current()).unwrap(), here);
        };
        thread::Builder::new().name("a) b) c".into()).spawn(check).unwrap().join().unwrap();
    }
}
