//! G7, agreed order. The ledger makes up the group members' actions, and judges what each of them is then told.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use bytes::Bytes;
use totem::{Action, ClientId, Delivery, GroupEvent, Incarnation, NodeId, Process, Reason, Ring, RingId};

use super::{Verdict, fail};

/// A ring's id can come again after nodes lose their state.
type RingKey = (RingId, Option<Incarnation>);
/// Every client has a pid of its own, which is also its id.
type Pid = u32;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Item {
    Message(Pid, u32),
    Change(Reason, Vec<Pid>),
}

struct Client {
    node: NodeId,
    group: u8,
    /// The length of each message sent, and the ring in which it was first delivered.
    sent: Vec<(usize, Option<RingKey>)>,
    leaving: bool,
    gone: bool,
    /// `None` until its own join.
    ring: Option<RingKey>,
    /// Each member that it knows of, with the number of its next message if that can be known.
    view: BTreeMap<Pid, Option<u32>>,
    /// What it was told in this ring.
    items: Vec<Item>,
    arrivals: BTreeSet<Pid>,
}

#[derive(Default)]
pub struct Ledger {
    clients: Vec<Client>,
    /// The longest account of a group's time in one ring, among those who went on to the same next one.
    passages: BTreeMap<(u8, RingKey, Option<RingKey>), Vec<Item>>,
    /// A group's members as a ring begins.
    openings: BTreeMap<(u8, RingKey), Vec<Pid>>,
    /// The ring from which a client came into another, by its own account or that of one who saw it stay.
    origins: BTreeMap<(Pid, RingKey), RingKey>,
    pub messages_delivered: u64,
    pub node_downs: u64,
}

fn key(ring: &Ring) -> RingKey {
    (ring.id, ring.member(ring.id.representative).map(|member| member.incarnation))
}

/// A misplaced stretch of any message shows, as no shift maps this onto itself.
fn content(pid: Pid, number: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes[..4].copy_from_slice(&number.to_le_bytes());
    fastrand::Rng::with_seed(u64::from(pid) << 32 | u64::from(number)).fill(&mut bytes[4..]);
    bytes
}

fn pids(processes: &[Process]) -> Vec<Pid> {
    BTreeSet::from_iter(processes.iter().map(|process| process.pid)).into_iter().collect()
}

/// The first account of a thing stands, and all later ones must match it.
fn agree<K: Ord + Debug, V: PartialEq + Debug>(accounts: &mut BTreeMap<K, V>, key: K, value: V, kind: &str) -> Verdict {
    match accounts.entry(key) {
        Entry::Vacant(entry) => drop(entry.insert(value)),
        Entry::Occupied(entry) if *entry.get() == value => {}
        Entry::Occupied(entry) => {
            return fail(kind, format!("{:?}: {:?}, but also {value:?}", entry.key(), entry.get()));
        }
    }
    Ok(())
}

impl Ledger {
    pub fn join(&mut self, node: NodeId, group: u8) -> (ClientId, Action) {
        let pid = self.clients.len() as Pid;
        self.clients.push(Client {
            node,
            group,
            sent: Vec::new(),
            leaving: false,
            gone: false,
            ring: None,
            view: BTreeMap::new(),
            items: Vec::new(),
            arrivals: BTreeSet::new(),
        });
        (ClientId(pid.into()), Action::Join { group: vec![group].into(), pid })
    }

    pub fn send(&mut self, client: ClientId, len: usize) -> Action {
        let (sent, len) = (&mut self.clients[client.0 as usize].sent, len.max(4));
        sent.push((len, None));
        Action::Send(content(client.0 as Pid, sent.len() as u32 - 1, len).into())
    }

    pub fn leave(&mut self, client: ClientId, reason: Reason) -> Action {
        self.clients[client.0 as usize].leaving = true;
        Action::Leave(reason)
    }

    /// The clients that may still act, with their nodes.
    pub fn members(&self) -> impl Iterator<Item = (ClientId, NodeId)> {
        let live = (0..).zip(&self.clients).filter(|(_, client)| !client.leaving && !client.gone);
        live.map(|(id, client)| (ClientId(id), client.node))
    }

    /// The node's daemon has ended, and its clients with it.
    pub fn ended(&mut self, node: NodeId) {
        self.clients.iter_mut().filter(|client| client.node == node).for_each(|client| client.gone = true);
    }

    pub fn delivered(&mut self, node: NodeId, delivery: &Delivery) -> Verdict {
        for id in delivery.to.iter() {
            let pid = id.0 as Pid;
            if !self.clients.get(id.0 as usize).is_some_and(|client| client.node == node && !client.gone) {
                return fail("G7 delivery to nobody", format!("node {node} has no client {pid}"));
            }
            match &delivery.event {
                GroupEvent::Batch { from, parts } => self.message(pid, *from, parts)?,
                GroupEvent::Change { reason, changed, members, ring } => {
                    self.change(pid, *reason, pids(changed), &pids(members), key(ring))?;
                }
                GroupEvent::Ring(ring) => self.ring(pid, ring)?,
            }
        }
        Ok(())
    }

    fn message(&mut self, pid: Pid, from: Process, parts: &[Bytes]) -> Verdict {
        let (bytes, ring) = (parts.concat(), self.clients[pid as usize].ring);
        let number = bytes.first_chunk().copied().map_or(u32::MAX, u32::from_le_bytes);
        let what = || format!("client {pid} got message {number} of client {} in {ring:?}", from.pid);
        let sender = self.clients.get_mut(from.pid as usize).filter(|sender| sender.node == from.node);
        let Some((len, first_ring)) = sender.and_then(|sender| sender.sent.get_mut(number as usize)) else {
            return fail("G7 message never sent", what());
        };
        if bytes != content(from.pid, number, *len) {
            return fail("G7 message damaged", what());
        }
        if first_ring.is_some() && *first_ring != ring {
            return fail("G7 message in two rings", format!("{}, and it was delivered in {first_ring:?}", what()));
        }
        *first_ring = ring;
        let client = &mut self.clients[pid as usize];
        match client.view.insert(from.pid, Some(number + 1)) {
            None => return fail("G7 message from a non-member", what()),
            Some(Some(next)) if next != number => return fail("G7 sender's order", format!("{}, not {next}", what())),
            Some(_) => client.items.push(Item::Message(from.pid, number)),
        }
        self.messages_delivered += 1;
        Ok(())
    }

    fn change(&mut self, pid: Pid, reason: Reason, changed: Vec<Pid>, members: &[Pid], ring: RingKey) -> Verdict {
        let what = format!("client {pid} is told {reason:?} of {changed:?}, leaving {members:?}");
        let sent: Vec<u32> = changed.iter().map(|&other| self.clients[other as usize].sent.len() as u32).collect();
        let client = &mut self.clients[pid as usize];
        if client.ring.is_none() {
            if reason != Reason::Join || changed != [pid] {
                return fail("G7 first event", what);
            }
            client.ring = Some(ring);
            client.view = members.iter().filter(|&&other| other != pid).map(|&other| (other, None)).collect();
        }
        for (&other, sent) in changed.iter().zip(sent) {
            let fits = match reason {
                Reason::Join => client.view.insert(other, Some(0)).is_none(),
                Reason::NodeUp => client.arrivals.insert(other) && client.view.insert(other, None).is_none(),
                Reason::NodeDown => client.view.remove(&other).is_some() && other != pid && client.arrivals.is_empty(),
                // All that it sent comes before.
                Reason::Leave | Reason::ProcessDown => {
                    client.gone |= other == pid;
                    client.view.remove(&other).is_some_and(|next| next.is_none_or(|next| next == sent))
                }
            };
            if !fits {
                return fail("G7 change out of place", what);
            }
        }
        if !client.view.keys().eq(members) {
            return fail("G7 wrong members", format!("{what}, not {:?}", client.view.keys()));
        }
        client.items.push(Item::Change(reason, changed));
        self.node_downs += u64::from(reason == Reason::NodeDown);
        Ok(())
    }

    fn ring(&mut self, pid: Pid, ring: &Ring) -> Verdict {
        let (next, old) = (key(ring), self.pass(pid, Some(key(ring)))?);
        let client = &mut self.clients[pid as usize];
        client.ring = Some(next);
        let (arrivals, members): (_, Vec<Pid>) =
            (std::mem::take(&mut client.arrivals), client.view.keys().copied().collect());
        for &other in members.iter().filter(|other| !arrivals.contains(other)) {
            agree(&mut self.origins, (other, next), old, "G7 absence not reported")?;
        }
        let group = client.group;
        if let Some(stray) = members.iter().find(|&&other| !ring.contains(self.clients[other as usize].node)) {
            return fail("G7 member outside the ring", format!("client {pid} keeps client {stray} in {next:?}"));
        }
        agree(&mut self.openings, (group, next), members, "G7 members differ")
    }

    /// Compares a client's time in its ring with that of the others who go on to `next`. Returns its ring.
    fn pass(&mut self, pid: Pid, next: Option<RingKey>) -> Verdict<RingKey> {
        let client = &mut self.clients[pid as usize];
        let Some(ring) = client.ring else { return fail("G7 first event", format!("client {pid} has not joined")) };
        if client.view.get(&pid) != Some(&Some(client.sent.len() as u32)) {
            let (got, sent) = (client.view.get(&pid), client.sent.len());
            return fail("G7 own messages missing", format!("client {pid} sent {sent} in {ring:?} and got {got:?}"));
        }
        let mut items = std::mem::take(&mut client.items);
        let longest = self.passages.entry((client.group, ring, next)).or_insert_with(|| items.clone());
        if items.len() > longest.len() {
            std::mem::swap(longest, &mut items);
        }
        // Only one who joined in this ring may have missed its beginning.
        let joined_late = matches!(items.first(), Some(Item::Change(Reason::Join, _)));
        if !longest.ends_with(&items) || items.len() < longest.len() && !joined_late {
            let same = longest.iter().rev().zip(items.iter().rev()).take_while(|(a, b)| a == b).count();
            let [one, other] = [&*longest, &items].map(|items| items.iter().rev().nth(same));
            let text = format!("from {ring:?} to {next:?}, {same} before the end: {one:?} or {other:?} (client {pid})");
            return fail("G7 deliveries differ", text);
        }
        Ok(ring)
    }

    /// Once these nodes have been in this ring, undisturbed and unused, for long enough to deliver everything.
    pub fn conclude(&mut self, ring: &Ring) -> Verdict {
        let present = |client: &Client| !client.gone && ring.contains(client.node);
        let all: Vec<Pid> =
            (0..).zip(&self.clients).filter(|(_, client)| present(client)).map(|(pid, _)| pid).collect();
        for &pid in &all {
            let client = &self.clients[pid as usize];
            let peers = all.iter().filter(|&&other| self.clients[other as usize].group == client.group);
            if client.leaving || client.ring != Some(key(ring)) || !client.view.keys().eq(peers) {
                let (its, view) = (client.ring, client.view.keys());
                return fail(
                    "G7 no progress",
                    format!("client {pid} sees {view:?} in {its:?}; {:?} has {all:?}", ring.id),
                );
            }
        }
        all.into_iter().try_for_each(|pid| self.pass(pid, None).map(drop))
    }
}
