//! What the parts of a node want done: events for the caller, and commands for the ring protocol.

use std::collections::VecDeque;

use totem::{BootTime, NodeId, RingId, Route, Totem};

use crate::electorate::Electorate;
use crate::message::{Message, RingMessage};
use crate::{Answer, Event, RequestId};

#[expect(clippy::large_enum_variant, reason = "nearly all are messages, and a box would cost each an allocation")]
enum Command {
    Send(Vec<NodeId>, Route, Message),
    Shun(NodeId),
    AskForNewRing,
}

#[derive(Default)]
pub struct Outbox {
    events: VecDeque<Event>,
    commands: Vec<Command>,
}

impl Outbox {
    pub fn event(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub fn answer(&mut self, request: RequestId, answer: Answer) {
        self.event(Event::Answer { request, answer });
    }

    pub fn warn(&mut self, text: impl Into<String>) {
        self.event(Event::Notice { warning: true, text: text.into() });
    }

    pub fn send(&mut self, to: Vec<NodeId>, route: Route, message: Message) {
        self.commands.push(Command::Send(to, route, message));
    }

    pub fn send_in_ring(&mut self, ring: RingId, to: Vec<NodeId>, route: Route, message: RingMessage) {
        self.send(to, route, Message::InRing(ring, message));
    }

    /// Leaves a member out of the next rings, because it holds the others up.
    pub fn shun(&mut self, id: NodeId) {
        self.commands.push(Command::Shun(id));
    }

    pub fn ask_for_new_ring(&mut self) {
        self.commands.push(Command::AskForNewRing);
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Carries out the commands, in order. Short messages are sealed now, so this must precede a change of keys.
    pub fn flush(&mut self, now: BootTime, totem: &mut Totem<Electorate>, electorate: &Electorate) {
        for command in self.commands.drain(..) {
            match command {
                Command::Send(to, route, message @ Message::InRing(..)) => {
                    totem.send_to_members(now, &to, route, message)
                }
                Command::Send(to, route, message) => totem.send_upper(now, &to, route, message),
                Command::Shun(id) => totem.shun(now, id),
                Command::AskForNewRing => totem.ask_for_new_ring(now, electorate),
            }
        }
    }
}
