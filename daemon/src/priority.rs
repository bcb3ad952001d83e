//! Keeps the protocol thread running on a busy host, as far as the host allows.
#![allow(unsafe_code)]

use std::time::Duration;

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use totem::BootTime;

const WINDOW: Duration = Duration::from_millis(100);
/// A thread that works longer than this in a window is carrying a flood, and must share the processor.
const HEAVY: Duration = Duration::from_millis(5);
const LIGHT: Duration = Duration::from_millis(2);

/// Lets the buffers of a flood of messages be used again, where glibc would return each to the kernel and fault in
/// the next.
pub fn keep_spare_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both calls take only numbers, and change no memory's contents.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Keeps each page in memory once it is used, so that neither swap nor a hung disk can stall the daemon.
pub fn lock_memory() -> bool {
    let Ok((_, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) else { return false };
    // Under a finite limit, locking would make some later allocation fail. With a limit of zero it succeeds only
    // for a process that is exempt from the limit.
    let soft = if hard == RLIM_INFINITY { hard } else { 0 };
    // SAFETY: it takes only flags, and changes no memory's contents.
    setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard).is_ok()
        && unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT) } == 0
}

/// Gives the calling thread realtime priority while it has little to do, and takes it away during floods, when it
/// would starve the host and the very clients that it works for.
pub struct Priority {
    allowed: bool,
    load: Load,
}

impl Priority {
    pub fn raise(now: BootTime) -> Self {
        Self { allowed: set_realtime(true), load: Load { since: now, busy: Duration::ZERO, heavy: false } }
    }

    pub fn is_allowed(&self) -> bool {
        self.allowed
    }

    pub fn worked(&mut self, from: BootTime, to: BootTime) {
        let was_heavy = self.load.heavy;
        self.load.add(from, to);
        if self.allowed && self.load.heavy != was_heavy {
            set_realtime(was_heavy);
        }
    }
}

struct Load {
    since: BootTime,
    busy: Duration,
    heavy: bool,
}

impl Load {
    fn add(&mut self, from: BootTime, to: BootTime) {
        if from - self.since >= WINDOW {
            self.heavy &= self.busy > LIGHT && from - self.since < 2 * WINDOW;
            (self.since, self.busy) = (from, Duration::ZERO);
        }
        self.busy += to - from;
        self.heavy |= self.busy > HEAVY;
    }
}

fn set_realtime(on: bool) -> bool {
    let policy = if on { libc::SCHED_RR } else { libc::SCHED_OTHER } | libc::SCHED_RESET_ON_FORK;
    // The kernel's `sched_param` is this one number. The system call is made directly, as musl's wrapper refuses.
    let priority = libc::c_int::from(on);
    // SAFETY: the kernel reads one `c_int`, which outlives the call. Thread 0 is the caller.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_heavy_at_once_and_until_it_ends() {
        let mut load = Load { since: BootTime(0), busy: Duration::ZERO, heavy: false };
        let mut work = |at_ms: u64, micros: u64| {
            let from = BootTime(0) + Duration::from_millis(at_ms);
            load.add(from, from + Duration::from_micros(micros));
            load.heavy
        };
        assert!((0..100).all(|step| !work(step * 10, 100)));
        assert!(work(1000, 6000));
        assert!((1010..2000).all(|at| work(at, 900)));
        assert!(!work(2300, 100));
    }
}
