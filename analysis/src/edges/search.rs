//! Gives each run to the silences that other vantages had while it was sent.

use dz_schemas::RunRow;
use dz_sequence::STAMPS_DISORDER_NS;
use dz_wire::ChannelInstance;
use foldhash::HashMap;

use super::heard::{Channel, Counter, Heard, Nanos, Stretch, address};
use super::silence::{EdgeGap, Silence};
use crate::cross_site::LINE_SLACK_NS;
use crate::lines::Lines;

/// Every vantage's silences on one counter.
#[derive(Default)]
struct Silences<'a> {
    /// In order of their starts.
    all: Vec<Silence<'a>>,
    /// For each, the greatest end so far.
    reaches_ns: Vec<Nanos>,
}

pub struct Edges<'a> {
    vantages: &'a [Heard],
    counters: HashMap<(Channel, Counter), Silences<'a>>,
}

impl<'a> Edges<'a> {
    /// Takes what each vantage heard.
    pub fn new(vantages: &'a [Heard]) -> Self {
        let mut counters = HashMap::<_, Silences<'_>>::default();
        counters.extend(vantages.iter().flat_map(Heard::counters).map(|it| (it, <_>::default())));
        for (&(channel, counter), Silences { all, reaches_ns }) in &mut counters {
            for (vantage, heard) in vantages.iter().enumerate() {
                all.extend(Silence::all(vantage, heard, channel, counter));
            }
            all.sort_by_key(|it| it.sent_ns().0);
            reaches_ns.extend(all.iter().scan(Nanos::MIN, |reach_ns, it| {
                *reach_ns = it.sent_ns().1.max(*reach_ns);
                Some(*reach_ns)
            }));
        }
        Self { vantages, counters }
    }

    /// Each time in which some vantage heard nothing of an instance, on that vantage's clock.
    pub fn silences(&self) -> impl Iterator<Item = (ChannelInstance, (u64, u64))> {
        self.counters.iter().flat_map(|((channel, counter), silences)| {
            let Channel { source_addr, channel_id, .. } = *channel;
            let instance = ChannelInstance { source_addr, channel_id, dst_port: counter.dst_port };
            silences.all.iter().map(move |it| (instance, it.received_ns()))
        })
    }

    /// Takes a run for its own stream and for that stream's other `lines`.
    pub fn add_run(&mut self, holder: usize, run: &RunRow, lines: &Lines) {
        self.offer(holder, run, STAMPS_DISORDER_NS, |it| it.vantage != holder);
        for (instance, group_addr) in lines.others_of((run.instance(), run.group_addr)) {
            let ChannelInstance { source_addr, dst_port, .. } = instance;
            self.offer(
                holder,
                &RunRow { group_addr, source_addr, dst_port, ..run.clone() },
                LINE_SLACK_NS,
                |it| !it.may_precede_a_join(),
            );
        }
    }

    fn offer(
        &mut self,
        holder: usize,
        run: &RunRow,
        stamps_apart_ns: u64,
        is_for: impl Fn(&Silence<'_>) -> bool,
    ) {
        let address = address(run.group_addr, run.instance(), run.shared_counter);
        let Some(Silences { all, reaches_ns }) = self.counters.get_mut(&address) else { return };
        let stretch = Stretch::of_run(run);
        let first = reaches_ns.partition_point(|ns| *ns < stretch.first.send_ns);
        let end = all.partition_point(|it| it.sent_ns().0 <= stretch.last.send_ns);
        all[first.min(end)..end].iter_mut().filter(|it| is_for(it)).for_each(|it| {
            it.offer(holder, &self.vantages[holder].env, run, stretch, stamps_apart_ns)
        });
    }

    /// In order of time.
    pub fn finish(self) -> Vec<EdgeGap> {
        let silences = self.counters.into_values().flat_map(|it| it.all);
        let mut gaps: Vec<_> = silences.flat_map(Silence::gaps).collect();
        gaps.sort_by_key(|EdgeGap { vantage, row, .. }| {
            (row.after_ts, *vantage, row.instance(), row.group_addr, row.before_send_ts)
        });
        gaps
    }
}
