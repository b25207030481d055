//! Answers the requests that look inside a guest, beside its memory and with its vCPUs paused.

use super::debugger::Debugger;
use super::vcpu_threads::{Paused, VcpuThreads};
use crate::backend::{BackendError, Query, QueryReply, replies};
use crate::capture::OsConfig;
use crate::guest::dump::DumpHeader;
use crate::guest::inspect::{self, InspectError, Inspector, Scope};
use crate::guest::linux::{FindError, Kernel, resident};
use crate::image::Blob;
use crate::probe::Mechanisms;
use crate::target::{PatchedMemory, Target};
use crate::x86::bits::MSR_LSTAR;
use crate::x86::{CpuState, MemoryError, PhysAddr, PhysMemory, ProbedPlace, VirtAddr};
use serde_bytes::ByteBuf;
use std::{ops::Range, sync::Arc, time::Instant};

/// The guest, while its vCPUs stand still.
pub struct PausedGuest<'a, M> {
    pub memory: &'a M,
    pub vcpus: Vec<CpuState>,
}

impl<M: PhysMemory> PhysMemory for PausedGuest<'_, M> {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        self.memory.read(address, buffer)
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.memory.ram()
    }

    fn probed_place(&self, ip: u64) -> Option<ProbedPlace> {
        self.memory.probed_place(ip)
    }
}

impl<M: PhysMemory> Target for PausedGuest<'_, M> {
    fn vcpus(&self) -> &[CpuState] {
        &self.vcpus
    }
}

pub struct QueryHandler {
    memory: Arc<PatchedMemory>,
    os: OsConfig,
    /// The file of a kernel that is not Linux.
    elf: Option<Blob>,
    /// Looked for at each request, unless vCPU 0 still runs the one that was found.
    linux: Result<Kernel, FindError>,
    pauses: u32,
    pub debugger: Debugger,
}

/// Empty if KVM does not give it for every vCPU.
fn lstar(paused: &Paused<'_>) -> Vec<u64> {
    let values = paused.slots.iter().map(|slot| slot.vcpu.read_msr(MSR_LSTAR).ok()?);
    values.collect::<Option<_>>().unwrap_or_default()
}

impl QueryHandler {
    pub fn new(memory: Arc<PatchedMemory>, os: OsConfig, kernel: Blob, host: Mechanisms) -> Self {
        let elf = (!matches!(os, OsConfig::Linux(_))).then_some(kernel);
        let linux = Err(FindError::NoKernel);
        Self { memory, os, elf, linux, pauses: 0, debugger: Debugger::new(host) }
    }

    pub fn answer(
        &mut self,
        query: Query,
        threads: &VcpuThreads,
    ) -> Result<QueryReply, BackendError> {
        match query {
            Query::Ask(question, scope) => {
                let start = Instant::now();
                let answer = self.inspect(threads, |inspector| {
                    crate::capture::inspect(inspector, &question, scope)
                })?;
                return replies::answer(&answer, start.elapsed());
            }
            Query::Pause => {
                let _paused = threads.pause_outside_stubs(&*self.memory);
                self.pauses += 1;
                threads.request_pause();
            }
            Query::Unpause if self.pauses > 0 => {
                self.pauses -= 1;
                threads.pause().notify_kvmclock_paused();
                threads.resume();
            }
            Query::Unpause => {}
            Query::DumpHeader => {
                let header = self.inspect(threads, |it| {
                    let mut header = DumpHeader::of(it.target, it.linux.ok());
                    header.lstar = it.lstar.to_vec();
                    Ok(header)
                })?;
                return Ok(QueryReply::DumpHeader(Box::new(header)));
            }
            Query::Pages(from) => {
                return Ok(replies::pages(&*self.memory, from).map_err(InspectError::from)?);
            }
            Query::ProcessCore(id) => {
                let core = self.inspect(threads, |inspector| inspector.process_core(id))?;
                return Ok(QueryReply::ProcessCore(Box::new(core)));
            }
            Query::Physical(ranges) => {
                return Ok(replies::physical(&*self.memory, &ranges).map_err(InspectError::from)?);
            }
            Query::Registers => {
                return Ok(QueryReply::Registers(threads.pause().registers()));
            }
            Query::SetRegisters(index, cpu) => {
                let mut paused = threads.pause();
                let slot = paused.slots.get_mut(index).ok_or(BackendError::NoVcpu(index))?;
                slot.vcpu.set_general(&cpu);
            }
            Query::Read { scope, address, length } => {
                let mut bytes = vec![0; length.into()];
                let done = self.inspect(threads, |inspector| {
                    let tables = inspector.tables(scope, address >> 63 == 1)?;
                    Ok(resident::read_some(tables, inspector.target, VirtAddr(address), &mut bytes))
                })?;
                bytes.truncate(done);
                return Ok(QueryReply::Bytes(ByteBuf::from(bytes)));
            }
            Query::Write { scope, address, bytes } => {
                self.write(threads, scope, address, &bytes)?
            }
            Query::Interrupt => {
                let _paused = threads.pause_outside_stubs(&*self.memory);
                self.debugger.interrupt(threads);
            }
            Query::Resume(resume) => self.debugger.resume(threads, &resume)?,
            Query::Poll => {
                return Ok(self.debugger.stop.map_or(QueryReply::Nothing, QueryReply::Stop));
            }
            Query::DebugCapabilities => return Ok(self.debugger.capabilities(threads)),
            Query::Describe | Query::Record => return Err(BackendError::Unsupported),
        }
        Ok(QueryReply::Nothing)
    }

    fn inspect<T>(
        &mut self,
        threads: &VcpuThreads,
        work: impl FnOnce(&Inspector) -> Result<T, InspectError>,
    ) -> Result<T, BackendError> {
        let mut paused = threads.pause_outside_stubs(&*self.memory);
        let guest = PausedGuest { memory: &*self.memory, vcpus: paused.registers() };
        let lstar = lstar(&paused);
        let mut profile = None;
        match &self.os {
            OsConfig::Linux(layout) => {
                let runs = |kernel: &Kernel| kernel.is_mapped_by(&guest, &guest.vcpus[0]);
                if !self.linux.as_ref().is_ok_and(runs) {
                    let found = inspect::find_kernel(&guest, layout.as_deref());
                    match (found, &self.linux) {
                        // A vCPU that has crashed may map no kernel at all.
                        (Err(FindError::NoKernel), Ok(_)) if guest.vcpus[0].is_at_reset() => {}
                        // `--vmlinux` is the first kernel's.
                        (Err(FindError::WrongVmlinux { .. }), Ok(_)) => {
                            self.linux = inspect::find_kernel(&guest, None)
                        }
                        (found, _) => self.linux = found,
                    }
                }
            }
            OsConfig::Profiled(known) => profile = Some(&**known),
        }
        let inspector = Inspector::new(&guest, self.linux.as_ref());
        Ok(work(&Inspector { elf: self.elf.as_deref(), profile, lstar: &lstar, ..inspector })?)
    }

    fn write(
        &mut self,
        threads: &VcpuThreads,
        scope: Scope,
        at: u64,
        bytes: &[u8],
    ) -> Result<(), BackendError> {
        let memory = self.memory.clone();
        self.inspect(threads, |inspector| {
            let tables = inspector.tables(scope, at >> 63 == 1)?;
            // All or nothing: every byte has its place before any is written.
            let places =
                (0..bytes.len() as u64).map(|n| tables.translate(&*memory, VirtAddr(at) + n));
            for (place, byte) in places.collect::<Result<Vec<_>, _>>()?.into_iter().zip(bytes) {
                memory.write(place, &[*byte])?;
            }
            Ok(())
        })
    }
}
