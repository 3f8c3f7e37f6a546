//! Gives a recording's objects to an adapter, each after its digest has been checked.

use anyhow::ensure;
use dz_analysis::venue::relower::{Archived, Comparison, Reading, Report, WAITING_MAX};
use dz_analysis::venue::{Adapter, Derived, Payload, Provenance, VenueFold};
use dz_schemas::{Derivation, Origin, Rows};
use dz_storage::Window;
use dz_storage::venue::{FORMAT_VERSION, Fault, Header, Object, ReadError, Reader, Recording};
use dz_wire::{Flow, Loss, Source};
use serde::{Deserialize, Serialize};

use crate::{Inputs, Problems};

/// Calls `each` with every message that `reader` has of `object`.
pub fn read_payloads<E: From<ReadError>>(
    object: &Object,
    mut reader: Reader,
    mut each: impl FnMut(Payload<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let connections = reader.connections().to_vec();
    while let Some(record) = reader.next_record()? {
        let connection = &connections[usize::from(record.connection)].name;
        each(Payload { bytes: record.bytes, recv_ns: record.recv_ns, connection })?;
    }
    Ok(object.check_count(&reader)?)
}

fn follows(object: &Object, previous: Option<(String, u64)>) -> bool {
    previous.is_some() && object.continues() == previous
}

/// A venue's messages, one at a time.
struct Payloads<'a> {
    objects: std::slice::Iter<'a, Object>,
    open: Option<(&'a Object, Reader)>,
    previous: Option<(String, u64)>,
    /// The names of the open object's connections.
    connections: Vec<String>,
}

impl Payloads<'_> {
    /// Gives `comparison` messages until the venue has caught up with the wire, or ended.
    fn catch_up(
        &mut self,
        adapter: &mut impl Adapter,
        comparison: &mut Comparison,
    ) -> anyhow::Result<()> {
        loop {
            ensure!(
                !comparison.is_overfull(),
                "over {WAITING_MAX} messages have no partner on the other side; check that the venue's `ts` is in nanoseconds, and that it names the feed's instruments"
            );
            if !comparison.is_venue_behind() {
                break;
            }
            let Some((object, reader)) = &mut self.open else {
                let Some(object) = self.objects.next() else {
                    comparison.end_venue();
                    break;
                };
                if !follows(object, std::mem::replace(&mut self.previous, object.segment())) {
                    comparison.gap(adapter);
                }
                let reader = object.open()?.0;
                self.connections = reader.connections().iter().map(|it| it.name.clone()).collect();
                self.open = Some((object, reader));
                continue;
            };
            if let Some(record) = reader.next_record()? {
                let connection = &self.connections[usize::from(record.connection)];
                comparison.payload(
                    adapter,
                    Payload { bytes: record.bytes, recv_ns: record.recv_ns, connection },
                );
            } else {
                object.check_count(reader)?;
                self.open = None;
            }
        }
        Ok(())
    }
}

/// What a venue said, and the archive of its publisher's feed.
pub struct Sides<'a> {
    pub venue: &'a Recording,
    pub inputs: &'a Inputs,
    pub archive: &'a dz_storage::Recording,
    pub window: Window,
}

impl Sides<'_> {
    /// `round_len` is usually [`ROUND_LEN`](dz_analysis::venue::relower::ROUND_LEN).
    pub fn compare(
        &self,
        adapter: &mut impl Adapter,
        round_len: usize,
        problems: &Problems,
    ) -> anyhow::Result<Report> {
        let mut comparison =
            Comparison::new(self.read(Reading::Context, problems, |_| Ok(()))?, round_len);
        let (objects, connections) = (self.venue.objects.iter(), Vec::new());
        let mut payloads = Payloads { objects, open: None, previous: None, connections };
        // Whatever there is to say of the archive has been said.
        let mut wire = self.read(Reading::Messages, &Problems::default(), |wire| {
            comparison.take_wire(wire);
            payloads.catch_up(adapter, &mut comparison)
        })?;
        wire.finish();
        comparison.take_wire(&mut wire);
        comparison.end_wire();
        payloads.catch_up(adapter, &mut comparison)?;
        Ok(comparison.finish())
    }

    fn read(
        &self,
        reading: Reading,
        problems: &Problems,
        mut often: impl FnMut(&mut Archived) -> anyhow::Result<()>,
    ) -> anyhow::Result<Archived> {
        let (mut archived, mut outcome) =
            (Archived::new(self.window.from_ns..self.window.to_ns, reading), Ok(()));
        self.inputs.read(self.archive, problems, |_, opened| {
            archived.open(&opened.opening);
            while outcome.is_ok() && opened.file.poll(&mut archived)? == Flow::More {
                outcome = often(&mut archived);
            }
            Ok(())
        })?;
        outcome?;
        ensure!(problems.list().is_empty(), "nothing was compared, since an input cannot be read");
        Ok(archived)
    }
}

/// How far one recording has been derived, with all that carries on from there.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress<A> {
    adapter: A,
    fold: VenueFold,
    /// Unset after an object that failed.
    previous: Option<(String, u64)>,
    /// It has read a run from its first object.
    has_start: bool,
    /// The [`Object::order`] of the latest object that was derived.
    pub reached: Option<(u64, u64)>,
}

impl<A: Adapter> Progress<A> {
    /// Derives the recording's next object, at `run_ns`. After an error, discard what `emit` was given.
    pub fn derive(
        &mut self,
        (header, object): (&Header, &Object),
        run_ns: u64,
        emit: impl FnMut(&Rows),
    ) -> Result<Derived, ReadError> {
        let (continues, manifest) =
            (follows(object, self.previous.take()), object.manifest.as_ref());
        let (reader, object_sha256) = object.open()?;
        let origin = Origin {
            observation: header.observation.as_str().into(),
            segment_seq: object.order().1,
            object_key: manifest.map_or_else(|| object.name(), |it| it.object_key.clone()),
            object_sha256,
            ..Origin::of(&header.identity(), Derivation::Archive)
        };
        let losses = manifest.iter().flat_map(|it| &it.losses);
        let provenance = Provenance {
            origin,
            feed: header.feed.as_str().into(),
            format_version: FORMAT_VERSION,
            connections: reader.connections().iter().map(|it| it.name.as_str().into()).collect(),
            run_ns,
            continues,
            lost: losses.map(Loss::capture_drops).fold(0, u64::saturating_add),
        };
        let mut deriving = self.fold.open(&mut self.adapter, provenance, emit);
        read_payloads::<ReadError>(object, reader, |payload| {
            deriving.payload(payload);
            Ok(())
        })?;
        let derived = deriving.close();
        let counts = &derived.counts;
        if counts.message_count == 0 {
            return Err(ReadError { path: object.path.clone(), fault: Fault::Empty });
        }
        (self.previous, self.reached) = (object.segment(), Some(object.order()));
        self.has_start |= object.order().1 == 0;
        // Otherwise, evicting a run's first object would make the next derivation erase the rest.
        let lacks = counts.unknown_instrument_count + counts.unanchored_count;
        if !self.has_start && lacks > 0 && counts.book_top_count == 0 {
            return Err(ReadError { path: object.path.clone(), fault: Fault::NeedsEarlier });
        }
        Ok(derived)
    }
}
