//! QEMU 7.2 and 10.0 can lose an interrupt that comes just as a processor enters or leaves a
//! guest. If that was its timer's, the processor waits for ever. Any later interrupt brings the
//! lost one with it, so the user's side keeps causing some.

use crate::backend::{BackendError, Control, Request};
use crate::util::{clock, spawn};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The longest that a processor is stuck.
const PERIOD: Duration = Duration::from_millis(200);

/// Sends a request every [`PERIOD`], until the machine is gone.
pub fn start(control: Control) -> Result<(), BackendError> {
    let work = move || {
        while control.call(Request::Keepalive).is_ok() {
            std::thread::sleep(PERIOD);
        }
    };
    spawn("keepalive", work)?;
    Ok(())
}

/// Waits for the answer of a host that takes no requests yet. It is sent the zeros that may pad frames.
pub fn until_readable(
    port: &mut UnixStream,
    timeout: Duration,
    interrupted: fn() -> bool,
) -> io::Result<()> {
    let period = Timespec { tv_sec: 0, tv_nsec: PERIOD.subsec_nanos().into() };
    let start = clock::now();
    while clock::now() - start < timeout {
        if interrupted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        match poll(&mut [PollFd::new(port, PollFlags::IN)], Some(&period)) {
            Ok(0) | Err(Errno::INTR) => port.write_all(&[0])?,
            Ok(_) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
