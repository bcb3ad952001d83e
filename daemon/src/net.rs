//! UDP: the sockets of this host's links, and moving datagrams through them in batches.

mod batch;
mod binder;
mod dns;
mod routed;
mod socket;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

pub use batch::Inbox;
pub use binder::SocketBinder;
pub use dns::Resolver;
use nix::libc;
use totem::Transmit;

/// The kernel's limits on one segmented send.
const MAX_SEGMENTS: usize = 64;
const MAX_SEND: usize = 65_000;

struct Bound {
    socket: UdpSocket,
    address: SocketAddr,
}

/// The sockets that are open just now. A link whose address this host lacks has none.
#[derive(Clone, Default)]
pub struct Sockets {
    links: Vec<Vec<Arc<Bound>>>,
    group: Option<Arc<Bound>>,
    /// For each witness that link 0 does not lead to.
    routed: Vec<(SocketAddr, Arc<Bound>)>,
}

impl Sockets {
    /// Each comes once, though links may share one.
    pub fn receivers(&self) -> impl Iterator<Item = &UdpSocket> {
        let all = || self.links.iter().flatten().chain(&self.group).chain(self.routed.iter().map(|(_, bound)| bound));
        let is_first = move |(nth, bound): &(usize, &Arc<Bound>)| !all().take(*nth).any(|it| Arc::ptr_eq(it, bound));
        all().enumerate().filter(is_first).map(|(_, bound)| &bound.socket)
    }

    pub fn own_addresses(&self) -> Vec<Option<std::net::IpAddr>> {
        self.links.iter().map(|link| link.first().map(|bound| bound.address.ip())).collect()
    }

    /// Whether a packet is this daemon's own multicast, come back.
    pub fn is_own(&self, from: SocketAddr) -> bool {
        self.group.is_some()
            && self.links.iter().flatten().any(|own| own.address.port() == from.port() && own.address.ip() == from.ip())
    }

    /// What cannot be sent is lost, as it might be on the wire; the protocol notices, and reports the path.
    pub fn send(&self, transmit: &Transmit) {
        let whole = transmit.bytes.len().max(1);
        let segment = transmit.segment_size.unwrap_or(whole).clamp(1, whole);
        let per_send = segment * (MAX_SEND / segment).clamp(1, MAX_SEGMENTS);
        let routed = |to: &SocketAddr| self.routed.iter().find(|(witness, _)| witness == to).map(|(_, it)| &it.socket);
        let go_together =
            |a: &SocketAddr, b: &SocketAddr| a.is_ipv4() == b.is_ipv4() && routed(a).or(routed(b)).is_none();
        for to in transmit.to.chunk_by(go_together) {
            if let Some(socket) = routed(&to[0]).or_else(|| self.sender(transmit.link, to[0].is_ipv4())) {
                transmit.bytes.chunks(per_send).for_each(|bytes| send_to_all(socket, to, bytes, segment));
            }
        }
    }

    fn sender(&self, link: u8, ipv4: bool) -> Option<&UdpSocket> {
        let own = self.links.get(usize::from(link));
        if own.is_some_and(Vec::is_empty) {
            return None;
        }
        // Another link is used only where hosts differ in the number or the families of their addresses.
        let mut candidates = own.into_iter().chain(&self.links).flatten();
        candidates.find(|bound| bound.address.is_ipv4() == ipv4).map(|bound| &bound.socket)
    }
}

fn send_to_all(socket: &UdpSocket, mut to: &[SocketAddr], bytes: &[u8], segment: usize) {
    let segmented = (bytes.len() > segment).then_some(segment as u16);
    while let Some(first) = to.get(..1) {
        let done = batch::send(socket, to, bytes, segmented).unwrap_or_else(|error| {
            if segmented.is_some() && refuses_segments(&error) {
                bytes.chunks(segment).for_each(|datagram| _ = batch::send(socket, first, datagram, None));
            }
            1
        });
        to = &to[done.max(1)..];
    }
}

/// Some routes, such as those through IPsec, take datagrams only one by one.
fn refuses_segments(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE))
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, poll};
    use std::os::fd::AsFd;

    use super::*;

    fn on_loopback() -> (Sockets, SocketAddr) {
        let socket = socket::unicast("127.0.0.1:0".parse().unwrap(), false).unwrap();
        let address = socket.local_addr().unwrap();
        (Sockets { links: vec![vec![Arc::new(Bound { socket, address })]], ..Sockets::default() }, address)
    }

    fn receive(sockets: &Sockets, count: usize) -> Vec<(SocketAddr, Vec<u8>)> {
        let (socket, mut inbox, mut all) = (sockets.receivers().next().unwrap(), Inbox::default(), Vec::new());
        while all.len() < count {
            assert_eq!(poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], 10_000u16), Ok(1));
            inbox.receive(socket);
            all.extend(inbox.datagrams().map(|(from, bytes)| (from, bytes.to_vec())));
        }
        all
    }

    #[test]
    fn every_receiver_gets_every_segment_though_one_address_is_bad() {
        let [(sender, from), (first, a), (second, b)] = [(); 3].map(|()| on_loopback());
        let bytes: Vec<u8> = (0..70_500u32).map(|index| (index / 7) as u8).collect();
        let expected: Vec<_> = bytes.chunks(1000).map(|datagram| (from, datagram.to_vec())).collect();
        let to = vec![a, "127.0.0.1:0".parse().unwrap(), "[::1]:0".parse().unwrap(), b];
        sender.send(&Transmit { link: 0, to, bytes, segment_size: Some(1000) });
        assert_eq!(receive(&first, expected.len()), expected);
        assert_eq!(receive(&second, expected.len()), expected);
    }

    #[test]
    fn a_socket_that_two_links_share_is_one_receiver() {
        let (mut sockets, _) = on_loopback();
        sockets.links.push(sockets.links[0].clone());
        assert_eq!(sockets.receivers().count(), 1);
    }

    #[test]
    fn a_link_without_its_address_sends_nothing() {
        let (mut sockets, _) = on_loopback();
        sockets.links.push(Vec::new());
        assert!(sockets.sender(1, true).is_none());
        assert!(sockets.sender(2, true).is_some());
    }
}
