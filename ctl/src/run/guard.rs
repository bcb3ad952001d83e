//! The process that waits for the condition, starts the command, and ends it in time.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::bail;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use quorumd_ipc::clock::{self, Alarm};
use quorumd_ipc::{Claim, Client, Error, Hold, Lease, Page, RefusalKind, SOCKET_VARIABLE, Watch};
use totem::BootTime;

use super::deadline::Deadline;
use super::tree::{Progress, Tree};
use super::{Args, PASSED_ON, STOPPING, exit_code, signals};
use crate::Context;
use crate::wait::{RETRY, may_return};

/// How long the daemon may take over an answer. No signal is heeded meanwhile, but no command runs either.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// While the condition still holds, a command that is to end in a hurry has at least this long after SIGTERM.
const LEAST_NOTICE: Duration = Duration::from_secs(2);
const CANNOT_EXECUTE: u8 = 126;

struct Guard<'a> {
    args: &'a Args,
    context: &'a Context,
    signals: SignalFd,
    alarm: Alarm,
    parent: Pid,
    asked_to_stop: bool,
    /// By a key at the terminal, or by the death of `run`; SIGTERM to `run` is a planned stop.
    hurried: bool,
    said: String,
}

/// The connections to one run of the daemon.
struct Daemon {
    client: Client,
    page: Page,
    /// Only to wake the guard; `None` once it has failed.
    watch: Option<Watch>,
}

/// Why a tree is being ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Lost,
    /// The node is about to give the condition up, and keeps it until the tree is dead.
    Planned,
    Asked,
    Exited(u8),
}

/// Returns the exit status.
pub fn run(args: &Args, context: &Context, parent: Pid) -> u8 {
    let guard = || {
        prctl::set_pdeathsig(Signal::SIGTERM)?;
        // Under another name it outlives a `killall quorumctl`, and the command gets its grace.
        prctl::set_name(c"quorumd-guard")?;
        let signals = SignalFd::with_flags(&signals(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let asked_to_stop = Pid::parent() != parent;
        let (alarm, said) = (Alarm::new()?, String::new());
        Guard { args, context, signals, alarm, parent, asked_to_stop, hurried: false, said }.run()
    };
    guard().unwrap_or_else(|error| {
        let _ = context.fail(&error);
        1
    })
}

impl Guard<'_> {
    fn run(&mut self) -> anyhow::Result<u8> {
        // What would stop this node from taking over must show now.
        let mut trial = Tree::start(|| 0)?;
        self.finish(&mut trial)?;
        while !self.asked_to_stop {
            match self.serve() {
                Ok(Some(code)) => return Ok(code),
                Ok(None) => {}
                Err(error) if error.downcast_ref().is_some_and(may_return) => {
                    self.say(format!("waiting for the daemon at {}", self.context.socket().display()));
                }
                Err(error) => return Err(error),
            }
            self.sleep(None, None, boot_time() + RETRY)?;
        }
        Ok(0)
    }

    /// Follows one run of the daemon. Returns the exit status if that ends the guard.
    fn serve(&mut self) -> anyhow::Result<Option<u8>> {
        let watch = self.connect()?.watch()?;
        let mut daemon = Daemon { client: self.connect()?, page: watch.page().clone(), watch: Some(watch) };
        // A user who may not hold must hear so now, too.
        if let Some(trial) = daemon.try_hold(Claim::Quorum, Duration::ZERO)? {
            daemon.client.release(trial)?;
        }
        let goal = if self.args.leader { "this node to lead" } else { "quorum" };
        while !self.asked_to_stop && daemon.take_news() {
            if !daemon.page.may_hold(self.args.claim()) {
                self.say(format!("waiting for {goal}"));
                self.sleep(daemon.watch.as_ref(), None, BootTime::NEVER)?;
                continue;
            }
            match self.hold(&mut daemon)? {
                Some(End::Exited(code)) => return Ok(Some(code)),
                Some(End::Lost | End::Planned) if self.args.once => bail!("the command was stopped, and --once is set"),
                _ => self.sleep(None, None, boot_time() + RETRY)?,
            }
        }
        Ok(None)
    }

    fn connect(&self) -> Result<Client, Error> {
        let mut client = self.context.connect()?;
        client.set_timeout(ANSWER_TIME);
        Ok(client)
    }

    /// The lease, while the condition holds.
    fn lease(&self, daemon: &Daemon) -> Option<Lease> {
        let now = daemon.page.read();
        now.lease.filter(|lease| daemon.watch.is_some() && (!self.args.leader || lease.leader == Some(now.node_id)))
    }

    /// Runs the command once, as a holder. `None` if the condition was gone before it could start.
    fn hold(&mut self, daemon: &mut Daemon) -> anyhow::Result<Option<End>> {
        let mut deadline = Deadline::new(token_timeout(&mut daemon.client)?)?;
        let Some(hold) = daemon.try_hold(self.args.claim(), self.args.stop_timeout)? else { return Ok(None) };
        let mut end = None;
        if let Some(lease) = self.lease(daemon)
            && !self.args.claim().ends_with(lease.giving_up)
            && deadline.extend(&lease, boot_time())?
        {
            self.say(format!("starting {:?} in term {}", self.args.command[0], lease.term));
            let node_id = daemon.page.read().node_id;
            let mut tree = Tree::start(|| self.execute(node_id, lease.term))?;
            end = Some(self.supervise(daemon, &mut tree, deadline, lease)?);
            self.finish(&mut tree)?;
        } else {
            drop(deadline);
        }
        daemon.client.set_timeout(ANSWER_TIME);
        // The confirmation is what a stopping daemon waits for, so it may be gone before it has answered.
        if daemon.client.release(hold).is_err() {
            daemon.watch = None;
        }
        Ok(end)
    }

    /// In the command's own process; it returns only on failure.
    fn execute(&self, node_id: u32, term: u64) -> u8 {
        let _ = SigSet::empty().thread_set_mask();
        let socket = self.context.socket();
        let cause = Command::new(&self.args.command[0])
            .args(&self.args.command[1..])
            .env("QUORUMD_TERM", term.to_string())
            .env("QUORUMD_NODE_ID", node_id.to_string())
            .env(SOCKET_VARIABLE, std::path::absolute(&socket).unwrap_or(socket))
            .exec();
        self.context.note(&format!("error: cannot run {:?}: {cause}", self.args.command[0]));
        CANNOT_EXECUTE
    }

    /// Returns once the tree is dead or killed.
    fn supervise(
        &mut self,
        daemon: &mut Daemon,
        tree: &mut Tree,
        mut deadline: Deadline,
        mut last: Lease,
    ) -> anyhow::Result<End> {
        let (mut end, mut notice_ends, mut asked_about) = (None, BootTime::NEVER, 0);
        loop {
            let progress = tree.tend();
            daemon.take_news();
            let (lease, now) = (self.lease(daemon), boot_time());
            let holds = match lease {
                Some(lease) if end != Some(End::Lost) => {
                    last = lease;
                    deadline.extend(&lease, now)?
                }
                _ => false,
            };
            if !holds {
                notice_ends = notice_ends.min(now + last.grace);
            }
            let exited = tree.status.map(|status| End::Exited(exit_code(status)));
            let planned = self.args.claim().ends_with(last.giving_up).then_some(End::Planned);
            let cause =
                self.asked_to_stop.then_some(End::Asked).or(exited).or(if holds { planned } else { Some(End::Lost) });
            let short_notice = now + last.grace.max(LEAST_NOTICE);
            if self.hurried {
                notice_ends = notice_ends.min(short_notice);
            }
            if let Some(cause) = cause.filter(|_| end.is_none()) {
                end = Some(cause);
                notice_ends = notice_ends.min(match cause {
                    End::Planned | End::Asked => now + last.grace.max(self.args.stop_timeout),
                    End::Lost | End::Exited(_) => short_notice,
                });
                if now < notice_ends.min(deadline.kill_at()) {
                    tree.terminate()
                } else {
                    tree.kill()
                }
                if !matches!(progress, Progress::Dead) {
                    self.explain(cause, daemon);
                }
            }
            let kill_at = notice_ends.min(deadline.kill_at());
            if let Some(end) = end.filter(|_| now >= kill_at || matches!(progress, Progress::Dead)) {
                tree.kill();
                if holds && matches!(end, End::Planned | End::Asked) && !matches!(progress, Progress::Dead) {
                    self.say("killed the command, which did not stop in time".into());
                }
                return Ok(end);
            }
            if holds && kill_at - now < deadline.margin() * 3 && asked_about != last.until_ns {
                // Leases may have grown short because `token_timeout` was lowered.
                asked_about = last.until_ns;
                daemon.client.set_timeout((kill_at - now) / 8);
                token_timeout(&mut daemon.client).into_iter().for_each(|timeout| deadline.set_token_timeout(timeout));
            }
            // Renewals wake nobody, so the page is read again halfway to the deadline.
            let halfway = now + ((deadline.kill_at() - now) / 2).max(deadline.margin() / 8);
            let wake = if matches!(progress, Progress::Busy) { now } else { kill_at.min(halfway) };
            self.sleep(daemon.watch.as_ref(), Some(tree), wake)?;
        }
    }

    fn explain(&mut self, end: End, daemon: &Daemon) {
        let why = match end {
            End::Asked => return,
            End::Exited(_) => return self.say("the command has ended; stopping the processes that it left".into()),
            End::Planned if daemon.page.may_hold(Claim::Quorum) => "this node is stepping down",
            End::Planned => "the daemon is stopping",
            End::Lost if daemon.watch.is_none() || daemon.page.is_orphaned() => "the daemon has gone",
            End::Lost if self.lease(daemon).is_some() => "the lease is about to run out",
            End::Lost if daemon.page.is_quorate() => "this node no longer leads",
            End::Lost => "this node no longer has quorum",
        };
        self.say(format!("stopping the command: {why}"));
    }

    /// Waits for the last of a tree to go.
    fn finish(&mut self, tree: &mut Tree) -> anyhow::Result<()> {
        loop {
            match tree.tend() {
                Progress::Dead => return Ok(()),
                Progress::Busy => {}
                Progress::Idle => self.sleep(None, None, BootTime::NEVER)?,
            }
        }
    }

    /// Sleeps until that time, a signal, or news from the daemon.
    fn sleep(&mut self, watch: Option<&Watch>, tree: Option<&Tree>, until: BootTime) -> anyhow::Result<()> {
        self.alarm.set(until.0)?;
        let sources = [self.alarm.as_fd(), self.signals.as_fd()].into_iter().chain(watch.map(Watch::as_fd));
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut sources, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        while let Some(info) = self.signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            if STOPPING.contains(&signal) {
                self.asked_to_stop = true;
                self.hurried |= signal != Signal::SIGTERM || Pid::parent() != self.parent;
            }
            if let Some(tree) = tree.filter(|_| PASSED_ON.contains(&signal)) {
                tree.signal_first(signal);
            }
        }
        Ok(())
    }

    fn say(&mut self, text: String) {
        if text != self.said {
            self.context.note(&format!("run: {text}"));
            self.said = text;
        }
    }
}

impl Daemon {
    /// `None` while the node is giving that claim up.
    fn try_hold(&mut self, claim: Claim, stop_timeout: Duration) -> Result<Option<Hold>, Error> {
        match self.client.hold_with_stop_timeout(claim, stop_timeout) {
            Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::Busy => Ok(None),
            hold => hold.map(Some),
        }
    }

    /// Empties the watch, as the page has the state. False once the connection is of no more use.
    fn take_news(&mut self) -> bool {
        while let Some(watch) = &mut self.watch {
            match watch.try_next() {
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => self.watch = None,
            }
        }
        false
    }
}

fn token_timeout(client: &mut Client) -> Result<Duration, Error> {
    Ok(Duration::from_millis(client.report()?.options.token_timeout_ms))
}

fn boot_time() -> BootTime {
    BootTime(clock::now_ns())
}
