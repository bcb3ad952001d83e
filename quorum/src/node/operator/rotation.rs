//! `key rotate` waits until removed hosts have left the ring, since every member gets the new key.

use totem::{BootTime, Key};

use crate::RefusalKind::InProgress;
use crate::node::outbox::Outbox;
use crate::node::situation::Situation;
use crate::rules::Rules;
use crate::{Refusal, RequestId};

#[derive(Default)]
pub struct Rotation {
    waiting: Option<(RequestId, Key, BootTime)>,
}

pub fn check_no_removal(rules: &Rules) -> Result<(), Refusal> {
    match rules.next.is_none() && rules.departing.is_empty() {
        true => Ok(()),
        false => Err(InProgress.because(
            "in progress: the nodes are being changed, and a removed host must not get the new key; try again when \
             `quorumctl status` no longer shows it as a member",
        )),
    }
}

impl Rotation {
    pub fn start(&mut self, id: RequestId, key: Key, situation: Situation) -> Result<(), Refusal> {
        if self.waiting.is_some() {
            return Err(InProgress.because("in progress: a key rotation is under way already"));
        }
        self.waiting = Some((id, key, situation.request_deadline()));
        Ok(())
    }

    /// The request, once it may be submitted.
    pub fn poll(&mut self, situation: Situation, rules: &Rules, outbox: &mut Outbox) -> Option<(RequestId, Key)> {
        let gives_up_at = self.waiting.as_ref()?.2;
        match situation.check_changeable().and_then(|()| check_no_removal(rules)) {
            Ok(()) => return self.waiting.take().map(|(id, key, _)| (id, key)),
            Err(refusal) if refusal.kind == InProgress && situation.now < gives_up_at => {}
            Err(refusal) => outbox.answer(self.waiting.take()?.0, Err(refusal)),
        }
        None
    }

    pub fn deadline(&self) -> BootTime {
        self.waiting.as_ref().map_or(BootTime::NEVER, |(.., gives_up_at)| *gives_up_at)
    }
}
