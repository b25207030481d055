//! The answers about what processes have.

use crate::guest::inspect::{Attribution, Hex, Text};
use crate::guest::linux::process::Ids;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, net::IpAddr};

/// One entry for each process, and one more for each thread that differs from the others.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerProcess<T> {
    pub processes: Vec<T>,
    /// What could not be read.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    #[serde(flatten)]
    pub task: Attribution,
    pub env: Vec<Text>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenFiles {
    #[serde(flatten)]
    pub task: Attribution,
    pub exe: Option<Text>,
    pub cwd: Option<Text>,
    pub root: Option<Text>,
    pub files: Vec<OpenFile>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenFile {
    pub fd: u32,
    pub kind: String,
    pub path: Option<Text>,
    /// Those of `open`, with `O_CLOEXEC` as it is now.
    pub flags: u32,
    pub position: i64,
    pub device: String,
    pub inode: u64,
    pub mount_id: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    #[serde(flatten)]
    pub task: Attribution,
    pub uid: Ids,
    pub gid: Ids,
    pub groups: Vec<u32>,
    pub capabilities: Capabilities,
    pub no_new_privs: bool,
    pub seccomp: u32,
    pub namespaces: BTreeMap<String, u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    pub inheritable: Hex,
    pub permitted: Hex,
    pub effective: Hex,
    pub bounding: Hex,
    pub ambient: Hex,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sockets {
    pub sockets: Vec<Socket>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Socket {
    pub protocol: Text,
    pub family: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: String,
    pub local_address: Option<IpAddr>,
    pub local_port: Option<u16>,
    pub remote_address: Option<IpAddr>,
    pub remote_port: Option<u16>,
    pub path: Option<Text>,
    pub inode: Option<u64>,
    pub uid: Option<u32>,
    pub net_namespace: Option<u32>,
    pub owners: Vec<Owner>,
    /// Of the other end of a Unix socket.
    pub peer_inode: Option<u64>,
    /// The first owner of that end.
    pub peer: Option<Owner>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub pid: u32,
    pub name: Text,
    pub fd: u32,
}

/// A thread that no vCPU runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedThread {
    pub task: Attribution,
    pub state: Option<char>,
    pub bits: Option<u8>,
    /// The program's, as it entered the kernel. A kernel thread has none.
    pub regs: Option<BTreeMap<String, Hex>>,
    pub symbol: Option<Text>,
    /// The number of the system call that it is in.
    pub syscall: Option<u32>,
    /// The kernel's, as it switched to another task.
    pub kernel_regs: BTreeMap<String, Hex>,
    /// Why some of them are missing.
    pub unreadable: Option<String>,
}
