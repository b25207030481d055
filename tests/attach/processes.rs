//! What an attached guest's process has, against the guest's /proc. tests/inspect has the rarer cases.

use crate::bed::shared;
use crate::common::{hex, list};
use serde_json::json;

#[test]
fn a_process_equals_its_proc_and_gdb_opens_its_core() {
    let (bed, vm) = &mut *shared();
    let start = "env -i A=1 /bin/nc -l -p 8080 9< /init > /dev/null 2>&1 &
        until grep -qs '^43 ' /proc/$!/syscall; do :; done; echo $!";
    let pid = vm.run(start).expect(0).stdout.trim().to_owned();
    let mut ask = |question| {
        bed.json(&format!("guestscope inspect {question} --pid {pid} --attach web --json"))
    };

    let links = vm.run(&format!("for fd in /proc/{pid}/fd/*; do readlink $fd; done")).stdout;
    let files = ask("files");
    let paths = list(&files["processes"][0]["files"]).iter().map(|file| &file["path"]);
    assert_eq!(json!(paths.collect::<Vec<_>>()), json!(links.lines().collect::<Vec<_>>()));
    let socket = &ask("sockets")["sockets"][0];
    assert_eq!((&socket["state"], &socket["local_port"]), (&json!("listen"), &json!(8080)));
    assert!(links.contains(&format!("socket:[{}]", socket["inode"])), "{socket}");
    assert_eq!(ask("ps")["processes"][0]["argv"], json!(["/bin/nc", "-l", "-p", "8080"]));
    assert_eq!(ask("env")["processes"][0]["env"], json!(["A=1"]));
    let namespace = format!("net:[{}]\n", ask("creds")["processes"][0]["namespaces"]["net"]);
    assert_eq!(namespace, vm.run(&format!("readlink /proc/{pid}/ns/net")).stdout);

    let call = vm.run(&format!("cat /proc/{pid}/syscall")).stdout;
    let pc = hex(&json!(call.split_whitespace().last().unwrap()));
    assert_eq!(hex(&ask("regs")["threads"][0]["regs"]["rip"]), pc);
    bed.run(&format!("guestscope inspect dump nc.core --pid {pid} --attach web")).expect(0);
    bed.fetch("nc.core");
    let commands = ["-nx", "-batch", "-c", "nc.core", "-ex", "print/x $pc", "-ex", "x/i $pc - 2"];
    let output = bed.scratch.tool("gdb", &commands).stdout;
    assert!(output.contains(&format!("= {pc:#x}\n")) && output.contains("syscall"), "{output}");
    vm.run(&format!("kill {pid}; while [ -e /proc/{pid}/exe ]; do :; done")).expect(0);
}
