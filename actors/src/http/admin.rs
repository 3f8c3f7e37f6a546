//! The admin endpoint. Reading is open; changing anything takes the bearer token.

use std::collections::HashMap;
use std::io;

use dz_storage::staging::{Completed, Hold};
use dz_storage::{Manifest, parse_time};
use hyper::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::{Request, Response, respond, status};
use crate::archive::Archive;
use crate::board::Board;
use crate::{Reloaded, lock};

/// Of one answer. A longer list says where to go on from.
const OBJECTS_MAX: usize = 10_000;

struct Refusal(StatusCode, String);

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let invalid = error.kind() == io::ErrorKind::InvalidInput;
        Self(
            if invalid { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR },
            error.to_string(),
        )
    }
}

pub(crate) fn answer(board: &Board, request: &Request) -> Response {
    let token = lock(&board.token).clone();
    let (code, body) = match route(board, token.as_deref(), request) {
        Ok(body) => (StatusCode::OK, body),
        Err(Refusal(code, error)) => (code, json!({ "error": error })),
    };
    let mut response = respond(code, "application/json", format!("{body:#}\n"));
    if code == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn route(board: &Board, token: Option<&str>, request: &Request) -> Result<Value, Refusal> {
    let no_archive = || Refusal(StatusCode::NOT_FOUND, "inline mode keeps no objects".into());
    let (archive, path) =
        (|| board.archive.as_deref().ok_or_else(no_archive), request.uri().path());
    match (request.method(), path, path.strip_prefix("/holds/")) {
        (&Method::GET, "/status", _) => Ok(status::status(board)),
        (&Method::GET, "/objects", _) => objects(archive()?, &range(request, false)?),
        (&Method::GET, "/holds", _) => Ok(archive()?.holds.list()?.iter().map(shown).collect()),
        (&Method::POST, "/rotate", _) => {
            authorise(token, request)?;
            board.rotate();
            Ok(json!({ "rotating": true }))
        }
        (&Method::POST, "/reload", _) => {
            authorise(token, request)?;
            let unable = || Refusal(StatusCode::SERVICE_UNAVAILABLE, "it cannot reload yet".into());
            let outcome = board.reload.get().ok_or_else(unable)?();
            let Reloaded { added, changed, removed, .. } =
                outcome.map_err(|why| Refusal(StatusCode::BAD_REQUEST, why))?;
            Ok(json!({ "added": added, "changed": changed, "removed": removed }))
        }
        (&Method::POST, "/holds", _) => {
            authorise(token, request)?;
            let (archive, hold) = (archive()?, range(request, true)?);
            let (objects, bytes) =
                archive.holds.place(&hold, &archive.feed_dirs(), archive.limits.staging_max())?;
            Ok(json!({ "id": hold.id(), "objects": objects, "bytes": bytes }))
        }
        (&Method::DELETE, _, Some(id)) => {
            authorise(token, request)?;
            let missing = || Refusal(StatusCode::NOT_FOUND, "there is no such hold".into());
            archive()?.holds.release(id)?.then(|| json!({ "released": id })).ok_or_else(missing)
        }
        (_, "/status" | "/objects" | "/holds" | "/rotate" | "/reload", _) | (.., Some(_)) => Err(
            Refusal(StatusCode::METHOD_NOT_ALLOWED, "this path does not take that method".into()),
        ),
        _ => Err(Refusal(
            StatusCode::NOT_FOUND,
            "the paths are /status, /objects, /holds, /rotate and /reload".into(),
        )),
    }
}

fn authorise(token: Option<&str>, request: &Request) -> Result<(), Refusal> {
    let off = || {
        Refusal(StatusCode::FORBIDDEN, "changes are off; set admin.token_file to allow them".into())
    };
    let token = token.ok_or_else(off)?;
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let offered = header
        .and_then(|it| it.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    match offered
        .is_some_and(|(_, offered)| offered.trim().as_bytes().ct_eq(token.as_bytes()).into())
    {
        true => Ok(()),
        false => {
            Err(Refusal(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer <token>`".into()))
        }
    }
}

/// The `from`, `to` and `feed` of the query.
fn range(request: &Request, required: bool) -> Result<Hold, Refusal> {
    let query = request.uri().query().unwrap_or_default().as_bytes();
    let mut query: HashMap<_, _> =
        form_urlencoded::parse(query).filter(|(_, value)| !value.is_empty()).collect();
    let bad = |why| Refusal(StatusCode::BAD_REQUEST, why);
    let mut time = |key, default| match query.remove(key) {
        // An offset's plus sign, sent unescaped, arrives as a space.
        Some(text) => parse_time(&text)
            .or_else(|_| parse_time(&text.replace(' ', "+")))
            .map_err(|why| bad(format!("{key}: {why}"))),
        None if required => Err(bad(format!("{key} is required"))),
        None => Ok(default),
    };
    let (from_ns, to_ns) = (time("from", 0)?, time("to", u64::MAX)?);
    let feed = query.remove("feed").map(Into::into);
    match query.keys().next() {
        Some(key) => Err(bad(format!("unknown parameter {key:?}; there are from, to and feed"))),
        None => Ok(Hold { from_ns, to_ns, feed }),
    }
}

fn shown(hold: &Hold) -> Value {
    json!({ "id": hold.id(), "from_ns": hold.from_ns, "to_ns": hold.to_ns, "feed": hold.feed })
}

fn objects(archive: &Archive, wanted: &Hold) -> Result<Value, Refusal> {
    let (holds, mut found) = (archive.holds.list()?, Vec::new());
    let feeds = archive.feeds();
    for feed in &feeds {
        let mut completed = Completed::default();
        completed.refresh(&feed.dirs.completed)?;
        let stems = completed
            .objects
            .into_keys()
            .filter(|it| wanted.covers(&feed.spec, (it.start_ns, it.end_ns)));
        found.extend(stems.map(|stem| (stem, feed)));
    }
    found.sort_by_key(|(stem, _)| *stem);
    let listed = found.iter().take(OBJECTS_MAX).filter_map(|(stem, feed)| {
        // One that has been shipped or evicted since the listing is left out.
        let manifest = Manifest::read(&feed.dirs.completed.join(stem.manifest_name())).ok()?;
        Some(json!({
            "feed": feed.spec,
            "path": feed.dirs.completed.join(stem.object_name()).to_string_lossy(),
            "object_key": manifest.object_key,
            "start_ns": stem.start_ns,
            "end_ns": stem.end_ns,
            "segment_seq": stem.segment_seq,
            "datagram_count": manifest.datagram_count,
            "byte_count": manifest.byte_count,
            "sha256": manifest.sha256,
            "recovered": manifest.recovered,
            "held": holds.iter().any(|hold| hold.covers(&feed.spec, (stem.start_ns, stem.end_ns))),
        }))
    });
    let next_from = found.get(OBJECTS_MAX).map(|(stem, _)| stem.start_ns);
    Ok(json!({ "objects": listed.collect::<Value>(), "next_from": next_from }))
}
