//! `--warm`. The witnesses are the guest's own log, clock and counters, and a cold run.

use crate::common::{Ran, Scratch, TIMEOUT, host_check, list, process, stock_kernel};
use crate::{assert_has, shell, stdout};
use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::Stdio;
use std::time::SystemTime;

/// The log's first lines have the times of one boot.
const BOOT: &str = "dmesg | head -n 200 | md5sum";
const FACTS: &str =
    "dmesg | head -n 200 | md5sum; date +%s; test -e /left; echo $?; touch /left; ./random";

const RANDOM: &str = r#"
#include <stdio.h>
#include <sys/random.h>
int main(void) {
    long from_call = 0, from_file = 0;
    getrandom(&from_call, sizeof from_call, 0);
    fread(&from_file, sizeof from_file, 1, fopen("/dev/urandom", "r"));
    printf("%lx\n%lx\n%p\n", from_call, from_file, (void *)&from_call);
}"#;

fn with_random_program() -> Scratch {
    let scratch = Scratch::default();
    scratch.write("random.c", RANDOM);
    scratch.tool("cc", &["-static", "-w", "random.c", "-o", "random"]);
    scratch
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// `runs` are what [`FACTS`] has printed, no earlier than `start`.
#[track_caller]
fn assert_one_boot_and_separate_lives(runs: [&str; 2], start: u64) {
    let [first, second] = runs.map(|output| output.lines().collect::<Vec<_>>());
    assert_eq!((first.len(), second.len()), (6, 6), "{runs:?}");
    assert_eq!(first[0], second[0], "they come from different boots");
    for run in [&first, &second] {
        let date = run[1].parse().unwrap();
        assert!((start - 1..=unix_seconds()).contains(&date), "{date} is not after {start}");
        assert_eq!(run[2], "1", "another run's file is there");
    }
    for line in 3..6 {
        assert_ne!(first[line], second[line], "{runs:?}");
    }
}

#[test]
fn two_runs_at_once_share_a_boot_and_nothing_else() {
    let scratch = with_random_program();
    // The clock has to move on from the time of the snapshot.
    scratch.run(&["run", TIMEOUT, "--warm", "--", "sleep", "2"]).expect(0);
    let start = unix_seconds();
    let children = ["--env=A=1", "--copy=random.c"].map(|flag| {
        let arguments = ["run", TIMEOUT, "--warm", "--copy=random", flag, "--", "sh", "-c", FACTS];
        scratch.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    let [first, second] =
        children.map(|child| Ran::from(child.wait_with_output().unwrap()).expect(0).stdout);
    assert_one_boot_and_separate_lives([&first, &second], start);
}

#[test]
fn a_warm_trace_says_so_knows_what_is_there_and_is_exact() {
    let scratch = Scratch::default();
    scratch.compile("workload.c", "workload", &["-static", "-pthread"]);
    let flags =
        ["record", TIMEOUT, "--warm", "--module=dummy", "--", "./workload", "short_pingpong"];
    let ran = scratch.run(&flags).expect(0).saying("The guest started warm");
    let report = scratch.report();
    assert_eq!((&report["warm"], &report["exact"]), (&true.into(), &true.into()));
    assert_eq!(report["facts"]["modules"], "dummy");
    assert_eq!(process(&report, "pid", 2)["name"], "kthreadd");
    for name in ["ping", "pong"] {
        let task = process(&report, "name", name);
        assert_has(&ran.stdout, &[&format!("pid={} switches={} ", task["pid"], task["switches"])]);
    }
    let part = scratch.run(&["report", "--json", "--program-only"]).expect(0).stdout;
    let part: serde_json::Value = serde_json::from_str(&part).unwrap();
    assert_eq!(part["start_ns"], process(&report, "name", "workload")["start_ns"]);
    assert_eq!(list(&report["protections_cleared"]).len(), 0);
}

#[test]
fn repeated_tests_boot_once_and_other_guests_say_that_they_start_cold() {
    let scratch = Scratch::default();
    let boot = scratch.run(&["run", TIMEOUT, "--warm", "--", "sh", "-c", BOOT]).expect(0).stdout;
    let manifest =
        format!("version = 1\nwarm = true\ncommand = '{BOOT}'\nexpect.stdout = '{}'", &boot[..32]);
    scratch.write("warm.toml", manifest);
    scratch.run(&["test", "-j1", "--repeat=2", "warm.toml"]).expect(0);

    let hello = concat!(env!("CARGO_MANIFEST_DIR"), "/guest-images/hello.toml");
    let ran = scratch.run(&["test", "--warm", "--repeat=3", hello]).expect(0);
    assert_eq!(ran.stderr.matches("starts cold, as only Linux can start warm").count(), 1);
    scratch.run(&["record", TIMEOUT, "--warm"]).expect(0).saying("starting cold, as only Linux");
    assert_eq!(scratch.report()["warm"], false);
}

/// A cache that has the stock packages, and no snapshot.
fn own_cache(scratch: &Scratch) {
    let shared = Path::new(stock_kernel()).ancestors().nth(2).unwrap();
    fs::create_dir(scratch.path("cache")).unwrap();
    for part in ["blobs", "names"] {
        symlink(shared.join(part), scratch.path("cache").join(part)).unwrap();
    }
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_a_snapshot_is_made_once_and_again_when_it_is_damaged_or_the_guest_differs() {
    let scratch = Scratch::default();
    own_cache(&scratch);
    let start = |flag: &str| {
        let mut command =
            scratch.command(&["run", TIMEOUT, "--warm", flag, "--", "sh", "-c", BOOT]);
        command.env("GUESTSCOPE_CACHE", scratch.path("cache"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let finish =
        |child: std::process::Child| Ran::from(child.wait_with_output().unwrap()).expect(0);
    let [first, second] = [start("--cpus=1"), start("--cpus=1")].map(finish);
    assert_eq!(first.stdout, second.stdout);

    let snapshots = || Vec::from_iter(fs::read_dir(scratch.path("cache/warm")).unwrap().flatten());
    let [snapshot] = &snapshots()[..] else { panic!("{:?}", snapshots()) };
    let file = fs::File::options().write(true).open(snapshot.path()).unwrap();
    file.write_all_at(b"damage", 20 << 20).unwrap();
    let again = finish(start("--cpus=1")).saying("the saved one failed: it is damaged");
    assert_ne!(again.stdout, first.stdout);
    assert_eq!(finish(start("--cpus=1")).stdout, again.stdout);

    assert_ne!(finish(start("--cmdline=other")).stdout, again.stdout);
    assert_eq!(snapshots().len(), 2);
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_a_warm_guest_has_the_files_of_a_cold_one() {
    let scratch = Scratch::default();
    let script = r#"mkdir -p data/deep/er; ln -s deep data/link; head -c 300001 /dev/urandom > data/deep/big
        : > data/empty; touch -h -d @1000000000 data/link data/deep; echo mine > hosts
        list='find /work /bin /etc /lib* /usr /tmp | sort | xargs stat -c "%n %f %s %Y"; md5sum data/deep/big /etc/hosts'
        for flag in --cpus=1 --warm; do
            $G run --timeout 200s $flag --copy data --copy hosts:/etc/hosts --copy /bin/true:/bin/yes -- sh -c "$list" > out$flag
        done
        diff out--cpus=1 out--warm; cat out--warm"#;
    assert_has(&stdout(shell(&scratch.path(""), script)), &["/work/data/deep/big 81a4 300001"]);
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_one_snapshot_serves_shares_of_different_folders() {
    let scratch = Scratch::default();
    let script = format!(
        "for name in one two; do mkdir $name; echo $name > $name/in
            $G run {TIMEOUT} --warm --host-root --share-rw $name -- sh -c \"cp $name/in $name/out; {BOOT} > $name/boot\"
        done
        cmp one/boot two/boot; cat one/out two/out"
    );
    assert_eq!(stdout(shell(&scratch.path(""), &script)), "one\ntwo\n");
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_a_guest_that_cannot_start_warm_starts_cold() {
    let scratch = Scratch::default();
    scratch.compile("workload.c", "init", &["-static", "-pthread"]);
    let prepare = "echo init | cpio -o -H newc > initrd; mkdir -p root/bin; cp init root/bin
        PATH=$PATH:/sbin:/usr/sbin mke2fs -q -t ext4 -d root root.raw 32M";
    scratch.tool("sh", &["-ec", prepare]);
    let run = |flags: &[&str]| scratch.run(&[&["run", TIMEOUT, "--warm"], flags].concat());
    run(&["--kernel", stock_kernel(), "--initrd=initrd", "--cmdline=quiet -- machine"])
        .expect(0)
        .saying("starting cold, as the guest has its own init");
    run(&["--disk=root.raw", "--", "/bin/init", "machine"]).expect(0).saying("with a disk cannot");
    scratch.write(
        "strict.toml",
        "version = 1\ncommand = 'true'\nmodules = 'loop'\nexpect.crash = 'none'",
    );
    run(&["--image=strict.toml"]).expect(0).saying("has to see the warnings of its modules");
    run(&["--cmdline=rdinit=/none", "--", "true"])
        .expect(123)
        .saying("the guest crashed before its init was ready")
        .saying("panicked");
}

#[test]
#[ignore = "it is slow: scripts/test-long runs it"]
fn long_linux_starts_warm_on_the_native_host() {
    let scratch = with_random_program();
    scratch.compile("workload.c", "workload", &["-static", "-pthread"]);
    // A build tree of the stock kernel, as QEMU's machine has no packages.
    let tree = "echo \"version = 1\nshare = [{ from = '.' }]\" > tree.toml; $G image build tree.toml -o tree
        cd tree; cpio -id '*.ko' < initrd; rm initrd; find . -name '*.ko' > modules.order; : > modules.builtin";
    stdout(shell(&scratch.path(""), tree));
    let flags = format!(
        "--warm {TIMEOUT} --kernel tree/kernel --host native --memory 256M --cpus 2 --share-rw out"
    );
    let script = format!(
        "mkdir out; for run in 1 2; do $G run {flags} --copy random -- sh -c '{FACTS}' 2> errors; grep cold errors; echo ===; done
        $G record {flags} --copy workload -- sh -c 'sleep 0.2; ./workload short_pingpong > out/counts' 2> /dev/null
        cat out/counts; echo ===; $G report --json"
    );
    let start = unix_seconds();
    let output = match host_check("linux")["works"] == true {
        true => stdout(shell(&scratch.path(""), &script)),
        false => {
            let files = format!("[[file]]\npath = '/work'\nfrom = {:?}", scratch.path(""));
            Scratch::default().run_in_qemu(&files, &format!("G=guestscope; {script}"))
        }
    };
    let parts: Vec<_> = output.split("===\n").collect();
    let [first, second, counts, report] = parts[..] else { panic!("{output}") };
    assert_one_boot_and_separate_lives([first, second], start);
    let report: serde_json::Value = serde_json::from_str(report).unwrap();
    assert_eq!([&report["warm"], &report["exact"]], [true, true]);
    assert_eq!(report["host"], "native");
    for name in ["ping", "pong"] {
        let task = process(&report, "name", name);
        assert_has(counts, &[&format!("pid={} switches={} ", task["pid"], task["switches"])]);
    }
}
