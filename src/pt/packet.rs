//! The packets of Intel PT, and the decoding of one of them from bytes.
//! The layouts are those of Intel's manual, volume 3, "Packet Definitions".

/// No packet is longer.
pub const LONGEST: usize = 16;
/// The synchronisation point, which no run of other packets can spell.
pub const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";

/// Branch outcomes below a stop bit, the oldest highest; 1 is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outcomes(pub u64);

impl Outcomes {
    pub const NONE: Self = Self(1);

    /// Those of a one-byte TNT, if `header` is one. Between BBP and BEP it may be a BIP instead.
    #[inline(always)]
    pub fn of_short_tnt(header: u8) -> Option<Self> {
        // The clear low bit comes out on top, so that one comparison does.
        let bits = header.rotate_right(1);
        (2..0x80).contains(&bits).then_some(Self(bits.into()))
    }

    pub fn count(self) -> u32 {
        (self.0 | 1).ilog2()
    }

    pub fn taken(self) -> u32 {
        self.0.count_ones().saturating_sub(1)
    }

    /// The oldest `count` outcomes, and the others.
    pub fn split(self, count: u32) -> (Self, Self) {
        let stop = 1 << self.count().saturating_sub(count);
        (Self(self.0 / stop), Self(self.0 & (stop - 1) | stop))
    }

    pub fn push(&mut self, taken: bool) {
        self.0 = self.0 << 1 | u64::from(taken);
    }
}

/// An address as a packet has it: only the bytes that differ from the last one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ip {
    /// The IPBytes field: 0 none, 1, 2 and 4 the low 2, 4 and 6 bytes, 3 sign-extended, 6 whole.
    pub form: u8,
    pub payload: u64,
}

impl Ip {
    pub const SUPPRESSED: Self = Self { form: 0, payload: 0 };
    const MASKS: [u64; 8] = [0, 0xffff, 0xffff_ffff, !0 >> 16, !0 >> 16, 0, !0, 0];

    /// The payload's length for an IPBytes field, unless that is reserved.
    #[inline(always)]
    pub const fn payload_len(form: u8) -> Option<usize> {
        const LENGTHS: &[u8; 8] = &[0, 2, 4, 6, 6, 9, 8, 9];
        match LENGTHS[form as usize & 7] {
            9 => None,
            len => Some(len as usize),
        }
    }

    /// The shortest form of `ip` after `last`.
    pub fn compress(ip: u64, last: u64) -> Self {
        [1, 2, 3, 4]
            .into_iter()
            .map(|form| Self { form, payload: ip & Self::MASKS[usize::from(form)] })
            .find(|short| short.expand(last) == Some(ip))
            .unwrap_or(Self { form: 6, payload: ip })
    }

    /// The whole address after `last`, unless it is suppressed.
    #[inline(always)]
    pub fn expand(self, last: u64) -> Option<u64> {
        let sign = ((self.payload << 16) as i64 >> 63) as u64;
        let upper = if self.form == 3 { sign } else { last };
        (self.form != 0).then_some(upper & !Self::MASKS[usize::from(self.form & 7)] | self.payload)
    }

    /// From a packet's first byte and the eight after it.
    #[inline(always)]
    pub(super) fn read(header: u8, following: u64) -> Self {
        Self { form: header >> 5, payload: following & Self::MASKS[usize::from(header >> 5)] }
    }
}

/// One packet. The names are the manual's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Packet {
    Pad,
    Psb,
    PsbEnd,
    Tnt(Outcomes),
    LongTnt(Outcomes),
    Tip(Ip),
    TipPge(Ip),
    TipPgd(Ip),
    Fup(Ip),
    Pip { cr3: u64, guest: bool },
    Vmcs(u64),
    ModeExec { long: bool, big: bool, interrupts: bool },
    ModeTsx { inside: bool, abort: bool },
    Tsc(u64),
    Tma { ctc: u16, fast: u16 },
    Mtc(u8),
    Cyc(u64),
    Cbr(u8),
    Ovf,
    Stop,
    Mnt(u64),
    Ptw { payload: u64, wide: bool, fup: bool },
    ExStop { fup: bool },
    Mwait { hints: u32, extensions: u32 },
    Pwre { state: u8, sub_state: u8, hardware: bool },
    Pwrx { last: u8, deepest: u8, wake: u8 },
    Bbp { kind: u8, wide: bool },
    Bip { id: u8, payload: u64, wide: bool },
    Bep { fup: bool },
    Cfe { kind: u8, vector: u8, fup: bool },
    Evd { kind: u8, payload: u64 },
    Trig { triggers: u8, instructions: Option<u16>, multiple: bool, fup: bool },
}

macro_rules! kinds {
    ($($kind:ident $name:literal $pattern:pat,)*) => {
        /// What packets are counted by.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Kind { $($kind),* }

        impl Kind {
            pub const ALL: &[Kind] = &[$(Kind::$kind),*];

            pub fn name(self) -> &'static str {
                match self { $(Kind::$kind => $name),* }
            }
        }

        impl Packet {
            #[inline(always)]
            pub fn kind(&self) -> Kind {
                use Packet::*;
                match self { $($pattern => Kind::$kind),* }
            }
        }
    };
}

kinds! {
    Pad "pad" Pad,
    Tnt "tnt" Tnt(_) | LongTnt(_),
    Tip "tip" Tip(_),
    TipPge "tip_pge" TipPge(_),
    TipPgd "tip_pgd" TipPgd(_),
    Fup "fup" Fup(_),
    Psb "psb" Psb,
    PsbEnd "psbend" PsbEnd,
    Pip "pip" Pip { .. },
    Vmcs "vmcs" Vmcs(_),
    Mode "mode" ModeExec { .. } | ModeTsx { .. },
    Tsc "tsc" Tsc(_),
    Mtc "mtc" Mtc(_),
    Cyc "cyc" Cyc(_),
    Cbr "cbr" Cbr(_),
    Tma "tma" Tma { .. },
    Ovf "ovf" Ovf,
    Stop "stop" Stop,
    Mnt "mnt" Mnt(_),
    Ptw "ptw" Ptw { .. },
    ExStop "exstop" ExStop { .. },
    Mwait "mwait" Mwait { .. },
    Pwre "pwre" Pwre { .. },
    Pwrx "pwrx" Pwrx { .. },
    Bbp "bbp" Bbp { .. },
    Bip "bip" Bip { .. },
    Bep "bep" Bep { .. },
    Cfe "cfe" Cfe { .. },
    Evd "evd" Evd { .. },
    Trig "trig" Trig { .. },
}

/// A set of [`Kind`]s.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Kinds(u32);

impl Kinds {
    pub fn with(self, kinds: &[Kind]) -> Self {
        Self(kinds.iter().fold(self.0, |set, &kind| set | 1 << kind as u32))
    }

    pub fn contains(self, kind: Kind) -> bool {
        self.0 >> kind as u32 & 1 != 0
    }
}

/// The only context that framing needs: between BBP and BEP, what would be a TNT may be a BIP.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Items {
    #[default]
    None,
    Narrow,
    Wide,
}

impl Items {
    /// The context after `packet`. A block is also ended by any packet that cannot be inside one.
    #[inline(always)]
    pub fn after(self, packet: &Packet) -> Self {
        use Packet::*;
        match packet {
            Bbp { wide: true, .. } => Self::Wide,
            Bbp { wide: false, .. } => Self::Narrow,
            Pad | Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) | Cbr(_) | Fup(_) | Mnt(_) => self,
            ExStop { .. } | Pwre { .. } | Pwrx { .. } | Bip { .. } => self,
            _ => Self::None,
        }
    }
}

/// Why bytes are not a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PacketError {
    /// The bytes end inside it.
    Cut,
    Invalid,
}

/// The packet at the start of `bytes`, and its length.
#[inline(always)]
pub fn decode(bytes: &[u8], items: Items) -> Result<(Packet, usize), PacketError> {
    // If a packet could also come back from a call, every packet would go through memory.
    let window = match bytes.first_chunk() {
        Some(window) => window,
        None => &extend_last(bytes, items)?,
    };
    decode_window(window, items).ok_or(PacketError::Invalid)
}

/// A window that starts with `bytes`, if they hold a whole packet. They are cut if some
/// continuation makes them a packet; these four cover every layout.
#[cold]
fn extend_last(bytes: &[u8], items: Items) -> Result<[u8; LONGEST], PacketError> {
    for mut window in [[0; LONGEST], [0x88; LONGEST], [1; LONGEST], PSB] {
        window[..bytes.len()].copy_from_slice(bytes);
        if let Some((_, len)) = decode_window(&window, items) {
            return if len <= bytes.len() { Ok(window) } else { Err(PacketError::Cut) };
        }
    }
    Err(PacketError::Invalid)
}

/// The little-endian number in `len` bytes from `at`.
#[inline(always)]
pub(super) fn field(window: &[u8; LONGEST], at: usize, len: usize) -> u64 {
    let mut word = [0; 8];
    word.copy_from_slice(&window[at..at + 8]);
    u64::from_le_bytes(word) & (!0 >> (64 - 8 * len))
}

#[inline(always)]
fn decode_window(window: &[u8; LONGEST], items: Items) -> Option<(Packet, usize)> {
    let (header, second) = (window[0], window[1]);
    let bit = |index: u8| second >> index & 1 != 0;
    if header & 1 == 0 {
        return match header {
            0 => Some((Packet::Pad, 1)),
            2 => decode_extended(window),
            _ if items != Items::None && header & 7 == 4 => {
                let wide = items == Items::Wide;
                let len = if wide { 8 } else { 4 };
                Some((
                    Packet::Bip { id: header >> 3, payload: field(window, 1, len), wide },
                    1 + len,
                ))
            }
            _ => Some((Packet::Tnt(Outcomes(u64::from(header >> 1))), 1)),
        };
    }
    if header & 2 != 0 {
        return decode_cyc(window);
    }
    let ip = Ip::read(header, field(window, 1, 8));
    let with_ip = |packet| Some((packet, 1 + Ip::payload_len(ip.form)?));
    match (header & 0x1f, header) {
        (0x0d, _) => with_ip(Packet::Tip(ip)),
        (0x11, _) => with_ip(Packet::TipPge(ip)),
        (0x01, _) => with_ip(Packet::TipPgd(ip)),
        (0x1d, _) => with_ip(Packet::Fup(ip)),
        (_, 0x19) => Some((Packet::Tsc(field(window, 1, 7)), 8)),
        (_, 0x59) => Some((Packet::Mtc(second), 2)),
        (_, 0x99) => match second >> 5 {
            0 => Some((Packet::ModeExec { long: bit(0), big: bit(1), interrupts: bit(2) }, 2)),
            1 => Some((Packet::ModeTsx { inside: bit(0), abort: bit(1) }, 2)),
            _ => None,
        },
        (_, 0xd9) => {
            let instructions = bit(6).then_some(field(window, 3, 2) as u16);
            let packet =
                Packet::Trig { triggers: window[2], instructions, multiple: bit(5), fup: bit(7) };
            Some((packet, if bit(6) { 5 } else { 3 }))
        }
        _ => None,
    }
}

#[inline(always)]
fn decode_cyc(window: &[u8; LONGEST]) -> Option<(Packet, usize)> {
    let (mut cycles, mut more, mut len) = (u64::from(window[0] >> 3), window[0] & 4 != 0, 1);
    while more {
        // A tenth byte would not fit in 64 bits.
        let byte = *window[..9].get(len)?;
        cycles |= u64::from(byte >> 1) << (7 * len - 2);
        more = byte & 1 != 0;
        len += 1;
    }
    Some((Packet::Cyc(cycles), len))
}

#[inline(always)]
fn decode_extended(window: &[u8; LONGEST]) -> Option<(Packet, usize)> {
    let [_, opcode, third, fourth, ..] = *window;
    let fup = opcode & 0x80 != 0;
    let payload = |len| field(window, 2, len);
    Some(match opcode {
        0x82 if *window == PSB => (Packet::Psb, 16),
        0x23 => (Packet::PsbEnd, 2),
        0x43 => (Packet::Pip { cr3: payload(6) >> 1 << 5, guest: third & 1 != 0 }, 8),
        0xc8 => (Packet::Vmcs(payload(5) << 12), 7),
        0x03 => (Packet::Cbr(third), 4),
        0xa3 if payload(6) > 1 => (Packet::LongTnt(Outcomes(payload(6))), 8),
        0x73 if window[6] <= 1 => {
            (Packet::Tma { ctc: payload(2) as u16, fast: field(window, 5, 2) as u16 }, 7)
        }
        0xf3 => (Packet::Ovf, 2),
        0x83 => (Packet::Stop, 2),
        0xc3 if third == 0x88 => (Packet::Mnt(field(window, 3, 8)), 11),
        0x12 | 0x92 => (Packet::Ptw { payload: payload(4), wide: false, fup }, 6),
        0x32 | 0xb2 => (Packet::Ptw { payload: payload(8), wide: true, fup }, 10),
        0x62 | 0xe2 => (Packet::ExStop { fup }, 2),
        0xc2 => {
            (Packet::Mwait { hints: payload(4) as u32, extensions: field(window, 6, 4) as u32 }, 10)
        }
        0x22 => {
            let hardware = third & 0x80 != 0;
            (Packet::Pwre { state: fourth >> 4, sub_state: fourth & 15, hardware }, 4)
        }
        0xa2 => (Packet::Pwrx { last: third >> 4, deepest: third & 15, wake: fourth & 15 }, 7),
        0x63 => (Packet::Bbp { kind: third & 0x1f, wide: third & 0x80 == 0 }, 3),
        0x33 | 0xb3 => (Packet::Bep { fup }, 2),
        0x13 => (Packet::Cfe { kind: third & 0x1f, vector: fourth, fup: third & 0x80 != 0 }, 4),
        0x53 => (Packet::Evd { kind: third & 0x3f, payload: field(window, 3, 8) }, 11),
        _ => return None,
    })
}
