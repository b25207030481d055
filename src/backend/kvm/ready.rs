//! A guest whose init has said that it is ready, and which no thread runs. That is how a warm start
//! saves it, and how it hands it to the supervisor once the run's files are unpacked.

use crate::backend::BackendError;
use crate::capture::console::{ConsoleWatch, Finding};
use crate::image::{Blob, SnapshotWriter};
use crate::trace::CrashKind;
use crate::util::{LogError, clock};
use crate::vmm::devices::{Handover, Seed};
use crate::vmm::signals::ThreadId;
use crate::vmm::{Exit, Vcpu, Vm, confine_this_thread};
use crate::x86::{PhysAddr, PhysMemory};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

const INTERRUPT_CHECK_PERIOD: Duration = Duration::from_millis(50);
/// RAM is a whole number of these.
const CHUNK: usize = 1 << 20;

/// How long to wait for init.
#[derive(Clone, Copy)]
pub struct WaitLimit {
    pub time: Duration,
    /// Whether the user has asked to stop.
    pub interrupted: fn() -> bool,
}

pub struct ReadyGuest {
    pub(super) vm: Vm,
    pub(super) vcpus: Vec<Vcpu>,
}

impl ReadyGuest {
    /// Runs a new guest until its init is ready.
    pub(super) fn boot(vm: Vm, vcpus: Vec<Vcpu>, limit: WaitLimit) -> Result<Self, BackendError> {
        Self { vm, vcpus }.run(limit)
    }

    /// Runs the guest until its init has set the clock, used the seed and unpacked the files.
    pub fn hand_over(
        self,
        seed: Seed,
        files: Blob,
        limit: WaitLimit,
    ) -> Result<Self, BackendError> {
        self.vm.bus.handover.offer(seed, files);
        self.run(limit)
    }

    /// Writes the RAM, and then `state`.
    pub(super) fn write(&self, mut writer: SnapshotWriter, state: &[u8]) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK];
        let mut offset = 0;
        for address in self.vm.memory.ram().into_iter().flat_map(|range| range.step_by(CHUNK)) {
            self.vm.memory.read(PhysAddr(address), &mut chunk).map_err(io::Error::other)?;
            writer.write_ram(offset, &chunk)?;
            offset += CHUNK as u64;
        }
        writer.finish(offset, state)
    }

    fn run(mut self, limit: WaitLimit) -> Result<Self, BackendError> {
        let handover = &self.vm.bus.handover;
        let stop = &AtomicBool::new(false);
        let (report_start, started) = mpsc::channel();
        let (report_end, ended) = mpsc::channel();
        let count = self.vcpus.len();
        std::thread::scope(|scope| {
            for vcpu in &mut self.vcpus {
                let (report_start, report_end) = (&report_start, &report_end);
                scope.spawn(move || {
                    report_start.send(ThreadId::current()).log_error("report a thread's start");
                    report_end
                        .send(run_vcpu(vcpu, handover, stop))
                        .log_error("report a vCPU's end");
                });
            }
            let threads: Vec<_> = started.iter().take(count).collect();
            let outcome = first_outcome(&ended, limit);
            stop.store(true, SeqCst);
            for thread in threads {
                thread.kick();
            }
            outcome
        })?;
        for outcome in ended.try_iter() {
            outcome?;
        }
        Ok(self)
    }
}

fn first_outcome(
    ended: &Receiver<Result<(), BackendError>>,
    limit: WaitLimit,
) -> Result<(), BackendError> {
    let start = clock::now();
    while clock::now() - start < limit.time {
        if (limit.interrupted)() {
            return Err(BackendError::Interrupted);
        }
        if let Ok(outcome) = ended.recv_timeout(INTERRUPT_CHECK_PERIOD) {
            return outcome;
        }
    }
    Err(BackendError::NotReadyInTime(limit.time.as_secs()))
}

/// Leaves the vCPU between two instructions.
fn run_vcpu(vcpu: &mut Vcpu, handover: &Handover, stop: &AtomicBool) -> Result<(), BackendError> {
    confine_this_thread().map_err(BackendError::io("confine a vCPU's thread"))?;
    let must_stop = || stop.load(SeqCst) || handover.is_ready();
    let mut console = ConsoleWatch::default();
    loop {
        match vcpu.run(must_stop)? {
            Exit::Interrupted(_) if must_stop() => return Ok(()),
            Exit::Halt(_) => return Err(BackendError::EndedBeforeReady),
            // A cold start has the crash in its trace.
            Exit::Console { byte, polled } => match console.feed(byte, polled) {
                Some(Finding::Crash(kind, message)) if kind != CrashKind::Warning => {
                    return Err(BackendError::CrashedBeforeReady(message));
                }
                _ => {}
            },
            _ => {}
        }
    }
}
