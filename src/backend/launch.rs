//! All that is needed to start a guest: an image, with the user's settings on top.

use super::BackendError;
use crate::capture::{CaptureConfig, OsConfig};
use crate::guest::{linux::Layout, profile::Profile};
use crate::image::{Blob, Image, manifest::read_text};
use crate::vmm::boot::{BootSource, Kernel};
use crate::vmm::layout::PCI_DEVICES;
use crate::vmm::share::FileServer;
use crate::vmm::{MAX_CPUS, VmConfig, VmError, disk::DiskConfig};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::time::Duration;

const LINUX_MEMORY: u64 = 512 << 20;
const OTHER_MEMORY: u64 = 128 << 20;
/// The guest's physical addresses have to fit 40 bits, which every host offers.
const MAX_MEMORY: u64 = 512 << 30;

/// The settings that override an image's own.
#[derive(Debug, Clone, Default)]
pub struct Overrides {
    /// For messages.
    pub kernel_name: Option<PathBuf>,
    pub cpus: Option<u16>,
    pub memory: Option<u64>,
    pub cpu_features: Vec<String>,
    pub timeout: Option<Duration>,
    pub vmlinux: Option<PathBuf>,
    pub os_profile: Option<PathBuf>,
    pub outer_kernel: Option<PathBuf>,
}

/// The part of a [`Launch`] that is not a file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    pub vm: VmConfig,
    pub cmdline: String,
    /// The length and the command line of each of [`Launch::modules`].
    pub modules: Vec<(u64, String)>,
    pub is_linux: bool,
    pub runs_program: bool,
    pub os: OsConfig,
    /// Only the user's side reads it.
    #[serde(skip)]
    pub vmlinux: Option<PathBuf>,
    /// The emulated host's kernel. Only the user's side reads it.
    #[serde(skip)]
    pub outer_kernel: Option<PathBuf>,
    /// Counted from the guest's first instruction.
    pub timeout: Option<Duration>,
    /// What to record from the first instruction on.
    pub capture: Option<CaptureConfig>,
    /// Whether the guest stands at its first instruction until a debugger lets it go.
    pub wait_for_debugger: bool,
    /// The emulated host only boots the guest until its init is ready, which may take this long.
    pub boot_for_warm_start: Option<Duration>,
}

#[derive(Debug, Clone)]
pub struct Launch {
    pub settings: Settings,
    pub kernel: Blob,
    pub initrd: Option<Blob>,
    pub modules: Vec<Blob>,
}

impl Launch {
    /// Checks all that can be checked before anything is started.
    pub fn new(image: &Image, overrides: &Overrides) -> Result<Self, BackendError> {
        let name = overrides.kernel_name.as_ref().map(|path| path.display().to_string());
        let name = name.or_else(|| image.name.clone()).unwrap_or_else(|| "the kernel".into());
        let unbootable = |cause| BackendError::Boot { name: name.clone(), cause };
        let kernel = Kernel::recognise(&image.kernel).map_err(unbootable)?;
        let is_linux = kernel.is_linux();

        let cpus = overrides.cpus.or(image.cpus).unwrap_or(1);
        if !(1..=MAX_CPUS).contains(&cpus) {
            return Err(BackendError::Cpus(cpus));
        }
        // An initrd is in RAM twice while it is unpacked, and may have been compressed.
        let initrd_room =
            image.initrd.as_ref().map_or(0, |initrd| (4 * initrd.len() as u64) >> 27 << 27);
        let memory = overrides
            .memory
            .or(image.memory)
            .unwrap_or(if is_linux { LINUX_MEMORY } else { OTHER_MEMORY } + initrd_room);
        if memory > MAX_MEMORY {
            return Err(BackendError::Memory { max_gib: MAX_MEMORY >> 30 });
        }
        let features =
            image.cpu_features.iter().chain(&overrides.cpu_features).map(|feature| feature.parse());
        let vm = VmConfig {
            cpus,
            memory: memory.next_multiple_of(1 << 20),
            cpu_features: features.collect::<Result<_, _>>().map_err(BackendError::CpuFeature)?,
            mailbox: image.has_our_init,
            program_input: image.runs_program,
            disks: image.disks.iter().map(|disk| DiskConfig::new(disk, image.write_disk)).collect(),
            shares: image.shares.clone(),
            share_port: None,
        };
        let opened: Result<Vec<_>, _> = vm.disks.iter().map(DiskConfig::open).collect();
        drop(opened.map_err(VmError::from)?);
        let devices = vm.disks.len() + vm.shares.len();
        if devices > PCI_DEVICES {
            return Err(VmError::TooManyDevices(devices).into());
        }
        FileServer::open_all(&vm.shares).map_err(VmError::from)?;
        let settings = Settings {
            vm,
            cmdline: image.cmdline.clone(),
            modules: image
                .boot_modules
                .iter()
                .map(|(bytes, line)| (bytes.len() as u64, line.clone()))
                .collect(),
            is_linux,
            runs_program: image.runs_program,
            vmlinux: overrides.vmlinux.clone(),
            outer_kernel: overrides.outer_kernel.clone(),
            os: guest_os(image, overrides, is_linux)?,
            timeout: overrides.timeout.or(image.timeout),
            capture: None,
            wait_for_debugger: false,
            boot_for_warm_start: None,
        };
        let modules = image.boot_modules.iter().map(|(bytes, _)| bytes.clone()).collect();
        let launch =
            Self { settings, kernel: image.kernel.clone(), initrd: image.initrd.clone(), modules };
        kernel.check_fit(&launch.source(), memory).map_err(unbootable)?;
        Ok(launch)
    }

    pub fn source(&self) -> BootSource<'_> {
        BootSource {
            kernel: &self.kernel,
            initrd: self.initrd.as_deref(),
            cmdline: &self.settings.cmdline,
            modules: (self.modules.iter().zip(&self.settings.modules))
                .map(|(bytes, (_, line))| (&**bytes, &**line))
                .collect(),
        }
    }

    pub fn starts_in_32_bit_mode(&self) -> bool {
        match Kernel::recognise(&self.kernel) {
            Ok(Kernel::Multiboot(_)) => true,
            Ok(Kernel::Elf(elf)) => !elf.is_64,
            _ => false,
        }
    }
}

/// The types in the file of `--vmlinux`.
pub fn read_vmlinux(path: &Path) -> Result<Layout, BackendError> {
    let layout = Layout::from_vmlinux(&Blob::open(path)?);
    layout.map_err(|cause| BackendError::Vmlinux { path: path.into(), cause })
}

fn guest_os(
    image: &Image,
    overrides: &Overrides,
    is_linux: bool,
) -> Result<OsConfig, BackendError> {
    let (name, text) = match &overrides.os_profile {
        Some(path) => (path.display().to_string(), Some(read_text(path)?)),
        None => ("of the image".into(), image.profile.clone()),
    };
    match (&overrides.vmlinux, is_linux && text.is_none()) {
        (Some(path), true) => Ok(OsConfig::Linux(Some(Box::new(read_vmlinux(path)?)))),
        (Some(_), false) => Err(BackendError::VmlinuxUnused),
        (None, true) => Ok(OsConfig::Linux(None)),
        (None, false) => match Profile::resolve(&image.kernel, text.as_deref()) {
            Ok(profile) => Ok(OsConfig::Profiled(Box::new(profile))),
            Err(cause) => Err(BackendError::Profile { name, cause }),
        },
    }
}
