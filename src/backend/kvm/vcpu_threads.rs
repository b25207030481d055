//! The vCPU threads: their loop, and pausing all of them.

use super::exits::VcpuTracer;
use super::traps::Traps;
use crate::backend::handle::Call;
use crate::backend::{BackendError, DebugStop};
use crate::capture::Next;
use crate::capture::console::{ConsoleWatch, Finding};
use crate::trace::{CrashKind, GuestText};
use crate::util::{LogError, lock, spawn};
use crate::vmm::devices::Bus;
use crate::vmm::signals::{ThreadId, Wake};
use crate::vmm::{Exit, Halt, Vcpu, Vm, confine_this_thread};
use crate::x86::{CpuState, PhysMemory};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// How often, and for how long, a vCPU is let run to leave a stub.
const STUB_ATTEMPTS: usize = 20;
const STUB_WAIT: Duration = Duration::from_micros(500);

/// What the supervisor is told. With all but a call and a panic, the sender has paused the vCPUs.
pub enum SupervisorMessage {
    Call(Call),
    ProbeChanges,
    Halted {
        vcpu: u16,
        halt: Halt,
    },
    Debug(DebugStop),
    Failed(String),
    /// On this vCPU, with the console's message, or else the recorder has it.
    Panic(u16, Option<GuestText>),
    PanicPrinted,
}

/// A vCPU with what goes with it. Its thread holds the lock for as long as it runs.
pub struct VcpuSlot {
    pub vcpu: Vcpu,
    pub tracer: Option<VcpuTracer>,
    pub traps: Traps,
    console: Option<ConsoleWatch>,
}

/// Which threads may run once nothing pauses them.
#[derive(Default)]
struct Gate {
    shutdown: bool,
    /// The one vCPU that a debugger lets run, if it does not let all.
    solo: Option<usize>,
}

struct Shared {
    slots: Vec<Mutex<VcpuSlot>>,
    thread_ids: OnceLock<Vec<ThreadId>>,
    /// The vCPUs run while this is zero.
    pauses: AtomicU32,
    gate: Mutex<Gate>,
    resumed: Condvar,
    /// For the threads that wait for a slow reader.
    drained: Condvar,
    /// Whether a signal has found vCPU 0 stopped since [`VcpuThreads::all_stopped`] last asked.
    first_stopped: AtomicBool,
    bus: Arc<Bus>,
    supervisor: Sender<SupervisorMessage>,
}

/// The threads end when this is dropped.
pub struct VcpuThreads(Arc<Shared>);

/// All vCPUs and devices, standing still until this is dropped.
pub struct Paused<'a> {
    threads: &'a VcpuThreads,
    pub slots: Vec<MutexGuard<'a, VcpuSlot>>,
}

impl Paused<'_> {
    /// Tells a guest with kvmclock that it was stopped, so that its watchdog reports no lock-up.
    pub fn notify_kvmclock_paused(&self) {
        for slot in &self.slots {
            slot.vcpu.fd().kvmclock_ctrl().log_error("tell kvmclock of the pause");
        }
    }

    pub fn registers(&mut self) -> Vec<CpuState> {
        self.slots.iter_mut().map(|slot| slot.vcpu.state()).collect()
    }

    pub fn thread_ids(&self) -> Vec<ThreadId> {
        self.threads.0.thread_ids().into()
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.slots.clear();
        self.threads.resume();
    }
}

impl VcpuThreads {
    /// Starts a thread for each vCPU. They are paused until the first [`VcpuThreads::resume`].
    pub fn spawn(
        vm: &Vm,
        vcpus: Vec<Vcpu>,
        is_linux: bool,
        supervisor: Sender<SupervisorMessage>,
    ) -> Result<Self, BackendError> {
        let slot = |vcpu| {
            let console = is_linux.then(ConsoleWatch::default);
            Mutex::new(VcpuSlot { vcpu, tracer: None, traps: Traps::default(), console })
        };
        vm.bus.device_gate.request_pause();
        let threads = Self(Arc::new(Shared {
            slots: vcpus.into_iter().map(slot).collect(),
            thread_ids: OnceLock::new(),
            pauses: AtomicU32::new(1),
            gate: Mutex::default(),
            resumed: Condvar::new(),
            drained: Condvar::new(),
            first_stopped: AtomicBool::new(false),
            bus: vm.bus.clone(),
            supervisor,
        }));
        let mut ids = Vec::new();
        for index in 0..threads.0.slots.len() {
            let shared = threads.0.clone();
            let (report, started) = mpsc::channel();
            spawn(&format!("vcpu{index}"), move || {
                let id = ThreadId::current();
                report
                    .send(confine_this_thread().map(|()| id))
                    .log_error("report a thread's start");
                shared.run_thread(index);
            })?;
            let id = started.recv().unwrap_or_else(|error| Err(io::Error::other(error)));
            let unconfined = "confine a vCPU's thread (this needs CONFIG_SECCOMP_FILTER)";
            ids.push(id.map_err(BackendError::io(unconfined))?);
        }
        threads.0.thread_ids.get_or_init(|| ids);
        Ok(threads)
    }

    /// Keeps the vCPUs from running until a matching [`VcpuThreads::resume`].
    pub fn request_pause(&self) {
        self.0.request_pause();
    }

    pub fn resume(&self) {
        let _gate = lock(&self.0.gate);
        self.0.bus.device_gate.resume();
        self.0.pauses.fetch_sub(1, Ordering::SeqCst);
        self.0.resumed.notify_all();
    }

    /// Waits until every vCPU stands between two instructions, and every device between two requests.
    pub fn pause(&self) -> Paused<'_> {
        self.request_pause();
        self.0.bus.device_gate.wait_until_idle();
        Paused { threads: self, slots: self.0.slots.iter().map(lock).collect() }
    }

    /// The same, at a moment when each vCPU is in the guest's own code and not in a probe's stub.
    /// That fails only if they are paused already, or do almost nothing else.
    pub fn pause_outside_stubs(&self, memory: &dyn PhysMemory) -> Paused<'_> {
        for _ in 0..STUB_ATTEMPTS {
            let was_paused = self.0.is_paused();
            let mut paused = self.pause();
            let is_in_stub = |cpu: &CpuState| memory.probed_place(cpu.rip).is_some();
            if was_paused || !paused.registers().iter().any(is_in_stub) {
                return paused;
            }
            drop(paused);
            std::thread::sleep(STUB_WAIT);
        }
        self.pause()
    }

    /// From the next resume on, only this vCPU runs, or with `None` all do.
    pub fn run_only(&self, solo: Option<usize>) {
        lock(&self.0.gate).solo = solo;
    }

    /// What wakes the threads that wait for the reader of their output and events.
    pub fn drain_notifier(&self) -> impl Fn() + Send + use<> {
        let shared = Arc::downgrade(&self.0);
        move || {
            if let Some(shared) = shared.upgrade() {
                shared.notify_drained();
            }
        }
    }

    /// Whether no vCPU can ever run again. KVM does not report that, so this is to be polled.
    /// A call costs a running guest one exit of vCPU 0, whose result the next call looks at.
    pub fn all_stopped(&self) -> bool {
        if !self.0.first_stopped.swap(false, Ordering::Relaxed) {
            self.0.thread_ids()[0].kick();
            return false;
        }
        self.pause().slots.iter_mut().all(|slot| slot.vcpu.is_stopped())
    }
}

impl Drop for VcpuThreads {
    fn drop(&mut self) {
        self.request_pause();
        lock(&self.0.gate).shutdown = true;
        self.0.resumed.notify_all();
    }
}

impl Shared {
    fn thread_ids(&self) -> &[ThreadId] {
        self.thread_ids.get().map_or(&[], Vec::as_slice)
    }

    fn is_paused(&self) -> bool {
        self.pauses.load(Ordering::SeqCst) != 0
    }

    fn request_pause(&self) {
        self.bus.device_gate.request_pause();
        if self.pauses.fetch_add(1, Ordering::SeqCst) == 0 {
            for thread in self.thread_ids() {
                thread.kick();
            }
            self.notify_drained();
        }
    }

    fn notify_drained(&self) {
        let _gate = lock(&self.gate);
        self.drained.notify_all();
    }

    fn send(&self, message: SupervisorMessage) {
        self.supervisor.send(message).log_error("reach the supervisor");
    }

    /// Pauses the vCPUs, and leaves it to the supervisor to resume them.
    fn pause_and_send(&self, message: SupervisorMessage) {
        self.request_pause();
        self.send(message);
    }

    fn run_thread(&self, index: usize) {
        let mut paused_at: Option<Instant> = None;
        loop {
            let must_wait = |gate: &mut Gate| {
                !gate.shutdown && (self.is_paused() || gate.solo.is_some_and(|solo| solo != index))
            };
            let gate = self.resumed.wait_while(lock(&self.gate), must_wait);
            if gate.unwrap_or_else(PoisonError::into_inner).shutdown {
                return;
            }
            let slot = &mut *lock(&self.slots[index]);
            if let (Some(tracer), Some(then)) = (&mut slot.tracer, paused_at) {
                tracer.paused_since(then);
            }
            match catch_unwind(AssertUnwindSafe(|| self.run_vcpu(slot))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => self.pause_and_send(SupervisorMessage::Failed(error.to_string())),
                Err(_) => self.pause_and_send(SupervisorMessage::Failed(format!(
                    "the thread of vCPU {index} hit a bug in guestscope; please report it"
                ))),
            }
            paused_at = Some(Instant::now());
        }
    }

    /// Runs the vCPU until it is paused or halts.
    fn run_vcpu(&self, slot: &mut VcpuSlot) -> Result<(), BackendError> {
        loop {
            let VcpuSlot { vcpu, tracer, traps, .. } = slot;
            let exit = vcpu.run(|| self.is_paused())?;
            if let Some(stop) = traps.breakpoint(vcpu, &exit) {
                self.pause_and_send(SupervisorMessage::Debug(stop));
                continue;
            }
            let next = match tracer {
                Some(tracer) => tracer.on_exit(vcpu, &exit)?,
                None => Next::default(),
            };
            if next.panic {
                self.send(SupervisorMessage::Panic(vcpu.index(), None));
            }
            if next.probe_changes {
                self.pause_and_send(SupervisorMessage::ProbeChanges);
            }
            if let Some(stop) = traps.step(vcpu, &exit) {
                self.pause_and_send(SupervisorMessage::Debug(stop));
            }
            match exit {
                Exit::Interrupted(_) if self.is_paused() => return Ok(()),
                // Asking can cost an ioctl, which a sample must not.
                Exit::Interrupted(wakes)
                    if wakes.contains(Wake::Kick) && vcpu.index() == 0 && vcpu.is_stopped() =>
                {
                    self.first_stopped.store(true, Ordering::Relaxed);
                }
                Exit::Halt(halt) => {
                    self.pause_and_send(SupervisorMessage::Halted { vcpu: vcpu.index(), halt });
                    return Ok(());
                }
                Exit::Console { byte, polled } => self.watch_console(slot, byte, polled)?,
                _ => {}
            }
            if next.wait || self.bus.streams.is_backed_up() {
                self.wait_for_reader(&mut slot.tracer);
            }
        }
    }

    fn watch_console(
        &self,
        slot: &mut VcpuSlot,
        byte: u8,
        polled: bool,
    ) -> Result<(), BackendError> {
        match slot.console.as_mut().and_then(|console| console.feed(byte, polled)) {
            Some(Finding::PanicPrinted) => self.send(SupervisorMessage::PanicPrinted),
            Some(Finding::Crash(kind, message)) => {
                let probed = slot.tracer.as_ref().is_some_and(|it| it.recorder.sees_panics());
                if kind == CrashKind::Panic && !probed {
                    self.send(SupervisorMessage::Panic(slot.vcpu.index(), Some(message.clone())));
                }
                if let Some(tracer) = &mut slot.tracer {
                    tracer.on_console_crash(&mut slot.vcpu, kind, message)?;
                }
            }
            None => {}
        }
        Ok(())
    }

    /// A slow reader slows the guest down: nothing is dropped, and memory stays bounded.
    fn wait_for_reader(&self, tracer: &mut Option<VcpuTracer>) {
        let start = Instant::now();
        let must_wait = |_: &mut Gate| {
            let events = || tracer.as_ref().is_some_and(|it| it.recorder.is_backed_up());
            !self.is_paused() && (self.bus.streams.is_backed_up() || events())
        };
        drop(self.drained.wait_while(lock(&self.gate), must_wait));
        if let Some(tracer) = tracer {
            tracer.paused_since(start);
        }
    }
}
