//! A kernel that has every structure, over any bytes, so that tests and fuzzers reach every reader.

use crate::guest::linux::layout::Types;
use crate::guest::linux::{Kernel, Layout, image::Image, symbols::SymbolsBuilder};
use crate::x86::{PAGE_SIZE, PagingMode};
use rustc_hash::FxHashMap;
use std::{cell::RefCell, sync::LazyLock};

/// Where the bytes are mapped. They lie at physical address zero.
pub const START: u64 = 0xffff_ffff_9a00_0000;
pub const SIZE: usize = 64 << 10;
/// The first and the last have more room than the others.
const VARIABLES: &str = "init_task linux_banner net_namespace_list udp_table tk_core \
    init_stack __top_init_kernel_stack vmemmap_base vdso_image_32 simple_dname anon_inodefs_dname \
    pipefs_dname sockfs_dname ns_dname dmabuffs_dname tcp_hashinfo";

pub fn variable(name: &str) -> u64 {
    let index = VARIABLES.split(' ').position(|known| known == name).expect("a variable's name");
    START + 0x10 + if index == 0 { 0 } else { 0x400 + index as u64 * 0x80 }
}

/// Gives each member that is asked for the next 16 bytes of its structure, or of the one that
/// its structure starts with.
#[derive(Default)]
struct InOrder(RefCell<FxHashMap<String, u64>>);

impl Types for InOrder {
    fn offset(&self, structure: &str, _: &[&str]) -> Option<u64> {
        let structure = match structure {
            "sock" | "unix_sock" | "inet_timewait_sock" => "sock_common",
            "socket_alloc" => "socket",
            "backing_file" => "file",
            own => own,
        };
        let mut ends = self.0.borrow_mut();
        let end = ends.entry(structure.into()).or_default();
        *end += 16;
        Some(*end)
    }

    fn size(&self, _: &str) -> Option<u64> {
        Some(32)
    }
}

pub static LAYOUT: LazyLock<Layout> =
    LazyLock::new(|| Layout::from_types(&InOrder::default()).expect("it has every member"));

/// RAM that starts with `data`, and its kernel. An odd first byte chooses the newer structures.
pub fn machine(data: &[u8]) -> (Vec<u8>, Kernel) {
    let mut ram = data[..data.len().min(SIZE)].to_vec();
    ram.resize(SIZE, 0);
    let root = SIZE as u64;
    for (index, entry) in [(511, root + 0x1001), (510, root + 0x2001), (208, 0x81)] {
        ram.extend((0..512).flat_map(|at| if at == index { entry } else { 0 }.to_le_bytes()));
    }
    let mut symbols = SymbolsBuilder::with_capacity(0);
    for name in VARIABLES.split(' ') {
        symbols.push(name.as_bytes(), variable(name), false);
    }
    symbols.push(b"init_top_pgt", START + root, false);
    let symbols = symbols.finish(START + root + PAGE_SIZE).expect("the names are text");
    let mut layout = LAYOUT.clone();
    // This array has to lie behind the other members of its structure.
    layout.tcp_listening_by_port = Some(0x60);
    if ram[0] & 1 != 0 {
        layout.mm_resident_words = None;
        layout.tcp_listening_by_port = None;
        layout.task_fpu = None;
    }
    let image = Image { memory: &ram, slide: START };
    let kernel = Kernel::in_image(&image, symbols, PagingMode::Level4, Some(&layout));
    let mut kernel = kernel.expect("it has the symbols that every kernel needs");
    // The checks look for the contents of a real kernel's variables.
    kernel.layout = Some(layout);
    kernel.checks.clear();
    (ram, kernel)
}
