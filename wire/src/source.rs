//! The one interface over live capture and every kind of file.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

use crate::{Datagram, Note, Protocol};

/// Yields recorded datagrams, a batch at a time and without copying them.
pub trait Source {
    type Error;

    /// Hands `observer` the next batch, which may be empty.
    fn poll(&mut self, observer: &mut impl Observer) -> Result<Flow, Self::Error>;

    /// Hands `observer` everything that is left.
    fn drain(&mut self, observer: &mut impl Observer) -> Result<(), Self::Error> {
        while self.poll(observer)? == Flow::More {}
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    More,
    End,
}

/// Receives what a [`Source`] yields, in arrival order.
pub trait Observer {
    /// A file or object begins.
    fn begin(&mut self, _section: &Section) {}

    fn datagram(&mut self, datagram: &Datagram<'_>);

    fn note(&mut self, _note: &Note) {}

    /// What began has ended, or was too damaged to begin.
    fn end(&mut self, _ending: Ending) {}
}

impl<F: FnMut(&Datagram<'_>)> Observer for F {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        self(datagram);
    }
}

/// How far a section that was read can be believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Whole,
    /// What was delivered is right, but some was cut off or filtered out.
    Incomplete,
    /// What was delivered may itself be wrong.
    Corrupt,
}

/// What a file says about itself. A foreign capture says nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Section {
    pub identity: Option<Identity>,
    pub feed: Option<String>,
    pub protocol: Option<Protocol>,
    /// Present only in objects that declare their losses by position.
    pub chain: Option<Chain>,
    pub link_headers: Option<LinkHeaders>,
    pub drop_scope: Option<DropScope>,
    /// The recorder marked each bad checksum, and says in [`Note::Watched`] for which time it
    /// accounts for its host's drops.
    pub watches_host: bool,
}

/// Who recorded, with which build and configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub site: String,
    pub recorder: String,
    pub env: String,
    pub build_version: String,
    pub build_commit: String,
    pub config_hash: String,
}

/// Names one segment of one feed at one recorder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentId {
    pub run_id: String,
    pub segment_seq: u64,
}

/// A segment's place among its neighbours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub id: SegmentId,
    pub predecessor: Option<SegmentId>,
    /// Salvaged from a segment that was never closed.
    pub recovered: bool,
}

impl Chain {
    /// Whether nothing lies between the segment `last` and this one.
    pub fn follows(&self, last: Option<&SegmentId>) -> bool {
        self.predecessor.as_ref() == last && last.is_some_and(|it| it.run_id == self.id.run_id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LinkHeaders {
    Captured,
    Synthesised,
}

/// Whose gaps a drop count may explain.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum DropScope {
    PortRole,
    CaptureHandle,
}
