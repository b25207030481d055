//! One run of one manifest, on a host that is kept for the next.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::evidence::{CapturedOutput, Evidence};
use super::{Options, Test, Verdict, artifacts, check};
use crate::backend::{BackendError, ExitReason, Hosts, Launch, Overrides, Query, QueryReply};
use crate::capture::EventClass;
use crate::image::{self, Image, Manifest};
use crate::session::{Guest, Observer, RecordOptions, Session, SessionError, SessionOptions};
use crate::trace::{Event, GuestText};
use crate::util::{ScratchFolder, say};
use crate::vmm::devices::Stream;

/// For a manifest that has no `timeout`.
const LINUX_TIMEOUT: Duration = Duration::from_secs(300);
const OTHER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Worker<'a> {
    pub options: &'a Options,
    pub hosts: Hosts,
    pub emulated_because: Option<String>,
}

impl Observer for Evidence {
    fn output(&mut self, stream: Stream, bytes: &[u8]) -> std::io::Result<()> {
        let printed: &mut CapturedOutput = match stream {
            Stream::Console => &mut self.console,
            Stream::Stdout => &mut self.stdout,
            Stream::Stderr => &mut self.stderr,
            Stream::Files => return Ok(()),
        };
        printed.push(bytes);
        Ok(())
    }

    fn events(&mut self, events: &[Event]) {
        for event in events {
            self.feed(event);
        }
    }
}

fn interrupted() -> (Verdict, String) {
    (Verdict::Ignored, "interrupted".into())
}

impl Worker<'_> {
    /// The verdict, and for the first run of the test that does not pass, the details.
    pub fn run(&mut self, test: &Test) -> (Verdict, String) {
        if (self.options.interrupted)() {
            return interrupted();
        }
        if test.given_up.load(Ordering::Relaxed) {
            return (Verdict::Error, String::new());
        }
        self.try_run(test).unwrap_or_else(|error| {
            test.given_up.store(true, Ordering::Relaxed);
            (Verdict::Error, artifacts::escape_controls(&error.to_string()))
        })
    }

    fn try_run(&mut self, test: &Test) -> Result<(Verdict, String), SessionError> {
        let options = self.options;
        let manifest = Manifest::load(&test.manifest)?;
        check::validate(&manifest)?;
        let request = image::Request {
            kernel: options.kernel.clone(),
            warm: options.warm,
            ..Default::default()
        };
        let image = image::resolve_manifest(&manifest, &request)?;
        let mut launch = launch(&image, options)?;
        let is_linux = launch.settings.is_linux;
        if is_linux && manifest.is_freestanding() && options.kernel.is_some() {
            let reason = "--kernel is a Linux kernel, and this test is for a freestanding one";
            return Ok((Verdict::Ignored, reason.into()));
        }
        launch.settings.timeout.get_or_insert(if is_linux { LINUX_TIMEOUT } else { OTHER_TIMEOUT });
        let mut record = RecordOptions::default();
        if check::needs_syscalls(&manifest.expect) {
            record.events.push(EventClass::Syscall.name().into());
        }
        let scratch = ScratchFolder::new_in(&std::env::temp_dir())
            .map_err(BackendError::io("make a temporary folder"))?;
        let trace_path = scratch.path().join(artifacts::TRACE);
        let mut recording = SessionOptions::recording(record, &trace_path);
        recording.user.interrupted = options.interrupted;
        let initrd = image.initrd_file.clone().filter(|_| is_linux);
        let guest = Guest::new(image, launch, options.host);
        let mut session = Session::start(guest, recording, &mut self.hosts)?;
        self.emulated_because = session.emulated_because.take();
        if let Some(reason) = &session.cold_because
            && !test.said_cold.swap(true, Ordering::Relaxed)
        {
            let name = GuestText::from(&test.manifest.display().to_string());
            say(format_args!("{name} starts cold, as {reason}"));
        }
        session.end_input();
        let mut evidence = Evidence::new(&session.header);
        let reason = session.wait(&mut evidence)?;
        if reason == ExitReason::Stopped {
            return Ok(interrupted());
        }

        // With the changes on the way, the last values tell what a register has ever been.
        if let QueryReply::Registers(cpus) = session.control().query(Query::Registers)? {
            for cpu in &cpus {
                evidence.saw_registers(|reg| cpu.get(reg));
            }
        }
        let failures = check::check(&manifest, &evidence, &reason);
        if failures.is_empty() {
            return Ok((Verdict::Passed, String::new()));
        }
        let inconclusive = failures.iter().all(|failure| failure.inconclusive);
        let verdict = if inconclusive { Verdict::Error } else { Verdict::Failed };
        if test.has_failed.swap(true, Ordering::Relaxed) {
            return Ok((verdict, String::new()));
        }
        let panicked = matches!(reason, ExitReason::Panic(_));
        let initrd_problem = initrd.filter(|_| panicked).and_then(|initrd| initrd.problem());
        let run = artifacts::FailedRun {
            test,
            options,
            evidence: &evidence,
            trace: &trace_path,
            initrd_problem,
        };
        Ok((verdict, run.keep_and_describe(&failures, session.control())))
    }
}

fn launch(image: &Image, options: &Options) -> Result<Launch, BackendError> {
    let overrides = Overrides {
        kernel_name: options.kernel.clone(),
        timeout: options.timeout,
        outer_kernel: options.outer_kernel.clone(),
        ..Default::default()
    };
    let plain = Launch::new(image, &overrides)?;
    match options.vmlinux.clone().filter(|_| plain.settings.is_linux) {
        None => Ok(plain),
        vmlinux => Launch::new(image, &Overrides { vmlinux, ..overrides }),
    }
}
