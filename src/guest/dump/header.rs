//! The half of taking a dump that runs beside the guest: what the headers will say, and which
//! pages are worth sending.

use crate::guest::linux::Kernel;
use crate::target::Target;
use crate::x86::{CpuState, MemoryError, PAGE_SIZE, PageTable, PhysAddr, PhysMemory, Reg};
use serde::{Deserialize, Serialize};
use std::ops::{Range, RangeInclusive};

const MAX_ALIASES: usize = 8192;
/// Where Linux maps its image and its modules.
const LINUX_CODE: RangeInclusive<u64> = 0xffff_ffff_8000_0000..=0xffff_ffff_feff_ffff;
const STACK_BYTES: u64 = 32 << 10;
const RUN_BYTES: u64 = 256 << 10;

/// A virtual range that is contiguous in RAM. gdb walks no page tables, so it needs these.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Alias {
    pub address: u64,
    pub ram: Range<u64>,
}

/// Everything about a stopped machine but its memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DumpHeader {
    pub(super) vcpus: Vec<CpuState>,
    /// Whether the registers include EFER and CR8.
    pub has_efer: bool,
    /// Each vCPU's LSTAR; empty if they are not known.
    pub lstar: Vec<u64>,
    pub(super) ram: Vec<Range<u64>>,
    /// The virtual address of physical address zero.
    pub(super) direct_map: u64,
    pub(super) aliases: Vec<Alias>,
    pub(super) vmcoreinfo: Option<Vec<u8>>,
}

impl DumpHeader {
    pub fn of(target: &dyn Target, kernel: Option<&Kernel>) -> Self {
        let mut header = Self {
            vcpus: target.vcpus().to_vec(),
            has_efer: true,
            lstar: Vec::new(),
            ram: target.ram(),
            direct_map: kernel.and_then(|kernel| kernel.direct_map(target)).map_or(0, |at| at.0),
            aliases: Vec::new(),
            vmcoreinfo: kernel.and_then(|kernel| kernel.vmcoreinfo(target)),
        };
        if let Some(kernel) = kernel {
            for cpu in target.vcpus().iter().filter(|cpu| !cpu.in_user_mode()) {
                let top = cpu.general[Reg::Rsp as usize];
                header.add_aliases(target, kernel.tables, top..=top.saturating_add(STACK_BYTES));
            }
            header.add_aliases(target, kernel.tables, LINUX_CODE);
        } else if let Some(cpu) = target.vcpus().first() {
            header.add_aliases(target, cpu.page_table(), 0..=u64::MAX);
        }
        header
    }

    fn add_aliases(
        &mut self,
        memory: &dyn PhysMemory,
        tables: PageTable,
        range: RangeInclusive<u64>,
    ) {
        tables.pages(memory, range, |page| {
            let (address, start) = (page.address.0, page.physical.0);
            let Some(ram) = self.ram.iter().find(|ram| ram.contains(&start)) else {
                return true;
            };
            let end = ram.end.min(start + page.size);
            let continues = |last: &&mut Alias| {
                last.ram.end == start
                    && start != ram.start
                    && last.address.wrapping_add(start - last.ram.start) == address
            };
            match self.aliases.last_mut().filter(continues) {
                Some(last) => last.ram.end = end,
                None => self.aliases.push(Alias { address, ram: start..end }),
            }
            self.aliases.len() < MAX_ALIASES
        });
    }
}

/// Hands `sink` each run of pages in `ranges` that are not all zeros.
pub fn each_used_run<E: From<MemoryError>>(
    memory: &dyn PhysMemory,
    ranges: &[Range<u64>],
    mut sink: impl FnMut(PhysAddr, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    const PAGE: usize = PAGE_SIZE as usize;
    let mut buffer = vec![0; RUN_BYTES as usize];
    for range in ranges {
        for start in range.clone().step_by(RUN_BYTES as usize) {
            let bytes = &mut buffer[..RUN_BYTES.min(range.end - start) as usize];
            memory.read(PhysAddr(start), bytes)?;
            let used: Vec<bool> =
                bytes.chunks(PAGE).map(|page| page != &[0; PAGE][..page.len()]).collect();
            let mut offset = 0;
            for run in used.chunk_by(|a, b| a == b) {
                let end = bytes.len().min(offset + run.len() * PAGE);
                if run[0] {
                    sink(PhysAddr(start + offset as u64), &bytes[offset..end])?;
                }
                offset = end;
            }
        }
    }
    Ok(())
}
