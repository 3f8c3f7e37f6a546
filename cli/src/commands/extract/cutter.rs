//! Picks one recording's packets and notes, and gives each packet an Ethernet header.

use std::ops::Range;

use dz_query::Problems;
use dz_query::declared_around;
use dz_query::interleave::{Batch, Outlet};
use dz_storage::{Decoder, Packet, PacketObserver, Recording, Window};
use dz_wire::packet::{BLANK_ETHERNET, HEADERS_LEN, Inspection, Ipv4, Link, Udp};
use dz_wire::{Datagram, Flaw, Flow, Loss, Note};

use super::selection::{Matcher, Selection};
use crate::commands::inputs::Inputs;

/// What is asked of every recording.
pub struct Request<'a> {
    pub inputs: &'a Inputs,
    pub window: Window,
    pub selection: &'a Selection,
    pub merging: bool,
}

pub enum Item {
    /// With where its frame is in the batch.
    Packet(Packet<'static>, Range<usize>),
    Note(Box<Note>),
}

#[inline]
pub fn packet_at(batch: &Batch<Item>, at: usize) -> Option<Packet<'_>> {
    let Item::Packet(packet, frame) = &batch.items[at].1 else { return None };
    Some(Packet { frame: &batch.bytes[frame.clone()], ..*packet })
}

pub struct Cutter<'a, 'b> {
    outlet: &'a mut Outlet<'b, Item>,
    decoder: Decoder,
    picker: Picker<'a>,
    /// Nothing depends on a whole and sound datagram, so packets stay as they arrived.
    keeps_packets: bool,
    /// Packets in the window that are no feed's.
    strangers: u64,
}

struct Picker<'a> {
    window: Window,
    selection: &'a Selection,
    matcher: Option<Matcher>,
    /// Frames are to be plain UDP, and notes are not wanted.
    merging: bool,
    /// Of the latest packet that was read.
    now_ns: u64,
    open: Vec<OpenLoss>,
}

struct OpenLoss {
    note: Note,
    is_written: bool,
}

impl<'a, 'b> Cutter<'a, 'b> {
    /// Returns how many packets were no feed's.
    pub fn read(
        request: &Request<'a>,
        recording: &Recording,
        problems: &Problems,
        outlet: &'a mut Outlet<'b, Item>,
    ) -> anyhow::Result<u64> {
        let Request { inputs, window, selection, merging } = *request;
        let matcher = selection.matcher()?;
        let mut cutter = Self {
            outlet,
            decoder: inputs.decoder(recording),
            picker: Picker { window, selection, matcher, merging, now_ns: 0, open: Vec::new() },
            keeps_packets: !merging && recording.only.is_none() && selection.words().count() == 0,
            strangers: 0,
        };
        let is_read = |at: usize| recording.inputs[at].overlaps(window);
        let (earlier, later): (Vec<_>, Vec<_>) = (declared_around(recording, window, is_read))
            .into_iter()
            .partition(|loss| loss.from_ns < window.from_ns);
        earlier.into_iter().for_each(|loss| cutter.loss(loss));
        let files = recording.inputs.iter().filter(|it| it.overlaps(window));
        inputs.read_these(recording, files, problems, |_, opened| {
            opened.unrecorded.into_iter().for_each(|loss| cutter.loss(loss));
            while opened.file.poll_packets(&mut cutter)? == Flow::More {
                cutter.outlet.pass()?;
            }
            Ok(())
        })?;
        later.into_iter().for_each(|loss| cutter.loss(loss));
        problems.left_out(recording, cutter.decoder);
        Ok(cutter.strangers)
    }

    fn loss(&mut self, loss: Loss) {
        self.note(&Note::Loss { ring: 0, loss });
    }
}

impl PacketObserver for Cutter<'_, '_> {
    #[inline(always)]
    fn packet(&mut self, packet: &Packet<'_>) {
        let (batch, picker) = (&mut self.outlet.batch, &mut self.picker);
        picker.now_ns = packet.recv_ns;
        let is_inside = picker.window.contains(packet.recv_ns);
        let ip = packet.link.and_then(|link| link.ipv4(packet.frame));
        let is_fragment = ip.is_some_and(|ip| ip.is_fragment());
        // A later fragment has no port, so only its group says that it may be a feed's.
        let is_grouped = packet.role.is_some() || ip.is_some_and(|ip| ip.dst().is_multicast());
        let as_arrived = self.keeps_packets && (is_grouped || !is_fragment);
        let (mut role, mut is_a_feeds) = (packet.role, is_fragment && is_grouped);
        let copies = self.decoder.copies();
        let flaw = self.decoder.decode(packet, |datagram| {
            (role, is_a_feeds) = (Some(datagram.role), true);
            if is_inside && !as_arrived && picker.selection.takes(datagram) {
                let is_it = |it: Udp<'_>| {
                    (it.src, it.dst, it.wire_len) == (datagram.src, datagram.dst, datagram.wire_len)
                };
                let is_plain = ip.and_then(Ipv4::udp).is_some_and(is_it);
                let is_alone =
                    is_plain || ip.and_then(|ip| ip.tunnelled()?.udp()).is_some_and(is_it);
                match is_fragment || !is_alone || (picker.merging && !is_plain) {
                    true => picker.keep_rebuilt(batch, packet, datagram),
                    false => picker.keep(
                        batch,
                        &Packet { role, protocol: Some(datagram.protocol), ..*packet },
                    ),
                }
            }
        });
        is_a_feeds |= flaw.is_some();
        if is_inside && as_arrived && is_a_feeds {
            let is_corrupt = flaw == Some(Flaw::Corrupt) && !is_fragment;
            let inspection = if is_corrupt { Inspection::BadChecksum } else { packet.inspection };
            picker.keep(batch, &Packet { role, inspection, ..*packet });
        } else if let Some(flaw) = flaw.filter(|it| *it != Flaw::Unfit) {
            picker.note(batch, &Note::Unreadable { flaw, at_ns: packet.recv_ns });
        }
        let is_known =
            is_a_feeds || packet.role.is_some() || is_fragment || self.decoder.copies() > copies;
        self.strangers += u64::from(is_inside && !is_known);
    }

    fn note(&mut self, note: &Note) {
        self.picker.note(&mut self.outlet.batch, note);
    }
}

impl Picker<'_> {
    #[inline(always)]
    fn keep(&mut self, batch: &mut Batch<Item>, packet: &Packet<'_>) {
        let Packet { link, frame, wire_len, .. } = *packet;
        if link == Some(Link::Ethernet) {
            return self.push(batch, packet, (&[], frame), wire_len);
        }
        let Some(ip) = link.and_then(|link| link.ipv4(frame)) else { return };
        // Whatever the link put first, the IP packet is the longest tail that parses as this one.
        let is_it =
            |tail: &&[u8]| Ipv4::new(tail).is_some_and(|it| it.fragment_key() == ip.fragment_key());
        let Some(tail) = (0..frame.len()).map(|at| &frame[at..]).find(is_it) else { return };
        let wire_len = (BLANK_ETHERNET.len() + tail.len().max(ip.total_len())) as u32;
        self.push(batch, packet, (&BLANK_ETHERNET, tail), wire_len);
    }

    #[cold]
    fn keep_rebuilt(&mut self, batch: &mut Batch<Item>, last: &Packet<'_>, whole: &Datagram<'_>) {
        let Datagram { src, dst, ttl, payload, wire_len, role, protocol, .. } = *whole;
        let headers = Udp { src, dst, ttl, payload, wire_len }.sendable_headers();
        let packet = Packet {
            role: Some(role),
            protocol: Some(protocol),
            inspection: Inspection::Passed,
            ..*last
        };
        self.push(batch, &packet, (&headers, payload), wire_len + HEADERS_LEN as u32);
    }

    #[inline(always)]
    fn push(
        &mut self,
        batch: &mut Batch<Item>,
        packet: &Packet<'_>,
        (head, body): (&[u8], &[u8]),
        wire_len: u32,
    ) {
        let start = if head.is_empty() { batch.bytes.len() } else { batch.store(head).start };
        let frame = start..batch.store(body).end;
        if self.matcher.as_ref().is_some_and(|matches| !matches(&batch.bytes[frame.clone()])) {
            return batch.bytes.truncate(frame.start);
        }
        if !self.open.is_empty() {
            self.write_open(batch);
        }
        let packet = Packet { link: Some(Link::Ethernet), frame: &[], wire_len, ..*packet };
        batch.items.push((packet.recv_ns, Item::Packet(packet, frame)));
    }

    /// An opening waits for a packet that is kept, since its loss may end before the window.
    fn write_open(&mut self, batch: &mut Batch<Item>) {
        for OpenLoss { note, is_written } in &mut self.open {
            if !std::mem::replace(is_written, true) {
                batch.items.push((self.now_ns, Item::Note((*note).into())));
            }
        }
    }

    fn note(&mut self, batch: &mut Batch<Item>, note: &Note) {
        let opened = self.open.iter().position(|it| it.note.key() == note.key());
        let is_kept = match note {
            _ if self.merging => false,
            Note::Opens { .. } => {
                let loss = OpenLoss { note: *note, is_written: false };
                return self.open.extend(opened.is_none().then_some(loss));
            }
            // An excerpt proves no absence, so it has no use for these.
            Note::Watched { .. } => false,
            Note::Doubt { at_ns } | Note::Unreadable { at_ns, .. } => self.window.contains(*at_ns),
            Note::Loss { loss, .. } => {
                let was_written = opened.is_some_and(|at| self.open.swap_remove(at).is_written);
                was_written || self.window.touches((loss.from_ns, loss.to_ns))
            }
        };
        if is_kept {
            batch.items.push((self.now_ns, Item::Note((*note).into())));
        }
    }
}
