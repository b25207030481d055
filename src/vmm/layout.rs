//! The guest's whole map: where things lie in physical memory, and on which ports.

use std::ops::{Range, RangeInclusive};

pub const BOOT_GDT: u64 = 0x500;
/// Linux's zero page, or PVH's start info.
pub const BOOT_INFO: u64 = 0x7000;
pub const BOOT_STACK_TOP: u64 = 0x9000;
/// Six pages that identity-map the first 4 GiB.
pub const BOOT_PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
/// In place of the command line, which is part of it.
pub const MULTIBOOT_INFO: u64 = CMDLINE;
/// From here to 1 MiB a PC has its firmware and video memory.
pub const LOW_RAM_END: u64 = 0x9_fc00;
pub const VGA_TEXT: u64 = 0xb_8000;
/// The RSDP comes first, where a guest scans for it.
pub const ACPI_TABLES: u64 = 0xe_0000;
/// In the BIOS area, where a guest scans for it.
pub const MP_TABLE: u64 = 0xf_0000;
pub const HIGH_RAM_START: u64 = 0x10_0000;
/// Left free of RAM, for devices.
pub const DEVICE_HOLE: Range<u64> = 0xc000_0000..0x1_0000_0000;
/// Memory that the guest is not told of, for a tracer.
pub const SIDE_MEMORY: u64 = 0xd000_0000;
/// Where the memory BARs of PCI devices may lie.
pub const PCI_MEMORY: RangeInclusive<u32> = 0xe000_0000..=0xe00f_ffff;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs for real mode on Intel processors.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const PORT_KEYBOARD_COMMAND: u16 = 0x64;
pub const PORT_CMOS_INDEX: u16 = 0x70;
pub const PORT_CMOS_DATA: u16 = 0x71;
pub const PORT_DEBUG_CONSOLE: u16 = 0xe9;
/// A byte written to either ends the guest with that status.
pub const PORT_DEBUG_EXIT: [u16; 2] = [0x501, 0xf4];
pub const PORT_VGA_INDEX: u16 = 0x3d4;
pub const PORT_VGA_DATA: u16 = 0x3d5;
pub const PORT_VGA_STATUS: u16 = 0x3da;
pub const PORT_COM1: u16 = 0x3f8;
pub const PORT_FW_CFG_SELECT: u16 = 0x510;
pub const PORT_FW_CFG_DATA: u16 = 0x511;
pub const PORT_ACPI_SLEEP: u16 = 0x600;
pub const PORT_PCI_ADDRESS: u16 = 0xcf8;
pub const PORT_RESET_CONTROL: u16 = 0xcf9;
pub const PORT_PCI_DATA: u16 = 0xcfc;
pub const PORT_MAILBOX: u16 = 0xe80;
/// Where the port BARs of PCI devices may lie.
pub const PCI_PORTS: RangeInclusive<u16> = 0xc000..=0xffff;
/// One bus has this many slots besides the host bridge's.
pub const PCI_DEVICES: usize = 31;

pub const IRQ_COM1: u32 = 4;
/// All PCI devices share it, unless their drivers use MSI-X.
pub const IRQ_PCI: u32 = 10;

/// Where `size` bytes of RAM lie.
pub fn ram_ranges(size: u64) -> Vec<Range<u64>> {
    let low = size.min(DEVICE_HOLE.start);
    let ranges = [0..low, DEVICE_HOLE.end..DEVICE_HOLE.end + (size - low)];
    ranges.into_iter().filter(|range| !range.is_empty()).collect()
}

/// The types of an E820 entry, which Multiboot and PVH use too.
pub const USABLE: u32 = 1;
const RESERVED: u32 = 2;

/// The start, size and type of each range that the guest is told of, in order of address.
pub fn memory_map(ram: &[Range<u64>]) -> Vec<(u64, u64, u32)> {
    let mut map =
        vec![(0, LOW_RAM_END, USABLE), (LOW_RAM_END, HIGH_RAM_START - LOW_RAM_END, RESERVED)];
    for range in ram.iter().filter(|range| range.end > HIGH_RAM_START) {
        let start = range.start.max(HIGH_RAM_START);
        map.push((start, range.end - start, USABLE));
    }
    map
}
