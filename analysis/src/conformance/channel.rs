//! One publisher's channel: its eras, its three ports, and the rules on their numbering.

use std::net::Ipv4Addr;

use dz_wire::{Datagram, Feed, Header, PortRole, SECOND};
use serde::{Deserialize, Serialize};

use super::era::Era;
use super::port::{Place, Port, digest};
use super::tally::{At, Doubt, Outcome, Tallies, breach};
use super::{Options, Rule};
use crate::loss::GAP_OPEN_NS;

/// An era this short could end just where the next one's loss does, by chance.
const CONTINUED_MIN: u64 = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Channel {
    pub source_addr: Ipv4Addr,
    pub group_addr: Ipv4Addr,
    pub channel_id: u8,
    pub magic: u16,
    /// By role.
    pub instances: [Option<Seen>; 3],
    /// Its publisher has several ports for one role, so it is not known which belong together.
    pub is_alone: bool,
    pub tallies: Tallies,
    ports: [Port; 3],
    era: Era,
    /// The Reset Count, and the least send time that came with it.
    count: Option<(u8, u64)>,
    /// Where the numbers started again under this Reset Count, if they did: by role, a send time.
    restarted_ns: [u64; 3],
    /// When a datagram of this era last arrived.
    heard_ns: u64,
    /// The first send time and the last datagram of the previous era's mktdata.
    previous: Option<(u64, At)>,
    /// The recorder was blind, so 256 resets may have gone by. By role, until its next datagram.
    pub was_blind: [bool; 3],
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
    pub fn new(source_addr: Ipv4Addr, group_addr: Ipv4Addr, channel_id: u8, magic: u16) -> Self {
        let (instances, is_alone, tallies, ports, era, count) = Default::default();
        let (restarted_ns, heard_ns, previous, was_blind, next_sweep_ns) = Default::default();
        Self {
            source_addr,
            group_addr,
            channel_id,
            magic,
            instances,
            is_alone,
            tallies,
            ports,
            era,
            count,
            restarted_ns,
            heard_ns,
            previous,
            was_blind,
            next_sweep_ns,
        }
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
        let feed = Feed::from_magic(self.magic).filter(|_| header.magic() == self.magic);
        self.tallies.check(Rule::Magic, &at, feed.is_some(), || {
            let expected =
                Feed::from_magic(self.magic).map(|it| format!("{:#06x} ({it})", it.magic()));
            breach(
                None,
                expected.unwrap_or("a feed's magic".into()),
                format_args!("{:#06x}", header.magic()),
            )
        });
        let Some(feed) = feed else { return };

        let is_current = self.count.is_some_and(|(count, _)| count == header.reset_count());
        let place = if is_current && send_ns >= self.restarted_ns[role as usize]
            || self.turn_era(&at, header, feed, options)
        {
            self.heard_ns = recv_ns;
            self.ports[role as usize].place(
                &self.era.runs[role as usize],
                &at,
                digest(payload, wire_len),
            )
        } else {
            Place::Late
        };
        if place == Place::Next {
            self.judge(&at, payload, wire_len, feed, options);
        } else {
            self.take_irregular(place, &at, datagram, feed, options);
        }
        self.was_blind[role as usize] = false;
        if recv_ns >= self.next_sweep_ns || recv_ns + 2 * SECOND < self.next_sweep_ns {
            self.next_sweep_ns = recv_ns.saturating_add(SECOND);
            PortRole::ALL
                .into_iter()
                .for_each(|role| self.release(role, Some(recv_ns), feed, options));
            self.era.sweep(recv_ns, feed, options, &mut self.tallies);
        }
    }

    /// False for a straggler from an earlier era.
    #[cold]
    fn turn_era(&mut self, at: &At, header: Header<'_>, feed: Feed, options: &Options) -> bool {
        if let Some((count, began_ns)) = self.count {
            // A publisher's clock may step back as it restarts. Then the old era falls silent.
            let is_earlier = at.send_ns < began_ns || count == header.reset_count();
            if is_earlier && at.recv_ns.abs_diff(self.heard_ns) <= GAP_OPEN_NS {
                return false;
            }
            self.end_era(feed, options);
        }
        (self.count, self.restarted_ns) = (Some((header.reset_count(), at.send_ns)), [0; 3]);
        true
    }

    #[cold]
    #[inline(never)]
    fn take_irregular(
        &mut self,
        place: Place,
        at: &At,
        datagram: &Datagram<'_>,
        feed: Feed,
        options: &Options,
    ) {
        let (Datagram { payload, wire_len, .. }, port) = (*datagram, at.role as usize);
        match place {
            Place::Next | Place::Ahead => {
                self.ports[port].hold(*at, payload, wire_len);
                self.release(at.role, Some(at.recv_ns), feed, options);
            }
            Place::Copy => self.tallies.pass(Rule::DivergentDatagram, at),
            Place::Divergent => {
                let what = || breach(None, "the datagram that had this number", "a different one");
                self.tallies.check(Rule::DivergentDatagram, at, false, what);
                // Either may be the one that the publisher's state follows.
                let run = &mut self.era.runs[port];
                run.latest.inspect(|latest| run.break_after(latest));
            }
            Place::Late => {
                self.tallies.doubt(Rule::SequenceRestart, at, Doubt::Reorder);
                self.era.judge::<false>(at, (payload, wire_len), feed, options, &mut self.tallies);
            }
            Place::Restart { highest } => {
                let blind = self.was_blind[port].then_some(Doubt::Loss);
                self.tallies.check_unless(Rule::SequenceRestart, at, false, blind, || {
                    breach(
                        None,
                        format_args!("a number above {highest}, or a new Reset Count"),
                        at.seq,
                    )
                });
                // The other ports keep their numbering until they restart too.
                self.release(at.role, None, feed, options);
                let runs = self.era.restart(feed, options, &mut self.tallies);
                self.era.runs = runs;
                (self.ports[port], self.era.runs[port]) = Default::default();
                (self.restarted_ns[port], self.era.is_restart) = (at.send_ns, true);
                let place =
                    self.ports[port].place(&self.era.runs[port], at, digest(payload, wire_len));
                self.take_irregular(place, at, datagram, feed, options);
            }
        }
    }

    fn release(&mut self, role: PortRole, now_ns: Option<u64>, feed: Feed, options: &Options) {
        let port = role as usize;
        while let Some(held) =
            self.ports[port].release(&self.era.runs[port], now_ns, options.reorder_window)
        {
            self.judge(&held.at, &held.payload, held.wire_len, feed, options);
            self.ports[port].recycle(held);
        }
    }

    /// The next datagram of its port.
    #[inline]
    fn judge(&mut self, at: &At, payload: &[u8], wire_len: u32, feed: Feed, options: &Options) {
        let run = &mut self.era.runs[at.role as usize];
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
                        super::too_long(limit_ns, silent_ns)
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
        PortRole::ALL.into_iter().for_each(|role| self.release(role, None, feed, options));
        self.previous = self.era.runs[0].latest.map(|last| (self.era.first_ns, last));
        self.era.restart(feed, options, &mut self.tallies);
        self.ports = Default::default();
    }

    /// Nothing waits any longer.
    pub fn finish(&mut self, options: &Options) {
        Feed::from_magic(self.magic).into_iter().for_each(|feed| self.end_era(feed, options));
    }
}
