//! The number of packets of each kind, and the pass that counts those of a chunk.

use super::{
    classify::{KINDS, code},
    scratch::{Scratch, WORD},
    vector::Simd,
};
use crate::pt::packet::{Kind, Packet};

/// Two kinds share a byte, so each counter has four bits, and holds this many vectors' worth.
const GROUP: usize = 15;
/// For each two codes after the PAD's: 1 for the first, and 16 for the second.
const PAIRS: [[u8; 16]; KINDS.len() / 2] = {
    let (mut tables, mut pair) = ([[0; 16]; _], 0);
    while pair < KINDS.len() / 2 {
        tables[pair][2 * pair + 1] = 1;
        tables[pair][2 * pair + 2] = 16;
        pair += 1;
    }
    tables
};
/// The outcomes in a TNT: the greater of these, by its low four bits and by its high four.
const OUTCOMES: [[u8; 16]; 2] = [
    [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2],
    [0, 3, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 6],
];
const ONES: [u8; 16] = [0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4];

/// How many packets of each kind a stream has.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counts {
    packets: [u64; 32],
    /// Branch outcomes in all TNT packets, and how many were taken.
    pub outcomes: u64,
    pub taken: u64,
}

impl Counts {
    pub fn of(&self, kind: Kind) -> u64 {
        self.packets[kind as usize]
    }

    pub fn merge(&mut self, other: &Self) {
        for (sum, count) in self.packets.iter_mut().zip(other.packets) {
            *sum += count;
        }
        self.outcomes += other.outcomes;
        self.taken += other.taken;
    }

    pub(super) fn add(&mut self, packet: &Packet) {
        self.packets[packet.kind() as usize] += 1;
        if let Packet::Tnt(outcomes) | Packet::LongTnt(outcomes) = packet {
            self.outcomes += u64::from(outcomes.count());
            self.taken += u64::from(outcomes.taken());
        }
    }
}

/// Adds the packets that start in the first `end` of a chunk's `bytes`.
#[inline(always)]
pub fn count<S: Simd>(s: S, bytes: &[u8], end: usize, scratch: &mut Scratch, counts: &mut Counts) {
    let len = end.next_multiple_of(WORD);
    let words = scratch.starts[..len / 8].as_chunks_mut().0;
    if let Some(last) = words.last_mut() {
        *last = (u64::from_le_bytes(*last) & !0 >> (len - end)).to_le_bytes();
    }
    let all: u32 = words.iter().map(|word| u64::from_le_bytes(*word).count_ones()).sum();

    let mut sums = [[s.all(0); 2]; PAIRS.len() + 1];
    for first in (0..len).step_by(GROUP * S::LEN) {
        let last = len.min(first + GROUP * S::LEN);
        let (classes, starts) = (&scratch.classes[first..last], &scratch.starts[first / 8..]);
        let (pairs, outcomes, ones) = count_group(s, &bytes[first..], classes, starts);
        for (sums, pair) in sums.iter_mut().zip(pairs) {
            *sums = [s.accumulate(sums[0], s.low(pair)), s.accumulate(sums[1], s.high(pair))];
        }
        let [.., bits] = &mut sums;
        *bits = [s.accumulate(bits[0], outcomes), s.accumulate(bits[1], ones)];
    }

    let mut totals = [0; KINDS.len() + 1];
    for (total, &sums) in totals.iter_mut().zip(sums.as_flattened()) {
        let mut words = [0; 64];
        s.store(&mut words, sums);
        *total = words.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).sum();
    }
    let [after_pad @ .., outcomes, ones] = totals;
    counts.packets[Kind::Pad as usize] += u64::from(all) - after_pad.iter().sum::<u64>();
    for (&kind, total) in KINDS[1..].iter().zip(after_pad) {
        counts.packets[kind as usize] += total;
    }
    counts.outcomes += outcomes;
    // Each TNT has a stop bit.
    counts.taken += ones - after_pad[usize::from(code(Kind::Tnt)) - 1];
}

/// Counters for each of [`PAIRS`], for the outcomes of TNTs, and for their set bits.
#[inline(always)]
fn count_group<S: Simd>(
    s: S,
    bytes: &[u8],
    classes: &[u8],
    starts: &[u8],
) -> ([S::V; PAIRS.len()], S::V, S::V) {
    let (mut pairs, mut outcomes, mut ones) = ([s.all(0); PAIRS.len()], s.all(0), s.all(0));
    let vectors = classes.chunks_exact(S::LEN).zip(bytes.chunks_exact(S::LEN));
    for ((classes, bytes), starts) in vectors.zip(starts.chunks_exact(S::LEN / 8)) {
        let codes = s.and(s.high(s.load(classes)), s.spread(starts));
        for (pair, table) in pairs.iter_mut().zip(PAIRS) {
            *pair = s.add(*pair, s.look_up(table, codes));
        }
        let tnts = s.and(s.load(bytes), s.is(codes, code(Kind::Tnt)));
        let (low, high) = (s.low(tnts), s.high(tnts));
        let more = s.max(s.look_up(OUTCOMES[0], low), s.look_up(OUTCOMES[1], high));
        outcomes = s.add(outcomes, more);
        ones = s.add(ones, s.add(s.look_up(ONES, low), s.look_up(ONES, high)));
    }
    (pairs, outcomes, ones)
}
