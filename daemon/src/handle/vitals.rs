//! Near misses: the worst figures of the last five minutes. Noting one takes no lock, and no timer ages them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use totem::BootTime;

/// The minute under way, and five whole ones before it.
const MINUTES: u64 = 6;
const MICROS_BITS: u32 = 36;
const MOST_MICROS: u64 = (1 << MICROS_BITS) - 1;

#[derive(Default)]
pub struct Vitals {
    pub least_lease: Extreme<false>,
    pub longest_stall: Extreme<true>,
    pub slowest_sync: Extreme<true>,
    pub quorum_losses: AtomicU64,
}

/// A slot for each minute, which holds the minute's number above its score, so that the greater word always wins.
#[derive(Default)]
pub struct Extreme<const LONGEST: bool>([AtomicU64; MINUTES as usize]);

/// Counted from `MINUTES`, so that an unused slot is out of date from the start.
fn minute(now: BootTime) -> u64 {
    now.0 / 60_000_000_000 + MINUTES
}

impl<const LONGEST: bool> Extreme<LONGEST> {
    /// From microseconds to a score, and back.
    fn flip(value: u64) -> u64 {
        if LONGEST { value } else { MOST_MICROS - value }
    }

    pub fn note(&self, now: BootTime, span: Duration) {
        let score = Self::flip(span.as_micros().min(MOST_MICROS.into()) as u64);
        self.0[(minute(now) % MINUTES) as usize].fetch_max(minute(now) << MICROS_BITS | score, Relaxed);
    }

    pub fn lately(&self, now: BootTime) -> Option<Duration> {
        let words = self.0.iter().map(|slot| slot.load(Relaxed));
        let scores = words.filter(|word| (word >> MICROS_BITS) + MINUTES > minute(now)).map(|word| word & MOST_MICROS);
        scores.max().map(|score| Duration::from_micros(Self::flip(score)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_figure_stands_for_five_minutes() {
        let (vitals, ms) = (Vitals::default(), Duration::from_millis);
        let at = |seconds| BootTime(0) + Duration::from_secs(seconds);
        assert_eq!(vitals.least_lease.lately(at(0)), None);
        for (seconds, span) in [(58, 500), (59, 0), (59, 900), (130, 700)] {
            vitals.least_lease.note(at(seconds), ms(span));
            vitals.longest_stall.note(at(seconds), ms(span));
        }
        let both = |seconds| (vitals.least_lease.lately(at(seconds)), vitals.longest_stall.lately(at(seconds)));
        assert_eq!(both(359), (Some(ms(0)), Some(ms(900))));
        assert_eq!(both(360), (Some(ms(700)), Some(ms(700))));
        assert_eq!(both(480), (None, None));
    }
}
