//! Prints every gap of several sites' recordings, with its final verdict.
//!
//! ```text
//! cargo run -p dz-query --example report -- INPUT...
//! ```

use dz_query::report::Survey;
use dz_query::{Inputs, Problems, Scope};

fn main() -> anyhow::Result<()> {
    let inputs = Inputs::at(std::env::args_os().skip(1).map(Into::into).collect());
    let problems = Problems::default();
    let survey = Survey::of(&inputs, &Scope::ALL, &problems)?;
    survey.each_gap(|gap| {
        let (site, row) = (survey.name(gap.vantage), gap.row);
        println!("{site:?} {}-{}: {}", row.missing_from, row.missing_to, row.verdict);
        Ok(())
    })?;
    anyhow::ensure!(problems.list().is_empty(), "not all was read: {:?}", problems.list());
    Ok(())
}
