//! When the command must be dead, and the kernel timer that sees to it if the guard cannot.

use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use quorumd_ipc::Lease;
use totem::BootTime;

/// A signal takes time to arrive. The margin for that is a tenth of the timeout, and at most this.
const LONGEST_MARGIN: Duration = Duration::from_millis(200);

pub struct Deadline {
    /// From then on another node may take over.
    stop_by: BootTime,
    margin: Duration,
    /// Sends SIGKILL to this process, even while it is stopped, and so to the tree. Dropping it disarms it.
    backstop: Timer,
}

impl Deadline {
    pub fn new(token_timeout: Duration) -> nix::Result<Self> {
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 });
        let backstop = Timer::new(ClockId::CLOCK_BOOTTIME, event)?;
        let mut deadline = Self { stop_by: BootTime(0), margin: Duration::ZERO, backstop };
        deadline.set_token_timeout(token_timeout);
        Ok(deadline)
    }

    /// It takes effect with the next `extend`.
    pub fn set_token_timeout(&mut self, token_timeout: Duration) {
        self.margin = (token_timeout / 10).min(LONGEST_MARGIN);
    }

    /// Takes in a lease under which the condition holds. False if too little of it is left to run on.
    pub fn extend(&mut self, lease: &Lease, now: BootTime) -> nix::Result<bool> {
        self.stop_by = self.stop_by.max(BootTime(lease.until_ns) + lease.grace);
        let usable = now < self.kill_at();
        if usable {
            let at = Duration::from_nanos((self.stop_by - self.margin / 2).0);
            self.backstop.set(Expiration::OneShot(at.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
        }
        Ok(usable)
    }

    /// When the guard itself must send SIGKILL.
    pub fn kill_at(&self) -> BootTime {
        self.stop_by - self.margin
    }

    pub fn margin(&self) -> Duration {
        self.margin
    }
}
