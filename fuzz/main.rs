//! The libFuzzer program that `scripts/fuzz` builds. `GUESTSCOPE_FUZZ_TARGET` chooses the parser.
#![no_main]

use guestscope::internals::fuzz::TARGETS;
use std::sync::LazyLock;

static DRIVE: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("GUESTSCOPE_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    found
        .unwrap_or_else(|| {
            panic!("{wanted:?} is none of {:?}", TARGETS.iter().map(|it| it.0).collect::<Vec<_>>())
        })
        .1
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| DRIVE(data));
