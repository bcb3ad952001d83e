//! One node's traffic in one ring: its own stream up, the log down, and on the representative the step between.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::log::Log;
use super::outbound::Way;
use super::pace::Limits;
use super::record::Hello;
use super::recovery::Past;
use super::rope::Rope;
use super::sequencer::Sequencer;
use super::star::{Link, Source, Star};
use super::wire::{Era, Packet, Train};
use crate::{BootTime, Incarnation, Member, NodeId, Ring};

/// The least that a node may have sent without yet seeing it in the log.
const LEAST_BACKLOG: u64 = 256 << 10;

pub struct Epoch {
    me: NodeId,
    pub ring: Arc<Ring>,
    pub star: Star,
    /// This node's stream, from where the log stops having it.
    pub own: Rope,
    pub log: Log,
    /// Every member has the log up to here.
    stable: u64,
    sequencer: Option<Sequencer>,
}

impl Epoch {
    /// Takes over from `earlier` links what they know of their paths.
    pub fn new(now: BootTime, me: NodeId, ring: Arc<Ring>, timeout: Duration, earlier: Vec<Link>) -> Self {
        let serving = |id| ring.member(id).copied().filter(|member| !member.witness);
        // A witness takes no part in the others' order: it is alone in its own.
        let hub = serving(me).and(serving(ring.id.representative));
        let peers: Vec<NodeId> = match hub {
            Some(hub) if hub.id == me => ring.ids().filter(|&id| id != me && serving(id).is_some()).collect(),
            hub => hub.iter().map(|hub| hub.id).collect(),
        };
        let hub = hub.unwrap_or(Member { id: me, incarnation: Incarnation(0), witness: true });
        let mut ways: BTreeMap<NodeId, Way> = earlier.into_iter().map(|link| (link.node, link.outbound.way)).collect();
        let links = peers.into_iter().map(|node| Link::new(node, ways.remove(&node).unwrap_or_default())).collect();
        let limits = Limits { timeout, members: ring.members.len().max(1) as u64 };
        Self {
            me,
            star: Star::new(Era::new(ring.id.seq, &hub), limits, links),
            ring,
            own: Rope::default(),
            log: Log::default(),
            stable: 0,
            sequencer: (hub.id == me).then(|| Sequencer::new(now)),
        }
    }

    pub fn greet(&mut self, hello: Hello) {
        let mut bytes = Vec::new();
        hello.write(&mut bytes);
        self.own.push(bytes.into());
    }

    pub fn into_past(self) -> Past {
        Past { ring: self.ring, era: self.star.era, log: self.log, own: self.own }
    }

    pub fn handle_packet(&mut self, now: BootTime, from: NodeId, packet: &[u8]) {
        if let Some((era, packet)) = Packet::read(packet)
            && era == self.star.era
            && let Some(stable) = self.star.handle(now, from, packet)
            && self.sequencer.is_none()
        {
            self.stable = self.stable.max(stable);
        }
    }

    /// How many of its own bytes this node may have on their way into the log.
    pub fn backlog_limit(&self) -> u64 {
        self.star.links.first().map_or(0, |link| 2 * link.outbound.way.pace.window()).max(LEAST_BACKLOG)
    }

    /// Moves what a member has received into its log.
    pub fn gather(&mut self) {
        if let (None, [link]) = (&self.sequencer, &mut self.star.links[..]) {
            self.log.rope.pull(link.inbound.arrived(), u64::MAX);
        }
    }

    /// Lets the representative extend the log; false if it did not.
    pub fn admit(&mut self, now: BootTime) -> bool {
        let Some(sequencer) = &mut self.sequencer else { return false };
        sequencer.admit(now, &mut self.star, (self.me, &mut self.own), &mut self.log)
    }

    /// Drops what nobody can need again.
    pub fn tidy(&mut self, now: BootTime) {
        if self.sequencer.is_some() {
            self.stable = self.star.links.iter().map(|link| link.outbound.acked()).fold(self.log.rope.end(), u64::min);
        } else if let [link] = &mut self.star.links[..] {
            link.outbound.confirm(now, self.log.read_of(self.me));
            self.own.trim(self.log.read_of(self.me).min(link.outbound.acked()));
        }
        self.log.forget_before(self.stable);
    }

    pub fn poll_transmit(&mut self, now: BootTime, train: &mut Train) -> bool {
        let source = match self.sequencer {
            Some(_) => Source { rope: &self.log.rope, end: self.log.rope.end(), stable: self.stable },
            None => {
                let end = self.own.start() + self.own.len().min(self.backlog_limit());
                Source { rope: &self.own, end, stable: self.own.start() }
            }
        };
        self.star.poll_transmit(now, &source, train)
    }

    /// Adds the members that have held the ring up for a whole timeout, and gives them another.
    pub fn find_stuck(&mut self, now: BootTime, stuck: &mut Vec<NodeId>) {
        let Some(sequencer) = &mut self.sequencer else { return };
        let overdue = |since: BootTime| now >= since + self.star.limits.timeout;
        for link in &mut self.star.links {
            if sequencer.idle_since(link).is_some_and(overdue) {
                link.outbound.excuse(now);
                stuck.push(link.node);
            }
        }
        if sequencer.waiting_since().is_some_and(overdue) {
            sequencer.excuse(now);
        }
    }

    /// Starts every member's time anew.
    pub fn excuse_all(&mut self, now: BootTime) {
        self.sequencer.iter_mut().for_each(|sequencer| sequencer.excuse(now));
        self.star.links.iter_mut().for_each(|link| link.outbound.excuse(now));
    }

    pub fn deadline(&self, now: BootTime) -> BootTime {
        // While a hello is missing, wake as often as polls would, so as to notice a stall of this node's own.
        let waiting = self.sequencer.as_ref().and_then(Sequencer::waiting_since);
        self.star.deadline(now).min(waiting.map_or(BootTime::NEVER, |_| now + self.star.limits.timeout / 16))
    }
}
