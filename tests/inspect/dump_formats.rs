//! Each format of QEMU and makedumpfile, against the ELF dump of the same stopped guest.

use crate::common::{fetch_kernel, list, skip, stock_kernel};
use crate::qemu_dump::Qemu;
use crate::running::stderr;
use crate::target::{Target, compile_inspected, succeed};
use serde_json::{Value, json};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

/// The first three need no registers, and the last three need the program's pages.
const QUESTIONS: [&str; 7] =
    ["dmesg", "maps --pid 1", "print *task(1)", "check", "ps", "regs", "read proc_maps 1M --pid 1"];

struct Dumps<'a> {
    folder: &'a Path,
    /// What the ELF dump says.
    answers: [Value; 7],
}

impl<'a> Dumps<'a> {
    fn like_elf(folder: &'a Path) -> Self {
        let elf = Target { folder: folder.into(), flags: ["--core", "elf"] };
        Self { folder, answers: QUESTIONS.map(|question| elf.json(question)) }
    }

    fn target(&self, file: &'static str) -> Target {
        Target { folder: self.folder.into(), flags: ["--core", file] }
    }

    #[track_caller]
    fn compare(&self, file: &'static str, count: usize) {
        for (question, expected) in QUESTIONS.iter().zip(&self.answers).take(count) {
            assert!(self.target(file).json(question) == *expected, "{question} on {file}");
        }
    }

    fn shell(&self, script: &str) -> String {
        succeed(Command::new("sh").current_dir(self.folder).args(["-ec", script]))
    }

    fn check_qemus(&self, qemu: &mut Qemu) {
        let known = qemu.execute("query-dump-guest-memory-capability", json!({}));
        for format in ["kdump-lzo", "kdump-snappy", "kdump-zlib"] {
            if !list(&known["formats"]).contains(&json!(format)) {
                skip("dumps by QEMU", &format!("this build lacks {format}"));
                continue;
            }
            let arguments =
                json!({"paging": false, "protocol": format!("file:{format}"), "format": format});
            qemu.execute("dump-guest-memory", arguments);
            self.compare(format, QUESTIONS.len());
        }
        self.shell("head -c -5000 kdump-zlib > cut");
        assert!(stderr(&self.target("kdump-zlib").attempt("ps")).is_empty());
        let cut = self.target("cut").attempt("ps");
        assert!(cut.status.code() == Some(1) && stderr(&cut).contains("cut short"), "{cut:?}");
    }

    /// In user mode under PTI, the page tables map neither the kernel nor themselves.
    fn check_by_virtual_address(&self, qemu: &mut Qemu) {
        qemu.execute("dump-guest-memory", json!({"paging": true, "protocol": "file:mapped"}));
        for question in ["ps", "maps", "check", "dump copy"] {
            let refused = self.target("mapped").attempt(question);
            assert_eq!(refused.status.code(), Some(1), "{question}");
            let words = stderr(&refused);
            assert!(
                words.contains("the dump is partial") && !words.contains("another OS"),
                "{words}"
            );
        }
    }

    /// Leaves our copy with the notes of a /proc/vmcore: NT_PRSTATUS and VMCOREINFO.
    fn check_without_registers(&self) {
        let file = File::options().read(true).write(true).open(self.folder.join("own")).unwrap();
        let mut head = vec![0; 16 << 10];
        file.read_exact_at(&mut head, 0).unwrap();
        for owner in ["QEMU\0", "GUESTSCOPE\0"] {
            for at in memchr::memmem::find_iter(&head, owner) {
                file.write_all_at(b"?", at as u64).unwrap();
            }
        }
        self.compare("own", 3);
        assert!(stderr(&self.target("own").attempt("regs")).contains("needs a vCPU's registers"));
    }

    fn check_compressions(&self) {
        self.shell("makedumpfile -R plain < kdump-zlib");
        self.compare("plain", QUESTIONS.len());
        let version = self.shell("makedumpfile -v");
        for (name, flag) in [("zlib", "-c"), ("lzo", "-l"), ("snappy", "-p"), ("zstd", "-z")] {
            if version.contains(&format!("{name}\tdisabled")) {
                skip("dumps by makedumpfile", &format!("this build lacks {name}"));
                continue;
            }
            self.shell(&format!("makedumpfile {flag} -d 1 -F own > {name}"));
            self.compare(name, QUESTIONS.len());
        }
    }

    /// `flags` leave out the program's pages.
    fn check_filtered(&self, flags: &str) {
        self.shell(&format!("rm -f filtered; makedumpfile {flags} own filtered"));
        self.compare("filtered", 4);
        // Command lines lie in those pages too.
        let names = |answer: &Value| {
            list(&answer["processes"]).iter().map(|it| it["name"].clone()).collect::<Vec<_>>()
        };
        assert_eq!(names(&self.target("filtered").json("ps")), names(&self.answers[4]));
        let absent = self.target("filtered").attempt("read rsp");
        assert_eq!(absent.status.code(), Some(1));
        for words in ["the dump is partial: its dump level", "was left out of the dump"] {
            assert!(stderr(&absent).contains(words), "{absent:?}");
        }
    }
}

/// Checks the formats of QEMU, and leaves its ELF dump and our copy of that for `more`.
fn compare_formats(kernel: &str, more: impl FnOnce(&Dumps)) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let mut qemu = Qemu::boot(folder, kernel, "-m 160");
    qemu.stop_in_user_mode();
    qemu.execute("dump-guest-memory", json!({"paging": false, "protocol": "file:elf"}));
    let dumps = Dumps::like_elf(folder);
    dumps.check_qemus(&mut qemu);
    dumps.check_by_virtual_address(&mut qemu);
    drop(qemu);
    // makedumpfile needs the VMCOREINFO that our copy adds.
    dumps.target("elf").text("dump own");
    more(&dumps);
    dumps.check_without_registers();
}

#[test]
fn compressed_and_partial_dumps_give_the_answers_of_the_elf_dump() {
    compare_formats(stock_kernel(), |dumps| dumps.check_filtered("-l -d 31"));
}

#[test]
#[ignore = "boots three kernels"]
fn long_each_format_gives_the_answers_of_the_elf_dump_on_each_kernel() {
    for series in ["5.10", "6.1", "newest"] {
        compare_formats(&fetch_kernel(series), |dumps| {
            dumps.target("elf").check_is_clean(&["nxe", "lstar"]);
            dumps.check_compressions();
            // makedumpfile can tell the kinds of pages apart only in a kernel that it knows.
            if series != "newest" {
                dumps.check_filtered("-c -d 31");
                dumps.check_filtered("-E -d 30");
            }
        });
    }
}

/// libvirt runs inside virsh, without a daemon, and as a user who can change nothing of the host.
const VIRSH: &str = r#"
    echo init | cpio -oH newc > initrd
    mkdir -p root/etc
    echo 'stdio_handler="file"' > root/etc/qemu.conf
    printf '#!/bin/sh\nexec timeout 200 qemu-system-x86_64 "$@"\n' > qemu
    echo "<domain type='qemu'> <name>g</name> <memory unit='MiB'>160</memory>
        <os> <type>hvm</type> <kernel>$PWD/kernel</kernel> <initrd>$PWD/initrd</initrd>
            <cmdline>console=ttyS0 quiet cryptomgr.notests</cmdline> </os>
        <devices> <emulator>$PWD/qemu</emulator> <serial type='file'> <source path='$PWD/console'/> </serial>
        </devices> </domain>" > g.xml
    chmod -R a+rwx .
    [ "$(id -u)" != 0 ] || as="setpriv --reuid=nobody --regid=nogroup --clear-groups"
    {
        echo create g.xml
        for try in $(seq 90); do grep -qs ready console || sleep 1; done
        echo suspend g
        for format in elf kdump-zlib; do echo dump g $PWD/$format --memory-only --format $format; done
        echo destroy g
    } | HOME=$PWD timeout 200 $as virsh -c "qemu:///embed?root=$PWD/root"
    ls elf kdump-zlib"#;

#[test]
#[ignore = "needs libvirt"]
fn long_a_compressed_dump_by_virsh_gives_the_answers_of_its_elf_dump() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    compile_inspected(folder, "init");
    std::fs::copy(stock_kernel(), folder.join("kernel")).unwrap();
    succeed(Command::new("sh").current_dir(folder).args(["-ec", VIRSH]));
    let dumps = Dumps::like_elf(folder);
    // libvirt's default processor has neither protection.
    dumps.target("elf").check_is_clean(&["smep", "smap", "nxe", "lstar"]);
    dumps.compare("kdump-zlib", QUESTIONS.len());
}
