//! A process tree that cannot outlive this process.
//!
//! Every process in it is traced, from before its first instruction, with `PTRACE_O_EXITKILL`. That needs no
//! privilege, leaves process ids and mounts as they are, and holds for children that leave their session. A cgroup
//! or a subreaper would need a live process to do the killing.
//!
//! The calls are raw, as nix cannot name realtime signals, which a traced process must still get.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};

use anyhow::Context as _;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::{self, ForkResult, Pid};

const OPTIONS: libc::c_int = libc::PTRACE_O_EXITKILL
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEEXEC;
/// The most events in one call of `tend`, so that a busy tree cannot hide a deadline.
const EVENTS_PER_PASS: usize = 64;

pub enum Waited {
    Changed(Pid, ExitStatus),
    Nothing,
    NoneLeft,
}

/// Undoes an inherited "ignore", under which the kernel would neither keep nor announce a child's end.
pub fn hear_of_children() -> nix::Result<()> {
    // SAFETY: the default disposition runs no code in this process.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

/// Runs `work` in a new process, which exits with its result.
pub fn fork(work: impl FnOnce() -> u8) -> nix::Result<Pid> {
    // SAFETY: `quorumctl run` never starts a thread, so the child finds no lock held and may do anything.
    match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => process::exit(work().into()),
    }
}

/// News of any child or traced thread.
pub fn try_wait() -> Waited {
    let mut status = 0;
    // SAFETY: the kernel writes one `c_int`, which outlives the call.
    match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) } {
        -1 if Errno::last() == Errno::ECHILD => Waited::NoneLeft,
        ..=0 => Waited::Nothing,
        pid => Waited::Changed(Pid::from_raw(pid), ExitStatus::from_raw(status)),
    }
}

/// A request whose data is a number.
fn ptrace(request: libc::c_long, task: Pid, data: libc::c_int) -> nix::Result<()> {
    let (task, data) = (libc::c_long::from(task.as_raw()), libc::c_long::from(data));
    // SAFETY: SEIZE, CONT and LISTEN, the only requests made, touch no memory.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, task, 0_usize, data) }).map(drop)
}

/// Whether a task is a process, and not a further thread of one.
fn is_process(task: Pid) -> bool {
    // SAFETY: it takes only numbers, and signal 0 is never sent.
    unsafe { libc::syscall(libc::SYS_tgkill, task.as_raw(), task.as_raw(), 0) == 0 }
}

pub struct Tree {
    first: Pid,
    /// A traced process keeps its id until its end has been seen here, so none of these can name a stranger.
    processes: HashSet<Pid>,
    doomed: bool,
    /// How the first process ended.
    pub status: Option<ExitStatus>,
}

pub enum Progress {
    Idle,
    /// More events may wait, with no further SIGCHLD to announce them.
    Busy,
    Dead,
}

impl Tree {
    /// The calling process must have no other children.
    pub fn start(work: impl FnOnce() -> u8) -> anyhow::Result<Self> {
        let (mut gate, opener) = io::pipe()?;
        let mut opener = Some(opener);
        let first = fork(|| {
            drop(opener.take());
            // If the parent dies before it traces this process, the pipe closes and nothing runs.
            if gate.read_exact(&mut [0]).is_ok() { work() } else { 1 }
        })?;
        ptrace(libc::PTRACE_SEIZE as _, first, OPTIONS).context(
            "cannot trace the command, which is what makes sure of its end: is a debugger attached, or is ptrace \
             forbidden by a seccomp filter or by kernel.yama.ptrace_scope?",
        )?;
        opener.map_or(Ok(()), |mut opener| opener.write_all(&[0]))?;
        Ok(Self { first, processes: HashSet::from([first]), doomed: false, status: None })
    }

    /// Lets go on each task that has stopped to report. To be called after each SIGCHLD.
    pub fn tend(&mut self) -> Progress {
        for _ in 0..EVENTS_PER_PASS {
            match try_wait() {
                Waited::NoneLeft => return Progress::Dead,
                Waited::Nothing => return Progress::Idle,
                Waited::Changed(task, status) => match status.stopped_signal() {
                    Some(signal) => self.resume(task, signal, status.into_raw() >> 16),
                    None => {
                        self.processes.remove(&task);
                        self.status = self.status.or((task == self.first).then_some(status));
                    }
                },
            }
        }
        Progress::Busy
    }

    /// A task may be killed at any moment, so a failure here means nothing.
    fn resume(&mut self, task: Pid, signal: libc::c_int, event: libc::c_int) {
        // A new task does not run before its first stop, so none that runs is unknown.
        if event == libc::PTRACE_EVENT_STOP && is_process(task) {
            self.processes.insert(task);
        }
        let _ = match event {
            _ if self.doomed => kill(task, Signal::SIGKILL),
            0 => ptrace(libc::PTRACE_CONT as _, task, signal),
            // Job control has stopped it, and it stays so until SIGCONT.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => ptrace(libc::PTRACE_LISTEN as _, task, 0),
            _ => ptrace(libc::PTRACE_CONT as _, task, 0),
        };
    }

    pub fn signal_first(&self, signal: Signal) {
        if self.status.is_none() {
            let _ = kill(self.first, signal);
        }
    }

    pub fn terminate(&self) {
        self.signal_all(Signal::SIGTERM);
        self.signal_all(Signal::SIGCONT);
    }

    /// After this, nothing in the tree runs its own code again.
    pub fn kill(&mut self) {
        if !std::mem::replace(&mut self.doomed, true) {
            self.signal_all(Signal::SIGKILL);
        }
    }

    fn signal_all(&self, signal: Signal) {
        self.processes.iter().for_each(|&process| _ = kill(process, signal));
    }
}
