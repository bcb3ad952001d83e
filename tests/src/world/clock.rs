//! A host's boot clock against true time.

use totem::BootTime;

use crate::{SECOND, Time};

const MILLION: u64 = 1_000_000;
/// The guarantees assume rates within 1% of each other.
const MOST_DRIFT: u64 = MILLION / 100;

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    booted: Time,
    offset: u64,
    /// Millionths by which it runs fast.
    drift: u64,
}

impl Clock {
    /// Mostly at one end of the allowed rates, where mistakes show.
    pub fn draw(rng: &mut fastrand::Rng, now: Time) -> Self {
        let drift = [0, 0, MOST_DRIFT, MOST_DRIFT, rng.u64(..MOST_DRIFT)][rng.usize(..5)];
        let uptime = [SECOND, 1_000_000 * SECOND][rng.usize(..2)];
        Self { booted: now, offset: rng.u64(..uptime), drift }
    }

    /// It has stood still for that long, up to now.
    pub fn lose(&mut self, span: Time) {
        self.booted += span;
    }

    pub fn read(&self, now: Time) -> BootTime {
        let elapsed = now - self.booted;
        BootTime(self.offset + elapsed + elapsed * self.drift / MILLION)
    }

    /// The first true instant at which it reads `time` or more.
    pub fn when(&self, time: BootTime) -> Time {
        let ticks = time.0.saturating_sub(self.offset);
        let Some(gained) = ticks.checked_mul(self.drift.max(1)).map(|_| ticks * self.drift / (MILLION + self.drift))
        else {
            return Time::MAX;
        };
        let mut at = self.booted.saturating_add((ticks - gained).saturating_sub(1));
        while at < Time::MAX / 2 && self.read(at) < time {
            at += 1;
        }
        at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn when_is_the_inverse_of_read() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let clock = Clock::draw(&mut rng, SECOND);
            let time = BootTime(clock.read(SECOND).0 + rng.u64(1..1000 * SECOND));
            let at = clock.when(time);
            assert!(clock.read(at - 1) < time && time <= clock.read(at));
            assert!(clock.when(BootTime::NEVER) > Time::MAX / 2);
        }
    }
}
