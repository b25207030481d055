//! Turns a request into an image, and holds a manifest's image to its lock.

use super::assemble::assemble;
use super::inputs::{Inputs, Pins};
use super::lock::{self, Lock};
use super::{Image, ImageError, Manifest, Request};
use crate::util::path_text;

pub fn resolve(request: &Request) -> Result<Image, ImageError> {
    match request.image.as_deref().filter(|name| name.to_lowercase().ends_with(".toml")) {
        Some(path) => resolve_manifest(&Manifest::load(&path_text::decode(path))?, request),
        None if request.disk_kernel && request.disks.is_empty() => Err(ImageError::NoDisk),
        None => assemble(request, &mut Inputs::new(&Manifest::default(), Pins::Cached)),
    }
}

/// A manifest's image. If there is a lock, every input must be as it says.
pub fn resolve_manifest(manifest: &Manifest, request: &Request) -> Result<Image, ImageError> {
    let locked = Lock::read(&lock::path_for(manifest))?;
    let mut inputs = Inputs::new(manifest, locked.as_ref().map_or(Pins::Cached, Pins::Locked));
    let image = assemble(request, &mut inputs)?;
    match locked.as_ref().and_then(|locked| locked.mismatched_inputs(&inputs.into_lock(""))) {
        Some(difference) => Err(lock::mismatch(manifest, difference)),
        None => Ok(image),
    }
}
