//! A Linux guest that guestscope and QEMU can both boot, for benchmarks that compare the two.

use crate::tools::Scratch;

const FIRMWARE: [&str; 4] = [
    "/usr/share/seabios/bios-256k.bin",
    "/usr/share/qemu/linuxboot_dma.bin",
    "/usr/share/qemu/pvh.bin",
    "/usr/share/qemu/kvmvapic.bin",
];

/// guestscope's own init needs its port, which QEMU lacks.
const INIT: &str = r#"#!/bin/sh
mount -t proc proc /proc; mount -t devtmpfs dev /dev
for module in $(tr '\0' '\n' < /.guestscope/orders | sed -n 's/^m//p'); do insmod "$module"; done"#;

/// Makes `inner/kernel` and `inner/initrd`, which load the virtio `driver`, run `script` and power
/// off, and QEMU's `firmware` folder.
pub fn build(scratch: &Scratch, driver: &str, script: &str) {
    scratch.write("init", format!("{INIT}\n{script}\nsleep 1; poweroff -f"));
    let manifest = format!(
        "version = 1
        modules = ['virtio_pci', '{driver}']
        file = [{{ path = '/init', from = 'init', mode = '755' }}]"
    );
    scratch.write("inner.toml", manifest);
    scratch.run(&["image", "build", "inner.toml", "-o", "inner"]).expect(0);
    scratch.tool("mkdir", &["firmware"]);
    scratch.tool("cp", &[&FIRMWARE[..], &["firmware"]].concat());
}

/// What `script` prints inside QEMU's emulator, on a machine that has this guest, QEMU, and the
/// other `programs` and `files`.
pub fn run_in_qemu(scratch: &Scratch, programs: &[&str], files: &[&str], script: &str) -> String {
    let mut contents = String::new();
    for program in ["qemu-system-x86_64"].iter().chain(programs) {
        contents += &format!("[[program]]\nfrom = '{program}'\n");
    }
    for name in ["inner", "firmware"].iter().chain(files) {
        contents += &format!("[[file]]\npath = '{name}'\nfrom = '{name}'\n");
    }
    scratch.run_in_qemu(&contents, script)
}
