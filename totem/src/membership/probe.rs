//! Pings: to find absent nodes, to learn whom this node reaches, and to ask for promises directly.

use std::cmp::Reverse;
use std::ops::Bound;
use std::time::Duration;

use super::Totem;
use super::wire::{Message, Ping, Pong, Score};
use crate::transport::{Origin, Route};
use crate::{BootTime, NodeId, Policy};

/// However long the timeout, a healed partition is noticed within this time.
const LONGEST_PROBE_GAP: Duration = Duration::from_millis(250);
const FIRST_PROBE_GAP: Duration = Duration::from_millis(4);
/// With more nodes than this, calls to outsiders are rationed, or a cold start would drown in n² probes.
pub const CROWD: usize = 16;
/// In a crowd: how many outsiders are called at a time by the best candidate that a node knows, if that is itself
/// with a ring, or itself alone; and by anyone else.
const LEADING_RATION: usize = 64;
const LONE_RATION: usize = 8;
const LESSER_RATION: usize = 2;
/// Members test their paths to one another, for `status`, with one ping in this many rounds.
const ROUNDS_PER_SURVEY: u32 = 8;
const MAX_UNREACHED: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Survey,
    Seek,
    Ask,
}

pub struct Probing {
    started_at: BootTime,
    next_at: BootTime,
    last_at: BootTime,
    /// Until then this node probes every member and weighs its own candidacy.
    gathering_until: BootTime,
    /// Since when it has reached a node that its carrier does not.
    stray_since: Option<BootTime>,
    next_ask_at: BootTime,
    multicast_heard_at: BootTime,
    lone_beacon_at: BootTime,
    /// A better candidate than this node, and until when it is taken to be at work.
    outshone_by: Option<(NodeId, BootTime)>,
    /// The best score of another's that this node has heard of in this ring.
    best_rival: Option<Score>,
    /// Until then some candidate is taken to be gaining nodes, since a ring or a better score is new.
    search_moves_until: BootTime,
    /// Where each rotation through the nodes goes on.
    absent_cursor: Option<NodeId>,
    caller_cursor: usize,
    gather_cursor: usize,
    ask_cursor: usize,
    survey_rounds: u32,
    surveyed: Option<NodeId>,
    pub unreached: Vec<NodeId>,
}

impl Probing {
    pub fn new(now: BootTime) -> Self {
        Self {
            started_at: now,
            next_at: now,
            last_at: BootTime(0),
            gathering_until: BootTime(0),
            stray_since: None,
            next_ask_at: now,
            multicast_heard_at: now,
            lone_beacon_at: now,
            outshone_by: None,
            best_rival: None,
            search_moves_until: BootTime(0),
            absent_cursor: None,
            caller_cursor: 0,
            gather_cursor: 0,
            ask_cursor: 0,
            survey_rounds: 0,
            surveyed: None,
            unreached: Vec::new(),
        }
    }

    pub fn wake(&mut self, now: BootTime) {
        self.next_at = self.next_at.min(now.max(self.last_at + FIRST_PROBE_GAP));
    }

    pub fn hold_asks(&mut self, until: BootTime) {
        self.next_ask_at = self.next_ask_at.max(until);
    }

    pub fn begin_ring(&mut self, now: BootTime, timeout: Duration) {
        (self.gathering_until, self.stray_since, self.multicast_heard_at) = (BootTime(0), None, now);
        self.unreached.clear();
        (self.outshone_by, self.best_rival, self.search_moves_until) = (None, None, now + timeout / 2);
        self.next_at = self.next_at.min(now + (timeout / 10).min(LONGEST_PROBE_GAP));
    }

    pub fn is_gathering(&self, now: BootTime) -> bool {
        now < self.gathering_until
    }

    pub fn heard_multicast(&mut self, now: BootTime) {
        self.multicast_heard_at = now;
    }

    pub fn hears_multicast(&self, now: BootTime, timeout: Duration) -> bool {
        now < self.multicast_heard_at + timeout / 2
    }
}

/// Up to `most` of the wanted positions, going round from the cursor.
fn rotate(cursor: &mut usize, count: usize, most: usize, wanted: impl Fn(usize) -> bool) -> Vec<usize> {
    let chosen: Vec<usize> =
        (0..count).map(|step| (*cursor + step) % count).filter(|&at| wanted(at)).take(most).collect();
    *cursor = chosen.last().map_or(0, |last| last + 1);
    chosen
}

impl<P: Policy> Totem<P> {
    fn ask_at(&self) -> BootTime {
        let low_at = self.lease - self.timeout() * 45 / 100;
        if self.ring_passes { low_at.max(self.probing.next_ask_at) } else { BootTime::NEVER }
    }

    pub(super) fn probing_deadline(&self) -> BootTime {
        self.probing.next_at.min(self.ask_at())
    }

    pub(super) fn tend_probing(&mut self, now: BootTime, policy: &mut P) {
        if now >= self.ask_at() {
            self.ask_for_promises(now, policy);
        }
        if now >= self.probing.next_at {
            self.probe(now, policy);
        }
    }

    /// The last resort, when tokens do not bring enough promises. All members at once may need it, so in a large ring
    /// each asks a share at a time.
    fn ask_for_promises(&mut self, now: BootTime, policy: &P) {
        let (count, timeout) = (self.ring.members.len(), self.timeout());
        self.probing.next_ask_at = now + timeout / 20;
        let short = |position: usize| {
            position != self.position
                && !self.promises.is_released(position)
                && self.promises.held(position).until < now + timeout * 6 / 10
        };
        // Once the lease is gone there is no gap left to prevent. If most are without, asking would only feed the overload.
        let urgent = now < self.lease || count <= CROWD || self.following.most_are_listed;
        let ration = if urgent { (count / 6).max(32) } else { LESSER_RATION };
        let asked = rotate(&mut self.probing.ask_cursor, count, ration, short);
        let asked: Vec<NodeId> = asked.into_iter().map(|position| self.ring.members[position].id).collect();
        self.ping(now, &asked, Purpose::Ask, policy);
        self.probing.next_at = self.probing.next_at.min(now + timeout / 20);
    }

    fn probe(&mut self, now: BootTime, policy: &mut P) {
        let timeout = self.timeout();
        let carrying = self.carrier.is_some();
        let standing_in = carrying && self.ring.id.representative != self.me.id;
        let strayed = !carrying && self.reaches_a_stray(now, policy);
        self.probing.stray_since = strayed.then(|| self.probing.stray_since.unwrap_or(now));
        if standing_in || self.probing.stray_since.is_some_and(|since| now >= since + timeout / 12) {
            self.probing.gathering_until = now + timeout * 3 / 2;
        }
        let gathering = self.probing.is_gathering(now);
        let seeking = carrying || gathering || !self.ring_passes;

        let (leading, ration) = (self.leads_the_search(now), self.ration(now));
        let mut targets = Vec::new();
        for (&id, peer) in self.peers.iter().filter(|(_, peer)| peer.stopped_at.is_none()) {
            let wanted = match self.member_position(id) {
                Some(position) => !carrying && now < peer.seeking_until && !self.carrier_hears(now, position),
                None => now < peer.seeking_until || (seeking && peer.answered_within(now, timeout)),
            };
            targets.extend(wanted.then_some(id));
        }
        if targets.len() > ration {
            let chosen = rotate(&mut self.probing.caller_cursor, targets.len(), ration, |_| true);
            targets = chosen.into_iter().map(|at| targets[at]).collect();
        }
        targets.extend(self.better_candidate(now).filter(|_| carrying));
        if gathering && !carrying {
            let count = self.ring.members.len();
            let others = rotate(&mut self.probing.gather_cursor, count, (count / 4).max(32), |at| at != self.position);
            targets.extend(others.into_iter().map(|position| self.ring.members[position].id));
        }
        if seeking {
            self.sweep_absent(ration, &mut targets);
        }
        targets.sort_unstable();
        targets.dedup();
        self.ping(now, &targets, if seeking { Purpose::Seek } else { Purpose::Survey }, policy);

        // A node that has just started calls often at first, since its peers may be starting too.
        let usual = if leading || !self.is_in_crowd() { (timeout / 10).min(LONGEST_PROBE_GAP) } else { timeout / 10 };
        let age = now - self.probing.started_at;
        let young = age < usual && leading;
        if young && !self.is_in_crowd() {
            self.beacon(now, policy);
        }
        let least = if self.is_in_crowd() { usual / 4 } else { FIRST_PROBE_GAP.min(usual) };
        let gap = if young { age.clamp(least, usual) } else { usual };
        let idle = targets.is_empty() && ration > 0 && !gathering && !young && !strayed;
        (self.probing.last_at, self.probing.next_at) = (now, if idle { BootTime::NEVER } else { now + gap });
        if gathering && !carrying {
            self.candidacy.plan_by(now);
        }
        self.forget_strangers(now);
    }

    fn is_in_crowd(&self) -> bool {
        self.transport.contacts.len() > CROWD
    }

    /// In a crowd, the best candidate finds the others; they need not find each other.
    fn better_candidate(&self, now: BootTime) -> Option<NodeId> {
        self.probing.outshone_by.filter(|(_, until)| now < *until && self.is_in_crowd()).map(|(id, _)| id)
    }

    fn leads_the_search(&self, now: BootTime) -> bool {
        self.carrier.is_some() && self.better_candidate(now).is_none()
    }

    fn ration(&self, now: BootTime) -> usize {
        match (self.is_in_crowd(), self.leads_the_search(now), self.ring.members.len()) {
            (false, ..) => CROWD,
            (true, false, _) if now < self.probing.search_moves_until => 0,
            (true, false, _) => LESSER_RATION,
            (true, true, 1) => LONE_RATION,
            (true, true, _) => LEADING_RATION.max(self.transport.contacts.len() / 5),
        }
    }

    /// Whether to answer a stranger's call to many. Besides those that lead a search, a dozen or so do.
    pub(super) fn answers_calls_to_all(&mut self, now: BootTime) -> bool {
        self.leads_the_search(now)
            || (self.ration(now) > 0 && self.transport.rng.usize(..=self.transport.contacts.len()) <= 12)
    }

    fn note_rival(&mut self, now: BootTime, score: Score) {
        let Reverse(candidate) = score.candidate;
        if score > self.candidacy.score && !self.ring.contains(candidate) {
            self.probing.outshone_by = Some((candidate, now + self.timeout() / 3));
            if Some(score) > self.probing.best_rival {
                (self.probing.best_rival, self.probing.search_moves_until) = (Some(score), now + self.timeout() / 2);
            }
        }
    }

    fn sweep_absent(&mut self, most: usize, targets: &mut Vec<NodeId>) {
        let (contacts, cursor) = (&self.transport.contacts, self.probing.absent_cursor);
        let later = contacts.range((cursor.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let earlier = contacts.iter().take_while(|(id, _)| Some(**id) <= cursor);
        let absent = later.chain(earlier).map(|(id, _)| *id).filter(|id| self.member_position(*id).is_none());
        let before = targets.len();
        targets.extend(absent.take(most));
        self.probing.absent_cursor = targets[before..].last().copied();
    }

    fn forget_strangers(&mut self, now: BootTime) {
        let forget_before = now - self.timeout() * 120;
        self.transport.contacts.retain(|id, contact| {
            let keep = self.ring.contains(*id) || contact.is_worth_keeping(forget_before);
            if !keep {
                self.peers.remove(id);
            }
            keep
        });
    }

    /// Whether this node reaches one that its carrier leaves out for no reason but reach.
    fn reaches_a_stray(&self, now: BootTime, policy: &mut P) -> bool {
        let timeout = self.timeout();
        let followed = self.followed_score(now, None).map(|score| score.candidate);
        self.peers.iter().filter(|(_, peer)| peer.is_reached(now, timeout)).any(|(&id, peer)| {
            let Some(standing) = &peer.standing else { return false };
            match self.member_position(id) {
                Some(position) => peer.answered_within(now, timeout / 6) && !self.carrier_hears(now, position),
                None => {
                    Some(standing.score.candidate) != followed
                        && !standing.anchored
                        && peer.backs_off_until(now, timeout).is_none()
                        && self.assess(now, &[self.me.id.min(id), self.me.id.max(id)], policy).refused.is_empty()
                }
            }
        })
    }

    /// Runs with each token that this node follows, so that it costs no wake-up of its own.
    pub(super) fn survey(&mut self, now: BootTime, policy: &P) {
        let timeout = self.timeout();
        self.transport.free_idle_chunks(now);
        let mut suspects = std::mem::take(&mut self.probing.unreached);
        suspects.extend(self.probing.surveyed.filter(|id| !suspects.contains(id)));
        suspects.retain(|id| {
            self.peers.get(id).is_some_and(|peer| peer.is_overdue(now, timeout))
                && self.member_position(*id).is_some_and(|position| self.carrier_hears(now, position))
        });
        let failed = |id: &&NodeId| self.peers.get(id).is_some_and(|peer| peer.has_failed_lately());
        self.probing.unreached = suspects.iter().filter(failed).take(MAX_UNREACHED).copied().collect();
        let rounds = self.probing.survey_rounds;
        self.probing.survey_rounds = rounds.wrapping_add(1);
        if rounds.is_multiple_of(ROUNDS_PER_SURVEY) {
            let count = self.ring.members.len();
            let step = 1 + (rounds / ROUNDS_PER_SURVEY) as usize % (count - 1).max(1);
            let next = self.ring.members[(self.position + step) % count].id;
            self.probing.surveyed = Some(next);
            suspects.push(next);
            // Else a member would take for silent a node that runs, is kept out, and does not know to call it.
            self.sweep_absent(1, &mut suspects);
        }
        self.ping(now, &suspects, Purpose::Survey, policy);
    }

    /// Calls to the multicast group, which both finds unlisted nodes and shows members that the group works.
    pub(super) fn beacon(&mut self, now: BootTime, policy: &P) {
        if self.transport.multicast.is_none() {
            return;
        }
        // A call to all wakes a whole crowd, so a lone node first tries the addresses that it knows.
        if self.ring.members.len() == 1 && self.is_in_crowd() {
            if !self.leads_the_search(now) || now < self.probing.lone_beacon_at + self.timeout() / 2 {
                return;
            }
            self.probing.lone_beacon_at = now;
        }
        let standing = self.standing(now, policy);
        let ping = Message::Ping(Ping { sent: now.0, asks: false, seeking: true, multicast: true, standing });
        (0..self.transport.links).for_each(|link| self.multicast(link, &ping));
    }

    pub(super) fn greet(&mut self, now: BootTime, id: NodeId, policy: &P) {
        let purpose = if self.carrier.is_some() { Purpose::Seek } else { Purpose::Survey };
        self.ping(now, &[id], purpose, policy);
    }

    pub(super) fn ping(&mut self, now: BootTime, to: &[NodeId], purpose: Purpose, policy: &P) {
        if to.is_empty() || to == [self.me.id] {
            return;
        }
        self.note_probes(now, to);
        let (asks, seeking) = (purpose == Purpose::Ask, purpose != Purpose::Survey);
        let ping = Ping { sent: now.0, asks, seeking, multicast: false, standing: self.standing(now, policy) };
        self.send(now, to, Route::AllLinks, Message::Ping(ping));
    }

    pub(super) fn note_probes(&mut self, now: BootTime, to: &[NodeId]) {
        let timeout = self.timeout();
        for id in to {
            if let Some(peer) = self.peers.get_mut(id) {
                peer.probed(now, timeout);
            }
            let paths = self.transport.contacts.get_mut(id).into_iter().flat_map(|contact| &mut contact.paths);
            paths.for_each(|path| path.probed(now, timeout));
        }
    }

    /// True if this is the first answer to the last probe.
    pub(super) fn note_answer(
        &mut self,
        now: BootTime,
        origin: Origin,
        probe_age: Duration,
        round_trip: Option<Duration>,
    ) -> bool {
        let timeout = self.timeout();
        if let Some(contact) = self.transport.contacts.get_mut(&origin.node) {
            contact.path(origin.link).answered(now, round_trip);
        }
        self.peers.get_mut(&origin.node).is_some_and(|peer| peer.answered(now, probe_age, timeout))
    }

    pub(super) fn note_seeker(&mut self, now: BootTime, id: NodeId) {
        let timeout = self.timeout();
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let newly = now >= std::mem::replace(&mut peer.seeking_until, now + timeout / 2);
        if newly && self.leads_the_search(now) {
            // Its whole side of a healed partition may be there: call them all, so that one ring change merges them.
            self.probing.wake(now);
        } else {
            let soon = if self.is_in_crowd() && !self.ring.contains(id) { timeout / 10 } else { timeout / 20 };
            self.probing.next_at = self.probing.next_at.min(now + soon);
        }
    }

    pub(super) fn handle_ping(&mut self, now: BootTime, origin: Origin, ping: Ping<P::Card>, policy: &P) {
        let Some(asker) = self.peers.get(&origin.node).map(|peer| peer.incarnation) else { return };
        let position = self.member_position(origin.node);
        let its_ring = ping.standing.ring;
        // Every member has committed to this ring, so an ask from before that is an old packet.
        let asks = ping.asks && ping.standing.committed >= self.ring.id.seq;
        self.note_rival(now, ping.standing.score);
        self.note_standing(now, origin.node, ping.standing);
        self.pass_install_on(now, origin.node, None, policy);
        if ping.multicast && position.is_some() && its_ring == self.ring.id {
            return self.probing.heard_multicast(now);
        }
        if ping.multicast && !self.answers_calls_to_all(now) {
            return;
        }
        if ping.seeking {
            self.note_seeker(now, origin.node);
        }
        let promised = position.filter(|&position| asks && self.promises.may_give(position, its_ring.seq));
        if let Some(position) = promised {
            self.promises.give(position, now + self.offer.binds_for());
        }
        let promise = promised.map(|_| self.offer);
        let pong = Pong { asker, sent: ping.sent, promise, standing: self.standing(now, policy) };
        self.send(now, &[origin.node], Route::Link(origin.link), Message::Pong(pong));
    }

    pub(super) fn handle_pong(&mut self, now: BootTime, origin: Origin, pong: Pong<P::Card>, policy: &P) {
        let (sent, id, timeout) = (BootTime(pong.sent), origin.node, self.timeout());
        if pong.asker != self.me.incarnation || sent > now || now > sent + timeout {
            return;
        }
        let position = self.member_position(id);
        if let (Some(position), Some(terms)) = (position, pong.promise) {
            self.promises.hold(position, sent, terms.shortest(self.offer));
        }
        let Reverse(its_candidate) = pong.standing.score.candidate;
        self.note_rival(now, pong.standing.score);
        let leading = self.leads_the_search(now);
        let was_reached = self.peers.get(&id).is_some_and(|peer| peer.is_reached(now, timeout));
        let first = self.note_answer(now, origin, now - sent, Some(now - sent));
        self.note_standing(now, id, pong.standing);
        let Some(peer) = self.peers.get(&id) else { return };
        let (proving, carrying) = (peer.is_proving(), self.carrier.is_some());
        if position.is_none() && leading && !was_reached {
            let nodes = if self.is_in_crowd() { self.transport.contacts.len() } else { self.ring.members.len() };
            self.candidacy.await_joiners(now, timeout, nodes);
            self.probing.next_at = self.probing.next_at.min(now + (timeout / 10).min(LONGEST_PROBE_GAP));
        }
        // Probes go back to back until the path has proved itself, so a sound one is ready in four round trips.
        let awaited = first || !peer.is_being_probed(now, timeout);
        if awaited && proving && (position.is_some() || leading) {
            self.ping(now, &[id], if carrying { Purpose::Seek } else { Purpose::Survey }, policy);
        }
        let unmet = |id| self.peers.get(&id).is_none_or(|peer| peer.stopped_at.is_some());
        if first && carrying && position.is_none() && its_candidate != self.me.id && unmet(its_candidate) {
            self.ping(now, &[its_candidate], Purpose::Seek, policy);
        }
    }
}
