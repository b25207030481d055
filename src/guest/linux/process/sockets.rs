//! One socket, as /proc/net describes it.

use super::ProcessReader;
use crate::guest::linux::{ReadError, error::need};
use crate::x86::{GuestText, VirtAddr};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX, SOCK_STREAM};
use std::net::{IpAddr, SocketAddr};

/// The states whose sockets are only the first part of a `struct sock`, with a few members more.
const TIME_WAIT: u8 = 6;
const NEW_SYN_RECV: u8 = 12;
const SYN_RECV: u8 = 3;
const PROTOCOL_NAME: usize = 32;
/// A `sockaddr_un`, with a NUL that may follow the longest path.
const MAX_UNIX_ADDRESS: u32 = 111;

#[derive(Debug, Clone)]
pub enum Endpoints {
    Internet {
        local: SocketAddr,
        remote: SocketAddr,
    },
    Unix {
        /// An abstract name starts with `@`, which also stands for each NUL in it.
        path: Option<GuestText>,
        peer: Option<VirtAddr>,
    },
    Other,
}

#[derive(Debug, Clone)]
pub struct Socket {
    /// The kernel's name for it, such as `TCPv6` or `UNIX-STREAM`.
    pub protocol: GuestText,
    /// `SOCK_STREAM` and so on.
    pub kind: u16,
    /// One of TCP's, which the other protocols borrow.
    pub state: u8,
    pub endpoints: Endpoints,
    /// None if no file stands for it.
    pub inode: Option<u64>,
    pub uid: Option<u32>,
    pub net_namespace: Option<u32>,
}

impl ProcessReader<'_> {
    pub fn socket(&self, sock: VirtAddr) -> Result<Socket, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let protocol = space.pointer(sock + need!(layout.sock_protocol))?;
        let [state] = space.array(sock + need!(layout.sock_state))?;
        let family = u32::from(space.u16(sock + need!(layout.sock_family))?);
        let mut socket = Socket {
            protocol: space.text(protocol + need!(layout.protocol_name), PROTOCOL_NAME)?,
            kind: SOCK_STREAM as u16,
            state,
            endpoints: self.endpoints(sock, family)?,
            inode: None,
            uid: None,
            net_namespace: match layout.sock_net.zip(layout.net_namespace_id) {
                Some((net, id)) => Some(space.u32(space.pointer(sock + net)? + id)?),
                None => None,
            },
        };
        match (family, state) {
            (AF_INET | AF_INET6, TIME_WAIT) => {
                [socket.state] = space.array(sock + need!(layout.time_wait_state))?;
            }
            (AF_INET | AF_INET6, NEW_SYN_RECV) => {
                socket.state = SYN_RECV;
                if let Some(listener) = space.nullable(sock + need!(layout.sock_listener))? {
                    socket.uid = Some(space.u32(listener + need!(layout.sock_uid))?);
                }
            }
            _ => {
                socket.kind = space.u16(sock + need!(layout.sock_type))?;
                socket.uid = Some(space.u32(sock + need!(layout.sock_uid))?);
                socket.inode = self.inode_of_sock(sock)?;
            }
        }
        Ok(socket)
    }

    pub fn inode_of_sock(&self, sock: VirtAddr) -> Result<Option<u64>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        match space.nullable(sock + need!(layout.sock_socket))? {
            Some(socket) => Ok(Some(space.u64(socket + need!(layout.socket_inode))?)),
            None => Ok(None),
        }
    }

    fn endpoints(&self, sock: VirtAddr, family: u32) -> Result<Endpoints, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let (local, remote) = match family {
            AF_INET => (
                IpAddr::from(space.array::<4>(sock + need!(layout.sock_local_v4))?),
                IpAddr::from(space.array::<4>(sock + need!(layout.sock_remote_v4))?),
            ),
            AF_INET6 => (
                IpAddr::from(space.array::<16>(sock + need!(layout.sock_local_v6))?),
                IpAddr::from(space.array::<16>(sock + need!(layout.sock_remote_v6))?),
            ),
            // As a module, it leaves its types out of the kernel's.
            AF_UNIX if layout.unix_address.is_some() => {
                let peer = space.nullable(sock + need!(layout.unix_peer))?;
                return Ok(Endpoints::Unix { path: self.unix_path(sock)?, peer });
            }
            _ => return Ok(Endpoints::Other),
        };
        let local_port = space.u16(sock + need!(layout.sock_local_port))?;
        let remote_port = space.u16(sock + need!(layout.sock_remote_port))?.swap_bytes();
        Ok(Endpoints::Internet {
            local: SocketAddr::new(local, local_port),
            remote: SocketAddr::new(remote, remote_port),
        })
    }

    fn unix_path(&self, sock: VirtAddr) -> Result<Option<GuestText>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let Some(address) = space.nullable(sock + need!(layout.unix_address))? else {
            return Ok(None);
        };
        let length = space.u32(address + need!(layout.unix_address_length))?;
        if !(3..=MAX_UNIX_ADDRESS).contains(&length) {
            return Err(ReadError::Damaged { what: "address of a Unix socket", at: address });
        }
        // The family comes first.
        let start = address + need!(layout.unix_address_name) + 2;
        let mut path = space.bytes(start, length as usize - 2)?;
        if path[0] != 0 {
            path.pop();
        }
        for byte in path.iter_mut().filter(|byte| **byte == 0) {
            *byte = b'@';
        }
        Ok(Some(GuestText::from(&path)))
    }
}
