//! The control socket of `--listen`. It passes requests on to the machine, and undoes whatever a
//! client leaves behind, so that the guest always runs on.

use super::ControlError;
use super::socket::{self, ConnectedFlag, PrivateSocket};
use crate::backend::{BackendError, Control, ExitReason, Frame, Message, Record, Reply, Request};
use crate::backend::{Query, QueryReply};
use crate::trace::{Event, Header, Kind};
use crate::util::{LogError, lock, spawn};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Frames change between releases, so both ends have to be the same one.
pub const GREETING: &str = concat!("guestscope ", env!("CARGO_PKG_VERSION"), "\n");
/// How long a client may hold the guest up: by not reading, or by silence in the middle of a dump.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client that was recording gets to take its dump, once the guest has ended.
const DUMP_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_CLIENTS: usize = 64;
const RECORD_PART: u64 = 4 << 20;

/// Gives the trace so far of a guest that its own process records.
pub type RecordSource = Box<dyn Fn() -> Option<Record> + Send + Sync>;

/// A name that has been taken for a guest, and what a trace's header says about that guest.
pub struct Listener {
    socket: PrivateSocket,
    header: Header,
}

impl Listener {
    pub fn bind(name: &str, header: Header) -> Result<Self, ControlError> {
        match socket::path_of(name).and_then(|path| PrivateSocket::bind(&path)) {
            Ok(socket) => Ok(Self { socket, header }),
            Err(cause) => Err(ControlError::Listen { name: name.into(), cause }),
        }
    }

    pub fn serve(
        &self,
        control: Control,
        record: Option<RecordSource>,
    ) -> Result<Arc<Server>, BackendError> {
        let accept = self.socket.acceptor().map_err(BackendError::io("share a socket"))?;
        let header = self.header.clone();
        let server = Arc::new(Server { control, header, record, subscriber: Mutex::new(None) });
        let shared = server.clone();
        spawn("listener", move || {
            while let Ok(stream) = accept() {
                if Arc::strong_count(&shared) < MAX_CLIENTS {
                    let server = shared.clone();
                    let serve = move || server.serve_client(stream).log_error("serve a client");
                    spawn("client", serve).log_error("accept a client");
                }
            }
        })?;
        Ok(server)
    }
}

/// The sending half of a connection.
struct Connection {
    stream: Mutex<UnixStream>,
    open: ConnectedFlag,
}

impl Connection {
    /// A failure ends the connection, as a frame may have been cut.
    fn send(&self, frame: &Frame) -> io::Result<()> {
        let sent = frame.write(&mut *lock(&self.stream));
        sent.inspect_err(|_| self.close())
    }

    fn send_message(&self, message: Message) {
        self.send(&Frame::Message(message)).log_error("reach the client that records");
    }

    fn close(&self) {
        lock(&self.stream).shutdown(Shutdown::Both).log_error("close a client's connection");
    }
}

/// The client that records the guest, until the last event of its recording has come.
struct Subscriber {
    connection: Arc<Connection>,
    asked_to_stop: bool,
}

pub struct Server {
    control: Control,
    header: Header,
    /// Present if the process that listens records the guest itself.
    record: Option<RecordSource>,
    subscriber: Mutex<Option<Subscriber>>,
}

impl Server {
    /// Passes events on to the client that records.
    pub fn forward(&self, events: &[Event]) {
        let mut subscriber = lock(&self.subscriber);
        let Some(Subscriber { connection, asked_to_stop }) = &*subscriber else { return };
        connection.send_message(Message::Events(events.to_vec()));
        if *asked_to_stop && events.iter().any(|event| matches!(event.kind, Kind::End)) {
            connection.send_message(Message::Ended(Ok(ExitReason::Stopped)));
            *subscriber = None;
        }
    }

    /// Tells that client how the guest has ended, and waits for it to leave.
    pub fn finish(&self, reason: &ExitReason, interrupted: fn() -> bool) {
        let Some(Subscriber { connection, .. }) = lock(&self.subscriber).take() else { return };
        connection.send_message(Message::Ended(Ok(reason.clone())));
        connection.open.wait_until_gone(DUMP_TIMEOUT, interrupted);
    }

    fn serve_client(&self, mut stream: UnixStream) -> io::Result<()> {
        stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
        stream.write_all(GREETING.as_bytes())?;
        let connection =
            Connection { stream: Mutex::new(stream.try_clone()?), open: <_>::default() };
        connection.open.set(true);
        let mut client =
            Client { server: self, connection: connection.into(), pauses: 0, record: None };
        loop {
            stream.set_read_timeout((client.pauses > 0).then_some(CLIENT_TIMEOUT))?;
            let request = match Frame::read(&mut stream)? {
                Frame::Request(Request::Quit) => return client.connection.send(&Frame::Idle),
                Frame::Request(request) => request,
                _ => return Ok(()),
            };
            let reply = client.answer(request).unwrap_or_else(|e| Reply::Failed(e.to_string()));
            client.connection.send(&Frame::Reply(reply))?;
        }
    }
}

/// What one connection has started.
struct Client<'a> {
    server: &'a Server,
    connection: Arc<Connection>,
    pauses: u32,
    record: Option<Record>,
}

impl Client<'_> {
    fn answer(&mut self, request: Request) -> Result<Reply, BackendError> {
        let Server { control, header, record, subscriber } = self.server;
        let bytes = |bytes: Vec<u8>| Ok(Reply::Query(QueryReply::Bytes(bytes.into())));
        match request {
            Request::Query(Query::Describe) => {
                return bytes(serde_json::to_vec(header).map_err(BackendError::unexpected)?);
            }
            Request::Query(Query::Record) => {
                self.record = self.record.take().or_else(|| record.as_ref()?());
                let mut part = Vec::new();
                if let Some(record) = &mut self.record {
                    let read = record.take(RECORD_PART).read_to_end(&mut part);
                    read.map_err(BackendError::io("read the flight record"))?;
                }
                return bytes(part);
            }
            Request::Query(Query::Pause) => self.pauses += 1,
            Request::Query(Query::Unpause) if self.pauses > 0 => self.pauses -= 1,
            Request::Query(Query::Ask(..) | Query::DumpHeader | Query::Pages(_)) => {}
            Request::Query(Query::ProcessCore(_) | Query::Physical(_)) => {}
            Request::StartCapture(_) => {
                let mut place = lock(subscriber);
                if record.is_some() || place.is_some() {
                    return Err(BackendError::AlreadyRecording);
                }
                *place =
                    Some(Subscriber { connection: self.connection.clone(), asked_to_stop: false });
                drop(place);
                return control.call(request).inspect_err(|_| *lock(subscriber) = None);
            }
            Request::Stop | Request::StopCapture => return self.stop_recording(),
            _ => return Err(BackendError::Unsupported),
        }
        control.call(request)
    }

    /// A client's `Stop` ends its own recording, never the guest.
    fn stop_recording(&self) -> Result<Reply, BackendError> {
        match &mut *lock(&self.server.subscriber) {
            Some(client) if Arc::ptr_eq(&client.connection, &self.connection) => {
                client.asked_to_stop = true
            }
            _ => return Ok(Reply::Done),
        }
        self.server.control.call(Request::StopCapture)
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        for _ in 0..self.pauses {
            self.server.control.query(Query::Unpause).log_error("undo a client's pause");
        }
        self.stop_recording().log_error("stop a client's recording");
        self.connection.close();
        self.connection.open.set(false);
    }
}
