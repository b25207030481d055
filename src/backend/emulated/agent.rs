//! What this binary does inside the emulated host: it starts each guest that it is sent.

use crate::backend::kvm::{KvmHost, ReadyGuest, WaitLimit};
use crate::backend::wire::Frame;
use crate::backend::{BackendError, Launch, Reply, remote};
use crate::image::Blob;
use crate::util::LogError;
use rustix::time::{ClockId, Timespec, clock_settime};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

/// The executable may be any program that links this crate, so the agent starts before `main`.
// SAFETY: the C library calls each pointer of this section once, as a C function.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = run_as_agent;

extern "C" fn run_as_agent() {
    if std::process::id() == 1 && std::env::var_os("GUESTSCOPE_IS_EMULATED_HOST").is_some() {
        // The outer kernel's console is what the user's side shows of a failure.
        if let Err(error) = serve() {
            eprintln!("guestscope: {error}");
        }
        std::process::exit(1);
    }
}

/// Serves on standard input, which is the port. It returns only with an error, as when the port closes.
fn serve() -> io::Result<()> {
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = input.try_clone()?;
    let kvm = match KvmHost::open() {
        Ok(host) => host,
        Err(error) => return Frame::Reply(Reply::Failed(error.to_string())).write(&mut output),
    };
    let _idle_vm = kvm.idle_vm()?;
    Frame::Idle.write(&mut output)?;
    // The guest of a warm start. This machine is saved while it holds one.
    let mut ready: Option<ReadyGuest> = None;
    loop {
        let (settings, kernel, initrd, now) = match Frame::read(&mut input)? {
            Frame::Launch(settings, kernel, initrd, now) => (settings, kernel, initrd, now),
            Frame::HandOver { seed, length, limit, now } => {
                set_clock(now)?;
                let files = receive(&mut input, length)?;
                let guest = ready.take().ok_or(BackendError::Ended);
                let guest = guest.and_then(|guest| guest.hand_over(seed, files, wait_limit(limit)));
                ready = report_ready(guest, &mut output)?;
                continue;
            }
            _ => continue,
        };
        set_clock(now)?;
        let kernel = receive(&mut input, kernel)?;
        let initrd = initrd.map(|length| receive(&mut input, length)).transpose()?;
        let modules = settings.modules.iter().map(|(length, _)| receive(&mut input, *length));
        let modules = modules.collect::<Result<_, _>>()?;
        let launch = Launch { settings: *settings, kernel, initrd, modules };
        if let Some(limit) = launch.settings.boot_for_warm_start {
            let guest = kvm.boot(&launch, wait_limit(limit));
            drop(launch);
            ready = report_ready(guest, &mut output)?;
            continue;
        }
        let started = match ready.take() {
            Some(guest) => kvm.start_ready(guest, launch),
            None => kvm.start(launch),
        };
        match started {
            Ok(machine) => {
                Frame::Reply(Reply::Done).write(&mut output)?;
                remote::serve(machine, &mut input, &mut output)?;
            }
            Err(error) => Frame::Reply(Reply::Failed(error.to_string())).write(&mut output)?,
        }
    }
}

/// The user's side sees to interrupts.
fn wait_limit(time: Duration) -> WaitLimit {
    WaitLimit { time, interrupted: || false }
}

fn report_ready(
    guest: Result<ReadyGuest, BackendError>,
    output: &mut File,
) -> io::Result<Option<ReadyGuest>> {
    let reply = match &guest {
        Ok(_) => Reply::Done,
        Err(error) => Reply::Failed(error.to_string()),
    };
    Frame::Reply(reply).write(output)?;
    Ok(guest.ok())
}

/// This machine's clock stood still while its state was saved, and guests take their date from it.
fn set_clock(now: SystemTime) -> io::Result<()> {
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let now = Timespec { tv_sec: now.as_secs() as i64, tv_nsec: now.subsec_nanos().into() };
    Ok(clock_settime(ClockId::Realtime, now)?)
}

fn receive(input: &mut File, length: u64) -> io::Result<Blob> {
    let mut bytes = memmap2::MmapMut::map_anon(length as usize)?;
    // Page faults are slow here; without huge pages it merely takes longer.
    bytes.advise(memmap2::Advice::HugePage).log_error("use huge pages");
    input.read_exact(&mut bytes)?;
    Ok(Blob::new(bytes))
}
