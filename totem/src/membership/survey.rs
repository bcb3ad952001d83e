//! Testing the paths between members, which tokens do not take: for `status`, and for a full mesh.

use super::peers::Peers;
use super::view::{Rotation, View};
use crate::bitmap::Bitmap;
use crate::timing::{ROUNDS_PER_MESH_SURVEY, ROUNDS_PER_SURVEY, SURVEY_RATION};
use crate::{BootTime, NodeId};

#[derive(Default)]
pub struct Survey {
    rounds: u32,
    members: Rotation,
    /// Nodes that have not answered the survey, and are probed each round until they do.
    suspects: Vec<NodeId>,
    unreached: Vec<NodeId>,
}

impl Survey {
    pub fn unreached(&self) -> &[NodeId] {
        &self.unreached
    }

    pub fn is_due(&self) -> bool {
        self.rounds % ROUNDS_PER_SURVEY == 1
    }

    /// Whom to probe. It runs with each token that this node follows, to cost no wake-up of its own. `heard` is by the
    /// token sender. A full mesh also probes those that it has left out, to know when they may return.
    pub fn round<C>(
        &mut self,
        now: BootTime,
        view: &View,
        peers: &Peers<C>,
        heard: Option<&Bitmap>,
        full_mesh: bool,
    ) -> Vec<NodeId> {
        self.rounds = self.rounds.wrapping_add(1);
        let suspects = std::mem::take(&mut self.suspects);
        let is_heard = |id| peers.position(view, id).is_some_and(|at| heard.is_some_and(|it| it.contains(at)));
        self.note_failures(now, view, peers, |id| full_mesh || (suspects.contains(&id) && is_heard(id)));
        let most = match full_mesh {
            true => view.size().div_ceil(ROUNDS_PER_MESH_SURVEY as usize).min(SURVEY_RATION),
            false => self.is_due().into(),
        };
        // Each member starts after itself, so that they do not all probe the same one.
        let others = self.members.take(view.size() - 1, most, |_| true).into_iter();
        let others = others.map(|nth| view.id_at((view.position + 1 + nth) % view.size()));
        self.suspects.extend(others.filter(|id| !full_mesh || *id != view.ring.id.representative));
        self.suspects.sort_unstable();
        self.suspects.dedup();
        self.suspects.clone()
    }

    /// Takes as suspects those of the chosen nodes that owe an answer, members first.
    pub fn note_failures<C>(&mut self, now: BootTime, view: &View, peers: &Peers<C>, chosen: impl Fn(NodeId) -> bool) {
        let fails = |id, span| peers.is(id, |peer| peer.stopped_at.is_none() && peer.health.has_failed_for(now, span));
        let ids = peers.iter().map(|(id, _)| id);
        self.suspects = ids.filter(|id| chosen(*id) && fails(*id, view.timing.probe_patience())).collect();
        self.suspects.sort_by_key(|id| !view.ring.contains(*id));
        self.suspects.truncate(SURVEY_RATION);
        self.unreached = self.suspects.iter().copied().filter(|id| fails(*id, view.timing.cut())).collect();
    }

    /// True if that node was told as unreached.
    pub fn note_answer(&mut self, from: NodeId) -> bool {
        self.unreached.extract_if(.., |id| *id == from).count() > 0
    }
}
