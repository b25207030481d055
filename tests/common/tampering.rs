//! Builds `programs/tamper_module.c`, and knows what `inspect check` has to find once it is loaded.

use super::{Ran, Scratch, list};
use serde_json::{Value, json};

/// Makes `tamper.ko` and `load_module`.
pub fn build_module(scratch: &Scratch) {
    scratch.compile_module("tamper_module.c", "tamper.ko");
    scratch.compile("load_module.c", "load_module", &["-static"]);
}

/// Those of an `inspect check --json` that has found something.
#[track_caller]
pub fn findings(check: &Ran) -> Vec<Value> {
    assert_eq!(check.status, Some(1), "{}{}", check.stdout, check.stderr);
    let answer: Value = serde_json::from_str(&check.stdout).expect(&check.stderr);
    list(&answer["findings"]).to_vec()
}

/// `vcpus` are those of `inspect regs`, in one of which the module has left its addresses.
#[track_caller]
pub fn check_findings(check: &Ran, vcpus: &Value, victim: &str) {
    let spins = |vcpu: &&Value| !list(&vcpu["flags"]["efer"]).contains(&json!("NXE"));
    let spinning = list(vcpus).iter().find(spins).unwrap();
    let vcpu = &spinning["vcpu"];
    let [hook, page, root, module] = ["r12", "r13", "r14", "r15"].map(|it| &spinning["regs"][it]);
    let expected = json!([
        {"check": "wp", "vcpu": vcpu},
        {"check": "smep", "vcpu": vcpu},
        {"check": "smap", "vcpu": vcpu},
        {"check": "nxe", "vcpu": vcpu},
        {"check": "lstar", "vcpu": vcpu, "address": hook},
        {"check": "idt", "index": 200, "address": hook},
        {"check": "cr3", "vcpu": vcpu, "address": root},
        {"check": "syscall-table", "index": 39, "address": hook},
        {"check": "hidden-processes", "pid": victim.parse::<u32>().unwrap(), "name": "victim"},
        {"check": "hidden-modules", "name": "tamper", "address": module},
        {"check": "writable-code", "address": page},
    ]);
    let mut found = findings(check);
    for finding in &mut found {
        finding.as_object_mut().unwrap().retain(|key, value| key != "text" && !value.is_null());
    }
    assert_eq!(Value::from(found), expected, "{}", check.stdout);
}
