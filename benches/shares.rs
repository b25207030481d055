//! Reading a large file and walking /usr/include through a share, beside QEMU with virtiofsd.
//! Both run one and the same guest on the stock kernel's KVM, inside QEMU's emulator.

pub mod common;
#[path = "common/inner_guest.rs"]
mod inner_guest;
#[path = "../tests/common/mod.rs"]
pub mod tools;

use common::{Figure, skip};
use std::path::Path;
use tools::Scratch;

const FILE_MIB: usize = 64;
const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";

/// Each line has the work, its result, and the guest's clock before and after it.
const ROUNDS: &str = r#"now() { cut -d" " -f1 /proc/uptime; }
measure() { echo 3 > /proc/sys/vm/drop_caches; start=$(now); result=$(eval "$2"); echo "$1 $result $start $(now)"; }
for round in 1 2 3 4 5; do
    measure read 'dd if=data/large of=/dev/null bs=1M 2>&1 | grep out | cut -d+ -f1'
    measure walk 'find data/include -mtime -99999 | wc -l'
done"#;

const MOUNT: &str = "mkdir data; mount -t virtiofs -o ro share0 data; echo";

const OURS: &str = "guestscope run --host native --timeout 300s --memory 256M --kernel inner/kernel \
    --initrd inner/initrd --cmdline \"$arguments\" --share data";
const QEMU: &str = "rm -f socket; virtiofsd --socket-path=socket -o source=/work/data,sandbox=chroot,log_level=err &
    until [ -S socket ]; do sleep 1; done
    timeout 300 qemu-system-x86_64 -accel kvm -cpu host -m 256 -nodefaults -display none -no-reboot -L firmware \
    -object memory-backend-memfd,id=ram,size=256M,share=on -machine memory-backend=ram -serial stdio \
    -chardev socket,id=fs,path=socket -device vhost-user-fs-pci,chardev=fs,tag=share0,queue-size=1024 \
    -kernel inner/kernel -initrd inner/initrd -append \"console=ttyS0 $arguments\" < /dev/null";

/// The seconds of each round of `work`, which must have had the `expected` result.
fn seconds(output: &str, work: &str, expected: usize) -> Vec<f64> {
    let mut all = Vec::new();
    for line in output.lines().filter_map(|line| line.strip_prefix(work)) {
        let numbers: Vec<f64> = line.split_whitespace().flat_map(str::parse).collect();
        assert!(numbers.len() == 3 && numbers[0] == expected as f64, "{output}");
        all.push(numbers[2] - numbers[1]);
    }
    assert!(!all.is_empty(), "{output}");
    all
}

fn main() {
    let scratch = Scratch::default();
    let make_data = format!(
        "mkdir data; head -c {FILE_MIB}M /dev/urandom > data/large
        cp -r --attributes-only /usr/include data; find data/include | wc -l"
    );
    let files = scratch.tool("sh", &["-ec", &make_data]).stdout.trim().parse().unwrap();
    let figures = |output: &str| {
        let rates =
            seconds(output, "read ", FILE_MIB).into_iter().map(|time| FILE_MIB as f64 / time);
        [Figure::new("MiB/s", rates), Figure::new("s", seconds(output, "walk ", files))]
    };
    let names = [format!("reading {FILE_MIB} MiB"), format!("walking {files} files")];

    let run =
        ["run", "--timeout=300s", "--host=emulated", "--share=data", "--", "sh", "-c", ROUNDS];
    for (name, figure) in names.iter().zip(figures(&scratch.run(&run).expect(0).stdout)) {
        figure.show(&format!("{name}, emulated host"));
    }
    if !Path::new(VIRTIOFSD).exists() {
        return skip("a share beside QEMU's", &format!("there is no {VIRTIOFSD}"));
    }

    inner_guest::build(&scratch, "virtiofs", &format!("{MOUNT}\n{ROUNDS}"));
    let script = format!(
        "arguments='loglevel=0 panic=-1 cryptomgr.notests'; mkdir -p /var/run
        {OURS}; echo and now QEMU; {QEMU}"
    );
    let output = inner_guest::run_in_qemu(&scratch, &[VIRTIOFSD], &["data"], &script);
    let (ours, theirs) = output.split_once("and now QEMU").expect(&output);
    for ((name, ours), theirs) in names.iter().zip(figures(ours)).zip(figures(theirs)) {
        ours.compare(&format!("{name}, native host"), "QEMU with virtiofsd", &theirs);
    }
}
