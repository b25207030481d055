//! What is known about a recording before its first event.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Where a guest ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostKind {
    /// On this machine's `/dev/kvm`.
    #[default]
    Native,
    /// On KVM inside QEMU's emulator: counts are true, times are the emulator's.
    Emulated,
    /// A host that only a later release has.
    #[serde(other)]
    Unknown,
}

/// The start of a trace. It is stored as JSON, so later releases can add fields.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The guestscope release that recorded it.
    pub version: String,
    pub command_line: Vec<String>,
    pub started_unix_ns: u64,
    pub host: HostKind,
    /// The host's kernel, processor and the like, for people to read.
    pub host_facts: BTreeMap<String, String>,
    pub vcpus: u16,
    pub memory_bytes: u64,
    pub image_name: Option<String>,
    pub image_sha256: Option<String>,
    /// Whether the guest was already running when the recording began.
    pub joined_late: bool,
    /// Whether the guest was restored from a snapshot, and did not boot.
    pub warm: bool,
    /// The events that were asked for, as `-e` spells them.
    pub events: Vec<String>,
    /// Timer samples a second on each vCPU; 0 for none.
    pub sample_hz: u32,
    /// The `--pt` mode, if there is Intel PT in the trace.
    pub pt: Option<String>,
    /// Whether all of that comes at the end, long after what it tells of.
    pub pt_snapshot: bool,
}
