//! What happens at a set time or on an event: a delayed start, the end of `--duration`, and saving
//! the flight record and a dump. These wait for the machine's replies, which the thread that reads
//! its messages must not do, so they have a thread of their own.

use super::trace_file::{CloseOnDrop, Snapshots, TraceFile};
use super::{SessionError, SessionOptions};
use crate::backend::{BackendError, Control, DebugStop, Query, QueryReply, Record, Request};
use crate::capture::CaptureConfig;
use crate::util::{LogError, clock, spawn};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// If a panic follows an oops within this time, the crash is reported when the run ends.
const PANIC_TIMEOUT: Duration = Duration::from_millis(500);

pub enum Trigger {
    Oops,
    /// SIGUSR2.
    Signal,
}

pub struct Triggers {
    control: Control,
    snapshots: Option<Snapshots>,
    options: SessionOptions,
    /// What to record from `start_at` on.
    late_config: Option<CaptureConfig>,
    start_at: Option<Instant>,
    stop_at: Option<Instant>,
    report_oops_at: Option<Instant>,
    /// Only the first trigger counts: what follows an oops is its consequence.
    saved: bool,
    pub duration_is_over: bool,
}

pub struct TriggerThread {
    sender: Sender<Trigger>,
    thread: JoinHandle<Result<Triggers, BackendError>>,
}

fn after(time: Option<Duration>) -> Option<Instant> {
    clock::now().checked_add(time?)
}

impl Triggers {
    pub fn new(
        control: Control,
        snapshots: Option<Snapshots>,
        options: SessionOptions,
        late_config: Option<CaptureConfig>,
    ) -> Self {
        Self {
            control,
            snapshots,
            start_at: after(options.delay).filter(|_| late_config.is_some()),
            stop_at: after(options.duration).filter(|_| late_config.is_none()),
            options,
            late_config,
            report_oops_at: None,
            saved: false,
            duration_is_over: false,
        }
    }

    pub fn spawn(mut self) -> Result<TriggerThread, SessionError> {
        let (sender, inbox) = mpsc::channel();
        let thread = spawn("triggers", move || {
            let _closer = self.snapshots.clone().map(CloseOnDrop);
            match self.run(&inbox) {
                Ok(()) => Ok(self),
                Err(error) => {
                    self.control.send(Request::Stop);
                    Err(error)
                }
            }
        })?;
        Ok(TriggerThread { sender, thread })
    }

    fn run(&mut self, inbox: &Receiver<Trigger>) -> Result<(), BackendError> {
        loop {
            let due =
                [self.start_at, self.stop_at, self.report_oops_at].into_iter().flatten().min();
            let wait = due.map_or(Duration::MAX, |due| due.saturating_duration_since(clock::now()));
            match inbox.recv_timeout(wait) {
                Ok(Trigger::Oops) => {
                    self.save("an oops")?;
                    self.report_oops_at = self.report_oops_at.or(after(Some(PANIC_TIMEOUT)));
                }
                Ok(Trigger::Signal) => self.save("SIGUSR2")?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            let is_due = |time: &mut Instant| *time <= clock::now();
            if self.start_at.take_if(is_due).is_some() {
                self.start_recording()?;
            }
            if self.stop_at.take_if(is_due).is_some() {
                self.duration_is_over = true;
                self.control.send(Request::Stop);
            }
            if self.report_oops_at.take_if(is_due).is_some()
                && let Some(report) = self.options.on_oops.take()
            {
                // Asking for the record puts it in the file.
                self.record(false);
                report();
            }
        }
    }

    fn start_recording(&mut self) -> Result<(), BackendError> {
        let Some(config) = self.late_config.clone() else { return Ok(()) };
        if let Err(error) = self.control.call(Request::StartCapture(Box::new(config))) {
            let state = self.control.query(Query::Poll)?;
            let has_ended = matches!(state, QueryReply::Stop(DebugStop::Ended { .. }));
            return if has_ended { Ok(()) } else { Err(error) };
        }
        self.late_config = None;
        self.stop_at = after(self.options.duration);
        Ok(())
    }

    /// False if the guest ended before a delayed start.
    pub fn has_recorded(&self) -> bool {
        self.late_config.is_none()
    }

    fn record(&self, freeze: bool) -> Option<Record> {
        self.snapshots.as_ref()?.get(freeze)
    }

    fn save(&mut self, cause: &str) -> Result<(), BackendError> {
        if self.saved {
            return Ok(());
        }
        self.saved = true;
        let record = self.record(true);
        if self.options.ring.is_some() {
            (self.options.user.tell)(&format!("{cause} has frozen the flight record; it is saved"));
        }
        self.take_dump(|| record)
    }

    /// For a guest that has crashed or timed out.
    pub fn dump_unless_saved(&self, trace: Option<&mut TraceFile>) -> Result<(), BackendError> {
        if self.saved { Ok(()) } else { self.take_dump(|| trace?.record().ok()?) }
    }

    fn take_dump(&self, record: impl FnOnce() -> Option<Record>) -> Result<(), BackendError> {
        let Some(path) = &self.options.dump else { return Ok(()) };
        self.control.dump(path, record)?;
        (self.options.user.tell)(&format!("the guest is dumped to {}", path.display()));
        Ok(())
    }
}

impl TriggerThread {
    pub fn send(&self, trigger: Trigger) {
        self.sender.send(trigger).log_error("pass a trigger on");
    }

    /// Lets the thread finish what it has been sent, for which it may need the record in `trace`.
    pub fn join(self, trace: Option<&mut TraceFile>) -> Result<Triggers, SessionError> {
        drop(self.sender);
        if let Some(trace) = trace {
            trace.serve_requests(true)?;
        }
        Ok(self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }
}
