//! Intel PT in a `perf.data`: a stream for each process on each vCPU. perf reads code from files,
//! so each page that the flow leads through becomes a small ELF file with its functions.

use super::perf_data::{Attr, MISC_KERNEL, MISC_USER, Origin, PerfData, pair, words};
use crate::pt::perf_data::{AUXTRACE_INTEL_PT, RECORD_AUXTRACE, RECORD_AUXTRACE_INFO};
use crate::{
    analysis::{Catalog, Owner},
    trace::{CodePage, GuestText, Stretch},
    x86::PAGE_SIZE,
};
use perf_event_open_sys::bindings::PERF_RECORD_MMAP;
use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};
use std::{
    collections::BTreeMap,
    fs,
    io::{self, Seek, Write},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

/// Any number that no fixed kind of event has.
const PMU_TYPE: u32 = 8;
const CONFIG_TSC: u64 = 1 << 10;
const CONFIG_NO_RETURN_COMPRESSION: u64 = 1 << 11;
const CONFIG_BRANCHES: u64 = 1 << 13 | 1;

const TAIL_BYTES: u64 = 16;

type Hash = [u8; 12];

/// The functions of one page: where each starts in it, and its name.
type Functions = BTreeMap<u64, Option<GuestText>>;

pub struct PerfPt {
    folder: PathBuf,
    /// A position in the file's list of events.
    event: usize,
    queues: FxHashMap<(Owner, u16), u32>,
    /// The bytes that each vCPU has had so far.
    offsets: FxHashMap<u16, u64>,
    /// The page that perf has at each address of a process, or of the kernel.
    mapped: FxHashMap<(Option<Owner>, u64), Hash>,
    /// With the start of the next page, into which the last instruction may reach.
    files: FxHashMap<Hash, (Functions, Vec<u8>)>,
    /// The files' contents, which wait here so that an export that fails leaves none.
    unwritten: FxHashMap<Hash, Vec<u8>>,
}

impl PerfPt {
    pub fn attr() -> Attr {
        let config = CONFIG_TSC | CONFIG_BRANCHES;
        Attr { name: "intel_pt//".into(), kind: PMU_TYPE, config, call_chains: false }
    }

    /// `folder` is an absolute path, and [`Self::write_code`] makes it.
    pub fn new(
        folder: PathBuf,
        event: usize,
        file: &mut PerfData<impl Write + Seek>,
    ) -> io::Result<Self> {
        // The TSC counts nanoseconds: its shift is 0, its factor 1, and its zero is known to be 0.
        let mut info = words(&[AUXTRACE_INTEL_PT.into(), PMU_TYPE.into(), 0, 1, 0, 1]);
        info.extend(words(&[CONFIG_TSC, CONFIG_NO_RETURN_COMPRESSION]));
        info.resize(18 * 8, 0);
        file.bare(RECORD_AUXTRACE_INFO, 0, &info)?;
        let (queues, offsets, mapped, files, unwritten) = Default::default();
        Ok(Self { folder, event, queues, offsets, mapped, files, unwritten })
    }

    /// `at` is the stretch's end.
    pub fn stretch(
        &mut self,
        stretch: &Stretch,
        (owner, at): (Owner, Origin),
        catalog: &Catalog,
        file: &mut PerfData<impl Write + Seek>,
    ) -> io::Result<()> {
        for (index, page) in stretch.pages.iter().enumerate() {
            let joins = |next: &&CodePage| next.address.wrapping_sub(page.address) == PAGE_SIZE;
            let next = stretch.pages.get(index + 1).filter(joins);
            let hash = self.save(page, next, catalog);
            let kernel = page.root.is_none();
            if self.mapped.insert(((!kernel).then_some(owner), page.address), hash) != Some(hash) {
                let (pid, misc) =
                    if kernel { (u32::MAX, MISC_KERNEL) } else { (at.pid, MISC_USER) };
                // perf takes the code's place in a kernel module from the file itself.
                let offset = if kernel { 0 } else { PAGE_SIZE };
                let mut body = words(&[pair(pid, pid), page.address, PAGE_SIZE, offset]);
                body.extend(self.path(hash).into_os_string().into_encoded_bytes());
                body.resize((body.len() + 1).next_multiple_of(8), 0);
                let at = Origin { event: self.event, time_ns: stretch.start_ns, ..at };
                file.record(PERF_RECORD_MMAP, misc, &body, at)?;
            }
        }
        let next = self.queues.len() as u32;
        let queue = *self.queues.entry((owner, at.cpu)).or_insert(next);
        let len = stretch.packets.len().next_multiple_of(8);
        let offset = self.offsets.entry(at.cpu).or_default();
        let body = [len as u64, *offset, at.time_ns, pair(queue, at.pid), at.cpu.into()];
        *offset += len as u64;
        file.bare(RECORD_AUXTRACE, 0, &words(&body))?;
        file.raw(&stretch.packets)?;
        file.raw(&[0; 8][..len - stretch.packets.len()])
    }

    pub fn write_code(&self) -> io::Result<()> {
        // The guest's code is as private as the trace.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        for (hash, contents) in &self.unwritten {
            crate::util::NewFile::write(&self.path(*hash), crate::util::NewFile::PUBLIC, contents)?;
        }
        Ok(())
    }

    fn path(&self, hash: Hash) -> PathBuf {
        self.folder.join(crate::util::hex(&hash) + ".ko")
    }

    /// Makes the page's file, if it is new or more is known of it.
    fn save(&mut self, page: &CodePage, next: Option<&CodePage>, catalog: &Catalog) -> Hash {
        let digest = Sha256::new()
            .chain_update(page.address.to_le_bytes())
            .chain_update(&page.bytes)
            .finalize();
        let hash: Hash = std::array::from_fn(|index| digest[index]);
        let known = self.files.get(&hash).map(|(functions, tail)| (functions.len(), tail.len()));
        let (functions, tail) = self.files.entry(hash).or_default();
        if let Some(next) = next {
            *tail = next.bytes.iter().take(TAIL_BYTES as usize).copied().collect();
        }
        for site in &page.sites {
            let symbol = catalog.symbol(site);
            let start = symbol.map_or(site.ip, |symbol| symbol.start).saturating_sub(page.address);
            functions
                .entry(start.min(PAGE_SIZE))
                .or_insert_with(|| symbol.map(|symbol| symbol.name.clone()));
        }
        if known != Some((functions.len(), tail.len())) {
            self.unwritten.insert(hash, elf(&[&page.bytes[..], tail].concat(), functions));
        }
        hash
    }
}

/// A shared object whose `.text` is the second page, both in the file and in memory.
fn elf(code: &[u8], functions: &Functions) -> Vec<u8> {
    const GLOBAL_FUNCTION_IN_TEXT: u32 = 0x12 | 1 << 16;
    let (mut names, mut symbols) = (b"\0.text\0.symtab\0.strtab\0".to_vec(), vec![0; 24]);
    let ends = functions.keys().skip(1).chain([&PAGE_SIZE]);
    for ((start, name), end) in functions.iter().zip(ends) {
        let Some(name) = name else { continue };
        symbols.extend(words(&[
            pair(names.len() as u32, GLOBAL_FUNCTION_IN_TEXT),
            PAGE_SIZE + start,
            end - start,
        ]));
        names.extend(name.to_string().bytes().chain([0]));
    }
    let symbols_at = 2 * PAGE_SIZE + TAIL_BYTES;
    let names_at = symbols_at + symbols.len() as u64;
    // Name and type, flags, address, offset, size, link and info, alignment, entry size.
    let sections = [
        [0; 8],
        [pair(1, 1), 6, PAGE_SIZE, PAGE_SIZE, PAGE_SIZE, 0, 1, 0],
        [pair(7, 2), 0, 0, symbols_at, symbols.len() as u64, pair(3, 1), 8, 24],
        [pair(15, 3), 0, 0, names_at, names.len() as u64, 0, 1, 0],
    ];
    let segment = [pair(1, 5), PAGE_SIZE, PAGE_SIZE, PAGE_SIZE, PAGE_SIZE, PAGE_SIZE, PAGE_SIZE];
    // ET_DYN for x86-64, with the program header at 64 and four section headers at 120.
    let header = [
        0,
        pair(3 | 62 << 16, 1),
        0,
        64,
        120,
        pair(0, 64 | 56 << 16),
        pair(1 | 64 << 16, 4 | 3 << 16),
    ];
    let mut file = b"\x7fELF\x02\x01\x01\0".to_vec();
    file.extend(words(&[&header[..], &segment, sections.as_flattened()].concat()));
    file.resize(PAGE_SIZE as usize, 0);
    file.extend(code);
    file.resize(symbols_at as usize, 0);
    [file, symbols, names].concat()
}
