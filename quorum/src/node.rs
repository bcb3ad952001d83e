//! The composed node that the daemon and the simulator both drive.
#![allow(unused_variables)]

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use totem::{BootTime, NodeId, Transmit};

use crate::{Config, Event, Holders, Report, Request, RequestId, Status, Stored, Write};

/// Fresh randomness for each start.
#[derive(Clone, Copy, Debug)]
pub struct Seed(pub u64);

/// One node of a cluster.
///
/// After any `handle_*` call, or a batch of them, the caller first publishes `status`, and only then sends what
/// `poll_transmit` gives: a peer must never learn of a step that local clients could still contradict. `now` is
/// read after the input arrived, and never goes back.
pub struct Node {}

impl Node {
    pub fn new(config: Config, stored: Stored, seed: Seed, now: BootTime) -> Self {
        todo!()
    }
    /// One datagram, which is opened in place.
    pub fn handle_packet(&mut self, now: BootTime, from: SocketAddr, packet: &mut [u8]) {
        todo!()
    }
    /// The write under way is durable, or has failed.
    pub fn handle_written(&mut self, now: BootTime, durable: bool) {
        todo!()
    }
    pub fn handle_timeout(&mut self, now: BootTime) {
        todo!()
    }
    pub fn handle_request(&mut self, now: BootTime, id: RequestId, request: Request) {
        todo!()
    }
    /// What one of `host_names` resolves to now.
    pub fn handle_resolved(&mut self, now: BootTime, name: &str, addresses: &[IpAddr]) {
        todo!()
    }
    /// A holder counts from before it first reads the status until it confirms its stop.
    pub fn handle_holders(&mut self, now: BootTime, holders: Holders) {
        todo!()
    }
    /// Begins a clean stop, which ends in `Event::Exit`.
    pub fn handle_stop(&mut self, now: BootTime) {
        todo!()
    }
    /// Refills `transmit`; false if there is nothing to send.
    pub fn poll_transmit(&mut self, now: BootTime, transmit: &mut Transmit) -> bool {
        todo!()
    }
    pub fn poll_write(&mut self) -> Option<Write> {
        todo!()
    }
    pub fn poll_event(&mut self) -> Option<Event> {
        todo!()
    }
    /// When `handle_timeout` is due. It is never after the end of a running lease.
    pub fn deadline(&self) -> BootTime {
        todo!()
    }
    pub fn status(&self, now: BootTime) -> Status {
        todo!()
    }
    pub fn report(&self, now: BootTime) -> Report {
        todo!()
    }
    /// Whether the members that answer would still have quorum after these had stopped cleanly.
    pub fn outlasts(&self, now: BootTime, stopped: &[NodeId]) -> bool {
        todo!()
    }
    /// The names that the caller is to keep resolving.
    pub fn host_names(&self) -> BTreeSet<String> {
        todo!()
    }
}
