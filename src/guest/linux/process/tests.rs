//! A process built in code, and damaged. Real kernels are compared with their /proc in tests/inspect.

use super::fuzz::{LAYOUT, SIZE, START, machine, variable};
use crate::backend::kvm::PausedGuest;
use crate::guest::inspect::{InspectError, Inspector, Question, Scope};
use crate::trace::testing::Random;
use crate::x86::paging::FRAME;
use linux_raw_sys::general::SOCKFS_MAGIC;
use serde_json::{Value, json};

/// Physical pages: a table that is its own next level, and the pages that it maps.
const TABLE: u64 = 0xd000;
const STRINGS: u64 = 0xe000;
const GUARDED: u64 = 0xf000;

/// The process 7, with a file and a socket, and where its structures lie.
#[derive(Default)]
struct Model {
    bytes: Vec<u8>,
    free: u64,
    task: u64,
    net: u64,
    sock: u64,
    dentry: u64,
    mount: u64,
    table: u64,
    groups: u64,
    cache_node: u64,
}

/// Allocates a structure, and sets members that the layout names.
macro_rules! make {
    ($model:ident, $($member:ident: $value:expr),*) => {{
        let members = [$((at(LAYOUT.$member), $value)),*];
        let start = $model.allocate(members.iter().map(|it| it.0).max().unwrap() + 0x100);
        for (offset, value) in members {
            $model.put(start + offset, value);
        }
        start
    }};
}

fn at(offset: impl Into<Option<u64>>) -> u64 {
    offset.into().unwrap()
}

impl Model {
    fn new() -> Self {
        let mut model = Self { bytes: vec![0; SIZE], free: START + 0x1000, ..Self::default() };
        model.add_sockets();
        let [file, socket] = model.add_files();
        let mm = model.add_memory(file);
        model.add_task(mm, [file, socket]);
        model
    }

    fn allocate(&mut self, size: u64) -> u64 {
        self.free += size.next_multiple_of(32);
        self.free - size.next_multiple_of(32)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.bytes[(address - START) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn put(&mut self, address: u64, word: u64) {
        self.write(address, &word.to_le_bytes());
    }

    fn words(&mut self, words: &[u64], size: u64) -> u64 {
        let start = self.allocate(size);
        self.write(start, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        start
    }

    fn add_sockets(&mut self) {
        let word = |text: &[u8; 8]| u64::from_le_bytes(*text);
        let (udp, unix) = (word(b"UDP\0\0\0\0\0"), word(b"UNIX\0\0\0\0"));
        let [udp, unix] = [udp, unix].map(|name| make!(self, protocol_name: name));
        let buckets = self.allocate(512 * 8);
        self.net = make!(self, net_unix: buckets, net_namespace_id: 99);
        let (head, link) = (variable("net_namespace_list"), self.net + at(LAYOUT.net_list));
        self.put(head, link);
        self.put(link, head);
        let name = word(b"\x01\0\0a\0b\0\0");
        let address = make!(self, unix_address_length: 6, unix_address_name: name);
        let other = make!(self, sock_family: 1, sock_protocol: unix, sock_net: self.net, unix_address: address);
        self.put(buckets + 8, other + at(LAYOUT.sock_link));
        self.sock = make!(self, sock_family: 2, sock_state: 7, sock_protocol: udp, sock_net: self.net,
            sock_local_port: 53, sock_local_v4: 0x0100_007f);
        let bucket = make!(self, udp_bucket_head: self.sock + at(LAYOUT.sock_link));
        self.put(variable("udp_table") + at(LAYOUT.udp_buckets), bucket);
        let empty = self.allocate(64);
        self.put(variable("tcp_hashinfo") + at(LAYOUT.tcp_connected), empty);
        self.put(variable("tcp_hashinfo") + at(LAYOUT.tcp_listening), empty);
    }

    fn add_files(&mut self) -> [u64; 2] {
        let name = self.words(&[u64::from_le_bytes(*b"file\0\0\0\0")], 8);
        let top = make!(self, dentry_name: name);
        self.put(top + at(LAYOUT.dentry_parent), top);
        self.dentry = make!(self, dentry_name: name, dentry_parent: top, dentry_hashed: 1);
        self.mount = make!(self, mount_root: top);
        self.put(self.mount + at(LAYOUT.mount_parent), self.mount);
        let mount = self.mount + at(LAYOUT.mount_vfsmount);

        let folio = make!(self, folio_index: 1);
        self.put(folio, u64::MAX);
        self.put(variable("vmemmap_base"), folio - STRINGS / 4096 * at(LAYOUT.page_size));
        self.cache_node = self.allocate(16 + 64 * 8);
        self.put(self.cache_node + at(LAYOUT.xa_node_slots) + 8, folio);
        let cache = make!(self, cache_root: self.cache_node + 2);
        let file_system = make!(self, super_magic: SOCKFS_MAGIC.into());
        let inode = make!(self, inode_super: file_system, inode_number: 5, inode_mode: 0o100000);
        let file = make!(self, file_mount: mount, file_dentry: self.dentry, file_inode: inode, file_cache: cache);

        let operations = make!(self, dentry_naming: variable("sockfs_dname"));
        let nameless = make!(self, dentry_name: name, dentry_ops: operations, dentry_inode: inode);
        self.put(nameless + at(LAYOUT.dentry_parent), nameless);
        let socket = make!(self, socket_sock: self.sock);
        [
            file,
            make!(self, file_mount: mount, file_dentry: nameless, file_inode: inode, file_private: socket),
        ]
    }

    fn add_memory(&mut self, file: u64) -> u64 {
        let swapped = 0x7e00;
        let entries = [TABLE | 1, STRINGS | 1, (!GUARDED & FRAME) | 0x100, swapped];
        self.write(START + TABLE, entries.map(u64::to_le_bytes).as_flattened());
        self.write(START + STRINGS, b"one\0two\0A=1\0");
        self.write(START + GUARDED, b"guarded");
        let name = make!(self, vma_name_text: u64::from(b'n'));
        let second =
            make!(self, vma_name: name, vma_start: 0x8000, vma_end: 0xb000, vma_file: file);
        let first =
            make!(self, vma_name: name, vma_start: 0x1000, vma_end: 0x5000, vma_next: second);
        make!(self, mm_pgd: START + TABLE, mm_list_head: first, mm_exe: file, mm_resident_words: 3,
            mm_arg_start: 0x1000, mm_arg_end: 0x1008, mm_env_start: 0x1008, mm_env_end: 0x100c)
    }

    fn add_task(&mut self, mm: u64, files: [u64; 2]) {
        let slots = self.words(&files, 64 * 8);
        let closing = self.words(&[2], 8);
        self.table = make!(self, table_files: slots, table_close_on_exec: closing);
        self.put(self.table, 64);
        let files = make!(self, files_table: self.table);
        self.groups = make!(self, groups_count: 1, groups_ids: 20);
        let cred = make!(self, cred_uid: 1000, cred_groups: self.groups);
        let proxy = make!(self, proxy_net: self.net);
        let signal = self.allocate(64);
        let stack = self.allocate(0x200);
        self.task = make!(self, task_pid: 7, task_tgid: 7, task_mm: mm, task_files: files,
            task_cred: cred, task_namespaces: proxy, task_signal: signal, task_stack: stack,
            task_thread_sp: stack, task_state: 1);
        let threads = signal + at(LAYOUT.signal_thread_head);
        self.put(threads, threads);
        let (head, link) =
            (variable("init_task") + LAYOUT.task_tasks, self.task + LAYOUT.task_tasks);
        self.put(head, link);
        self.put(link, head);
    }

    fn ask(&self, question: Question, scope: Scope) -> Result<Value, InspectError> {
        let (ram, kernel) = machine(&self.bytes);
        let guest = PausedGuest { memory: &ram, vcpus: Vec::new() };
        let answer = Inspector::new(&guest, Ok(&kernel)).answer(&question, scope)?;
        Ok(serde_json::from_str(&answer.to_json(None)).unwrap())
    }

    fn warnings(&self, question: Question) -> String {
        self.ask(question, Scope::Machine).unwrap()["warnings"].to_string()
    }
}

#[test]
fn the_undamaged_process_is_read_whole() {
    let model = Model::new();
    let ask = |question| model.ask(question, Scope::Pid(7)).unwrap();
    let process = &ask(Question::Processes)["processes"][0];
    assert_eq!((&process["argv"], &process["exe"]), (&json!(["one", "two"]), &json!("/file")));
    assert_eq!(ask(Question::Environment)["processes"][0]["env"], json!(["A=1"]));
    assert_eq!(ask(Question::Files)["processes"][0]["files"][1]["path"], "socket:[5]");
    let mappings = &ask(Question::Maps)["mappings"];
    assert_eq!([&mappings[0]["path"], &mappings[1]["path"]], ["[anon:n]", "[anon_shmem:n]"]);
    assert_eq!(ask(Question::Credentials)["processes"][0]["groups"], json!([20]));
    assert_eq!(ask(Question::Sockets)["sockets"][0]["local_address"], "127.0.0.1");
    for question in
        [Question::Files, Question::Credentials, Question::Environment, Question::Sockets]
    {
        assert_eq!(model.warnings(question), "[]");
    }

    let (address, length) = ("0x2000".into(), 0x9000);
    let read = ask(Question::Read { address, length, disassemble: false, skip_absent: true });
    let absent = |start, size, reason| json!({"start": start, "size": size, "reason": reason});
    let expected = [
        absent("0x3000", 0x1000, "swapped out"),
        absent("0x4000", 0x1000, "not yet touched"),
        absent("0x5000", 0x3000, "not mapped"),
        absent("0x8000", 0x1000, "not loaded from its file or device"),
        absent("0xa000", 0x1000, "not loaded from its file or device"),
    ];
    assert_eq!(read["absent"], json!(expected));
    let digits = read["bytes"].as_str().unwrap();
    assert!(digits.starts_with(&crate::util::hex(b"guarded")));
    assert!(digits[2 * 0x7000..].starts_with(&crate::util::hex(b"one")));
}

#[test]
fn each_loop_and_each_absurd_size_is_named() {
    type Damage = fn(&Model) -> (u64, u64);
    let cases: [(Damage, Question, &str); 7] = [
        (
            |it| (it.sock + at(LAYOUT.sock_link), it.sock + at(LAYOUT.sock_link)),
            Question::Sockets,
            "table of UDP sockets is damaged: it loops",
        ),
        (
            |it| (it.net + at(LAYOUT.net_list), it.net + at(LAYOUT.net_list)),
            Question::Sockets,
            "list of network namespaces is damaged: it loops",
        ),
        (
            |_| (variable("tcp_hashinfo") + at(LAYOUT.tcp_connected_mask), u64::MAX),
            Question::Sockets,
            "table of TCP connections is damaged: it has more than 16777216 entries",
        ),
        (
            |it| (it.task + LAYOUT.task_tasks, it.task + LAYOUT.task_tasks),
            Question::Environment,
            "task list is damaged: it loops",
        ),
        (|it| (it.table, 1 << 30), Question::Files, "more than 16777216 entries"),
        (
            |it| (it.groups + at(LAYOUT.groups_count), 65_537),
            Question::Credentials,
            "list of groups is damaged: it has more than 65536 entries",
        ),
        (|_| (START + TABLE + 8, 0), Question::Processes, "cannot read the arguments of process 7"),
    ];
    for (damage, question, expected) in cases {
        let mut model = Model::new();
        let (address, word) = damage(&model);
        model.put(address, word);
        let warnings = model.warnings(question);
        assert!(warnings.contains(expected), "no {expected:?} in {warnings}");
    }
}

#[test]
fn work_that_no_single_limit_stops_ends_at_the_limit_of_the_question() {
    let mut model = Model::new();
    // Two mounts lie on each other, so that each path takes all the steps that one may have.
    let top = model.mount + at(LAYOUT.mount_root);
    let other = model.allocate(0x100);
    let root = u64::from_le_bytes(*model.bytes[(top - START) as usize..].first_chunk().unwrap());
    for (mount, parent) in [(model.mount, other), (other, model.mount)] {
        model.put(mount + at(LAYOUT.mount_parent), parent);
        model.put(mount + at(LAYOUT.mount_root), root);
        model.put(mount + at(LAYOUT.mount_point), root);
    }
    assert!(model.warnings(Question::Processes).contains("path of the file at"));
    let mount = model.mount + at(LAYOUT.mount_vfsmount);
    let file_system = model.allocate(0x100);
    let inode = make!(model, inode_super: file_system);
    let file = make!(model, file_mount: mount, file_dentry: model.dentry, file_inode: inode);
    let slots = model.words(&[file; 64], 64 * 8);
    model.put(model.table + at(LAYOUT.table_files), slots);
    assert_eq!(model.ask(Question::Files, Scope::Machine), Err(InspectError::TooMuchRead(1 << 20)));
}

#[test]
fn a_page_cache_that_contains_itself_gives_no_core() {
    let mut model = Model::new();
    let plan = |model: &Model| {
        let (ram, kernel) = machine(&model.bytes);
        let guest = PausedGuest { memory: &ram, vcpus: Vec::new() };
        Inspector::new(&guest, Ok(&kernel)).process_core(7).map(|core| core.warnings.join("\n"))
    };
    assert!(plan(&model).unwrap().contains("the core lacks 4 KiB that are swapped out"));
    model.put(model.cache_node + at(LAYOUT.xa_node_slots), model.cache_node + 2);
    assert!(plan(&model).unwrap_err().to_string().contains("page cache at"));
    let address = "0x8000".into();
    let read = Question::Read { address, length: 1, disassemble: false, skip_absent: false };
    let refusal = model.ask(read, Scope::Pid(7)).unwrap_err().to_string();
    assert!(refusal.contains("0x8000 is in a damaged mapping"), "{refusal}");
}

#[test]
fn mutated_processes_never_panic_or_hang() {
    let mut model = Model::new();
    let words: Vec<u64> =
        model.bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect();
    let used: Vec<usize> = (0..words.len()).filter(|&index| words[index] != 0).collect();
    let mut random = Random(5);
    for newer in [0, 1] {
        model.bytes[0] = newer;
        crate::internals::fuzz::seed("processes", &model.bytes);
        for round in 0..300 {
            let mut bytes = model.bytes.clone();
            for _ in 0..1 + round % 4 {
                // Members are 16 bytes apart, so this also fills those that were left at zero.
                let index = used[random.below(used.len())] + 2 * random.below(3);
                let word = &mut bytes[index * 8..][..8];
                match random.below(2) {
                    0 => word.copy_from_slice(&words[used[random.below(used.len())]].to_le_bytes()),
                    _ => random.damage_with_extremes(word, 2),
                }
            }
            crate::internals::fuzz::drive("processes")(&bytes);
        }
    }
}
