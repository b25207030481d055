//! The thread that answers requests, starts and stops recordings, and decides how a run ended.

use super::forwarder::{self, ForwarderCommand};
use super::queries::QueryHandler;
use super::recording::Recording;
use super::selftest;
use super::side_memory::SideMemoryOwner;
use super::vcpu_threads::{SupervisorMessage, VcpuThreads};
use crate::backend::error::KvmLimit;
use crate::backend::handle::Call;
use crate::backend::{
    BackendError, ExitReason, Fault, Launch, Message, Query, Reply, Request, Settings,
};
use crate::capture::{self, CaptureConfig, Recorder};
use crate::probe::Mechanisms;
use crate::target::PatchedMemory;
use crate::trace::GuestText;
use crate::util::{LogError, clock};
use crate::vmm::{Halt, Vcpu, Vm, open_kvm};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::{Duration, Instant};

/// How often the probes are checked for being overwritten, and Linux for having halted.
const CHECK_PERIOD: Duration = Duration::from_millis(100);
/// A kernel that panics resets the machine once it has printed why. This is for one that does not.
const PANIC_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a guest that is to be stopped may take to send its result files.
const RESULTS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Supervisor {
    vm: Vm,
    memory: Arc<PatchedMemory>,
    threads: VcpuThreads,
    forwarder: Sender<ForwarderCommand>,
    queries: QueryHandler,
    host: Mechanisms,
    settings: Settings,
    recording: Option<Recording>,
    side_memory: SideMemoryOwner,
    panic: Option<GuestText>,
    crashed_vcpu: u16,
    deadline: Option<Instant>,
    /// How the run will end once the guest has sent its result files.
    stopping: Option<ExitReason>,
    ended: bool,
}

impl Supervisor {
    /// Gets the guest ready for its first instruction. `to_self` reaches the inbox of [`Self::run`].
    pub fn new(
        vm: Vm,
        vcpus: Vec<Vcpu>,
        launch: Launch,
        host: Mechanisms,
        to_self: Sender<SupervisorMessage>,
        outbox: SyncSender<Message>,
    ) -> Result<Self, BackendError> {
        let Launch { settings, kernel, .. } = launch;
        let memory = Arc::new(PatchedMemory::new(vm.memory.clone()));
        let threads = VcpuThreads::spawn(&vm, vcpus, settings.is_linux, to_self)?;
        let mut supervisor = Self {
            forwarder: forwarder::start(vm.bus.clone(), outbox, threads.drain_notifier())?,
            queries: QueryHandler::new(memory.clone(), settings.os.clone(), kernel, host),
            vm,
            memory,
            threads,
            host,
            settings,
            recording: None,
            side_memory: SideMemoryOwner::default(),
            panic: None,
            crashed_vcpu: 0,
            deadline: None,
            stopping: None,
            ended: false,
        };
        if supervisor.settings.wait_for_debugger {
            supervisor.queries.debugger.interrupt(&supervisor.threads);
        }
        if let Some(config) = supervisor.settings.capture.take() {
            supervisor.start_capture(config)?;
        }
        Ok(supervisor)
    }

    /// Lets the guest run, and serves until told to quit.
    pub fn run(mut self, inbox: &Receiver<SupervisorMessage>) {
        self.deadline = self.settings.timeout.and_then(|timeout| clock::now().checked_add(timeout));
        self.threads.resume();
        let mut next_check = clock::now() + CHECK_PERIOD;
        loop {
            let wake = self.deadline.map_or(next_check, |deadline| deadline.min(next_check));
            match inbox.recv_timeout(wake.saturating_duration_since(clock::now())) {
                Ok(SupervisorMessage::Call(Call { request: Request::Quit, reply })) => {
                    drop(self);
                    return reply.send(Reply::Done).log_error("reply");
                }
                Ok(message) => self.handle(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let now = clock::now();
            if self.deadline.is_some_and(|deadline| now >= deadline) {
                self.stop(ExitReason::Timeout);
            }
            if now >= next_check {
                next_check = now + CHECK_PERIOD;
                self.check();
            }
        }
    }

    fn check(&mut self) {
        if let Some(recording) = &self.recording {
            recording.recorder.check_probes();
        }
        // Other kernels also halt when all is well, and may be waiting to be inspected.
        if self.settings.is_linux && !self.ended && self.threads.all_stopped() {
            self.end(Ok(ExitReason::Halted));
        }
    }

    fn handle(&mut self, message: SupervisorMessage) {
        match message {
            SupervisorMessage::Call(Call { request, reply }) => {
                let answer = self.answer(request).unwrap_or_else(|e| Reply::Failed(e.to_string()));
                reply.send(answer).log_error("reply");
            }
            SupervisorMessage::ProbeChanges => {
                let applied = match &mut self.recording {
                    Some(recording) => recording.apply_changes(&mut self.threads.pause()),
                    None => Ok(()),
                };
                if let Err(error) = applied {
                    self.end(Err(error.to_string()));
                }
                self.threads.resume();
            }
            SupervisorMessage::Halted { vcpu, halt } => {
                if self.panic.is_none() {
                    self.crashed_vcpu = vcpu;
                }
                let reason = self.exit_reason(vcpu, halt);
                self.end(Ok(reason));
            }
            SupervisorMessage::Debug(stop) => self.queries.debugger.stopped(&self.threads, stop),
            SupervisorMessage::Failed(reason) => self.end(Err(reason)),
            SupervisorMessage::Panic(vcpu, message) if self.panic.is_none() && !self.ended => {
                self.crashed_vcpu = vcpu;
                self.panic = message.or_else(|| self.recording.as_ref()?.recorder.panic());
                let latest = clock::now() + PANIC_TIMEOUT;
                self.deadline = Some(self.deadline.map_or(latest, |deadline| deadline.min(latest)));
            }
            SupervisorMessage::PanicPrinted if self.panic.is_some() => {
                self.end(Ok(ExitReason::ShutDown))
            }
            SupervisorMessage::Panic(..) | SupervisorMessage::PanicPrinted => {}
        }
    }

    fn answer(&mut self, request: Request) -> Result<Reply, BackendError> {
        match request {
            Request::Input(bytes) => return Ok(Reply::Taken(self.vm.bus.offer_input(&bytes))),
            Request::Keepalive => {}
            Request::EndInput => self.vm.bus.streams.end_input(),
            Request::Resize { rows, columns } => {
                self.vm.bus.streams.requests.set_window(rows, columns)
            }
            Request::Stop => self.stop(ExitReason::Stopped),
            Request::Quit => self.end(Ok(ExitReason::Stopped)),
            Request::StartCapture(config) => {
                // The host was chosen before this recording was asked for.
                if capture::steps_programs(&config.events, &config.filter, &self.settings.os)
                    && !selftest::can_step_programs(&open_kvm()?)?
                {
                    return Err(BackendError::Unsuitable(KvmLimit::ProgramSteps));
                }
                self.start_capture(*config)?
            }
            Request::Query(query) => {
                // A debugger would step into the stubs, and miss breakpoints on what they displace.
                if let (Query::Resume(_), Some(recording)) = (&query, &self.recording) {
                    let _paused = self.threads.pause();
                    recording.recorder.stop_inline();
                }
                return self.queries.answer(query, &self.threads).map(Reply::Query);
            }
            Request::StopCapture => self.stop_capture()?,
        }
        Ok(Reply::Done)
    }

    fn exit_reason(&self, index: u16, halt: Halt) -> ExitReason {
        let reason = match halt {
            Halt::Status(status) => return ExitReason::Status(status),
            Halt::PowerOff | Halt::Reboot if self.settings.runs_program => {
                return ExitReason::ShutDownEarly;
            }
            Halt::PowerOff | Halt::Reboot => return ExitReason::ShutDown,
            Halt::TripleFault => "triple fault".into(),
            Halt::Unrunnable(reason) => reason,
        };
        let mut paused = self.threads.pause();
        let vcpu = &mut paused.slots[usize::from(index)].vcpu;
        let earlier = vcpu.state().is_at_reset();
        let cpu = if earlier { vcpu.state_at_entry() } else { vcpu.state() };
        let mut code = vec![0; crate::probe::MAX_LENGTH];
        let length = cpu.page_table().read_some(&*self.memory, cpu.ip(), &mut code);
        code.truncate(length);
        ExitReason::Fault(Box::new(Fault { vcpu: index, reason, cpu, earlier, code }))
    }

    /// Ends the recording now, and the run once init has sent the result files, if it has any.
    fn stop(&mut self, reason: ExitReason) {
        let may_answer = !self.ended && self.stopping.is_none() && self.panic.is_none();
        if !may_answer || !self.vm.bus.streams.requests.ask_for_results() {
            return self.end(Ok(reason));
        }
        self.stopping = Some(reason);
        self.deadline = Some(clock::now() + RESULTS_TIMEOUT);
        if let Err(error) = self.stop_capture() {
            self.end(Err(error.to_string()));
        }
    }

    /// The vCPUs stay paused for good, with the guest's memory as it is.
    fn end(&mut self, mut reason: Result<ExitReason, String>) {
        if self.ended {
            return;
        }
        self.ended = true;
        self.deadline = None;
        self.threads.request_pause();
        drop(self.threads.pause());
        self.vm.bus.print_screen();
        let stopped = self.stop_capture().map_err(|error| error.to_string());
        if let (Ok(reason), Some(first)) = (&mut reason, self.stopping.take()) {
            *reason = first;
        }
        // However a panic comes to its end, the panic is what happened.
        if let (Ok(reason), Some(message)) = (&mut reason, &self.panic) {
            *reason = ExitReason::Panic(message.as_bytes().into());
        }
        self.queries.debugger.ended(reason.as_ref().ok(), self.crashed_vcpu.into());
        self.forward(ForwarderCommand::End(reason.and_then(|reason| stopped.map(|()| reason))));
    }

    fn forward(&self, command: ForwarderCommand) {
        self.forwarder.send(command).log_error("reach the forwarder");
    }

    fn start_capture(&mut self, config: CaptureConfig) -> Result<(), BackendError> {
        if self.ended {
            return Err(BackendError::Ended);
        }
        if self.recording.is_some() {
            return Err(BackendError::AlreadyRecording);
        }
        let mut paused = self.threads.pause_outside_stubs(&*self.memory);
        let os = self.settings.os.clone();
        let (first, vcpus) = (&paused.slots[0].vcpu, paused.slots.len());
        let offer = self.side_memory.offer((&config, &os), &self.vm, first, vcpus);
        let recorder = Recorder::start(config, os, self.host, self.memory.clone())?;
        recorder.offer_side_memory(offer);
        let recording = Recording::start(recorder, &self.vm, &mut paused)?;
        self.forward(ForwarderCommand::Drain(Some(recording.recorder.clone())));
        self.recording = Some(recording);
        Ok(())
    }

    fn stop_capture(&mut self) -> Result<(), BackendError> {
        let Some(recording) = self.recording.take() else { return Ok(()) };
        let stopped = recording.stop(&mut self.threads.pause());
        self.forward(ForwarderCommand::Drain(None));
        stopped
    }
}
