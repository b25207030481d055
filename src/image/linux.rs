//! The initramfs of the `linux` image: busybox, our init (`guest-images/linux`), and the orders
//! that tell init what to run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::error::ProgramError;
use super::guest_path::{WORK, in_guest};
use super::{Archive, Blob, ImageError, Request, Share, builtin, program};
use crate::util::path_text;

/// The kernel arguments that start our init.
pub const CMDLINE: &str = "rdinit=/.guestscope/init quiet cryptomgr.notests";
pub const INIT_PATH: &str = "/.guestscope/init";
const ORDERS: &str = "/.guestscope/orders";
const RESULTS: &str = "/results";
const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// What the host's programs need in order to find the same files as they do there.
const HOST_VARIABLES: [&str; 4] = ["PATH", "HOME", "LANG", "LD_LIBRARY_PATH"];

/// Busybox keeps its applets' names as one sorted run of strings, which starts with `[`.
fn applets(busybox: &[u8]) -> Vec<&str> {
    let run = |start: usize| {
        let mut names: Vec<&str> = Vec::new();
        for name in
            busybox[start..].split(|byte| *byte == 0).map_while(|name| str::from_utf8(name).ok())
        {
            let plain =
                name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"[-_.".contains(&byte));
            if !plain || name <= names.last().copied().unwrap_or_default() {
                break;
            }
            names.push(name);
        }
        names
    };
    memchr::memmem::find_iter(busybox, b"[\0[[\0").map(run).max_by_key(Vec::len).unwrap_or_default()
}

#[derive(Clone)]
pub struct Initramfs {
    pub archive: Archive,
    variables: BTreeMap<String, OsString>,
    orders: Vec<u8>,
    /// Where the program starts.
    folder: String,
}

impl Initramfs {
    pub fn new(busybox: &Path) -> Result<Self, ImageError> {
        let mut archive = Archive::new();
        for folder in ["/proc", "/sys", "/tmp", "/root", "/run", "/mnt", "/var/tmp", WORK, RESULTS]
        {
            archive.add_dir(folder);
        }
        for name in applets(&Blob::open(busybox)?) {
            archive.add_symlink(&format!("/bin/{name}"), "busybox");
        }
        archive.add_symlink("/usr/bin/env", "/bin/busybox");
        archive.add_program(busybox, "/bin/busybox")?;
        archive.add_blob(INIT_PATH, 0o755, Blob::new(builtin::INIT));
        archive.add_file("/etc/passwd", 0o644, b"root:x:0:0:root:/root:/bin/sh\n".into());
        archive.add_file("/etc/group", 0o644, b"root:x:0:\n".into());
        archive.add_file("/etc/hosts", 0o644, b"127.0.0.1 localhost guest\n".into());
        let variables = [("PATH", PATH), ("HOME", "/root")];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.into())).into();
        Ok(Self { archive, variables, orders: Vec::new(), folder: WORK.into() })
    }

    /// The letters are those of `enum order` in init.c.
    fn order(&mut self, letter: u8, text: impl AsRef<[u8]>) {
        self.orders.push(letter);
        self.orders.extend_from_slice(text.as_ref());
        self.orders.push(0);
    }

    fn order_path(&mut self, letter: u8, path: &str) {
        self.order(letter, path_text::bytes(path));
    }

    /// `NAME=VALUE`, or `NAME` for the value that it has here.
    pub fn set_variable(&mut self, setting: &str) -> Result<(), ImageError> {
        let (name, value) = match setting.split_once('=') {
            Some((name, value)) => (name, Some(path_text::decode(value).into())),
            None => (setting, std::env::var_os(setting)),
        };
        let Some(value) = value.filter(|_| !name.is_empty()) else {
            return Err(ImageError::Variable { setting: setting.to_owned() });
        };
        self.variables.insert(name.to_owned(), value);
        Ok(())
    }

    pub fn load_module(&mut self, name: &str, module: Blob) {
        let path = format!("/.guestscope/{name}.ko");
        self.archive.add_blob(&path, 0o644, module);
        self.order(b'm', path);
    }

    /// Where the guest's `PATH` leads for this name.
    fn look_up(&self, name: &str) -> Option<String> {
        match name.contains('/') {
            true => Some(in_guest(name)).filter(|path| self.archive.contains(path)),
            false => PATH
                .split(':')
                .map(|folder| format!("{folder}/{name}"))
                .find(|path| self.archive.contains(path)),
        }
    }

    /// Runs the host's program of this name or, if it has none, the guest's.
    pub fn run_host_program(&mut self, command: &[OsString]) -> Result<(), ImageError> {
        let name = Path::new(command.first().map_or("".as_ref(), OsString::as_os_str));
        let text = &path_text::encode(name);
        let host = if text.contains('/') {
            name.exists().then(|| name.to_owned())
        } else {
            program::on_path(name)
        };
        let guest = if let Some(host) = host {
            let guest = program::default_place(&host)?;
            program::add_runnable(&mut self.archive, &host, &guest)?;
            guest
        } else {
            let cause = match name.exists() {
                true => ProgramError::NotInPath(text.to_owned()),
                false => ProgramError::NotFound,
            };
            let found = self.look_up(text).filter(|path| !self.archive.is_dir(path));
            found.ok_or(ImageError::Program { path: name.to_owned(), cause })?
        };
        self.run([path_text::bytes(&guest)], command);
        Ok(())
    }

    /// Runs a program that is in the guest already, on the disk if there is one.
    pub fn run_guest_program(&mut self, command: &[OsString]) {
        let name = command.first().cloned().unwrap_or_default();
        if name.as_bytes().contains(&b'/') {
            return self.run([name.as_bytes()], command);
        }
        let path = self.variables.get("PATH").cloned().unwrap_or_default();
        let folders = std::env::split_paths(&path);
        self.run(folders.map(|folder| folder.join(&name).into_os_string().into_vec()), command);
    }

    /// Makes the disk the root. `device` is empty if init is to find the partition.
    pub fn mount_root(&mut self, device: &str) {
        self.order(b'd', device);
    }

    /// Mounts the share with this index.
    pub fn mount_share(&mut self, index: usize, share: &Share) {
        let access = if share.writable { 'w' } else { 'r' };
        let letter = if share.is_host_root() { b'h' } else { b's' };
        self.order_path(letter, &format!("{} {access}{}", Share::tag(index), share.guest));
    }

    /// Starts the program as it would start on the host, in `folder`.
    pub fn start_as_on_host(&mut self, folder: String) {
        self.folder = folder;
        for name in HOST_VARIABLES {
            self.variables.extend(std::env::var_os(name).map(|value| (name.to_owned(), value)));
        }
    }

    /// Keeps a file or folder in view once the host's files are the root.
    pub fn keep_over_host_root(&mut self, place: &str) {
        self.order_path(b'k', place);
    }

    /// Keeps a file or folder in view once the disk is the root.
    pub fn keep_over_disk(&mut self, place: &str) {
        self.order_path(b'k', if place.starts_with(&format!("{WORK}/")) { WORK } else { place });
    }

    /// Tells init of `--interactive`, `--results` and `--write-disk`.
    pub fn follow_flags(&mut self, request: &Request) {
        if let Some(name) = &request.terminal {
            self.variables.entry("TERM".into()).or_insert_with(|| name.into());
            self.order(b't', "");
            self.order(b'T', "");
        }
        if request.results {
            self.order(b'R', "");
        }
        if request.write_disk {
            self.order(b'W', "");
        }
    }

    /// Hands process 1 over to the disk's own init.
    pub fn run_init(&mut self, path: &str) {
        self.order(b'i', "");
        self.run([path], &[path.into()]);
    }

    /// An interactive shell on the serial console.
    pub fn run_shell(&mut self) {
        self.variables.entry("TERM".into()).or_insert_with(|| "vt100".into());
        self.order(b't', "");
        self.run(["/bin/sh"], &["sh".into()]);
    }

    /// Runs the first of `paths` that exists.
    fn run(&mut self, paths: impl IntoIterator<Item: AsRef<[u8]>>, command: &[OsString]) {
        for path in paths {
            self.order(b'x', path);
        }
        for argument in command {
            self.order(b'a', argument.as_bytes());
        }
    }

    /// The archive of a guest that loads its modules, and then waits for the rest of its files.
    pub fn finish_for_warm_start(mut self) -> Archive {
        self.order(b'w', "");
        self.archive.add_file(ORDERS, 0o644, self.orders);
        self.archive
    }

    pub fn finish(mut self) -> Archive {
        for (name, value) in std::mem::take(&mut self.variables) {
            self.order(b'e', [name.as_bytes(), b"=", value.as_bytes()].concat());
        }
        self.order_path(b'c', &self.folder.clone());
        self.order(b'r', RESULTS);
        self.archive.add_file(ORDERS, 0o644, self.orders);
        self.archive
    }
}
