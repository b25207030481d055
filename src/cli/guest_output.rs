//! Writing a guest's output to standard output or standard error, which may be a terminal that
//! obeys escape codes, or a pipe that nobody reads.

use crate::util::clock;
use crate::view::escapes::{Piece, Splitter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Duration;

/// Once the run should be over, a reader that takes nothing for this long is not waited for.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct GuestOutput {
    file: File,
    filter: Option<EscapeFilter>,
    /// Bytes that were given up on.
    pub dropped: u64,
}

impl GuestOutput {
    /// Programs that know the terminal's name set its title, so if the guest is `interactive` the
    /// sequences that may not pass are left out, and not shown.
    pub fn new(stream: impl AsFd, interactive: bool) -> io::Result<Self> {
        let file = File::from(stream.as_fd().try_clone_to_owned()?);
        let splitter = if interactive { Splitter::dropping_others() } else { Splitter::default() };
        let filter = file.is_terminal().then_some(EscapeFilter { splitter, after_c2: false });
        Ok(Self { filter, file, dropped: 0 })
    }

    /// Waits for the reader for as long as it takes, until the run is `overdue`.
    pub fn write(&mut self, bytes: &[u8], overdue: impl Fn() -> bool) -> io::Result<()> {
        let filtered = self.filter.as_mut().map(|filter| filter.pass(bytes));
        // A pipe that has room takes this much without blocking.
        for piece in filtered.as_deref().unwrap_or(bytes).chunks(libc::PIPE_BUF) {
            if self.dropped == 0 && self.wait_for_room(&overdue) {
                self.file.write_all(piece)?;
            } else {
                self.dropped += piece.len() as u64;
            }
        }
        Ok(())
    }

    fn wait_for_room(&self, overdue: impl Fn() -> bool) -> bool {
        let start = clock::now();
        while !self.has_room() {
            if overdue() && clock::now() - start > TIMEOUT {
                return false;
            }
        }
        true
    }

    /// Waits a moment for room. An error counts as room, so that the write reports it.
    fn has_room(&self) -> bool {
        let mut wanted = [PollFd::new(&self.file, PollFlags::OUT)];
        let moment = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        poll(&mut wanted, Some(&moment)).is_ok_and(|ready| ready > 0)
    }
}

/// A console needs colours and cursor movement. The escape sequences that carry a string (window
/// titles, the clipboard, device control) act outside the screen, so those are shown as text.
#[derive(Default)]
struct EscapeFilter {
    splitter: Splitter,
    /// Whether a byte is held back that may begin a C1 control in UTF-8.
    after_c2: bool,
}

impl EscapeFilter {
    fn pass(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut safe = Vec::with_capacity(bytes.len() + 2);
        self.splitter.feed(bytes, |piece| {
            match (std::mem::take(&mut self.after_c2), &piece) {
                (true, Piece::Text(byte @ 0x80..=0x9f)) => {
                    return safe.extend(format!("\\u{{{byte:x}}}").bytes());
                }
                (true, _) => safe.push(0xc2),
                (false, _) => {}
            }
            match piece {
                Piece::Display(sequence) => safe.extend(sequence),
                Piece::Text(0x1b) => safe.extend(b"^["),
                Piece::Text(0xc2) => self.after_c2 = true,
                Piece::Text(byte) => safe.push(byte),
            }
        });
        safe
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_pass_and_the_clipboard_is_out_of_reach() {
        let mut filter = EscapeFilter::default();
        let pieces: [&[u8]; 4] =
            [b"\x1b[31m\xc2\xa3\x1b", b"]52;c;eA==\x07", b"\x1b\x00]0;x", b"\xc2\x9d0;t"];
        let passed = pieces.map(|piece| filter.pass(piece)).concat();
        assert_eq!(passed, b"\x1b[31m\xc2\xa3^[]52;c;eA==\x07^[\x00]0;x\\u{9d}0;t");
        // This one would have the terminal type its window's title.
        assert_eq!(filter.pass(b"\x1b[21t\x1b(B"), b"^[[21t\x1b(B");
    }

    #[test]
    fn an_interactive_guest_leaves_no_trace_of_what_may_not_pass() {
        let mut filter = EscapeFilter { splitter: Splitter::dropping_others(), after_c2: false };
        for (written, passed) in [
            (&b"\x1b[?1049h\x1b[22;0;0ta"[..], &b"\x1b[?1049ha"[..]),
            (b"\x1b]0;root@\xc3\xa9\x07# \x1bP+q544e\x1b\\b", b"# b"),
            (b"\x1b]52;c;", b""),
            (b"eA==\r\nc\x1bc", b"\r\nc"),
            (b"\xc2\x1b[t\x9d0;t", b"\\u{9d}0;t"),
        ] {
            assert_eq!(filter.pass(written), passed, "{}", written.escape_ascii());
        }
    }
}
