//! Turns readings of the host into what one feed's archive says of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dz_wire::{Cause, Loss, SECOND, Unwatched, Watch};
use enumset::EnumSet;

use super::meters::Reading;
use super::outage::Down;
use crate::capture::host_notes::HostNews;
use crate::capture::link::{Link, LinkReport, Taps};
use crate::capture::tap::Event;
use crate::{FeedSettings, lock};

/// How long the counts are distrusted after they were seen not to fit the traffic.
const DISTRUST_NS: u64 = 10 * SECOND;

/// A feed, and the ways to its taps.
#[derive(Clone)]
pub(crate) struct Watched {
    pub(super) settings: FeedSettings,
    taps: Taps,
    report: Arc<LinkReport>,
}

impl Watched {
    pub fn of(link: &Link) -> Self {
        Self { settings: link.feed.clone(), taps: link.taps.clone(), report: link.report.clone() }
    }
}

pub(super) struct FeedWatch {
    spec: String,
    taps: Taps,
    report: Arc<LinkReport>,
    /// What the tap's mailbox has not taken yet.
    unsent: HostNews,
    /// The start of the present watch, and what it leaves out.
    watch: Option<(u64, EnumSet<Unwatched>)>,
    down: Option<Down>,
    /// The taps have been told of an outage, and not of its end.
    is_blind: bool,
    /// The last two times that the counts had a surplus, the latest last.
    surplus_ns: [u64; 2],
    joined_by_offload: u64,
    offload_ns: u64,
}

impl FeedWatch {
    pub fn is_of(&self, feed: &Watched) -> bool {
        Arc::ptr_eq(&self.report, &feed.report)
    }

    pub fn new(Watched { settings: FeedSettings { spec, .. }, taps, report }: Watched) -> Self {
        let (unsent, watch, down, is_blind, surplus_ns, joined_by_offload, offload_ns) =
            Default::default();
        Self {
            spec,
            taps,
            report,
            unsent,
            watch,
            down,
            is_blind,
            surplus_ns,
            joined_by_offload,
            offload_ns,
        }
    }

    /// Begins a watch with new meters. The time since the last settled reading stays unproved.
    pub fn start(&mut self, underlay: &[String], except: EnumSet<Unwatched>, now_ns: u64) {
        (self.watch, self.surplus_ns) = (Some((now_ns, except)), [0; 2]);
        underlay.clone_into(&mut lock(&self.report.host).underlay);
        self.show(except);
    }

    fn show(&self, unwatched: EnumSet<Unwatched>) {
        let shown = std::mem::replace(&mut lock(&self.report.host).unwatched, unwatched);
        for place in (unwatched - shown).iter().filter(|it| it.withholds()) {
            let (spec, place) = (&self.spec, place.meaning());
            tracing::warn!("feed {spec}: not watched: {place}; its gaps will blame nobody");
        }
    }

    pub fn take(&mut self, mut reading: Reading, mut except: EnumSet<Unwatched>, now_ns: u64) {
        let is_recent = |at_ns: u64| now_ns.abs_diff(at_ns) < DISTRUST_NS;
        let joined = self.taps.joined_by_offload();
        if std::mem::replace(&mut self.joined_by_offload, joined) != joined {
            self.offload_ns = now_ns;
        }
        if reading.has_surplus {
            self.surplus_ns = [self.surplus_ns[1], now_ns];
        }
        // One surplus may be a queue that was taken for a loss. More mean that the counts are off.
        if self.surplus_ns.into_iter().all(is_recent) {
            except |=
                if is_recent(self.offload_ns) { Unwatched::Offload } else { Unwatched::Route };
        } else if reading.has_surplus {
            self.watch = None;
        }
        // Packets that are joined on the way in look lost, and a lost one may be many datagrams.
        let is_joining = is_recent(self.offload_ns);
        let counted = reading.losses.iter_mut().filter(|it| it.cause == Cause::Host && is_joining);
        counted.for_each(|loss| loss.cause = Cause::HostInexact);

        self.show(except);
        for loss @ Loss { cause, count, .. } in reading.losses {
            *lock(&self.report.host).drops.entry(cause).or_default() += count.unwrap_or(0);
            self.unsent.add_loss(loss);
        }

        self.watch.take_if(|(_, earlier)| *earlier != except);
        let (from_ns, _) = *self.watch.get_or_insert((now_ns, except));
        if reading.settled_ns > from_ns {
            self.unsent.add_watch(Watch { from_ns, to_ns: reading.settled_ns, except });
        }
        if !self.unsent.is_empty() {
            let refused = self.taps.news.offer(std::mem::take(&mut self.unsent));
            self.unsent = refused.err().unwrap_or_default();
        }
    }

    /// `began` is an outage that is new since the last look. `is_mended` says whether one is over.
    pub fn follow_outage(
        &mut self,
        began: Option<&Down>,
        now_ns: u64,
        is_mended: impl Fn(&Down) -> bool,
    ) {
        if let Some(began) = began {
            let down = self.down.get_or_insert_with(|| began.clone());
            down.noticed_ns = began.noticed_ns;
            let new = Vec::from_iter(began.devices.iter().filter(|it| !down.devices.contains(it)));
            down.devices.extend(new.into_iter().cloned());
            let what = Some(began.devices.join(", ")).filter(|names| !names.is_empty());
            let what = what.unwrap_or_else(|| "the tunnel's local address".into());
            tracing::warn!("feed {}: {what}, which carries it, is down or gone", self.spec);
        }
        let Some(down) = &self.down else { return };
        self.is_blind = self.is_blind || self.taps.tell_all(|| Event::UnderlayLost(down.outage));
        let is_over = self.taps.latest_ns.load(Relaxed) > down.noticed_ns || is_mended(down);
        if self.is_blind && is_over && self.taps.tell_all(|| Event::UnderlayBack { at_ns: now_ns })
        {
            (self.down, self.is_blind) = (None, false);
            self.report.joined_ns.store(now_ns, Relaxed);
        }
        lock(&self.report.host).underlay_is_down = self.down.is_some();
    }
}
