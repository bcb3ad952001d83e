//! Ring membership: one node's part in carrying tokens, probing peers, and forming rings.
//!
//! A node has no single state, because promises must be renewed whatever else goes on. It may at once follow a
//! carrier (`follow`), carry tokens (`carry`), probe (`probe`), weigh its own candidacy (`plan`), propose a ring
//! (`propose`) and answer a proposal (`commit`). Each part owns its data and has one deadline.

mod carry;
mod commit;
mod deliver;
mod doubt;
mod follow;
mod inspect;
mod install;
mod peer;
mod plan;
mod probe;
mod propose;
mod wire;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use carry::Carrier;
use commit::{Commitment, Invitation};
use doubt::Doubt;
use follow::Following;
use peer::Peer;
use plan::Candidacy;
use probe::Probing;
use propose::Attempt;
use wire::{Message, Standing};

use crate::promise::Promises;
use crate::transport::{Channel, Opened, Origin, Route, Transport, Welcome};
use crate::{
    BootTime, Departure, Incarnation, Key, Member, NodeId, Order, Policy, Rejected, Rejection, Ring, RingId, RingSeq,
    Terms, Train, Transmit, codec,
};

/// No peer can make this node's timers run faster than this.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(20);

pub struct Setup<'a> {
    pub me: Member,
    pub cluster: &'a str,
    pub key: &'a Key,
    pub multicast: Option<SocketAddr>,
    pub offer: Terms,
    /// No earlier run committed to a sequence above this.
    pub reserved: RingSeq,
}

#[derive(Debug)]
pub enum Event<P: Policy> {
    /// A node that restarted is in both lists.
    Installed {
        ring: Arc<Ring>,
        verdict: P::Verdict,
        joined: Vec<NodeId>,
        left: Vec<(NodeId, Departure)>,
    },
    Message {
        from: NodeId,
        message: P::Message,
    },
    Stalled(Duration),
    Rejected(Rejected),
}

/// This node's ring sequences, and what its disk says of them.
struct Sequences {
    committed: RingSeq,
    /// The highest that a proposer has asked it to reserve.
    wanted: RingSeq,
    reserved: RingSeq,
    disk_sick: bool,
}

pub struct Totem<P: Policy> {
    me: Member,
    transport: Transport,
    peers: BTreeMap<NodeId, Peer<P::Card>>,
    sequences: Sequences,

    ring: Arc<Ring>,
    position: usize,
    /// `None` in the ring that a node starts in.
    verdict: Option<P::Verdict>,
    ring_passes: bool,
    promises: Promises,
    /// The promise that this node gives. It counts none for longer, since a restart waits no longer for its holders.
    offer: Terms,
    /// When quorum ends, as the policy reckons it from the promises held.
    lease: BootTime,
    /// It has stopped claiming to lead this ring.
    resigned: bool,
    wants_new_ring: bool,

    following: Following,
    carrier: Option<Carrier>,
    probing: Probing,
    candidacy: Candidacy,
    attempt: Option<Attempt<P::Card>>,
    invitation: Option<Invitation>,
    doubt: Option<Doubt>,
    commitment: Option<Commitment>,

    order: Order,
    /// With the receivers that it has yet to be sealed for.
    train: Train,

    /// Numbers token rounds and attempts. It starts at random, so nothing meant for an earlier run fits.
    serial: u64,
    /// A proposer takes part in its own ring through the same messages as the others.
    to_self: VecDeque<Message<P>>,
    events: VecDeque<Event<P>>,
    scratch: Vec<u8>,
    deadline: BootTime,
    stopped: bool,
}

impl<P: Policy> Totem<P> {
    /// Starts in a ring of this node alone, which never passes.
    pub fn new(setup: Setup<'_>, now: BootTime) -> Self {
        let Setup { me, reserved, offer, .. } = setup;
        let mut transport = Transport::new(me.id, me.incarnation, setup.cluster, offer.timeout().max(SHORTEST_TIMEOUT));
        transport.set_keys(setup.key, &[]);
        transport.multicast = setup.multicast;
        let id = RingId { seq: reserved.after(1), representative: me.id };
        let ring = Arc::new(Ring { id, members: vec![me], leader: None });
        let mut promises = Promises::default();
        promises.install(None, &ring);
        Self {
            me,
            serial: u64::from(transport.rng.u32(..)),
            order: Order::new(now, me.id, ring.clone(), transport.timeout),
            train: Train::default(),
            transport,
            peers: BTreeMap::new(),
            sequences: Sequences { committed: id.seq, wanted: id.seq, reserved, disk_sick: false },
            ring,
            position: 0,
            verdict: None,
            ring_passes: false,
            promises,
            offer,
            lease: BootTime(0),
            resigned: false,
            wants_new_ring: false,
            following: Following::new(now),
            carrier: None,
            probing: Probing::new(now),
            candidacy: Candidacy::new(me.id),
            attempt: None,
            invitation: None,
            doubt: None,
            commitment: None,
            to_self: VecDeque::new(),
            events: VecDeque::new(),
            scratch: Vec::new(),
            deadline: now,
            stopped: false,
        }
    }

    /// To be called before each input. A node that finds that it was itself stalled accuses nobody.
    pub fn begin_input(&mut self, now: BootTime) {
        let late = now - self.deadline;
        if late > self.timeout() / 8 {
            self.excuse_peers(now, late);
            self.deadline = now;
            self.transport.counters.longest_stall = self.transport.counters.longest_stall.max(late);
            self.events.push_back(Event::Stalled(late));
        }
    }

    fn excuse_peers(&mut self, now: BootTime, span: Duration) {
        self.peers.values_mut().for_each(|peer| peer.excuse(now, span));
        self.following.excuse(now, span);
        self.probing.hold_asks(now + self.timeout() / 20);
        self.candidacy.excuse(now, span);
        if let Some(attempt) = &mut self.attempt {
            attempt.excuse(now, span);
        }
        if let Some(carrier) = &mut self.carrier {
            carrier.hurry(now);
        }
    }

    /// Returns whether it may have concerned more than ordered delivery.
    pub fn handle_packet(&mut self, now: BootTime, from: SocketAddr, packet: &mut [u8], policy: &mut P) -> bool {
        if self.stopped {
            return false;
        }
        let unaddressed = self.answers_calls_to_all(now);
        let promised = |id| {
            let peer = self.peers.get(&id).filter(|peer| peer.stopped_at.is_none())?;
            let position = self.ring.position(id).filter(|&at| self.ring.members[at].incarnation == peer.incarnation);
            Some(position.is_some_and(|position| now < self.promises.given_until(position)))
        };
        match self.transport.open(now, from, packet, Welcome { unaddressed, promised }) {
            Opened::Nothing | Opened::Payload(_, Channel::Handshake, _) => {}
            Opened::Payload(origin, Channel::Order, payload) => {
                self.order.handle_packet(now, origin.node, payload);
                return false;
            }
            Opened::Greeted(id, incarnation) => {
                self.meet(id, incarnation);
                self.greet(now, id, policy);
            }
            Opened::Payload(origin, Channel::Control, payload) => self.decode(now, from, origin, payload, policy),
            Opened::Payload(origin, Channel::Chunk, payload) => {
                if let Some(whole) = self.transport.handle_chunk(now, origin, payload) {
                    self.decode(now, from, origin, &whole, policy);
                }
            }
        }
        true
    }

    fn decode(&mut self, now: BootTime, from: SocketAddr, origin: Origin, payload: &[u8], policy: &mut P) {
        match codec::decode(payload) {
            Ok(message) => self.handle_message(now, origin, message, policy),
            Err(codec::Unreadable::Newer) => {}
            Err(codec::Unreadable::Malformed) => {
                self.transport.reject(now, Rejection::Rubbish, from, Some(origin.node))
            }
        }
    }

    fn handle_message(&mut self, now: BootTime, origin: Origin, message: Message<P>, policy: &mut P) {
        let from = origin.node;
        if self.peers.get(&from).is_some_and(|peer| peer.stopped_at.is_some()) {
            return;
        }
        match message {
            Message::Token(token) => self.handle_token(now, origin, token, policy),
            Message::Return(returned) => self.handle_return(now, origin, returned),
            Message::Ping(ping) => self.handle_ping(now, origin, ping, policy),
            Message::Pong(pong) => self.handle_pong(now, origin, pong, policy),
            Message::Invite(invite) => self.handle_invite(now, from, invite, policy),
            Message::Commit { attempt, seq, leader } => self.handle_commit(now, from, attempt, seq, leader, policy),
            Message::Reply { attempt, stance, standing } => self.handle_reply(now, from, attempt, stance, standing),
            Message::Install { ring, verdict, token } => {
                self.handle_install(now, ring, verdict, policy);
                token.into_iter().for_each(|token| self.handle_token(now, origin, token, policy));
            }
            Message::Cancel { attempt } => self.end_attempts_below(from, attempt.saturating_add(1)),
            Message::Goodbye => {
                if let Some(incarnation) = self.peers.get(&from).map(|peer| peer.incarnation) {
                    self.note_stop(now, from, incarnation);
                }
            }
            Message::Upper(message) => self.events.push_back(Event::Message { from, message }),
        }
    }

    /// Does all that is due. To be called after each input, and when `deadline` comes.
    pub fn advance(&mut self, now: BootTime, policy: &mut P) {
        // One part's work may make another's due; a few passes always settle it.
        for _ in 0..16 {
            if self.stopped {
                return;
            }
            self.tend_following(now);
            self.tend_carrying(now, policy);
            self.tend_probing(now, policy);
            self.tend_candidacy(now, policy);
            self.tend_attempt(now, policy);
            self.tend_invitation(now, policy);
            let talked = !self.to_self.is_empty();
            while let Some(message) = self.to_self.pop_front() {
                self.handle_message(now, Origin { node: self.me.id, link: 0 }, message, policy);
            }
            self.deadline = self.next_deadline();
            if now < self.deadline && !talked {
                return;
            }
        }
        self.deadline = self.deadline.max(now + self.timeout() / 1000);
    }

    fn next_deadline(&self) -> BootTime {
        let carrying = self.carrier.as_ref().map_or(self.following.takeover_at, Carrier::deadline);
        let attempt = self.attempt.as_ref().map_or(BootTime::NEVER, Attempt::deadline);
        let invitation = self.invitation.as_ref().map_or(BootTime::NEVER, Invitation::deadline);
        carrying.min(attempt).min(invitation).min(self.probing_deadline()).min(self.candidacy.deadline())
    }

    pub fn deadline(&self) -> BootTime {
        self.deadline
    }

    pub fn poll_transmit(&mut self, now: BootTime, transmit: &mut Transmit) -> bool {
        self.transport.poll_transmit(transmit) || self.poll_train(now, transmit)
    }

    pub fn poll_event(&mut self) -> Option<Event<P>> {
        self.events.pop_front().or_else(|| self.transport.rejections.pop_front().map(Event::Rejected))
    }

    /// Sends a message of the policy's own, of any size, with no guarantee of delivery.
    pub fn send_upper(&mut self, now: BootTime, to: &[NodeId], route: Route, message: P::Message) {
        self.send(now, to, route, Message::Upper(message));
    }

    fn send(&mut self, now: BootTime, to: &[NodeId], route: Route, message: Message<P>) {
        if to.is_empty() {
            return;
        }
        tracing::trace!("to {to:?}: {message:?}");
        let others: Vec<NodeId>;
        let includes_self = to.contains(&self.me.id);
        let remote = if includes_self {
            others = to.iter().copied().filter(|id| *id != self.me.id).collect();
            &others
        } else {
            to
        };
        if !remote.is_empty() {
            self.encode(&message);
            self.transport.send(now, remote, route, &self.scratch);
            self.scratch.clear();
            self.scratch.shrink_to(4096);
        }
        if includes_self {
            self.to_self.push_back(message);
        }
    }

    fn multicast(&mut self, link: u8, message: &Message<P>) {
        tracing::trace!("to the group: {message:?}");
        self.encode(message);
        self.transport.multicast(link, &self.scratch);
    }

    fn encode(&mut self, message: &Message<P>) {
        self.scratch.clear();
        codec::append(message, &mut self.scratch);
    }

    /// Releases the promises made to this incarnation, which then falls silent. It must already read as inquorate.
    pub fn say_goodbye(&mut self, now: BootTime) {
        let recent = |peer: &Peer<P::Card>| peer.answered_within(now, self.timeout());
        let told = self.peers.iter().filter(|(id, peer)| self.ring.contains(**id) || recent(peer));
        let told: Vec<NodeId> = told.map(|(id, _)| *id).collect();
        // Nothing acknowledges it, and each lost goodbye costs a timeout.
        for _ in 0..3 {
            self.send(now, &told, Route::AllLinks, Message::Goodbye);
        }
        (self.stopped, self.deadline) = (true, BootTime::NEVER);
    }

    pub fn set_addresses(&mut self, now: BootTime, addresses: BTreeMap<NodeId, Vec<Vec<SocketAddr>>>) {
        self.transport.set_addresses(addresses);
        self.probing.wake(now);
    }

    pub fn set_keys(&mut self, sealing: &Key, also_accepted: &[&Key]) {
        self.transport.set_keys(sealing, also_accepted);
    }

    pub fn set_offer(&mut self, offer: Terms) {
        self.offer = offer;
    }

    pub fn set_lease(&mut self, until: BootTime) {
        self.lease = until;
    }

    pub fn set_disk(&mut self, reserved: RingSeq, sick: bool) {
        (self.sequences.reserved, self.sequences.disk_sick) = (reserved, sick);
    }

    /// Binds this node to every member until then, for promises that an earlier run may have made.
    pub fn promise_members(&mut self, until: BootTime) {
        (0..self.ring.members.len()).for_each(|position| self.promises.give(position, until));
    }

    /// Forgets every promise held, and counts none later that was asked for until now. For when the clock stood still.
    pub fn drop_held_promises(&mut self, now: BootTime) {
        self.promises.void_all(now);
    }

    /// The policy's judgement may have changed.
    pub fn reconsider(&mut self, now: BootTime) {
        self.candidacy.plan_by(now);
        if let Some(attempt) = &mut self.attempt {
            attempt.recheck();
        }
    }

    /// Asks for a new ring, even of the same members, so that a leader is chosen again.
    pub fn ask_for_new_ring(&mut self, now: BootTime, policy: &P) {
        if !std::mem::replace(&mut self.wants_new_ring, true) {
            self.candidacy.plan_by(now);
            self.ping(now, &[self.ring.id.representative], probe::Purpose::Survey, policy);
        }
    }

    /// Leaves a member out for a while, because it holds the others up. That is no fault of one that was out of reach
    /// until lately: it will catch up, or be dropped as silent.
    pub fn shun(&mut self, now: BootTime, id: NodeId) {
        let timeout = self.timeout();
        let until = now + timeout * 3 + self.offer.grace();
        let others = self.ring.members.iter().filter(|it| it.id != id).filter_map(|it| self.peers.get(&it.id));
        let lossy = others.clone().filter(|peer| peer.has_lost_within(now, timeout * 2));
        if lossy.count() * 2 > others.count() {
            // Most paths from here lose packets, so the sick one is this node.
            return;
        }
        if let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.has_kept_answering(now, timeout)) {
            peer.shunned_until = until;
            self.candidacy.plan_by(now);
        }
    }

    /// The timeout that paces this ring: the shortest that any member offers.
    pub fn timeout(&self) -> Duration {
        self.transport.timeout
    }

    fn set_pace(&mut self, now: BootTime, timeout: Duration) {
        let before = std::mem::replace(&mut self.transport.timeout, timeout.max(SHORTEST_TIMEOUT));
        if self.timeout() < before {
            // Silence that was normal at the old pace must not count at the new.
            self.peers.values_mut().for_each(|peer| peer.excuse(now, before));
            self.probing.wake(now);
        }
    }

    fn meet(&mut self, id: NodeId, incarnation: Incarnation) -> &mut Peer<P::Card> {
        let peer = self.peers.entry(id).or_insert_with(|| Peer::new(incarnation));
        if peer.incarnation != incarnation {
            *peer = Peer::new(incarnation);
        }
        peer
    }

    /// A peer's position, if the incarnation that now speaks for its id is the one in the ring.
    pub fn member_position(&self, id: NodeId) -> Option<usize> {
        let position = self.ring.position(id)?;
        let current = |peer: &Peer<P::Card>| peer.incarnation == self.ring.members[position].incarnation;
        (id == self.me.id || self.peers.get(&id).is_some_and(current)).then_some(position)
    }

    fn note_stop(&mut self, now: BootTime, id: NodeId, incarnation: Incarnation) {
        if let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.incarnation == incarnation) {
            peer.stopped_at.get_or_insert(now);
        }
        self.withdraw_if(|invitation| invitation.proposer == id);
        let position = self.ring.position(id).filter(|&at| self.ring.members[at].incarnation == incarnation);
        if let Some(position) = position.filter(|&at| at != self.position && !self.promises.is_released(at)) {
            self.promises.release(position);
            self.lose_carrier(now, id);
            self.reconsider(now);
        }
    }

    fn is_anchored(&self, now: BootTime) -> bool {
        // Witnesses that are quorate by themselves still need a representative, which can only come from outside.
        self.ring_passes && now < self.lease && (!self.me.witness || self.is_fed(now))
    }

    fn is_unsettled(&self) -> bool {
        let committing = self.invitation.as_ref().is_some_and(Invitation::is_committing);
        self.wants_new_ring || (!committing && (self.resigned || self.is_committed_beyond_ring()))
    }

    fn standing(&self, now: BootTime, policy: &P) -> Standing<P::Card> {
        Standing {
            ring: self.ring.id,
            committed: self.sequences.committed,
            reserved: self.sequences.reserved,
            score: self.followed_score(now, None).unwrap_or(Candidacy::nobody(self.me.id)),
            anchored: self.is_anchored(now),
            unsettled: self.is_unsettled(),
            disk_sick: self.sequences.disk_sick,
            witness: self.me.witness,
            card: policy.card(now),
        }
    }

    /// A ring above all that this node committed to leaves it out, so that member has waited out its promise; and if
    /// the ring is quorate, so have enough others. This changes something only if this node's clock stood still.
    fn notice_later_ring(&mut self, now: BootTime, id: NodeId, its_ring: RingId, quorate: bool) {
        if its_ring.seq > self.sequences.committed
            && let Some(position) = self.member_position(id)
        {
            if quorate { self.promises.void_all(now) } else { self.promises.void(now, position) }
        }
    }

    fn note_standing(&mut self, now: BootTime, id: NodeId, standing: Standing<P::Card>) {
        self.notice_later_ring(now, id, standing.ring, standing.anchored);
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let before = peer.standing.as_ref();
        if before.is_some_and(|before| (standing.committed, standing.ring.seq) < (before.committed, before.ring.seq)) {
            return;
        }
        let newly_unsettled = standing.unsettled && before.is_none_or(|before| !before.unsettled);
        let may_pass_now = !self.ring_passes && before.is_some_and(|before| before.card != standing.card);
        if self.carrier.is_some() && (newly_unsettled || may_pass_now) && self.ring.contains(id) {
            self.candidacy.plan_by(now + self.transport.timeout / 1000);
        }
        peer.standing = Some(standing);
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
