//! Finds a venue's objects, and shows what an adapter refused of them.

use std::path::PathBuf;

use dz_analysis::venue::Refusals;
use dz_query::Problems;
use dz_storage::venue::{Found, Recording};

use crate::text::{number, table};

pub fn find(paths: &[PathBuf], problems: &Problems) -> Vec<Recording> {
    let Found { recordings, errors } = Found::at(paths);
    errors.into_iter().for_each(|error| problems.add(error));
    recordings
}

pub fn refusal_table(refusals: &Refusals) -> impl std::fmt::Display {
    let rows = refusals
        .0
        .iter()
        .map(|(why, (count, first))| [why.to_string(), number(*count), first.clone()]);
    table(["reason", ">count", "the first"], rows)
}
