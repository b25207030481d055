//! The files of the outer machine. Its initramfs only loads modules and then waits for our binary
//! on the port, so one saved state serves every build of guestscope.

use crate::backend::BackendError;
use crate::image::{self, Archive, Blob, Cache, ImageError, KernelPackage};
use std::path::{Path, PathBuf};

const MODULES: [&str; 3] = ["virtio_pci", "virtio_console", "kvm-amd"];
pub const CMDLINE: &str = "console=ttyS0 quiet panic=-1 cryptomgr.notests mitigations=off nokaslr tsc=reliable \
    init_on_alloc=0 nowatchdog rdinit=/init";
/// What the outer machine writes to the port when it waits for the binary.
pub const READY: &[u8] = b"ready\n";

pub const INIT: &str = r#"#!/bin/busybox sh
b=/bin/busybox
$b mount -t devtmpfs dev /dev
$b mount -t proc proc /proc
$b mount -t sysfs sys /sys
$b mount -t tracefs trace /sys/kernel/tracing 2> /dev/null
for module in /modules/*; do [ ! -e "$module" ] || $b insmod "$module"; done
$b rm -r /modules
# Halted vCPUs must not spin on the few processors that there are.
echo 0 > /sys/module/kvm/parameters/halt_poll_ns
until [ -e /dev/vport*p1 ]; do $b usleep 5000; done
port=$(echo /dev/vport*p1)
exec 3<> "$port"
echo ready >&3
$b cpio -idu <&3 2> /dev/null
# The emulator runs `rep movsb` a byte at a time, and a page fault costs as much as copying the page.
tunables=glibc.cpu.x86_rep_movsb_threshold=0x7fffffff:glibc.cpu.x86_rep_stosb_threshold=0x7fffffff
export GLIBC_TUNABLES=$tunables:glibc.malloc.mmap_threshold=0x1000000:glibc.malloc.trim_threshold=0x1000000
GUESTSCOPE_IS_EMULATED_HOST=1 exec /guestscope <&3
"#;

/// The file that `--outer-kernel` gave, or else the one that the environment names.
pub fn kernel_file(flag: Option<&Path>) -> Option<PathBuf> {
    let variable = std::env::var_os("GUESTSCOPE_OUTER_KERNEL").filter(|path| !path.is_empty());
    flag.map(Path::to_owned).or(variable.map(PathBuf::from))
}

pub struct OuterKernel {
    pub linux: KernelPackage,
    /// They change whenever the kernel or one of the modules that we load does.
    pub hashes: Vec<String>,
}

impl OuterKernel {
    /// The kernel in `file`, or else the stock kernel.
    pub fn find(cache: &Cache, file: Option<&Path>) -> Result<Self, BackendError> {
        let linux = match file {
            Some(path) => KernelPackage::from_file(path)?,
            None => image::stock_kernel(cache)?,
        };
        if linux.release.is_empty() {
            return Err(ImageError::OuterKernelNotLinux { path: linux.image }.into());
        }
        let mut hashes = vec![linux.sha256().to_owned()];
        if !linux.is_packaged() {
            // A module can be built again while its kernel stays the same.
            for (_, module) in modules(&linux)? {
                hashes.push(Blob::new(module).sha256().to_owned());
            }
        }
        Ok(Self { linux, hashes })
    }

    pub fn initramfs(&self, cache: &Cache) -> Result<Vec<u8>, BackendError> {
        let mut archive = Archive::new();
        for folder in ["/dev", "/proc", "/sys", "/modules"] {
            archive.add_dir(folder);
        }
        archive.add_file("/init", 0o755, INIT.into());
        archive.add_program(&image::Busybox::stock(cache)?.path, "/bin/busybox")?;
        for (order, (name, bytes)) in modules(&self.linux)?.into_iter().enumerate() {
            archive.add_file(&format!("/modules/{order:02}-{name}.ko"), 0o644, bytes);
        }
        Ok(archive.finish())
    }
}

fn modules(linux: &KernelPackage) -> Result<Vec<(String, Vec<u8>)>, ImageError> {
    linux.modules(&MODULES).map_err(|error| match error {
        ImageError::NoModule { name, release } => {
            ImageError::OuterKernelLacksModule { path: linux.image.clone(), name, release }
        }
        other => other,
    })
}

/// This binary and its libraries.
pub fn agent_archive() -> Result<Vec<u8>, BackendError> {
    let mut archive = Archive::new();
    archive.add_program("/proc/self/exe".as_ref(), "/guestscope")?;
    Ok(archive.finish())
}
