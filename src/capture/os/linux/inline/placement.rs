//! Turning Linux's patches into jumps to stubs. A patch that cannot become one stays as it is.

use super::interrupted;
use super::slots::TaskSlots;
use super::stubs::{self, KernelFacts, LinuxStub};
use crate::capture::os::guest_os::{InlineOutcome, InlineRequest};
use crate::capture::os::linux::functions::section;
use crate::capture::os::linux::tasks::Tasks;
use crate::capture::os::linux::wakeups::PreemptCount;
use crate::capture::{Context, GuestOs};
use crate::guest::linux::Kernel;
use crate::probe::inline::{Displaced, NotInline, PlacedStub, Rings, StubConfig, layout};
use crate::probe::{Hook, ProbeSpec, SyscallEntry};
use crate::x86::bits::EFER_NXE;
use crate::x86::{PhysMemory, VirtAddr};
use std::cell::LazyCell;

/// The largest functions have about 50 KiB.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;
/// A function there can be called with a program's page tables.
const ENTRY_CODE: [(&str, &str); 2] =
    [("__entry_text_start", "__entry_text_end"), ("__noinstr_text_start", "__noinstr_text_end")];

/// The stubs of one recording, in one kernel.
pub struct Inline {
    pub slots: TaskSlots,
    pub config: StubConfig,
}

/// One pause in which stubs are placed.
pub struct Placement<'a> {
    pub kernel: &'a Kernel,
    pub preempt_count: Option<PreemptCount>,
    pub request: &'a InlineRequest<'a>,
}

/// What a stub does with a hit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Record,
    /// It only spares the tasks that `--comm` and `--pid` leave out their exits.
    Filter,
}

impl Placement<'_> {
    /// Maps side memory, and readies it for a new generation of stubs.
    pub fn start(&self, cx: &Context<'_>, tasks: &mut Tasks) -> Result<(Inline, Rings), NotInline> {
        let InlineRequest { side, vcpus, cr4_period, .. } = self.request;
        if vcpus.iter().any(|cpu| cx.memory.probed_place(cpu.rip).is_some()) {
            return Err(NotInline::Interrupted);
        }
        self.facts(cx)?;
        let has_no_execute = vcpus.first().is_some_and(|cpu| cpu.efer & EFER_NXE != 0);
        side.map(cx.memory, self.kernel.tables, has_no_execute)?;
        let interrupted = || interrupted::addresses(self.kernel, cx.memory, vcpus);
        let generation = side.new_generation(cx.memory, interrupted);
        side.write(layout::CALL_CLASSES, &stubs::call_classes(cx.config)[..]);
        let cpus = 0..side.vcpus;
        let gs_base = |cpu| self.kernel.per_cpu_base(cx.memory, cpu).map_or(u64::MAX, |it| it.0);
        let rings = Rings::new(side.clone(), generation, &cpus.map(gs_base).collect::<Vec<_>>());
        let config = StubConfig { generation, vcpus: side.vcpus, cr4_period: *cr4_period };
        Ok((Inline { slots: TaskSlots::new(side.clone(), tasks), config }, rings))
    }

    fn facts(&self, cx: &Context<'_>) -> Result<KernelFacts<'_>, NotInline> {
        let ram_end = cx.memory.ram().last().map_or(0, |range| range.end);
        let direct_map = self.kernel.direct_map(cx.memory);
        Ok(KernelFacts {
            layout: self.kernel.layout.as_ref().ok_or(NotInline::Layout)?,
            current_task: self.kernel.current_task_offset().ok_or(NotInline::Layout)?,
            direct_map: direct_map.map(|start| start.0..(start + ram_end).0),
            root: self.kernel.tables.root.0,
            preempt_count: self.preempt_count,
            sees_forks: cx.probes.serves(Hook::Fork),
        })
    }

    /// Gives each of the request's patches that has any use for one its stub, or the reason why not.
    pub fn place(
        &self,
        cx: &mut Context<'_>,
        os: &mut dyn GuestOs,
        config: StubConfig,
    ) -> Vec<InlineOutcome> {
        let (memory, vcpus) = (cx.memory, self.request.vcpus);
        let interrupted = LazyCell::new(|| interrupted::addresses(self.kernel, memory, vcpus));
        let mut outcomes = Vec::new();
        for (site, specs) in self.request.patches {
            let Some((spec, action)) = specs.iter().find_map(|it| Some((it, action(cx, it)?)))
            else {
                let is_frequent =
                    |it: &&ProbeSpec| matches!(it.hook, Hook::Switch | Hook::Function(_));
                let refuse = |it: &ProbeSpec| InlineOutcome {
                    name: it.name.clone(),
                    stub: Err(NotInline::NeedsHost),
                };
                outcomes.extend(specs.iter().find(is_frequent).map(refuse));
                continue;
            };
            let mut place = || {
                if specs.len() > 1 {
                    return Err(NotInline::Shared);
                }
                let displaced = self.displace(cx, os, *site, spec.hook)?;
                let is_entered = displaced.instructions.len() > 1
                    && match &*interrupted {
                        Some(found) => {
                            found.range(displaced.bytes.clone()).any(|&ip| displaced.has_inside(ip))
                        }
                        None if can_be_interrupted(spec.hook) => true,
                        None => vcpus.iter().any(|cpu| displaced.has_inside(cpu.rip)),
                    };
                if is_entered {
                    return Err(NotInline::Interrupted);
                }
                self.compile(cx, os, config, (spec, action), displaced)
            };
            outcomes.push(InlineOutcome { name: spec.name.clone(), stub: place() });
        }
        outcomes
    }

    fn displace(
        &self,
        cx: &mut Context<'_>,
        os: &mut dyn GuestOs,
        site: u64,
        hook: Hook,
    ) -> Result<Displaced, NotInline> {
        let is_named = matches!(hook, Hook::Function(_));
        let holds = |(start, end)| section(&self.kernel.symbols, start, end).contains(&site);
        if is_named && ENTRY_CODE.into_iter().any(holds) {
            return Err(NotInline::EntryCode);
        }
        let (_, fixed) = os.fixed_function(cx, site).ok_or(NotInline::Immovable)?;
        let read = &mut |address| {
            let (function, _) = os.fixed_function(cx, address)?;
            let length =
                Some(function.end - function.start).filter(|it| *it <= MAX_FUNCTION_BYTES)?;
            let mut code = vec![0; length as usize];
            self.kernel.tables.read(cx.memory, VirtAddr(function.start), &mut code).ok()?;
            Some((function.start, code))
        };
        let displaced = Displaced::at(site, !is_named, &fixed, read)?;
        cx.probes.has_room_for_jump(&displaced.bytes).then_some(displaced).ok_or(NotInline::Shared)
    }

    fn compile(
        &self,
        cx: &mut Context<'_>,
        os: &mut dyn GuestOs,
        config: StubConfig,
        (spec, action): (&ProbeSpec, Action),
        displaced: Displaced,
    ) -> Result<PlacedStub, NotInline> {
        let facts = self.facts(cx)?;
        let mut stub = LinuxStub::begin(config, &facts)?;
        let site = displaced.bytes.start;
        match spec.hook {
            _ if action == Action::Filter => stub.exit_if_selected(),
            Hook::Switch => stub.switch(cx.config),
            Hook::Cr3 => stub.root(&spec.fetches),
            Hook::Wakeup => stub.wakeup(&spec.fetches),
            Hook::Fault => stub.fault(&spec.fetches),
            Hook::Syscall(_) => stub.call_entry(),
            Hook::SyscallExit => stub.call_return(),
            Hook::Function(event) => stub.function(event, site, os.symbol(cx, site, false)),
            _ => Err(NotInline::NeedsHost),
        }?;
        stub.stub.place(displaced, &self.request.side, cx.memory)
    }
}

/// None if each hit of `spec` needs an exit.
fn action(cx: &Context<'_>, spec: &ProbeSpec) -> Option<Action> {
    let sampling = &cx.config.sampling;
    let filter = (!cx.config.filter.keeps_all()).then_some(Action::Filter);
    match spec.hook {
        // Perf events are read at each switch.
        Hook::Switch if !sampling.counters.is_empty() => None,
        Hook::Switch | Hook::Cr3 | Hook::Wakeup | Hook::Fault => Some(Action::Record),
        Hook::Syscall(SyscallEntry::Syscall64) | Hook::SyscallExit => Some(Action::Record),
        Hook::Syscall(_) | Hook::Signal(_) => filter,
        Hook::Function(event) => {
            let reads_more = cx.calls.plans.contains_key(&(event, spec.function.0))
                || sampling.call_graph.is_some()
                || sampling.intr_regs.is_some()
                || !sampling.user_regs.is_empty();
            if reads_more { filter } else { Some(Action::Record) }
        }
        _ => None,
    }
}

/// Whether the kernel reaches the probe of `hook` with interrupts on.
fn can_be_interrupted(hook: Hook) -> bool {
    let entry = Hook::Syscall(SyscallEntry::Syscall64);
    ![Hook::Switch, Hook::Cr3, Hook::Wakeup, Hook::Fault, entry].contains(&hook)
}
