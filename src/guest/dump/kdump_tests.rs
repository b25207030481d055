//! kdump-compressed files that are built in code. `tests/inspect` has those of the real tools.

use super::{Core, CoreError};
use crate::target::Target;
use crate::trace::testing::Random;
use crate::x86::{MemoryError, PagingMode, PhysAddr, PhysMemory};
use std::io::Write;

const PAGE: usize = 4096;
const PAGES: usize = 200;
const STATUS_AT: usize = 424;
const BITMAPS_AT: usize = 2 * PAGE;
const DESCRIPTORS_AT: usize = 4 * PAGE;
const VMCOREINFO: &[u8] =
    b"SYMBOL(init_top_pgt)=ffffffff80005000\nNUMBER(phys_base)=-4096\nNUMBER(pgtable_l5_enabled)=1\n";

#[derive(Clone)]
enum Page {
    NoRam,
    LeftOut,
    Stored(Vec<u8>),
}

fn random_pages(random: &mut Random) -> Vec<Page> {
    let mut pages = Vec::new();
    while pages.len() < PAGES {
        let kind = random.below(4);
        for _ in 0..=random.below(70) {
            pages.push(match kind {
                0 => Page::NoRam,
                1 => Page::LeftOut,
                _ => Page::Stored((random.next() as u32).to_le_bytes().repeat(PAGE / 4)),
            });
        }
    }
    pages.truncate(PAGES - 1);
    pages.push(Page::Stored(vec![7; PAGE]));
    pages
}

/// The flags and the data of a page that repeats its first four bytes.
fn packed(page: &[u8], method: usize) -> (u32, Vec<u8>) {
    match method {
        0 => (0, page.to_vec()),
        1 => {
            let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), <_>::default());
            encoder.write_all(page).unwrap();
            (1, encoder.finish().unwrap())
        }
        // Four literals, a copy of 33 + 15 * 255 + 234 bytes from a distance of 4, and the end.
        2 => (2, [&[21], &page[..4], &[32], &[0; 15], &[234, 3 << 2, 0, 0x11, 0, 0]].concat()),
        3 => (4, snap::raw::Encoder::new().compress_vec(page).unwrap()),
        _ => (0x20, zstd::bulk::compress(page, 1).unwrap()),
    }
}

fn put(file: &mut [u8], at: usize, bytes: &[u8]) {
    file[at..][..bytes.len()].copy_from_slice(bytes);
}

fn plain(pages: &[Page], random: &mut Random) -> Vec<u8> {
    let count = pages.iter().filter(|page| matches!(page, Page::Stored(_))).count();
    let mut file = vec![0; DESCRIPTORS_AT + 24 * count];
    put(&mut file, 0, b"KDUMP   \x06");
    put(&mut file, 12 + 4 * 65, b"x86_64");
    put(&mut file, STATUS_AT, &[0u32, 4096, 1, 2].map(u32::to_le_bytes).concat());
    put(&mut file, PAGE + 32, &[PAGE + 104, VMCOREINFO.len()].map(usize::to_le_bytes).concat());
    put(&mut file, PAGE + 104, VMCOREINFO);
    let mut descriptor = DESCRIPTORS_AT;
    for (number, page) in pages.iter().enumerate() {
        file[BITMAPS_AT + number / 8] |= u8::from(!matches!(page, Page::NoRam)) << (number % 8);
        let Page::Stored(bytes) = page else { continue };
        file[BITMAPS_AT + PAGE + number / 8] |= 1 << (number % 8);
        let (flags, data) = packed(bytes, random.below(5));
        let offset = file.len();
        put(&mut file, descriptor, &offset.to_le_bytes());
        put(&mut file, descriptor + 8, &[data.len() as u32, flags].map(u32::to_le_bytes).concat());
        file.extend(data);
        descriptor += 24;
    }
    file
}

/// Writes rubbish first, and then the real bytes over it, in pieces and out of order.
fn flattened(plain: &[u8], random: &mut Random) -> Vec<u8> {
    let mut file = vec![0; PAGE];
    put(&mut file, 0, b"makedumpfile");
    put(&mut file, 16, &[1u64, 1].map(u64::to_be_bytes).concat());
    let mut write = |at: usize, bytes: &[u8]| {
        file.extend([at, bytes.len()].map(usize::to_be_bytes).concat());
        file.extend(bytes);
    };
    for _ in 0..5 {
        write(random.below(plain.len() - 3000), &vec![0xee; random.below(3000)]);
    }
    let mut pieces: Vec<_> = plain.chunks(1000).enumerate().collect();
    while !pieces.is_empty() {
        let (index, piece) = pieces.swap_remove(random.below(pieces.len()));
        write(index * 1000, piece);
    }
    file.extend([0xff; 16]);
    file
}

fn read_page(core: &impl PhysMemory, number: usize) -> Result<Vec<u8>, MemoryError> {
    let mut bytes = vec![0; PAGE];
    core.read(PhysAddr((number * PAGE) as u64), &mut bytes).map(|()| bytes)
}

#[test]
fn every_page_reads_back_in_any_compression_and_either_form() {
    for seed in 1..=20 {
        let random = &mut Random(seed);
        let pages = random_pages(random);
        let plain = plain(&pages, random);
        for file in [flattened(&plain, random), plain] {
            let core = Core::parse(&file).unwrap();
            for (number, page) in pages.iter().enumerate() {
                let address = PhysAddr((number * PAGE) as u64);
                let expected = match page {
                    Page::NoRam => Err(MemoryError::OutsideRam(address)),
                    Page::LeftOut => Err(MemoryError::NotInDump(address)),
                    Page::Stored(bytes) => Ok(bytes.clone()),
                };
                assert!(read_page(&core, number) == expected, "page {number} of seed {seed}");
            }
            let is_partial = pages.iter().any(|page| matches!(page, Page::LeftOut));
            assert_eq!(core.partial().is_some(), is_partial);
            let tables = core.kernel_tables().unwrap();
            assert_eq!((tables.mode, tables.root), (PagingMode::Level5, PhysAddr(0x4000)));
        }
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_unless_it_says_so_itself() {
    let random = &mut Random(3);
    let pages = vec![Page::Stored(vec![1; PAGE]); 10];
    let mut plain = plain(&pages, random);
    for file in [&flattened(&plain, random), &plain] {
        for length in (12..file.len()).step_by(97).chain([file.len() - 1]) {
            let refusal = Core::parse(&file[..length]).err().unwrap().to_string();
            assert!(refusal.contains("cut short"), "{length}: {refusal}");
        }
    }
    plain[STATUS_AT] = 8;
    let core = Core::parse(&plain[..plain.len() - 1]).unwrap();
    assert!(core.partial().unwrap().to_string().contains("not written to its end"));
    assert!(read_page(&core, 8).is_ok());
    assert_eq!(read_page(&core, 9), Err(MemoryError::NotInDump(PhysAddr(0x9000))));
}

#[test]
fn each_kind_of_damage_is_named() {
    let whole = plain(&[Page::Stored(vec![1; PAGE]), Page::Stored(vec![2; PAGE])], &mut Random(1));
    let with = |at, bytes: &[u8]| {
        let mut file = whole.clone();
        put(&mut file, at, bytes);
        Core::parse(file)
    };
    for (at, bytes, words) in [
        (8, &[3][..], "version before 4"),
        (12 + 4 * 65, b"aarch64", "another architecture"),
        (STATUS_AT + 12, &[0xff; 4], "over 8 TiB"),
        (PAGE + 12, &[1], "--reassemble"),
        (PAGE + 56, &[0xff; 8], "its notes would take"),
        (PAGE + 104, b"X", "without control registers or VMCOREINFO"),
    ] {
        let refusal = with(at, bytes).err().as_ref().map(CoreError::to_string).unwrap();
        assert!(refusal.contains(words), "{refusal}");
    }
    // The first page's offset, its size, and its method of compression.
    for at in [7, 11, 15] {
        let core = with(DESCRIPTORS_AT + at, &[0x40]).unwrap();
        assert_eq!((read_page(&core, 1).is_ok(), core.first_damaged()), (true, None));
        assert_eq!(read_page(&core, 0), Err(MemoryError::DamagedInDump(PhysAddr(0))));
        assert_eq!(core.first_damaged(), Some(PhysAddr(0)));
    }
}

#[test]
fn mutated_files_never_panic() {
    let random = &mut Random(5);
    let plain = plain(&random_pages(random)[PAGES - 12..], random);
    let parts = [400..440, PAGE..PAGE + 64, DESCRIPTORS_AT..DESCRIPTORS_AT + 48, 0..plain.len()];
    for file in [&flattened(&plain, random), &plain] {
        crate::internals::fuzz::seed("kdump_file", file);
        for part in parts.iter().cycle().take(1000) {
            let mut file = file.clone();
            random.damage_with_extremes(&mut file[part.clone()], 3);
            crate::internals::fuzz::kdump_file(&file);
        }
    }
}
