//! Each event's fields, as `docs/json.md` specifies them. Keys may be added, never changed or removed.

use super::EventView;
use crate::{
    analysis::{SampleType, syscalls},
    probe::ARGUMENTS,
    trace::{FieldValue, Frame, GuestText, Kind, Notice, RegisterChange, Sample, SyscallEnter},
    view::{
        json::{Fields, Value, fields},
        names,
        syscall::signal_info,
    },
    x86::{Reg, bits},
};

/// What `-e` takes, beside the names of the events that were recorded.
pub const TYPES: &[&str] = &[
    "sample", "timer", "step", "probe", "switch", "cr3", "process", "fork", "exec", "exit", "cr",
    "msr", "syscall", "fault", "crash", "lost", "console", "notice", "unknown", "wakeup", "sleep",
    "vmexit", "signal",
];

/// What `-F` takes, beside perf's names for them and the names of registers.
pub const FIELDS: &[&str] = &[
    "type",
    "time_ns",
    "vcpu",
    "source",
    "mechanism",
    "cr3",
    "pid",
    "tid",
    "name",
    "container_pid",
    "event",
    "period",
    "precise",
    "mode",
    "bits",
    "ip",
    "symbol",
    "object",
    "offset",
    "file",
    "line",
    "regs",
    "user_regs",
    "stack",
    "stack_cut",
    "args",
    "fields",
    "instruction",
    "bytes",
    "prev_pid",
    "prev_tid",
    "prev_name",
    "prev_runnable",
    "wait_ns",
    "target_pid",
    "target_tid",
    "target_name",
    "in_interrupt",
    "state",
    "prev_cr3",
    "port",
    "probe",
    "child_pid",
    "child_tid",
    "path",
    "argv",
    "exit_code",
    "signal",
    "register",
    "old",
    "new",
    "changed",
    "call",
    "abi",
    "number",
    "decoded",
    "decoded_ret",
    "info",
    "ret",
    "errno",
    "duration_ns",
    "address",
    "access",
    "error_code",
    "kind",
    "message",
    "count",
    "reason",
    "text",
];

const PERF_NAMES: [(&str, &str); 10] = [
    ("disasm", "instruction"),
    ("insn", "bytes"),
    ("comm", "name"),
    ("time", "time_ns"),
    ("cpu", "vcpu"),
    ("sym", "symbol"),
    ("dso", "object"),
    ("addr", "address"),
    ("iregs", "regs"),
    ("uregs", "user_regs"),
];

/// One item of `-F`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Key(&'static str),
    Register(Reg),
}

impl Field {
    pub fn named(name: &str) -> Option<Self> {
        let name = PERF_NAMES.iter().find(|(perf, _)| *perf == name).map_or(name, |pair| pair.1);
        let key = FIELDS.iter().find(|key| **key == name).map(|key| Self::Key(key));
        key.or(Reg::ALL.iter().find(|reg| reg.name() == name).map(|&reg| Self::Register(reg)))
    }

    pub(super) fn key(self) -> &'static str {
        match self {
            Self::Key(key) => key,
            Self::Register(reg) => reg.name(),
        }
    }

    pub(super) fn pick<'a>(self, all: &Fields<'a>) -> Value<'a> {
        let find = |fields: &Fields<'a>, wanted: &str| {
            fields.iter().find(|(key, _)| *key == wanted).map(|(_, value)| value.clone())
        };
        let found = match self {
            // As in perf, every record has an `event`.
            Self::Key("event") => find(all, "event").or_else(|| find(all, "type")),
            Self::Key(key) => find(all, key),
            Self::Register(reg) => match find(all, "regs") {
                Some(Value::Object(regs)) => find(&regs, reg.name()).or_else(|| {
                    // Of the events with registers, only a probe has `args`.
                    let Value::List(args) = find(all, "args")? else { return None };
                    args.get(ARGUMENTS.iter().position(|&argument| argument == reg)?).cloned()
                }),
                _ => None,
            },
        };
        found.unwrap_or(Value::Null)
    }
}

/// All that the event's JSON has.
pub fn all<'a>(view: EventView<'a>) -> Fields<'a> {
    let EventView { analysis, event, context, .. } = view;
    let process = analysis.catalog.process(context);
    let mut all = Vec::with_capacity(24);
    all.extend([
        ("type", view.type_name().into()),
        ("time_ns", event.time_ns.into()),
        ("vcpu", event.vcpu.into()),
        ("source", names::source(event.source).into()),
        ("cr3", event.cr3.map(Value::Hex).into()),
        ("pid", process.map(|process| process.pid).into()),
        ("tid", analysis.catalog.thread(context).map(|thread| thread.task.tid).into()),
        ("name", analysis.catalog.name(context).into()),
    ]);
    if let Some(mechanism) = event.mechanism {
        all.push(("mechanism", mechanism.name().into()));
    }
    if let Some(pid) = process.and_then(|process| process.container_pid) {
        all.push(("container_pid", pid.into()));
    }
    all.extend(particular(view));
    all
}

/// The fields that the event's type adds.
pub fn particular<'a>(view: EventView<'a>) -> Fields<'a> {
    let catalog = &view.analysis.catalog;
    match &view.event.kind {
        Kind::Sample(sample) => self::sample(view, sample),
        Kind::Switch(switch) => {
            let prev = switch.prev.and_then(|prev| catalog.task(prev));
            fields![
                "prev_pid" => prev.map(|task| task.pid),
                "prev_tid" => prev.map(|task| task.tid),
                "prev_name" => prev.and_then(|task| task.name.as_ref()),
                "prev_runnable" => switch.prev_runnable,
                "wait_ns" => switch.waited_ns,
            ]
        }
        Kind::Wakeup { target, in_interrupt } => {
            let target = catalog.task(*target);
            fields![
                "target_pid" => target.map(|task| task.pid),
                "target_tid" => target.map(|task| task.tid),
                "target_name" => target.and_then(|task| task.name.as_ref()),
                "in_interrupt" => *in_interrupt,
            ]
        }
        Kind::Sleep(sleep) => fields![
            "state" => char::from(sleep.state).to_string(),
            "ip" => sleep.at.map(|frame| Value::Hex(frame.ip)),
            "symbol" => sleep.at.and_then(|frame| symbol_name(view, &frame)),
            "stack" => stack(view, &sleep.detail.stack),
            "stack_cut" => (!sleep.detail.stack.is_empty()).then_some(sleep.detail.stack_cut),
        ],
        Kind::Cr3 { prev } => fields!["prev_cr3" => prev.map(Value::Hex)],
        Kind::Fork { child } => {
            let child = catalog.task(*child);
            fields!["child_pid" => child.map(|task| task.pid), "child_tid" => child.map(|task| task.tid)]
        }
        Kind::Exec(exec) => {
            fields!["path" => exec.path.as_ref(), "argv" => exec.argv.as_ref().map(Value::list)]
        }
        Kind::Exit(status) => {
            let (exit_code, signal) = names::exit_parts(Some(*status));
            fields!["exit_code" => exit_code, "signal" => signal]
        }
        Kind::Gone => fields!["exit_code" => Value::Null, "signal" => Value::Null],
        Kind::VmExit(exit) => fields![
            "reason" => exit.cause.reason(),
            "number" => exit.cause.code,
            "probe" => exit.cause.probe,
            "mode" => mode(exit.at.user),
            "ip" => Value::Hex(exit.at.ip),
            "symbol" => symbol_name(view, &exit.at),
            "object" => catalog.symbol(&exit.at).map(|symbol| &symbol.object),
            "port" => exit.port,
            "duration_ns" => exit.duration_ns,
        ],
        Kind::Register(change) => fields![
            "register" => names::register(change.register),
            "old" => Value::Hex(change.old),
            "new" => Value::Hex(change.new),
            "changed" => Value::list(changed_bits(change).into_iter().map(|(name, _)| name)),
            "ip" => change.by.map(|frame| Value::Hex(frame.ip)),
            "symbol" => change.by.and_then(|frame| symbol_name(view, &frame)),
        ],
        Kind::SyscallEnter(call) => syscall(view, call),
        Kind::Signal(signal) => {
            fields!["signal" => signal.number, "info" => signal_info(&signal.info)]
        }
        Kind::Fault { address, error_code, ip } => fields![
            "address" => Value::Hex(*address),
            "access" => access(*error_code),
            "mode" => mode(error_code & FAULT_USER != 0),
            "error_code" => *error_code,
            "ip" => Value::Hex(*ip),
        ],
        Kind::Crash(crash) => fields![
            "kind" => names::crash(crash.kind),
            "message" => &crash.message,
            "regs" => (!crash.regs.mask.is_empty()).then_some(&crash.regs),
            "stack" => stack(view, &crash.stack),
        ],
        Kind::Lost { count, reason } => fields!["count" => *count, "reason" => reason],
        Kind::Console(bytes) => fields!["text" => GuestText::from(bytes).to_unicode().into_owned()],
        Kind::Notice(notice) => match &**notice {
            Notice::Exact => fields!["kind" => "exact"],
            Notice::Unknown => fields!["kind" => names::UNKNOWN],
            Notice::Booted => fields!["kind" => "booted"],
            Notice::KernelEnded => fields!["kind" => "kernel-ended"],
            Notice::Inexact(text) => fields!["kind" => "inexact", "message" => text],
            Notice::Waiting(text) => fields!["kind" => "waiting", "message" => text],
            Notice::Warning(text) => fields!["kind" => "warning", "message" => text],
            Notice::Fact { name, value } => {
                fields!["kind" => "fact", "message" => format!("{name}: {}", value.to_unicode())]
            }
        },
        _ => Vec::new(),
    }
}

pub(super) fn mode(user: bool) -> &'static str {
    if user { "user" } else { "kernel" }
}

// A page fault's error code: Intel SDM vol. 3, 4.7.
pub(super) const FAULT_PRESENT: u32 = 1 << 0;
const FAULT_WRITE: u32 = 1 << 1;
pub(super) const FAULT_USER: u32 = 1 << 2;
const FAULT_FETCH: u32 = 1 << 4;

pub fn access(error_code: u32) -> &'static str {
    match error_code {
        _ if error_code & FAULT_FETCH != 0 => "execute",
        _ if error_code & FAULT_WRITE != 0 => "write",
        _ => "read",
    }
}

/// The named bits that differ, each with whether it is now set.
pub(super) fn changed_bits(change: &RegisterChange) -> Vec<(&'static str, bool)> {
    let named = change.register.reg().map(bits::table).unwrap_or_default().iter();
    let changed = named.filter(|(bit, ..)| (change.old ^ change.new) >> bit & 1 != 0);
    changed.map(|&(bit, name, _)| (name, change.new >> bit & 1 != 0)).collect()
}

fn symbol_name<'a>(view: EventView<'a>, frame: &Frame) -> Option<&'a GuestText> {
    Some(&view.analysis.catalog.symbol(frame)?.name)
}

fn stack<'a>(view: EventView<'a>, frames: &[Frame]) -> Option<Value<'a>> {
    let frame = |frame: &Frame| {
        let symbol = view.analysis.catalog.symbol(frame);
        let mut fields = fields![
            "ip" => Value::Hex(frame.ip),
            "symbol" => symbol.map(|symbol| &symbol.name),
            "mode" => mode(frame.user),
        ];
        if let Some(symbol) = symbol.filter(|symbol| symbol.file.is_some()) {
            fields.extend(fields!["file" => symbol.file.as_ref(), "line" => symbol.line]);
        }
        if let Some((object, offset)) = view.analysis.catalog.place_in_file(frame) {
            fields.extend(fields!["object" => object, "offset" => Value::Hex(offset)]);
        }
        fields
    };
    (!frames.is_empty()).then(|| Value::list(frames.iter().map(frame)))
}

fn sample<'a>(view: EventView<'a>, sample: &'a Sample) -> Fields<'a> {
    let trigger = view.analysis.triggers.get(sample.trigger);
    let symbol = view.analysis.catalog.symbol(&sample.at);
    let (file, offset) = view.analysis.catalog.place_in_file(&sample.at).unzip();
    let detail = sample.detail.as_deref();
    let chain = detail.filter(|detail| !detail.stack.is_empty());
    let mut fields = fields![
        "event" => &trigger.name,
        "period" => sample.period,
        "precise" => sample.precise,
        "mode" => mode(sample.at.user),
        "bits" => sample.bits,
        "ip" => Value::Hex(sample.at.ip),
        "symbol" => symbol.map(|symbol| &symbol.name),
        "object" => symbol.map(|symbol| &symbol.object).or(file),
        "regs" => &sample.regs,
        "user_regs" => detail.and_then(|detail| detail.user_regs.as_ref()),
        "stack" => chain.and_then(|detail| stack(view, &detail.stack)),
    ];
    fields.extend(offset.map(|offset| ("offset", Value::Hex(offset))));
    if let Some(detail) = chain {
        fields.push(("stack_cut", detail.stack_cut.into()));
    }
    if let Some(symbol) = symbol.filter(|symbol| symbol.file.is_some()) {
        fields.extend(fields!["file" => symbol.file.as_ref(), "line" => symbol.line]);
    }
    if trigger.kind == SampleType::Step {
        let code = detail.and_then(|detail| detail.instruction.as_ref());
        let bytes = code
            .map(|code| code.bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
        fields.extend(fields!["instruction" => instruction(sample), "bytes" => bytes]);
    }
    if trigger.kind == SampleType::Probe {
        let args = detail.map(|detail| Value::list(detail.args.iter().copied().map(Value::Hex)));
        fields.push(("args", args.into()));
        fields.push(("fields", probe_fields(sample).into()));
    }
    if let Some(returned) = detail.and_then(|detail| detail.returned) {
        fields.extend(fields![
            "ret" => returned.value,
            "errno" => returned.value.and_then(syscalls::errno_name),
            "duration_ns" => returned.duration_ns,
        ]);
    }
    fields
}

/// The expressions that a probe has read.
pub(super) fn probe_fields(sample: &Sample) -> Fields<'_> {
    let mut fields = Vec::new();
    for (key, value) in sample.detail.iter().flat_map(|detail| &detail.fields) {
        let value = match value {
            FieldValue::Signed(number) => Value::from(*number),
            FieldValue::Unsigned(number) => Value::from(*number),
            FieldValue::Hex(number) => Value::Hex(*number),
            FieldValue::Text(text) => text.into(),
            FieldValue::Unreadable | FieldValue::Unknown => Value::Null,
        };
        fields.push((str::from_utf8(key.as_bytes()).unwrap_or(names::UNKNOWN), value));
    }
    fields
}

/// The instruction that a step carried out.
pub(super) fn instruction(sample: &Sample) -> Option<String> {
    let code = sample.detail.as_ref()?.instruction.as_ref()?;
    crate::x86::disassembly::first(&code.bytes, sample.at.ip, code.bits)
}

/// Argument `index` as a string, if it is one: as read at the return if it was not there at entry.
fn string_argument<'a>(
    view: EventView<'a>,
    call: &'a SyscallEnter,
    index: usize,
) -> Option<&'a GuestText> {
    let late = view.result.into_iter().flat_map(|result| &result.exit.strings);
    let found = late.chain(&call.strings).find(|(at, _)| usize::from(*at) == index);
    found.map(|(_, text)| text)
}

fn syscall<'a>(view: EventView<'a>, call: &'a SyscallEnter) -> Fields<'a> {
    let args = call.args.iter().enumerate().map(|(index, &raw)| {
        string_argument(view, call, index).map_or(Value::Hex(raw), Value::from)
    });
    let ret = view.result.map(|result| result.exit.ret);
    let line = view.line(call);
    fields![
        "call" => syscalls::name(call.abi, call.number),
        "abi" => names::abi(call.abi),
        "number" => call.number,
        "args" => Value::list(args),
        "ret" => ret,
        "errno" => ret.and_then(syscalls::errno_name),
        "duration_ns" => view.result.map(|result| result.time_ns.saturating_sub(view.event.time_ns)),
        "decoded" => Value::list(line.arguments()),
        "decoded_ret" => line.result_text(),
    ]
}
