//! `list` and `inspect --attach`.

use crate::bed::{Bed, Setup, Vm, shared, wait_until};
use crate::common::{hex, list};
use crate::patch::check_switch_counts;
use serde_json::json;
use std::collections::BTreeMap;

/// Each process's pid, with its name and its parent's pid.
type Processes = BTreeMap<u64, (String, u64)>;

/// Workers come and go by themselves, and /proc gives kernel threads their longer names.
fn add_process(processes: &mut Processes, pid: u64, name: &str, parent: u64) {
    if !name.starts_with("kworker") {
        processes.insert(pid, (format!("{name:.15}"), parent));
    }
}

pub fn processes_by_guest(vm: &mut Vm) -> Processes {
    let mut processes = Processes::new();
    for line in vm.run("exec ps -o pid,ppid,comm").expect(0).stdout.lines().skip(1) {
        let words: Vec<_> = line.split_whitespace().collect();
        if words[2] != "ps" {
            add_process(
                &mut processes,
                words[0].parse().unwrap(),
                words[2],
                words[1].parse().unwrap(),
            );
        }
    }
    assert!(processes.len() > 20);
    processes
}

pub fn processes_from_outside(bed: &mut Bed, flags: &str) -> Processes {
    let answer = bed.json(&format!("guestscope inspect ps --json {flags}"));
    assert_eq!(answer["warnings"], json!([]));
    let mut processes = Processes::new();
    for process in list(&answer["processes"]) {
        let [pid, parent] = ["pid", "ppid"].map(|key| process[key].as_u64().unwrap());
        add_process(&mut processes, pid, process["name"].as_str().unwrap(), parent);
    }
    processes
}

#[test]
fn list_shows_the_vm_as_qemu_was_told_to_make_it() {
    let (bed, vm) = &mut *shared();
    let row =
        json!({"pid": vm.pid, "name": "web", "vmm": "qemu", "vcpus": 1, "memory_bytes": 256 << 20});
    assert_eq!(bed.json("guestscope list --json"), json!({"vms": [row], "warnings": []}));
    bed.run("guestscope inspect ps --attach db").expect(1).saying("choose from web");
    bed.run("guestscope inspect ps --attach 1").expect(1).saying("runs no KVM guest");
}

#[test]
fn ps_equals_the_guests() {
    let (bed, vm) = &mut *shared();
    vm.run("sleep 1000 & until grep -q '(sleep) S' /proc/$!/stat; do :; done").expect(0);
    assert_eq!(processes_from_outside(bed, "--attach web"), processes_by_guest(vm));
}

/// The number after `NAME=` in the output of `info registers`.
fn monitor_value(registers: &str, name: &str) -> u64 {
    let after = registers.split_once(&format!("{name}=")).unwrap().1;
    u64::from_str_radix(after.split_whitespace().next().unwrap(), 16).unwrap()
}

/// What the guest and QEMU say while tests/programs/inspected.c spins on the second vCPU.
struct Witness {
    pid: String,
    processes: Processes,
    maps: String,
    log: String,
    version: String,
    registers: String,
    init_task: String,
}

impl Witness {
    fn ask(vm: &mut Vm) -> Self {
        let start =
            "taskset 2 inspected > /tmp/out & until [ -s /tmp/out ]; do sleep 1; done; echo $!";
        let pid = vm.run(start).expect(0).stdout.trim().to_owned();
        let mut registers = String::new();
        wait_until("a moment in user mode", || {
            let question = json!({"command-line": "info registers", "cpu-index": 1});
            registers = vm.qmp("human-monitor-command", question).as_str().unwrap().to_owned();
            registers.contains("CPL=3")
        });
        let symbol = vm.run("grep ' init_task$' /proc/kallsyms").expect(0).stdout;
        let mut init_task = String::new();
        wait_until("a moment in the kernel", || {
            init_task = vm.monitor(&format!("gva2gpa 0x{}", &symbol[..16]));
            init_task.starts_with("gpa")
        });
        let maps = format!("sed 's/ *$//' /proc/{pid}/maps | md5sum");
        Self {
            maps: vm.run(&maps).expect(0).stdout,
            log: vm.run("dmesg | head -n 20").expect(0).stdout,
            version: vm.run("cat /proc/version").expect(0).stdout,
            processes: processes_by_guest(vm),
            pid,
            registers,
            init_task,
        }
    }

    /// `flags` name the guest or its dump.
    fn check_memory(&self, bed: &mut Bed, flags: &str) {
        let inspect = format!("guestscope inspect {flags}");
        assert_eq!(processes_from_outside(bed, flags), self.processes);
        let maps = bed.run(&format!("{inspect} maps --pid {} | md5sum", self.pid));
        assert_eq!(maps.stdout, self.maps);
        assert_eq!(bed.run(&format!("{inspect} dmesg | head -n 20")).stdout, self.log);
        assert_eq!(bed.json(&format!("{inspect} modules --json"))["modules"], json!([]));
        let banner = bed.run(&format!("{inspect} read linux_banner 512 --raw")).expect(0).stdout;
        assert!(banner.starts_with(&self.version), "{banner}");
        let walk = bed.json(&format!("{inspect} translate init_task --json"));
        assert_eq!(format!("gpa: {:#x}", hex(&walk["physical"])), self.init_task.trim());
        let init = bed.run(&format!("{inspect} bt --pid 1")).expect(0).stdout;
        assert!(init.contains("n_tty_read") && init.contains("getdelim"), "{init}");
    }

    fn check_registers(&self, bed: &mut Bed, flags: &str) {
        let answer = bed.json(&format!("guestscope inspect regs --json {flags}"));
        let [_, vcpu] = list(&answer["vcpus"]) else { panic!("{answer}") };
        for name in ["cr0", "cr4", "efer"] {
            let theirs = monitor_value(&self.registers, &name.to_uppercase());
            assert_eq!(hex(&vcpu["regs"][name]), theirs, "{name}");
        }
        // An interrupt may just have taken it into the kernel, whose root is the page below.
        let user_root = monitor_value(&self.registers, "CR3") & !0xfff;
        assert_eq!((hex(&vcpu["cr3"]) + 0x1000, user_root >> 32 != 0), (user_root, true));
        assert_eq!(vcpu["owner"]["pid"].to_string(), self.pid);
        if vcpu["mode"] == "user" {
            assert_eq!(hex(&vcpu["regs"]["rip"]), monitor_value(&self.registers, "RIP"));
            assert_eq!(hex(&vcpu["regs"]["rsp"]), monitor_value(&self.registers, "RSP"));
            assert_eq!(vcpu["pti_user_root"], true);
        }
        let chain = bed.run(&format!("guestscope inspect bt --vcpu 1 {flags}")).expect(0).stdout;
        assert!(chain.contains("spin_forever"), "{chain}");
    }
}

fn check_large_guest(setup: &Setup, release: &str) {
    let bed = &mut Bed::boot(setup);
    assert!(bed.run("uname -r").stdout.starts_with(release));
    let vm = &mut bed.start_vm("large", "-machine q35 -smp 2 -m 4200", "pti=on");
    let listed = &bed.json("guestscope list --json")["vms"][0];
    assert_eq!((&listed["vcpus"], &listed["memory_bytes"]), (&json!(2), &json!(4200u64 << 20)));
    check_switch_counts(bed, vm, "pingpong");

    let witness = Witness::ask(vm);
    witness.check_registers(bed, "--attach large");
    vm.qmp("stop", json!({}));
    witness.check_memory(bed, "--attach large");
    bed.run("guestscope inspect regs --attach large").expect(1).saying("its VMM has paused");
    assert_eq!(vm.qmp("query-status", json!({}))["status"], "paused");
    vm.qmp("cont", json!({}));

    bed.run("guestscope inspect dump core --attach large").expect(0).saying("longest pause");
    witness.check_registers(bed, "--core core");
    witness.check_memory(bed, "--core core");
    vm.run(&format!("kill -STOP {}", witness.pid)).expect(0);
    witness.check_memory(bed, "--attach large");
}

#[test]
#[ignore = "takes minutes"]
fn long_every_question_on_q35_with_pti_and_high_memory_on_a_6_1_host() {
    check_large_guest(&Setup::default(), "6.1.");
}

#[test]
#[ignore = "takes minutes"]
fn long_every_question_on_q35_with_pti_and_high_memory_on_the_newest_host() {
    check_large_guest(&Setup { host: "newest", guest: "newest", ..Setup::default() }, "7.");
}
