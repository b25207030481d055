//! Where a guest runs: choosing between this machine's KVM and the emulated host.

use super::emulated::{self, EmulatedHost};
use super::error::KvmLimit;
use super::kvm::KvmHost;
use super::warm::{WarmGuest, WarmStart};
use super::{BackendError, Launch, Machine};
use crate::capture::OsConfig;
use crate::image::{Blob, WarmImage};
use crate::trace::HostKind;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum HostChoice {
    #[default]
    Auto,
    Native,
    Emulated,
}

/// Each host is set up when it is first needed. They run one guest at a time, and can run another
/// once that one's [`Machine`] is dropped.
#[derive(Default)]
pub struct Hosts {
    native: Option<KvmHost>,
    emulated: Option<EmulatedHost>,
}

impl Hosts {
    /// The host for this guest and, where `auto` passed over this machine's KVM, why.
    pub fn choose(
        &mut self,
        choice: HostChoice,
        launch: &Launch,
        steps_programs: bool,
    ) -> Result<(HostKind, Option<String>), BackendError> {
        if choice == HostChoice::Emulated {
            return Ok((HostKind::Emulated, None));
        }
        let auto = choice == HostChoice::Auto;
        let kvm = match self.native() {
            Err(error) if auto => return Ok((HostKind::Emulated, Some(error.to_string()))),
            opened => opened?,
        };
        let limit = if launch.settings.is_linux && !kvm.capabilities.linux {
            KvmLimit::Linux
        } else if steps_programs && !kvm.can_step_programs()? {
            KvmLimit::ProgramSteps
        } else if auto
            && launch.starts_in_32_bit_mode()
            && !kvm.has_32_bit_paging(&launch.settings.vm)?
            // Without QEMU, the guest gets its chance on KVM.
            && emulated::is_installed()
        {
            KvmLimit::LegacyPaging
        } else {
            return Ok((HostKind::Native, None));
        };
        if !auto {
            return Err(BackendError::Unsuitable(limit));
        }
        Ok((HostKind::Emulated, Some(format!("this machine's KVM {limit}"))))
    }

    /// Returns once the guest has started.
    pub fn start(&mut self, host: HostKind, launch: Launch) -> Result<Machine, BackendError> {
        if host == HostKind::Native {
            return self.native()?.start(launch);
        }
        self.emulated.take_if(|running| !running.can_take(&launch));
        match &mut self.emulated {
            Some(running) => running.start(launch),
            None => self.emulated.insert(EmulatedHost::boot(&launch)?).start(launch),
        }
    }

    /// Restores the saved guest for `launch`, after booting and saving one if there is none.
    pub fn restore(
        &mut self,
        host: HostKind,
        launch: &Launch,
        image: &WarmImage,
        interrupted: fn() -> bool,
    ) -> Result<WarmGuest, BackendError> {
        let start = WarmStart::new(launch, image, interrupted);
        if host == HostKind::Native {
            return start.on_kvm(self.native()?);
        }
        self.emulated = None;
        start.on_emulated_host()
    }

    /// Returns once the guest has gone on.
    pub fn start_warm(
        &mut self,
        guest: WarmGuest,
        mut launch: Launch,
    ) -> Result<Machine, BackendError> {
        // Only a kernel with an OS profile is read again.
        if matches!(launch.settings.os, OsConfig::Linux(_)) {
            launch.kernel = Blob::new([]);
        }
        launch.initrd = None;
        match guest {
            WarmGuest::Native(guest) => self.native()?.start_ready(guest, launch),
            WarmGuest::Emulated(host) => self.emulated.insert(*host).start(launch),
        }
    }

    fn native(&mut self) -> Result<&mut KvmHost, BackendError> {
        let kvm = self.native.take().map_or_else(KvmHost::open, Ok)?;
        Ok(self.native.insert(kvm))
    }
}
