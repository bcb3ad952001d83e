//! Fanning the token out, as the representative or its stand-in.

use super::Totem;
use super::probe::CROWD;
use super::wire::{Message, Return, Token};
use crate::bitmap::Bitmap;
use crate::transport::{Origin, Route};
use crate::{BootTime, Cut, NodeId, Policy, Terms};

/// A lease takes three tokens, so a new carrier sends two more without a pause.
const HURRIED_ROUNDS: u8 = 2;
const MAX_CUTS: usize = 32;

struct Round {
    token: Token,
    sent_at: BootTime,
    resent: bool,
    /// The next round begins as soon as all have returned this one.
    hurried: bool,
    returned: Bitmap,
    promised: Bitmap,
    /// How many members have yet to return it, of those that may be expected to.
    awaited: usize,
}

pub struct Carrier {
    round: Option<Round>,
    next_round_at: BootTime,
    resend_at: BootTime,
    hurried_rounds: u8,
    /// The length of each member's last promise.
    offers: Vec<Option<Terms>>,
}

impl Carrier {
    pub fn new(now: BootTime, members: usize) -> Self {
        Self {
            round: None,
            next_round_at: now,
            resend_at: BootTime::NEVER,
            hurried_rounds: HURRIED_ROUNDS,
            offers: vec![None; members],
        }
    }

    pub fn deadline(&self) -> BootTime {
        self.next_round_at.min(self.resend_at)
    }

    pub fn hurry(&mut self, now: BootTime) {
        (self.hurried_rounds, self.next_round_at) = (HURRIED_ROUNDS, now);
    }

    /// Whether it has had a round in which to learn whom it reaches.
    pub fn has_listened(&self) -> bool {
        self.offers.iter().any(Option::is_some)
    }
}

impl<P: Policy> Totem<P> {
    pub(super) fn tend_carrying(&mut self, now: BootTime, policy: &mut P) {
        let Some(carrier) = &self.carrier else { return };
        if now >= carrier.next_round_at {
            self.start_round(now, policy);
        } else if now >= carrier.resend_at {
            self.send_token(now, true, policy);
        }
    }

    /// Whether a round waits for that member. A stand-in does not wait for the representative that it stands in for.
    fn is_awaited(&self, position: usize) -> bool {
        position != self.position
            && !self.promises.is_released(position)
            && self.ring.members[position].id != self.ring.id.representative
    }

    fn start_round(&mut self, now: BootTime, policy: &mut P) {
        let Some(carrier) = &mut self.carrier else { return };
        let previous = carrier.round.take();
        if previous.is_some() {
            let own = &mut carrier.offers[self.position];
            own.get_or_insert(self.offer);
        }
        let terms = carrier.offers.iter().flatten().copied().reduce(Terms::shortest).unwrap_or(self.offer);
        if previous.is_some() {
            carrier.offers[self.position] = Some(self.offer);
            self.set_pace(now, terms.timeout());
        }
        self.reconsider_now(now, policy);

        let (everyone, timeout) = (0..self.ring.members.len(), self.timeout());
        if let Some(round) = &previous {
            for (_, id) in self.ring.ids().enumerate().filter(|(position, _)| !round.returned.contains(*position)) {
                self.peers.entry(id).and_modify(|peer| peer.owes_token(now, round.sent_at, timeout));
            }
        }
        let renewed = |position: usize| {
            previous.as_ref().is_some_and(|round| round.promised.contains(position))
                && self.promises.may_give(position, self.ring.id.seq)
        };
        let listed: Bitmap = everyone.clone().filter(|&at| at == self.position || renewed(at)).collect();
        // The next token lists this node, which tells all listed here that it promised them.
        self.promise_listed(now, &listed);
        let hears = |position: usize| {
            let member = &self.ring.members[position];
            self.peers
                .get(&member.id)
                .is_some_and(|peer| peer.incarnation == member.incarnation && peer.answered_within(now, timeout / 4))
        };
        let heard = everyone.clone().filter(|&position| position == self.position || hears(position)).collect();
        let round = previous.as_ref().map_or(self.serial + 2, |previous| previous.token.round + 1);
        self.serial = self.serial.max(round);
        self.following.cuts = self.reported_cuts(&heard);
        let (ring, score, cuts) = (self.ring.id, self.candidacy.score, self.following.cuts.clone());
        let first_live_attempt = self.attempt.as_ref().map_or(self.serial + 1, |attempt| attempt.number);
        let token = Token {
            ring,
            round,
            listed,
            terms,
            heard,
            heard_on_link: None,
            multicast: false,
            score,
            first_live_attempt,
            cuts,
        };
        let awaited = everyone.filter(|&position| self.is_awaited(position)).count();

        let Some(carrier) = &mut self.carrier else { return };
        let (returned, promised) = (Bitmap::default(), Bitmap::default());
        let hurried = carrier.hurried_rounds > 0;
        carrier.round = Some(Round { token, sent_at: now, resent: false, hurried, returned, promised, awaited });
        carrier.next_round_at = match (carrier.hurried_rounds, awaited) {
            (0, _) => now + timeout / 10,
            (_, 0) => now,
            _ => now + timeout / 30,
        };
        carrier.hurried_rounds = carrier.hurried_rounds.saturating_sub(1);
        self.send_token(now, false, policy);
        if self.ring.members.len() <= CROWD {
            self.beacon(now, policy);
        }
        self.transport.free_idle_chunks(now);
    }

    fn reported_cuts(&self, heard: &Bitmap) -> Vec<Cut> {
        let is_heard = |id| self.ring.position(id).is_some_and(|position| heard.contains(position));
        let all = self.peers.iter().flat_map(|(id, peer)| peer.unreached.iter().map(|other| (*id, *other)));
        all.filter(|(id, other)| is_heard(*id) && is_heard(*other)).take(MAX_CUTS).collect()
    }

    /// Sends the token on every link, to each member that has not returned it.
    fn send_token(&mut self, now: BootTime, again: bool, policy: &P) {
        let timeout = self.timeout();
        let Some(Carrier { round: Some(round), resend_at, .. }) = &mut self.carrier else { return };
        round.resent = again;
        let owes = |at: usize| at != self.position && !round.returned.contains(at) && !self.promises.is_released(at);
        let mut missing = Vec::with_capacity(self.ring.members.len());
        missing.extend(self.ring.ids().enumerate().filter(|(position, _)| owes(*position)).map(|(_, id)| id));
        *resend_at = if missing.is_empty() { BootTime::NEVER } else { now + timeout / 29 };
        // A crowd's token serves as its beacon too. Whoever misses it gets the resend.
        let to_group =
            self.transport.multicast.is_some() && self.ring.members.len() > CROWD && !again && !round.hurried;
        let (token, sent_at) = (round.token.clone(), round.sent_at);
        self.note_probes(now, &missing);
        for id in missing.iter().filter(|_| again) {
            self.peers.entry(*id).and_modify(|peer| peer.owes_token(now, sent_at, timeout));
        }
        missing.retain(|id| !self.pass_install_on(now, *id, Some(&token), policy));
        missing.retain(|id| !to_group || self.peers.get(id).is_none_or(|peer| !peer.hears_multicast));
        for link in 0..self.transport.links {
            let works = |position: &usize| {
                let contact = self.transport.contacts.get(&self.ring.members[*position].id);
                contact.and_then(|contact| contact.paths.get(usize::from(link))).is_some_and(|p| p.works(now, timeout))
            };
            let heard_on_link =
                (self.transport.links > 1).then(|| (0..self.ring.members.len()).filter(works).collect());
            let token = Token { heard_on_link, ..token.clone() };
            if to_group {
                self.multicast(link, &Message::Token(Token { multicast: true, ..token.clone() }));
            }
            self.send(now, &missing, Route::Link(link), Message::Token(token));
        }
    }

    pub(super) fn handle_return(&mut self, now: BootTime, origin: Origin, returned: Return<P::Card>) {
        let Return { ring, round: number, promise, hears_multicast, unreached, standing } = returned;
        let position = self.member_position(origin.node).filter(|_| standing.ring == self.ring.id);
        let round = self.carrier.as_ref().and_then(|carrier| carrier.round.as_ref());
        let current = round.filter(|round| (round.token.ring, round.token.round) == (ring, number));
        let round_trip = current.filter(|round| !round.resent).map(|round| now - round.sent_at);
        let position = position.filter(|_| current.is_some());
        let rounds_behind = round.map_or(0, |round| round.token.round.saturating_sub(number));
        if rounds_behind < 12 {
            self.note_answer(now, origin, self.timeout() / 10 * rounds_behind as u32, round_trip);
        }
        self.note_standing(now, origin.node, standing);
        if let Some(peer) = self.peers.get_mut(&origin.node) {
            (peer.hears_multicast, peer.unreached) = (hears_multicast, unreached);
        }

        let Some(position) = position else { return };
        let (awaited, timeout) = (self.is_awaited(position), self.timeout());
        let Some(carrier) = &mut self.carrier else { return };
        let Some(round) = &mut carrier.round else { return };

        if let Some(terms) = promise {
            round.promised.insert(position);
            carrier.offers[position] = Some(terms);
            if self.ring_passes {
                self.promises.hold(position, round.sent_at, terms.shortest(self.offer));
            }
        }
        if round.returned.contains(position) {
            return;
        }
        round.returned.insert(position);
        self.peers.entry(origin.node).and_modify(|peer| peer.returned_token(now, now - round.sent_at, timeout));
        round.awaited = round.awaited.saturating_sub(usize::from(awaited));
        if awaited && round.awaited == 0 {
            carrier.next_round_at = if round.hurried { now } else { carrier.next_round_at };
            if self.ring.id.representative == self.me.id {
                carrier.resend_at = BootTime::NEVER;
            }
        } else if self.ring.members.len() > CROWD && !round.resent && now < carrier.next_round_at {
            // While a crowd's returns still come in, more tokens would only lengthen the queues.
            let lull = now + timeout / 60;
            carrier.resend_at = carrier.resend_at.max(lull.min(round.sent_at + timeout / 16));
            carrier.next_round_at = carrier.next_round_at.max(lull.min(round.sent_at + timeout / 10));
        }
    }

    /// Members that the multicast group does not reach. Only a carrier knows.
    pub fn multicast_missing(&self) -> Vec<NodeId> {
        let known = self.transport.multicast.is_some() && self.carrier.is_some();
        let deaf = |id: &NodeId| known && self.peers.get(id).is_some_and(|peer| !peer.hears_multicast);
        self.ring.ids().filter(deaf).collect()
    }
}
