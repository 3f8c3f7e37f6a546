//! `--merge`: writes each datagram once, and says what is still missing.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::rc::Rc;

use dz_analysis::incident::{Arbiter, Copy, Difference, Holding, Merger, NumberOrder, SendClock};
use dz_analysis::loss::{LossFold, Opening};
use dz_query::interleave::{Batch, Consumer};
use dz_schemas::GapRow;
use dz_storage::excerpt::{ExcerptWriter, Member};
use dz_storage::{Packet, Recording, format_micros};
use dz_wire::packet::Link;
use dz_wire::{Datagram, Identity, Section};

use super::cutter::{Item, packet_at};
use crate::text::{counted, number, plain, table};

const ROWS_SHOWN: usize = 10;

type Handle = (Rc<Batch<Item>>, usize);

pub struct Merging<W> {
    clock: SendClock,
    order: NumberOrder,
    merger: Merger<Handle>,
    written: Written<W>,
}

/// The merged capture, and the fold that finds its gaps.
struct Written<W> {
    writer: ExcerptWriter<W>,
    fold: LossFold,
    /// Set if lines are being merged.
    arbiter: Option<Arbiter>,
    now_ns: u64,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Outcome {
    pub datagrams: u64,
    unjudged: u64,
    missing: u64,
    counts_messages: bool,
    gaps: u64,
    /// The longest gaps.
    worst: Vec<GapRow>,
    holdings: Vec<Holding>,
    differing: u64,
    differences: Vec<Difference>,
}

/// No one recorded the merged capture, so it has a name of its own.
pub fn member(members: &[Member]) -> Member {
    let sections = || members.iter().map(|it| &it.section);
    let sites: BTreeSet<_> = sections().flat_map(|it| &it.identity).map(|it| &*it.site).collect();
    let site = Vec::from_iter(sites).join("+").chars().take(255).collect();
    let mut feeds: BTreeSet<_> = sections().map(|it| it.feed.clone()).collect();
    let section = Section {
        identity: Some(Identity { site, recorder: "merged".into(), ..Default::default() }),
        feed: feeds.pop_first().flatten().filter(|_| feeds.is_empty()),
        protocol: sections().map(|it| it.protocol).reduce(|a, b| a.filter(|_| a == b)).flatten(),
        ..Default::default()
    };
    Member { section, stamp_kind: members.first().map(|it| it.stamp_kind).unwrap_or_default() }
}

#[inline]
fn decoded(batch: &Batch<Item>, at: usize) -> Option<(Packet<'_>, Datagram<'_>)> {
    let packet = packet_at(batch, at)?;
    let udp = Link::Ethernet.ipv4(packet.frame)?.udp()?;
    Some((
        packet,
        udp.received(packet.recv_ns, packet.stamp_kind, packet.role?, packet.protocol?, 0),
    ))
}

impl<W: Write> Merging<W> {
    pub fn new(writer: ExcerptWriter<W>, lanes: usize, has_lines: bool) -> Self {
        let mut fold = LossFold::default();
        fold.open(&Opening::default());
        let written = Written {
            writer,
            fold,
            arbiter: has_lines.then(Arbiter::default),
            now_ns: 0,
            outcome: Outcome::default(),
        };
        Self {
            clock: SendClock::new(lanes),
            order: NumberOrder::default(),
            merger: Merger::new(lanes),
            written,
        }
    }

    pub fn finish(mut self) -> io::Result<(ExcerptWriter<W>, Outcome)> {
        self.merger.release(true, |copy| self.written.write(&copy.handle))?;
        self.written.fold.finish();
        self.written.take_gaps();
        let Merger { holdings, differing, differences, .. } = self.merger;
        let Written { writer, outcome, .. } = self.written;
        Ok((writer, Outcome { holdings, differing, differences, ..outcome }))
    }
}

impl<W: Write> Consumer<Item> for Merging<W> {
    #[inline]
    fn rank(&mut self, lane: usize, batch: &Batch<Item>, at: usize) -> u64 {
        let times = |at| {
            let envelope = decoded(batch, at)?.1.envelope()?;
            Some((*envelope.source.ip(), envelope.send_ns?, batch.items[at].0))
        };
        if at == 0 && !self.clock.knows(lane) {
            self.clock.introduce(lane, &Vec::from_iter((0..batch.items.len()).filter_map(times)));
        }
        match times(at) {
            Some((source, send_ns, recv_ns)) => self.clock.place(lane, source, send_ns, recv_ns),
            None => self.clock.estimate(lane, batch.items[at].0),
        }
    }

    #[inline]
    fn take(
        &mut self,
        lane: usize,
        rank: u64,
        batch: &Rc<Batch<Item>>,
        at: usize,
    ) -> anyhow::Result<()> {
        if let Some((_, datagram)) = decoded(batch, at) {
            let untimed = datagram.envelope().filter(|it| it.send_ns.is_none());
            let rank = untimed.map_or(rank, |it| self.order.rank(&it, rank));
            self.merger.offer(rank, &datagram, Copy { lane, handle: (batch.clone(), at) });
        }
        Ok(self.merger.release(false, |copy| self.written.write(&copy.handle))?)
    }
}

impl<W: Write> Written<W> {
    #[inline]
    fn write(&mut self, (batch, at): &Handle) -> io::Result<()> {
        let Some((packet, datagram)) = decoded(batch, *at) else { return Ok(()) };
        // The stamps come from several clocks, and the fold's time must not leap back and forth.
        self.now_ns = self.now_ns.max(datagram.recv_ns);
        if let Some(envelope) = (Datagram { recv_ns: self.now_ns, ..datagram }).envelope() {
            let counts_messages = envelope.protocol.counts_messages();
            if self.arbiter.as_mut().is_some_and(|it| counts_messages && !it.is_needed(&envelope)) {
                return Ok(());
            }
            self.outcome.counts_messages |= counts_messages;
            self.fold.take(&envelope);
        }
        self.outcome.unjudged += u64::from(!datagram.protocol.is_judged());
        if !self.fold.findings.gaps.is_empty() {
            self.take_gaps();
        }
        self.outcome.datagrams += 1;
        self.writer.packet(0, &Packet { drops_before: 0, ..packet })
    }

    #[cold]
    fn take_gaps(&mut self) {
        let Outcome { missing, gaps, worst, .. } = &mut self.outcome;
        let found = std::mem::take(&mut self.fold.findings).gaps;
        *missing = found.iter().map(|it| it.missing_count).fold(*missing, u64::saturating_add);
        *gaps += found.len() as u64;
        worst.extend(found);
        worst.sort_by_key(|it| Reverse(it.missing_count));
        worst.truncate(ROWS_SHOWN);
    }
}

impl Outcome {
    pub fn describe(&self, recordings: &[Recording]) -> String {
        let name = |lane: usize| match &recordings[lane].identity {
            Identity { site, recorder, .. } if recorder.is_empty() => plain(site),
            Identity { site, recorder, .. } => plain(&format!("{site}/{recorder}")),
        };
        let row = |(lane, Holding { held, alone }): (usize, &Holding)| {
            let feed = recordings[lane].feed.clone().unwrap_or_default();
            [name(lane), feed, number(*held), number(*alone)]
        };
        let rows = self.holdings.iter().enumerate().map(row);
        let mut lines = vec![table(["from", "feed", ">held", ">only there"], rows).to_string()];

        if self.gaps == 0 && self.unjudged > 0 {
            lines.push(format!(
                "No gap was found, but {} went unjudged.",
                counted(self.unjudged, "datagram")
            ));
        } else if self.gaps == 0 {
            lines.push("No sequence number is missing.".into());
        } else {
            let unit = if self.counts_messages { "message" } else { "datagram" };
            let (missing, gaps) = (counted(self.missing, unit), counted(self.gaps, "gap"));
            let some =
                if self.gaps > ROWS_SHOWN as u64 { ", of which the longest are" } else { "" };
            lines.push(format!("Still missing: {missing}, in {gaps}{some}:"));
            let rows = self.worst.iter().map(|gap| {
                let numbers = format!("{}-{}", gap.missing_from, gap.missing_to);
                let after = format_micros(gap.before_ts.0);
                [after, gap.instance().to_string(), numbers, number(gap.missing_count)]
            });
            lines.push(table(["after", "instance", "numbers", ">missing"], rows).to_string());
        }

        if self.differing == 0 {
            lines.push("All copies agree.".into());
        } else {
            let times = counted(self.differing, "time");
            lines.push(format!("Copies differ {times}. The one that most sites hold was kept:"));
            let rows = self.differences.iter().take(ROWS_SHOWN).map(|it| {
                [it.instance.to_string(), it.seq.to_string(), it.lanes.map(name).join(" and ")]
            });
            lines.push(table(["instance", ">number", "differs between"], rows).to_string());
        }
        lines.join("\n") + "\n"
    }
}
