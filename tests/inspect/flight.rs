//! The flight recorder, its triggers, the dump, and the crash report.

use crate::gdb::{gdb, printed};
use crate::running::{Running, counting_kernel, guestscope, stderr, wait_until};
use crate::target::{Target, hex, list, succeed, symbols};
use serde_json::Value;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

fn report(folder: &Path, file: &str) -> Value {
    serde_json::from_str(&succeed(&mut guestscope(folder, &format!("report --json -i {file}"))))
        .unwrap()
}

#[test]
fn sysrq_gives_status_123_a_crash_report_and_a_dump() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let arguments = "record --warm -e syscall -F 1000 --call-graph dwarf --ring 16K --dump core --timeout 280s -- sh -c";
    let script = "i=0; while [ $i -lt 200 ]; do echo >/dev/null; i=$((i+1)); done; \
                  echo -n culprit >/proc/self/comm; echo c >/proc/sysrq-trigger";
    let output = guestscope(folder, arguments).arg(script).output().unwrap();
    assert_eq!(output.status.code(), Some(123), "{}", stderr(&output));
    std::fs::remove_file(folder.join("guestscope.data")).unwrap();

    let again = succeed(&mut guestscope(folder, "report -i core"));
    let crash_report = &again[again.find("Crash (panic)").unwrap_or_else(|| panic!("{again}"))..];
    assert!(stderr(&output).contains(crash_report), "{}", stderr(&output));
    let parts = ["sysrq triggered crash", "Process: culprit", "sysrq_handle_crash+", "  cr3 "];
    for part in parts.into_iter().chain(["Last switches", "\"/proc/sysrq-trigger\""]) {
        assert!(crash_report.contains(part), "no {part} in:\n{crash_report}");
    }
    assert!(report(folder, "core")["lost"].as_u64() > Some(0), "the ring has not wrapped");

    let file = folder.join("core").metadata().unwrap();
    assert!(file.mode() & 0o777 == 0o600 && file.blocks() * 512 < file.len() / 2);
    let dump = Target { folder: folder.into(), flags: ["--core", "core"] };
    let thread = &dump.json("bt")["threads"][0];
    assert!(thread["task"]["name"] == "culprit" && symbols(thread).contains(&"sysrq_handle_crash"));
    assert!(dump.text("dmesg").contains("Kernel panic - not syncing: sysrq triggered crash"));

    let banner = hex(&dump.json("translate linux_banner")["address"]);
    let commands = ["print/x $rip", &format!("print (char *){banner:#x}")];
    let output = gdb(folder, "-c core", &commands);
    assert_eq!(printed(&output, 1), dump.json("regs")["vcpus"][0]["regs"]["rip"]);
    assert!(printed(&output, 2).contains("Linux version "), "{output}");
}

/// The address of the last `ret` of `function`, as objdump has it.
fn return_of(function: &str) -> u64 {
    let elf = concat!(env!("OUT_DIR"), "/wild-jump.elf");
    let listing =
        succeed(Command::new("objdump").arg(format!("--disassemble={function}")).arg(elf));
    let line = listing.lines().rfind(|line| line.trim_end().ends_with("ret")).unwrap();
    u64::from_str_radix(line.split(':').next().unwrap().trim(), 16).unwrap()
}

#[test]
fn the_wild_jumps_dump_alone_shows_the_return_that_went_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let arguments = "record --image wild-jump --pt soft --ring 16K --dump core --timeout 280s";
    let output = guestscope(folder, arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(123), "{}", stderr(&output));
    std::fs::remove_file(folder.join("guestscope.data")).unwrap();
    assert!(report(folder, "core")["lost"].as_u64() > Some(0), "the ring has not wrapped");

    let dump = Target { folder: folder.into(), flags: ["--core", "core"] };
    assert!(list(&dump.json("bt")["threads"][0]["stack"]).len() <= 2, "the backtrace is of use");
    let flow = succeed(&mut guestscope(folder, "pt flow core --json"));
    let ips = flow.lines().map(|line| hex(&serde_json::from_str::<Value>(line).unwrap()["ip"]));
    let ips: Vec<u64> = ips.collect();
    // Half of the guest's 6,000 requests go through `add`; the ring has kept only the last ones.
    let of_add = return_of("add");
    let served = ips.iter().filter(|&&ip| ip == of_add).count();
    assert!((50..2000).contains(&served), "{served}");
    assert_eq!(ips.last(), Some(&return_of("set_name")));
    let crash_report = succeed(&mut guestscope(folder, "report -i core"));
    let (_, branches) = crash_report
        .split_once("Last branches (pt-soft)")
        .unwrap_or_else(|| panic!("{crash_report}"));
    assert!(
        branches.contains(&format!("{:#x} set_name+", return_of("set_name"))),
        "{crash_report}"
    );
}

#[test]
fn sigusr2_and_a_timeout_save_the_record() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    counting_kernel(folder);
    let arguments = "record -F 997 --kernel count --ring 4K --dump signal.core -o signal.data";
    let (mut owner, guest) = Running::listening(folder, arguments, &[]);
    wait_until("the wrap", || {
        guest.text("dump asked.core");
        report(folder, "asked.core")["lost"].as_u64() > Some(0)
    });
    assert_eq!(report(folder, "signal.data")["duration_ns"], 0);
    owner.signal("USR2");
    wait_until("the dump", || folder.join("signal.core").exists());
    let frozen = report(folder, "signal.core");
    assert!(frozen["truncated"] == false && frozen["lost"].as_u64() > Some(0));
    guest.text("regs");
    owner.signal("INT");
    assert_eq!(owner.status(), Some(130));
    assert_eq!(report(folder, "signal.data"), frozen);

    let arguments = "record --kernel count --dump late.core --timeout 200ms";
    assert_eq!(guestscope(folder, arguments).output().unwrap().status.code(), Some(124));
    assert_eq!(report(folder, "late.core"), report(folder, "guestscope.data"));

    let refused = guestscope(folder, "record --dump missing/core").output().unwrap();
    assert!(refused.status.code() == Some(125) && stderr(&refused).contains("missing/core"));
    succeed(&mut guestscope(folder, "record --dump unneeded.core --timeout 60s"));
    assert!(!folder.join("unneeded.core").exists());
}

#[test]
fn delay_and_duration_leave_out_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    counting_kernel(folder);
    let first_count = |delay: &str| {
        let arguments =
            "record -F 997 --kernel count --intr-regs rax --duration 100ms --timeout 60s";
        succeed(&mut guestscope(folder, &format!("{arguments} {delay}")));
        assert_eq!(report(folder, "guestscope.data")["truncated"], false);
        let samples = succeed(&mut guestscope(folder, "script -e sample --json"));
        let count = |line: Option<&str>| {
            hex(&serde_json::from_str::<Value>(line.unwrap()).unwrap()["regs"]["rax"])
        };
        (count(samples.lines().next()), count(samples.lines().last()))
    };
    // The guest counts for ten times as long before the recording as in it.
    let (first, last) = first_count("--delay 1s");
    assert!(first > last / 2, "{first} to {last}");
    let (first, last) = first_count("");
    assert!(first < last / 2, "{first} to {last}");
}
