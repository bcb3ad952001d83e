//! Process groups: who is in which, as the log has it, and what this node's clients are to be told.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use minicbor::{Decode, Encode};

use super::record::{Note, Record};
use crate::{NodeId, Ring, codec};

/// One stay of one local process in one group. The caller never uses the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct ClientId(#[n(0)] pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Process {
    pub node: NodeId,
    pub pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Reason {
    #[n(0)]
    Join,
    #[n(1)]
    Leave,
    #[n(2)]
    ProcessDown,
    #[n(3)]
    NodeDown,
    #[n(4)]
    NodeUp,
}

/// Something for some of this node's clients. Each client's deliveries are in the agreed order.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub to: Arc<[ClientId]>,
    pub event: GroupEvent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupEvent {
    /// One batch as it was sent, cut at arbitrary places.
    Batch {
        from: Process,
        parts: Vec<Bytes>,
    },
    /// `changed` joined or left, as `reason` says, and now there are `members`. Both lists are sorted. `ring` is the
    /// last that was announced.
    Change {
        reason: Reason,
        changed: Vec<Process>,
        members: Vec<Process>,
        ring: Arc<Ring>,
    },
    Ring(Arc<Ring>),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Seat {
    #[cbor(n(0), with = "codec::bytes")]
    pub group: Bytes,
    #[n(1)]
    pub pid: u32,
    /// Its reader is behind, so that the group's senders must wait.
    #[n(2)]
    pub full: bool,
}

type SeatId = (NodeId, ClientId);

#[derive(Default)]
struct Group {
    members: BTreeMap<SeatId, Process>,
    local: Arc<[ClientId]>,
    full: BTreeSet<SeatId>,
}

pub struct Groups {
    me: NodeId,
    ring: Arc<Ring>,
    seats: BTreeMap<SeatId, Seat>,
    groups: BTreeMap<Bytes, Group>,
    pub deliveries: VecDeque<Delivery>,
}

impl Group {
    fn processes(&self) -> Vec<Process> {
        let mut processes: Vec<Process> = self.members.values().copied().collect();
        processes.sort_unstable();
        processes
    }
}

impl Groups {
    pub fn new(me: NodeId, ring: Arc<Ring>) -> Self {
        Self { me, ring, seats: BTreeMap::new(), groups: BTreeMap::new(), deliveries: VecDeque::new() }
    }

    pub fn list(&self) -> Vec<(Bytes, Vec<Process>)> {
        self.groups.iter().map(|(name, group)| (name.clone(), group.processes())).collect()
    }

    pub fn is_held(&self, group: &Bytes) -> bool {
        self.groups.get(group).is_some_and(|group| !group.full.is_empty())
    }

    pub fn apply(&mut self, sender: NodeId, record: Record) {
        match record {
            Record::Batch(client, parts) => {
                let Some(seat) = self.seats.get(&(sender, client)) else { return };
                if let Some(group) = self.groups.get(&seat.group).filter(|group| !group.local.is_empty()) {
                    let event = GroupEvent::Batch { from: Process { node: sender, pid: seat.pid }, parts };
                    self.deliveries.push_back(Delivery { to: group.local.clone(), event });
                }
            }
            Record::Note(Note::Join(client, seat)) => self.add(vec![((sender, client), seat)], Reason::Join),
            Record::Note(Note::Leave(client, reason)) => self.remove(vec![(sender, client)], reason),
            Record::Note(Note::Full(client, full)) => {
                let id = (sender, client);
                if let Some(group) = self.seats.get(&id).and_then(|seat| self.groups.get_mut(&seat.group)) {
                    let _ = if full { group.full.insert(id) } else { group.full.remove(&id) };
                }
            }
            Record::Tail(_) | Record::Rest(_) | Record::Note(Note::Seats(_) | Note::Ready) => {}
        }
    }

    /// Who left and who joined are told apart, even if they are the same: they have missed messages in between.
    pub fn change_ring(
        &mut self,
        ring: &Arc<Ring>,
        stays: impl Fn(NodeId) -> bool,
        arrivals: Vec<(NodeId, Vec<(ClientId, Seat)>)>,
    ) {
        self.remove(self.seats.keys().copied().filter(|(node, _)| !stays(*node)).collect(), Reason::NodeDown);
        let arrivals = arrivals.into_iter();
        let arrivals = arrivals.flat_map(|(node, seats)| seats.into_iter().map(move |(id, seat)| ((node, id), seat)));
        self.add(arrivals.collect(), Reason::NodeUp);
        self.ring = ring.clone();
        let to: Arc<[ClientId]> = clients_on(self.me, &self.seats).collect();
        if !to.is_empty() {
            self.deliveries.push_back(Delivery { to, event: GroupEvent::Ring(ring.clone()) });
        }
    }

    fn add(&mut self, seats: Vec<(SeatId, Seat)>, reason: Reason) {
        let mut changes: BTreeMap<Bytes, Vec<Process>> = BTreeMap::new();
        for (id, seat) in seats {
            if self.seats.contains_key(&id) {
                continue;
            }
            let process = Process { node: id.0, pid: seat.pid };
            let group = self.groups.entry(seat.group.clone()).or_default();
            group.members.insert(id, process);
            group.full.extend(seat.full.then_some(id));
            if id.0 == self.me {
                group.local = clients_on(self.me, &group.members).collect();
            }
            changes.entry(seat.group.clone()).or_default().push(process);
            self.seats.insert(id, seat);
        }
        self.announce(changes, reason);
    }

    fn remove(&mut self, ids: Vec<SeatId>, reason: Reason) {
        let mut changes: BTreeMap<Bytes, Vec<Process>> = BTreeMap::new();
        for id in ids {
            if let Some(seat) = self.seats.remove(&id)
                && let Some(group) = self.groups.get_mut(&seat.group)
            {
                group.full.remove(&id);
                changes.entry(seat.group).or_default().extend(group.members.remove(&id));
            }
        }
        self.announce(changes, reason);
    }

    /// A client that leaves is still told so.
    fn announce(&mut self, changes: BTreeMap<Bytes, Vec<Process>>, reason: Reason) {
        for (name, mut changed) in changes {
            let Some(group) = self.groups.get_mut(&name) else { continue };
            if !group.local.is_empty() {
                changed.sort_unstable();
                let to = std::mem::replace(&mut group.local, clients_on(self.me, &group.members).collect());
                let event = GroupEvent::Change { reason, changed, members: group.processes(), ring: self.ring.clone() };
                self.deliveries.push_back(Delivery { to, event });
            }
            if group.members.is_empty() {
                self.groups.remove(&name);
            }
        }
    }
}

fn clients_on<T>(node: NodeId, seats: &BTreeMap<SeatId, T>) -> impl Iterator<Item = ClientId> {
    seats.range((node, ClientId(0))..=(node, ClientId(u64::MAX))).map(|((_, client), _)| *client)
}
