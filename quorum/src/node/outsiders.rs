//! What is said to nodes outside the ring: asking for the rules to judge them by, and telling the removed.

use totem::{BootTime, Route};

use super::outbox::Outbox;
use super::situation::Situation;
use crate::electorate::Electorate;
use crate::message::Message;
use crate::timing;

#[derive(Default)]
pub struct Outsiders {
    /// The fingerprint of the rules last asked for, and when they may be asked for again.
    rules_asked: u64,
    ask_again_at: BootTime,
}

impl Outsiders {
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
            let notice = Message::Removed { cluster: electorate.rules().cluster, stamp: electorate.replica.stamp() };
            outbox.send(callers, Route::AllLinks, notice);
        }
    }
}
