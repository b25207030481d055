//! Turns the flags and the manifest's keys for shares into a list of shares.

use super::error::ShareProblem;
use super::guest_path::{WORK, checked_path};
use super::{ImageError, Manifest, Request, Share, program};
use crate::util::path_text::{decode, encode};
use std::path::{Path, PathBuf};

fn canonical(path: &Path) -> Result<PathBuf, ImageError> {
    path.canonicalize().map_err(ImageError::file("share", path))
}

fn refuse(path: &Path, cause: ShareProblem) -> ImageError {
    ImageError::Share { path: path.to_owned(), cause }
}

/// The folder in which the program starts.
pub(super) fn working_folder(request: &Request, manifest: &Manifest) -> Result<String, ImageError> {
    let folder = match (request.host_root, manifest.host_root) {
        (false, false) => return Ok(WORK.into()),
        (false, true) if request.program.is_empty() => manifest.folder(),
        _ => Path::new("."),
    };
    checked_path(&encode(canonical(folder)?))
}

/// Refuses a share that would be mounted over one of the `places` to which files were copied.
pub(super) fn check_copies(shares: &[Share], places: &[String]) -> Result<(), ImageError> {
    for share in shares.iter().filter(|share| !share.is_host_root()) {
        if let Some(place) = places.iter().find(|place| Path::new(place).starts_with(&share.guest))
        {
            return Err(refuse(&share.host, ShareProblem::HidesCopy(place.clone())));
        }
    }
    Ok(())
}

/// All shares, in the order in which they are mounted: a folder before those inside it.
pub(super) fn shares(request: &Request, manifest: &Manifest) -> Result<Vec<Share>, ImageError> {
    let host_root = request.host_root || manifest.host_root;
    let start = working_folder(request, manifest)?;
    let mut shares = Vec::new();
    if host_root {
        shares.push(Share { host: "/".into(), guest: "/".into(), writable: false });
    }
    let mut add = |path: &Path, written: &Path, place: Option<&str>, writable| {
        let host = canonical(path)?;
        if !host.is_dir() {
            return Err(refuse(path, ShareProblem::NotFolder));
        }
        let guest = match place {
            Some(place) if place.starts_with('/') => checked_path(place)?,
            Some(place) => checked_path(&format!("{start}/{place}"))?,
            None if host_root => checked_path(&encode(&host))?,
            None => checked_path(&program::default_place(written)?)?,
        };
        if guest == "/" {
            return Err(refuse(path, ShareProblem::OverRoot));
        }
        if shares.iter().any(|share| share.guest == guest) {
            return Err(refuse(path, ShareProblem::SamePlace(guest)));
        }
        shares.push(Share { host, guest, writable });
        Ok(())
    };

    for entry in &manifest.share {
        let path = manifest.folder().join(&entry.from);
        if entry.writable && !canonical(&path)?.starts_with(canonical(manifest.folder())?) {
            return Err(refuse(&path, ShareProblem::OutsideManifestFolder));
        }
        let leaves_folder = entry.from.iter().any(|part| part == "..");
        let written = if leaves_folder { &path } else { &entry.from };
        add(&path, written, entry.path.as_deref(), entry.writable)?;
    }
    for (arguments, writable) in [(&request.shares, false), (&request.writable_shares, true)] {
        for argument in arguments {
            let (path, place) = match argument.rsplit_once(':') {
                Some((path, place)) if !decode(argument).exists() => (path, Some(place)),
                _ => (&**argument, None),
            };
            let path = decode(path);
            add(&path, &path, place, writable)?;
        }
    }
    shares.sort_by_key(|share| Path::new(&share.guest).iter().count());
    Ok(shares)
}
