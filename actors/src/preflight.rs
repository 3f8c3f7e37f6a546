//! Finds what would fail later, without binding, joining or creating anything.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dz_wire::Unwatched;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, Uid, User, faccessat};

use crate::capture::{Netlink, StartsAt, describe_watch, open_packet_socket, receive_buffer_cap};
use crate::{ArchiveSettings, CaptureMode, FeedSettings, Settings};

pub(crate) const NET_RAW_FIX: &str = "set AmbientCapabilities=CAP_NET_RAW in the systemd unit, run \
    `setcap cap_net_raw+ep` on the binary, or set capture.mode = \"socket\"";

/// Something wrong with this host for this configuration.
#[derive(Debug)]
pub struct Problem {
    /// The configuration key to change, as a dotted path; empty if there is none.
    pub key: String,
    pub message: String,
}

fn problem(key: &str, message: String) -> Result<(), Problem> {
    Err(Problem { key: key.into(), message })
}

/// The first thing that would keep the recorder from running.
pub fn check(settings: &Settings) -> Result<(), Problem> {
    let allowed = dz_runtime::cpus::allowed().unwrap_or_default();
    for (key, cpus) in
        [("capture.cpus", &settings.capture.cpus), ("archive.cpus", &settings.archive.cpus)]
    {
        if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            let fix = format!("choose from {allowed:?}, or widen the cpuset");
            problem(key, format!("names CPU {cpu}, which this process may not use\n  fix: {fix}"))?;
        }
    }
    if let (CaptureMode::Afpacket, Err(error)) =
        (settings.capture.mode, open_packet_socket(StartsAt::Ethernet))
    {
        problem(
            "capture.mode",
            format!("is afpacket, which needs CAP_NET_RAW: {error}\n  fix: {NET_RAW_FIX}"),
        )?;
    }
    if !settings.archive.staging_dir.as_os_str().is_empty() {
        directories(&settings.archive, &settings.feeds)?;
    }
    dz_runtime::executor::probe().or_else(|denied| problem("", denied.to_string()))
}

fn directories(archive: &ArchiveSettings, feeds: &[FeedSettings]) -> Result<(), Problem> {
    for feed in feeds {
        let dirs = archive.dirs(feed);
        let staging = writable("archive.staging_dir", &dirs.staging)?;
        let completed = writable("archive.completed_dir", &dirs.completed)?;
        if staging.1 == completed.1 {
            let why = "is the same directory as archive.staging_dir\n  fix: choose another";
            problem("archive.completed_dir", why.into())?;
        }
        if mount_of(&staging.0) != mount_of(&completed.0) {
            let why = "is not on the same filesystem and mount as archive.staging_dir, so objects cannot be \
                       published by rename\n  fix: put both directories under one mount";
            problem("archive.completed_dir", why.into())?;
        }
    }
    Ok(())
}

/// Returns the nearest ancestor that exists, and where `dir` would be, with links resolved.
fn writable(key: &str, dir: &Path) -> Result<(PathBuf, PathBuf), Problem> {
    let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.into());
    let existing =
        dir.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(Path::new("/"));
    let shown = existing.display();
    if !existing.is_dir() {
        problem(
            key,
            format!("cannot be used: {shown} is not a directory\n  fix: choose another directory"),
        )?;
    }
    let needs = AccessFlags::W_OK | AccessFlags::X_OK;
    if let Err(error) = faccessat(AT_FDCWD, existing, needs, AtFlags::AT_EACCESS) {
        let name =
            |uid| User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
        let (owner, us) =
            (name(existing.metadata().map_or(0, |it| it.uid()).into()), name(Uid::effective()));
        let why = format!(
            "is not writable ({})\n  {shown} belongs to `{owner}`; the recorder runs as `{us}`",
            error.desc()
        );
        problem(
            key,
            format!("{why}\n  fix: let `{us}` write to {shown}, or choose another directory"),
        )?;
    }
    let real = existing.canonicalize().unwrap_or_else(|_| existing.into());
    let full = real.join(dir.strip_prefix(existing).unwrap_or(&dir));
    Ok((real, full))
}

/// Two bind mounts of one filesystem share a device number, yet refuse a rename between them.
fn mount_of(dir: &Path) -> (Option<u64>, Option<String>) {
    let mount_id = || {
        let file = std::fs::File::open(dir).ok()?;
        let info = format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
        std::fs::read_to_string(info)
            .ok()?
            .lines()
            .find(|line| line.starts_with("mnt_id"))
            .map(Into::into)
    };
    (dir.metadata().ok().map(|it| it.dev()), mount_id())
}

/// The devices whose drops and outages would be declared for `feed`, the captured one first.
pub fn watched_devices(feed: &FeedSettings, mode: CaptureMode) -> Vec<String> {
    let (devices, _) = describe_watch(feed, mode).ok().flatten().unwrap_or_default();
    devices.into_iter().map(|it| it.name).collect()
}

fn unwatched(feed: &FeedSettings, mode: CaptureMode) -> Vec<String> {
    let (devices, places) = describe_watch(feed, mode).ok().flatten().unwrap_or_default();
    let warning = |place: Unwatched| {
        let with_xdp: Vec<_> = devices.iter().filter(|it| it.has_xdp).map(|it| &*it.name).collect();
        let fix = match place {
            Unwatched::Xdp => format!("detach it from {}", with_xdp.join(" and ")),
            Unwatched::Underlay => "set feed.underlay, and run in the NIC's namespace".into(),
            _ => "give the recorder CAP_NET_RAW".into(),
        };
        let effect = match place.withholds() {
            true => "so its gaps will blame nobody",
            false => "so what one dropped would look like the network's loss",
        };
        format!("feed {}: not watched: {}, {effect}; {fix}", feed.spec, place.meaning())
    };
    places.iter().map(warning).collect()
}

/// What will not stop the recorder, but may cost it traffic.
pub fn warnings(settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    let wanted = settings.capture.buffer;
    if let (CaptureMode::Socket, Ok(Some(granted))) =
        (settings.capture.mode, receive_buffer_cap(wanted))
    {
        warnings.push(format!(
            "capture.buffer asks for {wanted} bytes, but the kernel capped it at {granted}; \
             run `sysctl net.core.rmem_max={wanted}`"
        ));
    }
    for feed in &settings.feeds {
        warnings.extend(unwatched(feed, settings.capture.mode));
    }
    let Ok(netlink) = Netlink::new() else { return warnings };
    for FeedSettings { spec, interface, underlay, .. } in &settings.feeds {
        let names =
            interface.iter().chain(underlay).filter(|it| it.parse::<std::net::Ipv4Addr>().is_err());
        for name in names {
            let Ok(Some(device)) = netlink.by_name(name) else {
                warnings.push(format!(
                    "feed {spec}: there is no device {name:?} yet; the recorder waits for it"
                ));
                continue;
            };
            let rp_filter = |scope: &str| {
                let setting =
                    std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"));
                setting.ok().and_then(|text| text.trim().parse::<u8>().ok())
            };
            if rp_filter("all").max(rp_filter(&device.name)) == Some(1) {
                warnings.push(format!(
                    "feed {spec}: rp_filter is strict on {name}, so sockets lose traffic from unroutable \
                     sources, and unanswered IGMP queries can end the feed; set the sysctls \
                     net.ipv4.conf.all.rp_filter and net.ipv4.conf.{name}.rp_filter to 0"
                ));
            }
        }
    }
    warnings
}
