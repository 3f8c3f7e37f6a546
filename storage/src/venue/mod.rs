//! The upstream-message object: what a venue said, and when it arrived.
//!
//! ```
//! use dz_storage::venue::{ArchiveWriter, Connection, Header, Object, Record};
//!
//! let dir = tempfile::tempdir()?;
//! let header = Header::new("tob", "ams", "r1", "prod", vec![Connection::stamped_by_us("ws")]);
//! let mut archive = ArchiveWriter::new(dir.path(), header)?;
//! archive.message(Record { connection: 0, recv_ns: 1_700_000_000_000_000_000, bytes: b"{}" })?;
//! let path = archive.rotate()?.expect("something was written");
//!
//! let (mut reader, _sha256) = Object::at(&path)?.open()?;
//! assert_eq!(reader.next_record()?.map(|it| it.bytes), Some(&b"{}"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod find;
mod manifest;
mod part;
mod read;
mod write;

pub use find::{Found, Object, Recording};
pub use manifest::{Connection, Header, Manifest};
pub use part::PartWriter;
pub(crate) use part::assemble;
pub use read::{Fault, ReadError, Reader};
pub use write::{ArchiveWriter, ObjectWriter};

const MAGIC: [u8; 8] = *b"DZUPSTRM";
pub const FORMAT_VERSION: u16 = 1;
pub const CONNECTIONS_MAX: usize = 256;
/// Bytes of one message.
pub const MESSAGE_MAX: usize = 8 << 20;
/// The connection, the receive time and the length.
const RECORD_HEAD_LEN: usize = 14;

/// One message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its index among the object's connections.
    pub connection: u16,
    /// Unix nanoseconds on the recorder's clock.
    pub recv_ns: u64,
    /// The venue's, unaltered.
    pub bytes: &'a [u8],
}

impl Record<'_> {
    fn head(&self) -> [u8; RECORD_HEAD_LEN] {
        let mut head = [0; RECORD_HEAD_LEN];
        head[..2].copy_from_slice(&self.connection.to_le_bytes());
        head[2..10].copy_from_slice(&self.recv_ns.to_le_bytes());
        head[10..].copy_from_slice(&(self.bytes.len() as u32).to_le_bytes());
        head
    }

    /// The connection, the receive time and the message's length.
    fn parse_head(head: &[u8; RECORD_HEAD_LEN]) -> (u16, u64, usize) {
        let [a, b, time @ .., c, d, e, f] = *head;
        let len = u32::from_le_bytes([c, d, e, f]) as usize;
        (u16::from_le_bytes([a, b]), u64::from_le_bytes(time), len)
    }
}
