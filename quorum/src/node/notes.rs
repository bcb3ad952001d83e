//! Short notes between the daemons of one ring, which mean nothing to the node. Each may be lost, repeated or late.

use totem::{BootTime, NodeId, Route};

use super::Node;
use crate::message::Message;

const MAX_UNREAD: usize = 64;

impl Node {
    pub fn send_note(&mut self, now: BootTime, to: &[NodeId], note: Vec<u8>) {
        self.input(now, |node| node.totem.send_upper(now, to, Route::AllLinks, Message::Note(note)));
    }

    pub fn poll_note(&mut self) -> Option<(NodeId, Vec<u8>)> {
        self.notes.pop_front()
    }

    pub(super) fn handle_note(&mut self, from: NodeId, note: Vec<u8>) {
        if self.view.ring.contains(from) && self.notes.len() < MAX_UNREAD {
            self.notes.push_back((from, note));
        }
    }
}
