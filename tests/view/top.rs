//! `top` and `report` in a pseudo-terminal, with tmux as the terminal emulator.

use super::*;
use std::{
    fs, thread,
    time::{Duration, Instant},
};

/// A tmux server of our own, with one window of 80 by 30.
struct Terminal {
    dir: tempfile::TempDir,
}

impl Terminal {
    /// Runs guestscope with `args`, and notes the terminal's settings before and after.
    fn run(dir: tempfile::TempDir, args: &[&str]) -> Self {
        let terminal = Self { dir };
        let script = "trap : INT; echo before; stty -g > before; sh -c 'echo $$ > pid; exec \"$@\"' sh \"$@\"; \
            status=$?; stty -g > after; echo \"status $status\"; exec sleep 300";
        let window =
            ["new-session", "-d", "-x", "80", "-y", "30", "sh", "-c", script, "sh", GUESTSCOPE];
        terminal.tmux(&[&window, args].concat());
        terminal
    }

    fn command(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S", "socket"])
            .current_dir(&self.dir)
            .env_remove("TMUX");
        tmux
    }

    fn tmux(&self, args: &[&str]) -> String {
        succeed(self.command().args(args))
    }

    fn keys(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-200"])
    }

    fn wait(&self, what: &str, condition: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + Duration::from_secs(300);
        loop {
            let screen = self.screen();
            if condition(&screen) {
                return screen;
            }
            assert!(
                Instant::now() < deadline && !screen.contains("\nstatus "),
                "no {what} in:\n{screen}"
            );
            thread::sleep(Duration::from_millis(100));
        }
    }

    fn wait_for(&self, text: &str) -> String {
        self.wait(text, |screen| screen.contains(text))
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    fn assert_restored(&self, status: u8) {
        assert!(self.wait_for(&format!("status {status}\n")).starts_with("before\n"));
        assert_eq!(
            self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"]),
            "0 1\n"
        );
        assert_eq!(self.file("before"), self.file("after"));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.command().arg("kill-server").status();
    }
}

/// The first row of the table of processes, as words.
fn first_row(screen: &str) -> Vec<&str> {
    let row = screen.lines().skip_while(|line| !line.contains("PID  NAME")).nth(1);
    row.unwrap_or_default().split_whitespace().collect()
}

/// A folder that holds `spin`, a kernel that only spins.
fn with_spinning_kernel() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("spin.c"), "void _start(void) { for (;;) {} }").unwrap();
    succeed(
        Command::new("cc").args(["-nostdlib", "-static", "-o", "spin", "spin.c"]).current_dir(&dir),
    );
    dir
}

#[test]
fn top_sorts_filters_pauses_and_opens_a_process() {
    if !has("top_sorts_filters_pauses_and_opens_a_process", "tmux", &["-V"]) {
        return;
    }
    let busy =
        r"printf '\033[2Jhot' > /proc/self/comm; echo said by the guest; while :; do :; done";
    let args = ["top", "--warm", "-d", "500ms", "--timeout", "300s", "--", "sh", "-c", busy];
    let terminal = Terminal::run(tempfile::tempdir().unwrap(), &args);
    let screen = terminal.wait("busy process", |screen| {
        let row = first_row(screen);
        row.get(1) == Some(&"\\x1b[2Jhot")
            && row[2].trim_end_matches('%').parse::<f64>().unwrap() > 50.0
    });
    for expected in ["vCPU 0", "CR0 PE", "WP", "PAE", "HOTTEST"] {
        assert!(screen.contains(expected), "{expected}:\n{screen}");
    }
    let pid = first_row(&screen)[0];
    terminal.wait_for("said by the guest");

    terminal.keys(&["s", "s", "s"]);
    terminal.wait("order by pid", |screen| {
        screen.contains("sort: pid") && first_row(screen).first() == Some(&"1")
    });
    terminal.keys(&["/", "h", "o", "t", "Enter"]);
    terminal.wait("filtered table", |screen| {
        screen.contains("filter: hot") && first_row(screen).first() == Some(&pid)
    });
    terminal.keys(&["Enter"]);
    assert!(terminal.wait_for("SELF%").contains(&format!("hot (pid {pid})")));

    terminal.keys(&["p"]);
    let paused = terminal.wait_for("PAUSED");
    thread::sleep(Duration::from_millis(1200));
    assert_eq!(terminal.screen().lines().next(), paused.lines().next());
    terminal.keys(&["p"]);
    let clock =
        |screen: &str| screen.split(" s,").next().unwrap().rsplit(' ').next().map(String::from);
    terminal.wait("later time", |screen| clock(screen) != clock(&paused));

    terminal.keys(&["q"]);
    terminal.assert_restored(0);
}

#[test]
fn top_restores_the_terminal_however_it_ends() {
    if !has("top_restores_the_terminal_however_it_ends", "tmux", &["-V"]) {
        return;
    }
    let start = |timeout| {
        Terminal::run(
            with_spinning_kernel(),
            &["top", "-d", "100ms", "--kernel", "spin", "--timeout", timeout],
        )
    };
    let interrupted = start("60s");
    interrupted.wait_for("(cr3 0x");
    interrupted.keys(&["C-c"]);
    interrupted.assert_restored(130);

    let terminated = start("60s");
    terminated.wait_for("(cr3 0x");
    succeed(Command::new("sh").args(["-c", "kill -TERM $0", terminated.file("pid").trim()]));
    terminated.assert_restored(130);

    start("300ms").assert_restored(124);
    Terminal::run(tempfile::tempdir().unwrap(), &["top", "--timeout", "60s"]).assert_restored(0);
}

#[test]
fn top_prints_plain_tables_into_a_pipe() {
    let dir = with_spinning_kernel();
    let args = ["top", "-d", "100ms", "-n", "3", "--kernel", "spin", "--timeout", "60s"];
    let text = succeed(Command::new(GUESTSCOPE).args(args).current_dir(&dir));
    assert_eq!(text.matches("PID  NAME").count(), 3, "{text}");
    assert!(
        text.contains("(cr3 0x") && text.contains("estimated") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn top_refuses_a_host_that_cannot_step_programs_as_record_does() {
    let test = "top_refuses_a_host_that_cannot_step_programs_as_record_does";
    if !common::host_has("kvm", test) {
        return;
    }
    // Only a KVM that emulates ring 0 cannot step programs, and it cannot run Linux either.
    if common::host_check("linux")["works"] == true {
        return skip(test, "this machine's KVM can step programs");
    }
    let scratch = common::Scratch::default();
    let refusal = |command| {
        let flags = [command, common::TIMEOUT, "--host=native", "-e", "step", "--comm=ping"];
        scratch.run(&flags).expect(125).saying("cannot single-step user programs").stderr
    };
    let by_record = refusal("record");
    assert_eq!(refusal("top"), by_record);
}

#[test]
fn report_fits_the_terminal_and_folds_kernel_threads() {
    if !has("report_fits_the_terminal_and_folds_kernel_threads", "tmux", &["-V"]) {
        return;
    }
    let trace = recording().trace.to_str().unwrap();
    let args = ["report", "--tree", "--sort", "cr3,vcpu", "-i", trace];
    for (args, expected) in [(&args[..], "├─ gzip"), (&["report", "-i", trace], "more kernel")]
    {
        let screen = Terminal::run(tempfile::tempdir().unwrap(), args).wait_for("status 0");
        assert!(screen.contains(expected), "{screen}");
        assert!(screen.lines().all(|line| line.trim_end().chars().count() <= 80), "{screen}");
    }
}
