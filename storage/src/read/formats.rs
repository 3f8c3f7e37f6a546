//! Names a file that cannot be read, so that its owner knows what to do.

/// The rest of a sentence that begins "not a pcap or pcapng file". `head` is the file's first bytes.
pub(super) fn named(head: &[u8]) -> &'static str {
    match head {
        [] => ", but empty",
        [0x04, 0x22, 0x4D, 0x18, ..] => ", but lz4; pipe `lz4 -dc FILE` into the input -",
        [b'P', b'K', 3, 4, ..] => ", but a zip archive; unpack it first",
        [b'7', b'z', 0xBC, 0xAF, ..] => ", but a 7z archive; unpack it first",
        [b'R', b'a', b'r', b'!', ..] => ", but a rar archive; unpack it first",
        _ if head.get(257..262) == Some(b"ustar") => ", but a tar archive; unpack it first",
        [b's', b'n', b'o', b'o', b'p', 0, ..] => ", but snoop; `editcap -F pcapng` converts it",
        [b'G', b'M', b'B', b'U', ..] | [b'R', b'T', b'S', b'S', ..] => {
            ", but Microsoft Network Monitor's; `editcap -F pcapng` converts it"
        }
        [0x34, 0xCD, 0xB2, 0xA1, ..] | [0xA1, 0xB2, 0xCD, 0x34, ..] => {
            ", but Kuznetzov's modified pcap; `editcap -F pcapng` converts it"
        }
        // ERF has no magic. These are the type and the varying-length flag of an Ethernet record.
        [_, _, _, _, _, _, _, _, 0x02 | 0x82, 0x04..=0x07, ..] => {
            ", but perhaps Endace's ERF; `editcap -F pcapng` converts that"
        }
        _ => ", plain or compressed with zstd, gzip, xz or bzip2",
    }
}
