//! One node's streams in one ring: a member's to its representative, or the representative's to every member.

use std::ops::Range;
use std::time::Duration;

use super::inbound::Inbound;
use super::outbound::{Outbound, Way};
use super::pace::Limits;
use super::rope::Rope;
use super::wire::{Data, Era, Packet, Train};
use crate::{BootTime, NodeId};

pub struct Link {
    pub node: NodeId,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// The size of a probe that is yet to be answered.
    probed: Option<usize>,
}

impl Link {
    pub fn new(node: NodeId, way: Way) -> Self {
        Self { node, inbound: Inbound::default(), outbound: Outbound::new(way), probed: None }
    }

    /// How many bytes the next train may carry.
    pub fn quota(&self, now: BootTime) -> u64 {
        self.outbound.quota(now, self.outbound.way.size.get())
    }
}

/// The one stream that goes out on all links.
pub struct Source<'a> {
    pub rope: &'a Rope,
    /// Nothing from here on may be sent yet.
    pub end: u64,
    pub stable: u64,
}

/// Send times, made distinct.
#[derive(Default)]
struct Stamps(BootTime);

impl Stamps {
    fn next(&mut self, now: BootTime) -> BootTime {
        self.0 = now.max(self.0 + Duration::from_nanos(1));
        self.0
    }
}

pub struct Star {
    pub era: Era,
    pub limits: Limits,
    /// Sorted by node.
    pub links: Vec<Link>,
    /// Where the search for something to send goes on.
    cursor: usize,
    stamps: Stamps,
}

impl Star {
    pub fn new(era: Era, limits: Limits, links: Vec<Link>) -> Self {
        Self { era, limits, links, cursor: 0, stamps: Stamps::default() }
    }

    pub fn position(&self, node: NodeId) -> Option<usize> {
        self.links.binary_search_by_key(&node, |link| link.node).ok()
    }

    /// Returns how far the sender knows its stream to have reached everyone.
    pub fn handle(&mut self, now: BootTime, from: NodeId, packet: Packet<'_>) -> Option<u64> {
        let link = self.position(from).map(|position| &mut self.links[position])?;
        match packet {
            Packet::Data(head, bytes) => {
                link.inbound.handle(now, head, bytes);
                return Some(head.stable);
            }
            Packet::Ack(ack) => link.outbound.handle_ack(now, &ack, self.limits),
            Packet::Probe(size) => link.probed = Some(size),
            Packet::Probed(size) => link.outbound.way.size.passed(size),
        }
        None
    }

    /// The next train goes to this link first.
    pub fn prefer(&mut self, position: usize) {
        self.cursor = position;
    }

    pub fn poll_transmit(&mut self, now: BootTime, source: &Source<'_>, train: &mut Train) -> bool {
        train.to.clear();
        for _ in 0..self.links.len() {
            if self.data(now, source, train) || self.control(now, source, train) {
                return true;
            }
            self.cursor = (self.cursor + 1) % self.links.len();
        }
        false
    }

    fn control(&mut self, now: BootTime, source: &Source<'_>, train: &mut Train) -> bool {
        let link = &mut self.links[self.cursor];
        let (node, patience) = (link.node, link.outbound.way.pace.patience());
        if let Some(ack) = link.inbound.poll_ack(now) {
            train.ack(self.era, &ack);
        } else if let Some(size) = link.probed.take() {
            train.probed(self.era, size);
        } else if let Some(size) = link.outbound.way.size.take_probe(now, patience) {
            train.probe(self.era, size);
        } else if link.outbound.take_poll(now, self.limits.timeout) {
            let (offset, size) = (link.outbound.sent(), link.outbound.way.size.get());
            let head = Data { urgent: true, stamp: self.stamps.next(now), offset, stable: source.stable };
            train.data(self.era, head, source.rope, offset, size);
        } else {
            return false;
        }
        train.to.push(node);
        true
    }

    /// A repair goes to the one link. New bytes go, in one train, to every link that has come equally far.
    fn data(&mut self, now: BootTime, source: &Source<'_>, train: &mut Train) -> bool {
        let first = &self.links[self.cursor];
        let lost = first.outbound.lost();
        let Range { start, end } = lost.clone().unwrap_or(first.outbound.sent()..source.end);
        if start >= end || first.quota(now) == 0 {
            return false;
        }
        let (before, after) = self.links.split_at_mut(self.cursor);
        let in_step =
            |link: &&mut Link| link.outbound.sent() == start && link.outbound.lost().is_none() && link.quota(now) > 0;
        let mut links: Vec<&mut Link> = match lost {
            Some(_) => after.iter_mut().take(1).collect(),
            None => after.iter_mut().chain(before).filter(in_step).collect(),
        };
        let Some(size) = links.iter().map(|link| link.outbound.way.size.get()).min() else { return false };
        let end = links.iter().map(|link| start + link.outbound.quota(now, size)).fold(end, u64::min);
        let stamp = self.stamps.next(now);
        let mut urgent = false;
        for link in &mut links {
            urgent |= link.outbound.depart(stamp, start..end, size, self.limits);
            train.to.push(link.node);
        }
        train.data(self.era, Data { urgent, stamp, offset: start, stable: source.stable }, source.rope, end, size);
        true
    }

    pub fn deadline(&self, now: BootTime) -> BootTime {
        let of = |link: &Link| link.inbound.deadline().min(link.outbound.deadline(now, self.limits.timeout));
        self.links.iter().map(of).min().unwrap_or(BootTime::NEVER)
    }
}
