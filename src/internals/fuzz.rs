//! One function for each parser that we wrote, which drives it with arbitrary bytes.

use super::{boot, inspect, rings, trace_file};
use crate::{guest, image, pt};

pub use inspect::{LINE, kdump_file};

/// Panics if the bytes show a fault.
pub type Drive = fn(&[u8]);

pub const TARGETS: &[(&str, Drive)] = &[
    ("control_socket", inspect::control_socket),
    ("core_file", inspect::core_file),
    ("elf_file", |data| _ = guest::symbols::fuzz::exercise(data)),
    ("initrd", |data| _ = image::each_initrd_file(data, &mut |_, _| Ok(()))),
    ("kallsyms", inspect::kallsyms),
    ("kdump_file", kdump_file),
    ("multiboot", boot::multiboot),
    ("page_walk", inspect::page_walk),
    ("perf_data", pt::fuzz::perf_data),
    ("processes", inspect::processes),
    ("pt_flow", pt::fuzz::flow),
    ("pt_packets", pt::fuzz::packets),
    ("rings", rings::rings),
    ("trace_file", trace_file::trace_file),
];

#[cfg(test)]
pub fn drive(target: &str) -> Drive {
    TARGETS.iter().find(|(name, _)| *name == target).expect("a target's name").1
}

/// Runs a test's well-formed input through its target. `scripts/fuzz` collects these as seeds.
#[cfg(test)]
pub fn seed(target: &str, data: &[u8]) {
    drive(target)(data);
    if let Some(corpus) = std::env::var_os("GUESTSCOPE_FUZZ_CORPUS") {
        let folder = std::path::Path::new(&corpus).join(target);
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(format!("seed-{:08x}", crc32fast::hash(data))), data).unwrap();
    }
}
