//! What a host knows of itself.

use std::net::{IpAddr, ToSocketAddrs};

use nix::sys::socket::SockaddrStorage;

/// An address of one of the host's interfaces.
#[derive(Clone, Debug)]
pub struct Interface {
    pub ip: IpAddr,
    pub prefix: u8,
    /// The interface's name and its number, either of which a zone may give.
    pub zones: [String; 2],
}

pub trait Machine: Sync {
    fn interfaces(&self) -> nix::Result<Vec<Interface>>;
    fn host_name(&self) -> String;
    /// Empty if the name does not resolve.
    fn resolve(&self, name: &str) -> Vec<IpAddr>;
}

pub struct ThisHost;

impl Machine for ThisHost {
    fn interfaces(&self) -> nix::Result<Vec<Interface>> {
        let interfaces = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
            let prefix = left_aligned(ip_of(&interface.netmask?)?).leading_ones() as u8;
            let address = interface.address?;
            let number = address.as_sockaddr_in6().map_or(0, |v6| v6.scope_id());
            Some(Interface { ip: ip_of(&address)?, prefix, zones: [interface.interface_name, number.to_string()] })
        });
        Ok(interfaces.collect())
    }

    fn host_name(&self) -> String {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn resolve(&self, name: &str) -> Vec<IpAddr> {
        (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
    }
}

fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn left_aligned(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

pub fn same_network(a: IpAddr, b: IpAddr, prefix: u8) -> bool {
    a.is_ipv4() == b.is_ipv4() && (left_aligned(a) ^ left_aligned(b)).leading_zeros() >= prefix.into()
}
