//! This machine's KVM: what it can do, and starting a guest on it.

use super::legacy_paging;
use super::ready::{ReadyGuest, WaitLimit};
use super::selftest::{self, Capabilities};
use super::supervisor::Supervisor;
use super::vcpu_threads::SupervisorMessage;
use crate::backend::handle::MESSAGE_BACKLOG;
use crate::backend::{BackendError, Control, Launch, Machine};
use crate::image::{Snapshot, SnapshotWriter};
use crate::util::{LogError, spawn};
use crate::vmm::{Vcpu, Vm, VmConfig, VmError, open_kvm};
use kvm_ioctls::Kvm;
use std::sync::mpsc;

/// Hardware takes a few microseconds, and the emulated host well over this.
const SLOW_EXIT_NS: u64 = 25_000;

pub struct KvmHost {
    kvm: Kvm,
    pub capabilities: Capabilities,
    has_32_bit_paging: Option<bool>,
}

impl KvmHost {
    pub fn open() -> Result<Self, VmError> {
        let kvm = open_kvm()?;
        let capabilities = Capabilities::test(&kvm)?;
        log::debug!("this machine's KVM has {capabilities:?}");
        Ok(Self { kvm, capabilities, has_32_bit_paging: None })
    }

    pub fn can_step_programs(&self) -> Result<bool, VmError> {
        selftest::can_step_programs(&self.kvm)
    }

    pub fn has_32_bit_paging(&mut self, like: &VmConfig) -> Result<bool, VmError> {
        match self.has_32_bit_paging {
            Some(known) => Ok(known),
            None => Ok(*self.has_32_bit_paging.insert(legacy_paging::works(&self.kvm, like)?)),
        }
    }

    /// Linux patches its scheduler when the first VM comes and the last one goes, which is slow on
    /// the emulated host. It does not while the VM that this returns lives.
    pub fn idle_vm(&self) -> std::io::Result<impl Sized + use<>> {
        Ok(self.kvm.create_vm()?)
    }

    pub fn start(&self, launch: Launch) -> Result<Machine, BackendError> {
        let (vm, vcpus) = self.create(&launch)?;
        self.supervise(vm, vcpus, launch)
    }

    /// Boots a guest for a warm start.
    pub fn boot(&self, launch: &Launch, limit: WaitLimit) -> Result<ReadyGuest, BackendError> {
        let (vm, vcpus) = self.create(launch)?;
        ReadyGuest::boot(vm, vcpus, limit)
    }

    pub fn boot_and_save(
        &self,
        launch: &Launch,
        limit: WaitLimit,
        writer: SnapshotWriter,
    ) -> Result<(), BackendError> {
        let (vm, vcpus) = self.create(launch)?;
        vm.bus.journal.open();
        let guest = ReadyGuest::boot(vm, vcpus, limit)?;
        let state = guest.vm.save(&self.kvm, &guest.vcpus)?;
        guest.write(writer, &state).map_err(BackendError::io("save the guest"))
    }

    pub fn restore(&self, config: &VmConfig, snapshot: &Snapshot) -> Result<ReadyGuest, VmError> {
        let (vm, vcpus) = Vm::restore(&self.kvm, config, &snapshot.file, &snapshot.state)?;
        self.set_up_timer(&vm)?;
        Ok(ReadyGuest { vm, vcpus })
    }

    /// Lets `guest` go on, with the settings of `launch`.
    pub fn start_ready(&self, guest: ReadyGuest, launch: Launch) -> Result<Machine, BackendError> {
        self.supervise(guest.vm, guest.vcpus, launch)
    }

    fn create(&self, launch: &Launch) -> Result<(Vm, Vec<Vcpu>), VmError> {
        let (vm, vcpus) = Vm::new(&self.kvm, &launch.settings.vm, &launch.source())?;
        if !self.capabilities.xsetbv {
            for vcpu in &vcpus {
                vcpu.enable_all_xsave_state()?;
            }
        }
        self.set_up_timer(&vm)?;
        Ok((vm, vcpus))
    }

    fn set_up_timer(&self, vm: &Vm) -> Result<(), VmError> {
        if self.capabilities.mechanisms.patch_ns.is_some_and(|ns| ns > SLOW_EXIT_NS) {
            vm.drop_missed_ticks()?;
        }
        Ok(())
    }

    fn supervise(&self, vm: Vm, vcpus: Vec<Vcpu>, launch: Launch) -> Result<Machine, BackendError> {
        let host = self.capabilities.mechanisms;
        let (to_supervisor, inbox) = mpsc::channel();
        let (outbox, messages) = mpsc::sync_channel(MESSAGE_BACKLOG);
        let supervisor = Supervisor::new(vm, vcpus, launch, host, to_supervisor.clone(), outbox)?;
        spawn("supervisor", move || supervisor.run(&inbox))?;
        // A call that finds the supervisor gone is dropped, and its caller sees that.
        let control = Control::new(move |call| {
            to_supervisor.send(SupervisorMessage::Call(call)).log_error("reach the supervisor");
        });
        Ok(Machine { control, messages })
    }
}
