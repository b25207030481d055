//! The manifest: a TOML file that says what goes into an image and what a run of it must show.
//! docs/test-images.md describes format version 1.

mod expect;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::ImageError;
pub use expect::{BitRule, BitRules, CrashRule, Expect, ProcessRule};
use values::{Bits, Command, GuestPath, Mode, OneOrMore, Sha256, Size, Time};
pub use values::{Count, Pattern, parse_size, parse_time};

const VERSION: i64 = 1;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Manifest {
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(skip)]
    text: String,
    version: i64,
    pub description: String,
    pub(super) command: Option<Command>,
    pub(super) cmdline: String,
    pub(super) cpus: Option<std::num::NonZeroU16>,
    pub(super) cpu_features: OneOrMore<String>,
    pub(super) memory: Option<Size>,
    pub(super) timeout: Option<Time>,
    pub(super) modules: OneOrMore<String>,
    pub(super) initrd: Option<PathBuf>,
    pub(super) disk: OneOrMore<PathBuf>,
    pub(super) disk_kernel: bool,
    pub(super) allow_backing: OneOrMore<PathBuf>,
    pub(super) host_root: bool,
    pub(super) warm: bool,
    pub(super) share: Vec<ShareEntry>,
    pub(super) os_profile: Option<PathBuf>,
    pub(super) kernel: Option<Spanned<Kernel>>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) file: Vec<Spanned<FileEntry>>,
    pub(super) program: Vec<Spanned<Program>>,
    pub(super) boot_module: Vec<BootModule>,
    pub expect: Expect,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Kernel {
    pub file: Option<PathBuf>,
    pub package: Option<String>,
    pub version: Option<String>,
    pub sha256: Option<Sha256>,
    pub builtin: Option<String>,
    pub sources: OneOrMore<PathBuf>,
    pub bits: Option<Bits>,
    pub defines: OneOrMore<String>,
    pub linker_script: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FileEntry {
    pub path: GuestPath,
    pub from: Option<PathBuf>,
    pub text: Option<String>,
    pub mode: Option<Mode>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Program {
    pub path: Option<GuestPath>,
    pub from: Option<PathBuf>,
    pub sources: OneOrMore<PathBuf>,
    pub bits: Option<Bits>,
    pub defines: OneOrMore<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ShareEntry {
    pub from: PathBuf,
    pub path: Option<String>,
    #[serde(default)]
    pub writable: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BootModule {
    pub from: PathBuf,
    pub cmdline: Option<String>,
}

impl Manifest {
    pub fn load(path: &Path) -> Result<Self, ImageError> {
        let text = read_text(path)?;
        let manifest = Self { path: path.to_owned(), ..parse_versioned(path, &text)? };
        let manifest = Self { text, ..manifest };
        match manifest.contradiction() {
            Some((offset, message)) => Err(manifest.error_at(offset, message)),
            None => Ok(manifest),
        }
    }

    /// The manifests in a folder and below it, sorted. OS profiles and Cargo's files are not.
    pub fn find_all(path: &Path) -> Result<Vec<PathBuf>, ImageError> {
        if !path.metadata().map_err(ImageError::file("read", path))?.is_dir() {
            return Ok(vec![path.to_owned()]);
        }
        let mut found = Vec::new();
        for entry in path.read_dir().map_err(ImageError::file("list", path))? {
            let entry = entry.map_err(ImageError::file("list", path))?;
            let name = entry.file_name().to_string_lossy().to_lowercase();
            if name.starts_with('.') || name.ends_with("profile.toml") || name == "cargo.toml" {
                continue;
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                found.extend(Self::find_all(&entry.path())?);
            } else if name.ends_with(".toml") {
                found.push(entry.path());
            }
        }
        found.sort();
        Ok(found)
    }

    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Whether the kernel is one of our own making, for which Linux cannot stand in.
    pub fn is_freestanding(&self) -> bool {
        let kernel = self.kernel.as_ref().map(Spanned::get_ref);
        kernel.is_some_and(|kernel| kernel.builtin.is_some() || !kernel.sources.is_empty())
    }

    /// Whether it has anything for our Linux init to load, place or run.
    pub(super) fn is_for_our_init(&self) -> bool {
        self.command.is_some()
            || self.host_root
            || !(self.modules.is_empty() && self.env.is_empty())
            || !(self.file.is_empty() && self.program.is_empty())
    }

    /// Refuses a manifest whose guest sees files that its lock does not cover.
    pub fn check_reproducible(&self) -> Result<(), ImageError> {
        if self.host_root || !self.share.is_empty() {
            return Err(ImageError::NotReproducible { manifest: self.path.clone() });
        }
        Ok(())
    }

    pub fn has_command(&self) -> bool {
        self.command.is_some()
    }

    /// Paths in a manifest start in its own folder.
    pub(super) fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    /// The line that holds the byte at `offset`.
    pub fn line_of(&self, offset: usize) -> usize {
        line_of(&self.text, offset)
    }

    pub fn error_at(&self, offset: usize, message: impl Into<String>) -> ImageError {
        error_at(&self.path, &self.text, offset, message)
    }

    /// The first place where keys that are each valid do not go together.
    fn contradiction(&self) -> Option<(usize, &'static str)> {
        fn check<T>(
            table: &Spanned<T>,
            rule: impl Fn(&T) -> Option<&'static str>,
        ) -> Option<(usize, &'static str)> {
            Some((table.span().start, rule(table.get_ref())?))
        }
        let kernel = |kernel: &Kernel| {
            let compiled = !kernel.sources.is_empty();
            let kinds = [
                kernel.file.is_some(),
                kernel.package.is_some(),
                kernel.builtin.is_some(),
                compiled,
            ];
            let compiler_options = kernel.bits.is_some()
                || kernel.linker_script.is_some()
                || !kernel.defines.is_empty();
            if self.disk_kernel {
                Some("[kernel] does not go with `disk-kernel`")
            } else if kinds.iter().filter(|given| **given).count() != 1 {
                Some("[kernel] takes exactly one of `file`, `package`, `sources` and `builtin`")
            } else if kernel.version.is_some() && kernel.package.is_none() {
                Some("`version` in [kernel] goes with `package`")
            } else if kernel.sha256.is_some() && kernel.file.is_none() && kernel.version.is_none() {
                Some("`sha256` goes with `file`, or with `package` and `version`")
            } else if compiler_options && !compiled {
                Some("`bits`, `defines` and `linker-script` go with `sources`")
            } else if self.is_for_our_init() && self.is_freestanding() {
                Some(
                    "`command`, `modules`, `host-root`, [env], [[file]] and [[program]] need a Linux kernel",
                )
            } else {
                None
            }
        };
        let file = |file: &FileEntry| {
            (file.from.is_some() == file.text.is_some())
                .then_some("[[file]] takes either `from` or `text`")
        };
        let program = |program: &Program| match (&program.from, program.sources.is_empty()) {
            (Some(_), true) if program.bits.is_some() || !program.defines.is_empty() => {
                Some("`bits` and `defines` go with `sources`")
            }
            (Some(_), true) | (None, false) => None,
            _ => Some("[[program]] takes either `from` or `sources`"),
        };
        let zero = self.text.find("\\u0000").filter(|_| {
            let command = self.command.iter().flat_map(|command| &command.0);
            let mut texts =
                command.chain(self.env.keys()).chain(self.env.values()).chain([&self.cmdline]);
            texts.any(|text| text.contains('\0'))
        });
        (self.kernel.iter().find_map(|table| check(table, kernel)))
            .or_else(|| self.file.iter().find_map(|table| check(table, file)))
            .or_else(|| self.program.iter().find_map(|table| check(table, program)))
            .or_else(|| {
                self.expect.process.iter().find_map(|t| check(t, ProcessRule::contradiction))
            })
            .or(zero
                .map(|offset| (offset, "Linux takes no NUL character in an argument or variable")))
    }
}

fn line_of(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn error_at(path: &Path, text: &str, offset: usize, message: impl Into<String>) -> ImageError {
    ImageError::Manifest { path: path.into(), line: line_of(text, offset), message: message.into() }
}

/// The text of a file as any editor may have saved it, with plain line ends and no BOM.
pub fn read_text(path: &Path) -> Result<String, ImageError> {
    crate::util::overwrite::note_input(path);
    read_text_unnoted(path)
}

/// The same, for a caller that notes the file as an input itself.
pub(super) fn read_text_unnoted(path: &Path) -> Result<String, ImageError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(ImageError::file("read", path))?;
    let refuse = |message| error_at(path, "", 0, message);
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse("the file is larger than 16 MiB; is it the right one?"));
    }
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units)
            .map_err(|_| refuse("the text is not valid UTF-16; save it as UTF-8"))
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        all => str::from_utf8(all).map(str::to_owned).map_err(|error| {
            let message = "the text is not UTF-8; save it as UTF-8";
            error_at(path, &String::from_utf8_lossy(all), error.valid_up_to(), message)
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses a manifest or a lock. The version comes first: it explains any other error.
pub(super) fn parse_versioned<T: DeserializeOwned>(
    path: &Path,
    text: &str,
) -> Result<T, ImageError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<Spanned<i64>>,
    }
    let refuse = |offset, message: String| error_at(path, text, offset, message);
    let explain = |error: toml::de::Error| {
        refuse(error.span().map_or(0, |span| span.start), advice(error.message()))
    };
    // A stray or invisible character is found most easily in the line itself.
    let quote = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.lines().nth(line_of(text, offset) - 1).unwrap_or_default();
        let line: String = line.chars().take(80).collect();
        let line = line.escape_default().to_string().replace("\\\"", "\"").replace("\\'", "'");
        refuse(offset, format!("{}, in: {line}", advice(error.message())))
    };
    match toml::from_str::<Versioned>(text).map_err(quote)?.version {
        Some(version) if *version.get_ref() == VERSION => toml::from_str(text).map_err(explain),
        Some(version) => Err(refuse(
            version.span().start,
            format!(
                "this is format version {version}, and this guestscope reads version {VERSION}; upgrade it"
            ),
        )),
        None => {
            toml::from_str::<T>(text).map_err(explain)?;
            Err(refuse(0, format!("`version = {VERSION}` is missing from the top of the file")))
        }
    }
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a suggestion.
fn advice(message: &str) -> String {
    let message = message.trim_end();
    let names: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    match names.split_first().filter(|_| message.starts_with("unknown field")) {
        Some((key, known)) => match crate::util::nearest(key, known.iter().copied()) {
            Some(meant) => format!("unknown key `{}`; did you mean `{meant}`?", key.escape_debug()),
            None => format!(
                "unknown key `{}`; the keys here are {}",
                key.escape_debug(),
                known.join(", ")
            ),
        },
        None if message.ends_with("expected a sequence") && message.contains("map") => {
            "this table can be repeated, so write its name in double brackets: [[...]]".into()
        }
        None => message
            .replace("expected i64", "expected a whole number")
            .replace("expected i32", "expected a whole number")
            .replace("expected a nonzero u16", "expected a whole number")
            .replace("expected u8", "expected a number from 0 to 255")
            .replace("missing field", "missing key"),
    }
}
