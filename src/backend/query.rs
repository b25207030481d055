//! The calls that look inside a running guest: questions, dumps and its flight record.

use super::{BackendError, Control, Query, QueryReply, Reply, Request};
use crate::guest::dump::DumpFile;
use crate::guest::inspect::{Answer, Question, Scope};
use crate::util::LogError;
use crate::x86::PhysAddr;
use std::io::{self, Read};
use std::{path::Path, time::Duration};

/// Keeps a guest still until it is dropped.
struct PauseGuard<'a>(&'a Control);

impl Drop for PauseGuard<'_> {
    fn drop(&mut self) {
        self.0.query(Query::Unpause).log_error("let the guest go on");
    }
}

/// A trace file that goes into a dump.
pub type Record = Box<dyn Read + Send>;

impl Control {
    pub fn query(&self, query: Query) -> Result<QueryReply, BackendError> {
        match self.call(Request::Query(query))? {
            Reply::Query(reply) => Ok(reply),
            other => Err(BackendError::unexpected(other)),
        }
    }

    /// The answer, and how long the guest stood still for it.
    pub fn ask(
        &self,
        question: Question,
        scope: Scope,
    ) -> Result<(Answer, Duration), BackendError> {
        match self.query(Query::Ask(question, scope))? {
            QueryReply::Answer { json, paused } => {
                Ok((serde_json::from_slice(&json).map_err(BackendError::unexpected)?, paused))
            }
            other => Err(BackendError::unexpected(other)),
        }
    }

    /// Saves the guest as an ELF core. It stands still until its memory has been copied and
    /// `record` has been called.
    pub fn dump(
        &self,
        path: &Path,
        record: impl FnOnce() -> Option<Record>,
    ) -> Result<(), BackendError> {
        let failed = |cause| BackendError::Dump { path: path.into(), cause };
        self.query(Query::Pause)?;
        let paused = PauseGuard(self);
        let mut file = match self.query(Query::DumpHeader)? {
            QueryReply::DumpHeader(header) => DumpFile::create(path, *header).map_err(failed)?,
            other => return Err(BackendError::unexpected(other)),
        };
        let mut from = Some(0);
        while let Some(address) = from {
            let (runs, next) = match self.query(Query::Pages(address))? {
                QueryReply::Pages { runs, next } => (runs, next),
                other => return Err(BackendError::unexpected(other)),
            };
            for (start, bytes) in runs {
                file.store(PhysAddr(start), &bytes).map_err(failed)?;
            }
            from = next;
        }
        let mut record = record();
        drop(paused);
        file.finish(record.as_mut().map(|record| record as &mut dyn Read)).map_err(failed)
    }

    /// Saves one process as an ELF core while the guest stands still, and says what the core lacks.
    pub fn dump_process(&self, path: &Path, id: u32) -> Result<Vec<String>, BackendError> {
        self.query(Query::Pause)?;
        let _paused = PauseGuard(self);
        let core = match self.query(Query::ProcessCore(id))? {
            QueryReply::ProcessCore(core) => core,
            other => return Err(BackendError::unexpected(other)),
        };
        let failed = |cause| BackendError::Dump { path: path.into(), cause };
        core.write(path, failed, |ranges| match self.query(Query::Physical(ranges))? {
            QueryReply::Bytes(bytes) => Ok(bytes.into_vec()),
            other => Err(BackendError::unexpected(other)),
        })?;
        Ok(core.warnings)
    }

    /// The flight record of the guest behind a control socket, if it is being recorded.
    pub fn remote_record(&self) -> Option<Record> {
        let mut parts = RecordParts { control: self.clone(), part: io::Cursor::default() };
        parts.fetch().ok().filter(|&length| length > 0)?;
        Some(Box::new(parts))
    }
}

struct RecordParts {
    control: Control,
    part: io::Cursor<Vec<u8>>,
}

impl RecordParts {
    fn fetch(&mut self) -> io::Result<usize> {
        self.part = match self.control.query(Query::Record).map_err(io::Error::other)? {
            QueryReply::Bytes(bytes) => io::Cursor::new(bytes.into_vec()),
            other => return Err(io::Error::other(BackendError::unexpected(other))),
        };
        Ok(self.part.get_ref().len())
    }
}

impl Read for RecordParts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.part.position() == self.part.get_ref().len() as u64 {
            self.fetch()?;
        }
        self.part.read(buffer)
    }
}
