//! One link to one peer: where to send, and how well it answers.

use std::net::SocketAddr;
use std::time::Duration;

use super::SAFE_PACKET;
use crate::timing::Timing;
use crate::{BootTime, LinkReport};

#[derive(Default)]
pub struct Path {
    /// From the record and the file.
    pub configured: Vec<SocketAddr>,
    /// Where its newest packet came from.
    pub learned: Option<SocketAddr>,
    pub heard_at: Option<BootTime>,
    answered_at: Option<BootTime>,
    /// When the oldest unanswered probe went.
    probed_at: Option<BootTime>,
    round_trip: Option<Duration>,
    /// A bit for each recent probe, set if it was lost.
    losses: u32,
    probes: u32,
}

impl Path {
    /// Once a peer is heard at one of its configured addresses, the others are spared. For a `witness` any address
    /// counts, since a peer calls it from whichever its routes give.
    pub fn addresses(&self, now: BootTime, timing: Timing, witness: bool) -> impl Iterator<Item = SocketAddr> + '_ {
        let settled = self.learned.is_some_and(|learned| witness || self.configured.contains(&learned))
            && self.heard_at.is_some_and(|at| now < at + timing.timeout);
        let others = self.configured.iter().copied().filter(move |address| !settled && Some(*address) != self.learned);
        self.learned.into_iter().chain(others)
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.learned.or(self.configured.first().copied())
    }

    pub fn probed(&mut self, now: BootTime, timing: Timing) {
        match self.probed_at {
            Some(at) if now < at + timing.probe_patience() => return,
            Some(_) => self.count(true),
            None => {}
        }
        self.probed_at = Some(now);
    }

    pub fn answered(&mut self, now: BootTime, round_trip: Option<Duration>) {
        self.probed_at = None;
        self.answered_at = Some(now);
        self.count(false);
        if let Some(sample) = round_trip {
            self.round_trip = Some(self.round_trip.map_or(sample, |mean| (mean * 7 + sample) / 8));
        }
    }

    /// Probes that went unanswered while a node was down, or not yet admitted, say nothing about the path.
    pub fn forget_losses(&mut self) {
        (self.losses, self.probes, self.probed_at) = (0, 0, None);
    }

    fn count(&mut self, lost: bool) {
        self.losses = self.losses << 1 | u32::from(lost);
        self.probes = (self.probes + 1).min(u32::BITS);
    }

    pub fn works(&self, now: BootTime, timing: Timing) -> bool {
        self.answered_at.is_some_and(|at| now < at + timing.two_rounds())
    }

    pub fn report(&self, link: u8) -> LinkReport {
        LinkReport {
            link,
            address: self.address(),
            up: (self.probes > 0).then_some(self.answered_at.is_some() && self.losses & 0b111 != 0b111),
            round_trip: self.round_trip,
            loss: self.losses.count_ones() as f32 / self.probes.max(1) as f32,
            packet_size: SAFE_PACKET,
            last_heard: self.heard_at,
        }
    }
}
