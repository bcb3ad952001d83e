//! Sockets for witnesses that this host reaches by another interface than link 0's. Link 0 is often a private cable,
//! to whose addresses a witness could not answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use tracing::info;

use super::socket::{self, Interface};
use super::{Bound, Sockets};

/// How often, in milliseconds, the routes are looked up again. Following them all would be costly on a router.
pub const RECHECK_MS: u16 = 2000;

/// For each such witness, the socket to send from. It reuses those of `links` and `old`.
pub fn open(witnesses: &[SocketAddr], links: &Sockets, old: &Sockets) -> Vec<(SocketAddr, Arc<Bound>)> {
    let mut routed: Vec<(SocketAddr, Arc<Bound>)> = Vec::new();
    let usual = links.links.first().map_or(&[][..], Vec::as_slice);
    for &witness in witnesses {
        let Some(source) = source_for(witness) else { continue };
        let serves = |own: SocketAddr| {
            let shares_interface = || Interface::of(own) == Interface::of(SocketAddr::new(source, 0));
            own.is_ipv4() == source.is_ipv4() && (own.ip() == source || own.ip().is_unspecified() || shares_interface())
        };
        if usual.iter().any(|own| serves(own.address)) {
            continue;
        }
        let mut open = links.links.iter().flatten().chain(routed.iter().chain(&old.routed).map(|(_, bound)| bound));
        let bound = open.find(|bound| bound.address.ip() == source).cloned().or_else(|| bind(source));
        routed.extend(bound.map(|bound| (witness, bound)));
    }
    routed
}

/// The address that the routing table gives, unless the witness is on this host. It sends nothing.
fn source_for(witness: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if witness.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(witness).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|source| !source.is_loopback() && *source != witness.ip())
}

/// On a port of the kernel's choice, since the cluster's port must stay free for a link that is added later.
fn bind(source: IpAddr) -> Option<Arc<Bound>> {
    let socket = socket::unicast(SocketAddr::new(source, 0), false).ok()?;
    let address = socket.local_addr().ok()?;
    info!("the route to a witness uses UDP {address}");
    Some(Arc::new(Bound { socket, address }))
}
