//! Opens one input for derivation, having decided how far it can be believed.

use dz_analysis::loss::Opening;
use dz_schemas::{Derivation, Origin};
use dz_storage::{CaptureFile, Input, VerifyError, check_digest};
use dz_wire::{Identity, Loss};

pub struct Opened {
    pub file: CaptureFile,
    pub opening: Opening,
    pub origin: Origin,
    /// The time since the recording's previous file, if the chain breaks between them.
    pub unrecorded: Option<Loss>,
    /// It is shorter than its manifest says, which is damage even if it reads to a clean end.
    pub shortfall: Option<VerifyError>,
}

/// Checks the digest first, if there is a manifest. `identity` and `feed` are the recording's.
///
/// With `salvage`, an object that was merely cut short opens too, as proof of arrivals only.
pub fn open(
    input: &Input,
    identity: &Identity,
    feed: Option<&str>,
    salvage: bool,
) -> Result<Opened, VerifyError> {
    let Input { path, manifest, section } = input;
    let shortfall = match manifest.as_ref().map(|it| (it, check_digest(path, it))) {
        Some((manifest, Err(error)))
            if salvage && fs_err::metadata(path)?.len() < manifest.byte_count =>
        {
            Some(error)
        }
        Some((_, Err(error))) => return Err(error),
        _ => None,
    };
    let complete = section.chain.is_some() && shortfall.is_none();
    let identity = section.identity.as_ref().unwrap_or(identity);
    let joined = manifest.iter().flat_map(|it| &it.roles_joined);
    let name = || path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let origin = Origin {
        segment_seq: input.chain().map_or(0, |chain| chain.id.segment_seq),
        drop_scope: section.drop_scope,
        roles_joined: joined.map(|it| (it.role, it.group, it.port)).collect(),
        object_key: manifest.as_ref().map_or_else(name, |it| it.object_key.clone()),
        object_sha256: manifest.as_ref().map(|it| it.sha256.clone()).unwrap_or_default(),
        ..Origin::of(identity, Derivation::Archive)
    };
    let (feed, drop_scope) = (feed.map(Into::into), section.drop_scope);
    let (chain, watches_host) = (input.chain(), section.watches_host);
    let span_ns = manifest.as_ref().map(|it| (it.start_ns, it.end_ns));
    let joined = origin.roles_joined.clone();
    let opening = Opening { feed, chain, complete, drop_scope, watches_host, span_ns, joined };
    Ok(Opened { file: CaptureFile::open(path)?, opening, origin, unrecorded: None, shortfall })
}
