//! Where the trace file lies. It is made under another name, so that a run that cannot
//! start leaves the previous trace as it was.

use super::SessionError;
use crate::util::{FileKind, LogError, Unfinished, overwrite::check_output};
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

const PROVISIONAL: &str = ".starting";
const PREVIOUS: &str = ".old";

pub struct TracePath {
    pub path: PathBuf,
    /// Its name until the guest has started. A device or a pipe is written directly.
    provisional: Option<(PathBuf, Unfinished)>,
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn behind_link(path: &Path) -> PathBuf {
    let target = fs::canonicalize(path).ok().filter(|_| path.is_symlink() && path.is_file());
    target.unwrap_or_else(|| path.into())
}

/// The other files that a recording to `path` would replace.
pub fn trace_side_files(path: &Path) -> Vec<PathBuf> {
    let suffixes: &[&str] = match path.metadata() {
        Ok(existing) if existing.is_file() => &[PROVISIONAL, PREVIOUS],
        Ok(_) => &[],
        Err(_) => &[PROVISIONAL],
    };
    suffixes.iter().map(|suffix| with_suffix(&behind_link(path), suffix)).collect()
}

/// A recording keeps its file locked for as long as it runs.
fn lock_file(file: &File) -> io::Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "another guestscope is recording to it",
        )),
        // A file system without locks cannot tell us.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    }
}

impl TracePath {
    pub fn open(path: &Path) -> io::Result<(Self, File)> {
        check_output(path, FileKind::Trace)?;
        let path = &behind_link(path);
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            let file = OpenOptions::new().write(true).open(path)?;
            return Ok((Self { path: path.into(), provisional: None }, file));
        }
        let provisional = with_suffix(path, PROVISIONAL);
        // Owner-only, as it holds what was in the guest's memory.
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&provisional)?;
        lock_file(&file)?;
        // The file is ours now, so a failure from here on removes it.
        let listed = Unfinished::temporary(&provisional);
        let place = Self { path: path.into(), provisional: Some((provisional, listed)) };
        match OpenOptions::new().write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            previous => lock_file(&previous?)?,
        }
        // Some file systems have no permissions to set.
        file.set_permissions(fs::Permissions::from_mode(0o600)).log_error("make the trace private");
        file.set_len(0)?;
        Ok((place, file))
    }

    /// The guest has started: the previous trace becomes `.old`, and this one takes its name.
    pub fn commit(&mut self) -> Result<(), SessionError> {
        let Some((provisional, _)) = &self.provisional else { return Ok(()) };
        match fs::rename(&self.path, with_suffix(&self.path, PREVIOUS)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(self.failed(cause)),
            _ => fs::rename(provisional, &self.path).map_err(|cause| self.failed(cause))?,
        }
        self.provisional = None;
        Ok(())
    }

    pub fn failed(&self, cause: io::Error) -> SessionError {
        SessionError::Trace { path: self.path.clone(), cause }
    }
}

impl Drop for TracePath {
    fn drop(&mut self) {
        if let Some((provisional, _)) = &self.provisional {
            fs::remove_file(provisional).log_error("remove an unused trace");
        }
    }
}
