//! Decodes one vCPU's PT records in the order in which a trace has them.

use super::Pages;
use crate::{
    pt::{
        cursor::Cursor,
        events::Events,
        flow::{Flow, Sink},
        time::{Timing, TscScale},
    },
    trace::PtData,
};

/// How to read the timing packets of `data` as the trace's time.
pub fn timing(data: &PtData) -> Timing {
    Timing {
        scale: Some(TscScale { mult: data.tsc_mult, shift: data.tsc_shift, zero: data.tsc_zero }),
        mtc_period: data.mtc_period,
        crystal_ratio: data.crystal_ratio,
        nominal_ratio: data.nominal_ratio,
        guest_offset: data.tsc_offset,
        host_span: None,
    }
}

/// The decoder of one vCPU.
pub struct Replay<S> {
    pages: Pages,
    /// Of the code that the decoder has cached.
    version: u64,
    cursor: Cursor,
    events: Box<Events<Flow<Pages, S>>>,
}

impl<S: Sink> Replay<S> {
    /// A decoder takes most of a megabyte, and no guest of ours has more vCPUs than this.
    pub const MAX_VCPUS: usize = 256;

    pub fn new(pages: Pages, sink: S) -> Self {
        let events = Box::new(Events::new(Timing::default(), Flow::new(pages.clone(), sink)));
        Self { pages, version: 0, cursor: Cursor::new(0), events }
    }

    pub fn sink(&mut self) -> &mut S {
        self.events.handler.sink()
    }

    pub fn feed(&mut self, data: &PtData) {
        if data.after_loss {
            self.finish();
        }
        let version = self.pages.prepare(data.root_mask);
        if std::mem::replace(&mut self.version, version) != version {
            self.events.handler.forget_code();
        }
        self.events.clock.timing = timing(data);
        self.cursor.feed(&data.bytes, &mut *self.events);
    }

    /// No more packets join on to those so far.
    pub fn finish(&mut self) {
        let end = self.cursor.finish(false, &mut *self.events);
        self.events.handler.finish(end, None);
        self.events.restart(Timing::default());
    }
}
