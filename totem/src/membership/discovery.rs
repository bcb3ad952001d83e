//! Whom to probe: absent nodes, nodes that look for a ring, and members that the token sender does not hear.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound;

use super::peers::{Peer, Peers};
use super::view::{Rotation, View};
use super::wire::Score;
use crate::bitmap::Bitmap;
use crate::timing::{self, FIRST_PROBE_GAP, LEAST_RATION, LONE_RATION, SMALL_CLUSTER, Timing};
use crate::transport::Contact;
use crate::{BootTime, NodeId};

/// What decides how much searching falls to this node.
#[derive(Clone, Copy)]
pub struct Searcher {
    pub now: BootTime,
    pub timing: Timing,
    pub sends_tokens: bool,
    pub members: usize,
    /// How many other nodes it knows of.
    pub contacts: usize,
}

impl Searcher {
    fn is_large(self) -> bool {
        self.contacts > SMALL_CLUSTER
    }
}

pub struct Probe {
    pub targets: Vec<NodeId>,
    /// Whether they should probe this node in return.
    pub seeking: bool,
    pub multicast: bool,
}

#[derive(Default)]
pub struct Discovery {
    started_at: BootTime,
    next_at: BootTime,
    last_at: BootTime,
    /// Until then this node probes every member and weighs its own candidacy.
    gathering_until: BootTime,
    /// Since when it has reached a node that its token sender does not.
    reaches_more_since: Option<BootTime>,
    multicast_heard_at: BootTime,
    lone_beacon_at: BootTime,
    /// A better candidate than this node, and until when it is taken to be at work.
    better_candidate: Option<(NodeId, BootTime)>,
    /// The best score of another's that this node has heard of in this ring.
    best_rival: Option<Score>,
    /// Until then some candidate is taken to be gaining nodes, since a ring or a better score is new.
    search_moves_until: BootTime,
    last_absent: Option<NodeId>,
    seekers: Rotation,
    members: Rotation,
}

impl Discovery {
    pub fn new(now: BootTime) -> Self {
        Self { started_at: now, next_at: now, multicast_heard_at: now, lone_beacon_at: now, ..Self::default() }
    }

    pub fn deadline(&self) -> BootTime {
        self.next_at
    }

    pub fn probe_by(&mut self, at: BootTime) {
        self.next_at = self.next_at.min(at);
    }

    pub fn wake(&mut self, now: BootTime) {
        self.probe_by(now.max(self.last_at + FIRST_PROBE_GAP));
    }

    pub fn begin_ring(&mut self, now: BootTime, t: Timing) {
        (self.gathering_until, self.reaches_more_since, self.multicast_heard_at) = (BootTime(0), None, now);
        (self.better_candidate, self.best_rival, self.search_moves_until) = (None, None, now + t.lately());
        self.probe_by(now + t.probe_gap());
    }

    /// The representative has named this node as its successor.
    pub fn gather(&mut self, now: BootTime, t: Timing) {
        self.gathering_until = now + t.gathering();
        self.probe_by(now.max(self.last_at + t.probe_gap()));
    }

    pub fn is_gathering(&self, now: BootTime) -> bool {
        now < self.gathering_until
    }

    pub fn heard_multicast(&mut self, now: BootTime) {
        self.multicast_heard_at = now;
    }

    pub fn hears_multicast(&self, now: BootTime, t: Timing) -> bool {
        now < self.multicast_heard_at + t.lately()
    }

    /// In a large cluster, the best candidate finds the others; they need not find each other.
    fn better_candidate(&self, me: Searcher) -> Option<NodeId> {
        self.better_candidate.filter(|(_, until)| me.now < *until && me.is_large()).map(|(id, _)| id)
    }

    pub fn leads_search(&self, me: Searcher) -> bool {
        me.sends_tokens && self.better_candidate(me).is_none()
    }

    fn ration(&self, me: Searcher) -> usize {
        match (me.is_large(), self.leads_search(me), me.members) {
            (false, ..) => SMALL_CLUSTER,
            (true, false, _) if me.now < self.search_moves_until => 0,
            (true, false, _) => LEAST_RATION,
            (true, true, 1) => LONE_RATION,
            (true, true, _) => timing::search_ration(me.contacts),
        }
    }

    /// Whether to answer a stranger's multicast.
    pub fn answers_multicast(&self, me: Searcher, rng: &mut fastrand::Rng) -> bool {
        self.leads_search(me) || (self.ration(me) > 0 && rng.usize(..=me.contacts) <= timing::MULTICAST_ANSWERS)
    }

    /// A multicast wakes a whole large cluster, so there a lone node mostly tries the addresses that it knows.
    pub fn take_beacon(&mut self, me: Searcher) -> bool {
        if me.members > 1 || !me.is_large() {
            return true;
        }
        let due = self.leads_search(me) && me.now >= self.lone_beacon_at + me.timing.lately();
        self.lone_beacon_at = if due { me.now } else { self.lone_beacon_at };
        due
    }

    pub fn note_score(&mut self, now: BootTime, view: &View, own: Score, score: Score) {
        let Reverse(candidate) = score.candidate;
        if score > own && !view.ring.contains(candidate) {
            self.better_candidate = Some((candidate, now + view.timing.better_candidate()));
            if Some(score) > self.best_rival {
                (self.best_rival, self.search_moves_until) = (Some(score), now + view.timing.lately());
            }
        }
    }

    pub fn note_seeker<C>(&mut self, me: Searcher, view: &View, peers: &mut Peers<C>, id: NodeId) {
        let Searcher { now, timing: t, .. } = me;
        match peers.update(id, |peer| std::mem::replace(&mut peer.seeking_until, now + t.lately())) {
            None => {}
            // Its whole side of a healed partition may be there: call them all, so that one ring change merges them.
            Some(until) if now >= until && self.leads_search(me) => self.wake(now),
            Some(_) if me.is_large() && !view.ring.contains(id) => self.probe_by(now + t.round()),
            Some(_) => self.probe_by(now + t.seeker_probe()),
        }
    }

    /// `heard` is by the token sender, and `reaches_more` is whether this node reaches one that the sender leaves out.
    pub fn probe<C>(
        &mut self,
        me: Searcher,
        view: &View,
        peers: &Peers<C>,
        contacts: &BTreeMap<NodeId, Contact>,
        heard: Option<&Bitmap>,
        reaches_more: bool,
    ) -> Probe {
        let Searcher { now, timing: t, sends_tokens, .. } = me;
        self.reaches_more_since = reaches_more.then(|| self.reaches_more_since.unwrap_or(now));
        let is_backup = sends_tokens && !view.represents();
        if is_backup || self.reaches_more_since.is_some_and(|since| now >= since + t.probe_patience()) {
            self.gathering_until = now + t.gathering();
        }
        let (gathering, leading, ration) = (self.is_gathering(now), self.leads_search(me), self.ration(me));
        let seeking = sends_tokens || gathering || !view.passes;

        let running = peers.iter().filter(|(_, peer)| peer.stopped_at.is_none());
        let wanted = running.filter(|(id, peer)| match view.position_of(*id, peer.incarnation) {
            Some(position) => {
                !sends_tokens && now < peer.seeking_until && !heard.is_some_and(|it| it.contains(position))
            }
            None => now < peer.seeking_until || (seeking && peer.health.answered_within(now, t.timeout)),
        });
        let mut targets: Vec<NodeId> = wanted.map(|(id, _)| id).collect();
        if targets.len() > ration {
            targets = self.seekers.take(targets.len(), ration, |_| true).into_iter().map(|at| targets[at]).collect();
        }
        targets.extend(self.better_candidate(me).filter(|_| sends_tokens));
        if gathering && !sends_tokens {
            let others = self.members.take(view.size(), timing::gather_ration(view.size()), |at| at != view.position);
            targets.extend(others.into_iter().map(|position| view.id_at(position)));
        }
        if seeking {
            targets.extend(self.next_absent(view, peers, contacts, ration));
        }
        targets.sort_unstable();
        targets.dedup();

        let usual = if leading || !me.is_large() { t.probe_gap() } else { t.round() };
        let age = now - self.started_at;
        let young = age < usual && leading;
        let gap = if young { t.early_probe_gap(age, me.is_large()) } else { usual };
        let idle = targets.is_empty() && ration > 0 && !gathering && !young && !reaches_more;
        (self.last_at, self.next_at) = (now, if idle { BootTime::NEVER } else { now + gap });
        Probe { targets, seeking, multicast: young && !me.is_large() }
    }

    pub fn next_absent<C>(
        &mut self,
        view: &View,
        peers: &Peers<C>,
        contacts: &BTreeMap<NodeId, Contact>,
        most: usize,
    ) -> Vec<NodeId> {
        let later = contacts.range((self.last_absent.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let all = later.chain(contacts.iter().take_while(|(id, _)| Some(**id) <= self.last_absent)).map(|(id, _)| *id);
        let absent: Vec<NodeId> = all.filter(|id| peers.position(view, *id).is_none()).take(most).collect();
        self.last_absent = absent.last().copied();
        absent
    }

    /// Probes go back to back until a path has proved itself, so a sound one is ready in four round trips.
    pub fn probes_again<C>(&self, me: Searcher, peer: &Peer<C>, is_member: bool, first_answer: bool) -> bool {
        let awaited = first_answer || !peer.health.is_being_probed(me.now, me.timing);
        awaited && !peer.health.is_good() && (is_member || self.leads_search(me))
    }
}
