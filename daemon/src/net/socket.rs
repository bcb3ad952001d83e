//! Opening and tuning UDP sockets.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, InterfaceIndexOrAddress, SockRef, Socket, Type};

use super::batch;

/// Holds what arrives at full speed while the protocol thread waits for a processor.
const BUFFER: usize = 8 << 20;

/// The interface that has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interface {
    /// 0 leaves the choice to the routing table.
    pub index: u32,
    loopback: bool,
}

impl Interface {
    pub fn of(address: SocketAddr) -> Option<Self> {
        match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => Self::find(address.ip(), Some(&v6.scope_id().to_string())),
            _ => Self::find(address.ip(), None),
        }
    }

    /// A zone is an interface's name or its number.
    fn find(ip: IpAddr, zone: Option<&str>) -> Option<Self> {
        if ip.is_unspecified() {
            return Some(Self { index: 0, loopback: false });
        }
        let mut entries = nix::ifaddrs::getifaddrs().ok()?.filter(|entry| {
            let address = entry.address.as_ref().and_then(batch::plain_address);
            // The loopback interface answers to all of 127/8, though it lists one address.
            address.is_some_and(|listed| listed.ip() == ip || (listed.ip().is_loopback() && ip.is_loopback()))
        });
        entries.find_map(|entry| {
            // An IPv4 address may carry a label, such as eth0:1, in place of its interface's name.
            let name = entry.interface_name.split(':').next()?;
            let (index, loopback) = (if_nametoindex(name).ok()?, entry.flags.contains(InterfaceFlags::IFF_LOOPBACK));
            zone.is_none_or(|zone| zone == name || zone.parse() == Ok(index)).then_some(Self { index, loopback })
        })
    }
}

/// Gives a link-local address the number of the interface that has it now, if any does.
pub fn scoped(mut address: SocketAddr, zone: Option<&str>) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address
        && v6.ip().is_unicast_link_local()
    {
        v6.set_scope_id(Interface::find((*v6.ip()).into(), zone).map_or(0, |interface| interface.index));
    }
    address
}

/// Fails with `AddrNotAvailable` while this host lacks the address. Once bound, the socket outlives its absence.
pub fn unicast(address: SocketAddr, beside_group: bool) -> io::Result<UdpSocket> {
    let socket = open(address)?;
    batch::forbid_fragments(&socket, address.is_ipv4())?;
    // The wildcard overlaps the group's address. Any other address is ours alone, which shuts out a second daemon.
    socket.set_reuse_address(beside_group && address.ip().is_unspecified())?;
    if matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0) {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Makes a unicast socket send its multicast through this interface.
pub fn aim(socket: &UdpSocket, own: IpAddr, interface: Interface) -> io::Result<()> {
    let socket = SockRef::from(socket);
    // Only on loopback are the other daemons on this host; elsewhere a copy would be wasted work.
    match own {
        IpAddr::V4(own) => socket.set_multicast_if_v4(&own).and(socket.set_multicast_loop_v4(interface.loopback)),
        IpAddr::V6(_) => {
            socket.set_multicast_if_v6(interface.index).and(socket.set_multicast_loop_v6(interface.loopback))
        }
    }
}

/// A socket that receives the group's packets from these interfaces, of which there is at least one.
pub fn member(mut group: SocketAddr, interfaces: &[Interface]) -> io::Result<UdpSocket> {
    let socket = open(group)?;
    socket.set_reuse_address(true)?;
    if let SocketAddr::V6(v6) = &mut group {
        // The kernel needs this for a link-local group, and ignores it for any other.
        v6.set_scope_id(interfaces[0].index);
    }
    socket.bind(&group.into())?;
    for interface in interfaces {
        match group.ip() {
            IpAddr::V4(ip) => socket.join_multicast_v4_n(&ip, &InterfaceIndexOrAddress::Index(interface.index))?,
            IpAddr::V6(ip) => socket.join_multicast_v6(&ip, interface.index)?,
        }
    }
    Ok(socket.into())
}

/// Closing does this too, but later. By then an interface of the same number may be new, and the membership that
/// the kernel takes from it would be the next socket's.
pub fn leave(socket: &UdpSocket, group: IpAddr, interface: Interface) {
    let socket = SockRef::from(socket);
    let _ = match group {
        IpAddr::V4(ip) => socket.leave_multicast_v4_n(&ip, &InterfaceIndexOrAddress::Index(interface.index)),
        IpAddr::V6(ip) => socket.leave_multicast_v6(&ip, interface.index),
    };
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    if address.is_ipv4() {
        socket.set_multicast_all_v4(false)?;
    } else {
        socket.set_only_v6(true)?;
        socket.set_multicast_all_v6(false)?;
    }
    // Without CAP_NET_ADMIN, the sizes are capped by net.core.rmem_max and wmem_max.
    setsockopt(&socket, sockopt::RcvBufForce, &BUFFER).or_else(|_| socket.set_recv_buffer_size(BUFFER))?;
    setsockopt(&socket, sockopt::SndBufForce, &BUFFER).or_else(|_| socket.set_send_buffer_size(BUFFER))?;
    // It only saves work; a kernel without it hands over each datagram alone.
    let _ = setsockopt(&socket, sockopt::UdpGroSegment, &true);
    Ok(socket)
}
