//! What `Totem` is started with, and what it tells its caller.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::{Departure, Key, Member, NodeId, Policy, Rejected, Ring, RingSeq, Terms};

pub struct Setup<'a> {
    pub me: Member,
    pub cluster: &'a str,
    pub key: &'a Key,
    pub multicast: Option<SocketAddr>,
    pub offer: Terms,
    /// No earlier run committed to a sequence above this.
    pub reserved: RingSeq,
}

#[derive(Debug)]
pub enum Event<P: Policy> {
    /// A node that restarted is in both lists.
    Installed {
        ring: Arc<Ring>,
        verdict: P::Verdict,
        joined: Vec<NodeId>,
        left: Vec<(NodeId, Departure)>,
    },
    Message {
        from: NodeId,
        message: P::Message,
    },
    Stalled(Duration),
    Rejected(Rejected),
}
