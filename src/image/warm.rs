//! An image in two parts, for a warm start: what boots once and is saved, and what each run adds.
//! `guest-images/linux/warm.c` unpacks the second part.

use super::{Archive, Blob};

#[derive(Debug, Clone)]
pub struct WarmImage {
    /// Busybox, init and the modules, after the user's own initrd. Init waits once it has loaded them.
    pub initrd: Blob,
    /// All else that a cold start has in its initrd, as cpio archives.
    pub files: Blob,
}

/// Why an image cannot start warm. The text completes "starting cold, as ...".
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum NotWarm {
    #[error("only Linux can start warm")]
    NotLinux,
    #[error("the guest has its own init, and a warm start needs guestscope's")]
    OwnInit,
    #[error("a guest with a disk cannot start warm")]
    Disk,
    #[error("its `crash` rule has to see the warnings of its modules as they load")]
    ModuleWarnings,
    #[error("a copied file replaces one of the image's own folders")]
    ReplacesFolder,
}

impl WarmImage {
    /// `booted` is the archive that the saved guest has, and `whole` that of a cold start.
    pub(super) fn split(booted: Archive, whole: &Archive) -> Result<Self, NotWarm> {
        let added = whole.added_to(&booted).ok_or(NotWarm::ReplacesFolder)?;
        // Making a file changes the time of its folder, so the folders come once more.
        let folders = added.folders();
        let mut files = added.finish();
        files.extend(folders.finish());
        Ok(Self { initrd: Blob::new(booted.finish()), files: Blob::new(files) })
    }
}
