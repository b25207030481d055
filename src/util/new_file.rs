//! A file that gets its name only when it is whole. Until then it has none at all, where the file
//! system allows, so that not even a killed process leaves a part of it lying around.

use super::{LogError, lock};
use rustix::fs::{AtFlags, CWD, linkat};
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use tempfile::{Builder, TempDir, TempPath};

const PREFIX: &str = ".guestscope-";
const OWN_FILES: &str = "/proc/self/fd";

/// A signal that ends the process runs no destructors, so it goes by this list.
static PENDING: Mutex<Vec<Pending>> = Mutex::new(Vec::new());

#[derive(Clone, PartialEq)]
enum Pending {
    Output(PathBuf),
    Temporary(PathBuf),
}

/// Keeps an entry in the list of what is unfinished.
pub struct Unfinished(Pending);

impl Unfinished {
    fn new(pending: Pending) -> Self {
        lock(&PENDING).push(pending.clone());
        Self(pending)
    }

    /// While this lives, [`abandon_files`] removes the file or folder at `path`.
    pub fn temporary(path: &Path) -> Self {
        Self::new(Pending::Temporary(path.into()))
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let mut pending = lock(&PENDING);
        if let Some(index) = pending.iter().position(|entry| *entry == self.0) {
            pending.remove(index);
        }
    }
}

/// For a process that is about to end: removes all temporary files, and returns the outputs that
/// have not been written. Threads that would start or finish a file wait for ever from now on.
pub fn abandon_files() -> Vec<PathBuf> {
    let pending = lock(&PENDING);
    let mut outputs = Vec::new();
    for entry in pending.iter() {
        match entry {
            Pending::Output(path) => outputs.push(path.clone()),
            Pending::Temporary(path) => fs::remove_file(path)
                .or_else(|_| fs::remove_dir_all(path))
                .log_error("remove a temporary file"),
        }
    }
    std::mem::forget(pending);
    outputs
}

/// A temporary folder that a signal does not leave behind.
pub struct ScratchFolder {
    folder: TempDir,
    _listed: Unfinished,
}

impl ScratchFolder {
    pub fn new_in(parent: &Path) -> io::Result<Self> {
        let folder = tempfile::tempdir_in(parent)?;
        Ok(Self { _listed: Unfinished::temporary(folder.path()), folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

pub struct NewFile {
    pub file: File,
    path: PathBuf,
    /// Where the file system has no `O_TMPFILE`.
    temporary: Option<TempPath>,
    _listed: Vec<Unfinished>,
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

fn link(file: &File, name: &Path) -> io::Result<()> {
    let from = format!("{OWN_FILES}/{}", file.as_raw_fd());
    Ok(linkat(CWD, from, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

impl NewFile {
    /// For what holds a guest's memory.
    pub const PRIVATE: u32 = 0o600;
    /// The umask applies.
    pub const PUBLIC: u32 = 0o666;

    /// A file with these permissions that is to become `path`.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        let mut listed = vec![Unfinished::new(Pending::Output(path.into()))];
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(mode).custom_flags(libc::O_TMPFILE);
        let (file, temporary) = match options.open(folder_of(path)) {
            Ok(file) if Path::new(OWN_FILES).is_dir() => (file, None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(error),
            _ => {
                let mut builder = Builder::new();
                builder.prefix(PREFIX).permissions(Permissions::from_mode(mode));
                // The temporary file's name would only confuse the message.
                let named = builder.tempfile_in(folder_of(path)).map_err(|error| error.kind())?;
                let (file, temporary) = named.into_parts();
                listed.push(Unfinished::temporary(&temporary));
                (file, Some(temporary))
            }
        };
        Ok(Self { file, path: path.into(), temporary, _listed: listed })
    }

    /// Writes a whole file.
    pub fn write(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
        let mut new = Self::create(path, mode)?;
        new.file.write_all(bytes)?;
        new.commit()
    }

    /// Takes the place of any file of that name, in one step.
    pub fn commit(mut self) -> io::Result<()> {
        let _not_abandoned = lock(&PENDING);
        let temporary = match self.temporary.take() {
            Some(temporary) => temporary,
            None if link(&self.file, &self.path).is_ok() => return Ok(()),
            None => (Builder::new().prefix(PREFIX))
                .make_in(folder_of(&self.path), |name| link(&self.file, name))?
                .into_temp_path(),
        };
        temporary.persist(&self.path).map_err(|failure| failure.error)
    }
}
