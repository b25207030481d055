//! The groups of flags that several commands take.

mod capture;
mod flight;
mod guest;
mod input;
mod pt;
mod sampling;
mod values;

pub use capture::CaptureArgs;
pub use flight::FlightArgs;
pub use guest::GuestArgs;
pub use input::{Input, Progress};
pub use values::text_with_path;
