//! What no real guest shows. `tests/inspect/tampering.rs` has a module that does the rest.

use crate::guest::inspect::{CheckStatus, Checks, Inspector};
use crate::guest::linux::tests::fixture::{Guest, offsets};

fn check(guest: &Guest) -> Checks {
    Inspector::new(guest, Ok(&guest.kernel())).check().unwrap()
}

#[test]
fn a_check_that_lacks_its_symbols_is_not_passed() {
    let answer = check(&Guest::new());
    for (name, symbol) in [("idt", "idt_table"), ("writable-code", "kernel_set_to_readonly")] {
        let check = answer.checks.iter().find(|check| check.check == name).unwrap();
        assert_eq!(check.status, CheckStatus::NotChecked);
        assert!(check.detail.contains(symbol), "{check:?}");
    }
}

#[test]
fn a_task_list_that_loops_is_a_finding() {
    let mut guest = Guest::new();
    guest.put(guest.task(3) + offsets::TASKS, guest.task(2).0 + offsets::TASKS);
    let mut findings = check(&guest).findings.into_iter();
    let finding = findings.find(|finding| finding.check == "hidden-processes").unwrap();
    assert!(finding.text.contains("it loops at"), "{finding:?}");
}
