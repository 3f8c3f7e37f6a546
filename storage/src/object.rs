//! Writes one object: a pcapng section, and the manifest that describes it.

use std::io::{self, Write};

use dz_wire::packet::{Inspection, Udp};
use dz_wire::{Cause, Chain, Datagram, DropScope, Loss, Note, PortRole, StampKind};

use crate::comment::push_note;
use crate::contents::Contents;
use crate::pcapng::*;
use crate::staging::part::Coverage;
use crate::{FORMAT_VERSION, Manifest, ObjectHeader, Stem};

/// The zstd level used while compression keeps up.
pub const DEFAULT_LEVEL: i32 = 1;
const SHARED_DROPS_COMMENT: &str = "capture_drop_scope=capture-handle; isb_osdrop is the capture \
    handle's total for this segment, the same value on every interface, and must not be summed \
    across them";

/// Compresses into one checksummed frame, since Wireshark takes a second frame for corruption.
pub fn compressor<W: Write>(out: W, level: i32) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(out, level)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

/// What a reader will make of the packet's marks.
#[inline]
fn inspection(header: &ObjectHeader, packet: &PacketView<'_>) -> Inspection {
    let unmarked = if header.watches_host { Inspection::Passed } else { Inspection::NotDone };
    match packet.options {
        [] => unmarked,
        options => Order::Little.inspection(options).unwrap_or(unmarked),
    }
}

pub struct ObjectWriter<W> {
    out: W,
    header: ObjectHeader,
    chain: Chain,
    contents: Contents,
    /// Declared drops that no packet has carried yet: by role, then for any role.
    owed: [u64; 4],
    latest_ns: Option<u64>,
    /// The manifest's times, if no packet comes.
    pub(crate) coverage: Option<Coverage>,
    written: u64,
    scratch: Vec<u8>,
}

impl<W: Write> ObjectWriter<W> {
    pub fn new(out: W, header: ObjectHeader, chain: Chain) -> io::Result<Self> {
        let mut scratch = Vec::new();
        header.push_to(&mut scratch, Some(&chain));
        let (contents, (owed, latest_ns, coverage)) =
            (Contents::of(header.protocol), Default::default());
        let mut writer =
            Self { out, header, chain, contents, owed, latest_ns, coverage, written: 0, scratch };
        writer.flush_scratch()?;
        Ok(writer)
    }

    /// Bytes so far, before compression.
    pub fn written(&self) -> u64 {
        self.written
    }

    pub(crate) fn out_mut(&mut self) -> &mut W {
        &mut self.out
    }

    /// Writes `datagram` under synthesised headers, and declares its drops if no note has.
    pub fn datagram(&mut self, datagram: &Datagram<'_>) -> io::Result<()> {
        let Datagram { recv_ns, src, dst, role, ttl, payload, wire_len, .. } = *datagram;
        let undeclared =
            datagram.drops_before.saturating_sub(self.owed[role as usize] + self.owed[3]);
        if undeclared > 0 {
            let from_ns = self.latest_ns.unwrap_or(recv_ns);
            let counted = |cause| Loss::counted(cause, undeclared, from_ns, recv_ns);
            let loss = match self.header.framing.drop_scope() {
                DropScope::PortRole => Loss { role: Some(role), ..counted(Cause::Socket) },
                DropScope::CaptureHandle => counted(Cause::Ring),
            };
            self.note(&Note::Loss { ring: 0, loss })?;
        }
        let fallback = datagram.stamp_kind == StampKind::ApplicationFallback;
        self.packet(PacketBlock {
            role,
            recv_ns,
            head: &Udp { src, dst, ttl, payload, wire_len }.synthesised_headers(),
            body: payload,
            cut: wire_len.saturating_sub(payload.len() as u32),
            drops_before: 0,
            comment: fallback.then_some(FALLBACK_COMMENT),
        })
    }

    /// Writes an Ethernet frame. Its drop count is set from the notes before it.
    pub fn packet(&mut self, mut packet: PacketBlock<'_>) -> io::Result<()> {
        let role = packet.role as usize;
        packet.drops_before = [role, 3].map(|at| std::mem::take(&mut self.owed[at])).iter().sum();
        packet.push_to(&mut self.scratch);
        let view = PacketView::new(&self.scratch, Order::Little).expect("just encoded");
        self.contents.packet(role, packet.recv_ns, view.data, inspection(&self.header, &view));
        self.latest_ns = Some(packet.recv_ns);
        self.flush_scratch()
    }

    /// Writes consecutive packet blocks that were already checked, with no copy of its own.
    pub(crate) fn packet_blocks(&mut self, blocks: &[u8]) -> io::Result<()> {
        let (mut at, mut unwritten) = (0, 0);
        while let Some(len) = Order::Little.u32(blocks, at + 4) {
            let end = at + len as usize;
            let view = PacketView::new(&blocks[at..end], Order::Little).expect("checked");
            let role = view.interface as usize;
            if self.owed[role] | self.owed[3] == 0 {
                self.contents.packet(role, view.stamp, view.data, inspection(&self.header, &view));
            } else {
                self.put(&blocks[unwritten..at])?;
                unwritten = end;
                self.packet(PacketBlock {
                    role: PortRole::ALL[role],
                    recv_ns: view.stamp,
                    head: &[],
                    body: view.data,
                    cut: view.wire_len.saturating_sub(view.data.len() as u32),
                    drops_before: 0,
                    comment: Order::Little.comments(view.options).next(),
                })?;
            }
            at = end;
        }
        self.put(&blocks[unwritten..])
    }

    pub fn note(&mut self, note: &Note) -> io::Result<()> {
        if let Note::Loss { loss, .. } = note {
            self.contents.loss(loss);
            let owed = &mut self.owed[loss.role.map_or(3, |role| role as usize)];
            *owed = owed.saturating_add(loss.capture_drops());
        }
        self.latest_ns.get_or_insert(note.at_ns());
        push_note(&mut self.scratch, note);
        self.flush_scratch()
    }

    /// Writes the statistics. The manifest still lacks the stored file's size and digest.
    pub fn finish(mut self) -> io::Result<(W, Manifest)> {
        let noted_ns = self.contents.losses.iter().map(|loss| loss.to_ns).max().or(self.latest_ns);
        let noted_ns = noted_ns.unwrap_or(0);
        let covered = self.coverage.map_or((noted_ns, noted_ns), |it| (it.from_ns, it.to_ns));
        let (start_ns, end_ns) = self.contents.span.unwrap_or(covered);
        self.push_statistics(end_ns);
        self.flush_scratch()?;

        let Self { out, header, chain, contents, .. } = self;
        let ObjectHeader { identity, feed, protocol, framing, roles_joined, watches_host } = header;
        let stem = Stem { start_ns, end_ns, segment_seq: chain.id.segment_seq };
        let manifest = Manifest {
            object_key: stem.object_key(&feed, &identity),
            site: identity.site,
            recorder: identity.recorder,
            env: identity.env,
            feed,
            build_version: identity.build_version,
            build_commit: identity.build_commit,
            config_hash: identity.config_hash,
            segment_seq: stem.segment_seq,
            start_ns,
            end_ns,
            datagram_count: contents.packets.iter().sum(),
            payload_byte_count: contents.payloads.bytes,
            byte_count: 0,
            sha256: String::new(),
            instances: contents.payloads.instances(),
            short_datagrams: contents.payloads.short,
            instances_dropped: contents.payloads.unlisted,
            capture_drop_total: contents.total(|loss| loss.cause.is_capture_drop()),
            capture_drop_scope: framing.drop_scope(),
            interface_drop_total: contents.total(|loss| loss.cause == Cause::Interface),
            roles_joined,
            link_headers: framing.link_headers(),
            link_header_exceptions: 0,
            format_version: FORMAT_VERSION,
            run_id: chain.id.run_id,
            predecessor: chain.predecessor,
            recovered: chain.recovered,
            losses: contents.losses,
            watches_host,
            corrupt_datagrams: contents.corrupt,
            protocol,
        };
        Ok((out, manifest))
    }

    fn push_statistics(&mut self, end_ns: u64) {
        let shared = self.header.framing.drop_scope() == DropScope::CaptureHandle;
        let joined = |role| self.header.roles_joined.iter().any(|joined| joined.role == role);
        let used = |role: &PortRole| joined(*role) || self.contents.packets[*role as usize] > 0;
        for (nth, role) in PortRole::ALL.into_iter().filter(used).enumerate() {
            // What belongs to no one role goes on the first, so that the sums come out right.
            let is_mine = |loss: &Loss| loss.role.map_or(nth == 0, |lost_on| lost_on == role);
            let [received, os_drops, if_drops] = [
                self.contents.packets[role as usize],
                self.contents
                    .total(|loss| loss.cause.is_capture_drop() && (shared || is_mine(loss))),
                self.contents.total(|loss| loss.cause == Cause::Interface && nth == 0),
            ]
            .map(u64::to_le_bytes);
            let options = [
                (ISB_IFRECV, &received[..]),
                (ISB_OSDROP, &os_drops),
                (ISB_IFDROP, &if_drops),
                (OPT_COMMENT, SHARED_DROPS_COMMENT.as_bytes()),
            ];
            push_statistics(&mut self.scratch, role, end_ns, &options[..3 + usize::from(shared)]);
        }
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.written += bytes.len() as u64;
        self.out.write_all(bytes)
    }

    fn flush_scratch(&mut self) -> io::Result<()> {
        let mut scratch = std::mem::take(&mut self.scratch);
        let outcome = self.put(&scratch);
        scratch.clear();
        self.scratch = scratch;
        outcome
    }
}
