//! Output that cannot be written is never success, and leaves no temporary file.

use crate::common::Ran;
use crate::failures::{signal, wait_until};
use crate::shell::{bash, contents, with_inputs};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

#[test]
fn every_command_fails_on_a_closed_pipe_and_on_a_full_disk() {
    let scratch = with_inputs();
    let with_guest =
        ["run $T --kernel k", "record $T --kernel k", "top $T --kernel k", "test m.toml"];
    let without = [
        "--help",
        "--version",
        "man",
        "completions bash",
        "list --json",
        "image list",
        "image build m.toml",
        "report -i t",
        "report -i t --json",
        "script -i t",
        "export -i t -f html -o -",
        "inspect regs --core core",
        "pt stats pt",
        "pt stats pt --json",
        "pt dump pt",
        "pt switches pt",
        "pt flow pt",
        "pt flow pt --calls",
    ];
    let cases = with_guest.map(|line| (line, 125)).into_iter().chain(without.map(|line| (line, 1)));
    for (line, failed) in cases {
        bash(&scratch, &format!("gs {line} > /dev/full")).expect(failed).saying("No space left");
        let (_, closed) = std::io::pipe().unwrap();
        let line = line.replace("$T", crate::common::TIMEOUT);
        let mut command = scratch.command(&line.split(' ').collect::<Vec<_>>());
        let ran = Ran::from(command.stdout(closed).output().unwrap());
        assert!(ran.status == Some(141) && !ran.stderr.contains("pipe"), "{line}: {}", ran.stderr);
    }
    bash(&scratch, "gs test m.toml --junit /dev/full").expect(125).saying("No space left");
    bash(&scratch, "gs report -i t --children 2> /dev/full").expect(1);

    scratch.assemble("endless", "mov $46, %al; out %al, $0xe9; 1: jmp 1b");
    bash(&scratch, "gs record $T --kernel endless --console /dev/full")
        .expect(125)
        .saying("No space");
    let notes = scratch.report()["warnings"].to_string();
    assert!(notes.contains("its output could not be written: No space left"), "{notes}");
}

#[test]
fn a_limit_on_file_size_is_named_and_leaves_nothing() {
    let scratch = with_inputs();
    bash(&scratch, "echo earlier > page; gs image build m.toml; cp m.toml new.toml").expect(0);
    let before = contents(&scratch);
    for (line, status) in [
        ("gs export -i t -f html -o page", 1),
        ("gs export -i pt -f perf -o perf.data", 1),
        ("gs inspect dump copy --core core", 1),
        ("gs pt dump pt --raw packets", 1),
        ("gs image build m.toml -o image", 1),
        ("gs image build new.toml", 1),
        ("GUESTSCOPE_CACHE=cache gs image build m.toml", 1),
        ("gs record $T --kernel k", 125),
    ] {
        bash(&scratch, &format!("ulimit -f 0; {line}")).expect(status).saying("File too large");
        assert_eq!(contents(&scratch), before, "{line}");
    }
}

#[test]
fn an_interrupted_export_says_so_and_leaves_nothing() {
    let scratch = with_inputs();
    // The export waits for a reader of its second file, and so cannot finish its first.
    bash(&scratch, "echo earlier > out; mkfifo out.kallsyms").expect(0);
    let before = contents(&scratch);
    let mut command = scratch.command(&["export", "-i", "t", "-f", "perf", "-o", "out"]);
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the export has begun", || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap();
        let mut names = open.filter_map(|entry| entry.ok()?.path().read_link().ok());
        names.any(|name| {
            ["/#", "/.guestscope-"].iter().any(|it| name.to_string_lossy().contains(it))
        })
    });
    signal("TERM", &child.id().to_string());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGTERM));
    Ran::from(output).saying("interrupted by SIGTERM, so").saying("out was not written");
    assert_eq!(contents(&scratch), before);
}

#[test]
#[ignore = "boots Linux three times"]
fn long_a_guest_that_succeeds_fails_if_its_disk_or_results_are_not_saved() {
    let scratch = with_inputs();
    let write = "gs run $T --host-root --disk raw --write-disk \
        -- sh -c 'dd if=/dev/zero of=/dev/vda bs=1M seek=900 count=1 conv=fsync,notrunc; true'";
    bash(&scratch, &format!("truncate -s 1G raw; {write}")).expect(0);
    bash(&scratch, &format!("ulimit -f 500000; {write}")).expect(125).saying("File too large");
    let early = "gs record $T --duration 10ms --results out -- true";
    bash(&scratch, early).expect(125).saying("--results are missing");
}
