//! Brings the host's programs, scripts and files into an initramfs.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use super::error::ProgramError;
use super::guest_path::{checked_path, in_guest};
use super::{Archive, Blob, ImageError, libraries};
use crate::util::overwrite::note_copied_folder;
use crate::util::path_text::{decode, encode};

/// Linux follows no more `#!` lines than this.
const MAX_SCRIPT_DEPTH: u32 = 4;

/// Looks a name up in the host's `PATH`, as a shell would.
pub fn on_path(name: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    std::env::split_paths(&path).map(|folder| folder.join(name)).find(runs)
}

/// Where a host path goes if the user names no place. It keeps its spelling, so that the same
/// path works on both sides; one that leads out of the current folder becomes absolute.
pub fn default_place(host: &Path) -> Result<String, ImageError> {
    if host.components().any(|part| part == Component::ParentDir) {
        let absolute = std::path::absolute(host).map_err(ImageError::file("find", host))?;
        return Ok(in_guest(&encode(absolute)));
    }
    Ok(in_guest(&encode(host)))
}

/// Adds an ELF program with its libraries, or a script with its interpreter.
pub fn add_runnable(archive: &mut Archive, host: &Path, guest: &str) -> Result<(), ImageError> {
    add_at_depth(archive, host, guest, 0)
}

fn add_at_depth(
    archive: &mut Archive,
    host: &Path,
    guest: &str,
    depth: u32,
) -> Result<(), ImageError> {
    let refuse = |cause| ImageError::Program { path: host.to_owned(), cause };
    if !fs::metadata(host).map_err(ImageError::file("read", host))?.is_file() {
        return Err(refuse(ProgramError::NotFile));
    }
    let bytes = Blob::open(host)?;
    if bytes.starts_with(b"\x7fELF") {
        return archive.add_program(host, guest);
    }
    let Some(script) = bytes.strip_prefix(b"#!") else {
        return Err(refuse(match bytes.starts_with(b"\xef\xbb\xbf#!") {
            true => ProgramError::ByteOrderMark,
            false => ProgramError::UnknownFormat,
        }));
    };
    let line =
        script[..script.len().min(254)].split(|byte| *byte == b'\n').next().unwrap_or_default();
    if line.ends_with(b"\r") {
        return Err(refuse(ProgramError::Crlf));
    }
    if depth == MAX_SCRIPT_DEPTH {
        return Err(refuse(ProgramError::TooManyScripts));
    }
    let line = encode(OsStr::from_bytes(line));
    let mut words = line.split_ascii_whitespace();
    let interpreter = words.next().ok_or_else(|| refuse(ProgramError::NoInterpreter))?;
    let missing = |name: &str| refuse(ProgramError::MissingInterpreter(name.to_owned()));
    if decode(interpreter).exists() {
        add_at_depth(archive, &decode(interpreter), &in_guest(interpreter), depth + 1)?;
    } else if !archive.contains(interpreter) {
        return Err(missing(interpreter));
    }
    if interpreter.ends_with("/env")
        && let Some(name) = words.find(|word| !word.starts_with('-') && !word.contains('='))
    {
        let place = if name.contains('/') { in_guest(name) } else { format!("/usr/bin/{name}") };
        match on_path(&decode(name)) {
            Some(found) => add_at_depth(archive, &found, &place, depth + 1)?,
            None if archive.contains(&format!("/bin/{name}")) => {}
            None => return Err(missing(name)),
        }
    }
    archive.add_host_file(host, guest, Some(0o755))
}

/// Copies a file, or a folder with all that is in it. Links inside a folder stay links.
pub fn copy(
    archive: &mut Archive,
    host: &Path,
    guest: &str,
    mode: Option<u32>,
) -> Result<(), ImageError> {
    if !host.is_dir() {
        return archive.add_host_file(host, guest, mode);
    }
    note_copied_folder(host);
    archive.add_dir(guest);
    archive.keep_time(guest, &fs::metadata(host).map_err(ImageError::file("read", host))?);
    for entry in fs::read_dir(host).map_err(ImageError::file("list", host))? {
        let entry = entry.map_err(ImageError::file("list", host))?;
        let path = entry.path();
        let place = format!("{guest}/{}", encode(entry.file_name()));
        let kind = entry.file_type().map_err(ImageError::file("read", &path))?;
        if kind.is_symlink() {
            let target = fs::read_link(&path).map_err(ImageError::file("read", &path))?;
            archive.add_symlink(&place, &encode(target));
            archive.keep_time(&place, &entry.metadata().map_err(ImageError::file("read", &path))?);
        } else if kind.is_dir() || kind.is_file() {
            copy(archive, &path, &place, mode)?;
        }
    }
    Ok(())
}

/// Carries out each `--copy HOST[:GUEST]`, and returns the places in the guest. A program brings its
/// libraries, where they are found. With `all_libraries`, so does each ELF file in what is copied.
pub fn copy_arguments(
    archive: &mut Archive,
    arguments: &[String],
    all_libraries: bool,
) -> Result<Vec<String>, ImageError> {
    // A manifest's own files, which have to be reproducible, are in by now.
    archive.keeps_times = true;
    let mut copied = Vec::new();
    for argument in arguments {
        copied.push(copy_argument(archive, argument)?);
    }
    for (host, guest) in copied.iter().filter(|_| all_libraries) {
        add_libraries(archive, host, guest)?;
    }
    Ok(copied.into_iter().map(|(_, guest)| guest).collect())
}

/// Adds the libraries that the ELF files at or below `guest` need. Nothing is replaced.
fn add_libraries(archive: &mut Archive, host: &Path, guest: &str) -> Result<(), ImageError> {
    let mut files = Vec::new();
    for (place, contents) in &archive.inputs {
        if let Ok(inside) = Path::new(place).strip_prefix(guest)
            && contents.starts_with(b"\x7fELF")
        {
            let file = if inside.as_os_str().is_empty() {
                host.into()
            } else {
                host.join(decode(&inside.to_string_lossy()))
            };
            files.push((file, place.clone(), contents.clone()));
        }
    }
    // Other copies may have put files there too.
    files.retain(|(file, ..): &(PathBuf, _, _)| file.is_file());
    // A tree with a loader of its own is another system, whose libraries do not mix with the host's.
    if files.iter().any(|(file, ..)| libraries::is_loader(file)) {
        return Ok(());
    }
    for (file, place, contents) in files {
        for (host, guest) in libraries::found_for(&file, &place, &contents) {
            if archive.has_room_for(&guest) {
                archive.add_host_file(&host, &guest, Some(0o755))?;
            }
        }
    }
    Ok(())
}

/// Returns the place on the host, and that in the guest.
fn copy_argument(archive: &mut Archive, argument: &str) -> Result<(PathBuf, String), ImageError> {
    let (host, place) = match argument.rsplit_once(':') {
        Some((host, place)) if !decode(argument).exists() => (decode(host), Some(place)),
        _ => (decode(argument), None),
    };
    let host = host.as_path();
    let guest = match place {
        Some(place) => {
            let guest = checked_path(place)?;
            let into_folder = place.ends_with('/') || (archive.is_dir(&guest) && !host.is_dir());
            match host.file_name().filter(|_| into_folder) {
                Some(name) => format!("{guest}/{}", encode(name)),
                None => guest,
            }
        }
        None => in_guest(&encode(host)),
    };
    let executable = fs::metadata(host).is_ok_and(|file| file.permissions().mode() & 0o100 != 0);
    if !executable || add_runnable(archive, host, &guest).is_err() {
        copy(archive, host, &guest, None)?;
    }
    Ok((host.into(), guest))
}
