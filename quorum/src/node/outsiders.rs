//! Nodes outside the ring: listening for them, asking for the rules to judge them by, and telling the removed.

use totem::Rejection::{DuplicateId, Misaddressed, WrongKey, WrongVersion};
use totem::{BootTime, NodeId, Route, Totem};

use super::outbox::Outbox;
use super::situation::Situation;
use super::view::RingView;
use crate::electorate::Electorate;
use crate::message::Message;
use crate::rules::Rules;
use crate::{Obstacle, timing};

#[derive(Default)]
pub struct Outsiders {
    /// The fingerprint of the rules last asked for, and when they may be asked for again.
    rules_asked: u64,
    ask_again_at: BootTime,
    /// Whether a founded record was heard of, when this last looked.
    heard: bool,
}

/// An unreadable packet in the name of a member, whose other packets are sound, was merely damaged.
pub fn may_hide_a_cluster(packet: &totem::Rejected, ring: &totem::Ring) -> bool {
    let is_from_member = packet.claimed_id.is_some_and(|id| ring.contains(id));
    packet.cause == DuplicateId || (matches!(packet.cause, WrongKey | WrongVersion | Misaddressed) && !is_from_member)
}

/// A caller that may be in a founded cluster, though its record cannot be seen: its packets are ignored, it has a
/// member's id, or it is unknown here and cannot hear this node.
pub fn unreadable_caller(now: BootTime, rules: &Rules, totem: &Totem<Electorate>) -> Option<NodeId> {
    let ignored = totem.ignored(now).into_iter();
    let mut foreign = ignored.filter(|it| may_hide_a_cluster(it, totem.ring()));
    let is_unknown =
        |id: &NodeId| !rules.counts_on(*id) && !totem.ring().contains(*id) && totem.voter_state_of(*id).is_none();
    let unmet = || totem.contested_member(now).or_else(|| totem.contacts().find(is_unknown));
    foreign.find_map(|it| it.claimed_id).or_else(|| (!rules.founded).then(unmet)?)
}

impl Outsiders {
    /// Ends the listening after a start, and has rings judged again when what was heard has changed.
    pub fn listen(
        &mut self,
        now: BootTime,
        view: &RingView,
        electorate: &mut Electorate,
        totem: &mut Totem<Electorate>,
    ) {
        if electorate.listening.is_due_to_end(now) && unreadable_caller(now, electorate.rules(), totem).is_some() {
            electorate.listening.begin_again(now);
        }
        if electorate.listening.expire(now) && !view.passes() {
            totem.reconsider(now);
        }
        let heard = electorate.heard().is_some();
        let explains = matches!(view.verdict().obstacle, Some(Obstacle::ClusterExists(_)));
        // Only a new verdict tells the other members that the cause is gone.
        if std::mem::replace(&mut self.heard, heard) && !heard && explains {
            totem.ask_for_new_ring(now, electorate);
        }
    }

    /// Sends what the electorate found wanting while it judged possible rings.
    pub fn tend(&mut self, situation: Situation, electorate: &mut Electorate, outbox: &mut Outbox) {
        if let Some((holder, rules)) = electorate.wanted_rules.take()
            && (rules != self.rules_asked || situation.now >= self.ask_again_at)
        {
            (self.rules_asked, self.ask_again_at) = (rules, situation.now + timing::refetch_rules(situation.timeout));
            outbox.send(vec![holder], Route::AllLinks, Message::AskRules);
        }
        let callers = std::mem::take(&mut electorate.removed_callers);
        if !callers.is_empty() && situation.quorate && electorate.replica.is_committed() {
            let notice =
                Message::Removed { cluster: electorate.rules().cluster, version: electorate.replica.version() };
            outbox.send(callers, Route::AllLinks, notice);
        }
    }
}
