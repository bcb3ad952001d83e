//! Asking members for promises directly: the last resort, when tokens do not bring enough.

use super::view::{Rotation, View};
use crate::promise::Promises;
use crate::timing::{LEAST_RATION, ask_ration};
use crate::{BootTime, NodeId, RingId, RingSeq, Terms};

/// Answers the ask of the member at this position, which says what it has installed and committed to.
pub fn grant(
    now: BootTime,
    view: &View,
    promises: &mut Promises,
    position: usize,
    its_ring: RingId,
    committed: RingSeq,
) -> Option<Terms> {
    // Every member has committed to this ring, so an ask from before that is an old packet.
    (committed >= view.ring.id.seq && promises.may_give(position, its_ring.seq)).then(|| {
        promises.give(now, position);
        promises.offer()
    })
}

/// That member has installed a ring above all that this node committed to, and so has waited out its promise; and if
/// the ring is quorate, so have enough others. This changes something only if this node's clock stood still.
pub fn note_left_behind(now: BootTime, promises: &mut Promises, position: usize, its_ring_is_quorate: bool) {
    if its_ring_is_quorate { promises.void_all(now) } else { promises.void(now, position) }
}

#[derive(Default)]
pub struct Lease {
    /// When quorum ends, as the policy reckons it from the promises held.
    until: BootTime,
    next_ask_at: BootTime,
    asked: Rotation,
}

impl Lease {
    pub fn set(&mut self, until: BootTime) {
        self.until = until;
    }

    pub fn runs(&self, now: BootTime) -> bool {
        now < self.until
    }

    pub fn deadline(&self, view: &View) -> BootTime {
        if view.passes { (self.until - view.timing.low_lease()).max(self.next_ask_at) } else { BootTime::NEVER }
    }

    /// Whom to ask now. All members at once may need to, so in a large ring each asks a share at a time.
    pub fn ask(&mut self, now: BootTime, view: &View, promises: &Promises, most_are_listed: bool) -> Vec<NodeId> {
        self.next_ask_at = now + view.timing.ask_gap();
        let soon = now + view.timing.short_promise();
        let short = |at: usize| at != view.position && !promises.is_released(at) && promises.held(at).until < soon;
        // Once the lease is gone there is no gap left to prevent. If most are without, asking feeds the overload.
        let urgent = self.runs(now) || !view.is_large() || most_are_listed;
        let ration = if urgent { ask_ration(view.size()) } else { LEAST_RATION };
        self.asked.take(view.size(), ration, short).into_iter().map(|at| view.id_at(at)).collect()
    }

    pub fn put_off_asking(&mut self, until: BootTime) {
        self.next_ask_at = self.next_ask_at.max(until);
    }

    /// A backup sender's third token renews every lease, for a small part of what asking costs in a large ring.
    pub fn note_backup_token(&mut self, now: BootTime, view: &View) {
        if view.is_large() {
            self.put_off_asking((now + view.timing.round()).min(self.until - view.timing.lowest_lease()));
        }
    }

    /// A joiner's lease is three tokens away; a member that moved on with a lease may ask whenever it runs low.
    pub fn begin_ring(&mut self, now: BootTime, view: &View, had_quorum: bool, has_joiners: bool) {
        if !had_quorum && view.is_large() {
            self.put_off_asking(now + view.timing.first_lease());
        } else if !had_quorum || has_joiners {
            self.put_off_asking(now + view.timing.ask_gap());
        }
    }
}
