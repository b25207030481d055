//! The flattened form, in which a dump is written to a pipe: a list of writes, each with the offset
//! that it would have had in a file. It is read in place, without being put in order first.

use super::error::CoreError;
use std::collections::BTreeMap;

pub(super) const MAGIC: &[u8] = b"makedumpfile";
const HEADER_SIZE: u64 = 4096;
/// The type and the version, which follow the signature.
const KNOWN_KIND: (u64, u64) = (1, 1);
/// Real tools write some 16 KiB at once or more, so this is enough for 256 GiB of compressed pages.
const MAX_WRITES: usize = 1 << 24;
const END: u64 = u64::MAX;

#[derive(Clone, Copy)]
struct Extent {
    /// In the plain file.
    end: u64,
    /// Where its first byte lies in the flattened one.
    source: u64,
}

/// Where each byte of a plain file lies in the file that we have.
pub(super) struct Extents(BTreeMap<u64, Extent>);

fn two_words(file: &[u8], at: u64) -> Result<(u64, u64), CoreError> {
    let words = file.get(at as usize..).map(|rest| rest.as_chunks().0);
    let Some(&[first, second, ..]) = words else {
        return Err(CoreError::CutShort { length: file.len() as u64, needed: at + 16 });
    };
    Ok((u64::from_be_bytes(first), u64::from_be_bytes(second)))
}

impl Extents {
    pub fn of(file: &[u8]) -> Result<Self, CoreError> {
        let mut extents = Self(BTreeMap::new());
        if !file.starts_with(MAGIC) {
            extents.write(0, file.len() as u64, 0);
            return Ok(extents);
        }
        if two_words(file, 16)? != KNOWN_KIND {
            return Err(CoreError::Foreign("a flattened dump of an unknown version"));
        }
        let mut at = HEADER_SIZE;
        for _ in 0..MAX_WRITES {
            let (start, size) = two_words(file, at)?;
            if (start, size) == (END, END) {
                return Ok(extents);
            }
            if (start | size) >> 62 != 0 {
                return Err(CoreError::Damaged(format!("the record at {at} is out of range")));
            }
            extents.write(start, start + size, at + 16);
            at += 16 + size;
        }
        Err(CoreError::Damaged(format!("it has over {MAX_WRITES} records")))
    }

    /// A later write replaces what an earlier one put there.
    fn write(&mut self, start: u64, end: u64, source: u64) {
        if start == end {
            return;
        }
        while let Some((&from, &old)) = self.0.range(..end).next_back()
            && old.end > start
        {
            self.0.remove(&from);
            if old.end > end {
                self.0.insert(end, Extent { end: old.end, source: old.source + (end - from) });
            }
            if from < start {
                self.0.insert(from, Extent { end: start, ..old });
            }
        }
        self.0.insert(start, Extent { end, source });
    }

    /// That of the plain file.
    pub fn length(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(_, extent)| extent.end)
    }

    /// Fills `buffer` from the offset `start` of the plain file. What was never written is zeros.
    pub fn read(&self, file: &[u8], start: u64, buffer: &mut [u8]) -> Result<(), CoreError> {
        let end = start.saturating_add(buffer.len() as u64);
        if end > self.length() {
            return Err(CoreError::CutShort { length: self.length(), needed: end });
        }
        buffer.fill(0);
        for (&from, extent) in self.0.range(..end).rev().take_while(|(_, it)| it.end > start) {
            let first = from.max(start);
            let length = (extent.end.min(end) - first) as usize;
            let source = &file[(extent.source + (first - from)) as usize..][..length];
            buffer[(first - start) as usize..][..length].copy_from_slice(source);
        }
        Ok(())
    }
}
