//! Small helpers that several layers share. Nothing here knows of guests.

mod bounded;
pub mod clock;
mod file_kind;
mod logging;
mod new_file;
pub mod overwrite;
pub mod path_text;
#[cfg(test)]
pub mod testing;
mod text;
mod threads;

pub use bounded::push_bounded;
pub use file_kind::FileKind;
pub use logging::{LogError, for_stderr, lost_message, say};
pub use new_file::{NewFile, ScratchFolder, Unfinished, abandon_files};
pub use text::{
    did_you_mean, has_wildcard, hex, nearest, or_dash, shell_word, time_in_ns, wildcard_matches,
};
pub use threads::{SpawnError, lock, spawn};
