//! What the flow decoder gives out.

use super::block::Block;
use crate::pt::{
    cursor::{Gap, Losses},
    events::Space,
};

/// Where and when a block ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Context {
    pub space: Space,
    /// The host's TSC at the last timing packet before the packet that shows that the block ran.
    pub tsc: Option<u64>,
}

/// Something between two blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    /// The flow was taken away from the instruction at this address.
    Interrupt(u64),
    /// What follows was not traced, or not wanted.
    Paused,
    /// A PIP named the context's space, which need not be a new one.
    Paging,
    /// The operand of a `ptwrite`.
    Write(u64),
    /// The processor dropped packets here. A [`Mark::Gap`] follows once the flow is found again.
    Overflow,
    Gap(Gap),
}

/// Takes the flow, in the order in which it ran.
pub trait Sink {
    fn block(&mut self, block: &Block, context: &Context);
    fn mark(&mut self, mark: Mark, context: &Context);
}

/// The [`Sink`] that only counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub instructions: u64,
    pub losses: Losses,
}

impl Totals {
    pub fn merge(&mut self, later: Self) {
        self.instructions += later.instructions;
        self.losses.merge(later.losses);
    }
}

impl Sink for Totals {
    #[inline(always)]
    fn block(&mut self, block: &Block, _: &Context) {
        self.instructions += u64::from(block.instructions);
    }

    #[inline(always)]
    fn mark(&mut self, mark: Mark, _: &Context) {
        if let Mark::Gap(gap) = mark {
            self.losses.add(gap);
        }
    }
}
