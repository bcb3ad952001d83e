//! `step-down`: asking for new rings until another node leads.

use totem::{BootTime, NodeId};

use crate::RefusalKind::{InProgress, Invalid, Unknown};
use crate::node::outbox::Outbox;
use crate::node::situation::{Situation, no_quorum};
use crate::node::view::RingView;
use crate::{Refusal, Reply, RequestId};

#[derive(Clone, Copy)]
struct Pending {
    id: RequestId,
    leader: NodeId,
    gives_up_at: BootTime,
}

#[derive(Default)]
pub struct StepDown {
    pending: Option<Pending>,
}

impl StepDown {
    pub fn start(&mut self, id: RequestId, situation: Situation, view: &RingView) -> Result<(), Refusal> {
        let (ring, voters) = (view.ring(), &view.rules().roll.voters);
        let leader = ring.leader.filter(|_| situation.quorate).ok_or_else(no_quorum)?;
        if self.pending.is_some() {
            return Err(InProgress.because("in progress: the leader is stepping down already"));
        }
        if !ring.members.iter().any(|it| it.id != leader && !it.witness && voters.contains_key(&it.id)) {
            return Err(Invalid.because(format!("no node but {leader} is here that could lead")));
        }
        self.pending = Some(Pending { id, leader, gives_up_at: situation.request_deadline() });
        Ok(())
    }

    /// The leader that the next election is to pass over.
    pub fn deposes(&self) -> Option<NodeId> {
        self.pending.map(|pending| pending.leader)
    }

    pub fn tend(&mut self, situation: Situation, view: &RingView, outbox: &mut Outbox) {
        let (Some(Pending { id, leader: old, gives_up_at }), ring) = (self.pending, view.ring()) else { return };
        let answer = if let Some(new) = ring.leader.filter(|new| *new != old && situation.quorate) {
            Ok(Reply::Done(vec![format!("leader: {old} -> {new}")]))
        } else if situation.withdrawn || situation.now >= gives_up_at || !view.passes() {
            Err(Unknown.because("no other node has taken over yet; see `quorumctl status`"))
        } else {
            if ring.leader == Some(old) && ring.members.iter().any(|it| it.id != old && !it.witness) {
                outbox.ask_for_new_ring();
            }
            return;
        };
        self.pending = None;
        outbox.answer(id, answer);
    }

    pub fn deadline(&self) -> BootTime {
        self.pending.map_or(BootTime::NEVER, |pending| pending.gives_up_at)
    }
}
