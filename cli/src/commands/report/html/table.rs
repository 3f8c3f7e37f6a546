//! Tables as markup.

use maud::{Markup, html};

use crate::commands::report::tables::Table;
use crate::text::{counted, plain};

/// A longer table starts folded.
pub const UNFOLDED_MAX: usize = 16;

pub fn chip(verdict: &str) -> Markup {
    html! { span class={ "chip " (verdict) } { (verdict) } }
}

pub fn grid(headings: &[&str], body: Markup) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { @for it in headings {
                th.number[it.starts_with('>')] { (it.trim_start_matches('>')) }
            } } }
            tbody { (body) }
        } }
    }
}

pub fn folded(rows: usize, table: Markup) -> Markup {
    match rows {
        ..=UNFOLDED_MAX => table,
        _ => html! { details { summary { "Show " (counted(rows as u64, "row")) } (table) } },
    }
}

pub fn rows(table: &Table, rows: &[Vec<String>]) -> Markup {
    let body = html! {
        @for row in rows { tr { @for (cell, heading) in row.iter().zip(&table.headings) {
            @if *heading == "verdict" {
                td { (chip(cell)) }
            } @else {
                td.number[heading.starts_with('>')].words[cell.len() > 40]
                    data-label=(heading.trim_start_matches('>')) { (plain(cell)) }
            }
        } } }
    };
    grid(&table.headings, body)
}

pub fn section(table: &Table) -> Markup {
    let (first, rest) = table.rows.split_at(table.rows.len().min(UNFOLDED_MAX));
    html! {
        @if !first.is_empty() { section {
            h2 { (table.caption(table.rows.len())) }
            (rows(table, first))
            @if !rest.is_empty() {
                details { summary { "Show " (rest.len()) " more" } (rows(table, rest)) }
            }
        } }
    }
}
