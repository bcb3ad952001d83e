//! libcfg.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use nix::libc::{AF_INET, AF_INET6, sa_family_t, sockaddr_in, sockaddr_in6};
use quorumd_ipc::corosync::{self, Ask, LinkFacts, MAX_REASON, Map, Notice, Topic, Urgency, Value};

use crate::abi::{Handle, Out, Room, Text, given, malloc_copy, put};
use crate::code::{Code, Result};
use crate::daemon::Daemon;
use crate::feed::{Feed, Running};
use crate::handle::{Instances, Service};

const NODE_STATUS_V1: u32 = 1;

pub type OnShutdown = extern "C" fn(Handle, u32);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Address {
    length: i32,
    sockaddr: [u8; size_of::<sockaddr_in6>()],
}

impl Address {
    /// A link without an address has the family zero.
    fn new(ip: Option<IpAddr>) -> Self {
        let (family, offset, octets) = match ip {
            Some(IpAddr::V4(ip)) => (AF_INET, 4, ip.octets().to_vec()),
            Some(IpAddr::V6(ip)) => (AF_INET6, 8, ip.octets().to_vec()),
            None => (0, 0, Vec::new()),
        };
        let mut sockaddr = [0; _];
        sockaddr[..size_of::<sa_family_t>()].copy_from_slice(&(family as sa_family_t).to_ne_bytes());
        sockaddr[offset..][..octets.len()].copy_from_slice(&octets);
        let length = if ip.is_some_and(|ip| ip.is_ipv4()) { size_of::<sockaddr_in>() } else { sockaddr.len() };
        Self { length: length as i32, sockaddr }
    }
}

#[repr(C)]
pub struct LinkStatus {
    enabled: bool,
    connected: bool,
    dynamically_connected: bool,
    mtu: u32,
    from: [u8; 256],
    to: [u8; 256],
}

impl LinkStatus {
    /// For any transport but knet, corosync gives one address: the peer's, in the first field.
    fn new(link: Option<&LinkFacts>, knet: bool) -> Self {
        let text = |ip: Option<IpAddr>| {
            let (mut field, text) = ([0; 256], ip_text(ip));
            field[..text.len()].copy_from_slice(text.as_bytes());
            field
        };
        Self {
            enabled: link.is_some(),
            connected: link.is_some_and(|link| link.up),
            dynamically_connected: false,
            mtu: link.map_or(0, |link| link.packet_size),
            from: text(link.and_then(|link| if knet { link.from } else { link.to })),
            to: text(link.and_then(|link| link.to).filter(|_| knet)),
        }
    }
}

#[repr(C)]
pub struct NodeStatus {
    version: u32,
    node: u32,
    reachable: bool,
    /// `remote`, `external` and the three `onwire` versions, which are knet's.
    unused: [u8; 5],
    links: [LinkStatus; 8],
}

fn ip_text(ip: Option<IpAddr>) -> String {
    ip.map(|ip| ip.to_string()).unwrap_or_default()
}

fn malloc_texts(texts: impl Iterator<Item = String>) -> Result<*mut *mut u8> {
    malloc_copy(&texts.map(|text| malloc_copy(&Value::text(text).bytes)).collect::<Result<Vec<_>>>()?)
}

struct Cfg {
    daemon: Daemon,
    on_shutdown: Option<OnShutdown>,
    feed: Feed<Urgency, u64>,
}

static ALL: Instances<Cfg> = Instances::new();

impl Cfg {
    fn running(&self) -> Result<Running<'_, Urgency, u64>> {
        self.feed.listen(&self.daemon, |notice, mailbox| {
            if let Notice::Shutdown(urgency) = notice {
                mailbox.push(urgency);
            }
        })
    }

    fn subscribe(&self, topic: Option<Topic>) -> Result {
        self.daemon.ask::<u64>(Ask::Subscribe { listener: *self.running()?.kept, topic }).map(drop)
    }
}

impl Service for Cfg {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.running()?.fd())
    }

    fn deliver(&self, handle: Handle) -> Result<bool> {
        let urgency = self.running()?.take()?;
        if let Some((notify, urgency)) = self.on_shutdown.zip(urgency) {
            notify(handle, urgency as u32);
        }
        Ok(urgency.is_some())
    }

    fn close(&self) {
        self.feed.close();
    }
}

export!(
    fn corosync_cfg_initialize(handle: Out<Handle>, callbacks: Option<&Option<OnShutdown>>) -> Result {
        let on_shutdown = callbacks.copied().flatten();
        ALL.initialize(handle, 0, || {
            Ok(Cfg { daemon: Daemon::greet(corosync::Service::Cfg)?, on_shutdown, feed: Feed::new() })
        })
    }

    fn corosync_cfg_finalize(handle: Handle) -> Result {
        ALL.finalize(handle)
    }

    fn corosync_cfg_fd_get(handle: Handle, fd: Out<i32>) -> Result {
        ALL.fd_get(handle, fd)
    }

    fn corosync_cfg_dispatch(handle: Handle, how: u32) -> Result {
        ALL.dispatch(handle, how)
    }

    fn corosync_cfg_local_get(handle: Handle, node: Out<u32>) -> Result {
        put(node, ALL.get(handle)?.daemon.ask(Ask::Hello)?)
    }

    fn corosync_cfg_get_node_addrs(
        handle: Handle,
        node: u32,
        most: usize,
        count: Out<i32>,
        room: Room<Address>,
    ) -> Result {
        let (_, facts) = ALL.get(handle)?.daemon.node(node)?;
        let addresses: Vec<_> = facts.links.iter().take(most).map(|link| Address::new(link.to)).collect();
        room.fill(most, &addresses)?;
        put(count, addresses.len() as i32)
    }

    fn corosync_cfg_node_status_get(handle: Handle, node: u32, version: u32, status: Out<NodeStatus>) -> Result {
        let daemon = &ALL.get(handle)?.daemon;
        if version != NODE_STATUS_V1 {
            return Err(Code::InvalidParam);
        }
        let (node, facts) = daemon.node(node)?;
        let transport: Option<Value> = daemon.ask(Ask::Get { map: Map::Main, key: "totem.transport".into() })?;
        let knet = transport.is_none_or(|transport| transport == Value::text("knet"));
        let numbered = |number| facts.links.iter().find(|link| usize::from(link.number) == number);
        let links = std::array::from_fn(|number| LinkStatus::new(numbered(number), knet));
        put(
            status,
            NodeStatus { version, node, reachable: facts.links.iter().any(|link| link.up), unused: [0; _], links },
        )
    }

    /// Each link's status has a character for each node: `n` for the local one, `3` if it answers, and else `1`.
    fn corosync_cfg_ring_status_get(
        handle: Handle,
        names: Out<*mut *mut u8>,
        statuses: Out<*mut *mut u8>,
        count: Out<u32>,
    ) -> Result {
        let daemon = &ALL.get(handle)?.daemon;
        let (names, statuses, count) = (given(names)?, given(statuses)?, given(count)?);
        let (me, own) = daemon.node(0)?;
        let nodes: Vec<_> =
            daemon.ask::<Vec<u32>>(Ask::Seen)?.into_iter().filter_map(|id| daemon.node(id).ok()).collect();
        let status = |own: &LinkFacts| {
            let marks = nodes.iter().map(|(id, facts)| match facts.links.iter().find(|it| it.number == own.number) {
                _ if *id == me => 'n',
                Some(LinkFacts { up: true, .. }) => '3',
                _ => '1',
            });
            marks.collect()
        };
        names.write(malloc_texts(own.links.iter().map(|link| format!("{} {}", link.number, ip_text(link.from))))?);
        statuses.write(malloc_texts(own.links.iter().map(status))?);
        put(Some(count), own.links.len() as u32)
    }

    fn corosync_cfg_kill_node(handle: Handle, id: u32, reason: Text) -> Result {
        let this = ALL.get(handle)?;
        if given(reason.bytes())?.len() > MAX_REASON {
            return Err(Code::NameTooLong);
        }
        this.daemon.ask::<bool>(Ask::Kill { id, reason: given(reason.lossy())? })?.then_some(()).ok_or(Code::NotExist)
    }

    fn corosync_cfg_trackstart(handle: Handle, _flags: u8) -> Result {
        ALL.get(handle)?.subscribe(Some(Topic::Shutdown))
    }

    fn corosync_cfg_trackstop(handle: Handle) -> Result {
        ALL.get(handle)?.subscribe(None)
    }

    fn corosync_cfg_try_shutdown(handle: Handle, flags: u32) -> Result {
        let this = ALL.get(handle)?;
        let urgency = *given([Urgency::Request, Urgency::Regardless, Urgency::Immediate].get(flags as usize))?;
        let stops: bool = this.daemon.ask(Ask::Shutdown { urgency, listener: this.feed.kept().copied() })?;
        stops.then_some(()).ok_or(Code::Busy)
    }

    fn corosync_cfg_replyto_shutdown(handle: Handle, agrees: u32) -> Result {
        let this = ALL.get(handle)?;
        this.daemon.ask(Ask::Vote { listener: *this.running()?.kept, agrees: agrees != 0 })
    }

    fn corosync_cfg_reload_config(handle: Handle) -> Result {
        ALL.get(handle)?.daemon.ask(Ask::Reload)
    }

    /// The daemon logs to the journal or to standard error, so it holds no file that logrotate could have moved.
    fn corosync_cfg_reopen_log_files(handle: Handle) -> Result {
        ALL.get(handle)?.daemon.ping()
    }
);
