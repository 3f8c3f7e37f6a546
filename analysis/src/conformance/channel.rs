//! One publisher's channel: its eras, its three ports, and the rules on their numbering.

use std::net::Ipv4Addr;

use dz_sequence::{Engine, GAP_OPEN_NS, Numbering, Patience, Placements, Reorder, Step};
use dz_wire::{Datagram, Envelope, Feed, Header, PortRole, SECOND};
use serde::{Deserialize, Serialize};

use super::era::Era;
use super::options::Options;
use super::port::{Digests, Held};
use super::rules::Rule;
use super::tally::{At, Doubt, Outcome, Tallies, breach, too_long};

/// An era this short could end just where the next one's loss does, by chance.
const CONTINUED_MIN: u64 = 8;
/// A number that is used again this near the highest is a repeat, and further back a restart.
const REPEAT_MAX: u64 = 16;
/// Bytes that wait for a missing datagram. One that comes after that is late, which blames nobody.
const WAITING_MAX: usize = 2 << 20;
/// Buffers that are kept for the next datagrams that have to wait.
const SPARES_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Name {
    pub source_addr: Ipv4Addr,
    pub group_addr: Ipv4Addr,
    pub channel_id: u8,
    pub magic: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Channel {
    pub name: Name,
    /// By role.
    pub instances: [Option<Seen>; 3],
    /// Its publisher has several ports for one role, so it is not known which belong together.
    pub is_alone: bool,
    pub tallies: Tallies,
    /// It is given only the datagrams whose headers can be believed.
    engine: Engine,
    reorder: Reorder<Held>,
    #[serde(skip)]
    placements: Placements,
    #[serde(skip)]
    spares: Vec<Vec<u8>>,
    /// By role.
    digests: [Digests; 3],
    era: Era,
    reset_count: Option<u8>,
    /// The first send time and the last datagram of the previous era's mktdata.
    previous: Option<(u64, At)>,
    /// The recorder was blind, so 256 resets may have gone by. By role, until its next datagram.
    was_blind: [bool; 3],
    next_sweep_ns: u64,
}

/// One instance's arrivals since the findings were last taken.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Seen {
    pub dst_port: u16,
    pub datagrams: u64,
    pub seqs: (u64, u64),
}

impl Channel {
    pub fn new(name: Name, options: &Options) -> Self {
        let (instances, is_alone, tallies, engine, placements, spares) = Default::default();
        let (digests, era, reset_count, previous, was_blind, next_sweep_ns) = Default::default();
        Self {
            name,
            instances,
            is_alone,
            tallies,
            engine,
            reorder: Reorder::new(Patience {
                first_datagrams: options.reorder_window,
                first_ns: GAP_OPEN_NS,
                bytes: WAITING_MAX,
            }),
            placements,
            spares,
            digests,
            era,
            reset_count,
            previous,
            was_blind,
            next_sweep_ns,
        }
    }

    /// Nothing was watched for a while before the next datagram.
    pub fn blind(&mut self) {
        self.reorder.blind(self.engine.slot(), 0);
    }

    #[inline(always)]
    pub fn take(&mut self, datagram: &Datagram<'_>, role: PortRole, options: &Options) {
        let Datagram { recv_ns, payload, wire_len, .. } = *datagram;
        let header = Header::new(payload);
        let (seq, send_ns) = header.map_or((0, 0), |it| (it.sequence(), it.send_ns()));
        let at = At { role, seq, recv_ns, send_ns };
        if let Some(seen) = &mut self.instances[role as usize] {
            seen.seqs = (if seen.datagrams == 0 { seq } else { seen.seqs.0 }, seq);
            seen.datagrams += 1;
        }
        let Some(header) = header else {
            let cut = (payload.len() < wire_len as usize).then_some(Doubt::Truncated);
            let what = || breach(None, "a header of 24 bytes", format_args!("{wire_len} bytes"));
            self.tallies.check_unless(Rule::DatagramLength, &at, false, cut, what);
            return;
        };
        // Nothing else in a foreign header can be believed, so it does not count as arrived.
        let feed = Feed::from_magic(self.name.magic).filter(|_| header.magic() == self.name.magic);
        self.tallies.check(Rule::Magic, &at, feed.is_some(), || {
            let expected =
                Feed::from_magic(self.name.magic).map(|it| format!("{:#06x} ({it})", it.magic()));
            breach(
                None,
                expected.unwrap_or("a feed's magic".into()),
                format_args!("{:#06x}", header.magic()),
            )
        });
        let Some(feed) = feed else { return };

        let envelope = Envelope { role, ..Envelope::of(datagram, header) };
        let taken = self.engine.take(&envelope, &mut self.placements);
        let taken = taken.expect("a channel's three instances are within the cap");
        let numbering = Numbering::from(&envelope);
        if self.reorder.pass(&numbering, &taken) {
            self.judge(&at, payload, wire_len, feed, options);
        } else {
            let mut buffer = self.spares.pop().unwrap_or_default();
            payload.clone_into(&mut buffer);
            let held = Held { at, payload: buffer, wire_len };
            self.reorder.hold(numbering, &taken, payload.len(), held);
            if !self.placements.0.is_empty() || !self.reorder.is_stalled(taken.now_ns) {
                self.release(Some(taken.now_ns), feed, options);
            }
        }
        if recv_ns >= self.next_sweep_ns || recv_ns + 2 * SECOND < self.next_sweep_ns {
            self.next_sweep_ns = recv_ns.saturating_add(SECOND);
            self.era.sweep(recv_ns, feed, options, &mut self.tallies);
        }
    }

    /// Judges what need not wait any longer; with no time, everything.
    #[inline(never)]
    fn release(&mut self, now_ns: Option<u64>, feed: Feed, options: &Options) {
        for (_, placement) in self.placements.0.drain(..) {
            self.reorder.place(placement, self.engine.now_ns());
        }
        if now_ns.is_some_and(|now_ns| self.reorder.is_stalled(now_ns)) {
            return;
        }
        let mut reorder = std::mem::take(&mut self.reorder);
        reorder.release(now_ns, |step| match step {
            Step::NewEra(Held { payload, .. }) => {
                // A restart under the same count shows on each port, when its numbers go back.
                if Header::new(payload).map(Header::reset_count) != self.reset_count {
                    self.end_era(feed, options);
                }
            }
            Step::Datagram(Held { at, payload, wire_len }) => {
                self.judge(&at, &payload, wire_len, feed, options);
                if self.spares.len() < SPARES_MAX {
                    self.spares.push(payload);
                }
            }
            Step::Duplicate { copy, original } => self.repeated(&copy, original, feed, options),
            Step::Stray(held) => self.stray(&held, feed, options),
            Step::Late(held) | Step::OldCopy(held) => self.late(&held, feed, options),
            Step::Blind { .. } => self.was_blind = [true; 3],
            // Each port's run notices that for itself.
            Step::Gap { .. } => {}
        });
        self.reorder = reorder;
    }

    fn late(&mut self, held: &Held, feed: Feed, options: &Options) {
        self.tallies.doubt(Rule::SequenceRestart, &held.at, Doubt::Reorder);
        self.judge_alone(held, feed, options);
    }

    fn judge_alone(&mut self, held: &Held, feed: Feed, options: &Options) {
        let bytes = (&*held.payload, held.wire_len);
        self.era.judge::<false>(&held.at, bytes, feed, options, &mut self.tallies);
    }

    /// Its number has been judged, unless the `original` still waits.
    fn repeated(&mut self, held: &Held, original: Option<&Held>, feed: Feed, options: &Options) {
        let (at, port) = (&held.at, held.at.role as usize);
        let Some(latest) = original.map(|it| it.at).or(self.era.runs[port].latest) else {
            return self.late(held, feed, options);
        };
        // One whose turn has not come is the copy of one that came too late to get it.
        let is_newer = at.send_ns > latest.send_ns && at.seq <= latest.seq;
        let is_near = latest.seq.saturating_sub(at.seq) < REPEAT_MAX;
        match original.map(|it| it.is_copy(held)).or_else(|| self.digests[port].is_copy(held)) {
            Some(true) => self.tallies.pass(Rule::DivergentDatagram, at),
            Some(false) if is_near || !is_newer => {
                let what = || breach(None, "the datagram that had this number", "a different one");
                self.tallies.check(Rule::DivergentDatagram, at, false, what);
                // Either may be the one that the publisher's state follows.
                self.era.runs[port].break_after(&latest);
            }
            _ if is_newer => self.stray(held, feed, options),
            _ => self.late(held, feed, options),
        }
    }

    /// It was newly sent under a number that was not the next, and the numbers then carried on.
    fn stray(&mut self, held: &Held, feed: Feed, options: &Options) {
        self.out_of_sequence(&held.at);
        self.judge_alone(held, feed, options);
        let run = &mut self.era.runs[held.at.role as usize];
        if let Some(latest) = run.latest {
            run.break_after(&latest);
        }
    }

    fn out_of_sequence(&mut self, at: &At) {
        let highest = self.era.runs[at.role as usize].latest.map_or(0, |it| it.seq);
        let blind = self.was_blind[at.role as usize].then_some(Doubt::Loss);
        self.tallies.check_unless(Rule::SequenceRestart, at, false, blind, || {
            breach(None, format_args!("the number after {highest}, or a new Reset Count"), at.seq)
        });
    }

    /// This port's numbers began again. The others keep theirs until they restart too.
    #[cold]
    fn restart(&mut self, at: &At, feed: Feed, options: &Options) {
        self.out_of_sequence(at);
        self.era.runs = self.era.restart(feed, options, &mut self.tallies);
        self.era.runs[at.role as usize] = Default::default();
        self.digests[at.role as usize] = Digests::default();
        self.era.is_restart = true;
    }

    /// The next datagram of its port.
    #[inline]
    fn judge(&mut self, at: &At, payload: &[u8], wire_len: u32, feed: Feed, options: &Options) {
        let port = at.role as usize;
        if self.era.runs[port].has_reached(at.seq) {
            self.restart(at, feed, options);
        }
        self.reset_count = Header::new(payload).map(Header::reset_count);
        self.was_blind[port] = false;
        self.digests[port].remember(at.seq, payload, wire_len);
        let run = &mut self.era.runs[port];
        let latest = run.latest;
        run.advance(at);
        let lost = run.doubt_since(at.seq.saturating_sub(1));
        match latest {
            Some(latest) => {
                self.tallies.pass(Rule::SequenceRestart, at);
                self.tallies.check(Rule::SendTime, at, at.send_ns >= latest.send_ns, || {
                    breach(None, format_args!("{} or later", latest.send_ns), at.send_ns)
                });
                if let (PortRole::Mktdata, Some(limit_ns)) = (at.role, options.heartbeat_ns) {
                    let silent_ns = at.send_ns.saturating_sub(latest.send_ns);
                    let holds = silent_ns <= limit_ns || self.era.has_ended_session;
                    self.tallies.check_unless(Rule::HeartbeatCadence, at, holds, lost, || {
                        too_long(limit_ns, silent_ns)
                    });
                }
            }
            None if at.role == PortRole::Mktdata => self.first_mktdata(at, feed),
            None => {}
        }
        self.era.judge::<true>(at, (payload, wire_len), feed, options, &mut self.tallies);
    }

    /// Losing an era's first datagrams looks just like starting late, unless the numbers carry on
    /// from the previous era's, sooner than so many could have been sent.
    #[cold]
    fn first_mktdata(&mut self, at: &At, feed: Feed) {
        self.era.first_ns = at.send_ns;
        let outcome = match self.previous {
            _ if feed != Feed::MarketByOrder || self.era.is_restart => return,
            _ if at.seq == 0 => Outcome::Pass,
            None => Outcome::Unverifiable(Doubt::ColdStart),
            Some((first_ns, last))
                if at.seq - 1 == last.seq
                    && at.seq >= CONTINUED_MIN
                    && at.send_ns.abs_diff(last.send_ns)
                        < last.send_ns.saturating_sub(first_ns) / 2 =>
            {
                Outcome::Violation
            }
            Some(_) => Outcome::Unverifiable(Doubt::Loss),
        };
        self.tallies.record(Rule::EraStart, at, outcome, || {
            breach(None, 0, format_args!("{}, which continues the previous era", at.seq))
        });
    }

    fn end_era(&mut self, feed: Feed, options: &Options) {
        self.previous = self.era.runs[0].latest.map(|last| (self.era.first_ns, last));
        self.era.restart(feed, options, &mut self.tallies);
        self.digests = Default::default();
    }

    /// Nothing waits any longer.
    pub fn finish(&mut self, options: &Options) {
        let Some(feed) = Feed::from_magic(self.name.magic) else { return };
        self.engine.finish(&mut self.placements);
        self.release(None, feed, options);
        self.end_era(feed, options);
    }
}
