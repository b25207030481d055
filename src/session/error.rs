//! Why a session could not start, or could not go on.

use super::attached::AttachedOptionError;
use super::record_options::OptionError;
use crate::backend::BackendError;
use crate::control::ControlError;
use crate::image::ImageError;
use crate::util::SpawnError;
use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Option(#[from] OptionError),
    #[error(transparent)]
    AttachedOption(#[from] AttachedOptionError),
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    #[error("stopped before --delay was over")]
    Interrupted,
    #[error("cannot write the guest's output: {cause}")]
    Output { cause: io::Error },
    #[error("cannot write the trace {}: {cause}{}", .path.display(), trace_advice(.cause))]
    Trace { path: PathBuf, cause: io::Error },
}

impl SessionError {
    /// Whether an output was a pipe whose reader has gone.
    pub fn is_closed_pipe(&self) -> bool {
        let (Self::Output { cause } | Self::Trace { cause, .. }) = self else { return false };
        cause.kind() == io::ErrorKind::BrokenPipe
    }
}

fn trace_advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "; free some space, or choose another place with -o (what was written can still be read)"
        }
        _ => "; choose another place with -o",
    }
}
