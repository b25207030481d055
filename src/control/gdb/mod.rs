//! `--gdb`: the guest as a remote target of gdb, one connection after another.

mod registers;
mod target;

use super::ControlError;
use super::socket::{Acceptor, ConnectedFlag, PrivateSocket};
use crate::backend::{BackendError, Control, Query, Request, Resume};
use crate::util::{LogError, spawn};
use gdbstub::conn::{Connection, ConnectionExt};
use gdbstub::stub::run_blocking::{BlockingEventLoop, Event, WaitForStopReasonError};
use gdbstub::stub::{DisconnectReason, GdbStub, MultiThreadStopReason};
use std::io::ErrorKind::{Interrupted, UnexpectedEof, WouldBlock};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::{fd::OwnedFd, unix::net::UnixStream};
use std::sync::Arc;
use std::time::Duration;
use target::GdbTarget;

/// How long gdb is listened to before the guest is asked whether it has stopped.
const POLL: Duration = Duration::from_millis(2);

/// A gdb that sits at its prompt does not outlast the guest by more than this.
const DETACH_TIMEOUT: Duration = Duration::from_secs(2);

pub enum GdbListener {
    Unix(PrivateSocket),
    Tcp(TcpListener),
}

/// Whether gdb is connected.
pub struct GdbServer(Arc<ConnectedFlag>);

impl GdbListener {
    /// `PORT` and `:PORT` are on the loopback interface, `HOST:PORT` is where it says, and
    /// anything else is the path of a Unix socket.
    pub fn bind(address: &str) -> Result<Self, ControlError> {
        let (host, port) = address.rsplit_once(':').unwrap_or(("", address));
        let is_port = !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
        let listener = match host {
            _ if !is_port || address.contains('/') => {
                PrivateSocket::bind(&crate::util::path_text::decode(address)).map(Self::Unix)
            }
            "" => TcpListener::bind(format!("127.0.0.1:{port}")).map(Self::Tcp),
            _ => TcpListener::bind(address).map(Self::Tcp),
        };
        listener.map_err(|cause| ControlError::Gdb { address: address.into(), cause })
    }

    /// What follows gdb's `target remote`.
    pub fn address(&self) -> String {
        match self {
            Self::Unix(socket) => socket.path.display().to_string(),
            Self::Tcp(listener) => listener.local_addr().map_or(String::new(), |at| at.to_string()),
        }
    }

    pub fn serve(&self, control: Control) -> Result<GdbServer, BackendError> {
        let shared = BackendError::io("share a socket");
        let accept: Acceptor = match self {
            Self::Unix(socket) => socket.acceptor().map_err(shared)?,
            Self::Tcp(listener) => {
                let listener = listener.try_clone().map_err(shared)?;
                Box::new(move || {
                    let (stream, _) = listener.accept()?;
                    stream.set_nodelay(true)?;
                    // Reading, writing and timeouts are the same on any stream socket.
                    Ok(OwnedFd::from(stream).into())
                })
            }
        };
        let connected = Arc::new(ConnectedFlag::default());
        let server = GdbServer(connected.clone());
        spawn("gdb", move || {
            while let Ok(stream) = accept() {
                connected.set(true);
                debug(stream, &control).log_error("serve gdb");
                connected.set(false);
            }
        })?;
        Ok(server)
    }
}

impl GdbServer {
    /// Waits for gdb to hear of the end and leave. In a `crashed` guest it may look around first.
    pub fn finish(&self, crashed: bool, interrupted: fn() -> bool) {
        self.0.wait_until_gone(if crashed { Duration::MAX } else { DETACH_TIMEOUT }, interrupted);
    }
}

/// However gdb leaves, the guest runs on without breakpoints, unless gdb has killed it.
fn debug(stream: UnixStream, control: &Control) -> Result<(), BackendError> {
    let mut link = Link { stream: BufReader::new(stream), unsent: Vec::new() };
    // What connects and says nothing, as a check for an open port does, starts no guest.
    if link.stream.fill_buf().map_err(BackendError::io("read from gdb"))?.is_empty() {
        return Ok(());
    }
    control.query(Query::Interrupt)?;
    let mut guest = GdbTarget::new(control.clone())?;
    match GdbStub::new(link).run_blocking::<Loop>(&mut guest) {
        Ok(DisconnectReason::Kill) => control.call(Request::Stop).map(drop),
        _ => control.query(Query::Resume(Resume::default())).map(drop),
    }
}

struct Link {
    stream: BufReader<UnixStream>,
    unsent: Vec<u8>,
}

impl Connection for Link {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.unsent.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Write::write_all(self.stream.get_mut(), &std::mem::take(&mut self.unsent))
    }
}

impl ConnectionExt for Link {
    fn read(&mut self) -> io::Result<u8> {
        Connection::flush(self)?;
        let mut byte = [0];
        self.stream.read_exact(&mut byte).map(|()| byte[0])
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Connection::flush(self)?;
        self.stream.get_ref().set_read_timeout(Some(POLL))?;
        let next = match self.stream.fill_buf() {
            Ok([]) => Err(UnexpectedEof.into()),
            Ok([byte, ..]) => Ok(Some(*byte)),
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
            Err(error) => Err(error),
        };
        self.stream.get_ref().set_read_timeout(None).and(next)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        Connection::flush(self).log_error("send gdb the last reply");
    }
}

enum Loop {}

impl BlockingEventLoop for Loop {
    type Target = GdbTarget;
    type Connection = Link;
    type StopReason = MultiThreadStopReason<u64>;

    fn wait_for_stop_reason(
        guest: &mut GdbTarget,
        link: &mut Link,
    ) -> Result<Event<Self::StopReason>, WaitForStopReasonError<BackendError, io::Error>> {
        loop {
            if let Some(reason) = guest.stop_reason().map_err(WaitForStopReasonError::Target)? {
                return Ok(Event::TargetStopped(reason));
            }
            if link.peek().map_err(WaitForStopReasonError::Connection)?.is_some() {
                let byte = ConnectionExt::read(link).map_err(WaitForStopReasonError::Connection)?;
                return Ok(Event::IncomingData(byte));
            }
        }
    }

    fn on_interrupt(guest: &mut GdbTarget) -> Result<Option<Self::StopReason>, BackendError> {
        guest.control.query(Query::Interrupt)?;
        guest.stop_reason()
    }
}
