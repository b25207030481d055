//! Packets to events: addresses are made whole, a FUP is joined to what it belongs to, a PSB+
//! becomes one statement of the processor's state, and timing packets become the time.

use super::{
    cursor::{Cause, Gap, Visitor},
    packet::{Ip, LONGEST, Outcomes, Packet, field},
    time::{Clock, Timing},
};

/// An address space, as a PIP names it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Space {
    /// Bits 51 to 5 of CR3. A trace of user mode alone has none.
    pub cr3: Option<u64>,
    /// Whether a guest runs (VMX non-root operation).
    pub guest: bool,
}

/// What the processor reported, apart from the branches that [`Handler`] has methods for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// A PSB+. Branches are being traced if it has an address.
    Sync {
        ip: Option<u64>,
        space: Option<Space>,
    },
    /// Branches are traced from this address on.
    Enable(u64),
    /// Tracing stops at a branch to this address, or after an [`Event::Interrupt`].
    Disable(Option<u64>),
    /// An interrupt, an exception, a VM exit or an abort came before the instruction here.
    Interrupt(u64),
    /// CR3 was written, or a guest was entered or left.
    Paging(Space),
    /// The code at the next address that is reported has this width.
    Mode(u8),
    /// The host's TSC has reached this value.
    Time(u64),
    /// The operand of a `ptwrite`.
    Write(u64),
    Gap(Gap),
}

/// What [`Events`] hands the events to, each with the offset of its packet.
pub trait Handler {
    /// One to six conditional branches or compressed returns.
    fn outcomes(&mut self, offset: u64, outcomes: Outcomes);
    /// A fast path: deals with as many as it likes of the one-byte TNTs that `bytes` start with,
    /// and returns their number.
    fn skim_outcomes(&mut self, _offset: u64, _bytes: &[u8]) -> usize {
        0
    }
    /// Where an indirect branch, a far transfer or an interrupt went.
    fn target(&mut self, offset: u64, ip: Option<u64>);
    fn event(&mut self, offset: u64, event: Event);
}

/// What the next FUP means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fup {
    Interrupt,
    /// It only locates the packet before it, and control does not move.
    Locates,
    /// Tracing goes on there after an overflow.
    Resumes,
}

/// The [`Visitor`] that makes events.
pub struct Events<H> {
    pub handler: H,
    pub clock: Clock,
    last_ip: u64,
    fup: Fup,
    /// The address and the space of the PSB+ that is being read.
    status: Option<(Option<u64>, Option<Space>)>,
}

impl<H: Handler> Events<H> {
    pub fn new(timing: Timing, handler: H) -> Self {
        Self { handler, clock: Clock::new(timing), last_ip: 0, fup: Fup::Interrupt, status: None }
    }

    /// Starts on another region.
    pub fn restart(&mut self, timing: Timing) {
        self.clock = Clock::new(timing);
        self.status = None;
    }

    #[inline(always)]
    fn expand(&mut self, ip: Ip) -> Option<u64> {
        let whole = ip.expand(self.last_ip);
        self.last_ip = whole.unwrap_or(self.last_ip);
        whole
    }

    #[inline(always)]
    fn announce_fup(&mut self, follows: bool) {
        if follows && self.status.is_none() && self.fup != Fup::Resumes {
            self.fup = Fup::Locates;
        }
    }

    #[inline(always)]
    fn tick(&mut self, offset: u64, packet: &Packet) {
        let before = self.clock.tsc();
        self.clock.packet(packet);
        if let Some(now) = self.clock.tsc().filter(|&now| Some(now) != before) {
            self.handler.event(offset, Event::Time(now));
        }
    }
}

impl<H: Handler> Visitor for Events<H> {
    #[inline(always)]
    fn packet(&mut self, offset: u64, packet: Packet) {
        let event = match packet {
            Packet::Tnt(mut rest) | Packet::LongTnt(mut rest) => {
                while rest != Outcomes::NONE {
                    let (oldest, later) = rest.split(6);
                    self.handler.outcomes(offset, oldest);
                    rest = later;
                }
                return;
            }
            Packet::Tip(ip) => {
                self.fup = Fup::Interrupt;
                let ip = self.expand(ip);
                return self.handler.target(offset, ip);
            }
            Packet::TipPge(ip) => {
                self.fup = Fup::Interrupt;
                let Some(ip) = self.expand(ip) else { return };
                Event::Enable(ip)
            }
            Packet::TipPgd(ip) => {
                self.fup = Fup::Interrupt;
                Event::Disable(self.expand(ip))
            }
            Packet::Fup(ip) => {
                let meaning = std::mem::replace(&mut self.fup, Fup::Interrupt);
                match (self.expand(ip), &mut self.status, meaning) {
                    (ip, Some(status), _) => return status.0 = ip,
                    (Some(ip), _, Fup::Interrupt) => Event::Interrupt(ip),
                    (Some(ip), _, Fup::Resumes) => Event::Enable(ip),
                    _ => return,
                }
            }
            Packet::Psb => {
                self.last_ip = 0;
                self.fup = Fup::Interrupt;
                self.status = Some((None, None));
                return self.clock.packet(&packet);
            }
            Packet::PsbEnd => {
                self.tick(offset, &packet);
                let Some((ip, space)) = self.status.take() else { return };
                Event::Sync { ip, space }
            }
            Packet::Pip { cr3, guest } => {
                self.tick(offset, &packet);
                let space = Space { cr3: Some(cr3), guest };
                match &mut self.status {
                    Some(status) => return status.1 = Some(space),
                    None => Event::Paging(space),
                }
            }
            Packet::ModeExec { long, big, .. } => {
                // With event tracing, a change of the interrupt flag is a MODE and a FUP.
                self.announce_fup(true);
                Event::Mode(if long { 64 } else { 16 << u8::from(big) })
            }
            Packet::ModeTsx { abort, .. } => return self.announce_fup(!abort),
            Packet::Ovf => {
                self.clock.overflow();
                self.fup = Fup::Resumes;
                self.status = None;
                Event::Gap(Gap { offset, bytes: 0, cause: Cause::Overflow })
            }
            Packet::Ptw { payload, fup, .. } => {
                self.announce_fup(fup);
                Event::Write(payload)
            }
            Packet::ExStop { fup } | Packet::Bep { fup } | Packet::Trig { fup, .. } => {
                return self.announce_fup(fup);
            }
            // IRET, RSM, VM entry and UIRET are instructions. Other kinds share an interrupt's FUP.
            Packet::Cfe { kind, fup, .. } => {
                return self.announce_fup(fup && matches!(kind, 2 | 4 | 7 | 13));
            }
            Packet::Tsc(_)
            | Packet::Tma { .. }
            | Packet::Mtc(_)
            | Packet::Cyc(_)
            | Packet::Cbr(_) => {
                return self.tick(offset, &packet);
            }
            _ => return,
        };
        self.handler.event(offset, event);
    }

    fn gap(&mut self, gap: Gap) {
        self.clock.interrupt();
        self.status = None;
        self.handler.event(gap.offset, Event::Gap(gap));
    }

    /// Nearly all packets are TNT, PAD or TIP.
    #[inline(always)]
    fn skim(&mut self, offset: u64, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while let Some(window) = rest.first_chunk::<LONGEST>() {
            let (header, offset) = (window[0], offset + (bytes.len() - rest.len()) as u64);
            let len = if header == 0 {
                u128::from_le_bytes(*window).trailing_zeros() as usize / 8
            } else if let Some(outcomes) = Outcomes::of_short_tnt(header) {
                let used = self.handler.skim_outcomes(offset, rest);
                if used == 0 {
                    self.handler.outcomes(offset, outcomes);
                }
                used.max(1)
            } else if let (0x0d, Some(len)) = (header & 0x1f, Ip::payload_len(header >> 5)) {
                self.fup = Fup::Interrupt;
                let ip = self.expand(Ip::read(header, field(window, 1, 8)));
                self.handler.target(offset, ip);
                1 + len
            } else {
                break;
            };
            rest = &rest[len..];
        }
        bytes.len() - rest.len()
    }
}
