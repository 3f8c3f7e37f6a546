//! Which datagrams are cut out, beyond their time and feed.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use dz_wire::{Datagram, Envelope, PortRole};

#[derive(clap::Args)]
pub struct Selection {
    /// Only from these source addresses
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    source: Vec<Ipv4Addr>,
    /// Only these channel ids
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    channel: Vec<u8>,
    /// Only these port roles
    #[arg(long, visible_alias = "port-role", value_delimiter = ',', value_parser = role_parser())]
    role: Vec<PortRole>,
    /// Only these sequence numbers, both ends included: 500-600, 500- or 500
    #[arg(long, value_name = "FROM-TO", value_parser = parse_range, allow_hyphen_values = true)]
    seq: Option<RangeInclusive<u64>>,
    /// Only what this tcpdump expression matches, in a build with the libpcap feature
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
}

fn role_parser() -> impl TypedValueParser<Value = PortRole> {
    PossibleValuesParser::new(PortRole::ALL.map(<&str>::from)).try_map(|it| it.parse::<PortRole>())
}

fn parse_range(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let end = |text: &str, open| if text.is_empty() { Some(open) } else { text.parse().ok() };
    let range = end(from.trim(), 0).zip(end(to.trim(), u64::MAX)).map(|(from, to)| from..=to);
    range.filter(|it| !it.is_empty()).ok_or("not a rising range of numbers, such as 500-600")
}

/// Says whether an Ethernet frame passes `--filter`.
pub type Matcher = Box<dyn Fn(&[u8]) -> bool>;

impl Selection {
    /// The options that were given.
    pub fn words(&self) -> impl Iterator<Item = String> {
        let Self { source, channel, role, seq, filter } = self;
        (source.iter().map(|it| format!("--source {it}")))
            .chain(channel.iter().map(|it| format!("--channel {it}")))
            .chain(role.iter().map(|it| format!("--role {it}")))
            .chain(seq.iter().map(|it| format!("--seq {}-{}", it.start(), it.end())))
            .chain(filter.iter().map(|it| format!("--filter {it:?}")))
    }

    #[inline]
    pub fn takes(&self, datagram: &Datagram<'_>) -> bool {
        fn is_among<T: PartialEq>(wanted: &[T], value: Option<T>) -> bool {
            wanted.is_empty() || value.is_some_and(|it| wanted.contains(&it))
        }
        // Any of a datagram's numbers may be in the range.
        let has_any = |seq: &RangeInclusive<u64>, it: Envelope| {
            it.seq <= *seq.end() && *seq.start() <= it.seq.max(it.end().saturating_sub(1))
        };
        let envelope = datagram.envelope();
        is_among(&self.source, Some(*datagram.src.ip()))
            && is_among(&self.role, Some(datagram.role))
            && is_among(&self.channel, envelope.map(|it| it.channel_id))
            && (self.seq.as_ref()).is_none_or(|seq| envelope.is_some_and(|it| has_any(seq, it)))
    }

    pub fn matcher(&self) -> anyhow::Result<Option<Matcher>> {
        self.filter.as_deref().map(compile).transpose()
    }
}

#[cfg(feature = "libpcap")]
fn compile(expression: &str) -> anyhow::Result<Matcher> {
    use anyhow::Context;
    let program = pcap::Capture::dead(pcap::Linktype::ETHERNET)?.compile(expression, true);
    let program = program.with_context(|| format!("--filter {expression:?}"))?;
    Ok(Box::new(move |frame| program.filter(frame)))
}

#[cfg(not(feature = "libpcap"))]
fn compile(_: &str) -> anyhow::Result<Matcher> {
    anyhow::bail!(
        "--filter needs a build with `--features libpcap`; or pipe `-o -` into `tcpdump -r -`"
    )
}
