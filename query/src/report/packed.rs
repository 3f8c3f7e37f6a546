//! Rows in little room, whose numbers and times can be read without making the rows again.
//!
//! Most of a row is the same as in those around it. That part is kept once, as a template.

use std::mem::take;

use dz_analysis::cross_site::{Extent, Numbered, Series};
use dz_schemas::{GapRow, RunRow, Time};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The latest templates, among which a row looks for its own.
const TEMPLATES_SEARCHED: usize = 16;
/// The first and last number, the two send times, the two receive times, one more, and the template.
const WORDS: usize = 8;
const ROW_BYTES: usize = 8 * WORDS;

pub trait Pack: Numbered + Clone + PartialEq + Serialize + DeserializeOwned {
    /// Takes out what differs from row to row.
    fn take_words(&mut self) -> [u64; WORDS - 1];

    fn put_words(&mut self, words: [u64; WORDS - 1]);
}

impl Pack for GapRow {
    fn take_words(&mut self) -> [u64; WORDS - 1] {
        // Kept as what the recorder explains, which is nearly always the same.
        let count = take(&mut self.missing_count);
        self.unexplained_count = self.unexplained_count.map(|it| count - it);
        let times = [
            &mut self.before_send_ts,
            &mut self.after_send_ts,
            &mut self.before_ts,
            &mut self.after_ts,
        ];
        let [a, b, c, d] = times.map(|it| take(it).0);
        [
            take(&mut self.missing_from),
            take(&mut self.missing_to),
            a,
            b,
            c,
            d,
            take(&mut self.reference_seqs),
        ]
    }

    fn put_words(&mut self, [from, to, a, b, c, d, reference_seqs]: [u64; WORDS - 1]) {
        (self.missing_from, self.missing_to, self.missing_count) = (from, to, to - from + 1);
        [self.before_send_ts, self.after_send_ts, self.before_ts, self.after_ts] =
            [a, b, c, d].map(Time);
        self.reference_seqs = reference_seqs;
        self.unexplained_count = self.unexplained_count.map(|it| self.missing_count - it);
    }
}

impl Pack for RunRow {
    fn take_words(&mut self) -> [u64; WORDS - 1] {
        let times = [
            &mut self.first_send_ts,
            &mut self.last_send_ts,
            &mut self.first_ts,
            &mut self.last_ts,
        ];
        let [a, b, c, d] = times.map(|it| take(it).0);
        [take(&mut self.first_seq), take(&mut self.last_seq), a, b, c, d, 0]
    }

    fn put_words(&mut self, [first, last, a, b, c, d, _]: [u64; WORDS - 1]) {
        (self.first_seq, self.last_seq) = (first, last);
        [self.first_send_ts, self.last_send_ts, self.first_ts, self.last_ts] =
            [a, b, c, d].map(Time);
    }
}

#[derive(Clone)]
pub struct Packed<T> {
    templates: Vec<T>,
    /// Each row's words, little-endian.
    rows: Vec<u8>,
}

impl<T> Default for Packed<T> {
    fn default() -> Self {
        Self { templates: Vec::new(), rows: Vec::new() }
    }
}

#[inline(always)]
fn word(row: &[u8; ROW_BYTES], nth: usize) -> u64 {
    u64::from_le_bytes(row.as_chunks().0[nth])
}

impl<T: Pack> Packed<T> {
    pub fn len(&self) -> usize {
        self.rows.len() / ROW_BYTES
    }

    pub fn clear(&mut self) {
        self.templates.clear();
        self.rows.clear();
    }

    pub fn push(&mut self, mut row: T) {
        let words = row.take_words();
        let mut recent = self.templates.iter().enumerate().rev().take(TEMPLATES_SEARCHED);
        let template = recent.find(|(_, it)| **it == row).map(|(at, _)| at).unwrap_or_else(|| {
            self.templates.push(row);
            self.templates.len() - 1
        });
        self.rows.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
        self.rows.extend_from_slice(&(template as u64).to_le_bytes());
    }

    pub fn rows(&self) -> impl Iterator<Item = T> {
        self.rows.as_chunks().0.iter().map(|row| {
            let mut own = self.templates[word(row, WORDS - 1) as usize].clone();
            own.put_words(std::array::from_fn(|nth| word(row, nth)));
            own
        })
    }

    /// Each stretch of rows that have one template, with that template.
    pub fn stretches(&self) -> impl Iterator<Item = (&T, impl Iterator<Item = Extent>)> {
        let stretches =
            self.rows.as_chunks().0.chunk_by(|a, b| word(a, WORDS - 1) == word(b, WORDS - 1));
        stretches.map(|rows| {
            let extents = rows.iter().map(|row| {
                let pair = |nth| [Time(word(row, nth)), Time(word(row, nth + 1))];
                Extent::new((word(row, 0), word(row, 1)), pair(2), pair(4))
            });
            (&self.templates[word(&rows[0], WORDS - 1) as usize], extents)
        })
    }

    pub fn groups(&self) -> impl Iterator<Item = (Series, impl Iterator<Item = Extent>)> {
        self.stretches().map(|(template, extents)| (template.series(), extents))
    }

    /// The rows, the templates, and the length of the rows.
    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        let mut bytes = postcard::to_extend(&self.templates, self.rows.clone())?;
        bytes.extend(self.rows.len().to_le_bytes());
        Ok(bytes)
    }

    pub fn decode(mut bytes: Vec<u8>) -> anyhow::Result<Self> {
        let len = usize::from_le_bytes(*bytes.last_chunk().expect("it was encoded"));
        let templates = postcard::from_bytes(&bytes[len..])?;
        bytes.truncate(len);
        Ok(Self { templates, rows: bytes })
    }
}
