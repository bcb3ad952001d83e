//! The switch between the hosts, and its faults.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use totem::NodeId;

use super::agenda::Agenda;
use crate::setup::Layout;
use crate::{PerNode, Time, nanos};

/// A set of links, a bit each.
pub type Links = u8;
pub const EVERY_LINK: Links = Links::MAX;

/// How a healthy network behaves.
#[derive(Clone, Debug)]
pub struct Wire {
    pub latency: Duration,
    /// Added at random to each packet, which reorders them.
    pub jitter: Duration,
    /// Thousandths of the packets arrive again, up to `echo_delay` later.
    pub echoes: u32,
    pub echo_delay: Duration,
    /// The largest IP packet.
    pub mtu: usize,
    /// Senders hear their own multicast.
    pub loopback: bool,
}

impl Default for Wire {
    fn default() -> Self {
        let (latency, jitter) = (Duration::from_micros(50), Duration::from_micros(100));
        Self { latency, jitter, echoes: 0, echo_delay: Duration::ZERO, mtu: 1500, loopback: true }
    }
}

/// What befalls packets to and from one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Noise {
    /// In thousandths.
    pub lost: u32,
    /// Thousandths of the packets are up to `delay` late.
    pub late: u32,
    pub delay: Duration,
    /// Every packet takes this much longer.
    pub distance: Duration,
}

#[derive(Clone, Debug)]
pub enum NetworkFault {
    /// Drops what goes from the first hosts to the second.
    CutOneWay(Vec<NodeId>, Vec<NodeId>, Links),
    Split(Vec<Vec<NodeId>>),
    /// As `Split`, lifting earlier cuts at the same instant.
    Resplit(Vec<Vec<NodeId>>),
    Noise(Vec<NodeId>, Noise),
    Unplug(Vec<NodeId>, u8),
    InterfaceDown(Vec<NodeId>, u8),
    InterfaceUp(Vec<NodeId>, u8),
    Mtu(usize),
    DropMulticast,
    /// Names do not resolve.
    BreakNames,
    Renumber,
    /// Lifts all but `InterfaceDown` and `Renumber`.
    Heal,
}

#[derive(Clone, Default)]
struct Port {
    unplugged: Links,
    down: Links,
    noise: Noise,
}

pub struct Network {
    pub layout: Layout,
    pub wire: Wire,
    cuts: PerNode<PerNode<Links>>,
    ports: PerNode<Port>,
    mtu: usize,
    pub multicast_dropped: bool,
    /// When the last of the packets sent so far arrives, echoes aside.
    pub drained_at: Cell<Time>,
    pub names_broken: bool,
}

impl Network {
    pub fn new(layout: Layout, wire: Wire) -> Self {
        let hosts = layout.hosts;
        let cuts = PerNode::new(hosts, |_| PerNode::new(hosts, |_| 0));
        let ports = PerNode::new(hosts, |_| Port::default());
        Self {
            layout,
            mtu: wire.mtu,
            wire,
            cuts,
            ports,
            multicast_dropped: false,
            drained_at: Cell::new(0),
            names_broken: false,
        }
    }

    pub fn apply(&mut self, fault: &NetworkFault) {
        match fault {
            NetworkFault::CutOneWay(from, to, links) => self.cut(from, to, *links),
            NetworkFault::Split(sides) => self.split(sides),
            NetworkFault::Resplit(sides) => {
                self.lift_cuts();
                self.split(sides);
            }
            NetworkFault::Noise(ids, noise) => ids.iter().for_each(|&id| self.ports[id].noise = *noise),
            NetworkFault::Unplug(ids, link) => ids.iter().for_each(|&id| self.ports[id].unplugged |= 1 << link),
            NetworkFault::InterfaceDown(ids, link) => ids.iter().for_each(|&id| self.ports[id].down |= 1 << link),
            NetworkFault::InterfaceUp(ids, link) => ids.iter().for_each(|&id| self.ports[id].down &= !(1 << link)),
            NetworkFault::Mtu(size) => self.mtu = self.mtu.min(*size),
            NetworkFault::DropMulticast => self.multicast_dropped = true,
            NetworkFault::BreakNames => self.names_broken = true,
            NetworkFault::Renumber => {
                self.layout.subnet += self.layout.links;
                self.ports.iter_mut().for_each(|port| port.down = 0);
            }
            NetworkFault::Heal => {
                self.lift_cuts();
                self.ports.iter_mut().for_each(|port| *port = Port { down: port.down, ..Port::default() });
                (self.mtu, self.multicast_dropped, self.names_broken) = (self.wire.mtu, false, false);
            }
        }
    }

    fn cut(&mut self, from: &[NodeId], to: &[NodeId], links: Links) {
        for &a in from {
            to.iter().filter(|&&b| b != a).for_each(|&b| self.cuts[a][b] |= links);
        }
    }

    fn split(&mut self, sides: &[Vec<NodeId>]) {
        for (index, side) in sides.iter().enumerate() {
            for other in &sides[..index] {
                self.cut(side, other, EVERY_LINK);
                self.cut(other, side, EVERY_LINK);
            }
        }
    }

    fn lift_cuts(&mut self) {
        self.cuts.iter_mut().flat_map(PerNode::iter_mut).for_each(|links| *links = 0);
    }

    /// The links on which packets can pass from one host to another.
    fn open(&self, from: NodeId, to: NodeId) -> Links {
        let (a, b) = (&self.ports[from], &self.ports[to]);
        let wired = EVERY_LINK >> (Links::BITS - u32::from(self.layout.links));
        wired & !(self.cuts[from][to] | a.unplugged | a.down | b.unplugged | b.down)
    }

    /// Whether some link carries every packet between the two, both ways and on time.
    pub fn is_clean(&self, a: NodeId, b: NodeId) -> bool {
        a == b || (self.open(a, b) & self.open(b, a) != 0 && !self.is_noisy(a) && !self.is_noisy(b))
    }

    /// Whether no question between the two is ever answered.
    pub fn is_severed(&self, a: NodeId, b: NodeId) -> bool {
        self.open(a, b) == 0 || self.open(b, a) == 0
    }

    /// Whether nothing passes either way.
    pub fn is_silent(&self, a: NodeId, b: NodeId) -> bool {
        self.open(a, b) == 0 && self.open(b, a) == 0
    }

    /// The hosts whose interface on this link is down.
    pub fn down_on(&self, link: u8) -> Vec<NodeId> {
        self.ports.ids().filter(|&id| self.ports[id].down & 1 << link != 0).collect()
    }

    pub fn is_noisy(&self, id: NodeId) -> bool {
        self.ports[id].noise != Noise::default()
    }

    /// The longest round trip on a clean path.
    pub fn round_trip(&self) -> Time {
        2 * nanos(self.wire.latency + self.wire.jitter)
    }

    pub(super) fn send(&self, datagram: Datagram<'_>, now: Time, rng: &mut Rng, agenda: &mut Agenda) {
        let Datagram { from, link, to, bytes } = datagram;
        let headers = if self.layout.ipv6 { 48 } else { 28 };
        if bytes.len() + headers > self.mtu || link >= self.layout.links || self.ports[from].down & 1 << link != 0 {
            return;
        }
        let source = self.layout.address(from, link);
        let mut carry = |to: NodeId, link: u8| {
            let Some(delay) = self.delay(from, to, link, rng) else { return };
            agenda.post(now + delay, source, to, bytes);
            self.drained_at.set(self.drained_at.get().max(now + delay));
            if self.wire.echoes > 0 && rng.u32(..1000) < self.wire.echoes {
                agenda.post(now + delay + rng.u64(..=nanos(self.wire.echo_delay)), source, to, bytes);
            }
        };
        if !to.ip().is_multicast() {
            if let Some((to, link)) = self.layout.owner(to) {
                carry(to, link);
            }
        } else if !self.multicast_dropped {
            self.ports.ids().filter(|&to| to != from || self.wire.loopback).for_each(|to| carry(to, link));
        }
    }

    /// How long a packet takes; `None` if it is lost.
    fn delay(&self, from: NodeId, to: NodeId, link: u8, rng: &mut Rng) -> Option<Time> {
        let (a, b) = (&self.ports[from].noise, &self.ports[to].noise);
        let (lost, late) = (a.lost.max(b.lost), a.late.max(b.late));
        if self.open(from, to) & 1 << link == 0 || (lost > 0 && rng.u32(..1000) < lost) {
            return None;
        }
        let lateness = if late > 0 && rng.u32(..1000) < late { a.delay.max(b.delay) } else { Duration::ZERO };
        Some(nanos(self.wire.latency + a.distance.max(b.distance)) + rng.u64(..=nanos(self.wire.jitter + lateness)))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Datagram<'a> {
    pub from: NodeId,
    pub link: u8,
    pub to: SocketAddr,
    pub bytes: &'a [u8],
}
