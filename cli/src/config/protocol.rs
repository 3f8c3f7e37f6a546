//! A protocol, by its name or from a user's file.

use std::path::Path;

use anyhow::ensure;
use dz_wire::Protocol;
use dz_wire::protocol::{Declaration, Invalid};

use super::Document;
use crate::text::series;

pub fn read_protocol(name_or_path: &str) -> anyhow::Result<Protocol> {
    if let Some(protocol) = Protocol::named(name_or_path.trim()) {
        return Ok(protocol);
    }
    let path = Path::new(name_or_path);
    ensure!(
        path.exists() && !path.is_dir(),
        "{name_or_path:?} is neither a protocol nor a file that declares one; the protocols are {}",
        series(Protocol::all())
    );
    let (file, declaration): (_, Declaration) = Document::read(path)?;
    Protocol::declare(declaration).map_err(|Invalid { key, why }| file.refuse(key, why))
}
