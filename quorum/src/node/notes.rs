//! Short notes between the daemons of one ring, which mean nothing to the node. Each may be lost, repeated or late.

use std::collections::VecDeque;

use totem::{NodeId, Ring};

const MAX_UNREAD: usize = 64;

#[derive(Default)]
pub struct Notes {
    unread: VecDeque<(NodeId, Vec<u8>)>,
}

impl Notes {
    pub fn receive(&mut self, ring: &Ring, from: NodeId, note: Vec<u8>) {
        if ring.contains(from) && self.unread.len() < MAX_UNREAD {
            self.unread.push_back((from, note));
        }
    }

    pub fn poll(&mut self) -> Option<(NodeId, Vec<u8>)> {
        self.unread.pop_front()
    }
}
