//! Authenticated, unreliable messages between node ids, over any number of links.

mod batch;
mod chunks;
mod path;
mod probe;
mod session;
mod window;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use chunks::{Chunk, Chunks, Pieces, Progress};
pub use path::Path;
pub use probe::Probe;
use session::{Challenge, Session};
pub use session::{Opened, Origin, Welcome};

pub use crate::seal::Channel;
use crate::seal::{HEADER, Header, Realm, SAFE_PACKET, SAFE_PAYLOAD, Sealer, TAG};
use crate::timing::{REJECTION_REPORT_GAP, Timing};
use crate::{
    BootTime, Counters, Incarnation, Key, KeyId, MAX_LINKS, MAX_NODES, NodeId, Rejected, Rejection, Transmit, codec,
};

const MAX_CONTACTS: usize = 2 * MAX_NODES;
/// Past this, packets are dropped as the network might drop them.
const MAX_OUTBOX: usize = 16 * MAX_NODES;
const MAX_SPARES: usize = 16;

/// Which of a peer's links a message takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    AllLinks,
    /// The preferred one of those that answer; all if none does.
    Working,
    Link(u8),
}

/// All that is known of one node id.
#[derive(Default)]
pub struct Contact {
    pub paths: Vec<Path>,
    pub session: Option<Session>,
    challenge: Option<Challenge>,
    retired: Vec<Incarnation>,
    /// The last packet in its name that was ignored for a cause that an operator can fix.
    pub rejected: Option<(Rejection, BootTime)>,
}

impl Contact {
    pub fn path(&mut self, link: u8) -> &mut Path {
        let link = usize::from(link);
        if self.paths.len() <= link {
            self.paths.resize_with(link + 1, Path::default);
        }
        &mut self.paths[link]
    }
}

pub struct Transport {
    me: NodeId,
    incarnation: Incarnation,
    realm: Realm,
    /// Every key that is accepted.
    keys: Vec<(KeyId, Key)>,
    sealer: Option<Sealer>,
    /// The last key other than the sealing one that a peer was found to use.
    pub other_key_in_use: Option<KeyId>,
    counter: u64,
    pub links: u8,
    /// Every link number, the preferred one first.
    preference: [u8; MAX_LINKS],
    pub witness: bool,
    pub multicast: Option<SocketAddr>,
    pub timing: Timing,
    pub contacts: BTreeMap<NodeId, Contact>,
    pub counters: Counters,
    pub rng: fastrand::Rng,
    chunks: Chunks,
    chunks_used_at: Option<BootTime>,
    outbox: VecDeque<Transmit>,
    spares: Vec<Transmit>,
    /// By cause: when it may next be reported, and the count at the last report.
    reported: [(BootTime, u64); Rejection::ALL.len()],
    pub rejections: VecDeque<Rejected>,
    /// For each cause that an operator can fix: the last packet, whoever it names, and when it came.
    pub last_rejected: BTreeMap<Rejection, (Rejected, BootTime)>,
}

impl Transport {
    pub fn new(me: NodeId, incarnation: Incarnation, cluster: &str, timing: Timing) -> Self {
        Self {
            me,
            incarnation,
            realm: Realm::new(cluster),
            keys: Vec::new(),
            sealer: None,
            other_key_in_use: None,
            counter: 0,
            links: 1,
            preference: std::array::from_fn(|link| link as u8),
            witness: false,
            multicast: None,
            timing,
            contacts: BTreeMap::new(),
            counters: Counters::default(),
            rng: fastrand::Rng::with_seed(incarnation.0),
            chunks: Chunks::default(),
            chunks_used_at: None,
            outbox: VecDeque::new(),
            spares: Vec::new(),
            reported: Default::default(),
            rejections: VecDeque::new(),
            last_rejected: BTreeMap::new(),
        }
    }

    pub fn set_keys(&mut self, sealing: &Key, also_accepted: &[&Key]) {
        self.keys = [sealing].iter().chain(also_accepted).map(|&key| (key.id(), key.clone())).collect();
        if self.sealer.as_ref().is_none_or(|sealer| sealer.key != sealing.id()) {
            self.sealer = self.realm.sealer(sealing, self.me, self.incarnation);
        }
        for session in self.contacts.values_mut().filter_map(|contact| contact.session.as_mut()) {
            session.openers.retain(|opener| self.keys.iter().any(|(id, _)| *id == opener.key));
        }
    }

    /// Replaces every configured address. Each node has a list for each link.
    pub fn set_addresses(&mut self, addresses: BTreeMap<NodeId, Vec<Vec<SocketAddr>>>) {
        for path in self.contacts.values_mut().flat_map(|contact| &mut contact.paths) {
            path.configured.clear();
        }
        self.contacts.retain(|_, contact| contact.session.is_some() || contact.challenge.is_some());
        for (node, links) in addresses {
            if node == self.me {
                self.links = links.len().max(1) as u8;
                continue;
            }
            let contact = self.contacts.entry(node).or_default();
            for (link, configured) in links.into_iter().enumerate() {
                contact.path(link as u8).configured = configured;
            }
        }
    }

    /// The highest priority is preferred, and then the first link.
    pub fn set_link_priorities(&mut self, priorities: &[u8]) {
        self.preference.sort_by_key(|&link| (Reverse(priorities.get(usize::from(link))), link));
    }

    /// This node's links, the preferred one first.
    pub fn preferred_links(&self) -> impl Iterator<Item = u8> {
        self.preference.into_iter().filter(|link| *link < self.links)
    }

    fn working_link(&self, now: BootTime, contact: &Contact) -> Option<u8> {
        let works = |link: &u8| contact.paths.get(usize::from(*link)).is_some_and(|path| path.works(now, self.timing));
        self.preferred_links().find(works)
    }

    /// Sends one message to each of some nodes, sealed once for each link.
    pub fn send(&mut self, now: BootTime, to: &[NodeId], route: Route, payload: &[u8]) {
        if payload.len() <= SAFE_PAYLOAD {
            return self.send_packet(now, to, route, Channel::Control, payload);
        }
        let message = self.chunks.keep(payload);
        self.chunks_used_at = Some(now);
        for &node in to {
            if let Some(pieces) = self.chunks.offer(message, node) {
                self.send_pieces(now, node, route, &pieces);
            }
        }
    }

    fn send_pieces(&mut self, now: BootTime, to: NodeId, route: Route, pieces: &Pieces) {
        for piece in pieces.iter() {
            self.send_chunk(now, to, route, &piece);
        }
    }

    fn send_chunk(&mut self, now: BootTime, to: NodeId, route: Route, chunk: &Chunk<'_>) {
        if let Some(payload) = codec::encode_into(chunk, &mut [0; SAFE_PAYLOAD]) {
            self.send_packet(now, &[to], route, Channel::Chunk, payload);
        }
    }

    /// Returns the control message that this chunk completes.
    pub fn handle_chunk(&mut self, now: BootTime, origin: Origin, payload: &[u8]) -> Option<Vec<u8>> {
        self.chunks_used_at = Some(now);
        match self.chunks.handle(origin.node, codec::decode(payload).ok()?) {
            Progress::Nothing => {}
            Progress::Ask(need) => self.send_chunk(now, origin.node, Route::Link(origin.link), &need),
            Progress::Send(pieces) => self.send_pieces(now, origin.node, Route::Link(origin.link), &pieces),
            Progress::Whole(message) => return Some(message),
        }
        None
    }

    pub fn free_idle_chunks(&mut self, now: BootTime) {
        if self.chunks_used_at.take_if(|at| now > *at + self.timing.transfer_memory()).is_some() {
            self.chunks.clear();
        }
    }

    fn send_packet(&mut self, now: BootTime, to: &[NodeId], route: Route, channel: Channel, payload: &[u8]) {
        let links = match route {
            Route::Link(link) => link..link + 1,
            Route::AllLinks | Route::Working => 0..self.links,
        };
        for link in links {
            let mut transmit = self.spare_transmit(link);
            let mut unlocated = false;
            for node in to {
                let contact = self.contacts.get(node);
                let working = || contact.and_then(|contact| self.working_link(now, contact));
                if route == Route::Working && working().is_some_and(|working| working != link) {
                    continue;
                }
                let before = transmit.to.len();
                if let Some(path) = contact.and_then(|contact| contact.paths.get(usize::from(link))) {
                    transmit.to.extend(path.addresses(now, self.timing, self.witness));
                }
                unlocated |= transmit.to.len() == before;
            }
            if let Some(group) = self.multicast.filter(|_| unlocated && link == 0) {
                transmit.to.push(group);
            }
            let addressee = if let [only] = to { Some(*only) } else { None };
            self.enqueue(transmit, channel, link, addressee, payload);
        }
    }

    /// Sends a short control message to the multicast group.
    pub fn multicast(&mut self, link: u8, payload: &[u8]) {
        let mut transmit = self.spare_transmit(link);
        transmit.to.extend(self.multicast);
        self.enqueue(transmit, Channel::Control, link, None, payload);
    }

    fn spare_transmit(&mut self, link: u8) -> Transmit {
        let mut transmit = self.spares.pop().unwrap_or_default();
        transmit.to.clear();
        transmit.bytes.clear();
        transmit.segment_size = None;
        transmit.link = link.min(self.links - 1);
        transmit
    }

    fn enqueue(&mut self, mut transmit: Transmit, channel: Channel, link: u8, to: Option<NodeId>, payload: &[u8]) {
        if transmit.to.is_empty() || self.outbox.len() >= MAX_OUTBOX {
            return self.recycle(transmit);
        }
        transmit.bytes.extend_from_slice(&[0; HEADER]);
        transmit.bytes.extend_from_slice(payload);
        transmit.bytes.extend_from_slice(&[0; TAG]);
        self.seal(channel, link, to, &mut transmit.bytes, usize::MAX);
        self.counters.packets_sent += transmit.to.len() as u64;
        self.outbox.push_back(transmit);
    }

    /// Seals in place datagrams of `segment` bytes each, of which the last may be shorter. Returns how many.
    fn seal(&mut self, channel: Channel, link: u8, to: Option<NodeId>, datagrams: &mut [u8], segment: usize) -> u64 {
        let (from, incarnation, counter) = (self.me, self.incarnation, self.counter + 1);
        match &mut self.sealer {
            Some(sealer) => {
                let first = Header { key: sealer.key, from, incarnation, counter, channel, link, to };
                sealer.seal_all(&self.realm, &first, datagrams, segment);
            }
            None => datagrams.fill(0),
        }
        let count = datagrams.len().div_ceil(segment) as u64;
        self.counter += count;
        count
    }

    fn recycle(&mut self, transmit: Transmit) {
        if self.spares.len() < MAX_SPARES {
            self.spares.push(transmit);
        }
    }

    pub fn poll_transmit(&mut self, transmit: &mut Transmit) -> bool {
        let Some(next) = self.outbox.pop_front() else { return false };
        if transmit.bytes.capacity() > 4 * SAFE_PACKET {
            // The caller's buffer has grown for batches of messages; leave it with the caller.
            (transmit.link, transmit.segment_size) = (next.link, None);
            transmit.to.clone_from(&next.to);
            transmit.bytes.clone_from(&next.bytes);
            self.recycle(next);
        } else {
            let used = std::mem::replace(transmit, next);
            self.recycle(used);
        }
        true
    }

    pub fn reject(&mut self, now: BootTime, cause: Rejection, from: SocketAddr, claimed_id: Option<NodeId>) {
        let total = &mut self.counters.rejected[cause as usize];
        *total += 1;
        let (next_at, last_total) = &mut self.reported[cause as usize];
        if now >= *next_at && self.rejections.len() < Rejection::ALL.len() {
            self.rejections.push_back(Rejected { cause, from, claimed_id, count: *total - *last_total });
            (*next_at, *last_total) = (now + REJECTION_REPORT_GAP, *total);
        }
        if matches!(cause, Rejection::Rubbish | Rejection::Replayed) {
            return;
        }
        self.last_rejected.insert(cause, (Rejected { cause, from, claimed_id, count: 1 }, now));
        if cause != Rejection::Misaddressed
            && let Some(contact) = claimed_id.and_then(|id| self.contacts.get_mut(&id))
        {
            contact.rejected = Some((cause, now));
        }
    }
}
