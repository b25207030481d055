//! The framed byte stream to a machine that runs elsewhere. A frame is a kind, a length and a
//! body. Both ends are the same release, so the encoding is free to change.

use super::{Message, Reply, Request, Settings};
use crate::trace;
use crate::vmm::devices::Seed;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime};

/// Above any batch of events, and any set of symbols.
const MAX_BODY: usize = 64 << 20;
/// The kinds of frame: a block of events as a trace file has it, or any other [`Frame`] by postcard.
const EVENTS: u8 = 1;
const VALUE: u8 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// Followed, outside any frame, by this many bytes of kernel and of initrd, then by the modules.
    /// The time is the date on the user's side, for a host that has a clock of its own.
    Launch(Box<Settings>, u64, Option<u64>, SystemTime),
    Request(Request),
    Reply(Reply),
    Message(Message),
    /// The machine is gone, and another can be launched.
    Idle,
    /// For the guest of a warm start, and followed by `length` bytes of files. The next launch runs that guest.
    HandOver {
        seed: Seed,
        length: u64,
        limit: Duration,
        now: SystemTime,
    },
}

fn damaged(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

impl Frame {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut frame = vec![0; 5];
        let kind = if let Self::Message(Message::Events(events)) = self {
            trace::encode_block(events, &mut frame);
            EVENTS
        } else {
            postcard::to_io(self, &mut frame).map_err(damaged)?;
            VALUE
        };
        let length = (frame.len() - 5) as u32;
        frame[0] = kind;
        frame[1..5].copy_from_slice(&length.to_le_bytes());
        out.write_all(&frame)
    }

    pub fn read(input: &mut dyn Read) -> io::Result<Self> {
        let mut head = [0; 5];
        // Zeros between frames are padding.
        while head[0] == 0 {
            input.read_exact(&mut head[..1])?;
        }
        input.read_exact(&mut head[1..])?;
        let [kind, length @ ..] = head;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_BODY {
            return Err(damaged(format!("a frame of {length} bytes")));
        }
        let mut body = Vec::with_capacity(length.min(1 << 20));
        if input.take(length as u64).read_to_end(&mut body)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(match kind {
            EVENTS => Self::Message(Message::Events(trace::decode_block(&body).map_err(damaged)?)),
            VALUE => postcard::from_bytes(&body).map_err(damaged)?,
            _ => return Err(damaged(format!("a frame of unknown kind {kind}"))),
        })
    }
}
