//! Running one guest and recording it. `run`, `record`, `top`, `test`, `doctor` and the library all
//! start a [`Session`], which checks the options, picks the host and writes the trace. It prints nothing.

mod attached;
mod error;
mod header;
mod observer;
mod options;
mod record_options;
mod start;
mod trace_file;
mod trace_path;
mod triggers;
mod wait;

pub use error::SessionError;
pub use observer::Observer;
pub use options::{Guest, NewGuest, SessionOptions, User};
pub use record_options::{PtOptions, RecordOptions};
pub use trace_path::trace_side_files;
pub use wait::Session;
