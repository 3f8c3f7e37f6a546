//! Has a feed's lines read as one stream, so that each fills the other's gaps.

use std::rc::Rc;

use dz_analysis::lines::{LineRace, Lines, Sighting};
use dz_storage::{Aliases, Recording, Window};
use dz_wire::{Datagram, Flow, Source};
use foldhash::HashMap;

use crate::interleave::{Batch, Consumer, Outlet, interleave};
use crate::{Inputs, Problems};

impl Consumer<Sighting> for LineRace {
    fn take(
        &mut self,
        _: usize,
        _: u64,
        batch: &Rc<Batch<Sighting>>,
        at: usize,
    ) -> anyhow::Result<()> {
        LineRace::take(self, &batch.items[at].1);
        Ok(())
    }
}

/// A recorder that was told of no lines has none.
pub(crate) fn may_have_lines(recording: &Recording) -> bool {
    recording.is_foreign() || recording.line().is_some()
}

impl Inputs {
    /// Finds lines among the first `packets_max` packets of each recording's files in `window`. From then on, every line's
    /// datagrams are read with the addresses of the first. Returns whether there are any.
    pub fn join_lines(
        &self,
        recordings: &mut [Recording],
        window: Window,
        packets_max: u64,
    ) -> anyhow::Result<bool> {
        let candidates: Vec<_> =
            recordings.iter().filter(|it| may_have_lines(it)).cloned().collect();
        let read = |lane: usize, outlet: &mut Outlet<'_, Sighting>| {
            let (recording, packets) = (&candidates[lane], std::cell::Cell::new(0));
            let files = recording
                .inputs
                .iter()
                .filter(|it| it.overlaps(window))
                .take_while(|_| packets.get() < packets_max);
            // Whatever is wrong with a file is told when it is read again.
            self.read_these(recording, files, &Problems::default(), |_, opened| {
                let mut flow = Flow::More;
                while flow == Flow::More && packets.get() + opened.file.packets() < packets_max {
                    flow = opened.file.poll(&mut |it: &Datagram<'_>| {
                        let sighting =
                            it.envelope().and_then(|envelope| Sighting::of(it, &envelope));
                        outlet.batch.items.extend(sighting.map(|sighting| (it.recv_ns, sighting)));
                    })?;
                    outlet.pass()?;
                }
                packets.set(packets.get() + opened.file.packets());
                Ok(())
            })
        };
        let (mut race, mut lines) = (LineRace::default(), Lines::default());
        interleave(&candidates, read, &mut race)?;
        race.pairs().for_each(|pair| lines.join(pair));

        let sources: HashMap<_, _> = race.lines.iter().map(|it| (it.stream, it.source)).collect();
        let destination = |(instance, group): dz_analysis::incident::Stream| {
            std::net::SocketAddrV4::new(group, instance.dst_port)
        };
        let mut aliases = Aliases::default();
        for [own, _] in lines.pairs() {
            let first = lines.first_of(own);
            aliases.insert(
                (own.0.source_addr, destination(own)),
                (sources[&first], destination(first)),
            );
        }
        recordings.iter_mut().for_each(|it| it.aliases.clone_from(&aliases));
        Ok(!aliases.is_empty())
    }
}
