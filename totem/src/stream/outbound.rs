//! The sending end of a reliable stream: what is in flight, what was lost, and when to ask.
//!
//! Nothing is sent again on a mere timeout. A silent receiver is polled, and its answer says what it lacks, so a dead
//! or busy one costs only small packets.

use std::collections::VecDeque;
use std::ops::Range;

use super::pace::{Limits, Pace};
use super::size::PacketSize;
use super::wire::{Ack, OVERHEAD};
use crate::BootTime;
use crate::timing::Timing;

/// The kernel's limits for one segmented send.
const MAX_BATCH_BYTES: usize = 65_000;
const MAX_BATCH_PACKETS: usize = 64;

/// What is known of the path to a peer. It outlives rings.
#[derive(Default)]
pub struct PathState {
    pub pace: Pace,
    pub size: PacketSize,
}

/// One batch on its way.
struct Flight {
    range: Range<u64>,
    stamp: BootTime,
    /// Of its largest datagram.
    size: usize,
}

#[derive(Default)]
pub struct Outbound {
    pub path: PathState,
    sent: u64,
    acked: u64,
    flights: VecDeque<Flight>,
    in_flight: u64,
    lost: VecDeque<Range<u64>>,
    /// Bytes sent since the last request for a prompt acknowledgement.
    unasked: u64,
    echo: BootTime,
    /// The last poll, or acknowledgement of a newer packet.
    exchanged_at: BootTime,
    unanswered_polls: u32,
    progress_at: BootTime,
    excused_at: BootTime,
}

impl Outbound {
    pub fn new(path: PathState) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    /// Whether the receiver does not answer, or answers but gets nothing.
    pub fn is_failing(&self, now: BootTime, timing: Timing) -> bool {
        self.unanswered_polls >= 2 || self.acked < self.sent && now > self.progress_at + timing.two_rounds()
    }

    /// Since when the receiver has been owing bytes without getting any.
    pub fn idle_since(&self) -> Option<BootTime> {
        (self.acked < self.sent).then_some(self.progress_at.max(self.excused_at))
    }

    pub fn excuse(&mut self, now: BootTime) {
        self.excused_at = now;
    }

    /// The receiver has shown, by any means, that it has all before `offset`.
    pub fn confirm(&mut self, now: BootTime, offset: u64) {
        if offset.min(self.sent) > self.acked {
            (self.acked, self.progress_at) = (offset.min(self.sent), now);
            self.lost.retain_mut(|range| {
                range.start = range.start.max(offset);
                range.start < range.end
            });
        }
    }

    /// The first range to be sent again.
    pub fn lost(&self) -> Option<Range<u64>> {
        self.lost.front().cloned()
    }

    /// How many stream bytes the next batch may carry, in datagrams of `size`.
    pub fn quota(&self, now: BootTime, size: usize) -> u64 {
        let most = if self.path.size.takes_batches(now) { MAX_BATCH_PACKETS.min(MAX_BATCH_BYTES / size) } else { 1 };
        let packets =
            self.path.pace.burst(now, self.in_flight).map_or(0, |bytes| (bytes as usize / size).clamp(1, most));
        (packets * (size - OVERHEAD)) as u64
    }

    /// Notes a batch, and tells whether the receiver should answer it at once.
    pub fn depart(&mut self, stamp: BootTime, range: Range<u64>, size: usize, limits: Limits) -> bool {
        let (len, again) = (range.end - range.start, range.start < self.sent);
        if self.acked == self.sent {
            self.progress_at = stamp;
        }
        if again && let Some(front) = self.lost.front_mut() {
            front.start = range.end;
            if front.is_empty() {
                self.lost.pop_front();
            }
        }
        self.sent = self.sent.max(range.end);
        self.in_flight += len;
        self.path.pace.sent(stamp, len, self.in_flight, limits);
        self.path.size.sent(len);
        self.flights.push_back(Flight { range, stamp, size: size.min(len as usize + OVERHEAD) });
        self.unasked += len;
        let urgent = again || self.unasked >= self.path.pace.window() / 5;
        if urgent {
            self.unasked = 0;
        }
        urgent
    }

    pub fn handle_ack(&mut self, now: BootTime, ack: &Ack, limits: Limits) {
        self.confirm(now, ack.whole);
        if ack.echo < self.echo {
            return;
        }
        self.unanswered_polls = 0;
        // Answers to old, delayed packets tell nothing new, and must not put off the poll whose answer would.
        if ack.echo > self.echo {
            (self.echo, self.exchanged_at) = (ack.echo, now);
            self.path.pace.round_trip(now, ack.echo, (now - ack.echo).saturating_sub(ack.held), limits);
        }
        let reordering = self.path.pace.reordering().max(ack.reordering.min(limits.timing.longest_pace_delay()));
        while let Some(flight) = self.flights.front() {
            let holes = holes(flight.range.start.max(self.acked)..flight.range.end, &ack.ranges);
            // Unless a batch that left clearly later has arrived, the rest of this one may still be on its way.
            if !holes.is_empty() && flight.stamp + reordering >= ack.echo {
                break;
            }
            let len = flight.range.end - flight.range.start;
            let missing: u64 = holes.iter().map(|hole| hole.end - hole.start).sum();
            self.path.pace.settled(now, len - missing, missing);
            self.path.size.settled(now, flight.size, len, len - missing);
            self.in_flight -= len;
            if missing < len {
                self.progress_at = now;
            }
            // The lowest hole holds up all that follows, so it is filled first.
            for hole in holes {
                self.lost.insert(self.lost.partition_point(|lost| lost.start < hole.start), hole);
            }
            self.flights.pop_front();
        }
    }

    fn poll_at(&self, timing: Timing) -> Option<BootTime> {
        let patience = self.path.pace.patience();
        let backed_off = patience.saturating_mul(1 << self.unanswered_polls.min(16));
        Some(
            self.flights.front()?.stamp.max(self.exchanged_at)
                + backed_off.min(patience.clamp(timing.poll_gap(), timing.two_rounds())),
        )
    }

    /// Whether a poll is due, which then counts as sent.
    pub fn take_poll(&mut self, now: BootTime, timing: Timing) -> bool {
        let due = self.poll_at(timing).is_some_and(|at| at <= now);
        if due {
            (self.exchanged_at, self.unanswered_polls) = (now, self.unanswered_polls.saturating_add(1));
        }
        due
    }

    pub fn deadline(&self, now: BootTime, timing: Timing) -> BootTime {
        self.poll_at(timing).into_iter().chain(self.path.pace.paused_until(now)).min().unwrap_or(BootTime::NEVER)
    }
}

/// The parts of `range` that the sorted `arrived` leave out.
fn holes(mut range: Range<u64>, arrived: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut holes = Vec::new();
    for part in arrived.iter().take_while(|part| part.start < range.end) {
        if part.start > range.start {
            holes.push(range.start..part.start);
        }
        range.start = range.start.max(part.start).max(part.end);
    }
    holes.extend((range.start < range.end).then_some(range));
    holes
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn stale_acknowledgements_do_not_put_off_the_poll() {
        let (mut outbound, limits) =
            (Outbound::default(), Limits { timing: Timing::new(Duration::from_secs(1)), members: 3 });
        let at = |millis| BootTime(0) + Duration::from_millis(millis);
        let stale =
            Ack { echo: at(1), held: Duration::ZERO, reordering: Duration::ZERO, whole: 100, ranges: Vec::new() };
        outbound.depart(at(1), 0..100, 1000, limits);
        outbound.handle_ack(at(2), &stale, limits);
        outbound.depart(at(3), 100..200, 1000, limits);
        assert!((4..100).any(|millis| {
            outbound.handle_ack(at(millis), &stale, limits);
            outbound.take_poll(at(millis), limits.timing)
        }));
    }
}
