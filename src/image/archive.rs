//! An initramfs in the `newc` cpio format. Its bytes depend on names, modes and contents alone:
//! entries are sorted, owned by root and dated 1970. Only what flags bring in keeps its time.
//! Names are as [`path_text`] has them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::guest_path::normal;
use super::{Blob, ImageError, libraries};
use crate::util::{overwrite::note_input, path_text};

const FOLDER: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;
const CHARACTER_DEVICE: u32 = 0o020_000;
const KIND: u32 = 0o170_000;
/// An initramfs has to fit below 4 GiB, beside the kernel.
const LIMIT: u64 = 2 << 30;
/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// An entry's name follows its header.
const HEADER_BYTES: usize = 110;

#[derive(Clone)]
struct Entry {
    mode: u32,
    data: Blob,
    device: (u32, u32),
}

#[derive(Clone)]
pub struct Archive {
    entries: BTreeMap<String, Entry>,
    /// The host's files that went in, by their path in the guest.
    pub(super) inputs: BTreeMap<String, Blob>,
    input_bytes: u64,
    /// Whether the host's files that are added from now on keep their modification times.
    pub(super) keeps_times: bool,
    /// Seconds since 1970, by entry.
    times: BTreeMap<String, u32>,
}

impl Archive {
    /// Holds `/dev/console`, which the kernel opens for init, and `/dev/null`.
    pub fn new() -> Self {
        let mut archive = Self {
            entries: BTreeMap::new(),
            inputs: BTreeMap::new(),
            input_bytes: 0,
            keeps_times: false,
            times: BTreeMap::new(),
        };
        for (path, mode, device) in [("dev/console", 0o600, (5, 1)), ("dev/null", 0o666, (1, 3))] {
            archive
                .insert(path, Entry { mode: CHARACTER_DEVICE | mode, data: Blob::new([]), device });
        }
        archive
    }

    /// A later entry replaces an earlier one, and whatever is in the way of its folders.
    fn insert(&mut self, path: &str, entry: Entry) {
        let path = normal(path);
        for (end, _) in path.match_indices('/') {
            if !self.is_dir(&path[..end]) {
                let folder = Entry { mode: FOLDER | 0o755, data: Blob::new([]), device: (0, 0) };
                self.entries.insert(path[..end].to_owned(), folder);
            }
        }
        if entry.mode & KIND != FOLDER && self.is_dir(&path) {
            let inside = format!("{path}/");
            self.entries.retain(|path, _| !path.starts_with(&inside));
        }
        if !path.is_empty() {
            self.times.remove(&path);
            self.entries.insert(path, entry);
        }
    }

    pub(super) fn is_dir(&self, path: &str) -> bool {
        let path = normal(path);
        path.is_empty() || self.entries.get(&path).is_some_and(|entry| entry.mode & KIND == FOLDER)
    }

    pub(super) fn contains(&self, path: &str) -> bool {
        self.entries.contains_key(&normal(path))
    }

    /// Whether a file can go to `path` without replacing anything.
    pub(super) fn has_room_for(&self, path: &str) -> bool {
        let path = normal(path);
        let mut folders = path.match_indices('/').map(|(end, _)| &path[..end]);
        !self.contains(&path) && folders.all(|folder| self.is_dir(folder) || !self.contains(folder))
    }

    /// The names of what lies directly in `folder`.
    pub(super) fn names_in(&self, folder: &str) -> Vec<&str> {
        let inside = format!("{}/", normal(folder));
        let below = self.entries.range(inside.clone()..);
        let below = below.map_while(|(path, _)| path.strip_prefix(inside.as_str()));
        below.filter(|name| !name.contains('/')).collect()
    }

    /// The contents of the file at `path`, or of the one that a link there leads to.
    pub(super) fn contents(&self, path: &str) -> Option<&[u8]> {
        let mut path = normal(path);
        for _ in 0..MAX_LINKS {
            let entry = self.entries.get(&path)?;
            if entry.mode & KIND != SYMLINK {
                return Some(&entry.data);
            }
            let target = path_text::encode(OsStr::from_bytes(&entry.data));
            path = match target.starts_with('/') {
                true => normal(&target),
                false => normal(&format!("{path}/../{target}")),
            };
        }
        None
    }

    /// Gives the entry at `path` the modification time of the host's file, if times are kept.
    pub(super) fn keep_time(&mut self, path: &str, host: &fs::Metadata) {
        if self.keeps_times {
            self.times.insert(normal(path), host.mtime().clamp(0, u32::MAX.into()) as u32);
        }
    }

    pub fn add_file(&mut self, path: &str, mode: u32, bytes: Vec<u8>) {
        self.add_blob(path, mode, Blob::new(bytes));
    }

    pub(super) fn add_blob(&mut self, path: &str, mode: u32, data: Blob) {
        self.insert(path, Entry { mode: FILE | mode & 0o7777, data, device: (0, 0) });
    }

    pub fn add_dir(&mut self, path: &str) {
        let mode = if normal(path) == "tmp" { 0o1777 } else { 0o755 };
        self.insert(path, Entry { mode: FOLDER | mode, data: Blob::new([]), device: (0, 0) });
    }

    pub fn add_symlink(&mut self, path: &str, target: &str) {
        let data = Blob::new(path_text::bytes(target));
        self.insert(path, Entry { mode: SYMLINK | 0o777, data, device: (0, 0) });
    }

    /// Adds an ELF program with its interpreter and shared libraries. Nothing is run.
    pub fn add_program(&mut self, host_path: &Path, guest_path: &str) -> Result<(), ImageError> {
        for (host, guest) in libraries::needed_by(host_path, guest_path)? {
            self.add_host_file(&host, &guest, Some(0o755))?;
        }
        self.add_host_file(host_path, guest_path, Some(0o755))
    }

    /// Without a `mode`, only whether the owner may execute the file carries over, as in git:
    /// the other bits depend on the umask.
    pub(super) fn add_host_file(
        &mut self,
        host: &Path,
        guest: &str,
        mode: Option<u32>,
    ) -> Result<(), ImageError> {
        let metadata = fs::metadata(host).map_err(ImageError::file("read", host))?;
        note_input(host);
        let too_large = || ImageError::TooLarge { path: host.to_owned() };
        (metadata.len() <= LIMIT).then_some(()).ok_or_else(too_large)?;
        // Small files are read, since a process may have only so many mappings.
        let data = match metadata.is_file() && metadata.len() < 1 << 16 {
            true => Blob::new(fs::read(host).map_err(ImageError::file("read", host))?),
            false => Blob::open(host)?,
        };
        let replaced = self.inputs.insert(format!("/{}", normal(guest)), data.clone());
        self.input_bytes += data.len() as u64;
        self.input_bytes -= replaced.map_or(0, |old| old.len() as u64);
        (self.input_bytes <= LIMIT).then_some(()).ok_or_else(too_large)?;
        let executable = metadata.permissions().mode() & 0o100 != 0;
        self.add_blob(guest, mode.unwrap_or(if executable { 0o755 } else { 0o644 }), data);
        self.keep_time(guest, &metadata);
        Ok(())
    }

    /// The names, modes and link targets of all that is in the folder at `path`.
    pub(super) fn listing(&self, path: &str) -> String {
        let inside = format!("{}/", normal(path));
        let entries = self.entries.iter().filter(|(path, _)| path.starts_with(&inside));
        let line = |(path, entry): (&String, &Entry)| {
            let target = if entry.mode & KIND == SYMLINK { &entry.data[..] } else { &[] };
            format!("{:o} {path:?} {}\n", entry.mode, target.escape_ascii())
        };
        entries.map(line).collect()
    }

    /// What has to be unpacked over `earlier` to give this archive, with all folders.
    /// None if something would have to be removed.
    pub(super) fn added_to(&self, earlier: &Self) -> Option<Self> {
        if !earlier.entries.keys().all(|path| self.entries.contains_key(path)) {
            return None;
        }
        let is_there = |path: &String, entry: &Entry| {
            let same = |old: &Entry| old.mode == entry.mode && *old.data == *entry.data;
            earlier.entries.get(path).is_some_and(same)
                && earlier.times.get(path) == self.times.get(path)
        };
        let mut added = self.clone();
        added.entries.retain(|path, entry| entry.mode & KIND == FOLDER || !is_there(path, entry));
        Some(added)
    }

    pub(super) fn folders(&self) -> Self {
        let mut folders = self.clone();
        folders.entries.retain(|_, entry| entry.mode & KIND == FOLDER);
        folders
    }

    pub fn finish(self) -> Vec<u8> {
        let size: usize =
            self.entries.iter().map(|(path, e)| 120 + path.len() + e.data.len()).sum();
        let mut out = Vec::with_capacity(size + 128);
        let trailer = Entry { mode: 0, data: Blob::new([]), device: (0, 0) };
        let entries = self.entries.iter().map(|(path, entry)| (path.as_str(), entry));
        for (inode, (path, entry)) in (1..).zip(entries.chain([("TRAILER!!!", &trailer)])) {
            let time = self.times.get(path).copied().unwrap_or(0);
            write_entry(&mut out, inode, path, entry, time)
                .expect("writing to memory cannot fail, and a file is within LIMIT");
        }
        out
    }
}

fn write_entry(
    out: &mut Vec<u8>,
    inode: u32,
    path: &str,
    entry: &Entry,
    time: u32,
) -> io::Result<()> {
    let (major, minor) = entry.device;
    // The crate takes only UTF-8, so the name goes in afterwards.
    let name = path_text::bytes(path);
    let name_at = out.len() + HEADER_BYTES;
    let header = cpio::NewcBuilder::new(&" ".repeat(name.len()));
    let header = header.ino(inode).mode(entry.mode).mtime(time).rdev_major(major).rdev_minor(minor);
    let mut writer = header.write(&mut *out, entry.data.len() as u32);
    writer.write_all(&entry.data)?;
    writer.finish()?;
    out[name_at..][..name.len()].copy_from_slice(&name);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Locks hold the hashes of archives, so not a byte may change.
    #[test]
    fn an_archive_has_the_bytes_that_were_released() {
        let mut archive = Archive::new();
        archive.add_file("/etc/motd", 0o644, b"hello".into());
        archive.add_symlink("/link", "etc/motd");
        let entry = |inode: u32, mode: u32, size: u32, device: [u32; 2], name: &str, rest: &str| {
            let name_size = name.len() as u32 + 1;
            let fields = [inode, mode, 0, 0, 1, 0, size, 0, 0, device[0], device[1], name_size, 0];
            format!("070701{}{name}\0{rest}", fields.map(|field| format!("{field:08x}")).concat())
        };
        let expected = [
            entry(1, 0o040_755, 0, [0, 0], "dev", "\0\0"),
            entry(2, 0o020_600, 0, [5, 1], "dev/console", "\0\0"),
            entry(3, 0o020_666, 0, [1, 3], "dev/null", "\0"),
            entry(4, 0o040_755, 0, [0, 0], "etc", "\0\0"),
            entry(5, 0o100_644, 5, [0, 0], "etc/motd", "\0hello\0\0\0"),
            entry(6, 0o120_777, 8, [0, 0], "link", "\0etc/motd"),
            entry(7, 0, 0, [0, 0], "TRAILER!!!", "\0\0\0"),
        ];
        assert_eq!(String::from_utf8(archive.finish()).unwrap(), expected.concat());
    }
}
