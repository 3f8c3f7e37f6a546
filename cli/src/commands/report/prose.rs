//! The report for a terminal: the answer first, and one screen however much there is.

use std::io::{self, Write};

use super::account::{Finding, Report};
use super::tables::Table;
use crate::text::{grid, number, plain};

const SCREEN_LINES: usize = 48;
const REASONS_SHOWN: usize = 6;
/// A blank line, a title and the headings.
const TABLE_LINES: usize = 3;

impl Report<'_> {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut lines: Vec<_> =
            [self.headline()].into_iter().chain(self.blame()).chain(self.arbitration()).collect();
        let findings = self.findings();
        if !findings.is_empty() {
            let row = |Finding { reason, places, .. }: &Finding| {
                [reason.verdict().to_string(), places.clone(), reason.meaning().into()]
            };
            let rows = findings.iter().take(REASONS_SHOWN).map(row);
            lines.extend(grid(&["verdict", "missing", "because"], rows).lines().map(Into::into));
            if let more @ 1.. = findings.len().saturating_sub(REASONS_SHOWN) {
                lines.push(format!("  and {more} more, which --json lists"));
            }
        }
        lines.extend(self.covered().into_iter().filter(|it| !it.is_empty()));
        lines.extend(self.grouping().into_iter().chain(self.declared()));
        lines.extend(
            [self.blind_table(), self.silence_table(), self.era_table()].iter().filter_map(brief),
        );
        lines.extend(self.warnings().iter().map(|it| format!("Warning: {it}")));
        lines.iter().try_for_each(|line| writeln!(out, "{}", plain(line)))?;

        let mut tables = vec![
            self.gap_table(),
            self.line_table(),
            self.instance_table(),
            self.race_table(),
            self.latency_table(),
            self.rate_table(),
        ];
        tables.retain(|it| !it.rows.is_empty());
        let room = SCREEN_LINES.saturating_sub(lines.len() + TABLE_LINES * tables.len());
        for (table, shown) in tables.iter().zip(share_out(&tables, room)) {
            let body = grid(&table.headings, &table.rows[..shown]);
            writeln!(out, "\n{}:\n{body}", table.caption(shown))?;
        }
        Ok(())
    }
}

/// A table's first row as a sentence. Its first two columns say where.
fn brief(table: &Table) -> Option<String> {
    let [site, what, rest @ ..] = &table.rows.first()?[..] else { return None };
    let facts = table.headings[2..].iter().zip(rest).filter(|(_, cell)| !cell.is_empty());
    let facts: String =
        facts.map(|(name, cell)| format!(" {} {cell}", name.trim_start_matches('>'))).collect();
    let more = match table.total {
        ..=1 => String::new(),
        total => format!(", and {} more", number(total - 1)),
    };
    Some(format!("{}: {what} at {site}{facts}{more}.", table.title))
}

/// How many rows each table gets of `room`. Each gets one, and the first gets two for the others' one.
fn share_out(tables: &[Table], room: usize) -> Vec<usize> {
    let mut shown = vec![1; tables.len()];
    let mut left = room.saturating_sub(tables.len());
    for at in (0..room).flat_map(|_| (0..tables.len().min(1)).chain(0..tables.len())) {
        if left > 0 && shown[at] < tables[at].rows.len().min(10) {
            (shown[at], left) = (shown[at] + 1, left - 1);
        }
    }
    shown
}
