//! Opens a raw or qcow2 image with the files that it names. An image may come from anyone, so it
//! reaches only the files in its own folder, and in those that the user has allowed.

use super::compressed::{AnyFile, Unpacker};
use super::signatures::{self, QCOW2};
use super::zstd_flag::WithoutZstdFlag;
use super::{DiskError, qcow2};
use imago::io_buffers::IoVectorMut;
use imago::qcow2::Qcow2;
use imago::raw::Raw;
use imago::{FormatAccess, Storage, StorageExt};
use serde::{Deserialize, Serialize};
use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

pub const SECTOR: u64 = 512;
/// The most files behind one disk.
const MAX_FILES: usize = 32;

type Layer = FormatAccess<AnyFile>;

/// A disk as the user names it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DiskSpec {
    pub path: PathBuf,
    /// The folders beside its own in which its backing and data files may be.
    pub allowed: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// Takes no lock, so it also works beside a guest that writes.
    Peek,
    Read,
    Write,
}

enum Format {
    Raw(imago::file::File),
    Qcow2(Layer),
}

pub struct DiskImage {
    format: Format,
    size: u64,
    /// Whether the disk's first sector is also the first sector of a file.
    starts_a_file: bool,
    files: Vec<PathBuf>,
}

impl DiskImage {
    /// For a guest. It keeps out other guests if either would write.
    pub fn open(spec: &DiskSpec, writable: bool) -> Result<Self, DiskError> {
        Self::open_for(spec, if writable { Access::Write } else { Access::Read })
    }

    /// For reading only, whoever else uses it.
    pub fn peek(spec: &DiskSpec) -> Result<Self, DiskError> {
        Self::open_for(spec, Access::Peek)
    }

    fn open_for(spec: &DiskSpec, access: Access) -> Result<Self, DiskError> {
        let path = &spec.path;
        let refused = |reason| DiskError::Refused { path: path.clone(), reason };
        let top = Opened::new(path, access)?;
        let mut chain = Chain::new(spec)?;
        let (format, size) = match top.format()? {
            Some(QCOW2) => {
                let layer = chain.open_qcow2(top, access)?;
                let size = layer.size();
                (Format::Qcow2(layer), size)
            }
            _ if signatures::is_compressed(&top.start) => {
                return Err(refused("it is compressed; unpack it first"));
            }
            _ => {
                let size = top.length;
                (Format::Raw(top.storage()?), size)
            }
        };
        if size == 0 {
            return Err(refused("it is empty"));
        }
        let starts_a_file = matches!(format, Format::Raw(_)) || chain.has_data_file;
        Ok(Self { format, size, starts_a_file, files: chain.files })
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The backing and data files, by their real paths.
    pub fn other_files(&self) -> &[PathBuf] {
        &self.files[1..]
    }

    /// Gives zeros past the end, as the last sector may be incomplete.
    pub fn read_at(&self, buffers: IoVectorMut<'_>, offset: u64) -> io::Result<()> {
        match &self.format {
            Format::Raw(file) => file.readv(buffers, offset),
            Format::Qcow2(layer) => layer.readv(buffers, offset),
        }
    }

    /// Takes whole sectors.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        // The next run would believe such a header, and open the files that it names.
        if offset == 0
            && self.starts_a_file
            && let Some(format) = signatures::image_format(bytes)
        {
            let reason = format!("a {format} header may not be written to the start of a raw file");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
        }
        match &self.format {
            Format::Raw(file) => file.write(bytes, offset),
            Format::Qcow2(layer) => {
                layer.write(bytes, offset)?;
                // The tables are written at once, as guestscope may be killed at any time.
                layer.flush()
            }
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        match &self.format {
            Format::Raw(file) => file.sync(),
            Format::Qcow2(layer) => layer.sync(),
        }
    }
}

/// One file, open and locked.
struct Opened {
    path: PathBuf,
    file: File,
    length: u64,
    /// The first sector.
    start: Vec<u8>,
}

impl Opened {
    fn new(path: &Path, access: Access) -> Result<Self, DiskError> {
        let failed = |cause| DiskError::Open { path: path.to_owned(), cause };
        let refused = |reason| DiskError::Refused { path: path.to_owned(), reason };
        let kind = path.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(refused(
                "it is not a file; to make an image of a folder, run `mke2fs -t ext4 -d FOLDER disk.raw 1G`",
            ));
        }
        crate::util::overwrite::note_updatable_input(path);
        let writable = access == Access::Write;
        let mut file = File::options().read(true).write(writable).open(path).map_err(failed)?;
        let locked = match access {
            Access::Peek => Ok(()),
            Access::Read => file.try_lock_shared(),
            Access::Write => file.try_lock(),
        };
        if let Err(TryLockError::WouldBlock) = locked {
            return Err(refused(
                "another guest is using it, or another --disk, and one of the two would write to it",
            ));
        }
        let mut start = Vec::new();
        (&file).take(SECTOR).read_to_end(&mut start).map_err(failed)?;
        let length = file.seek(SeekFrom::End(0)).map_err(failed)?;
        Ok(Self { path: path.to_owned(), file, length, start })
    }

    /// qcow2, or `None` for raw.
    fn format(&self) -> Result<Option<&'static str>, DiskError> {
        match signatures::image_format(&self.start) {
            Some(format) if format != QCOW2 => {
                Err(DiskError::Format { path: self.path.clone(), format })
            }
            format => Ok(format),
        }
    }

    /// It shares the lock.
    fn storage(&self) -> Result<imago::file::File, DiskError> {
        let storage = self.file.try_clone().and_then(TryInto::try_into);
        storage.map_err(|cause| DiskError::Open { path: self.path.clone(), cause })
    }
}

/// The files of one disk, as they are opened.
struct Chain {
    folders: Vec<PathBuf>,
    files: Vec<PathBuf>,
    has_data_file: bool,
}

impl Chain {
    fn new(spec: &DiskSpec) -> Result<Self, DiskError> {
        let failed = |cause| DiskError::Open { path: spec.path.clone(), cause };
        let mut folders = vec![folder_of(&spec.path).canonicalize().map_err(failed)?];
        folders.extend(spec.allowed.iter().filter_map(|folder| folder.canonicalize().ok()));
        let files = vec![spec.path.canonicalize().map_err(failed)?];
        Ok(Self { folders, files, has_data_file: false })
    }

    /// Opens the file that `image` calls `name`.
    fn follow(
        &mut self,
        image: &Path,
        role: &'static str,
        name: &str,
        access: Access,
    ) -> Result<Opened, DiskError> {
        let image = image.to_owned();
        let named = folder_of(&image).join(name);
        let file = match named.canonicalize() {
            Ok(file) => file,
            Err(cause) => return Err(DiskError::Missing { image, role, file: named, cause }),
        };
        if !self.folders.iter().any(|folder| file.starts_with(folder)) {
            return Err(DiskError::Outside { image, role, file });
        }
        let refused = |reason| DiskError::Refused { path: image, reason };
        if self.files.contains(&file) {
            return Err(refused("its backing files form a loop"));
        }
        if self.files.len() == MAX_FILES {
            return Err(refused(
                "it is part of a chain of more than 32 files; `qemu-img convert` merges them",
            ));
        }
        let opened = Opened::new(&file, access)?;
        self.files.push(file);
        // As in QEMU, the next name starts in the folder of a link, not in that of its target.
        Ok(Opened { path: named, ..opened })
    }

    fn open_qcow2(&mut self, opened: Opened, access: Access) -> Result<Layer, DiskError> {
        let path = opened.path.clone();
        let damaged = |cause| DiskError::Damaged { path: path.clone(), cause };
        let layout = qcow2::check(&opened.file, opened.length, &path)?;
        let writable = access == Access::Write;
        let file: AnyFile = match layout.is_zstd {
            true if writable => return Err(DiskError::WrittenZstd { path }),
            true => Box::new(WithoutZstdFlag::new(opened.storage()?)),
            false => Box::new(opened.storage()?),
        };
        let mut image: Qcow2<AnyFile> = Qcow2::open_image(file, writable).map_err(damaged)?;
        if image.requires_external_data_file() {
            let name = image.implicit_external_data_file();
            let name = name.ok_or_else(|| damaged(io::Error::other("it names no data file")))?;
            let data = self.follow(&path, "data file", name, access)?;
            image.set_data_file(Some(Box::new(data.storage()?)));
            self.has_data_file = true;
        }
        if let Some(name) = image.implicit_backing_file().filter(|name| !name.is_empty()) {
            let access = if writable { Access::Read } else { access };
            let backing = self.follow(&path, "backing file", name, access)?;
            let backing = self.open_backing(backing, layout.backing_format.as_deref(), access)?;
            image.set_backing(Some(backing));
        }
        if writable {
            return Ok(FormatAccess::new(image));
        }
        Ok(FormatAccess::new(Unpacker::new(image, opened.storage()?, path, layout)))
    }

    /// A file that is recorded as raw is raw, whatever it starts with.
    fn open_backing(
        &mut self,
        opened: Opened,
        recorded: Option<&str>,
        access: Access,
    ) -> Result<Layer, DiskError> {
        let path = opened.path.clone();
        if !matches!(recorded, Some("raw" | "file")) {
            if opened.format()? == Some(QCOW2) {
                return self.open_qcow2(opened, access);
            }
            if recorded.is_some() {
                let reason = "it is not in the format that the image above it records";
                return Err(DiskError::Refused { path, reason });
            }
        }
        let file: AnyFile = Box::new(opened.storage()?);
        let raw = Raw::open_image(file, false);
        Ok(FormatAccess::new(raw.map_err(|cause| DiskError::Open { path, cause })?))
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}
