"""Holds the traces that scripts/check-vmx brought out of Bochs to independent witnesses: the
guests' own counts, the results that their source gives, and ptrace on this machine.

Usage, in the folder of results: compare.py GUESTSCOPE PART...
"""

import itertools
import json
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]
CR4_PCIDE = 1 << 17
# tests/programs/workload.c plays this many rounds.
ROUNDS = 2000
failures = 0


def expect(what: str, found: object, expected: object) -> None:
    global failures
    if found == expected:
        print(f"ok      {what}: {found!s:.80}")
    else:
        failures += 1
        print(f"FAILED  {what}: {found!s:.400}, expected {expected!s:.400}")


class Recording:
    def __init__(self, name: str) -> None:
        self.name = name
        self.output = Path(f"{name}.out").read_text(errors="replace")
        if Path(f"{name}.status").read_text().strip() != "0":
            raise RuntimeError(f"{name}: {Path(f'{name}.err').read_text()}")
        self.report: Json = self.read("report")[0]

    def read(self, *command: str) -> list[Json]:
        trace = [f"{self.name}.data"] if command[0] == "pt" else ["-i", f"{self.name}.data"]
        text = subprocess.check_output([sys.argv[1], *command, "--json", *trace], text=True)
        lines = [text] if command[0] == "report" else text.splitlines()
        return [json.loads(line) for line in lines]

    def events(self, kind: str) -> list[Json]:
        return self.read("script", "-e", kind)

    def said(self, what: str) -> list[dict[str, str]]:
        """The guest's lines of the form `WHAT key=value ...`."""
        lines = [line for line in self.output.splitlines() if line.startswith(what + " ")]
        return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines]

    def expect(self, what: str, found: object, expected: object) -> None:
        expect(f"{self.name}: {what}", found, expected)

    def expect_switches(
        self, tasks: list[dict[str, str]], count: int, probes: str, unprobed: Sequence[str] = ()
    ) -> None:
        """The trace may be inexact only for the lack of probes on the functions `unprobed`."""
        state = [self.report["exact"], self.report["lost"], self.report["facts"]["probes"]]
        self.expect("exact, lost, probes", state, [not unprobed, 0, probes])
        reasons = [reason.split(" has no probe")[0] for reason in self.report["inexact_reasons"]]
        self.expect("why it is not exact", reasons, list(unprobed))
        ours = {row["pid"]: row["switches"] for row in self.report["processes"]}
        self.expect("tasks that the guest accounts for", len(tasks), count)
        found = [ours.get(int(task["pid"])) for task in tasks]
        self.expect("their switches", found, [int(task["switches"]) for task in tasks])


def check_doctor() -> None:
    host = json.loads(Path("doctor.json").read_text())["host"]
    works = {check["name"]: check["works"] for check in host}
    for name in ["kvm", "linux", "patch", "debug-regs", "step"]:
        expect(f"doctor: {name}", works[name], True)


def check_demo() -> None:
    for probes in ["patch", "debug-regs"]:
        run = Recording(f"demo-{probes}")
        *tasks, totals = run.said("demo:")
        run.expect_switches(tasks, 9, probes)
        run.expect("CR3 switches", run.report["cr3_switches"], int(totals["cr3_switches"]))


def cpuinfo(text: str, key: str) -> list[str]:
    return re.findall(rf"^{key}\s*: (.*)$", text, re.MULTILINE)


def check_machine(run: Recording) -> None:
    [machine] = run.said("machine")
    run.expect("CPUs, PTI, warnings", [machine[key] for key in ["cpus", "pti", "warnings"]], ["2", "1", "0"])
    places = [cpuinfo(run.output, key) for key in ["physical id", "core id", "initial apicid"]]
    run.expect("packages, cores, APIC ids", places, [["0", "0"], ["0", "1"], ["0", "1"]])
    flags = set(cpuinfo(run.output, "flags")[0].split())
    hosts = set(cpuinfo(Path("cpuinfo.txt").read_text(), "flags")[0].split())
    wanted = {"pcid", "rep_good", "erms", "pat"} | hosts & {"fsrm", "avx2", "avx512f", "pku"}
    run.expect("CPU flags", sorted(flags & wanted), sorted(wanted))
    run.expect("the kernel's log was read", "Linux version" in run.output, True)
    complaints = r".*(?:Disabled fast string|Firmware Bug|unchecked MSR|MTRRs disabled|XSAVE consistency).*"
    run.expect("complaints in it", re.findall(complaints, run.output), [])
    user = [sample for sample in run.events("sample") if sample["mode"] == "user"]
    pcid_on = {bool(int(sample["regs"]["cr4"], 16) & CR4_PCIDE) for sample in user}
    run.expect(f"CR4.PCIDE in {len(user)} user samples", pcid_on, {True})
    roots = {(row["pid"], root) for row in run.report["processes"] for root in row["cr3"]}
    strays = [sample for sample in user if (sample["pid"], sample["cr3"]) not in roots]
    run.expect("those outside their process's address spaces", strays, [])


def check_linux(name: str, probes: str) -> None:
    run = Recording(name)
    check_machine(run)
    players = run.said("pingpong")
    run.expect_switches(players, 2, probes)
    calls = run.events("syscall")
    mechanisms = {one["mechanism"] for one in calls if one["name"] in ["ping", "pong"]}
    run.expect("the mechanism of the players' calls", mechanisms, {probes.split(",")[0]})
    for player, call in itertools.product(players, ["read", "write"]):
        own = [one["ret"] for one in calls if one["pid"] == int(player["pid"]) and one["call"] == call]
        run.expect(f"{call}s of pid {player['pid']}, and their results", (len(own), set(own)), (ROUNDS, {1}))
    for program, argument, result in [
        ("cat", "/no/such", ("x86_64", -2, "ENOENT")),
        ("calls", "/no/such/file", ("x86_64", -2, "ENOENT")),
        ("calls", "/proc/version", ("x86_64", 4, None)),
        ("calls", "/tmp/other name", ("x86_64", 0, None)),
        ("calls", "/by/int 0x80", ("i386", -2, "ENOENT")),
    ]:
        own = [one for one in calls if one["name"] == program and argument in one["args"]]
        found = [(one["abi"], one["ret"], one["errno"]) for one in own]
        run.expect(f"{program} on {argument}", found, [result])

    samples = [sample for sample in run.events("sample") if sample["name"] in ["ping", "pong"]]
    # In the middle of a switch, the stack is already the next task's, so the chain is marked as cut.
    samples = [one for one in samples if not (one["stack_cut"] and "__switch_to" in [frame["symbol"] for frame in one["stack"]])]
    chains = [" ".join(frame["symbol"] or "?" for frame in sample["stack"]) for sample in samples]
    in_read = [chain for chain in chains if re.search(r"\bpipe_read\b", chain)]
    whole = r"pipe_read .*ksys_read .*do_syscall_64 entry_SYSCALL_64\w* \w*read\b"
    run.expect(f"{len(in_read)} samples in pipe_read are enough", len(in_read) >= 5, True)
    run.expect("chains that miss their callers", [one for one in in_read if not re.search(whole, one)], [])


def check_debug_registers() -> None:
    run = Recording("debug-regs")
    check_machine(run)
    # Switches, CR3, fork and exit take the four debug registers, which leaves none for exec.
    unprobed = ["start_thread", "compat_start_thread"]
    run.expect_switches(run.said("pingpong"), 2, "debug-regs", unprobed)


def user_path(lines: list[Json]) -> list[str]:
    """Their addresses in user code, with a repeated string instruction counted once."""
    addresses = [int(line["ip"], 16) for line in lines]
    return [f"{address:x}" for address, _ in itertools.groupby(addresses) if address >> 63 == 0]


def check_demo_steps() -> None:
    run = Recording("demo-step")
    steps = run.events("step")
    results = [int(step["regs"]["rax"], 16) for step in steps if step["instruction"] == "ret"]
    # OEIS A006577.
    run.expect("Collatz steps", results[:12], [0, 1, 7, 2, 5, 8, 16, 3, 19, 6, 14, 9])
    pairs = [pair for pair in itertools.pairwise(steps) if pair[0]["instruction"] != "ret"]
    gaps = sum(first["regs"]["rip"] != second["ip"] for first, second in pairs)
    run.expect("steps, and gaps between them", (len(steps), gaps), (1000, 0))

    run = Recording("demo-soft-pt")
    stepped = [step["regs"]["rip"] for step in run.events("step")]
    run.expect(f"{len(stepped)} steps are enough", len(stepped) > 10_000, True)
    run.expect("the decoded flow", [line["ip"] for line in run.read("pt", "flow")], stepped)


def check_linux_steps() -> None:
    by_ptrace = Path("ptrace.txt").read_text().split()
    run = Recording("linux-step")
    run.expect(f"ptrace's {len(by_ptrace)} addresses", user_path(run.events("step")), by_ptrace)
    run = Recording("linux-soft-pt")
    run.expect(f"ptrace's {len(by_ptrace)} addresses", user_path(run.read("pt", "flow")), by_ptrace)


def check_attached_processes() -> None:
    """Workers come and go by themselves, and /proc gives kernel threads their longer names."""
    lines = [line.split() for line in Path("attach-ps.out").read_text().splitlines()[1:]]
    theirs = {(int(pid), int(parent), name[:15]) for pid, parent, name in lines if name != "ps"}
    ours = {(row["pid"], row["ppid"], row["name"]) for row in json.loads(Path("attach-ps.json").read_text())["processes"]}
    expect(f"attach: the guest's {len(theirs)} processes are enough", len(theirs) > 20, True)
    expect("attach: processes that differ", [row for row in ours ^ theirs if not row[2].startswith("kworker")], [])


def check_attached_samples(run: Recording, spinner: int, cr3: int) -> None:
    samples = [sample for sample in run.events("sample") if sample["pid"] == spinner and sample["mode"] == "user"]
    run.expect(f"the spinner's {len(samples)} samples are enough", len(samples) >= 5, True)
    places = {(sample["symbol"], sample["vcpu"], int(sample["cr3"], 16)) for sample in samples}
    # PTI's user root is the page above the kernel's.
    run.expect("their function, vCPU and root", places, {("spin_forever", 1, (cr3 & ~0xFFF) - 0x1000)})


def check_attach() -> None:
    check_attached_processes()
    spinner = int(Path("attach-spinner.out").read_text())
    monitor = Path("attach-monitor.out").read_text()
    theirs = {name.lower(): int(value, 16) for name, value in re.findall(r"\b(RIP|CR[034]|EFER)=(\w+)", monitor)}
    expect("attach: CR4.PCIDE", bool(theirs["cr4"] & CR4_PCIDE), True)
    vcpu = json.loads(Path("attach-regs.json").read_text())["vcpus"][1]
    expect("attach: the registers of QEMU's monitor", {name: int(vcpu["regs"][name], 16) for name in theirs}, theirs)

    check_attached_samples(Recording("attach-samples"), spinner, theirs["cr3"])
    run = Recording("attach-exits")
    check_attached_samples(run, spinner, theirs["cr3"])
    rows = [row for row in run.report["exits"] if row["pid"] == int(run.output) and row["reason"] == "cpuid"]
    run.expect("exits for CPUID", [(row["name"], row["count"]) for row in rows], [("cpuider", 800)])
    run = Recording("attach-patch")
    run.expect_switches(run.said("pingpong"), 2, "patch")


PARTS: dict[str, Callable[[], None]] = {
    "demo": check_demo,
    "linux": lambda: check_linux("linux", "patch"),
    "inline": lambda: check_linux("inline", "inline, patch"),
    "debug-regs": check_debug_registers,
    "demo-steps": check_demo_steps,
    "linux-steps": check_linux_steps,
    "attach": check_attach,
}

if sys.argv[2:] != ["attach"]:
    check_doctor()
for part in sys.argv[2:]:
    try:
        PARTS[part]()
    except RuntimeError as error:
        expect(part, error, "status 0")
print(f"{failures} failed" if failures else "all passed")
sys.exit(1 if failures else 0)
