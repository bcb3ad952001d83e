//! The sets of nodes that could share a ring under `full_mesh`.

use totem::NodeId;

use crate::world::{Cluster, Host};

pub fn is_witness(host: &Host) -> bool {
    host.page.as_ref().and_then(|page| page.status.ring.member(host.id)).is_none_or(|member| member.witness)
}

/// Every largest part of these nodes in which any two are `linked`, witnesses aside.
pub fn meshes(cluster: &Cluster, ids: &[NodeId], linked: impl Fn(NodeId, NodeId) -> bool) -> Vec<Vec<NodeId>> {
    let fits = |a: NodeId, b: NodeId| linked(a, b) || [a, b].iter().any(|id| is_witness(&cluster.hosts[*id]));
    let mut all = vec![Vec::new()];
    for &id in ids {
        let with_it = |set: &Vec<NodeId>| set.iter().copied().filter(|other| fits(id, *other)).chain([id]).collect();
        let mut next: Vec<Vec<NodeId>> = all.iter().map(with_it).chain(all.iter().cloned()).collect();
        next.sort_by_key(|set| std::cmp::Reverse(set.len()));
        all.clear();
        for set in next {
            if !all.iter().any(|larger| set.iter().all(|id| larger.contains(id))) {
                all.push(set);
            }
        }
    }
    all
}
