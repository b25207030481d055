//! `guestscope inspect`: one question to a dump or to a running guest.

use crate::backend::attach::{self, AttachedVm};
use crate::backend::{Control, Record, read_vmlinux};
use crate::cli::messages::{say, say_longest_pause, usage_error, warn_all_ignored};
use crate::control;
use crate::guest::dump::{self, Core, DumpFile, DumpHeader};
use crate::guest::inspect::{self, Answer, Inspector, Question, Scope, parse_number, text};
use crate::guest::linux::{FindError, Layout};
use crate::image::Blob;
use crate::x86::PhysMemory;
use anyhow::{Context, Result, bail, ensure};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::{process::ExitCode, sync::Arc, time::Duration};

/// Look inside a running guest or a dump: registers, processes, stacks, memory
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope inspect regs --vm web
  guestscope inspect ps --core crash.core
  guestscope inspect dmesg --attach db
  guestscope inspect read main 64 --pid 71 --disassemble --vm web")]
pub struct Args {
    #[command(subcommand)]
    command: Command,

    /// An ELF or kdump-compressed dump, from guestscope, QEMU, virsh or makedumpfile
    #[arg(long, value_name = "FILE", global = true, conflicts_with = "vm")]
    core: Option<PathBuf>,

    /// A guest that was started with --listen NAME
    #[arg(long, value_name = "NAME", global = true)]
    vm: Option<String>,

    /// A guest that another VMM runs; `list` shows them
    #[arg(long, value_name = "PID|NAME", global = true, conflicts_with_all = ["core", "vm"])]
    attach: Option<String>,

    /// Inspect the process or thread with this id
    #[arg(long, value_name = "N", global = true, conflicts_with_all = ["cr3", "vcpu"])]
    pid: Option<u32>,

    /// Inspect the address space with this CR3
    #[arg(long, value_name = "VALUE", global = true, value_parser = number, conflicts_with = "vcpu")]
    cr3: Option<u64>,

    /// Inspect this vCPU, and the address space that it has loaded
    #[arg(long, value_name = "N", global = true)]
    vcpu: Option<usize>,

    /// The types of a Linux without BTF; with --core, also the symbols of another kernel
    #[arg(long, value_name = "FILE", global = true, conflicts_with = "vm")]
    vmlinux: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Each vCPU's registers, explained bit by bit; with --pid, also those of sleeping threads
    #[command(after_help = "Example:\n  guestscope inspect regs --vm web")]
    Regs,
    /// The processes, and any that are hidden from the kernel's task list
    #[command(after_help = "Example:\n  guestscope inspect ps --core crash.core --json")]
    Ps {
        /// Put each process under its parent; with --pid, show that process and its descendants
        #[arg(long)]
        tree: bool,
    },
    /// The environment with which each process, or --pid, started
    #[command(after_help = "Example:\n  guestscope inspect env --pid 71 --vm web")]
    Env,
    /// The open files of each process, or of --pid
    #[command(after_help = "Example:\n  guestscope inspect files --pid 71 --core crash.core")]
    Files,
    /// The TCP, UDP and Unix sockets with their owners, or the sockets of --pid
    #[command(after_help = "Example:\n  guestscope inspect sockets --attach db")]
    Sockets,
    /// The ids, capabilities and namespaces of each process, or of --pid
    #[command(after_help = "Example:\n  guestscope inspect creds --pid 71 --vm web")]
    Creds,
    /// The loaded kernel modules
    #[command(after_help = "Example:\n  guestscope inspect modules --vm web")]
    Modules,
    /// The kernel's log
    #[command(after_help = "Example:\n  guestscope inspect dmesg --core crash.core")]
    Dmesg,
    /// The call chain of each vCPU, or of each thread of --pid
    #[command(after_help = "Example:\n  guestscope inspect bt --pid 1 --vm web")]
    Bt,
    /// The mappings of --pid, or else the ranges that the page tables map
    #[command(after_help = "Example:\n  guestscope inspect maps --cr3 0x1a2b000 --vm web")]
    Maps {
        /// List the page tables' ranges for --pid too
        #[arg(long)]
        pages: bool,
    },
    /// Each level of the page walk for an address
    #[command(after_help = "Example:\n  guestscope inspect translate init_task --vm web")]
    Translate {
        /// A number, a symbol or a register, with an optional +OFFSET
        address: String,
    },
    /// Memory, as hex, raw bytes or instructions
    #[command(after_help = "Example:\n  guestscope inspect read linux_banner 128 --vm web")]
    Read {
        /// A number, a symbol or a register, with an optional +OFFSET
        address: String,
        /// In bytes, or with K or M
        #[arg(default_value = "64", value_parser = length)]
        length: u64,
        /// Write the bytes as they are
        #[arg(long, conflicts_with_all = ["disassemble", "json"])]
        raw: bool,
        /// Disassemble the bytes
        #[arg(short, long)]
        disassemble: bool,
        /// Go on past pages that are absent, and mark them; --raw writes zeros for them
        #[arg(long)]
        skip_absent: bool,
    },
    /// A value in the kernel, shown by its type
    #[command(after_help = "Example:\n  guestscope inspect print 'task(1)->mm->pgd' --vm web")]
    Print {
        /// A C expression that starts at a variable, task(PID), $current or a register such as $rdi
        expression: String,
    },
    /// The layout of one of the kernel's types
    #[command(after_help = "Example:\n  guestscope inspect type task_struct --vm web")]
    Type {
        /// A structure, a union, an enumeration or a typedef
        #[arg(required = true, num_args = 1..=2)]
        name: Vec<String>,
    },
    /// Look for signs that the kernel has been tampered with, and exit with 1 if there is any
    #[command(after_help = "Example:\n  guestscope inspect check --attach db")]
    Check,
    /// The functions of the kernel and its modules that `record -e probe:` can probe
    #[command(after_help = "Example:\n  guestscope inspect symbols 'vfs_*' --vm web")]
    Symbols {
        /// A name, in which * stands for any text and ? for one character
        #[arg(default_value = "*")]
        pattern: String,
    },
    /// Save memory, registers and any trace so far as an ELF core; with --pid, that process, for gdb
    #[command(after_help = "Example:\n  guestscope inspect dump web.core --vm web")]
    Dump { file: PathBuf },
}

fn number(text: &str) -> Result<u64> {
    parse_number(text.trim()).context("give a number, such as 0x1a2b000")
}

fn length(text: &str) -> Result<u64> {
    let text = text.trim().to_ascii_uppercase();
    let shift = text.chars().last().and_then(|unit| "KMG".find(unit)).map_or(0, |at| 10 * (at + 1));
    let digits = &text[..text.len() - usize::from(shift > 0)];
    let bytes = parse_number(digits).and_then(|number| number.checked_mul(1 << shift));
    bytes.context("give a number of bytes, such as 256, 0x100 or 4K")
}

impl Args {
    fn scope(&self) -> Scope {
        let chosen = self.pid.map(Scope::Pid).or(self.cr3.map(Scope::Cr3));
        chosen.or(self.vcpu.map(Scope::Vcpu)).unwrap_or_default()
    }

    fn warn_of_ignored_flags(&self) {
        let is_dump = matches!(self.command, Command::Dump { .. });
        let is_about_the_kernel = matches!(
            self.command,
            Command::Modules
                | Command::Dmesg
                | Command::Symbols { .. }
                | Command::Type { .. }
                | Command::Check
        );
        let flags = [
            ("--pid", self.pid.is_some() && is_about_the_kernel),
            ("--cr3", self.cr3.is_some() && (is_about_the_kernel || is_dump)),
            ("--vcpu", self.vcpu.is_some() && (is_about_the_kernel || is_dump)),
            ("--json", self.json && is_dump),
        ];
        warn_all_ignored(&flags, "by this question");
    }

    /// The question, or else the file to dump to.
    fn question(&self) -> Result<Question, &Path> {
        Ok(match &self.command {
            Command::Regs => Question::Registers,
            Command::Ps { tree: false } => Question::Processes,
            Command::Ps { tree: true } => Question::ProcessTree,
            Command::Env => Question::Environment,
            Command::Files => Question::Files,
            Command::Sockets => Question::Sockets,
            Command::Creds => Question::Credentials,
            Command::Modules => Question::Modules,
            Command::Dmesg => Question::Log,
            Command::Bt => Question::Backtrace,
            Command::Maps { pages: false } => Question::Maps,
            Command::Maps { pages: true } => Question::PageRanges,
            Command::Translate { address } => Question::Translate { address: address.clone() },
            &Command::Read { ref address, length, disassemble, skip_absent, .. } => {
                Question::Read { address: address.clone(), length, disassemble, skip_absent }
            }
            Command::Print { expression } => Question::Print { expression: expression.clone() },
            Command::Type { name } => Question::Type { name: name.join(" ") },
            Command::Check => Question::Check,
            Command::Symbols { pattern } => Question::Functions { pattern: pattern.clone() },
            Command::Dump { file } => return Err(file),
        })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    if matches!(args.command, Command::Read { raw: true, .. }) && io::stdout().is_terminal() {
        usage_error("--raw would send guest bytes to the terminal; redirect it".into());
    }
    for input in args.core.iter().chain(&args.vmlinux) {
        crate::util::overwrite::note_input(input);
    }
    if let Command::Dump { file, .. } = &args.command {
        crate::cli::outputs::claim("dump", file, crate::util::FileKind::Dump)?;
    }
    args.warn_of_ignored_flags();
    let answer = match (&args.core, &args.vm, &args.attach) {
        (Some(path), ..) => ask_core(&args, path)?.map(|answer| (answer, None)),
        (_, Some(name), _) => {
            let (guest, _) = control::connect(name)?;
            ask_guest(&args, &guest.control, || guest.control.remote_record())?
        }
        (.., Some(choice)) => ask_attached(&args, choice)?,
        _ => usage_error("name a guest with --vm NAME or --core FILE, or --attach PID|NAME".into()),
    };
    let Some((answer, paused)) = answer else { return Ok(ExitCode::SUCCESS) };
    let mut out = BufWriter::new(io::stdout().lock());
    match (&answer, &args.command) {
        (Answer::Bytes(read), Command::Read { raw: true, .. }) => out.write_all(&read.bytes.0)?,
        _ if args.json => writeln!(out, "{}", answer.to_json(paused))?,
        _ => text::write(&mut out, &answer)?,
    }
    out.flush()?;
    for warning in text::warnings(&answer) {
        writeln!(io::stderr(), "guestscope: {warning}")?;
    }
    let incomplete = match &answer {
        Answer::Bytes(read) => read.failure.is_some(),
        Answer::Translation(walk) => walk.failure.is_some(),
        Answer::Environments(list) => !list.warnings.is_empty(),
        Answer::Files(list) => !list.warnings.is_empty(),
        Answer::Sockets(list) => !list.warnings.is_empty(),
        Answer::Credentials(list) => !list.warnings.is_empty(),
        Answer::Check(checks) => !checks.findings.is_empty(),
        _ => false,
    };
    Ok(if incomplete { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The answer, and how long the guest was paused for it. A dump has none.
type Answered = Option<(Answer, Option<Duration>)>;

fn ask_guest(
    args: &Args,
    guest: &Control,
    record: impl FnOnce() -> Option<Record>,
) -> Result<Answered> {
    Ok(match args.question() {
        Ok(question) => {
            let (answer, paused) = guest.ask(question, args.scope())?;
            Some((answer, Some(paused)))
        }
        Err(path) => {
            match args.pid {
                Some(id) => guest.dump_process(path, id)?.into_iter().for_each(say),
                None => guest.dump(path, record)?,
            }
            None
        }
    })
}

fn ask_attached(args: &Args, choice: &str) -> Result<Answered> {
    let layout = args.vmlinux.as_deref().map(read_vmlinux).transpose()?;
    let mut vm = AttachedVm::open(choice, layout)?;
    vm.vmlinux_file = args.vmlinux.as_deref().map(Blob::open).transpose()?;
    let vm = Arc::new(vm);
    let answer = ask_guest(args, &attach::start(vm.clone())?.control, || None);
    if let Some(warning) = attach::leftover_warning(&vm) {
        say(warning);
    }
    if answer.is_ok() && vm.is_paused_by_vmm() {
        say("the VMM has paused this guest, so its memory was read, but no registers");
    }
    say_longest_pause(Some(vm.longest_pause()));
    answer
}

fn ask_core(args: &Args, path: &Path) -> Result<Option<Answer>> {
    let core = Core::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    if let Some(partial) = core.partial() {
        say(partial);
    }
    let answer = ask_open_core(args, &core);
    // A walk may pass over what it cannot read, so the answer cannot be trusted.
    match core.first_damaged() {
        Some(page) => bail!("{} is damaged: the page at {page} cannot be unpacked", path.display()),
        None => answer,
    }
}

fn ask_open_core(args: &Args, core: &Core) -> Result<Option<Answer>> {
    let elf = args.vmlinux.as_deref().map(Blob::open).transpose()?;
    if let (Some(path), Some(elf)) = (&args.vmlinux, &elf) {
        let name = path.display();
        ensure!(
            elf.starts_with(b"\x7fELF"),
            "cannot use {name} as --vmlinux: it is not an ELF file"
        );
    }
    let layout = elf.as_deref().map(Layout::from_vmlinux).transpose();
    let mut kernel = inspect::find_kernel(core, layout.as_ref().ok().and_then(Option::as_ref));
    match (&kernel, layout, &args.vmlinux) {
        (Err(error @ FindError::WrongVmlinux { .. }), ..) => return Err(error.clone().into()),
        (Err(FindError::NoKernel | FindError::NoKallsyms), ..) if core.partial().is_some() => {
            kernel = Err(FindError::NotInDump);
        }
        (Ok(_) | Err(FindError::MissingSymbol(_)), Err(error), Some(path)) => {
            return Err(error).with_context(|| format!("cannot use {}", path.display()));
        }
        _ => {}
    }
    let question = match args.question() {
        Ok(question) => question,
        Err(output) if let Some(id) = args.pid => {
            write_process_core(&Inspector::new(core, kernel.as_ref()), id, output)?;
            return Ok(None);
        }
        Err(copy) => {
            let mut header = DumpHeader::of(core, kernel.as_ref().ok());
            header.has_efer = core.has_efer();
            header.lstar = core.lstar().to_vec();
            copy_core(core, header, copy)
                .with_context(|| format!("cannot write {}", copy.display()))?;
            return Ok(None);
        }
    };
    let inspector = Inspector::new(core, kernel.as_ref());
    let inspector = Inspector { elf: elf.as_deref(), has_efer: core.has_efer(), ..inspector };
    let inspector = Inspector { lstar: core.lstar(), ..inspector };
    let absent_before = core.absent_reads();
    let answer = crate::capture::inspect(&inspector, &question, args.scope())?;
    if core.absent_reads() > absent_before {
        say("this answer needed pages that the dump lacks, so it may be incomplete");
    }
    Ok(Some(answer))
}

fn write_process_core(inspector: &Inspector, id: u32, output: &Path) -> Result<()> {
    let name = output.display();
    let core = inspector.process_core(id)?;
    let fetch = |ranges: Vec<_>| Ok(dump::read_batch(inspector.target, &ranges)?);
    core.write(output, anyhow::Error::from, fetch)
        .with_context(|| format!("cannot write {name}"))?;
    core.warnings.into_iter().for_each(say);
    Ok(())
}

/// The copy is sparse and has VMCOREINFO, whatever the original lacks.
fn copy_core(core: &Core, header: DumpHeader, path: &Path) -> Result<()> {
    ensure!(core.partial().is_none(), "a copy of a partial dump would pass for a whole one");
    let mut file = DumpFile::create(path, header)?;
    dump::each_used_run(core, &core.ram(), |at, bytes| anyhow::Ok(file.store(at, bytes)?))?;
    Ok(file.finish(core.record_bytes().as_mut().map(|record| record as &mut dyn io::Read))?)
}
