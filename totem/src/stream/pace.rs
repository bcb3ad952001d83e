//! How fast to send to one peer.
//!
//! A window keeps the queue on a slow link short, so that tokens pass it quickly: it follows the round-trip time. A
//! rate limit steps in only where a path drops heavily instead of queueing. Light loss slows nothing.

use std::time::Duration;

use crate::BootTime;
use crate::timing::{ACK_DELAY, ACK_SLACK, FIRST_ROUND_TRIP, PACE_GRAIN, PACE_MEMORY, PACE_RAISE_GAP, Timing};

/// One packet fills it.
const MIN_WINDOW: u64 = 1000;
const MAX_WINDOW: u64 = 4 << 20;
/// In bytes a second: the speed that a long path's window may grow to fill.
const LONG_PATH_RATE: f64 = 200e6;
/// And the speed that must be expected of a path of which nothing is known.
const SLOW_LINK_RATE: f64 = 1.25e6;
const BULK: u64 = 16 << 10;

/// What the ring's size and timeout allow each of its paths.
#[derive(Clone, Copy)]
pub struct Limits {
    pub timing: Timing,
    pub members: u64,
}

impl Limits {
    /// All paths share the representative's link and its socket buffers.
    fn first_window(self) -> u64 {
        let harmless = (self.timing.harmless_queue().as_secs_f64() * SLOW_LINK_RATE) as u64;
        (harmless / self.members).clamp(MIN_WINDOW, self.largest_window(Duration::ZERO))
    }

    fn largest_window(self, round_trip: Duration) -> u64 {
        // A batch is a quarter of a window, and short ones cost more for each byte, so larger rings get more in all.
        let total = (self.members * (128 << 10)).clamp(2 << 20, 4 << 20);
        let share = (total / self.members).clamp(16 << 10, 512 << 10);
        (share + (round_trip.as_secs_f64() * LONG_PATH_RATE) as u64).min(MAX_WINDOW)
    }
}

pub struct Pace {
    smoothed: Duration,
    variation: Duration,
    /// The round trip with empty queues.
    base: Option<Duration>,
    window: u64,
    round: Round,
    /// The last time at which the window was above its floor, or the queue short.
    healthy_at: BootTime,
    sent_at: BootTime,
    losses: LossCount,
    throttle: Option<Throttle>,
}

/// It ends when a batch that left after its beginning is acknowledged.
#[derive(Default)]
struct Round {
    began: BootTime,
    fastest: Option<Duration>,
    window_filled: bool,
}

/// The fate of the last few dozen batches.
#[derive(Default)]
struct LossCount {
    began: BootTime,
    batches: u32,
    damaged: u32,
    arrived: u64,
    lost: u64,
    /// Whether there was more to send than was allowed.
    pressed: bool,
}

struct Throttle {
    bytes_per_second: f64,
    /// When all that was sent is paid for.
    free_at: BootTime,
    cut_at: BootTime,
    raised_at: BootTime,
    batches_since_raise: u32,
}

impl Throttle {
    const FLOOR: f64 = 64e3;
    const CEILING: f64 = 2e9;
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            smoothed: FIRST_ROUND_TRIP,
            variation: FIRST_ROUND_TRIP / 4,
            base: None,
            window: MIN_WINDOW,
            round: Round::default(),
            healthy_at: BootTime::default(),
            sent_at: BootTime::default(),
            losses: LossCount::default(),
            throttle: None,
        }
    }
}

impl Pace {
    pub fn window(&self) -> u64 {
        self.window
    }

    /// How long an acknowledgement may take.
    pub fn patience(&self) -> Duration {
        self.smoothed + self.variation * 4 + ACK_DELAY + ACK_SLACK
    }

    /// How far one batch may overtake another, before any has been seen to.
    pub fn reordering(&self) -> Duration {
        self.base.unwrap_or_default() / 4
    }

    pub fn paused_until(&self, now: BootTime) -> Option<BootTime> {
        self.throttle.as_ref().map(|throttle| throttle.free_at).filter(|at| *at > now)
    }

    /// About how many bytes may leave now, if any.
    pub fn burst(&self, now: BootTime, in_flight: u64) -> Option<u64> {
        let rate = self.throttle.as_ref().map_or(Throttle::CEILING, |throttle| throttle.bytes_per_second);
        let open = in_flight < self.window && self.paused_until(now).is_none();
        open.then(|| (self.window / 4).min((rate * PACE_GRAIN.as_secs_f64()) as u64))
    }

    pub fn sent(&mut self, now: BootTime, bytes: u64, in_flight: u64, limits: Limits) {
        if in_flight == bytes && (self.base.is_none() || now > self.sent_at + PACE_MEMORY) {
            (self.window, self.throttle, self.healthy_at) = (limits.first_window(), None, now);
            self.losses = LossCount { began: now, ..LossCount::default() };
        }
        self.sent_at = now;
        if let Some(throttle) = &mut self.throttle {
            let cost = Duration::from_secs_f64(bytes as f64 / throttle.bytes_per_second);
            // A jumbo packet at the lowest rate would otherwise pause a sound member until it counts as stuck.
            throttle.free_at =
                (throttle.free_at.max(now - PACE_GRAIN) + cost).min(now + limits.timing.longest_pace_delay());
        }
        self.round.window_filled |= in_flight >= self.window;
        self.losses.pressed |= self.burst(now, in_flight).is_none();
    }

    pub fn round_trip(&mut self, now: BootTime, sent_at: BootTime, sample: Duration, limits: Limits) {
        if self.base.is_none() {
            (self.smoothed, self.variation) = (sample, sample / 2);
        }
        self.variation = (self.variation * 3 + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (self.smoothed * 7 + sample) / 8;
        let base = *self.base.insert(self.base.map_or(sample, |base| base.min(sample)));
        let fastest = *self.round.fastest.insert(self.round.fastest.map_or(sample, |fastest| fastest.min(sample)));
        if sent_at < self.round.began {
            return;
        }
        let (queue, target) = (fastest.saturating_sub(base), limits.timing.queue_target());
        if queue > target {
            self.window = (self.window as f64 * (base + target).div_duration_f64(fastest).clamp(0.5, 0.95)) as u64;
        } else if self.round.window_filled {
            // Only the latest sample shows what the last step did; the fastest may be from before it.
            self.window += match sample.saturating_sub(base) {
                queue if queue < target / 4 => self.window / 2,
                queue if queue < target => self.window / 32 + MIN_WINDOW / 2,
                _ => 0,
            };
        }
        self.window = self.window.clamp(MIN_WINDOW, limits.largest_window(base));
        if queue <= target || self.window > MIN_WINDOW {
            self.healthy_at = now;
        } else if now > self.healthy_at + PACE_MEMORY {
            // A delay that stays when next to nothing is sent is not of our making: the path has grown longer.
            (self.base, self.healthy_at) = (Some(fastest.min(limits.timing.longest_pace_delay()).max(base)), now);
        }
        self.round = Round { began: now, ..Round::default() };
    }

    /// The fate of one batch, in bytes.
    pub fn settled(&mut self, now: BootTime, arrived: u64, lost: u64) {
        let losses = &mut self.losses;
        losses.batches += 1;
        losses.damaged += u32::from(lost > 0);
        losses.arrived += arrived;
        losses.lost += lost;
        let heavy = losses.damaged >= 6 && losses.lost * 6 > losses.arrived;
        // A trickle's losses say nothing of how much the path can carry; those of bulk do, even in a wide window.
        if heavy && (losses.pressed || losses.lost > BULK) {
            self.cut(now);
        } else if lost == 0 {
            self.raise(now);
        }
        if heavy || self.losses.batches >= 48 {
            self.losses = LossCount { began: now, ..LossCount::default() };
        }
    }

    fn cut(&mut self, now: BootTime) {
        let before = match &self.throttle {
            // The losses of one round trip have one cause.
            Some(throttle) if now < throttle.cut_at + self.smoothed => return,
            Some(throttle) => throttle.bytes_per_second,
            None => self.window as f64 / self.smoothed.as_secs_f64().max(1e-4),
        };
        let passed = self.losses.arrived as f64 / (now - self.losses.began).as_secs_f64().max(1e-4);
        let bytes_per_second = (passed.min(before) * 0.95).max(before / 4.0).max(Throttle::FLOOR);
        self.throttle =
            Some(Throttle { bytes_per_second, free_at: now, cut_at: now, raised_at: now, batches_since_raise: 0 });
    }

    fn raise(&mut self, now: BootTime) {
        let Some(throttle) = &mut self.throttle else { return };
        throttle.batches_since_raise += 1;
        if throttle.batches_since_raise >= 4 && now >= throttle.raised_at + self.smoothed.max(PACE_RAISE_GAP) {
            let calm = now > throttle.cut_at + PACE_MEMORY / 2;
            throttle.bytes_per_second *= if calm { 1.125 } else { 1.03 };
            (throttle.raised_at, throttle.batches_since_raise) = (now, 0);
        }
        self.throttle.take_if(|throttle| throttle.bytes_per_second > Throttle::CEILING);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_packet_pauses_a_throttled_path_for_most_of_a_timeout() {
        let (mut pace, now) = (Pace::default(), BootTime(0) + PACE_MEMORY);
        let limits = Limits { timing: Timing::new(Duration::from_millis(50)), members: 3 };
        pace.round_trip(now, now, Duration::from_millis(100), limits);
        pace.cut(now);
        pace.sent(now, 8900, 8900, limits);
        assert!(pace.paused_until(now).unwrap() <= now + limits.timing.longest_pace_delay());
    }
}
