//! G1: once any node has reported a quorate ring without X, X never reports quorum in an older ring.
//!
//! The nodes that a force leaves out may go on beside it. Each side is still judged by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use quorum::Status;
use totem::{NodeId, Ring, RingSeq};

use super::past::epoch;
use super::{Checker, Past, Verdict, fail};
use crate::spans;
use crate::timeline::{Seconds, describe_status};
use crate::world::{Cluster, Page};

#[derive(Default)]
pub struct NoSplitBrain {
    /// By epoch and node: the newest quorate ring without it, and who reported that.
    left_out: BTreeMap<(u64, NodeId), (RingSeq, NodeId)>,
    reported: BTreeMap<(u64, RingSeq), Arc<Ring>>,
    /// The epoch in which each running daemon last reported quorum.
    epochs: BTreeMap<NodeId, u64>,
}

impl Checker for NoSplitBrain {
    fn ended(&mut self, _: &Cluster, _: &Past, id: NodeId) {
        self.epochs.remove(&id);
    }

    fn inspect(&mut self, cluster: &Cluster, past: &Past) -> Verdict {
        if let Some(surviving) = past.surviving_epoch(cluster) {
            self.left_out.retain(|(epoch, _), _| *epoch <= surviving);
            self.reported.retain(|(epoch, _), _| *epoch <= surviving);
        }
        Ok(())
    }

    fn changed(&mut self, cluster: &Cluster, past: &Past, page: &Page, previous: Option<&Page>) -> Verdict {
        let (now, id, ring) = (cluster.now, page.status.node_id, &page.status.ring);
        let claim = || format!("node {id} reports {}", describe_status(&page.status));
        let went_back =
            previous.is_some_and(|old| old.status.ring.id != ring.id && old.status.ring.id.seq >= ring.id.seq);
        if went_back || !ring.contains(id) {
            return fail("G1 impossible ring", claim());
        }
        if page.until <= now || past.waives(&page.status) {
            return Ok(());
        }
        let own = epoch(&page.status);
        if own > past.forces.into() || self.epochs.insert(id, own).is_some_and(|before| before > own) {
            return fail("G1 wrong side of a force", claim());
        }
        let is_rival = |other: &Status| epoch(other) == own && other.ring.id.seq < ring.id.seq && !past.waives(other);
        if let Some((seq, by)) = self.left_out.get(&(own, id)).filter(|(seq, _)| *seq >= ring.id.seq) {
            return fail("G1 split brain", format!("{}, after node {by} reported ring {} without it", claim(), seq.0));
        }
        match self.reported.insert((own, ring.id.seq), ring.clone()) {
            Some(twin) if twin == *ring => return Ok(()),
            Some(twin) => {
                return fail("G1 one sequence, two rings", format!("{}; so did {}", claim(), spans(twin.ids())));
            }
            None => {}
        }
        for absent in cluster.hosts.iter().filter(|host| !ring.contains(host.id)) {
            let newest = self.left_out.entry((own, absent.id)).or_insert((ring.id.seq, id));
            *newest = (*newest).max((ring.id.seq, id));
            if let Some(Page { status, until }) = absent.quorate(now).filter(|rival| is_rival(&rival.status)) {
                let (rival, until) = (describe_status(status), Seconds(*until));
                return fail("G1 split brain", format!("{}, and node {} {rival} until {until}", claim(), absent.id));
            }
            if let Some(holder) = absent.holders.iter().find(|holder| holder.ends > now && is_rival(&holder.saw)) {
                let ends = Seconds(holder.ends);
                return fail("G1 holder outlived", format!("{}; a holder on {} runs until {ends}", claim(), absent.id));
            }
        }
        Ok(())
    }
}
