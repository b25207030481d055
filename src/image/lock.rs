//! The lock file beside a manifest: the exact packages, and the hash of every other input.

use crate::util::{NewFile, overwrite};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pin::Pin;
use super::{ImageError, Manifest, manifest};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lock {
    pub version: u32,
    /// The image's hash.
    pub image: String,
    /// The hash of our init. It changes with guestscope, so only `image verify` minds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<String>,
    /// By the name that the manifest uses.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub packages: BTreeMap<String, Pin>,
    pub inputs: BTreeMap<String, String>,
}

pub fn path_for(manifest: &Manifest) -> PathBuf {
    manifest.path.with_extension("lock")
}

pub fn mismatch(manifest: &Manifest, difference: String) -> ImageError {
    ImageError::Lock { lock: path_for(manifest), manifest: manifest.path.clone(), difference }
}

impl Lock {
    pub fn read(path: &Path) -> Result<Option<Self>, ImageError> {
        if !path.exists() {
            return Ok(None);
        }
        overwrite::note_updatable_input(path);
        let mut lock: Self = manifest::parse_versioned(path, &manifest::read_text_unnoted(path)?)?;
        for pin in lock.packages.values_mut() {
            pin.sha256.make_ascii_lowercase();
            for part in &mut pin.parts {
                part.sha256.make_ascii_lowercase();
            }
        }
        for hash in lock.inputs.values_mut().chain(&mut lock.init).chain([&mut lock.image]) {
            hash.make_ascii_lowercase();
        }
        Ok(Some(lock))
    }

    pub fn write(&self, path: &Path) -> Result<(), ImageError> {
        let body =
            toml::to_string(self).map_err(|error| ImageError::damaged(path.display(), error))?;
        let text =
            format!("# Written by `guestscope image build`. Keep it beside the manifest.\n{body}");
        (overwrite::check_update(path).map_err(Into::into))
            .and_then(|()| NewFile::write(path, NewFile::PUBLIC, text.as_bytes()))
            .map_err(ImageError::file("write", path))
    }

    /// The first few inputs of `now` that this lock lacks, or has with another hash.
    pub fn mismatched_inputs(&self, now: &Self) -> Option<String> {
        let packages = (now.packages.iter())
            .filter(|(name, pin)| self.packages.get(*name) != Some(pin))
            .map(|(name, pin)| format!("it does not pin {name} to {}", pin.version));
        let inputs = now.inputs.iter().filter_map(|(name, hash)| match self.inputs.get(name) {
            Some(locked) if locked == hash => None,
            Some(locked) => Some(format!("{name} has the SHA-256 {hash}, but {locked} is locked")),
            None => Some(format!("it has no hash for {name}")),
        });
        let found: Vec<_> = packages.chain(inputs).take(4).collect();
        (!found.is_empty()).then(|| found.join("; "))
    }

    /// Why `now` is not the very image that was locked.
    pub fn difference(&self, now: &Self) -> Option<String> {
        let cause = match self.init == now.init {
            true => "the manifest has changed",
            false => {
                "the lock was written by a version of guestscope with a different init program"
            }
        };
        let image = format!(
            "the image has the SHA-256 {}, but {} is locked: {cause}",
            now.image, self.image
        );
        self.mismatched_inputs(now).or((self.image != now.image).then_some(image))
    }
}
