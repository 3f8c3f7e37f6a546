//! The `venue` commands for a venue that sends lines such as
//! `T,BTC-USD,1700000000000,99.50,12,100.50,7`: the time in milliseconds, then the bid and the ask.
//!
//! ```sh
//! alias acme='cargo run -q --example venue_adapter --'
//! echo T,BTC-USD,1700000000000,99.50,12,100.50,7 | acme record --feed tob --out /tmp/acme
//! acme rows /tmp/acme/completed --out /tmp/acme/tables --format jsonl
//! ```

use std::process::ExitCode;

use dz_analysis::venue::{
    Adapter, Event, Exponents, Number, Payload, Quoted, Reason, Refusal, Reports,
};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Acme {
    has_listed: bool,
}

impl Adapter for Acme {
    fn poll_listings(&mut self, to: &mut dyn Reports) {
        if !std::mem::replace(&mut self.has_listed, true) {
            to.list("BTC-USD", Exponents { price: -2, quantity: 0 });
        }
    }

    fn on_payload(&mut self, payload: Payload<'_>, to: &mut dyn Reports) -> Result<(), Refusal> {
        let refuse = |reason, detail: &str| Refusal { reason, detail: detail.into() };
        let text =
            str::from_utf8(payload.bytes).map_err(|_| refuse(Reason::Malformed, "not UTF-8"))?;
        let fields: Vec<_> = text.split(',').collect();
        let ["T", symbol, millis, bid, bid_size, ask, ask_size] = fields[..] else {
            return Err(refuse(Reason::Schema, "not a T line of seven fields"));
        };
        let timestamp_ns = millis.parse::<u64>().ok().and_then(|it| it.checked_mul(1_000_000));
        let timestamp_ns = timestamp_ns.ok_or_else(|| refuse(Reason::Malformed, "not a time"))?;
        let [bid, ask] = [(bid, bid_size), (ask, ask_size)].map(|(price, size)| {
            let level =
                Quoted { price: Number::Text(price), quantity: Number::Text(size), count: None };
            (!price.is_empty()).then_some(level)
        });
        to.event(symbol, timestamp_ns, Event::Quote { bid, ask, update_id: None });
        Ok(())
    }
}

fn main() -> ExitCode {
    dz_cli::venue_main::<Acme>("acme")
}
