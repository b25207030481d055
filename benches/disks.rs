//! Reading a qcow2 disk, beside QEMU with virtio-blk on the same KVM. Both boot the same kernel and
//! initrd, and the guest times itself. Where KVM cannot run Linux, both run inside QEMU's emulator.

pub mod common;
#[path = "common/inner_guest.rs"]
mod inner_guest;
#[path = "../tests/common/mod.rs"]
pub mod tools;

use common::Figure;
use tools::{Scratch, host_check};

/// The name in the guest's output, the device, `dd`'s arguments, how many blocks it reads for each
/// MiB of the disk, and what is shown.
const READS: [(&str, &str, &str, u32, &str); 5] = [
    ("plain", "vda", "bs=1M", 1, "qcow2, through the page cache"),
    ("direct", "vda", "bs=1M iflag=direct", 1, "qcow2, direct reads of 1 MiB"),
    ("small", "vda", "bs=4k iflag=direct", 16, "qcow2, direct reads of 4 KiB"),
    ("packed", "vdb", "bs=1M", 1, "compressed, through the page cache"),
    ("packed-small", "vdb", "bs=4k iflag=direct", 16, "compressed, direct reads of 4 KiB"),
];

/// The first round is not counted: it touches the guest's RAM for the first time.
fn guest_script(mib: u32) -> String {
    let mut reads = String::new();
    for (name, device, arguments, blocks, _) in READS {
        let count = mib * blocks;
        reads += &format!("measure $round {name} if=/dev/{device} {arguments} count={count}\n");
    }
    format!(
        r#"measure() {{
            label="$1 $vmm $2"; shift 2; echo 1 > /proc/sys/vm/drop_caches
            read -r start _ < /proc/uptime; dd of=/dev/null "$@" 2> /log || cat /log; read -r end _ < /proc/uptime
            echo "$label $start $end"
        }}
        for round in first time time time; do
            {reads}
        done
        echo "sum $(head -c 4194304 /dev/vdb | md5sum)""#
    )
}

const BOTH: &str = "arguments='quiet cryptomgr.notests'
for run in 1 2; do
    guestscope run --host native --timeout 240s --memory 256M --kernel inner/kernel --initrd inner/initrd \
        --disk plain.qcow2 --disk packed.qcow2 --cmdline \"$arguments vmm=guestscope\" < /dev/null
    timeout 240 qemu-system-x86_64 -L firmware -accel kvm -cpu host -m 256 -nodefaults -display none \
        -serial stdio -no-reboot -kernel inner/kernel -initrd inner/initrd \
        -drive file=plain.qcow2,format=qcow2,if=virtio,readonly=on -drive file=packed.qcow2,format=qcow2,if=virtio,readonly=on \
        -append \"console=ttyS0 panic=-1 $arguments vmm=qemu\" < /dev/null
done";

/// The data is this machine's programs, which compress as a distribution's image does.
fn prepare(scratch: &Scratch, mib: u32) {
    inner_guest::build(scratch, "virtio_blk", &guest_script(mib));
    let script = format!(
        "for _ in $(seq 20); do cat /usr/bin/* || :; done 2> /dev/null | head -c {mib}M > data
        qemu-img convert -O qcow2 data plain.qcow2; qemu-img convert -c -O qcow2 data packed.qcow2"
    );
    scratch.tool("sh", &["-ec", &script]);
}

fn seconds(output: &str, vmm: &str, name: &str) -> Figure {
    let mut values = Vec::new();
    for line in output.lines() {
        if let Some(times) = line.strip_prefix(&format!("time {vmm} {name} ")) {
            let (start, end) = times.trim().split_once(' ').unwrap();
            values.push(end.parse::<f64>().unwrap() - start.parse::<f64>().unwrap());
        }
    }
    Figure::new("s", values)
}

fn main() {
    let scratch = Scratch::default();
    let is_native = host_check("linux")["works"] == true;
    // The guest's clock is read in hundredths of a second.
    prepare(&scratch, if is_native { 1024 } else { 32 });
    let output = if is_native {
        let script = format!("PATH=${{0%/*}}:$PATH; {BOTH}");
        scratch.tool("sh", &["-c", &script, env!("CARGO_BIN_EXE_guestscope")]).stdout
    } else {
        inner_guest::run_in_qemu(&scratch, &[], &["plain.qcow2", "packed.qcow2"], BOTH)
    };
    let sum = scratch.tool("sh", &["-c", "head -c 4M data | md5sum"]).stdout;
    let is_sound = output.matches(sum.trim()).count() == 4 && !output.contains("dd:");
    assert!(is_sound, "{output}");
    for (name, .., title) in READS {
        seconds(&output, "guestscope", name).compare(
            title,
            "QEMU",
            &seconds(&output, "qemu", name),
        );
    }
}
