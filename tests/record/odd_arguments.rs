//! Flags that have no effect, paths that are not UTF-8, and an initrd that is none.

use crate::common::host_has;
use crate::shell::{bash, with_inputs};

#[test]
fn a_flag_that_has_no_effect_gets_a_warning() {
    let scratch = with_inputs();
    // Each command, and flags that do nothing there.
    let mut cases = vec![
        ("run $T --kernel k", "--allow-backing=. --initrd=t --copy=t"),
        ("run $T", "--os-profile=$FIXTURES/../../guest-images/demo/profile.toml"),
        ("record $T --kernel k", "--step-count=5 --step-blocks"),
        ("record $T --kernel k -F0", "--call-graph=fp --intr-regs=rip --user-regs=rip --pid=1"),
        ("top $T --kernel k", "--call-graph=fp --user-regs=rip --interval=1ms"),
        ("test fixed.toml --timeout=1m30s", "--vmlinux=k"),
        ("report -i t --json", "--tree --children"),
        ("report -i t --sort cr3", "--merge"),
        ("script -i t -e switch", "--paths --changed --children"),
        ("export -i t -f folded -o -", "--children"),
        ("pt stats pt", "--tsc-khz=1 --mtc-period=1 --crystal-ratio=1"),
        ("pt dump pt", "--nominal-ratio=1 --tsc-offset=1"),
        ("pt flow pt --count", "--threads=2 --tsc-khz=1"),
    ];
    if host_has("kvm", "--outer-kernel is ignored on KVM") {
        cases.push(("run $T --kernel k --host native", "--outer-kernel=k"));
        cases.push(("test m.toml --host native", "--outer-kernel=k"));
    }
    scratch.write("fixed.toml", "version = 1\nkernel.builtin = 'demo'\n");
    for (command, flags) in cases {
        let plain = bash(&scratch, &format!("gs {command}")).expect(0);
        assert!(!plain.stderr.contains("ignored"), "{command}: {}", plain.stderr);
        let mut ran = bash(&scratch, &format!("gs {command} {flags}")).expect(0);
        for flag in flags.split(' ').filter_map(|flag| flag.split('=').next()) {
            ran = ran.saying(&format!("warning: {flag} is ignored"));
        }
    }
    let both = "gs record $T --kernel k -e msr --without msr";
    bash(&scratch, both).expect(0).saying("warning: -e msr is ignored");
    bash(&scratch, "gs run $T --kernel k -- true").expect(0).saying("PROGRAM is ignored");
    for line in
        ["record $T --kernel k -o -", "run $T --kernel k --console -", "test m.toml --junit -"]
    {
        bash(&scratch, &format!("gs {line} && rm ./-")).expect(0).saying("a file named `-`");
    }
}

#[test]
fn paths_need_not_be_utf_8() {
    let scratch = with_inputs();
    let script = r#"set -e; x=$'\xe9'; mkdir $x; mv * $x 2> /dev/null || :
        gs record --timeout 3m30s --image $x/m.toml -o $x/$x --console $x/c$x --symfs $x --dump $x/d$x
        gs export -i $x/$x -f perf -o $x/p$x; gs test $x --junit $x/j$x --keep $x/f$x > /dev/null
        gs image build $x/m.toml -o $x/i$x --json > /dev/null; gs inspect dump $x/d$x --core $x/core
        gs pt flow $x/pt --count --code $x/k > /dev/null
        gs run --timeout 100ms --kernel $x/k --gdb $x/g$x 2> /dev/null || [ $? = 124 ]
        cat $x/c$x"#;
    assert_eq!(bash(&scratch, script).expect(0).stdout, ".");
}

/// One guest, which also sends a result that has the name of an input.
#[test]
fn a_linux_guest_gets_names_that_are_not_utf_8() {
    let script = r#"set -e; x=$'\xe9'; mkdir d$x s$x; echo one > d$x/$x; ln -s $x d$x/link
        echo two > f$x; echo three > s$x/$x
        printf '#!/bin/sh\ncat d$X/link /to$X s$X/$X; echo d$X/* | od -An -tx1; echo four > /results/f$X' > p$x
        chmod +x p$x
        gs run $T --copy d$x --copy f$x:/to$x --share s$x --env X=$x --results . -- ./p$x
        cat f$x f$x.new"#;
    let ran = bash(&with_inputs(), script).expect(0).saying("is saved as");
    assert_eq!(ran.stdout, "one\ntwo\nthree\n 64 e9 2f 6c 69 6e 6b 20 64 e9 2f e9 0a\ntwo\nfour\n");
}

#[test]
fn a_panic_names_an_initrd_that_is_no_archive() {
    let ran =
        bash(&with_inputs(), "gs run $T --initrd m.toml -- true").expect(123).saying("panicked");
    ran.saying("the initrd m.toml is not a cpio archive");
}
