//! Receives the files that a program left in the guest's `/results`.
//! The guest writes the stream, so no name in it may lead out of the user's folder.

use crate::util::{overwrite::check_output_in, say};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

const MAX_PIECE: usize = 1 << 16;
const MAX_FILES: usize = 1_000_000;

/// The stream is pieces, each behind its 32-bit length: a name, the file's contents, an empty piece.
/// An empty name ends the stream.
pub struct ResultFiles {
    folder: PathBuf,
    pending: Vec<u8>,
    open: Option<File>,
    count: usize,
    is_complete: bool,
}

impl ResultFiles {
    pub fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let folder = folder.to_owned();
        Ok(Self { folder, pending: Vec::new(), open: None, count: 0, is_complete: false })
    }

    /// Whether the guest has sent all its files.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    fn piece(&mut self, piece: &[u8]) -> io::Result<()> {
        match &mut self.open {
            Some(_) if piece.is_empty() => self.open = None,
            Some(file) => file.write_all(piece)?,
            None if piece.is_empty() => self.is_complete = true,
            None => self.open = Some(self.start(Path::new(OsStr::from_bytes(piece)))?),
        }
        Ok(())
    }

    fn start(&mut self, name: &Path) -> io::Result<File> {
        let refuse = |reason| io::Error::other(format!("the result file {name:?} {reason}"));
        self.count += 1;
        if self.count > MAX_FILES {
            return Err(refuse("is over the limit of a million files"));
        }
        let mut path = self.folder.clone();
        for part in name.components() {
            path.push(part);
            if !matches!(part, Component::Normal(_)) || path.is_symlink() {
                return Err(refuse("would be written outside the folder"));
            }
        }
        fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
        File::create(self.free_place(path))
    }

    /// The guest cannot send a file again, so one that would destroy another gets a longer name.
    fn free_place(&self, mut path: PathBuf) -> PathBuf {
        while let Err(conflict) = check_output_in(&self.folder, &path) {
            let other = path.with_added_extension("new");
            say(format_args!("warning: the result {path:?} is saved as {other:?}: {conflict}"));
            path = other;
        }
        path
    }
}

impl Write for ResultFiles {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(bytes);
        let mut rest = &pending[..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > MAX_PIECE || self.is_complete {
                return Err(io::Error::other("the guest's result files are garbled"));
            }
            let Some((piece, after)) = after.split_at_checked(length) else { break };
            self.piece(piece)?;
            rest = after;
        }
        self.pending = rest.to_vec();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(pieces: &[&str]) -> Vec<u8> {
        pieces
            .iter()
            .flat_map(|p| (p.len() as u32).to_le_bytes().into_iter().chain(p.bytes()))
            .collect()
    }

    #[test]
    fn files_arrive_however_the_stream_is_cut() {
        let folder = tempfile::tempdir().unwrap();
        let mut results = ResultFiles::create(folder.path()).unwrap();
        for byte in stream(&["logs/a b", "one ", "two", "", "empty", ""]) {
            results.write_all(&[byte]).unwrap();
        }
        assert_eq!(fs::read_to_string(folder.path().join("logs/a b")).unwrap(), "one two");
        assert_eq!(fs::read(folder.path().join("empty")).unwrap(), b"");
    }

    #[test]
    fn no_name_leads_out_of_the_folder() {
        let outer = tempfile::tempdir().unwrap();
        let (folder, escaped) = (outer.path().join("results"), outer.path().join("escaped"));
        fs::create_dir(&folder).unwrap();
        std::os::unix::fs::symlink("..", folder.join("link")).unwrap();
        for name in ["../escaped", "a/../../escaped", "link/escaped", escaped.to_str().unwrap(), ""]
        {
            let mut results = ResultFiles::create(&folder).unwrap();
            assert!(results.write_all(&stream(&[name, "x", ""])).is_err(), "{name}");
            assert!(!escaped.exists(), "{name}");
        }
    }
}
