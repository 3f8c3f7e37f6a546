//! Prints the quotes in an object or any other capture file, as CSV.
//!
//! ```text
//! cargo run -p dz-storage --example quotes -- FILE
//! ```

use std::io::{BufWriter, Write, stdout};
use std::path::Path;

use dz_storage::CaptureFile;
use dz_wire::message::{Message, Messages};
use dz_wire::{Datagram, Source};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: quotes FILE")?;
    let (mut file, mut out) = (CaptureFile::open(Path::new(&path))?, BufWriter::new(stdout()));
    let mut written = writeln!(out, "recv_ns,instrument_id,bid_px_raw,ask_px_raw");
    file.drain(&mut |datagram: &Datagram| {
        for message in Messages::new(datagram.payload).into_iter().flatten() {
            if let (Message::Quote(quote), Ok(())) = (message, &written) {
                let (id, bid, ask) = (quote.instrument_id(), quote.bid_price(), quote.ask_price());
                written = writeln!(out, "{},{id},{bid},{ask}", datagram.recv_ns);
            }
        }
    })?;
    Ok(written.and_then(|()| out.flush())?)
}
