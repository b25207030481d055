//! Runs the commands of the README and the guides: each line that starts with `$ ` in a `console`
//! block, in order, in a fresh folder for each page. A line must exit with 0, or with N if it ends
//! in `# exit N`. One that ends in `&` runs in the background: when its page is done, it must still
//! be running or have exited with 0. Output is not compared. Commands that cannot run anywhere
//! belong in `sh` blocks. A shell in the default Linux guest starts warm, which saves a boot.

use std::{
    env, fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Mutex,
    thread,
    time::Duration,
};

const SECONDS_A_COMMAND: &str = "300";

fn commands(page: &str) -> Vec<String> {
    let mut commands: Vec<String> = Vec::new();
    let (mut in_console, mut continued) = (false, false);
    for line in page.lines().map(str::trim) {
        if line.starts_with("```") {
            in_console = line == "```console";
            continue;
        }
        match (line.strip_prefix("$ ").filter(|_| in_console), commands.last_mut()) {
            (_, Some(last)) if continued => *last += &format!("\n{line}"),
            (Some(command), _) => commands.push(command.into()),
            _ => continue,
        }
        continued = line.ends_with('\\');
    }
    commands
}

/// A guest of another shape would have to boot for its snapshot, which saves nothing.
fn warm(line: &str) -> String {
    let shapes =
        ["--warm", "--cmdline", "--cpus", "--module", "--share", "--host-root", "--attach"];
    match shapes.iter().any(|flag| line.contains(flag)) {
        true => line.into(),
        false => line.replacen(" -- sh -c ", " --warm -- sh -c ", 1),
    }
}

/// A command that has been started, in a process group of its own. Dropping it stops it.
struct Job {
    line: String,
    child: Child,
    stderr: tempfile::NamedTempFile,
}

impl Job {
    fn start(line: &str, folder: &Path) -> Self {
        let binaries = Path::new(env!("CARGO_BIN_EXE_guestscope")).parent().unwrap();
        let path = format!("{}:{}", binaries.display(), env::var("PATH").unwrap());
        let stderr = tempfile::NamedTempFile::new().unwrap();
        let mut shell = Command::new("timeout");
        // Without pipefail, a pipeline's last command would hide a failure of the others.
        shell.args(["-k", "5", SECONDS_A_COMMAND, "bash", "-o", "pipefail", "-c"]);
        shell.arg(warm(line.trim_end_matches('&')));
        shell.current_dir(folder).env("PATH", path).process_group(0);
        shell.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.reopen().unwrap());
        Self { line: line.into(), child: shell.spawn().unwrap(), stderr }
    }

    /// `status` is `None` while the command is running.
    fn check(&self, status: Option<ExitStatus>) -> Result<(), String> {
        let expected = self.line.rsplit_once("# exit ").map_or(0, |(_, n)| n.parse().unwrap());
        let stderr = fs::read(&self.stderr).unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        let wrong_status = status.is_some_and(|status| status.code() != Some(expected));
        if wrong_status || (expected == 0 && stderr.starts_with("error:")) {
            let status = status.map_or("still running".into(), |status| status.to_string());
            return Err(format!("`{}`: {status}\n{stderr}", self.line));
        }
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            // `timeout` passes the signal on to its group.
            _ = Command::new("sh").args(["-c", "kill $0", &self.child.id().to_string()]).status();
            _ = self.child.wait();
        }
    }
}

/// Runs `lines` in a fresh folder. A failure in the background is found even while a later command
/// is waiting for that one.
fn run_commands(lines: &[String]) -> Result<(), String> {
    let dir = tempfile::tempdir().unwrap();
    let images = Path::new(env!("CARGO_MANIFEST_DIR")).join("guest-images");
    symlink(images, dir.path().join("guest-images")).unwrap();
    if let Some(last) = lines.last().filter(|line| line.ends_with('&')) {
        return Err(format!("`{last}` would be stopped before it could fail"));
    }
    let mut background = Vec::new();
    for line in lines {
        let mut job = Job::start(line, dir.path());
        if line.ends_with('&') {
            background.push(job);
            continue;
        }
        loop {
            let status = job.child.try_wait().unwrap();
            for other in &mut background {
                let status = other.child.try_wait().unwrap();
                other.check(status)?;
            }
            if status.is_some() {
                job.check(status)?;
                break;
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}

fn run_page(page: &Path) -> Result<(), String> {
    let lines = commands(&fs::read_to_string(page).unwrap());
    run_commands(&lines).map_err(|failure| format!("{}: {failure}", page.display()))
}

/// `GUIDE=viewing cargo test --test guides` runs one page.
#[test]
fn the_commands_in_the_guides_run() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut pages: Vec<PathBuf> = docs.chain([root.join("README.md")]).collect();
    pages.retain(|page| page.is_file() && page.extension().is_some_and(|ending| ending == "md"));
    pages.retain(|page| env::var_os("GUIDE").is_none_or(|name| page.file_stem() == Some(&name)));
    assert!(pages.iter().any(|page| !commands(&fs::read_to_string(page).unwrap()).is_empty()));

    let (pages, failures) = (Mutex::new(pages), Mutex::new(Vec::new()));
    let next = || pages.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(4) {
            scope.spawn(|| {
                while let Some(page) = next() {
                    let failure = run_page(&page).err();
                    failures.lock().unwrap().extend(failure);
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn only_prompted_lines_of_console_blocks_are_commands() {
    let page = "$ no\n```sh\n$ no\n```\n```console\n$ one \\\n  two\noutput \\\n$ three\n```\n$ no";
    assert_eq!(commands(page), ["one \\\ntwo", "three"]);
}

#[test]
fn a_failure_in_the_background_or_in_a_pipeline_fails_the_page() {
    let run = |lines: &[&str]| run_commands(&Vec::from_iter(lines.iter().map(ToString::to_string)));
    let failure = run(&["echo why >&2; exit 3 &", "sleep 100"]).unwrap_err();
    assert!(failure.ends_with("exit status: 3\nwhy\n"), "{failure}");
    assert!(run(&["true", "false &"]).is_err());
    assert!(run(&["false | cat"]).is_err());
    assert_eq!(run(&["sleep 100 &", "true &", "exit 2 # exit 2"]), Ok(()));
}
