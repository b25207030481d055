//! Ctrl-C and its kin. With a guest, the first asks for an orderly stop, and a later one does not
//! wait. None leaves a temporary file behind. Ctrl-Z also stops the emulated host, and timeouts.

use super::messages::say;
use super::terminal;
use crate::backend::{attach::remove_patch, emulated};
use crate::session::User;
use crate::util::{LogError, abandon_files, clock, lock, spawn};
use anyhow::Context;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::{Handle, Signals};
use signal_hook::{flag, low_level};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// `timeout` and terminals deliver one signal twice; a person who insists takes longer than this.
const REPEAT_DELAY: Duration = Duration::from_millis(500);

static CAUGHT: OnceLock<Handle> = OnceLock::new();
static STOPS_IN_ORDER: AtomicBool = AtomicBool::new(false);
static INTERRUPTED_AT: Mutex<Option<Instant>> = Mutex::new(None);
static INTERRUPT: Condvar = Condvar::new();
static TAKES_RECORD_REQUESTS: AtomicBool = AtomicBool::new(false);
static RECORD_WANTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Every command starts with this.
pub fn catch() -> anyhow::Result<()> {
    let mut signals = Signals::new([SIGXFSZ])?;
    // One that is ignored stays so: that is how `nohup` works.
    let ignored = ignored_signals();
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP] {
        if ignored >> (signal - 1) & 1 == 0 {
            signals.add_signal(signal)?;
        }
    }
    let handle = signals.handle();
    spawn("signals", move || {
        for signal in signals.forever() {
            on_signal(signal);
        }
    })?;
    CAUGHT.get_or_init(|| handle);
    Ok(())
}

/// From now on Ctrl-C and its kin reach a session, through the user that this returns.
pub fn catch_interrupts() -> anyhow::Result<User> {
    STOPS_IN_ORDER.store(true, SeqCst);
    let caught = CAUGHT.get().context("cannot catch signals")?;
    caught.add_signal(SIGINT)?;
    caught.add_signal(SIGTERM)?;
    Ok(User {
        tell: |message| say(message),
        interrupted,
        interrupts_within,
        wants_record: || RECORD_WANTED.swap(false, SeqCst),
    })
}

/// Makes SIGUSR2 ask for the flight record.
pub fn catch_record_requests() -> std::io::Result<()> {
    TAKES_RECORD_REQUESTS.store(true, SeqCst);
    flag::register(SIGUSR2, RECORD_WANTED.clone()).map(drop)
}

/// Does what Ctrl-C does.
pub fn interrupt() {
    on_signal(SIGINT);
}

pub fn interrupted() -> bool {
    lock(&INTERRUPTED_AT).is_some()
}

fn interrupts_within(time: Duration) -> bool {
    drop(INTERRUPT.wait_timeout_while(lock(&INTERRUPTED_AT), time, |at| at.is_none()));
    interrupted()
}

fn on_signal(signal: i32) {
    match signal {
        SIGINT | SIGTERM | SIGHUP if STOPS_IN_ORDER.load(SeqCst) => {
            let first = *lock(&INTERRUPTED_AT).get_or_insert_with(Instant::now);
            INTERRUPT.notify_all();
            if first.elapsed() > REPEAT_DELAY {
                clean_up(signal);
                low_level::exit(128 + signal);
            }
        }
        // A file that outgrows its limit is then an error, like a full disk.
        SIGXFSZ => {}
        SIGUSR2 if TAKES_RECORD_REQUESTS.load(SeqCst) => {}
        SIGTSTP => clock::leave_out(|| emulated::while_suspended(stop_process)),
        _ => {
            clean_up(signal);
            low_level::emulate_default_handler(signal).log_error("end by a signal");
        }
    }
}

/// The last that is done before `signal` ends the process.
fn clean_up(signal: i32) {
    terminal::restore();
    remove_patch();
    let name = low_level::signal_name(signal).unwrap_or("a signal");
    for path in abandon_files() {
        say(format_args!("interrupted by {name}, so {} was not written", path.display()));
    }
}

/// Does what SIGTSTP does by default. Unlike SIGSTOP, that is nothing where no shell could
/// continue the process.
#[allow(unsafe_code)]
fn stop_process() {
    // SAFETY: zeros are the default `sigaction`, and the handler is put back as it was.
    unsafe {
        let mut handler: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGTSTP, &std::mem::zeroed(), &mut handler);
        libc::raise(SIGTSTP);
        libc::sigaction(SIGTSTP, &handler, std::ptr::null_mut());
    }
}

/// Bit N - 1 stands for signal N.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}
