//! Linux's hits, fed by hand to a recorder whose guest is a fixture. No KVM is opened.

use super::*;
use crate::guest::linux::tests::fixture::{Guest, TEXT};
use crate::probe::{Hit, Hook, Mechanism, Mechanisms, ProbePolicy, ProbeSpec, ProbeTable, Value};
use crate::target::{PatchedMemory, VcpuAccess};
use crate::trace::{Event, ExitStatus, Kind, Notice, Task};
use crate::x86::bits::MSR_LSTAR;
use crate::x86::{CpuState, PhysAddr, Reg, RegValues, VirtAddr};
use std::sync::{Arc, Mutex};

struct NoVcpu;

impl VcpuAccess for NoVcpu {
    fn chosen_registers(&self, _: &CpuState) -> Option<RegValues> {
        None
    }
}

/// The fixture's kernel with its processes 1 to 3, of which the first runs.
struct Recording {
    guest: Guest,
    recorder: Recorder,
    vcpus: [VcpuTraceState; 2],
}

impl Recording {
    fn new() -> Self {
        let guest = Guest::new();
        let memory = Arc::new(PatchedMemory::new(Arc::new(Mutex::new(guest.ram.clone()))));
        let config = CaptureConfig::default();
        let vcpus = [0, 1].map(|vcpu| VcpuTraceState::new(vcpu, &config));
        let recorder =
            Recorder::start(config, OsConfig::Linux(None), Mechanisms::default(), memory).unwrap();
        recorder.find_running_kernel(&guest.cpu[0], VirtAddr(TEXT)).unwrap();
        let mut recording = Self { guest, recorder, vcpus };
        recording.stop(0, |_, _| {});
        recording
    }

    fn stop(&mut self, vcpu: usize, work: impl FnOnce(&mut Context<'_>, &mut dyn GuestOs)) -> Next {
        let cpu = self.guest.cpu[0].clone();
        let next = self.recorder.at_stop(&mut self.vcpus[vcpu], cpu, true, |mut cx, os| {
            work(&mut cx, os);
            Ok::<(), ()>(())
        });
        next.unwrap()
    }

    fn hit(&mut self, vcpu: usize, hook: Hook, values: &[Value]) -> Next {
        let hit = Hit { hook, values: values.into() };
        self.stop(vcpu, |cx, os| events::on_hit(cx, os, &NoVcpu, &hit))
    }

    fn make_current(&self, pid: u64) {
        let place = self.guest.kernel().current_task_place(&self.guest, 0).unwrap();
        self.recorder.memory.write(place, &self.guest.task(pid).0.to_le_bytes()).unwrap();
    }
}

fn tasks(events: &[Event]) -> impl DoubleEndedIterator<Item = &Task> {
    events.iter().filter_map(|event| match &event.kind {
        Kind::Task(task) => Some(&**task),
        _ => None,
    })
}

#[test]
fn hits_become_the_events_of_the_task_that_memory_says_is_running() {
    let mut recording = Recording::new();
    recording.make_current(2);
    recording.hit(0, Hook::Switch, &[]);
    let renamed = [Value::Word(recording.guest.task(2).0), Value::String(b"worker".into())];
    recording.hit(0, Hook::Rename, &renamed);
    recording.hit(0, Hook::Fault, &[Value::Word(0x1000), Value::Word(6), Value::Word(0x40_1000)]);
    recording.hit(0, Hook::Exit, &[Value::Word(42 << 8)]);

    let events = recording.recorder.take_events();
    let task = |pid| tasks(&events).rfind(|task| task.pid == pid).unwrap();
    assert_eq!(task(2).name, Some("worker".into()));
    let of_task: Vec<_> = events.iter().filter(|event| event.task.is_some()).collect();
    assert!(of_task.iter().all(|event| event.task == Some(task(2).id)));
    let [switch, fault, exit] = of_task[..] else { panic!("{of_task:?}") };
    assert!(matches!(switch.kind, Kind::Switch(switch) if switch.prev == Some(task(1).id)));
    assert_eq!(fault.kind, Kind::Fault { address: 0x1000, error_code: 6, ip: 0x40_1000 });
    assert_eq!(exit.kind, Kind::Exit(ExitStatus::Code(42)));
}

#[test]
fn a_panic_is_reported_although_another_vcpu_waits_for_a_change_of_probes() {
    let mut recording = Recording::new();
    assert!(recording.hit(1, Hook::Kprobe, &[Value::Word(TEXT)]).probe_changes);
    let next = recording.hit(0, Hook::Panic, &[Value::String(b"no %d\n".into()), Value::Word(7)]);
    assert_eq!(next, Next { probe_changes: true, wait: false, panic: true });
    assert_eq!(recording.recorder.panic(), Some("no 7".into()));
}

#[test]
fn a_kernel_that_boots_without_a_probe_on_kexec_gets_new_tasks_and_is_not_exact() {
    let mut recording = Recording::new();
    let old_init =
        tasks(&recording.recorder.take_events()).find(|task| task.pid == 1).unwrap().clone();
    let write_lstar = |cx: &mut Context<'_>, os: &mut dyn GuestOs| {
        events::on_msr_write(cx, os, MSR_LSTAR, TEXT, TEXT)
    };
    assert!(!recording.stop(0, write_lstar).probe_changes, "a CPU only comes online");
    recording.guest.cpu[0].general[Reg::Rsp as usize] = TEXT + 0x8000;
    assert!(recording.stop(0, write_lstar).probe_changes);
    recording.recorder.apply_changes(&[]).unwrap();
    recording.stop(0, |_, _| {});

    let events = recording.recorder.take_events();
    assert!(
        matches!(&events[0].kind, Kind::Notice(notice) if matches!(**notice, Notice::Inexact(_)))
    );
    assert_eq!(events[1].kind, Kind::Notice(Notice::KernelEnded.into()));
    let new_init = tasks(&events).find(|task| task.pid == 1).unwrap();
    assert!(new_init.id > old_init.id && new_init.process > old_init.process);
}

#[test]
fn a_function_that_is_armed_twice_gives_one_hit_a_call() {
    let recording = Recording::new();
    let memory = &recording.recorder.memory;
    let mut cpu = recording.guest.cpu[0].clone();
    cpu.cs.long = true;
    cpu.rip = 0x1000;
    // mov %rdi,%rax; ret
    memory.write(PhysAddr(cpu.rip), &[0x48, 0x89, 0xf8, 0xc3]).unwrap();
    let host = Mechanisms { patch_ns: Some(1), ..Mechanisms::default() };
    let mut probes = ProbeTable::new(ProbePolicy::Patch, host);
    for hook in [Hook::Function(0), Hook::Function(1), Hook::Function(0)] {
        let spec = ProbeSpec {
            name: "f".into(),
            function: VirtAddr(cpu.rip),
            size: 4,
            hook,
            fetches: Vec::new(),
            fixed: None,
        };
        probes.arm(&[spec], memory, &|address| Some(PhysAddr(address.0)), None).unwrap();
    }
    let hits = probes.at_trap(Mechanism::Patch, &cpu).unwrap().hits(&cpu, memory);
    assert_eq!(
        hits.map(|hit| hit.hook).collect::<Vec<_>>(),
        [Hook::Function(0), Hook::Function(1)]
    );
}
