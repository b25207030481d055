//! The ways in which finding a Linux kernel, and reading its structures, can fail.

use super::TurnedOff;
use crate::x86::{MemoryError, VirtAddr};

/// Why no usable Linux kernel was found.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FindError {
    #[error("the vCPU maps no x86-64 Linux kernel: it runs another OS, or is too early in boot")]
    NoKernel,
    #[error("the kernel has no readable kallsyms table; Linux needs CONFIG_KALLSYMS=y")]
    NoKallsyms,
    #[error(
        "the kernel's kallsyms lacks `{0}`; build it with CONFIG_KALLSYMS_ALL=y, or pass --vmlinux"
    )]
    MissingSymbol(&'static str),
    #[error("this partial dump holds none that can be found")]
    NotInDump,
    #[error("its memory holds several kernels, and only registers could tell which one runs")]
    SeveralKernels,
    #[error("--vmlinux is a different build from the guest's kernel, which is \"{running}\"")]
    WrongVmlinux { running: String },
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// Why one of the kernel's structures could not be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    TurnedOff(#[from] Box<TurnedOff>),
    #[error("the layout of the kernel's tasks is unknown: {0}")]
    NoLayout(String),
    #[error(
        "the offset `{0}` is unknown for this kernel; build it with CONFIG_DEBUG_INFO_BTF=y, \
         or pass --vmlinux"
    )]
    UnknownOffset(&'static str),
    #[error("the kernel has no symbol `{0}`")]
    MissingSymbol(&'static str),
    #[error("the kernel's {what} is damaged: it loops at {at}")]
    Loop { what: &'static str, at: VirtAddr },
    #[error("the kernel's {what} is damaged: it has more than {limit} entries")]
    TooLong { what: &'static str, limit: usize },
    #[error("the kernel's {what} is damaged: {cause}")]
    BadPointer { what: &'static str, cause: MemoryError },
    #[error("the kernel's {what} at {at} is damaged")]
    Damaged { what: &'static str, at: VirtAddr },
    #[error("the kernel names the object at {0} in a way that this release does not know")]
    UnknownNaming(VirtAddr),
}

impl ReadError {
    /// A pointer in the kernel's `what` could not be followed.
    pub(super) fn bad_pointer(what: &'static str, cause: MemoryError) -> Self {
        if cause.is_the_dumps_fault() { cause.into() } else { Self::BadPointer { what, cause } }
    }
}

/// The optional offset `$field` of a layout, or an early return that names it.
macro_rules! need {
    ($layout:ident.$field:ident) => {
        $layout.$field.ok_or($crate::guest::linux::ReadError::UnknownOffset(stringify!($field)))?
    };
}
pub(super) use need;
