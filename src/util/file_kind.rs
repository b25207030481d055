//! What kind of file lies where an output is to go, as far as its first bytes and its name tell.

use super::LogError;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Enough for the superblock of ext4.
const HEAD_BYTES: u64 = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Trace,
    Dump,
    PerfData,
    Xml,
    Log,
    Kernel,
    Elf,
    Script,
    Initrd,
    Compressed,
    Disk,
    Manifest,
    Unknown,
}

fn head(input: impl Read) -> Vec<u8> {
    let mut head = Vec::new();
    input.take(HEAD_BYTES).read_to_end(&mut head).log_error("read the start of a file");
    head
}

impl FileKind {
    /// `None` unless there is a regular file with something in it.
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().filter(|file| file.is_file() && file.len() > 0)?;
        let mut start = File::open(path).map(head).unwrap_or_default();
        // A pprof export is gzip too, so what is inside decides.
        if start.starts_with(b"\x1f\x8b") {
            start = head(flate2::read::GzDecoder::new(&start[..]));
        }
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        Some(Self::by_magic(&start).unwrap_or(match extension.as_encoded_bytes() {
            b"log" => Self::Log,
            b"toml" | b"lock" => Self::Manifest,
            b"xml" => Self::Xml,
            _ if start.starts_with(b"#!") => Self::Script,
            _ if start.starts_with(b"<?xml") => Self::Xml,
            _ => Self::Unknown,
        }))
    }

    fn by_magic(head: &[u8]) -> Option<Self> {
        let has = |offset: usize, magic: &[u8]| {
            head.get(offset..).is_some_and(|rest| rest.starts_with(magic))
        };
        let is_partition = |index: usize| matches!(head.get(446 + 16 * index), Some(0 | 0x80));
        let has_partitions = has(510, b"\x55\xaa") && (0..4).all(is_partition);
        // The upper bytes of the block size's exponent rule out chance.
        let is_ext4 = has(1080, b"\x53\xef") && has(1049, &[0; 3]);
        let signs = [
            (has(0, b"\x89GSTRACE"), Self::Trace),
            (has(0, b"\x7fELF") && has(16, &[4, 0]), Self::Dump),
            (has(0, b"KDUMP   ") || has(0, b"makedumpfile"), Self::Dump),
            (has(0, b"\x7fELF"), Self::Elf),
            (has(0, b"PERFILE2"), Self::PerfData),
            (has(0x202, b"HdrS"), Self::Kernel),
            (has(0, b"070701") || has(0, b"070702"), Self::Initrd),
            (has(0, b"\xfd7zXZ") || has(0, b"\x28\xb5\x2f\xfd"), Self::Compressed),
            (has(0, b"\x02\x21\x4c\x18"), Self::Compressed),
            (has(0, b"QFI\xfb") || has_partitions || is_ext4, Self::Disk),
        ];
        signs.into_iter().find(|(found, _)| *found).map(|(_, kind)| kind)
    }

    /// Whether an output of this kind may take the place of a file of the `old` kind. Dumps and
    /// XML are always recognised. Any text may be an earlier console or export.
    pub fn may_replace(self, old: Self) -> bool {
        let is_plain = matches!(old, Self::Unknown | Self::Log | Self::Xml);
        old == self || (is_plain && !matches!(self, Self::Dump | Self::Xml))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Trace => "a trace",
            Self::Dump => "a dump",
            Self::PerfData => "a perf.data file",
            Self::Xml => "XML",
            Self::Log => "a log",
            Self::Kernel => "a kernel",
            Self::Elf => "an ELF program or kernel",
            Self::Script => "a script",
            Self::Initrd => "a cpio archive",
            Self::Compressed => "a compressed file",
            Self::Disk => "a disk image",
            Self::Manifest => "a manifest, a profile or a lock",
            Self::Unknown => "a file of this kind",
        }
    }
}
