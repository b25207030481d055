//! The hash tables of TCP, UDP and Unix sockets, in every network namespace. They also hold the
//! sockets that no process has open: closed connections, and those that await `accept`.

use super::ProcessReader;
use crate::guest::linux::{
    ReadError,
    error::need,
    space::{container_of, u64_at},
};
use crate::x86::VirtAddr;
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

const MAX_SOCKETS: usize = 1 << 22;
const MAX_BUCKETS: usize = 1 << 24;
const MAX_NAMESPACES: usize = 1 << 16;
const UNIX_BUCKETS: u64 = 512;
/// Of the table by port, which holds the listening sockets before Linux 5.19.
const LISTENING_BUCKETS: u64 = 32;
const BUCKETS_AT_ONCE: u64 = 512;
/// A bucket is two words, or a few more with lock debugging.
const MAX_BUCKET_SIZE: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Protocol {
    Tcp,
    Udp,
    Unix,
}

/// An array of buckets, each with the head of a chain of sockets.
struct Table {
    what: &'static str,
    start: VirtAddr,
    count: u64,
    bucket_size: u64,
    head: u64,
}

impl ProcessReader<'_> {
    /// Adds each `struct sock` in the tables to `found`, and returns what kept a table from being
    /// read to its end.
    pub fn hashed_sockets(&self, found: &mut FxHashSet<VirtAddr>) -> Vec<ReadError> {
        let mut roots = BTreeSet::new();
        let mut errors = Vec::from_iter(self.find_tables(&mut roots).err());
        let mut tables = Vec::new();
        for (protocol, root) in roots {
            match self.tables_at(protocol, root) {
                Ok(more) => tables.extend(more),
                Err(error) => errors.push(error),
            }
        }
        // A namespace with its own table of connections still shares that of listening sockets.
        tables.sort_by_key(|table| table.start);
        tables.dedup_by_key(|table| table.start);
        for table in &tables {
            errors.extend(self.walk(table, found).err());
        }
        errors
    }

    /// A namespace has either a table of its own, or a pointer to the common one.
    fn find_tables(&self, roots: &mut BTreeSet<(Protocol, VirtAddr)>) -> Result<(), ReadError> {
        let (layout, space) = (self.layout, self.space);
        let places = [
            (Protocol::Tcp, "tcp_hashinfo", layout.net_tcp),
            (Protocol::Udp, "udp_table", layout.net_udp),
            (Protocol::Unix, "unix_socket_table", layout.net_unix),
        ];
        for (protocol, variable, _) in places {
            roots.extend(self.kernel.symbols.address(variable).map(|root| (protocol, root)));
        }
        let (head, link) = (self.kernel.variable("net_namespace_list")?, need!(layout.net_list));
        space.each_in_list("list of network namespaces", head, link, MAX_NAMESPACES, |net| {
            for (protocol, _, pointer) in places {
                let Some(pointer) = pointer else { continue };
                roots.extend(space.nullable(net + pointer)?.map(|root| (protocol, root)));
            }
            Ok(())
        })
    }

    fn tables_at(&self, protocol: Protocol, root: VirtAddr) -> Result<Vec<Table>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let count = |mask: u64| space.u32(root + mask).map(|mask| u64::from(mask) + 1);
        let of_heads = |what, start, count| Table { what, start, count, bucket_size: 8, head: 0 };
        Ok(match protocol {
            Protocol::Unix => vec![of_heads("table of Unix sockets", root, UNIX_BUCKETS)],
            Protocol::Udp => vec![Table {
                what: "table of UDP sockets",
                start: space.pointer(root + need!(layout.udp_buckets))?,
                count: count(need!(layout.udp_mask))?,
                bucket_size: need!(layout.udp_bucket_size),
                head: need!(layout.udp_bucket_head),
            }],
            Protocol::Tcp => {
                let connected = of_heads(
                    "table of TCP connections",
                    space.pointer(root + need!(layout.tcp_connected))?,
                    count(need!(layout.tcp_connected_mask))?,
                );
                let (start, count) = match layout.tcp_listening_by_port {
                    Some(array) => (root + array, LISTENING_BUCKETS),
                    None => (
                        space.pointer(root + need!(layout.tcp_listening))?,
                        count(need!(layout.tcp_listening_mask))?,
                    ),
                };
                let listening = Table {
                    what: "table of listening sockets",
                    start,
                    count,
                    bucket_size: need!(layout.listening_size),
                    head: need!(layout.listening_head),
                };
                vec![connected, listening]
            }
        })
    }

    fn walk(&self, table: &Table, found: &mut FxHashSet<VirtAddr>) -> Result<(), ReadError> {
        let (layout, what) = (self.layout, table.what);
        let link = need!(layout.sock_link);
        if table.count > MAX_BUCKETS as u64 {
            return Err(ReadError::TooLong { what, limit: MAX_BUCKETS });
        }
        if table.head + 8 > table.bucket_size || table.bucket_size > MAX_BUCKET_SIZE {
            return Err(ReadError::Damaged { what, at: table.start });
        }
        let bad_pointer = |cause| ReadError::bad_pointer(what, cause);
        for first in (0..table.count).step_by(BUCKETS_AT_ONCE as usize) {
            let size = BUCKETS_AT_ONCE.min(table.count - first) * table.bucket_size;
            let buckets = self.space.bytes(table.start + first * table.bucket_size, size as usize);
            for bucket in buckets.map_err(bad_pointer)?.chunks(table.bucket_size as usize) {
                let mut node = u64_at(bucket, table.head as usize).unwrap_or(0);
                // A chain ends in NULL, or in an odd number.
                while node != 0 && node & 1 == 0 {
                    let next = self.space.u64(VirtAddr(node)).map_err(bad_pointer)?;
                    if !found.insert(container_of(VirtAddr(node), link)) {
                        return Err(ReadError::Loop { what, at: VirtAddr(node) });
                    }
                    if found.len() > MAX_SOCKETS {
                        return Err(ReadError::TooLong { what, limit: MAX_SOCKETS });
                    }
                    node = next;
                }
            }
        }
        Ok(())
    }
}
