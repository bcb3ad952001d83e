//! Keeps the protocol thread running on a busy host, as far as the host allows.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::libc;
use nix::unistd::gettid;
use totem::BootTime;

use crate::os::{clock, threads};

const CALLER: libc::pid_t = 0;

/// Group messages soon share the processor with the clients that they are for.
const MESSAGES: Budget =
    Budget { window: Duration::from_millis(100), heavy: Duration::from_millis(5), light: Duration::from_millis(2) };
/// Other work may come in long bursts, as when a large ring forms, but must not keep a core for good.
const ALL_WORK: Budget =
    Budget { window: Duration::from_secs(1), heavy: Duration::from_millis(700), light: Duration::from_millis(200) };

/// Gives the calling thread realtime priority, and takes it away during floods, when it would starve the host and the
/// very clients that it works for.
pub struct Priority {
    /// `None` where realtime priority is not allowed.
    watchdog: Option<(mpsc::SyncSender<()>, Arc<Watch>)>,
    messages: Load,
    all_work: Load,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Realtime,
    Lowered,
    /// Raised by the priority watchdog. It has until then for a backlog in which tokens wait.
    Rescued(BootTime),
}

/// What the thread shares with its priority watchdog, which gives it its priority back if a busy host starves it.
#[derive(Default)]
struct Watch {
    lowered: AtomicBool,
    /// While it is lowered: by when it must have run again, on the boot clock.
    due: AtomicU64,
}

impl Priority {
    pub fn raise(now: BootTime) -> io::Result<Self> {
        let mut watchdog = None;
        if set_realtime(CALLER, true) {
            let ((call, calls), watch, thread) = (mpsc::sync_channel(1), Arc::<Watch>::default(), gettid().as_raw());
            watchdog = Some((call, watch.clone()));
            threads::spawn("priority", move || guard(thread, &watch, &calls))?;
        }
        let (messages, all_work) = (Load::new(MESSAGES, now), Load::new(ALL_WORK, now));
        Ok(Self { watchdog, messages, all_work, state: State::Realtime })
    }

    pub fn is_allowed(&self) -> bool {
        self.watchdog.is_some()
    }

    pub fn worked(&mut self, from: BootTime, to: BootTime, on_messages: bool, timeout: Duration) {
        self.messages.add(from, if on_messages { to } else { from });
        self.all_work.add(from, to);
        let Some((call, watch)) = &self.watchdog else { return };
        let (flooded, patience) = (self.messages.heavy || self.all_work.heavy, timeout / 12);
        watch.due.store((to + patience).0, SeqCst);
        let next = match self.state {
            _ if !flooded => State::Realtime,
            State::Lowered if !watch.lowered.load(SeqCst) => State::Rescued(to + patience.min(MESSAGES.heavy)),
            State::Rescued(until) if to < until => self.state,
            State::Realtime | State::Lowered | State::Rescued(_) => State::Lowered,
        };
        if std::mem::replace(&mut self.state, next) != next {
            // The priority watchdog is called first: once lowered, this thread may not run for long.
            watch.lowered.store(next == State::Lowered, SeqCst);
            let _ = call.try_send(());
            set_realtime(CALLER, next != State::Lowered);
            if next == State::Lowered && !watch.lowered.load(SeqCst) {
                // The rescue came first, and was undone.
                set_realtime(CALLER, true);
            }
        }
    }
}

fn guard(thread: libc::pid_t, watch: &Watch, calls: &mpsc::Receiver<()>) {
    set_realtime(CALLER, true);
    for () in calls {
        while watch.lowered.load(SeqCst) {
            match BootTime(watch.due.load(SeqCst)) - clock::now() {
                Duration::ZERO => {
                    set_realtime(thread, true);
                    watch.lowered.store(false, SeqCst);
                }
                left => std::thread::sleep(left),
            }
        }
    }
}

/// Work beyond `heavy` in one window is a flood, which lasts until a window has no more than `light`.
struct Budget {
    window: Duration,
    heavy: Duration,
    light: Duration,
}

struct Load {
    budget: Budget,
    since: BootTime,
    busy: Duration,
    heavy: bool,
}

impl Load {
    fn new(budget: Budget, since: BootTime) -> Self {
        Self { budget, since, busy: Duration::ZERO, heavy: false }
    }

    fn add(&mut self, from: BootTime, to: BootTime) {
        let Budget { window, heavy, light } = self.budget;
        if from - self.since >= window {
            self.heavy &= self.busy > light && from - self.since < 2 * window;
            (self.since, self.busy) = (from, Duration::ZERO);
        }
        self.busy += to - from;
        self.heavy |= self.busy > heavy;
    }
}

fn set_realtime(thread: libc::pid_t, on: bool) -> bool {
    let policy = if on { libc::SCHED_RR } else { libc::SCHED_OTHER } | libc::SCHED_RESET_ON_FORK;
    // The kernel's `sched_param` is this one number. The system call is made directly, as musl's wrapper refuses.
    let priority = libc::c_int::from(on);
    // SAFETY: the kernel reads one `c_int`, which outlives the call.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &raw const priority) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_heavy_at_once_and_until_it_ends() {
        let mut load = Load::new(MESSAGES, BootTime(0));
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

    #[test]
    fn a_lowered_thread_that_does_not_run_gets_its_priority_back() {
        let policy =
            || std::fs::read_to_string("/proc/thread-self/stat").unwrap().split(' ').nth(40).unwrap().to_owned();
        let began = clock::now();
        let mut priority = Priority::raise(began - MESSAGES.window / 2).unwrap();
        let raised = policy();
        assert_eq!(raised == "2", priority.is_allowed());
        priority.worked(began - 2 * MESSAGES.heavy, began, true, Duration::from_secs(6));
        assert_eq!(policy(), "0");
        while policy() != raised {
            assert!(clock::now() < began + Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
