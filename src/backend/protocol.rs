//! What can be asked of a back end, and what it tells of its own accord.

use super::ExitReason;
use crate::capture::CaptureConfig;
use crate::guest::dump::{DumpHeader, ProcessCore};
use crate::guest::inspect::{Question, Scope};
use crate::trace::Event;
use crate::vmm::devices::Stream;
use crate::x86::CpuState;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{ops::Range, time::Duration};

/// Each request gets one [`Reply`], in order.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Bytes for the guest's console or program.
    Input(Vec<u8>),
    EndInput,
    /// Ends the run. The guest can still be looked at.
    Stop,
    StartCapture(Box<CaptureConfig>),
    StopCapture,
    Query(Query),
    /// Only wakes the emulated host.
    Keepalive,
    /// Takes the machine down; the last request.
    Quit,
    /// The size of the user's terminal.
    Resize {
        rows: u16,
        columns: u16,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// How much of the input was taken; the rest is offered again at [`Message::RoomForInput`].
    Taken(usize),
    Query(QueryReply),
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    RoomForInput,
    /// The last message. An error is ours, not the guest's.
    Ended(Result<ExitReason, String>),
    /// Events have frames of their own. A skipped variant must come last, or postcard misnumbers the rest.
    #[serde(skip)]
    Events(Vec<Event>),
}

/// The requests that look inside a guest or debug it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Query {
    /// Pauses the guest for as long as the answer takes.
    Ask(Question, Scope),
    /// Keeps the guest still until a matching `Unpause`.
    Pause,
    Unpause,
    DumpHeader,
    /// The next pages that are in use, from this physical address on.
    Pages(u64),
    /// The plan of the core of the process with this id.
    ProcessCore(u32),
    /// The bytes of these ranges of RAM.
    Physical(Vec<Range<u64>>),
    Registers,
    /// Sets a vCPU's general registers, RIP and RFLAGS.
    SetRegisters(usize, Box<CpuState>),
    Read {
        scope: Scope,
        address: u64,
        length: u16,
    },
    Write {
        scope: Scope,
        address: u64,
        bytes: Vec<u8>,
    },
    /// Stops the guest for a debugger, unless it stands for one already.
    Interrupt,
    Resume(Resume),
    /// Why the guest stands for its debugger, if it does.
    Poll,
    /// How many breakpoints a debugger can have, and whether it can step.
    DebugCapabilities,
    /// The trace's header, without a recording's own fields. The control socket answers it.
    Describe,
    /// The next part of the flight record, which the control socket's first such request freezes.
    Record,
}

/// How a guest goes on under a debugger.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Resume {
    pub breakpoints: Vec<u64>,
    /// The vCPU that runs a single instruction.
    pub step: Option<usize>,
    /// The only vCPU that runs.
    pub solo: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DebugStop {
    Interrupted,
    Breakpoint(usize),
    Stepped(usize),
    /// With the vCPU that crashed, if one did.
    Ended {
        status: u8,
        crashed: Option<usize>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum QueryReply {
    Nothing,
    /// An answer of `inspect`, as JSON.
    Answer {
        json: ByteBuf,
        paused: Duration,
    },
    DumpHeader(Box<DumpHeader>),
    ProcessCore(Box<ProcessCore>),
    Pages {
        runs: Vec<(u64, ByteBuf)>,
        next: Option<u64>,
    },
    Registers(Vec<CpuState>),
    Bytes(ByteBuf),
    Stop(DebugStop),
    DebugCapabilities {
        breakpoints: usize,
        step: bool,
    },
}
