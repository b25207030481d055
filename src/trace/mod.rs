//! The event model and the trace file, which `docs/trace-format.md` specifies.

mod block;
mod chunk;
mod copied;
mod event;
mod frame;
mod header;
mod history;
mod pt;
mod reader;
mod ring;
mod rings;
mod sample_wire;
mod schema;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod vm_exit;
mod wire;
mod writer;

pub use crate::x86::GuestText;
pub use block::{decode_block, encode_block};
pub use chunk::MAGIC;
pub use copied::{CHOSEN_CALLS, Copied};
pub use event::*;
pub use frame::{Frame, SymbolId};
pub use header::*;
pub use pt::{CodePage, CodePages, PtData, Stretch};
pub use reader::{ReadError, Reader, Stage};
pub use ring::{OVERWRITTEN, Ring};
pub use rings::{RingContents, VcpuRecords};
pub use vm_exit::{ExitCause, Extension, VmExit};
pub use writer::Writer;
