//! `guestscope pt dump`.

use super::recording;
use crate::{
    pt::{
        cursor::{Gap, Losses, Visitor},
        encode::Field,
        input::{Input, Stream},
        packet::Packet,
    },
    util::NewFile,
    view::json::{Fields, Value, fields},
    view::pt::{Label, Lines, print_pieces},
};
use anyhow::Context;
use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

/// List the packets
#[derive(clap::Args)]
#[command(after_help = "Example:\n  guestscope pt dump trace.pt | less")]
pub struct Args {
    #[command(flatten)]
    recording: recording::Args,

    /// List PAD packets too, as --json always does
    #[arg(long)]
    pad: bool,

    /// Write the packets' bytes to FILE for another decoder; with several streams, to FILE.0, FILE.1, ...
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "pad"])]
    raw: Option<PathBuf>,
}

struct Dump<'a> {
    lines: Lines<'a>,
    /// What each JSON object ends with; none for text.
    label: Option<Fields<'static>>,
    pad: bool,
    last_ip: u64,
    losses: Losses,
}

impl Dump<'_> {
    fn line(&mut self, offset: u64, kind: &'static str, details: Fields) {
        if let Some(label) = &self.label {
            let head = fields!["offset" => offset, "type" => kind];
            return self.lines.object(&[head, details, label.clone()].concat());
        }
        self.lines.push(format_args!("{offset:08x}  {kind}"));
        let mut padding = 8 - kind.len();
        for (name, value) in details {
            self.lines.push(format_args!("{:padding$} {name}={value}", ""));
            padding = 0;
        }
        self.lines.end_line();
    }
}

impl Visitor for Dump<'_> {
    fn packet(&mut self, offset: u64, packet: Packet) {
        let value = |field| match field {
            Field::Flag(set) => Value::Bool(set),
            Field::Number(number) => number.into(),
            Field::Hex(number) => Value::Hex(number),
            // `T` for taken and `N` for not, the oldest first.
            Field::Outcomes(bits) => {
                let letter = |at: u32| if bits >> at & 1 != 0 { 'T' } else { 'N' };
                (0..(bits | 1).ilog2()).rev().map(letter).collect::<String>().into()
            }
        };
        let mut details: Fields =
            packet.fields().iter().map(|&(name, f)| (name, value(f))).collect();
        match packet {
            Packet::Pad if !self.pad => return,
            Packet::Psb => self.last_ip = 0,
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                let whole = ip.expand(self.last_ip);
                self.last_ip = whole.unwrap_or(self.last_ip);
                details.insert(0, ("ip", whole.map(Value::Hex).into()));
            }
            _ => {}
        }
        self.line(offset, packet.kind().name(), details);
    }

    fn gap(&mut self, gap: Gap) {
        self.losses.add(gap);
        let details = fields!["bytes" => gap.bytes, "reason" => gap.cause.to_string()];
        self.line(gap.offset, "gap", details);
    }
}

/// An older file is never replaced: it may be the input.
fn write_raw(input: &Input, stream: &Stream, path: &Path) -> io::Result<()> {
    const PORTION: u64 = 1 << 20;
    if path.symlink_metadata().is_ok() {
        return Err(rustix::io::Errno::EXIST.into());
    }
    let mut new = NewFile::create(path, NewFile::PRIVATE)?;
    let mut buffer = Vec::new();
    for start in (0..stream.bytes()).step_by(PORTION as usize) {
        let end = stream.bytes().min(start + PORTION);
        new.file.write_all(input.read(stream, start..end, &mut buffer)?)?;
    }
    new.commit()
}

pub fn run(Args { recording: args, pad, raw }: Args) -> anyhow::Result<()> {
    args.ignore_timing("by `pt dump`, which shows no times");
    let recording = args.recording()?;
    let input = &recording.input;
    if let Some(path) = raw {
        args.ignore_threads("with --raw");
        crate::cli::outputs::warn_of_dash("--raw", &path);
        for (index, stream) in input.streams.iter().enumerate() {
            let several = input.streams.len() > 1;
            let path =
                if several { path.with_added_extension(index.to_string()) } else { path.clone() };
            write_raw(input, stream, &path)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        super::losses::warn(&Losses::default(), recording.breaks());
        return Ok(());
    }
    let losses = print_pieces(input, args.split(), |piece, mut lines| {
        let label = Label::of(&input.streams[piece.stream], recording.source);
        if !args.json && piece.starts_region() {
            let missing = if piece.follows_break() { "after missing data" } else { "" };
            match (label.text() + missing).trim_end() {
                "" => {}
                title => lines.line(format_args!("# {title}")),
            }
        }
        let (label, pad) = (args.json.then(|| label.fields()), pad || args.json);
        let mut dump = Dump { lines, label, pad, last_ip: 0, losses: Losses::default() };
        input.decode(piece, &mut Vec::new(), &mut dump)?;
        Ok(dump.losses)
    })?;
    super::losses::warn(&losses, recording.breaks());
    Ok(())
}
