//! Text for a terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};

/// The process has one terminal, and so one bar.
static BAR: Mutex<Bar> = Mutex::new(Bar { drawn: None, users: 0, done: 0, total: 0 });

struct Bar {
    drawn: Option<ProgressBar>,
    users: usize,
    done: u64,
    total: u64,
}

/// Buffered, and failing rather than panicking on a closed pipe.
pub fn stdout() -> io::BufWriter<io::StdoutLock<'static>> {
    io::BufWriter::with_capacity(64 << 10, io::stdout().lock())
}

fn bar() -> MutexGuard<'static, Bar> {
    BAR.lock().expect("nothing panics")
}

/// While one of these exists and stderr is a terminal, a bar shows how much has been read.
pub struct Progress(ProgressBar);

impl Progress {
    /// Starts the count again. With no bytes to expect, no bar is drawn.
    pub fn expect(bytes: u64) {
        let mut bar = bar();
        (bar.done, bar.total) = (0, bytes);
    }

    pub fn shown() -> Self {
        let Bar { drawn, users, done, total } = &mut *bar();
        let draw = || {
            let template = "{wide_bar} {bytes} of {total_bytes}, {eta} left";
            let style = ProgressStyle::with_template(template).expect("a constant");
            let bar = if *total > 0 { ProgressBar::new(*total) } else { ProgressBar::hidden() };
            bar.with_style(style).with_position(*done)
        };
        *users += 1;
        Self(drawn.get_or_insert_with(draw).clone())
    }

    /// Takes the bytes that have been read since it was last called.
    pub fn counter(&self) -> impl Fn(u64) + Send + Sync + use<> {
        let bar = self.0.clone();
        move |bytes| bar.inc(bytes)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let mut bar = bar();
        bar.users -= 1;
        if bar.users == 0 {
            (bar.drawn, bar.done) = (None, self.0.position());
            self.0.finish_and_clear();
        }
    }
}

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
    let write = || drop(io::stderr().write_all(lines.as_bytes()));
    match &bar().drawn {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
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

/// To three digits: "250 µs", "1.50 s", "2.00 h".
pub fn duration(ns: impl Into<i128>) -> String {
    let ns = ns.into() as f64;
    let units =
        [(86_400e9, "days"), (3600e9, "h"), (60e9, "min"), (1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    // A minute and a half reads better in seconds.
    let fits = |(size, _): &(f64, &str)| ns.abs() >= size * if *size > 1e9 { 2.0 } else { 0.9995 };
    let unit = units.into_iter().find(fits);
    unit.map_or(format!("{ns} ns"), |(size, name)| format!("{} {name}", rounded(ns / size)))
}

/// Of so many bytes a second: "84.2 Mbit/s".
pub fn bit_rate(bytes: f64) -> String {
    let units = [(1e9, "Gbit/s"), (1e6, "Mbit/s")].into_iter();
    let (size, name) = { units }.find(|(size, _)| 8.0 * bytes >= *size).unwrap_or((1e3, "kbit/s"));
    format!("{} {name}", rounded(8.0 * bytes / size))
}

fn rounded(value: f64) -> String {
    let places = [99.95, 9.995].into_iter().filter(|limit| value.abs() < *limit).count();
    format!("{value:.places$}")
}

/// "a", "a and b", "a, b, c and 2 more".
pub fn series(items: impl IntoIterator<Item: Display>) -> String {
    let mut items: Vec<_> = items.into_iter().map(|it| it.to_string()).collect();
    if items.len() > 5 {
        let more = items.drain(4..).count();
        items.push(format!("{} more", number(more as u64)));
    }
    match items.pop().unwrap_or_default() {
        last if items.is_empty() => last,
        last => format!("{} and {last}", items.join(", ")),
    }
}

/// Aligned columns. A heading that starts with `>` is of a column aligned right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> impl Display {
    grid(&headings, rows)
}

/// A [`table`] whose width is not known until it runs.
pub fn grid(headings: &[&str], rows: impl IntoIterator<Item: AsRef<[String]>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(headings.iter().map(|it| it.trim_start_matches('>')));
    for row in rows {
        table.add_row(row.as_ref().iter().map(|cell| plain(cell)));
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((2, 0));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
