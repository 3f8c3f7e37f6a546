//! Holds the report of an ordinary world against all that its vantages could have known.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use dz_schemas::Verdict;

use super::world::{self, Fate, Site, World};

/// An era and a number.
type Number = (usize, u64);

/// What one vantage could see of a number that it lacks.
#[derive(Clone, Copy, Debug)]
struct Lack {
    /// The fates between its neighbours' arrivals.
    blind: bool,
    dropped: bool,
    /// Overruns that a driver could have counted late, and whether they are as many as are missing.
    overrun: bool,
    overruns_suffice: bool,
    /// Every gap that could claim any of the vantage's overruns is made of overruns.
    only_overruns: bool,
    /// Something was declared close by, or in the span of another gap that this one overlaps.
    near_trouble: bool,
    /// It lies below its era's first arrival, and may have come while nobody was listening.
    may_precede_watch: bool,
    /// All that was missing there, on any channel, shared this one fate.
    sole_fate: Option<Fate>,
    /// It reached the device, in its turn.
    reached: bool,
}

impl Lack {
    fn is_in_doubt(self) -> bool {
        self.near_trouble || self.may_precede_watch
    }
}

struct View {
    held: BTreeMap<Number, usize>,
    lacks: BTreeMap<Number, Lack>,
}

/// Near enough for a swapped pair to have put a number there.
fn is_soon_unwatched<'a>(arrivals: impl Iterator<Item = &'a world::Arrival>) -> bool {
    let telling = arrivals.filter(|it| matches!(it.fate, Fate::Kept | Fate::Unwatched));
    telling.take(2).any(|it| it.fate == Fate::Unwatched)
}

fn view(world: &World, site: &Site) -> View {
    let number = |sent: usize| (world.sent[sent].era, world.sent[sent].seq);
    let (mut held, mut fates) = (BTreeMap::new(), HashMap::new());
    for (position, arrival) in site.arrivals.iter().enumerate() {
        match arrival.fate {
            Fate::Kept => _ = held.entry(number(arrival.sent)).or_insert(position),
            fate => _ = fates.insert(number(arrival.sent), (fate, position)),
        }
    }
    let pairs =
        held.iter().zip(held.iter().skip(1)).filter(|(a, b)| a.0.0 == b.0.0 && b.0.1 > a.0.1 + 1);
    let gaps: Vec<_> =
        pairs.map(|(a, b)| (a.0.0, a.0.1 + 1..b.0.1, *a.1.min(b.1)..*a.1.max(b.1))).collect();
    // A device's counters are placed by time, not by position, and may be 3 s late.
    let overruns_for = |span: &std::ops::Range<usize>| {
        let [from_ns, to_ns] = [span.start, span.end].map(|at| site.arrivals[at].recv_ns);
        let times = from_ns - 100_000_000..=to_ns + 3_100_000_000;
        let is_counted =
            |it: &&world::Arrival| it.fate == Fate::Overrun && times.contains(&it.recv_ns);
        site.arrivals.iter().filter(is_counted).count()
    };
    let only_overruns = gaps.iter().filter(|gap| overruns_for(&gap.2) > 0).all(|(era, seqs, _)| {
        seqs.clone().all(|seq| fates.get(&(*era, seq)).is_some_and(|it| it.0 == Fate::Overrun))
    });
    let mut lacks = BTreeMap::new();
    for (era, seqs, span) in &gaps {
        let has = |fate| site.arrivals[span.clone()].iter().any(|it| it.fate == fate);
        let overruns = overruns_for(span);
        let (overrun, overruns_suffice) = (overruns > 0, overruns >= seqs.clone().count());
        let around = span.start.saturating_sub(40)..site.arrivals.len().min(span.end + 40);
        let nearby =
            gaps.iter().filter(|other| other.2.start < around.end && around.start < other.2.end);
        let mut missing = nearby.flat_map(|(era, seqs, _)| {
            seqs.clone().map(|seq| fates.get(&(*era, seq)).map(|it| it.0))
        });
        let first = missing.next().flatten();
        let sole_fate = first.filter(|_| missing.all(|fate| fate == first));
        let unexplained = |it: &world::Arrival| {
            let (era, seq) = number(it.sent);
            !world.orderly || !gaps.iter().any(|gap| gap.0 == era && gap.1.contains(&seq))
        };
        let (before, after) =
            (site.arrivals[..span.start].iter().rev(), site.arrivals[span.end + 1..].iter());
        let near_trouble = is_soon_unwatched(before)
            || is_soon_unwatched(after)
            || site.arrivals[around].iter().any(|it| it.fate != Fate::Kept && unexplained(it));
        let of_era = held.iter().filter(|(number, _)| number.0 == *era);
        let (first, first_at) = of_era.min_by_key(|(_, at)| **at).expect("a gap has neighbours");
        let channel = |it: &world::Arrival| world.sent[it.sent].channel;
        let is_first_heard = !site.arrivals[..*first_at]
            .iter()
            .any(|it| it.fate == Fate::Kept && channel(it) == channel(&site.arrivals[*first_at]));
        let may_precede_watch = seqs.end <= first.1
            && (is_first_heard || site.arrivals.iter().any(|it| it.fate == Fate::Unwatched));
        for seq in seqs.clone() {
            let reached = fates
                .get(&(*era, seq))
                .is_some_and(|(fate, at)| *fate != Fate::Overrun && span.contains(at));
            let (blind, dropped) = (has(Fate::Unwatched), has(Fate::Dropped));
            lacks.insert(
                (*era, seq),
                Lack {
                    blind,
                    dropped,
                    overrun,
                    overruns_suffice,
                    only_overruns,
                    near_trouble,
                    may_precede_watch,
                    sole_fate,
                    reached,
                },
            );
        }
    }
    View { held, lacks }
}

/// The verdicts that the evidence allows. Several only where it is not complete.
fn allowed(world: &World, views: &[View], ours: usize, number: Number) -> Vec<Verdict> {
    use Verdict::*;
    let lack = views[ours].lacks[&number];
    if world.sites[ours].foreign {
        return vec![Unverifiable];
    } else if lack.blind {
        return vec![Recorder];
    } else if lack.dropped {
        let certain = world.orderly && lack.sole_fate == Some(Fate::Dropped);
        return if certain { vec![Recorder] } else { vec![Recorder, Unverifiable] };
    } else if lack.overruns_suffice && lack.only_overruns && !lack.is_in_doubt() {
        return vec![Upstream];
    }
    // Reordering widens the stretch in which a number would have come.
    let mut verdicts = if lack.is_in_doubt() { vec![Unverifiable] } else { Vec::new() };
    verdicts.extend((lack.near_trouble && !world.orderly).then_some(Recorder));
    if lack.overrun {
        verdicts.extend((!lack.near_trouble).then_some(Unverifiable));
        verdicts.extend(lack.overruns_suffice.then_some(Upstream));
        return verdicts;
    }
    let others = || (0..views.len()).filter(|it| world.sites[*it].name != world.sites[ours].name);
    let site_is = |site: usize, holds: &dyn Fn(Lack) -> bool| {
        let at_site = others().filter(|it| {
            world.sites[*it].name == world.sites[site].name && !world.sites[*it].foreign
        });
        at_site
            .filter_map(|it| views[it].lacks.get(&number))
            .any(|it| !it.blind && !it.dropped && !it.overrun && holds(*it))
    };
    if views.iter().any(|it| it.held.contains_key(&number)) {
        verdicts.push(Path);
    } else {
        verdicts.extend(others().all(|site| site_is(site, &|_| true)).then_some(Publisher));
        let beyond_doubt = others().all(|site| site_is(site, &|it| !it.is_in_doubt()));
        verdicts.extend((!beyond_doubt).then_some(Unverifiable));
    }
    verdicts
}

#[test]
fn no_verdict_is_wrong_and_none_is_withheld_where_the_evidence_is_complete() {
    let (mut tally, mut exact) = (BTreeMap::<Verdict, u64>::new(), 0);
    for seed in super::seeds(fastrand::u64(..u64::MAX / 2), 600) {
        let (world, mut cuts) =
            (World::new(seed, Ipv4Addr::LOCALHOST), fastrand::Rng::with_seed(seed));
        for site in &world.sites {
            let [a, b] = [(); 2].map(|()| world.fold(site, &mut cuts).gaps);
            let differing = a.iter().zip(&b).find(|(a, b)| a != b);
            assert_eq!((a.len(), differing), (b.len(), None), "scenario {seed}");
        }

        let views: Vec<_> = world.sites.iter().map(|site| view(&world, site)).collect();
        let mut found = vec![BTreeMap::new(); views.len()];
        for gap in world.report(&world.write(&mut cuts)).iter().filter(|it| !it.at_edge) {
            let row = &gap.row;
            let before = world.sent.partition_point(|it| it.send_ns < row.before_send_ts.0);
            for seq in row.missing_from..=row.missing_to {
                let earlier = found[gap.vantage].insert((world.sent[before].era, seq), row.reason);
                assert!(earlier.is_none(), "scenario {seed}: {gap:?} twice");
            }
        }
        for (ours, (found, View { lacks, .. })) in found.iter().zip(&views).enumerate() {
            let odd: Vec<_> = found
                .keys()
                .filter(|it| !lacks.contains_key(it))
                .chain(lacks.keys().filter(|it| !found.contains_key(it)))
                .collect();
            assert!(
                odd.is_empty(),
                "scenario {seed}, vantage {ours}: {odd:?} of {} found, {} missing",
                found.len(),
                lacks.len()
            );
            for ((number, reason), lack) in found.iter().zip(lacks.values()) {
                let (verdict, allowed) = (reason.verdict(), allowed(&world, &views, ours, *number));
                let blames_another = matches!(verdict, Verdict::Path | Verdict::Publisher);
                assert!(
                    allowed.contains(&verdict) && !(blames_another && lack.reached),
                    "scenario {seed}, vantage {ours}, {number:?}: {reason:?}, not {allowed:?}; {lack:?}, orderly: {}",
                    world.orderly
                );
                *tally.entry(verdict).or_default() += 1;
                exact += u64::from(allowed.len() == 1);
            }
        }
    }
    println!("{tally:?}, {exact} with only one verdict allowed");
    assert!(tally.len() == 5 && 2 * exact > tally.values().sum());
}
