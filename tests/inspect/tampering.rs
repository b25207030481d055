//! `inspect check`, `print` and `type` on a guest before and after `programs/tamper_module.c` is
//! loaded, live and on its dumps. The witnesses are that module and its loader.

use crate::common::tampering::{build_module, check_findings, findings};
use crate::common::{Scratch, fetch_kernel, hex, list};
use crate::running::{Running, stderr, wait_until};
use crate::target::Target;
use object::read::elf::{ElfFile64, ProgramHeader};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;

type Witness = BTreeMap<String, String>;

fn read_witness(owner: &mut Running) -> Witness {
    let output = BufReader::with_capacity(1, owner.0.stdout.as_mut().unwrap());
    let lines = output.lines().map(Result::unwrap).take_while(|line| line != "ready");
    let pair = |line: String| line.split_once('=').map(|(key, value)| (key.into(), value.into()));
    lines.filter_map(pair).collect()
}

fn check_values(target: &Target, witness: &Witness) {
    let print = |expression: &str| target.json(&format!("print {expression}"));
    let (victim, loader) = (&witness["victim"], &witness["loader"]);
    assert_eq!(target.text(&format!("print task({victim})->comm")), "(char [16]) \"victim\"\n");
    assert_eq!(print(&format!("task({victim})->real_parent->pid"))["value"].to_string(), *loader);
    let arguments = print(&format!("$current->mm->arg_start --pid {loader}"));
    assert_eq!(arguments["value"].to_string(), witness["arguments"]);
    assert_eq!(print("init_uts_ns.name.release")["string"], witness["release"]);
    let idle = print("runqueues.idle");
    assert_eq!(idle["value"], witness["init_task"]);
    assert_eq!(idle["symbol"], "init_task");
    let member =
        |of: &Value, name| list(&of["members"]).iter().find(|it| it["name"] == name).cloned();
    assert_eq!(member(&print("init_task"), "comm").unwrap()["string"], "swapper/0");

    let layout = target.json("type struct task_struct");
    assert_eq!(layout["size"].to_string(), witness["task_size"]);
    assert_eq!(member(&layout, "comm").unwrap()["offset"].to_string(), witness["comm_offset"]);
    for (question, words) in [
        ("print init_task.mm->pgd", "is not mapped"),
        ("print init_task.com", "did you mean comm?"),
        ("print timekeeping_suspended.x", "cast it"),
        ("type no_such_type", "no structure, union"),
    ] {
        let refused = target.attempt(question);
        assert!(
            refused.status.code() == Some(1) && stderr(&refused).contains(words),
            "{refused:?}"
        );
    }
}

/// Calls `look` while the dump has `word` at the physical address `place`.
fn with_word<T>(dump: &Target, place: u64, word: u64, look: impl FnOnce() -> T) -> T {
    let path = dump.folder.join(dump.flags[1]);
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let cache = object::ReadCache::new(&file);
    let (elf, endian) = (ElfFile64::parse(&cache).unwrap(), object::LittleEndian);
    let offset = elf.elf_program_headers().iter().find_map(|segment| {
        let within = place.checked_sub(segment.p_paddr(endian))?;
        (within < segment.p_filesz(endian)).then(|| segment.p_offset(endian) + within)
    });
    let mut before = [0; 8];
    file.read_exact_at(&mut before, offset.unwrap()).unwrap();
    file.write_all_at(&word.to_le_bytes(), offset.unwrap()).unwrap();
    let seen = look();
    file.write_all_at(&before, offset.unwrap()).unwrap();
    seen
}

/// Changes that would stop a running kernel, or that a module could not aim.
fn check_edited_dump(dump: &Target) {
    let place = |address: &str| hex(&dump.json(&format!("translate {address}"))["physical"]);
    let only_finding = || match &findings(&dump.attempt("check --json").into())[..] {
        [only] => only.clone(),
        other => panic!("{other:?}"),
    };
    // The last system call, after which nothing shows where the table ends.
    let table = dump.json("read sys_call_table 8K")["bytes"].as_str().unwrap().to_owned();
    let last =
        (0..).take_while(|index| &table[16 * index + 8..][..8] == "ffffffff").last().unwrap();
    let entry = place(&format!("sys_call_table+{}", 8 * last));
    let found = with_word(dump, entry, 0xffff_ffff_c0de_0000, only_finding);
    assert_eq!((&found["check"], &found["index"]), (&json!("syscall-table"), &json!(last)));

    let first_module = dump.json("print modules.next")["value"].clone();
    let link = place(first_module.as_str().unwrap());
    let found = with_word(dump, link, hex(&first_module), only_finding);
    assert!(
        found["text"].as_str().unwrap().contains("module list is damaged: it loops"),
        "{found}"
    );

    // A large page whose frame is not RAM, in the last slot of the image's page directory.
    let walk = dump.json("translate init_task");
    let directory = list(&walk["levels"]).iter().find(|level| level["level"] == "PD").unwrap();
    let slot = hex(&directory["address"]) | 0xff8;
    let (frame, present_large, writable) = (0xf_0000_0000, 0x81, 2);
    with_word(dump, slot, frame | present_large, || dump.check_is_clean(&[]));
    let found = with_word(dump, slot, frame | present_large | writable, only_finding);
    assert_eq!(found["text"], "0xffffffffbfe00000-0xffffffffc0000000 is writable and executable");
}

/// `more` gets the guest as the module has left it.
fn tamper_with(flags: &str, more: impl FnOnce(&Target, &Witness)) {
    let scratch = Scratch::default();
    build_module(&scratch);
    let sockets = tempfile::tempdir().unwrap();
    let folder = sockets.path();
    let copies = ["load_module", "tamper.ko"]
        .map(|it| format!("--copy={}:/{it}", scratch.path(it).display()));
    let arguments = format!("run {flags} {}", copies.join(" "));
    let (mut owner, guest) =
        Running::listening(folder, &arguments, &["--", "/load_module", "/tamper.ko"]);
    let witness = read_witness(&mut owner);
    guest.check_is_clean(&[]);
    assert_eq!(guest.json("print init_task.comm")["string"], "swapper/0");
    guest.text("dump clean");
    let clean = Target { folder: folder.into(), flags: ["--core", "clean"] };
    clean.check_is_clean(&[]);
    check_values(&clean, &witness);
    if flags.contains("--module") {
        check_edited_dump(&clean);
        assert_eq!(clean.json("type loop_device")["name"], "struct loop_device");
    }

    owner.type_line();
    wait_until("the module's last change", || {
        let vcpus = &guest.json("regs")["vcpus"];
        list(vcpus).iter().any(|vcpu| !list(&vcpu["flags"]["efer"]).contains(&json!("NXE")))
    });
    check_tampered(&guest, &witness);
    more(&guest, &witness);
}

fn check_tampered(target: &Target, witness: &Witness) {
    let vcpus = &target.json("regs")["vcpus"];
    check_findings(&target.attempt("check --json").into(), vcpus, &witness["victim"]);
}

#[test]
fn each_change_by_a_module_is_found_and_none_before_it() {
    tamper_with("--module loop", |guest, _| {
        let shown = String::from_utf8(guest.attempt("check").stdout).unwrap();
        assert!(shown.ends_with("\n0 passed, 11 found something, 0 not checked\n"), "{shown}");
    });
}

#[test]
#[ignore = "boots three kernels"]
fn long_each_change_by_a_module_is_found_on_each_kernel_and_in_its_dump() {
    for (series, flags) in [("5.10", "--cmdline pti=on"), ("6.1", "--cpus 2"), ("newest", "")] {
        tamper_with(&format!("--kernel {} {flags}", fetch_kernel(series)), |guest, witness| {
            guest.text("dump tampered");
            let folder = guest.folder.clone();
            check_tampered(&Target { folder, flags: ["--core", "tampered"] }, witness);
        });
    }
}
