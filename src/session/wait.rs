//! A session whose guest runs: its input, and the loop that follows it to its end.

use super::trace_file::{TraceFile, is_oops};
use super::triggers::{Trigger, TriggerThread, Triggers};
use super::{Observer, SessionError, SessionOptions, User};
use crate::backend::attach::AttachedVm;
use crate::backend::{BackendError, Control, ExitReason, Hosts, Machine, Message, Reply, Request};
use crate::capture::{CaptureConfig, RingDecoder};
use crate::control::{GdbListener, Listener, RecordSource, Server};
use crate::symbolize::Symbolizer;
use crate::trace::{Event, GuestText, Header, Kind, Notice};
use crate::util::{LogError, clock, spawn};
use crate::vmm::devices::Stream;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

/// How often a session asks its user and observer for their wishes, and flushes its trace.
const TICK: Duration = Duration::from_millis(50);
/// An attached guest may have to share its processor with us, and its events wake us anyway.
const ATTACHED_TICK: Duration = Duration::from_millis(250);
/// How long a machine may stay silent once it should have stopped. Only an emulator ever does.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// Dropping it takes a new guest down, and leaves one that was only listening.
pub struct Session<'hosts> {
    pub header: Header,
    /// Why `--host auto` chose the emulated host, if it did.
    pub emulated_because: Option<String>,
    /// Why a guest that was to start warm did not.
    pub cold_because: Option<String>,
    pub(super) machine: Machine,
    pub(super) options: SessionOptions,
    pub(super) symbolizer: Option<Symbolizer>,
    pub(super) trace: Option<TraceFile>,
    /// The guest's own, so that a host that hangs is noticed.
    pub(super) timeout: Option<Duration>,
    /// What to record once the delay is over.
    pub(super) late_config: Option<CaptureConfig>,
    pub(super) listener: Option<Listener>,
    pub(super) gdb: Option<String>,
    /// Wakes the thread that forwards standard input.
    pub(super) room_for_input: Option<Sender<()>>,
    pub(super) attached: Option<Arc<AttachedVm>>,
    pub(super) hosts: PhantomData<&'hosts mut Hosts>,
}

impl Session<'_> {
    /// The guest can still be looked at through this once it has ended.
    pub fn control(&self) -> &Control {
        &self.machine.control
    }

    /// Whether another VMM runs the guest.
    pub fn is_attached(&self) -> bool {
        self.attached.is_some()
    }

    /// For another VMM's guest, the longest that we have held it still.
    pub fn longest_pause(&self) -> Option<Duration> {
        self.attached.as_ref().map(|vm| vm.longest_pause())
    }

    pub fn end_input(&self) {
        self.control().send(Request::EndInput);
    }

    /// Passes standard input on to the guest, at the pace at which it reads.
    pub fn forward_stdin(&mut self) -> Result<(), SessionError> {
        self.forward_input(std::io::stdin())
    }

    pub fn forward_input(&mut self, input: impl Read + Send + 'static) -> Result<(), SessionError> {
        let control = self.control().clone();
        let (sender, room) = mpsc::channel();
        self.room_for_input = Some(sender);
        spawn("stdin", move || forward(input, &control, &room).log_error("forward input"))?;
        Ok(())
    }

    /// Follows the guest to its end, and saves all that was asked for.
    pub fn wait(&mut self, observer: &mut dyn Observer) -> Result<ExitReason, SessionError> {
        let options = std::mem::take(&mut self.options);
        let user = options.user;
        let control = self.control().clone();
        let snapshots = self.trace.as_ref().map(|trace| trace.snapshots.clone());
        let source = snapshots.clone().map(|it| Box::new(move || it.get(false)) as RecordSource);
        let serve = |listener: &Listener| listener.serve(control.clone(), source);
        let server = self.listener.as_ref().map(serve).transpose()?;
        let gdb = self.gdb.as_deref().map(GdbListener::bind).transpose()?;
        let debugger = gdb.as_ref().map(|gdb| gdb.serve(control.clone())).transpose()?;
        if let Some(gdb) = &gdb {
            (user.tell)(&format!("waiting for gdb: target remote {}", gdb.address()));
        }
        if let Some(trace) = &mut self.trace {
            trace.place.commit()?;
        }
        let thread = Triggers::new(control, snapshots, options, self.late_config.take()).spawn()?;

        let mut failures = OutputFailures::default();
        let reason = self.follow(observer, user, &thread, server.as_deref(), &mut failures);
        // Even if the machine was lost, what the ring holds is worth having.
        let saved = self.trace.as_mut().map_or(Ok(()), TraceFile::finish);
        let reason = reason?;
        let triggers = thread.join(self.trace.as_mut())?;
        saved?;
        if !triggers.has_recorded() {
            (user.tell)("the guest ended before --delay was over, so nothing was recorded");
            self.end_empty_trace()?;
        }
        if reason.is_crash() || reason == ExitReason::Timeout {
            triggers.dump_unless_saved(self.trace.as_mut())?;
        }
        if let Some(server) = server {
            server.finish(&reason, user.interrupted);
        }
        if let Some(debugger) = debugger {
            debugger.finish(reason.is_crash(), user.interrupted);
        }
        if let Some((_, cause)) = failures.0.into_iter().next() {
            return Err(SessionError::Output { cause });
        }
        let on_time = reason == ExitReason::Stopped && triggers.duration_is_over;
        Ok(if on_time { ExitReason::Status(0) } else { reason })
    }

    fn follow(
        &mut self,
        observer: &mut dyn Observer,
        user: User,
        triggers: &TriggerThread,
        server: Option<&Server>,
        failures: &mut OutputFailures,
    ) -> Result<ExitReason, SessionError> {
        let mut due = self.timeout.and_then(|timeout| clock::now().checked_add(timeout));
        let mut heard = clock::now();
        let mut stopping = false;
        let mut rings = RingDecoder::default();
        let tick = if self.is_attached() { ATTACHED_TICK } else { TICK };
        loop {
            if !stopping
                && ((user.interrupted)() || !failures.0.is_empty() || observer.wants_stop())
            {
                self.control().send(Request::Stop);
                stopping = true;
                due = Some(clock::now());
            }
            let message = self.machine.next(tick)?;
            let silent = message.is_none();
            if (user.wants_record)() {
                triggers.send(Trigger::Signal);
            }
            match message {
                Some(Message::Output(stream, bytes)) => failures.pass(observer, stream, &bytes),
                Some(Message::Events(mut events)) => {
                    failures.note_before_end(&mut events);
                    let events = self.store(rings.apply(events))?;
                    if events.iter().any(is_oops) {
                        triggers.send(Trigger::Oops);
                    }
                    // Without a trace, the live view has the terminal.
                    if self.trace.is_some() {
                        tell_what_waits(&events, user);
                    }
                    if let Some(server) = server {
                        server.forward(&events);
                    }
                    observer.events(&events);
                }
                Some(Message::RoomForInput) => {
                    if let Some(room) = &self.room_for_input {
                        room.send(()).log_error("wake the thread for input");
                    }
                }
                Some(Message::Ended(reason)) => return Ok(reason.map_err(BackendError::Reported)?),
                None if due.is_some_and(|due| clock::now() - due.max(heard) > STOP_TIMEOUT) => {
                    return Err(BackendError::Lost("its host does not answer".into()).into());
                }
                None => {}
            }
            if !silent {
                heard = clock::now();
            }
            if let Some(trace) = &mut self.trace {
                trace.flush_if_due()?;
            }
        }
    }

    /// Names the events' frames, and writes them to the trace.
    fn store(&mut self, mut events: Vec<Event>) -> Result<Vec<Event>, SessionError> {
        if let Some(symbolizer) = &mut self.symbolizer {
            events = symbolizer.apply(events);
        }
        if let Some(trace) = &mut self.trace {
            trace.write(&events)?;
        }
        Ok(events)
    }

    fn end_empty_trace(&mut self) -> Result<(), SessionError> {
        let Some(trace) = &mut self.trace else { return Ok(()) };
        trace.write(&[Event::of_vmm(0, Kind::End)])?;
        trace.finish()
    }
}

/// The guest's outputs that could not be written. The first stops the guest in an orderly way, so
/// that the trace and the other outputs are whole.
#[derive(Default)]
struct OutputFailures(Vec<(Stream, io::Error)>);

impl OutputFailures {
    fn pass(&mut self, observer: &mut dyn Observer, stream: Stream, bytes: &[u8]) {
        if self.0.iter().all(|(failed, _)| *failed != stream)
            && let Err(error) = observer.output(stream, bytes)
        {
            self.0.push((stream, error));
        }
    }

    fn note_before_end(&self, events: &mut Vec<Event>) {
        let Some((_, error)) = self.0.first() else { return };
        let Some(end) = events.iter().position(|event| event.kind == Kind::End) else { return };
        let why = match error.kind() {
            io::ErrorKind::BrokenPipe => "the reader of its output had closed the pipe".into(),
            _ => format!("its output could not be written: {error}"),
        };
        let notice = Notice::Warning(format!("The guest was told to stop early, because {why}."));
        events.insert(end, Event { kind: Kind::Notice(notice.into()), ..events[end].clone() });
    }
}

fn tell_what_waits(events: &[Event], user: User) {
    for event in events {
        if let Kind::Notice(notice) = &event.kind
            && let Notice::Waiting(text) = &**notice
        {
            (user.tell)(&format!("warning: {}", GuestText::from(text)));
        }
    }
}

fn forward(
    mut input: impl Read,
    control: &Control,
    room: &Receiver<()>,
) -> Result<Reply, BackendError> {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = input.read(&mut buffer) {
        let mut rest = &buffer[..length];
        while let Reply::Taken(taken) = control.call(Request::Input(rest.into()))? {
            rest = rest.get(taken..).unwrap_or_default();
            if rest.is_empty() {
                break;
            }
            if room.recv().is_err() {
                return Ok(Reply::Done);
            }
        }
    }
    control.call(Request::EndInput)
}
