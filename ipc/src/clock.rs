//! The boot clock, on which every deadline is stated. Unlike `Instant`, it runs while the host is suspended.

use std::time::Duration;

use nix::time::ClockId;

/// Nanoseconds on `CLOCK_BOOTTIME`. Should the clock be unreadable, every deadline has passed.
#[inline]
pub fn now_ns() -> u64 {
    ClockId::CLOCK_BOOTTIME.now().map_or(u64::MAX, |time| time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64)
}

/// The time from now until `deadline_ns`; zero once it has passed.
pub fn until(deadline_ns: u64) -> Duration {
    Duration::from_nanos(deadline_ns.saturating_sub(now_ns()))
}
