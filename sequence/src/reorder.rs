//! Puts one channel's datagrams in the order that they were sent, each once.
//!
//! The engine says what each arrival is. This only holds them: while a number is missing, all that
//! follows waits for it, on every port, as long as its gap stays open.

use std::collections::VecDeque;

use dz_wire::{Envelope, PortRole, SECOND};
use serde::{Deserialize, Serialize};

use crate::facts::{Fit, Placement, Taken};
use crate::limits::is_due;

/// The engine's ordinals start at 1.
const UNKNOWN_ERA: u32 = 0;

/// What comes next of a channel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step<'a, T> {
    /// The publisher began again. This is the era's first datagram, which has yet to come.
    NewEra(&'a T),
    /// These numbers, the first and the last, did not come in turn. That is known at this datagram.
    Gap {
        missing: (u64, u64),
        before: &'a T,
    },
    Datagram(T),
    /// Its turn has passed.
    Late(T),
    /// Another had its number: the `original`, or if that is unset one that this era has given out.
    Duplicate {
        copy: T,
        original: Option<&'a T>,
    },
    /// A duplicate from an era that is over.
    OldCopy(T),
    Stray(T),
    /// Nothing was watched from this time.
    Blind {
        from_ns: u64,
    },
}

/// The part of an envelope that orders it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Numbering {
    pub port: u16,
    pub role: PortRole,
    pub session: u64,
    pub seq: u64,
    /// The number after its last.
    pub end: u64,
    pub send_ns: Option<u64>,
}

impl From<&Envelope> for Numbering {
    #[inline(always)]
    fn from(envelope: &Envelope) -> Self {
        let Envelope { destination, role, session, seq, send_ns, .. } = *envelope;
        Self { port: destination.port(), role, session, seq, end: envelope.end(), send_ns }
    }
}

/// How long datagrams wait, besides for as long as a gap is open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Patience {
    /// A port's first datagram waits for lower numbers until either of these is passed. Nothing is
    /// known to be missing there, so it need not wait as long as a gap does.
    pub first_datagrams: usize,
    pub first_ns: u64,
    /// With more than this waiting, a missing datagram is given up early.
    pub bytes: usize,
}

/// A datagram that an earlier release left waiting.
pub struct Resumed<T> {
    pub numbering: Numbering,
    pub since_ns: u64,
    pub bytes: usize,
    pub item: T,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Waiting<T> {
    numbering: Numbering,
    placement: Placement,
    /// Ports take turns by this: its position, or that of the datagram that it was put before.
    turn: u64,
    /// On the engine's clock.
    since_ns: u64,
    bytes: usize,
    item: T,
}

/// Where a port stands in the channel's era.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Standing {
    /// Nothing of it has been given out, so what came before is unknown.
    Unheard,
    /// Another port began the era, and this one has not followed yet.
    Behind,
    Current,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Port<T> {
    /// `None` for the first port that comes with this role.
    number: Option<u16>,
    role: PortRole,
    standing: Standing,
    /// The engine's ordinal of the era that it last gave out, once that is known.
    era: Option<u32>,
    next: u64,
    /// In order of era and number.
    queue: VecDeque<Waiting<T>>,
}

impl<T> Port<T> {
    fn new(role: PortRole, standing: Standing, next: u64) -> Self {
        Self { number: None, role, standing, era: None, next, queue: VecDeque::new() }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct ChannelEra {
    session: u64,
    /// The send time of its first datagram.
    began_ns: Option<u64>,
    /// It followed another, so its numbers start at 0.
    is_whole: bool,
}

/// Holds one `T` for each datagram that waits. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reorder<T> {
    ports: Vec<Port<T>>,
    era: Option<ChannelEra>,
    shares_counter: bool,
    /// Those that the engine has not placed yet, in order of arrival.
    unplaced: Vec<Waiting<T>>,
    /// Those that get no turn.
    passed_over: VecDeque<Waiting<T>>,
    /// Each blind time's slot, and when it began.
    blind: VecDeque<(u64, u64)>,
    /// Of all that waits.
    bytes: usize,
    patience: Patience,
    /// When the gap opened that all is waiting behind, unless something since may have changed that.
    #[serde(skip)]
    stalled_since_ns: Option<u64>,
}

impl<T> Default for Reorder<T> {
    fn default() -> Self {
        Self::new(Patience { first_datagrams: 8, first_ns: SECOND / 2, bytes: 64 << 20 })
    }
}

impl<T> Reorder<T> {
    pub fn new(patience: Patience) -> Self {
        let (ports, era, shares_counter, unplaced, passed_over, blind, bytes) = Default::default();
        let stalled_since_ns = None;
        Self {
            ports,
            era,
            shares_counter,
            unplaced,
            passed_over,
            blind,
            bytes,
            patience,
            stalled_since_ns,
        }
    }

    /// One that has given out the numbers of `session` below each role's `next`.
    pub fn resuming(
        session: u64,
        began_ns: Option<u64>,
        next: impl Iterator<Item = (PortRole, u64)>,
    ) -> Self {
        let ports = next.map(|(role, next)| Port::new(role, Standing::Current, next)).collect();
        let era = Some(ChannelEra { session, began_ns, is_whole: false });
        Self { ports, era, ..Self::default() }
    }

    /// Adds one that was waiting then. They must come in order.
    pub fn resume(&mut self, Resumed { numbering, since_ns, bytes, item }: Resumed<T>) {
        let placement =
            Placement { position: 0, era: UNKNOWN_ERA, fit: Fit::Reordered, is_superseded: false };
        let port = self.port_of(&numbering);
        let waiting = Waiting { numbering, placement, turn: 0, since_ns, bytes, item };
        self.ports[port].queue.push_back(waiting);
        self.bytes += bytes;
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Whether it is plain that [`Self::release`] would give out nothing.
    #[inline(always)]
    pub fn is_stalled(&self, now_ns: u64) -> bool {
        self.stalled_since_ns.is_some_and(|since_ns| !is_due(since_ns, now_ns))
            && self.bytes <= self.patience.bytes
            && self.passed_over.is_empty()
    }

    /// True if the arrival is next and nothing waits, so that it can be used at once. Otherwise
    /// [`Self::hold`] it.
    #[inline(always)]
    pub fn pass(&mut self, it: &Numbering, taken: &Taken) -> bool {
        if self.shares_counter != taken.shares_counter {
            (self.shares_counter, self.stalled_since_ns) = (taken.shares_counter, None);
        }
        let Some(at) = self.ports.iter().position(|port| port.number == Some(it.port)) else {
            return false;
        };
        let port = &self.ports[at];
        let is_next = self.bytes == 0
            && port.standing == Standing::Current
            && taken.next_in_era.is_some()
            && taken.next_in_era == port.era
            && (port.next == it.seq || self.expected(at) == Some(it.seq));
        if is_next {
            self.ports[at].next = it.end;
        }
        is_next
    }

    /// Keeps an arrival, which takes `bytes`, until [`Self::release`] gives it out.
    #[inline]
    pub fn hold(&mut self, numbering: Numbering, taken: &Taken, bytes: usize, item: T) {
        let (position, bytes) = (taken.position, bytes + size_of::<Waiting<T>>());
        let (era, since_ns) = (taken.next_in_era.unwrap_or(UNKNOWN_ERA), taken.now_ns);
        let placement = Placement { position, era, fit: Fit::InOrder, is_superseded: false };
        let waiting = Waiting { numbering, placement, turn: position, since_ns, bytes, item };
        self.bytes += bytes;
        match taken.next_in_era {
            Some(_) => self.enqueue(waiting),
            None => self.unplaced.push(waiting),
        }
    }

    /// Takes the engine's word on an arrival. `now_ns` is on the engine's clock.
    pub fn place(&mut self, placement: Placement, now_ns: u64) {
        let is_it = |it: &Waiting<T>| it.placement.position == placement.position;
        let found = match self.unplaced.iter().position(is_it) {
            Some(at) => Some(self.unplaced.remove(at)),
            None if placement.fit != Fit::Stray => None,
            // It was taken for the highest of its port.
            None => self.ports.iter_mut().find_map(|port| {
                let at = port.queue.iter().rposition(is_it)?;
                port.queue.remove(at)
            }),
        };
        let Some(found) = found else { return };
        let waiting = Waiting { placement, since_ns: now_ns, ..found };
        match placement.fit {
            Fit::Late | Fit::Stray | Fit::Duplicate => self.passed_over.push_back(waiting),
            Fit::InOrder | Fit::Reordered => self.enqueue(waiting),
        }
    }

    #[inline(always)]
    fn enqueue(&mut self, mut waiting: Waiting<T>) {
        let port = self.port_of(&waiting.numbering);
        let queue = &mut self.ports[port].queue;
        let is_before = |it: &Waiting<T>| match it.placement.era {
            UNKNOWN_ERA if it.numbering.session != waiting.numbering.session => true,
            UNKNOWN_ERA => it.numbering.seq <= waiting.numbering.seq,
            era => (era, it.numbering.seq) <= (waiting.placement.era, waiting.numbering.seq),
        };
        if queue.back().is_some_and(is_before) {
            return queue.push_back(waiting);
        }
        let at = queue.partition_point(is_before);
        if let Some(next) = queue.get(at) {
            (waiting.turn, waiting.since_ns) = (next.turn.min(waiting.turn), next.since_ns);
        }
        queue.insert(at, waiting);
        self.stalled_since_ns = None;
    }

    /// Nothing was watched from `from_ns` until `slot`.
    pub fn blind(&mut self, slot: u64, from_ns: u64) {
        if self.blind.back().is_none_or(|(latest, _)| *latest != slot) {
            self.blind.push_back((slot, from_ns));
            (self.bytes, self.stalled_since_ns) = (self.bytes + 1, None);
        }
    }

    /// Gives out what need not wait any longer; with no time, everything.
    pub fn release(&mut self, now_ns: Option<u64>, mut step: impl FnMut(Step<'_, T>)) {
        while let Some(it) = self.passed_over.pop_front() {
            self.bytes -= it.bytes;
            match it.placement.fit {
                Fit::Duplicate => self.pass_over_copy(it, &mut step),
                Fit::Stray => step(Step::Stray(it.item)),
                _ => step(Step::Late(it.item)),
            }
        }
        self.stalled_since_ns = None;
        while self.bytes > 0 {
            let now_ns = now_ns.filter(|_| self.bytes <= self.patience.bytes);
            let at = self.next_port();
            let turn = at.map_or(u64::MAX, |at| self.ports[at].queue[0].turn);
            let unplaced = self.unplaced.first().map(|it| it.turn).filter(|_| now_ns.is_some());
            let turn_or_unplaced = turn.min(unplaced.unwrap_or(u64::MAX));
            if let Some((_, from_ns)) = self.blind.pop_front_if(|it| it.0 <= turn_or_unplaced) {
                self.bytes -= 1;
                step(Step::Blind { from_ns });
                continue;
            }
            let Some(at) = at.filter(|_| turn == turn_or_unplaced) else { return };
            if !self.release_head(at, now_ns, &mut step) {
                return;
            }
        }
    }

    fn pass_over_copy(&mut self, copy: Waiting<T>, step: &mut impl FnMut(Step<'_, T>)) {
        let at = self.port_of(&copy.numbering);
        let (port, place) =
            (&self.ports[at], |it: &Waiting<T>| (it.placement.era, it.numbering.seq));
        let may_wait = port.queue.front().is_some_and(|it| place(it) <= place(&copy));
        let found = may_wait.then(|| port.queue.binary_search_by_key(&place(&copy), place));
        let original = found.and_then(Result::ok).map(|at| &port.queue[at].item);
        let is_current = port.standing == Standing::Current
            && port.era.is_none_or(|era| era == copy.placement.era);
        if original.is_some() || is_current {
            step(Step::Duplicate { copy: copy.item, original });
        } else {
            step(Step::OldCopy(copy.item));
        }
    }

    /// False if the first that waits on this port has to wait on.
    fn release_head(
        &mut self,
        at: usize,
        now_ns: Option<u64>,
        step: &mut impl FnMut(Step<'_, T>),
    ) -> bool {
        let is_current = self.enter_era(at, step);
        let (expected, port) = (self.expected(at), &self.ports[at]);
        let Waiting { numbering: it, placement, since_ns, .. } = port.queue[0];
        let is_late = !is_current || (placement.fit == Fit::Reordered && it.seq < port.next);
        let from = expected.unwrap_or(0);
        if !is_late && it.seq > from {
            let is_open = |now_ns: u64| match expected {
                // One that is unplaced may show that this is a stray.
                Some(_) => !is_due(since_ns, now_ns) || !self.unplaced.is_empty(),
                None => {
                    let waiting: usize = self.ports.iter().map(|port| port.queue.len()).sum();
                    waiting <= self.patience.first_datagrams
                        && now_ns.abs_diff(since_ns) <= self.patience.first_ns
                }
            };
            if now_ns.is_some_and(is_open) {
                self.stalled_since_ns = expected.map(|_| since_ns);
                return false;
            }
            step(Step::Gap { missing: (from, it.seq - 1), before: &port.queue[0].item });
        }
        // Its turn was passed over unremarked if the ports only seemed to share a counter.
        if is_late && is_current {
            let missing = (it.seq, it.end.saturating_sub(1));
            step(Step::Gap { missing, before: &port.queue[0].item });
        }
        let port = &mut self.ports[at];
        let head = port.queue.pop_front().expect("it was looked at");
        self.bytes -= head.bytes;
        if is_late {
            step(Step::Late(head.item));
        } else {
            (port.standing, port.next) = (Standing::Current, it.end);
            step(Step::Datagram(head.item));
        }
        true
    }

    /// Moves the port and the channel to the era of the port's first. False if that era is over.
    fn enter_era(&mut self, at: usize, step: &mut impl FnMut(Step<'_, T>)) -> bool {
        let port = &self.ports[at];
        let Waiting { numbering: it, placement, ref item, .. } = port.queue[0];
        let begun = ChannelEra { session: it.session, began_ns: it.send_ns, is_whole: false };
        let era = *self.era.get_or_insert(begun);
        let own = Some(placement.era).filter(|it| *it != UNKNOWN_ERA);
        // The highest of its era can be below what was given out only if that was no part of it.
        let went_back = placement.fit == Fit::InOrder && it.seq < port.next && it.end <= port.next;
        let has_turned = went_back || own.zip(port.era).is_some_and(|(own, last)| own != last);
        let is_earlier = it.send_ns < era.began_ns;
        let is_over = match port.standing {
            Standing::Current => {
                placement.is_superseded && (has_turned || it.session != era.session)
            }
            Standing::Behind if port.era.is_some() && !has_turned => {
                is_earlier || it.session != era.session
            }
            _ => is_earlier && it.session != era.session,
        };
        if is_over {
            return false;
        }
        if it.session != era.session || (has_turned && port.standing == Standing::Current) {
            step(Step::NewEra(item));
            self.era = Some(ChannelEra { is_whole: true, ..begun });
            self.ports.iter_mut().for_each(|port| port.standing = Standing::Behind);
            (self.ports[at].standing, self.ports[at].next) = (Standing::Current, 0);
        } else if port.standing == Standing::Behind {
            let port = &mut self.ports[at];
            port.standing = Standing::Current;
            if has_turned || port.era.is_none() {
                port.next = 0;
            }
        }
        self.ports[at].era = own.or(self.ports[at].era);
        true
    }

    /// The number that the port's next datagram should have, if that is known.
    fn expected(&self, at: usize) -> Option<u64> {
        let is_counted = |(other, port): &(usize, &Port<T>)| {
            (self.shares_counter || *other == at) && port.standing == Standing::Current
        };
        let next = self.ports.iter().enumerate().filter(is_counted).map(|(_, it)| it.next).max();
        next.or(self.era.filter(|era| era.is_whole).map(|_| 0))
    }

    /// The port whose first has the earliest turn, or of a shared counter the lowest number.
    fn next_port(&self) -> Option<usize> {
        let heads = self.ports.iter().enumerate();
        let heads = heads.filter_map(|(at, port)| Some((at, port.queue.front()?)));
        let (at, earliest) = heads.clone().min_by_key(|(_, it)| it.turn)?;
        let first = earliest.numbering;
        if self.ports.len() == 1 {
            return Some(at);
        }
        let precedes = |it: &Numbering| match it.session == first.session {
            true => self.shares_counter && it.seq < first.seq && it.send_ns <= first.send_ns,
            false => it.send_ns < first.send_ns && self.is_in_era(it),
        };
        let earlier = heads.filter(|(_, it)| precedes(&it.numbering));
        Some(earlier.min_by_key(|(_, it)| it.numbering.seq).map_or(at, |(at, _)| at))
    }

    fn is_in_era(&self, it: &Numbering) -> bool {
        self.era.is_some_and(|era| era.session == it.session)
    }

    #[inline]
    fn port_of(&mut self, it: &Numbering) -> usize {
        let is_it = |port: &Port<T>| port.number.map_or(port.role == it.role, |own| own == it.port);
        let at = self.ports.iter().position(is_it).unwrap_or_else(|| {
            self.ports.push(Port::new(it.role, Standing::Unheard, 0));
            self.ports.len() - 1
        });
        self.ports[at].number = Some(it.port);
        at
    }
}
