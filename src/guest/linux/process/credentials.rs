//! Who a thread is and what it may do: its ids, capabilities and namespaces. Ids are those of the
//! first user namespace.

use super::ProcessReader;
use crate::guest::linux::tasks::{MAX_NAMESPACE_DEPTH, UPID_SIZE};
use crate::guest::linux::{ReadError, error::need};
use crate::x86::VirtAddr;
use serde::{Deserialize, Serialize};

/// NGROUPS_MAX.
const MAX_GROUPS: usize = 65_536;
/// A bit of `task_struct.atomic_flags`.
const NO_NEW_PRIVILEGES: u64 = 1 << 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub filesystem: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Credentials {
    pub uid: Ids,
    pub gid: Ids,
    pub groups: Vec<u32>,
    /// The inheritable, permitted, effective, bounding and ambient sets.
    pub capabilities: [u64; 5],
    pub no_new_privs: bool,
    pub seccomp: u32,
    /// The inode number of each, under its name in /proc/PID/ns.
    pub namespaces: Vec<(&'static str, u32)>,
}

impl ProcessReader<'_> {
    fn cred(&self, task: VirtAddr) -> Result<VirtAddr, ReadError> {
        let layout = self.layout;
        Ok(self.space.pointer(task + need!(layout.task_cred))?)
    }

    fn ids(&self, cred: VirtAddr, offsets: [u64; 4]) -> Result<Ids, ReadError> {
        let [real, effective, saved, filesystem] = offsets.map(|at| self.space.u32(cred + at));
        Ok(Ids { real: real?, effective: effective?, saved: saved?, filesystem: filesystem? })
    }

    pub fn user_ids(&self, task: VirtAddr) -> Result<Ids, ReadError> {
        let it = self.layout;
        let cred = self.cred(task)?;
        self.ids(
            cred,
            [need!(it.cred_uid), need!(it.cred_euid), need!(it.cred_suid), need!(it.cred_fsuid)],
        )
    }

    pub fn group_ids(&self, task: VirtAddr) -> Result<Ids, ReadError> {
        let it = self.layout;
        let cred = self.cred(task)?;
        self.ids(
            cred,
            [need!(it.cred_gid), need!(it.cred_egid), need!(it.cred_sgid), need!(it.cred_fsgid)],
        )
    }

    pub fn credentials(&self, task: VirtAddr) -> Result<Credentials, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let cred = self.cred(task)?;
        let seccomp = layout.task_seccomp.map(|mode| space.u32(task + mode)).transpose()?;
        Ok(Credentials {
            uid: self.user_ids(task)?,
            gid: self.group_ids(task)?,
            groups: self.groups(cred)?,
            capabilities: [
                space.u64(cred + need!(layout.cred_inheritable))?,
                space.u64(cred + need!(layout.cred_permitted))?,
                space.u64(cred + need!(layout.cred_effective))?,
                space.u64(cred + need!(layout.cred_bounding))?,
                space.u64(cred + need!(layout.cred_ambient))?,
            ],
            no_new_privs: space.u64(task + need!(layout.task_atomic_flags))? & NO_NEW_PRIVILEGES
                != 0,
            seccomp: seccomp.unwrap_or(0),
            namespaces: self.namespaces(task, cred)?,
        })
    }

    fn groups(&self, cred: VirtAddr) -> Result<Vec<u32>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let groups = space.pointer(cred + need!(layout.cred_groups))?;
        let count = space.u32(groups + need!(layout.groups_count))? as usize;
        if count > MAX_GROUPS {
            return Err(ReadError::TooLong { what: "list of groups", limit: MAX_GROUPS });
        }
        let bytes = space.bytes(groups + need!(layout.groups_ids), count * 4)?;
        Ok(bytes.as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).collect())
    }

    /// A kind that the kernel was built without has no type, or no pointer.
    fn namespaces(
        &self,
        task: VirtAddr,
        cred: VirtAddr,
    ) -> Result<Vec<(&'static str, u32)>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        // A task gives these up as it exits.
        let proxy = space.nullable(task + need!(layout.task_namespaces))?;
        let in_proxy = |offset: Option<u64>| Some(proxy? + offset?);
        let pointers = [
            ("cgroup", in_proxy(layout.proxy_cgroup), layout.cgroup_namespace_id),
            ("ipc", in_proxy(layout.proxy_ipc), layout.ipc_namespace_id),
            ("mnt", in_proxy(layout.proxy_mnt), layout.mnt_namespace_id),
            ("net", in_proxy(layout.proxy_net), layout.net_namespace_id),
            ("pid", self.own_pid(task)?.map(|own| own + 8), layout.pid_namespace_id),
            ("pid_for_children", in_proxy(layout.proxy_child_pid), layout.pid_namespace_id),
            ("time", in_proxy(layout.proxy_time), layout.time_namespace_id),
            ("time_for_children", in_proxy(layout.proxy_child_time), layout.time_namespace_id),
            ("user", Some(cred + need!(layout.cred_namespace)), layout.user_namespace_id),
            ("uts", in_proxy(layout.proxy_uts), layout.uts_namespace_id),
        ];
        let mut namespaces = Vec::new();
        for (name, pointer, id) in pointers {
            if let Some((pointer, id)) = pointer.zip(id)
                && let Some(namespace) = space.nullable(pointer)?
            {
                namespaces.push((name, space.u32(namespace + id)?));
            }
        }
        Ok(namespaces)
    }

    /// The thread's id in its own pid namespace.
    pub fn own_id(&self, task: VirtAddr) -> Option<u32> {
        self.space.u32(self.own_pid(task).ok()??).ok()
    }

    /// The last `upid` of the task: its id in its own namespace, and a pointer to that.
    fn own_pid(&self, task: VirtAddr) -> Result<Option<VirtAddr>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let Some(pid) = space.nullable(task + need!(layout.task_thread_pid))? else {
            return Ok(None);
        };
        let level = space.u32(pid + need!(layout.pid_level))?;
        if level > MAX_NAMESPACE_DEPTH {
            return Err(ReadError::Damaged { what: "pid", at: pid });
        }
        Ok(Some(pid + need!(layout.pid_numbers) + u64::from(level) * UPID_SIZE))
    }
}
