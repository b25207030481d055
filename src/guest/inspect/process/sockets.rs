//! `sockets`: those in the kernel's tables, and those that processes have open, with their owners.

use super::lists::descriptor_tables;
use super::warnings::is_about_the_kernel;
use super::{MAX_DESCRIPTORS, Owner, Socket, Sockets, Warnings};
use crate::guest::inspect::{InspectError, Inspector, Scope};
use crate::guest::linux::process::{Endpoints, ProcessReader};
use crate::guest::linux::{ReadError, TaskInfo};
use crate::x86::{GuestText, VirtAddr};
use rustc_hash::{FxHashMap, FxHashSet};

type Owners = FxHashMap<VirtAddr, Vec<Owner>>;

/// From 1 on.
const STATES: [&str; 11] = [
    "established",
    "syn_sent",
    "syn_recv",
    "fin_wait1",
    "fin_wait2",
    "time_wait",
    "close",
    "close_wait",
    "last_ack",
    "listen",
    "closing",
];
const TYPES: [&str; 5] = ["stream", "dgram", "raw", "rdm", "seqpacket"];

fn name_or_number(names: &[&str], number: u16) -> String {
    let name = usize::from(number).checked_sub(1).and_then(|index| names.get(index));
    name.map_or_else(|| number.to_string(), |name| (*name).into())
}

fn owners(
    reader: &ProcessReader,
    threads: &[TaskInfo],
    warnings: &mut Warnings,
) -> Result<Owners, ReadError> {
    let (mut owners, mut room) = (Owners::default(), MAX_DESCRIPTORS);
    for (task, table) in descriptor_tables(reader, threads, warnings)? {
        let open =
            warnings.keep("files", task, reader.descriptors(table, room))?.unwrap_or_default();
        room -= open.len();
        for descriptor in open {
            if let Some(Some(sock)) = warnings.keep("files", task, reader.sock_of(descriptor))? {
                let owner =
                    Owner { pid: task.pid, name: (&task.comm).into(), fd: descriptor.number };
                owners.entry(sock).or_default().push(owner);
            }
        }
    }
    Ok(owners)
}

fn describe(reader: &ProcessReader, sock: VirtAddr, owners: &Owners) -> Result<Socket, ReadError> {
    let read = reader.socket(sock)?;
    let name = read.protocol.as_bytes().to_ascii_lowercase();
    let protocol = name.strip_suffix(b"v6").or(name.strip_suffix(b"-stream")).unwrap_or(&name);
    let mut socket = Socket {
        protocol: (&GuestText::from(protocol)).into(),
        family: "other".into(),
        kind: name_or_number(&TYPES, read.kind),
        state: name_or_number(&STATES, read.state.into()),
        inode: read.inode,
        uid: read.uid,
        net_namespace: read.net_namespace,
        owners: owners.get(&sock).cloned().unwrap_or_default(),
        ..Socket::default()
    };
    if socket.state == "close" && !protocol.ends_with(b"tcp") {
        socket.state = "unconnected".into();
    }
    match read.endpoints {
        Endpoints::Internet { local, remote } => {
            socket.family = if local.is_ipv4() { "ipv4" } else { "ipv6" }.into();
            socket.local_address = Some(local.ip());
            socket.local_port = Some(local.port());
            socket.remote_address = Some(remote.ip());
            socket.remote_port = Some(remote.port());
        }
        Endpoints::Unix { path, peer } => {
            socket.family = "unix".into();
            socket.path = path.as_ref().map(Into::into);
            socket.peer_inode = peer.map(|peer| reader.inode_of_sock(peer)).transpose()?.flatten();
            socket.peer = peer.and_then(|peer| owners.get(&peer)?.first().cloned());
        }
        Endpoints::Other => {}
    }
    Ok(socket)
}

impl Inspector<'_> {
    pub(in crate::guest::inspect) fn sockets(&self, scope: Scope) -> Result<Sockets, InspectError> {
        self.with_reader("listing sockets", |reader| {
            let mut warnings = Warnings::default();
            let threads = self.every_thread(&mut warnings)?;
            let chosen = self.chosen(&threads, scope)?;
            let chosen: FxHashSet<u32> = chosen.iter().map(|task| task.pid).collect();
            let owners = owners(reader, &threads, &mut warnings)?;
            let mut socks = FxHashSet::default();
            if scope == Scope::Machine {
                for error in reader.hashed_sockets(&mut socks) {
                    warnings.add(format!("sockets without an owner may be missing: {error}"));
                }
            }
            for (&sock, owners) in &owners {
                if owners.iter().any(|owner| chosen.contains(&owner.pid)) {
                    socks.insert(sock);
                }
            }
            let mut socks = Vec::from_iter(socks);
            socks.sort_unstable();
            let mut sockets = Vec::new();
            for sock in socks {
                match describe(reader, sock, &owners) {
                    Ok(socket) => sockets.push(socket),
                    Err(error) if is_about_the_kernel(&error) => return Err(error.into()),
                    Err(error) => {
                        warnings.add(format!("cannot read the socket at {sock}: {error}"))
                    }
                }
            }
            sockets.sort_by_cached_key(|it| {
                let has_no_address = (it.family == "other", it.family == "unix");
                let addresses =
                    (it.local_address, it.local_port, it.remote_address, it.remote_port);
                (it.net_namespace, has_no_address, it.protocol.to_string(), addresses, it.inode)
            });
            Ok(Sockets { sockets, warnings: warnings.finish() })
        })
    }
}
