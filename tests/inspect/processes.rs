//! `ps`, `env`, `files`, `sockets`, `creds` and `maps` against the /proc of a guest that runs
//! `programs/holder.c`.

use crate::common::{Scratch, skip};
use crate::running::Running;
use crate::target::{Target, hex, list, succeed};
use crate::witness::{NAMES, Witness};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

/// Names that every kernel under test gives to something that the program holds.
const ALWAYS_HELD: &str = "pipe:[ socket:[ anon_inode:[eventfd] anon_inode:inotify anon_inode:[pidfd] \
    anon_inode:[io_uring] net:[ /memfd:a /SYSV00001234 /[aio] /anon_hugepage /kinds/gone /kinds/# \
    /kinds/uts [heap] [stack] [vdso] [vvar]";
/// As /proc/net numbers them, from 1.
const TCP_STATES: &str = "established syn_sent syn_recv fin_wait1 fin_wait2 time_wait close close_wait \
    last_ack listen closing";

pub fn compile_holders(folder: &Path) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/holder.c");
    for (name, width) in [("holder", "-m64"), ("holder32", "-m32")] {
        let flags = ["-O1", "-g", "-Wall", "-static", width, source, "-o", name];
        succeed(Command::new("cc").current_dir(folder).args(flags));
    }
}

fn number(text: &str) -> u64 {
    text.parse().unwrap_or_else(|_| panic!("{text:?} is no number"))
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().map(number).collect()
}

/// The number in `net:[4026531840]`.
fn bracketed(link: &str) -> u64 {
    number(link.split(['[', ']']).nth(1).unwrap())
}

#[track_caller]
fn entry<'a>(answer: &'a Value, key: &str, id: u64) -> &'a Value {
    let found = list(&answer["processes"]).iter().find(|entry| entry[key] == id);
    found.unwrap_or_else(|| panic!("no entry with the {key} {id}"))
}

/// `is_fresh` says that the program has only just run, so that no closed connection has expired.
pub fn check(target: &Target, is_fresh: bool) -> Witness {
    let witness = Witness::of(target);
    for name in ALWAYS_HELD.split(' ') {
        assert!(witness.has_text(name), "the program holds no {name}");
    }
    check_list(target, &witness);
    check_files(target, &witness);
    check_credentials(target, &witness);
    check_sockets(target, &witness, is_fresh);
    for name in ["kinds", "boxed", "narrow"] {
        let pid = witness.pid(name);
        let theirs = witness.get(&format!("{pid}/maps")).lines().map(str::trim_end);
        let ours = target.text(&format!("maps --pid {pid}"));
        assert_eq!(ours.lines().collect::<Vec<_>>(), theirs.collect::<Vec<_>>(), "{name}");
    }
    witness
}

fn check_list(target: &Target, witness: &Witness) {
    let (answer, environments) = (target.json("ps --tree"), target.json("env"));
    assert_eq!((&answer["warnings"], &environments["warnings"]), (&json!([]), &json!([])));
    let boot = witness.get("stat").lines().find_map(|line| line.strip_prefix("btime ")).unwrap();
    assert_eq!(answer["boot_unix_ns"].as_u64().unwrap() / 1_000_000_000, number(boot));
    for name in NAMES {
        let pid = witness.pid(name);
        let (ours, status) = (entry(&answer, "pid", pid), format!("{pid}/status"));
        let strings = |file| {
            json!(Vec::from_iter(witness.get(&format!("{pid}/{file}")).split_terminator('\0')))
        };
        assert_eq!(ours["argv"], strings("cmdline"), "{name}");
        assert_eq!(entry(&environments, "pid", pid)["env"], strings("environ"), "{name}");
        assert_eq!(ours["exe"], witness.get(&format!("{pid}/exe")));
        assert_eq!(
            json!([ours["uid"], ours["euid"]]),
            json!(numbers(witness.field(&status, "Uid"))[..2])
        );
        let resident = witness.field(&status, "VmRSS").trim_end_matches(" kB");
        assert_eq!(ours["rss_bytes"], number(resident) << 10, "{name}");
        let ticks = witness.get(&format!("{pid}/stat")).split(' ').nth(21).unwrap();
        assert_eq!(ours["start_ns"].as_u64().unwrap() / 10_000_000, number(ticks));
    }
    assert_eq!(entry(&answer, "pid", witness.pid("titled"))["argv"], json!(["a long title"]));
    assert_eq!(target.text(&format!("env --pid {}", witness.pid("narrow"))), "A=1\nB=x\\ny\n");

    let parent = witness.field(&format!("{}/status", witness.pid("many")), "PPid");
    let tree = target.json(&format!("ps --tree --pid {parent}"));
    let rows = list(&tree["processes"]).iter().map(|it| json!([it["name"], it["depth"]]));
    let expected = [json!(["holder", 0])].into_iter().chain(NAMES.map(|name| json!([name, 1])));
    assert_eq!(rows.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}

fn check_files(target: &Target, witness: &Witness) {
    let answer = target.json("files");
    assert_eq!(answer["warnings"], json!([]));
    assert!(list(&entry(&answer, "tid", witness.pid("many"))["files"]).len() > 10_000);
    // Only the second thread of `titled` has a table of its own.
    for tid in NAMES.map(|name| witness.pid(name)).into_iter().chain([witness.threads("titled")[1]])
    {
        let ours = entry(&answer, "tid", tid);
        for link in ["exe", "cwd", "root"] {
            assert_eq!(ours[link], witness.get(&format!("{tid}/{link}")), "{link} of {tid}");
        }
        let links = witness.folder(&format!("{tid}/fd"));
        let described = witness.folder(&format!("{tid}/fdinfo"));
        assert_eq!(list(&ours["files"]).len(), links.len());
        for file in list(&ours["files"]) {
            let fd = file["fd"].to_string();
            assert_eq!(file["path"], links[&*fd], "{file}");
            let Some(theirs) = described.get(&*fd) else { continue };
            let (position, flags) = (&file["position"], file["flags"].as_u64().unwrap());
            let start =
                format!("pos:\t{position}\nflags:\t0{flags:o}\nmnt_id:\t{}\n", file["mount_id"]);
            let rest = theirs.strip_prefix(&start).unwrap_or_else(|| panic!("{file}\n{theirs}"));
            assert!(
                !rest.starts_with("ino:")
                    || rest.starts_with(&format!("ino:\t{}\n", file["inode"]))
            );
        }
    }
    let text = target.text(&format!("files --pid {}", witness.pid("kinds")));
    assert!(text.contains(" /kinds/two\\nlines \\x1b[2J\n"), "{text}");
}

fn check_credentials(target: &Target, witness: &Witness) {
    let answer = target.json("creds");
    assert_eq!(answer["warnings"], json!([]));
    for tid in NAMES.map(|name| witness.pid(name)).into_iter().chain([witness.threads("titled")[1]])
    {
        let ours = entry(&answer, "tid", tid);
        let field = |key| witness.field(&format!("{tid}/status"), key);
        for (key, theirs) in [("uid", "Uid"), ("gid", "Gid")] {
            let ids = ["real", "effective", "saved", "filesystem"].map(|kind| &ours[key][kind]);
            assert_eq!(json!(ids), json!(numbers(field(theirs))));
        }
        assert_eq!(ours["groups"], json!(numbers(field("Groups"))));
        let sets = ["inheritable", "permitted", "effective", "bounding", "ambient"];
        for (set, theirs) in
            sets.into_iter().zip(["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"])
        {
            assert_eq!(format!("{:016x}", hex(&ours["capabilities"][set])), field(theirs), "{set}");
        }
        assert_eq!(ours["no_new_privs"], field("NoNewPrivs") == "1");
        assert_eq!(ours["seccomp"], number(field("Seccomp")));
        let links = witness.folder(&format!("{tid}/ns"));
        let theirs: BTreeMap<_, _> =
            links.iter().map(|(kind, link)| (kind, bracketed(link))).collect();
        assert_eq!(ours["namespaces"], json!(theirs));
    }
}

/// `0100007F:0FA0`, in which each 32 bits of the address are in the processor's order.
fn endpoint(text: &str) -> (IpAddr, u16) {
    let (address, port) = text.split_once(':').unwrap();
    let word = |at| u32::from_str_radix(&address[at..at + 8], 16).unwrap().to_le_bytes();
    let bytes: Vec<u8> = (0..address.len()).step_by(8).flat_map(word).collect();
    let four = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = four.unwrap_or_else(|_| <[u8; 16]>::try_from(&bytes[..]).unwrap().into());
    (address, u16::from_str_radix(port, 16).unwrap())
}

/// The lines of a process's /proc/net, in the form of [`our_row`].
fn their_rows(witness: &Witness, pid: u64) -> Vec<String> {
    let mut rows = Vec::new();
    for file in ["tcp", "tcp6", "udp", "udp6", "unix"] {
        for line in witness.get(&format!("{pid}/net/{file}")).lines().skip(1) {
            let words: Vec<_> = line.split_whitespace().collect();
            if file == "unix" {
                let kind = ["", "stream", "dgram", "", "", "seqpacket"][number(words[4]) as usize];
                let state = match (words[3], words[5]) {
                    ("00010000", _) => "listen",
                    (_, "01") => "unconnected",
                    _ => "established",
                };
                rows.push(format!("unix {kind} {state} {} {}", words[6], words[7..].join(" ")));
                continue;
            }
            let ((local, from), (remote, to)) = (endpoint(words[1]), endpoint(words[2]));
            let state = TCP_STATES.split(' ').nth(usize::from_str_radix(words[3], 16).unwrap() - 1);
            let state = state.filter(|&state| state != "close").unwrap_or("unconnected");
            let (protocol, uid, inode) = (&file[..3], words[7], words[9]);
            rows.push(format!("{protocol} {local} {from} {remote} {to} {state} {uid} {inode}"));
        }
    }
    rows
}

fn our_row(socket: &Value) -> String {
    let keys = match socket["protocol"] == "unix" {
        true => "protocol type state inode path",
        false => "protocol local_address local_port remote_address remote_port state uid inode",
    };
    let cell = |key| match &socket[key] {
        Value::String(text) => text.clone(),
        Value::Null => if key == "path" { "" } else { "0" }.into(),
        other => other.to_string(),
    };
    keys.split(' ').map(cell).collect::<Vec<_>>().join(" ")
}

fn check_sockets(target: &Target, witness: &Witness, is_fresh: bool) {
    let answer = target.json("sockets");
    assert_eq!(answer["warnings"], json!([]));
    let sockets = list(&answer["sockets"]);
    for pid in ["kinds", "boxed"].map(|name| witness.pid(name)) {
        let namespace = bracketed(witness.get(&format!("{pid}/ns/net")));
        // /proc/net lacks the other protocols, and the sockets that have no port yet.
        let is_listed = |it: &&Value| it["family"] != "other" && it["local_port"] != 0;
        let here = sockets.iter().filter(|it| it["net_namespace"] == namespace);
        let mut ours: Vec<_> = here.filter(is_listed).map(our_row).collect();
        let mut theirs = their_rows(witness, pid);
        assert!(
            theirs.len() > 20 && theirs.iter().any(|row| row.contains("time_wait")),
            "{theirs:#?}"
        );
        theirs.retain(|row| is_fresh || !row.contains("time_wait") || ours.contains(row));
        ours.sort();
        theirs.sort();
        assert_eq!(ours, theirs);
    }
    for pid in NAMES.map(|name| witness.pid(name)) {
        let links = witness.folder(&format!("{pid}/fd"));
        let held = links.iter().filter(|(_, link)| link.starts_with("socket:"));
        let theirs: BTreeSet<_> = held.map(|(fd, link)| (number(fd), bracketed(link))).collect();
        let mut ours = BTreeSet::new();
        for socket in sockets {
            for owner in list(&socket["owners"]).iter().filter(|owner| owner["pid"] == pid) {
                ours.insert((owner["fd"].as_u64().unwrap(), socket["inode"].as_u64().unwrap()));
            }
        }
        assert_eq!(ours, theirs);
    }
    let pid = witness.pid("boxed");
    let [one, other] = [200, 201].map(|fd| bracketed(witness.get(&format!("{pid}/fd/{fd}"))));
    let own = target.json(&format!("sockets --pid {pid}"));
    assert!(list(&own["sockets"]).iter().all(|socket| socket["owners"][0]["pid"] == pid));
    let end = list(&own["sockets"]).iter().find(|socket| socket["inode"] == one).unwrap();
    assert_eq!((&end["peer_inode"], &end["peer"]["pid"]), (&json!(other), &json!(pid)));
}

/// `kernel` is what scripts/fetch-kernel takes. `wanted` are the rarer names that it has to give.
fn check_kernel(kernel: &str, flags: &str, wanted: &[&str]) -> (Scratch, Target, Witness) {
    let scratch = Scratch::default();
    let folder = &scratch.path("");
    let fetch = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/fetch-kernel");
    let mut file = scratch.tool(fetch, &[kernel]).stdout.trim().to_owned();
    scratch.write("overlay.ko", "");
    if kernel.ends_with("-host") {
        let unpack = "find \"$0\" -name 'overlay.ko*' -exec xz -dcf {} + > overlay.ko";
        scratch.tool("sh", &["-c", unpack, &file]);
        file += "/vmlinuz";
    }
    compile_holders(folder);
    let copies = ["holder", "holder32", "overlay.ko"].map(|name| format!("--copy {name}:/{name}"));
    let arguments = format!("run --kernel {file} {} {flags}", copies.join(" "));
    let script = "[ -s /overlay.ko ] && insmod /overlay.ko; /holder && echo ready && read end";
    let (mut owner, guest) = Running::listening(folder, &arguments, &["--", "sh", "-c", script]);
    owner.wait_for_line("ready");
    guest.text("dump core");
    let dump = Target { folder: folder.clone(), flags: ["--core", "core"] };
    let witness = check(&dump, true);
    crate::process_memory::check(&dump, &witness);
    let large = dump.json(&format!("translate 0x60323456 --pid {}", witness.pid("kinds")));
    assert_eq!(large["page_size"], 2 << 20);
    for name in wanted {
        assert!(witness.has_text(name), "the program holds no {name}");
    }
    (scratch, dump, witness)
}

#[test]
#[ignore = "boots another kernel"]
fn long_processes_equal_proc_on_5_10() {
    check_kernel("5.10-host", "--cmdline vsyscall=xonly", &["[vsyscall]", "overlay"]);
}

#[test]
#[ignore = "boots another kernel"]
fn long_processes_equal_proc_on_6_12() {
    check_kernel("6.12-host", "--cmdline pti=on", &["overlay"]);
}

#[test]
#[ignore = "boots another kernel"]
fn long_processes_equal_proc_on_the_newest_kernel() {
    check_kernel("newest-host", "--cpus 2", &["overlay", "/secretmem"]);
}

#[test]
#[ignore = "boots another kernel"]
fn long_dma_buffers_named_mappings_and_numa_hints_on_the_newest_generic_kernel() {
    let (_scratch, dump, witness) =
        check_kernel("newest-generic", "--cmdline numa=fake=2", &["/dmabuf:frame"]);
    let hinted = dump.json(&format!("translate 0x60002000 --pid {}", witness.pid("kinds")));
    assert_eq!(list(&hinted["levels"]).last().unwrap()["flags"], json!(["PROTNONE"]));
    if !witness.has_text("[anon:my name]") {
        skip("[anon:NAME]", "the kernel lacks CONFIG_ANON_VMA_NAME");
    }
}
