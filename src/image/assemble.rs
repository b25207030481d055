//! Puts an image together from a manifest and the flags that override it.
//! A guest named by flags alone has an empty manifest.

use std::ffi::OsString;
use std::path::Path;

use super::cmdline::{argument, join};
use super::inputs::{Inputs, Kernel};
use super::linux::{self, Initramfs};
use super::manifest::CrashRule;
use super::root_disk::{self, DiskBoot};
use super::{
    Archive, Blob, Image, ImageError, InitrdFile, NotWarm, Request, Share, WarmImage, blob,
    loader_cache, program, share_options,
};
use crate::util::{path_text, say};

/// What a stock kernel needs in order to mount an ext4 disk, where it is not built in.
const DISK_MODULES: &[&str] = &["virtio_pci", "virtio_blk", "crc32c_generic", "ext4"];
const SHARE_MODULES: &[&str] = &["virtio_pci", "virtiofs"];

pub fn assemble(request: &Request, inputs: &mut Inputs) -> Result<Image, ImageError> {
    let manifest = inputs.manifest;
    let has_manifest = !manifest.path.as_os_str().is_empty();
    let names_files =
        request.kernel.is_some() || request.initrd.is_some() || !request.disks.is_empty();
    let host_root = request.host_root || manifest.host_root;
    let has_shares = !(request.shares.is_empty() && request.writable_shares.is_empty());
    let name = match &request.image {
        _ if has_manifest => Some(manifest.name()),
        Some(name) => Some(name.to_lowercase()),
        None if !request.program.is_empty() || host_root => Some("linux".into()),
        None if names_files => None,
        None if has_shares => Some("linux".into()),
        None => Some("demo".into()),
    };
    let built_in = name.as_deref().filter(|name| !has_manifest && *name != "linux");
    let built_in = built_in.map(Kernel::built_in).transpose()?;
    let freestanding = built_in.is_some() || manifest.is_freestanding();
    let for_linux = !(request.program.is_empty()
        && request.copies.is_empty()
        && request.env.is_empty()
        && request.modules.is_empty());
    if freestanding && (for_linux || host_root || request.disk_kernel) {
        return Err(ImageError::NotLinux { name: name.unwrap_or_default() });
    }
    let disk_boot = DiskBoot::find(request, manifest)?;
    let kernel = match (&request.kernel, built_in) {
        (Some(path), built_in) => {
            Kernel { profile: built_in.and_then(|guest| guest.profile), ..Kernel::from_file(path)? }
        }
        (None, Some(built_in)) => built_in,
        (None, None) => disk_boot.as_ref().map_or_else(|| inputs.kernel(), DiskBoot::kernel)?,
    };

    let mut image = settings(request, inputs, &kernel)?;
    let runs_program = !request.program.is_empty() || manifest.command.is_some();
    if let Some(disk_boot) = disk_boot {
        let needs_our_init =
            for_linux || host_root || request.results || manifest.is_for_our_init();
        disk_boot.prepare(&mut image, needs_our_init)?;
    }
    let brings_no_userland = kernel.linux.is_some() && image.initrd.is_none();
    let with_our_init = runs_program
        || host_root
        || (!has_manifest && name.as_deref() == Some("linux"))
        || (brings_no_userland && (has_manifest || !image.disks.is_empty()));
    let wants_warm = request.warm || manifest.warm;
    let (ours, archive) = if with_our_init {
        let (booted, whole) = initramfs(request, inputs, &kernel, &image)?;
        let judges_warnings = manifest
            .expect
            .crash
            .as_ref()
            .is_some_and(|rule| *rule.get_ref() <= CrashRule::Warning);
        image.warm = wants_warm.then(|| match judges_warnings && !manifest.modules.is_empty() {
            true => Err(NotWarm::ModuleWarnings),
            false => warm_image(&kernel, &image, booted, &whole),
        });
        (linux::CMDLINE, Some(whole.finish()))
    } else {
        let reason = if kernel.linux.is_some() { NotWarm::OwnInit } else { NotWarm::NotLinux };
        image.warm = wants_warm.then_some(Err(reason));
        let on_disk = kernel.linux.is_some() && !image.disks.is_empty();
        let root = if on_disk && argument(&image.cmdline, "root").is_none() {
            "root=/dev/vda rw"
        } else {
            ""
        };
        for (index, share) in image.shares.iter().enumerate() {
            say(format_args!(
                "the guest has its own init, which must mount the share: mount -t virtiofs {} {}",
                Share::tag(index),
                share.guest
            ));
        }
        (root, extra_files(request, inputs)?)
    };
    if let Some(archive) = archive {
        image.initrd = Some(append(image.initrd, archive));
    }
    image.cmdline = join([ours, &image.cmdline]);
    if let Some(name) = &request.terminal
        && kernel.linux.is_some()
        && !with_our_init
    {
        // Linux puts an argument that it does not know into init's environment.
        image.cmdline = join([&format!("TERM={name}"), &image.cmdline]);
    }
    // On a terminal, a program's output is part of the console's.
    let runs_program = runs_program && request.terminal.is_none();
    image.sha256 = Some(blob::sha256(image.description().as_bytes()));
    Ok(Image { name, runs_program, has_our_init: with_our_init, ..image })
}

/// The image without anything that we add to it.
fn settings(request: &Request, inputs: &mut Inputs, kernel: &Kernel) -> Result<Image, ImageError> {
    let manifest = inputs.manifest;
    let initrd = match (&request.initrd, &manifest.initrd) {
        (Some(path), _) => Some(Blob::open(path)?),
        (None, written) => written.as_deref().map(|path| inputs.open(path)).transpose()?,
    };
    let initrd_path =
        request.initrd.clone().or_else(|| Some(inputs.path(manifest.initrd.as_ref()?)));
    let mut boot_modules = Vec::new();
    for module in &manifest.boot_module {
        let cmdline = module.cmdline.clone().unwrap_or_else(|| module.from.display().to_string());
        boot_modules.push((inputs.open(&module.from)?, cmdline));
    }
    for text in &request.boot_modules {
        let file = text
            .split_once(' ')
            .filter(|_| !path_text::decode(text).exists())
            .map_or(&**text, |(file, _)| file);
        boot_modules.push((Blob::open(&path_text::decode(file))?, text.clone()));
    }
    let disks = root_disk::disks(request, manifest);
    let own_disks = if request.disks.is_empty() { &disks[..] } else { &[] };
    let profile = match &manifest.os_profile {
        Some(path) => {
            inputs.open(path)?;
            Some(super::manifest::read_text(&inputs.path(path))?)
        }
        None => kernel.profile.map(str::to_owned),
    };
    let features = manifest.cpu_features.iter().flat_map(|list| list.split(','));
    Ok(Image {
        name: None,
        sha256: None,
        kernel: kernel.bytes.clone(),
        initrd_file: initrd_path
            .zip(initrd.clone())
            .map(|(path, bytes)| InitrdFile { path, bytes }),
        initrd,
        cmdline: join([&manifest.cmdline, request.cmdline.as_deref().unwrap_or_default()]),
        boot_modules,
        disk_sha256: root_disk::hashes(own_disks, inputs)?,
        disks,
        write_disk: request.write_disk,
        shares: share_options::shares(request, manifest)?,
        profile,
        runs_program: false,
        has_our_init: false,
        cpus: manifest.cpus.map(u16::from),
        memory: manifest.memory.map(|size| size.0),
        cpu_features: features.map(|feature| feature.trim().to_lowercase()).collect(),
        timeout: manifest.timeout.map(|time| time.0),
        warm: None,
    })
}

/// `image` has no initrd yet but the user's own.
fn warm_image(
    kernel: &Kernel,
    image: &Image,
    booted: Archive,
    whole: &Archive,
) -> Result<WarmImage, NotWarm> {
    if kernel.linux.is_none() {
        return Err(NotWarm::NotLinux);
    }
    // The saved kernel would have read the disk as it was then.
    if !image.disks.is_empty() {
        return Err(NotWarm::Disk);
    }
    let warm = WarmImage::split(booted, whole)?;
    Ok(WarmImage { initrd: append(image.initrd.clone(), warm.initrd.to_vec()), ..warm })
}

/// The kernel unpacks one archive after another, each starting on a four-byte boundary.
fn append(initrd: Option<Blob>, archive: Vec<u8>) -> Blob {
    let Some(initrd) = initrd else { return Blob::new(archive) };
    let mut both = initrd.to_vec();
    // Four zero bytes also end an lz4 stream, which has no end mark of its own.
    both.resize(both.len().next_multiple_of(4) + 4, 0);
    both.extend(archive);
    Blob::new(both)
}

/// Files for a guest that has its own init.
fn extra_files(request: &Request, inputs: &mut Inputs) -> Result<Option<Vec<u8>>, ImageError> {
    let manifest = inputs.manifest;
    if !(request.env.is_empty()
        && manifest.env.is_empty()
        && request.modules.is_empty()
        && manifest.modules.is_empty())
    {
        return Err(ImageError::NeedsOurInit);
    }
    if request.copies.is_empty() && manifest.file.is_empty() && manifest.program.is_empty() {
        return Ok(None);
    }
    let mut archive = Archive::new();
    inputs.add_contents(&mut archive)?;
    program::copy_arguments(&mut archive, &request.copies, false)?;
    Ok(Some(archive.finish()))
}

/// The archive that boots for a warm start, and the whole one.
fn initramfs(
    request: &Request,
    inputs: &mut Inputs,
    kernel: &Kernel,
    image: &Image,
) -> Result<(Archive, Archive), ImageError> {
    let manifest = inputs.manifest;
    let host_root = image.shares.iter().any(Share::is_host_root);
    let on_disk = !image.disks.is_empty() && !host_root;
    let mut initramfs = Initramfs::new(&inputs.busybox()?)?;
    let mut booted = initramfs.clone();
    if host_root {
        initramfs.start_as_on_host(share_options::working_folder(request, manifest)?);
    }
    let mut places = inputs.add_contents(&mut initramfs.archive)?;
    // Any other root has its own libraries and loader cache.
    let is_whole_root = image.initrd.is_none() && !on_disk && !host_root;
    places.extend(program::copy_arguments(&mut initramfs.archive, &request.copies, is_whole_root)?);
    share_options::check_copies(&image.shares, &places)?;
    let variables = manifest.env.iter().map(|(name, value)| format!("{name}={value}"));
    for setting in variables.chain(request.env.iter().cloned()) {
        initramfs.set_variable(&setting)?;
    }

    let names: Vec<_> =
        manifest.modules.iter().chain(&request.modules).map(String::as_str).collect();
    if let Some(linux) = &kernel.linux {
        for (name, bytes) in linux.modules_with(&names, &drivers(image))? {
            let module = Blob::new(bytes);
            if linux.package.is_none() && request.kernel.is_none() && request.modules.is_empty() {
                inputs.note_module(&name, &module);
            }
            booted.load_module(&name, module.clone());
            initramfs.load_module(&name, module);
        }
    } else if !names.is_empty() {
        return Err(ImageError::ModulesWithoutLinux);
    }

    if on_disk {
        initramfs.mount_root(root_disk::root_device(&image.cmdline, &image.disks)?);
        for place in &places {
            initramfs.keep_over_disk(place);
        }
    }
    initramfs.follow_flags(request);
    for (index, share) in image.shares.iter().enumerate() {
        initramfs.mount_share(index, share);
    }
    if host_root {
        for place in &places {
            initramfs.keep_over_host_root(place);
        }
    }
    let in_guest = |words: &[String]| words.iter().map(OsString::from).collect::<Vec<_>>();
    match (request.program.first().map(Path::new), &manifest.command) {
        (Some(_), _) if host_root => initramfs.run_guest_program(&request.program),
        // The disk has its own programs, but a relative path can only mean the host's.
        (Some(name), _) if on_disk && (name.is_absolute() || name.components().count() == 1) => {
            initramfs.run_guest_program(&request.program);
        }
        (Some(_), _) => initramfs.run_host_program(&request.program)?,
        (None, Some(command)) => initramfs.run_guest_program(&in_guest(&command.0)),
        (None, None) if on_disk => {
            initramfs.run_init(argument(&image.cmdline, "init").unwrap_or("/sbin/init"))
        }
        (None, None) => initramfs.run_shell(),
    }
    // A manifest's image stays as its lock has it.
    if is_whole_root && !(request.copies.is_empty() && request.program.is_empty()) {
        loader_cache::add_to(&mut initramfs.archive);
    }
    Ok((booted.finish_for_warm_start(), initramfs.finish()))
}

/// The modules for the image's disks and shares, which are loaded if the kernel has them.
fn drivers(image: &Image) -> Vec<&'static str> {
    let mut names = Vec::new();
    if !image.disks.is_empty() {
        names.extend(DISK_MODULES);
    }
    if !image.shares.is_empty() {
        names.extend(SHARE_MODULES);
    }
    if image.shares.iter().any(Share::is_host_root) {
        names.push("overlay");
    }
    names
}
