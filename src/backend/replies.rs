//! The replies to queries that every back end makes in the same way.

use super::{BackendError, QueryReply};
use crate::guest::dump;
use crate::guest::inspect::Answer;
use crate::x86::{MemoryError, PhysMemory};
use serde_bytes::ByteBuf;
use std::{ops::Range, time::Duration};

/// How much RAM one reply covers.
const PAGES_PER_REPLY: u64 = 16 << 20;
/// It has to fit a frame.
const MAX_ANSWER: usize = 60 << 20;

pub fn answer(answer: &Answer, paused: Duration) -> Result<QueryReply, BackendError> {
    let json = serde_json::to_vec(answer).map_err(BackendError::unexpected)?;
    if json.len() > MAX_ANSWER {
        return Err(BackendError::AnswerTooLarge);
    }
    Ok(QueryReply::Answer { json: ByteBuf::from(json), paused })
}

pub fn physical(memory: &dyn PhysMemory, ranges: &[Range<u64>]) -> Result<QueryReply, MemoryError> {
    Ok(QueryReply::Bytes(dump::read_batch(memory, ranges)?.into()))
}

/// The next pages that are in use, from this physical address on.
pub fn pages(memory: &dyn PhysMemory, from: u64) -> Result<QueryReply, MemoryError> {
    let Some(ram) = memory.ram().into_iter().find(|ram| ram.end > from) else {
        return Ok(QueryReply::Pages { runs: Vec::new(), next: None });
    };
    let start = from.max(ram.start);
    let range = start..ram.end.min(start + PAGES_PER_REPLY);
    let mut runs = Vec::new();
    dump::each_used_run(memory, std::slice::from_ref(&range), |at, bytes| {
        runs.push((at.0, ByteBuf::from(bytes.to_vec())));
        Ok::<_, MemoryError>(())
    })?;
    Ok(QueryReply::Pages { runs, next: Some(range.end) })
}
