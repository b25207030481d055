//! What the user asks for and what comes of it: the bytes and settings that boot a guest.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::disk::DiskSpec;
use super::{Blob, InitrdFile, NotWarm, Share, WarmImage};

/// The flags that name a guest. They override what its manifest says.
/// Text that holds a path is as [`crate::util::path_text`] has it.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// A built-in image, or a manifest.
    pub image: Option<String>,
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub cmdline: Option<String>,
    pub disks: Vec<PathBuf>,
    /// Folders in which the disks' backing and data files may be.
    pub allow_backing: Vec<PathBuf>,
    pub disk_kernel: bool,
    pub write_disk: bool,
    /// Whether the user takes the files in `/results`.
    pub results: bool,
    /// With `--interactive`, the user's `TERM`.
    pub terminal: Option<String>,
    /// Each `HOST[:GUEST]`.
    pub copies: Vec<String>,
    pub host_root: bool,
    /// Each `HOST[:GUEST]`.
    pub shares: Vec<String>,
    pub writable_shares: Vec<String>,
    /// Each `NAME=VALUE` or `NAME`.
    pub env: Vec<String>,
    /// Linux modules, by name.
    pub modules: Vec<String>,
    /// Multiboot modules, each `FILE [ARGUMENTS]`.
    pub boot_modules: Vec<String>,
    pub program: Vec<OsString>,
    pub warm: bool,
}

/// A guest that is ready to boot. The settings are the image's own, which flags override.
#[derive(Debug, Clone)]
pub struct Image {
    pub name: Option<String>,
    pub sha256: Option<String>,
    pub kernel: Blob,
    pub initrd: Option<Blob>,
    /// The part of it that the user has named.
    pub initrd_file: Option<InitrdFile>,
    pub cmdline: String,
    /// Multiboot modules, each with its command line.
    pub boot_modules: Vec<(Blob, String)>,
    pub disks: Vec<DiskSpec>,
    pub write_disk: bool,
    /// The hashes of the files of a manifest's disks. One given by flag is no part of the image.
    pub(super) disk_sha256: Vec<String>,
    pub shares: Vec<Share>,
    /// The OS profile, as TOML.
    pub profile: Option<String>,
    /// Whether the guest's output and status are those of one program.
    pub runs_program: bool,
    /// Whether it starts the init of `guest-images/linux`.
    pub has_our_init: bool,
    pub cpus: Option<u16>,
    pub memory: Option<u64>,
    pub cpu_features: Vec<String>,
    pub timeout: Option<Duration>,
    /// None unless a warm start was asked for.
    pub warm: Option<Result<WarmImage, NotWarm>>,
}

impl Image {
    /// The text whose hash is the image's hash: all that the guest can notice.
    pub(super) fn description(&self) -> String {
        let mut text = format!("kernel {}\n", self.kernel.sha256());
        let mut line = |name: &str, value: Option<String>| {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                text += &format!("{name} {}\n", value.replace('\\', "\\\\").replace('\n', "\\n"));
            }
        };
        line("initrd", self.initrd.as_ref().map(|initrd| initrd.sha256().to_owned()));
        for (module, cmdline) in &self.boot_modules {
            line("module", Some(format!("{} {cmdline}", module.sha256())));
        }
        for hash in &self.disk_sha256 {
            line("disk", Some(hash.clone()));
        }
        for share in &self.shares {
            let access = if share.writable { "rw" } else { "ro" };
            line("share", Some(format!("{access} {}", share.guest)));
        }
        line("cmdline", Some(self.cmdline.clone()));
        line("cpus", self.cpus.map(|count| count.to_string()));
        line("cpu-features", Some(self.cpu_features.join(",")));
        line("memory", self.memory.map(|bytes| bytes.to_string()));
        text
    }
}
