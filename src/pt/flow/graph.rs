//! The cache that makes flow decoding fast: each block is disassembled once and linked to its
//! successors, and the blocks that a TNT packet leads through are remembered as one run.

use super::{
    block::{Block, End, LONGEST_BLOCK},
    returns::Returns,
};
use crate::{
    pt::{code::Code, events::Space, packet::Outcomes},
    x86::VirtAddr,
};
use rustc_hash::FxHashMap;

/// An index into the graph's blocks.
pub type Id = u32;
const NONE: Id = !0;

/// The graph starts anew beyond this many blocks, about 20 MiB.
const MAX_BLOCKS: usize = 200_000;
const RUN_BLOCKS: usize = 12;
const RUNS: usize = 1 << 13;
const RECENT: usize = 1 << 11;

/// The code that a block is from: a guest's or the host's, one space's or common to all, and
/// its width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Owner(u64);

impl Owner {
    const COMMON: u64 = 1 << 3;

    #[inline(always)]
    fn of(space: Space, bits: u8) -> Self {
        let root = space.cr3.map_or(0, |cr3| cr3 << 3 | 1 << 5);
        Self(root | u64::from(space.guest) << 4 | u64::from(bits >> 4))
    }

    fn common(self) -> Self {
        Self(self.0 & 0x17 | Self::COMMON)
    }

    fn is_common(self) -> bool {
        self.0 & Self::COMMON != 0
    }
}

struct Links {
    /// The next block if the branch is not taken, and if it is.
    next: [Id; 2],
    common: bool,
}

/// What is left to do after a [`Run`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AfterRun {
    /// Nothing: the packet is used up.
    Done,
    /// Go on with [`Run::rest`].
    More,
    /// The last block is a compressed return; go on with [`Run::rest`] where it leads.
    Return,
    /// The run is empty, and the next step has to be taken with care.
    Stuck,
}

/// The blocks that one packet leads through from one block. It fills a cache line.
#[derive(Debug, Clone, Copy)]
#[repr(align(64))]
pub struct Run {
    blocks: [Id; RUN_BLOCKS],
    key: u32,
    pub next: Id,
    /// A bit for each of `blocks` that ends in a call.
    calls: u16,
    len: u8,
    pub rest: u8,
    pub then: AfterRun,
    /// Whether the block `next` ends in a return.
    pub next_returns: bool,
}

impl Run {
    const EMPTY: Self = Self {
        blocks: [0; RUN_BLOCKS],
        key: 0,
        next: 0,
        calls: 0,
        len: 0,
        rest: 1,
        then: AfterRun::Stuck,
        next_returns: false,
    };

    /// Gives `ran` each of its blocks, and stacks their calls.
    #[inline(always)]
    pub fn execute(&self, blocks: &[Block], returns: &mut Returns, mut ran: impl FnMut(&Block)) {
        for &id in self.blocks.iter().take(self.len.into()) {
            ran(&blocks[id as usize]);
        }
        let mut calls = self.calls;
        while calls != 0 {
            let id = self.blocks[calls.trailing_zeros() as usize];
            returns.push(blocks[id as usize].next_ip());
            calls &= calls - 1;
        }
    }
}

/// The known blocks of some [`Code`].
pub struct Graph<C> {
    pub code: C,
    pub blocks: Vec<Block>,
    links: Vec<Links>,
    index: FxHashMap<(u64, Owner), Id>,
    /// In front of `index`, and by the asking space even for common code.
    recent: Box<[(u64, Owner, Id); RECENT]>,
    runs: Box<[Run; RUNS]>,
}

/// Made on the heap, since a thread's stack is small.
fn table<T: Clone, const N: usize>(entry: T) -> Box<[T; N]> {
    vec![entry; N].try_into().unwrap_or_else(|_| unreachable!("the vector has N entries"))
}

impl<C: Code> Graph<C> {
    pub fn new(code: C) -> Self {
        let (recent, runs) = (table((0, Owner(0), NONE)), table(Run::EMPTY));
        Self {
            code,
            blocks: Vec::new(),
            links: Vec::new(),
            index: FxHashMap::default(),
            recent,
            runs,
        }
    }

    pub fn is_full(&self) -> bool {
        self.blocks.len() > MAX_BLOCKS
    }

    /// Forgets every block, which makes every [`Id`] invalid.
    pub fn clear(&mut self) {
        self.blocks.clear();
        self.links.clear();
        self.index.clear();
        self.recent.fill((0, Owner(0), NONE));
        for run in self.runs.iter_mut() {
            run.key = 0;
        }
    }

    #[inline(always)]
    pub fn block(&self, id: Id) -> &Block {
        &self.blocks[id as usize]
    }

    /// The block at `ip`, if it was asked for lately.
    #[inline(always)]
    pub fn recent(&self, space: Space, bits: u8, ip: u64) -> Option<Id> {
        let owner = Owner::of(space, bits);
        let (known_ip, known_owner, id) = self.recent[Self::recent_slot(ip, owner)];
        (known_ip == ip && known_owner == owner).then_some(id)
    }

    #[inline(always)]
    fn recent_slot(ip: u64, owner: Owner) -> usize {
        ((ip ^ owner.0).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT.ilog2())) as usize
    }

    /// The block at `ip`.
    pub fn find(&mut self, space: Space, bits: u8, ip: u64) -> Id {
        let asking = Owner::of(space, bits);
        let owner = if self.code.is_common(ip) { asking.common() } else { asking };
        let id = *self.index.entry((ip, owner)).or_insert_with(|| {
            let mut bytes = [0; LONGEST_BLOCK];
            let len = self.code.read(space, ip, &mut bytes);
            // The next page may have another owner.
            let limit = VirtAddr(ip).left_in_page() as usize;
            self.blocks.push(Block::decode(ip, bits, &bytes[..len], limit));
            self.links.push(Links { next: [NONE; 2], common: owner.is_common() });
            (self.blocks.len() - 1) as Id
        });
        self.recent[Self::recent_slot(ip, asking)] = (ip, asking, id);
        id
    }

    /// The block after `id`, and whether it is the same in every space that has `id`.
    #[inline]
    pub fn follow(&mut self, space: Space, id: Id, taken: bool) -> (Id, bool) {
        let known = self.links[id as usize].next[usize::from(taken)];
        if known != NONE {
            return (known, true);
        }
        let block = self.block(id);
        let next =
            self.find(space, block.bits, if taken { block.target() } else { block.next_ip() });
        let lasting = !self.links[id as usize].common || self.links[next as usize].common;
        if lasting {
            self.links[id as usize].next[usize::from(taken)] = next;
        }
        (next, lasting)
    }

    /// The run from `id` for up to six outcomes; for none, the run through the next indirect branch.
    #[inline(always)]
    pub fn run(&mut self, space: &Space, id: Id, outcomes: u8) -> (&Run, &[Block]) {
        let (slot, key) = Self::run_slot(id, outcomes);
        if self.runs[slot].key != key {
            self.add_run(*space, id, outcomes);
        }
        (&self.runs[slot], &self.blocks)
    }

    /// The same, if it is cached.
    #[inline(always)]
    pub fn cached_run(&self, id: Id, outcomes: u8) -> Option<&Run> {
        let (slot, key) = Self::run_slot(id, outcomes);
        Some(&self.runs[slot]).filter(|run| run.key == key)
    }

    /// Each run waits for the `id` that the last one gives. Ids are consecutive, and need no hash.
    #[inline(always)]
    fn run_slot(id: Id, outcomes: u8) -> (usize, u32) {
        ((id as usize ^ (65 * usize::from(outcomes))) % RUNS, id << 7 | u32::from(outcomes))
    }

    #[inline(never)]
    fn add_run(&mut self, space: Space, id: Id, outcomes: u8) {
        let (slot, key) = Self::run_slot(id, outcomes);
        self.runs[slot] = Run { key, ..self.trace_run(space, id, Outcomes(outcomes.into())) };
    }

    fn trace_run(&mut self, space: Space, mut id: Id, mut rest: Outcomes) -> Run {
        let to_indirect = rest == Outcomes::NONE;
        // `kept` ends at the last block that the packet proves to have run.
        let (mut run, mut kept) = (Run::EMPTY, (0, id, rest, AfterRun::Stuck));
        for len in 1..=RUN_BLOCKS {
            let end = self.block(id).end;
            run.blocks[len - 1] = id;
            run.calls |= u16::from(end.is_call()) << (len - 1);
            let (oldest, later) = rest.split(1);
            let taken = oldest.taken() == 1;
            if to_indirect && end.is_indirect() {
                kept = (len, id, rest, AfterRun::Done);
                break;
            } else if end == End::Return && taken {
                kept = (len, id, later, AfterRun::Return);
                break;
            } else if !end.is_direct() && (to_indirect || end != End::Conditional) {
                break;
            }
            let (next, true) = self.follow(space, id, end.is_direct() || taken) else { break };
            id = next;
            if end == End::Conditional {
                rest = later;
                if rest == Outcomes::NONE {
                    kept = (len, id, rest, AfterRun::Done);
                    break;
                }
                kept = (len, id, rest, AfterRun::More);
            }
        }
        let (len, next, rest, then) = kept;
        Run {
            len: len as u8,
            calls: run.calls & ((1 << len) - 1),
            next,
            rest: rest.0 as u8,
            then,
            next_returns: self.block(next).end == End::Return,
            ..run
        }
    }
}
