//! Ordered delivery and process groups.
//!
//! Each member sends a byte stream to the representative, which weaves them into one log and sends that to all. Both
//! are addressed by byte, so packing, chunking, repair and a change of packet size are all one mechanism, and a batch
//! of messages travels as shared slices that nothing here looks into.

mod groups;
mod log;
mod record;
mod recovery;
mod sequencer;
mod traffic;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use groups::Groups;
pub use groups::{Delivery, GroupEvent, Process};
use log::Entry;
pub use record::{ClientId, Reason};
use record::{GroupMember, Hello, Note, Record};
use recovery::{PastRing, Recovery};
use traffic::RingTraffic;

use crate::stream::{DatagramBatch, MAX_UNREAD};
use crate::timing::Timing;
use crate::{BootTime, NodeId, Ring};

/// The most of the log that may be missing on any member.
const LOG_LIMIT: u64 = MAX_UNREAD / 2;
/// How many joins and the like may wait out a ring change before new clients must.
const MAX_WAITING: usize = 4096;

/// What a local client does. It joins first, and leaves last.
#[derive(Clone, Debug)]
pub enum Action {
    Join {
        group: Bytes,
        pid: u32,
    },
    /// Whole messages, delivered as one.
    Send(Bytes),
    /// Whether it is so far behind with reading that its group's senders should wait.
    Full(bool),
    Leave(Reason),
}

enum Phase {
    AwaitingPlan,
    Recovering(Box<Recovery>),
    Entered,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// Something has come in, or gone out, since the log was last read.
    Due,
    /// All is ordered and read. Unless that leaves something to send, only the timer remains to be set.
    Finishing,
    Done,
}

/// After any input, and at `deadline`: empty `poll_transmit` and call `advance`, in turn, until that gives false. Then
/// take the deliveries.
pub struct Order {
    me: NodeId,
    traffic: RingTraffic,
    phase: Phase,
    /// The last ring entered, while a later one is being recovered, if this node had any part in a group there.
    past: Option<PastRing>,
    /// A ring after `past` that others may have entered.
    ready: Option<(PastRing, Box<Recovery>)>,
    groups: Groups,
    /// This node's clients, as they will be once all of its stream is delivered.
    clients: BTreeMap<ClientId, GroupMember>,
    /// Whether it has had any client in the last ring entered.
    involved: bool,
    /// Actions that wait for a ring to be entered.
    waiting: Vec<(ClientId, Action)>,
    stuck: Vec<NodeId>,
    work: Work,
    wake: BootTime,
}

impl Order {
    pub fn new(now: BootTime, me: NodeId, ring: Arc<Ring>, timeout: Duration) -> Self {
        let mut traffic = RingTraffic::new(now, me, ring.clone(), Timing { timeout }, Vec::new());
        traffic.greet(Hello::default());
        Self {
            me,
            traffic,
            phase: Phase::AwaitingPlan,
            past: None,
            ready: None,
            groups: Groups::new(me, ring),
            clients: BTreeMap::new(),
            involved: false,
            waiting: Vec::new(),
            stuck: Vec::new(),
            work: Work::Due,
            wake: BootTime::NEVER,
        }
    }

    pub fn node(&self) -> NodeId {
        self.me
    }

    /// A witness's clients would see none but each other.
    pub fn is_witness(&self) -> bool {
        self.traffic.ring.member(self.me).is_some_and(|me| me.witness)
    }

    /// Whether all that the last ring change brought has been delivered.
    pub fn is_entered(&self) -> bool {
        matches!(self.phase, Phase::Entered)
    }

    pub fn timeout(&self) -> Duration {
        self.traffic.streams.limits.timing.timeout
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.traffic.streams.limits.timing = Timing { timeout };
    }

    pub fn install(&mut self, now: BootTime, ring: Arc<Ring>) {
        // All that was acknowledged must count as held.
        self.read_log(now);
        let peers = mem::take(&mut self.traffic.streams.peers);
        let next = RingTraffic::new(now, self.me, ring, self.traffic.streams.limits.timing, peers);
        let ended = mem::replace(&mut self.traffic, next).into_past();
        match mem::replace(&mut self.phase, Phase::AwaitingPlan) {
            Phase::Entered => self.past = self.involved.then_some(ended),
            Phase::Recovering(recovery) if recovery.is_ready() => self.ready = Some((ended, recovery)),
            Phase::Recovering(_) | Phase::AwaitingPlan => {}
        }
        let ready = self.ready.as_ref().map(|(past, _)| past.holding());
        self.traffic.greet(Hello { entered: self.past.as_ref().map(PastRing::holding), ready });
        self.stuck.clear();
        self.work = Work::Due;
    }

    pub fn handle_packet(&mut self, now: BootTime, from: NodeId, packet: &[u8]) {
        self.traffic.handle_packet(now, from, packet);
        self.work = Work::Due;
    }

    /// What is ready to go. It orders and delivers nothing.
    pub fn poll_transmit(&mut self, now: BootTime, batch: &mut DatagramBatch) -> bool {
        let sends = now >= self.deadline() && self.traffic.poll_transmit(now, batch);
        if sends {
            self.work = Work::Due;
        }
        sends
    }

    /// Orders what has come in, and delivers what is ordered. True if `poll_transmit` and then this must be called again.
    pub fn advance(&mut self, now: BootTime) -> bool {
        if now < self.deadline() {
            return false;
        }
        if now > mem::replace(&mut self.wake, BootTime::NEVER) + self.traffic.streams.limits.timing.stall() {
            // This node was stalled, and the others' answers may be waiting unread.
            self.traffic.excuse_all(now);
        }
        if self.work == Work::Finishing {
            self.traffic.find_stuck(now, &mut self.stuck);
            (self.work, self.wake) = (Work::Done, self.traffic.deadline(now));
            return false;
        }
        self.read_log(now);
        let admitted = self.traffic.admit(now);
        if admitted {
            self.read_log(now);
        }
        self.work = if admitted { Work::Due } else { Work::Finishing };
        true
    }

    /// When `poll_transmit` and `advance` next have work.
    pub fn deadline(&self) -> BootTime {
        if self.work == Work::Done { self.wake } else { BootTime(0) }
    }

    /// A member that has held delivery up for a whole timeout.
    pub fn poll_stuck(&mut self) -> Option<NodeId> {
        self.stuck.pop()
    }

    /// The largest datagram that is known to reach this node, if messages travel there.
    pub fn packet_size(&self, node: NodeId) -> Option<usize> {
        self.traffic
            .streams
            .position(node)
            .map(|position| self.traffic.streams.peers[position].outbound.path.size.get())
    }

    /// Whether a new client may join now.
    pub fn has_room(&self) -> bool {
        self.traffic.own.len() < self.traffic.backlog_limit() && self.waiting.len() < MAX_WAITING
    }

    /// Whether this client may send a batch, of any size, now.
    pub fn may_send(&self, client: ClientId) -> bool {
        matches!(self.phase, Phase::Entered)
            && self.has_room()
            && self.clients.get(&client).is_some_and(|member| !self.groups.is_held(&member.group))
    }

    /// Memory stays bounded as long as the caller heeds `has_room` and `may_send`.
    pub fn submit(&mut self, client: ClientId, action: Action) {
        self.work = Work::Due;
        if !matches!(self.phase, Phase::Entered) {
            return self.waiting.push((client, action));
        }
        self.involved = true;
        let record = match action {
            Action::Send(batch) => Record::Batch(client, vec![batch]),
            Action::Join { group, pid } => {
                let member = self.clients.entry(client).or_insert(GroupMember { group, pid, full: false });
                Record::Note(Note::Join(client, member.clone()))
            }
            Action::Full(full) => {
                self.clients.entry(client).and_modify(|member| member.full = full);
                Record::Note(Note::Full(client, full))
            }
            Action::Leave(reason) => {
                self.clients.remove(&client);
                Record::Note(Note::Leave(client, reason))
            }
        };
        record.write(&mut self.traffic.own);
    }

    /// Whether the next delivery is of this node's own messages, for which their sender may be waiting.
    pub fn delivers_own(&self) -> bool {
        let next = self.groups.deliveries.front().map(|delivery| &delivery.event);
        matches!(next, Some(GroupEvent::Batch { from, .. }) if from.node == self.me)
    }

    pub fn poll_delivery(&mut self) -> Option<Delivery> {
        self.groups.deliveries.pop_front()
    }

    /// Every group with its members, both sorted.
    pub fn groups(&self) -> Vec<(Bytes, Vec<Process>)> {
        self.groups.list()
    }

    fn read_log(&mut self, now: BootTime) {
        self.traffic.gather();
        while let Some(entry) = self.traffic.log.next_entry() {
            match (entry, &mut self.phase) {
                (Entry::Record(sender, record), Phase::Entered) => self.groups.apply(sender, record),
                (Entry::Record(sender, record), Phase::Recovering(recovery)) => {
                    recovery.handle(sender, record, &mut self.traffic.own);
                }
                (Entry::Plan(hellos), Phase::AwaitingPlan) => self.begin_recovery(&hellos),
                (Entry::Record(..), Phase::AwaitingPlan) | (Entry::Plan(_), Phase::Recovering(_) | Phase::Entered) => {}
            }
            if matches!(&self.phase, Phase::Recovering(recovery) if recovery.is_done()) {
                self.enter();
            }
        }
        self.traffic.tidy(now);
    }

    fn begin_recovery(&mut self, hellos: &[(NodeId, Hello)]) {
        let recovery = Recovery::new(self.me, hellos);
        if let Some((missed, its_recovery)) = self.ready.take_if(|(ready, _)| recovery.origin() == Some(ready.tag)) {
            its_recovery.finish(self.past.take(), &missed.ring, &mut self.groups);
            self.past = Some(missed);
        }
        if let Some(past) = &self.past {
            recovery.write_share(past, self.clients.clone().into_iter().collect(), &mut self.traffic.own);
        }
        self.phase = Phase::Recovering(Box::new(recovery));
    }

    fn enter(&mut self) {
        if let Phase::Recovering(recovery) = mem::replace(&mut self.phase, Phase::Entered) {
            recovery.finish(self.past.take(), &self.traffic.ring, &mut self.groups);
        }
        (self.ready, self.involved) = (None, !self.clients.is_empty());
        for (client, action) in mem::take(&mut self.waiting) {
            self.submit(client, action);
        }
    }
}
