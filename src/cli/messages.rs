//! What the command says on standard error, and the exit statuses of its own failures.

use crate::util::nearest;
pub use crate::util::say;
use std::time::Duration;

/// A command that starts no guest has failed.
pub const FAILED: u8 = 1;
/// A command that starts a guest has failed itself.
pub const SETUP_FAILED: u8 = 125;
/// An output was a pipe that its reader closed, as a shell reports SIGPIPE.
pub const CLOSED_PIPE: u8 = 141;

pub fn warn(message: impl std::fmt::Display) {
    say(format_args!("warning: {message}"));
}

/// `when` completes "FLAG is ignored ...".
pub fn warn_ignored(flag: &str, when: &str) {
    warn(format_args!("{flag} is ignored {when}"));
}

/// The same for each of the `flags` that was given.
pub fn warn_all_ignored(flags: &[(&str, bool)], when: &str) {
    for (flag, _) in flags.iter().filter(|(_, given)| *given) {
        warn_ignored(flag, when);
    }
}

/// Only another VMM's guest has one.
pub fn say_longest_pause(pause: Option<Duration>) {
    if let Some(pause) = pause {
        say(format_args!("the guest's longest pause was {:.1} ms", pause.as_secs_f64() * 1e3));
    }
}

/// The message for a `what` that is not among `known`.
pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(name, known.iter().copied()) {
        Some(nearest) => format!("there is no {what} {name:?}; did you mean {nearest:?}?"),
        None => format!("there is no {what} {name:?}; choose from {}", known.join(", ")),
    }
}

/// Ends the program as clap does, for a wrong argument that clap cannot check.
pub fn usage_error(message: String) -> ! {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, message + "\n").exit()
}
