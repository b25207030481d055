//! What an image costs before its guest runs, a whole freestanding test, and a whole Linux run on
//! the emulated host: cold beside the plain way of booting the same two kernels, and warm beside cold.

pub mod common;

use common::{Figure, wall_seconds};
use guestscope::internals::{load_program, stock_kernel};
use std::path::Path;
use std::process::{Command, Stdio};

const GUESTSCOPE: &str = env!("CARGO_BIN_EXE_guestscope");

fn run(folder: &Path, program: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    let output = command.args(arguments).current_dir(folder).stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// QEMU boots a bzImage from cold, and the VMM inside boots another, which unpacks itself.
fn prepare_plain_boot(folder: &Path) -> impl Fn() {
    let kernel = stock_kernel().display().to_string();
    let options = "rdinit=/.guestscope/init quiet cryptomgr.notests";
    let inner = "version = 1\ncommand = ['poweroff', '-f']".to_owned();
    let outer = format!(
        r#"version = 1
        command = """exec > /dev/console 2>&1
            guestscope run --host native --kernel kernel --initrd initrd --cmdline '{options}' && echo booted
            poweroff -f"""
        modules = "kvm-amd"
        program = [{{ from = {GUESTSCOPE:?} }}]
        file = [{{ path = "kernel", from = {kernel:?} }}, {{ path = "initrd", from = "inner/initrd" }}]"#
    );
    for (name, manifest) in [("inner", inner), ("outer", outer)] {
        let file = format!("{name}.toml");
        std::fs::write(folder.join(&file), manifest).unwrap();
        run(folder, GUESTSCOPE, &["image", "build", &file, "-o", name]);
    }
    move || {
        let machine = "-accel tcg -cpu max -m 1536 -nodefaults -display none -serial stdio -no-reboot -initrd outer/initrd";
        let cmdline = format!("console=ttyS0 panic=-1 {options}");
        let arguments: Vec<_> =
            machine.split(' ').chain(["-kernel", &kernel, "-append", &cmdline]).collect();
        let console = run(folder, "qemu-system-x86_64", &arguments);
        assert!(console.contains("booted"), "{console}");
    }
}

fn main() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let timed = |runs, work: &dyn Fn()| {
        // The first run fills the cache.
        work();
        Figure::repeat("ms", runs, || 1e3 * wall_seconds(work))
    };
    timed(21, &|| load_program("true")).show("cached linux image, built and loaded");

    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/guest-images/root-reuse.toml");
    timed(21, &|| drop(run(folder, GUESTSCOPE, &["test", manifest])))
        .show("a freestanding test, exec to exit");

    let ours = || drop(run(folder, GUESTSCOPE, &["run", "--host", "emulated", "--", "true"]));
    let plain = prepare_plain_boot(folder);
    ours();
    let (ours, plain): (Vec<_>, Vec<_>) =
        (0..3).map(|_| (wall_seconds(ours), wall_seconds(&plain))).unzip();
    Figure::new("s", ours).compare(
        "run -- true on the emulated host",
        "plain boot",
        &Figure::new("s", plain),
    );

    for command in ["run", "record"] {
        let start = |flags: &[&str]| {
            let arguments = [&[command, "--host", "emulated"], flags, &["--", "true"]].concat();
            wall_seconds(|| run(folder, GUESTSCOPE, &arguments))
        };
        start(&["--warm"]);
        let (warm, cold): (Vec<_>, Vec<_>) =
            (0..3).map(|_| (start(&["--warm"]), start(&[]))).unzip();
        let name = format!("{command} --warm -- true on the emulated host");
        Figure::new("s", warm).compare(&name, "cold", &Figure::new("s", cold));
    }
}
