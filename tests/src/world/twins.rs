//! Two hosts may run under one node id. The checkers are told of hosts, so that they can tell the two apart.

use std::collections::BTreeMap;
use std::sync::Arc;

use quorum::{Lease, Status};
use totem::{Incarnation, Member, NodeId, Ring, RingId};

/// The host of every run under another host's id.
#[derive(Default)]
pub(super) struct Twins(BTreeMap<Incarnation, NodeId>);

impl Twins {
    pub fn note_start(&mut self, run: Incarnation, host: NodeId) {
        self.0.insert(run, host);
    }

    /// That host's status, with hosts in place of node ids.
    pub fn by_host(&self, host: NodeId, status: Status) -> Status {
        let ring = &status.ring;
        if !ring.members.iter().any(|member| self.0.contains_key(&member.incarnation)) {
            return status;
        }
        let host_of = |id: NodeId| ring.member(id).and_then(|it| self.0.get(&it.incarnation)).copied().unwrap_or(id);
        let mut members: Vec<Member> = ring.members.iter().map(|it| Member { id: host_of(it.id), ..*it }).collect();
        members.sort_by_key(|member| member.id);
        let id = RingId { representative: host_of(ring.id.representative), ..ring.id };
        let lease = status.lease.map(|lease| Lease { leader: lease.leader.map(host_of), ..lease });
        Status {
            node_id: host,
            ring: Arc::new(Ring { id, members, leader: ring.leader.map(host_of) }),
            lease,
            ..status
        }
    }
}
