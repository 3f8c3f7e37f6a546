//! Text for a terminal.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};

/// `text` with whatever a terminal would act on spelled out. Line breaks are spelled out too.
pub fn plain(text: &str) -> String {
    let is_active = |it: char| {
        it.is_control() || matches!(it, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().fold(String::new(), |mut out, it| {
        if is_active(it) {
            out.extend(it.escape_default())
        } else {
            out.push(it)
        }
        out
    })
}

/// Writes lines to stderr. There is nowhere to report that this failed.
pub fn say(text: &str) {
    let lines: String = text.lines().map(|line| plain(line) + "\n").collect();
    let _ = io::stderr().write_all(lines.as_bytes());
}

/// With thousands separated.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// "1 gap", "2,000 gaps".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// Aligned columns. A heading that starts with `>` is of a column aligned right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> impl Display {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings.map(|it| it.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((2, 0));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
