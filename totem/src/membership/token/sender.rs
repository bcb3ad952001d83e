//! Sending tokens and collecting their returns, as the representative or a backup.

use std::time::Duration;

use super::promise_listed;
use crate::bitmap::Bitmap;
use crate::membership::network::Network;
use crate::membership::peers::Peers;
use crate::membership::view::View;
use crate::membership::wire::{Message, Return, Score, Token};
use crate::promise::Promises;
use crate::timing::{HURRIED_ROUNDS, STALE_ROUNDS, Timing};
use crate::transport::Route;
use crate::{BootTime, Cut, NodeId, Policy, Terms};

const MAX_CUTS: usize = 32;

/// What a token says of its sender.
pub struct Notice {
    pub terms: Terms,
    pub score: Score,
    pub first_live_attempt: u64,
    pub disk_sick: bool,
    pub successor: Option<NodeId>,
}

struct Round {
    token: Token,
    sent_at: BootTime,
    /// How often the token has been sent.
    sends: u32,
    /// The next round begins as soon as all have returned this one.
    hurried: bool,
    returned: Bitmap,
    promised: Bitmap,
    /// How many members have yet to return it, of those that may be expected to.
    awaited: usize,
}

pub struct Sender {
    first_round: u64,
    round: Option<Round>,
    next_round_at: BootTime,
    resend_at: BootTime,
    hurried_rounds: u8,
    /// The length of each member's last promise.
    offers: Vec<Option<Terms>>,
}

/// A backup does not wait for the representative that it replaces.
fn is_awaited(view: &View, promises: &Promises, position: usize) -> bool {
    position != view.position && !promises.is_released(position) && view.id_at(position) != view.ring.id.representative
}

fn reported_cuts<C>(view: &View, peers: &Peers<C>, heard: &Bitmap) -> Vec<Cut> {
    let is_heard = |id| view.ring.position(id).is_some_and(|position| heard.contains(position));
    peers.cuts(is_heard).take(MAX_CUTS).collect()
}

impl Sender {
    pub fn new(now: BootTime, members: usize, first_round: u64) -> Self {
        let (offers, hurried_rounds) = (vec![None; members], HURRIED_ROUNDS);
        Self { first_round, round: None, next_round_at: now, resend_at: BootTime::NEVER, hurried_rounds, offers }
    }

    pub fn deadline(&self) -> BootTime {
        self.next_round_at.min(self.resend_at)
    }

    pub fn is_round_due(&self, now: BootTime) -> bool {
        now >= self.next_round_at
    }

    pub fn hurry(&mut self, now: BootTime) {
        (self.hurried_rounds, self.next_round_at) = (HURRIED_ROUNDS, now);
    }

    /// Whether it has had a round in which to learn whom it reaches.
    pub fn has_listened(&self) -> bool {
        self.offers.iter().any(Option::is_some)
    }

    pub fn token(&self) -> Option<&Token> {
        self.round.as_ref().map(|round| &round.token)
    }

    /// The shortest promise of the round that ends, if there was one. `offer` is this node's own for the next.
    pub fn end_round(&mut self, view: &View, offer: Terms) -> Option<Terms> {
        self.round.as_ref()?;
        let own = self.offers[view.position].take().unwrap_or(offer);
        let shortest = self.offers.iter().flatten().copied().fold(own, Terms::shortest);
        self.offers[view.position] = Some(offer);
        Some(shortest)
    }

    pub fn begin_round<C>(
        &mut self,
        now: BootTime,
        view: &View,
        peers: &mut Peers<C>,
        promises: &mut Promises,
        notice: Notice,
    ) {
        let (t, everyone, previous) = (view.timing, 0..view.size(), self.round.take());
        if let Some(round) = &previous {
            for position in everyone.clone().filter(|&position| !round.returned.contains(position)) {
                peers.update(view.id_at(position), |peer| peer.health.owes_token(now, round.sent_at, t));
            }
        }
        let renewed = |at: usize| {
            previous.as_ref().is_some_and(|round| round.promised.contains(at))
                && promises.may_give(at, view.ring.id.seq)
        };
        let listed: Bitmap = everyone.clone().filter(|&at| at == view.position || renewed(at)).collect();
        // The next token lists this node, which tells all listed here that it promised them.
        promise_listed(now, view, promises, &listed);
        let hears = |at: usize| {
            peers.of(&view.ring.members[at]).is_some_and(|it| it.health.answered_within(now, t.two_rounds()))
        };
        let heard = everyone.clone().filter(|&at| at == view.position || hears(at)).collect();
        let sick = |at: &usize| {
            peers.status(view.id_at(*at)).map_or(*at == view.position && notice.disk_sick, |it| it.disk_sick)
        };
        let token = Token {
            ring: view.ring.id,
            round: previous.map_or(self.first_round, |previous| previous.token.round + 1),
            listed,
            terms: notice.terms,
            cuts: reported_cuts(view, peers, &heard),
            sick_disks: everyone.clone().filter(sick).collect(),
            heard,
            heard_on_link: None,
            multicast: false,
            score: notice.score,
            first_live_attempt: notice.first_live_attempt,
            successor: notice.successor,
        };
        let awaited = everyone.filter(|&position| is_awaited(view, promises, position)).count();
        let (returned, promised, hurried) = (Bitmap::default(), Bitmap::default(), self.hurried_rounds > 0);
        self.round = Some(Round { token, sent_at: now, sends: 0, hurried, returned, promised, awaited });
        self.next_round_at = match (hurried, awaited) {
            (false, _) => now + t.round(),
            (true, 0) => now,
            (true, _) => now + t.hurried_round(),
        };
        self.hurried_rounds = self.hurried_rounds.saturating_sub(1);
    }

    /// Sends the token on every link, to each member that has not returned it. One that has yet to install the ring
    /// gets it with the install, by `verdict_for` its voter state.
    pub fn send<P: Policy>(
        &mut self,
        now: BootTime,
        view: &View,
        peers: &mut Peers<P::VoterState>,
        promises: &Promises,
        network: &mut Network<P>,
        verdict_for: impl Fn(&P::VoterState) -> Option<P::Verdict>,
    ) {
        let Some(round) = &mut self.round else { return };
        round.sends += 1;
        let (t, again, token) = (view.timing, round.sends > 1, &round.token);
        let owes = |at: &usize| *at != view.position && !round.returned.contains(*at) && !promises.is_released(*at);
        let mut missing: Vec<NodeId> = (0..view.size()).filter(owes).map(|at| view.id_at(at)).collect();
        self.resend_at = if missing.is_empty() { BootTime::NEVER } else { now + t.token_resend() };
        network.note_probes(now, view, peers, &missing);
        // A large ring's token serves as its beacon too. Whoever misses it gets the resend.
        let to_group = network.transport.multicast.is_some() && view.is_large() && !again && !round.hurried;
        missing.retain(|&id| {
            if again {
                peers.update(id, |peer| peer.health.owes_token(now, round.sent_at, t));
            }
            let Some(verdict) = peers.awaiting_install(view, id).and_then(|status| verdict_for(&status.voter_state))
            else {
                return !(to_group && peers.is(id, |peer| peer.hears_multicast));
            };
            let install = Message::Install { ring: view.ring.id, verdict, token: Some(token.clone()) };
            network.send(now, &[id], Route::AllLinks, install);
            false
        });
        for link in 0..network.transport.links {
            let works = |position: &usize| {
                let contact = network.transport.contacts.get(&view.id_at(*position));
                contact.and_then(|it| it.paths.get(usize::from(link))).is_some_and(|path| path.works(now, t))
            };
            let heard_on_link = (network.transport.links > 1).then(|| (0..view.size()).filter(works).collect());
            let token = Token { heard_on_link, ..token.clone() };
            if to_group {
                network.multicast(link, &Message::Token(Token { multicast: true, ..token.clone() }));
            }
            network.send(now, &missing, Route::Link(link), Message::Token(token));
        }
    }

    /// About how long ago the returned token was sent, and the round trip if that is certain. `None` if it is stale.
    pub fn age_of<C>(&self, now: BootTime, t: Timing, returned: &Return<C>) -> Option<(Duration, Option<Duration>)> {
        let Some(round) = &self.round else { return Some((Duration::ZERO, None)) };
        let round_trip = (round.is_of(returned) && round.sends == 1).then(|| now - round.sent_at);
        let behind = round.token.round.saturating_sub(returned.round);
        (behind < STALE_ROUNDS).then(|| (t.round() * behind as u32, round_trip))
    }

    pub fn handle_return<C>(
        &mut self,
        now: BootTime,
        view: &View,
        peers: &mut Peers<C>,
        promises: &mut Promises,
        from: NodeId,
        returned: &Return<C>,
    ) {
        let Some(position) = peers.position(view, from).filter(|_| returned.status.ring == view.ring.id) else {
            return;
        };
        if let Some(((age, _), round)) = self.age_of(now, view.timing, returned).zip(self.round.as_ref()) {
            peers.update(from, |peer| peer.health.note_round_trip(now, age + (now - round.sent_at), view.timing));
        }
        let Some(round) = self.round.as_mut().filter(|round| round.is_of(returned)) else { return };
        if let Some(terms) = returned.promise {
            round.promised.insert(position);
            self.offers[position] = Some(terms);
            if view.passes {
                promises.hold(position, round.sent_at, terms);
            }
        }
        if round.returned.contains(position) {
            return;
        }
        round.returned.insert(position);
        let (t, awaited) = (view.timing, is_awaited(view, promises, position));
        peers.update(from, |peer| peer.health.returned_token(now, now - round.sent_at, t));
        round.awaited = round.awaited.saturating_sub(usize::from(awaited));
        if awaited && round.awaited == 0 {
            self.next_round_at = if round.hurried { now } else { self.next_round_at };
            self.resend_at = if view.represents() { BootTime::NEVER } else { self.resend_at };
        } else if view.is_large() && round.sends == 1 && now < self.next_round_at {
            // While returns still come in, more tokens would only lengthen the queues.
            let lull = now + t.return_lull();
            self.resend_at = self.resend_at.max(lull.min(round.sent_at + t.latest_token_resend()));
            self.next_round_at = self.next_round_at.max(lull.min(round.sent_at + t.round()));
        }
    }
}

impl Round {
    fn is_of<C>(&self, returned: &Return<C>) -> bool {
        (self.token.ring, self.token.round) == (returned.ring, returned.round)
    }
}
