//! Returning tokens, and standing in when they stop.

use std::collections::BTreeMap;
use std::time::Duration;

use super::probe::CROWD;
use super::wire::{Message, Return, Score, Token};
use super::{Carrier, Totem};
use crate::bitmap::Bitmap;
use crate::transport::{Origin, Route};
use crate::{BootTime, Cut, Member, NodeId, Policy, Ring};

/// The tokens of one carrier.
struct Feed {
    round: u64,
    /// When this node first returned the token of `round`.
    first_returned: Option<BootTime>,
    /// If that token listed this node: when it first sent the return that got it listed.
    listed_for: Option<BootTime>,
    /// The last token that showed the carrier hearing this node.
    fed_at: Option<BootTime>,
    /// When a token last showed that whole rounds had been lost, resends and all, in either direction.
    missed_at: Option<BootTime>,
    score: Score,
    heard: Bitmap,
}

pub struct Following {
    feeds: BTreeMap<NodeId, Feed>,
    /// When this node starts to carry tokens itself, unless one comes first.
    pub takeover_at: BootTime,
    /// How many members would stand in before this one.
    place_in_line: usize,
    /// By the last token of a carrier that comes before this node.
    pub most_are_listed: bool,
    pub cuts: Vec<Cut>,
}

impl Following {
    pub fn new(takeover_at: BootTime) -> Self {
        Self { feeds: BTreeMap::new(), takeover_at, place_in_line: 0, most_are_listed: false, cuts: Vec::new() }
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.takeover_at = self.takeover_at + span;
        for feed in self.feeds.values_mut() {
            feed.fed_at = feed.fed_at.map(|at| (at + span).min(now));
        }
    }

    fn live(&self, now: BootTime, timeout: Duration) -> impl Iterator<Item = (NodeId, &Feed)> {
        let live = move |feed: &Feed| feed.fed_at.is_some_and(|at| now < at + timeout / 4);
        self.feeds.iter().filter(move |(_, feed)| live(feed)).map(|(id, feed)| (*id, feed))
    }

    pub fn is_patchy(&self, now: BootTime, timeout: Duration, carrier: NodeId) -> bool {
        self.feeds.get(&carrier).and_then(|feed| feed.missed_at).is_some_and(|at| now < at + timeout * 2)
    }

    pub fn scores(&self, now: BootTime, timeout: Duration) -> impl Iterator<Item = (NodeId, Score)> {
        self.live(now, timeout).map(|(id, feed)| (id, feed.score))
    }
}

/// Who carries before whom. After the representative the order is a shuffle, so that the failure of a whole rack or
/// range of ids is unlikely to take the first few.
fn precedence(ring: &Ring, member: &Member) -> (bool, bool, u64) {
    let shuffled = fastrand::Rng::with_seed(ring.id.seq.0 << 32 ^ u64::from(member.id.get())).u64(..);
    (member.id != ring.id.representative, member.witness, shuffled)
}

impl<P: Policy> Totem<P> {
    pub(super) fn follow_new_ring(&mut self, now: BootTime) {
        self.following = Following::new(now);
        self.find_place_in_line();
        if self.ring.id.representative != self.me.id {
            self.following.takeover_at = now + self.timeout() / 4 + self.takeover_delay();
        }
    }

    fn find_place_in_line(&mut self) {
        let mine = precedence(&self.ring, &self.me);
        let ahead = self.ring.members.iter().enumerate().filter(|(position, member)| {
            let rank = precedence(&self.ring, member);
            rank.0 && rank < mine && !self.promises.is_released(*position)
        });
        self.following.place_in_line = ahead.count();
    }

    /// Stand-ins start in waves of 1, 1, 2, 4, ..., and the first token of one stops the later waves.
    fn takeover_delay(&self) -> Duration {
        self.timeout() / 64 * (usize::BITS - self.following.place_in_line.leading_zeros())
    }

    pub(super) fn lose_carrier(&mut self, now: BootTime, stopped: NodeId) {
        self.following.feeds.remove(&stopped);
        self.find_place_in_line();
        let representative = self.ring.position(self.ring.id.representative);
        if representative.is_some_and(|position| self.promises.is_released(position)) && !self.is_fed(now) {
            self.following.takeover_at = self.following.takeover_at.min(now + self.takeover_delay());
        }
    }

    pub(super) fn tend_following(&mut self, now: BootTime) {
        if self.carrier.is_none() && now >= self.following.takeover_at {
            self.carrier = Some(Carrier::new(now, self.ring.members.len()));
            self.probing.wake(now);
        }
    }

    /// Whether a full node that hears this one carries tokens for it.
    pub(super) fn is_fed(&self, now: BootTime) -> bool {
        self.following.live(now, self.timeout()).next().is_some()
    }

    /// Whether the carrier that this node relies on hears that member.
    pub(super) fn carrier_hears(&self, now: BootTime, position: usize) -> bool {
        let rank = |id| self.ring.member(id).map(|member| precedence(&self.ring, member));
        let first = self.following.live(now, self.timeout()).min_by_key(|(id, _)| rank(*id));
        first.is_some_and(|(_, feed)| feed.heard.contains(position))
    }

    pub(super) fn handle_token(&mut self, now: BootTime, origin: Origin, token: Token, policy: &mut P) {
        let carrier = self.member_position(origin.node).filter(|_| token.ring == self.ring.id);
        let (ring, round) = (token.ring, token.round);
        let mut promise = None;
        self.notice_later_ring(now, origin.node, ring, false);
        match carrier {
            Some(_) if token.multicast => self.probing.heard_multicast(now),
            None if token.multicast && !self.answers_calls_to_all(now) => return,
            _ => {}
        }
        if let Some(carrier) = carrier {
            if self.following.feeds.get(&origin.node).is_some_and(|feed| round < feed.round) {
                return;
            }
            self.end_attempts_below(origin.node, token.first_live_attempt);
            let all_promised = self.promise_listed(now, &token.listed);
            promise = all_promised.then_some(self.offer);
            self.follow_token(now, origin, carrier, token, policy);
        }
        if carrier.is_none() || origin.node != self.ring.id.representative {
            self.note_seeker(now, origin.node);
        }
        let returned = Return {
            ring,
            round,
            promise,
            hears_multicast: self.probing.hears_multicast(now, self.timeout()),
            unreached: self.probing.unreached.clone(),
            standing: self.standing(now, policy),
        };
        self.send(now, &[origin.node], Route::Link(origin.link), Message::Return(returned));
    }

    /// Promises all of these members, or none. Tokens of a ring that fails bind nobody, and nobody counts them: they
    /// protect no lease, and would only keep a member from joining a better ring without the rest.
    pub(super) fn promise_listed(&mut self, now: BootTime, listed: &Bitmap) -> bool {
        let me = self.position;
        let owed = (0..self.ring.members.len()).filter(|&position| listed.contains(position) && position != me);
        let may = |position| self.promises.is_released(position) || self.promises.may_give(position, self.ring.id.seq);
        if !owed.clone().all(may) {
            return false;
        }
        if self.ring_passes {
            let until = now + self.offer.binds_for();
            owed.for_each(|position| self.promises.give(position, until));
        }
        true
    }

    fn follow_token(&mut self, now: BootTime, origin: Origin, carrier: usize, token: Token, policy: &mut P) {
        let (listed, heard) = (token.listed.contains(self.position), token.heard.contains(self.position));
        if token.heard_on_link.as_ref().map_or(heard, |heard| heard.contains(self.position))
            && let Some(contact) = self.transport.contacts.get_mut(&origin.node)
        {
            contact.path(origin.link).answered(now, None);
        }
        // A witness may carry promises, but nobody waits for it to act.
        let heard = heard && !self.ring.members[carrier].witness;
        let count = self.ring.members.len();
        // In a crowd, late returns must not turn every member into a carrier; one that is cut off still asks.
        let at_work = count > CROWD && token.heard.len() * 4 > count;
        let unknown = !self.following.feeds.contains_key(&origin.node);
        let feed = self.following.feeds.entry(origin.node).or_insert_with(|| Feed {
            round: 0,
            first_returned: None,
            listed_for: None,
            fed_at: None,
            missed_at: None,
            score: token.score,
            heard: Bitmap::default(),
        });
        let fresh = token.round > feed.round;
        let restarted = unknown || token.round > feed.round.saturating_add(1);
        if fresh {
            // All that this token lists returned the previous one, and so promised all that it listed.
            if let Some(asked) = feed.listed_for.filter(|_| !restarted && self.ring_passes) {
                let terms = token.terms.shortest(self.offer);
                for position in (0..self.ring.members.len()).filter(|&position| token.listed.contains(position)) {
                    self.promises.hold(position, asked, terms);
                }
            }
            if !unknown && (restarted || !heard) {
                feed.missed_at = Some(now);
            }
            feed.listed_for = feed.first_returned.take().filter(|_| listed && !restarted);
            (feed.round, feed.score, feed.heard) = (token.round, token.score, token.heard);
            feed.fed_at = if heard { Some(now) } else { feed.fed_at };
        }
        // Keep the first time: dating from a resend would let our view of a promise outlast the giver's (G1).
        feed.first_returned.get_or_insert(now);
        if !fresh {
            return;
        }
        if listed {
            self.trust_listed(now, origin.node, &token.listed);
        }
        if count > CROWD && origin.node != self.ring.id.representative {
            // A stand-in's third token renews every lease, for a small part of what asking costs.
            self.probing.hold_asks((now + self.timeout() / 10).min(self.lease - self.timeout() / 3));
        }
        let carrier = &self.ring.members[carrier];
        if carrier.witness || precedence(&self.ring, carrier) > precedence(&self.ring, &self.me) {
            return;
        }
        self.following.most_are_listed = token.listed.len() * 2 > count;
        if heard || at_work {
            self.set_pace(now, token.terms.timeout());
            self.carrier = None;
            self.following.takeover_at = now + self.timeout() / 4 + self.takeover_delay();
            self.following.cuts = token.cuts;
            self.survey(now, policy);
        } else if unknown {
            // A new carrier has yet to hear anyone; give it a round.
            self.following.takeover_at = self.following.takeover_at.max(now + self.timeout() / 12);
        }
    }

    fn trust_listed(&mut self, now: BootTime, carrier: NodeId, listed: &Bitmap) {
        let timeout = self.timeout();
        let mut members = self.ring.members.iter().enumerate().peekable();
        for (id, peer) in &mut self.peers {
            while members.next_if(|(_, member)| member.id < *id).is_some() {}
            let Some((position, member)) = members.next_if(|(_, member)| member.id == *id) else { continue };
            let vouched = *id == carrier || !peer.is_being_probed(now, timeout);
            if vouched && listed.contains(position) && member.incarnation == peer.incarnation {
                peer.trusted_at = now;
            }
        }
    }
}
