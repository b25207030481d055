//! Samples as a `perf.data`, as if perf had run inside the guest. perf takes symbols from files, so
//! programs are named with their build ids, and the kernel's symbols go in a kallsyms file.

use super::{
    Exporter, FirstPass,
    perf_data::{Attr, MISC_KERNEL, MISC_USER, Map, NO_BUILD_ID, Origin, PerfData},
    perf_pt::PerfPt,
    thread_name,
};
use crate::{
    analysis::{Owner, SampleType},
    trace::{Event, Frame, GuestText, Kind, Mapping, Sample, Trigger},
    view::{names, script::EventView},
    x86::PAGE_SIZE,
};
use perf_event_open_sys::bindings as sys;
use rustc_hash::FxHashMap;
use std::{
    collections::BTreeMap,
    io::{self, Seek, Write},
};

/// Below any kernel's code.
const KERNEL_START: u64 = 0x1000;
const SAMPLES_A_ROUND: u64 = 4096;
/// The kallsyms file stops growing here; only addresses without a symbol could reach it.
const MAX_KERNEL_SYMBOLS: usize = 1 << 19;

/// With a symbol near the very top, perf's end of the kernel wraps to 0. PT's pages get the upper
/// half to themselves, since perf finds either of two maps that overlap.
fn kernel_end(has_pt: bool) -> u64 {
    if has_pt { 1 << 47 } else { 0xffff_ffff_ff60_0000 }
}

/// What perf has been told about one process.
#[derive(Default)]
struct AnnouncedProcess {
    space: Option<u32>,
    /// The start and end of each mapping.
    maps: BTreeMap<u64, u64>,
    names: FxHashMap<Option<u32>, Option<GuestText>>,
}

pub struct Perf<'a, W> {
    first_pass: &'a FirstPass<'a>,
    file: PerfData<W>,
    triggers: Vec<Trigger>,
    announced: FxHashMap<Owner, AnnouncedProcess>,
    /// By vCPU, with the root that they belong to.
    mappings: FxHashMap<u16, (Option<u64>, Vec<Mapping>)>,
    /// By start: the name, if any, and the highest address seen.
    kernel_symbols: BTreeMap<u64, (Option<GuestText>, u64)>,
    samples: u64,
    pt: Option<PerfPt>,
}

impl<'a, W: Write + Seek> Perf<'a, W> {
    /// With a folder for its `code`, the flow of Intel PT is written too.
    pub fn new(
        first_pass: &'a FirstPass<'a>,
        out: W,
        code: Option<std::path::PathBuf>,
    ) -> io::Result<Self> {
        let analysis = first_pass.analysis;
        let is_sample = |trigger| analysis.triggers.get(trigger).kind == SampleType::Sample;
        // Steps and probe hits are exported only where they are the main kind.
        let sampled = first_pass.sampled.iter().enumerate();
        let sampled = sampled.filter(|(rank, sampled)| *rank == 0 || is_sample(sampled.trigger));
        let mut sampled: Vec<_> = sampled.map(|(_, s)| (s.trigger, s.has_stacks)).collect();
        if sampled.is_empty() {
            sampled.push((Trigger::Timer, false));
        }
        let attrs = sampled.iter().map(|&(trigger, call_chains)| {
            let name = match trigger {
                Trigger::Timer => "cpu-clock".into(),
                _ => GuestText::from(&analysis.triggers.get(trigger).name).to_string(),
            };
            let (kind, config) = (sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK.into());
            Attr { name, kind, config, call_chains }
        });
        let attrs = attrs.chain(code.iter().map(|_| PerfPt::attr())).collect();
        let mut file = PerfData::new(out, attrs, analysis.vcpus.len() as u32)?;
        let pt = code.map(|folder| PerfPt::new(folder, sampled.len(), &mut file)).transpose()?;
        let (path, build_id) = ("[kernel.kallsyms]_text", NO_BUILD_ID);
        let length = kernel_end(pt.is_some()) - KERNEL_START;
        let kernel = Map { start: KERNEL_START, length, offset: KERNEL_START, path, build_id };
        file.map(Origin { pid: u32::MAX, ..Origin::default() }, MISC_KERNEL, kernel)?;
        let triggers = sampled.iter().map(|&(trigger, _)| trigger).collect();
        let (announced, mappings, kernel_symbols) = Default::default();
        Ok(Self { first_pass, file, triggers, announced, mappings, kernel_symbols, samples: 0, pt })
    }

    /// The kernel functions that were sampled, for perf's `--kallsyms`.
    pub fn kallsyms(&self) -> String {
        let mut text = format!("{KERNEL_START:016x} T _text\n");
        let mut named_to = 0;
        for (&start, (name, highest)) in self.kernel_symbols.range(KERNEL_START + 1..) {
            match name {
                Some(name) => text += &format!("{start:016x} T {name}\n"),
                // Sampled before the kernel's symbols were read; it must not split its function.
                None if start <= named_to => {}
                None => text += &format!("{start:016x} T {start:#x}\n"),
            }
            named_to = named_to.max(*highest);
        }
        // perf ends a symbol where the next one starts.
        let last = self.kernel_symbols.keys().next_back().copied().unwrap_or(KERNEL_START);
        text + &format!("{:016x} T _etext\n", last.saturating_add(1 << 20))
    }

    fn sample(&mut self, view: EventView, sample: &Sample, event: usize) -> io::Result<()> {
        let (pid, tid) = self.first_pass.ids(view.context);
        let at = Origin { event, pid, tid, time_ns: view.event.time_ns, cpu: view.event.vcpu };
        self.describe_once(view, at)?;
        let mut chain = Vec::new();
        let mut user = None;
        for frame in sample.frames() {
            if user.replace(frame.user) != Some(frame.user) {
                let marker =
                    if frame.user { sys::PERF_CONTEXT_USER } else { sys::PERF_CONTEXT_KERNEL };
                chain.push(marker);
            }
            chain.push(frame.ip);
            if frame.user {
                self.map(view, frame, at)?;
            } else if self.kernel_symbols.len() < MAX_KERNEL_SYMBOLS
                && frame.ip < kernel_end(self.pt.is_some())
            {
                let symbol = view.analysis.catalog.symbol(frame);
                let start = symbol.map_or(frame.ip, |symbol| symbol.start);
                let (name, highest) = self.kernel_symbols.entry(start).or_default();
                *name = name.take().or_else(|| symbol.map(|symbol| symbol.name.clone()));
                *highest = frame.ip.max(*highest);
            }
        }
        let misc = if sample.at.user { MISC_USER } else { MISC_KERNEL };
        self.file.sample(at, misc, sample.at.ip, sample.period, &chain)?;
        self.samples += 1;
        // With PT, later records may be older than these.
        let ends_round = self.pt.is_none() && self.samples.is_multiple_of(SAMPLES_A_ROUND);
        if ends_round { self.file.end_round() } else { Ok(()) }
    }

    fn stretch(&mut self, view: EventView, stretch: &crate::trace::Stretch) -> io::Result<()> {
        let (pid, Event { time_ns, vcpu, .. }) = (self.first_pass.ids(view.context).0, view.event);
        let at = Origin { event: 0, pid, tid: pid, time_ns: *time_ns, cpu: *vcpu };
        self.describe_once(view, Origin { time_ns: stretch.start_ns, ..at })?;
        let Some(pt) = &mut self.pt else { return Ok(()) };
        pt.stretch(stretch, (view.context.owner(), at), &view.analysis.catalog, &mut self.file)
    }

    /// Tells perf of a new process, a new thread or a new name.
    fn describe_once(&mut self, view: EventView, at: Origin) -> io::Result<()> {
        let EventView { analysis, context, .. } = view;
        let announced = self.announced.entry(context.owner()).or_default();
        if announced.names.is_empty() && at.pid != 0 {
            // A stretch of PT is told of at its end, and perf drops mappings that are older than the fork.
            let born_ns = analysis.process(context.owner()).map_or(0, |process| process.start_ns);
            let time_ns = if self.pt.is_some() { born_ns.min(at.time_ns) } else { at.time_ns };
            let leader = Origin { tid: at.pid, time_ns, ..at };
            self.file.new_thread(leader)?;
            self.file.comm(leader, &names::owner(analysis, context.owner()))?;
        }
        let boot = context.boot.then(|| GuestText::from(names::BOOT));
        let name = boot.as_ref().or(analysis.catalog.name(context));
        let known = announced.names.get(&context.thread);
        if known.is_none() && at.tid != at.pid {
            self.file.new_thread(at)?;
        }
        if known.is_none_or(|known| known.as_ref() != name) {
            let text = match (context.boot, context.idle) {
                (true, _) => names::BOOT.into(),
                (_, true) => "swapper".into(),
                _ => thread_name(analysis, context),
            };
            self.file.comm(at, &text)?;
            announced.names.insert(context.thread, name.cloned());
        }
        Ok(())
    }

    /// Tells perf of the mapping that holds `frame`: the guest's, or else the frame's page.
    fn map(&mut self, view: EventView, frame: &Frame, at: Origin) -> io::Result<()> {
        // A mapping of the guest's own file would hide the pages that PT is decoded with.
        if self.pt.is_some() {
            return Ok(());
        }
        let announced = self.announced.entry(view.context.owner()).or_default();
        if std::mem::replace(&mut announced.space, view.context.space) != view.context.space {
            announced.maps.clear();
        }
        let mappings = self.mappings.get(&at.cpu).filter(|(root, _)| *root == view.event.cr3);
        let mut mappings = mappings.into_iter().flat_map(|(_, mappings)| mappings);
        let mapping = mappings.find(|mapping| (mapping.start..mapping.end).contains(&frame.ip));
        let page = frame.ip & !(PAGE_SIZE - 1);
        let (start, end) =
            mapping.map_or((page, page.saturating_add(PAGE_SIZE)), |m| (m.start, m.end));
        let covering =
            announced.maps.range(..=frame.ip).next_back().filter(|&(_, &end)| frame.ip < end);
        if covering.is_some_and(|announced| mapping.is_none() || announced == (&start, &end)) {
            return Ok(());
        }
        let symbol = view.analysis.catalog.symbol(frame);
        let path = mapping.and_then(|m| m.path.as_ref()).or(symbol.map(|symbol| &symbol.object));
        let Some(path) = path.map(GuestText::to_string) else { return Ok(()) };
        announced.maps.retain(|&other_start, other_end| *other_end <= start || other_start >= end);
        announced.maps.insert(start, end);
        let build_id = mapping.map(|m| &m.build_id[..]).filter(|id| !id.is_empty());
        let build_id = build_id.unwrap_or(NO_BUILD_ID);
        let offset = mapping.map_or(page, |mapping| mapping.offset);
        let map = Map { start, length: end - start, offset, path: &path, build_id };
        self.file.map(at, MISC_USER, map)
    }
}

impl<W: Write + Seek> Exporter for Perf<'_, W> {
    fn event(&mut self, view: EventView) -> io::Result<()> {
        self.note_event(view.event);
        if let Kind::Stretch(stretch) = &view.event.kind {
            return self.stretch(view, stretch);
        }
        let Kind::Sample(sample) = &view.event.kind else { return Ok(()) };
        let event = self.triggers.iter().position(|&trigger| trigger == sample.trigger);
        event.map_or(Ok(()), |event| self.sample(view, sample, event))
    }

    fn note_event(&mut self, event: &Event) {
        if let Kind::Mappings(mappings) = &event.kind {
            self.mappings.insert(event.vcpu, (event.cr3, mappings.clone()));
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        self.file.finish()?;
        self.pt.as_ref().map_or(Ok(()), PerfPt::write_code)
    }
}
