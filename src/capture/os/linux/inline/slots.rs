//! Keeps the stubs' table of tasks in step with ours. An exit first takes over what the stubs have
//! changed, and at its end gives them what it has changed itself.

use crate::capture::os::linux::syscalls::OpenCall;
use crate::capture::os::linux::tasks::{CachedTask, Tasks};
use crate::capture::tasks::Known;
use crate::capture::{Context, VcpuTraceState};
use crate::probe::inline::SideMemory;
use crate::probe::inline::layout::{self, STRIDE, TaskSettings, TaskState, VcpuState};
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::sync::Arc;

/// For a task that has no slot.
const NO_SLOT: u32 = u32::MAX;

pub struct TaskSlots {
    side: Arc<SideMemory>,
    /// By the task's address.
    placed: FxHashMap<u64, (u32, TaskSettings)>,
    /// By slot; zero for a free one.
    addresses: Vec<u64>,
    /// For each vCPU, the slot that its last exit left in `switched_to`.
    switched_to: Vec<Option<u32>>,
    /// The tasks whose state this exit has taken over, with that state.
    loaded: Vec<(u64, TaskState)>,
}

fn settings_at(slot: u32) -> u64 {
    layout::TASK_SETTINGS + u64::from(slot) * STRIDE
}

fn state_at(slot: u32) -> u64 {
    layout::TASK_STATES + u64::from(slot) * STRIDE
}

fn switched_to_at(vcpu: u16) -> u64 {
    layout::VCPU_STATES + u64::from(vcpu) * STRIDE + offset_of!(VcpuState, switched_to) as u64
}

fn settings_of(address: u64, known: &Known<CachedTask>) -> TaskSettings {
    TaskSettings {
        address,
        mm: known.extra.mm,
        frame: known.extra.frame.map_or(0, |frame| frame.0),
        name: known.extra.name,
        id: known.task.id.0,
        tid: known.task.tid,
        selected: known.running(address).selected.into(),
        bits: known.task.bits.unwrap_or(64).into(),
    }
}

fn state_of(cached: &CachedTask) -> TaskState {
    TaskState {
        run_delay: cached.run_delay.unwrap_or(0),
        voluntary_switches: cached.voluntary_switches.unwrap_or(0),
        call: match &cached.call {
            None => TaskState::NO_CALL,
            Some(call) if call.plain_frame().is_some_and(|it| Some(it) == cached.frame) => {
                TaskState::PLAIN_CALL
            }
            Some(_) => TaskState::EXITING_CALL,
        },
    }
}

impl TaskSlots {
    /// All vCPUs must be paused.
    pub fn new(side: Arc<SideMemory>, tasks: &mut Tasks) -> Self {
        tasks.table.note_changes();
        Self {
            placed: FxHashMap::default(),
            addresses: vec![0; layout::TASK_SLOTS as usize],
            switched_to: vec![None; side.vcpus],
            loaded: Vec::new(),
            side,
        }
    }

    /// At the start of an exit, once the running task is known.
    pub fn load(&mut self, tasks: &mut Tasks, cx: &mut Context<'_>) {
        if let Some(Some(ours)) = self.switched_to.get_mut(usize::from(cx.vcpu)) {
            let theirs = self.side.read(switched_to_at(cx.vcpu));
            if std::mem::replace(ours, theirs) != theirs {
                let running = |&address: &u64| Some(tasks.table.get(address)?.running(address));
                cx.state.switched_to = self.addresses.get(theirs as usize).and_then(running);
            }
        }
        let previous = cx.state.switched_to.filter(|it| Some(it.id) != cx.task());
        for task in cx.running.into_iter().chain(previous) {
            let Some((slot, settings)) = self.placed.get(&task.address) else { continue };
            let Some(known) = tasks.table.get_mut(task.address) else { continue };
            if settings.id != known.task.id.0 {
                continue;
            }
            let (cached, state) = (&mut known.extra, self.side.read::<TaskState>(state_at(*slot)));
            cached.run_delay = cached.run_delay.and(Some(state.run_delay));
            cached.voluntary_switches =
                cached.voluntary_switches.and(Some(state.voluntary_switches));
            match state.call {
                TaskState::NO_CALL => cached.call = None,
                TaskState::PLAIN_CALL => cached.call = cached.frame.map(OpenCall::plain),
                _ => {}
            }
            self.loaded.push((task.address, state));
        }
    }

    /// At the end of an exit.
    pub fn store(&mut self, tasks: &mut Tasks, vcpu: &VcpuTraceState) {
        while let Some(address) = tasks.table.next_change() {
            match tasks.table.get(address) {
                Some(known) => self.describe(address, known),
                None => self.remove(address),
            }
        }
        for (address, before) in self.loaded.drain(..) {
            let now = tasks.table.get(address).map(|known| state_of(&known.extra));
            if let Some((now, (slot, _))) = now.zip(self.placed.get(&address))
                && now != before
            {
                self.side.write(state_at(*slot), &now);
            }
        }
        let placed = vcpu.switched_to.and_then(|task| self.placed.get(&task.address));
        let slot = placed.map_or(NO_SLOT, |(slot, _)| *slot);
        if let Some(stored) = self.switched_to.get_mut(usize::from(vcpu.vcpu))
            && stored.replace(slot) != Some(slot)
        {
            self.side.write(switched_to_at(vcpu.vcpu), &slot);
        }
    }

    fn describe(&mut self, address: u64, known: &Known<CachedTask>) {
        let settings = settings_of(address, known);
        let slot = match self.placed.get(&address) {
            Some((_, old)) if *old == settings => return,
            Some(&(slot, old)) if old.id == settings.id => slot,
            old => {
                let first = layout::first_slot(address);
                let mut bucket = first..first + layout::BUCKET_SLOTS;
                let free = bucket.find(|&slot| self.addresses[slot as usize] == 0);
                let Some(slot) = old.map(|(slot, _)| *slot).or(free) else { return };
                // Another vCPU's stub must not find the task before all of it is there.
                self.side.write(settings_at(slot), &TaskSettings { address: 0, ..settings });
                self.side.write(state_at(slot), &state_of(&known.extra));
                slot
            }
        };
        self.side.write(settings_at(slot), &settings);
        self.addresses[slot as usize] = address;
        self.placed.insert(address, (slot, settings));
    }

    fn remove(&mut self, address: u64) {
        if let Some((slot, _)) = self.placed.remove(&address) {
            self.addresses[slot as usize] = 0;
            self.side.write(settings_at(slot), &0u64);
        }
    }
}

impl Drop for TaskSlots {
    fn drop(&mut self) {
        for (slot, _) in self.placed.values() {
            self.side.write(settings_at(*slot), &0u64);
        }
    }
}
