//! Opens what the `pt` commands read, whichever kind of file it is.

use crate::{
    analysis::pt::timing,
    cli::{
        args,
        messages::{say, warn_all_ignored},
    },
    pt::{
        input::{Data, Input, Origin, Stream},
        parallel::Split,
        perf_data::{self, PerfData},
        time::{Timing, TscScale},
    },
    trace::{self, Kind, Reader, Source},
};
use anyhow::{Context, bail, ensure};
use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, Seek, Write},
    num::NonZeroUsize,
    os::unix::fs::FileExt,
    path::PathBuf,
};

/// The arguments that all `pt` commands have.
#[derive(clap::Args)]
pub struct Args {
    /// Raw packets, a perf.data file, or a trace or dump from `guestscope record --pt`
    pub file: PathBuf,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Decode on this many threads [default: one for each core]
    #[arg(short = 'j', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// The frequency of the TSC
    #[arg(long, value_name = "KHZ", help_heading = TIME, value_parser = clap::value_parser!(u64).range(1..))]
    tsc_khz: Option<u64>,

    /// The mtc_period that the trace was recorded with
    #[arg(long, value_name = "N", help_heading = TIME, value_parser = clap::value_parser!(u8).range(..16))]
    mtc_period: Option<u8>,

    /// TSC ticks per crystal clock tick, for MTC packets: EBX/EAX of CPUID leaf 0x15
    #[arg(long, value_name = "N/D", help_heading = TIME, value_parser = ratio)]
    crystal_ratio: Option<(u32, u32)>,

    /// The processor's highest ratio without turbo, for CYC packets
    #[arg(long, value_name = "N", help_heading = TIME)]
    nominal_ratio: Option<u8>,

    /// The guest's TSC offset, from tsc-offset in KVM's debugfs folder for the vCPU
    #[arg(long, value_name = "N", help_heading = TIME, value_parser = number, allow_hyphen_values = true)]
    tsc_offset: Option<u64>,
}

const TIME: &str = "Timing, for files that do not store it";

/// A number in decimal, perhaps negative, or in hex after `0x`.
pub fn number(text: &str) -> anyhow::Result<u64> {
    let text = text.trim().to_lowercase().replace('_', "");
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse().or_else(|_| text.parse::<i64>().map(|signed| signed as u64)),
    };
    parsed.ok().with_context(|| format!("{text:?} is not a number; write hex as 0x401000"))
}

fn ratio(text: &str) -> anyhow::Result<(u32, u32)> {
    let (numerator, denominator) = text.split_once('/').unwrap_or((text, "1"));
    let part = |text: &str| text.trim().parse().ok().filter(|&part| part > 0);
    part(numerator).zip(part(denominator)).context("give two positive numbers, such as 176/2")
}

/// A small file is read whole, which saves two system calls for each record of a `perf.data`.
fn data(file: File, len: u64) -> io::Result<Data<'static>> {
    const SMALL: u64 = 16 << 20;
    if len > SMALL {
        return Ok(Data::File(file));
    }
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(Data::Memory(bytes.into()))
}

/// A file that has been opened.
pub enum OpenedFile {
    Packets(Recording),
    Trace(Box<Reader>),
}

/// Packets that can be read in any order.
pub struct Recording {
    pub input: Input<'static>,
    /// How they were made, if by us.
    pub source: Option<Source>,
}

impl Recording {
    /// In how many places data is missing.
    pub fn breaks(&self) -> u64 {
        self.input.streams.iter().map(Stream::breaks).sum()
    }
}

impl Args {
    /// `when` completes "FLAG is ignored ...".
    pub fn ignore_timing(&self, when: &str) {
        let flags = [
            ("--tsc-khz", self.tsc_khz.is_some()),
            ("--mtc-period", self.mtc_period.is_some()),
            ("--crystal-ratio", self.crystal_ratio.is_some()),
            ("--nominal-ratio", self.nominal_ratio.is_some()),
            ("--tsc-offset", self.tsc_offset.is_some()),
        ];
        warn_all_ignored(&flags, when);
    }

    pub fn ignore_threads(&self, when: &str) {
        warn_all_ignored(&[("--threads", self.threads.is_some_and(|count| count > 1))], when);
    }

    pub fn split(&self) -> Split {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Split::new(self.threads.map_or_else(cores, usize::from))
    }

    pub fn open(&self) -> anyhow::Result<OpenedFile> {
        let cannot = || format!("cannot read {}", self.file.display());
        let (file, seekable) = self.open_file().with_context(cannot)?;
        let len = file.metadata().with_context(cannot)?.len();
        let mut magic = [0; 8];
        file.read_exact_at(&mut magic[..len.min(8) as usize], 0).with_context(cannot)?;
        let input = match magic {
            trace::MAGIC if !seekable => {
                return Ok(OpenedFile::Trace(Box::new(Reader::new(file).with_context(cannot)?)));
            }
            trace::MAGIC | [0x7f, b'E', b'L', b'F', ..] => {
                let reader = args::Input::whole(&self.file).stored()?;
                return Ok(OpenedFile::Trace(Box::new(reader)));
            }
            [0x1f, 0x8b, 8, ..]
            | [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
                bail!("{} is compressed; unpack it first", self.file.display())
            }
            perf_data::MAGIC => {
                let perf = PerfData::read(data(file, len).with_context(cannot)?, len)
                    .with_context(cannot)?;
                if let Some(at) = perf.cut_at {
                    let name = self.file.display();
                    say(format_args!("{name} is cut short or damaged at byte {at}"));
                }
                perf.input
            }
            _ if len == 0 => bail!("{} is empty", self.file.display()),
            _ => Input::raw(Data::File(file), len, Timing::default()),
        };
        self.complete(input, None).map(OpenedFile::Packets)
    }

    /// Also says whether it is the file itself; a pipe is copied to a temporary one.
    fn open_file(&self) -> io::Result<(File, bool)> {
        // `perf record --kcore` makes a folder.
        let inner = self.file.join("data");
        let mut file = File::open(if inner.is_file() { &inner } else { &self.file })?;
        let kind = file.metadata()?.file_type();
        if kind.is_file() {
            return Ok((file, true));
        }
        if !std::os::unix::fs::FileTypeExt::is_fifo(&kind) {
            return Err(io::Error::other("it is neither a file nor a pipe"));
        }
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut file, &mut copy)?;
        copy.rewind()?;
        Ok((copy, false))
    }

    /// The packets alone.
    pub fn recording(&self) -> anyhow::Result<Recording> {
        match self.open()? {
            OpenedFile::Packets(recording) => Ok(recording),
            OpenedFile::Trace(reader) => self.unpack(*reader),
        }
    }

    /// Copies the packets of one of our traces into a temporary file.
    pub fn unpack(&self, mut reader: Reader) -> anyhow::Result<Recording> {
        let no_room = "cannot unpack the packets into a temporary file; set TMPDIR";
        let mut spool = BufWriter::new(tempfile::tempfile().context(no_room)?);
        let (mut streams, mut position, mut source) = (BTreeMap::new(), 0, None);
        while let Some(event) = self.next_event(&mut reader) {
            let Kind::Pt(data) = &event.kind else { continue };
            // A guest that sets its TSC starts another stream.
            let own: &mut Vec<Stream> = streams.entry(event.vcpu).or_default();
            if own.last().is_none_or(|last| last.timing.guest_offset != data.tsc_offset) {
                own.push(Stream::new(Origin::Vcpu(event.vcpu), timing(data)));
            }
            let Some(stream) = own.last_mut() else { continue };
            if data.after_loss {
                stream.interrupt();
            }
            spool.write_all(&data.bytes).context(no_room)?;
            stream.append(position, data.bytes.len() as u64);
            position += data.bytes.len() as u64;
            source = Some(event.source);
        }
        self.require_packets(source.is_some())?;
        let data = Data::File(spool.into_inner().context(no_room)?);
        self.complete(Input { data, streams: streams.into_values().flatten().collect() }, source)
    }

    /// The next event of one of our traces. Damage ends it, with a warning.
    pub fn next_event<'a>(&self, reader: &'a mut Reader) -> Option<&'a trace::Event> {
        let warn = |error| say(format_args!("{} ends early: {error}", self.file.display()));
        reader.next_event().map_err(warn).ok()?
    }

    pub fn require_packets(&self, found: bool) -> anyhow::Result<()> {
        let name = self.file.display();
        ensure!(found, "{name} has no Intel PT data; record with --pt cr3, flow or soft");
        Ok(())
    }

    fn complete(
        &self,
        mut input: Input<'static>,
        source: Option<Source>,
    ) -> anyhow::Result<Recording> {
        let name = self.file.display();
        let has_sync = input.has_sync().with_context(|| format!("cannot read {name}"))?;
        ensure!(has_sync, "{name} has no PSB packet, so it is not Intel PT, or is too short");
        for Stream { timing, .. } in &mut input.streams {
            timing.scale = self.tsc_khz.map(|khz| TscScale::through(khz, 0, 0)).or(timing.scale);
            timing.mtc_period = self.mtc_period.or(timing.mtc_period);
            timing.crystal_ratio = self.crystal_ratio.or(timing.crystal_ratio);
            timing.nominal_ratio = self.nominal_ratio.or(timing.nominal_ratio);
            timing.guest_offset = self.tsc_offset.unwrap_or(timing.guest_offset);
        }
        Ok(Recording { input, source })
    }
}
