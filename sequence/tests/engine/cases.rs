//! Publishers that do what the specs do not allow.

use dz_wire::{Envelope, Feed, PortRole, SECOND};

use crate::vantage::*;

/// One each millisecond.
fn sent(numbers: impl IntoIterator<Item = u64>) -> Vec<Envelope> {
    let each = |(nth, seq)| envelope(PortRole::Mktdata, seq, START_NS + nth * MILLISECOND);
    (0..).zip(numbers).map(each).collect()
}

#[test]
fn a_restart_that_reuses_numbers_is_an_era() {
    let (facts, order) = hear(&sent((0..2000).chain(1500..1700).chain(1710..2500)));
    assert_eq!((facts.eras(), facts.sure_gaps()), (2, vec![(1700, 1709)]));
    assert_eq!((order.new_eras, order.others.len()), (1, 0));
}

#[test]
fn a_restart_whose_clock_is_behind_is_an_era() {
    for (first, again) in [(0, 0), (0, 5), (70_000, 0)] {
        let old = first..first + 2000;
        let mut arrivals = sent(old.chain(again..700).chain(710..2500));
        arrivals[2000..].iter_mut().for_each(|it| it.send_ns = Some(it.recv_ns - SECOND));
        let (facts, order) = hear(&arrivals);
        let gaps: Vec<_> = facts.gaps().map(|it| it.hole.missing()).collect();
        assert_eq!((facts.eras(), gaps), (2, vec![(700, 709)]), "{first} {again}");
        assert_eq!((order.new_eras, order.others.len()), (1, 0));
    }
}

#[test]
fn a_stray_makes_no_era_and_no_gap_and_gets_no_turn() {
    for stray in [3, 900_000, 1 << 40, u64::MAX] {
        let (facts, order) = hear(&sent((0..5000).chain([stray]).chain(5000..12_000)));
        assert_eq!((facts.eras(), facts.gaps().count()), (1, 0), "{stray}");
        assert_eq!((order.new_eras, order.gaps, order.others), (0, vec![], vec![5000]));
    }
}

#[test]
fn numbers_that_resume_after_a_long_retransmission_leave_no_sure_gap() {
    let (facts, _) = hear(&sent((0..5000).chain(100..200).chain(5000..6000)));
    assert_eq!(facts.sure_gaps(), []);
}

#[test]
fn a_second_publisher_behind_one_address_leaves_no_sure_gap_that_it_did_not_make() {
    for (offset, burst) in [(1_000_000, 1), (1_000_000, 50), (100, 1), (100, 40), (3, 1)] {
        let mut arrivals = Vec::new();
        for from in (0..10_000).step_by(burst) {
            for (sender, offset) in [(1, 0), (2, offset)] {
                for seq in (from..from + burst as u64).map(|it| it + offset) {
                    let ns = START_NS + arrivals.len() as u64 * MILLISECOND;
                    arrivals.push(envelope(PortRole::Mktdata, seq, ns));
                    arrivals.last_mut().unwrap().source.set_port(sender);
                }
            }
        }
        assert_eq!(hear(&arrivals).0.sure_gaps(), [], "{offset} {burst}");
    }
}

#[test]
fn a_publisher_that_sends_from_several_sockets_still_has_sure_gaps() {
    let mut arrivals = sent((0..500).chain(502..1000));
    arrivals.iter_mut().for_each(|it| it.source.set_port(it.seq as u16 % 4));
    assert_eq!(hear(&arrivals).0.sure_gaps(), [(500, 501)]);
}

#[test]
fn a_copy_from_an_earlier_era_opens_none_however_old_it_is() {
    for age in [7000, 100_000] {
        let mut arrivals = sent((0..100).chain(0..age + 50));
        arrivals[100..].iter_mut().for_each(|it| it.session = 1);
        let at = 100 + age as usize;
        arrivals.insert(at, Envelope { recv_ns: arrivals[at].recv_ns, ..arrivals[40] });
        let (facts, order) = hear(&arrivals);
        assert_eq!((facts.eras(), order.new_eras, order.others), (2, 1, vec![at]), "{age}");
    }
}

#[test]
fn ports_that_only_seem_to_share_a_counter_lose_nothing_unremarked() {
    // The first two steps look like one counter.
    let roles = [PortRole::Mktdata, PortRole::Refdata, PortRole::Mktdata];
    let numbers = roles.into_iter().zip([0, 1, 2]);
    let rest = [(PortRole::Mktdata, 1), (PortRole::Refdata, 0), (PortRole::Refdata, 2)];
    let each = |(role, seq): (_, u64)| envelope(role, seq, START_NS + seq);
    let arrivals: Vec<_> = numbers.chain(rest).map(each).collect();
    let (facts, order) = hear(&arrivals);
    assert_eq!((facts.gaps().count(), order.datagrams), (0, vec![0, 1, 2, 5]));
    assert_eq!((order.others, order.gaps), (vec![3, 4], vec![(1, 1), (0, 0)]));
}

#[test]
fn two_feeds_with_one_source_group_and_channel_are_kept_apart() {
    let (mut engine, mut facts) = (engine(), Facts::default());
    let ports = [(1, Some(Feed::TopOfBook)), (2, Some(Feed::MarketByPrice)), (3, None)];
    let nth_feeds = ports.map(|(port, feed)| {
        let mut it = Envelope { feed, ..envelope(PortRole::Mktdata, 0, START_NS) };
        it.destination.set_port(port);
        engine.take(&it, &mut facts).unwrap().channel.nth_feed
    });
    assert_eq!(nth_feeds, [0, 1, 0]);
}
