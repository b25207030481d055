//! The host's end of the rings: copying out their records, and telling the stubs what it has seen.

use super::SideMemory;
use super::layout::{self, RING_BYTES, STRIDE, VcpuSettings, VcpuState};
use crate::trace::{RingContents, VcpuRecords};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

/// How the guest's TSC follows the host's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tsc {
    pub offset: u64,
    /// The most by which the offset can be wrong.
    pub error: u64,
    pub khz: u32,
}

impl Tsc {
    #[allow(unsafe_code)]
    pub fn of_host() -> u64 {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe { std::arch::x86_64::_rdtsc() }
    }
}

#[derive(Default)]
struct Ring {
    settings: VcpuSettings,
    efer: u64,
    /// The tracer's time that the vCPU's next event is to carry.
    tracer_ns: u64,
}

/// The stubs of its generation record until it is dropped.
pub struct Rings {
    side: Arc<SideMemory>,
    rings: Vec<Ring>,
    epoch: u32,
}

fn setting(vcpu: usize, member: usize) -> u64 {
    layout::VCPU_SETTINGS + vcpu as u64 * STRIDE + member as u64
}

fn state(side: &SideMemory, vcpu: usize, member: usize) -> u32 {
    let value = side.read(layout::VCPU_STATES + vcpu as u64 * STRIDE + member as u64);
    fence(Ordering::Acquire);
    value
}

fn head(side: &SideMemory, vcpu: usize) -> u32 {
    state(side, vcpu, offset_of!(VcpuState, head))
}

impl Rings {
    /// All vCPUs must be paused, outside any stub. Each exits at its first stub, for want of a CR0.
    pub fn new(side: Arc<SideMemory>, generation: u32, gs_bases: &[u64]) -> Self {
        let mut rings = Vec::new();
        for vcpu in 0..side.vcpus {
            let gs_base = gs_bases.get(vcpu).copied().unwrap_or(u64::MAX);
            let settings = VcpuSettings { gs_base, generation, ..VcpuSettings::default() };
            side.write(layout::VCPU_STATES + vcpu as u64 * STRIDE, &[0u8; size_of::<VcpuState>()]);
            side.write(setting(vcpu, 0), &settings);
            rings.push(Ring { settings, ..Ring::default() });
        }
        Self { side, rings, epoch: 0 }
    }

    /// The stubs of the stopped `vcpu` are to exit if CR0 or CR4 is not as in `registers`.
    pub fn watch(&mut self, vcpu: u16, [cr0, cr4, efer]: [u64; 3]) {
        let Some(ring) = self.rings.get_mut(usize::from(vcpu)) else { return };
        ring.efer = efer;
        if (ring.settings.cr0, ring.settings.cr4) != (cr0, cr4) {
            (ring.settings.cr0, ring.settings.cr4) = (cr0, cr4);
            self.side.write(setting(vcpu.into(), offset_of!(VcpuSettings, cr0)), &[cr0, cr4]);
        }
    }

    pub fn tracer_ns(&mut self, vcpu: u16) -> Option<&mut u64> {
        Some(&mut self.rings.get_mut(usize::from(vcpu))?.tracer_ns)
    }

    /// The records that were complete when this was called; none if there are none. Other vCPUs
    /// may be running. Their later records stay, or one could come before the record of its cause.
    pub fn drain(&mut self, tsc: Tsc, now_ns: impl FnOnce() -> u64) -> Option<RingContents> {
        let is_empty = |(vcpu, ring): (usize, &Ring)| head(&self.side, vcpu) == ring.settings.tail;
        if self.rings.iter().enumerate().all(is_empty) {
            return None;
        }
        self.epoch = self.epoch.wrapping_add(1);
        for vcpu in 0..self.rings.len() {
            self.side.write(setting(vcpu, offset_of!(VcpuSettings, epoch)), &self.epoch);
        }
        fence(Ordering::SeqCst);
        let (clock_ns, now) = (now_ns(), Tsc::of_host().wrapping_add(tsc.offset));
        let rings = (0..self.rings.len()).filter_map(|vcpu| self.drain_one(vcpu)).collect();
        Some(RingContents { clock_ns, tsc: now, tsc_khz: tsc.khz, rings })
    }

    fn drain_one(&mut self, vcpu: usize) -> Option<VcpuRecords> {
        let (side, ring) = (&self.side, &mut self.rings[vcpu]);
        let (first, mut end) = (ring.settings.tail, head(side, vcpu));
        if state(side, vcpu, offset_of!(VcpuState, epoch)) == self.epoch {
            end = state(side, vcpu, offset_of!(VcpuState, epoch_start));
        }
        if end == first {
            return None;
        }
        let length = end.wrapping_sub(first);
        let bad_head = length > RING_BYTES;
        let mut bytes = vec![0; if bad_head { 0 } else { length as usize }];
        let before_wrap = bytes.len().min((RING_BYTES - first % RING_BYTES) as usize);
        let (older, newer) = bytes.split_at_mut(before_wrap);
        side.read_bytes(layout::ring_place(vcpu, first), older);
        side.read_bytes(layout::ring_place(vcpu, 0), newer);
        fence(Ordering::Release);
        ring.settings.tail = end;
        side.write(setting(vcpu, offset_of!(VcpuSettings, tail)), &end);
        let VcpuSettings { cr0, cr4, .. } = ring.settings;
        let (efer, tracer_ns) = (ring.efer, std::mem::take(&mut ring.tracer_ns));
        Some(VcpuRecords { vcpu: vcpu as u16, first, bytes, bad_head, cr0, cr4, efer, tracer_ns })
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        for vcpu in 0..self.rings.len() {
            self.side.write(setting(vcpu, offset_of!(VcpuSettings, generation)), &0u32);
        }
    }
}
