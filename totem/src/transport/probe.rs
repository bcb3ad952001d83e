//! Asks whether a daemon runs under a node id, without joining it.

use std::net::SocketAddr;
use std::time::Duration;

use super::Transport;
use super::session::Handshake;
use crate::seal::{Channel, SAFE_PAYLOAD};
use crate::timing::Timing;
use crate::{Incarnation, Key, NodeId, codec};

/// An answer proves the id, the key, the name of the cluster and the version of the protocol.
pub struct Probe {
    transport: Transport,
    key: Key,
    target: NodeId,
    nonce: u64,
}

impl Probe {
    /// No node may have the id `asker`. `nonce` must be random.
    pub fn new(cluster: &str, key: &Key, asker: NodeId, target: NodeId, nonce: u64) -> Self {
        let mut transport = Transport::new(asker, Incarnation(nonce), cluster, Timing::new(Duration::ZERO));
        transport.set_keys(key, &[]);
        Self { transport, key: key.clone(), target, nonce }
    }

    pub fn question(&mut self, to: SocketAddr) -> Option<Vec<u8>> {
        let mut buffer = [0; SAFE_PAYLOAD];
        let payload = codec::encode_into(&Handshake::Probe(self.nonce), &mut buffer)?;
        let mut transmit = self.transport.spare_transmit(0);
        transmit.to.push(to);
        self.transport.enqueue(transmit, Channel::Handshake, 0, Some(self.target), payload);
        self.transport.outbox.pop_front().map(|transmit| transmit.bytes)
    }

    pub fn is_answer(&self, packet: &mut [u8]) -> bool {
        let realm = &self.transport.realm;
        let Ok(header) = realm.read(packet) else { return false };
        let payload = realm.opener(&self.key, self.target, header.incarnation).and_then(|opener| opener.open(packet));
        header.channel == Channel::Handshake
            && matches!(payload.map(codec::decode), Some(Ok(Handshake::Proof(nonce))) if nonce == self.nonce)
    }
}
