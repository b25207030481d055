//! Guests that people bring: their programs and their own kernels.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_has, shell, stdout, stdout_with};

#[test]
fn a_program_behaves_as_it_does_on_the_host() {
    let folder = TempDir::new().unwrap();
    let script = r#"#!/usr/bin/env bash
printf '[%s]\n' "$@" "$PASSED" "$SET"
cat data/inner/note; ./narrow
stat -c '%n %Y' data/inner/note data/inner data/link
LD_PRELOAD=data/plugin.so ./narrow 2>&1
LD_DEBUG=libs ./narrow 2>&1 | grep -c 'trying file'
echo to stderr >&2
tee "$OUT/input copy"
mkdir -p "$OUT/deep"; echo nested > "$OUT/deep/file"
kill -TERM $$
"#;
    fs::write(folder.path().join("a script"), script).unwrap();
    stdout(shell(
        folder.path(),
        r#"chmod +x 'a script'; mkdir -p data/inner on-host; echo note > data/inner/note
        printf '#include <stdio.h>\n#include <pthread.h>\nint main() { printf("%%zu\\n", sizeof(long)); pthread_exit(0); }' |
            cc -m32 -xc - -o narrow
        echo 'int unused;' | cc -m32 -xc - -shared -Wl,--no-as-needed -lm -o data/plugin.so
        ln -s inner data/link; touch -h -d @1000000000 data/link data/inner; unset LD_LIBRARY_PATH
        head -c 1500000 /dev/urandom > input
        export PASSED='from the host'
        set -- 'two words' '"double" '\''single'\' '' '$HOME;*' "$(printf 'line\nbreak \377')" --help
        SET=a=b OUT=on-host './a script' "$@" < input > expected 2> /dev/null || host=$?
        $G run --warm --timeout 200s --copy data --copy narrow:./ --env PASSED --env SET=a=b --env OUT=/results \
            --results in-guest -- './a script' "$@" < input > output 2> errors || guest=$?
        grep -v '^guestscope: ' errors | tee /dev/stderr | cmp - /dev/fd/3 3<<END
to stderr
END
        test "$host $guest" = '143 143'; grep -q 'add --host-root' errors
        cmp expected output; diff -r on-host in-guest"#,
    ));
}

#[test]
fn a_program_that_cannot_run_is_refused_before_any_boot() {
    let folder = TempDir::new().unwrap();
    let cases = [
        ("$G run -- no-such-program", "no such program"),
        (r"printf '#!/bin/sh\r\n' > crlf; $G run -- ./crlf", "CRLF"),
        ("echo ls > plain; $G run -- ./plain", "starts with #!"),
        ("echo '#!/no/such' > lost; $G run -- ./lost", "/no/such"),
        ("head -c 200 /bin/ls > cut; $G run -- ./cut", "not a whole ELF"),
        ("$G run --copy plain:../../etc/passwd -- true", "`..` is not allowed"),
        ("$G run --module no_such -- true", "no module called no_such"),
    ];
    for (script, advice) in cases {
        assert_has(&stdout_with(125, shell(folder.path(), &format!("{script} 2>&1"))), &[advice]);
    }
}

/// Reads what kvm-unit-tests read, and the parts of Multiboot's information that the suite does not.
const PRINTS_BOOT_INFO: &str = r#"
#include "include/guest.h"
__attribute__((section(".multiboot"), used)) static const uint32_t header[] = { 0x1badb002, 3, -(0x1badb002 + 3) };
static void show(uint32_t number) { print_number(number); print("\n"); }
static uint32_t item(uint16_t index, int size) {
    uint32_t value = 0;
    __asm__ volatile("outw %0, %1" : : "a"(index), "d"((uint16_t)0x510));
    for (int i = 0; i < size; i++) { uint8_t byte; __asm__ volatile("inb %1, %0" : "=a"(byte) : "d"((uint16_t)0x511)); value |= byte << 8 * i; }
    return value;
}
int main(void) {
    const uint32_t *info = (uint32_t *)boot_info, *module = (uint32_t *)info[6];
    show(boot_magic); show(item(0, 4)); show(item(3, 4)); show(item(5, 2));
    show(info[1]); show(info[5]); show(module[0] % 4096); show(module[1] - module[0]); show(*(uint32_t *)module[0]);
    print((char *)info[4]); print((char *)module[2]);
    uint32_t usable = 0;
    for (const uint32_t *entry = (uint32_t *)info[12]; (uint32_t)entry < info[12] + info[11]; entry += entry[0] / 4 + 1)
        usable += entry[5] == 1 ? entry[3] : 0;
    show(usable >> 20);
    for (const uint16_t *at = (uint16_t[]){ 0x40e, 0x413, 0 }; *at; at++) show(*(volatile uint16_t *)(uint32_t)*at);
    __asm__ volatile("outl %0, $0xf4" : : "a"(21));
}"#;

#[test]
fn a_multiboot_kernel_learns_what_qemu_would_tell_it() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("asks.c"), PRINTS_BOOT_INFO).unwrap();
    let run = |script: &str| shell(folder.path(), script);
    stdout(run(r#"cp -r "$SUITE/include" .; echo contents > module
        printf 'version = 1\nkernel = { sources = "asks.c", bits = 32 }' > asks.toml; $G image build asks.toml -o ."#));
    let qemu = "timeout 60 qemu-system-x86_64 -nodefaults -display none -debugcon stdio -device isa-debug-exit,iobase=0xf4,iosize=4 \
        -m 64 -smp 2 -kernel kernel -append 'a b' -initrd 'module c d'";
    let ours = "$G run --timeout 60s --memory 64M --cpus 2 --kernel kernel --cmdline 'a b' --boot-module 'module c d'";
    assert_eq!(stdout_with(21, run(ours)), stdout_with(2 * 21 + 1, run(qemu)));
}

#[test]
fn an_unknown_kernel_is_reported_by_cr3() {
    let folder = TempDir::new().unwrap();
    let source = r#"
        #include "include/guest.h"
        int main(void) {
            for (uint64_t root = 0x200000; root <= 0x201000; root += 0x1000) {
                *(uint64_t *)root = *(uint64_t *)READ(cr3);
                WRITE(cr3, root);
                print(".");
            }
            return 0;
        }"#;
    fs::write(folder.path().join("unknown.c"), source).unwrap();
    let script = r#"cp -r "$SUITE/include" .; printf 'version = 1\nkernel.sources = "unknown.c"' > unknown.toml
        $G record --image unknown.toml > /dev/null; $G script --json -e cr3"#;
    let root = |line: &str| serde_json::from_str::<Value>(line).unwrap()["cr3"].clone();
    let roots: Vec<_> = stdout(shell(folder.path(), script)).lines().map(root).collect();
    assert!(roots.ends_with(&["0x200000".into(), "0x201000".into()]), "{roots:?}");
}
