//! Drives the trace file's parser, and every view behind it, with arbitrary bytes.

use crate::{
    analysis::{Analysis, Calls, Filter, Profile},
    trace::{self, Event, Header, Reader},
    view::{
        export::{
            EventCounts, Exporter, FirstPass, Html, Perf, Perfetto, StackTotals, folded, pprof,
        },
        report::{Limits, Report, Section, write_json},
        script::{EventView, Format},
        syscall::Strace,
        table::Screen,
    },
};
use std::io::{Cursor, sink};

/// Reads `data` as a file and, since few mutations get past a checksum, as a bare block.
pub fn trace_file(data: &[u8]) {
    let open = || Reader::new(Cursor::new(data.to_vec())).ok();
    if let Some(reader) = open() {
        let header = reader.header().clone();
        let events = Calls::new(reader, open).map_while(Result::ok).map(|(event, _)| event);
        show(&header, &events.take(100_000).collect::<Vec<_>>());
    }
    if let Ok(events) = trace::decode_block(data) {
        let events_asked = ["probe:x", "step", "cycles"].map(String::from).into();
        show(&Header { events: events_asked, ..Header::default() }, &events);
    }
}

pub(super) fn show(header: &Header, events: &[Event]) {
    let mut analysis = Analysis::new(header);
    analysis.profile = Some(Profile::default());
    analysis.object_profile = Some(Profile::by_object());
    let mut counts = EventCounts::default();
    let mut line = Vec::new();
    let mut strace = Strace::new(true);
    for event in events {
        line.clear();
        strace.feed(event.clone(), 1, true, &mut line);
        assert!(!line.contains(&0x1b), "an escape code got through");
        let view = EventView::feed(&mut analysis, event, None);
        counts.feed(event);
        for json in [false, true] {
            line.clear();
            Format { json, fields: Vec::new() }.write(view, &mut line);
            assert!(!line.contains(&0x1b), "an escape code got through");
        }
        serde_json::from_slice::<serde_json::Value>(&line).expect("script's JSON is valid");
    }
    analysis.settle();

    let mut report = Report::new(&analysis, &Filter::default());
    use Section::*;
    let sections = [Processes, Tree, Threads, Spaces, Functions, Objects, Syscalls];
    for merge in [false, true] {
        report.merge = merge;
        let text = report.text(&sections, Limits::BRIEF, Screen { width: Some(60), colour: false });
        assert!(!text.contains('\x1b'), "an escape code got through");
        write_json(&report, &mut sink()).unwrap();
    }

    let first_pass = FirstPass::new(&analysis, counts, &Filter::default(), None);
    let exporters: [&mut dyn Exporter; 5] = [
        &mut Html::new(&first_pass, sink()).unwrap(),
        &mut Perfetto::new(&first_pass, sink()),
        &mut Perf::new(&first_pass, Cursor::new(Vec::new()), None).unwrap(),
        &mut StackTotals::new(&first_pass, sink(), pprof::encode),
        &mut StackTotals::new(&first_pass, sink(), folded::encode),
    ];
    for exporter in exporters {
        let mut analysis = Analysis::new(header);
        analysis.slices = Some(Vec::new());
        for event in events {
            first_pass.export_event(&mut analysis, event, None, exporter).unwrap();
        }
        exporter.finish().unwrap();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::testing::{Random, file, random_events};

    #[test]
    fn mutated_traces_never_panic() {
        let mut decoded = 0;
        for seed in 0..120 {
            let mut events = random_events(seed, 150);
            if seed % 2 == 0 {
                events.sort_by_key(|event| event.time_ns);
                for event in &mut events {
                    event.vcpu %= 2;
                }
            }
            let mut block = Vec::new();
            trace::encode_block(&events, &mut block);
            let mut random = Random(seed);
            for mut bytes in [block, file(&Header::default(), &events, 40)] {
                if seed < 8 {
                    crate::internals::fuzz::seed("trace_file", &bytes);
                }
                random.damage(&mut bytes, seed % 4);
                decoded += usize::from(trace::decode_block(&bytes).is_ok());
                trace_file(&bytes);
            }
        }
        assert!(decoded > 60, "only {decoded} mutants reached the views");
    }
}
