//! Prints each recording's gaps, with the verdicts that one vantage can give.
//!
//! ```text
//! cargo run -p dz-actors --example gaps -- INPUT...
//! ```

use std::path::PathBuf;

use dz_analysis::loss::LossFold;
use dz_storage::{Decoder, Found, Recording};
use dz_wire::Source;

fn main() -> anyhow::Result<()> {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let mut found = Found::at(&paths);
    found.errors.pop().map_or(Ok(()), Err)?;
    for Recording { identity, feed, inputs, .. } in &found.recordings {
        // Both outlive an object, so that where the traffic was cut changes nothing.
        let (mut fold, mut decoder) = (LossFold::default(), Decoder::default());
        for listed in inputs {
            let input = listed.input()?;
            let mut opened = dz_actors::derive::open(&input, identity, feed.as_deref(), false)?;
            opened.file.decoder = decoder;
            fold.open(&opened.opening);
            opened.file.drain(&mut fold)?;
            fold.close();
            decoder = opened.file.decoder;
        }
        fold.finish();
        for gap in &fold.findings.gaps {
            let (site, numbers) = (&identity.site, gap.missing_from..=gap.missing_to);
            println!("{site:?} {numbers:?}: {:?}, {:?}", gap.verdict, gap.reason);
        }
    }
    Ok(())
}
