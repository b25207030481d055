//! `report` and `script`: ranges, filters, hostile names, and input that is cut, damaged or wrong.

use super::*;
use std::{fs, io::Read};

/// The exit status and stderr.
fn fail(dir: &Path, args: &[&str]) -> (i32, String) {
    let output = output(Command::new(GUESTSCOPE).args(args).current_dir(dir));
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn hostile_names_stay_text() {
    let trace = &recording().trace;
    let views: [&[&str]; 4] = [
        &["report", "--sort", "process,thread,cr3,symbol"],
        &["report", "--tree"],
        &["script"],
        &["script", "-F", "comm,pid"],
    ];
    for args in views {
        let text = read(trace, args);
        assert!(!text.contains('\x1b') && !text.contains("x\ny"), "{args:?}");
        assert!(HOSTILE.iter().all(|(_, shown)| text.contains(shown)), "{args:?}");
    }
    let exits = json_lines(&read(trace, &["script", "--json", "-e", "exit"]));
    assert!(HOSTILE.iter().all(|(name, _)| exits.iter().any(|exit| exit["name"] == *name)));
}

#[test]
fn the_parts_of_a_trace_add_up_to_the_whole() {
    let gzip = recording().process("gzip");
    let middle = (number(&gzip["start_ns"]) + number(&gzip["end_ns"])) / 2;
    let pid = gzip["pid"].to_string();
    let parts = [format!("..{middle}ns"), format!("{}ns..", middle + 1)].map(|range| {
        let text = read(&recording().trace, &["report", "--json", "--pid", &pid, "--time", &range]);
        serde_json::from_str::<Value>(&text).unwrap()["processes"][0].take()
    });
    let sum = |key: &str| number(&parts[0][key]) + number(&parts[1][key]);
    assert_eq!(
        [sum("switches"), sum("samples")],
        ["switches", "samples"].map(|key| number(&gzip[key]))
    );
    let running = number(&gzip["cpu_ns"]) + number(&gzip["tracer_ns"]);
    assert!(running - (sum("cpu_ns") + sum("tracer_ns")) <= 1, "the nanosecond between the parts");

    let switches =
        json_lines(&read(&recording().trace, &["script", "--json", "-e", "switch", "--pid", &pid]));
    assert_eq!(switches.len() as u64, gzip["switches"]);
}

#[test]
fn the_tree_and_the_filter_follow_children() {
    let shell = recording().process("gzip")["ppid"].to_string();
    let tree = read(&recording().trace, &["report", "--tree", "--pid", &shell, "--children"]);
    assert!(
        tree.contains("├─ gzip") && tree.contains("├─ seq 1 100000") && tree.contains("└─ "),
        "{tree}"
    );
    assert!(!tree.contains("kthreadd"), "{tree}");
}

#[test]
fn a_cut_or_damaged_trace_gives_what_came_before() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("guestscope.data");
    let mut bytes = fs::read(&recording().trace).unwrap();
    let last = bytes.len() - 1;
    fs::write(&path, &bytes[..last]).unwrap();
    let cut: Value = serde_json::from_str(&read(&path, &["report", "--json"])).unwrap();
    assert_eq!(
        [&cut["truncated"], &cut["exact"], &recording().report["exact"]],
        [true, false, true]
    );
    assert!(number(&cut["switches"]) > 0);

    bytes[last] ^= 1;
    fs::write(&path, &bytes).unwrap();
    for args in [&["report"][..], &["script"], &["export", "--format", "folded", "-o", "-"]] {
        let output = output(Command::new(GUESTSCOPE).args(args).current_dir(&dir));
        assert!(output.status.code() == Some(1) && !output.stdout.is_empty(), "{args:?}");
        assert!(
            String::from_utf8_lossy(&output.stderr)
                .contains("guestscope.data: it is damaged at byte")
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_remedy() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(&recording().trace, dir.path().join("t")).unwrap();
    fs::write(dir.path().join("notes"), "some text, and not a trace").unwrap();
    let cases = [
        ("report", 1, "make it with `guestscope record`"),
        ("script -i notes", 1, "not a guestscope trace"),
        ("report -i .", 1, "cannot read ."),
        ("report -i t --time 2s..1s", 2, "ends before it starts"),
        ("report -i t --vcpu 7", 1, "the last vCPU of t is 0"),
        ("script -i t -e swtich", 2, "did you mean \"switch\""),
        ("script -i t -F symbl", 2, "did you mean \"symbol\""),
        ("export -i t --format html -o t", 1, "one of the inputs"),
        ("export -i t --format html -o no/such/page.html", 1, "cannot write no/such/page.html"),
        ("export -i t --format pprof -o /dev/full", 1, "No space left"),
    ];
    for (args, status, message) in cases {
        let (found, stderr) = fail(dir.path(), &args.split(' ').collect::<Vec<_>>());
        assert!(found == status && stderr.contains(message), "{args}: {found}, {stderr}");
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let mut script = Command::new(GUESTSCOPE);
    script.args(["script", "--json", "-i"]).arg(&recording().trace);
    let mut child = script.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &[][..]));
}
