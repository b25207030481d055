//! Warm starts on the emulated host. The whole outer machine is saved, with our binary running in it
//! and the guest standing ready. QEMU maps its RAM from the snapshot, so only a run's files cross the port.

use super::qemu::{Qemu, Ram, memory_file};
use super::qmp::TIMEOUT;
use super::saved::{self, OuterRecipe};
use super::{EmulatedHost, keepalive, memory_for, outer, start_agent, write_launch};
use crate::backend::kvm::WaitLimit;
use crate::backend::wire::Frame;
use crate::backend::{BackendError, Launch, Reply};
use crate::image::{Blob, Cache, Snapshot, SnapshotWriter};
use crate::vmm::devices::Seed;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// A machine boots seconds sooner in a memfd than in a file. But QEMU reads all of its RAM, and a
/// memfd then takes memory even for the holes.
const MAX_RAM_IN_MEMORY: u64 = 1 << 30;

/// The outer machine that one guest needs.
pub struct OuterMachine {
    memory: u64,
    kernel_file: Option<PathBuf>,
    recipe: OuterRecipe,
}

impl OuterMachine {
    pub fn for_launch(launch: &Launch) -> Result<Self, BackendError> {
        let memory = memory_for(launch);
        let kernel_file = outer::kernel_file(launch.settings.outer_kernel.as_deref());
        let recipe = OuterRecipe::find(memory, kernel_file.as_deref())?;
        Ok(Self { memory, kernel_file, recipe })
    }

    pub fn recipe(&self) -> String {
        self.recipe.text.clone()
    }

    pub fn boot_and_save(
        &self,
        mut launch: Launch,
        limit: WaitLimit,
        mut writer: SnapshotWriter,
    ) -> Result<(), BackendError> {
        let failed = BackendError::io("save the emulated host");
        let file = match self.memory <= MAX_RAM_IN_MEMORY {
            true => memory_file(),
            false => tempfile::tempfile_in(Cache::open()?.dir()),
        };
        let file = file.map_err(&failed)?;
        file.set_len(self.memory).map_err(&failed)?;
        let agent = outer::agent_archive()?;
        let connect = |qemu| start_agent(qemu, &agent);
        let qemu =
            saved::start_outer_machine(&self.recipe, Ram::Shared(self.memory, &file), connect)?;
        let mut host = self.host(qemu);
        host.adapt(&mut launch)?;
        launch.settings.boot_for_warm_start = Some(limit.time);
        let sent = write_launch(&mut host.qemu.port, launch);
        host.wait_until_ready(sent, limit)?;

        let saved = host.qemu.qmp.save_without_ram(&host.qemu.state);
        saved.map_err(|error| host.qemu.log.port_error("could not be saved", &error))?;
        let mut state = Vec::new();
        host.qemu.state.rewind().map_err(&failed)?;
        host.qemu.state.read_to_end(&mut state).map_err(&failed)?;
        writer.copy_ram(&file, self.memory).map_err(&failed)?;
        writer.finish(self.memory, &state).map_err(&failed)
    }

    pub fn restore(&self, snapshot: &Snapshot) -> Result<EmulatedHost, BackendError> {
        let failed = BackendError::io("restore the emulated host");
        let ram = Ram::CopyOnWrite(self.memory, &snapshot.file);
        let arguments = vec!["-incoming".into(), "defer".into()];
        let mut qemu = Qemu::spawn(&self.recipe.program, ram, arguments, &[])?;
        qemu.state.write_all_at(&snapshot.state, 0).map_err(&failed)?;
        let resumed = qemu.qmp.load_without_ram(&qemu.state).and_then(|()| qemu.qmp.resume());
        resumed.map_err(|error| qemu.log.port_error("did not resume", &error))?;
        Ok(self.host(qemu))
    }

    fn host(&self, qemu: Qemu) -> EmulatedHost {
        EmulatedHost {
            qemu,
            memory: self.memory,
            kernel_file: self.kernel_file.clone(),
            idle: None,
        }
    }
}

impl EmulatedHost {
    /// Gives the guest of a restored host its run's files.
    pub fn hand_over(
        &mut self,
        seed: Seed,
        files: &Blob,
        limit: WaitLimit,
    ) -> Result<(), BackendError> {
        let length = files.len() as u64;
        let frame = Frame::HandOver { seed, length, limit: limit.time, now: SystemTime::now() };
        let port = &mut self.qemu.port;
        let sent = frame.write(port).and_then(|()| port.write_all(files));
        self.wait_until_ready(sent, limit)
    }

    fn wait_until_ready(
        &mut self,
        sent: io::Result<()>,
        limit: WaitLimit,
    ) -> Result<(), BackendError> {
        let port = &mut self.qemu.port;
        let waited =
            sent.and_then(|()| keepalive::until_readable(port, TIMEOUT, limit.interrupted));
        match waited.and_then(|()| Frame::read(port)) {
            Ok(Frame::Reply(Reply::Failed(reason))) => Err(BackendError::Reported(reason)),
            Ok(_) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                Err(BackendError::Interrupted)
            }
            Err(error) => Err(self.qemu.log.port_error("did not run the guest", &error)),
        }
    }
}
