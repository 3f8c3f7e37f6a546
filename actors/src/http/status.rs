//! The body of `GET /status`.

use std::sync::atomic::Ordering::Relaxed;

use dz_wire::{Cause, SECOND};
use serde_json::{Value, json};

use super::record_metrics::HOST_CAUSES;
use crate::archive::Archive;
use crate::board::{Board, FeedBoard, PortStatus, Store, blind_seconds};
use crate::health::Counters;
use crate::lock;

pub(super) fn status(board: &Board) -> Value {
    let now_ns = dz_runtime::wall_ns();
    let (actors, feeds) = (board.actors.actors(), board.feeds());
    let actors = actors.iter().map(|actor| {
        let (spec, running, restarts) = (&actor.spec, actor.is_running(), actor.restarts());
        json!({ "name": spec.name, "cpus": spec.cpus(), "running": running, "restarts": restarts })
    });
    let errors = feeds.iter().filter_map(|feed| {
        let (at_ns, error) = feed.store.last_fault()?;
        Some(json!({ "feed": feed.settings.spec, "at_ns": at_ns, "error": error }))
    });
    json!({
        "identity": *lock(&board.identity),
        "run_id": feeds.iter().map(|it| it.run).min().map(|it| it.to_string()),
        "uptime_seconds": now_ns.saturating_sub(board.started_ns) / SECOND,
        "not_ready": board.unready(),
        "feeds": feeds.iter().map(|it| feed(board, it, now_ns)).collect::<Value>(),
        "actors": actors.collect::<Value>(),
        "disk": board.archive.as_deref().map(disk),
        "last_errors": errors.collect::<Value>(),
    })
}

fn disk(archive: &Archive) -> Value {
    let on_tmpfs = nix::sys::statfs::statfs(&archive.staging_dir)
        .is_ok_and(|stats| stats.filesystem_type() == nix::sys::statfs::TMPFS_MAGIC);
    let feeds = archive.feeds();
    let mut runs = feeds.iter().filter_map(|feed| feed.latest_run());
    let refused = runs.any(|run| run.writers.iter().any(|it| it.buffered.load(Relaxed)));
    json!({
        "used_bytes": feeds.iter().map(|feed| lock(&feed.report).bytes).sum::<u64>(),
        "budget_bytes": archive.limits.staging_max(),
        "held_bytes": archive.held_bytes.load(Relaxed),
        "free_bytes": archive.free_bytes.load(Relaxed),
        "compressor_backlog": archive.backlog.load(Relaxed),
        "direct_io": !on_tmpfs && !refused,
    })
}

fn stored(store: &Store) -> Value {
    match store {
        Store::Archive { files, .. } => {
            let report = lock(&files.report);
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
        Store::Inline(feed) => crate::inline::status(feed),
    }
}

fn feed(board: &Board, feed: &FeedBoard, now_ns: u64) -> Value {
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
        "run_id": feed.run.to_string(),
        "group": feed.settings.group,
        "interface": feed.settings.interface,
        "underlay": host.underlay,
        "unwatched": host.unwatched.iter().map(|it| it.to_string()).collect::<Value>(),
        "joined": feed.link.is_joined(),
        "receiving": ports.iter().all(|it| it.is_receiving),
        "ports": ports.iter().map(port).collect::<Value>(),
        "writable": board.is_writable(feed),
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
        "stored": stored(&feed.store),
    })
}
