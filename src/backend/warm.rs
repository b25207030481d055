//! Warm starts: a guest boots once, as far as its init, and is saved in the cache. Each run restores
//! it and hands it a program. This decides when to restore and when to boot; each host does both its own way.

use super::emulated::{self, EmulatedHost};
use super::kvm::{KvmHost, ReadyGuest, WaitLimit};
use super::{BackendError, Launch};
use crate::image::{Snapshot, SnapshotEntry, SnapshotWriter, WarmImage};
use crate::util::say;
use crate::vmm::VmConfig;
use crate::vmm::devices::Seed;
use std::fs::{self, File};
use std::io::{self, Read};
use std::time::Duration;

/// A boot is given the guest's own timeout, within these bounds. The upper one is less than the
/// emulated host may take to answer.
const SHORTEST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(100);

/// A restored guest that has its run's files, and stands still.
pub enum WarmGuest {
    Native(ReadyGuest),
    Emulated(Box<EmulatedHost>),
}

/// The warm start of one guest.
pub(super) struct WarmStart<'a> {
    /// How the guest would start cold.
    launch: &'a Launch,
    image: &'a WarmImage,
    limit: WaitLimit,
}

impl<'a> WarmStart<'a> {
    pub fn new(launch: &'a Launch, image: &'a WarmImage, interrupted: fn() -> bool) -> Self {
        let time = launch.settings.timeout.unwrap_or(LONGEST_WAIT);
        let limit = WaitLimit { time: time.clamp(SHORTEST_WAIT, LONGEST_WAIT), interrupted };
        Self { launch, image, limit }
    }

    pub fn on_kvm(&self, kvm: &KvmHost) -> Result<WarmGuest, BackendError> {
        // The processor's features and the TSC's rate may differ after a reboot.
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let host = boot_id.map_err(BackendError::io("read the host's boot id"))?;
        let save = |writer| kvm.boot_and_save(&self.boot_launch(), self.limit, writer);
        self.restore(&host, save, |snapshot| {
            let guest = kvm.restore(&self.launch.settings.vm, snapshot)?;
            Ok(WarmGuest::Native(guest.hand_over(seed()?, self.image.files.clone(), self.limit)?))
        })
    }

    pub fn on_emulated_host(&self) -> Result<WarmGuest, BackendError> {
        let outer = emulated::OuterMachine::for_launch(self.launch)?;
        let save = |writer| outer.boot_and_save(self.boot_launch(), self.limit, writer);
        self.restore(&outer.recipe(), save, |snapshot| {
            let mut host = outer.restore(snapshot)?;
            host.hand_over(seed()?, &self.image.files, self.limit)?;
            Ok(WarmGuest::Emulated(host.into()))
        })
    }

    fn boot_launch(&self) -> Launch {
        Launch { initrd: Some(self.image.initrd.clone()), ..self.launch.clone() }
    }

    /// All that shapes the saved guest. Shares are mounted after the restore, so only their number does.
    fn recipe(&self, host: &str) -> String {
        let settings = &self.launch.settings;
        let vm = VmConfig { shares: Vec::new(), ..settings.vm.clone() };
        let files = [self.launch.kernel.sha256(), self.image.initrd.sha256()];
        format!("{:?}", (host, files, &settings.cmdline, vm, settings.vm.shares.len()))
    }

    fn restore(
        &self,
        host: &str,
        save: impl FnOnce(SnapshotWriter) -> Result<(), BackendError>,
        restore: impl Fn(&Snapshot) -> Result<WarmGuest, BackendError>,
    ) -> Result<WarmGuest, BackendError> {
        let entry = SnapshotEntry::new(&self.recipe(host))?;
        let failure = match entry.open().map(|snapshot| restore(&snapshot)) {
            Ok(Ok(guest)) => return Ok(guest),
            Ok(Err(BackendError::Interrupted)) => return Err(BackendError::Interrupted),
            Ok(Err(error)) => Some(error.to_string()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => Some(error.to_string()),
        };
        if let Some(failure) = failure {
            say(format_args!("booting a new guest for --warm, as the saved one failed: {failure}"));
            entry.remove();
        }
        log::debug!("booting a guest to save for warm starts");
        restore(&entry.make(save)?)
    }
}

/// From this side, as the emulated host's own generator is restored too.
fn seed() -> Result<Seed, BackendError> {
    let mut seed = Seed::default();
    let read =
        File::open("/dev/urandom").and_then(|mut file| file.read_exact(seed.as_flattened_mut()));
    read.map_err(BackendError::io("read /dev/urandom"))?;
    Ok(seed)
}
