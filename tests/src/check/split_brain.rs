//! G1: once any node has reported a quorate ring without X, X never reports quorum in an older ring.

use std::collections::BTreeMap;
use std::sync::Arc;

use totem::{NodeId, Ring, RingSeq};

use super::{Checker, Past, Verdict, fail};
use crate::timeline::{Seconds, describe_status};
use crate::world::{Cluster, Page};
use crate::{PerNode, spans};

pub struct NoSplitBrain {
    era: u32,
    /// The newest quorate ring without each node, and who reported it.
    left_out: PerNode<Option<(RingSeq, NodeId)>>,
    reported: BTreeMap<RingSeq, Arc<Ring>>,
}

impl NoSplitBrain {
    pub fn new(cluster: &Cluster) -> Self {
        Self { era: 0, left_out: PerNode::new(cluster.network.layout.hosts, |_| None), reported: BTreeMap::new() }
    }
}

impl Checker for NoSplitBrain {
    fn changed(&mut self, cluster: &Cluster, past: &Past, page: &Page, previous: Option<&Page>) -> Verdict {
        let (now, id, ring) = (cluster.now, page.status.node_id, &page.status.ring);
        let claim = || format!("node {id} reports {}", describe_status(&page.status));
        let went_back =
            previous.is_some_and(|old| old.status.ring.id != ring.id && old.status.ring.id.seq >= ring.id.seq);
        if went_back || !ring.contains(id) {
            return fail("G1 impossible ring", claim());
        }
        if past.era != self.era {
            *self = Self { era: past.era, ..Self::new(cluster) };
        }
        if page.until <= now || past.waives(&page.status) {
            return Ok(());
        }
        if let Some((seq, by)) = self.left_out[id].filter(|&(seq, _)| seq >= ring.id.seq) {
            return fail("G1 split brain", format!("{}, after node {by} reported ring {} without it", claim(), seq.0));
        }
        match self.reported.insert(ring.id.seq, ring.clone()) {
            Some(twin) if twin == *ring => return Ok(()),
            Some(twin) => {
                return fail("G1 one sequence, two rings", format!("{}; so did {}", claim(), spans(twin.ids())));
            }
            None => {}
        }
        for absent in cluster.hosts.iter().filter(|host| !ring.contains(host.id)) {
            self.left_out[absent.id] = self.left_out[absent.id].max(Some((ring.id.seq, id)));
            let rival = absent.quorate(now).filter(|rival| !past.waives(&rival.status));
            if let Some(Page { status, until }) = rival.filter(|rival| rival.status.ring.id.seq < ring.id.seq) {
                let (rival, until) = (describe_status(status), Seconds(*until));
                return fail("G1 split brain", format!("{}, and node {} {rival} until {until}", claim(), absent.id));
            }
            let mut holders = absent.holders.iter().filter(|holder| holder.ends > now && !past.waives(&holder.saw));
            if let Some(holder) = holders.find(|holder| holder.saw.ring.id.seq < ring.id.seq) {
                let ends = Seconds(holder.ends);
                return fail("G1 holder outlived", format!("{}; a holder on {} runs until {ends}", claim(), absent.id));
            }
        }
        Ok(())
    }
}
