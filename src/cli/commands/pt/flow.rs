//! `guestscope pt flow`.

use super::{
    code::{CodeArgument, Files, open_dump},
    recording::{self, OpenedFile, Recording},
};
use crate::{
    analysis::pt::{Pages, Replay, timing},
    cli::args::text_with_path,
    pt::{
        cursor::Losses,
        flow::Totals,
        follow::{Follower, count_instructions},
        input::Origin,
        parallel::Split,
    },
    trace::{Kind, Reader},
    view::{
        pt::{Label, Lines, Listing, Printer, Tree, print_pieces},
        units::count,
    },
};
use anyhow::ensure;
use clap::builder::TypedValueParser;
use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
};

/// List the instructions that ran, or the calls
#[derive(clap::Args)]
#[command(after_help = "Examples:
  guestscope pt flow guestscope.data --calls
  guestscope pt flow perf.data --core guest.core
  guestscope pt flow trace.pt --code ./server --code libc.so.6@0x7f3a12000000 --count")]
pub struct Args {
    #[command(flatten)]
    recording: recording::Args,

    /// An ELF file, loaded at ADDRESS if that is given, or raw code at ADDRESS. Append `,cr3=VALUE`
    /// to use it for one address space only
    #[arg(long, value_name = "FILE[@ADDRESS]", value_parser = text_with_path().try_map(|text| CodeArgument::parse(&text)))]
    code: Vec<CodeArgument>,

    /// Take the code and the names from this dump of the guest, and skip the host's instructions
    #[arg(long, value_name = "DUMP")]
    core: Option<PathBuf>,

    /// Only count the instructions and the errors
    #[arg(long, conflicts_with = "calls")]
    count: bool,

    /// Show a call tree: time, duration, instructions and function
    #[arg(long)]
    calls: bool,
}

/// Stdout, for a sink, which cannot fail: the first error waits here.
#[derive(Default)]
struct Out(RefCell<Option<io::Error>>);

impl Out {
    fn lines(&self) -> Lines<'_> {
        Lines::new(|text| {
            let error = &mut *self.0.borrow_mut();
            *error = error.take().or_else(|| io::stdout().write_all(&text).err());
        })
    }

    fn check(&self) -> io::Result<()> {
        self.0.take().map_or(Ok(()), Err)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (losses, breaks) = match args.recording.open()? {
        OpenedFile::Packets(recording) => (args.decode_packets(&recording)?, recording.breaks()),
        // The user's code takes the place of what the trace has saved.
        OpenedFile::Trace(reader) if !args.code.is_empty() || args.core.is_some() => {
            let recording = args.recording.unpack(*reader)?;
            (args.decode_packets(&recording)?, recording.breaks())
        }
        OpenedFile::Trace(reader) => args.decode_trace(*reader)?,
    };
    super::losses::warn(&losses, breaks);
    Ok(())
}

impl Args {
    fn decode_packets(&self, recording: &Recording) -> anyhow::Result<Losses> {
        let (input, split, json) = (&recording.input, self.recording.split(), self.recording.json);
        ensure!(
            !self.code.is_empty() || self.core.is_some(),
            "{} has packets but no code; name it with --code FILE[@ADDRESS] or --core DUMP",
            self.recording.file.display()
        );
        let contents =
            self.code.iter().map(CodeArgument::read).collect::<anyhow::Result<Vec<_>>>()?;
        let mut files = Files::load(&self.code, &contents)?;
        files.dump = self.core.as_ref().map(|path| open_dump(path, input, split)).transpose()?;
        let label = |stream: usize| Label::of(&input.streams[stream], recording.source);
        if self.count {
            self.recording.ignore_timing("with --count");
            return self.print_totals(count_instructions(input, &files, split)?);
        }
        if !self.calls {
            return Ok(print_pieces(input, split, |piece, lines| {
                let listing = Listing::new(&files, lines, label(piece.stream), json);
                let mut follower = Follower::new(&files, listing);
                follower.decode(input, piece)?;
                Ok(follower.sink().end())
            })?);
        }
        // A call stack runs through the whole of a stream, so this takes one thread.
        if self.core.is_none() {
            self.recording.ignore_threads("with --calls");
        }
        let (out, mut losses) = (Out::default(), Losses::default());
        for stream in 0..input.streams.len() {
            let mut follower =
                Follower::new(&files, Tree::new(&files, out.lines(), label(stream), json));
            for piece in input.pieces_of(stream, Split::new(1).piece_bytes) {
                follower.decode(input, &piece)?;
                out.check()?;
            }
            losses.merge(follower.sink().end());
        }
        out.check()?;
        Ok(losses)
    }

    /// Returns the losses, and the number of places where data is missing.
    fn decode_trace(&self, reader: Reader) -> anyhow::Result<(Losses, u64)> {
        let when = "for a guestscope trace without --code or --core";
        self.recording.ignore_timing(when);
        self.recording.ignore_threads(when);
        let (saved, out, json) = (&Pages::default(), &Out::default(), self.recording.json);
        let tree = |label| Tree::new(saved, out.lines(), label, json);
        let listing = |label| Listing::new(saved, out.lines(), label, json);
        if self.count {
            let mut totals = Totals::default();
            let each = |part: &mut Totals| totals.merge(*part);
            let (_, breaks) = self.replay(reader, saved, out, |_| Totals::default(), each)?;
            Ok((self.print_totals(totals)?, breaks))
        } else if self.calls {
            self.replay(reader, saved, out, tree, |_| ())
        } else {
            self.replay(reader, saved, out, listing, |_| ())
        }
    }

    /// Decodes the records in their order, since the code at an address can change between them.
    fn replay<P: Printer>(
        &self,
        mut reader: Reader,
        saved: &Pages,
        out: &Out,
        printer: impl Fn(Label) -> P,
        mut at_end: impl FnMut(&mut P),
    ) -> anyhow::Result<(Losses, u64)> {
        let (mut vcpus, mut last, mut breaks) = (BTreeMap::<u16, Replay<P>>::new(), 0, 0);
        let name = self.recording.file.display();
        while let Some(event) = self.recording.next_event(&mut reader) {
            match &event.kind {
                Kind::Symbol(symbol) => saved.add_symbol((**symbol).clone()),
                Kind::Code(page) => saved.add((**page).clone()),
                Kind::Pt(data) => {
                    ensure!(data.branches, "{name} has no branches; record with --pt flow or soft");
                    ensure!(
                        usize::from(event.vcpu) < Replay::<P>::MAX_VCPUS,
                        "{name} has too many vCPUs"
                    );
                    if let Some(other) = vcpus.get_mut(&last).filter(|_| last != event.vcpu) {
                        other.sink().pause();
                    }
                    last = event.vcpu;
                    let (origin, source) = (Origin::Vcpu(last), Some(event.source));
                    let label = Label { origin, source, scale: timing(data).scale };
                    let start = || Replay::new(saved.clone(), printer(label));
                    let replay = vcpus.entry(last).or_insert_with(start);
                    replay.sink().begin(label);
                    replay.feed(data);
                    breaks += u64::from(data.after_loss) + u64::from(data.gaps);
                    out.check()?;
                }
                _ => {}
            }
        }
        self.recording.require_packets(!vcpus.is_empty())?;
        let mut losses = Losses::default();
        for mut replay in vcpus.remove(&last).into_iter().chain(vcpus.into_values()) {
            replay.finish();
            losses.merge(replay.sink().end());
            at_end(replay.sink());
        }
        out.check()?;
        Ok((losses, breaks))
    }

    fn print_totals(&self, Totals { instructions, losses }: Totals) -> anyhow::Result<Losses> {
        let errors = losses.errors;
        let line = match self.recording.json {
            true => format!(r#"{{"instructions":{instructions},"errors":{errors}}}"#),
            false => format!("{}, {}", count(instructions, "instruction"), count(errors, "error")),
        };
        writeln!(io::stdout(), "{line}")?;
        Ok(losses)
    }
}
