//! Parquet, with a page for each batch.
//!
//! The library's column writers look at every value, and most of a row is text that repeats for a
//! whole object. So pages are made here from the runs, and the library writes the file around them.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use bytes::Bytes;
use dz_schemas::{Column, Rows, Table, Type};
use parquet::basic::{Compression, Encoding, Type as Physical, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::ColumnDescPtr;

use super::varint;

const GROUP_ROWS: usize = 1 << 19;
/// Of the delta encoding: values in a block, which is one miniblock.
const DELTA_BLOCK: usize = 128;

pub(super) struct Writer {
    file: SerializedFileWriter<fs_err::File>,
    chunks: Vec<Chunk>,
    rows: usize,
    zstd: zstd::bulk::Compressor<'static>,
    page: Vec<u8>,
}

/// One leaf column of the row group being filled.
#[derive(Default)]
struct Chunk {
    pages: Vec<CompressedPage>,
    dictionary: HashMap<String, u32>,
    /// The least and greatest of a time or an unsigned 64-bit column.
    range: Option<(u64, u64)>,
}

fn declaration(name: &str, kind: Type, repetition: &str) -> String {
    let (physical, logical) = match kind {
        Type::Time => ("int64", "TIMESTAMP(NANOS,true)".into()),
        Type::Unsigned(bytes) | Type::Signed(bytes) => (
            if bytes == 8 { "int64" } else { "int32" },
            format!("INTEGER({},{})", 8 * bytes, matches!(kind, Type::Signed(_))),
        ),
        Type::Addr | Type::Text | Type::Label => ("binary", "STRING".into()),
        Type::List(fields) => {
            let members: String =
                fields.iter().map(|(name, kind)| declaration(name, *kind, "required")).collect();
            let element = if fields.len() == 1 {
                members
            } else {
                format!("required group element {{ {members} }}")
            };
            return format!(
                "required group {name} (LIST) {{ repeated group list {{ {element} }} }}"
            );
        }
    };
    format!("{repetition} {physical} {name} ({logical}); ")
}

impl Writer {
    pub fn new(file: fs_err::File, table: &Table) -> anyhow::Result<Self> {
        let field = |it: &dz_schemas::ColumnSpec| {
            declaration(it.name, it.kind, if it.nullable { "optional" } else { "required" })
        };
        let fields: String = table.columns.iter().map(field).collect();
        let schema = parse_message_type(&format!("message {} {{ {fields} }}", table.name))?;
        let file = SerializedFileWriter::new(file, Arc::new(schema), Default::default())?;
        let chunks = file.schema_descr().columns().iter().map(|_| Chunk::default()).collect();
        Ok(Self { file, chunks, rows: 0, zstd: zstd::bulk::Compressor::new(-1)?, page: Vec::new() })
    }

    pub fn write(&mut self, rows: &Rows) -> anyhow::Result<()> {
        let mut chunks = self.chunks.iter_mut();
        for (spec, column) in rows.specs() {
            let (mut levels, mut entries, mut leaves) =
                (Vec::new(), rows.len, vec![(spec.kind, column)]);
            if let Type::List(fields) = spec.kind {
                // An empty list is one entry with no value.
                let lists = || {
                    column
                        .numbers
                        .iter()
                        .flat_map(|&len| (0..len.max(1)).map(move |nth| (nth > 0, len > 0)))
                };
                let (repeats, defined): (Vec<_>, Vec<_>) = lists().unzip();
                [&repeats, &defined].into_iter().for_each(|bits| push_levels(&mut levels, bits));
                entries = repeats.len();
                leaves = fields.iter().map(|(_, kind)| *kind).zip(&column.fields).collect();
            } else if spec.nullable {
                push_levels(&mut levels, &column.present);
            }
            for ((kind, leaf), chunk) in leaves.into_iter().zip(&mut chunks) {
                self.page.clone_from(&levels);
                let encoding = chunk.encode(kind, leaf, &mut self.page);
                let page = Page::DataPage {
                    buf: Bytes::copy_from_slice(&self.zstd.compress(&self.page)?),
                    num_values: entries as u32,
                    encoding,
                    def_level_encoding: Encoding::RLE,
                    rep_level_encoding: Encoding::RLE,
                    statistics: None,
                };
                chunk.pages.push(CompressedPage::new(page, self.page.len()));
            }
        }
        self.rows += rows.len;
        if self.rows >= GROUP_ROWS { self.end_group() } else { Ok(()) }
    }

    fn end_group(&mut self) -> anyhow::Result<()> {
        let (columns, rows) =
            (self.file.schema_descr().columns().to_vec(), std::mem::take(&mut self.rows));
        let mut group = self.file.next_row_group()?;
        for (chunk, column) in self.chunks.iter_mut().zip(columns) {
            let (bytes, metadata) = std::mem::take(chunk).seal(column, &mut self.zstd)?;
            let (bytes_written, rows_written) = (bytes.len() as u64, rows as u64);
            let close = ColumnCloseResult {
                bytes_written,
                rows_written,
                metadata,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(&bytes, close)?;
        }
        Ok(group.close().map(drop)?)
    }

    pub fn finish(mut self) -> anyhow::Result<fs_err::File> {
        if self.rows > 0 {
            self.end_group()?;
        }
        Ok(self.file.into_inner()?)
    }
}

impl Chunk {
    fn encode(&mut self, kind: Type, column: &Column, out: &mut Vec<u8>) -> Encoding {
        let numbers = &column.numbers;
        match kind {
            Type::Addr => {
                let mut keys = HashMap::new();
                let key = |bits| {
                    *keys
                        .entry(bits)
                        .or_insert_with(|| self.key_of(Ipv4Addr::from_bits(bits).to_string()))
                };
                push_keys(out, column, key)
            }
            Type::Text | Type::Label => {
                let keys: Vec<_> =
                    column.texts.iter().map(|text| self.key_of(text.clone())).collect();
                push_keys(out, column, |index| keys[index as usize])
            }
            Type::Time | Type::Unsigned(8) => {
                self.range = numbers.iter().fold(self.range, |range, &it| {
                    Some(range.map_or((it, it), |(low, high)| (low.min(it), high.max(it))))
                });
                push_deltas(out, numbers, |it| it as i64, 64)
            }
            Type::Signed(8) => push_deltas(out, numbers, |it| it as i64, 64),
            _ => push_deltas(out, numbers, |it| (it as i32).into(), 32),
        }
    }

    fn key_of(&mut self, text: String) -> u32 {
        let next = self.dictionary.len() as u32;
        *self.dictionary.entry(text).or_insert(next)
    }

    fn seal(
        self,
        column: ColumnDescPtr,
        zstd: &mut zstd::bulk::Compressor<'_>,
    ) -> anyhow::Result<(Bytes, ColumnChunkMetaData)> {
        let mut out = TrackedWrite::new(Vec::new());
        let (mut pages, mut unpacked, mut data_at, mut values) =
            (SerializedPageWriter::new(&mut out), 0, 0, 0);
        let is_text = column.physical_type() == Physical::BYTE_ARRAY;
        if is_text {
            let mut texts: Vec<_> = self.dictionary.iter().collect();
            texts.sort_by_key(|(_, key)| **key);
            let plain: Vec<_> = texts
                .iter()
                .flat_map(|(text, _)| {
                    (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes())
                })
                .collect();
            let (buf, num_values) = (zstd.compress(&plain)?.into(), texts.len() as u32);
            let page = Page::DictionaryPage {
                buf,
                num_values,
                encoding: Encoding::PLAIN,
                is_sorted: false,
            };
            let written = pages.write_page(CompressedPage::new(page, plain.len()))?;
            (unpacked, data_at) = (written.uncompressed_size, written.bytes_written);
        }
        for page in self.pages {
            values += i64::from(page.num_values());
            unpacked += pages.write_page(page)?.uncompressed_size;
        }
        let bytes = Bytes::from(out.into_inner()?);
        let encodings = match is_text {
            true => vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY],
            false => vec![Encoding::RLE, Encoding::DELTA_BINARY_PACKED],
        };
        let mut metadata = ColumnChunkMetaData::builder(column)
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_encodings(encodings)
            .set_num_values(values)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(unpacked as i64)
            .set_dictionary_page_offset(is_text.then_some(0))
            .set_data_page_offset(data_at as i64);
        if let Some((low, high)) = self.range {
            metadata = metadata.set_statistics(Statistics::int64(
                Some(low as i64),
                Some(high as i64),
                None,
                None,
                false,
            ));
        }
        Ok((bytes, metadata.build()?))
    }
}

/// Levels of one bit, packed or as one run, after their length.
fn push_levels(out: &mut Vec<u8>, bits: &[bool]) {
    let mut packed = Vec::new();
    let set: usize = bits.iter().map(|bit| usize::from(*bit)).sum();
    if !bits.is_empty() && (set == 0 || set == bits.len()) {
        varint(&mut packed, (bits.len() as u64) << 1);
        packed.push(bits[0].into());
    } else {
        varint(&mut packed, (bits.len().div_ceil(8) as u64) << 1 | 1);
        let pack =
            |eight: &[bool]| eight.iter().rev().fold(0, |byte, bit| byte << 1 | u8::from(*bit));
        let (whole, rest) = bits.as_chunks::<8>();
        packed.extend(whole.iter().map(|eight| pack(eight)));
        packed.extend((!rest.is_empty()).then(|| pack(rest)));
    }
    out.extend((packed.len() as u32).to_le_bytes());
    out.extend(packed);
}

/// Dictionary keys, as runs. A row group has too few rows to need more than 24 bits.
fn push_keys(out: &mut Vec<u8>, column: &Column, mut key_of: impl FnMut(u32) -> u32) -> Encoding {
    out.push(24);
    for &(value, times) in &column.runs {
        varint(out, u64::from(times) << 1);
        out.extend(&key_of(value).to_le_bytes()[..3]);
    }
    Encoding::RLE_DICTIONARY
}

/// Differences wrap at `bits`. They are packed in whole bytes, which compress better than bits.
fn push_deltas(
    out: &mut Vec<u8>,
    numbers: &[u64],
    signed: impl Fn(u64) -> i64,
    bits: u32,
) -> Encoding {
    let zigzag = |out: &mut Vec<u8>, value: i64| varint(out, (value << 1 ^ value >> 63) as u64);
    [DELTA_BLOCK, 1, numbers.len()].into_iter().for_each(|it| varint(out, it as u64));
    zigzag(out, numbers.first().map_or(0, |first| signed(*first)));
    for start in (1..numbers.len()).step_by(DELTA_BLOCK) {
        let block = &numbers[start - 1..numbers.len().min(start + DELTA_BLOCK)];
        let mut deltas = [0; DELTA_BLOCK];
        let deltas = &mut deltas[..block.len() - 1];
        deltas
            .iter_mut()
            .zip(block.windows(2))
            .for_each(|(delta, pair)| *delta = signed(pair[1].wrapping_sub(pair[0])));
        let constant = deltas.iter().fold(0, |differs, delta| differs | (delta ^ deltas[0])) == 0;
        let least = if constant { deltas[0] } else { deltas.iter().copied().min().unwrap_or(0) };
        let spread = deltas.iter().fold(0, |all, delta| all | delta.wrapping_sub(least) as u64);
        let width = (64 - spread.leading_zeros()).min(bits).div_ceil(8) as usize;
        zigzag(out, least);
        out.push(8 * width as u8);
        let at = out.len();
        if width > 0 {
            // Each value is written whole, and the next covers its excess.
            out.resize(at + width * DELTA_BLOCK + 8, 0);
            for (nth, delta) in deltas.iter().enumerate() {
                out[at + nth * width..][..8]
                    .copy_from_slice(&delta.wrapping_sub(least).to_le_bytes());
            }
            out.truncate(at + width * DELTA_BLOCK);
        }
    }
    Encoding::DELTA_BINARY_PACKED
}
