//! Runs `inspect` on a guest that runs `programs/inspected.c`, and compares each answer with what
//! that program copied from its own /proc.

pub use crate::common::{hex, list};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub const GUESTSCOPE: &str = env!("CARGO_BIN_EXE_guestscope");

/// The stdout of a command that has to succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn symbols(thread: &Value) -> Vec<&str> {
    list(&thread["stack"]).iter().map(|frame| frame["symbol"].as_str().unwrap_or("?")).collect()
}

pub fn compile_inspected(folder: &Path, name: &str) -> PathBuf {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/inspected.c");
    let program = folder.join(name);
    succeed(Command::new("cc").args(["-O2", "-static", source, "-o"]).arg(&program));
    program
}

/// A guest or a dump, by the arguments that name it.
pub struct Target {
    pub folder: PathBuf,
    pub flags: [&'static str; 2],
}

impl Target {
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(GUESTSCOPE);
        command.current_dir(&self.folder).env("XDG_RUNTIME_DIR", &self.folder);
        command.arg("inspect").args(arguments.split(' ')).args(self.flags);
        command
    }

    pub fn attempt(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        succeed(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    pub fn process(&self, name: &str) -> Value {
        list(&self.json("ps")["processes"]).iter().find(|row| row["name"] == name).unwrap().clone()
    }

    /// One of the program's buffers.
    pub fn buffer(&self, pid: &Value, name: &str, length: &str) -> String {
        let bytes = self.text(&format!("read {name} {length} --raw --pid {pid}"));
        bytes.split('\0').next().unwrap().to_owned()
    }

    /// `inspect check` has to pass, apart from the checks that cannot be made.
    #[track_caller]
    pub fn check_is_clean(&self, not_checked: &[&str]) {
        let output = self.attempt("check --json");
        assert!(output.status.success(), "{output:?}");
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((list(&answer["findings"]), list(&answer["checks"]).len()), (&[][..], 11));
        for check in list(&answer["checks"]) {
            let is_expected = not_checked.iter().any(|name| check["check"] == *name);
            assert_eq!(
                check["status"],
                if is_expected { "not_checked" } else { "passed" },
                "{check}"
            );
        }
    }

    /// Of the functions that the kernel has not freed, fewer than one in 100 may be refused.
    pub fn check_what_can_be_probed(&self) {
        let answer = self.json("symbols");
        let [symbols, refused] = ["symbols", "refused"].map(|key| list(&answer[key]));
        let is_freed = |it: &&Value| it["reason"].as_str().unwrap().contains("__init");
        let refused = refused.iter().filter(|it| !is_freed(it)).count();
        assert!(refused * 99 < symbols.len(), "{refused} refused, {} not", symbols.len());
        assert!(!self.attempt("symbols init_tas?").status.success(), "a variable is listed");
        let listed = self.text("symbols m?leep");
        assert!(listed.ends_with(" msleep\n") && listed.lines().count() == 1, "{listed}");
    }

    /// Compares all that there is a witness for. `pid` is the program's.
    pub fn check_against_proc(&self, pid: &Value) {
        self.check_processes(pid);
        self.check_mappings(pid);
        self.check_log(pid);
        self.check_stacks(pid);
    }

    fn check_processes(&self, pid: &Value) {
        let answer = self.json("ps");
        assert_eq!(
            answer["checked"],
            serde_json::json!(["pid table", "address spaces", "running tasks"])
        );
        assert_eq!((list(&answer["warnings"]), list(&answer["unowned_cr3"])), (&[][..], &[][..]));
        // Workers come and go by themselves, and /proc gives kernel threads their longer names.
        let row = |name: &str, ppid: String, threads: String| {
            (!name.starts_with("kworker")).then(|| (format!("{name:.15}"), ppid, threads))
        };
        let ours: BTreeMap<_, _> = (list(&answer["processes"]).iter())
            .inspect(|process| assert_eq!(process["hidden"], false))
            .filter_map(|process| {
                let [pid, ppid, threads] =
                    ["pid", "ppid", "threads"].map(|key| process[key].to_string());
                Some((pid, row(process["name"].as_str().unwrap(), ppid, threads)?))
            })
            .collect();
        let stats = self.buffer(pid, "proc_stats", "64K");
        let theirs: BTreeMap<_, _> = (stats.lines())
            .filter_map(|line| {
                let (pid, rest) = line.split_once(" (").unwrap();
                let (name, rest) = rest.rsplit_once(") ").unwrap();
                let fields: Vec<_> = rest.split(' ').collect();
                Some((pid.to_owned(), row(name, fields[1].into(), fields[17].into())?))
            })
            .collect();
        assert!(theirs.len() > 20);
        assert_eq!(ours, theirs);
        assert_eq!(self.process("contained")["container_pid"], 1);
    }

    fn check_mappings(&self, pid: &Value) {
        let theirs = self.buffer(pid, "proc_maps", "1M");
        let theirs: Vec<_> = theirs.lines().map(str::trim_end).collect();
        let ours = self.text(&format!("maps --pid {pid}"));
        assert!(theirs.len() > 5000);
        for (ours, theirs) in ours.lines().zip(&theirs) {
            assert_eq!(ours, *theirs);
        }
        assert_eq!(ours.lines().count(), theirs.len());

        let pages = self.text(&format!("maps --pages --pid {pid}"));
        let marked: Vec<_> = pages.lines().filter(|line| line.contains("W+X")).collect();
        assert!(
            matches!(marked[..], [only] if only.starts_with("0000000070000000-0000000070001000"))
        );
        assert_eq!(self.json(&format!("translate main --pid {pid}"))["permissions"], "r-x");
        let unmapped = self.attempt(&format!("translate 0x70001000 --pid {pid}"));
        assert_eq!(unmapped.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&unmapped.stdout).contains("PT entry is not present"));
    }

    fn check_log(&self, pid: &Value) {
        let theirs = self.buffer(pid, "kernel_log", "256K");
        let theirs: Vec<_> = theirs.lines().map(|line| line.split_once('>').unwrap().1).collect();
        let ours = self.text("dmesg").replace("\\t", "\t");
        assert!(theirs.len() > 100);
        assert_eq!(ours.lines().take(theirs.len()).collect::<Vec<_>>(), theirs);
    }

    fn check_stacks(&self, pid: &Value) {
        let sleeper = self.json(&format!("bt --pid {}", self.process("sleeper")["pid"]));
        let [first, second] = list(&sleeper["threads"]) else { panic!("{sleeper}") };
        for (thread, caller) in [(first, "main"), (second, "start_thread")] {
            let mut chain = symbols(thread).into_iter();
            for expected in ["schedule", "do_syscall_64", "pause", "wait_forever", caller] {
                assert!(chain.any(|symbol| symbol == expected), "no {expected} in {thread}");
            }
        }
        let code = self.json(&format!("read spin_forever 2 --disassemble --pid {pid}"));
        assert_eq!(code["instructions"][0]["refers_to"], "spin_forever");
    }
}
