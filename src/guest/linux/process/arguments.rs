//! A process's arguments and environment, which lie in its own memory, and its auxiliary vector.

use super::ProcessReader;
use crate::guest::linux::{ReadError, error::need, resident, space::c_string};
use crate::x86::{GuestText, PAGE_SIZE, VirtAddr};
use std::ops::Range;

/// `execve` takes at most 6 MiB of strings.
const MAX_BYTES: usize = 8 << 20;
/// Each also takes a pointer on the new stack.
const MAX_STRINGS: usize = 1 << 20;
/// In all processes together. An empty one is a single byte in the guest, but 24 in an answer.
const MAX_STRINGS_IN_ALL: usize = 1 << 23;
/// The kernel has room for about 30.
const MAX_AUXILIARY_PAIRS: u64 = 64;

impl ProcessReader<'_> {
    fn strings(&self, bytes: &[u8]) -> Result<Vec<GuestText>, ReadError> {
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        let what = "list of strings";
        let count = memchr::memchr_iter(0, bytes).count();
        if count > MAX_STRINGS {
            return Err(ReadError::TooLong { what, limit: MAX_STRINGS });
        }
        let total = self.strings_read.get() + count;
        if total > MAX_STRINGS_IN_ALL {
            return Err(ReadError::TooLong { what, limit: MAX_STRINGS_IN_ALL });
        }
        self.strings_read.set(total);
        let bytes = bytes.strip_suffix(b"\0").unwrap_or(bytes);
        Ok(bytes.split(|&byte| byte == 0).map(GuestText::from).collect())
    }

    /// Where the arguments and the environment lie. Without types, the four bounds are neighbours.
    fn string_areas(&self, mm: VirtAddr) -> Result<[Range<u64>; 2], ReadError> {
        let layout = self.layout;
        let first = need!(layout.mm_arg_start);
        let bound = |offset: Option<u64>, index: u64| {
            self.space.u64(mm + offset.unwrap_or(first + index * 8))
        };
        let environment = bound(layout.mm_env_start, 2)?..bound(layout.mm_env_end, 3)?;
        // An exec that is under way sets this bound last.
        if environment.end == 0 {
            return Ok([0..0, 0..0]);
        }
        Ok([bound(None, 0)?..bound(layout.mm_arg_end, 1)?, environment])
    }

    fn user_bytes(&self, mm: VirtAddr, range: Range<u64>) -> Result<Vec<u8>, ReadError> {
        let length = range.end.saturating_sub(range.start);
        if length > MAX_BYTES as u64 {
            return Err(ReadError::TooLong { what: "area of strings", limit: MAX_BYTES });
        }
        let mut bytes = vec![0; length as usize];
        resident::read(self.tables_of(mm)?, self.space.memory, VirtAddr(range.start), &mut bytes)?;
        Ok(bytes)
    }

    /// As in /proc/PID/cmdline.
    pub fn arguments(&self, mm: VirtAddr) -> Result<Vec<GuestText>, ReadError> {
        let [arguments, environment] = self.string_areas(mm)?;
        let bytes = self.user_bytes(mm, arguments.clone())?;
        if bytes.last().is_none_or(|&last| last == 0) {
            return self.strings(&bytes);
        }
        // The program has written a title over its arguments, and perhaps on into its environment.
        let mut end = arguments.end;
        if environment.start == end {
            end = end.max(environment.end);
        }
        let end = end.min(arguments.start.saturating_add(PAGE_SIZE));
        Ok(vec![c_string(&self.user_bytes(mm, arguments.start..end)?).into()])
    }

    /// As in /proc/PID/environ: what the process started with, not what `setenv` has made of it.
    pub fn environment(&self, mm: VirtAddr) -> Result<Vec<GuestText>, ReadError> {
        let [_, environment] = self.string_areas(mm)?;
        self.strings(&self.user_bytes(mm, environment)?)
    }

    /// As in /proc/PID/auxv: pairs of words of this width, up to the one of the type 0.
    pub fn auxiliary_vector(&self, mm: VirtAddr, bits: u8) -> Result<Vec<u8>, ReadError> {
        let layout = self.layout;
        let start = mm + layout.mm_auxv.unwrap_or(need!(layout.mm_arg_start) + 4 * 8);
        let word = usize::from(bits / 8);
        let mut vector = Vec::new();
        for _ in 0..MAX_AUXILIARY_PAIRS {
            let pair = self.space.bytes(start + vector.len() as u64, 2 * word)?;
            vector.extend(&pair);
            if pair[..word].iter().all(|&byte| byte == 0) {
                return Ok(vector);
            }
        }
        Err(ReadError::Damaged { what: "auxiliary vector", at: start })
    }
}
