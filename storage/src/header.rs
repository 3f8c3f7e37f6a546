//! Everything that an object states before its first packet.

use std::env::consts::{ARCH, OS};
use std::net::Ipv4Addr;

use dz_wire::{Chain, DropScope, Identity, LinkHeaders, PortRole, Protocol, synth};
use serde::{Deserialize, Serialize};

use crate::FORMAT_VERSION;
use crate::comment::Line;
use crate::pcapng::*;

pub(crate) const APPLICATION: &str = concat!("dz-recorder/", env!("CARGO_PKG_VERSION"));

/// How much of each packet's headers was really seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Framing {
    /// All of it, from an Ethernet device.
    Ethernet,
    /// All but the Ethernet header, from a device that has none.
    BareIp,
    /// Only addresses, ports and TTL, from a socket.
    Socket,
}

impl Framing {
    pub fn link_headers(self) -> LinkHeaders {
        match self {
            Self::Ethernet => LinkHeaders::Captured,
            Self::BareIp | Self::Socket => LinkHeaders::Synthesised,
        }
    }

    pub fn drop_scope(self) -> DropScope {
        match self {
            Self::Ethernet | Self::BareIp => DropScope::CaptureHandle,
            Self::Socket => DropScope::PortRole,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoleJoined {
    pub role: PortRole,
    pub group: Ipv4Addr,
    pub port: u16,
    /// As the configuration wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// The local address joined on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Ipv4Addr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectHeader {
    pub identity: Identity,
    pub feed: String,
    #[serde(default, skip_serializing_if = "Protocol::is_doublezero")]
    pub protocol: Protocol,
    pub framing: Framing,
    /// In the order of [`PortRole::ALL`].
    pub roles_joined: Vec<RoleJoined>,
    /// See [`dz_wire::Section::watches_host`].
    #[serde(default)]
    pub watches_host: bool,
}

impl ObjectHeader {
    /// For the synthetic publisher's feed, as recorded at `site`.
    pub fn synthetic(site: &str) -> Self {
        let identity = Identity {
            site: site.into(),
            recorder: "synth".into(),
            env: "synthetic".into(),
            build_version: env!("CARGO_PKG_VERSION").into(),
            build_commit: "unknown".into(),
            config_hash: "none".into(),
        };
        let joined = |(role, port)| RoleJoined {
            role,
            group: synth::GROUP,
            port,
            interface: None,
            source: None,
        };
        let roles_joined = PortRole::ALL.into_iter().zip(synth::PORTS).map(joined).collect();
        let (feed, framing) = ("synthetic".into(), Framing::Socket);
        Self {
            identity,
            feed,
            protocol: Protocol::DOUBLEZERO,
            framing,
            roles_joined,
            watches_host: false,
        }
    }

    /// Appends the section header and the three interfaces. Without a `chain`, the file does
    /// not claim to be a whole object.
    pub(crate) fn push_to(&self, out: &mut Vec<u8>, chain: Option<&Chain>) {
        let Identity { site, recorder, .. } = &self.identity;
        let hardware = format!("{site}/{recorder}").replace(char::is_control, "?");
        let os = format!("{OS}/{ARCH}");
        let (identity, place) = (self.identity_comment(), self.place_comment(chain));
        let options = [
            (SHB_HARDWARE, hardware.as_bytes()),
            (SHB_OS, os.as_bytes()),
            (SHB_APPLICATION, APPLICATION.as_bytes()),
            (OPT_COMMENT, identity.as_bytes()),
            (OPT_COMMENT, place.as_bytes()),
        ];
        push_section(out, &options);

        for role in PortRole::ALL {
            let joined = self.roles_joined.iter().find(|joined| joined.role == role);
            let mut line = Line::default().with("port_role", role).with("joined", joined.is_some());
            if let Some(RoleJoined { group, port, interface, source, .. }) = joined {
                line = line.with("group", group).with("port", port);
                line = line.with_some("interface", interface.as_ref()).with_some("source", *source);
            }
            push_interface(out, role, &line.0);
        }
    }

    fn identity_comment(&self) -> String {
        let line = Line::naming(&self.identity)
            .with("link_headers", self.framing.link_headers())
            .with("recv_ts_kind", "kernel-software")
            .with("capture_drop_scope", self.framing.drop_scope());
        line.0
            + match self.framing {
                Framing::Ethernet => "",
                Framing::BareIp => "; synthesised_fields=mac",
                Framing::Socket => {
                    "; synthesised_fields=mac,ip_id,ip_checksum,udp_checksum; \
                     ttl_zero_means_unobserved"
                }
            }
    }

    fn place_comment(&self, chain: Option<&Chain>) -> String {
        let mut line =
            Line::default().with("format_version", FORMAT_VERSION).with("feed", &self.feed);
        line = line.with_protocol(Some(self.protocol).filter(|it| !it.is_doublezero()));
        if let Some(Chain { id, predecessor, recovered }) = chain {
            line = line.with("run_id", &id.run_id).with("segment_seq", id.segment_seq);
            if let Some(id) = predecessor {
                line = line.with("predecessor_run_id", &id.run_id);
                line = line.with("predecessor_segment_seq", id.segment_seq);
            }
            line = line.with("recovered", recovered).with("watches_host", self.watches_host);
        }
        line.0
    }
}
