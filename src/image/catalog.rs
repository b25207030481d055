//! Building, listing and verifying the images of manifests.

use crate::util::{NewFile, overwrite};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::assemble::assemble;
use super::inputs::{Inputs, Pins};
use super::lock::{self, Lock};
use super::{Blob, Cache, Image, ImageError, Manifest, Request, builtin};

/// One row of `image list`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// None for a built-in image that is made when it is used.
    pub sha256: Option<String>,
    pub bytes: Option<u64>,
    /// None for a built-in image.
    pub manifest: Option<PathBuf>,
    pub description: String,
    /// False if the guest shares files of the host, which the hash does not cover.
    #[serde(default = "yes")]
    pub reproducible: bool,
}

fn yes() -> bool {
    true
}

fn locked_image(manifest: &Manifest, pins: Pins) -> Result<(Image, Lock), ImageError> {
    let mut inputs = Inputs::new(manifest, pins);
    let image = assemble(&Request::default(), &mut inputs)?;
    let lock = inputs.into_lock(image.sha256.as_deref().unwrap_or_default());
    Ok((image, lock))
}

/// Each file of an image, under the name that `image build -o` gives it.
fn parts(image: &Image) -> Vec<(String, Blob)> {
    let mut parts = vec![("kernel".to_owned(), image.kernel.clone())];
    parts.push(("image.txt".into(), Blob::new(image.description())));
    parts.extend(image.initrd.clone().map(|initrd| ("initrd".into(), initrd)));
    for (number, (module, _)) in (1..).zip(&image.boot_modules) {
        parts.push((format!("module{number}"), module.clone()));
    }
    parts
}

/// The files to write into `folder`. An input may stay there if it is the same as its output.
fn outputs_in<'a>(
    folder: &Path,
    parts: &'a [(String, Blob)],
) -> Result<Vec<(PathBuf, &'a Blob)>, ImageError> {
    let mut outputs = Vec::new();
    for (name, blob) in parts {
        let path = folder.join(name);
        match overwrite::check_output_in(folder, &path) {
            Ok(()) => outputs.push((path, blob)),
            Err(_) if Blob::open(&path)?.sha256() == blob.sha256() => {}
            Err(cause) => return Err(ImageError::Output { path, cause }),
        }
    }
    Ok(outputs)
}

/// Builds the image into the cache, and into `output` if given, and writes its lock.
/// With `update`, the old lock is disregarded and packages move to their current versions.
pub fn build(
    manifest: &Manifest,
    update: bool,
    output: Option<&Path>,
) -> Result<Listed, ImageError> {
    let cache = Cache::open()?;
    let lock_path = lock::path_for(manifest);
    let old = if update { None } else { Lock::read(&lock_path)? };
    let pins = old.as_ref().map_or(if update { Pins::Current } else { Pins::Cached }, Pins::Locked);
    let (image, new) = locked_image(manifest, pins)?;
    if let Some(difference) = old.as_ref().and_then(|old| old.mismatched_inputs(&new)) {
        return Err(lock::mismatch(manifest, difference));
    }
    let parts = parts(&image);
    let outputs = output.map(|folder| outputs_in(folder, &parts)).transpose()?;
    if old.as_ref() != Some(&new) {
        new.write(&lock_path)?;
    }
    for (_, blob) in &parts {
        if cache.get(blob.sha256()).is_none() {
            cache.put(blob)?;
        }
    }
    if let Some(folder) = output {
        fs::create_dir_all(folder).map_err(ImageError::file("write", folder))?;
    }
    for (path, blob) in outputs.unwrap_or_default() {
        NewFile::write(&path, NewFile::PUBLIC, blob).map_err(ImageError::file("write", &path))?;
    }
    let absolute = std::path::absolute(&manifest.path).unwrap_or_default();
    let listed = Listed {
        name: manifest.name(),
        sha256: image.sha256,
        bytes: Some(parts.iter().map(|(_, blob)| blob.len() as u64).sum()),
        manifest: Some(absolute.to_string_lossy().as_ref().into()),
        description: manifest.description.clone(),
        reproducible: manifest.check_reproducible().is_ok(),
    };
    let row = serde_json::to_vec(&listed).map_err(|error| cache.error(error.into()))?;
    cache.write(&cache.dir().join("images").join(&new.image), &row)?;
    Ok(listed)
}

/// Makes the image again, and returns its hash if it is the one that was locked.
pub fn verify(manifest: &Manifest) -> Result<String, ImageError> {
    manifest.check_reproducible()?;
    let locked = Lock::read(&lock::path_for(manifest))?
        .ok_or_else(|| ImageError::NoLock { manifest: manifest.path.clone() })?;
    let (image, now) = locked_image(manifest, Pins::Locked(&locked))?;
    // The cache is trusted by its names elsewhere; here each byte is read.
    if let Some((name, _)) =
        parts(&image).iter().find(|(_, blob)| super::blob::sha256(blob) != blob.sha256())
    {
        return Err(ImageError::DamagedInCache { name: name.clone() });
    }
    locked
        .difference(&now)
        .map_or(Ok(now.image), |difference| Err(lock::mismatch(manifest, difference)))
}

/// The built-in images, and then those that were built into this cache.
pub fn list() -> Result<Vec<Listed>, ImageError> {
    let mut rows = Vec::new();
    for name in builtin::names() {
        let request = Request { image: Some(name.to_owned()), ..Request::default() };
        let image = builtin::find(name).map(|_| super::resolve(&request)).transpose()?;
        let description = if image.is_some() {
            "a small freestanding kernel"
        } else {
            "the distribution's kernel and busybox"
        };
        rows.push(Listed {
            name: name.to_owned(),
            bytes: image.as_ref().map(|image| image.kernel.len() as u64),
            sha256: image.and_then(|image| image.sha256),
            manifest: None,
            description: description.to_owned(),
            reproducible: true,
        });
    }
    let cache = Cache::open()?;
    let entries = fs::read_dir(cache.dir().join("images")).map_err(|cause| cache.error(cause))?;
    let mut built: Vec<Listed> = entries
        .flatten()
        .filter_map(|entry| serde_json::from_slice(&fs::read(entry.path()).ok()?).ok())
        .collect();
    built.sort_by(|a, b| (&a.name, &a.sha256).cmp(&(&b.name, &b.sha256)));
    rows.extend(built);
    Ok(rows)
}
