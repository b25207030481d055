//! `inspect check` and `print` with `--attach`.

use crate::bed::{Bed, Setup, shared, wait_until};
use crate::common::tampering::{build_module, check_findings};
use crate::common::{Scratch, list};
use serde_json::json;

#[test]
fn every_check_passes_on_a_clean_guest() {
    let (bed, _) = &mut *shared();
    for check in list(&bed.json("guestscope inspect check --json --attach web")["checks"]) {
        assert_eq!(check["status"], "passed", "{check}");
    }
}

#[test]
#[ignore = "leaves its guest unusable"]
fn long_each_change_by_a_module_is_found_in_the_guest_and_in_its_dump() {
    let scratch = Scratch::default();
    build_module(&scratch);
    // Linux unpacks one archive after another.
    let prepare = format!(
        "(cd {} && ls load_module tamper.ko | cpio -o -H newc --quiet) >> guest/initrd",
        scratch.path("").display()
    );
    let bed = &mut Bed::boot(&Setup { prepare: &prepare, ..Setup::default() });
    let vm = &mut bed.start_vm("web", "", "");
    let start = "until [ -e /go ]; do sleep 1; done | /load_module /tamper.ko > /out & \
                 until grep -q ready /out; do sleep 1; done; sed -n s/^victim=//p /out";
    let victim = vm.run(start).expect(0).stdout.trim().to_owned();
    let name =
        bed.json(&format!("guestscope inspect print 'task({victim})->comm' --json --attach web"));
    assert_eq!(name["string"], "victim");

    vm.send("touch /go");
    let mut vcpus = json!([]);
    wait_until("the module's last change", || {
        vcpus = bed.json("guestscope inspect regs --json --attach web")["vcpus"].take();
        !list(&vcpus[0]["flags"]["efer"]).contains(&json!("NXE"))
    });
    bed.run("guestscope inspect dump core --attach web").expect(0);
    for target in ["--attach web", "--core core"] {
        check_findings(
            &bed.run(&format!("guestscope inspect check --json {target}")),
            &vcpus,
            &victim,
        );
    }
}
