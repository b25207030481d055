//! A Linux guest that runs a shell, and that `record --vm` can record for one command at a time.

use super::{Ran, Scratch};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

const DONE: &str = "the command has ended with ";

pub struct GuestShell {
    pub scratch: Scratch,
    guest: Child,
    output: BufReader<ChildStdout>,
}

fn command(scratch: &Scratch, arguments: &[&str]) -> Command {
    let mut command = scratch.command(arguments);
    command.env("XDG_RUNTIME_DIR", scratch.path(""));
    command
}

impl GuestShell {
    /// `flags` go to `run`.
    pub fn start(scratch: Scratch, flags: &[&str]) -> Self {
        let mut run = command(&scratch, &["run", "--listen=guest", "--timeout=1800s"]);
        run.args(flags).args(["--", "sh"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut guest = run.spawn().unwrap();
        let output = BufReader::new(guest.stdout.take().unwrap());
        let mut shell = Self { scratch, guest, output };
        shell.run("true");
        shell
    }

    /// Does not wait for the command.
    pub fn send(&mut self, command: &str) {
        writeln!(self.guest.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    /// The output of a command that has to succeed.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        self.send(&format!("{{ {command}\n}} 2>&1; echo {DONE}$?"));
        let mut output = String::new();
        loop {
            assert!(self.output.read_line(&mut output).unwrap() > 0, "the guest ended:\n{output}");
            if let Some((text, status)) = output.split_once(DONE) {
                assert_eq!(status.trim(), "0", "{command}:\n{text}");
                return text.into();
            }
        }
    }

    /// Returns once the probes are in place. It writes the default trace.
    #[track_caller]
    pub fn start_recording(&self, flags: &[&str]) -> Child {
        let trace = self.scratch.path("guestscope.data");
        let _ = std::fs::remove_file(&trace);
        let mut record = command(&self.scratch, &["record", "--vm=guest"]);
        let mut recorder = record.args(flags).stderr(Stdio::piped()).spawn().unwrap();
        let start = Instant::now();
        while !trace.exists() {
            if recorder.try_wait().unwrap().is_some() || start.elapsed() > Duration::from_secs(120)
            {
                let _ = recorder.kill();
                panic!("no recording: {}", Ran::from(recorder.wait_with_output().unwrap()).stderr);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        recorder
    }

    /// The output of `command`, which runs while the default trace is recorded with `flags`.
    #[track_caller]
    pub fn record(&mut self, flags: &[&str], command: &str) -> String {
        let recorder = self.start_recording(flags);
        let output = self.run(command);
        self.scratch.tool("sh", &["-c", &format!("kill -INT {}", recorder.id())]);
        Ran::from(recorder.wait_with_output().unwrap()).expect(0);
        output
    }
}

impl Drop for GuestShell {
    fn drop(&mut self) {
        let _ = self.guest.kill();
        let _ = self.guest.wait();
    }
}
