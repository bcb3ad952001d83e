//! G4: at most one node claims to lead at any instant, and each new leader has a higher term.

use totem::NodeId;

use super::{Checker, Past, Verdict, fail};
use crate::timeline::{Seconds, describe_status};
use crate::world::{Cluster, Page};

#[derive(Clone, Copy)]
struct Reign {
    era: u32,
    leader: NodeId,
    run: u32,
    term: u64,
}

#[derive(Default)]
pub struct OneLeader {
    last: Option<Reign>,
}

impl Checker for OneLeader {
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
        for other in cluster.hosts.iter().filter(|host| host.id != id) {
            let rival = other.quorate(now).filter(|rival| rival.names_itself_leader() && !past.waives(&rival.status));
            if let Some(rival) = rival {
                let until = Seconds(rival.until);
                return fail("G4 two leaders", format!("{}, and node {} leads until {until}", claim(), other.id));
            }
            let mut holders = other.holders.iter().filter(|holder| holder.of_leadership && holder.ends > now);
            if let Some(holder) = holders.find(|holder| !past.waives(&holder.saw)) {
                let ends = Seconds(holder.ends);
                return fail("G4 holder outlived", format!("{}; a holder on {} leads until {ends}", claim(), other.id));
            }
        }
        let reign = Reign { era: past.era, leader: id, run: cluster.hosts[id].runs, term: lease.term };
        let Some(last) = self.last.replace(reign).filter(|last| last.era == past.era) else { return Ok(()) };
        let is_new = (last.leader, last.run) != (id, reign.run);
        if reign.term < last.term + u64::from(is_new) {
            return fail("G4 term", format!("{}, after node {} led in term {}", claim(), last.leader, last.term));
        }
        Ok(())
    }
}
