//! The flags that say what a sample holds and what makes one: registers, call chains, perf
//! events and stepping.

use crate::capture::{self, CallGraph};
use crate::session::RecordOptions;
use crate::vmm::RegisterReader;
use crate::x86::RegMask;
use crate::x86::register_set::{self, GROUPS, RegList};
use std::io::{self, Write};
use std::path::PathBuf;

const STACK_COPY: u32 = 16 << 10;
const MAX_STACK_COPY: u64 = 1 << 20;

#[derive(Debug, Clone, Copy)]
enum Registers {
    /// `?`
    Help,
    List(RegList),
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Samples")]
pub struct SamplingArgs {
    /// Take a sample every N perf events (nanoseconds for the timer and cpu-clock), instead of -F
    #[arg(short = 'c', long, value_name = "N", conflicts_with = "frequency", value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    count: Option<u64>,
    /// The registers of each sample, step and probe hit, by name or group; '?' lists them
    /// [default: rip,rsp,rflags,cr0,cr2,cr3,cr4,efer]
    #[arg(short = 'I', long, value_name = "LIST", value_parser = registers, num_args = 0..=1, default_missing_value = "general,flags,cs,ss")]
    intr_regs: Option<Registers>,
    /// The user-mode registers to record, even for a sample in the kernel; '?' lists them
    #[arg(long, value_name = "LIST", value_parser = user_registers, num_args = 0..=1, default_missing_value = "general,flags,cs,ss")]
    user_regs: Option<Registers>,
    /// Record call chains, as with --call-graph fp
    #[arg(short = 'g')]
    chains: bool,
    /// Record call chains, unwinding programs by frame pointer, or by DWARF from SIZE bytes of stack [SIZE: 16K]
    #[arg(long, value_name = "fp|dwarf[,SIZE]", value_parser = call_graph)]
    call_graph: Option<CallGraph>,
    /// A folder with copies of the guest's programs, or with their debug files
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// With -e step, stop stepping after N records [default: 100000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    step_count: Option<u64>,
    /// With -e step, make one record for each basic block, not for each instruction
    #[arg(long)]
    step_blocks: bool,
}

fn registers(text: &str) -> Result<Registers, String> {
    match text.trim() {
        "?" => Ok(Registers::Help),
        list => list.parse().map(Registers::List).map_err(|error| format!("{error}")),
    }
}

fn user_registers(text: &str) -> Result<Registers, String> {
    let Registers::List(list) = registers(text)? else { return Ok(Registers::Help) };
    let all = list.all & capture::user_registers();
    let refused = if all.is_empty() { list.all } else { list.named - all };
    if refused.is_empty() {
        return Ok(Registers::List(RegList { all, ..list }));
    }
    let names = register_set::names(refused);
    Err(format!("the kernel does not save {names} with a task's user state; use --intr-regs"))
}

fn call_graph(text: &str) -> Result<CallGraph, String> {
    let text = text.trim().to_ascii_lowercase();
    match text.split_once(',').map_or((&*text, None), |(mode, size)| (mode, Some(size.trim()))) {
        ("fp", None) => Ok(CallGraph::FramePointer),
        ("dwarf", None) => Ok(CallGraph::Dwarf(STACK_COPY)),
        // perf takes a bare number of bytes.
        ("dwarf", Some(size)) => match size.parse().or_else(|_| crate::image::parse_size(size)) {
            Ok(size @ 64..=MAX_STACK_COPY) => Ok(CallGraph::Dwarf(size as u32)),
            _ => Err("give a stack size from 64 to 1M, as in dwarf,64K".into()),
        },
        ("lbr", _) => Err("LBR call graphs are not available for a guest; use fp or dwarf".into()),
        _ => Err("choose fp, dwarf or dwarf,SIZE".into()),
    }
}

impl SamplingArgs {
    /// Answers a `?`, and says whether there was one.
    pub fn list_registers(&self) -> io::Result<bool> {
        let (title, offered) = match (self.intr_regs, self.user_regs) {
            (Some(Registers::Help), _) => match RegisterReader::offered() {
                Ok(offered) => ("Registers that this host offers", offered),
                Err(_) => (
                    "Registers that the emulated host offers, as /dev/kvm cannot be used",
                    RegisterReader::emulated(),
                ),
            },
            (_, Some(Registers::Help)) => {
                ("Registers of a task's user state", capture::user_registers())
            }
            _ => return Ok(false),
        };
        let mut out = io::stdout().lock();
        writeln!(out, "{title}, by group:")?;
        for group in GROUPS.iter() {
            let members = group.members() & offered;
            if !members.is_empty() {
                writeln!(out, "  {:<9} {}", group.name, register_set::names(members))?;
            }
        }
        writeln!(
            out,
            "Give names or groups separated by commas, or `all`. perf's names (AX, IP, FLAGS) work too."
        )?;
        Ok(true)
    }

    /// Completes `options`, whose events are settled.
    pub fn add_to(self, options: RecordOptions) -> RecordOptions {
        let list = |registers| match registers {
            Some(Registers::List(list)) => Some(list),
            _ => None,
        };
        RecordOptions {
            period: self.count,
            intr_regs: list(self.intr_regs),
            user_regs: list(self.user_regs).map_or(RegMask::default(), |list| list.all),
            call_graph: self.call_graph.or(self.chains.then_some(CallGraph::FramePointer)),
            symfs: self.symfs,
            step_count: self.step_count,
            step_blocks: self.step_blocks,
            ..options
        }
    }
}
