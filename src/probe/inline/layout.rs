//! What lies where in side memory. Its first part is read-only to the guest, and holds the stubs and
//! all that they trust. The guest can write to the rest, so nothing there is believed or followed.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const HUGE_PAGE: u64 = 2 << 20;
/// Linux leaves the 16 MiB below its image unmapped. From here a 32-bit distance reaches the
/// kernel, its modules and its per-CPU offsets.
pub const BASE: u64 = 0xffff_ffff_8020_0000;

// The rest are offsets from the start of side memory.
pub const CODE_END: u64 = HUGE_PAGE;
/// It shares its page with the first vCPUs, since each page costs a stub a miss in the TLB.
pub const CALL_CLASSES: u64 = CODE_END;
pub const VCPU_SETTINGS: u64 = CALL_CLASSES + 0x400;
pub const TASK_SETTINGS: u64 = CALL_CLASSES + 0x2000;
pub const WRITABLE: u64 = 2 * HUGE_PAGE;
pub const VCPU_STATES: u64 = WRITABLE;
pub const TASK_STATES: u64 = VCPU_STATES + 0x1000;
pub const RINGS: u64 = TASK_STATES + TASK_SLOTS as u64 * STRIDE;

/// From one vCPU or task to the next, in each of their tables. It is a cache line.
pub const STRIDE: u64 = 64;
pub const TASK_SLOTS: u32 = 1 << 14;
/// A task lies in one of the slots of its bucket. If all are taken, its probes exit.
pub const BUCKET_SLOTS: u32 = 8;
pub const HASH_FACTOR: u32 = 0x61c8_8647;
pub const HASH_SHIFT: u32 = 32 - (TASK_SLOTS / BUCKET_SLOTS).ilog2();
pub const RING_BYTES: u32 = 128 << 10;
/// A record has only as many of its values as it needs.
pub const MAX_RECORD: u32 = size_of::<Record>() as u32;
pub const HEADER_BYTES: u32 = std::mem::offset_of!(Record, values) as u32;

/// The first slot of the bucket of the task at `address`.
pub fn first_slot(address: u64) -> u32 {
    (((address >> 6) as u32).wrapping_mul(HASH_FACTOR) >> HASH_SHIFT) * BUCKET_SLOTS
}

/// Where this position of a ring lies. Positions count bytes from the start of the recording.
pub fn ring_place(vcpu: usize, position: u32) -> u64 {
    RINGS + vcpu as u64 * u64::from(RING_BYTES) + u64::from(position % RING_BYTES)
}

/// The position of the record after one that ends at `end`. None is split by the ring's end.
pub fn next_position(end: u32) -> u32 {
    let fits = end % RING_BYTES <= RING_BYTES - MAX_RECORD;
    if fits { end } else { (end | (RING_BYTES - 1)).wrapping_add(1) }
}

/// The size of side memory. It has room for a record at any head that the guest may set.
pub fn size(vcpus: usize) -> u64 {
    (ring_place(vcpus, 0) + u64::from(MAX_RECORD)).next_multiple_of(HUGE_PAGE)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct VcpuSettings {
    pub gs_base: u64,
    /// A stub exits if it finds other values.
    pub cr0: u64,
    pub cr4: u64,
    /// The stubs of any other generation do nothing. A task can stay in one for any time.
    pub generation: u32,
    /// Counts the readings of the rings.
    pub epoch: u32,
    /// The position of the first record that has not been read.
    pub tail: u32,
    pub unused: u32,
}

#[repr(C)]
pub struct VcpuState {
    /// The TSC when a stub last read CR4.
    pub cr4_read_at: u64,
    /// The position of the next record.
    pub head: u32,
    /// The epoch that a stub last saw, and the position of the first record since it began.
    pub epoch: u32,
    pub epoch_start: u32,
    /// Not zero while a stub runs. Another one, in an NMI, then exits.
    pub busy: u32,
    /// The slot of the task that the last switch gave.
    pub switched_to: u32,
}

/// A task as the trace has it. A stub that finds the task changed exits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct TaskSettings {
    /// Zero in a free slot.
    pub address: u64,
    pub mm: u64,
    /// Where its system calls save its registers; zero before the first.
    pub frame: u64,
    pub name: [u8; 16],
    pub id: u32,
    pub tid: u32,
    pub selected: u32,
    pub bits: u32,
}

/// What stubs and exits both change. Only the vCPU that runs the task does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TaskState {
    pub run_delay: u64,
    pub voluntary_switches: u64,
    /// One of the constants below.
    pub call: u64,
}

impl TaskState {
    pub const NO_CALL: u64 = 0;
    /// The task is in a system call of whose return only the result is recorded.
    pub const PLAIN_CALL: u64 = 1;
    /// The call's return takes an exit.
    pub const EXITING_CALL: u64 = 2;
}

#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// A [`RecordKind`].
    pub kind: u8,
    /// How many values it has. The others count as zero.
    pub count: u8,
    /// The low bits of its position in words, which tell it from what the ring held before.
    pub position: u16,
    /// The id of the running task.
    pub task: u32,
    pub tsc: u64,
    pub cr3: u64,
    pub values: [u64; 12],
}

/// Each with what its values are. A truth value is 0, 1, or [`UNKNOWN`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordKind {
    /// The previous task's id, whether it could have run on, and the new task's total wait now and before.
    Switch = 1,
    /// The new root.
    Root,
    /// The target's id, and whether an interrupt wakes it.
    Wakeup,
    /// The number, with the magic number of a descriptor's file system in the upper half; that
    /// descriptor's inode; and the arguments.
    CallEntry,
    /// The result.
    CallReturn,
    /// The address, the error code and the instruction.
    Fault,
    /// Six arguments, RSP, RFLAGS, CR2, RIP, the event's index with the task's width in the upper
    /// half, and the symbol's id.
    Function,
}

pub const UNKNOWN: u64 = u64::MAX;

impl RecordKind {
    pub fn of(number: u8) -> Option<Self> {
        use RecordKind::*;
        let all = [Switch, Root, Wakeup, CallEntry, CallReturn, Fault, Function];
        all.into_iter().find(|&kind| kind as u8 == number)
    }
}
