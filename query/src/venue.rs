//! Gives a recording's objects to an adapter, each after its digest has been checked.

use dz_analysis::venue::relower::Comparison;
use dz_analysis::venue::{Adapter, Derived, Payload, Provenance, VenueFold};
use dz_schemas::{Derivation, Origin, Rows};
use dz_storage::venue::{FORMAT_VERSION, Fault, Header, Object, ReadError, Reader, Recording};
use dz_wire::Loss;
use serde::{Deserialize, Serialize};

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

/// Gives `comparison` a whole recording.
pub fn compare(
    recording: &Recording,
    adapter: &mut impl Adapter,
    comparison: &mut Comparison,
) -> anyhow::Result<()> {
    let mut previous = None;
    for object in &recording.objects {
        if !follows(object, std::mem::replace(&mut previous, object.segment())) {
            comparison.gap(adapter);
        }
        read_payloads(object, object.open()?.0, |it| anyhow::Ok(comparison.payload(adapter, it)?))?;
    }
    Ok(())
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
