//! The boot clock: the only clock that decisions rest on. It runs through suspend and ignores the wall clock.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use totem::BootTime;

pub fn now() -> BootTime {
    BootTime(quorumd_ipc::clock::now_ns())
}

/// A descriptor that becomes readable at a time on the boot clock.
pub struct Alarm {
    timer: TimerFd,
    due: BootTime,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        Ok(Self { timer: TimerFd::new(timerfd::ClockId::CLOCK_BOOTTIME, flags)?, due: BootTime::NEVER })
    }

    /// Moves the alarm, which also silences it if it has rung.
    pub fn set(&mut self, due: BootTime) -> io::Result<()> {
        if due != self.due {
            // Relative, as tools that fake the wall clock shift every absolute time. Zero would disarm it.
            let wait = (due - now()).max(Duration::from_nanos(1));
            self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
            self.due = due;
        }
        Ok(())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
