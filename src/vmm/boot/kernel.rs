//! Telling what kind of kernel a file is, and loading it by that kind's protocol.

use super::elf::ElfKernel;
use super::entry::{BOOT_CS, Entry};
use super::source::{BootSource, write_cmdline};
use super::{kaslr, linux, multiboot, pvh};
use crate::vmm::error::BootError;
use crate::vmm::layout;
use crate::vmm::memory::Memory;
use crate::x86::PAGE_SIZE;

/// A kernel file, recognised.
pub enum Kernel<'a> {
    BzImage(linux::BzImage<'a>),
    Elf(ElfKernel<'a>),
    Multiboot(multiboot::Multiboot<'a>),
}

impl<'a> Kernel<'a> {
    pub fn recognise(file: &'a [u8]) -> Result<Self, BootError> {
        if let Some(kernel) = multiboot::Multiboot::parse(file)? {
            return Ok(Self::Multiboot(kernel));
        }
        let what = match file {
            [0x7f, b'E', b'L', b'F', ..] => return ElfKernel::parse(file).map(Self::Elf),
            _ if file.get(0x202..0x206) == Some(b"HdrS") => {
                return linux::BzImage::parse(file).map(Self::BzImage);
            }
            _ if file.get(0x38..0x3c) == Some(b"ARM\x64") => "for 64-bit Arm",
            [] => "empty",
            [0x1f, 0x8b, ..] | [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                "compressed twice"
            }
            [b'0', b'7', b'0', b'7', ..] => "a cpio archive (an initrd?)",
            [b'!', b'<', b'a', b'r', ..] => "a package (unpack it with `dpkg-deb -x`)",
            [b'M', b'Z', ..] => "an EFI or Windows program",
            _ => "of an unknown format",
        };
        Err(BootError::NotAKernel(what))
    }

    pub fn is_linux(&self) -> bool {
        match self {
            Self::BzImage(_) => true,
            Self::Elf(elf) => elf.is_linux,
            Self::Multiboot(_) => false,
        }
    }

    /// Whether its boot protocol has a way to pass it an initrd.
    pub fn takes_initrd(&self) -> bool {
        !matches!(self, Self::Elf(elf) if !elf.is_linux && elf.pvh_entry.is_none())
    }

    pub fn takes_cmdline(&self) -> bool {
        self.takes_initrd() || matches!(self, Self::Elf(elf) if elf.is_64)
    }

    /// Refuses, before anything is started, a guest that cannot fit in `memory` bytes.
    pub fn check_fit(&self, source: &BootSource<'_>, memory: u64) -> Result<(), BootError> {
        let initrd = source.initrd.map_or(0, |initrd| initrd.len() as u64);
        let modules = source.modules.iter().map(|(bytes, _)| bytes.len() as u64 + PAGE_SIZE);
        let end = match self {
            Self::Multiboot(kernel) => kernel.end() + modules.sum::<u64>(),
            _ if !source.modules.is_empty() => {
                return Err(BootError::ModulesWithoutMultiboot);
            }
            Self::BzImage(image) => image.end(),
            Self::Elf(elf) => elf.end(),
        };
        // Linux unpacks its initrd into RAM, and dies without a word if it cannot set itself up.
        let spare = if self.is_linux() { initrd + (16 << 20) } else { 0 };
        let needed = end.saturating_add(initrd.next_multiple_of(PAGE_SIZE) + spare);
        match needed <= memory.min(layout::DEVICE_HOLE.start) {
            true => Ok(()),
            false => Err(BootError::TooLittleMemory { needed, available: memory }),
        }
    }
}

/// Loads `source`, and says how to enter it.
pub fn load(memory: &Memory, source: &BootSource<'_>) -> Result<Entry, BootError> {
    let kernel = Kernel::recognise(source.kernel)?;
    kernel.check_fit(source, memory.low_end())?;
    let elf = match kernel {
        Kernel::BzImage(image) => return image.load(memory, source),
        Kernel::Multiboot(kernel) => return kernel.load(memory, source),
        Kernel::Elf(elf) => elf,
    };
    elf.load(memory)?;
    let randomised = elf.is_linux && kaslr::randomise(memory, &elf, source.cmdline)?;
    match (elf.pvh_entry, elf.is_linux) {
        // Linux's PVH entry cannot say that the kernel has been moved.
        (Some(entry), _) if !randomised => pvh::prepare(memory, source, &elf, entry),
        (_, true) => linux::prepare_vmlinux(memory, source, &elf, randomised),
        (_, false) => {
            write_cmdline(memory, source.cmdline, PAGE_SIZE as usize)?;
            Ok(match elf.is_64 {
                true => Entry::Long { rip: elf.entry, rsi: layout::CMDLINE },
                false => Entry::Protected { cs: BOOT_CS, eip: elf.entry as u32, eax: 0, ebx: 0 },
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_file_is_named_for_what_it_is() {
        let own_binary = std::fs::read("/proc/self/exe").unwrap();
        let mut cut_bzimage = vec![0; 0x1000];
        cut_bzimage[0x1f4..0x1f8].copy_from_slice(&0x1000u32.to_le_bytes());
        cut_bzimage[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
        cut_bzimage[0x236] = 1;
        let cases: [(&[u8], &str); 6] = [
            (b"", "empty"),
            (b"070701000", "initrd"),
            (b"hello\n", "unknown format"),
            (b"\x7fELF\x02\x01", "damaged"),
            (&own_binary, "a program"),
            (&cut_bzimage, "cut short"),
        ];
        for (file, expected) in cases {
            let message = Kernel::recognise(file).err().unwrap().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
