//! Bytes that are cheap to share, whether built in, mapped from a file or made in memory.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};

use super::ImageError;
use crate::util::overwrite::note_input;

/// The most that is read from a pipe or a device, which may never end.
const STREAM_LIMIT: u64 = 1 << 30;

#[derive(Clone)]
pub struct Blob(Arc<Inner>);

struct Inner {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    sha256: OnceLock<String>,
}

impl Blob {
    pub fn new(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Inner { bytes: Box::new(bytes), sha256: OnceLock::new() }))
    }

    /// Maps a file, or reads a pipe.
    pub fn open(path: &Path) -> Result<Self, ImageError> {
        note_input(path);
        Self::try_open(path).map_err(ImageError::file("read", path))
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() && metadata.len() > 0 {
            #[allow(unsafe_code)]
            // SAFETY: the mapping is read-only. Cache entries are replaced by renaming, never
            // changed; a user's file is assumed not to be rewritten while it is being booted.
            if let Ok(mapping) = unsafe { memmap2::Mmap::map(&file) } {
                return Ok(Self::new(mapping));
            }
        }
        let mut bytes = Vec::new();
        if file.take(STREAM_LIMIT).read_to_end(&mut bytes)? as u64 == STREAM_LIMIT {
            return Err(io::Error::other("it is a stream of more than 1 GiB"));
        }
        Ok(Self::new(bytes))
    }

    /// Saves hashing a file whose name is its hash.
    pub(super) fn with_sha256(self, sha256: &str) -> Self {
        self.0.sha256.get_or_init(|| sha256.to_owned());
        self
    }

    /// In lower-case hex; computed once.
    pub fn sha256(&self) -> &str {
        self.0.sha256.get_or_init(|| sha256(self))
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0.bytes).as_ref()
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.len())
    }
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    crate::util::hex(&Sha256::digest(bytes))
}

pub(super) fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
