//! What a back end reports of a stop, and the events that mean the same under every OS.

use super::{Context, EventClass, GuestOs, function_hits};
use crate::probe::{Hit, Hook};
use crate::target::VcpuAccess;
use crate::trace::{Changed, Crash, CrashKind, GuestText, Kind, RegisterChange, Source};
use crate::x86::bits::{MSR_EFER, MSR_LSTAR};
use crate::x86::{Reg, RegValues, VirtAddr};

/// The recording begins on this vCPU: later changes are from the registers as they are now.
pub fn on_start(cx: &mut Context<'_>, is_running: bool) {
    cx.state.root = cx.root;
    if is_running {
        cx.state.registers.compare(&cx.cpu, false);
    }
}

/// Records the changes of CR0, CR3, CR4 and EFER that no probe has seen.
pub fn compare_registers(cx: &mut Context<'_>, at_probe: bool) {
    if cx.state.wants_cr && !cx.cpu.is_at_reset() {
        for change in cx.state.registers.compare(&cx.cpu, at_probe) {
            cx.emit(Source::Sample, Kind::Register(change.into()));
        }
    }
    if !cx.state.wants_cr3 {
        cx.state.root = cx.root;
    } else if !cx.probes.serves(Hook::Cr3) && !cx.probes.serves(Hook::FirstProgram) {
        cx.load_root(Source::Sample, cx.root);
    }
}

pub fn on_hit(cx: &mut Context<'_>, os: &mut dyn GuestOs, vcpu: &dyn VcpuAccess, hit: &Hit) {
    if let (Hook::Exit, Some(task)) = (hit.hook, cx.task()) {
        cx.calls.on_exit(task);
    }
    match hit.hook {
        Hook::Cr0 | Hook::Cr4 => {
            let reg = if hit.hook == Hook::Cr0 { Reg::Cr0 } else { Reg::Cr4 };
            let Some(new) = hit.word(0) else { return };
            let Some(mut change) = cx.state.registers.announce(&cx.cpu, reg, new) else { return };
            let caller = hit.word(1).unwrap_or(cx.cpu.rip);
            change.by = Some(os.frame(cx, caller, caller.wrapping_sub(1), false));
            cx.emit(Source::Probe, Kind::Register(change.into()));
        }
        Hook::Function(index) if cx.is_selected() && !cx.config.is_step(index) => {
            function_hits::on_entry(cx, os, vcpu, index, hit)
        }
        Hook::Function(_) => {}
        Hook::Return => function_hits::on_return(cx, os, vcpu),
        _ => _ = os.on_hit(cx, hit),
    }
}

pub fn on_msr_write(cx: &mut Context<'_>, os: &mut dyn GuestOs, msr: u32, old: u64, new: u64) {
    if msr == MSR_LSTAR && new != 0 {
        os.on_lstar_write(cx, VirtAddr(new));
    }
    cx.state.registers.efer_is_stale |= msr == MSR_EFER;
    if cx.config.wants(EventClass::Msr) {
        if msr == MSR_EFER {
            cx.state.registers.efer_written(new);
        }
        let ip = cx.cpu.ip().0;
        let by = Some(os.frame(cx, ip, ip, false));
        let change = RegisterChange { register: Changed::Msr(msr), old, new, by };
        cx.emit(Source::Vmm, Kind::Register(change.into()));
    }
}

/// A crash that was read off the console. One that a probe sees is left to the probe.
pub fn on_console_crash(cx: &mut Context<'_>, kind: CrashKind, message: GuestText) {
    let from_warn =
        message.as_bytes().starts_with(b"WARNING: ") && message.to_unicode().contains("CPU");
    match kind {
        CrashKind::Panic if cx.panic.is_some() || cx.probes.serves(Hook::Panic) => {}
        CrashKind::Warning if from_warn && cx.probes.serves(Hook::Warning) => {}
        CrashKind::Oops if cx.probes.serves(Hook::Oops) => cx.state.oops = Some(message),
        _ => {
            let crash = Crash { kind, message, regs: RegValues::default(), stack: Vec::new() };
            cx.emit(Source::Vmm, Kind::Crash(crash.into()));
        }
    }
}
