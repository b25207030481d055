//! Intel PT from the processor: a perf event on the vCPU's thread, and a thread that empties its
//! AUX ring while the guest runs. The vCPU's thread only moves finished records into the trace.

use super::{
    PtError, PtHost,
    code::{emit_page, root_mask},
    drain::{ClockPair, Drain},
    packer::{Packed, Setting},
};
use crate::util::lock;
use crate::x86::bits::MSR_TSC;
use crate::{
    backend::kvm::sources::{
        SourceError, VcpuSource, VcpuStop,
        perf::{
            PerfEvent,
            auxiliary::{AuxReader, Drained},
            ring::{Access, Ring},
            ring_share,
        },
    },
    capture::{Context, GuestOs, PtConfig, PtMode, Recorder},
    probe::Hook,
    pt::time::Timing,
    target::PatchedMemory,
    trace::{Kind, PtData, Source},
    vmm::{Exit, Vcpu, signals::ThreadId},
    x86::{CpuState, PagingMode},
};
use std::{
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

const RECORD_PAGES: usize = 16;
/// How long a portion waits for the exit that tells how to read it.
const EXIT_TIMEOUT: Duration = Duration::from_millis(1);
/// The longest that the draining thread waits.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The kernel shows new bytes only at the watermark or when the event stops, so it is stopped
/// this often, between two runs of the guest.
const FLUSH_NS: u64 = 100_000_000;
/// With this many portions waiting for the vCPU's thread, the ring is left to fill up.
const MAX_WAITING: usize = 32;

struct Pending {
    setting: Setting,
    packed: Vec<Packed>,
    failure: Option<PtError>,
    /// The draining thread waits for the vCPU's next exit.
    awaits_exit: bool,
}

/// What the two threads share. `drain` is locked before `pending`, and held for long.
struct Shared {
    event: PerfEvent,
    recorder: Arc<Recorder>,
    tsc_khz: u64,
    drain: Mutex<Drain<PatchedMemory>>,
    pending: Mutex<Pending>,
    ended: AtomicBool,
    /// Wakes the draining thread.
    wake: Condvar,
}

#[allow(unsafe_code)]
fn host_tsc() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// What `read` gives and the host's TSC at that moment, from the quickest of a few tries.
fn with_tsc<T>(mut read: impl FnMut() -> T) -> (T, u64) {
    let attempts = [(); 3].map(|()| (host_tsc(), read(), host_tsc()));
    let quickest =
        attempts.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
    let (before, value, after) = quickest.expect("there are three");
    (value, before.midpoint(after))
}

fn read_clocks(recorder: &Recorder) -> ClockPair {
    let (ns, tsc) = with_tsc(|| recorder.now_ns());
    ClockPair { tsc, ns }
}

/// What the processor adds to the TSC in this vCPU, to within the time of an ioctl.
fn guest_tsc_offset(vcpu: &Vcpu) -> Result<u64, SourceError> {
    let (guest, host) = with_tsc(|| vcpu.read_msr(MSR_TSC));
    Ok(guest?.map_or(0, |guest| guest.wrapping_sub(host)))
}

impl Shared {
    fn collect(&self, take: fn(&mut AuxReader) -> Drained) {
        let drain = &mut *lock(&self.drain);
        let drained = take(&mut drain.reader);
        if drained.stopped && !self.ended.load(Ordering::Relaxed) {
            // Disabling it first could leave a hole in a running guest's trace.
            self.check(self.event.enable());
        }
        let now = read_clocks(&self.recorder);
        let setting = lock(&self.pending).setting.clone();
        let packed = drain.pack(drained.portions, setting, now);
        lock(&self.pending).packed.extend(packed);
        if drained.partial {
            lock(&self.pending).failure = Some(PtError::NotInGuests);
        }
    }

    fn check(&self, outcome: std::io::Result<()>) {
        if let Err(error) = outcome {
            lock(&self.pending).failure = Some(PtError::Refused(error));
        }
    }

    /// Makes the kernel show all bytes so far, and with `take` decodes them, untraced.
    /// Only for the vCPU's thread, between two runs of the guest.
    fn flush(&self, take: bool) {
        self.check(self.event.disable());
        if take {
            self.collect(AuxReader::drain);
        }
        self.check(self.event.enable());
    }

    /// `vcpu` is none if the thread is another process's, which must get no signal.
    fn keep_draining(&self, vcpu: Option<ThreadId>) {
        while !self.ended.load(Ordering::Relaxed) {
            if lock(&self.pending).packed.len() >= MAX_WAITING {
                self.wait_for_exit(vcpu, POLL_INTERVAL);
                continue;
            }
            if !self.event.wait(POLL_INTERVAL) {
                self.wait_while(POLL_INTERVAL, |_| true);
            }
            let Some(thread) = vcpu else {
                self.collect(AuxReader::drain);
                continue;
            };
            self.wait_for_exit(vcpu, EXIT_TIMEOUT);
            self.collect(AuxReader::drain);
            // The guest may be making no exits of its own.
            thread.kick();
        }
    }

    /// An exit brings the setting up to date, and takes the finished records.
    fn wait_for_exit(&self, vcpu: Option<ThreadId>, longest: Duration) {
        lock(&self.pending).awaits_exit = true;
        if let Some(thread) = vcpu {
            thread.kick();
        }
        self.wait_while(longest, |pending| pending.awaits_exit);
    }

    /// The end of the recording also ends the wait.
    fn wait_while(&self, longest: Duration, holds: fn(&Pending) -> bool) {
        let waits = |pending: &mut Pending| holds(pending) && !self.ended.load(Ordering::Relaxed);
        drop(self.wake.wait_timeout_while(lock(&self.pending), longest, waits));
    }
}

/// What tracing needs to know of a vCPU.
pub struct TracedVcpu {
    pub thread: libc::pid_t,
    /// Whether the thread is this process's own, and so may be signalled.
    pub is_ours: bool,
    pub tsc_offset: u64,
    pub tsc_khz: u64,
    pub paging: PagingMode,
}

pub struct Hardware {
    shared: Arc<Shared>,
    /// None for a snapshot.
    drainer: Option<JoinHandle<()>>,
    flushed_ns: u64,
    /// The paging mode and root mask that the setting was made for.
    controls: Option<(PagingMode, u64)>,
}

fn open(
    host: &PtHost,
    config: PtConfig,
    thread: libc::pid_t,
) -> Result<(PerfEvent, AuxReader, Timing), PtError> {
    let (attr, timing) = host.event(config)?;
    let event = PerfEvent::on_thread(attr, thread).map_err(|error| host.explain(error))?;
    let bytes = config.buffer_bytes;
    let access = if config.snapshot { Access::Overwrite } else { Access::Consume };
    let rings = Ring::data(&event.0, RECORD_PAGES).and_then(|records| {
        let aux = records.aux(&event.0, (bytes / 4096) as usize, access)?;
        Ok(AuxReader::new(records, aux))
    });
    Ok((event, rings.map_err(|cause| PtError::Buffer { bytes, cause })?, timing))
}

impl Hardware {
    pub fn start(
        config: PtConfig,
        recorder: &Arc<Recorder>,
        vcpu: &mut Vcpu,
        thread: ThreadId,
        vcpus: usize,
    ) -> Result<Self, SourceError> {
        let tsc_khz = vcpu.fd().get_tsc_khz().map_err(|error| PtError::Refused(error.into()))?;
        let traced = TracedVcpu {
            thread: thread.0,
            is_ours: true,
            tsc_offset: guest_tsc_offset(vcpu)?,
            tsc_khz: tsc_khz.into(),
            paging: vcpu.state().page_table().mode,
        };
        Self::on_thread(config, recorder, &traced, vcpus)
    }

    /// For any VMM's vCPU, which is one of `vcpus`.
    pub fn on_thread(
        mut config: PtConfig,
        recorder: &Arc<Recorder>,
        vcpu: &TracedVcpu,
        vcpus: usize,
    ) -> Result<Self, SourceError> {
        let host = PtHost::find()?;
        if config.may_shrink {
            config.buffer_bytes = ring_share(config.buffer_bytes, vcpus);
        }
        let (event, reader, timing) = open(&host, config, vcpu.thread)?;
        let template = PtData {
            branches: config.mode == PtMode::Flow,
            tsc_offset: vcpu.tsc_offset,
            mtc_period: timing.mtc_period,
            crystal_ratio: timing.crystal_ratio,
            nominal_ratio: timing.nominal_ratio,
            ..PtData::default()
        };
        let setting = Setting { paging: vcpu.paging, kernel: None, template };
        let memory = recorder.memory.clone();
        let drain = Drain::new(reader, memory, vcpu.tsc_khz, read_clocks(recorder));
        let shared = Arc::new(Shared {
            event,
            recorder: recorder.clone(),
            tsc_khz: vcpu.tsc_khz,
            drain: Mutex::new(drain),
            pending: Mutex::new(Pending {
                setting,
                packed: Vec::new(),
                failure: None,
                awaits_exit: false,
            }),
            ended: AtomicBool::new(false),
            wake: Condvar::new(),
        });
        shared.event.enable().map_err(PtError::Refused)?;
        let mut drainer = None;
        if !config.snapshot {
            let shared = shared.clone();
            let builder = thread::Builder::new().name("pt-drain".into());
            let ours = vcpu.is_ours.then_some(ThreadId(vcpu.thread));
            let started = builder.spawn(move || shared.keep_draining(ours));
            drainer = Some(started.map_err(PtError::Refused)?);
        }
        Ok(Self { shared, drainer, flushed_ns: 0, controls: None })
    }

    /// Tells the draining thread how the guest's addresses are to be read.
    pub fn set_paging(&self, os: &dyn GuestOs, cpu: &CpuState) {
        let setting = &mut lock(&self.shared.pending).setting;
        setting.kernel = os.kernel_tables();
        setting.set_paging(cpu.page_table().mode, root_mask(os, cpu));
    }

    /// Makes the kernel hand over all bytes so far. The vCPU must be outside the guest.
    pub fn flush_ring(&self) {
        if self.drainer.is_some() {
            self.shared.flush(false);
        }
    }

    /// Ends the tracing, and records what is left.
    pub fn end(&mut self, cx: &mut Context<'_>, os: &mut dyn GuestOs) -> Result<(), SourceError> {
        let take = if self.drainer.is_some() { AuxReader::drain } else { AuxReader::snapshot };
        self.stop_draining();
        self.shared.event.disable().map_err(PtError::Refused)?;
        self.shared.collect(take);
        self.emit_records(cx, os)
    }

    /// The same as [`Self::set_paging`], and how the guest's times are to be read.
    fn update_setting(&mut self, stop: &VcpuStop<'_>) -> Result<(), SourceError> {
        let offset = guest_tsc_offset(stop.vcpu)?;
        self.set_paging(stop.os, &stop.cx.cpu);
        let template = &mut lock(&self.shared.pending).setting.template;
        // Only a guest that has written its TSC moves it by more than our error of a few us.
        if (offset.wrapping_sub(template.tsc_offset) as i64).unsigned_abs() > self.shared.tsc_khz {
            template.tsc_offset = offset;
        }
        Ok(())
    }

    pub fn emit_records(
        &mut self,
        cx: &mut Context<'_>,
        os: &mut dyn GuestOs,
    ) -> Result<(), SourceError> {
        let (packed, failure) = {
            let pending = &mut *lock(&self.shared.pending);
            if std::mem::take(&mut pending.awaits_exit) {
                self.shared.wake.notify_one();
            }
            (std::mem::take(&mut pending.packed), pending.failure.take())
        };
        if !packed.is_empty() {
            // They may have been drained since this exit began.
            cx.time_ns = cx.queue.advance(self.shared.recorder.now_ns());
        }
        for (pages, records) in packed {
            for page in pages {
                emit_page(cx, os, page);
            }
            for data in records {
                cx.emit(Source::Pt, Kind::Pt(Box::new(data)));
            }
        }
        failure.map_or(Ok(()), |failure| Err(failure.into()))
    }

    fn stop_draining(&mut self) {
        self.shared.ended.store(true, Ordering::Relaxed);
        self.shared.wake.notify_one();
        if self.drainer.take().is_some_and(|drainer| drainer.join().is_err()) {
            let panicked = std::io::Error::other("the thread that reads its buffer failed");
            lock(&self.shared.pending).failure = Some(PtError::Refused(panicked));
        }
    }
}

impl VcpuSource for Hardware {
    fn begin(&mut self, stop: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        self.update_setting(stop)
    }

    fn on_exit(&mut self, stop: &mut VcpuStop<'_>, _: &Exit) -> Result<(), SourceError> {
        let controls = (stop.cx.cpu.page_table().mode, root_mask(stop.os, &stop.cx.cpu));
        let due = stop.cx.time_ns - self.flushed_ns >= FLUSH_NS;
        if self.controls.replace(controls) != Some(controls) || due {
            self.update_setting(stop)?;
        }
        // A process that exits is about to lose the code that the packets lead through.
        let last_chance =
            stop.has_hit(Hook::Exit) && lock(&self.shared.pending).setting.template.branches;
        if self.drainer.is_some() && (due || last_chance) {
            self.shared.flush(last_chance);
        }
        if due {
            self.flushed_ns = stop.cx.time_ns;
        }
        self.emit_records(&mut stop.cx, stop.os)
    }

    fn flush(&mut self, stop: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        if self.drainer.is_some() {
            self.shared.flush(true);
        }
        self.emit_records(&mut stop.cx, stop.os)
    }

    fn finish(&mut self, stop: &mut VcpuStop<'_>) -> Result<(), SourceError> {
        self.end(&mut stop.cx, stop.os)
    }
}

impl Drop for Hardware {
    fn drop(&mut self) {
        self.stop_draining();
    }
}
