//! Why an image could not be made, and what to do about it.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

use super::disk::DiskError;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot use the cache at {}: {cause}; set GUESTSCOPE_CACHE to a writable folder with free space", path.display())]
    Cache { path: PathBuf, cause: io::Error },
    #[error("there is no home folder for the cache; set GUESTSCOPE_CACHE to a writable folder")]
    NoCache,
    #[error("there is no image called `{name}`; use one of {known}, or a manifest ending in .toml")]
    UnknownImage { name: String, known: String },
    #[error("cannot get the package {package}: that is not a package name and version")]
    PackageName { package: String },
    #[error(
        "this machine has no apt, dnf or pacman; set GUESTSCOPE_MIRROR to the URL of a Debian mirror"
    )]
    NoPackageTool,
    #[error("{package} has no {what}")]
    NotInPackage { package: String, what: &'static str },
    #[error("cannot get the package {package}: {cause}")]
    Fetch { package: String, cause: FetchError },
    #[error(
        "no package source offers {package}; set GUESTSCOPE_MIRROR to the URL of a Debian mirror"
    )]
    NotOffered { package: String },
    #[error(
        "{package} {version} is not in the archive any more; run `guestscope image build --update MANIFEST` to lock the current version (and change `version`, if the manifest has one), or set GUESTSCOPE_MIRROR to a snapshot that still has it"
    )]
    LeftArchive { package: String, version: String },
    #[error("{what} has the SHA-256 {found}, but {expected} is expected; {advice}")]
    HashMismatch { what: String, expected: String, found: String, advice: &'static str },
    #[error(
        "{cause}. There is no readable kernel in /usr/lib/modules or /boot either; --kernel names the guest's, and --outer-kernel the emulated host's"
    )]
    NoKernel { cause: Box<Self> },
    #[error("{cause}. There is no busybox in PATH either; install one")]
    NoBusybox { cause: Box<Self> },
    #[error("{what} is damaged: {cause}")]
    Damaged { what: String, cause: Box<dyn Error + Send + Sync> },
    #[error(
        "the cached {name} is damaged: run `guestscope image verify` without a manifest to remove it"
    )]
    DamagedInCache { name: String },
    #[error("the kernel cannot be unpacked: {0}")]
    Payload(PayloadError),
    #[error("Linux {release} has no module called {name}")]
    NoModule { name: String, release: String },
    #[error("the emulated host cannot boot {}: it is not a Linux kernel; name one with --outer-kernel", path.display())]
    OuterKernelNotLinux { path: PathBuf },
    #[error("the emulated host cannot boot {}: it needs {name}, which is neither built in nor a module, according to the kernel's build tree and lib/modules/{release}; name another kernel with --outer-kernel", path.display())]
    OuterKernelLacksModule { path: PathBuf, name: String, release: String },
    #[error("cannot run {} in the guest: {cause}", path.display())]
    Program { path: PathBuf, cause: ProgramError },
    #[error("cannot find {name}, which {} needs; add its folder to LD_LIBRARY_PATH", by.display())]
    NoLibrary { name: String, by: PathBuf },
    #[error("cannot use `{path}` as a path in the guest: {reason}")]
    GuestPath { path: String, reason: &'static str },
    #[error("with {}, the guest's files exceed the limit of 2 GiB; put large data on a --disk", path.display())]
    TooLarge { path: PathBuf },
    #[error("{}:{line}: {message}", path.display())]
    Manifest { path: PathBuf, line: usize, message: String },
    #[error("{} does not match: {difference}. If the change is intended, run `guestscope image build --update {}`", lock.display(), manifest.display())]
    Lock { lock: PathBuf, manifest: PathBuf, difference: String },
    #[error("cannot compile {}: {cause}", path.display())]
    Compile { path: PathBuf, cause: CompileError },
    #[error("--env {setting}: give NAME=VALUE, or the name of a variable that is set")]
    Variable { setting: String },
    #[error("cannot write {}: {cause}; choose another -o", path.display())]
    Output { path: PathBuf, cause: crate::util::overwrite::Conflict },
    #[error("{0} has no lock yet; run `guestscope image build {0}`", manifest.display())]
    NoLock { manifest: PathBuf },
    #[error(
        "the image `{name}` is not Linux, so it takes no program, --copy, --env, --module, --host-root or --disk-kernel; use `-- PROGRAM` alone or `--image linux`"
    )]
    NotLinux { name: String },
    #[error(
        "variables and modules need guestscope's own init; give a command to run, or use `--image linux`"
    )]
    NeedsOurInit,
    #[error("cannot share {}: {cause}", path.display())]
    Share { path: PathBuf, cause: ShareProblem },
    #[error("{} is not reproducible: it shares the host's files, which no lock covers", manifest.display())]
    NotReproducible { manifest: PathBuf },
    #[error("the kernel is not Linux, so it takes no modules")]
    ModulesWithoutLinux,
    #[error(
        "root={device} cannot be used: the disks are /dev/vda, /dev/vdb and so on, and their partitions /dev/vda1 and so on; name one of those, or leave root= out"
    )]
    RootDevice { device: String },
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("there is no disk to take a kernel from; give --disk, or `disk` in the manifest")]
    NoDisk,
    #[error("the disk's {path:?} is not a Linux kernel")]
    DiskKernelNotLinux { path: PathBuf },
    #[error("{0}. Tell the disk's initrd where the root is, as in --cmdline root=/dev/vda2")]
    NoRoot(DiskError),
}

/// Why a package cannot be had. Each `message` is the other program's own.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("cannot run {program}: {cause}")]
    Start { program: String, cause: io::Error },
    #[error("{program} failed ({message}); check the network and the package source")]
    Failed { program: String, message: String },
    #[error("{program} left no file")]
    NoFile { program: String },
    #[error("it is not in apt's lists, and they cannot be updated: {message}")]
    StaleLists { message: String },
}

/// Why a program of the host cannot run in the guest.
#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error("there is no such program here or in the guest")]
    NotFound,
    #[error("it is not in PATH; write ./{0}")]
    NotInPath(String),
    #[error("it is not a file")]
    NotFile,
    #[error("it is neither an ELF program nor a script that starts with #!")]
    UnknownFormat,
    #[error("it is not a whole ELF program")]
    DamagedElf,
    #[error("it is not built for x86")]
    NotX86,
    #[error("it needs more than 4096 libraries")]
    TooManyLibraries,
    #[error("its interpreter {0:?} is not installed")]
    MissingInterpreter(String),
    #[error("its #! line names no interpreter")]
    NoInterpreter,
    #[error("a byte-order mark hides its #! line; save it without one")]
    ByteOrderMark,
    #[error("its lines end in CRLF, which Linux cannot run; save it with LF")]
    Crlf,
    #[error("its #! line starts a chain of more than 4 scripts, which Linux cannot run")]
    TooManyScripts,
}

/// Why a folder cannot be shared as it was asked for.
#[derive(Debug, thiserror::Error)]
pub enum ShareProblem {
    #[error("it is not a folder; share the folder that holds it, or use --copy")]
    NotFolder,
    #[error("it would hide the guest's root; use --host-root, or name a place, as in /:/host")]
    OverRoot,
    #[error("another share is at {0} already")]
    SamePlace(String),
    #[error("it would hide {0}, which is copied into the guest; give one of them another place")]
    HidesCopy(String),
    #[error("a manifest may write only inside its own folder; use --share-rw")]
    OutsideManifestFolder,
}

/// Why a manifest's sources cannot be compiled.
#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    #[error("there is no C compiler called {0}; install gcc")]
    NoCompiler(String),
    #[error("cannot run {}: {cause}", compiler.display())]
    Start { compiler: PathBuf, cause: io::Error },
    #[error("{} does not end in .c, .S or .s", .0.display())]
    UnknownLanguage(PathBuf),
    #[error("\n{diagnostics}")]
    Failed { diagnostics: String },
    #[error("its source files changed while it was being compiled; try again")]
    SourcesChanged,
    #[error("{0}")]
    Record(serde_json::Error),
}

/// Why a bzImage's payload cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum PayloadError {
    #[error("it is not a bzImage")]
    NotBzImage,
    #[error("its boot protocol is older than 2.08")]
    OldProtocol,
    #[error("the file is cut short")]
    Truncated,
    #[error("it is not compressed with gzip, xz, lz4 or zstd")]
    UnknownCompression,
    #[error("{0}")]
    Decompression(io::Error),
    #[error("its payload is not an ELF file")]
    NotElf,
}

// Not `#[from]`, which would make the reason the error's source, and so print it twice.
impl From<PayloadError> for ImageError {
    fn from(reason: PayloadError) -> Self {
        Self::Payload(reason)
    }
}

impl ImageError {
    /// For `map_err`: `action` completes "cannot ... PATH".
    pub(super) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause }
    }

    pub(super) fn not_offered(package: &str, version: Option<&str>) -> Self {
        let package = package.to_owned();
        match version {
            Some(version) => Self::LeftArchive { package, version: version.to_owned() },
            None => Self::NotOffered { package },
        }
    }

    pub(super) fn damaged_package(package: &str, reason: io::Error) -> Self {
        Self::damaged(format!("the package {package}"), reason)
    }

    pub(super) fn damaged(what: impl ToString, cause: impl Error + Send + Sync + 'static) -> Self {
        Self::Damaged { what: what.to_string(), cause: Box::new(cause) }
    }
}
