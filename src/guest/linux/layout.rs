//! Where the members that we read lie in the kernel's structures. One table names them all, and
//! BTF, DWARF or inference fills it in.

use serde::{Deserialize, Serialize};

/// The bit of `task_struct.flags` that marks a kernel thread.
pub const PF_KTHREAD: u32 = 0x0020_0000;

/// A source of type information.
pub(super) trait Types {
    /// The offset of the member that `path` reaches, looking inside anonymous members too.
    fn offset(&self, structure: &str, path: &[&str]) -> Option<u64>;
    fn size(&self, structure: &str) -> Option<u64>;
}

/// No structure that we read comes near this size.
const MAX_OFFSET: u64 = 1 << 20;

/// Answers `struct.member.member` with an offset, and a bare `struct` with its size. Spellings
/// from different releases are separated by `|`.
pub(super) fn query(types: &dyn Types, spellings: &str) -> Option<u64> {
    let answer = spellings.split('|').find_map(|spelling| match spelling.split_once('.') {
        Some((structure, path)) => types.offset(structure, &path.split('.').collect::<Vec<_>>()),
        None => types.size(spelling),
    });
    answer.filter(|&offset| offset < MAX_OFFSET)
}

/// What a vmlinux file knows besides its types.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    /// Its `linux_banner`, which tells it from other builds.
    pub(super) banner: Vec<u8>,
    /// The link-time address of `_stext`.
    pub(super) text: u64,
    /// The variables that we read, for a kernel without CONFIG_KALLSYMS_ALL.
    pub(super) variables: Vec<(String, u64)>,
}

macro_rules! layout {
    (
        required { $($required:ident: $required_query:literal,)* }
        optional { $($optional:ident: $optional_query:literal,)* }
    ) => {
        /// Offsets and sizes in bytes. An optional one is absent where this kernel has no such
        /// member, or where it could not be inferred with certainty.
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Layout {
            $(#[doc = concat!("`", $required_query, "`")] pub $required: u64,)*
            $(#[doc = concat!("`", $optional_query, "`")] pub $optional: Option<u64>,)*
            /// Present if the layout came from a vmlinux file.
            pub build: Option<Build>,
        }

        impl Layout {
            const QUERIES: &[&str] = &[$($required_query,)* $($optional_query,)*];

            /// Fails with the first required member that `types` lacks.
            pub(super) fn from_types(types: &dyn Types) -> Result<Self, &'static str> {
                Ok(Self {
                    $($required: query(types, $required_query).ok_or($required_query)?,)*
                    $($optional: query(types, $optional_query),)*
                    build: None,
                })
            }

            /// Each known offset, under the kernel's name for the member.
            pub fn offsets(&self) -> Vec<(&'static str, u64)> {
                let values = [$(Some(self.$required),)* $(self.$optional,)*];
                let named = Self::QUERIES.iter().zip(values);
                named.filter_map(|(name, value)| Some((*name, value?))).collect()
            }
        }
    };
}

layout! {
    required {
        task_pid: "task_struct.pid",
        task_tgid: "task_struct.tgid",
        task_comm: "task_struct.comm",
        task_mm: "task_struct.mm",
        task_tasks: "task_struct.tasks",
        task_real_parent: "task_struct.real_parent",
        mm_pgd: "mm_struct.pgd",
    }
    optional {
        task_state: "task_struct.__state|task_struct.state",
        task_flags: "task_struct.flags",
        task_stack: "task_struct.stack",
        task_run_delay: "task_struct.sched_info.run_delay",
        task_active_mm: "task_struct.active_mm",
        task_voluntary_switches: "task_struct.nvcsw",
        task_involuntary_switches: "task_struct.nivcsw",
        task_group_leader: "task_struct.group_leader",
        task_signal: "task_struct.signal",
        task_thread_node: "task_struct.thread_node",
        task_thread_pid: "task_struct.thread_pid",
        task_pid_links: "task_struct.pid_links",
        task_thread_sp: "task_struct.thread.sp",
        signal_thread_head: "signal_struct.thread_head",
        task_pending: "task_struct.pending.list",
        signal_pending: "signal_struct.shared_pending.list",
        sigqueue_list: "sigqueue.list",
        sigqueue_info: "sigqueue.info",

        pid_level: "pid.level",
        pid_tasks: "pid.tasks",
        pid_numbers: "pid.numbers",
        pid_namespace_root: "pid_namespace.idr.idr_rt.xa_head",
        xa_node_slots: "xa_node.slots",
        page_list: "ptdesc.pt_list|page.lru",
        page_mm: "ptdesc.pt_mm|page.pt_mm",
        log_info_size: "printk_info",
        log_header_size: "printk_log",
        hot_current_task: "pcpu_hot.current_task",
        hot_preempt_count: "pcpu_hot.preempt_count",
        kprobe_addr: "kprobe.addr",

        mm_arg_start: "mm_struct.arg_start",
        mm_users: "mm_struct.mm_users",
        mm_owner: "mm_struct.owner",
        mm_task_size: "mm_struct.task_size",
        mm_start_brk: "mm_struct.start_brk",
        mm_brk: "mm_struct.brk",
        mm_start_stack: "mm_struct.start_stack",
        mm_start_code: "mm_struct.start_code",
        mm_context_id: "mm_struct.context.ctx_id",
        mm_code_pages: "mm_struct.exec_vm",
        mm_tree_root: "mm_struct.mm_mt.ma_root",
        mm_list_head: "mm_struct.mmap",
        vma_start: "vm_area_struct.vm_start",
        vma_end: "vm_area_struct.vm_end",
        vma_next: "vm_area_struct.vm_next",
        vma_flags: "vm_area_struct.vm_flags",
        vma_pgoff: "vm_area_struct.vm_pgoff",
        vma_file: "vm_area_struct.vm_file",
        vma_ops: "vm_area_struct.vm_ops",
        vma_private: "vm_area_struct.vm_private_data",

        file_mount: "file.f_path.mnt",
        file_dentry: "file.f_path.dentry",
        file_inode: "file.f_inode",
        dentry_parent: "dentry.d_parent",
        dentry_name: "dentry.d_name.name",
        dentry_hashed: "dentry.d_hash.pprev",
        dentry_ops: "dentry.d_op",
        mount_vfsmount: "mount.mnt",
        mount_root: "mount.mnt.mnt_root",
        mount_parent: "mount.mnt_parent",
        mount_point: "mount.mnt_mountpoint",
        inode_number: "inode.i_ino",
        inode_size: "inode.i_size",
        file_cache: "file.f_mapping",
        cache_root: "address_space.i_pages.xa_head",
        folio_index: "folio.index|page.index",
        page_size: "page",
        inode_super: "inode.i_sb",
        super_device: "super_block.s_dev",
        super_magic: "super_block.s_magic",
        task_files: "task_struct.files",
        task_fs: "task_struct.fs",
        files_table: "files_struct.fdt",
        table_files: "fdtable.fd",
        fs_mount: "fs_struct.pwd.mnt",
        fs_dentry: "fs_struct.pwd.dentry",
        fs_root_mount: "fs_struct.root.mnt",
        fs_root_dentry: "fs_struct.root.dentry",
        table_close_on_exec: "fdtable.close_on_exec",
        file_flags: "file.f_flags",
        file_mode: "file.f_mode",
        file_position: "file.f_pos",
        file_private: "file.private_data",
        backing_mount: "backing_file.user_path.mnt",
        backing_dentry: "backing_file.user_path.dentry",
        mount_id: "mount.mnt_id",
        inode_mode: "inode.i_mode",
        inode_private: "inode.i_private",
        dentry_inode: "dentry.d_inode",
        dentry_private: "dentry.d_fsdata",
        dentry_naming: "dentry_operations.d_dname",
        dma_buffer_name: "dma_buf.name",
        namespace_ops: "ns_common.ops",
        namespace_kind: "proc_ns_operations.name",
        vma_shared: "vm_area_struct.shared",
        vma_name: "vm_area_struct.anon_name",
        vma_name_text: "anon_vma_name.name",

        mm_arg_end: "mm_struct.arg_end",
        mm_env_start: "mm_struct.env_start",
        mm_env_end: "mm_struct.env_end",
        mm_auxv: "mm_struct.saved_auxv",
        mm_exe: "mm_struct.exe_file",
        mm_resident: "mm_struct.rss_stat",
        mm_resident_words: "mm_struct.rss_stat.count",
        counter_size: "percpu_counter",
        counter_total: "percpu_counter.count",
        counter_per_cpu: "percpu_counter.counters",
        task_start: "task_struct.start_boottime|task_struct.real_start_time",
        clock_data: "tk_data.timekeeper",
        clock_to_real: "timekeeper.offs_real",
        clock_to_boot: "timekeeper.offs_boot",

        task_size: "task_struct",
        task_fs_base: "task_struct.thread.fsbase",
        task_gs_base: "task_struct.thread.gsbase",
        task_ds: "task_struct.thread.ds",
        task_es: "task_struct.thread.es",
        task_fs_selector: "task_struct.thread.fsindex",
        task_gs_selector: "task_struct.thread.gsindex",
        task_fpu: "task_struct.thread.fpu",
        fpu_inline_state: "fpu.state",
        fpu_state: "fpu.fpstate",
        fpu_state_registers: "fpstate.regs",

        task_cred: "task_struct.real_cred",
        task_atomic_flags: "task_struct.atomic_flags",
        task_seccomp: "task_struct.seccomp.mode",
        task_namespaces: "task_struct.nsproxy",
        cred_uid: "cred.uid",
        cred_euid: "cred.euid",
        cred_suid: "cred.suid",
        cred_fsuid: "cred.fsuid",
        cred_gid: "cred.gid",
        cred_egid: "cred.egid",
        cred_sgid: "cred.sgid",
        cred_fsgid: "cred.fsgid",
        cred_inheritable: "cred.cap_inheritable",
        cred_permitted: "cred.cap_permitted",
        cred_effective: "cred.cap_effective",
        cred_bounding: "cred.cap_bset",
        cred_ambient: "cred.cap_ambient",
        cred_groups: "cred.group_info",
        cred_namespace: "cred.user_ns",
        groups_count: "group_info.ngroups",
        groups_ids: "group_info.gid",
        proxy_cgroup: "nsproxy.cgroup_ns",
        proxy_ipc: "nsproxy.ipc_ns",
        proxy_mnt: "nsproxy.mnt_ns",
        proxy_net: "nsproxy.net_ns",
        proxy_child_pid: "nsproxy.pid_ns_for_children",
        proxy_time: "nsproxy.time_ns",
        proxy_child_time: "nsproxy.time_ns_for_children",
        proxy_uts: "nsproxy.uts_ns",
        cgroup_namespace_id: "cgroup_namespace.ns.inum",
        ipc_namespace_id: "ipc_namespace.ns.inum",
        mnt_namespace_id: "mnt_namespace.ns.inum",
        net_namespace_id: "net.ns.inum",
        pid_namespace_id: "pid_namespace.ns.inum",
        time_namespace_id: "time_namespace.ns.inum",
        user_namespace_id: "user_namespace.ns.inum",
        uts_namespace_id: "uts_namespace.ns.inum",

        net_list: "net.list",
        net_tcp: "net.ipv4.tcp_death_row.hashinfo",
        net_udp: "net.ipv4.udp_table",
        net_unix: "net.unx.table.buckets",
        tcp_connected: "inet_hashinfo.ehash",
        tcp_connected_mask: "inet_hashinfo.ehash_mask",
        tcp_listening_by_port: "inet_hashinfo.listening_hash",
        tcp_listening: "inet_hashinfo.lhash2",
        tcp_listening_mask: "inet_hashinfo.lhash2_mask",
        listening_size: "inet_listen_hashbucket",
        listening_head: "inet_listen_hashbucket.nulls_head|inet_listen_hashbucket.head",
        udp_buckets: "udp_table.hash",
        udp_mask: "udp_table.mask",
        udp_bucket_size: "udp_hslot",
        udp_bucket_head: "udp_hslot.head",
        socket_sock: "socket.sk",
        socket_inode: "socket_alloc.vfs_inode.i_ino",
        sock_link: "sock_common.skc_node",
        sock_family: "sock_common.skc_family",
        sock_state: "sock_common.skc_state",
        sock_protocol: "sock_common.skc_prot",
        sock_net: "sock_common.skc_net.net",
        sock_listener: "sock_common.skc_listener",
        sock_local_port: "sock_common.skc_num",
        sock_remote_port: "sock_common.skc_dport",
        sock_local_v4: "sock_common.skc_rcv_saddr",
        sock_remote_v4: "sock_common.skc_daddr",
        sock_local_v6: "sock_common.skc_v6_rcv_saddr",
        sock_remote_v6: "sock_common.skc_v6_daddr",
        sock_type: "sock.sk_type",
        sock_uid: "sock.sk_uid",
        sock_socket: "sock.sk_socket",
        time_wait_state: "inet_timewait_sock.tw_substate",
        protocol_name: "proto.name",
        unix_address: "unix_sock.addr",
        unix_peer: "unix_sock.peer",
        unix_address_length: "unix_address.len",
        unix_address_name: "unix_address.name",

        module_list: "module.list",
        module_name: "module.name",
        module_own_address: "module.mkobj.mod",
        module_kallsyms: "module.kallsyms",
        module_core_base: "module.core_layout.base",
        module_core_text_size: "module.core_layout.text_size",
        module_orc_addresses: "module.arch.orc_unwind_ip",
        module_orc_entries: "module.arch.orc_unwind",
        module_orc_count: "module.arch.num_orcs",
        module_memory: "module.mem",
        module_memory_base: "module_memory.base",
        module_memory_size: "module_memory.size",
        module_jump_entries: "module.jump_entries",
        module_jump_count: "module.num_jump_entries",
        module_static_calls: "module.static_call_sites",
        module_static_call_count: "module.num_static_call_sites",
        cpu_features: "cpuinfo_x86.x86_capability",
        btf_module_list: "btf_module.list",
        btf_module_owner: "btf_module.module",
        btf_module_types: "btf_module.btf",
        btf_data: "btf.data",
        btf_size: "btf.data_size",
    }
}

impl Layout {
    /// The structures that the table names.
    pub(super) fn structures() -> impl Iterator<Item = &'static str> {
        let spellings = Self::QUERIES.iter().flat_map(|query| query.split('|'));
        spellings.filter_map(|spelling| spelling.split('.').next())
    }
}
