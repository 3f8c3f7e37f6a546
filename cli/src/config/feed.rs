//! The recorder's `[[feed]]` tables, and their lines.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;

use dz_actors::{CaptureMode, FeedSettings};
use dz_storage::{is_directory_name, is_feed_directory};
use dz_wire::{LINE_SEPARATOR, PortRole, Protocol};
use serde::{Deserialize, Serialize};

use super::document::Document;
use super::protocol::read_protocol;

const FEEDS_MAX: usize = 256;
/// Expected sources times expected channels: their series exist from the start.
const EXPECTED_MAX: usize = 4096;

/// Fields are in the order that `config_hash` digests them.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Feed {
    spec: String,
    multicast_group: Option<Ipv4Addr>,
    interface: Option<String>,
    mktdata_port: Option<u16>,
    refdata_port: Option<u16>,
    snapshot_port: Option<u16>,
    #[serde(default)]
    expected_sources: Vec<Ipv4Addr>,
    #[serde(default)]
    expected_channel_ids: Vec<u8>,
    underlay: Option<String>,
    /// A name, or a file's path.
    protocol: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    line: Vec<Line>,
}

/// What it leaves out is as its feed has it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    name: String,
    multicast_group: Option<Ipv4Addr>,
    interface: Option<String>,
    mktdata_port: Option<u16>,
    refdata_port: Option<u16>,
    snapshot_port: Option<u16>,
    expected_sources: Option<Vec<Ipv4Addr>>,
    underlay: Option<String>,
}

/// One table of the file.
struct Table<'a> {
    file: &'a Document,
    key: String,
}

impl Table<'_> {
    fn refuse(&self, key: &str, why: String) -> anyhow::Error {
        self.file.refuse(&format!("{}.{key}", self.key), why)
    }

    fn require(&self, holds: bool, key: &str, why: String) -> anyhow::Result<()> {
        if holds { Ok(()) } else { Err(self.refuse(key, why)) }
    }

    fn require_name(&self, key: &str, name: &str) -> anyhow::Result<()> {
        let why =
            format!("{name:?} cannot name a directory; use letters, digits, `.`, `_` and `-`");
        self.require(is_directory_name(name), key, why)
    }
}

/// What is recorded: each feed, or each of its lines.
pub(super) fn recorded(
    feeds: &[Feed],
    mode: CaptureMode,
    file: &Document,
) -> anyhow::Result<Vec<FeedSettings>> {
    file.require(!feeds.is_empty(), "feed", "is missing; add a [[feed]] table")?;
    let count: usize = feeds.iter().map(|it| it.line.len().max(1)).sum();
    file.require(count <= FEEDS_MAX, "feed", "is given over 256 times; run several recorders")?;
    let (mut all, mut specs, mut owners) = (Vec::new(), HashSet::new(), HashMap::new());
    for (index, feed @ Feed { spec, .. }) in feeds.iter().enumerate() {
        let table = Table { file, key: format!("feed.{index}") };
        table.require_name("spec", spec)?;
        table.require(
            specs.insert(spec.clone()),
            "spec",
            format!("{spec:?} names two feeds; rename one"),
        )?;
        let protocol = feed.protocol.as_deref().map(read_protocol).transpose();
        let protocol =
            protocol.map_err(|why| table.refuse("protocol", format!("of feed {spec}: {why:#}")))?;

        let (mut lines, only) = (Vec::new(), Line::default());
        for (nth, line) in feed.line.iter().enumerate() {
            let table = Table { file, key: format!("feed.{index}.line.{nth}") };
            let name = format!("{spec}{LINE_SEPARATOR}{}", line.name);
            table.require_name("name", &line.name)?;
            table.require(is_feed_directory(&name), "name", "is too long; shorten it".into())?;
            let why = format!("{:?} names two lines of feed {spec}; rename one", line.name);
            table.require(specs.insert(name.clone()), "name", why)?;
            lines.push((table, name, line));
        }
        lines.extend(lines.is_empty().then(|| (table, spec.clone(), &only)));
        for (table, spec, line) in lines {
            let own = feed.settings(line, spec, protocol.unwrap_or_default(), &table)?;
            let FeedSettings { spec, group, .. } = &own;
            for &(role, port) in &own.ports {
                let key = format!("{role}_port");
                let why = format!("of feed {spec} is 0; give the port that the publisher sends to");
                table.require(port != 0, &key, why)?;
                if let Some((other, role)) = owners.insert((*group, port), (spec.clone(), role)) {
                    let why = format!(
                        "{port} of feed {spec} is already the {role}_port of feed {other} on {group}; each needs its own"
                    );
                    return Err(table.refuse(&key, why));
                }
            }
            check(&own, mode, &table)?;
            all.push(own);
        }
    }
    Ok(all)
}

impl Feed {
    fn settings(
        &self,
        line: &Line,
        spec: String,
        protocol: Protocol,
        table: &Table<'_>,
    ) -> anyhow::Result<FeedSettings> {
        let missing =
            |key, fix: &str| table.refuse(key, format!("of feed {spec} is missing; {fix}"));
        let group = line.multicast_group.or(self.multicast_group);
        let group = group.ok_or_else(|| {
            missing("multicast_group", "give the group that the publisher sends to")
        })?;
        let why = format!("{group} of feed {spec} is not multicast (224.0.0.0 to 239.255.255.255)");
        table.require(group.is_multicast(), "multicast_group", why)?;
        let ports = [
            line.mktdata_port.or(self.mktdata_port),
            line.refdata_port.or(self.refdata_port),
            line.snapshot_port.or(self.snapshot_port),
        ];
        match ports {
            [None, ..] => {
                return Err(missing("mktdata_port", "give the port that the publisher sends to"));
            }
            [_, None, _] if protocol.is_doublezero() => {
                return Err(missing(
                    "refdata_port",
                    "give it, or set protocol if the feed is not DoubleZero's",
                ));
            }
            _ => {}
        }
        Ok(FeedSettings {
            spec,
            protocol,
            group,
            interface: line.interface.clone().or(self.interface.clone()),
            underlay: line.underlay.clone().or(self.underlay.clone()),
            ports: PortRole::ALL
                .into_iter()
                .zip(ports)
                .filter_map(|(role, port)| Some((role, port?)))
                .collect(),
            expected_sources: line
                .expected_sources
                .as_ref()
                .unwrap_or(&self.expected_sources)
                .clone(),
            expected_channel_ids: self.expected_channel_ids.clone(),
        })
    }
}

fn check(feed: &FeedSettings, mode: CaptureMode, table: &Table<'_>) -> anyhow::Result<()> {
    let spec = &feed.spec;
    let expected = feed.expected_sources.len() * feed.expected_channel_ids.len();
    table.require(
        expected <= EXPECTED_MAX,
        "expected_sources",
        format!(
            "and expected_channel_ids of feed {spec} make over {EXPECTED_MAX} pairs; list fewer"
        ),
    )?;

    let is_address = |text: &String| text.parse::<Ipv4Addr>().is_ok();
    let names_a_device = feed.interface.as_ref().is_some_and(|it| !is_address(it));
    table.require(
                names_a_device || mode == CaptureMode::Socket,
                "interface",
                format!(
                    "of feed {spec} must name a device, such as \"doublezero1\", while capture.mode is afpacket"
                ),
            )?;
    for (key, name) in [
        ("interface", feed.interface.as_ref().filter(|_| names_a_device)),
        ("underlay", feed.underlay.as_ref()),
    ] {
        let Some(name) = name else { continue };
        let forbidden = |it: char| it.is_whitespace() || it.is_control() || "/:".contains(it);
        let mistyped_address = name.bytes().all(|it| it.is_ascii_digit() || it == b'.');
        let possible = name.len() < 16 && !name.contains(forbidden) && !mistyped_address;
        table.require(
            possible,
            key,
            format!("{name:?} of feed {spec} cannot be a device's name; see `ip link`"),
        )?;
    }
    Ok(())
}
