//! Why a virtual machine could not be made or run.

use crate::x86::PhysAddr;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum VmError {
    #[error(
        "{path} does not exist: load kvm_intel or kvm_amd, or enable virtualisation in the firmware"
    )]
    KvmMissing { path: String },
    #[error(
        "no permission to open {path}: join its group with `sudo usermod -aG kvm $USER` and log in again"
    )]
    KvmForbidden { path: String },
    #[error("{path} is not a usable KVM device: {cause}")]
    KvmUnopenable { path: String, cause: io::Error },
    #[error("{path} is not a usable KVM device: it does not answer KVM's ioctls")]
    NotKvm { path: String },
    #[error("{path} is not a usable KVM device: it lacks KVM_CAP_SYNC_REGS (Linux 4.17)")]
    KvmTooOld { path: String },
    #[error("KVM could not {what}: {cause}")]
    Kvm { what: &'static str, cause: io::Error },
    #[error("cannot reserve {mib} MiB for the guest: {cause}; give a smaller --memory")]
    Reserve { mib: u64, cause: vm_memory::mmap::FromRangesError },
    #[error("this host cannot give a guest the CPU feature {0}")]
    FeatureMissing(String),
    #[error(
        "cannot enable the CPU feature {0}: an earlier item of the list hides it, or a feature that it needs"
    )]
    FeatureHidden(String),
    #[error("KVM refuses the initial value of MSR {0:#x}")]
    MsrRefused(u32),
    #[error("the saved state is not that of this machine")]
    BadState,
    #[error("cannot map the saved RAM: {0}")]
    MapSaved(io::Error),
    #[error("the guest used its devices too much while it booted")]
    TooManyAccesses,
    #[error("a guest can have {most} disks and shares in all, not {0}", most = super::layout::PCI_DEVICES)]
    TooManyDevices(usize),
    #[error("cannot start a device's confined thread (this needs CONFIG_SECCOMP_FILTER): {0}")]
    DeviceThread(io::Error),
    #[error(transparent)]
    Share(#[from] super::share::ShareError),
    #[error(transparent)]
    Boot(#[from] BootError),
    #[error(transparent)]
    Disk(#[from] crate::image::disk::DiskError),
}

/// Why a kernel cannot be booted. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error(
        "it is {0}, not a kernel: give a bzImage (vmlinuz), a vmlinux, a Multiboot kernel or a freestanding x86 ELF file"
    )]
    NotAKernel(&'static str),
    #[error("the kernel file is damaged: it is cut short, at {length} bytes")]
    Truncated { length: usize },
    #[error("the kernel file is damaged: {0}")]
    BadElf(object::Error),
    #[error("the kernel file is damaged: {0}")]
    BadBzImage(linux_loader::loader::Error),
    #[error("the kernel file is damaged: a relocation lies outside the kernel")]
    BadRelocation,
    #[error("this Linux kernel has no 64-bit entry point: build it for x86-64")]
    Linux32Bit,
    #[error("it has no Multiboot header, so it takes no boot modules")]
    ModulesWithoutMultiboot,
    #[error(transparent)]
    Multiboot(#[from] MultibootError),
    #[error("the guest has too little memory: it needs at least {} MiB and has {} MiB; raise --memory", .needed.div_ceil(1 << 20), .available >> 20)]
    TooLittleMemory { needed: u64, available: u64 },
    #[error("the initrd is too large for the memory that the kernel can reach at boot")]
    InitrdTooLarge,
    #[error(
        "a segment is to be loaded at physical address {0}, where there is no RAM for it; link the kernel to lie between 1 MiB and 3 GiB"
    )]
    BadLoadAddress(PhysAddr),
    #[error("the kernel command line has {length} bytes, and this kernel takes {limit}")]
    CmdlineTooLong { length: usize, limit: usize },
}

#[derive(Debug, thiserror::Error)]
pub enum MultibootError {
    #[error("the kernel file is damaged: its Multiboot header is cut short")]
    TruncatedHeader,
    #[error(
        "the kernel file is damaged: the addresses in its Multiboot header lie outside the file"
    )]
    BadAddresses,
    #[error(
        "its Multiboot header must be aligned and in the first 8 KiB of the file (32 KiB for Multiboot 2); place it first in the linker script"
    )]
    MisplacedHeader,
    #[error(
        "its Multiboot header sets a flag from 3 to 15, which the specification does not define"
    )]
    UnknownFlag,
    #[error("its Multiboot 2 header has a required tag that the specification does not define")]
    UnknownTag,
    #[error("a Multiboot kernel must be an ELF file, or give its load addresses in its header")]
    NoAddresses,
    #[error("the Multiboot kernel has no entry point below 4 GiB")]
    NoEntry,
    #[error(
        "the command lines and section headers exceed the 500 KiB available for Multiboot's boot information"
    )]
    InfoTooLarge,
}

/// Names the KVM operation that failed.
pub trait KvmContext<T> {
    /// `what` completes "KVM could not ...".
    fn to(self, what: &'static str) -> Result<T, VmError>;
}

impl<T, E: Into<io::Error>> KvmContext<T> for Result<T, E> {
    fn to(self, what: &'static str) -> Result<T, VmError> {
        self.map_err(|cause| VmError::Kvm { what, cause: cause.into() })
    }
}
