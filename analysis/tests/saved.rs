//! Receipts and spools hold a `Deriver`, so the names and shapes inside it are a file format.

use std::collections::BTreeSet;

use dz_analysis::loss::Opening;
use dz_analysis::{Deriver, MarketData};
use dz_wire::synth::{Venue, VenuePlan};
use dz_wire::*;
use serde_json::Value;

/// The path to each value, with `*` for an index or an id.
fn paths(value: &Value, path: &str, all: &mut BTreeSet<String>) {
    match value {
        Value::Object(map) => map.iter().for_each(|(key, it)| {
            let key = if key.parse::<i64>().is_ok() { "*" } else { key };
            paths(it, &format!("{path}.{key}"), all)
        }),
        Value::Array(items) if !items.is_empty() => {
            items.iter().for_each(|it| paths(it, &format!("{path}.*"), all))
        }
        _ => drop(all.insert(path.into())),
    }
}

/// With a gap open, datagrams waiting behind it and notes of each kind.
fn busy_deriver() -> Deriver {
    let mut deriver = Deriver::default();
    deriver.set_market_data(Some(MarketData::default()));
    let opening = Opening { complete: true, watches_host: true, ..Default::default() };
    let mut deriving = deriver.open(&opening, Default::default(), |_| {});
    let mut venue = Venue::new(VenuePlan::new(Feed::MarketByPrice, 1));
    for nth in 0..2000 {
        let datagram = venue.next_datagram();
        let at_ns = datagram.recv_ns;
        if (1900..1910).contains(&nth) {
            let cause = [Cause::Ring, Cause::Interface, Cause::Host][nth % 3];
            deriving.note(&Note::Loss { ring: 0, loss: Loss::counted(cause, 1, at_ns, at_ns) });
            let watch = Watch { from_ns: 0, to_ns: at_ns, except: Default::default() };
            deriving.note(&Note::Watched { watch, at_ns });
        } else {
            deriving.datagram(&datagram);
        }
    }
    deriving.close();
    deriver
}

#[test]
fn the_saved_state_has_the_shape_of_its_version() {
    let mut all = BTreeSet::new();
    paths(&serde_json::to_value(busy_deriver()).unwrap(), "", &mut all);
    let found = Vec::from_iter(all).join("\n");
    assert!(
        found == include_str!("saved-2.txt").trim_end(),
        "a released shape needs a new version and a migration; this one is:\n{found}"
    );
}

#[test]
fn state_of_a_later_version_is_refused() {
    let mut saved = serde_json::to_value(Deriver::default()).unwrap();
    assert!(serde_json::from_value::<Deriver>(saved.clone()).is_ok());
    saved["loss"]["version"] = 3.into();
    let error = serde_json::from_value::<Deriver>(saved).unwrap_err();
    assert!(error.to_string().contains("version 3"), "{error}");
}
