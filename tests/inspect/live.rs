//! A running guest, reached through its control socket.

use crate::gdb::{gdb, printed};
use crate::running::{Running, counting_kernel, guestscope, stderr, wait_until};
use crate::target::{Target, compile_inspected, hex, list, succeed};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::{fs::PermissionsExt, net::UnixStream};
use std::process::Command;

fn count(guest: &Target) -> u64 {
    hex(&guest.json("regs")["vcpus"][0]["regs"]["rax"])
}

#[track_caller]
fn assert_runs(guest: &Target) {
    let before = count(guest);
    wait_until("counting", || count(guest) > before);
}

#[test]
fn the_guest_runs_on_whatever_a_client_does() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    counting_kernel(folder);
    let (mut owner, guest) = Running::listening(folder, "run --kernel count --memory 64G", &[]);
    let socket = folder.join("guestscope/guest");
    assert_runs(&guest);
    for private in [&socket, &folder.join("guestscope")] {
        assert_eq!(private.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let duplicate = guestscope(folder, "run --listen guest").output().unwrap();
    assert!(duplicate.status.code() == Some(125) && stderr(&duplicate).contains("in use"));
    let missing = guestscope(folder, "inspect ps --vm other").output().unwrap();
    assert!(missing.status.code() == Some(1) && stderr(&missing).contains("these do: guest"));

    // Looking through 64 GiB takes long enough to be caught in the middle.
    let files = folder.read_dir().unwrap().count();
    for signal in ["KILL", "STOP"] {
        let client = Running::start(&mut guestscope(folder, "inspect dump core --vm guest"));
        wait_until("holding", || count(&guest) == count(&guest));
        client.signal(signal);
        assert_runs(&guest);
        assert_eq!(folder.read_dir().unwrap().count(), files, "an unfinished dump is left");
    }
    UnixStream::connect(&socket).unwrap().write_all(b"\x02\xff\xff\xff\xffnonsense").unwrap();

    let recorder = Running::start(&mut guestscope(folder, "record --vm guest -o first"));
    wait_until("recording", || folder.join("first").exists());
    let again = "record --vm guest --delay 10ms --duration 300ms";
    let refused = guestscope(folder, again).output().unwrap();
    assert_eq!(refused.status.code(), Some(125), "{}", stderr(&refused));
    assert!(stderr(&refused).contains("already being recorded"));
    recorder.signal("KILL");
    wait_until("a new recording", || guestscope(folder, again).output().unwrap().status.success());
    let report: Value =
        serde_json::from_str(&succeed(&mut guestscope(folder, "report --json"))).unwrap();
    assert!(report["truncated"] == false && report["duration_ns"].as_u64() >= Some(300_000_000));
    assert!(succeed(&mut guestscope(folder, "script -e sample")).lines().count() > 10);
    let table = succeed(&mut guestscope(folder, "top --vm guest -n 1 -d 100ms"));
    assert!(table.contains("PID  NAME"), "{table}");
    assert_runs(&guest);

    owner.signal("TERM");
    assert_eq!(owner.status(), Some(130));
    assert!(!socket.exists());
}

#[test]
fn a_running_linux_agrees_with_its_proc_and_its_oops_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    compile_inspected(folder, "inspected");
    crate::processes::compile_holders(folder);
    let script = "/holder; /inspected & read go; hostname x; echo survived; read end";
    let arguments = "run --gdb ./stub --module dummy --copy inspected:/inspected \
        --copy holder:/holder --copy holder32:/holder32";
    let (mut owner, guest) = Running::listening(folder, arguments, &["--", "sh", "-c", script]);
    wait_until("listening for gdb", || folder.join("stub").exists());
    let output =
        gdb(folder, "", &["target remote ./stub", "print $pc", "stepi", "print $pc", "detach"]);
    assert_ne!(printed(&output, 1), printed(&output, 2));
    owner.wait_for_line("ready");

    let pid = &guest.process("inspected")["pid"];
    guest.check_against_proc(pid);
    guest.check_what_can_be_probed();
    let witness = crate::processes::check(&guest, false);
    crate::process_memory::check(&guest, &witness);
    let asleep = guest.attempt(&format!("read cr2 --pid {}", guest.process("contained")["pid"]));
    assert_eq!(asleep.status.code(), Some(1));
    assert!(stderr(&asleep).contains("is not running"), "{}", stderr(&asleep));
    // The root alone shows the program's code.
    let root = guest.process("inspected")["cr3"].as_str().unwrap().to_owned();
    let code = list(&guest.json(&format!("maps --pid {pid}"))["mappings"])
        .iter()
        .find(|row| row["permissions"] == "r-xp")
        .unwrap()
        .clone();
    let ranges = guest.json(&format!("maps --cr3 {root}"));
    let inside =
        |range: &&Value| (hex(&code["start"])..hex(&code["end"])).contains(&hex(&range["start"]));
    assert!(
        list(&ranges["ranges"])
            .iter()
            .filter(inside)
            .any(|range| range["user"] == true && range["writable"] == false),
        "{code}"
    );
    let module = &guest.json("modules")["modules"][0];
    let theirs = guest.buffer(pid, "proc_modules", "4K");
    assert!(theirs.starts_with("dummy ") && module["name"] == "dummy", "{theirs}");
    assert!(theirs.contains(module["text_start"].as_str().unwrap()), "{theirs}");
    let registers = &guest.json("regs")["vcpus"][0];
    assert!(list(&registers["flags"]["efer"]).contains(&json!("NXE")));

    // gdb reads the same address in two processes, and puts a `ud2` into a system call.
    let address =
        |name: &str| hex(&guest.json(&format!("translate {name} --pid {pid}"))["address"]);
    let commands = [
        "target remote ./stub",
        &format!("monitor space {pid}"),
        &format!("print *(char *){:#x}", address("proc_stats")),
        "monitor space 1",
        &format!("print *(char *){:#x}", address("proc_stats")),
        "monitor ps",
        &format!("set *(short *){:#x} = 0x0b0f", address("__x64_sys_sethostname")),
        "detach",
    ];
    let output = gdb(folder, "", &commands);
    assert_eq!(printed(&output, 1), "49 '1'");
    assert!(output.contains("Cannot access memory"), "{output}");
    assert!(output.contains(" contained  (pid 1 in its container)"), "{output}");

    let arguments = "record --vm guest --ring 1M --dump oops.core -o oops.data";
    let mut recorder = Running::start(
        guestscope(folder, arguments).stderr(File::create(folder.join("stderr")).unwrap()),
    );
    wait_until("recording", || folder.join("oops.data").exists());
    owner.type_line();
    owner.wait_for_line("survived");
    wait_until("the dump", || folder.join("oops.core").exists());
    wait_until("the crash report", || {
        fs::read_to_string(folder.join("stderr")).unwrap().contains("Crash (oops)")
    });
    recorder.signal("INT");
    assert_eq!(recorder.status(), Some(0));
    let crash_report = succeed(&mut guestscope(folder, "report -i oops.core"));
    for part in ["Crash (oops)", "Process: hostname", "__x64_sys_sethostname"] {
        assert!(crash_report.contains(part), "no {part} in:\n{crash_report}");
    }
    let dump = Target { folder: folder.into(), flags: ["--core", "oops.core"] };
    assert_eq!(dump.process("sleeper"), guest.process("sleeper"));
    crate::processes::check(&dump, false);
    crate::process_memory::check(&dump, &witness);
    crate::process_memory::check_refusals(&dump, &witness);
    assert!(dump.text("dmesg").contains("invalid opcode"));
    assert!(
        succeed(Command::new("readelf").arg("-n").arg(folder.join("oops.core")))
            .contains("VMCOREINFO")
    );
    owner.type_line();
    assert_eq!(owner.status(), Some(0));
}
