//! QEMU's machine protocol (QMP), as far as it takes to pause a machine, save it and load it.

use crate::util::LogError;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

/// For the outer machine's boot or an answer from it, on a machine that is busy with other things.
pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);

pub struct Qmp {
    socket: BufReader<UnixStream>,
    /// Whether an event has said that the migration is over, for better or worse.
    migration_ended: bool,
    /// QEMU's, known once the machine has been saved or loaded.
    pub major_version: Option<u64>,
}

impl Qmp {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), migration_ended: false, major_version: None }
    }

    /// Stops the machine and writes its state to `file`, which QEMU must have inherited.
    pub fn save(&mut self, file: &File) -> io::Result<()> {
        let uri = self.prepare_migration(file)?;
        self.command("stop", json!({}))?;
        self.command("migrate-set-parameters", json!({ "max-bandwidth": 1u64 << 36 }))?;
        self.command("migrate", json!({ "uri": uri }))?;
        self.wait_for_migration()
    }

    /// The same for a machine whose RAM is a shared file, which is left out.
    pub fn save_without_ram(&mut self, file: &File) -> io::Result<()> {
        self.leave_out_ram()?;
        self.save(file)
    }

    /// Reads what [`Self::save_without_ram`] has written.
    pub fn load_without_ram(&mut self, file: &File) -> io::Result<()> {
        self.leave_out_ram()?;
        self.load(file)
    }

    fn leave_out_ram(&mut self) -> io::Result<()> {
        self.negotiate()?;
        self.enable("x-ignore-shared")
    }

    /// Reads the state in `file`, which QEMU must have inherited, into a stopped machine.
    pub fn load(&mut self, file: &File) -> io::Result<()> {
        let uri = self.prepare_migration(file)?;
        self.command("migrate-incoming", json!({ "uri": uri }))?;
        self.wait_for_migration()
    }

    /// For a monitor that does nothing else, which this also gets ready.
    pub fn is_running(&mut self) -> io::Result<bool> {
        // QEMU refuses all but the first of these.
        self.command("qmp_capabilities", json!({})).log_error("start the monitor");
        Ok(self.command("query-status", json!({}))?["running"] == true)
    }

    /// Stops the machine and its clocks.
    pub fn pause(&mut self) -> io::Result<()> {
        self.command("stop", json!({})).map(drop)
    }

    pub fn resume(&mut self) -> io::Result<()> {
        // QEMU refuses `cont` for a moment after the last event of a migration, and sends no other.
        let deadline = std::time::Instant::now() + TIMEOUT;
        while self.command("query-status", json!({}))?["status"] == "finish-migrate" {
            if std::time::Instant::now() > deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        self.command("cont", json!({})).map(drop)
    }

    /// QEMU takes this only once.
    fn negotiate(&mut self) -> io::Result<()> {
        if self.major_version.is_none() {
            self.command("qmp_capabilities", json!({}))?;
            self.enable("events")?;
            self.major_version =
                self.command("query-version", json!({}))?["qemu"]["major"].as_u64();
        }
        Ok(())
    }

    fn enable(&mut self, capability: &str) -> io::Result<()> {
        let list = json!({ "capabilities": [{ "capability": capability, "state": true }] });
        self.command("migrate-set-capabilities", list).map(drop)
    }

    /// Returns the URI by which this QEMU takes `file`.
    fn prepare_migration(&mut self, file: &File) -> io::Result<String> {
        self.negotiate()?;
        self.migration_ended = false;
        // `file:` came with QEMU 8.2. Since 11.0, `fd:` takes only sockets and pipes.
        if self.major_version >= Some(9) {
            return Ok(format!("file:/proc/self/fd/{}", file.as_raw_fd()));
        }
        let getfd = json!({ "execute": "getfd", "arguments": { "fdname": "state" } }).to_string();
        self.socket.get_ref().send_with_fd(getfd.as_bytes(), file.as_raw_fd())?;
        self.read_result()?;
        Ok("fd:state".into())
    }

    fn wait_for_migration(&mut self) -> io::Result<()> {
        while !self.migration_ended {
            self.read_message()?;
        }
        let migration = self.command("query-migrate", json!({}))?;
        match migration["status"].as_str() {
            Some("completed") => Ok(()),
            _ => Err(refusal(&migration["error-desc"])),
        }
    }

    fn command(&mut self, name: &str, arguments: Value) -> io::Result<Value> {
        let line = format!("{}\n", json!({ "execute": name, "arguments": arguments }));
        self.socket.get_mut().write_all(line.as_bytes())?;
        self.read_result()
    }

    fn read_result(&mut self) -> io::Result<Value> {
        loop {
            let mut message = self.read_message()?;
            if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            }
            if let Some(error) = message.get("error") {
                return Err(refusal(&error["desc"]));
            }
        }
    }

    fn read_message(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        if self.socket.read_line(&mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let message: Value = serde_json::from_str(&line)?;
        if message["event"] == "MIGRATION" {
            let status = message["data"]["status"].as_str();
            self.migration_ended = matches!(status, Some("completed" | "failed" | "cancelled"));
        }
        Ok(message)
    }
}

fn refusal(description: &Value) -> io::Error {
    let reason = description.as_str().unwrap_or("it gave no reason");
    io::Error::new(io::ErrorKind::InvalidData, format!("QEMU refused: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Saves through a QEMU whose answers are written beforehand. Also returns what it was sent.
    fn save(answers: &[&str]) -> (io::Result<()>, String) {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        writeln!(theirs, "{}", answers.join("\n")).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        let result = Qmp::new(ours).save(&tempfile::tempfile().unwrap());
        (result, io::read_to_string(theirs).unwrap())
    }

    const DONE: &str = r#"{"return": {}}"#;
    const VERSION_11: &str = r#"{"return": {"qemu": {"major": 11, "minor": 1}}}"#;

    #[test]
    fn qemu_11_gets_a_file_uri_and_may_finish_before_it_answers() {
        let event = r#"{"event": "MIGRATION", "data": {"status": "completed"}}"#;
        let status = r#"{"return": {"status": "completed"}}"#;
        let (result, sent) = save(&[DONE, DONE, VERSION_11, DONE, DONE, event, DONE, status]);
        result.unwrap();
        assert!(sent.contains(r#""uri":"file:/proc/self/fd/"#), "{sent}");
    }

    #[test]
    fn a_migration_that_fails_gives_qemus_reason() {
        let event = r#"{"event": "MIGRATION", "data": {"status": "failed"}}"#;
        let status = r#"{"return": {"status": "failed", "error-desc": "no space"}}"#;
        let (result, _) = save(&[DONE, DONE, VERSION_11, DONE, DONE, DONE, event, status]);
        assert_eq!(result.unwrap_err().to_string(), "QEMU refused: no space");
    }
}
