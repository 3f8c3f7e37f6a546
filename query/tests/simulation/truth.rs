//! Holds the report of a troubled world against what its publisher and paths really did.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use dz_query::report::Ruled;
use dz_schemas::Verdict;
use dz_wire::SECOND;

use super::world::*;

/// Each has a meeting of troubles that few others have. The seeds are fixed, since about one world in
/// a thousand is past what can be told: see the limits in `docs/verdicts.md`.
const RARE_WORLDS: [u64; 26] = [
    445, 486, 591, 682, 731, 753, 852, 984, 1214, 1256, 1552, 1629, 1697, 1785, 2267, 2451, 2784,
    2989, 3071, 3368, 3491, 3805, 3960, 4795, 6750, 7823,
];

/// What became of each datagram at a site, by its index among those sent.
type Fates = HashMap<usize, Fate>;

fn speaks_of(world: &World, gap: &Ruled, sent: &Sent) -> bool {
    let row = &gap.row;
    (row.channel_id, row.reset_count) == (sent.channel, sent.reset_count)
        && (world.shares_counter || row.port_role == sent.role)
        && (row.missing_from..=row.missing_to).contains(&sent.seq)
}

/// Each number that someone is blamed for must have been due, and lost in the way that is said.
fn check_blame(world: &World, fates: &[Fates], gap: &Ruled) -> Result<(), String> {
    let (row, own) = (&gap.row, &fates[gap.vantage]);
    let is_true = |(index, sent): &(usize, &Sent)| match row.verdict {
        Verdict::Path => {
            !own.contains_key(index) && fates.iter().any(|it| it.get(index) == Some(&Fate::Kept))
        }
        _ => sent.kind != Kind::Stray && fates.iter().all(|it| !it.contains_key(index)),
    };
    // A publisher's clock that steps back may put a gap's numbers outside its neighbours' times.
    let (before, after) = (row.before_ts.min(row.after_ts).0, row.before_ts.max(row.after_ts).0);
    let was_due = |it: &Sent| before <= it.at_ns + 29 * SECOND && it.at_ns <= after + 11 * SECOND;
    let spoken =
        world.sent.iter().enumerate().filter(|(_, it)| speaks_of(world, gap, it) && was_due(it));
    let (sent_from, sent_to) = (row.before_send_ts.0, row.after_send_ts.0);
    let mut by_number = BTreeMap::<u64, Vec<_>>::new();
    spoken.for_each(|it| by_number.entry(it.1.seq).or_default().push(it));
    if by_number.len() as u64 != row.missing_count {
        return Err("some of its numbers were never due".into());
    }
    for (seq, mut uses) in by_number {
        // A number that was used in several eras.
        if uses.iter().any(|(_, it)| (sent_from..=sent_to).contains(&it.send_ns)) {
            uses.retain(|(_, it)| {
                it.kind == Kind::Stray || (sent_from..=sent_to).contains(&it.send_ns)
            });
        }
        if !uses.iter().any(is_true) {
            return Err(format!("it is not true of {seq}: {uses:?}"));
        }
    }
    Ok(())
}

/// The first datagram that the site lacks, that another holds, and that no gap speaks of.
fn unreported<'a>(
    world: &'a World,
    fates: &[Fates],
    gaps: &[Ruled],
    site: usize,
    late_ns: u64,
) -> Option<&'a Sent> {
    let Listened { from_ns, to_ns, .. } = world.sites[site].listened?;
    // Near the ends of listening, numbers are placed by the second, and by an arrival that may be late.
    let provable =
        from_ns + 6500 * SECOND / 1000..to_ns.saturating_sub(1500 * SECOND / 1000 + late_ns);
    let is_kept = |fates: &Fates, index| fates.get(&index) == Some(&Fate::Kept);
    // One datagram by itself cannot be told from a stray, so it proves no era.
    let proves = |fates: &Fates, index: usize| {
        let of = |at: usize| (world.sent[at].era, world.sent[at].role);
        let others = || fates.keys().filter(|at| **at != index && of(**at) == of(index));
        is_kept(fates, index) && others().any(|at| is_kept(fates, *at))
    };
    let lost = world.sent.iter().enumerate().filter(|(index, it)| {
        it.kind == Kind::InSequence
            && provable.contains(&it.at_ns)
            && !is_kept(&fates[site], *index)
            && fates.iter().any(|it| proves(it, *index))
    });
    let mut lost = lost.map(|(_, it)| it);
    // A restart that keeps its count can hide within a gap, whose numbers are then of two eras.
    let hides = |gap: &Ruled, it: &Sent| {
        let sent_ns = gap.row.before_send_ts.0..=gap.row.after_send_ts.0;
        let mut within = world.sent.iter().filter(|other| sent_ns.contains(&other.send_ns));
        sent_ns.contains(&it.send_ns)
            && speaks_of(world, gap, &Sent { seq: gap.row.missing_from, ..*it })
            && within.any(|other| other.channel == it.channel && other.era != it.era)
    };
    let own = || gaps.iter().filter(|gap| gap.vantage == site);
    lost.find(|it| !own().any(|gap| speaks_of(world, gap, it) || hides(gap, it)))
}

#[test]
fn in_troubled_worlds_no_blame_is_wrong_and_no_provable_loss_is_unreported() {
    let (mut blamed, mut faults) = (BTreeMap::<_, u64>::new(), Vec::new());
    let rare = RARE_WORLDS.into_iter().filter(|_| std::env::var_os("SCENARIO").is_none());
    for seed in super::seeds(0, 400).chain(rare) {
        let (world, troubles) = World::troubled(seed, Ipv4Addr::LOCALHOST);
        let gaps = world.report(&world.write(&mut fastrand::Rng::with_seed(seed)));
        let of_site = |site: &Site| site.arrivals.iter().map(|it| (it.sent, it.fate)).collect();
        let fates: Vec<Fates> = world.sites.iter().map(of_site).collect();
        let mut own = Vec::new();
        for gap in &gaps {
            *blamed.entry((gap.row.verdict, gap.at_edge)).or_default() +=
                gap.row.missing_count.min(999);
            if matches!(gap.row.verdict, Verdict::Path | Verdict::Publisher) {
                own.extend(
                    check_blame(&world, &fates, gap)
                        .err()
                        .map(|why| format!("wrong: {why}; {gap:?}")),
                );
            }
        }
        // Where two datagrams share a number or a time, holding one proves nothing of the other.
        let can_prove = !troubles.second_publisher
            && !troubles.publisher_clock_steps
            && !troubles.recorder_clock_steps;
        for site in (0..world.sites.len()).filter(|_| can_prove) {
            let lost =
                unreported(&world, &fates, &gaps, site, 8 * SECOND * u64::from(troubles.very_late));
            own.extend(lost.map(|sent| format!("unreported: at {site}, {sent:?}")));
        }
        faults.extend(own.first().map(|fault| format!("scenario {seed}, {troubles:?}: {fault}")));
    }
    println!("{blamed:?}");
    assert!(faults.is_empty(), "{} worlds:\n{}", faults.len(), faults.join("\n"));
    for kind in [(Verdict::Path, true), (Verdict::Path, false), (Verdict::Publisher, false)] {
        assert!(blamed.contains_key(&kind), "{blamed:?}");
    }
}
