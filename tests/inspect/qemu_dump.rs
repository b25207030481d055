//! A dump that QEMU itself wrote, against QEMU's monitor and the guest's /proc.

use crate::target::{Target, compile_inspected, hex, list, succeed, symbols};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::{fs::FileExt, net::UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

pub struct Qemu {
    child: Child,
    monitor: BufReader<UnixStream>,
}

impl Qemu {
    /// Boots the program as init, and returns once it is ready.
    pub fn boot(folder: &Path, kernel: &str, size: &str) -> Self {
        compile_inspected(folder, "init");
        succeed(
            Command::new("sh")
                .current_dir(folder)
                .args(["-c", "echo init | cpio -oH newc >initrd"]),
        );
        let mut child = Command::new("timeout")
            .current_dir(folder)
            .args("300 qemu-system-x86_64 -accel tcg -cpu max -nodefaults".split(' '))
            .args(size.split(' '))
            .args("-display none -serial stdio -no-reboot -qmp unix:qmp,server,nowait".split(' '))
            .arg("-kernel")
            .arg(kernel)
            .args(["-initrd", "initrd", "-append"])
            .arg("console=ttyS0 quiet panic=-1 cryptomgr.notests pti=on")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut console =
            BufReader::new(child.stdout.as_mut().unwrap()).lines().map_while(Result::ok);
        assert!(console.any(|line| line == "ready"), "the guest did not start");
        let monitor = BufReader::new(UnixStream::connect(folder.join("qmp")).unwrap());
        let mut qemu = Self { child, monitor };
        qemu.execute("qmp_capabilities", json!({}));
        qemu
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({"execute": command, "arguments": arguments});
        self.monitor.get_mut().write_all(format!("{request}\n").as_bytes()).unwrap();
        let lines = self.monitor.by_ref().lines();
        let mut replies = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let reply = replies.find(|reply| reply.get("return").or(reply.get("error")).is_some());
        let reply = reply.unwrap();
        reply.get("return").unwrap_or_else(|| panic!("{command}: {reply}")).clone()
    }

    fn ask(&mut self, vcpu: usize, line: &str) -> String {
        let arguments = json!({"command-line": line, "cpu-index": vcpu});
        self.execute("human-monitor-command", arguments).as_str().unwrap().to_owned()
    }

    /// Stops the guest while a vCPU is in ring 3, and says which.
    pub fn stop_in_user_mode(&mut self) -> usize {
        let vcpus = list(&self.execute("query-cpus-fast", json!({}))).len();
        let attempt = |_| {
            self.execute("cont", json!({}));
            std::thread::sleep(std::time::Duration::from_millis(50));
            self.execute("stop", json!({}));
            (0..vcpus).find(|&vcpu| self.ask(vcpu, "info registers").contains("CPL=3"))
        };
        (0..100).find_map(attempt).expect("the program never ran")
    }

    /// QEMU writes every zero; a pipe keeps 5 GiB of them off the disk.
    fn dump(&mut self, folder: &Path) {
        succeed(Command::new("mkfifo").arg(folder.join("pipe")));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut pipe = File::open(folder.join("pipe")).unwrap();
                let core = File::create(folder.join("core")).unwrap();
                let (mut chunk, zeros, mut offset) = ([0; 65536], [0; 65536], 0);
                while let length @ 1.. = pipe.read(&mut chunk).unwrap() {
                    if chunk[..length] != zeros[..length] {
                        core.write_all_at(&chunk[..length], offset).unwrap();
                    }
                    offset += length as u64;
                }
                core.set_len(offset).unwrap();
            });
            self.execute("dump-guest-memory", json!({"paging": false, "protocol": "file:pipe"}));
        });
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.monitor.get_mut().write_all(b"{\"execute\": \"quit\"}\n");
        let _ = self.child.wait();
    }
}

/// The `index`th number after `NAME=` in the output of `info registers`.
fn monitor_value(registers: &str, name: &str, index: usize) -> u64 {
    let registers = format!(" {}", registers.replace(" =", "=").replace('\n', " "));
    let after = registers.split_once(&format!(" {name}=")).unwrap().1;
    u64::from_str_radix(after.split_whitespace().nth(index).unwrap(), 16).unwrap()
}

#[test]
fn a_dump_by_qemu_agrees_with_its_monitor_and_the_guest() {
    let folder = tempfile::tempdir().unwrap();
    let mut qemu = Qemu::boot(folder.path(), crate::common::stock_kernel(), "-smp 2 -m 5G");
    let spinning = qemu.stop_in_user_mode();
    qemu.dump(folder.path());
    let has_vmcoreinfo = |file| {
        let notes = succeed(Command::new("readelf").arg("-n").arg(folder.path().join(file)));
        notes.contains("VMCOREINFO")
    };
    assert!(!has_vmcoreinfo("core"));
    let dump = Target { folder: folder.path().into(), flags: ["--core", "core"] };

    let answer = dump.json("regs");
    assert_eq!(list(&answer["vcpus"]).len(), 2);
    for (index, vcpu) in list(&answer["vcpus"]).iter().enumerate() {
        let theirs = qemu.ask(index, "info registers");
        let plain = "rax rbx rcx rdx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip \
                     cr0 cr2 cr3 cr4 cs ss ds es fs gs tr";
        let plain = plain.split(' ').map(|name| (name, name.to_uppercase(), 0));
        let bases = [("fs_base", "FS", 1), ("gs_base", "GS", 1), ("tr_base", "TR", 1)];
        let others = [("rflags", "RFL", 0), ("gdt_base", "GDT", 0), ("idt_limit", "IDT", 1)];
        let others =
            bases.into_iter().chain(others).map(|(ours, name, at)| (ours, name.into(), at));
        for (ours, name, at) in plain.chain(others) {
            assert_eq!(hex(&vcpu["regs"][ours]), monitor_value(&theirs, &name, at), "{ours}");
        }
        assert_eq!((&vcpu["regs"]["efer"], &vcpu["paging"]), (&Value::Null, &json!("5-level")));
    }
    let vcpu = &answer["vcpus"][spinning];
    assert_eq!((&vcpu["mode"], &vcpu["symbol"]), (&json!("user"), &json!("spin_forever")));
    assert_eq!((&vcpu["owner"]["pid"], &vcpu["pti_user_root"]), (&json!(1), &json!(true)));
    assert!(hex(&vcpu["cr3"]) >> 32 != 0, "the process lies below 4 GiB");
    assert_eq!(symbols(&dump.json("bt")["threads"][spinning])[..2], ["spin_forever", "main"]);

    for (name, vcpu, levels) in [("rip", spinning, 5), ("init_task", 1 - spinning, 4)] {
        let walk = dump.json(&format!("translate {name} --vcpu {vcpu}"));
        let theirs = qemu.ask(vcpu, &format!("gva2gpa {:#x}", hex(&walk["address"])));
        assert_eq!(theirs.trim(), format!("gpa: {:#x}", hex(&walk["physical"])));
        assert!(list(&walk["levels"]).len() >= levels);
    }
    dump.check_against_proc(&json!(1));

    dump.check_is_clean(&["nxe", "lstar"]);
    dump.text("dump copy");
    assert!(has_vmcoreinfo("copy"));
    let copy = Target { folder: folder.path().into(), flags: ["--core", "copy"] };
    assert_eq!((copy.json("regs"), copy.json("ps")), (answer, dump.json("ps")));
}
