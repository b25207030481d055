//! Answers the requests that look inside an attached guest. None of them writes to it.

use super::AttachError;
use super::cache::CachedMemory;
use super::lstar::LstarPlace;
use super::pause::Paused;
use super::vm::AttachedVm;
use crate::backend::kvm::PausedGuest;
use crate::backend::{BackendError, Query, QueryReply, replies};
use crate::guest::dump::DumpHeader;
use crate::guest::inspect::{InspectError, Inspector, Question};
use crate::guest::linux::{FindError, Kernel};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A dump that asks for nothing for this long has a disk that hangs, and loses its pause.
const DUMP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct QueryHandler<'a> {
    vm: &'a AttachedVm,
    /// A dump's pause, and when it was last of use.
    held: Option<(Paused<'a>, Instant)>,
    lstar_place: Option<LstarPlace>,
}

impl<'a> QueryHandler<'a> {
    pub fn new(vm: &'a AttachedVm) -> Self {
        Self { vm, held: None, lstar_place: None }
    }

    pub fn holds_guest(&mut self) -> bool {
        self.held.take_if(|(_, used)| used.elapsed() > DUMP_TIMEOUT);
        self.held.is_some()
    }

    pub fn release(&mut self) {
        self.held = None;
    }

    pub fn answer(&mut self, query: Query) -> Result<QueryReply, BackendError> {
        let reply = self.try_answer(query);
        // Memory that has gone looks like a damaged kernel.
        if self.vm.has_exited() { Err(AttachError::VmmExited.into()) } else { reply }
    }

    fn try_answer(&mut self, query: Query) -> Result<QueryReply, BackendError> {
        let vm = self.vm;
        let memory = CachedMemory::new(&*vm.memory);
        match query {
            Query::Ask(question, scope) => {
                let linux = self.linux()?;
                let place = (question == Question::Check).then(LstarPlace::find).flatten();
                let paused = vm.pause()?;
                let lstar = place.map(|it| it.read(&vm.host, &vm.vcpus)).unwrap_or_default();
                let guest = PausedGuest { memory: &memory, vcpus: paused.registers.clone() };
                let inspector = Inspector::new(&guest, linux.as_deref());
                let elf = vm.vmlinux_file.as_deref().filter(|_| linux.is_ok());
                let inspector = Inspector { lstar: &lstar, elf, ..inspector };
                let answer = crate::capture::inspect(&inspector, &question, scope);
                drop(paused);
                return replies::answer(&answer?, vm.longest_pause());
            }
            Query::Pause if self.held.is_none() => {
                // The search for the kernel needs no pause, so it comes first.
                self.linux()?.ok();
                self.lstar_place = LstarPlace::find();
                self.held = Some((vm.pause()?, Instant::now()));
            }
            Query::Unpause => self.release(),
            Query::DumpHeader => {
                let guest = PausedGuest { memory: &memory, vcpus: self.dump()?.registers.clone() };
                let mut header = DumpHeader::of(&guest, vm.known_kernel().as_deref());
                if let Some(place) = &self.lstar_place {
                    header.lstar = place.read(&vm.host, &vm.vcpus);
                }
                return Ok(QueryReply::DumpHeader(Box::new(header)));
            }
            Query::Pages(from) => {
                self.dump()?;
                return Ok(replies::pages(&*vm.memory, from).map_err(InspectError::from)?);
            }
            Query::ProcessCore(id) => {
                let linux = self.linux()?;
                let guest = PausedGuest { memory: &memory, vcpus: self.dump()?.registers.clone() };
                let core = Inspector::new(&guest, linux.as_deref()).process_core(id)?;
                self.dump()?;
                return Ok(QueryReply::ProcessCore(Box::new(core)));
            }
            Query::Physical(ranges) => {
                self.dump()?;
                return Ok(replies::physical(&*vm.memory, &ranges).map_err(InspectError::from)?);
            }
            Query::Poll => {}
            _ => return Err(BackendError::Unsupported),
        }
        Ok(QueryReply::Nothing)
    }

    /// Some questions can be answered without Linux.
    fn linux(&self) -> Result<Result<Arc<Kernel>, FindError>, AttachError> {
        match self.vm.kernel() {
            Err(AttachError::NoLinux(cause @ FindError::WrongVmlinux { .. })) => Err(cause.into()),
            Err(AttachError::NoLinux(cause)) => Ok(Err(cause)),
            found => found.map(Ok),
        }
    }

    fn dump(&mut self) -> Result<&Paused<'a>, AttachError> {
        let (paused, used) = self.held.as_mut().ok_or(AttachError::DumpStalled)?;
        *used = Instant::now();
        Ok(paused)
    }
}
