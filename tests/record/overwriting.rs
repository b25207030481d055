//! No output destroys an input, another output or a file of another kind.

use crate::shell::{bash, contents, with_inputs};

const INPUT: &str = "one of the inputs";

#[test]
fn no_output_of_a_run_replaces_an_input_by_any_name() {
    let scratch = with_inputs();
    let prepare = r#"echo text > plain; ln plain hard; ln -s plain soft; ln -s . here
        mkdir folder; echo text > folder/file; printf '#!/bin/sh\n' > script; chmod +x script
        head -c 4096 /dev/zero > raw; qemu-img create -q -f qcow2 -b raw -F raw top.qcow2
        printf 'version = 1\ninitrd = "plain"\nkernel.file = "k"\n' > initrd.toml
        gs image build m.toml"#;
    bash(&scratch, prepare).expect(0);
    let before = contents(&scratch);
    let guests = [
        ("--kernel k", "k"),
        ("--initrd plain", "plain hard soft here/folder/../plain $PWD/plain"),
        ("--outer-kernel plain", "plain"),
        ("--disk top.qcow2", "top.qcow2 raw"),
        ("--image m.toml", "m.toml m.lock k"),
        ("--image initrd.toml", "plain"),
        ("--kernel k --copy plain:/elsewhere", "hard"),
        ("--kernel k --copy folder", "folder/file"),
        ("--kernel k -- ./script", "script"),
        ("< plain", "plain"),
    ];
    for (guest, inputs) in guests {
        for input in inputs.split(' ') {
            for output in ["run --console", "top --console", "record -o", "record --dump"] {
                let line = format!("gs {output} {input} $T {guest}");
                bash(&scratch, &line).expect(125).saying(INPUT);
            }
        }
    }
    bash(&scratch, "gs run $T --initrd raw --disk raw --write-disk").expect(125).saying(INPUT);
    assert_eq!(contents(&scratch), before);
}

#[test]
fn other_outputs_are_refused_too() {
    let scratch = with_inputs();
    let prepare = r#"cp m.toml m2.toml; cp m.toml own.lock; echo text > notes; echo '<a/>' > in.xml
        ln t p.kallsyms; cp t r; cp t r.old; cp t s.starting; ln -s new dangling; gzip -k k
        mkdir out; echo text > out/image.txt
        printf 'version = 1\ninitrd = "in.xml"\nkernel.file = "k"\n' > xml.toml
        printf 'version = 1\ninitrd = "out/image.txt"\nkernel.file = "k"\n' > out.toml"#;
    bash(&scratch, prepare).expect(0);
    let before = contents(&scratch);
    let cases = [
        ("test --junit m.toml m2.toml", 125, "it exists and is a manifest"),
        ("test --junit m.toml .", 125, INPUT),
        ("test --junit notes m.toml", 125, "is not XML"),
        ("test --junit in.xml xml.toml", 125, INPUT),
        ("test --junit k --kernel k m.toml", 125, INPUT),
        ("run $T --console k", 125, "an ELF program or kernel"),
        ("run $T --console t", 125, "is a trace"),
        ("record $T -o core", 125, "is a dump"),
        ("record $T --dump t", 125, "is a trace"),
        ("record $T -o r --initrd r.old", 125, INPUT),
        ("record $T -o s --initrd s.starting", 125, INPUT),
        ("record $T -o new --console dangling", 2, "name the same file"),
        ("record $T --dump new --console out/../new", 2, "name the same file"),
        ("record $T -o r --console r.old", 2, "name the same file"),
        ("export -i t -f html -o ./t", 1, INPUT),
        ("export -i t -f folded -o - >> t", 1, INPUT),
        ("export -i t -f perf -o p", 1, INPUT),
        ("export -i t -f html -o r", 1, "is a trace"),
        ("export -i t -f pprof -o k.gz", 1, "an ELF program or kernel"),
        ("inspect dump core --core core", 1, INPUT),
        ("inspect dump k --core core", 1, "an ELF program or kernel"),
        ("pt dump pt --raw pt", 1, "File exists"),
        ("image build out.toml -o out", 1, INPUT),
        ("image build --update own.lock", 1, INPUT),
    ];
    for (line, status, words) in cases {
        bash(&scratch, &format!("gs {line}")).expect(status).saying(words);
    }
    assert_eq!(contents(&scratch), before);
}

#[test]
fn a_command_can_be_repeated_even_if_it_copies_its_earlier_outputs() {
    let scratch = with_inputs();
    let commands = "set -e; for round in 1 2 3; do
        gs record $T --kernel k --copy . --console boot.log; gs run $T --kernel k --console text
        gs test m.toml --junit results; gs image build m.toml -o image
        for format in html perf pprof folded; do gs export -i t -f $format -o $format; done
        gs inspect dump copy --core core; done; cat boot.log text; grep -c '<?xml' results";
    assert!(bash(&scratch, commands).expect(0).stdout.ends_with("..1\n"));
}

#[test]
fn junit_on_standard_output_is_added_to_a_log() {
    let commands = "echo earlier > job; gs test m.toml --junit /dev/stdout >> job && cat job";
    let log = bash(&with_inputs(), commands).expect(0).stdout;
    assert!(log.starts_with("earlier\n") && log.contains("<?xml"), "{log}");
}

#[test]
fn earlier_results_do_not_stand_for_a_run_that_is_killed() {
    let commands = r#"gs test m.toml --junit results && test -s results && mkfifo lines || exit
        "$G" test m.toml --junit results --repeat 10000 > lines &
        exec 3< lines; read -u 3; kill -9 $!; test ! -s results"#;
    bash(&with_inputs(), commands).expect(0);
}
