//! `step-down`, on the node where it was asked for: asking the leader to resign until another node leads.

use totem::{BootTime, NodeId, Route};

use crate::RefusalKind::{InProgress, Invalid, Unknown};
use crate::message::RingMessage;
use crate::node::outbox::Outbox;
use crate::node::situation::{Situation, no_quorum};
use crate::node::view::RingView;
use crate::{Refusal, Reply, RequestId, timing};

struct Pending {
    id: RequestId,
    leader: NodeId,
    /// The leader has said that it waits for its holders.
    awaits_holders: bool,
    resend_at: BootTime,
    gives_up_at: BootTime,
}

#[derive(Default)]
pub struct StepDown {
    pending: Option<Pending>,
}

impl StepDown {
    pub fn start(&mut self, id: RequestId, situation: Situation, view: &RingView) -> Result<(), Refusal> {
        let leader = view.ring().leader.filter(|_| situation.quorate).ok_or_else(no_quorum)?;
        if self.pending.is_some() {
            return Err(InProgress.because("in progress: the leader is stepping down already"));
        }
        if !view.has_successor_to(leader) {
            return Err(Invalid.because(format!("no node but {leader} is here that could lead")));
        }
        let (resend_at, gives_up_at) = (situation.now, situation.request_deadline());
        self.pending = Some(Pending { id, leader, awaits_holders: false, resend_at, gives_up_at });
        Ok(())
    }

    /// The leader limits that wait itself, so the request's time counts from the end of it.
    pub fn handle_holders_awaited(&mut self, situation: Situation) {
        if let Some(pending) = &mut self.pending {
            (pending.awaits_holders, pending.gives_up_at) = (true, situation.request_deadline());
        }
    }

    /// The leader whose holders this request waits for.
    pub fn awaited_leader(&self) -> Option<NodeId> {
        self.pending.as_ref().filter(|pending| pending.awaits_holders).map(|pending| pending.leader)
    }

    pub fn tend(&mut self, situation: Situation, view: &RingView, outbox: &mut Outbox) {
        let Some(pending) = &mut self.pending else { return };
        let (ring, old, now) = (view.ring(), pending.leader, situation.now);
        let answer = if let Some(new) = ring.leader.filter(|new| *new != old && situation.quorate) {
            Ok(Reply::Done(vec![format!("leader: {old} -> {new}")]))
        } else if situation.withdrawn || now >= pending.gives_up_at || !view.passes() {
            Err(Unknown.because("no other node has taken over yet; see `quorumctl status`"))
        } else {
            if now >= pending.resend_at {
                pending.resend_at = now + timing::resend(situation.timeout);
                if ring.leader == Some(old) {
                    let request = RingMessage::StepDown { asker: view.me() };
                    outbox.send_in_ring(ring.id, vec![view.next_hop(old)], Route::AllLinks, request);
                }
            }
            return;
        };
        outbox.answer(pending.id, answer);
        self.pending = None;
    }

    pub fn deadline(&self) -> BootTime {
        self.pending.as_ref().map_or(BootTime::NEVER, |pending| pending.gives_up_at.min(pending.resend_at))
    }
}
