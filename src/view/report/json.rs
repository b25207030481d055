//! `report --json`, as `docs/json.md` specifies it. Keys may be added, never changed or removed.

use super::{Report, exits, functions, merged, notes, probes, sleeps};
use crate::{
    analysis::{
        Analysis, Basis, Function, Group, Owner, Process, Space, Thread, Usage, Vcpu, Weight,
    },
    trace::Trigger,
    view::{
        json::{Document, Fields, Value, fields},
        names,
    },
};
use std::io::{self, Write};

pub fn write_json(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let analysis = report.analysis;
    let mut document = Document::new(out);
    document.fields(totals(report));
    let processes = report.owners.iter().filter_map(|&owner| analysis.process(owner));
    if report.merge {
        let rows = merged::by_name(analysis, &report.owners, Analysis::usage);
        document.list("processes", rows.iter().filter_map(|row| same_name(report, row)))?;
    } else {
        document.list("processes", processes.map(|row| process(report, row)))?;
    }
    let unowned = report.owners.iter().filter(|&&owner| analysis.process(owner).is_none());
    document.list("unowned", unowned.map(|&owner| without_process(report, owner)))?;
    document.list("threads", report.threads().into_iter().map(|row| thread(report, row)))?;
    document.list("address_spaces", report.spaces().map(|row| space(report, row)))?;
    document.list("per_vcpu", report.vcpus().map(|(index, row)| vcpu(report, index, row)))?;
    let syscalls = analysis.syscalls.by_name(|owner| report.shows(owner)).into_iter();
    let syscalls = syscalls.map(|(call, abi, total)| {
        fields![
            "call" => call, "abi" => names::abi(abi), "calls" => total.calls,
            "returned" => total.returned, "errors" => total.errors(),
            "duration_ns" => total.duration_ns(),
        ]
    });
    document.list("syscalls", syscalls)?;
    document.list("exits", exits::json(report))?;
    document.list("sleeps", sleeps::json(report))?;
    document.list("probes", probes::json(report))?;
    if let Some(profile) = &analysis.profile {
        let groups = functions::groups(report, profile, Owner::whole);
        document.list("symbols", groups.iter().flat_map(|group| symbols(report, group)))?;
    }
    if let Some(profile) = &analysis.object_profile {
        let groups = functions::groups(report, profile, Owner::whole);
        document.list("objects", groups.iter().flat_map(|group| objects(report, group)))?;
    }
    if analysis.executed.source.is_some() {
        document
            .list("functions", report.owners.iter().flat_map(|&owner| executed(analysis, owner)))?;
    }
    findings(report, &mut document)?;
    document.finish()
}

fn totals<'a>(report: &Report<'a>) -> Fields<'a> {
    let analysis = report.analysis;
    let (header, total) = (&analysis.header, analysis.total());
    let facts = analysis.findings.facts.iter().map(|(name, value)| (name.as_str(), value.into()));
    let host_facts = header.host_facts.iter().map(|(name, value)| (name.as_str(), value.into()));
    fields![
        "duration_ns" => analysis.span().duration_ns(),
        "start_ns" => analysis.span().start_ns,
        "vcpus" => analysis.vcpus.len(),
        "host" => names::host(header.host),
        "exact" => analysis.exactness().is_ok(),
        "inexact_reason" => analysis.inexact_reasons().into_iter().next(),
        "inexact_reasons" => Value::list(analysis.inexact_reasons()),
        "times_from" => analysis.basis.map(Basis::name),
        "switches_from" => match analysis.uses_switch_counts() {
            true => Some("counters"),
            false => analysis.basis.map(Basis::name),
        },
        "instructions_from" => analysis.executed.source.map(names::source),
        "lost" => analysis.findings.lost,
        "truncated" => !analysis.ended,
        "tracer_ns" => analysis.tracer_ns(),
        "tracer_exits" => analysis.findings.tracer_exits(),
        "switches" => analysis.switches(&total),
        "cr3_switches" => analysis.cr3_switches(),
        "samples" => total.samples,
        "sample_hz" => header.sample_hz,
        "events" => Value::list(&header.events),
        "command_line" => Value::list(&header.command_line),
        "recorded_by" => &header.version,
        "started_unix_ns" => header.started_unix_ns,
        "image" => header.image_name.as_ref(),
        "image_sha256" => header.image_sha256.as_ref(),
        "warm" => header.warm,
        "facts" => Value::Object(facts.collect()),
        "host_facts" => Value::Object(host_facts.collect()),
    ]
}

fn usage<'a>(report: &Report<'a>, usage: &Usage) -> Fields<'a> {
    let counts = report.analysis.counted_events.iter().map(|&event| {
        (&*report.analysis.triggers.get(Trigger::Event(event)).name, usage.count(event).into())
    });
    let recorded = |event: &str| report.analysis.has_event(event);
    fields![
        "switches" => report.analysis.switches(usage),
        "samples" => usage.samples,
        "cpu_ns" => report.cpu_ns(usage),
        "user_ns" => usage.split_ns().map(|(user, _)| user),
        "kernel_ns" => usage.split_ns().map(|(_, kernel)| kernel),
        "tracer_ns" => usage.tracer_ns,
        "wait_ns" => usage.wait_ns,
        "sleep_ns" => report.analysis.sleeps.are_known.then_some(usage.sleep_ns),
        "migrations" => report.analysis.is_measured().then_some(usage.migrations),
        "syscalls" => recorded("syscall").then_some(usage.syscalls),
        "faults" => recorded("fault").then_some(usage.faults),
        "exits" => recorded("vmexit").then_some(usage.vm_exits),
        "instructions" => report.analysis.executed.source.map(|_| usage.instructions),
        "counts" => Value::Object(counts.collect()),
    ]
}

fn process<'a>(report: &Report<'a>, process: &'a Process) -> Fields<'a> {
    let roots = process.spaces.iter().map(|&space| Value::Hex(report.analysis.spaces[space].root));
    let (exit_code, signal) = names::exit_parts(process.exit);
    let exec = process.exec.as_ref();
    let identity = fields![
        "pid" => process.pid,
        "ppid" => process.ppid,
        "name" => process.name.as_ref(),
        "kind" => names::role(process.role),
        "container_pid" => process.container_pid,
        "bits" => process.bits,
        "cr3" => Value::list(roots),
        "start_ns" => process.start_ns,
        "end_ns" => process.end_ns,
    ];
    let rest = fields![
        "exit_code" => exit_code,
        "signal" => signal,
        "threads" => process.threads,
        "path" => exec.and_then(|exec| exec.path.as_ref()),
        "argv" => exec.and_then(|exec| exec.argv.as_ref()).map(Value::list),
    ];
    [identity, usage(report, &process.usage), rest].concat()
}

/// The processes of one name. None for address spaces that have no process.
fn same_name<'a>(report: &Report<'a>, row: &merged::Merged) -> Option<Fields<'a>> {
    let first = report.analysis.process(row.owners[0])?;
    let pids = row.owners.iter().filter_map(|&owner| names::pid(report.analysis, owner));
    let identity = fields![
        "pid" => (row.owners.len() == 1).then_some(first.pid),
        "name" => first.name.as_ref(),
        "kind" => names::role(first.role),
        "count" => row.owners.len(),
        "pids" => Value::list(pids),
    ];
    Some([identity, usage(report, &row.usage)].concat())
}

fn without_process<'a>(report: &Report<'a>, owner: Owner) -> Fields<'a> {
    let identity = fields!["cr3" => names::root(report.analysis, owner).map(Value::Hex)];
    [identity, usage(report, report.analysis.usage(owner))].concat()
}

fn thread<'a>(report: &Report<'a>, thread: &'a Thread) -> Fields<'a> {
    let identity = fields![
        "pid" => thread.task.pid,
        "tid" => thread.task.tid,
        "name" => thread.task.name.as_ref(),
        "kind" => names::role(thread.task.role),
        "start_ns" => thread.start_ns,
        "end_ns" => thread.end_ns,
    ];
    [identity, usage(report, &thread.usage)].concat()
}

fn space<'a>(report: &Report<'a>, space: &Space) -> Fields<'a> {
    let owners = space.owners.iter().map(|&owner| {
        let process = &report.analysis.catalog.processes[owner as usize];
        fields!["pid" => process.pid, "name" => process.name.as_ref()]
    });
    let first = space.owners.first().map(|&owner| Owner::Process(owner));
    fields![
        "cr3" => Value::Hex(space.root),
        "start_ns" => space.start_ns,
        "end_ns" => space.end_ns,
        "pid" => first.and_then(|owner| names::pid(report.analysis, owner)),
        "owners" => Value::list(owners),
        "loads" => report.analysis.loads(space),
        "samples" => space.usage.samples,
        "cpu_ns" => report.cpu_ns(&space.usage),
    ]
}

fn vcpu(report: &Report, index: usize, vcpu: &Vcpu) -> Fields<'static> {
    let both = vcpu.total();
    fields![
        "vcpu" => index,
        "switches" => report.analysis.seen_switches(&both),
        "samples" => both.samples,
        "cpu_ns" => report.cpu_ns(&vcpu.busy),
        "user_ns" => vcpu.busy.split_ns().map(|(user, _)| user),
        "kernel_ns" => vcpu.busy.split_ns().map(|(_, kernel)| kernel),
        "idle_ns" => report.cpu_ns(&vcpu.idle),
        "tracer_ns" => vcpu.tracer_ns,
        "wait_ns" => vcpu.busy.wait_ns,
        "migrations" => report.analysis.is_measured().then_some(both.migrations),
    ]
}

/// The fields that say which function of which process a row is about.
fn function_identity(analysis: &Analysis, owner: Owner, function: u32) -> Fields<'_> {
    let function = &analysis.catalog.functions[function as usize];
    [owner_identity(analysis, owner), code_identity(function)].concat()
}

fn owner_identity(analysis: &Analysis, owner: Owner) -> Fields<'_> {
    fields![
        "pid" => names::pid(analysis, owner),
        "name" => analysis.process(owner).and_then(|process| process.name.as_ref()),
        "cr3" => names::root(analysis, owner).map(Value::Hex),
    ]
}

fn code_identity(function: &Function) -> Fields<'_> {
    fields![
        "symbol" => function.known_name(),
        "object" => &function.object,
        "offset" => function.offset.map(Value::Hex),
    ]
}

/// The instructions that Intel PT shows in each function of `owner`.
fn executed(analysis: &Analysis, owner: Owner) -> impl Iterator<Item = Fields<'_>> {
    analysis.executed.functions(owner).into_iter().map(move |(function, count)| {
        [function_identity(analysis, owner, function), fields!["instructions" => count]].concat()
    })
}

fn symbols<'a>(report: &Report<'a>, group: &'a Group) -> impl Iterator<Item = Fields<'a>> {
    let analysis = report.analysis;
    let trigger = analysis.triggers.get(group.trigger);
    let function = |index: u32| &analysis.catalog.functions[index as usize];
    group.functions.iter().map(move |hot| {
        let callers = hot.callers.iter().map(|&(caller, weight)| {
            [code_identity(function(caller)), fields!["samples" => weight.samples]].concat()
        });
        let identity = function_identity(analysis, group.owner, hot.function);
        let weights = weights(trigger.clock, hot.own, hot.total);
        let callers = fields!["callers" => Value::list(callers)];
        [fields!["event" => &trigger.name], identity, weights, callers].concat()
    })
}

fn objects<'a>(report: &Report<'a>, group: &'a Group) -> impl Iterator<Item = Fields<'a>> {
    let analysis = report.analysis;
    let trigger = analysis.triggers.get(group.trigger);
    group.functions.iter().map(move |hot| {
        let owner = owner_identity(analysis, group.owner);
        let object = fields!["object" => &analysis.catalog.functions[hot.function as usize].object];
        let weights = weights(trigger.clock, hot.own, hot.total);
        [fields!["event" => &trigger.name], owner, object, weights].concat()
    })
}

/// `clock` says whether periods are times.
fn weights<'a>(clock: bool, own: Weight, total: Weight) -> Fields<'a> {
    fields![
        "self_samples" => own.samples,
        "total_samples" => total.samples,
        "self_ns" => clock.then_some(own.period),
        "total_ns" => clock.then_some(total.period),
    ]
}

fn findings(report: &Report, document: &mut Document) -> io::Result<()> {
    let analysis = report.analysis;
    let crashes = analysis.findings.crashes.iter().map(|seen| {
        fields![
            "time_ns" => seen.time_ns,
            "vcpu" => seen.vcpu,
            "pid" => names::pid(analysis, seen.context.owner()),
            "name" => analysis.catalog.name(seen.context),
            "kind" => names::crash(seen.crash.kind),
            "message" => &seen.crash.message,
        ]
    });
    document.list("crashes", crashes)?;
    let protections_cleared = analysis.findings.protections_cleared.iter().map(|seen| {
        let symbol = seen.cleared_by.and_then(|(_, frame)| analysis.catalog.symbol(&frame));
        fields![
            "bit" => seen.bit,
            "times" => seen.times,
            "time_ns" => seen.time_ns,
            "vcpu" => seen.vcpu,
            "pid" => seen.cleared_by.and_then(|(context, _)| names::pid(analysis, context.owner())),
            "symbol" => symbol.map(|symbol| &symbol.name),
        ]
    });
    document.list("protections_cleared", protections_cleared)?;
    let alarms = notes::alarms(analysis).into_iter().filter(|(label, _)| *label == "warning");
    let warnings = report.limitations().into_iter();
    document.list("warnings", warnings.chain(alarms.map(|(_, text)| text)))
}
