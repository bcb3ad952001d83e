//! Tokens, which carry promises: following a sender, and becoming a backup sender when its tokens stop.

mod history;
mod sender;

use std::collections::BTreeMap;
use std::time::Duration;

use history::History;
pub use sender::{Notice, Sender};

use super::peers::Peers;
use super::view::View;
use super::wire::{Score, Token};
use crate::bitmap::Bitmap;
use crate::promise::Promises;
use crate::timing::Timing;
use crate::{BootTime, Member, NodeId, Ring, Terms};

enum Role {
    /// It starts to send tokens itself at that time, unless one comes first.
    Following {
        takeover_at: BootTime,
    },
    Sending(Box<Sender>),
}

/// What a token of the installed ring meant for this node.
pub enum Receipt {
    Repeated,
    Noted,
    /// This node follows that sender, at this pace.
    Followed(Timing),
}

pub struct Tokens {
    role: Role,
    /// The number of the first token, when this node next becomes a sender.
    first_round: u64,
    histories: BTreeMap<NodeId, History>,
    /// How many members would become backup senders before this one.
    place_in_line: usize,
    /// By the last token of a sender that comes before this node.
    most_are_listed: bool,
    followed: Option<Token>,
}

/// Who sends before whom. After the representative the order is a shuffle, so that the failure of a whole rack or
/// range of ids is unlikely to take the first few.
fn precedence(ring: &Ring, member: &Member) -> (bool, bool, u64) {
    let shuffled = fastrand::Rng::with_seed(ring.id.seq.0 << 32 ^ u64::from(member.id.get())).u64(..);
    (member.id != ring.id.representative, member.witness, shuffled)
}

fn place_in_line(view: &View, promises: &Promises) -> usize {
    let mine = precedence(&view.ring, &view.me);
    let ranks = view.ring.members.iter().map(|member| precedence(&view.ring, member)).enumerate();
    ranks.filter(|(position, rank)| rank.0 && *rank < mine && !promises.is_released(*position)).count()
}

/// Promises all of these members, or none. Tokens of a ring that fails bind nobody, and nobody counts them: they
/// protect no lease, and would only keep a member from joining a better ring without the rest.
pub fn promise_listed(now: BootTime, view: &View, promises: &mut Promises, listed: &Bitmap) -> Option<Terms> {
    let owed = (0..view.size()).filter(|&position| listed.contains(position) && position != view.position);
    let may = owed.clone().all(|at| promises.is_released(at) || promises.may_give(at, view.ring.id.seq));
    if may && view.passes {
        owed.for_each(|position| promises.give(now, position));
    }
    may.then(|| promises.offer())
}

impl Tokens {
    pub fn new(now: BootTime, first_round: u64) -> Self {
        let (role, histories) = (Role::Following { takeover_at: now }, BTreeMap::new());
        Self { role, first_round, histories, place_in_line: 0, most_are_listed: false, followed: None }
    }

    pub fn begin_ring(&mut self, now: BootTime, view: &View, promises: &Promises) {
        *self = Self { place_in_line: place_in_line(view, promises), ..Self::new(now, self.next_first_round()) };
        if !view.represents() {
            self.follow(now, view.timing);
        }
    }

    fn follow(&mut self, now: BootTime, t: Timing) {
        self.first_round = self.next_first_round();
        self.role = Role::Following { takeover_at: now + t.two_rounds() + t.takeover_delay(self.place_in_line) };
    }

    /// It skips a number, so that nobody takes a new sender's token for the successor of an old one.
    fn next_first_round(&self) -> u64 {
        self.sender().and_then(Sender::token).map_or(self.first_round, |token| token.round + 2)
    }

    pub fn deadline(&self) -> BootTime {
        match &self.role {
            Role::Following { takeover_at } => *takeover_at,
            Role::Sending(sender) => sender.deadline(),
        }
    }

    /// True if this node has just become a token sender.
    pub fn take_over_if_due(&mut self, now: BootTime, view: &View) -> bool {
        let due = matches!(self.role, Role::Following { takeover_at } if now >= takeover_at);
        if due {
            self.role = Role::Sending(Box::new(Sender::new(now, view.size(), self.first_round)));
        }
        due
    }

    pub fn sender(&self) -> Option<&Sender> {
        if let Role::Sending(sender) = &self.role { Some(sender) } else { None }
    }

    pub fn sender_mut(&mut self) -> Option<&mut Sender> {
        if let Role::Sending(sender) = &mut self.role { Some(sender) } else { None }
    }

    pub fn is_sending(&self) -> bool {
        self.sender().is_some()
    }

    pub fn most_are_listed(&self) -> bool {
        self.most_are_listed
    }

    /// The last token that this node sent or followed in this ring.
    pub fn last(&self) -> Option<&Token> {
        self.sender().map_or(self.followed.as_ref(), Sender::token)
    }

    /// The last token of each full node that sends tokens and hears this one.
    fn current(&self, now: BootTime, t: Timing) -> impl Iterator<Item = (NodeId, &History)> {
        self.histories.iter().filter(move |(_, it)| it.is_current(now, t)).map(|(id, history)| (*id, history))
    }

    pub fn is_served(&self, now: BootTime, t: Timing) -> bool {
        self.current(now, t).next().is_some()
    }

    pub fn scores(&self, now: BootTime, t: Timing) -> impl Iterator<Item = (NodeId, Score)> {
        self.current(now, t).map(|(id, history)| (id, history.score()))
    }

    /// The members that are heard by the sender that this node relies on.
    pub fn heard_by_sender(&self, now: BootTime, view: &View) -> Option<&Bitmap> {
        let rank = |id| view.ring.member(id).map(|member| precedence(&view.ring, member));
        let first = self.current(now, view.timing).min_by_key(|(id, _)| rank(*id));
        first.map(|(_, history)| history.heard())
    }

    pub fn is_overtaken(&self, sender: NodeId, token: &Token) -> bool {
        self.histories.get(&sender).is_some_and(|history| token.round < history.round())
    }

    /// Takes in a token that this node is about to return.
    pub fn receive<C>(
        &mut self,
        now: BootTime,
        view: &View,
        peers: &mut Peers<C>,
        promises: &mut Promises,
        sender: &Member,
        token: Token,
    ) -> Receipt {
        // A witness may pass promises on, but nobody waits for it to act.
        let heard = token.heard.contains(view.position) && !sender.witness;
        let unknown = !self.histories.contains_key(&sender.id);
        let history = self.histories.entry(sender.id).or_insert_with(|| History::new(token.score));
        if !history.record(now, view, promises, &token, heard) {
            return Receipt::Repeated;
        }
        if token.listed.contains(view.position) {
            peers.note_listed(now, view, sender.id, &token.listed);
        }
        if sender.witness || precedence(&view.ring, sender) > precedence(&view.ring, &view.me) {
            return Receipt::Noted;
        }
        self.most_are_listed = token.listed.len() * 2 > view.size();
        // In a large ring, late returns must not turn every member into a sender; one that is cut off still asks.
        if heard || (view.is_large() && token.heard.len() * 4 > view.size()) {
            let t = Timing::new(token.terms.timeout());
            self.follow(now, t);
            self.followed = Some(token);
            return Receipt::Followed(t);
        }
        if let (true, Role::Following { takeover_at }) = (unknown, &mut self.role) {
            // A new sender has yet to hear anyone.
            *takeover_at = (*takeover_at).max(now + view.timing.probe_patience());
        }
        Receipt::Noted
    }

    /// If the representative has stopped, nobody waits for its tokens.
    pub fn note_stop(&mut self, now: BootTime, view: &View, promises: &Promises, stopped: NodeId) {
        self.histories.remove(&stopped);
        self.place_in_line = place_in_line(view, promises);
        let gone = view.ring.position(view.ring.id.representative).is_some_and(|at| promises.is_released(at));
        if let (true, Role::Following { takeover_at }) = (gone && !self.is_served(now, view.timing), &mut self.role) {
            *takeover_at = (*takeover_at).min(now + view.timing.takeover_delay(self.place_in_line));
        }
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.histories.values_mut().for_each(|history| history.excuse(now, span));
        match &mut self.role {
            Role::Following { takeover_at } => *takeover_at = *takeover_at + span,
            Role::Sending(sender) => sender.hurry(now),
        }
    }
}
