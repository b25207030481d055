//! Drives the decoder of inline probes' records, and every view behind it, with arbitrary bytes.

use super::trace_file;
use crate::capture::RingDecoder;
use crate::trace::{
    Event, Header, Kind, ProcessId, RingContents, Task, TaskId, TaskRole, VcpuRecords,
};

/// `data` is what a guest with two tasks has put in a ring.
fn decode(data: &[u8]) -> Vec<Event> {
    let task = |number| Task {
        id: TaskId(number),
        process: ProcessId(number),
        parent: None,
        pid: number + 1,
        tid: number + 1,
        ppid: None,
        container_pid: None,
        name: None,
        role: TaskRole::User,
        root: Some(0x3000),
        bits: Some(64),
    };
    let rings = vec![VcpuRecords { bytes: data.into(), ..VcpuRecords::default() }];
    let contents = RingContents { clock_ns: 9000, tsc: 8000, tsc_khz: 2_000_000, rings };
    let mut events = [0, 1].map(|it| Event::of_vmm(1000, Kind::Task(task(it).into()))).to_vec();
    events.push(Event::of_vmm(9000, Kind::Rings(contents.into())));
    RingDecoder::default().apply(events)
}

pub fn rings(data: &[u8]) {
    let events = decode(data);
    assert!(events.is_sorted_by_key(|event| event.time_ns));
    assert!(events.iter().all(|event| (1000..=9000).contains(&event.time_ns)));
    let asked = ["probe:x", "syscall", "wakeup"].map(String::from).into();
    trace_file::show(&Header { events: asked, ..Header::default() }, &events);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::inline::layout::{MAX_RECORD, Record, RecordKind, UNKNOWN};
    use crate::trace::testing::{Random, sample, task_event};
    use crate::trace::{Frame, Mechanism, Notice, Source};
    use zerocopy::IntoBytes;

    /// Task 1 takes over from task 0, and does one thing of each kind.
    fn records() -> Vec<Record> {
        use RecordKind::*;
        let all: [(_, &[u64]); 7] = [
            (Switch, &[0, 1, 70, 50]),
            (Root, &[0x5000]),
            (Wakeup, &[0, 0]),
            (CallEntry, &[0x5049_5045 << 32, 77, 3, 0x1000, 1]),
            (CallReturn, &[1]),
            (Fault, &[0x1000, 6, 0x40_1000]),
            (Function, &[1, 2, 3, 4, 5, 6, 0, 0x202, 0, 0x8000, 64 << 32, UNKNOWN]),
        ];
        let record = |(sequence, (kind, values)): (u32, (RecordKind, &[u64]))| Record {
            kind: kind as u8,
            count: 12,
            position: (sequence * MAX_RECORD / 8) as u16,
            task: 1,
            tsc: 1000 * u64::from(sequence),
            cr3: 0x3001,
            values: std::array::from_fn(|index| values.get(index).copied().unwrap_or(0)),
        };
        (0..).zip(all).map(record).collect()
    }

    fn reasons(events: &[Event]) -> Vec<&str> {
        let notices = events.iter().filter_map(|event| match &event.kind {
            Kind::Notice(notice) if let Notice::Inexact(reason) = &**notice => Some(&**reason),
            _ => None,
        });
        notices.collect()
    }

    #[test]
    fn a_record_has_the_time_of_its_tsc() {
        let events = decode(records().as_bytes());
        let times: Vec<_> = events[2..].iter().map(|event| event.time_ns).collect();
        assert_eq!(times, [5000, 5500, 6000, 6500, 7000, 7500, 8000]);
        assert_eq!(reasons(&events), [""; 0]);
    }

    #[test]
    fn a_record_out_of_turn_or_of_an_unknown_task_is_counted_as_lost() {
        let mut records = records();
        records[4].position += 1 << 14;
        records[5].task = 2;
        let events = decode(records.as_bytes());
        assert!(matches!(reasons(&events)[..], [only] if only.contains("written to the rings")));
        assert!(events.iter().any(|event| matches!(event.kind, Kind::Lost { count: 2, .. })));
    }

    #[test]
    fn a_sample_of_another_task_or_root_contradicts_the_records() {
        for (task, root, agrees) in
            [(1, 0x5000, true), (0, 0x5000, false), (1, 0x3000, false), (1, 0x9000, true)]
        {
            let mut events = decode(records().as_bytes());
            assert_eq!(events[2].mechanism, Some(Mechanism::Inline));
            let kind = Kind::Sample(sample(Frame { ip: 1, symbol: None, user: true }, 0, root));
            let taken = task_event(9000, task, kind);
            events.push(Event { source: Source::Sample, cr3: Some(root), ..taken });
            assert_eq!(reasons(&RingDecoder::default().apply(events)).is_empty(), agrees);
        }
    }

    #[test]
    fn damaged_records_harm_no_view() {
        let whole = records();
        crate::internals::fuzz::seed("rings", whole.as_bytes());
        let mut random = Random(17);
        for round in 0..150 {
            let mut bytes = whole.as_bytes().to_vec();
            random.damage_with_extremes(&mut bytes, 1 + round % 40);
            rings(&bytes);
        }
    }
}
