//! Checks a file's framing and, for an object, its digest and every count in its manifest.

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};

use dz_wire::{Cause, Ending, Flow, Note, Section};

use crate::contents::Contents;
use crate::inputs::manifest_of;
use crate::{CaptureFile, Manifest, Packet, PacketObserver, ReadError, durable};

#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("{path}: {key} is {found}, but its manifest says {stated}")]
    Mismatch { path: PathBuf, key: &'static str, found: String, stated: String },
    #[error("{path}: its packets do not add up to its own statistics, so it was edited or cut")]
    Edited { path: PathBuf },
}

#[derive(Debug)]
pub struct Verified {
    pub packets: u64,
    pub section: Section,
    /// Without one, only the framing could be checked.
    pub manifest: Option<Manifest>,
}

fn same<T: PartialEq + Debug>(
    path: &Path,
    key: &'static str,
    found: T,
    stated: T,
) -> Result<(), VerifyError> {
    let shown = |value: T| format!("{value:?}").chars().take(200).collect();
    if found == stated {
        return Ok(());
    }
    Err(VerifyError::Mismatch {
        path: path.into(),
        key,
        found: shown(found),
        stated: shown(stated),
    })
}

/// Holds the stored bytes against the manifest.
pub fn check_digest(object: &Path, manifest: &Manifest) -> Result<(), VerifyError> {
    let (len, sha256) = durable::digest(object)?;
    same(object, "byte_count", len, manifest.byte_count)?;
    same(object, "sha256", sha256, manifest.sha256.to_ascii_lowercase())
}

pub fn verify(path: &Path) -> Result<Verified, VerifyError> {
    Verified::of(path, drop)
}

impl Verified {
    /// Tells `progress` of the stored bytes as they are read.
    pub fn of(path: &Path, progress: impl Fn(u64) + Send + 'static) -> Result<Self, VerifyError> {
        let manifest = manifest_of(path)?;
        let (mut file, mut recount) = (CaptureFile::open(path)?, Recount::default());
        file.watch(progress);
        recount.contents.takes_packets_whole =
            manifest.as_ref().is_some_and(|it| it.format_version < 2);
        // Framing first, since its error says where the damage is.
        while file.poll_packets(&mut recount)? == Flow::More {}
        if let Some(manifest) = &manifest {
            check_digest(path, manifest)?;
            recount.check(path, manifest)?;
        }
        if recount.edited {
            return Err(VerifyError::Edited { path: path.into() });
        }
        Ok(Self { packets: file.packets(), section: recount.section, manifest })
    }
}

#[derive(Default)]
struct Recount {
    section: Section,
    contents: Contents,
    /// The first and last receive time by arrival.
    ends: Option<(u64, u64)>,
    edited: bool,
}

impl Recount {
    fn check(&self, path: &Path, manifest: &Manifest) -> Result<(), VerifyError> {
        let Self { section, contents, .. } = self;
        let drops = contents.total(|loss| loss.cause.is_capture_drop());
        let interface_drops = contents.total(|loss| loss.cause == Cause::Interface);
        for (key, found, stated) in [
            ("datagram_count", contents.packets.iter().sum(), manifest.datagram_count),
            ("payload_byte_count", contents.payloads.bytes, manifest.payload_byte_count),
            ("short_datagrams", contents.payloads.short, manifest.short_datagrams),
            ("corrupt_datagrams", contents.corrupt, manifest.corrupt_datagrams),
            ("instances_dropped", contents.payloads.unlisted, manifest.instances_dropped),
            ("capture_drop_total", drops, manifest.capture_drop_total),
            ("interface_drop_total", interface_drops, manifest.interface_drop_total),
        ] {
            same(path, key, found, stated)?;
        }
        same(path, "instances", &contents.payloads.instances(), &manifest.instances)?;
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        same(path, "the name", crate::Stem::of_object(name), Some(manifest.stem()))?;
        // The original recorder stated the first and last stamps, not the least and greatest.
        if let Some(span) = if section.chain.is_some() { contents.span } else { self.ends } {
            same(path, "(start_ns, end_ns)", span, (manifest.start_ns, manifest.end_ns))?;
        }
        if let Some(scope) = section.drop_scope {
            same(path, "capture_drop_scope", scope, manifest.capture_drop_scope)?;
        }
        let Some(chain) = &section.chain else {
            let site = section.identity.as_ref().map(|identity| identity.site.as_str());
            return same(path, "site", site.unwrap_or(manifest.site.trim()), manifest.site.trim());
        };
        let identity = manifest.identity();
        same(path, "the identity", section.identity.as_ref(), Some(&identity))?;
        same(path, "feed", section.feed.as_ref(), Some(&manifest.feed))?;
        same(path, "protocol", section.protocol, Some(manifest.protocol))?;
        let key = manifest.stem().object_key(&manifest.feed, &identity);
        same(path, "object_key", &key, &manifest.object_key)?;
        same(path, "the segment", &chain.id, &manifest.id())?;
        same(path, "predecessor", &chain.predecessor, &manifest.predecessor)?;
        same(path, "recovered", chain.recovered, manifest.recovered)?;
        same(path, "watches_host", section.watches_host, manifest.watches_host)?;
        // A manifest lists one blind interval more if its predecessor was never published.
        let extra = manifest.losses.len() > contents.losses.len()
            && manifest.losses[0].cause == Cause::Blind;
        same(path, "losses", &contents.losses[..], &manifest.losses[usize::from(extra)..])
    }
}

impl PacketObserver for Recount {
    fn begin(&mut self, section: &Section) {
        self.section = section.clone();
        self.contents.payloads.protocol = section.protocol.unwrap_or_default();
    }

    #[inline]
    fn packet(&mut self, packet: &Packet<'_>) {
        self.contents.packet(0, packet.recv_ns, packet.frame, packet.inspection);
        self.ends = Some((self.ends.map_or(packet.recv_ns, |(first, _)| first), packet.recv_ns));
    }

    fn note(&mut self, note: &Note) {
        if let Note::Loss { loss, .. } = note {
            self.contents.loss(loss);
        }
    }

    fn end(&mut self, ending: Ending) {
        self.edited |= ending != Ending::Whole;
    }
}
