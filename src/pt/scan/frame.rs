//! Framing with no branch on the data. Every byte points at the packet after its own. Pointer
//! doubling then says, for each byte of a 16-byte lane, which bytes a walk from it visits and where
//! it leaves the lane. So the true walk takes one step for each lane.

use super::{classify::classify, scratch::Scratch, vector::Simd};

const LANE: usize = 16;
/// A pointer is a place in its lane plus this, so that one past the lane has the top bit set.
const BIAS: u8 = 0x70;
const PLACES: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
/// A byte has a bit for each place in half a lane, so the halves are walked apart at first.
const BITS: [u8; 16] = [1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128];
const FIRST_HALF: [u8; 16] = (u64::MAX as u128).to_le_bytes();

/// For a walk from each byte: the places that it visits in the lane's first half, those in the
/// second, and the place at which it enters the next lane.
#[inline(always)]
fn walks<S: Simd>(s: S, classes: S::V) -> [S::V; 3] {
    let (places, payload) = (s.lanes(PLACES), s.low(classes));
    let next = s.add(payload, s.add(places, s.all(BIAS + 1)));
    let leaves_half = s.add(payload, s.add(s.and(places, s.all(7)), s.all(BIAS + 8 + 1)));
    // The last packet of a half points at itself.
    let mut jumps = s.select(leaves_half, places, next);
    let mut visited = s.lanes(BITS);
    for _ in 0..3 {
        visited = s.or(visited, s.pick(visited, jumps));
        jumps = s.pick(jumps, jumps);
    }
    let after_half = s.pick(next, jumps);
    let in_first = s.and(visited, s.lanes(FIRST_HALF));
    let in_second = s.pick(visited, s.select(s.lanes(FIRST_HALF), after_half, places));
    // Pointers only grow, and one past the lane picks 0.
    let after_lane = s.max(after_half, s.pick(after_half, after_half));
    [in_first, in_second, s.low(after_lane)]
}

/// Fills in `scratch` for the first `len` of `bytes`, whose first packet is at `entry`. Returns
/// how far past them the last packet ends. It reads a vector and a byte more.
#[inline(always)]
pub fn frame<S: Simd>(
    s: S,
    bytes: &[u8],
    len: usize,
    wanted: [u8; 16],
    mut entry: u8,
    scratch: &mut Scratch,
) -> u8 {
    let tables = &mut scratch.walks;
    // Each turn classifies the next vector, which keeps the processor busy during the walk.
    let mut next = classify(s, s.load(bytes), s.load(&bytes[1..]), wanted);
    let later = &bytes[S::LEN..];
    let inputs = later[..len].chunks_exact(S::LEN).zip(later[1..=len].chunks_exact(S::LEN));
    let bitmaps =
        scratch.marks.chunks_exact_mut(S::LEN / 8).zip(scratch.starts.chunks_exact_mut(S::LEN / 8));
    let outputs = scratch.classes.chunks_exact_mut(S::LEN).zip(bitmaps);
    for ((headers, seconds), (stored, (marks, starts))) in inputs.zip(outputs) {
        let (classes, marked) = next;
        next = classify(s, s.load(headers), s.load(seconds), wanted);
        s.store(stored, classes);
        marks.copy_from_slice(&marked.to_le_bytes()[..S::LEN / 8]);
        for (table, walks) in tables.iter_mut().zip(walks(s, classes)) {
            s.store(table, walks);
        }
        for lane in 0..S::LEN / LANE {
            let at = lane * LANE + usize::from(entry);
            starts[2 * lane] = tables[0][at];
            starts[2 * lane + 1] = tables[1][at];
            entry = tables[2][at];
        }
    }
    entry
}
