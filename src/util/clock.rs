//! The clock of timeouts, which stands still while the command is suspended by Ctrl-Z.

use super::lock;
use std::sync::Mutex;
use std::time::{Duration, Instant};

static SUSPENDED: Mutex<Duration> = Mutex::new(Duration::ZERO);

/// Compare it only with other readings of this clock: `Instant::elapsed` counts all time.
pub fn now() -> Instant {
    let suspended = lock(&SUSPENDED);
    Instant::now() - *suspended
}

/// Leaves out the time that `suspend` takes. Threads that wake before it returns wait for it.
pub fn leave_out(suspend: impl FnOnce()) {
    let mut suspended = lock(&SUSPENDED);
    let start = Instant::now();
    suspend();
    *suspended += start.elapsed();
}
