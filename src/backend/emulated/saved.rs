//! Starting the outer machine. Its boot takes seconds, so the first one is saved in the cache, at
//! the point where it waits for our binary, and later starts take that state up again.

use super::outer::{self, OuterKernel};
use super::qemu::{self, Qemu, Ram};
use crate::backend::BackendError;
use crate::image::{Blob, Cache};
use crate::util::{LogError, NewFile, say};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Each is about 100 MB.
const MAX_STATES: usize = 6;

/// What an outer machine is made from.
pub struct OuterRecipe {
    pub program: PathBuf,
    kernel: OuterKernel,
    /// It changes whenever a saved state would no longer fit.
    pub text: String,
}

impl OuterRecipe {
    pub fn find(memory: u64, kernel_file: Option<&Path>) -> Result<Self, BackendError> {
        let program = qemu::locate()?;
        let kernel = OuterKernel::find(&Cache::open()?, kernel_file)?;
        let version = program.metadata().map(|file| (file.len(), file.mtime())).ok();
        let recipe = (
            &program,
            version,
            qemu::ARGUMENTS,
            memory,
            &kernel.hashes,
            outer::CMDLINE,
            outer::INIT,
        );
        Ok(Self { text: format!("{recipe:?}"), program, kernel })
    }
}

/// Starts an outer machine, and hands it to `connect` once it waits for our
/// binary. A saved state with which that fails is replaced.
pub fn start_outer_machine(
    recipe: &OuterRecipe,
    ram: Ram<'_>,
    connect: impl Fn(Qemu) -> Result<Qemu, BackendError>,
) -> Result<Qemu, BackendError> {
    let OuterRecipe { program, kernel, text } = recipe;
    let cache = Cache::open()?;
    let path = cache.dir().join("hosts").join(Blob::new(text.clone()).sha256());
    if let Some(state) = open_intact(&path) {
        match resume(program, ram, &state).and_then(&connect) {
            Err(BackendError::Emulator { what, .. }) => {
                say(format_args!("the saved emulated host {what}; booting a new one"));
            }
            result => return result,
        }
    }
    connect(boot(program, ram, &cache, kernel, &path)?)
}

/// The file ends with the checksum of all before it, which QEMU never reads.
fn open_intact(path: &Path) -> Option<File> {
    let bytes = Blob::open(path).ok()?;
    let (state, checksum) = bytes.split_last_chunk::<4>()?;
    let file =
        File::open(path).ok().filter(|_| crc32fast::hash(state).to_le_bytes() == *checksum)?;
    // The time says which states are in use. In a read-only cache none is removed anyway.
    file.set_modified(std::time::SystemTime::now()).log_error("mark a saved state as used");
    Some(file)
}

fn resume(program: &Path, ram: Ram<'_>, state: &File) -> Result<Qemu, BackendError> {
    let arguments = vec!["-incoming".into(), "defer".into()];
    let mut qemu = Qemu::spawn(program, ram, arguments, &[state])?;
    // Nothing may be written to the port before the machine behind it is back.
    let resumed = qemu.qmp.load(state).and_then(|()| qemu.qmp.resume());
    resumed.map_err(|error| qemu.log.port_error("did not resume", &error))?;
    Ok(qemu)
}

fn boot(
    program: &Path,
    ram: Ram<'_>,
    cache: &Cache,
    kernel: &OuterKernel,
    path: &Path,
) -> Result<Qemu, BackendError> {
    let failed = BackendError::io("prepare the emulated host");
    let mut initramfs = qemu::memory_file().map_err(&failed)?;
    let mut state = qemu::memory_file().map_err(&failed)?;
    initramfs.write_all(&kernel.initramfs(cache)?).map_err(&failed)?;
    let arguments = vec![
        "-kernel".into(),
        kernel.linux.image.clone().into(),
        "-initrd".into(),
        format!("/proc/self/fd/{}", initramfs.as_raw_fd()).into(),
        "-append".into(),
        outer::CMDLINE.into(),
    ];
    let mut qemu = Qemu::spawn(program, ram, arguments, &[&initramfs, &state])?;
    let mut greeting = [0; outer::READY.len()];
    let greeted = qemu.port.read_exact(&mut greeting);
    greeted.map_err(|error| qemu.log.port_error("did not boot", &error))?;

    if let Err(error) = qemu.qmp.save(&state).and_then(|()| store(&mut state, path)) {
        say(format_args!(
            "cannot save the emulated host as {}, so the next run boots it again: {error}",
            path.display()
        ));
    }
    // QEMU keeps the file open, and with it the memory.
    state.set_len(0).map_err(&failed)?;
    let resumed = qemu.qmp.resume();
    resumed.map_err(|error| qemu.log.port_error("did not resume after it was saved", &error))?;
    Ok(qemu)
}

fn store(state: &mut File, path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut others: Vec<_> = fs::read_dir(folder)?.flatten().collect();
    others.sort_by_key(|entry| {
        std::cmp::Reverse(entry.metadata().and_then(|file| file.modified()).ok())
    });
    for entry in others.iter().skip(MAX_STATES - 1) {
        match fs::remove_file(entry.path()) {
            // Another process may be making room too.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }

    state.rewind()?;
    let new = NewFile::create(path, NewFile::PRIVATE)?;
    let mut summing = flate2::CrcWriter::new(&new.file);
    io::copy(&mut io::BufReader::with_capacity(1 << 20, state), &mut summing)?;
    let checksum = summing.crc().sum();
    summing.into_inner().write_all(&checksum.to_le_bytes())?;
    new.commit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_state_is_not_resumed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut state) = (folder.path().join("state"), tempfile::tempfile().unwrap());
        state.write_all(&[7; 5000]).unwrap();
        store(&mut state, &path).unwrap();
        assert!(open_intact(&path).is_some());
        let whole = fs::read(&path).unwrap();
        for damaged in [&[&[6], &whole[1..]].concat(), &whole[..4000], &[]] {
            fs::write(&path, damaged).unwrap();
            assert!(open_intact(&path).is_none());
        }
    }
}
