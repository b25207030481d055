//! `guestscope pt stats`.

use super::recording;
use crate::{
    pt::{input::Stream, packet::Kind, scan::Engine, stats::Stats},
    view::{
        json::{Document, Value, fields},
        names,
    },
};
use std::io::{self, Write};

/// Count the packets by kind
#[derive(clap::Args)]
#[command(after_help = "Example:\n  guestscope pt stats perf.data --json")]
pub struct Args {
    #[command(flatten)]
    recording: recording::Args,
}

pub fn run(Args { recording: args }: Args) -> anyhow::Result<()> {
    args.ignore_timing("by `pt stats`, which shows no times");
    let recording = args.recording()?;
    let stats = Stats::of(&recording.input, Engine::best(), args.split())?;
    let totals = fields![
        "bytes" => recording.input.streams.iter().map(Stream::bytes).sum::<u64>(),
        "streams" => recording.input.streams.len(),
        "source" => recording.source.map(names::source),
        "first_psb" => stats.first_psb,
        "errors" => stats.losses.errors,
        "skipped_bytes" => stats.losses.skipped_bytes,
        "breaks" => recording.breaks(),
        "tnt_bits" => stats.counts.outcomes,
        "tnt_taken" => stats.counts.taken,
        "pip_nr" => stats.guest_pips,
        "pip_changes" => stats.pip_changes,
        "distinct_cr3" => stats.roots.len(),
    ];
    let packets = Kind::ALL.iter().map(|&kind| (kind.name(), stats.counts.of(kind)));
    let mut out = io::stdout().lock();
    if args.json {
        // The packets of PEBS, event tracing and triggers are named only where they occur.
        let usual = Kind::Pwrx as usize;
        let listed = packets.enumerate().filter(|&(index, (_, count))| index <= usual || count > 0);
        let listed = listed.map(|(_, (name, count))| (name, count.into())).collect();
        let mut document = Document::new(&mut out);
        document.fields(totals);
        document.fields(fields!["packets" => Value::Object(listed)]);
        return Ok(document.finish()?);
    }
    for (name, value) in totals.iter().filter(|(_, value)| !matches!(value, Value::Null)) {
        writeln!(out, "{name:<14}{:>14}", value.to_string())?;
    }
    writeln!(out, "\n{:<14}{:>14}", "PACKET", "COUNT")?;
    for (name, count) in packets.filter(|&(_, count)| count > 0) {
        writeln!(out, "{name:<14}{count:>14}")?;
    }
    super::losses::warn(&stats.losses, recording.breaks());
    Ok(())
}
