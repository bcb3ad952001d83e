//! A change of voters begins only if every member's running promises pass the new tally (G2).

use totem::{BootTime, NodeId, Route};

use super::Inputs;
use super::followers::Followers;
use super::queue::BatchId;
use crate::RefusalKind::WouldLoseQuorum;
use crate::amendment::Amendment;
use crate::message::RingMessage;
use crate::node::lease;
use crate::node::outbox::Outbox;
use crate::node::situation::Situation;
use crate::record::{LogEntry, Outcome};
use crate::voter_set::VoterSet;
use crate::{describe, timing};

pub struct LeaseCheck {
    number: u64,
    voter_set: VoterSet,
    /// `None` for a change that the ring makes by itself.
    asked_by: Option<BatchId>,
    gives_up_at: BootTime,
    resend_at: BootTime,
}

pub enum CheckResult {
    Pending,
    /// The first entry of the change, after which both the old voters and the new must agree.
    Passed(LogEntry),
    /// With the entry that tells whoever asked.
    Failed(Option<LogEntry>),
}

impl LeaseCheck {
    pub fn new(situation: Situation, number: u64, voter_set: VoterSet, asked_by: Option<BatchId>) -> Self {
        let gives_up_at = situation.now + timing::lease_check_limit(situation.timeout);
        Self { number, voter_set, asked_by, gives_up_at, resend_at: situation.now }
    }

    pub fn tend(&mut self, inputs: &Inputs<'_>, followers: &Followers, outbox: &mut Outbox) -> CheckResult {
        let Inputs { situation, view, totem, .. } = *inputs;
        let (now, timeout, rules) = (situation.now, situation.timeout, view.rules());
        let joint = || rules.edited(|rules| rules.next = Some(self.voter_set.clone()));
        let has_passed = |position| followers.progress(position).is_some_and(|it| it.checked >= self.number);
        let others = view.ring().ids().enumerate().filter(|(_, id)| *id != view.me());
        let awaited: Vec<NodeId> = others.filter(|(position, _)| !has_passed(*position)).map(|(_, id)| id).collect();

        if awaited.is_empty() && lease::would_survive(&self.voter_set, situation, view, totem) {
            let outcome = Outcome::Done(describe::changes(&rules.voter_set, &self.voter_set));
            let entry = self.asked_by.map(|batch| batch.closing_entry(outcome)).unwrap_or_default();
            return CheckResult::Passed(LogEntry { rules: Some(joint()), ..entry });
        }
        if now >= self.gives_up_at {
            let refusal = WouldLoseQuorum.because(format!(
                "node {} does not hear enough of the others to keep quorum through the change; see `quorumctl status`",
                describe::list(if awaited.is_empty() { vec![view.me()] } else { awaited })
            ));
            return CheckResult::Failed(self.asked_by.map(|batch| batch.closing_entry(Outcome::Refused(refusal))));
        }
        if now >= self.resend_at {
            let check = RingMessage::Check { number: self.number, joint: Amendment::new(Some(rules), &joint()) };
            outbox.send_in_ring(view.ring().id, awaited, Route::AllLinks, check);
            let age = timing::lease_check_limit(timeout).saturating_sub(self.gives_up_at - now);
            self.resend_at = now + timing::resend_soon(timeout, age);
        }
        CheckResult::Pending
    }

    pub fn deadline(&self) -> BootTime {
        self.resend_at
    }
}
