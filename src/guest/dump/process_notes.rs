//! The notes of a process's core, as Linux writes them for a 64-bit or a 32-bit program.

use crate::guest::linux::process::UserState;
use crate::guest::linux::{Mapping, TaskInfo};
use crate::x86::{GuestText, PAGE_SIZE, Reg};

const NT_PRSTATUS: u32 = 1;
const NT_PRFPREG: u32 = 2;
const NT_PRPSINFO: u32 = 3;
const NT_AUXV: u32 = 6;
const NT_FILE: u32 = 0x4649_4c45;
const NT_PRXFPREG: u32 = 0x46e6_2b7f;
/// A core with more notes than this is refused.
pub(super) const MAX_BYTES: usize = 16 << 20;
const NAME_SIZE: usize = 16;
const COMMAND_SIZE: usize = 80;
/// What stands for an id that 16 bits cannot hold.
const OVERFLOW_ID: u16 = 65534;

/// Where the members of `elf_prstatus` and `elf_prpsinfo` lie.
struct Format {
    tid_at: usize,
    registers_at: usize,
    /// None is `orig_ax`.
    registers: &'static [Option<Reg>],
    uid_at: usize,
}

#[rustfmt::skip]
const WIDE: Format = {
    use Reg::*;
    let registers = &[
        Some(R15), Some(R14), Some(R13), Some(R12), Some(Rbp), Some(Rbx), Some(R11), Some(R10),
        Some(R9), Some(R8), Some(Rax), Some(Rcx), Some(Rdx), Some(Rsi), Some(Rdi), None, Some(Rip),
        Some(Cs), Some(Rflags), Some(Rsp), Some(Ss), Some(FsBase), Some(GsBase), Some(Ds), Some(Es),
        Some(Fs), Some(Gs),
    ];
    Format { tid_at: 32, registers_at: 112, registers, uid_at: 16 }
};

#[rustfmt::skip]
const NARROW: Format = {
    use Reg::*;
    let registers = &[
        Some(Rbx), Some(Rcx), Some(Rdx), Some(Rsi), Some(Rdi), Some(Rbp), Some(Rax), Some(Ds),
        Some(Es), Some(Fs), Some(Gs), None, Some(Rip), Some(Cs), Some(Rflags), Some(Rsp), Some(Ss),
    ];
    Format { tid_at: 24, registers_at: 72, registers, uid_at: 8 }
};

/// Appends each value as a word of `bits` bits.
pub(super) fn add_words(out: &mut Vec<u8>, bits: u8, values: impl IntoIterator<Item = u64>) {
    for value in values {
        out.extend(&value.to_le_bytes()[..usize::from(bits / 8)]);
    }
}

/// Appends `text` as a C string in an array of `size` bytes.
fn add_text(out: &mut Vec<u8>, text: &[u8], size: usize) {
    let end = out.len() + size;
    out.extend(text.iter().take(size - 1));
    out.resize(end, 0);
}

pub struct ProcessNotes {
    pub bits: u8,
    pub(super) bytes: Vec<u8>,
}

impl ProcessNotes {
    pub fn new(bits: u8) -> Self {
        Self { bits, bytes: Vec::new() }
    }

    fn format(&self) -> Format {
        if self.bits == 64 { WIDE } else { NARROW }
    }

    fn add(&mut self, owner: &str, kind: u32, body: &[u8]) {
        let out = &mut self.bytes;
        add_words(out, 32, [owner.len() as u64 + 1, body.len() as u64, kind.into()]);
        add_text(out, owner.as_bytes(), (owner.len() + 1).next_multiple_of(4));
        out.extend(body);
        out.resize(out.len().next_multiple_of(4), 0);
    }

    /// `floating_point` is in the format of FXSAVE.
    pub fn thread(&mut self, tid: u32, state: &UserState, floating_point: Option<&[u8]>) {
        let format = self.format();
        let mut body = vec![0; format.tid_at];
        body.extend(tid.to_le_bytes());
        body.resize(format.registers_at, 0);
        let value = |reg: &Option<Reg>| reg.map_or(state.orig_ax, |it| state.get(it).unwrap_or(0));
        let has_more = u64::from(floating_point.is_some());
        add_words(&mut body, self.bits, format.registers.iter().map(value).chain([has_more]));
        self.add("CORE", NT_PRSTATUS, &body);
        match (floating_point, self.bits) {
            (Some(area), 64) => self.add("CORE", NT_PRFPREG, area),
            (Some(area), _) => self.add("LINUX", NT_PRXFPREG, area),
            (None, _) => {}
        }
    }

    pub fn process(
        &mut self,
        task: &TaskInfo,
        ppid: u32,
        (uid, gid): (u32, u32),
        argv: &[GuestText],
    ) {
        let mut body = vec![0; self.format().uid_at];
        for id in [uid, gid] {
            match self.bits {
                64 => body.extend(id.to_le_bytes()),
                _ => body.extend(u16::try_from(id).unwrap_or(OVERFLOW_ID).to_le_bytes()),
            }
        }
        // The process group and the session follow.
        add_words(
            &mut body,
            32,
            [task.container_pid.unwrap_or(task.pid).into(), ppid.into(), 0, 0],
        );
        add_text(&mut body, task.comm.as_bytes(), NAME_SIZE);
        let words: Vec<_> = argv.iter().map(GuestText::as_bytes).collect();
        add_text(&mut body, &words.join(&b' '), COMMAND_SIZE);
        self.add("CORE", NT_PRPSINFO, &body);
    }

    pub fn auxiliary_vector(&mut self, vector: &[u8]) {
        self.add("CORE", NT_AUXV, vector);
    }

    pub fn files(&mut self, mappings: &[Mapping]) {
        let (mut ranges, mut paths) = (Vec::new(), Vec::new());
        for mapping in mappings.iter().filter(|mapping| mapping.file.is_some()) {
            if let Some(path) = mapping.path.as_ref().filter(|_| paths.len() <= MAX_BYTES) {
                ranges.push([mapping.range.start, mapping.range.end, mapping.offset / PAGE_SIZE]);
                paths.extend(path.as_bytes().iter().chain(&[0]));
            }
        }
        let mut body = Vec::new();
        add_words(&mut body, self.bits, [ranges.len() as u64, PAGE_SIZE]);
        add_words(&mut body, self.bits, ranges.into_iter().flatten());
        body.append(&mut paths);
        self.add("CORE", NT_FILE, &body);
    }
}
