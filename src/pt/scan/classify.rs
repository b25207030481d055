//! Takes every byte for the start of a packet, and finds that packet's kind and length from tables.
//! What the tables cannot vouch for is marked for the ordinary decoder.

use super::vector::Simd;
use crate::pt::packet::{Kind, Kinds};

/// The kinds that have a class, by their code. Those that [`BY_LOW`] gives have an even code, or
/// an odd one if bit 4 of the header tells them from the kind before.
pub const KINDS: [Kind; 15] = {
    use Kind::*;
    [Pad, Psb, Tnt, PsbEnd, Tip, Fup, TipPgd, TipPge, Cyc, Pip, Vmcs, Mode, Tsc, Mtc, Cbr]
};
/// The code of each kind. No byte is given the code of those that are not in [`KINDS`].
const CODES: [u8; 32] = {
    let (mut codes, mut code) = ([KINDS.len() as u8; 32], 0);
    while code < KINDS.len() {
        codes[KINDS[code] as usize] = code as u8;
        code += 1;
    }
    codes
};

pub const fn code(kind: Kind) -> u8 {
    CODES[kind as usize]
}

/// A packet's class has its kind's code in the high four bits, and its length less one in the low four.
pub const fn class(kind: Kind, len: u8) -> u8 {
    code(kind) << 4 | (len - 1)
}

/// Most classes are the bits that two entries share: one by the header's low four bits, and one
/// by its high four, which hold bit 4 and the length of an address.
const BY_LOW: [u8; 16] = {
    let (t, c, d) = (class(Kind::Tnt, 1), class(Kind::Cyc, 1), class(Kind::Cyc, 2));
    let (pge, fup) = (class(Kind::TipPge, 1) | 14, class(Kind::Fup, 1) | 14);
    [t, pge, t, c, t, 0, t, d, t, 0, t, c, t, fup, t, d]
};
const BY_HIGH: [u8; 16] = {
    let (mut table, mut high) = ([0; 16], 0);
    while high < 16 {
        let address_len = [0, 2, 4, 6, 6, 0, 8, 0][high >> 1];
        table[high] = 0xe1 | (high as u8 & 1) << 4 | address_len;
        high += 1;
    }
    table
};
/// By the high four bits of a header whose low four are 9.
const NINES: [u8; 16] = {
    let (tsc, mtc, mode) = (class(Kind::Tsc, 8), class(Kind::Mtc, 2), class(Kind::Mode, 2));
    [0, tsc, 0, 0, 0, mtc, 0, 0, 0, mode, 0, 0, 0, 0, 0, 0]
};
/// By the high four bits of the byte after 0x02: what that byte has to be, and the class.
/// No byte will do for a PSB, since all sixteen have to be looked at.
const EXTENDED: [[u8; 16]; 2] = {
    let (cbr, end, pip) = (class(Kind::Cbr, 4), class(Kind::PsbEnd, 2), class(Kind::Pip, 8));
    let (psb, vmcs) = (class(Kind::Psb, 16), class(Kind::Vmcs, 7));
    [
        [0x03, 0, 0x23, 0, 0x43, 0, 0, 0, 0, 0, 0, 0, 0xc8, 0, 0, 0],
        [cbr, 0, end, 0, pip, 0, 0, 0, psb, 0, 0, 0, vmcs, 0, 0, 0],
    ]
};

/// Reasons to doubt a class. These two hold only if the second byte has one of their bits.
const LONG_CYC: u8 = 0x01;
const UNKNOWN_MODE: u8 = 0xc0;
/// The header alone shows these three.
const NO_PACKET: u8 = 0x02;
const RESERVED_ADDRESS: u8 = 0x04;
const OTHER_NINE: u8 = 0x08;
/// A reason holds if it is in both entries: by the header's low four bits, and by its high four.
const DOUBTS: [[u8; 16]; 2] = {
    let (address, cyc, nine) = (RESERVED_ADDRESS, LONG_CYC, OTHER_NINE | UNKNOWN_MODE);
    let any = LONG_CYC | NO_PACKET;
    let (mode, o, r) = (any | UNKNOWN_MODE, any | OTHER_NINE, any | OTHER_NINE | address);
    [
        [0, address, 0, 0, 0, NO_PACKET, 0, cyc, 0, nine, 0, 0, 0, address, 0, cyc],
        [o, any, o, o, o, any, o, o, o, mode, r, r, o, o, r, r],
    ]
};

/// What [`classify`] takes for `wanted`.
pub fn by_code(wanted: Kinds) -> [u8; 16] {
    std::array::from_fn(|code| KINDS.get(code).is_some_and(|&kind| wanted.contains(kind)).into())
}

/// The class of each of `headers`, and a bit for each that is wanted or in doubt.
#[inline(always)]
pub fn classify<S: Simd>(s: S, headers: S::V, seconds: S::V, wanted: [u8; 16]) -> (S::V, u64) {
    let (classes, doubts) = classes_and_doubts(s, headers, seconds);
    let chosen = s.or(doubts, s.look_up(wanted, s.high(classes)));
    (classes, !s.top_bits(s.is(chosen, 0)))
}

#[inline(always)]
fn classes_and_doubts<S: Simd>(s: S, header: S::V, second: S::V) -> (S::V, S::V) {
    let (low, high, row) = (s.low(header), s.high(header), s.high(second));
    let (extended, [opcodes, classes]) = (s.is(header, 2), EXTENDED);
    let mut found = s.and(s.look_up(BY_LOW, low), s.look_up(BY_HIGH, high));
    found = s.without(found, s.is(header, 0));
    found = s.select(s.is(low, 9), s.look_up(NINES, high), found);
    found = s.select(extended, s.look_up(classes, row), found);

    let possible = s.and(s.look_up(DOUBTS[0], low), s.look_up(DOUBTS[1], high));
    let doubts = s.and(possible, s.or(second, s.all(!(LONG_CYC | UNKNOWN_MODE))));
    let unknown = s.without(extended, s.equal(s.look_up(opcodes, row), second));
    (found, s.or(doubts, unknown))
}
