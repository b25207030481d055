//! What the end-to-end tests share: a folder of their own, the binary, and its JSON.
//! A test declares it as `pub mod common;`, since none uses all of it.

pub mod guest_shell;
pub mod tampering;
pub mod tmux;

use serde_json::Value;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::OnceLock;

/// Every guest runs under this, unless its test gives another.
pub const TIMEOUT: &str = "--timeout=240s";

/// Says why a test did not run, where the test harness does not hide it.
pub fn skip(test: &str, reason: &str) {
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}

/// A temporary folder, in which commands run.
pub struct Scratch(tempfile::TempDir);

/// A command that has ended.
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn saying(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "no {words:?} in:\n{}", self.stderr);
        self
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }
}

impl Scratch {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// guestscope, with no input and no logging.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_guestscope"));
        command.args(arguments).current_dir(self.0.path()).stdin(Stdio::null());
        command.env_remove("RUST_LOG");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        self.command(arguments).output().unwrap().into()
    }

    /// Another program, which has to succeed.
    #[track_caller]
    pub fn tool(&self, program: &str, arguments: &[&str]) -> Ran {
        let output = Command::new(program).args(arguments).current_dir(self.0.path()).output();
        Ran::from(
            output.unwrap_or_else(|error| panic!("{program}: {error}; scripts/test installs it")),
        )
        .expect(0)
    }

    /// Builds a file of tests/programs.
    #[track_caller]
    pub fn compile(&self, source: &str, output: &str, flags: &[&str]) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(source);
        self.tool(
            "cc",
            &[&["-O2", "-Wall", source.to_str().unwrap(), "-o", output], flags].concat(),
        );
    }

    /// Builds a kernel module that needs no kernel headers, for `load_module.c` to load.
    #[track_caller]
    pub fn compile_module(&self, source: &str, output: &str) {
        let flags = "-c -mcmodel=kernel -fno-pic -mno-red-zone -mgeneral-regs-only -fcf-protection=branch \
                     -fno-stack-protector -fno-asynchronous-unwind-tables -fno-builtin";
        self.compile(source, output, &flags.split(' ').collect::<Vec<_>>());
    }

    /// Builds a freestanding 64-bit kernel from assembly, which starts at its first instruction.
    #[track_caller]
    pub fn assemble(&self, output: &str, code: &str) {
        self.write("kernel.S", format!(".globl _start\n_start:\n{code}\n"));
        self.tool(
            "cc",
            &[
                "-nostdlib",
                "-static",
                "-Wl,-Ttext=0x200000,--build-id=none",
                "kernel.S",
                "-o",
                output,
            ],
        );
    }

    /// What `script` prints on the stock kernel with its KVM, inside QEMU's emulator. That machine
    /// has guestscope, and the `contents`, which are the tables of a manifest.
    #[track_caller]
    pub fn run_in_qemu(&self, contents: &str, script: &str) -> String {
        let command = format!(
            "exec > /dev/console 2>&1; echo begin; {script}; echo end; sleep 2; poweroff -f"
        );
        let manifest = format!(
            "version = 1\ncommand = {command:?}\nmodules = 'kvm-amd'\n[[program]]\nfrom = {:?}\n{contents}",
            env!("CARGO_BIN_EXE_guestscope")
        );
        self.write("outer.toml", manifest);
        self.run(&["image", "build", "outer.toml", "-o", "outer"]).expect(0);
        let qemu = "timeout 1200 chrt --batch 0 qemu-system-x86_64 -accel tcg -cpu max -m 1536 -nodefaults -display none \
            -serial stdio -no-reboot -kernel outer/kernel -initrd outer/initrd \
            -append 'console=ttyS0 panic=-1 rdinit=/.guestscope/init loglevel=0 cryptomgr.notests'";
        let console = self.tool("sh", &["-c", qemu]).stdout.replace('\r', "");
        let output = console.split_once("begin\n").and_then(|(_, rest)| rest.rsplit_once("end\n"));
        output.unwrap_or_else(|| panic!("{console}")).0.into()
    }

    /// `report --json` of the default trace.
    #[track_caller]
    pub fn report(&self) -> Value {
        serde_json::from_str(&self.run(&["report", "--json"]).expect(0).stdout).unwrap()
    }

    /// `script --json` of the default trace, for these events.
    #[track_caller]
    pub fn events(&self, kinds: &str) -> Vec<Value> {
        let lines = self.run(&["script", "--json", "-e", kinds]).expect(0).stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not a list: {value}"))
}

#[track_caller]
pub fn hex(value: &Value) -> u64 {
    u64::from_str_radix(value.as_str().unwrap().trim_start_matches("0x"), 16).unwrap()
}

/// The one process of a report whose `key` is `wanted`.
#[track_caller]
pub fn process<'a>(report: &'a Value, key: &str, wanted: impl Into<Value>) -> &'a Value {
    let wanted = wanted.into();
    let found: Vec<_> =
        list(&report["processes"]).iter().filter(|process| process[key] == wanted).collect();
    assert_eq!(found.len(), 1, "processes with {key} {wanted}: {found:?}");
    found[0]
}

/// The entry of `doctor --json` with this name.
pub fn host_check(name: &str) -> &'static Value {
    static DOCTOR: OnceLock<Value> = OnceLock::new();
    let doctor = DOCTOR.get_or_init(|| {
        serde_json::from_str(&Scratch::default().run(&["doctor", "--json"]).stdout).unwrap()
    });
    list(&doctor["host"]).iter().find(|check| check["name"] == name).unwrap()
}

/// Whether this host has `ability`. If not, `test` is reported as skipped.
pub fn host_has(ability: &str, test: &str) -> bool {
    let check = host_check(ability);
    if check["works"] != true {
        // These take no more than a KVM that opens, so a broken self-test cannot skip their tests.
        let opens = std::fs::File::options().write(true).open("/dev/kvm").is_ok();
        assert!(!(opens && ["kvm", "patch"].contains(&ability)), "{check}");
        skip(test, &format!("{ability}: {}", check["detail"].as_str().unwrap()));
    }
    check["works"] == true
}

/// The stock kernel's bzImage.
pub fn stock_kernel() -> &'static str {
    let check = host_check("emulated-host");
    check["file"].as_str().unwrap_or_else(|| panic!("no stock kernel: {check}"))
}

/// The bzImage of a series of Debian's kernels, such as 5.10 or newest.
pub fn fetch_kernel(series: &str) -> String {
    let fetch = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/fetch-kernel");
    Scratch::default().tool(fetch, &[series]).stdout.trim().into()
}
