//! Keeps an output from destroying an input, another output, or a file of another kind.
//! Whoever opens a file of the user's notes it here, and whoever writes one asks first.
//! Files are compared by device and inode, so links and spellings do not matter.

use super::{FileKind, lock};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

type FileId = (u64, u64);

/// Why a file is read. Of several reasons, the last in this list counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// It lies in a folder that is copied, where an earlier run may have left its output.
    InFolder,
    /// A disk or a lock, which the command may be asked to update.
    Updatable,
    Named,
}

#[derive(Default)]
struct Files {
    inputs: HashMap<FileId, BTreeSet<(Role, PathBuf)>>,
    copied_folders: HashSet<PathBuf>,
    /// Each with its flag.
    outputs: Vec<(&'static str, PathBuf)>,
}

/// A program that uses the library may well read a trace and then record over it, so only the
/// command, which does one job, keeps this list.
static FILES: Mutex<Option<Files>> = Mutex::new(None);

/// Each message follows the output's name.
#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    #[error("it is one of the inputs ({})", .0.display())]
    Input(PathBuf),
    #[error("it is the output of {0}")]
    Output(&'static str),
    #[error("it exists and is {}", .0.name())]
    OtherKind(FileKind),
    #[error("it exists and is not {}", .0.name())]
    NotOfKind(FileKind),
}

impl From<Conflict> for io::Error {
    fn from(conflict: Conflict) -> Self {
        Self::other(conflict)
    }
}

/// Writing to a pipe or a terminal destroys nothing, so those have none.
fn id_of(path: &Path) -> Option<FileId> {
    let file = path.metadata().ok()?;
    let holds_data = file.is_file() || file.is_dir() || file.file_type().is_block_device();
    holds_data.then(|| (file.dev(), file.ino()))
}

/// Where a file that does not exist yet would be made.
fn future_place(path: &Path) -> Option<PathBuf> {
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let folder = path.parent()?;
        match path.read_link() {
            Ok(target) => path = folder.join(target),
            Err(_) => return Some(folder.canonicalize().ok()?.join(path.file_name()?)),
        }
    }
    None
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let place = |path: &Path| match path.exists() {
        true => id_of(path).map(Ok),
        false => future_place(path).map(Err),
    };
    place(one).is_some_and(|one| Some(one) == place(other))
}

pub fn start_noting_files() {
    lock(&FILES).get_or_insert_default();
}

fn note(path: &Path, mut role: Role) {
    if let Some(files) = &mut *lock(&FILES)
        && let Some(id) = id_of(path)
    {
        if path.ancestors().skip(1).any(|folder| files.copied_folders.contains(folder)) {
            role = Role::InFolder;
        }
        files.inputs.entry(id).or_default().insert((role, path.into()));
    }
}

pub fn note_input(path: &Path) {
    note(path, Role::Named);
}

/// For a file that [`check_update`] is to let pass.
pub fn note_updatable_input(path: &Path) {
    note(path, Role::Updatable);
}

/// Comes before the files in the folder are noted.
pub fn note_copied_folder(path: &Path) {
    note_input(path);
    if let Some(files) = &mut *lock(&FILES) {
        files.copied_folders.insert(path.into());
    }
}

/// Refuses a file that another flag has named already.
pub fn note_output(flag: &'static str, path: &Path) -> Result<(), Conflict> {
    check_other_outputs(path)?;
    if let Some(files) = &mut *lock(&FILES) {
        files.outputs.push((flag, path.into()));
    }
    Ok(())
}

fn check_other_outputs(path: &Path) -> Result<(), Conflict> {
    let files = lock(&FILES);
    let mut outputs = files.iter().flat_map(|files| &files.outputs);
    match outputs.find(|(_, output)| is_same_file(output, path)) {
        Some((flag, _)) => Err(Conflict::Output(flag)),
        None => Ok(()),
    }
}

/// Why the file at `path` is read, and by which name.
fn input_at(path: &Path) -> Option<(Role, PathBuf)> {
    let id = id_of(path)?;
    let files = lock(&FILES);
    let names = files.as_ref()?.inputs.get(&id)?;
    // The inode of a file that has been removed may belong to a new one by now.
    names.iter().rev().find(|(_, name)| id_of(name) == Some(id)).cloned()
}

/// Refuses an input whose role is `least` or a later one.
fn check_inputs(path: &Path, least: Role) -> Result<(), Conflict> {
    match input_at(path) {
        Some((role, name)) if role >= least => Err(Conflict::Input(name)),
        _ => Ok(()),
    }
}

/// Whether a new file of this `kind` may take the place of what is at `path`.
pub fn check_output(path: &Path, kind: FileKind) -> Result<(), Conflict> {
    let old = FileKind::of(path);
    let is_earlier_output = old.is_none_or(|old| old == kind && old != FileKind::Unknown);
    check_inputs(path, if is_earlier_output { Role::Updatable } else { Role::InFolder })?;
    match old {
        Some(old) if kind.may_replace(old) => Ok(()),
        Some(FileKind::Unknown | FileKind::Log) => Err(Conflict::NotOfKind(kind)),
        Some(old) => Err(Conflict::OtherKind(old)),
        None => Ok(()),
    }
}

/// The same for a file of any kind in an output `folder`. If that was only copied along with a
/// folder above it, what it holds is taken to be an earlier run's output.
pub fn check_output_in(folder: &Path, path: &Path) -> Result<(), Conflict> {
    check_other_outputs(path)?;
    let was_copied_along = input_at(folder).is_some_and(|(role, _)| role == Role::InFolder);
    check_inputs(path, if was_copied_along { Role::Updatable } else { Role::InFolder })
}

/// Whether a disk or a lock may be changed, which it may unless it is also read as something else.
pub fn check_update(path: &Path) -> Result<(), Conflict> {
    check_inputs(path, Role::Named)
}
