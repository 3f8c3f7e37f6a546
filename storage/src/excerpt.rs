//! Writes packets that were cut out of recordings.
//!
//! An excerpt keeps who recorded each packet and what they declared lost. It is not a whole
//! object, so it proves that a datagram arrived and never that one did not.

use std::io::{self, Write};

use dz_wire::{Identity, Note, PortRole, SECOND, Section, StampKind};

use crate::comment::{Line, push_note};
use crate::header::APPLICATION;
use crate::pcapng::*;
use crate::{FORMAT_VERSION, Packet};

/// Recordings in one file.
pub const MEMBERS_MAX: usize = 1024;
const BUFFER_LEN: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Pcapng,
    /// Classic pcap, in nanoseconds. It has no room for identity or losses.
    Pcap,
}

/// One recording in an excerpt.
#[derive(Clone, Debug)]
pub struct Member {
    pub section: Section,
    /// That of most of its packets.
    pub stamp_kind: StampKind,
}

/// Call [`Self::finish`] after the last packet.
pub struct ExcerptWriter<W> {
    out: W,
    format: Format,
    stamp_kinds: Vec<StampKind>,
    buffer: Vec<u8>,
    /// How much of `buffer` is waiting. The rest is kept, so that it need not be cleared again.
    len: usize,
}

impl<W: Write> ExcerptWriter<W> {
    /// `made_by` says how the packets were chosen.
    pub fn new(out: W, format: Format, members: &[Member], made_by: &str) -> Self {
        let mut buffer = Vec::new();
        match format {
            Format::Pcapng => push_header(&mut buffer, members, made_by),
            Format::Pcap => buffer.extend(
                [0xA1B2_3C4D, 4 << 16 | 2, 0, 0, SNAP_LEN, 1].map(u32::to_le_bytes).as_flattened(),
            ),
        }
        let stamp_kinds = members.iter().map(|it| it.stamp_kind).collect();
        Self { out, format, stamp_kinds, len: buffer.len(), buffer }
    }

    /// `packet` holds an Ethernet frame.
    #[inline]
    pub fn packet(&mut self, member: usize, packet: &Packet<'_>) -> io::Result<()> {
        let Packet { recv_ns, frame, wire_len, drops_before, stamp_kind, .. } = *packet;
        if self.format == Format::Pcap {
            let (seconds, rest) = ((recv_ns / SECOND) as u32, (recv_ns % SECOND) as u32);
            let fields = [seconds, rest, frame.len() as u32, wire_len].map(u32::to_le_bytes);
            let (head, body) = self.room(size_of_val(&fields) + frame.len())?.split_at_mut(16);
            head.copy_from_slice(fields.as_flattened());
            body.copy_from_slice(frame);
            return Ok(());
        }
        let role = packet.role.unwrap_or_default();
        let stamp_comment = (stamp_kind != self.stamp_kinds[member]).then_some(match stamp_kind {
            StampKind::KernelSoftware => "recv_ts_kind=kernel-software",
            StampKind::ApplicationFallback => FALLBACK_COMMENT,
        });
        let block = PacketBlock {
            role,
            recv_ns,
            head: &[],
            body: frame,
            cut: wire_len.saturating_sub(frame.len() as u32),
            drops_before,
            comment: inspection_comment(packet.inspection).or(stamp_comment),
        };
        let room = self.room(block.encoded_len())?;
        block.encode(room);
        set_interface(room, member, role);
        Ok(())
    }

    pub fn note(&mut self, member: usize, note: &Note) -> io::Result<()> {
        if self.format == Format::Pcapng {
            let mut block = Vec::new();
            push_note(&mut block, note);
            set_interface(&mut block, member, PortRole::Mktdata);
            self.room(block.len())?.copy_from_slice(&block);
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.buffer[..self.len])?;
        Ok(self.out)
    }

    #[inline]
    fn room(&mut self, len: usize) -> io::Result<&mut [u8]> {
        if self.len + len > self.buffer.len() {
            self.out.write_all(&self.buffer[..std::mem::take(&mut self.len)])?;
            self.buffer.resize(len.max(BUFFER_LEN), 0);
        }
        self.len += len;
        Ok(&mut self.buffer[self.len - len..self.len])
    }
}

/// Packet and statistics blocks both begin with their interface.
#[inline]
fn set_interface(block: &mut [u8], member: usize, role: PortRole) {
    block[8..12].copy_from_slice(&(ROLES * member as u32 + role as u32).to_le_bytes());
}

fn push_header(out: &mut Vec<u8>, members: &[Member], made_by: &str) {
    let (anonymous, mut comments) = (Identity::default(), Vec::new());
    for (nth, Member { section, stamp_kind }) in members.iter().enumerate() {
        let identity = Line::naming(section.identity.as_ref().unwrap_or(&anonymous))
            .with_some("link_headers", section.link_headers)
            .with("recv_ts_kind", stamp_kind)
            .with_some("capture_drop_scope", section.drop_scope);
        let place = Line::default().with("format_version", FORMAT_VERSION);
        let lines = [
            identity,
            place.with_some("feed", section.feed.as_ref()).with_protocol(section.protocol),
        ];
        comments.extend(lines.map(|it| it.with_some("member", (members.len() > 1).then_some(nth))));
    }
    comments.push(Line::default().with("excerpt", made_by.chars().take(4096).collect::<String>()));
    let mut options = vec![(SHB_APPLICATION, APPLICATION.as_bytes())];
    options.extend(comments.iter().map(|line| (OPT_COMMENT, line.0.as_bytes())));
    push_section(out, &options);

    for Member { section, .. } in members {
        for role in PortRole::ALL {
            let line = Line::default()
                .with_some("site", section.identity.as_ref().map(|it| &it.site))
                .with_some("feed", section.feed.as_ref());
            push_interface(out, role, &line.with("port_role", role).0);
        }
    }
}
