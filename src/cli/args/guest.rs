//! The flags that name a guest to start.

use super::text_with_path;
use crate::backend::{HostChoice, Launch, Overrides, emulated};
use crate::cli::messages::{warn_all_ignored, warn_ignored};
use crate::cli::{console::ConsoleOptions, interactive, outputs};
use crate::image;
use crate::session::{Guest, NewGuest};
use crate::util::overwrite;
use crate::vmm::boot::Kernel;
use std::{ffi::OsString, path::PathBuf, time::Duration};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Guest")]
pub struct GuestArgs {
    /// A built-in image or a manifest [default: demo, or linux with a PROGRAM]
    #[arg(long, value_name = "NAME|FILE.toml", value_parser = text_with_path())]
    image: Option<String>,
    /// A bzImage (vmlinuz), a vmlinux, a Multiboot kernel or a freestanding ELF kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Appended to the kernel arguments that guestscope needs
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// A raw or qcow2 disk image; the first is the root. The guest's writes are discarded at the end
    #[arg(long, value_name = "FILE")]
    disk: Vec<PathBuf>,
    /// Save the guest's writes to the --disk files
    #[arg(long, requires = "disk")]
    write_disk: bool,
    /// Boot the newest kernel and its initrd in the disk's /boot
    #[arg(long, conflicts_with = "kernel")]
    disk_kernel: bool,
    /// Let a qcow2 image use backing and data files in this folder, besides its own
    #[arg(long, value_name = "FOLDER")]
    allow_backing: Vec<PathBuf>,
    /// Load this Linux kernel module at boot
    #[arg(long = "module", value_name = "NAME", value_delimiter = ',')]
    modules: Vec<String>,
    /// A module for a Multiboot kernel
    #[arg(long = "boot-module", value_name = "'FILE [ARGS]'", value_parser = text_with_path())]
    boot_modules: Vec<String>,
    /// The number of vCPUs [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(crate::vmm::MAX_CPUS)))]
    cpus: Option<u16>,
    /// CPU features to hide (-smep) or to require (+la57)
    #[arg(long, value_name = "LIST", value_delimiter = ',', allow_hyphen_values = true)]
    cpu_features: Vec<String>,
    /// The guest's RAM, such as 256M or 5G [default: 512M for Linux, else 128M]
    #[arg(long, value_name = "SIZE", value_parser = image::parse_size)]
    memory: Option<u64>,
    /// Stop the guest after this long, such as 30s, with exit status 124
    #[arg(long, value_name = "T", value_parser = image::parse_time)]
    timeout: Option<Duration>,
    /// Restore a cached Linux guest that has booted already, and run PROGRAM in it
    #[arg(long)]
    warm: bool,
    /// Write the guest's console to this file instead of standard output
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// Give the guest this terminal, with Ctrl-C, the window's size and TERM; Ctrl-A X leaves
    #[arg(long, conflicts_with = "console")]
    interactive: bool,
    /// Let `inspect`, `record` and `top` reach this guest with --vm NAME
    #[arg(long, value_name = "NAME")]
    listen: Option<String>,
    /// Wait for gdb at the first instruction, on a Unix socket's path, a loopback PORT or HOST:PORT
    #[arg(long, value_name = "ADDRESS", value_parser = text_with_path())]
    gdb: Option<String>,
    /// A vmlinux with DWARF, for a kernel without BTF
    #[arg(long, value_name = "FILE")]
    pub vmlinux: Option<PathBuf>,
    /// An OS profile, which describes the tasks of a kernel that is not Linux
    #[arg(long, value_name = "FILE")]
    os_profile: Option<PathBuf>,
    /// Where the guest runs
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    host: HostChoice,
    /// The emulated host's own kernel, which needs kvm-amd [default: the stock kernel]
    #[arg(long, value_name = "FILE")]
    outer_kernel: Option<PathBuf>,
    /// Copy a file or folder from the host into the guest
    #[arg(long = "copy", value_name = "HOST[:GUEST]", value_parser = text_with_path())]
    copies: Vec<String>,
    /// Give the guest this machine's files as its root, under a layer that takes its writes and is discarded
    #[arg(long)]
    host_root: bool,
    /// Let the guest read a folder of the host
    #[arg(long = "share", value_name = "HOST[:GUEST]", value_parser = text_with_path())]
    shares: Vec<String>,
    /// Let the guest read and write a folder of the host
    #[arg(long = "share-rw", value_name = "HOST[:GUEST]", value_parser = text_with_path())]
    writable_shares: Vec<String>,
    /// Set an environment variable for the program; NAME alone copies the host's value
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = text_with_path())]
    env: Vec<String>,
    /// Copy the files that the program leaves in /results to this folder
    #[arg(long, value_name = "FOLDER")]
    results: Option<PathBuf>,
    /// A program of the host to run in a Linux guest, with its arguments
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

impl GuestArgs {
    /// Those that mean nothing for another VMM's guest.
    pub fn launch_flags() -> Vec<clap::Id> {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("guest"));
        let all = command.get_arguments().map(clap::Arg::get_id);
        all.filter(|id| id.as_str() != "vmlinux").cloned().collect()
    }

    /// For a command that records nothing.
    pub fn warn_of_flags_for_recording(&self) {
        if self.listen.is_none() && self.gdb.is_none() {
            let flags = [
                ("--vmlinux", self.vmlinux.is_some()),
                ("--os-profile", self.os_profile.is_some()),
            ];
            warn_all_ignored(&flags, "by `run` without --listen or --gdb");
        }
    }

    /// The guest, and where its output goes.
    pub fn resolve(self) -> anyhow::Result<(Guest, ConsoleOptions)> {
        let Self { image, kernel, initrd, cmdline, copies, env, program, .. } = self;
        let kernel_name = kernel.clone();
        let names_program = !program.is_empty();
        let request = image::Request {
            image,
            kernel,
            initrd,
            cmdline,
            copies,
            env,
            program,
            disks: self.disk,
            allow_backing: self.allow_backing,
            disk_kernel: self.disk_kernel,
            write_disk: self.write_disk,
            results: self.results.is_some(),
            terminal: self.interactive.then(interactive::terminal_name),
            host_root: self.host_root,
            shares: self.shares,
            writable_shares: self.writable_shares,
            modules: self.modules,
            boot_modules: self.boot_modules,
            warm: self.warm,
        };
        let image = image::resolve(&request)?;
        warn_of_ignored_flags(&request, &image);
        let names_outer_kernel = self.outer_kernel.is_some();
        emulated::note_outer_kernel(self.outer_kernel.as_deref());
        overwrite::note_input("/dev/stdin".as_ref());
        anyhow::ensure!(
            self.results.is_none() || image.has_our_init,
            "--results needs guestscope's own init, which sends the files: give `-- PROGRAM`, `--image linux`, or a --disk without --initrd"
        );
        let Self { cpus, memory, cpu_features, timeout, vmlinux, os_profile, .. } = self;
        let launch = Launch::new(
            &image,
            &Overrides {
                kernel_name,
                cpus,
                memory,
                cpu_features,
                timeout,
                vmlinux,
                os_profile,
                outer_kernel: self.outer_kernel,
            },
        )?;
        for disk in request.disks.iter().filter(|_| request.write_disk) {
            overwrite::check_update(disk)
                .map_err(|conflict| outputs::refusal("--write-disk", disk, &conflict))?;
        }
        let console = ConsoleOptions {
            initrd: image.initrd_file.clone().filter(|_| launch.settings.is_linux),
            names_outer_kernel,
            file: self.console,
            results: self.results,
            runs_program: launch.settings.runs_program,
            program_is_copied: names_program
                && image.disks.is_empty()
                && !image.shares.iter().any(image::Share::is_host_root),
            timeout: launch.settings.timeout,
            interactive: self.interactive,
            is_linux: launch.settings.is_linux,
            disks: launch.settings.vm.disks.clone(),
        };
        let guest = NewGuest { image, launch, host: self.host, listen: self.listen, gdb: self.gdb };
        Ok((Guest::New(Box::new(guest)), console))
    }
}

fn warn_of_ignored_flags(request: &image::Request, image: &image::Image) {
    if !request.allow_backing.is_empty() && image.disks.is_empty() {
        warn_ignored("--allow-backing", "without a disk");
    }
    let Ok(kernel) = Kernel::recognise(&image.kernel) else { return };
    if !kernel.is_linux() {
        let flags = [
            ("PROGRAM", !request.program.is_empty()),
            ("--env", !request.env.is_empty()),
            ("--host-root", request.host_root),
            ("--results", request.results),
        ];
        warn_all_ignored(&flags, "for a kernel that is not Linux");
    }
    if !kernel.takes_initrd() {
        let flags = [
            ("--initrd", request.initrd.is_some()),
            ("--copy", !request.copies.is_empty()),
            ("--cmdline", request.cmdline.is_some() && !kernel.takes_cmdline()),
        ];
        warn_all_ignored(&flags, "for this kernel, which has no Multiboot header or PVH note");
    }
}
