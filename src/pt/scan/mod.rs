//! Frames and counts packets many bytes at a time, with the widest vector instructions that the
//! processor has, and decodes only those that the caller wants. Rare packets, damage and the
//! last bytes are left to the ordinary decoder.

mod classify;
mod frame;
mod scratch;
mod tally;
mod vector;

pub use tally::Counts;

use super::{
    cursor::{Gap, Visitor},
    packet::{self, Items, Kinds, Packet},
};
use scratch::{CHUNK, Scratch, WORD};
use vector::{Avx2, Avx512, Simd};

/// The instructions to scan with. Only those that this processor has can be named.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Scalar,
    Avx2(Avx2),
    Avx512(Avx512),
}

impl Engine {
    /// All that work here, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        let vectors = [Avx2::detect().map(Self::Avx2), Avx512::detect().map(Self::Avx512)];
        [Self::Scalar].into_iter().chain(vectors.into_iter().flatten())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Scalar)
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2(_) => "AVX2",
            Self::Avx512(_) => "AVX-512",
        }
    }
}

/// A [`Visitor`] that passes the wanted packets on to another, and if `COUNT`, counts them all.
pub struct Scanner<V, const COUNT: bool> {
    engine: Engine,
    wanted: Kinds,
    wanted_by_code: [u8; 16],
    counts: Counts,
    scratch: Box<Scratch>,
    pub inner: V,
}

impl<V: Visitor, const COUNT: bool> Scanner<V, COUNT> {
    pub fn new(engine: Engine, wanted: Kinds, inner: V) -> Self {
        let (counts, scratch) = (Counts::default(), Box::default());
        Self { engine, wanted, wanted_by_code: classify::by_code(wanted), counts, scratch, inner }
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// Returns the length of the packets that were framed. They end before the first rare one.
    #[inline(never)]
    fn skim_chunks<S: Simd>(&mut self, s: S, offset: u64, bytes: &[u8]) -> usize {
        // What is left holds the rest of any packet, and all that framing reads ahead.
        let end = bytes.len().saturating_sub(WORD + 1) / WORD * WORD;
        let (mut base, mut entry) = (0, 0);
        while base < end {
            // Chunks start small, since what follows a rare packet is done again.
            let len = base.clamp(WORD, CHUNK).min(end - base);
            let (bytes, scratch) = (&bytes[base..], &mut *self.scratch);
            entry = s.run(
                #[inline(always)]
                || frame::frame(s, bytes, len, self.wanted_by_code, entry, scratch),
            );
            let framed = self.decode_marked(offset + base as u64, bytes, len);
            if COUNT {
                s.run(
                    #[inline(always)]
                    || tally::count(s, bytes, framed, &mut self.scratch, &mut self.counts),
                );
            }
            if framed < len {
                return base + framed;
            }
            base += len;
        }
        base + usize::from(entry)
    }

    /// Decodes the marked packets of a chunk of `len` bytes. Returns the place of the first that
    /// is not what its class says, or else `len`.
    #[inline(never)]
    fn decode_marked(&mut self, offset: u64, bytes: &[u8], len: usize) -> usize {
        let Scratch { classes, marks, starts, .. } = &*self.scratch;
        let words = marks[..len / 8].as_chunks().0.iter().zip(starts.as_chunks().0);
        for (index, (marks, starts)) in words.enumerate() {
            let mut marked = u64::from_le_bytes(*marks) & u64::from_le_bytes(*starts);
            while marked != 0 {
                let at = index * WORD + marked.trailing_zeros() as usize;
                let Ok((packet, len)) = packet::decode(&bytes[at..], Items::None) else {
                    return at;
                };
                if classify::class(packet.kind(), len as u8) != classes[at] {
                    return at;
                }
                if self.wanted.contains(packet.kind()) {
                    self.inner.packet(offset + at as u64, packet);
                }
                marked &= marked - 1;
            }
        }
        len
    }
}

impl<V: Visitor, const COUNT: bool> Visitor for Scanner<V, COUNT> {
    #[inline(always)]
    fn packet(&mut self, offset: u64, packet: Packet) {
        if COUNT {
            self.counts.add(&packet);
        }
        if self.wanted.contains(packet.kind()) {
            self.inner.packet(offset, packet);
        }
    }

    fn gap(&mut self, gap: Gap) {
        self.inner.gap(gap);
    }

    #[inline(always)]
    fn skim(&mut self, offset: u64, bytes: &[u8]) -> usize {
        match self.engine {
            Engine::Scalar => 0,
            Engine::Avx2(s) => self.skim_chunks(s, offset, bytes),
            Engine::Avx512(s) => self.skim_chunks(s, offset, bytes),
        }
    }
}
