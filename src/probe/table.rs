//! The probes that are armed: placing them, recognising a hit, and taking them out again.
//! Arming and disarming change the guest's code, so every vCPU must be paused for them.

use super::emulate::{self, NotEmulated};
use super::hit::{self, Hit};
use super::inline::PlacedStub;
use super::site::{self, Ftrace, Function, Site};
use super::{Hook, MAX_LENGTH, Mechanism, Mechanisms, ProbePolicy, ProbeSpec, patch_bytes};
use crate::target::PatchedMemory;
use crate::util::LogError;
use crate::x86::{CpuState, PAGE_SIZE, PhysAddr, PhysMemory, RegMask, VirtAddr};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::ops::Range;

/// How much of a function is searched for jumps back into its prologue.
const MAX_FUNCTION_BYTES: u64 = 16 * PAGE_SIZE;
/// The length of the shortest `out`.
const MIN_PATCH: usize = 2;
/// With more bytes than this given up, no new probe is placed.
const MAX_GIVEN_UP: usize = 1 << 20;
/// The most bytes that a jump to a stub displaces.
const MAX_JUMP_SITE: u64 = 4 + MAX_LENGTH as u64;
const LOCK_PREFIX: u8 = 0xf0;
const DS_PREFIX: u8 = 0x3e;

type Translate<'a> = &'a dyn Fn(VirtAddr) -> Option<PhysAddr>;

/// Why a function has no probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("no probe mechanism is allowed and works on this host")]
    NoMechanism,
    #[error("all four debug registers are taken")]
    NoRegisterLeft,
    #[error("its prologue has no instruction that a probe can replace; probe its caller or callee")]
    NoSite,
    #[error(
        "it is __init code, which the kernel frees once it has booted; record from the guest's start"
    )]
    BootCode,
    #[error("its code cannot be read")]
    Unreadable,
    #[error("the kernel copies or rewrites its code, or runs it at another address")]
    Special,
}

/// One trap, which serves all the specs that have chosen its instruction.
pub struct Probe {
    /// Each with how far above RSP its function's return address lies.
    specs: Vec<(ProbeSpec, u64)>,
    site: Site,
    pub mechanism: Mechanism,
    /// For a patch, each byte's place and the guest's value.
    original: Vec<(PhysAddr, u8)>,
    overwritten: bool,
    /// For an inline probe.
    stub: Option<PlacedStub>,
}

impl Probe {
    /// The addresses of the instructions that it takes the place of.
    pub fn bytes(&self) -> Range<u64> {
        self.stub.as_ref().map_or_else(|| self.site.bytes(), |stub| stub.displaced.bytes.clone())
    }

    /// Reads what each spec declares, from a vCPU that stands at the probe.
    pub fn hits(&self, cpu: &CpuState, memory: &PatchedMemory) -> impl Iterator<Item = Hit> {
        let hit = move |(spec, frame_bytes): &(ProbeSpec, u64)| {
            let read = |&fetch| hit::fetch(fetch, cpu, memory, *frame_bytes);
            Hit { hook: spec.hook, values: spec.fetches.iter().map(read).collect() }
        };
        self.specs.iter().map(hit)
    }

    /// Carries out the displaced instruction.
    pub fn emulate(&self, cpu: &mut CpuState, memory: &PatchedMemory) -> Result<(), NotEmulated> {
        emulate::emulate(&self.site.instruction, cpu, memory)
    }

    fn specs(&self) -> impl Iterator<Item = &ProbeSpec> {
        self.specs.iter().map(|(spec, _)| spec)
    }

    fn touches(&self, code: &Range<u64>) -> bool {
        self.bytes().start < code.end && code.start < self.bytes().end
    }

    /// Before Linux puts a jump in `code`, it looks for branches into those bytes.
    fn leads_inside(&self, code: &Range<u64>) -> bool {
        let last = self.stub.as_ref().and_then(|stub| stub.displaced.instructions.last());
        let target = last.unwrap_or(&self.site.instruction).near_branch_target();
        target > code.start && target < code.end
    }

    /// Makes an inline probe a patch again. A task that is in its stub finds its way out.
    fn remove_jump(&mut self, memory: &PatchedMemory) {
        if self.stub.is_none() || !self.is_intact(memory) {
            return;
        }
        for (address, byte) in self.original.split_off(self.site.length()) {
            memory.unpatch(address);
            memory.write(address, &[byte]).log_error("take a jump out");
        }
        for (&(place, _), ours) in self.original.iter().zip(patch_bytes(self.site.length())) {
            memory.patch(place, ours).log_error("put a patch back");
        }
        self.stub = None;
        self.mechanism = Mechanism::Patch;
    }

    fn is_intact(&self, memory: &PatchedMemory) -> bool {
        let patch = || patch_bytes(self.original.len().max(MIN_PATCH));
        let ours = self.stub.as_ref().map_or_else(patch, |stub| stub.jump.clone());
        self.original.iter().zip(ours).all(|(&(address, _), ours)| {
            let mut byte = [0];
            memory.read_patched(address, &mut byte).is_ok() && byte == [ours]
        })
    }
}

pub struct ProbeTable {
    patches: bool,
    debug_registers: bool,
    /// By the site's address.
    probes: FxHashMap<u64, Probe>,
    /// From the address after a patch to the patch.
    ends: FxHashMap<u64, u64>,
    /// From the `out` of each stub to its site.
    stub_exits: FxHashMap<u64, u64>,
    /// The sites of the patches that have not been offered a stub yet.
    new_patches: Vec<u64>,
    /// The hooks of the probes that the guest has not overwritten.
    served: FxHashSet<Hook>,
    /// The bytes that have been left to the guest for good.
    given_up: BTreeSet<u64>,
    /// The site in each debug register.
    pub breakpoints: [Option<u64>; 4],
}

impl ProbeTable {
    pub fn new(policy: ProbePolicy, host: Mechanisms) -> Self {
        Self {
            patches: host.patch_ns.is_some()
                && matches!(policy, ProbePolicy::Auto | ProbePolicy::Inline | ProbePolicy::Patch),
            debug_registers: host.debug_register_ns.is_some()
                && matches!(policy, ProbePolicy::Auto | ProbePolicy::DebugRegs),
            probes: FxHashMap::default(),
            ends: FxHashMap::default(),
            stub_exits: FxHashMap::default(),
            new_patches: Vec::new(),
            served: FxHashSet::default(),
            given_up: BTreeSet::new(),
            breakpoints: [None; 4],
        }
    }

    /// Whether there is no limit to the number of probes.
    pub fn can_patch(&self) -> bool {
        self.patches
    }

    pub fn has_mechanism(&self) -> bool {
        self.patches || self.debug_registers
    }

    /// Places one probe for `specs`, which all name one function. A patch is preferred: it is the
    /// cheaper exit, and leaves the guest its own debug registers.
    pub fn arm(
        &mut self,
        specs: &[ProbeSpec],
        memory: &PatchedMemory,
        translate: Translate<'_>,
        ftrace: Option<Ftrace>,
    ) -> Result<(), Refusal> {
        if specs.is_empty() || !self.has_mechanism() {
            return Err(Refusal::NoMechanism);
        }
        let function = read_function(specs, memory, translate, ftrace)?;
        let choose = if specs[0].hook.is_at_instruction() { site::exactly } else { site::choose };
        let is_armed = |site: &Site| self.probes.contains_key(&site.instruction.ip());
        let patch =
            choose(&function, &|site| self.patches && (is_armed(site) || self.has_room(site)));
        let mechanism = if patch.is_some() { Mechanism::Patch } else { Mechanism::DebugRegister };
        let site = patch.or_else(|| choose(&function, &|_| true).filter(|_| self.debug_registers));
        let site = site.ok_or(Refusal::NoSite)?;
        let start = site.instruction.ip();
        let is_new = |spec: &ProbeSpec| !self.serves_at(&site, spec.hook);
        if specs.iter().any(is_new) {
            // A stub serves one spec, and its jump leaves no room for another probe.
            for at in start.saturating_sub(MAX_JUMP_SITE)..site.bytes().end {
                if let Some(probe) = self.probes.get_mut(&at).filter(|it| it.touches(&site.bytes()))
                {
                    probe.remove_jump(memory);
                }
            }
        }
        if !self.probes.contains_key(&start) {
            let original = match mechanism {
                Mechanism::Patch | Mechanism::Inline => {
                    self.patch(&site, &function, memory, translate)?
                }
                Mechanism::DebugRegister => {
                    let free = self.breakpoints.iter_mut().find(|slot| slot.is_none());
                    *free.ok_or(Refusal::NoRegisterLeft)? = Some(start);
                    Vec::new()
                }
            };
            let probe = Probe {
                specs: Vec::new(),
                site,
                mechanism,
                original,
                overwritten: false,
                stub: None,
            };
            self.probes.insert(start, probe);
        }
        let probe = self.probes.get_mut(&start).ok_or(Refusal::NoSite)?;
        for spec in specs {
            // A module that is read anew asks for its probes again.
            if probe.specs().all(|armed| armed.hook != spec.hook) {
                probe.specs.push((spec.clone(), site.frame_bytes));
            }
            if !probe.overwritten {
                self.served.insert(spec.hook);
            }
        }
        Ok(())
    }

    /// Writes the patch, and returns what is to be put back.
    fn patch(
        &mut self,
        site: &Site,
        function: &Function,
        memory: &PatchedMemory,
        translate: Translate<'_>,
    ) -> Result<Vec<(PhysAddr, u8)>, Refusal> {
        let mut original = Vec::new();
        for at in site.bytes() {
            let place = translate(VirtAddr(at)).ok_or(Refusal::Unreadable)?;
            original.push((place, function.code[(at - function.address) as usize]));
        }
        // If a second CPU comes online meanwhile, Linux cannot find the prefix to change it back.
        if emulate::is_unlocked(&site.instruction) && original[0].1 == DS_PREFIX {
            original[0].1 = LOCK_PREFIX;
        }
        for (&(place, _), ours) in original.iter().zip(patch_bytes(site.length())) {
            memory.patch(place, ours).map_err(|_| Refusal::Unreadable)?;
        }
        self.ends.insert(site.bytes().end, site.bytes().start);
        self.new_patches.push(site.bytes().start);
        Ok(original)
    }

    /// The site and the specs of each patch that has been placed since the last call.
    pub fn take_new_patches(&mut self) -> Vec<(u64, Vec<ProbeSpec>)> {
        let mut patches = Vec::new();
        for site in std::mem::take(&mut self.new_patches) {
            let probe = self.probes.get(&site);
            if let Some(probe) =
                probe.filter(|it| !it.overwritten && it.mechanism == Mechanism::Patch)
            {
                patches.push((site, probe.specs().cloned().collect()));
            }
        }
        patches
    }

    /// Whether the patch at the start of `bytes` may grow to all of them.
    pub fn has_room_for_jump(&self, bytes: &Range<u64>) -> bool {
        let is_free = |at| !self.probes.contains_key(&at) && !self.given_up.contains(&at);
        (bytes.start + 1..bytes.end).all(is_free)
    }

    /// Makes the patch at the start of the stub's displaced instructions a jump to that stub.
    pub fn make_inline(
        &mut self,
        stub: PlacedStub,
        memory: &PatchedMemory,
        translate: Translate<'_>,
    ) {
        let bytes = stub.displaced.bytes.clone();
        let Some(probe) = self.probes.get_mut(&bytes.start) else { return };
        let read = |at| {
            let (place, mut byte) = (translate(VirtAddr(at))?, [0]);
            memory.read(place, &mut byte).ok().map(|()| (place, byte[0]))
        };
        let Some(original) = bytes.clone().map(read).collect::<Option<Vec<_>>>() else { return };
        if !probe.is_intact(memory) {
            return;
        }
        for (&(place, _), &ours) in original.iter().zip(&stub.jump) {
            memory.patch(place, ours).log_error("put a jump in");
        }
        self.stub_exits.insert(stub.exit, bytes.start);
        probe.original = original;
        probe.mechanism = Mechanism::Inline;
        probe.stub = Some(stub);
    }

    /// Makes each inline probe a patch again.
    pub fn remove_jumps(&mut self, memory: &PatchedMemory) {
        for probe in self.probes.values_mut() {
            probe.remove_jump(memory);
        }
    }

    /// Whether a new patch fits at `site`. It must not adjoin another, as the end of one is how
    /// some hosts name its exit.
    fn has_room(&self, site: &Site) -> bool {
        let bytes = site.bytes();
        site.length() >= MIN_PATCH
            && bytes.start < bytes.end
            && !self.ends.contains_key(&bytes.start)
            && !self.probes.contains_key(&bytes.end)
            && self.given_up.len() < MAX_GIVEN_UP
            && self.given_up.range(bytes).next().is_none()
    }

    /// Whether `site` has a probe that works, or could be given a patch.
    pub fn can_serve(&self, site: &Site) -> bool {
        match self.probes.get(&site.instruction.ip()) {
            Some(probe) => !probe.overwritten,
            None => self.has_room(site),
        }
    }

    pub fn serves_at(&self, site: &Site, hook: Hook) -> bool {
        let probe = self.probes.get(&site.instruction.ip());
        probe.is_some_and(|probe| probe.specs().any(|spec| spec.hook == hook))
    }

    /// Takes out the probes that touch `code`, which is going away, and returns what they were for.
    pub fn disarm(&mut self, memory: &PatchedMemory, code: &Range<u64>) -> Vec<ProbeSpec> {
        self.given_up.retain(|address| !code.contains(address));
        self.remove(memory, |probe| probe.touches(code))
    }

    /// The same for a few bytes that the guest needs as they are, and that get no patch again.
    pub fn give_up(&mut self, memory: &PatchedMemory, code: &Range<u64>) -> Vec<ProbeSpec> {
        if self.given_up.len() < MAX_GIVEN_UP {
            self.given_up.extend(code.clone().take(MAX_LENGTH));
        }
        let is_in_the_way = |probe: &Probe| probe.touches(code) || probe.leads_inside(code);
        // A patch takes fewer bytes than a jump, and may be able to stay.
        for probe in self.probes.values_mut().filter(|probe| is_in_the_way(probe)) {
            probe.remove_jump(memory);
        }
        self.remove(memory, is_in_the_way)
    }

    /// Takes out the probes that serve only `hook`.
    pub fn disarm_hook(&mut self, memory: &PatchedMemory, hook: Hook) {
        self.remove(memory, |probe| probe.specs().all(|spec| spec.hook == hook));
    }

    fn remove(
        &mut self,
        memory: &PatchedMemory,
        unwanted: impl Fn(&Probe) -> bool,
    ) -> Vec<ProbeSpec> {
        let mut removed = Vec::new();
        for (site, probe) in self.probes.extract_if(|_, probe| unwanted(probe)) {
            let intact = probe.is_intact(memory);
            for &(address, byte) in &probe.original {
                memory.unpatch(address);
                if intact {
                    memory.write(address, &[byte]).log_error("take a patch out");
                }
            }
            self.ends.remove(&probe.site.bytes().end);
            self.breakpoints = self.breakpoints.map(|slot| slot.filter(|&at| at != site));
            removed.extend(probe.specs.into_iter().map(|(spec, _)| spec));
        }
        self.stub_exits.retain(|_, site| self.probes.contains_key(site));
        self.new_patches.retain(|site| self.probes.contains_key(site));
        self.update_served();
        removed
    }

    /// The patches that the guest has written over since the last call. They stay known,
    /// as the guest may put back the bytes that it found.
    pub fn newly_overwritten(&mut self, memory: &PatchedMemory) -> Vec<ProbeSpec> {
        let mut lost = Vec::new();
        for probe in self.probes.values_mut() {
            if !probe.overwritten && !probe.is_intact(memory) {
                probe.overwritten = true;
                for &(address, _) in &probe.original {
                    memory.unpatch(address);
                }
                lost.extend(probe.specs().cloned());
            }
        }
        self.update_served();
        lost
    }

    /// The probe that made a trap of this kind. Only ring 0 at an armed site counts: the guest can
    /// write to the port from anywhere.
    pub fn at_trap(&self, mechanism: Mechanism, cpu: &CpuState) -> Option<&Probe> {
        // RIP is at the `out` on VMX and SVM, and past it where KVM emulated it.
        let behind = || self.ends.get(&cpu.rip).filter(|_| mechanism == Mechanism::Patch);
        let at_site = || self.probes.get(&cpu.rip).or_else(|| self.probes.get(behind()?));
        let stub_exit = |before| self.stub_exits.get(&cpu.rip.wrapping_sub(before));
        let probe = match mechanism {
            Mechanism::Inline => self.probes.get(stub_exit(0).or(stub_exit(MIN_PATCH as u64))?),
            _ => at_site().filter(|probe| probe.mechanism == mechanism),
        };
        probe.filter(|_| cpu.ss.dpl == 0 && cpu.code_bits() == 64)
    }

    pub fn serves(&self, hook: Hook) -> bool {
        self.served.contains(&hook)
    }

    fn update_served(&mut self) {
        let working = self.probes.values().filter(|probe| !probe.overwritten);
        self.served = working.flat_map(Probe::specs).map(|spec| spec.hook).collect();
    }

    /// The mechanisms in use, as `--probes` spells them.
    pub fn describe(&self) -> String {
        let all = [Mechanism::Inline, Mechanism::Patch, Mechanism::DebugRegister].into_iter();
        let used = all.filter(|&it| self.probes.values().any(|probe| probe.mechanism == it));
        let names: Vec<_> = used.map(Mechanism::name).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }
}

fn registers_read(specs: &[ProbeSpec]) -> RegMask {
    specs.iter().flat_map(|spec| &spec.fetches).filter_map(|fetch| fetch.register()).collect()
}

/// Whether a patch could serve `spec`.
pub fn check_patch(
    spec: &ProbeSpec,
    memory: &dyn PhysMemory,
    translate: Translate<'_>,
    ftrace: Option<Ftrace>,
) -> Result<(), Refusal> {
    let function = read_function(std::slice::from_ref(spec), memory, translate, ftrace)?;
    site::choose(&function, &|site| site.length() >= MIN_PATCH).map(drop).ok_or(Refusal::NoSite)
}

/// The function that all of `specs` name.
fn read_function<'a>(
    specs: &'a [ProbeSpec],
    memory: &dyn PhysMemory,
    translate: Translate<'_>,
    ftrace: Option<Ftrace>,
) -> Result<Function<'a>, Refusal> {
    let spec = &specs[0];
    let size = spec.size.min(MAX_FUNCTION_BYTES).min(u64::MAX - spec.function.0);
    let mut code = vec![0; size as usize];
    let mut done = 0;
    while done < size {
        let at = spec.function + done;
        let end = size.min(done + at.left_in_page());
        let place = translate(at).ok_or(Refusal::Unreadable)?;
        memory.read(place, &mut code[done as usize..end as usize]).or(Err(Refusal::Unreadable))?;
        done = end;
    }
    let fixed = specs.iter().find_map(|spec| spec.fixed.as_deref());
    Ok(Function { address: spec.function.0, code, arguments: registers_read(specs), ftrace, fixed })
}
