//! The body of `GET /status`.

use std::sync::atomic::Ordering::Relaxed;

use dz_wire::{Cause, SECOND};
use serde_json::{Value, json};

use super::record_metrics::HOST_CAUSES;
use crate::archive::Archive;
use crate::board::{Board, PortStatus, Store, blind_seconds};
use crate::health::Counters;
use crate::lock;

pub(super) fn status(board: &Board) -> Value {
    let now_ns = dz_runtime::wall_ns();
    let actors = board.actors().iter().map(|actor| {
        let (spec, running, restarts) = (&actor.spec, actor.is_running(), actor.restarts());
        json!({ "name": spec.name, "cpus": spec.cpus, "running": running, "restarts": restarts })
    });
    let errors = board.feeds.iter().enumerate().filter_map(|(index, feed)| {
        let (at_ns, error) = board.store.last_fault(index)?;
        Some(json!({ "feed": feed.settings.spec, "at_ns": at_ns, "error": error }))
    });
    json!({
        "identity": board.identity,
        "run_id": board.run.to_string(),
        "uptime_seconds": now_ns.saturating_sub(board.run.0) / SECOND,
        "not_ready": board.unready(),
        "feeds": (0..board.feeds.len()).map(|index| feed(board, index, now_ns)).collect::<Value>(),
        "actors": actors.collect::<Value>(),
        "disk": board.store.archive().map(disk),
        "last_errors": errors.collect::<Value>(),
    })
}

fn disk(archive: &Archive) -> Value {
    let on_tmpfs = nix::sys::statfs::statfs(&archive.settings.staging_dir)
        .is_ok_and(|stats| stats.filesystem_type() == nix::sys::statfs::TMPFS_MAGIC);
    let refused =
        archive.feeds.iter().flat_map(|feed| &feed.writers).any(|it| it.buffered.load(Relaxed));
    json!({
        "used_bytes": archive.feeds.iter().map(|feed| lock(&feed.report).bytes).sum::<u64>(),
        "budget_bytes": archive.settings.staging_max,
        "held_bytes": archive.held_bytes.load(Relaxed),
        "free_bytes": archive.free_bytes.load(Relaxed),
        "compressor_backlog": archive.backlog.load(Relaxed),
        "direct_io": !on_tmpfs && !refused,
    })
}

fn stored(store: &Store, index: usize) -> Value {
    match store {
        Store::Archive(archive) => {
            let report = lock(&archive.feeds[index].report);
            json!({
                "published": report.published,
                "unpublished": report.unpublished,
                "evicted": report.evicted,
                "retained": report.retained,
                "oldest_ns": report.oldest_ns,
                "bytes": report.bytes,
            })
        }
        #[cfg(feature = "rows")]
        Store::Inline(feeds) => crate::inline::status(&feeds[index]),
    }
}

fn feed(board: &Board, index: usize, now_ns: u64) -> Value {
    let feed = &board.feeds[index];
    let taps = feed.taps();
    let sum =
        |of: fn(&Counters) -> u64| taps.iter().map(|tap| of(&tap.health.counters)).sum::<u64>();
    let instances =
        || taps.iter().flat_map(|tap| tap.health.instances.iter()).map(|(.., health)| health);
    let latest_ns = taps.iter().map(|tap| tap.health.counters.latest_ns).max().filter(|ns| *ns > 0);
    let (ports, host) = (feed.ports(now_ns), lock(&feed.link.host).clone());
    let port = |it: &PortStatus| {
        json!({
            "role": it.role,
            "port": it.port,
            "receiving": it.is_receiving,
            "last_datagram_ns": it.latest_ns,
        })
    };
    let mut drops = json!({
        "ring": sum(|it| it.ring_drops),
        "socket": sum(Counters::socket_drops),
        "writer": sum(|it| it.writer_drops),
    });
    for cause in HOST_CAUSES.into_iter().chain([Cause::Interface]) {
        drops[cause.to_string()] = host.drops.get(&cause).copied().unwrap_or(0).into();
    }
    json!({
        "feed": feed.settings.spec,
        "group": feed.settings.group,
        "interface": feed.settings.interface,
        "underlay": host.underlay,
        "unwatched": host.unwatched.iter().map(|it| it.to_string()).collect::<Value>(),
        "joined": feed.link.is_joined(),
        "receiving": ports.iter().all(|it| it.is_receiving),
        "ports": ports.iter().map(port).collect::<Value>(),
        "writable": board.store.is_writable(index),
        "last_datagram_ns": latest_ns,
        "datagrams": sum(Counters::datagrams),
        "datagrams_by_ring": taps.iter().map(|tap| tap.health.counters.datagrams()).collect::<Value>(),
        "datagrams_per_second": taps.iter().map(|tap| tap.datagrams_per_second).sum::<f64>(),
        "gaps": instances().map(|health| health.gaps).sum::<u64>(),
        "missing_on_arrival": instances().map(|health| health.missing).sum::<u64>(),
        "missing": feed.link.missing.load(Relaxed),
        "corrupt": sum(|it| it.roles.iter().map(|role| role.corrupt).sum()),
        "drops": drops,
        "blind_seconds": blind_seconds(&taps),
        "stored": stored(&board.store, index),
    })
}
