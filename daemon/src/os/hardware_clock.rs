//! Notices that the boot clock stood still, as it does in a paused virtual machine, by a hardware clock that ran on.

use std::time::{Duration, SystemTime};
use std::{fs, io, thread};

use super::{clock, threads};

/// Unlike `/dev/rtc0`, this is open to every user, and visible in the unit's sandbox.
const SECONDS_FILE: &str = "/sys/class/rtc/rtc0/since_epoch";
/// No simple fraction of a second, so that readings fall on every part of the clock's tick.
const INTERVAL: Duration = Duration::from_millis(618);
/// In seconds. The kernel and `hwclock` set a clock that is kept right by less than this.
const TOLERANCE: f64 = 1.0;
/// How much faster than the boot clock it may run: as much as promises allow for.
const DRIFT: f64 = 1.0 / 48.0;

/// `tell` gets the least time that was lost, and returns whether to go on. Without a hardware clock, this does nothing.
pub fn spawn(tell: impl Fn(Duration) -> bool + Send + 'static) -> io::Result<()> {
    if fs::exists(SECONDS_FILE).unwrap_or(false) {
        threads::spawn("hardware clock", move || {
            let mut detector = PauseDetector::default();
            // A read can fail while the clock is being set.
            while Reading::take().and_then(|reading| detector.check(reading)).is_none_or(&tell) {
                thread::sleep(INTERVAL);
            }
        })?;
    }
    Ok(())
}

/// All in seconds.
#[derive(Clone, Copy)]
struct Reading {
    /// Rounded down.
    hardware: f64,
    /// The boot clock just before and after that was read; the thread may have slept in between.
    before: f64,
    after: f64,
    wall: f64,
}

impl Reading {
    fn take() -> Option<Self> {
        let boot = || Duration::from_nanos(clock::now().0).as_secs_f64();
        let before = boot();
        let hardware = fs::read_to_string(SECONDS_FILE).ok()?.trim().parse::<i64>().ok()? as f64;
        Some(Self { hardware, before, after: boot(), wall: SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs_f64() })
    }

    /// Whether the hardware clock was far behind the wall clock at `earlier`, and has been set to it since. That
    /// reading's wall clock counts, because a guest agent may set the wall clock as soon as a pause ends.
    fn shows_correction_since(self, earlier: Self) -> bool {
        let behind = |reading: Self| earlier.wall + (reading.after - earlier.after) - (reading.hardware + 0.5);
        behind(earlier) > TOLERANCE + 0.5 && behind(self).abs() <= TOLERANCE
    }
}

#[derive(Default)]
struct PauseDetector {
    /// The last reading, and the most that the hardware clock was then ahead of the boot clock.
    last: Option<(Reading, f64)>,
}

impl PauseDetector {
    fn check(&mut self, reading: Reading) -> Option<Duration> {
        let (least_lead, most_lead) = (reading.hardware - reading.after, reading.hardware + 1.0 - reading.before);
        let (earlier, earlier_lead) = self.last.replace((reading, most_lead))?;
        let allowed_lead = earlier_lead + (reading.after - earlier.before) * DRIFT;
        let lost = least_lead - allowed_lead;
        if lost <= TOLERANCE {
            // The tightest bound is kept, so that a gain which one reading cannot prove shows in the next.
            self.last = Some((reading, most_lead.min(allowed_lead)));
            return None;
        }
        Duration::try_from_secs_f64(lost).ok().filter(|_| !reading.shows_correction_since(earlier))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug, Default)]
    struct Case {
        /// How far the hardware clock is behind the wall clock at first, and how much faster it runs.
        behind: f64,
        drift: f64,
        /// What each clock gains after a minute.
        hardware: f64,
        boot: f64,
        wall: f64,
        /// How long the thread then sleeps between reading the boot clock and the hardware clock.
        slow_read: f64,
    }

    /// For each alarm in two minutes: how many readings after the event it came, and the time lost.
    fn alarms(case: Case, phase: f64) -> Vec<(i32, f64)> {
        let mut detector = PauseDetector::default();
        let alarm = |nth: i32| {
            let gain = |seconds: f64| if nth >= 0 { seconds } else { 0.0 };
            let time = f64::from(nth + 100) * INTERVAL.as_secs_f64() + gain(case.slow_read);
            let (after, wall) = (time + gain(case.boot), 1.8e9 + phase + time);
            let hardware = (wall - case.behind + time * case.drift + gain(case.hardware)).floor();
            let before = after - if nth == 0 { case.slow_read } else { 0.0 };
            let lost = detector.check(Reading { hardware, before, after, wall: wall + gain(case.wall) })?;
            Some((nth, lost.as_secs_f64()))
        };
        (-100..100).filter_map(alarm).collect()
    }

    fn phases() -> impl Iterator<Item = f64> {
        (0..20).map(|twentieth| f64::from(twentieth) / 20.0)
    }

    #[test]
    fn a_pause_is_told_once_at_the_first_reading_after_it() {
        for pause in [2.2, 3.0, 20.0, 86_400.0] {
            for case in [
                Case { hardware: pause, ..Case::default() },
                Case { hardware: pause, wall: pause, ..Case::default() },
                Case { hardware: pause, behind: 0.9, ..Case::default() },
                Case { hardware: pause, behind: 3600.0, ..Case::default() },
                Case { hardware: pause, behind: -3600.0, ..Case::default() },
            ] {
                for phase in phases() {
                    let alarms = alarms(case, phase);
                    assert!(
                        matches!(alarms[..], [(0, lost)] if pause - 1.3 < lost && lost <= pause),
                        "{case:?} {alarms:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn nothing_else_costs_the_lease() {
        for (what, case) in [
            ("drift", Case { drift: 0.02, ..Case::default() }),
            ("a suspend", Case { hardware: 600.0, boot: 600.0, wall: 600.0, ..Case::default() }),
            ("a small correction", Case { hardware: 0.99, ..Case::default() }),
            ("a large correction", Case { hardware: 300.0, behind: 300.0, ..Case::default() }),
            ("a correction of two seconds", Case { hardware: 2.1, behind: 2.1, ..Case::default() }),
            ("being set back", Case { hardware: -3600.0, ..Case::default() }),
            ("a step of the wall clock", Case { wall: 3600.0, ..Case::default() }),
            ("a starved thread", Case { slow_read: 10.0, ..Case::default() }),
        ] {
            phases().for_each(|phase| assert_eq!(alarms(case, phase), [], "{what}"));
        }
    }
}
