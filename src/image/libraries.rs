//! Finds a program's interpreter and shared libraries as ld.so would, by reading ELF headers.
//! Neither the program nor `ldd` is run: `ldd` may execute what it inspects.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use object::LittleEndian as Le;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};

use super::error::ProgramError;
use super::guest_path::in_guest;
use super::{Blob, ImageError};
use crate::util::path_text;

/// glibc's loaders, which are what loads a library that does not name one.
const LOADERS: [(u16, &str); 2] =
    [(elf::EM_X86_64.0, "/lib64/ld-linux-x86-64.so.2"), (elf::EM_386.0, "/lib/ld-linux.so.2")];
const MAX_LIBRARIES: usize = 4096;
/// glibc opens this library only when one of these functions is called, and aborts without it.
const UNWINDER: &str = "libgcc_s.so.1";
const UNWINDING: [&str; 3] = ["pthread_exit\0", "pthread_cancel\0", "backtrace\0"];

/// What an ELF file asks of the loader.
#[derive(Default)]
struct Needs {
    machine: u16,
    interpreter: Option<String>,
    libraries: Vec<String>,
    rpath: Option<String>,
    runpath: Option<String>,
}

/// A file or folder on the host, and its place in the guest.
type Placed = (PathBuf, String);

/// All that `program` needs in order to run from `guest_path`.
pub fn needed_by(program: &Path, guest_path: &str) -> Result<Vec<Placed>, ImageError> {
    let refuse = |cause| ImageError::Program { path: program.into(), cause };
    let needs = parse(&Blob::open(program)?).ok_or_else(|| refuse(ProgramError::DamagedElf))?;
    if ![elf::EM_386.0, elf::EM_X86_64.0].contains(&needs.machine) {
        return Err(refuse(ProgramError::NotX86));
    }
    let Some(interpreter) = needs.interpreter.clone() else { return Ok(Vec::new()) };
    search(program, guest_path, needs, interpreter, Missing::Refuse)
}

/// What the host has of all that a program or a shared library with these `contents` needs.
/// A folder may well hold a plug-in that is never loaded, so what is missing is no error.
pub fn found_for(file: &Path, guest_path: &str, contents: &[u8]) -> Vec<Placed> {
    let needs = parse(contents).filter(|needs| !needs.libraries.is_empty());
    let Some(needs) = needs else { return Vec::new() };
    let usual = LOADERS.iter().find(|(machine, _)| *machine == needs.machine);
    let Some(&(_, usual)) = usual else { return Vec::new() };
    let interpreter = needs.interpreter.clone().unwrap_or(usual.into());
    search(file, guest_path, needs, interpreter, Missing::Skip).unwrap_or_else(|error| {
        log::debug!("{error}");
        Vec::new()
    })
}

pub fn is_loader(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("ld-") && name.contains(".so")
}

/// The folders whose libraries the guest's loader cache lists. The first are where the host's go.
pub fn cached_folders() -> Vec<PathBuf> {
    let loaders = LOADERS.iter().filter_map(|(_, loader)| fs::canonicalize(loader).ok());
    let mut folders: Vec<PathBuf> =
        loaders.filter_map(|loader| loader.parent().map(Path::to_owned)).collect();
    folders.extend(system_folders(Path::new("/lib")));
    folders
}

/// What to do about a library that the host does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    Refuse,
    Skip,
}

fn search(
    program: &Path,
    guest_path: &str,
    needs: Needs,
    interpreter: String,
    if_missing: Missing,
) -> Result<Vec<Placed>, ImageError> {
    let refuse = |cause| ImageError::Program { path: program.into(), cause };
    let machine = needs.machine;
    let loader = fs::canonicalize(&interpreter)
        .map_err(|_| refuse(ProgramError::MissingInterpreter(interpreter.clone())))?;
    // A manifest's guest has no ld.so.cache, so libraries go where the loader looks without one.
    let loader_folder = loader.parent().unwrap_or(Path::new("/"));
    let is_musl = interpreter.contains("ld-musl");
    let home = if is_musl { "/usr/lib".into() } else { loader_folder.to_string_lossy() };
    let at_home = |folder: PathBuf| (folder, home.to_string());
    let from_environment: Vec<_> = std::env::var_os("LD_LIBRARY_PATH")
        .map(|list| std::env::split_paths(&list).map(at_home).collect())
        .unwrap_or_default();
    let system: Vec<_> = system_folders(loader_folder).into_iter().map(at_home).collect();

    let mut seen: HashSet<_> = interpreter.rsplit('/').take(1).map(str::to_owned).collect();
    seen.extend(is_musl.then(|| "libc.so".to_owned()));
    let mut found = vec![(loader.clone(), interpreter)];
    let mut queue =
        VecDeque::from([((program.to_owned(), guest_path.to_owned()), needs, Vec::new())]);
    while let Some((file, needs, inherited)) = queue.pop_front() {
        // DT_RPATH also serves the libraries below; DT_RUNPATH overrides it, for this file alone.
        let runpath = expand(needs.runpath.as_deref(), &file);
        let own = needs.rpath.as_deref().filter(|_| needs.runpath.is_none());
        let rpath = [expand(own, &file), inherited].concat();
        let first = if needs.runpath.is_some() { &[][..] } else { &rpath };
        for name in needs.libraries.into_iter().filter(|name| seen.insert(name.clone())) {
            let folders = first.iter().chain(&from_environment).chain(&runpath).chain(&system);
            let candidates: Vec<Placed> = match name.contains('/') {
                true => vec![(name.clone().into(), in_guest(&name))],
                false => folders
                    .map(|(host, guest)| (host.join(&name), format!("{guest}/{name}")))
                    .collect(),
            };
            let usable = |place: Placed| {
                let needs = parse(&Blob::open(place.0.is_file().then_some(&place.0)?).ok()?)?;
                (needs.machine == machine).then_some((place, needs))
            };
            let missing = || ImageError::NoLibrary {
                name: name.escape_debug().to_string(),
                by: file.0.clone(),
            };
            let (place, needs) = match candidates.into_iter().find_map(usable) {
                None if name == UNWINDER || if_missing == Missing::Skip => continue,
                library => library.ok_or_else(missing)?,
            };
            found.push(place.clone());
            queue.push_back((place, needs, rpath.clone()));
        }
        if found.len() > MAX_LIBRARIES {
            return Err(refuse(ProgramError::TooManyLibraries));
        }
    }
    Ok(found)
}

fn expand(list: Option<&str>, (host, guest): &Placed) -> Vec<Placed> {
    let Some(list) = list else { return Vec::new() };
    let real = fs::canonicalize(host).unwrap_or_else(|_| host.clone());
    let host_origin = path_text::encode(real.parent().unwrap_or(&real));
    let guest_origin = format!("/{}", guest.rsplit_once('/').map_or("", |(folder, _)| folder));
    let fill =
        |folder: &str, origin: &str| folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin);
    (list.split(':').take(256))
        .map(|folder| {
            (path_text::decode(&fill(folder, &host_origin)), in_guest(&fill(folder, &guest_origin)))
        })
        .collect()
}

/// The folders that ldconfig indexes, and then the loader's own.
fn system_folders(loader_folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir("/etc/ld.so.conf.d").into_iter().flatten().flatten();
    let mut lists: Vec<_> = entries.map(|entry| entry.path()).collect();
    lists.retain(|path| path.extension().is_some_and(|end| end == "conf"));
    lists.sort();
    lists.push("/etc/ld.so.conf".into());
    let mut folders = Vec::new();
    for text in lists.iter().filter_map(|path| fs::read_to_string(path).ok()) {
        let lines = text.lines().filter_map(|line| line.split('#').next()).map(str::trim);
        folders.extend(lines.filter(|line| line.starts_with('/')).map(PathBuf::from));
    }
    folders.push(loader_folder.to_owned());
    folders.extend(["/lib64", "/usr/lib64", "/lib", "/usr/lib"].map(PathBuf::from));
    folders
}

fn parse(data: &[u8]) -> Option<Needs> {
    match data.get(4)? {
        1 => parse_class::<FileHeader32<Le>>(data),
        _ => parse_class::<FileHeader64<Le>>(data),
    }
}

/// Goes by the program headers, as the loader does: section headers may have been stripped.
fn parse_class<Elf: FileHeader<Endian = Le>>(data: &[u8]) -> Option<Needs> {
    let header = Elf::parse(data).ok()?;
    let segments = header.program_headers(Le, data).ok().filter(|all| !all.is_empty())?;
    let mut needs = Needs { machine: header.e_machine(Le).0, ..Needs::default() };
    let mut entries = Vec::new();
    for segment in segments {
        segment.data(Le, data).ok()?;
        if let Some(path) = segment.interpreter(Le, data).ok()? {
            needs.interpreter = Some(String::from_utf8_lossy(path).into_owned());
        } else if let Some(dynamic) = segment.dynamic(Le, data).ok()? {
            let pairs = dynamic.iter().map(|entry| (entry.tag(Le), entry.val(Le)));
            entries =
                pairs.take_while(|(tag, _)| *tag != elf::DT_NULL).take(2 * MAX_LIBRARIES).collect();
        }
    }
    let Some(&(_, address)) = entries.iter().find(|(tag, _)| *tag == elf::DT_STRTAB) else {
        return Some(needs);
    };
    let strings = segments.iter().filter(|s| s.p_type(Le) == elf::PT_LOAD).find_map(|segment| {
        let offset = address.checked_sub(segment.p_vaddr(Le).into())?;
        segment.data(Le, data).ok()?.get(offset as usize..).filter(|rest| !rest.is_empty())
    })?;
    let string = |offset: u64| {
        let rest = strings.get(offset as usize..)?;
        let end = memchr::memchr(0, &rest[..rest.len().min(1 << 16)])?;
        Some(String::from_utf8_lossy(&rest[..end]).into_owned())
    };
    let mut size_of_strings = 0;
    for (tag, value) in entries {
        match tag {
            elf::DT_STRSZ => size_of_strings = value as usize,
            elf::DT_NEEDED => needs.libraries.push(string(value)?),
            elf::DT_RPATH => needs.rpath = Some(string(value)?),
            elf::DT_RUNPATH => needs.runpath = Some(string(value)?),
            _ => {}
        }
    }
    let names = &strings[..strings.len().min(size_of_strings)];
    if needs.libraries.iter().any(|name| name == "libc.so.6")
        && UNWINDING.iter().any(|name| memchr::memmem::find(names, name.as_bytes()).is_some())
    {
        needs.libraries.push(UNWINDER.into());
    }
    Some(needs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn the_libraries_are_those_that_the_loader_finds() {
        let folder = tempfile::tempdir().unwrap();
        let shell = |script: &str| crate::util::testing::shell(folder.path(), script);
        for width in ["-m64", "-m32"] {
            let listing = shell(&format!(
                "mkdir -p bin lib
                 echo 'int own(void) {{ return 0; }}' | cc {width} -xc - -shared -fPIC -Wl,--no-as-needed -lm -o lib/libown.so
                 echo 'int own(void); int main() {{ return own(); }}' | cc {width} -xc - -Llib -lown '-Wl,-rpath,$ORIGIN/../lib' -o bin/main
                 ldd bin/main"
            ));
            let paths = listing.split_whitespace().filter(|word| word.starts_with('/'));
            let expected: BTreeSet<_> = paths.map(|path| fs::canonicalize(path).unwrap()).collect();
            let found = needed_by(&folder.path().join("bin/main"), "/opt/bin/main").unwrap();
            let hosts = found.iter().map(|(host, _)| fs::canonicalize(host).unwrap());
            assert_eq!(hosts.collect::<BTreeSet<_>>(), expected);
            assert!(found.iter().any(|(_, guest)| guest == "/opt/lib/libown.so"), "{found:?}");
        }
        shell("rm lib/libown.so");
        let error = needed_by(&folder.path().join("bin/main"), "/main").unwrap_err();
        assert!(error.to_string().contains("cannot find libown.so"), "{error}");
    }
}
