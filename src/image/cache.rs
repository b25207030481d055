//! The content-addressed cache. `blobs/SHA256` holds contents, and `names/` says which blob
//! came out of which recipe. Entries appear by rename, so readers take no lock.

use crate::util::{LogError, NewFile, ScratchFolder};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::blob::{is_sha256, sha256};
use super::{Blob, ImageError};

#[derive(Debug, Clone)]
pub struct Cache {
    dir: PathBuf,
}

/// A blob's modification time is set from its length. Any write moves it, so one `stat` shows
/// whether the blob has to be hashed again.
pub(super) fn expected_mtime(length: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000 + length % 500_000_000)
}

impl Cache {
    /// `$GUESTSCOPE_CACHE`, or else `guestscope` in the XDG cache folder.
    pub fn open() -> Result<Self, ImageError> {
        let variable = |name| std::env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
        let dir = variable("GUESTSCOPE_CACHE").or_else(|| {
            let base = variable("XDG_CACHE_HOME").filter(|dir| dir.is_absolute());
            Some(base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("guestscope"))
        });
        Self::at(&dir.ok_or(ImageError::NoCache)?)
    }

    pub(super) fn at(dir: &Path) -> Result<Self, ImageError> {
        let cache = Self { dir: std::path::absolute(dir).map_err(ImageError::file("find", dir))? };
        // An image may hold private files. A folder that exists keeps its mode, and can be shared.
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&cache.dir);
        created.map_err(|cause| cache.error(cause))?;
        for part in ["blobs", "names", "images", "tmp"] {
            fs::create_dir_all(cache.dir.join(part)).map_err(|cause| cache.error(cause))?;
        }
        Ok(cache)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn error(&self, cause: io::Error) -> ImageError {
        ImageError::Cache { path: self.dir.clone(), cause }
    }

    pub(super) fn path_of(&self, blob: &Blob) -> PathBuf {
        self.dir.join("blobs").join(blob.sha256())
    }

    /// The blob with this hash. A damaged one counts as missing, and so is made again.
    pub(super) fn get(&self, digest: &str) -> Option<Blob> {
        let path = is_sha256(digest).then(|| self.dir.join("blobs").join(digest))?;
        let blob = Blob::open(&path).ok()?;
        let expected = expected_mtime(blob.len() as u64);
        if fs::metadata(&path).and_then(|metadata| metadata.modified()).ok()? != expected {
            if blob.sha256() != digest {
                return None;
            }
            // It was only copied. In a read-only cache it is hashed every time.
            File::open(&path)
                .and_then(|file| file.set_modified(expected))
                .log_error("mark a cached file as checked");
        }
        Some(blob.with_sha256(digest))
    }

    pub(super) fn put(&self, blob: &Blob) -> Result<(), ImageError> {
        self.write(&self.path_of(blob), blob)
    }

    pub(super) fn write(&self, path: &Path, bytes: &[u8]) -> Result<(), ImageError> {
        let attempt = || -> io::Result<()> {
            let mut new = NewFile::create(path, NewFile::PRIVATE)?;
            new.file.write_all(bytes)?;
            new.file.set_permissions(fs::Permissions::from_mode(0o644))?;
            // The time must not reach the disk before the contents.
            new.file.sync_data()?;
            new.file.set_modified(expected_mtime(bytes.len() as u64))?;
            new.commit()
        };
        attempt().map_err(|cause| self.error(cause))
    }

    /// The blob that `recipe` gave before, or else what `make` gives now. Of several processes
    /// that ask at once, one makes it and the others wait.
    pub(super) fn derive(
        &self,
        recipe: &str,
        make: impl FnOnce() -> Result<Blob, ImageError>,
    ) -> Result<Blob, ImageError> {
        let name = self.name_path(recipe);
        let known = || self.get(&fs::read_to_string(&name).ok()?);
        if let Some(blob) = known() {
            return Ok(blob);
        }
        let _lock = self.lock(recipe)?;
        if let Some(blob) = known() {
            return Ok(blob);
        }
        let blob = make()?;
        self.put(&blob)?;
        self.write(&name, blob.sha256().as_bytes())?;
        Ok(blob)
    }

    /// Makes the next [`Cache::derive`] of `recipe` start afresh.
    pub(super) fn forget(&self, recipe: &str) {
        fs::remove_file(self.name_path(recipe)).log_error("remove a name from the cache");
    }

    /// The hash of a large file, which is read only if it has changed since the last time.
    pub(super) fn sha256_of(&self, path: &Path) -> Result<String, ImageError> {
        let file = path.metadata().map_err(ImageError::file("read", path))?;
        let identity = (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        let digest = self.derive(&format!("hash of {identity:?}"), || {
            Ok(Blob::new(Blob::open(path)?.sha256().to_owned()))
        })?;
        Ok(String::from_utf8_lossy(&digest).into_owned())
    }

    /// Hashes every blob and removes the damaged ones. Returns the counts of intact and damaged.
    pub fn verify(&self) -> Result<(usize, usize), ImageError> {
        let mut intact = 0;
        let mut damaged = 0;
        for entry in fs::read_dir(self.dir.join("blobs")).map_err(|cause| self.error(cause))? {
            let entry = entry.map_err(|cause| self.error(cause))?;
            if Blob::open(&entry.path()).is_ok_and(|blob| entry.file_name() == blob.sha256()) {
                intact += 1;
            } else {
                fs::remove_file(entry.path()).map_err(|cause| self.error(cause))?;
                damaged += 1;
            }
        }
        Ok((intact, damaged))
    }

    fn name_path(&self, recipe: &str) -> PathBuf {
        self.dir.join("names").join(sha256(recipe.as_bytes()))
    }

    /// Held until the file is dropped, or the process dies.
    pub(super) fn lock(&self, name: &str) -> Result<File, ImageError> {
        let path = self.dir.join("tmp").join(sha256(name.as_bytes()) + ".lock");
        let file = File::create(path).map_err(|cause| self.error(cause))?;
        file.lock().map_err(|cause| self.error(cause))?;
        Ok(file)
    }

    pub(super) fn scratch(&self) -> Result<ScratchFolder, ImageError> {
        ScratchFolder::new_in(&self.dir.join("tmp")).map_err(|cause| self.error(cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicUsize, Ordering};

    #[test]
    fn an_entry_is_made_once_and_again_only_if_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path()).unwrap();
        let made = AtomicUsize::new(0);
        let make = || {
            made.fetch_add(1, Ordering::Relaxed);
            Ok(Blob::new(b"abc"))
        };
        let get = || assert_eq!(*cache.derive("recipe", make).unwrap(), *b"abc");
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(get);
            }
        });
        assert_eq!(made.load(Ordering::Relaxed), 1);

        // The SHA-256 of "abc", from FIPS 180-2.
        let path = folder
            .path()
            .join("blobs/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
        for (contents, times_made) in [("abc", 1), ("abd", 2), ("", 3)] {
            fs::write(&path, contents).unwrap();
            get();
            assert_eq!(made.load(Ordering::Relaxed), times_made, "{contents:?}");
        }
    }
}
