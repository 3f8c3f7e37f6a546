//! The pcap and pcapng containers, parsed from whatever bytes are at hand.

use std::ops::RangeInclusive;

use dz_wire::packet::{Inspection, Link};
use dz_wire::{
    Cause, DropScope, Ending, Loss, Note, PortRole, Protocol, SECOND, Section, SegmentId, StampKind,
};

use super::{Packet, PacketObserver};
use crate::pcapng::*;
use crate::{FORMAT_VERSION, comment};

const BLOCK_MAX: usize = 16 << 20;
const INTERFACES_MAX: usize = 4096;
const CLASSIC_HEADER_LEN: usize = 24;
const CLASSIC_RECORD_LEN: usize = 16;

pub(super) enum Fault {
    NotACapture,
    Torn,
    Corrupt(String),
    Newer(u32),
}

#[cold]
fn corrupt(what: &str) -> Fault {
    Fault::Corrupt(what.into())
}

#[derive(Clone, Copy, Default)]
enum Format {
    #[default]
    Unknown,
    Classic(Order),
    Blocks(Order),
}

struct Interface {
    link: Option<Link>,
    link_type: u16,
    role: Option<PortRole>,
    snap_len: usize,
    /// As `if_tsresol` has it: a negative power of ten, or of two if the top bit is set.
    resolution: u8,
    offset_ns: i64,
}

impl Interface {
    #[inline]
    fn nanoseconds(&self, stamp: u64) -> u64 {
        let scaled = match u32::from(self.resolution) {
            9 => stamp,
            digits @ ..9 => stamp.saturating_mul(10_u64.pow(9 - digits)),
            digits @ ..128 => 10_u64.checked_pow(digits - 9).map_or(0, |unit| stamp / unit),
            bits => ((u128::from(stamp) * u128::from(SECOND)) >> (bits - 128)) as u64,
        };
        scaled.saturating_add_signed(self.offset_ns)
    }
}

/// The section being read.
struct Open {
    is_object: bool,
    /// It states its losses as notes.
    has_notes: bool,
    /// The interfaces that are read.
    wanted: RangeInclusive<u32>,
    drop_scope: Option<DropScope>,
    protocol: Option<Protocol>,
    stamp_kind: StampKind,
    /// Of a packet that is not marked.
    inspection: Inspection,
    first_packet: u64,
    /// What the closing statistics say was written.
    stated_packets: Option<u64>,
}

#[derive(Default)]
pub(super) struct Container {
    format: Format,
    interfaces: Vec<Interface>,
    open: Option<Open>,
    /// The latest section that was an object.
    last_segment: Option<SegmentId>,
    /// Objects were joined into one file, and some are missing before the next packet.
    chain_is_broken: bool,
    /// The recordings of the latest excerpt that had several.
    pub members: Vec<Section>,
    pub selected: Option<u32>,
    pub latest_ns: u64,
    pub packets: u64,
}

impl Container {
    /// Consumes every whole record at the front of `bytes`.
    pub fn parse(&mut self, bytes: &mut &[u8], to: &mut impl PacketObserver) -> Result<(), Fault> {
        loop {
            let used = match self.format {
                Format::Blocks(Order::Little) => self.block(bytes, Order::Little, to)?,
                Format::Blocks(Order::Big) => self.block(bytes, Order::Big, to)?,
                Format::Classic(order) => self.classic_record(bytes, order, to)?,
                Format::Unknown => self.file_header(bytes, to)?,
            };
            let Some(used) = used else { return Ok(()) };
            *bytes = &bytes[used..];
        }
    }

    pub fn end_section(&mut self, ending: Ending, to: &mut impl PacketObserver) {
        let Some(open) = self.open.take() else {
            // A file that is damaged within its header ends without having begun.
            return if ending != Ending::Whole {
                to.end(ending)
            };
        };
        // An object that was filtered keeps its header, but no longer adds up.
        let edited =
            open.is_object && open.stated_packets != Some(self.packets - open.first_packet);
        to.end(if edited && ending == Ending::Whole { Ending::Incomplete } else { ending });
    }

    /// Returns what may be changed before its first packet.
    fn begin_section(&mut self, section: &Section, to: &mut impl PacketObserver) -> &mut Open {
        self.end_section(Ending::Whole, to);
        self.interfaces.clear();
        if let Some(chain) = &section.chain {
            let last = self.last_segment.replace(chain.id.clone());
            self.chain_is_broken |= self.packets > 0 && !chain.follows(last.as_ref());
        }
        to.begin(section);
        self.open.insert(Open {
            is_object: section.chain.is_some(),
            has_notes: false,
            wanted: 0..=u32::MAX,
            drop_scope: section.drop_scope,
            protocol: section.protocol,
            stamp_kind: StampKind::ApplicationFallback,
            inspection: if section.watches_host { Inspection::Passed } else { Inspection::NotDone },
            first_packet: self.packets,
            stated_packets: None,
        })
    }

    fn file_header(
        &mut self,
        bytes: &[u8],
        to: &mut impl PacketObserver,
    ) -> Result<Option<usize>, Fault> {
        let (order, resolution) = match Order::Little.u32(bytes, 0) {
            None => return Ok(None),
            Some(SECTION) => return self.section_header(bytes, to),
            Some(0xA1B2_C3D4) => (Order::Little, 6),
            Some(0xA1B2_3C4D) => (Order::Little, 9),
            Some(0xD4C3_B2A1) => (Order::Big, 6),
            Some(0x4D3C_B2A1) => (Order::Big, 9),
            Some(_) => return Err(Fault::NotACapture),
        };
        let Some(link_type) = order.u32(bytes, 20) else { return Ok(None) };
        self.format = Format::Classic(order);
        self.begin_section(&Section::default(), to);
        let (link, link_type) = (Link::from_type(link_type & 0xFFFF), link_type as u16);
        self.interfaces.push(Interface {
            link,
            link_type,
            role: None,
            snap_len: 0,
            resolution,
            offset_ns: 0,
        });
        Ok(Some(CLASSIC_HEADER_LEN))
    }

    #[inline]
    fn classic_record(
        &mut self,
        bytes: &[u8],
        order: Order,
        to: &mut impl PacketObserver,
    ) -> Result<Option<usize>, Fault> {
        let Some(header) = bytes.first_chunk::<CLASSIC_RECORD_LEN>() else { return Ok(None) };
        let field = |at| order.u32(header, at).unwrap_or(0);
        let end = CLASSIC_RECORD_LEN + field(8) as usize;
        if end > BLOCK_MAX {
            return Err(corrupt("a packet claims to be over 16 MiB"));
        } else if *header == [0; CLASSIC_RECORD_LEN] {
            return Err(Fault::Torn);
        }
        let Some(data) = bytes.get(CLASSIC_RECORD_LEN..end) else { return Ok(None) };
        let per_second = if self.interfaces[0].resolution == 9 { SECOND } else { 1_000_000 };
        let stamp = u64::from(field(0)) * per_second + u64::from(field(4));
        let view = PacketView { interface: 0, stamp, data, wire_len: field(12), options: &[] };
        self.packet(view, order, to)?;
        Ok(Some(end))
    }

    #[inline(always)]
    fn block(
        &mut self,
        bytes: &[u8],
        order: Order,
        to: &mut impl PacketObserver,
    ) -> Result<Option<usize>, Fault> {
        let Some(block_type) = order.u32(bytes, 0) else { return Ok(None) };
        if block_type == SECTION {
            return self.section_header(bytes, to);
        }
        let Some(block) = framed(bytes, order)? else { return Ok(None) };
        if block_type == PACKET {
            let view = PacketView::new(block, order);
            self.packet(view.ok_or_else(|| corrupt("a packet overruns its block"))?, order, to)?;
        } else {
            self.other_block(block_type, block, order, to)?;
        }
        Ok(Some(block.len()))
    }

    #[inline(always)]
    fn packet(
        &mut self,
        view: PacketView<'_>,
        order: Order,
        to: &mut impl PacketObserver,
    ) -> Result<(), Fault> {
        let (Some(interface), Some(open)) =
            (self.interfaces.get(view.interface as usize), &self.open)
        else {
            return Err(corrupt("a packet names an interface that was not declared"));
        };
        if !open.wanted.contains(&view.interface) {
            return Ok(());
        }
        let mut packet = Packet {
            recv_ns: interface.nanoseconds(view.stamp),
            stamp_kind: open.stamp_kind,
            link: interface.link,
            link_type: interface.link_type,
            protocol: open.protocol,
            frame: view.data,
            wire_len: view.wire_len,
            role: interface.role,
            drops_before: 0,
            inspection: open.inspection,
        };
        if !view.options.is_empty() {
            self.packet_options(&mut packet, view.options, order, to);
        }
        if self.chain_is_broken {
            self.chain_is_broken = false;
            to.note(&Note::Loss { ring: 0, loss: Loss::blind(self.latest_ns, packet.recv_ns) });
        }
        self.latest_ns = packet.recv_ns;
        self.packets += 1;
        to.packet(&packet);
        Ok(())
    }

    #[cold]
    fn packet_options(
        &self,
        packet: &mut Packet<'_>,
        options: &[u8],
        order: Order,
        to: &mut impl PacketObserver,
    ) {
        // A host with no kernel stamps has this comment on every packet.
        let kind = order.comments(options).find_map(|text| match text {
            crate::pcapng::FALLBACK_COMMENT => Some(StampKind::ApplicationFallback),
            _ => comment::parsed(text, "recv_ts_kind"),
        });
        packet.stamp_kind = kind.unwrap_or(packet.stamp_kind);
        packet.inspection = order.inspection(options).unwrap_or(packet.inspection);
        let drops = order.options(options).find(|(code, _)| *code == EPB_DROPCOUNT);
        packet.drops_before = drops.and_then(|(_, value)| order.u64(value, 0)).unwrap_or(0);

        // Other writers have no notes, so their drop counts are given as notes too.
        let Some(open) = self.open.as_ref().filter(|open| !open.has_notes) else { return };
        if packet.drops_before > 0 {
            let role = packet.role.filter(|_| open.drop_scope == Some(DropScope::PortRole));
            let cause = if role.is_some() { Cause::Socket } else { Cause::Ring };
            let from_ns = if self.packets > 0 { self.latest_ns } else { packet.recv_ns };
            let loss = Loss::counted(cause, packet.drops_before, from_ns, packet.recv_ns);
            to.note(&Note::Loss { ring: 0, loss: Loss { role, ..loss } });
        }
    }

    #[cold]
    fn section_header(
        &mut self,
        bytes: &[u8],
        to: &mut impl PacketObserver,
    ) -> Result<Option<usize>, Fault> {
        let order = match Order::Little.u32(bytes, 8) {
            None => return Ok(None),
            Some(BYTE_ORDER_MAGIC) => Order::Little,
            Some(magic) if magic.swap_bytes() == BYTE_ORDER_MAGIC => Order::Big,
            Some(_) => return Err(corrupt("a section header has no byte-order mark")),
        };
        let Some(block) = framed(bytes, order)? else { return Ok(None) };
        let mut comments: Vec<_> = order.comments(options_from(block, 24)).collect();
        // It keeps its first input's header, whoever recorded the other packets.
        let is_mergecap = |(code, value): (u16, &[u8])| {
            code == SHB_APPLICATION && value.to_ascii_lowercase().starts_with(b"mergecap")
        };
        let is_merged = order.options(options_from(block, 24)).any(is_mergecap)
            || comments.iter().any(|it| it.contains("File created by merging"));
        let merged_protocol =
            is_merged.then(|| comment::section(&std::mem::take(&mut comments)).0.protocol);
        let members = comment::members(&comments);
        let selected = self.selected.and_then(|it| Some((it, members.get(it as usize)?)));
        if !members.is_empty() {
            self.members = members.iter().map(|it| comment::section(it).0).collect();
            comments = selected.map(|(_, own)| own.clone()).unwrap_or_default();
        }
        let (mut section, version) = comment::section(&comments);
        section.protocol =
            section.protocol.or(merged_protocol.flatten().filter(|it| !it.is_doublezero()));
        if let Some(version) = version.filter(|version| *version > FORMAT_VERSION) {
            return Err(Fault::Newer(version));
        }
        let kind = comments.iter().find_map(|text| comment::parsed(text, "recv_ts_kind"));
        self.format = Format::Blocks(order);
        let open = self.begin_section(&section, to);
        (open.has_notes, open.stamp_kind) = (version.is_some(), kind.unwrap_or(open.stamp_kind));
        if let Some((member, _)) = selected {
            open.wanted = ROLES * member..=ROLES * member + ROLES - 1;
        }
        Ok(Some(block.len()))
    }

    #[cold]
    fn other_block(
        &mut self,
        block_type: u32,
        block: &[u8],
        order: Order,
        to: &mut impl PacketObserver,
    ) -> Result<(), Fault> {
        let short = || corrupt("a block is too short for its type");
        match block_type {
            INTERFACE if self.interfaces.len() == INTERFACES_MAX => {
                return Err(corrupt("a section declares over 4096 interfaces"));
            }
            INTERFACE => self.interfaces.push(interface(block, order).ok_or_else(short)?),
            OBSOLETE_PACKET => {
                let view = PacketView::new(block, order).ok_or_else(short)?;
                let interface = order.u16(block, 8).unwrap_or(0).into();
                self.packet(PacketView { interface, ..view }, order, to)?;
            }
            SIMPLE_PACKET => {
                let wire_len = order.u32(block, 8).ok_or_else(short)?;
                let data = options_from(block, 12);
                let snap_len = self.interfaces.first().map(|i| i.snap_len).filter(|len| *len > 0);
                let kept = data.len().min(wire_len as usize).min(snap_len.unwrap_or(usize::MAX));
                let data = &data[..kept];
                let view = PacketView { interface: 0, stamp: 0, data, wire_len, options: &[] };
                self.packet(view, order, to)?;
            }
            STATISTICS => {
                let interface = order.u32(block, 8).unwrap_or(0);
                let is_read = |open: &&mut Open| open.has_notes && open.wanted.contains(&interface);
                let Some(open) = self.open.as_mut().filter(is_read) else { return Ok(()) };
                if let Some(note) = note_in(block, order) {
                    to.note(&note);
                }
                let mut options = order.options(options_from(block, 20));
                if let Some((_, value)) = options.find(|(code, _)| *code == ISB_IFRECV) {
                    let stated = open.stated_packets.get_or_insert(0);
                    *stated = stated.saturating_add(order.u64(value, 0).unwrap_or(0));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// The block at the front of `bytes`, if all of it is there.
#[inline(always)]
fn framed(bytes: &[u8], order: Order) -> Result<Option<&[u8]>, Fault> {
    let Some(len) = order.u32(bytes, 4) else { return Ok(None) };
    if !(FRAMING_LEN..=BLOCK_MAX).contains(&(len as usize)) || len % 4 != 0 {
        // A crash leaves zeros where the data never arrived.
        return Err(if len == 0 {
            Fault::Torn
        } else {
            corrupt("a block has an impossible length")
        });
    }
    let Some(block) = bytes.get(..len as usize) else { return Ok(None) };
    match order.u32(block, block.len() - 4) {
        closing if closing == Some(len) => Ok(Some(block)),
        Some(0) => Err(Fault::Torn),
        _ => Err(corrupt("a block's two lengths disagree")),
    }
}

fn options_from(block: &[u8], at: usize) -> &[u8] {
    block.get(at..block.len() - 4).unwrap_or_default()
}

/// The note in a statistics block.
pub(crate) fn note_in(block: &[u8], order: Order) -> Option<Note> {
    let at_ns = u64::from(order.u32(block, 12)?) << 32 | u64::from(order.u32(block, 16)?);
    order.comments(options_from(block, 20)).find_map(|text| comment::note(text, at_ns))
}

fn interface(block: &[u8], order: Order) -> Option<Interface> {
    let option = |wanted| {
        order
            .options(options_from(block, 16))
            .find(|(code, _)| *code == wanted)
            .map(|(_, value)| value)
    };
    let offset = option(IF_TSOFFSET).and_then(|value| order.u64(value, 0)).unwrap_or(0);
    let link_type = order.u16(block, 8)?;
    Some(Interface {
        link: Link::from_type(link_type.into()),
        link_type,
        role: option(IF_NAME).and_then(|name| str::from_utf8(name).ok()?.parse().ok()),
        snap_len: order.u32(block, 12)? as usize,
        resolution: option(IF_TSRESOL).and_then(|value| value.first().copied()).unwrap_or(6),
        offset_ns: (offset as i64).saturating_mul(SECOND as i64),
    })
}
