//! Opening packets, and deciding which incarnation speaks for a node id.

use std::net::SocketAddr;

use minicbor::{Decode, Encode};

use super::window::Window;
use super::{MAX_CONTACTS, Path, SAFE_PAYLOAD, Transport};
use crate::codec::{self, Unreadable};
use crate::seal::{Channel, Header, Opener};
use crate::{BootTime, Incarnation, KeyId, NodeId, Rejection};

const RETIRED_KEPT: usize = 8;

pub struct Session {
    pub incarnation: Incarnation,
    /// One for each cluster key that it has used.
    pub(super) openers: Vec<Opener>,
    window: Option<Window>,
    pub heard_at: Option<BootTime>,
}

/// A challenge that an incarnation has yet to answer.
pub(super) struct Challenge {
    incarnation: Incarnation,
    nonce: u64,
    began: BootTime,
    sent_at: BootTime,
}

#[derive(Encode, Decode)]
pub(super) enum Handshake {
    #[n(0)]
    Challenge(#[n(0)] u64),
    #[n(1)]
    Proof(#[n(0)] u64),
    /// Another live daemon has your id.
    #[n(2)]
    Taken,
    /// A challenge from a program that wants no session.
    #[n(3)]
    Probe(#[n(0)] u64),
}

/// Where a packet came from.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub node: NodeId,
    pub link: u8,
}

pub enum Opened<'a> {
    Nothing,
    /// An incarnation has just proved that it is alive, and now speaks for its id.
    Greeted(NodeId, Incarnation),
    Payload(Origin, Channel, &'a [u8]),
}

/// What membership knows that bears on a packet from an unknown incarnation.
pub struct Welcome<F> {
    /// Whether to answer a packet that is not addressed to this node alone.
    pub unaddressed: bool,
    /// Whether promises to the known incarnation of this id are running; `None` if it has released them.
    pub promised: F,
}

impl Transport {
    pub fn open<'a>(
        &mut self,
        now: BootTime,
        from: SocketAddr,
        packet: &'a mut [u8],
        welcome: Welcome<impl Fn(NodeId) -> Option<bool>>,
    ) -> Opened<'a> {
        self.counters.packets_received += 1;
        let opened = self.realm.read(packet).and_then(|header| {
            self.unseal(now, from, &header, packet, welcome).map_err(|cause| (cause, Some(header.from)))
        });
        opened.unwrap_or_else(|(cause, claimed)| {
            self.reject(now, cause, from, claimed);
            Opened::Nothing
        })
    }

    fn unseal<'a>(
        &mut self,
        now: BootTime,
        from: SocketAddr,
        header: &Header,
        packet: &'a mut [u8],
        welcome: Welcome<impl Fn(NodeId) -> Option<bool>>,
    ) -> Result<Opened<'a>, Rejection> {
        let (_, key) = self.keys.iter().find(|(id, _)| *id == header.key).ok_or(Rejection::WrongKey)?;
        let own = (header.from, header.incarnation) == (self.me, self.incarnation);
        let for_another = header.to.is_some_and(|to| to != self.me);
        if own || (for_another && self.multicast.is_some()) {
            return Ok(Opened::Nothing);
        } else if for_another {
            return Err(Rejection::Misaddressed);
        }
        let derive = || self.realm.opener(key, header.from, header.incarnation).ok_or(Rejection::Rubbish);
        let contact = self.contacts.get_mut(&header.from);
        let Some(contact) = contact.filter(|contact| contact.incarnation() == Some(header.incarnation)) else {
            if header.to.is_none() && !welcome.unaddressed {
                return Ok(Opened::Nothing);
            }
            let opener = derive()?;
            let payload = opener.open(packet).ok_or(Rejection::Rubbish)?;
            return self.meet(now, from, header, opener, payload, (welcome.promised)(header.from));
        };
        let Some(session) = &mut contact.session else { return Ok(Opened::Nothing) };
        if !session.openers.iter().any(|opener| opener.key == header.key) {
            session.openers.reserve_exact(1);
            session.openers.push(derive()?);
        }
        let opener = session.openers.iter().find(|opener| opener.key == header.key);
        let payload = opener.and_then(|opener| opener.open(packet)).ok_or(Rejection::Rubbish)?;
        let window = session.window.get_or_insert_with(|| Window::from(0));
        if !window.admit(header.counter) {
            return Err(Rejection::Replayed);
        }
        let newest = window.highest() == header.counter;
        session.heard_at = Some(now);
        let path = contact.path(header.link);
        path.heard_at = Some(now);
        if newest || path.learned.is_none() {
            path.learned = Some(from);
        }
        self.note_key(header.key);
        if header.channel == Channel::Handshake {
            return self.answer_handshake(now, from, header, payload).map(|_| Opened::Nothing);
        }
        Ok(Opened::Payload(Origin { node: header.from, link: header.link }, header.channel, payload))
    }

    fn note_key(&mut self, key: KeyId) {
        if self.sealer.as_ref().is_some_and(|sealer| sealer.key != key) {
            self.other_key_in_use = Some(key);
        }
    }

    /// Answers a challenge, and returns the nonce of a proof.
    fn answer_handshake(
        &mut self,
        now: BootTime,
        from: SocketAddr,
        header: &Header,
        payload: &[u8],
    ) -> Result<Option<u64>, Rejection> {
        match codec::decode(payload) {
            Ok(Handshake::Challenge(nonce) | Handshake::Probe(nonce)) => {
                self.send_handshake(from, header, &Handshake::Proof(nonce))
            }
            Ok(Handshake::Proof(nonce)) => return Ok(Some(nonce)),
            Ok(Handshake::Taken) => self.reject(now, Rejection::DuplicateId, from, Some(self.me)),
            Err(Unreadable::Newer) => {}
            Err(Unreadable::Malformed) => return Err(Rejection::Rubbish),
        }
        Ok(None)
    }

    /// An authentic packet from an incarnation that has no session. It may be a recording.
    fn meet(
        &mut self,
        now: BootTime,
        from: SocketAddr,
        header: &Header,
        opener: Opener,
        payload: &[u8],
        promised: Option<bool>,
    ) -> Result<Opened<'static>, Rejection> {
        if header.from == self.me {
            return Err(Rejection::DuplicateId);
        }
        if self.contacts.len() >= MAX_CONTACTS && !self.contacts.contains_key(&header.from) {
            return Err(Rejection::Rubbish);
        }
        let is_handshake = header.channel == Channel::Handshake;
        // It must leave no contact, which blank nodes would take for a cluster that they cannot hear.
        if is_handshake && matches!(codec::decode(payload), Ok(Handshake::Probe(_))) {
            return self.answer_handshake(now, from, header, payload).map(|_| Opened::Nothing);
        }
        self.note_key(header.key);
        let proof = if is_handshake { self.answer_handshake(now, from, header, payload)? } else { None };
        let (t, nonce) = (self.timing, self.rng.u64(..));
        let contact = self.contacts.entry(header.from).or_default();
        let retired = contact.retired.contains(&header.incarnation);
        let challenge = contact.challenge.as_mut().filter(|challenge| challenge.incarnation == header.incarnation);
        let Some(challenge) = challenge.filter(|challenge| now < challenge.sent_at + t.transfer_memory()) else {
            // A recording of an old run must not displace the challenge to a new one. Nor may two daemons with one id
            // displace each other's at once, or each answer would bring another challenge.
            let stands_until = |it: &Challenge| if retired { it.sent_at + t.timeout } else { it.began + t.round() };
            if contact.challenge.as_ref().is_none_or(|other| now >= stands_until(other)) {
                contact.challenge =
                    Some(Challenge { incarnation: header.incarnation, nonce, began: now, sent_at: now });
                self.send_handshake(from, header, &Handshake::Challenge(nonce));
            }
            return if retired { Err(Rejection::Replayed) } else { Ok(Opened::Nothing) };
        };
        if proof != Some(challenge.nonce) {
            if proof.is_none() && now >= challenge.sent_at + t.challenge_resend() {
                challenge.sent_at = now;
                let again = Handshake::Challenge(challenge.nonce);
                self.send_handshake(from, header, &again);
            }
            return if retired { Err(Rejection::Replayed) } else { Ok(Opened::Nothing) };
        }
        // The newcomer may be a clone, so the known incarnation keeps the id for as long as it may be alive.
        if let (Some(known), Some(promised)) = (&contact.session, promised) {
            if known.heard_at.is_some_and(|at| at > challenge.began + t.lately()) {
                challenge.began = now - t.clone_recheck();
                challenge.nonce = nonce;
                self.send_handshake(from, header, &Handshake::Taken);
                return Err(Rejection::DuplicateId);
            }
            if promised || known.heard_at.is_some_and(|at| now < at + t.lately()) {
                challenge.nonce = nonce;
                return Ok(Opened::Nothing);
            }
        }
        let window = Some(Window::from(header.counter + 1));
        contact.replace(Session {
            incarnation: header.incarnation,
            openers: vec![opener],
            window,
            heard_at: Some(now),
        });
        let path = contact.path(header.link);
        (path.learned, path.heard_at) = (Some(from), Some(now));
        Ok(Opened::Greeted(header.from, header.incarnation))
    }

    /// Takes a ring's word for a member's incarnation, which spares n² handshakes: its proposer challenged each.
    pub fn vouch(&mut self, node: NodeId, incarnation: Incarnation) {
        let contact = self.contacts.entry(node).or_default();
        if contact.incarnation() != Some(incarnation) {
            contact.replace(Session { incarnation, openers: Vec::new(), window: None, heard_at: None });
        }
    }

    /// Whether another incarnation has taken this one's place.
    pub fn is_retired(&self, node: NodeId, incarnation: Incarnation) -> bool {
        self.contacts.get(&node).is_some_and(|contact| contact.retired.contains(&incarnation))
    }

    fn send_handshake(&mut self, to: SocketAddr, about: &Header, message: &Handshake) {
        if let Some(payload) = codec::encode_into(message, &mut [0; SAFE_PAYLOAD]) {
            let mut transmit = self.spare_transmit(about.link);
            transmit.to.push(to);
            self.enqueue(transmit, Channel::Handshake, about.link, Some(about.from), payload);
        }
    }
}

impl super::Contact {
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.session.as_ref().map(|session| session.incarnation)
    }

    pub fn has_address(&self) -> bool {
        self.paths.iter().any(|path| path.address().is_some())
    }

    /// Whether an incarnation that is neither the known one nor an earlier one has called since then.
    pub fn has_rival(&self, since: BootTime) -> bool {
        let is_new = |it: &Challenge| it.sent_at >= since && !self.retired.contains(&it.incarnation);
        self.session.is_some() && self.challenge.as_ref().is_some_and(is_new)
    }

    /// When an unproven incarnation was first and last challenged.
    pub fn challenged_since(&self) -> Option<(BootTime, BootTime)> {
        self.challenge.as_ref().map(|challenge| (challenge.began, challenge.sent_at))
    }

    /// Whether it has an address of its own, or showed any life after that time.
    pub fn is_worth_keeping(&self, after: BootTime) -> bool {
        self.paths.iter().any(|path| !path.configured.is_empty() || path.heard_at.is_some_and(|at| at >= after))
            || self.challenge.as_ref().is_some_and(|challenge| challenge.sent_at >= after)
    }

    fn replace(&mut self, session: Session) {
        self.retired.retain(|old| *old != session.incarnation);
        (self.challenge, self.rejected) = (None, None);
        self.paths.iter_mut().for_each(Path::forget_losses);
        if let Some(old) = self.session.replace(session) {
            self.retired.insert(0, old.incarnation);
            self.retired.truncate(RETIRED_KEPT);
        }
    }
}
