//! The members of process groups, on every host.

use totem::{GroupEvent, NodeId, Order};

use super::{Cue, World};
use crate::check::{Ledger, Verdict};
use crate::timeline::Detail;

impl World {
    /// Lets a client act, unless its daemon is gone or frozen.
    pub fn use_group(&mut self, id: NodeId, act: impl FnOnce(&mut Order, &mut Ledger) -> String) -> Verdict {
        let host = &mut self.cluster.hosts[id];
        let Some(daemon) = host.daemon.as_mut().filter(|daemon| !daemon.paused) else { return Ok(()) };
        daemon.read_at = host.clock.read(self.cluster.now);
        let what = act(daemon.node.order(), &mut self.ledger);
        self.note(Detail::Reasons, Some(id), || what);
        self.finish_step(id, Cue::AnyStep)
    }

    pub(super) fn take_deliveries(&mut self, id: NodeId) -> Verdict {
        while let Some(delivery) = self.cluster.hosts[id].daemon.as_mut().and_then(|it| it.node.order().poll_delivery())
        {
            self.note(Detail::Reasons, Some(id), || match &delivery.event {
                GroupEvent::Batch { from, .. } => format!("{:?} get a message of client {}", delivery.to, from.pid),
                GroupEvent::Change { reason, changed, .. } => {
                    format!("{:?} are told {reason:?} {changed:?}", delivery.to)
                }
                GroupEvent::Ring(ring) => format!("{:?} enter {:?}", delivery.to, ring.id),
            });
            // A forged packet may say anything.
            if !self.checks.are_waived() {
                self.ledger.delivered(id, &delivery)?;
            }
        }
        self.counts.messages = self.ledger.messages_delivered;
        Ok(())
    }

    /// After a calm timeout with no messages, everything must have arrived in each ring that all its members are in.
    pub fn conclude_groups(&mut self) -> Verdict {
        let hosts = &self.cluster.hosts;
        if self.checks.are_waived() || self.checks.past.changed + self.cluster.timeout > self.cluster.now {
            return Ok(());
        }
        let ring_of = |id: NodeId| hosts[id].page.as_ref().filter(|_| hosts[id].is_up()).map(|page| &page.status.ring);
        for ring in hosts.ids().filter_map(|id| ring_of(id).filter(|ring| ring.id.representative == id)) {
            if ring.ids().all(|id| ring_of(id) == Some(ring)) {
                self.ledger.conclude(ring)?;
            }
        }
        Ok(())
    }
}
