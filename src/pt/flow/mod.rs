//! Events and code to the instructions that ran. Each event moves the flow just as far as it
//! proves, so nothing is reported that an interrupt may have kept from running.

mod block;
mod graph;
mod output;
mod returns;

pub use block::{Block, End, LONGEST_INSTRUCTION};
pub use output::{Context, Mark, Sink, Totals};
pub use returns::Returns;

use super::{
    code::{Code, Side},
    cursor::{Cause, Gap},
    events::{Event, Handler, Space},
    packet::Outcomes,
};
use graph::{AfterRun, Graph, Id, Run};

/// The most blocks that may run with no packet between them. It ends a loop of direct jumps.
const LONGEST_WALK: usize = 16 * 1024;
/// The most PIPs that may wait for a PSB+ to be confirmed.
const MAX_HELD: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// The next instruction is the first of [`Flow::at`].
    Running,
    /// As `Running`, but some outcomes came ahead of the TIP of the indirect branch there.
    Deferred(Outcomes),
    /// As `Running`, if a PSB+ is to be believed. By erratum BDM70 it can have an address though
    /// tracing is off, and then a TIP.PGE comes next.
    Unconfirmed,
    /// Control has left, and a TIP will say where to.
    Leaving,
    /// Branches are not being traced.
    Off,
    /// Code runs that is not wanted.
    Outside,
    /// The place is lost. Where code is missing, any address finds it again; otherwise the
    /// addresses are in doubt too, and it takes a PSB.
    Lost { until_psb: bool },
}

/// The [`Handler`] that follows the code.
pub struct Flow<C, S> {
    graph: Graph<C>,
    sink: S,
    context: Context,
    state: State,
    at: Id,
    /// The width of the code at the next address that is reported.
    bits: u8,
    returns: Returns,
    /// Whether `returns` lacks calls that were made while the place was lost.
    returns_partial: bool,
    /// Whether this processor defers TIPs, so that outcomes before one may belong after it.
    defers: bool,
    /// The PIPs that came while `Unconfirmed`.
    held: Vec<Space>,
    /// The gap that ends when an instruction is next decoded.
    open_gap: Option<Gap>,
    /// The blocks of the walk under way.
    path: Vec<Id>,
}

impl<C: Code, S: Sink> Flow<C, S> {
    pub fn new(code: C, sink: S) -> Self {
        Self {
            graph: Graph::new(code),
            sink,
            context: Context::default(),
            state: State::Off,
            at: 0,
            bits: 64,
            returns: Returns::default(),
            returns_partial: false,
            defers: false,
            held: Vec::new(),
            open_gap: None,
            path: Vec::new(),
        }
    }

    pub fn sink(&mut self) -> &mut S {
        &mut self.sink
    }

    /// After changing it, call [`Self::forget_code`].
    pub fn code(&mut self) -> &mut C {
        &mut self.graph.code
    }

    /// Forgets the code that was read, because it has changed.
    pub fn forget_code(&mut self) {
        let place = self.graph.blocks.get(self.at as usize).copied();
        self.graph.clear();
        self.at = place.map_or(0, |block| self.graph.find(self.space(), block.bits, block.ip));
    }

    /// Ends a region at `offset`. If a PSB+ follows, `next_ip` is its address.
    pub fn finish(&mut self, offset: u64, next_ip: Option<u64>) {
        if let Some(ip) = next_ip {
            self.catch_up(offset, ip);
        }
        self.discard_sync();
        self.close_gap(offset);
        self.state = State::Off;
        self.bits = 64;
        self.defers = false;
        self.context = Context::default();
    }

    #[inline(always)]
    fn space(&self) -> Space {
        self.context.space
    }

    fn mark(&mut self, mark: Mark) {
        self.sink.mark(mark, &self.context);
    }

    fn set_space(&mut self, space: Space) {
        self.context.space = space;
        self.mark(Mark::Paging);
    }

    /// Moves to `ip`, in the same space as before.
    #[inline(always)]
    fn go(&mut self, bits: u8, ip: u64) {
        self.at = match self.graph.recent(self.space(), bits, ip) {
            Some(id) => id,
            None => self.find(bits, ip),
        };
    }

    #[inline(never)]
    fn find(&mut self, bits: u8, ip: u64) -> Id {
        if self.graph.is_full() {
            self.forget_code();
        }
        self.graph.find(self.space(), bits, ip)
    }

    /// Takes up the flow at `ip`.
    #[inline(always)]
    fn start(&mut self, offset: u64, ip: u64, state: State) {
        if !self.graph.code.side().has(self.space()) {
            self.close_gap(offset);
            if self.state != State::Outside {
                self.mark(Mark::Paused);
            }
            self.forget_returns();
            self.state = State::Outside;
            return;
        }
        self.go(self.bits, ip);
        if self.open_gap.is_some() && self.graph.block(self.at).end == End::NoCode {
            self.state = State::Lost { until_psb: false };
            return;
        }
        self.close_gap(offset);
        self.state = state;
    }

    fn forget_returns(&mut self) {
        self.returns.clear();
        self.returns_partial = true;
    }

    #[cold]
    fn lose(&mut self, offset: u64, cause: Cause) {
        self.open_gap.get_or_insert(Gap { offset, bytes: 0, cause });
        self.forget_returns();
        self.held.clear();
        self.state = State::Lost { until_psb: !matches!(cause, Cause::NoCode(_)) };
    }

    #[cold]
    fn mismatch(&mut self, offset: u64) {
        let ip = self.graph.blocks.get(self.at as usize).map_or(0, |block| block.ip);
        self.lose(offset, Cause::Mismatch(ip));
    }

    #[inline]
    fn close_gap(&mut self, offset: u64) {
        if let Some(gap) = self.open_gap.take() {
            self.mark(Mark::Gap(Gap { bytes: offset.saturating_sub(gap.offset), ..gap }));
        }
    }

    /// Reports a block as run.
    #[inline]
    fn execute(&mut self, id: Id) {
        let block = self.graph.block(id);
        self.sink.block(block, &self.context);
        if block.end.is_call() {
            self.returns.push(block.next_ip());
        }
    }

    /// Runs the blocks that need no packet up to the first that `stop` accepts, and returns that
    /// one, not yet run. If there is none, the place is lost.
    #[inline(always)]
    fn walk(&mut self, offset: u64, stop: impl Fn(&Block) -> bool) -> Option<Block> {
        if self.graph.is_full() {
            self.forget_code();
        }
        self.path.clear();
        let mut id = self.at;
        let found = loop {
            let block = *self.graph.block(id);
            match block.end {
                _ if stop(&block) => break Ok(block),
                End::NoCode => break Err(Cause::NoCode(block.ip)),
                End::BadCode => break Err(Cause::BadCode(block.ip)),
                end if !end.is_direct() || self.path.len() == LONGEST_WALK => {
                    self.mismatch(offset);
                    return None;
                }
                _ => self.path.push(id),
            }
            id = self.graph.follow(self.space(), id, true).0;
        };
        for step in 0..self.path.len() {
            self.execute(self.path[step]);
        }
        self.at = id;
        found.inspect_err(|&cause| self.lose(offset, cause)).ok()
    }

    /// Runs up to the instruction at `ip`.
    fn walk_to(&mut self, offset: u64, ip: u64) -> bool {
        let last = self.walk(offset, |block| block.before(ip).is_some());
        if let Some(part) =
            last.and_then(|last| last.before(ip)).filter(|part| part.instructions > 0)
        {
            self.sink.block(&part, &self.context);
        }
        last.is_some()
    }

    /// Goes where the compressed return of the block `id` leads.
    #[inline(always)]
    fn take_return(&mut self, offset: u64, id: Id) {
        match self.returns.pop() {
            Some(ip) => self.go(self.graph.block(id).bits, ip),
            None if self.returns_partial => {
                self.lose(offset, Cause::NoCode(self.graph.block(id).next_ip()));
            }
            None => self.mismatch(offset),
        }
    }

    /// Takes the run for `outcomes`, which says what is left to do.
    #[inline(always)]
    fn take_run(&mut self, outcomes: u8) -> &Run {
        let (run, blocks) = self.graph.run(&self.context.space, self.at, outcomes);
        run.execute(blocks, &mut self.returns, |block| self.sink.block(block, &self.context));
        self.at = run.next;
        run
    }

    /// Goes on after a run that did not use its packet up.
    #[inline(never)]
    fn finish_outcomes(&mut self, offset: u64, mut then: AfterRun, mut rest: u8) {
        loop {
            match then {
                AfterRun::Done => return,
                AfterRun::More => {}
                AfterRun::Return => self.take_return(offset, self.at),
                AfterRun::Stuck => rest = self.step(offset, Outcomes(rest.into())).0 as u8,
            }
            if rest == 1 || self.state != State::Running {
                return;
            }
            let run = self.take_run(rest);
            then = run.then;
            rest = run.rest;
        }
    }

    /// Uses the oldest outcome without the help of a run, and returns the others.
    fn step(&mut self, offset: u64, outcomes: Outcomes) -> Outcomes {
        let (oldest, rest) = outcomes.split(1);
        let taken = oldest.taken() == 1;
        let branch =
            self.walk(offset, |block| block.end == End::Conditional || block.end.is_indirect());
        match branch.map(|block| block.end) {
            None => {}
            Some(End::Conditional) => {
                self.execute(self.at);
                self.at = self.graph.follow(self.space(), self.at, taken).0;
            }
            Some(End::Return) if taken => {
                self.execute(self.at);
                self.take_return(offset, self.at);
            }
            // The TIP of a return is never deferred.
            Some(End::Return) => self.mismatch(offset),
            Some(_) => {
                self.state = State::Deferred(outcomes);
                self.defers = true;
            }
        }
        rest
    }

    /// Believes the last PSB+, since something other than a TIP.PGE has followed it.
    #[inline]
    fn confirm_sync(&mut self, offset: u64) {
        if self.state == State::Unconfirmed {
            self.state = State::Running;
            for space in std::mem::take(&mut self.held) {
                self.paging(offset, space);
            }
        }
    }

    /// Disbelieves the last PSB+.
    #[inline]
    fn discard_sync(&mut self) {
        if self.state == State::Unconfirmed {
            self.state = State::Off;
            for space in std::mem::take(&mut self.held) {
                self.set_space(space);
            }
        }
    }

    #[inline(never)]
    fn outcomes_slow_path(&mut self, offset: u64, outcomes: Outcomes) {
        self.confirm_sync(offset);
        match self.state {
            State::Running => self.finish_outcomes(offset, AfterRun::More, outcomes.0 as u8),
            State::Deferred(older) if older.count() + outcomes.count() < 64 => {
                let joined = ((older.0 - 1) << outcomes.count()) + outcomes.0;
                self.state = State::Deferred(Outcomes(joined));
            }
            State::Outside | State::Lost { .. } => {}
            _ => self.mismatch(offset),
        }
    }

    /// Runs through the next indirect branch.
    #[inline(always)]
    fn leave(&mut self, offset: u64) {
        let &Run { then, next_returns, .. } = self.take_run(1);
        if then == AfterRun::Stuck {
            return self.leave_without_run(offset);
        }
        self.returns.drop_if(next_returns);
    }

    #[inline(never)]
    fn leave_without_run(&mut self, offset: u64) {
        if let Some(branch) = self.walk(offset, |block| block.end.is_indirect()) {
            self.execute(self.at);
            self.returns.drop_if(branch.end == End::Return);
        }
    }

    #[inline(never)]
    fn target_slow_path(&mut self, offset: u64, ip: Option<u64>) {
        self.confirm_sync(offset);
        let mut waiting = Outcomes::NONE;
        match self.state {
            State::Running => self.leave(offset),
            State::Deferred(outcomes) => {
                waiting = outcomes;
                self.leave(offset);
            }
            State::Off => self.mismatch(offset),
            _ => {}
        }
        match (self.state, ip) {
            (State::Lost { until_psb }, _) if until_psb || self.defers => {}
            (State::Outside, _) | (State::Lost { .. }, None) => {}
            (_, Some(ip)) => self.start(offset, ip, State::Running),
            (_, None) => self.mismatch(offset),
        }
        while waiting != Outcomes::NONE {
            let (oldest, later) = waiting.split(6);
            self.outcomes_slow_path(offset, oldest);
            waiting = later;
        }
    }

    fn paging(&mut self, offset: u64, space: Space) {
        if self.state == State::Unconfirmed && self.held.len() < MAX_HELD {
            return self.held.push(space);
        }
        self.confirm_sync(offset);
        match self.state {
            State::Running => {
                let cause =
                    self.walk(offset, |block| block.end == End::WriteCr3 || block.end.is_far());
                if let Some(block) = cause {
                    self.execute(self.at);
                    self.set_space(space);
                    if block.end.is_far() {
                        self.state = State::Leaving;
                    } else {
                        self.go(block.bits, block.next_ip());
                    }
                    return;
                }
            }
            State::Deferred(_) => self.mismatch(offset),
            State::Outside if self.graph.code.side().has(space) => self.state = State::Leaving,
            _ => {}
        }
        self.set_space(space);
    }

    fn disable(&mut self, offset: u64, target: Option<u64>) {
        self.confirm_sync(offset);
        match self.state {
            State::Running => {
                let last = self.walk(offset, |block| match block.end {
                    End::Jump | End::Call => target == Some(block.target()),
                    End::WriteCr3 => target.is_none(),
                    end => end == End::Conditional || end.is_indirect(),
                });
                if let Some(block) = last {
                    self.sink.block(&block, &self.context);
                    self.returns.drop_if(block.end == End::Return);
                }
            }
            State::Deferred(_) => self.mismatch(offset),
            _ => {}
        }
        if self.state != (State::Lost { until_psb: true }) {
            self.state = State::Off;
            self.mark(Mark::Paused);
        }
    }

    fn interrupt(&mut self, offset: u64, ip: u64) {
        self.confirm_sync(offset);
        if let State::Deferred(_) = self.state {
            self.mismatch(offset);
        } else if self.state == State::Running && self.walk_to(offset, ip) {
            self.mark(Mark::Interrupt(ip));
            self.state = State::Leaving;
        }
    }

    /// Runs up to the address that a PSB+ has, and returns whether the flow was there.
    fn catch_up(&mut self, offset: u64, ip: u64) -> bool {
        if self.state == State::Unconfirmed && self.graph.block(self.at).ip != ip {
            self.confirm_sync(offset);
        }
        self.discard_sync();
        if let State::Deferred(_) = self.state {
            self.mismatch(offset);
        }
        self.state == State::Running && self.walk_to(offset, ip)
    }

    fn synchronise(&mut self, offset: u64, ip: Option<u64>, space: Option<Space>) {
        let running = ip.is_some_and(|ip| self.catch_up(offset, ip));
        self.discard_sync();
        if let Some(space) = space {
            self.set_space(space);
        }
        // No return is compressed across a PSB.
        self.returns.clear();
        self.returns_partial = false;
        match ip {
            Some(ip) => {
                self.start(offset, ip, if running { State::Running } else { State::Unconfirmed })
            }
            None => self.state = State::Off,
        }
    }

    fn gap(&mut self, gap: Gap) {
        self.discard_sync();
        self.close_gap(gap.offset);
        if gap.cause == Cause::Overflow {
            self.mark(Mark::Overflow);
            if self.graph.code.side() != Side::Both {
                return self.lose(gap.offset, gap.cause);
            }
        }
        self.mark(Mark::Gap(gap));
        self.forget_returns();
        self.state = State::Off;
    }
}

impl<C: Code, S: Sink> Handler for Flow<C, S> {
    #[inline(always)]
    fn outcomes(&mut self, offset: u64, outcomes: Outcomes) {
        self.outcomes_slow_path(offset, outcomes);
    }

    /// What is slow or rare is left out of the loop, so that its state stays in registers.
    #[inline(always)]
    fn skim_outcomes(&mut self, offset: u64, bytes: &[u8]) -> usize {
        if !matches!(self.state, State::Running) {
            return 0;
        }
        let (mut used, mut at) = (0, self.at);
        while let Some(outcomes) = bytes.get(used).copied().and_then(Outcomes::of_short_tnt) {
            let Some(run) = self.graph.cached_run(at, outcomes.0 as u8) else { break };
            let ran = |block: &Block| self.sink.block(block, &self.context);
            run.execute(&self.graph.blocks, &mut self.returns, ran);
            at = run.next;
            if run.then != AfterRun::Done {
                self.at = at;
                self.finish_outcomes(offset + used as u64, run.then, run.rest);
                return used + 1;
            }
            used += 1;
        }
        self.at = at;
        used
    }

    #[inline(always)]
    fn target(&mut self, offset: u64, ip: Option<u64>) {
        if let (State::Running, Some(ip)) = (self.state, ip) {
            self.leave(offset);
            if matches!(self.state, State::Running) {
                return self.go(self.bits, ip);
            }
        }
        self.target_slow_path(offset, ip);
    }

    #[inline(always)]
    fn event(&mut self, offset: u64, event: Event) {
        match event {
            Event::Sync { ip, space } => self.synchronise(offset, ip, space),
            Event::Enable(ip) => {
                self.discard_sync();
                match self.state {
                    State::Lost { until_psb: true } => {}
                    State::Running | State::Deferred(_) => self.mismatch(offset),
                    _ => self.start(offset, ip, State::Running),
                }
            }
            Event::Disable(target) => self.disable(offset, target),
            Event::Interrupt(ip) => self.interrupt(offset, ip),
            Event::Paging(space) => self.paging(offset, space),
            Event::Mode(bits) => self.bits = bits,
            Event::Time(tsc) => self.context.tsc = Some(tsc),
            Event::Write(payload) => self.mark(Mark::Write(payload)),
            Event::Gap(gap) => self.gap(gap),
        }
    }
}
