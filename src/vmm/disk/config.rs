//! Where a guest's disk is, and opening it.

use super::file::{DiskFile, FirstFailure, Storage};
use super::remote::RemoteDisk;
use crate::image::disk::{DiskError, DiskSpec};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum DiskConfig {
    /// With `keep_writes`, the guest's writes reach the file.
    File {
        spec: DiskSpec,
        keep_writes: bool,
        #[serde(skip)]
        failure: FirstFailure,
    },
    /// A character device with [`super::serve_disks`] at its other end, which knows the disk by `id`.
    Remote { port: PathBuf, id: u64, sectors: u64 },
}

impl DiskConfig {
    pub fn new(spec: &DiskSpec, keep_writes: bool) -> Self {
        Self::File { spec: spec.clone(), keep_writes, failure: FirstFailure::default() }
    }

    pub fn open(&self) -> Result<Box<dyn Storage>, DiskError> {
        match self {
            Self::File { spec, keep_writes, failure } => {
                Ok(Box::new(DiskFile::open(spec, *keep_writes, failure.clone())?))
            }
            Self::Remote { port, id, sectors } => match RemoteDisk::open(port, *id, *sectors) {
                Ok(disk) => Ok(Box::new(disk)),
                Err(cause) => Err(DiskError::Open { path: port.clone(), cause }),
            },
        }
    }

    /// Whether writes that were to be kept have failed for lack of room on the host.
    pub fn lacked_room(&self) -> bool {
        use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let Self::File { keep_writes: true, failure, .. } = self else { return false };
        failure
            .get()
            .is_some_and(|it| matches!(it.kind(), StorageFull | QuotaExceeded | FileTooLarge))
    }

    /// Why the guest got its first I/O error from this disk, if it got one.
    pub fn failure(&self) -> Option<DiskError> {
        let Self::File { spec, failure, .. } = self else { return None };
        Some(DiskError::Request { path: spec.path.clone(), cause: failure.get()?.clone() })
    }
}
