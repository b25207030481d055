use super::*;
use crate::target::Target;
use crate::x86::{CpuState, MemoryError, PhysAddr, PhysMemory};
use std::os::unix::fs::MetadataExt;
use std::{fs, ops::Range, path::Path};

/// 4 MiB of RAM, and 1 MiB more above 4 GiB.
struct Machine {
    low: Vec<u8>,
    high: Vec<u8>,
    vcpus: Vec<CpuState>,
}

impl PhysMemory for Machine {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        match address.0.checked_sub(1 << 32) {
            Some(offset) => self.high.read(PhysAddr(offset), buffer),
            None => self.low.read(address, buffer),
        }
    }

    fn ram(&self) -> Vec<Range<u64>> {
        vec![0..4 << 20, 1 << 32..(1 << 32) + (1 << 20)]
    }
}

impl Target for Machine {
    fn vcpus(&self) -> &[CpuState] {
        &self.vcpus
    }
}

fn dump_to(path: &Path) -> Machine {
    let cpu = |rip| CpuState { rip, efer: 0xd01, cr8: 2, ..CpuState::default() };
    let mut machine =
        Machine { low: vec![0; 4 << 20], high: vec![0; 1 << 20], vcpus: vec![cpu(1), cpu(2)] };
    machine.low[0x3_fffe..0x4_0002].copy_from_slice(b"edge");
    machine.high[0x1000] = 7;
    let mut file = DumpFile::create(path, DumpHeader::of(&machine, None)).unwrap();
    each_used_run::<MemoryError>(&machine, &machine.ram(), |at, bytes| {
        file.store(at, bytes).unwrap();
        Ok(())
    })
    .unwrap();
    assert!(!path.exists(), "the dump has its name before it is whole");
    file.finish(Some(&mut &b"the record"[..])).unwrap();
    machine
}

#[test]
fn a_dump_is_sparse_private_and_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("core");
    let machine = dump_to(&path);
    let metadata = path.metadata().unwrap();
    assert_eq!(metadata.mode() & 0o777, 0o600);
    assert!(metadata.len() > 5 << 20 && metadata.blocks() * 512 < 256 << 10);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

    let core = Core::open(&path).unwrap();
    assert_eq!((core.vcpus(), core.ram()), (machine.vcpus(), machine.ram()));
    for (start, expected) in [(0, &machine.low), (1 << 32, &machine.high)] {
        let mut bytes = vec![1; expected.len()];
        core.read(PhysAddr(start), &mut bytes).unwrap();
        assert!(bytes == *expected);
    }
    let hole = PhysAddr(4 << 20);
    assert_eq!(core.read_u64(PhysAddr(hole.0 - 4)), Err(MemoryError::OutsideRam(hole)));
    let record = core.record().unwrap();
    assert_eq!(
        &fs::read(&path).unwrap()[record.start as usize..record.end as usize],
        b"the record"
    );
}

#[test]
fn a_cut_or_foreign_file_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    dump_to(&folder.path().join("core"));
    let whole = fs::read(folder.path().join("core")).unwrap();
    let refusal = |bytes: &[u8]| Core::parse(bytes).err().unwrap().to_string();
    for length in [5, 63, 100, 300, 4096, 1 << 20, whole.len() - 1] {
        assert!(refusal(&whole[..length]).contains("cut short"), "{length}");
    }
    let mut arm = whole.clone();
    arm[18] = 183;
    let program = fs::read(std::env::current_exe().unwrap()).unwrap();
    for (bytes, name) in [
        (&b"PAGEDU64"[..], "Windows"),
        (b"", "empty"),
        (b"hello", "not an ELF file"),
        (&arm, "another architecture"),
        (&program, "not a core file"),
    ] {
        assert!(refusal(bytes).contains(name), "{}", refusal(bytes));
    }
}
