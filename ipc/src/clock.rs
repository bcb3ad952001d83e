//! The boot clock, on which every deadline is stated. Unlike `Instant`, it runs while the host is suspended.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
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

/// A descriptor that becomes readable at a time on the boot clock.
#[doc(hidden)]
pub struct Alarm {
    timer: TimerFd,
    due_ns: u64,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        Ok(Self { timer: TimerFd::new(timerfd::ClockId::CLOCK_BOOTTIME, flags)?, due_ns: u64::MAX })
    }

    /// Moves the alarm, which also silences it if it has rung.
    pub fn set(&mut self, due_ns: u64) -> io::Result<()> {
        if due_ns != self.due_ns {
            // Relative, as tools that fake the wall clock shift every absolute time. Zero would disarm it.
            let wait = until(due_ns).max(Duration::from_nanos(1));
            self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
            self.due_ns = due_ns;
        }
        Ok(())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
