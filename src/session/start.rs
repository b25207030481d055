//! Starting a session. Options are checked, and sockets and files are opened, before the guest runs.

use super::trace_file::TraceFile;
use super::wait::Session;
use super::{Guest, NewGuest, SessionError, SessionOptions, User, header};
use crate::backend::attach::{self, AttachedVm};
use crate::backend::{BackendError, Hosts, Launch, Machine, Request, WarmGuest, read_vmlinux};
use crate::capture::{self, CaptureConfig};
use crate::control::{self, GdbListener, Listener};
use crate::guest::dump::DumpFile;
use crate::image::{Blob, Image};
use crate::probe::ProbePolicy;
use crate::symbolize::Symbolizer;
use crate::trace::{Header, HostKind};
use crate::util::LogError;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

type Result<T> = std::result::Result<T, SessionError>;

fn capture_config(options: &SessionOptions, guest: &Header) -> Result<Option<CaptureConfig>> {
    let Some(record) = &options.record else { return Ok(None) };
    let config = record.config(guest, options.ring.is_some(), options.user.tell)?;
    log::debug!("recording {:?} at {} Hz", config.events, config.sample_hz);
    Ok(Some(config))
}

/// Compiles the expressions of probes here, as the file is not where the guest runs.
fn plan_probes(
    config: &mut CaptureConfig,
    vmlinux: &Path,
) -> std::result::Result<(), BackendError> {
    let plans = capture::plans_from_vmlinux(config, &Blob::open(vmlinux)?);
    config.plans = plans.map_err(|cause| BackendError::Vmlinux { path: vmlinux.into(), cause })?;
    Ok(())
}

/// The guest of a warm start, if one was asked for. An error completes "starting cold, as ...".
fn restore(
    image: &Image,
    launch: &Launch,
    host: HostKind,
    hosts: &mut Hosts,
    user: User,
) -> std::result::Result<Option<WarmGuest>, String> {
    match &image.warm {
        None => Ok(None),
        Some(Err(reason)) => Err(reason.to_string()),
        Some(Ok(image)) => match hosts.restore(host, launch, image, user.interrupted) {
            Ok(guest) => Ok(Some(guest)),
            // The session then ends as any that is interrupted.
            Err(BackendError::Interrupted) => Ok(None),
            Err(error) => Err(format!("the warm start failed: {error}")),
        },
    }
}

/// What a session records with, made before the guest is touched.
#[derive(Default)]
struct Recording {
    config: Option<CaptureConfig>,
    symbolizer: Option<Symbolizer>,
    trace: Option<TraceFile>,
}

impl Recording {
    /// Adds the recording's own fields to `header`. `guest` is what it starts from, if known.
    fn prepare(
        config: Option<CaptureConfig>,
        options: &SessionOptions,
        header: &mut Header,
        guest: Option<(&Image, &Launch)>,
    ) -> Result<Self> {
        let Some(mut config) = config else { return Ok(Self::default()) };
        if let Some(path) = guest.and_then(|(_, launch)| launch.settings.vmlinux.as_deref()) {
            plan_probes(&mut config, path)?;
        }
        *header = header::of_recording(std::mem::take(header), &config);
        header.joined_late = guest.is_none() || options.delay.is_some() || header.warm;
        config.lists_modules = header.warm;
        let create = |path| TraceFile::create(path, header, options.ring);
        Ok(Self {
            trace: options.output.as_deref().map(create).transpose()?,
            symbolizer: Some(Symbolizer::new(guest, &mut config)),
            config: Some(config),
        })
    }
}

impl<'hosts> Session<'hosts> {
    /// Returns once the guest runs. A new guest takes one of `hosts` for as long as the session lives.
    pub fn start(guest: Guest, options: SessionOptions, hosts: &'hosts mut Hosts) -> Result<Self> {
        if let Some(path) = &options.dump {
            DumpFile::check(path)
                .map_err(|cause| BackendError::Dump { path: path.clone(), cause })?;
        }
        match guest {
            Guest::New(guest) => Self::launch(*guest, options, hosts),
            Guest::Listening(name) => {
                let (machine, header) = control::connect(&name)?;
                Self::join(machine, header, options)
            }
            Guest::Attached { choice, vmlinux } => {
                Self::attach(&choice, vmlinux.as_deref(), options)
            }
        }
    }

    fn launch(guest: NewGuest, options: SessionOptions, hosts: &mut Hosts) -> Result<Self> {
        let NewGuest { image, mut launch, host, listen, gdb } = guest;
        let steps_programs = match &options.record {
            Some(record) => record.steps_programs(&launch.settings.os)?,
            None => false,
        };
        let (host, emulated_because) = hosts.choose(host, &launch, steps_programs)?;
        if let Some(reason) = &emulated_because {
            (options.user.tell)(&format!("using the emulated host, as {reason}"));
        }
        let mut header = header::of_guest(&image, &launch, host);
        // The address is only tried now: gdb gives up on a stub that is silent while its host boots.
        gdb.as_deref().map(GdbListener::bind).transpose()?;
        let config = capture_config(&options, &header)?;
        let warm = restore(&image, &launch, host, hosts, options.user);
        let (warm, cold_because) = match warm {
            Ok(guest) => (guest, None),
            Err(reason) => (None, Some(reason)),
        };
        if let Some(reason) = &cold_because {
            (options.user.tell)(&format!("starting cold, as {reason}"));
        }
        header.warm = warm.is_some();
        let listener = listen.map(|name| Listener::bind(&name, header.clone())).transpose()?;
        let mut recording =
            Recording::prepare(config, &options, &mut header, Some((&image, &launch)))?;

        launch.settings.capture = recording.config.take_if(|_| options.delay.is_none());
        launch.settings.wait_for_debugger = gdb.is_some();
        let timeout = launch.settings.timeout;
        let machine = match warm {
            Some(guest) => hosts.start_warm(guest, launch)?,
            None => hosts.start(host, launch)?,
        };
        let session = Self::new(machine, header, options, recording);
        Ok(Self { emulated_because, cold_because, timeout, listener, gdb, ..session })
    }

    fn attach(choice: &str, vmlinux: Option<&Path>, mut options: SessionOptions) -> Result<Self> {
        if let Some(record) = &mut options.record {
            record.fit_to_attached()?;
        }
        let layout = vmlinux.map(read_vmlinux).transpose()?;
        let open = || AttachedVm::open(choice, layout.clone()).map_err(BackendError::from);
        if let Some(delay) = options.delay.take() {
            // A wrong choice fails at once. Nothing is kept, as the guest may reboot meanwhile.
            open()?;
            if (options.user.interrupts_within)(delay) {
                return Err(SessionError::Interrupted);
            }
        }
        let vm = Arc::new(open()?);
        match vm.kernel() {
            Err(error) if vmlinux.is_some() => return Err(BackendError::from(error).into()),
            // The recording says what it cannot do without Linux.
            found => found.log_error("find the guest's kernel"),
        }
        let removes_leftover =
            options.record.as_ref().is_some_and(|it| it.probes == ProbePolicy::Patch);
        let leftover = attach::leftover_warning(&vm);
        if let Some(warning) = leftover.as_ref().filter(|_| !removes_leftover) {
            (options.user.tell)(warning);
        }
        let tell = options.user.tell;
        if options.dump.is_some() {
            tell("an attached guest's crash is not noticed, so only SIGUSR2 writes the --dump");
        }
        let session = Self::join(attach::start(vm.clone())?, header::of_attached(&vm), options)?;
        if leftover.is_some() && removes_leftover {
            tell("the guest still had the patch of an earlier run, which has now been removed");
        }
        Ok(Self { attached: Some(vm), ..session })
    }

    /// For a guest that runs already.
    fn join(machine: Machine, mut header: Header, options: SessionOptions) -> Result<Self> {
        let config = capture_config(&options, &header)?;
        // The guest may refuse, so the wait comes before the previous trace is set aside.
        if options.delay.is_some_and(options.user.interrupts_within) {
            return Err(SessionError::Interrupted);
        }
        let mut recording = Recording::prepare(config, &options, &mut header, None)?;
        if let Some(config) = recording.config.take() {
            machine.control.call(Request::StartCapture(Box::new(config)))?;
        }
        Ok(Self::new(machine, header, options, recording))
    }

    /// A configuration that is still in `recording` waits for the end of the delay.
    fn new(
        machine: Machine,
        header: Header,
        options: SessionOptions,
        recording: Recording,
    ) -> Self {
        Self {
            header,
            emulated_because: None,
            cold_because: None,
            machine,
            options,
            symbolizer: recording.symbolizer,
            trace: recording.trace,
            timeout: None,
            late_config: recording.config,
            listener: None,
            gdb: None,
            room_for_input: None,
            attached: None,
            hosts: PhantomData,
        }
    }
}
