//! Ending the old ring alike on all who come from it. It runs at the head of the new ring's log:
//!
//! 1. The plan says who comes from where. Members that had no part in any group are not in it, and do nothing.
//! 2. Each member in it sends its share: the old log's tail if it has the longest, its own unordered rest, its clients.
//! 3. Each says when it is ready, having every share.
//! 4. Who has seen all be ready ends the old ring and enters the new one.
//!
//! If yet another ring cuts in, some may have entered and others not. Those are all ready, so they catch up, and nobody
//! is reported as having left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::groups::Groups;
use super::log::{Entry, Log};
use super::record::{ClientId, Excerpt, GroupMember, Hello, Holding, Note, Record};
use crate::stream::{RingTag, StreamBuffer};
use crate::{NodeId, Ring};

/// What is kept of a ring after the next has been installed.
pub struct PastRing {
    pub ring: Arc<Ring>,
    pub tag: RingTag,
    pub log: Log,
    /// This node's stream, from where the log stops having it.
    pub own: StreamBuffer,
}

impl PastRing {
    pub fn holding(&self) -> Holding {
        Holding { tag: self.tag, end: self.log.buffer.end() }
    }

    fn deliver(&mut self, groups: &mut Groups) {
        while let Some(entry) = self.log.next_entry() {
            if let Entry::Record(sender, record) = entry {
                groups.apply(sender, record);
            }
        }
    }
}

pub struct Recovery {
    me: NodeId,
    tag: Option<RingTag>,
    /// Those who come from the same ring as this node, with how much of its log they have.
    companions: BTreeMap<NodeId, u64>,
    tail: Option<Excerpt>,
    rests: BTreeMap<NodeId, Excerpt>,
    members: Vec<(NodeId, Vec<(ClientId, GroupMember)>)>,
    awaited_shares: BTreeSet<NodeId>,
    awaited_ready: BTreeSet<NodeId>,
}

impl Recovery {
    pub fn new(me: NodeId, hellos: &[(NodeId, Hello)]) -> Self {
        let entered: BTreeSet<RingTag> = hellos.iter().filter_map(|(_, hello)| Some(hello.entered?.tag)).collect();
        let origin = |hello: &Hello| hello.ready.filter(|ready| entered.contains(&ready.tag)).or(hello.entered);
        let origins = || hellos.iter().filter_map(|(node, hello)| Some((*node, origin(hello)?)));
        let tag = origins().find(|(node, _)| *node == me).map(|(_, from)| from.tag);
        let nodes: BTreeSet<NodeId> = origins().map(|(node, _)| node).collect();
        Self {
            me,
            tag,
            companions: origins().filter(|(_, from)| Some(from.tag) == tag).map(|(id, from)| (id, from.end)).collect(),
            tail: None,
            rests: BTreeMap::new(),
            members: Vec::new(),
            awaited_shares: nodes.clone(),
            awaited_ready: nodes,
        }
    }

    /// The ring that this node is to come from.
    pub fn origin(&self) -> Option<RingTag> {
        self.tag
    }

    pub fn write_share(&self, past: &PastRing, members: Vec<(ClientId, GroupMember)>, stream: &mut StreamBuffer) {
        let longest = self.companions.iter().max_by_key(|(_, end)| **end);
        let shortest = self.companions.values().min();
        if let (Some((&holder, longest)), Some(shortest)) = (longest, shortest)
            && holder == self.me
            && shortest < longest
        {
            Record::Tail(Excerpt::of(&past.log.buffer, *shortest)).write(stream);
        }
        if self.companions.len() > 1 && past.own.len() > 0 {
            Record::Rest(Excerpt::of(&past.own, 0)).write(stream);
        }
        Record::Note(Note::Members(members)).write(stream);
    }

    pub fn handle(&mut self, sender: NodeId, record: Record, stream: &mut StreamBuffer) {
        let companion = self.companions.contains_key(&sender);
        match record {
            Record::Tail(tail) if companion => self.tail = Some(tail),
            Record::Rest(rest) if companion => drop(self.rests.insert(sender, rest)),
            Record::Note(Note::Members(members)) if self.awaited_shares.remove(&sender) => {
                self.members.extend((!companion).then_some((sender, members)));
                if self.is_ready() {
                    Record::Note(Note::Ready).write(stream);
                }
            }
            Record::Note(Note::Ready) => drop(self.awaited_ready.remove(&sender)),
            Record::Tail(_) | Record::Rest(_) | Record::Note(_) | Record::Batch(..) => {}
        }
    }

    /// Whether this node is in the plan and has every share.
    pub fn is_ready(&self) -> bool {
        self.tag.is_some() && self.awaited_shares.is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.awaited_ready.is_empty()
    }

    /// Delivers the last of the old ring, then the change to `ring`.
    pub fn finish(mut self, past: Option<PastRing>, ring: &Arc<Ring>, groups: &mut Groups) {
        if let Some(mut past) = past {
            if let Some(tail) = &self.tail {
                past.log.buffer.splice(tail.offset, &tail.parts);
            }
            past.deliver(groups);
            self.rests.insert(self.me, Excerpt::of(&past.own, 0));
            for (sender, rest) in &self.rests {
                past.log.add_rest(*sender, rest);
                past.deliver(groups);
            }
        }
        groups.change_ring(ring, |node| self.companions.contains_key(&node), self.members);
    }
}
