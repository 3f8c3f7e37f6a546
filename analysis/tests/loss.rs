//! Cases that the simulation does not make: shared counters, broken numbers, late arrivals, caps.

use std::net::{Ipv4Addr, SocketAddrV4};

use dz_analysis::loss::{Findings, INSTANCES_MAX, LossFold, Opening};
use dz_schemas::Reason;
use dz_wire::*;

const MILLISECOND: u64 = 1_000_000;

/// A vantage whose clock moves on with each arrival.
struct Tape {
    fold: LossFold,
    now_ns: u64,
    step_ns: u64,
    source_addr: Ipv4Addr,
}

impl Tape {
    fn new(step_ns: u64) -> Self {
        let mut fold = LossFold::default();
        fold.open(&Opening { complete: true, ..Default::default() });
        Self { fold, now_ns: 1_000_000 * SECOND, step_ns, source_addr: Ipv4Addr::LOCALHOST }
    }

    fn arrive(&mut self, role: PortRole, sequence: u64, send_ns: u64) {
        self.now_ns += self.step_ns;
        let header = HeaderFields { sequence, send_ns, declared_len: 24, ..Default::default() };
        self.fold.datagram(&Datagram {
            protocol: Default::default(),
            recv_ns: self.now_ns,
            stamp_kind: StampKind::KernelSoftware,
            src: SocketAddrV4::new(self.source_addr, 1),
            dst: SocketAddrV4::new(synth::GROUP, role as u16),
            role,
            ttl: 1,
            payload: &header.encode(),
            wire_len: 24,
            drops_before: 0,
        });
    }

    /// Each is sent as it arrives.
    fn on(&mut self, role: PortRole, numbers: impl IntoIterator<Item = u64>) {
        numbers.into_iter().for_each(|seq| self.arrive(role, seq, self.now_ns));
    }

    fn play(&mut self, numbers: impl IntoIterator<Item = u64>) {
        self.on(PortRole::Mktdata, numbers);
    }

    fn finish(mut self) -> (Vec<(u64, u64, Reason)>, Findings) {
        self.fold.close();
        self.fold.finish();
        let findings = self.fold.findings;
        (
            findings.gaps.iter().map(|it| (it.missing_from, it.missing_to, it.reason)).collect(),
            findings,
        )
    }
}

#[test]
fn ports_that_share_a_counter_report_a_gap_once_and_ports_in_step_do_not_share() {
    let (mut shared, mut apart) = (Tape::new(100 * MILLISECOND), Tape::new(100 * MILLISECOND));
    for seq in 0..500 {
        let role = if seq % 90 == 7 { PortRole::Refdata } else { PortRole::Mktdata };
        shared.on(role, (seq != 187 && seq != 300).then_some(seq));
        apart.play((seq != 300).then_some(seq));
        apart.on(PortRole::Refdata, [seq]);
    }
    let (gaps, findings) = shared.finish();
    assert_eq!(gaps, [(187, 187, Reason::SingleSite), (300, 300, Reason::SingleSite)]);
    assert!(findings.gaps.iter().all(|it| it.shared_counter && it.port_role == PortRole::Mktdata));
    assert_eq!(apart.finish().0, [(300, 300, Reason::SingleSite)]);
}

#[test]
fn a_number_fills_its_gap_for_five_seconds_and_is_late_after_that() {
    for (wait, gaps, late) in [(5000, 0, 0), (5001, 1, 1), (9000, 1, 1)] {
        let mut tape = Tape::new(MILLISECOND);
        tape.play([0].into_iter().chain(2..2 + wait));
        tape.arrive(PortRole::Mktdata, 1, 0);
        let (found, findings) = tape.finish();
        assert_eq!(
            (found.len(), findings.coverage[0].late_count, findings.coverage[0].duplicate_count),
            (gaps, late, 0)
        );
    }
}

#[test]
fn a_broken_number_or_a_retransmission_makes_neither_a_gap_nor_an_era() {
    for strays in [&[u64::MAX][..], &[1 << 40], &[900_000], &[3], &[3, 4, 5, 6]] {
        let mut tape = Tape::new(MILLISECOND);
        tape.play((0..5000).chain(strays.iter().copied()).chain(5000..12_000));
        let (gaps, findings) = tape.finish();
        assert_eq!((gaps, findings.eras.len()), (vec![], 1), "{strays:?}");
    }
}

#[test]
fn a_socket_that_dropped_explains_only_its_own_port() {
    let mut tape = Tape::new(MILLISECOND);
    tape.play(1000..1100);
    tape.on(PortRole::Refdata, [0]);
    let loss = Loss { role: Some(PortRole::Refdata), ..Loss::counted(Cause::Socket, 9, 0, 0) };
    tape.fold.note(&Note::Loss { ring: 0, loss });
    tape.play(1102..1200);
    tape.on(PortRole::Refdata, [10]);
    assert_eq!(tape.finish().0, [(1100, 1101, Reason::SingleSite), (1, 9, Reason::OwnLoss)]);
}

#[test]
fn a_quiet_instance_still_finds_its_drop_after_thousands_of_others() {
    let mut tape = Tape::new(10 * MILLISECOND);
    let drop = |tape: &mut Tape| {
        tape.fold.note(&Note::Loss { ring: 0, loss: Loss::counted(Cause::Ring, 1, 0, 0) })
    };
    tape.on(PortRole::Refdata, [0]);
    drop(&mut tape);
    for seq in 1000..6000 {
        tape.play([2 * seq]);
        drop(&mut tape);
    }
    tape.play([12_000]);
    tape.on(PortRole::Refdata, [2]);
    let gaps = tape.finish().0;
    assert!(gaps.len() == 5001 && gaps.iter().all(|it| it.2 == Reason::OwnLoss));
}

#[test]
fn a_clock_that_steps_back_does_not_hold_gaps_open() {
    let mut tape = Tape::new(10 * MILLISECOND);
    tape.play(0..10);
    tape.now_ns -= 3600 * SECOND;
    tape.play((10..20).chain(21..1000));
    assert_eq!(tape.fold.findings.gaps.len(), 1);
    assert_eq!(tape.finish().0, [(20, 20, Reason::SingleSite)]);
}

#[test]
fn caps_that_were_hit_show_in_the_rows() {
    let mut tape = Tape::new(1000);
    tape.play((0..400_000).map(|seq| 2 * seq));
    for nth in 0..INSTANCES_MAX as u32 + 9 {
        tape.source_addr = Ipv4Addr::from_bits(nth);
        tape.play([0]);
    }
    let (gaps, findings) = tape.finish();
    assert_eq!(
        (gaps.len(), gaps[0].2, gaps[399_998].2),
        (399_999, Reason::Capped, Reason::SingleSite)
    );
    assert_eq!(
        (findings.coverage.len(), findings.coverage[0].untracked_count),
        (INSTANCES_MAX, 10)
    );
}

#[test]
fn a_stray_on_a_slow_feed_is_never_a_clean_gap() {
    for (step_millis, stray) in
        [(500, 1 << 28), (2000, 1 << 28), (4900, 900_000), (500, 600), (500, 140), (500, 110)]
    {
        let mut tape = Tape::new(step_millis * MILLISECOND);
        tape.play((0..100).chain([stray]).chain(100..150).chain(151..200));
        assert_eq!(tape.finish().0, [(150, 150, Reason::SingleSite)], "{step_millis}");
    }
    // It is too near to be known for a stray, nothing follows in time, or the input ends.
    for (step_millis, stray, after) in [(1, 110, 5), (20_000, 1 << 28, 100), (1, 1 << 28, 0)] {
        let mut tape = Tape::new(step_millis * MILLISECOND);
        tape.play((0..100).chain([stray]).chain(100..100 + after));
        let reasons: Vec<_> = tape.finish().0.iter().map(|it| it.2).collect();
        assert_eq!(reasons, [Reason::UncertainSeries], "{step_millis}");
    }
}

#[test]
fn a_long_gap_that_the_numbers_go_on_from_is_clean() {
    let mut tape = Tape::new(2 * SECOND);
    tape.play((0..100).chain(900_000..900_002));
    assert_eq!(tape.finish().0, [(100, 899_999, Reason::SingleSite)]);
}

#[test]
fn the_distance_between_two_counters_that_take_turns_is_no_clean_gap() {
    for offsets in [[0, 1_000_000], [1_000_000, 0]] {
        let mut tape = Tape::new(MILLISECOND);
        tape.play((0..10_000).flat_map(|nth| offsets.map(|it| it + nth)));
        let (gaps, _) = tape.finish();
        assert!(gaps.iter().all(|it| it.2 == Reason::UncertainSeries), "{gaps:?}");
    }
}

#[test]
fn a_late_arrival_is_held_however_many_gaps_have_closed_since() {
    // Past the limit, the copy of 2 is taken for late too.
    for (gap_count, late, duplicates) in [(8000, 1, 1), (20_000, 2, 0)] {
        let mut tape = Tape::new(MILLISECOND);
        let end = 2 * gap_count;
        tape.play((0..end).step_by(2).chain(end..end + 7000));
        [1, 2].into_iter().for_each(|seq| tape.arrive(PortRole::Mktdata, seq, 0));
        let (gaps, Findings { coverage, runs, .. }) = tape.finish();
        assert_eq!(gaps.len() as u64, gap_count);
        assert_eq!((coverage[0].late_count, coverage[0].duplicate_count), (late, duplicates));
        assert!(runs.iter().any(|it| (it.first_seq, it.last_seq) == (1, 1)));
    }
}

#[test]
fn a_shared_counter_is_recognised_though_the_other_ports_first_number_is_out_of_order() {
    for order in [[11, 10, 12], [10, 12, 11]] {
        let mut tape = Tape::new(MILLISECOND);
        for seq in (0..10).chain(order).chain(13..9000) {
            let role = if seq == 11 { PortRole::Refdata } else { PortRole::Mktdata };
            tape.arrive(role, seq, SECOND + seq);
        }
        assert_eq!(tape.finish().0, [], "{order:?}");
    }
}
