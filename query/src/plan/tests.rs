use std::net::Ipv4Addr;

use dz_schemas::{Derivation, EraRow, Origin, Time};
use dz_wire::{DropScope, Identity, LinkHeaders};

use super::*;

const FEED: &str = "tob";

/// Object `seq` lasts a minute. Its digest stands for its content.
fn manifest(seq: u64, sha256: &str) -> Manifest {
    Manifest {
        site: "ams".into(),
        recorder: "r1".into(),
        env: String::new(),
        feed: FEED.into(),
        build_version: String::new(),
        build_commit: String::new(),
        config_hash: String::new(),
        segment_seq: seq,
        start_ns: seq * 60 * SECOND,
        end_ns: (seq + 1) * 60 * SECOND,
        datagram_count: 0,
        payload_byte_count: 0,
        object_key: seq.to_string(),
        byte_count: 0,
        sha256: sha256.into(),
        instances: Vec::new(),
        short_datagrams: 0,
        instances_dropped: 0,
        capture_drop_total: 0,
        capture_drop_scope: DropScope::PortRole,
        interface_drop_total: 0,
        roles_joined: Vec::new(),
        protocol: Default::default(),
        link_headers: LinkHeaders::Captured,
        link_header_exceptions: 0,
        format_version: 0,
        run_id: String::new(),
        predecessor: None,
        recovered: false,
        losses: Vec::new(),
        watches_host: false,
        corrupt_datagrams: 0,
    }
}

/// One feed's directory and ledger.
#[derive(Default)]
struct Archive {
    objects: std::collections::BTreeMap<u64, (Manifest, Status)>,
    ledger: Index,
    held: Vec<Entry>,
    recipe: &'static str,
}

impl Archive {
    fn loaded(seqs: &[u64]) -> Self {
        let mut archive = Self::default();
        seqs.iter().for_each(|seq| archive.publish(*seq, "aa"));
        assert_eq!(archive.load(), seqs);
        archive
    }

    fn publish(&mut self, seq: u64, sha256: &str) {
        self.objects.insert(seq, (manifest(seq, sha256), Status::Found));
    }

    fn mark(&mut self, seq: u64, status: Status) {
        self.objects.get_mut(&seq).unwrap().1 = status;
    }

    fn seen(&self) -> impl Iterator<Item = Seen<'_>> {
        let objects = self.objects.iter();
        objects.map(|(seq, (manifest, status))| Seen {
            manifest,
            order: (1, *seq),
            status: *status,
        })
    }

    fn planner(&self) -> Planner<'_> {
        Planner { feed: FEED, recipe: self.recipe, ledger: Some(&self.ledger), held: &self.held }
    }

    /// One pass, which returns what it derived. The state remembers the last two objects.
    fn derive(&mut self) -> Vec<u64> {
        let mut derived = Vec::new();
        for at in self.planner().skipped(self.seen()).objects..self.objects.len() {
            let object = self.seen().nth(at).unwrap();
            if !self.planner().is_stale(object) {
                continue;
            }
            let Seen { manifest: Manifest { object_key, sha256, .. }, order, .. } = object;
            let from_state = self.planner().last(..order).map(|it| it.state).unwrap_or_default();
            let state = format!("{},{object_key}{sha256}", from_state.rsplit(',').next().unwrap());
            let (recipe, receipt) = (self.recipe.into(), format!("{OBJECT}{object_key}"));
            let how = Derived { order, from_state, state, recipe, receipt };
            self.held.push(Entry { derived: Some(how), ..Entry::new(object_key, sha256, FEED) });
            self.mark(order.1, Status::Derived);
            derived.push(order.1);
        }
        derived
    }

    fn load(&mut self) -> Vec<u64> {
        let derived = self.derive();
        self.held.drain(..).for_each(|entry| self.ledger.insert(entry));
        derived
    }

    fn unloaded(&self, awaited: Awaited) -> Vec<u64> {
        let ends_ns = self.planner().unloaded(self.seen(), awaited);
        ends_ns.into_iter().map(|end_ns| end_ns / (60 * SECOND) - 1).collect()
    }

    fn compaction(&self) -> Compaction<'_> {
        let fingerprints = HashSet::from(["present".into()]);
        Compaction { objects: self.seen().collect(), fingerprints, scanned: None, is_settled: true }
    }
}

fn sorted(names: impl IntoIterator<Item = String>) -> Vec<String> {
    names.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[test]
fn a_new_object_is_derived_once_and_lags_until_it_is_in_the_ledger() {
    let mut archive = Archive::loaded(&[0, 1]);
    archive.publish(2, "AA");
    assert_eq!(archive.unloaded(Awaited::Entry), [2]);
    assert_eq!(archive.derive(), [2]);
    let skipped = archive.planner().skipped(archive.seen());
    assert_eq!(skipped, Skipped { objects: 3, held: 1, loaded: 2 });
    assert_eq!(archive.unloaded(Awaited::Entry), [2]);
    assert_eq!(archive.load(), [0; 0]);
    assert_eq!(archive.unloaded(Awaited::Entry), [0; 0]);
}

#[test]
fn a_late_object_makes_its_successors_stale_until_the_states_agree() {
    let mut archive = Archive::loaded(&[0, 2, 3, 4, 5]);
    archive.publish(1, "aa");
    assert_eq!(archive.derive(), [1, 2, 3]);
    assert_eq!(archive.unloaded(Awaited::Entry), [1, 2, 3]);
    assert_eq!(archive.load(), [0; 0]);
}

#[test]
fn a_pass_that_stopped_after_a_late_object_is_resumed_from_the_ledger() {
    let mut archive = Archive::loaded(&[0, 2, 3, 4]);
    archive.publish(1, "aa");
    archive.derive();
    archive.held.truncate(1);
    assert_eq!(archive.load(), [2, 3]);
}

#[test]
fn a_changed_object_is_derived_again_and_a_mere_copy_is_not() {
    let mut archive = Archive::loaded(&[0, 1, 2, 3, 4]);
    archive.publish(1, "AA");
    assert_eq!(archive.load(), [0; 0]);
    archive.publish(1, "bb");
    assert_eq!(archive.load(), [1, 2, 3]);
}

#[test]
fn a_damaged_object_is_left_out_until_it_is_repaired() {
    let mut archive = Archive::loaded(&[0]);
    (1..5).for_each(|seq| archive.publish(seq, "aa"));
    archive.mark(1, Status::PassedOver);
    assert_eq!(archive.load(), [2, 3, 4]);
    assert_eq!(archive.unloaded(Awaited::Entry), [0; 0]);
    assert_eq!(archive.planner().skipped(archive.seen()).loaded, 4);
    archive.publish(1, "aa");
    assert_eq!(archive.load(), [1, 2, 3]);
}

#[test]
fn an_evicted_predecessor_still_gives_its_state() {
    let mut archive = Archive::loaded(&[0, 1]);
    archive.objects.clear();
    archive.publish(2, "aa");
    assert_eq!(archive.load(), [2]);
    assert_eq!(archive.planner().last(..).unwrap().from_state, "0aa,1aa");
}

#[test]
fn a_reload_derives_only_what_it_names_if_the_state_comes_out_the_same() {
    let mut archive = Archive::loaded(&[0, 1, 2]);
    archive.mark(1, Status::Reload);
    assert_eq!(archive.unloaded(Awaited::Entry), [1]);
    assert_eq!(archive.load(), [1]);
    assert_eq!(archive.load(), [0; 0]);
}

#[test]
fn a_new_recipe_makes_every_object_stale_and_dropping_it_none() {
    let mut archive = Archive::loaded(&[0, 1]);
    archive.recipe = "market_data";
    assert_eq!(archive.unloaded(Awaited::Entry), [0; 0]);
    assert_eq!(archive.unloaded(Awaited::Recipe), [0, 1]);
    assert_eq!(archive.load(), [0, 1]);
    archive.recipe = "";
    assert_eq!(archive.unloaded(Awaited::Recipe), [0; 0]);
    assert_eq!(archive.load(), [0; 0]);
}

#[test]
fn the_original_recorders_entry_counts_unless_there_is_a_recipe() {
    let mut archive = Archive::default();
    archive.publish(0, "aa");
    archive.ledger.insert(Entry::new("0", "AA", ""));
    assert_eq!(archive.load(), [0; 0]);
    archive.recipe = "market_data";
    assert_eq!(archive.load(), [0]);
}

#[test]
fn without_a_ledger_an_object_is_derived_once_in_each_run() {
    let mut archive = Archive::loaded(&[0, 1]);
    archive.publish(1, "aa");
    let planner = Planner { ledger: None, ..archive.planner() };
    assert_eq!(Vec::from_iter(archive.seen().map(|it| planner.is_stale(it))), [false, true]);
    assert_eq!(planner.unloaded(archive.seen(), Awaited::Entry), [120 * SECOND]);
}

#[test]
fn a_successor_is_awaited_for_twice_an_objects_length_within_limits() {
    for (lasted, awaited) in [(1, 10), (60, 120), (3600, 600)] {
        let newest = Manifest { end_ns: lasted * SECOND, ..manifest(0, "aa") };
        let deadline_ns = (lasted + awaited) * SECOND;
        assert!(!is_overdue(&newest, deadline_ns) && is_overdue(&newest, deadline_ns + 1));
    }
}

#[test]
fn compaction_keeps_the_states_that_present_and_future_objects_start_from() {
    let mut archive = Archive::loaded(&[0, 1, 2, 3, 4]);
    archive.objects.retain(|seq, _| *seq == 2);
    let obsolete = archive.compaction().obsolete(&archive.ledger, Vec::new());
    assert_eq!(sorted(obsolete.entries.into_iter().map(|(key, _)| key)), ["0", "3"]);
    assert_eq!(sorted(obsolete.receipts), ["object-0", "object-3"]);

    let elsewhere = Compaction { scanned: Some(&["mbp".into()]), ..archive.compaction() };
    let obsolete = elsewhere.obsolete(&archive.ledger, vec!["object-0".into()]);
    assert!(obsolete.entries.is_empty() && obsolete.receipts.is_empty());
}

#[test]
fn a_receipt_without_an_entry_is_removed_only_when_nothing_is_in_flight() {
    let archive = Archive::loaded(&[0]);
    let names = ["object-0", "object-stray", "damaged-present", "damaged-gone", "tail-x"];
    let removed = |it: Compaction<'_>| it.obsolete(&archive.ledger, names.map(Into::into).into());
    assert_eq!(removed(archive.compaction()).receipts, ["object-stray", "damaged-gone"]);
    let busy = Compaction { is_settled: false, ..archive.compaction() };
    assert_eq!(removed(busy).receipts, ["damaged-gone"]);
}

/// The keys of a row for each channel.
fn keys(channels: &[u8]) -> Vec<Rows> {
    let era = |channel_id: &u8| EraRow {
        feed: FEED.into(),
        source_addr: Ipv4Addr::LOCALHOST,
        channel_id: *channel_id,
        dst_port: 1,
        anchor_ts: Time(0),
        anchor_seq: 0,
        reset_count: 0,
        anchor_certain: true,
        continuation: false,
        group_addr: Ipv4Addr::LOCALHOST,
    };
    let origin = Origin::of(&Identity::default(), Derivation::Archive);
    vec![Rows::of(&Vec::from_iter(channels.iter().map(era)), &origin).retraction(|_| true)]
}

#[test]
fn a_posted_row_is_retracted_unless_this_unit_or_one_just_before_has_it() {
    let later = Archive::loaded(&[9]).planner().last(..);
    let mut current = Current::of(&keys(&[1]));
    let mut check = |now: &[u8], posted: &[u8], later: Option<&Derived>, retracted: &[u8]| {
        let rows = current.retract(&keys(now), keys(posted).iter(), later);
        assert_eq!(rows[0].key_hashes(), keys(retracted)[0].key_hashes());
    };
    check(&[2, 4], &[1, 2, 3], later.as_ref(), &[3]);
    check(&[], &[4, 5], None, &[5]);
    // The feed's end has been reached, so those keys protect nothing any more.
    check(&[], &[4], None, &[4]);
}
