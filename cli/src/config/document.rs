//! Reads a file, and traces a refusal to its line and key.

use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

const FILE_MAX: u64 = 1 << 20;

/// A small text file.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    fs_err::File::open(path)?.take(FILE_MAX + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= FILE_MAX,
        "{}: over 1 MiB; is it the right file?",
        path.display()
    );
    String::from_utf8(bytes)
        .with_context(|| format!("{}: not UTF-8 text; save it as UTF-8", path.display()))
}

/// A password or a token: the file's one line.
pub fn read_secret(path: &Path) -> anyhow::Result<String> {
    Ok(read_text(path)?.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']).into())
}

/// A TOML file, kept so that a key can be traced to its line.
pub struct Document {
    pub path: PathBuf,
    text: String,
}

impl Document {
    pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<(Self, T)> {
        let document = Self { path: path.into(), text: read_text(path)? };
        let error = match toml::from_str(&document.text) {
            Ok(parsed) => return Ok((document, parsed)),
            Err(error) => error,
        };
        let Range { start, end } = error.span().unwrap_or(0..0);
        let keys =
            document.keys().into_iter().filter(|(_, span)| start < end && span.contains(&start));
        let key =
            keys.min_by_key(|(_, span)| span.len()).map(|(key, _)| format!("{}: ", shown(&key)));
        // Text that does not parse has no keys, so the line itself is shown.
        let (number, line) = document.line_at(start);
        let quoted = if key.is_none() && end > 0 { format!("\n  {line}") } else { String::new() };
        let (key, message) = (key.unwrap_or_default(), error.message().trim_end());
        Err(anyhow!("{}:{number}: {key}{message}{quoted}", path.display()))
    }

    /// `key` is dotted, with an index after an array of tables: `feed.0.spec`. One that the file
    /// does not set is traced to its table.
    pub fn refuse(&self, key: &str, why: impl Display) -> anyhow::Error {
        let holds = |known: &str| {
            key.strip_prefix(known).is_some_and(|it| it.is_empty() || it.starts_with('.'))
        };
        let nearest = self
            .keys()
            .into_iter()
            .filter(|(known, _)| holds(known))
            .max_by_key(|(known, _)| known.len());
        let line = nearest.map(|(_, span)| format!(":{}", self.line_at(span.start).0));
        anyhow!("{}{}: {} {why}", self.path.display(), line.unwrap_or_default(), shown(key))
    }

    pub fn require(&self, holds: bool, key: &str, why: impl Display) -> anyhow::Result<()> {
        if holds { Ok(()) } else { Err(self.refuse(key, why)) }
    }

    fn line_at(&self, offset: usize) -> (usize, String) {
        let index = self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        (index + 1, self.text.lines().nth(index).unwrap_or_default().chars().take(120).collect())
    }

    /// Every key, with the text from its name to the end of its value.
    fn keys(&self) -> Vec<(String, Range<usize>)> {
        fn walk(prefix: &str, table: &DeTable<'_>, out: &mut Vec<(String, Range<usize>)>) {
            for (name, value) in table {
                let key = format!("{prefix}{}", name.get_ref());
                let (name, span) = (name.span(), value.span());
                out.push((key.clone(), name.start.min(span.start)..name.end.max(span.end)));
                match value.get_ref() {
                    DeValue::Table(inner) => walk(&format!("{key}."), inner, out),
                    DeValue::Array(items) => {
                        for (index, item) in items.iter().enumerate() {
                            if let DeValue::Table(inner) = item.get_ref() {
                                out.push((format!("{key}.{index}"), item.span()));
                                walk(&format!("{key}.{index}."), inner, out);
                            }
                        }
                    }
                    _ => {}
                }
            }
        }
        let mut keys = Vec::new();
        DeTable::parse(&self.text).iter().for_each(|table| walk("", table.get_ref(), &mut keys));
        keys
    }
}

/// Without its indexes, as the manual writes it.
fn shown(key: &str) -> String {
    key.split('.').filter(|part| part.parse::<usize>().is_err()).collect::<Vec<_>>().join(".")
}
