//! Reads an upstream-message object.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use dz_wire::StampKind;

use super::{
    CONNECTIONS_MAX, Connection, FORMAT_VERSION, MAGIC, MESSAGE_MAX, RECORD_HEAD_LEN, Record,
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Io(String),
    #[error("not an upstream-message object, which starts with DZUPSTRM")]
    Magic,
    #[error("written in format {0}, and this release reads format {FORMAT_VERSION}")]
    Version(u16),
    #[error("declares {0} connections, and at most {CONNECTIONS_MAX} are allowed")]
    TooManyConnections(u16),
    #[error("connection {connection} has the unknown stamp kind {kind}")]
    StampKind { connection: u16, kind: u8 },
    #[error("the name of connection {0} is not UTF-8")]
    NameNotText(u16),
    #[error("the name of connection {0} is that of an earlier one")]
    NameRepeated(u16),
    #[error("message {index} is of connection {connection}, which the header does not declare")]
    UndeclaredConnection { index: u64, connection: u16 },
    #[error("message {index} claims {len} bytes, and at most {MESSAGE_MAX} are allowed")]
    Oversized { index: u64, len: usize },
    #[error("torn in {part}, after {read} messages: {wanted} bytes were wanted, and {found} found")]
    Torn { part: &'static str, read: u64, wanted: usize, found: usize },
    #[error("holds no message")]
    Empty,
    #[error(
        "not derived, since its listings or books are in an earlier object; give its run from the start"
    )]
    NeedsEarlier,
    #[error("{key} is {found}, but its manifest says {stated}")]
    Mismatch { key: &'static str, found: String, stated: String },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub fault: Fault,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl Fault {
    pub(super) fn at(self, path: &Path) -> ReadError {
        ReadError { path: path.into(), fault: self }
    }
}

/// After a failure it keeps failing.
pub struct Reader {
    path: PathBuf,
    input: BufReader<Box<dyn Read + Send>>,
    connections: Vec<Connection>,
    /// The part that was read last, at its start. It never shrinks.
    part: Vec<u8>,
    read: u64,
    failure: Option<Fault>,
}

impl Reader {
    /// `path` names the input in errors, and if it ends in `.zst` the input is compressed.
    pub fn new(path: &Path, input: impl Read + Send + 'static) -> Result<Self, ReadError> {
        let input: Box<dyn Read + Send> = match path.extension().is_some_and(|it| it == "zst") {
            true => Box::new(zstd::Decoder::new(input).map_err(|it| Fault::from(it).at(path))?),
            false => Box::new(input),
        };
        let (input, (connections, part, read, failure)) =
            (BufReader::with_capacity(128 << 10, input), Default::default());
        let mut reader = Self { path: path.into(), input, connections, part, read, failure };
        reader.header().map_err(|fault| fault.at(path))?;
        Ok(reader)
    }

    pub fn connections(&self) -> &[Connection] {
        &self.connections
    }

    /// How many messages it has given.
    pub fn messages_read(&self) -> u64 {
        self.read
    }

    /// `None` at a clean end.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, ReadError> {
        match self.failure.take().map_or_else(|| self.record(), Err) {
            Ok(head) => Ok(head.map(|(connection, recv_ns, len)| Record {
                connection,
                recv_ns,
                bytes: &self.part[..len],
            })),
            Err(fault) => Err(self.failure.insert(fault).clone().at(&self.path)),
        }
    }

    /// Returns how many of `wanted` bytes there were.
    #[inline]
    fn fill(&mut self, wanted: usize) -> Result<usize, Fault> {
        self.part.resize(self.part.len().max(wanted), 0);
        let mut found = 0;
        while found < wanted {
            match self.input.read(&mut self.part[found..wanted]) {
                Ok(0) => break,
                Ok(more) => found += more,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(Fault::Io(format!("after {} messages: {error}", self.read)));
                }
            }
        }
        Ok(found)
    }

    #[inline]
    fn whole(&mut self, part: &'static str, wanted: usize) -> Result<&[u8], Fault> {
        match self.fill(wanted)? {
            found if found == wanted => Ok(&self.part[..wanted]),
            found => Err(Fault::Torn { part, read: self.read, wanted, found }),
        }
    }

    fn header(&mut self) -> Result<(), Fault> {
        let (wanted, number) =
            (12, |it: &[u8], at: usize| u16::from_le_bytes([it[at], it[at + 1]]));
        let found = self.fill(wanted)?;
        if !MAGIC.starts_with(&self.part[..found.min(MAGIC.len())]) {
            return Err(Fault::Magic);
        } else if found < wanted {
            return Err(Fault::Torn { part: "the header", read: 0, wanted, found });
        }
        let count = match (number(&self.part, 8), number(&self.part, 10)) {
            (FORMAT_VERSION, count) if usize::from(count) <= CONNECTIONS_MAX => count,
            (FORMAT_VERSION, count) => return Err(Fault::TooManyConnections(count)),
            (version, _) => return Err(Fault::Version(version)),
        };
        for connection in 0..count {
            let entry = self.whole("a connection", 3)?;
            let (len, kind) = (number(entry, 0), entry[2]);
            let kinds = [StampKind::KernelSoftware, StampKind::ApplicationFallback];
            let recv_ts_kind =
                *kinds.get(usize::from(kind)).ok_or(Fault::StampKind { connection, kind })?;
            let name = String::from_utf8(self.whole("a connection's name", len.into())?.into())
                .map_err(|_| Fault::NameNotText(connection))?;
            if self.connections.iter().any(|it| it.name == name) {
                return Err(Fault::NameRepeated(connection));
            }
            self.connections.push(Connection { name, recv_ts_kind });
        }
        Ok(())
    }

    #[inline]
    fn record(&mut self) -> Result<Option<(u16, u64, usize)>, Fault> {
        let (wanted, index) = (RECORD_HEAD_LEN, self.read);
        let head @ (connection, _, len) = match self.fill(wanted)? {
            0 => return Ok(None),
            RECORD_HEAD_LEN => Record::parse_head(self.part.first_chunk().expect("just filled")),
            found => {
                return Err(Fault::Torn { part: "a record's head", read: index, wanted, found });
            }
        };
        if usize::from(connection) >= self.connections.len() {
            return Err(Fault::UndeclaredConnection { index, connection });
        } else if len > MESSAGE_MAX {
            return Err(Fault::Oversized { index, len });
        }
        self.whole("a message", len)?;
        self.read += 1;
        Ok(Some(head))
    }
}

#[cfg(test)]
mod tests {
    use dz_wire::{Chain, SegmentId};

    use super::*;
    use crate::venue::{Header, ObjectWriter};

    const EXAMPLE: &str = "445a55505354524d0100010002000177730000\
                           00002a36fe9c9717020000007b7d";
    const MESSAGE: Record<'_> =
        Record { connection: 0, recv_ns: 1_700_000_000_000_000_000, bytes: b"{}" };

    fn open(bytes: &[u8]) -> Result<Reader, ReadError> {
        Reader::new(Path::new("a.dzus"), io::Cursor::new(bytes.to_vec()))
    }

    fn fault(bytes: &[u8]) -> Option<Fault> {
        let mut reader = match open(bytes) {
            Ok(reader) => reader,
            Err(error) => return Some(error.fault),
        };
        while let Ok(Some(_)) = reader.next_record() {}
        reader.next_record().err().map(|error| error.fault)
    }

    #[test]
    fn the_published_example_is_read_and_written_byte_for_byte() {
        let bytes = hex::decode(EXAMPLE).unwrap();
        let (mut reader, connections) =
            (open(&bytes).unwrap(), vec![Connection::stamped_by_us("ws")]);
        assert_eq!((bytes.len(), reader.connections()), (33, &connections[..]));
        assert_eq!(reader.next_record(), Ok(Some(MESSAGE)));
        assert_eq!(reader.next_record(), Ok(None));

        let header = Header { connections, ..Default::default() };
        let mut writer = ObjectWriter::new(Vec::new(), header).unwrap();
        writer.message(MESSAGE).unwrap();
        let id = SegmentId { run_id: String::new(), segment_seq: 0 };
        assert_eq!(writer.finish(Chain { id, predecessor: None, recovered: false }).0, bytes);
    }

    #[test]
    fn only_a_record_boundary_is_a_clean_end() {
        let bytes = hex::decode(EXAMPLE).unwrap();
        for len in 0..=bytes.len() {
            let is_torn = matches!(fault(&bytes[..len]), Some(Fault::Torn { .. }));
            assert_eq!(is_torn, len != 17 && len != 33, "{len}");
        }
        let torn = Fault::Torn { part: "a message", read: 0, wanted: 2, found: 1 };
        assert_eq!(fault(&bytes[..32]), Some(torn));
    }

    #[test]
    fn each_broken_field_is_named() {
        for (at, value, expected) in [
            (0, b'X', Fault::Magic),
            (8, 2, Fault::Version(2)),
            (11, 1, Fault::TooManyConnections(257)),
            (14, 2, Fault::StampKind { connection: 0, kind: 2 }),
            (15, 0xFF, Fault::NameNotText(0)),
            (17, 1, Fault::UndeclaredConnection { index: 0, connection: 1 }),
            (29, 0x80, Fault::Oversized { index: 0, len: MESSAGE_MAX + 2 }),
        ] {
            let mut bytes = hex::decode(EXAMPLE).unwrap();
            bytes[at] = value;
            assert_eq!(fault(&bytes), Some(expected));
        }
        let twice = b"DZUPSTRM\x01\0\x02\0\x01\0\0a\x01\0\x01a";
        assert_eq!(fault(twice), Some(Fault::NameRepeated(1)));
    }
}
