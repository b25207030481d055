//! The words around a report's tables: what was recorded, what went wrong in the guest, and how far
//! the numbers can be trusted.

use super::Report;
use crate::{
    analysis::{Analysis, Basis, ProtectionCleared},
    trace::{CHOSEN_CALLS, GuestText, HostKind},
    view::{
        names,
        table::Screen,
        units::{count, duration, percent, timestamp},
    },
};

/// The text report lists this many; `script -e crash` has them all.
const CRASHES_SHOWN: usize = 5;

impl Report<'_> {
    /// How the numbers were obtained and what is missing, as sentences.
    pub fn notes(&self) -> Vec<String> {
        let methods = methods(self.analysis).into_iter().map(String::from);
        methods.chain(self.limitations()).collect()
    }

    /// What is missing from the trace, and what the filters have not found in it.
    pub fn limitations(&self) -> Vec<String> {
        [limitations(self.analysis, self.skipped), self.unmatched.clone()].concat()
    }

    /// Crashes and weakened protections, as sentences.
    pub fn alarms(&self) -> Vec<String> {
        alarms(self.analysis).into_iter().map(|(_, text)| text).collect()
    }
}

/// The lines that head a report.
pub fn summary(analysis: &Analysis) -> Vec<String> {
    let span = analysis.span();
    let vcpus = (0..analysis.vcpus.len()).filter(|&vcpu| analysis.scope.has_vcpu(vcpu)).count();
    let total = analysis.total();
    let mut parts = vec![count(total.samples, "sample")];
    if analysis.header.sample_hz > 0 {
        parts[0] += &format!(" at {} Hz", analysis.header.sample_hz);
    }
    if analysis.counts_switches() {
        parts.insert(0, count(analysis.switches(&total), "switch"));
    }
    if analysis.tracer_ns() > 0 {
        let share = percent(analysis.tracer_ns(), span.duration_ns().saturating_mul(vcpus as u64));
        parts.push(format!("tracer {} ({share})", duration(analysis.tracer_ns())));
    }
    let from =
        if span.start_ns > 0 { format!(" from {} s", timestamp(span.start_ns)) } else { "".into() };
    let mut lines = vec![format!(
        "{}{from} on {}, {} host: {}",
        duration(span.duration_ns()),
        count(vcpus as u64, "vCPU"),
        names::host(analysis.header.host),
        parts.join(", "),
    )];
    let facts = analysis.findings.facts.iter().map(|(name, value)| {
        let value = value.to_string();
        // Linux's banner goes on about its compiler; the JSON has it all.
        let end = value.find(" (").filter(|_| value.starts_with("Linux version"));
        format!("{}: {}", safe(name), &value[..end.unwrap_or(value.len())])
    });
    let facts: Vec<_> = facts.collect();
    lines.extend((!facts.is_empty()).then(|| facts.join("; ")));
    lines
}

fn safe(text: &str) -> String {
    GuestText::from(text).to_string()
}

/// What is missing from the trace, as sentences that are safe on a terminal.
pub fn limitations(analysis: &Analysis, skipped: u64) -> Vec<String> {
    let findings = &analysis.findings;
    let mut notes: Vec<_> = findings.warnings.iter().map(|text| safe(text)).collect();
    if !analysis.ended {
        let end = timestamp(analysis.now_ns);
        notes.push(format!("The trace is truncated: the recording was cut short after {end} s."));
    }
    for (reason, lost) in &findings.lost_by_reason {
        notes.push(format!("Lost {}: {}.", count(*lost, "event"), safe(reason)));
    }
    for reason in &findings.inexact {
        notes.push(format!("Counts are not exact: {}.", safe(reason.trim_end_matches('.'))));
    }
    if let Some(chosen) = findings.facts.get(CHOSEN_CALLS) {
        notes.push(format!("Not every system call was recorded: {chosen}."));
    }
    if skipped > 0 {
        let records = count(skipped, "record");
        notes.push(format!("Skipped {records} that only a newer guestscope can read."));
    }
    notes
}

/// How the figures were obtained, and what they cannot show.
pub(super) fn methods(analysis: &Analysis) -> Vec<&'static str> {
    let total = analysis.total();
    let basis = match analysis.basis {
        Some(Basis::Switches) if total.split_ns().is_some() => {
            Some("~ marks an estimate from samples.")
        }
        Some(Basis::Switches) => None,
        _ if analysis.uses_switch_counts() => Some(
            "Task switches were not recorded. Their counts are read from the guest's own counters, \
             CPU times are estimates, and short-lived processes may be missing.",
        ),
        Some(Basis::Cr3) => Some(
            "Task switches were not recorded. CPU times are estimates from the time that each \
             address space was loaded, and switch counts are lower bounds.",
        ),
        Some(Basis::Samples) => Some(
            "Task switches were not recorded. CPU times are estimates from samples, switch counts \
             are lower bounds, and short-lived processes may be missing.",
        ),
        None => Some("The trace has neither switches nor timer samples, so CPU times are unknown."),
    };
    let host = match analysis.header.host {
        HostKind::Native => None,
        HostKind::Emulated => {
            Some("The guest ran on the emulated host, so times are far longer than on hardware.")
        }
        HostKind::Unknown => Some(
            "This guestscope does not know the trace's kind of host. The times may be from an emulator.",
        ),
    };
    let watched = analysis.findings.booted_ns.is_some()
        && analysis.header.events.iter().any(|event| event == "cr");
    let warm = analysis.header.warm.then_some(WARM_NOTE);
    basis.into_iter().chain(host).chain(warm).chain(watched.then_some(UNSEEN_WRITES_NOTE)).collect()
}

const WARM_NOTE: &str = "The guest started warm, so its boot is not in the trace.";

const UNSEEN_WRITES_NOTE: &str = "WP, SMEP, SMAP and NXE are watched after boot. A direct write to them \
    is missed if it is undone before the next probe or sample.";

fn protection_cleared(analysis: &Analysis, seen: &ProtectionCleared) -> String {
    let (bit, time, vcpu) = (seen.bit, timestamp(seen.time_ns), seen.vcpu);
    let cleared_by = match seen.cleared_by {
        Some((context, frame)) => {
            let code = analysis.catalog.symbol(&frame).map(|symbol| symbol.name.to_string());
            let code = code.unwrap_or_else(|| format!("{:#x}", frame.ip));
            format!("by {code} in {}", names::owner_with_pid(analysis, context.owner()))
        }
        None => "or earlier, by unknown code".into(),
    };
    let again = if seen.times > 1 { format!(" ({} times in all)", seen.times) } else { "".into() };
    format!("{bit} was switched off after boot, on vCPU {vcpu} at {time} s {cleared_by}{again}.")
}

/// Crashes and weakened protections, each with its label.
pub(super) fn alarms(analysis: &Analysis) -> Vec<(&'static str, String)> {
    let findings = &analysis.findings;
    let mut alarms = Vec::new();
    // The last crash is the one that brought the guest down.
    let last = findings.crashes.iter().skip(CRASHES_SHOWN - 1).next_back();
    for seen in findings.crashes.iter().take(CRASHES_SHOWN - 1).chain(last) {
        let (kind, time) = (names::crash(seen.crash.kind), timestamp(seen.time_ns));
        let process =
            seen.context.process.map(|_| names::owner_with_pid(analysis, seen.context.owner()));
        let process = process.map(|name| format!(" in {name}")).unwrap_or_default();
        alarms.push(("crash", format!("{kind} at {time} s{process}: {}", seen.crash.message)));
    }
    if findings.crash_count > CRASHES_SHOWN as u64 {
        let all = findings.crash_count;
        alarms.push(("crash", format!("{all} in all; `guestscope script -e crash` lists them.")));
    }
    for seen in &findings.protections_cleared {
        alarms.push(("warning", protection_cleared(analysis, seen)));
    }
    alarms
}

pub(super) fn text(report: &Report, screen: Screen) -> String {
    let analysis = report.analysis;
    let mut lines: Vec<_> =
        methods(analysis).iter().map(|text| screen.dim(&screen.wrap(text))).collect();
    for text in report.limitations() {
        lines.push(screen.wrap(&format!("note: {text}")));
    }
    for (label, text) in alarms(analysis) {
        let line = screen.wrap(&format!("{label}: {text}"));
        lines.push(line.replacen(label, &screen.bold_red(label), 1));
    }
    if lines.is_empty() { String::new() } else { format!("\n{}\n", lines.join("\n")) }
}
