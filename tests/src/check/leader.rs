//! G4: at most one node claims to lead at any instant, and each new leader has a higher term.

use std::collections::BTreeMap;

use quorum::Status;
use totem::NodeId;

use super::past::epoch;
use super::{Checker, Past, Verdict, fail};
use crate::timeline::{Seconds, describe_status};
use crate::world::{Cluster, Page};

#[derive(Clone, Copy)]
struct Reign {
    leader: NodeId,
    run: u32,
    term: u64,
}

#[derive(Default)]
pub struct OneLeader {
    /// By epoch: the nodes that a force leaves out may go on beside it, under lower terms.
    last: BTreeMap<u64, Reign>,
}

impl Checker for OneLeader {
    fn inspect(&mut self, cluster: &Cluster, past: &Past) -> Verdict {
        if let Some(surviving) = past.surviving_epoch(cluster) {
            self.last.retain(|epoch, _| *epoch <= surviving);
        }
        Ok(())
    }

    fn changed(&mut self, cluster: &Cluster, past: &Past, page: &Page, _: Option<&Page>) -> Verdict {
        let (now, id, ring) = (cluster.now, page.status.node_id, &page.status.ring);
        let Some(lease) = page.status.lease.filter(|_| page.until > now) else { return Ok(()) };
        let claim = || format!("node {id} reports {} in term {}", describe_status(&page.status), lease.term);
        if lease.leader.is_some_and(|leader| ring.member(leader).is_none_or(|member| member.witness)) {
            return fail("G4 the leader is absent or a witness", claim());
        }
        if !page.names_itself_leader() || past.waives(&page.status) {
            return Ok(());
        }
        let own = epoch(&page.status);
        for other in cluster.hosts.iter().filter(|host| host.id != id) {
            let is_left_out = |its: &Status| match epoch(its) < own {
                true => !ring.contains(other.id) || past.is_left_out(other.id),
                false => epoch(its) > own && (!its.ring.contains(id) || past.is_left_out(id)),
            };
            let counts = |its: &Status| !past.waives(its) && !is_left_out(its);
            let rival = other.quorate(now).filter(|rival| rival.names_itself_leader() && counts(&rival.status));
            if let Some(rival) = rival {
                let until = Seconds(rival.until);
                return fail("G4 two leaders", format!("{}, and node {} leads until {until}", claim(), other.id));
            }
            let mut holders = other.holders.iter().filter(|holder| holder.of_leadership && holder.ends > now);
            if let Some(holder) = holders.find(|holder| counts(&holder.saw)) {
                let ends = Seconds(holder.ends);
                return fail("G4 holder outlived", format!("{}; a holder on {} leads until {ends}", claim(), other.id));
            }
        }
        let reign = Reign { leader: id, run: cluster.hosts[id].runs, term: lease.term };
        let Some(last) = self.last.insert(own, reign) else { return Ok(()) };
        let is_new = (last.leader, last.run) != (id, reign.run);
        if reign.term < last.term + u64::from(is_new) {
            return fail("G4 term", format!("{}, after node {} led in term {}", claim(), last.leader, last.term));
        }
        Ok(())
    }
}
