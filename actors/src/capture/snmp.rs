//! The IP and UDP counters of the network namespace, from `/proc/net/snmp`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The file is under 2 KiB, and a line longer for every 16 ICMP types that have been seen.
const FILE_LEN_MAX: usize = 16 << 10;

/// Totals since the namespace was made, of all traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct StackCounters {
    /// Packets that IP has received, and has not delivered, forwarded or kept for reassembly. No
    /// counter names the firewall, but this holds it, `rp_filter` and the rest. It also holds
    /// packets that are on their way through.
    pub undelivered: i64,
    /// Fragments, and packets with broken IP headers.
    pub incomplete: u64,
    pub udp_checksum_errors: u64,
}

pub(super) struct Snmp(File);

impl Snmp {
    /// Of the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        File::open("/proc/thread-self/net/snmp").map(Self)
    }

    pub fn read(&self) -> io::Result<StackCounters> {
        let mut bytes = [0; FILE_LEN_MAX];
        let mut len = 0;
        while let more @ 1.. = self.0.read_at(&mut bytes[len..], len as u64)? {
            len += more;
        }
        let counters = str::from_utf8(&bytes[..len]).ok().and_then(parse);
        counters.ok_or_else(|| io::Error::other("/proc/net/snmp lacks a counter"))
    }
}

/// Each protocol has a line of names, and then a line of values.
fn parse(text: &str) -> Option<StackCounters> {
    let counter = |protocol: &str, name: &str| {
        let mut lines = text.lines().filter_map(|line| line.strip_prefix(protocol));
        let at = lines.next()?.split(' ').position(|it| it == name)?;
        lines.next()?.split(' ').nth(at)?.parse::<i64>().ok()
    };
    let ip = |name| counter("Ip: ", name);
    let fragments = ip("ReasmReqds")?;
    // A set that times out lacked a fragment, which never came or is counted here already.
    let refused_sets = ip("ReasmFails")? - ip("ReasmTimeout")?;
    let passed_on = ip("InDelivers")? + ip("ForwDatagrams")? + fragments - ip("ReasmOKs")?;
    Some(StackCounters {
        undelivered: ip("InReceives")? - passed_on + refused_sets,
        incomplete: (fragments + ip("InHdrErrors")?) as u64,
        udp_checksum_errors: counter("Udp: ", "InCsumErrors")? as u64,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forwarded_and_reassembled_packets_are_no_discards() {
        let text = "Ip: InReceives InHdrErrors ForwDatagrams InDelivers ReasmTimeout ReasmReqds \
                    ReasmOKs ReasmFails\nIp: 100 1 10 78 1 8 2 3\n\
                    Udp: InErrors InCsumErrors\nUdp: 9 4\nUdpLite: InCsumErrors\nUdpLite: 7\n";
        let expected = StackCounters { undelivered: 8, incomplete: 9, udp_checksum_errors: 4 };
        assert_eq!(parse(text), Some(expected));
        assert!(Snmp::open().unwrap().read().is_ok());
    }
}
