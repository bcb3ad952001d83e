//! Process groups: who is in which, as the log has it, and what this node's clients are to be told.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::record::{ClientId, GroupMember, Note, Reason, Record};
use crate::{NodeId, Ring};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Process {
    pub node: NodeId,
    pub pid: u32,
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

type MemberId = (NodeId, ClientId);

#[derive(Default)]
struct Group {
    members: BTreeMap<MemberId, Process>,
    local: Arc<[ClientId]>,
    full: BTreeSet<MemberId>,
}

pub struct Groups {
    me: NodeId,
    ring: Arc<Ring>,
    members: BTreeMap<MemberId, GroupMember>,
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
        Self { me, ring, members: BTreeMap::new(), groups: BTreeMap::new(), deliveries: VecDeque::new() }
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
                let Some(member) = self.members.get(&(sender, client)) else { return };
                if let Some(group) = self.groups.get(&member.group).filter(|group| !group.local.is_empty()) {
                    let event = GroupEvent::Batch { from: Process { node: sender, pid: member.pid }, parts };
                    self.deliveries.push_back(Delivery { to: group.local.clone(), event });
                }
            }
            Record::Note(Note::Join(client, member)) => self.add(vec![((sender, client), member)], Reason::Join),
            Record::Note(Note::Leave(client, reason)) => self.remove(vec![(sender, client)], reason),
            Record::Note(Note::Full(client, full)) => {
                let id = (sender, client);
                if let Some(group) = self.members.get(&id).and_then(|member| self.groups.get_mut(&member.group)) {
                    let _ = if full { group.full.insert(id) } else { group.full.remove(&id) };
                }
            }
            Record::Tail(_) | Record::Rest(_) | Record::Note(Note::Members(_) | Note::Ready) => {}
        }
    }

    /// Who left and who joined are told apart, even if they are the same: they have missed messages in between.
    pub fn change_ring(
        &mut self,
        ring: &Arc<Ring>,
        stays: impl Fn(NodeId) -> bool,
        arrivals: Vec<(NodeId, Vec<(ClientId, GroupMember)>)>,
    ) {
        self.remove(self.members.keys().copied().filter(|(node, _)| !stays(*node)).collect(), Reason::NodeDown);
        let arrivals = arrivals.into_iter();
        let arrivals =
            arrivals.flat_map(|(node, members)| members.into_iter().map(move |(id, member)| ((node, id), member)));
        self.add(arrivals.collect(), Reason::NodeUp);
        self.ring = ring.clone();
        let to: Arc<[ClientId]> = clients_on(self.me, &self.members).collect();
        if !to.is_empty() {
            self.deliveries.push_back(Delivery { to, event: GroupEvent::Ring(ring.clone()) });
        }
    }

    fn add(&mut self, members: Vec<(MemberId, GroupMember)>, reason: Reason) {
        let mut changes: BTreeMap<Bytes, Vec<Process>> = BTreeMap::new();
        for (id, member) in members {
            if self.members.contains_key(&id) {
                continue;
            }
            let process = Process { node: id.0, pid: member.pid };
            let group = self.groups.entry(member.group.clone()).or_default();
            group.members.insert(id, process);
            group.full.extend(member.full.then_some(id));
            if id.0 == self.me {
                group.local = clients_on(self.me, &group.members).collect();
            }
            changes.entry(member.group.clone()).or_default().push(process);
            self.members.insert(id, member);
        }
        self.announce(changes, reason);
    }

    fn remove(&mut self, ids: Vec<MemberId>, reason: Reason) {
        let mut changes: BTreeMap<Bytes, Vec<Process>> = BTreeMap::new();
        for id in ids {
            if let Some(member) = self.members.remove(&id)
                && let Some(group) = self.groups.get_mut(&member.group)
            {
                group.full.remove(&id);
                changes.entry(member.group).or_default().extend(group.members.remove(&id));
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

fn clients_on<T>(node: NodeId, members: &BTreeMap<MemberId, T>) -> impl Iterator<Item = ClientId> {
    members.range((node, ClientId(0))..=(node, ClientId(u64::MAX))).map(|((_, client), _)| *client)
}
