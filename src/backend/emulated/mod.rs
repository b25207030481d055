//! The emulated host. QEMU's emulator offers SVM with nested paging; a stock kernel inside it loads
//! its own kvm-amd, and this very binary runs there as the VMM, behind a virtio-serial port.

mod agent;
mod cmpxchg16b;
mod disk;
mod keepalive;
mod outer;
mod qemu;
mod qmp;
mod saved;
mod shares;
mod suspend;
mod warm;

pub use suspend::while_suspended;
pub use warm::OuterMachine;

use super::wire::Frame;
use super::{BackendError, Launch, Machine, Reply, remote};
use crate::image::{Cache, KernelPackage, release_of};
use crate::util::spawn;
use outer::OuterKernel;
use qemu::{Qemu, Ram};
use qmp::TIMEOUT;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

/// What the outer kernel and our own process need besides the guest and its files.
const OUTER_MEMORY: u64 = 320 << 20;

/// Notes the kernel that a flag or the environment names as an input, before any host reads it.
pub fn note_outer_kernel(flag: Option<&std::path::Path>) {
    if let Some(path) = outer::kernel_file(flag) {
        crate::util::overwrite::note_input(&path);
    }
}

pub fn is_installed() -> bool {
    qemu::locate().is_ok()
}

/// The kernel that the emulated host boots when no flag names one.
pub fn default_kernel() -> Result<KernelPackage, BackendError> {
    Ok(OuterKernel::find(&Cache::open()?, outer::kernel_file(None).as_deref())?.linux)
}

pub struct EmulatedHost {
    qemu: Qemu,
    memory: u64,
    /// The file that the user named in place of the stock kernel.
    kernel_file: Option<PathBuf>,
    /// Says, when the last guest is gone, whether the host is idle.
    idle: Option<mpsc::Receiver<bool>>,
}

/// Few sizes, as each has a saved state of its own. QEMU takes memory only as it is touched.
fn memory_for(launch: &Launch) -> u64 {
    let files =
        (launch.kernel.len() + launch.initrd.as_ref().map_or(0, |initrd| initrd.len())) as u64;
    let files = files + launch.settings.modules.iter().map(|(length, _)| length).sum::<u64>();
    let needed = launch.settings.vm.memory + launch.settings.vm.memory / 32 + files + OUTER_MEMORY;
    needed.next_power_of_two().max(1 << 30)
}

impl EmulatedHost {
    /// A host that is large enough for `launch`.
    pub fn boot(launch: &Launch) -> Result<Self, BackendError> {
        let memory = memory_for(launch);
        let kernel_file = outer::kernel_file(launch.settings.outer_kernel.as_deref());
        let agent = outer::agent_archive()?;

        let connect = |qemu| start_agent(qemu, &agent);
        let recipe = saved::OuterRecipe::find(memory, kernel_file.as_deref())?;
        let qemu = saved::start_outer_machine(&recipe, Ram::Anonymous(memory), connect)?;
        Ok(Self { qemu, memory, kernel_file, idle: None })
    }

    /// Waits for the last guest to be taken down, and says whether `launch` can run here next.
    pub fn can_take(&mut self, launch: &Launch) -> bool {
        let idle = self.idle.take();
        idle.is_none_or(|idle| idle.recv_timeout(Duration::from_secs(10)) == Ok(true))
            && memory_for(launch) <= self.memory
            && outer::kernel_file(launch.settings.outer_kernel.as_deref()) == self.kernel_file
    }

    /// Leads the guest's disks and shares through their ports, and works around this QEMU.
    fn adapt(&mut self, launch: &mut Launch) -> Result<(), BackendError> {
        let settings = &mut launch.settings;
        self.qemu.drive.insert(&mut settings.vm.disks)?;
        self.qemu.shares.insert(&mut settings.vm)?;
        if settings.is_linux {
            let release = release_of(&launch.kernel);
            let qemu_major = self.qemu.qmp.major_version;
            settings.cmdline =
                cmpxchg16b::cmdline(&settings.cmdline, release.as_deref(), qemu_major);
        }
        Ok(())
    }

    pub fn start(&mut self, mut launch: Launch) -> Result<Machine, BackendError> {
        self.adapt(&mut launch)?;
        let log = self.qemu.log.clone();
        match send_launch(&mut self.qemu.port, launch) {
            Ok(Frame::Reply(Reply::Failed(reason))) => return Err(BackendError::Reported(reason)),
            Ok(_) => {}
            Err(error) => return Err(log.port_error("did not start the guest", &error)),
        }
        let explain =
            move |error| log.port_error("ended while the guest was running", &error).to_string();
        let (machine, reader) = remote::connect(&self.qemu.port, explain)?;
        let (report, idle) = mpsc::channel();
        spawn("idle", move || report.send(reader.join().unwrap_or(false)))?;
        self.idle = Some(idle);
        keepalive::start(machine.control.clone())?;
        Ok(machine)
    }
}

/// Sends the archive with our binary, and waits until that runs.
fn start_agent(mut qemu: Qemu, archive: &[u8]) -> Result<Qemu, BackendError> {
    match qemu.port.write_all(archive).and_then(|()| Frame::read(&mut qemu.port)) {
        Ok(Frame::Idle) => Ok(qemu),
        Ok(Frame::Reply(Reply::Failed(why))) => {
            Err(qemu.failure(format!("cannot run guests: {why}")))
        }
        Ok(_) => Err(qemu.failure("did not start: its first message was unexpected".into())),
        Err(error) => Err(qemu.log.port_error("did not start", &error)),
    }
}

/// Sends a guest to the agent, and returns its answer.
fn send_launch(port: &mut UnixStream, launch: Launch) -> io::Result<Frame> {
    port.set_read_timeout(Some(TIMEOUT))?;
    write_launch(port, launch)?;
    let answer = Frame::read(port)?;
    port.set_read_timeout(None).map(|()| answer)
}

fn write_launch(port: &mut UnixStream, launch: Launch) -> io::Result<()> {
    let Launch { settings, kernel, initrd, modules } = launch;
    let initrd_length = initrd.as_ref().map(|initrd| initrd.len() as u64);
    Frame::Launch(Box::new(settings), kernel.len() as u64, initrd_length, SystemTime::now())
        .write(port)?;
    for file in [&kernel].into_iter().chain(&initrd).chain(&modules) {
        port.write_all(file)?;
    }
    Ok(())
}
