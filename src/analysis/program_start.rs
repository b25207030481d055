//! Where boot ends and the user's program begins, for `--program-only`.

use super::Analysis;
use crate::image::INIT_PATH;
use crate::trace::{Kind, Reader, Source};

/// When our init forked the program, or gave way to a disk's init. In any other guest, and in a
/// trace without those events, when the first program started. It reads no further than it must.
pub fn program_start_ns(mut reader: Reader) -> Option<u64> {
    reader.leave_out_registers();
    let mut analysis = Analysis::new(reader.header());
    let warm = reader.header().warm;
    let mut our_init = None;
    // Damage is reported by the reading that follows this one.
    while let Ok(Some(event)) = reader.next_event() {
        let context = analysis.feed(event);
        let Kind::Exec(exec) = &event.kind else { continue };
        let Some(process) = analysis.catalog.process(context) else { continue };
        // A ring recalls execs whose times are gone.
        if event.source == Source::Vmm {
            continue;
        }
        // Only our init starts warm, and its own exec is not in the trace.
        if warm && process.ppid == Some(1) {
            return Some(process.start_ns);
        }
        if our_init.is_none() {
            if exec.path == Some(INIT_PATH.into()) {
                our_init = context.process;
            } else if process.pid == 1 {
                break;
            }
        } else if context.process == our_init {
            return Some(event.time_ns);
        } else if process.parent == our_init {
            return Some(process.start_ns);
        }
    }
    analysis.findings.booted_ns
}
