//! Keeps sockets open on this host's addresses as they come, go and change. These calls can wait on the kernel's
//! network lock, so they have a thread of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{self as sys, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};
use quorum::{Address, Config, Host, NodeSpec};
use quorumd_config::OwnLink;
use tracing::{info, warn};

use super::socket::{self, Interface};
use super::{Bound, Sockets, routed};
use crate::os::threads;

/// The wait, in milliseconds, before an address that could not be bound is tried again unprompted.
const RETRY_MS: u16 = 500;
const ANY: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

/// The protocol thread's handle.
pub struct SocketBinder {
    own: Own,
    mailbox: Arc<Mailbox>,
}

struct Mailbox {
    wanted: ArcSwap<Vec<Wanted>>,
    witnesses: ArcSwap<Vec<SocketAddr>>,
    waker: EventFd,
}

/// What to bind for one link.
#[derive(PartialEq)]
struct Wanted {
    addresses: Vec<SocketAddr>,
    zone: Option<String>,
}

struct Own {
    links: Vec<OwnLink>,
    /// The addresses of the witnesses that have only one.
    witnesses: Vec<Address>,
    port: u16,
    resolved: BTreeMap<String, Vec<IpAddr>>,
}

impl SocketBinder {
    /// Binds what can be bound now. It fails only if another process has one of the addresses, or it is forbidden.
    /// Later sockets go to `deliver`, until that returns false.
    pub fn spawn(
        config: &Config,
        links: Vec<OwnLink>,
        deliver: impl Fn(Sockets) -> bool + Send + 'static,
    ) -> anyhow::Result<(Self, Sockets)> {
        let own = Own { links, witnesses: Vec::new(), port: config.port, resolved: BTreeMap::new() };
        let waker = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        let mailbox =
            Arc::new(Mailbox { wanted: ArcSwap::from_pointee(own.wanted()), witnesses: ArcSwap::default(), waker });
        let news = interface_news().context("cannot watch the network interfaces")?;
        let mut bindings = Bindings { group: config.multicast, ..Bindings::default() };
        bindings.refresh(&own.wanted());
        for (address, cause) in &bindings.failed {
            if matches!(cause, io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied) {
                bail!(
                    "cannot bind UDP {address}: {cause}\nhelp: stop the quorumd or corosync that has this port, or \
                     choose another `port` under [totem]"
                );
            }
        }
        let (sockets, inbox) = (bindings.sockets.clone(), mailbox.clone());
        threads::spawn("network", move || bindings.run(&inbox, &news, deliver))?;
        Ok((Self { own, mailbox }, sockets))
    }

    pub fn host_names(&self) -> impl Iterator<Item = String> {
        self.own.links.iter().filter_map(|link| match &link.address.host {
            Host::Name(name) => Some(name.clone()),
            Host::Ip(_) => None,
        })
    }

    pub fn priorities(&self) -> Vec<u8> {
        self.own.links.iter().map(|link| link.priority).collect()
    }

    pub fn set_links(&mut self, links: Vec<OwnLink>) {
        self.own.links = links;
        self.post();
    }

    pub fn set_witnesses<'a>(&mut self, nodes: impl Iterator<Item = &'a NodeSpec>) {
        let lone = nodes.filter(|node| node.witness && node.addresses.len() == 1);
        self.own.witnesses = lone.flat_map(|node| node.addresses.clone()).collect();
        self.post();
    }

    pub fn resolved(&mut self, name: String, addresses: Vec<IpAddr>) {
        self.own.resolved.insert(name, addresses);
        self.post();
    }

    fn post(&self) {
        let (wanted, witnesses) = (self.own.wanted(), self.own.witnesses());
        if wanted != **self.mailbox.wanted.load() || witnesses != **self.mailbox.witnesses.load() {
            self.mailbox.witnesses.store(Arc::new(witnesses));
            self.mailbox.wanted.store(Arc::new(wanted));
            let _ = self.mailbox.waker.write(1);
        }
    }
}

impl Own {
    fn witnesses(&self) -> Vec<SocketAddr> {
        let at = |address: &Address| {
            let ips = match &address.host {
                Host::Ip(ip) => vec![*ip],
                Host::Name(name) => self.resolved.get(name).cloned().unwrap_or_default(),
            };
            let port = address.port.unwrap_or(self.port);
            ips.into_iter().map(move |ip| SocketAddr::new(ip, port))
        };
        self.witnesses.iter().flat_map(at).collect()
    }

    fn wanted(&self) -> Vec<Wanted> {
        let port = |address: &Address| address.port.unwrap_or(self.port);
        let ips = |address: &Address| match &address.host {
            Host::Ip(ip) => Some(vec![*ip]),
            Host::Name(name) => self.resolved.get(name).cloned(),
        };
        // A name that gives only 127.0.1.1 here may be right on the other hosts, so its port is opened on every
        // address. No other link can then bind that port for itself.
        let addresses = self.links.iter().map(|link| &link.address);
        let vague = addresses.filter(|address| ips(address).is_some_and(|ips| ips.is_empty()));
        let open_ports: BTreeSet<u16> = vague.map(port).collect();
        let of_link = |OwnLink { address, zone, .. }: &OwnLink| {
            let ips = if open_ports.contains(&port(address)) { ANY.to_vec() } else { ips(address).unwrap_or_default() };
            let addresses = ips.into_iter().map(|ip| SocketAddr::new(ip, port(address))).collect();
            Wanted { addresses, zone: zone.clone() }
        };
        self.links.iter().map(of_link).collect()
    }
}

#[derive(Default)]
struct Bindings {
    group: Option<SocketAddr>,
    sockets: Sockets,
    witnesses: Arc<Vec<SocketAddr>>,
    /// Where the group's socket has joined.
    joined: Vec<Interface>,
    /// One of those may have been replaced by another of the same number.
    rejoin: bool,
    failed: BTreeMap<SocketAddr, io::ErrorKind>,
}

impl Bindings {
    fn run(mut self, mailbox: &Mailbox, news: &OwnedFd, deliver: impl Fn(Sockets) -> bool) {
        loop {
            let mut sources = [mailbox.waker.as_fd(), news.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let idle = if self.witnesses.is_empty() { PollTimeout::NONE } else { routed::RECHECK_MS.into() };
            let _ = poll(&mut sources, if self.failed.is_empty() { idle } else { RETRY_MS.into() });
            let _ = mailbox.waker.read();
            self.witnesses = mailbox.witnesses.load_full();
            self.rejoin |= any_was_removed(news, &self.joined);
            if self.refresh(&mailbox.wanted.load()) && !deliver(self.sockets.clone()) {
                return;
            }
        }
    }

    /// Returns whether the sockets changed.
    fn refresh(&mut self, wanted: &[Wanted]) -> bool {
        let old = self.sockets.clone();
        let reported = std::mem::take(&mut self.failed);
        self.sockets.links.clear();
        for (link, wanted) in wanted.iter().enumerate() {
            let mut bound = self.bind_link(link, wanted, &old, &reported);
            if bound.is_empty() {
                // The old address serves until the new one arrives, unless it is what keeps the new one busy.
                let in_the_way = |kept: &Bound| {
                    let failed_on_port = |(address, cause): (&SocketAddr, _)| {
                        address.port() == kept.address.port() && cause == &io::ErrorKind::AddrInUse
                    };
                    self.failed.iter().any(failed_on_port)
                };
                bound.extend(old.links.get(link).into_iter().flatten().filter(|kept| !in_the_way(kept)).cloned());
            }
            self.sockets.links.push(bound);
        }
        if let Some(group) = self.group
            && let Err(cause) = self.join(group)
        {
            self.fail(group, None, &cause, &reported);
        }
        self.sockets.routed = routed::open(&self.witnesses, &self.sockets, &old);
        let routes = |sockets: &Sockets| Vec::from_iter(sockets.routed.iter().map(|(to, from)| (*to, from.address)));
        identities(&old) != identities(&self.sockets) || routes(&old) != routes(&self.sockets)
    }

    /// Of a name's several addresses, it is enough that this host has one.
    fn bind_link(
        &mut self,
        link: usize,
        wanted: &Wanted,
        old: &Sockets,
        reported: &BTreeMap<SocketAddr, io::ErrorKind>,
    ) -> Vec<Arc<Bound>> {
        let (mut bound, mut errors) = (Vec::new(), Vec::new());
        for address in wanted.addresses.iter().map(|&address| socket::scoped(address, wanted.zone.as_deref())) {
            match old.links.iter().chain(&self.sockets.links).flatten().find(|open| open.address == address) {
                Some(open) => bound.push(open.clone()),
                None => match socket::unicast(address, self.group.is_some()) {
                    Ok(socket) => {
                        info!("link {link} uses UDP {address}");
                        bound.push(Arc::new(Bound { socket, address }));
                    }
                    Err(cause) => errors.push((address, cause)),
                },
            }
        }
        for (address, cause) in errors {
            if bound.is_empty() || cause.kind() == io::ErrorKind::AddrInUse {
                self.fail(address, wanted.zone.as_deref(), &cause, reported);
            }
        }
        bound
    }

    fn join(&mut self, group: SocketAddr) -> io::Result<()> {
        let mut interfaces = BTreeSet::new();
        for own in self.sockets.links.iter().flatten().filter(|own| own.address.is_ipv4() == group.is_ipv4()) {
            if let Some(interface) = Interface::of(own.address) {
                socket::aim(&own.socket, own.address.ip(), interface)?;
                interfaces.insert(interface);
            }
        }
        let interfaces = Vec::from_iter(interfaces);
        if std::mem::take(&mut self.rejoin) || interfaces != self.joined {
            if let Some(old) = self.sockets.group.take() {
                self.joined.drain(..).for_each(|interface| socket::leave(&old.socket, group.ip(), interface));
            }
            let socket = (!interfaces.is_empty()).then(|| socket::member(group, &interfaces)).transpose()?;
            self.sockets.group = socket.map(|socket| Arc::new(Bound { socket, address: group }));
            self.joined = interfaces;
        }
        Ok(())
    }

    fn fail(
        &mut self,
        address: SocketAddr,
        zone: Option<&str>,
        cause: &io::Error,
        reported: &BTreeMap<SocketAddr, io::ErrorKind>,
    ) {
        self.failed.insert(address, cause.kind());
        match cause.kind() {
            kind if reported.get(&address) == Some(&kind) => {}
            io::ErrorKind::AddrNotAvailable => match zone {
                Some(zone) => warn!("no interface named {zone} has the address {} yet", address.ip()),
                None => warn!("no interface has the address {} yet", address.ip()),
            },
            _ => warn!("cannot use UDP {address}: {cause}"),
        }
    }
}

fn identities(sockets: &Sockets) -> (Vec<Vec<*const Bound>>, Option<*const Bound>) {
    let links = sockets.links.iter().map(|link| link.iter().map(Arc::as_ptr).collect());
    (links.collect(), sockets.group.as_ref().map(Arc::as_ptr))
}

/// A socket that becomes readable when an interface or an address comes or goes.
fn interface_news() -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let socket = sys::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    sys::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
    Ok(socket)
}

/// Reads all the news. Nothing else in it matters, as the addresses are looked at afresh.
fn any_was_removed(news: &OwnedFd, interfaces: &[Interface]) -> bool {
    const KIND: usize = offset_of!(libc::nlmsghdr, nlmsg_type);
    const INDEX: usize = size_of::<libc::nlmsghdr>() + offset_of!(libc::ifinfomsg, ifi_index);
    let (mut start, mut removed) = ([0; INDEX + 4], false);
    loop {
        removed |= match sys::recv(news.as_raw_fd(), &mut start, MsgFlags::empty()) {
            Ok(_) => {
                start[KIND..].starts_with(&libc::RTM_DELLINK.to_ne_bytes())
                    && interfaces.iter().any(|interface| start[INDEX..] == interface.index.to_ne_bytes())
            }
            // Some news was lost.
            Err(Errno::ENOBUFS) => true,
            Err(_) => return removed,
        };
    }
}
