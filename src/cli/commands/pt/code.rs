//! Opens the files of `--code` and `--core`.

use super::recording::number;
use crate::{
    analysis::pt::{Dump, Function, Program, readable},
    cli::messages::say,
    guest::dump::Core,
    image::Blob,
    pt::{
        code::{Code, Image, Side},
        events::Space,
        input::Input,
        parallel::Split,
        scan::Engine,
        stats::Stats,
    },
    trace::GuestText,
    util::path_text,
};
use anyhow::{Context, bail};
use object::{Object, ObjectSegment, ObjectSymbol};
use std::{
    ops::Range,
    path::{Path, PathBuf},
};

/// One `--code`.
#[derive(Debug, Clone)]
pub struct CodeArgument {
    path: PathBuf,
    address: Option<u64>,
    cr3: Option<u64>,
}

impl CodeArgument {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let split = |text: &'_ str, mark: &str| match text.rsplit_once(mark) {
            Some((rest, value)) if !path_text::decode(text).exists() && !value.contains('/') => {
                anyhow::Ok((rest.to_owned(), Some(number(value)?)))
            }
            _ => Ok((text.to_owned(), None)),
        };
        let (rest, cr3) = split(text, ",cr3=")?;
        let (path, address) = split(&rest, "@")?;
        Ok(Self { path: path_text::decode(&path), address, cr3 })
    }

    pub fn read(&self) -> anyhow::Result<Blob> {
        Blob::open(&self.path)
            .with_context(|| format!("cannot read --code {}", self.path.display()))
    }
}

/// The code of `--code`, and behind it that of `--core`.
#[derive(Default)]
pub struct Files<'a> {
    image: Image<'a>,
    /// By space, then by address.
    functions: Vec<(Option<u64>, Range<u64>, &'a [u8])>,
    pub dump: Option<Dump>,
}

impl<'a> Files<'a> {
    pub fn load(arguments: &[CodeArgument], contents: &'a [Blob]) -> anyhow::Result<Self> {
        let mut files = Self::default();
        for (argument, bytes) in arguments.iter().zip(contents) {
            let name = argument.path.display();
            // A dump of a program's first page starts like an ELF file, but is not a whole one.
            let elf = object::File::parse(&**bytes).ok();
            let whole = elf.filter(|elf| elf.segments().all(|segment| segment.data().is_ok()));
            match (whole, argument.address) {
                _ if bytes.is_empty() => bail!("--code {name} is empty"),
                (Some(elf), _) => {
                    files.add_elf(&elf, argument).with_context(|| format!("--code {name}"))?
                }
                (None, Some(address)) => files.image.add(argument.cr3, address, bytes),
                (None, None) => bail!(
                    "--code {name} is not a whole ELF file; give raw code its address, as in {name}@0x401000"
                ),
            }
        }
        files.functions.sort_by_key(|(root, addresses, _)| (*root, addresses.start, addresses.end));
        Ok(files)
    }

    fn add_elf(&mut self, elf: &object::File<'a>, argument: &CodeArgument) -> anyhow::Result<()> {
        let first = elf.segments().map(|segment| segment.address() & !0xfff).min();
        let first =
            first.context("it has no loadable segments; give a linked file, or raw code")?;
        let shift = argument.address.map_or(0, |address| address.wrapping_sub(first));
        for segment in elf.segments() {
            self.image.add(argument.cr3, segment.address().wrapping_add(shift), segment.data()?);
        }
        let symbols = elf.symbols().chain(elf.dynamic_symbols());
        for symbol in symbols.filter(|s| s.kind() == object::SymbolKind::Text && s.is_definition())
        {
            let start = symbol.address().wrapping_add(shift);
            let (addresses, name) =
                (start..start.saturating_add(symbol.size()), symbol.name_bytes());
            self.functions.push((argument.cr3.map(|cr3| cr3 & !0xfff), addresses, name?));
        }
        Ok(())
    }

    fn function_of(&self, root: Option<u64>, ip: u64) -> Option<Function> {
        let after =
            self.functions.partition_point(|(of, range, _)| (*of, range.start) <= (root, ip));
        let (of, addresses, name) = self.functions[..after].last()?;
        (*of == root && addresses.contains(&ip)).then(|| (readable(name), addresses.start))
    }
}

impl Code for Files<'_> {
    fn read(&self, space: Space, ip: u64, buffer: &mut [u8]) -> usize {
        let filled = self.image.read(space, ip, buffer);
        let rest =
            |dump: &Dump| dump.read(space, ip.wrapping_add(filled as u64), &mut buffer[filled..]);
        filled + self.dump.as_ref().map_or(0, rest)
    }

    fn is_common(&self, ip: u64) -> bool {
        self.image.is_common(ip) && self.dump.as_ref().is_none_or(|dump| dump.is_common(ip))
    }

    fn side(&self) -> Side {
        self.dump.as_ref().map_or(Side::Both, Dump::side)
    }
}

impl Program for Files<'_> {
    fn function(&self, space: Space, ip: u64) -> Option<Function> {
        let own = self.function_of(space.cr3.map(|cr3| cr3 & !0xfff), ip);
        own.or_else(|| self.function_of(None, ip))
            .or_else(|| self.dump.as_ref()?.function(space, ip))
    }

    fn process(&self, space: Space) -> Option<&(u32, GuestText)> {
        self.dump.as_ref()?.process(space)
    }

    fn root(&self, space: Space) -> Option<u64> {
        self.dump.as_ref().map_or(space.cr3.map(|cr3| cr3 & !0xfff), |dump| dump.root(space))
    }
}

/// The dump of the guest that `input` was recorded from.
pub fn open_dump(path: &Path, input: &Input, split: Split) -> anyhow::Result<Dump> {
    let name = path.display();
    let core = Core::open(path).with_context(|| format!("cannot read --core {name}"))?;
    let from_outside = Stats::of(input, Engine::best(), split)?.guest_pips > 0;
    let mut dump =
        Dump::new(core, from_outside).with_context(|| format!("{name} has no vCPU's registers"))?;
    if let Err(error) = dump.read_linux() {
        say(format_args!(
            "process names cannot be read from {name}, so only its code is used: {error}"
        ));
    }
    Ok(dump)
}
