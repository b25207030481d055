//! The words that name the values of other layers' enums, with their help.

use crate::backend::HostChoice;
use crate::capture::PtMode;
use crate::probe::ProbePolicy;
use crate::util::path_text;
use crate::view::top::Order;
use clap::builder::{OsStringValueParser, PossibleValue, TypedValueParser};

/// For a value with a path in it, which need not be UTF-8.
pub fn text_with_path() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(path_text::encode)
}

macro_rules! value_enum {
    ($type:ty { $($variant:ident $word:literal $($help:literal)?,)* }) => {
        impl clap::ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),*]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self {
                    $(Self::$variant => PossibleValue::new($word)$(.help($help))?,)*
                })
            }
        }
    };
}

value_enum!(HostChoice {
    Auto "auto" "This machine's KVM if it can run the guest, else the emulated host",
    Native "native" "This machine's /dev/kvm",
    Emulated "emulated" "KVM inside QEMU's emulator: counts are right, but times are far longer",
});

value_enum!(ProbePolicy {
    Auto "auto" "Inline probes on Linux, and otherwise the mechanisms that work on this host",
    Inline "inline" "On Linux, record most events inside the guest, with no exit; the rest use patches",
    DebugRegs "debug-regs" "Only debug registers: four probes at most, and the guest's memory is untouched",
    Patch "patch" "Only patches: each event is an exit, and the guest can see them",
    None "none" "No probes: only samples, so times and counts are estimates",
});

value_enum!(PtMode {
    Cr3 "cr3" "Each change of CR3 and its time; needs a processor with Intel PT",
    Flow "flow" "Every branch as well; needs a processor with Intel PT",
    Soft "soft" "The packets of `flow`, made by single-stepping: for any host, and very slow",
});

value_enum!(Order { Cpu "cpu", Switches "switches", Time "time", Pid "pid", Name "name", });
