//! Errors that change nothing about what happens next. `-v` and `RUST_LOG` show them.

use rustix::termios::{OutputModes, tcgetattr};
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

static LOST_MESSAGE: OnceLock<io::ErrorKind> = OnceLock::new();

pub trait LogError {
    /// `what` completes "cannot ...".
    fn log_error(self, what: &str);
}

impl<T, E: Display> LogError for Result<T, E> {
    fn log_error(self, what: &str) {
        if let Err(error) = self {
            log::debug!("cannot {what}: {error}");
        }
    }
}

/// Tells the user something. A closed standard error is no reason to stop.
pub fn say(message: impl std::fmt::Display) {
    let line = format!("guestscope: {message}\n");
    if let Err(error) = io::stderr().write_all(&for_stderr(line.as_bytes())) {
        LOST_MESSAGE.get_or_init(|| error.kind());
    }
}

/// Why a message of [`say`] did not reach the user, if one did not.
pub fn lost_message() -> Option<io::ErrorKind> {
    LOST_MESSAGE.get().copied()
}

/// `text` with carriage returns, if standard error is a raw terminal, which adds none.
pub fn for_stderr(text: &[u8]) -> Vec<u8> {
    let is_raw = tcgetattr(io::stderr())
        .is_ok_and(|settings| !settings.output_modes.contains(OutputModes::OPOST));
    let lines: Vec<_> = text.split(|&byte| byte == b'\n').collect();
    lines.join(if is_raw { &b"\r\n"[..] } else { &b"\n"[..] })
}
