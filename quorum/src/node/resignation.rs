//! `step-down`, on the leader: letting its holders finish while it still leads, then having another node elected.

use totem::{BootTime, NodeId, Route};

use super::outbox::Outbox;
use super::situation::Situation;
use super::view::RingView;
use crate::Claim;
use crate::message::RingMessage;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    AwaitingHolders {
        since: BootTime,
    },
    Electing {
        gives_up_at: BootTime,
    },
}

#[derive(Default)]
pub struct Resignation {
    state: State,
}

impl Resignation {
    /// A member's request, which it repeats. The representative passes it on to the leader.
    pub fn handle_request(&mut self, asker: NodeId, situation: Situation, view: &RingView, outbox: &mut Outbox) {
        let Some(leader) = view.ring().leader else { return };
        if leader != view.me() {
            return view.relay(leader, RingMessage::StepDown { asker }, outbox);
        }
        if self.state == State::Idle && can_resign(situation, view) {
            self.state = State::AwaitingHolders { since: situation.now };
        }
        if self.awaits_holders_until(situation).is_some() {
            let reply = RingMessage::HoldersAwaited { asker };
            outbox.send_in_ring(view.ring().id, vec![view.next_hop(asker)], Route::AllLinks, reply);
        }
    }

    pub fn tend(&mut self, situation: Situation, view: &RingView, outbox: &mut Outbox) {
        self.state = match self.state {
            State::Idle => return,
            _ if !can_resign(situation, view) => State::Idle,
            State::AwaitingHolders { .. } if self.awaits_holders_until(situation).is_none() => {
                State::Electing { gives_up_at: situation.request_deadline() }
            }
            State::Electing { gives_up_at } if situation.now >= gives_up_at => State::Idle,
            State::AwaitingHolders { .. } | State::Electing { .. } => self.state,
        };
        if self.is_electing() {
            outbox.ask_for_new_ring();
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.state != State::Idle
    }

    /// Whether the next election is to pass this node over.
    pub fn is_electing(&self) -> bool {
        matches!(self.state, State::Electing { .. })
    }

    pub fn awaits_holders_until(&self, situation: Situation) -> Option<BootTime> {
        let State::AwaitingHolders { since } = self.state else { return None };
        situation.awaits_holders_until(Claim::Leadership, since)
    }

    pub fn deadline(&self, situation: Situation) -> BootTime {
        match self.state {
            State::Electing { gives_up_at } => gives_up_at,
            State::Idle | State::AwaitingHolders { .. } => {
                self.awaits_holders_until(situation).unwrap_or(BootTime::NEVER)
            }
        }
    }
}

fn can_resign(situation: Situation, view: &RingView) -> bool {
    view.passes() && !situation.withdrawn && view.ring().leader == Some(view.me()) && view.has_successor_to(view.me())
}
