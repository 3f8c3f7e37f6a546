//! `dz-recorder init`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Display;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use dz_actors::listen::Listener;
use dz_analysis::incident::{SeenFeed, Sightings};
use dz_query::Problems;
use dz_storage::{Decoder, Recording};
use dz_wire::{Datagram, LINE_SEPARATOR, PortRole, Protocol, Source};
use rayon::prelude::*;

use super::inputs::{Inputs, exit_code, told_problems};
use crate::config::Interval;
use crate::signals::{Request, Signals};
use crate::text::{counted, duration, say, series};

/// The tunnel that DoubleZero delivers multicast on.
const USUAL_INTERFACE: &str = "doublezero1";
/// A config may expect this many pairs of a source and a channel.
const EXPECTED_MAX: usize = 4096;

/// Print a recorder's config for the feeds on an interface, or in a capture
#[derive(clap::Args)]
#[command(mut_arg("paths", |it| it.required(false).required_unless_present("group")))]
#[command(after_help = "Listening needs root, or CAP_NET_RAW.

Examples:
  dz-recorder init --interface doublezero1 --group 233.252.0.10,233.252.0.11 > recorder.toml
  dz-recorder init capture.pcap --site ams > recorder.toml")]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs<false>,
    /// The device to listen on, and to name in the config
    #[arg(short, long, value_name = "DEV", default_value = USUAL_INTERFACE)]
    interface: String,
    /// The groups to join. With a capture, the only ones to list
    #[arg(short, long, value_name = "ADDR", value_delimiter = ',', value_parser = parse_group)]
    group: Vec<Ipv4Addr>,
    /// How long to listen. Snapshots and definitions can be 30 s apart. Ctrl-C ends it sooner
    #[arg(long, value_name = "DURATION", default_value = "10s", conflicts_with = "paths")]
    run_for: Interval,
    /// The site to name in the config [default: the host's name]
    #[arg(long)]
    site: Option<String>,
}

fn parse_group(text: &str) -> Result<Ipv4Addr, &'static str> {
    let group = text.trim().parse().ok().filter(Ipv4Addr::is_multicast);
    group.ok_or("not a multicast group (224.0.0.0 to 239.255.255.255)")
}

/// The traffic, and what the inputs themselves say of each destination.
#[derive(Default)]
struct Seen {
    sightings: Sightings,
    /// Its feed's name and its role.
    joined: HashMap<SocketAddrV4, (String, PortRole)>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (problems, mut seen) = (told_problems(), Seen::default());
        if self.inputs.paths.is_empty() {
            self.listen(&mut seen.sightings)?;
        } else {
            let recordings = self.inputs.find(&problems);
            let read = recordings.par_iter().map(|it| self.read(it, &problems));
            for more in read.collect::<anyhow::Result<Vec<_>>>()? {
                seen.sightings.absorb(more.sightings);
                seen.joined.extend(more.joined);
            }
        }
        let stated = self.inputs.stated_ports.clone();
        let mut feeds = seen.sightings.feeds(|dst| {
            let stated = stated.iter().find(|(port, _)| *port == dst.port()).map(|it| it.1);
            stated.or_else(|| seen.joined.get(&dst).map(|it| it.1))
        });
        feeds.retain(|it| self.group.is_empty() || self.group.contains(&it.group));
        let unicast = feeds.extract_if(.., |it| !it.group.is_multicast()).map(|it| it.group);
        for address in unicast.collect::<BTreeSet<_>>() {
            problems.add(format_args!("left out what went to {address}, which is not multicast"));
        }
        for group in self.group.iter().filter(|it| feeds.iter().all(|feed| feed.group != **it)) {
            let hint = "check the subscription to it, or listen for longer with --run-for";
            let hint = if self.inputs.paths.is_empty() { hint } else { "it is in no input" };
            problems.add(format_args!("no feed was seen on {group}; {hint}"));
        }
        ensure!(!feeds.is_empty(), "no multicast feed was seen, so there is no config to print");
        let mut out = crate::text::stdout();
        self.write(&mut out, &feeds, &seen)?;
        out.flush()?;
        Ok(exit_code(&problems))
    }

    fn listen(&self, sightings: &mut Sightings) -> anyhow::Result<()> {
        let decoder =
            Decoder::with_ports(self.inputs.stated_ports.clone()).reading_as(self.inputs.protocol);
        let mut listener = Listener::open(&self.interface, &self.group, decoder)?;
        let (signals, started, groups) = (Signals::listen()?, Instant::now(), series(&self.group));
        let length = duration(self.run_for.0);
        say(&format!("Listening to {groups} on {} for {length}...", self.interface));
        while started.elapsed() < self.run_for.duration()
            && signals.within(Duration::ZERO) != Some(Request::Stop)
        {
            listener.poll(&mut |it: &Datagram<'_>| sightings.take(it))?;
        }
        Ok(())
    }

    fn read(&self, recording: &Recording, problems: &Problems) -> anyhow::Result<Seen> {
        let mut seen = Seen::default();
        self.inputs.read(recording, problems, |input, opened| {
            if let Some(manifest) = &input.manifest {
                seen.joined.extend(manifest.roles_joined.iter().map(|it| {
                    (SocketAddrV4::new(it.group, it.port), (manifest.feed.clone(), it.role))
                }));
            }
            Ok(opened.file.drain(&mut |it: &Datagram<'_>| seen.sightings.take(it))?)
        })?;
        Ok(seen)
    }

    fn write(&self, out: &mut impl Write, feeds: &[SeenFeed], seen: &Seen) -> anyhow::Result<()> {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let host = Some(host.trim()).filter(|it| !it.is_empty()).unwrap_or("recorder");
        writeln!(out, "# Check it with: dz-recorder --config recorder.toml --check\n")?;
        writeln!(out, "# Recorders that share a path to the publisher must share a site.")?;
        writeln!(out, "site = {}", quoted(self.site.as_deref().unwrap_or(host)))?;
        writeln!(out, "recorder = {}\nenv = \"prod\"", quoted(host))?;

        let mut taken: HashSet<_> = feeds.iter().flat_map(destinations).collect();
        let mut names = HashSet::new();
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        feeds.iter().for_each(|it| by_id.entry(it.id).or_default().push(it));
        for lines in by_id.values() {
            let (first, protocol) = (lines[0], lines[0].protocol);
            let unnamed = if protocol.is_doublezero() { "feed" } else { protocol.name() };
            let kind = first.kind.map_or(unnamed.into(), |it| it.to_string());
            let recorded = seen.name_of(first).and_then(|it| it.split(LINE_SEPARATOR).next());
            let stem = recorded.map_or(kind, String::from);
            let numbered = (2..).map(|nth| format!("{stem}-{nth}"));
            let name =
                [stem.clone()].into_iter().chain(numbered).find(|it| names.insert(it.clone()));
            let datagrams = lines.iter().map(|it| it.datagrams).sum();
            writeln!(out, "\n# {} seen.\n[[feed]]", counted(datagrams, "datagram"))?;
            writeln!(out, "spec = {}", quoted(&name.expect("there is no last number")))?;
            if !protocol.is_doublezero() {
                writeln!(out, "protocol = {}", self.protocol_value(protocol)?)?;
            }
            let senders = || lines.iter().flat_map(|it| &it.senders);
            let channels: BTreeSet<_> = senders().map(|it| it.1).collect();
            let has_expectations = senders().count() * channels.len() <= EXPECTED_MAX;
            let write_channels =
                |out: &mut dyn Write| match has_expectations && protocol.is_judged() {
                    true => writeln!(out, "expected_channel_ids = {}", list(&channels)),
                    false => Ok(()),
                };
            if let [only] = lines[..] {
                self.write_route(out, only, seen, &mut taken, has_expectations)?;
                write_channels(out)?;
                continue;
            }
            write_channels(out)?;
            for (nth, line) in lines.iter().enumerate() {
                let recorded = seen.name_of(line).and_then(|it| it.split_once(LINE_SEPARATOR));
                let letter = ('a'..='z').nth(nth).map_or(nth.to_string(), String::from);
                let name = recorded.map_or(letter, |(_, line)| line.into());
                writeln!(out, "\n[[feed.line]]\nname = {}", quoted(&name))?;
                self.write_route(out, line, seen, &mut taken, has_expectations)?;
            }
        }
        writeln!(out, "\n[archive]")?;
        writeln!(out, "staging_dir = \"/var/lib/dz-recorder/staging\"")?;
        Ok(writeln!(out, "completed_dir = \"/var/lib/dz-recorder/completed\"")?)
    }

    /// Its name, or else the path of the file that declares it.
    fn protocol_value(&self, protocol: Protocol) -> anyhow::Result<toml::Value> {
        if Protocol::named(protocol.name()) == Some(protocol) {
            return Ok(quoted(protocol.name()));
        }
        let Some(path) = &self.inputs.stated_protocol else {
            bail!(
                "{protocol} is declared in a file, which the config must name; give that to --protocol"
            );
        };
        Ok(quoted(&std::path::absolute(path)?.to_string_lossy()))
    }

    /// Where a feed or a line comes from. `taken` has the destinations that a guess must avoid.
    fn write_route(
        &self,
        out: &mut impl Write,
        feed: &SeenFeed,
        seen: &Seen,
        taken: &mut HashSet<SocketAddrV4>,
        has_expectations: bool,
    ) -> anyhow::Result<()> {
        writeln!(out, "multicast_group = \"{}\"", feed.group)?;
        writeln!(out, "interface = {}", quoted(&self.interface))?;
        for (role, port) in PortRole::ALL.into_iter().zip(feed.ports) {
            let is_its = |(dst, (name, its_role)): &(&SocketAddrV4, &(String, PortRole))| {
                (dst.ip(), Some(&**name), *its_role) == (&feed.group, seen.name_of(feed), role)
            };
            let is_doublezero = feed.protocol.is_doublezero();
            let stated = || seen.joined.iter().find(is_its).map(|(dst, _)| dst.port());
            let mut is_free = |port: &u16| taken.insert(SocketAddrV4::new(feed.group, *port));
            if let Some(port) = port.or_else(|| stated().filter(&mut is_free)) {
                writeln!(out, "{role}_port = {port}")?;
            } else if role == PortRole::Mktdata || (role == PortRole::Refdata && is_doublezero) {
                // The recorder needs it, so this takes the next port that is free.
                let known = feed.ports.into_iter().flatten().next().unwrap_or(0);
                let guess = (known..=u16::MAX).chain(1..known).find(is_free).unwrap_or(0);
                writeln!(out, "{role}_port = {guess} # A guess: no {role} was seen.")?;
                say(&format!("No {role} was seen on {}, so its port is a guess.", feed.group));
            }
        }
        if has_expectations {
            let sources: BTreeSet<_> = feed.senders.iter().map(|it| it.0).collect();
            writeln!(
                out,
                "expected_sources = {}",
                list(sources.iter().map(|it| format!("\"{it}\"")))
            )?;
        }
        Ok(())
    }
}

impl Seen {
    /// As it was recorded.
    fn name_of(&self, feed: &SeenFeed) -> Option<&str> {
        destinations(feed).find_map(|it| self.joined.get(&it)).map(|(name, _)| &**name)
    }
}

fn destinations(feed: &SeenFeed) -> impl Iterator<Item = SocketAddrV4> {
    feed.ports.into_iter().flatten().map(|port| SocketAddrV4::new(feed.group, port))
}

fn quoted(text: &str) -> toml::Value {
    text.into()
}

fn list(items: impl IntoIterator<Item: Display>) -> String {
    format!("[{}]", items.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(", "))
}
