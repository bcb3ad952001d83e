//! The installed ring, as this node sees it.

use std::sync::Arc;

use crate::timing::{SMALL_CLUSTER, Timing};
use crate::{Incarnation, Member, NodeId, Ring};

pub struct View {
    pub me: Member,
    pub ring: Arc<Ring>,
    /// This node's position in the ring.
    pub position: usize,
    /// Whether the ring has the votes for quorum.
    pub passes: bool,
    /// From the shortest timeout that any member offers.
    pub timing: Timing,
}

impl View {
    pub fn represents(&self) -> bool {
        self.ring.id.representative == self.me.id
    }

    pub fn size(&self) -> usize {
        self.ring.members.len()
    }

    pub fn is_large(&self) -> bool {
        self.size() > SMALL_CLUSTER
    }

    pub fn id_at(&self, position: usize) -> NodeId {
        self.ring.members[position].id
    }

    pub fn position_of(&self, id: NodeId, incarnation: Incarnation) -> Option<usize> {
        self.ring.position(id).filter(|&position| self.ring.members[position].incarnation == incarnation)
    }
}

/// Takes indices in turn, for work that is rationed.
#[derive(Default)]
pub struct Rotation(usize);

impl Rotation {
    /// Up to `most` wanted indices below `count`, from where the last call stopped.
    pub fn take(&mut self, count: usize, most: usize, wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        let all = (0..count).map(|step| (self.0 + step) % count);
        let chosen: Vec<usize> = all.filter(|&at| wanted(at)).take(most).collect();
        self.0 = chosen.last().map_or(self.0, |last| last + 1);
        chosen
    }
}
