//! The `key=value; key=value` comments in which an object describes itself and its losses.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::str::FromStr;

use dz_wire::{
    Chain, Identity, Loss, Note, PortRole, Protocol, Section, SegmentId, SpanKey, Unwatched, Watch,
};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode_byte};

use crate::excerpt::MEMBERS_MAX;
use crate::pcapng::{OPT_COMMENT, push_statistics};

const RESERVED: &AsciiSet = &CONTROLS.add(b';').add(b'%');

/// Builds a comment.
#[derive(Default)]
pub(crate) struct Line(pub String);

impl Line {
    pub fn naming(identity: &Identity) -> Self {
        Self::default()
            .with("site", &identity.site)
            .with("recorder", &identity.recorder)
            .with("env", &identity.env)
            .with("build_version", &identity.build_version)
            .with("build_commit", &identity.build_commit)
            .with("config_hash", &identity.config_hash)
    }

    /// Escapes whatever would end the value early or be trimmed off it.
    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        let separator = if self.0.is_empty() { "" } else { "; " };
        let _ = write!(self.0, "{separator}{key}=");
        let value = value.to_string();
        for (at, character) in value.char_indices() {
            let text = &value[at..at + character.len_utf8()];
            if character.is_whitespace() && (at == 0 || at + text.len() == value.len()) {
                self.0.extend(text.bytes().map(percent_encode_byte));
            } else if character.is_ascii() {
                self.0.extend(percent_encoding::utf8_percent_encode(text, RESERVED));
            } else {
                self.0.push(character);
            }
        }
        self
    }

    /// DoubleZero is given by its name, and any other by its whole declaration.
    pub fn with_protocol(self, protocol: Option<Protocol>) -> Self {
        self.with_some(
            "protocol",
            protocol.map(|it| serde_json::to_string(&it).expect("plain data")),
        )
    }

    pub fn with_some(self, key: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }
}

/// The first value of `key`.
pub(crate) fn raw<'a>(comment: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = comment.split(';').filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(name, _)| *name == key).map(|(_, value)| value)
}

pub(crate) fn parsed<T: FromStr>(comment: &str, key: &str) -> Option<T> {
    raw(comment, key)?.parse().ok()
}

/// The comments of each recording, in the header of an excerpt that has several.
pub(crate) fn members<'a>(comments: &[&'a str]) -> Vec<Vec<&'a str>> {
    let member = |comment: &&str| parsed::<usize>(comment, "member");
    let numbered: Vec<_> = comments.iter().copied().filter(|it| member(it).is_some()).collect();
    let groups = numbered.chunk_by(|a, b| member(a) == member(b));
    groups.take(MEMBERS_MAX).map(<[_]>::to_vec).collect()
}

/// What a section header's comments say, and the format version if they name one.
pub(crate) fn section(comments: &[&str]) -> (Section, Option<u32>) {
    let ours = comments.iter().find(|comment| comment.starts_with("format_version="));
    // The original recorder did not escape its values.
    let text = |comment: &str, key| {
        let value = raw(comment, key)?;
        let decoded = ours.map(|_| percent_decode_str(value).decode_utf8_lossy());
        Some(decoded.unwrap_or(Cow::Borrowed(value)).into_owned())
    };
    let identity = |comment: &&str| {
        Some(Identity {
            site: text(comment, "site")?,
            recorder: text(comment, "recorder")?,
            env: text(comment, "env")?,
            build_version: text(comment, "build_version")?,
            build_commit: text(comment, "build_commit")?,
            config_hash: text(comment, "config_hash")?,
        })
    };
    let chain = |comment: &&str| {
        let id = |run, seq| {
            Some(SegmentId { run_id: text(comment, run)?, segment_seq: parsed(comment, seq)? })
        };
        Some(Chain {
            id: id("run_id", "segment_seq")?,
            predecessor: id("predecessor_run_id", "predecessor_segment_seq"),
            recovered: parsed(comment, "recovered")?,
        })
    };
    let (identity, chain) = (comments.iter().find_map(identity), ours.and_then(chain));
    // A declaration that cannot be understood must not pass for DoubleZero's.
    let stated = ours.and_then(|comment| text(comment, "protocol"));
    let stated = stated.map(|json| serde_json::from_str(&json).unwrap_or(Protocol::OPAQUE));
    let is_object = chain.is_some() || (ours.is_none() && identity.is_some());
    let section = Section {
        identity,
        feed: ours.and_then(|comment| text(comment, "feed")),
        protocol: stated.or(is_object.then_some(Protocol::DOUBLEZERO)),
        chain,
        link_headers: comments.iter().find_map(|comment| parsed(comment, "link_headers")),
        drop_scope: comments.iter().find_map(|comment| parsed(comment, "capture_drop_scope")),
        watches_host: ours.and_then(|comment| parsed(comment, "watches_host")).unwrap_or(false),
    };
    (section, ours.and_then(|comment| parsed(comment, "format_version")))
}

/// Appends `note` as a statistics block, which every reader skips and none counts as a packet.
pub fn push_note(out: &mut Vec<u8>, note: &Note) {
    let kind = match note {
        Note::Opens { .. } => "opens",
        Note::Loss { .. } => "loss",
        Note::Doubt { .. } => "doubt",
        Note::Watched { .. } => "watched",
        Note::Unreadable { .. } => "unreadable",
    };
    let mut line = Line::default().with("note", kind);
    if let Some(SpanKey { ring, cause, role }) = note.key() {
        line = line.with("cause", cause).with("ring", ring).with_some("port_role", role);
    }
    match note {
        Note::Loss { loss, .. } => {
            line = line.with("from_ns", loss.from_ns).with("to_ns", loss.to_ns);
            line = line.with_some("count", loss.count).with_some("overruns", loss.overruns);
        }
        Note::Watched { watch: Watch { from_ns, to_ns, except }, .. } => {
            let names: Vec<_> = except.iter().map(|it| it.to_string()).collect();
            line = line.with("from_ns", from_ns).with("to_ns", to_ns);
            line = line.with_some("except", (!names.is_empty()).then(|| names.join(",")));
        }
        Note::Unreadable { flaw, .. } => line = line.with("flaw", flaw),
        Note::Opens { .. } | Note::Doubt { .. } => {}
    }
    push_statistics(out, PortRole::Mktdata, note.at_ns(), &[(OPT_COMMENT, line.0.as_bytes())]);
}

/// The note in a statistics block's comment. One that cannot be understood is still a doubt.
pub(crate) fn note(comment: &str, at_ns: u64) -> Option<Note> {
    let kind = raw(comment, "note")?;
    let understood = || {
        if kind == "unreadable" {
            return Some(Note::Unreadable { flaw: parsed(comment, "flaw")?, at_ns });
        }
        if kind == "watched" {
            let names = raw(comment, "except").into_iter().flat_map(|names| names.split(','));
            let watch = Watch {
                from_ns: parsed(comment, "from_ns")?,
                to_ns: parsed(comment, "to_ns")?,
                except: names.map(|name| name.parse::<Unwatched>().ok()).collect::<Option<_>>()?,
            };
            return Some(Note::Watched { watch, at_ns });
        }
        let (ring, cause) = (parsed(comment, "ring")?, parsed(comment, "cause")?);
        let role = parsed(comment, "port_role");
        if kind == "opens" {
            return Some(Note::Opens { key: SpanKey { ring, cause, role }, at_ns });
        }
        let (from_ns, to_ns) = (parsed(comment, "from_ns")?, parsed(comment, "to_ns")?);
        let (count, overruns) = (parsed(comment, "count"), parsed(comment, "overruns"));
        Some(Note::Loss { ring, loss: Loss { from_ns, to_ns, cause, count, role, overruns } })
    };
    Some(understood().unwrap_or(Note::Doubt { at_ns }))
}
