//! One running Linux kernel, as a [`GuestOs`].

use super::functions::{self, KernelCode};
use super::inline::{Inline, Placement};
use super::modules::Modules;
use super::programs::{FunctionSearch, Process, Programs};
use super::seen_tasks::SeenTasks;
use super::sites::{self, Site};
use super::tasks::{Departure, Tasks};
use super::{crash, exec, signals, sleeps, specs, syscalls, wakeups};
use crate::capture::config::MAX_MATCHES;
use crate::capture::context::Running;
use crate::capture::os::guest_os::{InlineOutcome, InlineRequest, root_of};
use crate::capture::queue::EventQueue;
use crate::capture::seen::{SeenHit, SeenTask, TaskScan};
use crate::capture::{CaptureConfig, Context, EventClass, GuestOs, ProbeChange, VcpuTraceState};
use crate::guest::linux::{BtfTypes, Feature, KERNEL_MAP, Kernel, PtRegs, TurnedOff};
use crate::guest::unwind::{KernelChain, LinuxStacks};
use crate::probe::inline::{NotInline, Rings};
use crate::probe::{self, FixedCode, Ftrace, Hit, Hook, ProbeSpec, SyscallEntry};
use crate::target::PatchedMemory;
use crate::trace::{CrashKind, Kind, Notice, Source, SymbolId, Task};
use crate::util::{did_you_mean, has_wildcard};
use crate::x86::{CpuState, PageTable, PhysAddr, Reg, VirtAddr};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;

/// An optimised kprobe moves the instructions under its five-byte jump elsewhere.
const KPROBE_REACH: u64 = 5;

pub struct LinuxOs {
    kernel: Arc<Kernel>,
    pti: bool,
    stacks: LinuxStacks,
    sites: Vec<Site>,
    tasks: Tasks,
    seen_tasks: SeenTasks,
    modules: Modules,
    /// What each vCPU has said of the programs that it ran.
    programs: FxHashMap<u16, Programs>,
    step_function: FunctionSearch,
    /// The assembly that saves and restores the user's registers.
    entry_code: Range<u64>,
    /// The probes that wait for the first program.
    deferred: Vec<ProbeSpec>,
    /// Those that wait until the kernel has adapted its code to the processor.
    until_fixed: Vec<ProbeSpec>,
    is_fixed: bool,
    code: KernelCode,
    inline: Option<Inline>,
    scheduler: sleeps::Scheduler,
    preempt_count: Option<wakeups::PreemptCount>,
    booted: bool,
    /// Whether a system call has been passed over, for want of its registers.
    missed_call: bool,
}

impl LinuxOs {
    /// Describes `kernel` in the trace, with each feature that has failed its check.
    pub fn new(kernel: Kernel, memory: &PatchedMemory, queue: &mut EventQueue) -> Self {
        let pti = kernel.pti(memory);
        queue.fact("kernel", kernel.banner.as_bytes());
        queue.fact("pti", if pti { "on" } else { "off" });
        let origin = kernel.layout_origin();
        match kernel.layout {
            Some(_) => queue.fact("types", origin),
            None => queue.notice(Notice::Warning(format!("tasks have no pids or names: {origin}"))),
        }
        let booted =
            kernel.tasks(memory).is_ok_and(|tasks| tasks.iter().any(|task| task.mm.is_some()));
        if booted {
            queue.notice(Notice::Booted);
        }
        let stacks = LinuxStacks::new(&kernel, memory);
        let mut turned_off = kernel.turned_off();
        if let Err(cause) = stacks.checked() {
            turned_off.push(TurnedOff { feature: Feature::CallChains, cause: cause.clone() });
        }
        for feature in turned_off {
            queue.notice(Notice::Warning(feature.to_string()));
        }
        let address = |name| kernel.symbols.address(name).map_or(0, |address| address.0);
        let entry_code = address("__entry_text_start")..address("__entry_text_end");
        let kernel = Arc::new(kernel);
        Self {
            sites: sites::locate(&kernel, memory),
            tasks: Tasks::new(kernel.clone()),
            seen_tasks: SeenTasks::new(kernel.clone(), memory),
            scheduler: sleeps::scheduler(&kernel),
            preempt_count: wakeups::PreemptCount::find(&kernel, memory),
            kernel,
            pti,
            stacks,
            modules: Modules::default(),
            programs: FxHashMap::default(),
            step_function: FunctionSearch::default(),
            entry_code,
            deferred: Vec::new(),
            until_fixed: Vec::new(),
            is_fixed: false,
            code: KernelCode::default(),
            inline: None,
            booted,
            missed_call: false,
        }
    }

    fn wanted_sites(&self, config: &CaptureConfig) -> impl Iterator<Item = &Site> {
        self.sites.iter().filter(|site| site.is_wanted(&self.kernel, config))
    }

    /// Before its first program, the kernel loads CR3 only to patch its own code, some ten thousand
    /// times. So the CR3 probe is taken out of `specs` until then.
    fn defer_cr3_probe(&mut self, specs: &mut Vec<ProbeSpec>) {
        let trigger = specs::in_kernel(&self.kernel, "begin_new_exec", Hook::FirstProgram);
        if !self.booted && !trigger.is_empty() {
            self.deferred = specs.extract_if(.., |spec| spec.hook == Hook::Cr3).collect();
        }
        if !self.deferred.is_empty() {
            specs.extend(trigger);
        }
    }

    /// The kernel's own functions that the user has named. Others are looked for in modules.
    fn named_functions(&mut self, config: &CaptureConfig) -> Vec<ProbeSpec> {
        let freed = if self.booted { self.boot_code() } else { 0..0 };
        let mut specs = Vec::new();
        for (index, pattern) in config.probed_functions() {
            let mut found = functions::specs(&self.kernel.symbols, index, pattern);
            if has_wildcard(pattern) {
                found.retain(|spec| !freed.contains(&spec.function.0));
            }
            if found.is_empty() || has_wildcard(pattern) {
                self.modules.wanted.push((index, pattern.into()));
            }
            specs.extend(found);
        }
        specs
    }

    fn warn_of_missing(&self, config: &CaptureConfig, found: &[ProbeSpec], queue: &mut EventQueue) {
        for (index, name) in config.probed_functions() {
            if !config.is_step(index) && found.iter().all(|it| it.hook != Hook::Function(index)) {
                let hint = self.did_you_mean(name);
                queue.notice(Notice::Waiting(format!(
                    "probe:{name} waits for a module, as the kernel has no such function{hint}"
                )));
            }
        }
    }

    /// The same specs, for a kernel that has adapted its code to the processor.
    fn in_fixed_code(&self, mut specs: Vec<ProbeSpec>, memory: &PatchedMemory) -> Vec<ProbeSpec> {
        for spec in &mut specs {
            spec.fixed = self.code.fixed(&self.kernel, memory);
        }
        specs
    }

    /// A kernel rewrites much of its code as it boots, until it starts its first task. Those of
    /// `specs` that need more than a simple prologue wait for that. Returns what to arm now.
    fn defer_until_fixed(
        &mut self,
        mut specs: Vec<ProbeSpec>,
        config: &CaptureConfig,
        memory: &PatchedMemory,
    ) -> Vec<ProbeSpec> {
        let ftrace = self.ftrace();
        let translate = |address| self.translate(memory, address);
        let mut waiting = FxHashSet::default();
        // A pattern with too many matches is refused at once.
        for same in specs.chunk_by(|a, b| a.hook == b.hook).filter(|it| it.len() <= MAX_MATCHES) {
            let all_wait = match same[0].hook {
                Hook::Function(index) => config.probe_request(index).is_some_and(|it| it.at_return),
                _ => true,
            };
            for spec in same {
                if all_wait || probe::check_patch(spec, memory, &translate, ftrace).is_err() {
                    waiting.insert((spec.hook, spec.name.clone()));
                }
            }
        }
        let waits = |spec: &mut ProbeSpec| waiting.contains(&(spec.hook, spec.name.clone()));
        self.until_fixed = specs.extract_if(.., waits).collect();
        if !self.until_fixed.is_empty() || config.wants_inline() {
            specs.extend(specs::in_kernel(&self.kernel, "copy_process", Hook::CodeFixed));
        }
        specs
    }

    fn on_switch(&mut self, cx: &mut Context<'_>) {
        let departure = if cx.state.wants_off_cpu { self.tasks.departure(cx) } else { None };
        if let (Some(Departure::Asleep(state)), Some(prev)) = (departure, cx.state.switched_to)
            && cx.state.wants_sleep
            && let Some(prev) = self.tasks.look_up(cx, prev.address, false)
            && prev.selected
        {
            let (kernel, scheduler) = (self.kernel.clone(), self.scheduler.clone());
            sleeps::record(cx, self, &kernel, &scheduler, prev, state);
        }
        self.tasks.on_switch(cx, departure);
    }

    fn note_booted(&mut self, queue: &mut EventQueue) {
        if !self.booted {
            self.booted = true;
            queue.notice(Notice::Booted);
        }
    }

    /// The root of the address space whose `pgd` a hit has read.
    fn root_in(&self, cx: &Context<'_>, hit: &Hit) -> Option<u64> {
        Some(self.translate(cx.memory, VirtAddr(hit.word(0)?))?.0)
    }

    fn on_exec(&mut self, cx: &mut Context<'_>, stack: VirtAddr, bits: u8) {
        let exec = exec::read_start_stack(cx.memory, cx.cpu.page_table(), stack, bits);
        self.tasks.on_exec(cx, bits);
        self.note_booted(cx.queue);
        cx.emit(Source::Probe, Kind::Exec(Box::new(exec)));
    }

    fn on_syscall(&mut self, cx: &mut Context<'_>, hit: &Hit, entry: SyscallEntry) {
        let Some((caller, open)) = self.tasks.open_call(cx) else { return };
        let saved = syscalls::saved_registers(cx, hit, entry);
        *open = saved.as_ref().and_then(|saved| syscalls::on_entry(cx, caller, entry, saved));
        if let Some((_, frame)) = saved {
            self.tasks.note_frame(cx, frame);
        } else if !self.missed_call {
            self.missed_call = true;
            let text =
                "system calls are missing: their handler's argument is not a user-mode pt_regs";
            cx.queue.notice(Notice::Warning(text.into()));
        }
    }

    fn on_crash(&mut self, cx: &mut Context<'_>, hit: &Hit) -> Option<()> {
        let site = crash::crash_site(cx, &self.kernel.symbols, hit)?;
        if site.kind == CrashKind::Panic {
            // A second panic, in the first one or on another CPU, adds nothing.
            if cx.panic.is_some() {
                return None;
            }
            *cx.panic = Some(site.message.clone());
        }
        self.record_crash(cx, Source::Probe, site.kind, site.message, &site.cpu);
        Some(())
    }

    /// What has to be done before the guest goes on to change its code.
    fn probe_change(&mut self, cx: &mut Context<'_>, hit: &Hit) -> Option<ProbeChange> {
        Some(match hit.hook {
            Hook::FirstProgram if !self.deferred.is_empty() => {
                cx.changes.push(ProbeChange::DisarmHook(hit.hook));
                ProbeChange::Arm(std::mem::take(&mut self.deferred))
            }
            Hook::CodeFixed if !self.is_fixed => {
                self.is_fixed = true;
                cx.changes.push(ProbeChange::DisarmHook(hit.hook));
                let specs = std::mem::take(&mut self.until_fixed);
                ProbeChange::ArmDeferred(self.in_fixed_code(specs, cx.memory))
            }
            Hook::ModuleLoad => {
                ProbeChange::Arm(self.modules.new_probes(&self.kernel, cx.memory, cx.queue))
            }
            Hook::ModuleFree => {
                ProbeChange::Disarm(self.modules.remove(VirtAddr(hit.word(0)?), cx.queue)?)
            }
            Hook::InitFree => ProbeChange::Disarm(self.boot_code()),
            // The guest would run a copy of our patch, at an address where it means nothing.
            Hook::Kprobe => {
                let start = hit.word(0)?;
                let code = start..start.saturating_add(KPROBE_REACH);
                ProbeChange::GiveUp(code, "the guest put a kprobe in its place")
            }
            Hook::Kexec => ProbeChange::EndKernel,
            _ => return None,
        })
    }
}

impl GuestOs for LinuxOs {
    fn probes(
        &mut self,
        config: &CaptureConfig,
        unlimited: bool,
        memory: &PatchedMemory,
        queue: &mut EventQueue,
    ) -> Vec<ProbeSpec> {
        let mut specs = Vec::new();
        for site in self.wanted_sites(config) {
            specs.extend(site.found.iter().flatten().cloned());
        }
        let mut named = self.named_functions(config);
        if config.wants(EventClass::Wakeup) {
            named.extend(wakeups::specs(&self.kernel, memory, queue));
        }
        // The probe for a return lies in the caller, which may be boot code.
        let boot_code = self.boot_code();
        if named.iter().any(|spec| boot_code.contains(&spec.function.0))
            || config.probe_requests().any(|(_, request)| request.at_return)
        {
            named.extend(specs::in_kernel(&self.kernel, "free_initmem", Hook::InitFree));
        }
        let has_tasks = || self.kernel.tasks(memory).is_ok_and(|tasks| !tasks.is_empty());
        self.is_fixed = self.booted || has_tasks();
        if self.is_fixed {
            named = self.in_fixed_code(named, memory);
            // A kprobe that is there already, and switched off, must not come to lie in a jump.
            if unlimited && config.wants_inline() {
                named.extend(specs::in_kernel(&self.kernel, "arch_arm_kprobe", Hook::Kprobe));
            }
        } else if unlimited {
            named = self.defer_until_fixed(named, config, memory);
        }
        specs.extend(named);
        if !self.modules.wanted.is_empty() {
            specs.extend(specs::in_kernel(&self.kernel, "do_init_module", Hook::ModuleLoad));
            specs.extend(self.modules.new_probes(&self.kernel, memory, queue));
        }
        if config.lists_modules && self.booted {
            self.modules.list(&self.kernel, memory, queue);
        }
        self.warn_of_missing(config, &[&specs[..], &self.until_fixed[..]].concat(), queue);
        if unlimited {
            self.defer_cr3_probe(&mut specs);
        }
        specs
    }

    fn missing_probes(&self, config: &CaptureConfig) -> Vec<Notice> {
        self.wanted_sites(config).filter_map(Site::notice).collect()
    }

    fn on_hit(&mut self, cx: &mut Context<'_>, hit: &Hit) -> Option<()> {
        match hit.hook {
            Hook::Switch => self.on_switch(cx),
            Hook::Wakeup | Hook::WakeupAttempt => {
                wakeups::on_hit(cx, hit, &self.kernel, &mut self.tasks, self.preempt_count)?
            }
            Hook::Cr3 => {
                let root = self.root_in(cx, hit)?;
                cx.state.root = cx.root;
                cx.load_root(Source::Probe, Some(root));
            }
            Hook::Free => cx.emit(Source::Probe, Kind::SpaceFreed { root: self.root_in(cx, hit)? }),
            Hook::Fork => self.tasks.on_fork(cx, hit.word(0)?),
            Hook::Exec { bits } => self.on_exec(cx, VirtAddr(hit.word(1)?), bits),
            Hook::Exit => {
                signals::on_exit(cx, &self.kernel, &mut self.tasks, hit.word(0)?);
                self.tasks.on_exit(cx, hit.word(0)?);
            }
            Hook::Rename => self.tasks.on_rename(cx, hit.word(0)?, hit.string(1)?),
            Hook::Syscall(entry) if cx.is_selected() => self.on_syscall(cx, hit, entry),
            // The first of the probes on a call's way out ends it. They are also hit by a forked
            // child, from a call that it never entered, and on the way out of an interrupt.
            Hook::SyscallExit => {
                let (caller, open) = self.tasks.open_call(cx)?;
                syscalls::on_return(cx, caller, open.take()?)?
            }
            Hook::ExecLoad => {
                let (caller, open) = self.tasks.open_call(cx)?;
                syscalls::before_exec(cx, caller, open.as_mut()?);
            }
            Hook::Signal(step) if cx.is_selected() => {
                signals::on_step(cx, &mut self.tasks, hit, step)?
            }
            Hook::Fault if cx.is_selected() => {
                let ip = hit.word(2).unwrap_or(0);
                let error_code = hit.word(1)? as u32;
                cx.emit(Source::Probe, Kind::Fault { address: hit.word(0)?, error_code, ip });
            }
            Hook::CpuDown => cx.state.registers.offline = cx.probes.serves(Hook::CpuUp),
            Hook::CpuUp => cx.state.registers.offline = false,
            Hook::Panic | Hook::Vpanic | Hook::Oops | Hook::Warning => self.on_crash(cx, hit)?,
            _ => {
                let change = self.probe_change(cx, hit)?;
                cx.changes.push(change);
            }
        }
        Some(())
    }

    fn takes_stubs(&self) -> bool {
        self.is_fixed
    }

    fn start_inline(
        &mut self,
        cx: &Context<'_>,
        request: &InlineRequest<'_>,
    ) -> Result<Rings, NotInline> {
        let placement =
            Placement { kernel: &self.kernel, preempt_count: self.preempt_count, request };
        let (inline, rings) = placement.start(cx, &mut self.tasks)?;
        self.inline = Some(inline);
        Ok(rings)
    }

    fn place_stubs(
        &mut self,
        cx: &mut Context<'_>,
        request: &InlineRequest<'_>,
    ) -> Vec<InlineOutcome> {
        let Some(config) = self.inline.as_ref().map(|inline| inline.config) else {
            return Vec::new();
        };
        let kernel = self.kernel.clone();
        Placement { kernel: &kernel, preempt_count: self.preempt_count, request }
            .place(cx, self, config)
    }

    fn update_stubs(&mut self, vcpu: &VcpuTraceState) {
        if let Some(inline) = &mut self.inline {
            inline.slots.store(&mut self.tasks, vcpu);
        }
    }

    /// A CPU that comes online writes it too. Only the thread that boots a kernel has its stack
    /// inside that kernel's image.
    fn on_lstar_write(&mut self, cx: &mut Context<'_>, entry: VirtAddr) {
        if KERNEL_MAP.contains(&cx.register(Reg::Rsp))
            || !self.kernel.is_mapped_by(cx.memory, &cx.cpu)
        {
            let reason = "the guest started another kernel at an unknown time before this, as no \
                probe was on machine_kexec";
            cx.queue.notice(Notice::Inexact(reason.into()));
            cx.changes.push(ProbeChange::EndKernel);
            cx.changes.push(ProbeChange::FindKernel { cpu: cx.cpu.clone().into(), entry });
        }
    }

    fn ftrace(&self) -> Option<Ftrace> {
        sites::ftrace(&self.kernel.symbols)
    }

    fn is_special(&self, symbol: &str) -> bool {
        functions::is_special(symbol)
    }

    fn fixed_function(
        &mut self,
        cx: &mut Context<'_>,
        address: u64,
    ) -> Option<(Range<u64>, Arc<FixedCode>)> {
        if !self.code.holds(&self.kernel, address) {
            return self.modules.fixed_function(&self.kernel, cx, address);
        }
        let function = functions::ordinary_function(&self.kernel.symbols, address)?;
        Some((function, self.code.fixed(&self.kernel, cx.memory)?))
    }

    fn types(&mut self, memory: &PatchedMemory, function: VirtAddr) -> Option<Arc<BtfTypes>> {
        let own = self.code.types(&self.kernel, memory)?;
        if KERNEL_MAP.contains(&function.0) {
            return Some(own);
        }
        self.modules.types(&self.kernel, memory, function.0, own)
    }

    fn did_you_mean(&self, function: &str) -> String {
        did_you_mean(function, self.kernel.symbols.function_names())
    }

    /// Its `__init` and `__exit` functions.
    fn boot_code(&self) -> Range<u64> {
        let address = |name| self.kernel.symbols.address(name).map(|address| address.0);
        let end = address("__init_end").or_else(|| address("_einittext"));
        address("_sinittext").zip(end).map_or(0..0, |(start, end)| start..end)
    }

    fn kernel_tables(&self) -> Option<PageTable> {
        Some(self.kernel.tables)
    }

    fn root(&self, cpu: &CpuState) -> Option<u64> {
        root_of(cpu, self.pti)
    }

    fn identify(&mut self, cx: &mut Context<'_>) -> Option<Running> {
        if cx.cpu.in_user_mode() {
            self.note_booted(cx.queue);
        }
        cx.running = self.tasks.identify(cx);
        if let Some(inline) = &mut self.inline {
            inline.slots.load(&mut self.tasks, cx);
        }
        cx.running
    }

    fn recognise(&mut self, cx: &mut Context<'_>, seen: &SeenTask) {
        self.seen_tasks.recognise(&mut self.tasks, cx, seen);
    }

    fn on_seen_hit(&mut self, cx: &mut Context<'_>, seen: &SeenTask, hit: &SeenHit) {
        self.seen_tasks.on_hit(&mut self.tasks, cx, seen, hit);
    }

    fn scan_tasks(&mut self, cx: &mut Context<'_>, scan: TaskScan) {
        self.seen_tasks.scan(&mut self.tasks, cx, scan);
    }

    fn task(&self, cx: &Context<'_>) -> Option<&Task> {
        self.tasks.running(cx)
    }

    fn task_bits(&self, cx: &Context<'_>) -> Option<u8> {
        let now = self.kernel.task_bits(cx.memory, VirtAddr(cx.running?.address));
        now.or_else(|| self.task(cx)?.bits)
    }

    fn symbol(&mut self, cx: &mut Context<'_>, address: u64, user: bool) -> Option<SymbolId> {
        if user {
            return None;
        }
        match self.kernel.symbols.resolve(VirtAddr(address)) {
            Some((name, start)) => cx.queue.symbol(start.0, name, || "[kernel]".into()),
            None => self.modules.symbol(&self.kernel, cx, address),
        }
    }

    fn is_kernel_function(&self, name: &str) -> Option<bool> {
        Some(!self.kernel.symbols.functions(name).is_empty())
    }

    fn program_function(&mut self, cx: &Context<'_>, name: &str) -> Option<Range<u64>> {
        let process = Process::running(&self.kernel, cx, self.task(cx)?.pid, cx.cpu.rip, 64)?;
        self.step_function.find(&process, name)
    }

    fn describe_code(&mut self, cx: &mut Context<'_>, ip: u64, bits: u8) -> Option<PageTable> {
        let process = Process::running(&self.kernel, cx, self.task(cx)?.pid, ip, bits)?;
        self.programs.entry(cx.vcpu).or_default().report(cx, &process);
        Some(PageTable { root: PhysAddr(process.root), ..self.kernel.tables })
    }

    fn describe_past_code(&mut self, cx: &mut Context<'_>, ip: u64) {
        let Some((running, task)) = cx.running.zip(self.task(cx)) else { return };
        let (pid, bits) = (task.pid, task.bits.unwrap_or(64));
        let has_ended = self.tasks.is_alive(cx.memory, running.address) == Some(false);
        if has_ended || self.describe_code(cx, ip, bits).is_none() {
            self.programs.entry(cx.vcpu).or_default().forget_unless_of(cx, pid);
        }
    }

    fn user_frame(&self, cx: &Context<'_>) -> Option<(PtRegs, VirtAddr)> {
        let at = self.kernel.user_frame(cx.memory, VirtAddr(cx.running?.address)).ok()?;
        Some((PtRegs::read(cx.memory, self.kernel.tables, at)?, at))
    }

    fn saved_user_registers(&mut self, cx: &Context<'_>) -> Option<PtRegs> {
        self.task(cx)?.root?;
        // There the frame may be half written, unless it is the kernel that has been interrupted.
        if self.entry_code.contains(&cx.cpu.rip) {
            let frames = self.kernel_chain(cx.memory, &cx.cpu).chain.frames;
            frames.iter().find(|frame| !self.entry_code.contains(&frame.ip))?;
        }
        // A kernel thread on its way to becoming a program has not been in user mode yet.
        Some(self.user_frame(cx)?.0).filter(PtRegs::is_from_user)
    }

    fn kernel_chain(&mut self, memory: &PatchedMemory, cpu: &CpuState) -> KernelChain {
        self.stacks.running(&self.kernel, memory, cpu.into())
    }
}
