//! Ring membership. `Totem` routes each input to the parts below, which own their state, and applies what they return.
//!
//! A node has no single state, because promises must be renewed whatever else goes on. Safety (G1) rests on
//! `crate::promise`, `token`, `lease`, `acceptor`, and the `proposer`'s wait for every commitment. `health`,
//! `discovery`, `survey`, `mesh`, `nearness` and `choose` only decide which ring to try, and cannot reach a promise.

mod acceptor;
mod choose;
mod discovery;
mod health;
mod interface;
mod lease;
mod mesh;
mod nearness;
mod network;
mod peers;
mod proposer;
mod sighting;
mod survey;
#[cfg(test)]
mod tests;
mod token;
mod view;
mod wire;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use acceptor::{Acceptor, AttemptId, Sequences};
use choose::Own;
use discovery::{Discovery, Searcher};
pub use interface::{Event, Setup};
use lease::Lease;
use nearness::Nearness;
use network::Network;
use peers::Peers;
use proposer::Proposer;
use survey::Survey;
use token::{Notice, Receipt, Tokens};
use view::View;
use wire::{Invite, Message, PeerStatus, Ping, Pong, Reply, Return, Score, Stance, Token};

use crate::promise::Promises;
use crate::timing::{SMALL_CLUSTER, Timing};
use crate::transport::{Channel, Contact, Opened, Origin, Route, Transport, Welcome};
use crate::{
    BootTime, Counters, Cut, Held, Incarnation, Key, KeyId, LinkReport, Member, NodeId, Order, Policy, Rejected, Ring,
    RingId, RingSeq, Sighting, Terms, Transfer, Transmit,
};

/// One part's work may make another's due, but never for this many passes.
const MAX_PASSES: usize = 16;

/// Why a ping is sent: to test a path, to be probed in return as well, or also for a promise.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Survey,
    Seek,
    Ask,
}

pub struct Totem<P: Policy> {
    view: View,
    /// `None` in the ring that a node starts in.
    verdict: Option<P::Verdict>,
    wants_new_ring: bool,
    network: Network<P>,
    peers: Peers<P::VoterState>,
    promises: Promises,
    tokens: Tokens,
    lease: Lease,
    acceptor: Acceptor,
    proposer: Proposer<P>,
    discovery: Discovery,
    survey: Survey,
    nearness: Nearness,
    order: Order,
    events: VecDeque<Event<P>>,
    deadline: BootTime,
    stopped: bool,
}

impl<P: Policy> Totem<P> {
    /// Starts in a ring of this node alone, which never passes.
    pub fn new(setup: Setup<'_>, now: BootTime) -> Self {
        let Setup { me, reserved, offer, .. } = setup;
        let timing = Timing::new(offer.timeout());
        let mut transport = Transport::new(me.id, me.incarnation, setup.cluster, timing);
        transport.set_keys(setup.key, &[]);
        transport.multicast = setup.multicast;
        transport.witness = me.witness;
        let id = RingId { seq: reserved.after(1), representative: me.id };
        let ring = Arc::new(Ring { id, members: vec![me], leader: None });
        // Rounds and attempts are numbered from here, so that nothing meant for an earlier run fits.
        let serial = u64::from(transport.rng.u32(..)) + 2;
        Self {
            view: View { me, ring: ring.clone(), position: 0, passes: false, timing },
            verdict: None,
            wants_new_ring: false,
            network: Network::new(me.id, transport, ring.clone()),
            peers: Peers::new(),
            tokens: Tokens::new(now, serial),
            promises: Promises::new(&ring, offer),
            lease: Lease::default(),
            acceptor: Acceptor::new(id.seq, reserved),
            proposer: Proposer::new(me.id, serial),
            discovery: Discovery::new(now),
            survey: Survey::default(),
            nearness: Nearness::default(),
            order: Order::new(now, me.id, ring, timing.timeout),
            events: VecDeque::new(),
            deadline: now,
            stopped: false,
        }
    }

    // Inputs.

    /// To be called before each input. A node that finds that it was itself stalled accuses nobody.
    pub fn begin_input(&mut self, now: BootTime) {
        let late = now - self.deadline;
        if late > self.view.timing.stall() {
            self.peers.excuse(now, late);
            self.tokens.excuse(now, late);
            self.lease.put_off_asking(now + self.view.timing.ask_gap());
            self.proposer.excuse(now, late);
            self.deadline = now;
            self.network.transport.counters.longest_stall = self.counters().longest_stall.max(late);
            self.events.push_back(Event::Stalled(late));
        }
    }

    /// Returns whether it may have concerned more than the streams.
    pub fn handle_packet(&mut self, now: BootTime, from: SocketAddr, packet: &mut [u8], policy: &mut P) -> bool {
        if self.stopped {
            return false;
        }
        let unaddressed = self.answers_multicast(now);
        let promised = |id| {
            let peer = self.peers.get(id).filter(|peer| peer.stopped_at.is_none())?;
            // A member that has just joined is promised only with the next tokens, but its twin must wait all the same.
            let is_new = self.view.passes && now < peer.health.trusted_at() + self.view.timing.lately();
            Some(self.peers.position(&self.view, id).is_some_and(|at| is_new || now < self.promises.given_until(at)))
        };
        match self.network.transport.open(now, from, packet, Welcome { unaddressed, promised }) {
            Opened::Nothing | Opened::Payload(_, Channel::Handshake, _) => {}
            Opened::Payload(origin, Channel::Order, payload) => {
                if !self.network.bulk.handle_packet(now, self.view.timing, origin.node, payload) {
                    self.order.handle_packet(now, origin.node, payload);
                    return false;
                }
                let mut has_message = false;
                while let Some(whole) = self.network.bulk.poll_message(now, origin.node) {
                    self.decode(now, from, origin, &whole, policy);
                    has_message = true;
                }
                return has_message;
            }
            Opened::Greeted(id, incarnation) => {
                self.peers.meet(id, incarnation);
                self.ping(now, &[id], Purpose::seek_if(self.tokens.is_sending()), policy);
            }
            Opened::Payload(origin, Channel::Control, payload) => self.decode(now, from, origin, payload, policy),
            Opened::Payload(origin, Channel::Chunk, payload) => {
                if let Some(whole) = self.network.transport.handle_chunk(now, origin, payload) {
                    self.decode(now, from, origin, &whole, policy);
                }
            }
        }
        true
    }

    /// Does all that is due. To be called after each input, and when `deadline` comes.
    pub fn advance(&mut self, now: BootTime, policy: &mut P) {
        let settled = self.stopped || (0..MAX_PASSES).any(|_| self.advance_once(now, policy));
        assert!(settled, "membership still has work after {MAX_PASSES} passes");
    }

    /// Sends a message of the policy's own to any node, with no guarantee of delivery.
    pub fn send_upper(&mut self, now: BootTime, to: &[NodeId], route: Route, message: P::Message) {
        self.network.send(now, to, route, Message::Upper(message));
    }

    /// The same for members of the installed ring, and of any size.
    pub fn send_to_members(&mut self, now: BootTime, to: &[NodeId], route: Route, message: P::Message) {
        self.network.send_to_members(now, to, route, Message::Upper(message));
    }

    /// Releases the promises made to this incarnation, which then falls silent. It must already read as inquorate.
    pub fn say_goodbye(&mut self, now: BootTime) {
        let concerned = self.peers.iter().filter(|(id, peer)| {
            self.view.ring.contains(*id) || peer.health.answered_within(now, self.view.timing.timeout)
        });
        let told: Vec<NodeId> = concerned.map(|(id, _)| id).collect();
        (0..crate::timing::GOODBYES).for_each(|_| self.network.send(now, &told, Route::AllLinks, Message::Goodbye));
        (self.stopped, self.deadline) = (true, BootTime::NEVER);
    }

    pub fn set_addresses(&mut self, now: BootTime, addresses: BTreeMap<NodeId, Vec<Vec<SocketAddr>>>) {
        self.network.transport.set_addresses(addresses);
        self.discovery.wake(now);
    }

    pub fn set_link_priorities(&mut self, priorities: &[u8]) {
        self.network.transport.set_link_priorities(priorities);
    }

    pub fn set_keys(&mut self, sealing: &Key, also_accepted: &[&Key]) {
        self.network.transport.set_keys(sealing, also_accepted);
    }

    pub fn set_offer(&mut self, offer: Terms) {
        self.promises.set_offer(offer);
    }

    pub fn set_lease(&mut self, until: BootTime) {
        self.lease.set(until);
    }

    pub fn set_disk(&mut self, reserved: RingSeq, sick: bool) {
        self.acceptor.set_disk(reserved, sick);
    }

    /// Binds this node to every member until then, for promises that an earlier run may have made.
    pub fn promise_members(&mut self, until: BootTime) {
        self.promises.give_all(until);
    }

    /// Forgets every promise held, and counts none later that was asked for until now. For when the clock stood still.
    pub fn drop_held_promises(&mut self, now: BootTime) {
        self.promises.void_all(now);
    }

    /// The policy's judgement may have changed.
    pub fn reconsider(&mut self, now: BootTime) {
        self.proposer.reconsider(now);
    }

    /// Asks for a new ring, even of the same members, so that a leader is chosen again.
    pub fn ask_for_new_ring(&mut self, now: BootTime, policy: &P) {
        if !std::mem::replace(&mut self.wants_new_ring, true) {
            self.proposer.choose_by(now);
            self.ping(now, &[self.view.ring.id.representative], Purpose::Survey, policy);
        }
    }

    /// Leaves a member out for a while, if it is to blame for holding the others up.
    pub fn shun(&mut self, now: BootTime, id: NodeId) {
        if self.peers.shun(now, &self.view, id, self.promises.offer().grace()) {
            self.proposer.choose_by(now);
        }
    }

    // Outputs.

    /// Group messages go only when nothing of membership's own waits, so that no token is ever behind them.
    pub fn poll_transmit(&mut self, now: BootTime, transmit: &mut Transmit) -> bool {
        self.network.transport.poll_transmit(transmit)
            || (!self.stopped && self.network.poll_batch(now, &self.view, &self.peers, &mut self.order, transmit))
    }

    /// Orders and delivers group messages, and shuns a member that holds them up. To be called whenever
    /// `poll_transmit` runs dry, until this gives false.
    pub fn advance_order(&mut self, now: BootTime) -> bool {
        self.order.set_timeout(self.timeout());
        if !self.stopped && self.order.advance(now) {
            return true;
        }
        while let Some(id) = self.order.poll_stuck() {
            self.shun(now, id);
            self.deadline = self.deadline.min(self.proposer.deadline());
        }
        false
    }

    pub fn poll_event(&mut self) -> Option<Event<P>> {
        self.events.pop_front().or_else(|| self.network.transport.rejections.pop_front().map(Event::Rejected))
    }

    pub fn order(&mut self) -> &mut Order {
        &mut self.order
    }

    pub fn deadline(&self) -> BootTime {
        self.deadline
    }

    /// When `poll_transmit`, `advance_order` or `advance` has work on behalf of the streams.
    pub fn delivery_deadline(&self) -> BootTime {
        let streams = self.order.deadline().min(self.network.bulk.deadline());
        if self.stopped { BootTime::NEVER } else { streams.min(self.deadline) }
    }

    pub fn me(&self) -> Member {
        self.view.me
    }

    pub fn ring(&self) -> &Arc<Ring> {
        &self.view.ring
    }

    /// The timeout that paces this ring: the shortest that any member offers.
    pub fn timeout(&self) -> Duration {
        self.view.timing.timeout
    }

    /// A peer's position, if the incarnation that now speaks for its id is the one in the ring.
    pub fn member_position(&self, id: NodeId) -> Option<usize> {
        self.peers.position(&self.view, id)
    }

    /// Whether this node, though named as the ring's leader, has stopped claiming to be.
    pub fn has_resigned(&self) -> bool {
        self.acceptor.has_resigned()
    }

    /// Once true, the installed ring may change nothing that this node has stated for the next.
    pub fn is_committed_beyond_ring(&self) -> bool {
        self.acceptor.is_committed_beyond(&self.view)
    }

    /// The highest sequence that this node may be about to commit to.
    pub fn wanted_seq(&self) -> RingSeq {
        self.acceptor.sequences().wanted
    }

    /// The promise held from each member, by position. This node's own never ends.
    pub fn held(&self) -> impl Iterator<Item = Held> + '_ {
        let own = Held { until: BootTime::NEVER, stop_by: BootTime::NEVER };
        (0..self.view.size()).map(move |at| if at == self.view.position { own } else { self.promises.held(at) })
    }

    /// Changes whenever `held` does.
    pub fn held_revision(&self) -> u64 {
        self.promises.revision()
    }

    /// Whether the member at this position is this node, or has not stopped, restarted or gone quiet.
    pub fn is_answering(&self, now: BootTime, position: usize) -> bool {
        let peer = self.peers.of(&self.view.ring.members[position]).filter(|_| !self.promises.is_released(position));
        position == self.view.position
            || peer.is_some_and(|it| now < it.health.trusted_at() + self.view.timing.answering())
    }

    /// A key that some peer seals with, and that this node only accepts.
    pub fn other_key_in_use(&self) -> Option<KeyId> {
        self.network.transport.other_key_in_use
    }

    /// When that member last acknowledged more of a long message.
    pub fn transfer_moved_at(&self, id: NodeId) -> BootTime {
        self.network.bulk.progress_at(id)
    }

    /// The long message that is on its way to a member, or for this node itself from `source`.
    pub fn transfer_to(&self, id: NodeId, source: NodeId) -> Option<Transfer> {
        if id == self.view.me.id { self.network.bulk.transfer_from(source) } else { self.network.bulk.transfer_to(id) }
    }

    pub fn counters(&self) -> Counters {
        self.network.transport.counters
    }

    /// For each cause that an operator can fix, the last packet that was ignored lately.
    pub fn ignored(&self, now: BootTime) -> Vec<Rejected> {
        let last = self.network.transport.last_rejected.values();
        last.filter(|(_, at)| now < *at + self.view.timing.report()).map(|(rejected, _)| *rejected).collect()
    }

    pub fn cuts(&self) -> &[Cut] {
        self.tokens.last().map_or(&[], |token| &token.cuts)
    }

    /// The members whose disks are sick. Tokens tell every member of the others'.
    pub fn sick_disks(&self) -> Vec<NodeId> {
        let told = |at| self.tokens.last().is_some_and(|token| token.sick_disks.contains(at));
        let sick = |&at: &usize| if at == self.view.position { self.acceptor.sequences().disk_sick } else { told(at) };
        (0..self.view.size()).filter(sick).map(|at| self.view.id_at(at)).collect()
    }

    /// Members that the multicast group does not reach. Only a token sender knows.
    pub fn multicast_missing(&self) -> Vec<NodeId> {
        let known = self.network.transport.multicast.is_some() && self.tokens.is_sending();
        self.view.ring.ids().filter(|id| known && self.peers.is(*id, |peer| !peer.hears_multicast)).collect()
    }

    /// Every other node that has an address or was heard.
    pub fn contacts(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.network.transport.contacts.keys().copied()
    }

    /// Whether packets under the key have lately come in that node's name, though it has not answered a challenge.
    pub fn is_called_by(&self, now: BootTime, id: NodeId) -> bool {
        let challenged = self.network.transport.contacts.get(&id).and_then(|contact| contact.challenged_since());
        challenged.is_some_and(|(_, last)| now < last + self.view.timing.report())
    }

    /// A member in whose name another daemon calls. It takes a while to tell a twin from a restart.
    pub fn contested_member(&self, now: BootTime) -> Option<NodeId> {
        let (contacts, since) = (&self.network.transport.contacts, now - self.view.timing.lately());
        self.view.ring.ids().find(|id| contacts.get(id).is_some_and(|contact| contact.has_rival(since)))
    }

    pub fn voter_state_of(&self, id: NodeId) -> Option<&P::VoterState> {
        self.peers.status(id).map(|status| &status.voter_state)
    }

    pub fn links(&self, id: NodeId) -> Vec<LinkReport> {
        sighting::links(&self.network.transport, id, self.order.packet_size(id))
    }

    pub fn sighting(&self, now: BootTime, id: NodeId, policy: &P) -> Sighting {
        sighting::sighting(now, &self.view, &self.network.transport, &self.peers, id, policy.needs_full_mesh())
    }

    // Messages.

    fn decode(&mut self, now: BootTime, from: SocketAddr, origin: Origin, payload: &[u8], policy: &mut P) {
        if let Some(message) = self.network.decode(now, from, origin, payload) {
            self.handle_message(now, origin, message, policy);
        }
    }

    fn handle_message(&mut self, now: BootTime, origin: Origin, message: Message<P>, policy: &mut P) {
        let from = origin.node;
        if !self.peers.hear(now, from) {
            return;
        }
        if let Some(status) = message.status().filter(|_| from != self.view.me.id) {
            policy.hear(now, from, &status.voter_state);
        }
        match message {
            Message::Token(token) => self.handle_token(now, origin, token, policy),
            Message::Return(returned) => self.handle_return(now, origin, returned, policy),
            Message::Ping(ping) => self.handle_ping(now, origin, ping, policy),
            Message::Pong(pong) => self.handle_pong(now, origin, pong, policy),
            Message::Invite(invite) => self.handle_invite(now, from, invite, policy),
            Message::Commit { attempt, seq, leader } => {
                if let Some(stance) = self.acceptor.handle_commit(now, &self.view, (from, attempt), seq, leader) {
                    self.reply(now, (from, attempt), stance, policy);
                }
            }
            Message::Reply(reply) => {
                if self.proposer.handle_reply(now, self.view.timing, &mut self.peers, from, &reply) {
                    self.note_status(now, from, reply.status);
                }
            }
            Message::Install { ring, verdict, token } => {
                self.install(now, ring, verdict, policy);
                token.into_iter().for_each(|token| self.handle_token(now, origin, token, policy));
            }
            Message::Cancel { attempt } => self.end_attempts_below(from, attempt.saturating_add(1)),
            Message::Goodbye => {
                if let Some(peer) = self.peers.get(from) {
                    self.note_stop(now, from, peer.incarnation);
                }
            }
            Message::Upper(message) => self.events.push_back(Event::Message { from, message }),
        }
    }

    fn handle_token(&mut self, now: BootTime, origin: Origin, token: Token, policy: &P) {
        let (from, ring, round) = (origin.node, token.ring, token.round);
        self.note_ring(now, from, ring, false);
        let sender = self.member_position(from).filter(|_| ring == self.view.ring.id);
        match sender {
            Some(_) if token.multicast => self.discovery.heard_multicast(now),
            None if token.multicast && !self.answers_multicast(now) => return,
            _ => {}
        }
        let mut promise = None;
        if let Some(sender) = sender {
            if self.tokens.is_overtaken(from, &token) {
                return;
            }
            self.end_attempts_below(from, token.first_live_attempt);
            promise = token::promise_listed(now, &self.view, &mut self.promises, &token.listed);
            self.follow_token(now, origin, self.view.ring.members[sender], token, policy);
        }
        if sender.is_none() || from != self.view.ring.id.representative {
            self.discovery.note_seeker(self.searcher(now), &self.view, &mut self.peers, from);
        }
        let hears_multicast = self.discovery.hears_multicast(now, self.view.timing);
        let returned = Return { ring, round, promise, hears_multicast, status: self.status(now, policy) };
        self.network.send(now, &[from], Route::Link(origin.link), Message::Return(returned));
    }

    fn follow_token(&mut self, now: BootTime, origin: Origin, sender: Member, token: Token, policy: &P) {
        if token.heard_on_link.as_ref().unwrap_or(&token.heard).contains(self.view.position) {
            self.network.note_answer(now, origin, None);
        }
        if token.successor == Some(self.view.me.id) {
            self.discovery.gather(now, self.view.timing);
        }
        let receipt = self.tokens.receive(now, &self.view, &mut self.peers, &mut self.promises, &sender, token);
        if !matches!(receipt, Receipt::Repeated) && sender.id != self.view.ring.id.representative {
            self.lease.note_backup_token(now, &self.view);
        }
        if let Receipt::Followed(timing) = receipt {
            self.set_timing(now, timing);
            self.network.free_idle_buffers(now);
            if self.survey.is_due() || self.discovery.is_gathering(now) {
                self.nearness.judge(now, &self.view, &self.peers);
            }
            let heard = self.tokens.heard_by_sender(now, &self.view);
            let contacts = &self.network.transport.contacts;
            let mut targets = self.survey.round(now, &self.view, &self.peers, heard, policy.needs_full_mesh());
            // Else a member would take for silent a node that runs, is kept out, and does not know to call it.
            targets.extend(self.discovery.next_absent(&self.view, &self.peers, contacts, self.survey.is_due().into()));
            targets.retain(|id| contacts.get(id).is_some_and(Contact::has_address));
            self.ping(now, &targets, Purpose::Survey, policy);
        }
    }

    fn handle_return(&mut self, now: BootTime, origin: Origin, returned: Return<P::VoterState>, policy: &P) {
        let mut age = Some((Duration::ZERO, None));
        if let Some(sender) = self.tokens.sender_mut() {
            age = sender.age_of(now, self.view.timing, &returned);
            sender.handle_return(now, &self.view, &mut self.peers, &mut self.promises, origin.node, &returned);
        }
        if let Some((age, round_trip)) = age {
            self.note_answer(now, origin, age, round_trip);
        }
        self.peers.update(origin.node, |peer| peer.hears_multicast = returned.hears_multicast);
        if returned.ring == self.view.ring.id && self.peers.note_if_reverted(&self.view, origin.node, &returned.status)
        {
            self.ask_for_new_ring(now, policy);
        }
        self.note_status(now, origin.node, returned.status);
    }

    fn handle_ping(&mut self, now: BootTime, origin: Origin, ping: Ping<P::VoterState>, policy: &P) {
        let (from, ring) = (origin.node, self.view.ring.id);
        let Some(asker) = self.peers.get(from).map(|peer| peer.incarnation) else { return };
        let (position, its_ring, committed) = (self.member_position(from), ping.status.ring, ping.status.committed);
        self.discovery.note_score(now, &self.view, self.proposer.score(), ping.status.score);
        self.note_status(now, from, ping.status);
        if let Some((status, verdict)) = self.peers.awaiting_install(&self.view, from).zip(self.verdict.as_ref()) {
            let install = Message::Install { ring, verdict: policy.abridge(verdict, &status.voter_state), token: None };
            self.network.send(now, &[from], Route::AllLinks, install);
        }
        if ping.multicast && position.is_some() && its_ring == ring {
            return self.discovery.heard_multicast(now);
        } else if ping.multicast && !self.answers_multicast(now) {
            return;
        } else if ping.seeking {
            self.discovery.note_seeker(self.searcher(now), &self.view, &mut self.peers, from);
        }
        let asked_by = position.filter(|_| ping.asks);
        let promise =
            asked_by.and_then(|at| lease::grant(now, &self.view, &mut self.promises, at, its_ring, committed));
        let pong = Pong { asker, sent: ping.sent, promise, status: self.status(now, policy) };
        self.network.send(now, &[from], Route::Link(origin.link), Message::Pong(pong));
    }

    fn handle_pong(&mut self, now: BootTime, origin: Origin, pong: Pong<P::VoterState>, policy: &P) {
        let (sent, from, t) = (BootTime(pong.sent), origin.node, self.view.timing);
        if pong.asker != self.view.me.incarnation || sent > now || now > sent + t.timeout {
            return;
        }
        let (position, me, score) = (self.member_position(from), self.searcher(now), pong.status.score);
        if let Some((position, terms)) = position.zip(pong.promise) {
            self.promises.hold(position, sent, terms);
        }
        self.discovery.note_score(now, &self.view, self.proposer.score(), score);
        let unproven = self.peers.is(from, |peer| !peer.is_reached(now, &self.view));
        if position.is_none() && unproven && self.discovery.leads_search(me) {
            self.proposer.await_joiners(now, t, if me.contacts > SMALL_CLUSTER { me.contacts } else { me.members });
            self.discovery.probe_by(now + t.probe_gap());
        }
        let first = self.note_answer(now, origin, now - sent, Some(now - sent));
        self.peers.update(from, |peer| peer.health.note_round_trip(now, now - sent, t));
        self.note_status(now, from, pong.status);
        if self.survey.note_answer(from) && policy.needs_full_mesh() {
            // A joiner waits for this news.
            self.ping(now, &[self.view.ring.id.representative], Purpose::Survey, policy);
        }
        if self.peers.is(from, |peer| self.discovery.probes_again(me, peer, position.is_some(), first)) {
            self.ping(now, &[from], Purpose::seek_if(me.sends_tokens), policy);
        }
        let Reverse(backed) = score.candidate;
        if first && me.sends_tokens && position.is_none() && !self.peers.is(backed, |it| it.stopped_at.is_none()) {
            self.ping(now, &[backed], Purpose::Seek, policy);
        }
    }

    fn handle_invite(&mut self, now: BootTime, from: NodeId, invite: Invite, policy: &mut P) {
        let (id, own) = ((from, invite.attempt), from == self.view.me.id);
        if self.acceptor.is_stale(&self.view, &self.peers, from, &invite) {
            return;
        }
        invite.stopped.iter().filter(|it| it.id != from).for_each(|it| self.note_stop(now, it.id, it.incarnation));
        let has_quorum = self.is_in_quorate_ring(now);
        let unwelcome = !own
            && ((has_quorum && self.acceptor.is_closed_to(&self.view, &self.peers, from, &invite))
                || self.backed_score(now, Some(from)) > Some(invite.score)
                || (self.discovery.is_gathering(now)
                    && self.proposer.outbid(
                        &self.own(now, policy),
                        &self.view,
                        &mut self.peers,
                        invite.score,
                        policy,
                    )));
        if unwelcome {
            self.acceptor.withdraw(&mut self.promises, from, u64::MAX);
            return self.reply(now, id, Stance::Refused, policy);
        }
        let is_retired = |member: &Member| self.network.transport.is_retired(member.id, member.incarnation);
        match self.acceptor.accept(now, &self.view, &mut self.promises, (from, invite), has_quorum, is_retired) {
            Ok(true) if !own => self.proposer.abandon(&[]),
            Ok(_) => {}
            Err(stance) => self.reply(now, id, stance, policy),
        }
    }

    // Timers.

    /// True if nothing more is due.
    fn advance_once(&mut self, now: BootTime, policy: &mut P) -> bool {
        if self.tokens.take_over_if_due(now, &self.view) {
            self.discovery.wake(now);
        }
        if now >= self.tokens.deadline() {
            self.send_token(now, policy);
        }
        if now >= self.lease.deadline(&self.view) {
            let asked = self.lease.ask(now, &self.view, &self.promises, self.tokens.most_are_listed());
            self.ping(now, &asked, Purpose::Ask, policy);
            self.discovery.probe_by(now + self.view.timing.ask_gap());
        }
        if now >= self.discovery.deadline() {
            self.probe(now, policy);
        }
        if now >= self.proposer.deadline()
            && let Some((ring, verdict)) =
                self.proposer.advance(&self.own(now, policy), &self.view, &mut self.peers, policy)
        {
            self.install(now, ring, verdict, policy);
        }
        for (to, message) in self.proposer.take_messages() {
            self.network.send(now, &to, Route::AllLinks, message);
        }
        if let Some((id, stance)) = self.acceptor.advance(now, &self.view, &mut self.promises, policy.resigned_by(now))
        {
            self.reply(now, id, stance, policy);
        }
        let mut quiet = true;
        while let Some(message) = self.network.poll_to_self() {
            self.handle_message(now, Origin { node: self.view.me.id, link: 0 }, message, policy);
            quiet = false;
        }
        let ring_choice = self.discovery.deadline().min(self.proposer.deadline()).min(self.acceptor.deadline());
        self.deadline = self.tokens.deadline().min(self.lease.deadline(&self.view)).min(ring_choice);
        quiet && now < self.deadline
    }

    fn send_token(&mut self, now: BootTime, policy: &mut P) {
        let Some(sender) = self.tokens.sender_mut() else { return };
        let (new_round, mut terms) = (sender.is_round_due(now), self.promises.offer());
        if new_round {
            if let Some(shortest) = sender.end_round(&self.view, terms) {
                terms = shortest;
                self.set_timing(now, Timing::new(terms.timeout()));
            }
            self.survey.note_failures(now, &self.view, &self.peers, |_| policy.needs_full_mesh());
            self.nearness.judge(now, &self.view, &self.peers);
            self.proposer.choose(&self.own(now, policy), &self.view, &mut self.peers, policy);
        }
        let Self { view, peers, promises, network, verdict, .. } = self;
        let Some(sender) = self.tokens.sender_mut() else { return };
        if new_round {
            let (score, first_live_attempt) = (self.proposer.score(), self.proposer.first_live_attempt());
            let successor = self.nearness.nearer_member().filter(|_| view.represents());
            let disk_sick = self.acceptor.sequences().disk_sick;
            let notice = Notice { terms, score, first_live_attempt, disk_sick, successor };
            sender.begin_round(now, view, peers, promises, notice);
            network.free_idle_buffers(now);
        }
        sender.send(now, view, peers, promises, network, |voter_state| {
            Some(policy.abridge(verdict.as_ref()?, voter_state))
        });
        if new_round && !view.is_large() {
            self.beacon(now, policy);
        }
    }

    fn probe(&mut self, now: BootTime, policy: &mut P) {
        let (me, heard) = (self.searcher(now), self.tokens.heard_by_sender(now, &self.view));
        let reaches_more = !me.sends_tokens
            && self.proposer.snapshot(&self.own(now, policy), &self.view, &self.peers).reaches_more(policy);
        let contacts = &self.network.transport.contacts;
        let probe = self.discovery.probe(me, &self.view, &self.peers, contacts, heard, reaches_more);
        self.ping(now, &probe.targets, Purpose::seek_if(probe.seeking), policy);
        if probe.multicast {
            self.beacon(now, policy);
        }
        if self.discovery.is_gathering(now) && !me.sends_tokens {
            self.proposer.choose_by(now);
        }
        self.network.forget_strangers(now, &self.view, &mut self.peers);
    }

    // What concerns several parts.

    fn install(&mut self, now: BootTime, id: RingId, verdict: P::Verdict, policy: &P) {
        let Some(verdict) = self.acceptor.awaits_install(id).then(|| policy.complete(verdict)).flatten() else {
            return;
        };
        let Some((new, left)) = self.acceptor.install(&self.view, &self.promises, P::passes(&verdict)) else { return };
        let had_quorum = self.is_in_quorate_ring(now);
        let (old, view) = (std::mem::replace(&mut self.view, new), &self.view);
        let joined = view.ring.members.iter().filter(|it| old.ring.member(it.id) != Some(it));
        let joined: Vec<NodeId> = joined.map(|member| member.id).collect();
        self.peers.install(now, &old, view, &left);
        self.network.install(view, &joined);
        self.promises.install(&old.ring, &view.ring, view.passes, |id| self.peers.has_stopped(id));
        self.lease.begin_ring(now, view, had_quorum, !joined.is_empty());
        self.tokens.begin_ring(now, view, &self.promises);
        self.discovery.begin_ring(now, view.timing);
        self.nearness.begin_ring(now, view, &self.peers);
        self.proposer.begin_ring();
        self.order.install(now, view.ring.clone());
        (self.verdict, self.wants_new_ring) = (Some(verdict.clone()), false);
        let left = left.into_iter().map(|(member, why)| (member.id, why)).collect();
        self.events.push_back(Event::Installed { ring: view.ring.clone(), verdict, joined, left });
    }

    /// True if this is the first answer to the last probe.
    fn note_answer(&mut self, now: BootTime, origin: Origin, age: Duration, round_trip: Option<Duration>) -> bool {
        self.network.note_answer(now, origin, round_trip);
        self.peers.update(origin.node, |peer| peer.health.answered(now, age, self.view.timing)) == Some(true)
    }

    fn note_status(&mut self, now: BootTime, id: NodeId, status: PeerStatus<P::VoterState>) {
        self.note_ring(now, id, status.ring, status.in_quorate_ring);
        if self.peers.note_status(&self.view, id, status) && self.tokens.is_sending() {
            self.proposer.choose_by(now + self.view.timing.moment());
        }
    }

    fn note_ring(&mut self, now: BootTime, id: NodeId, its_ring: RingId, quorate: bool) {
        let committed = self.acceptor.sequences().committed;
        // This node commits to one ring of each sequence, so another with that sequence lacks it too.
        let is_rival = its_ring.seq == committed && committed > self.view.ring.id.seq;
        if (its_ring.seq > committed || (is_rival && !self.acceptor.awaits_install(its_ring)))
            && let Some(position) = self.member_position(id)
        {
            lease::note_left_behind(now, &mut self.promises, position, quorate);
        }
    }

    fn note_stop(&mut self, now: BootTime, id: NodeId, incarnation: Incarnation) {
        self.peers.update(id, |it| it.stopped_at = it.stopped_at.or((it.incarnation == incarnation).then_some(now)));
        self.acceptor.withdraw(&mut self.promises, id, u64::MAX);
        let position = self.view.position_of(id, incarnation);
        if let Some(position) = position.filter(|&at| at != self.view.position && !self.promises.is_released(at)) {
            self.promises.release(position);
            self.tokens.note_stop(now, &self.view, &self.promises, id);
            self.reconsider(now);
        }
    }

    fn end_attempts_below(&mut self, proposer: NodeId, first_live: u64) {
        self.peers.update(proposer, |peer| peer.first_live_attempt = peer.first_live_attempt.max(first_live));
        self.acceptor.withdraw(&mut self.promises, proposer, first_live.saturating_sub(1));
    }

    fn set_timing(&mut self, now: BootTime, timing: Timing) {
        let before = std::mem::replace(&mut self.view.timing, timing).timeout;
        self.network.transport.timing = timing;
        if timing.timeout < before {
            // Silence that was normal at the old pace must not count at the new.
            self.peers.excuse(now, before);
            self.discovery.wake(now);
        }
    }

    // What this node says and knows of itself.

    fn ping(&mut self, now: BootTime, to: &[NodeId], purpose: Purpose, policy: &P) {
        if !to.is_empty() && to != [self.view.me.id] {
            self.network.note_probes(now, &self.view, &mut self.peers, to);
            let (asks, seeking) = (purpose == Purpose::Ask, purpose != Purpose::Survey);
            let ping = Ping { sent: now.0, asks, seeking, multicast: false, status: self.status(now, policy) };
            self.network.send(now, to, Route::AllLinks, Message::Ping(ping));
        }
    }

    /// Pings the multicast group, which both finds unlisted nodes and shows members that the group works.
    fn beacon(&mut self, now: BootTime, policy: &P) {
        if self.network.transport.multicast.is_some() && self.discovery.take_beacon(self.searcher(now)) {
            let status = self.status(now, policy);
            let ping = Message::Ping(Ping { sent: now.0, asks: false, seeking: true, multicast: true, status });
            (0..self.network.transport.links).for_each(|link| self.network.multicast(link, &ping));
        }
    }

    fn reply(&mut self, now: BootTime, (to, attempt): AttemptId, stance: Stance, policy: &P) {
        let status = self.status(now, policy);
        self.network.send(now, &[to], Route::AllLinks, Message::Reply(Reply { attempt, stance, status }));
    }

    fn answers_multicast(&mut self, now: BootTime) -> bool {
        self.discovery.answers_multicast(self.searcher(now), &mut self.network.transport.rng)
    }

    /// Witnesses that are quorate by themselves still need a representative, which can only come from outside.
    fn is_in_quorate_ring(&self, now: BootTime) -> bool {
        self.view.passes
            && self.lease.runs(now)
            && (!self.view.me.witness || self.tokens.is_served(now, self.view.timing))
    }

    /// The best candidate that this node backs, apart from `except`.
    fn backed_score(&self, now: BootTime, except: Option<NodeId>) -> Option<Score> {
        let me = self.view.me.id;
        let own = (self.tokens.is_sending() || self.proposer.is_proposing()).then_some((me, self.proposer.score()));
        let all =
            self.tokens.scores(now, self.view.timing).chain(own).chain(self.acceptor.backed().filter(|it| it.0 != me));
        all.filter(|(id, _)| Some(*id) != except).map(|(_, score)| score).max()
    }

    fn status(&self, now: BootTime, policy: &P) -> PeerStatus<P::VoterState> {
        let Sequences { committed, reserved, disk_sick, .. } = self.acceptor.sequences();
        PeerStatus {
            ring: self.view.ring.id,
            committed,
            reserved,
            score: self.backed_score(now, None).unwrap_or(Score::lowest(self.view.me.id)),
            in_quorate_ring: self.is_in_quorate_ring(now),
            needs_new_ring: self.wants_new_ring || self.acceptor.needs_new_ring(&self.view),
            disk_sick,
            witness: self.view.me.witness,
            unreached: self.survey.unreached().to_vec(),
            distance_ms: self.nearness.distance_ms(),
            voter_state: policy.voter_state(now),
        }
    }

    fn searcher(&self, now: BootTime) -> Searcher {
        let (members, contacts) = (self.view.size(), self.network.transport.contacts.len());
        Searcher { now, timing: self.view.timing, sends_tokens: self.tokens.is_sending(), members, contacts }
    }

    fn own(&self, now: BootTime, policy: &P) -> Own<P::VoterState> {
        Own {
            now,
            status: self.status(now, policy),
            grace: self.promises.offer().grace(),
            is_candidate: self.tokens.is_sending() || self.discovery.is_gathering(now),
            is_new_backup: !self.view.represents() && self.tokens.sender().is_some_and(|it| !it.has_listened()),
            is_lossy: self.peers.is_self_lossy(now, &self.view),
            is_near: self.nearness.nearer_member().is_none(),
            backed: self.backed_score(now, Some(self.view.me.id)),
            heard: self.tokens.heard_by_sender(now, &self.view).cloned(),
            stopped: self.promises.released().clone(),
        }
    }
}

impl Purpose {
    fn seek_if(seeking: bool) -> Self {
        if seeking { Self::Seek } else { Self::Survey }
    }
}
