//! The `dz_recorder_*` families.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use dz_wire::{Cause, Identity, PortRole, Unwatched};
use enumset::EnumSet;

use super::exposition::{Exposition, Labels, seconds};
use crate::archive::{Archive, FeedStore};
use crate::board::{Board, FeedBoard, Store, blind_seconds};
use crate::capture::TapReport;
use crate::health::{Counters, Histogram, InstanceHealth, RoleCounters, ValueCounts};
use crate::{CaptureMode, lock};

/// What the host counts, apart from the devices' own drops.
pub(super) const HOST_CAUSES: [Cause; 5] = [
    Cause::Host,
    Cause::HostInexact,
    Cause::InterfaceErrors,
    Cause::IpDiscards,
    Cause::UdpChecksum,
];

pub(super) fn render(board: &Board) -> String {
    let mut out = Exposition::new("dz_recorder_");
    let (identity, feeds) = (lock(&board.identity).clone(), board.feeds());
    let host = Labels::default().with("site", &identity.site).with("recorder", &identity.recorder);
    process(&mut out, &host, board, &identity);
    board.archive.iter().for_each(|it| archive(&mut out, &host, it));
    for feed in &feeds {
        let (labels, taps) = (host.with("feed", &feed.settings.spec), feed.taps());
        link(&mut out, &labels, feed, &taps);
        for tap in &taps {
            traffic(&mut out, &labels, &tap.health.counters, board.mode);
        }
        pooled(&mut out, &labels, &taps);
        instances(&mut out, &labels, &taps);
        match &feed.store {
            Store::Archive { files, .. } => feed_archive(&mut out, &labels, files),
            #[cfg(feature = "rows")]
            Store::Inline(inline) => {
                let behind_capture = |actor: &&std::sync::Arc<dz_runtime::ActorState>| {
                    actor.spec.group.as_ref() == Some(&inline.spec)
                        && actor.spec.stage > crate::recorder::Stage::Capture as usize
                };
                let restarts = board
                    .actors
                    .actors()
                    .iter()
                    .filter(behind_capture)
                    .map(|it| it.restarts())
                    .sum();
                let dropped = taps.iter().map(|tap| tap.health.counters.writer_drops).sum();
                crate::inline::render(&mut out, &labels, inline, dropped, restarts);
            }
        }
        out.gauge(
            ("writable", "1 if the feed's segments can be written."),
            &labels,
            board.is_writable(feed).into(),
        );
    }
    out.render()
}

#[rustfmt::skip]
fn process(out: &mut Exposition, host: &Labels, board: &Board, identity: &Identity) {
    let build = host.with("version", &identity.build_version).with("commit", &identity.build_commit);
    out.gauge(("build_info", "Always 1; the labels name the build and the configuration."), &build.with("config_hash", &identity.config_hash), 1.0);
    out.gauge(("start_timestamp_seconds", "When this run started."), host, seconds(board.started_ns));
    for actor in board.actors.actors() {
        out.count(("actor_restarts_total", "Times that the actor failed and was started again."), &host.with("actor", &actor.spec.name), actor.restarts());
    }
    out.gauge(("config_last_reload_successful", "0 if the latest reload was refused or failed, and otherwise 1."), host, (!board.reload_failed.load(Relaxed)).into());
    let capture = board.feeds().iter().map(|feed| feed.link.mailbox_drops.load(Relaxed)).sum();
    for (mailbox, drops) in board.archive.iter().flat_map(|it| it.mailbox_drops()).chain([("capture", capture)]) {
        out.count(("mailbox_drops_total", "Messages that a full mailbox refused. They are offered again, or spilled."), &host.with("mailbox", mailbox), drops);
    }
}

#[rustfmt::skip]
fn archive(out: &mut Exposition, host: &Labels, archive: &Archive) {
    out.count(("segments_evicted_total", "Objects and unpublished segments deleted to make room."), host, archive.evicted.load(Relaxed));
    for (family, value) in [
        (("compressor_backlog_segments", "Sealed segments that are not compressed yet."), archive.backlog.load(Relaxed) as u64),
        (("disk_free_bytes", "Space left on the archive's filesystem."), archive.free_bytes.load(Relaxed)),
        (("archive_budget_bytes", "archive.staging_max."), archive.limits.staging_max()),
        (("archive_held_bytes", "Bytes that holds keep from eviction."), archive.held_bytes.load(Relaxed)),
    ] {
        out.gauge(family, host, value as f64);
    }
}

#[rustfmt::skip]
fn feed_archive(out: &mut Exposition, labels: &Labels, feed: &FeedStore) {
    let report = lock(&feed.report).clone();
    for (family, value) in [
        (("segments_published_total", "Objects published."), report.published),
        (("segments_recovered_total", "Published objects that were salvaged from an unfinished segment."), report.recovered),
        (("segments_evicted_unpublished_total", "Segments evicted before they could be published."), report.evicted_unpublished),
        (("publication_failures_total", "Failed attempts to compress, hash or publish a segment."), report.publication_failures),
        (("write_failures_total", "Failed attempts to create, write or sync a segment."), feed.write_failures.load(Relaxed)),
    ] {
        out.count(family, labels, value);
    }
    let retention_ns = report.oldest_unheld_ns.map_or(0, |oldest| dz_runtime::wall_ns().saturating_sub(oldest));
    for (family, value) in [
        (("archive_oldest_segment_timestamp_seconds", "Start of the oldest object on disk; 0 if there is none."), seconds(report.oldest_ns.unwrap_or(0)).floor()),
        (("archive_retention_seconds", "Age of the oldest object that no hold keeps; 0 if there is none."), seconds(retention_ns)),
        (("archive_segments_retained", "Objects on disk."), report.retained as f64),
        (("archive_segments_unpublished", "Sealed segments that are not published yet."), report.unpublished as f64),
        (("archive_disk_bytes", "Bytes of the feed's objects and segments."), report.bytes as f64),
    ] {
        out.gauge(family, labels, value);
    }
}

#[rustfmt::skip]
fn link(out: &mut Exposition, labels: &Labels, feed: &FeedBoard, taps: &[TapReport]) {
    let (link, host) = (&feed.link, lock(&feed.link.host).clone());
    let dropped = |cause| host.drops.get(&cause).copied().unwrap_or(0);
    for cause in HOST_CAUSES {
        out.count(("host_drops_total", "Packets that the host dropped before capture. Only cause=host is certain to be this feed's."), &labels.with("cause", cause), dropped(cause));
    }
    for place in EnumSet::<Unwatched>::all() {
        out.gauge(("unwatched", "1 if the host could drop the feed there without the recorder knowing."), &labels.with("place", place), host.unwatched.contains(place).into());
    }
    for port in feed.ports(dz_runtime::wall_ns()) {
        out.gauge(("port_receiving", "1 if the port has had a datagram in the last 10 s, or 30 s for snapshot."), &labels.with("port_role", port.role), port.is_receiving.into());
    }
    for (family, value) in [
        (("interface_drops_total", "Packets of any traffic that the NIC dropped."), dropped(Cause::Interface)),
        (("missing_datagrams_total", "Numbers that were skipped, and had not come on any port or ring 5 s later."), link.missing.load(Relaxed)),
        (("capture_rejoins_total", "Memberships made or announced again."), link.rejoins.load(Relaxed)),
        (("rejoin_failures_total", "Announcements of a membership that could not be sent."), link.rejoin_failures.load(Relaxed)),
        (("blind_seconds_total", "Time in this run when nothing could have been recorded, rounded up."), blind_seconds(taps).ceil() as u64),
    ] {
        out.count(family, labels, value);
    }
    let latest_ns = taps.iter().map(|tap| tap.health.counters.latest_ns).max().unwrap_or(0);
    out.gauge(("joined", "1 if the group is joined on a device that is up, over a NIC that is up."), labels, link.is_joined().into());
    out.gauge(("feed_last_datagram_timestamp_seconds", "Receive time of the feed's latest datagram; 0 if none has come."), labels, seconds(latest_ns));
    out.gauge(("ring_fill_ratio", "Share of the fullest ring's blocks that wait to be read."), labels, taps.iter().map(|tap| tap.ring_fill).fold(0.0, f64::max));
}

#[rustfmt::skip]
fn traffic(out: &mut Exposition, labels: &Labels, counters: &Counters, mode: CaptureMode) {
    // Writer drops are the recorder's own too. In socket mode they have no role, so they go to the first.
    let (on_handle, on_role) = if mode == CaptureMode::Afpacket { (counters.writer_drops, 0) } else { (0, counters.writer_drops) };
    for (family, value) in [
        (("capture_drops_handle_total", "The recorder's own drops, in afpacket mode."), counters.ring_drops + on_handle),
        (("writer_drops_total", "Of the recorder's own drops, those for want of room to write."), counters.writer_drops),
        (("unexpected_source_datagrams_total", "Datagrams from outside expected_sources."), counters.unexpected_source),
        (("foreign_group_datagrams_total", "Datagrams that a socket received for another group, discarded."), counters.foreign_group),
        (("over_mtu_packets_total", "Packets longer than the MTU, which offload may have joined."), counters.over_mtu),
        (("offload_joined_packets_total", "Packets in which offload had joined several datagrams."), counters.joined),
    ] {
        out.count(family, labels, value);
    }
    for (role, counters) in PortRole::ALL.into_iter().zip(&counters.roles).filter(|(_, it)| it.configured) {
        let writer_drops = if role == PortRole::Mktdata { on_role } else { 0 };
        port_role(out, &labels.with("port_role", role), counters, writer_drops);
    }
}

#[rustfmt::skip]
fn port_role(out: &mut Exposition, labels: &Labels, it: &RoleCounters, writer_drops: u64) {
    out.count(("datagrams_total", "Datagrams captured, whether or not they could be written."), labels, it.datagrams);
    out.count(("bytes_total", "Their payload bytes on the wire."), labels, it.bytes);
    out.count(("corrupt_datagrams_total", "Datagrams with a bad UDP checksum. They count nowhere else."), labels, it.corrupt);
    out.count(("capture_drops_total", "The recorder's own drops, in socket mode."), labels, it.socket_drops + writer_drops);
    let stamps = ("recv_timestamps_total", "Datagrams by who stamped them.");
    let unreadable = ("unreadable_datagrams_total", "Datagrams with no readable header.");
    let violations = ("declared_length_violations_total", "Datagrams whose length field is outside 24 to 1232.");
    let mismatches = ("declared_length_mismatch_total", "Datagrams whose length field differs from what arrived.");
    let unsampled = ("latency_samples_dropped_total", "Datagrams left out of the latency histogram.");
    for (family, label, value, count) in [
        (stamps, "kind", "kernel_software", it.datagrams - it.fallback_stamps),
        (stamps, "kind", "application_fallback", it.fallback_stamps),
        (unreadable, "reason", "short_header", it.short),
        (unreadable, "reason", "wrong_protocol", it.unfit),
        (violations, "kind", "over_cap", it.declared_over_cap),
        (violations, "kind", "under_header", it.declared_under_header),
        (mismatches, "kind", "declared_exceeds_received", it.declared_exceeds_received),
        (mismatches, "kind", "declared_below_received", it.declared_below_received),
        (unsampled, "reason", "application_fallback", it.latency_of_fallback),
        (unsampled, "reason", "negative_interval", it.latency_negative),
        (unsampled, "reason", "implausible_interval", it.latency_implausible),
    ] {
        out.count(family, &labels.with(label, value), count);
    }
}

/// What several rings cannot simply add to one series.
#[rustfmt::skip]
fn pooled(out: &mut Exposition, labels: &Labels, taps: &[TapReport]) {
    let mut values = |family, label, of: fn(&Counters) -> &ValueCounts, shown: fn(u16) -> String| {
        for counts in taps.iter().map(|tap| of(&tap.health.counters)) {
            counts.values.iter().for_each(|(value, count)| out.count(family, &labels.with(label, shown(*value)), *count));
            out.count(family, &labels.with(label, "other"), counts.other);
        }
    };
    values(("datagram_magic_total", "Datagrams by magic."), "magic", |it| &it.magics, |it| format!("{it:#06x}"));
    values(("datagram_schema_version_total", "Datagrams by schema version."), "schema_version", |it| &it.schema_versions, |it| it.to_string());

    let (mut latencies, mut heartbeats) = (BTreeMap::new(), BTreeMap::new());
    for tap in taps {
        for (role, counters) in PortRole::ALL.into_iter().zip(&tap.health.counters.roles).filter(|(_, it)| it.configured) {
            latencies.entry(role).or_insert_with(Histogram::latency).merge(&counters.latency);
        }
        for (pool, intervals) in &tap.health.instances.heartbeats {
            heartbeats.entry(*pool).or_insert_with(Histogram::heartbeat).merge(intervals);
        }
    }
    for (role, histogram) in latencies {
        out.histogram(("send_to_recv_latency_seconds", "Receive time minus the header's send time."), &labels.with("port_role", role), histogram);
    }
    for ((role, channel), histogram) in heartbeats {
        out.histogram(("heartbeat_interval_seconds", "Receive time between one instance's heartbeats."), &labels.with("port_role", role).with("channel", channel), histogram);
    }
}

#[rustfmt::skip]
fn instances(out: &mut Exposition, labels: &Labels, taps: &[TapReport]) {
    let tables = || taps.iter().map(|tap| &tap.health.instances);
    out.gauge(("instances_tracked", "Channel instances being tracked."), labels, tables().map(|it| it.tracked()).sum::<usize>() as f64);
    let mut all: Vec<_> = tables().flat_map(|table| table.iter()).collect();
    // Of an instance that moved between rings, the gauges come from where it was seen last.
    all.sort_by_key(|(.., health)| health.latest_ns);
    for table in tables() {
        for (family, value) in [
            (("instances_opened_total", "Channel instances opened or reopened."), table.opened),
            (("instances_evicted_total", "Channel instances evicted from a full table."), table.evicted),
            (("declared_instances_evicted_total", "Of those, the expected ones."), table.declared_evicted),
            (("instances_refused_total", "Datagrams left untracked because the table was full."), table.refused),
        ] {
            out.count(family, labels, value);
        }
    }
    for (instance, role, health) in all {
        let labels = labels.with("port_role", role).with("channel", instance.channel_id).with("source", instance.source_addr);
        series(out, &labels, &health);
    }
}

#[rustfmt::skip]
fn series(out: &mut Exposition, labels: &Labels, it: &InstanceHealth) {
    for (family, value) in [
        (("sequence_gaps_total", "Sequence gaps, as seen on arrival."), it.gaps),
        (("missing_datagrams_on_arrival_total", "Numbers that those gaps skipped. Late arrivals are not taken off."), it.missing),
        (("duplicate_datagrams_total", "Datagrams whose number had already arrived."), it.duplicates),
        (("reordered_datagrams_total", "Late arrivals less than 1024 behind."), it.reordered),
        (("backward_sequence_total", "Datagrams 1024 or more behind."), it.backward),
        (("forward_jump_total", "Datagrams more than 2^32 ahead."), it.forward_jumps),
        (("resets_total", "Changes of Reset Count."), it.resets),
        (("era_transitions_total", "Openings, resets, and restarts with no new Reset Count."), it.eras),
    ] {
        out.count(family, labels, value);
    }
    for (family, value) in [
        (("era_ordinal", "The current era, from 1."), it.eras as f64),
        (("sequence_current", "The era's highest sequence number."), it.highest.min(i64::MAX as u64) as f64),
        (("last_datagram_timestamp_seconds", "Receive time of the latest datagram."), seconds(it.latest_ns)),
        (("heartbeat_last_timestamp_seconds", "Receive time of the latest heartbeat."), seconds(it.heartbeat_ns)),
    ] {
        out.gauge(family, labels, value);
    }
}
