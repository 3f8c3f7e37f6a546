//! Classic BPF programs: which packets a ring takes, and which ring of a group takes them.

use std::net::Ipv4Addr;

use dz_storage::pcapng::SNAP_LEN;
use libc::{
    BPF_A, BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_LDX,
    BPF_MSH, BPF_RET, BPF_W, sock_filter,
};

const IPV4: u32 = 0x0800;

/// Builds a program back to front, so that every jump's target already exists.
#[derive(Default)]
struct Program(Vec<sock_filter>);

/// An instruction, counted from the end.
type Label = usize;

impl Program {
    fn op(&mut self, code: u32, k: u32) -> Label {
        self.0.push(sock_filter { code: code as u16, jt: 0, jf: 0, k });
        self.0.len()
    }

    fn branch(&mut self, test: u32, k: u32, yes: Label, no: Label) -> Label {
        let [jt, jf] = [yes, no].map(|target| (self.0.len() - target) as u8);
        self.0.push(sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt, jf, k });
        self.0.len()
    }

    /// Loads a field, and goes to `yes` if it is any of `values`.
    fn if_any(&mut self, load: (u32, u32), values: &[u32], yes: Label, no: Label) -> Label {
        values.iter().fold(no, |no, &value| self.branch(BPF_JEQ, value, yes, no));
        self.op(BPF_LD | load.0, load.1)
    }

    fn finish(mut self) -> Vec<sock_filter> {
        self.0.reverse();
        self.0
    }
}

fn ancillary(field: i32) -> (u32, u32) {
    (BPF_W | BPF_ABS, (libc::SKF_AD_OFF + field) as u32)
}

pub(super) fn reject_all() -> Vec<sock_filter> {
    let mut program = Program::default();
    program.op(BPF_RET | BPF_K, 0);
    program.finish()
}

/// Takes incoming UDP for `group` on `ports`, and every later fragment for `group`, since those
/// have no port.
pub(super) fn feed(group: Ipv4Addr, ports: &[u16], ethernet: bool) -> Vec<sock_filter> {
    let ports: Vec<u32> = ports.iter().map(|&port| port.into()).collect();
    let mut p = Program::default();
    let (reject, accept) = (p.op(BPF_RET | BPF_K, 0), p.op(BPF_RET | BPF_K, SNAP_LEN));
    let ip_at = |p: &mut Program, at: u32| {
        p.if_any((BPF_H | BPF_IND, at + 2), &ports, accept, reject);
        let port = p.op(BPF_LDX | BPF_B | BPF_MSH, at);
        p.branch(BPF_JSET, 0x1FFF, accept, port);
        let fragment = p.op(BPF_LD | BPF_H | BPF_ABS, at + 6);
        let udp = p.if_any((BPF_B | BPF_ABS, at + 9), &[17], fragment, reject);
        p.if_any((BPF_W | BPF_ABS, at + 16), &[group.to_bits()], udp, reject)
    };
    let incoming = if ethernet {
        // The kernel has lifted out the outer VLAN tag; an inner one is still in the frame.
        let behind_tag = ip_at(&mut p, 18);
        let tagged = p.if_any((BPF_H | BPF_ABS, 16), &[IPV4], behind_tag, reject);
        let not_ip = p.if_any((BPF_H | BPF_ABS, 12), &[0x8100, 0x88A8], tagged, reject);
        let plain = ip_at(&mut p, 14);
        p.if_any((BPF_H | BPF_ABS, 12), &[IPV4], plain, not_ip)
    } else {
        let plain = ip_at(&mut p, 0);
        p.if_any(ancillary(libc::SKF_AD_PROTOCOL), &[IPV4], plain, reject)
    };
    // Loopback shows each packet going out and coming in.
    p.if_any(ancillary(libc::SKF_AD_PKTTYPE), &[libc::PACKET_OUTGOING.into()], reject, incoming);
    p.finish()
}

/// Sends a packet to the ring of the CPU that received it. `PACKET_FANOUT_CPU` would take the
/// CPU's number modulo the rings, which puts CPUs 2 and 4 on the same one of two.
pub(super) fn by_cpu(cpus: &[usize]) -> Vec<sock_filter> {
    let mut p = Program::default();
    let mut otherwise = p.op(BPF_RET | BPF_A, 0);
    for (ring, &cpu) in cpus.iter().enumerate() {
        let chosen = p.op(BPF_RET | BPF_K, ring as u32);
        otherwise = p.branch(BPF_JEQ, cpu as u32, chosen, otherwise);
    }
    let (load, field) = ancillary(libc::SKF_AD_CPU);
    p.op(BPF_LD | load, field);
    p.finish()
}
