//! What a failed test leaves behind: its files, and a text that says what to do with them.

use std::fs;
use std::io;
use std::path::Path;

use super::check::Failure;
use super::evidence::Evidence;
use super::{Options, Test};
use crate::backend::{Control, HostChoice};
use crate::trace::GuestText;
use crate::util::{FileKind, LogError, NewFile, overwrite::check_output, shell_word};

pub const TRACE: &str = "trace.data";
const DUMP: &str = "dump.core";
const LOGS: [(&str, &str); 3] =
    [("console.log", "the console"), ("stdout.log", "stdout"), ("stderr.log", "stderr")];
const TAIL_LINES: usize = 12;
const TAIL_COLUMNS: usize = 200;

/// Removes what an earlier failure left, and nothing else.
fn remove_earlier(folder: &Path) -> io::Result<()> {
    let mut files = vec![(TRACE, FileKind::Trace), (DUMP, FileKind::Dump)];
    files.extend(LOGS.map(|(name, _)| (name, FileKind::Log)));
    for (name, kind) in &files {
        check_output(&folder.join(name), *kind)
            .map_err(|conflict| io::Error::other(format!("{name}: {conflict}")))?;
    }
    for (name, _) in files {
        fs::remove_file(folder.join(name)).log_error("remove an earlier failure's file");
    }
    Ok(())
}

/// The same lines, with no control characters.
pub fn escape_controls(text: &str) -> String {
    text.lines().map(|line| GuestText::from(line).to_string()).collect::<Vec<_>>().join("\n")
}

pub struct FailedRun<'a> {
    pub test: &'a Test,
    pub options: &'a Options,
    pub evidence: &'a Evidence,
    pub trace: &'a Path,
    /// What may have made the kernel panic.
    pub initrd_problem: Option<String>,
}

impl FailedRun<'_> {
    fn logs(&self) -> impl Iterator<Item = ((&str, &str), &[u8])> {
        let Evidence { console, stdout, stderr, .. } = self.evidence;
        LOGS.into_iter().zip([console, stdout, stderr].map(|printed| &printed.bytes[..]))
    }

    pub fn keep_and_describe(&self, failures: &[Failure], control: &Control) -> String {
        let (manifest, folder) = (self.test.manifest.display(), &self.test.folder);
        let located = |Failure { line, message, .. }: &Failure| match line {
            Some(line) => format!("{manifest}:{line}: {message}"),
            None => format!("{manifest}: {message}"),
        };
        let mut lines: Vec<_> = failures.iter().map(located).collect();
        lines.extend(self.initrd_problem.clone());
        for ((_, name), bytes) in self.logs().filter(|(_, bytes)| !bytes.trim_ascii().is_empty()) {
            lines.push(format!("{name} ends with:"));
            let tail: Vec<_> =
                bytes.trim_ascii_end().rsplit(|byte| *byte == b'\n').take(TAIL_LINES).collect();
            for line in tail.iter().rev() {
                let start = line[..line.len().min(TAIL_COLUMNS)].trim_ascii_end();
                lines.push(format!("    {}", GuestText::from(start)));
            }
        }
        lines.push(match self.keep(control) {
            Ok(names) => format!("kept in {}: {}", folder.display(), names.join(" ")),
            Err(error) => format!(
                "cannot save the test's files in {}: {error}; choose another --keep",
                folder.display()
            ),
        });
        lines.push(format!("replay: {}", self.replay()));
        escape_controls(&lines.join("\n"))
    }

    fn keep(&self, control: &Control) -> io::Result<Vec<&str>> {
        let folder = &self.test.folder;
        remove_earlier(folder)?;
        fs::create_dir_all(folder)?;
        let mut trace = NewFile::create(&folder.join(TRACE), NewFile::PRIVATE)?;
        io::copy(&mut fs::File::open(self.trace)?, &mut trace.file)?;
        trace.commit()?;
        let mut names = vec![TRACE];
        for (index, ((name, _), bytes)) in self.logs().enumerate() {
            if index == 0 || !bytes.is_empty() {
                NewFile::write(&folder.join(name), NewFile::PRIVATE, bytes)?;
                names.push(name);
            }
        }
        control.dump(&folder.join(DUMP), || None).map_err(io::Error::other)?;
        names.push(DUMP);
        Ok(names)
    }

    fn replay(&self) -> String {
        let Options { kernel, vmlinux, host, outer_kernel, timeout, repeat, .. } = self.options;
        let flags = [
            kernel.as_deref().map(|path| format!("--kernel {}", shell_word(path))),
            vmlinux.as_deref().map(|path| format!("--vmlinux {}", shell_word(path))),
            (*host != HostChoice::Auto).then(|| format!("--host {host:?}").to_lowercase()),
            outer_kernel.as_deref().map(|path| format!("--outer-kernel {}", shell_word(path))),
            timeout.map(|timeout| format!("--timeout {}s", timeout.as_secs_f64())),
            self.options.warm.then(|| "--warm".into()),
            (*repeat > 1).then(|| format!("--repeat {repeat}")),
        ];
        let command = format!("guestscope test {}", shell_word(&self.test.manifest));
        flags.into_iter().flatten().fold(command, |command, flag| format!("{command} {flag}"))
    }
}
