//! The cache's saved guests, in `warm/`. Each is one sparse file: the RAM, so that it can be mapped,
//! then the state of all else, then a trailer with the RAM's size and the checksums of both.

use super::blob::{is_sha256, sha256};
use super::cache::expected_mtime;
use super::{Cache, ImageError};
use crate::util::{LogError, NewFile};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::SystemTime;

/// Of disk space, for all snapshots together. One takes 100 to 400 MB.
const MAX_BYTES: u64 = 4 << 30;
const MAX_STATE: u64 = 256 << 20;
const PAGE: usize = 4096;
const CHUNK: usize = 1 << 20;
const TRAILER: usize = 16;

/// The place in the cache for the guests of one recipe.
pub struct SnapshotEntry {
    cache: Cache,
    path: PathBuf,
}

/// A saved guest. It stays usable if it is removed from the cache.
pub struct Snapshot {
    /// Starts with the RAM.
    pub file: File,
    pub state: Vec<u8>,
    ram_bytes: u64,
    ram_checksum: u32,
}

/// A snapshot that is being written. Its RAM comes in the order of its addresses.
pub struct SnapshotWriter {
    file: File,
    checksum: crc32fast::Hasher,
}

impl SnapshotEntry {
    /// `recipe` names all that shapes the saved guest, but for this executable, which is added here.
    pub fn new(recipe: &str) -> Result<Self, ImageError> {
        let cache = Cache::open()?;
        let executable = cache.sha256_of("/proc/self/exe".as_ref())?;
        Self::in_cache(cache, &format!("{executable} {recipe}"))
    }

    fn in_cache(cache: Cache, recipe: &str) -> Result<Self, ImageError> {
        fs::create_dir_all(folder(&cache)).map_err(|cause| cache.error(cause))?;
        Ok(Self { path: folder(&cache).join(sha256(recipe.as_bytes())), cache })
    }

    /// Fails with [`io::ErrorKind::NotFound`] if there is none.
    pub fn open(&self) -> io::Result<Snapshot> {
        let snapshot = Snapshot::read(File::open(&self.path)?)?;
        let metadata = snapshot.file.metadata()?;
        let expected = expected_mtime(metadata.len());
        if metadata.modified()? != expected {
            snapshot.check_ram()?;
        }
        // The time of access says which snapshots are in use.
        let times = FileTimes::new().set_accessed(SystemTime::now()).set_modified(expected);
        snapshot.file.set_times(times).log_error("mark a snapshot as used");
        Ok(snapshot)
    }

    pub fn remove(&self) {
        fs::remove_file(&self.path).log_error("remove a snapshot");
    }

    /// The snapshot, once `write` has made it. Of several processes that ask at once, one makes
    /// it and the others wait.
    pub fn make<E: From<ImageError>>(
        &self,
        write: impl FnOnce(SnapshotWriter) -> Result<(), E>,
    ) -> Result<Snapshot, E> {
        let failed = |cause| self.cache.error(cause);
        let _lock = self.cache.lock(&self.path.to_string_lossy())?;
        if let Ok(made_meanwhile) = self.open() {
            return Ok(made_meanwhile);
        }
        let new = NewFile::create(&self.path, NewFile::PRIVATE).map_err(failed)?;
        let file = new.file.try_clone().map_err(failed)?;
        write(SnapshotWriter { file, checksum: crc32fast::Hasher::new() })?;
        let snapshot = new.file.try_clone().and_then(Snapshot::read).map_err(failed)?;
        new.commit().map_err(failed)?;
        self.remove_others_beyond(MAX_BYTES).log_error("remove old snapshots");
        Ok(snapshot)
    }

    /// Those that have gone unused for longest go first.
    fn remove_others_beyond(&self, max_bytes: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder(&self.cache))?.flatten() {
            // Another process may be making room too.
            let Ok(metadata) = entry.metadata() else { continue };
            files.push((metadata.accessed()?, metadata.blocks() * 512, entry.path()));
        }
        files.sort();
        let mut total: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, path) in files {
            if total > max_bytes && path != self.path {
                fs::remove_file(path).log_error("remove an old snapshot");
                total -= bytes;
            }
        }
        Ok(())
    }
}

fn folder(cache: &Cache) -> PathBuf {
    cache.dir().join("warm")
}

/// Reads every snapshot and removes the damaged ones. Returns the counts of intact and damaged.
pub fn verify_snapshots(cache: &Cache) -> Result<(usize, usize), ImageError> {
    let mut intact = 0;
    let mut damaged = 0;
    for entry in fs::read_dir(folder(cache)).into_iter().flatten().flatten() {
        if !is_sha256(&entry.file_name().to_string_lossy()) {
            continue;
        }
        match File::open(entry.path())
            .and_then(Snapshot::read)
            .and_then(|snapshot| snapshot.check_ram())
        {
            Ok(()) => intact += 1,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(_) => {
                fs::remove_file(entry.path()).map_err(|cause| cache.error(cause))?;
                damaged += 1;
            }
        }
    }
    Ok((intact, damaged))
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is damaged")
}

impl Snapshot {
    /// Checks all but the RAM.
    fn read(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let trailer_start = length.checked_sub(TRAILER as u64).ok_or_else(damaged)?;
        let mut trailer = [0; TRAILER];
        file.read_exact_at(&mut trailer, trailer_start)?;
        let [size @ .., a, b, c, d, e, f, g, h] = trailer;
        let ram_bytes = u64::from_le_bytes(size);
        let state_bytes = trailer_start.checked_sub(ram_bytes).filter(|bytes| *bytes <= MAX_STATE);
        let mut state = vec![0; state_bytes.ok_or_else(damaged)? as usize];
        file.read_exact_at(&mut state, ram_bytes)?;
        if crc32fast::hash(&state).to_le_bytes() != [e, f, g, h] {
            return Err(damaged());
        }
        Ok(Self { file, state, ram_bytes, ram_checksum: u32::from_le_bytes([a, b, c, d]) })
    }

    fn check_ram(&self) -> io::Result<()> {
        let mut checksum = crc32fast::Hasher::new();
        each_chunk(&self.file, self.ram_bytes, |offset, bytes| {
            add_pages(&mut checksum, offset, bytes);
            Ok(())
        })?;
        if checksum.finalize() == self.ram_checksum { Ok(()) } else { Err(damaged()) }
    }
}

impl SnapshotWriter {
    /// `bytes` are whole pages. Those that are all zeros take no space.
    pub fn write_ram(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        for run in add_pages(&mut self.checksum, offset, bytes) {
            self.file.write_all_at(&bytes[run.clone()], offset + run.start as u64)?;
        }
        Ok(())
    }

    /// Takes all the RAM from a sparse file.
    pub fn copy_ram(&mut self, ram: &File, ram_bytes: u64) -> io::Result<()> {
        each_chunk(ram, ram_bytes, |offset, bytes| self.write_ram(offset, bytes))
    }

    pub fn finish(self, ram_bytes: u64, state: &[u8]) -> io::Result<()> {
        let checksums = [self.checksum.finalize(), crc32fast::hash(state)].map(u32::to_le_bytes);
        let end = [state, &ram_bytes.to_le_bytes(), checksums.as_flattened()].concat();
        self.file.write_all_at(&end, ram_bytes)?;
        // The time must not reach the disk before the contents.
        self.file.sync_data()?;
        self.file.set_modified(expected_mtime(ram_bytes + end.len() as u64))
    }
}

/// Adds the pages that are not all zeros to `checksum`, with their places. Returns their runs in `bytes`.
fn add_pages(
    checksum: &mut crc32fast::Hasher,
    offset: u64,
    bytes: &[u8],
) -> Vec<std::ops::Range<usize>> {
    let mut runs: Vec<std::ops::Range<usize>> = Vec::new();
    for (start, page) in (0..).step_by(PAGE).zip(bytes.chunks(PAGE)) {
        if page == [0; PAGE] {
            continue;
        }
        checksum.update(&(offset + start as u64).to_le_bytes());
        checksum.update(page);
        match runs.last_mut() {
            Some(run) if run.end == start => run.end += page.len(),
            _ => runs.push(start..start + page.len()),
        }
    }
    runs
}

/// Shows `visit` the first `length` bytes of `file`, but for its larger holes.
fn each_chunk(
    file: &File,
    length: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    let mut offset = 0;
    loop {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data < length => data - data % PAGE as u64,
            Ok(_) | Err(Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let chunk = &mut buffer[..(length - offset).min(CHUNK as u64) as usize];
        file.read_exact_at(chunk, offset)?;
        visit(offset, chunk)?;
        offset += chunk.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::path::Path;
    use std::sync::atomic::{AtomicUsize, Ordering};

    const RAM: u64 = 4 << 20;

    fn entry(folder: &Path, recipe: &str) -> SnapshotEntry {
        SnapshotEntry::in_cache(Cache::at(folder).unwrap(), recipe).unwrap()
    }

    /// 64 KiB of sevens at 2 MiB.
    fn write(mut writer: SnapshotWriter) -> Result<(), ImageError> {
        writer.write_ram(0, &[0; 2 * PAGE]).unwrap();
        writer.write_ram(2 << 20, &[7; 1 << 16]).unwrap();
        writer.finish(RAM, b"state").unwrap();
        Ok(())
    }

    #[test]
    fn a_snapshot_is_made_once_for_all_who_ask_at_the_same_time() {
        let folder = tempfile::tempdir().unwrap();
        let made = AtomicUsize::new(0);
        let get = || {
            let count = |()| _ = made.fetch_add(1, Ordering::Relaxed);
            let snapshot = entry(folder.path(), "a").make(|writer| write(writer).map(count));
            assert_eq!(snapshot.unwrap().state, b"state");
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(get);
            }
        });
        assert_eq!(made.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn damage_in_any_part_is_found_and_a_plain_copy_is_not_damage() {
        let folder = tempfile::tempdir().unwrap();
        let entry = entry(folder.path(), "a");
        entry.make(write).unwrap();
        let whole = fs::read(&entry.path).unwrap();
        for at in [0, 2 << 20, RAM as usize].into_iter().chain(whole.len() - TRAILER..whole.len()) {
            let mut bytes = whole.clone();
            bytes[at] ^= 1;
            fs::write(&entry.path, bytes).unwrap();
            assert!(entry.open().is_err(), "{at}");
        }
        for length in [0, 5, whole.len() - 1] {
            fs::write(&entry.path, &whole[..length]).unwrap();
            assert!(entry.open().is_err(), "{length}");
        }
        assert_eq!(verify_snapshots(&entry.cache).unwrap(), (0, 1));
        assert!(!entry.path.exists());
        fs::write(&entry.path, whole).unwrap();
        assert!(entry.open().is_ok());
        assert_eq!(verify_snapshots(&entry.cache).unwrap(), (1, 0));
    }

    #[test]
    fn the_snapshot_that_has_gone_unused_for_longest_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let entries = ["a", "b", "c"].map(|recipe| entry(folder.path(), recipe));
        for entry in &entries {
            entry.make(write).unwrap();
        }
        let times = FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH);
        for entry in &entries {
            File::open(&entry.path).unwrap().set_times(times).unwrap();
        }
        entries[0].open().unwrap();
        let each = entries[0].path.metadata().unwrap().blocks() * 512;
        entries[2].remove_others_beyond(2 * each + each / 2).unwrap();
        assert_eq!(entries.map(|entry| entry.path.exists()), [true, false, true]);
    }
}
