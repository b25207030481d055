//! Why a guest could not be started, reached or recorded.

use super::attach::AttachError;
use super::kvm::sources::SourceError;
use crate::capture::CaptureError;
use crate::guest::inspect::InspectError;
use crate::guest::profile::ProfileError;
use crate::image::ImageError;
use crate::trace::GuestText;
use crate::util::SpawnError;
use crate::vmm::{MAX_CPUS, VmError, boot::BootError};
use std::{fmt, io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error(transparent)]
    Vm(#[from] VmError),
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Inspect(#[from] InspectError),
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    #[error("cannot boot {name}: {cause}")]
    Boot { name: String, cause: BootError },
    #[error("cannot use the OS profile {name}: {cause}")]
    Profile { name: String, cause: ProfileError },
    #[error("a guest can have from 1 to {MAX_CPUS} vCPUs, not {0}")]
    Cpus(u16),
    #[error("a guest can have at most {max_gib}G of memory")]
    Memory { max_gib: u64 },
    #[error(transparent)]
    CpuFeature(crate::vmm::UnknownFeature),
    #[error("cannot use {} as --vmlinux: {cause}", .path.display())]
    Vmlinux { path: PathBuf, cause: crate::guest::linux::VmlinuxError },
    #[error("--vmlinux is for a Linux guest without an OS profile")]
    VmlinuxUnused,
    #[error("this machine's KVM {0}; use --host emulated")]
    Unsuitable(KvmLimit),
    #[error("the guest is already being recorded")]
    AlreadyRecording,
    #[error("the guest has ended")]
    Ended,
    #[error("the guest ended before its init was ready")]
    EndedBeforeReady,
    #[error("the guest crashed before its init was ready: {0}")]
    CrashedBeforeReady(GuestText),
    #[error("the guest's init was not ready after {0} s")]
    NotReadyInTime(u64),
    #[error("the start was interrupted")]
    Interrupted,
    #[error("the guest has no vCPU {0}")]
    NoVcpu(usize),
    #[error("the answer is too large; save a dump with `inspect dump`, and inspect that")]
    AnswerTooLarge,
    #[error("that request is not supported over this connection to the guest")]
    Unsupported,
    #[error(
        "the emulated host needs qemu-system-x86_64, which is not on PATH: install it with `{0}`"
    )]
    NoQemu(&'static str),
    #[error("the emulated host {what}{}", if .log.is_empty() { String::new() } else { format!("; its console ended with:\n{}", .log) })]
    Emulator { what: String, log: String },
    /// The text of an error on the machine's side.
    #[error("{0}")]
    Reported(String),
    #[error("the connection to the guest was lost: {0}")]
    Lost(String),
    #[error("cannot {what}: {cause}")]
    Io { what: &'static str, cause: io::Error },
    #[error("cannot write the dump {}: {cause}; free some space, or choose another place", .path.display())]
    Dump { path: PathBuf, cause: io::Error },
}

/// Why a KVM that works will not do for one guest. The text completes "this machine's KVM ...".
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum KvmLimit {
    #[error("cannot run Linux: it emulates ring 0, and lacks instructions that Linux needs")]
    Linux,
    #[error("cannot single-step user programs")]
    ProgramSteps,
    #[error(
        "has no trace event for VM exits, which -e vmexit needs: only kvm_intel and kvm_amd do"
    )]
    Exits,
    #[error(
        "has no 32-bit paging, which this kernel may use (if it does not, --host native is quicker)"
    )]
    LegacyPaging,
}

impl BackendError {
    /// `what` completes "cannot ...".
    pub fn io(what: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { what, cause }
    }

    pub fn unexpected(reply: impl fmt::Debug) -> Self {
        Self::Lost(format!("an unexpected reply to a request: {:.60}", format!("{reply:?}")))
    }
}
