//! `quorumctl run`: a command that runs only while this node has quorum, or leads.
//!
//! The process that the user started only passes on signals. Its child, the guard, does the work, and so can stop the
//! command in good order when its parent is killed. If the guard is killed too, or cannot run when the lease ends,
//! the kernel kills it and the command's whole tree with it; this process then starts another guard.

mod deadline;
mod guard;
mod tree;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context as _, bail};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{AccessFlags, Pid, access};
use quorumd_ipc::{Claim, MAX_STOP_TIMEOUT};

use super::context::parse_time;
use super::{Context, Outcome};
use tree::Waited;

/// These end `run`.
const STOPPING: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT];
/// These are passed on to the command.
const PASSED_ON: [Signal; 3] = [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];

#[derive(clap::Args)]
#[command(after_help = "The command gets QUORUMD_TERM, QUORUMD_NODE_ID and QUORUMD_SOCKET. It must stay in the \
    foreground. In a planned stop its whole process tree gets SIGTERM, and --stop-timeout to finish. When the \
    condition is lost, it gets SIGTERM if there is stop_grace to use, and SIGKILL in time regardless. It is started \
    again when the condition returns.\n\n\
    Exit status: the command's own, if it ends by itself; 0 after SIGTERM or SIGINT; 1 on failure.")]
pub struct Args {
    /// Run it only while this node leads
    #[arg(long)]
    leader: bool,
    /// Exit with status 1 when the condition ends, and do not wait for it to return
    #[arg(long)]
    once: bool,
    /// How long the command may take to finish in a planned stop: step-down, a stop of the daemon, or SIGTERM
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = parse_stop_timeout)]
    stop_timeout: Duration,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    fn claim(&self) -> Claim {
        if self.leader { Claim::Leadership } else { Claim::Quorum }
    }
}

fn parse_stop_timeout(text: &str) -> Result<Duration, String> {
    let too_long = || format!("give at most {}", humantime::format_duration(MAX_STOP_TIMEOUT));
    Some(parse_time(text)?).filter(|timeout| *timeout <= MAX_STOP_TIMEOUT).ok_or_else(too_long)
}

fn signals() -> SigSet {
    STOPPING.into_iter().chain(PASSED_ON).chain([Signal::SIGCHLD]).collect()
}

/// As a shell reports it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

pub fn run(args: Args, context: &Context) -> Outcome {
    check_program(Path::new(&args.command[0]))?;
    tree::hear_of_children()?;
    signals().thread_block()?;
    // A killed guard's tree falls to this process, which can so tell when the last of it has gone.
    prctl::set_child_subreaper(true)?;
    // A shell that `exec`s this may leave it children that never end.
    let has_strangers = !matches!(tree::try_wait(), Waited::NoneLeft);
    let parent = Pid::this();
    loop {
        let guard = tree::fork(|| guard::run(&args, context, parent)).context("cannot start a process")?;
        let (status, asked_to_stop) = attend(guard, has_strangers)?;
        match status.code() {
            Some(code) => return Ok(ExitCode::from(code as u8)),
            None if asked_to_stop => return Ok(ExitCode::SUCCESS),
            None if args.once || status.signal() != Some(Signal::SIGKILL as i32) => {
                bail!("the command's guard ended with {status}, and the command with it")
            }
            None => context.note("run: the guard was killed or could not run in time, and the command ended with it"),
        }
    }
}

/// A mistyped name must show now, and not when this node has to take over.
fn check_program(program: &Path) -> anyhow::Result<()> {
    let has_folder = program.as_os_str().as_encoded_bytes().contains(&b'/');
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let folders = if has_folder { vec![PathBuf::new()] } else { std::env::split_paths(&search).collect() };
    let can_run = |path: PathBuf| path.is_file() && access(&path, AccessFlags::X_OK).is_ok();
    if !folders.iter().any(|folder| can_run(folder.join(program))) {
        let place = if has_folder { "" } else { " in PATH" };
        bail!("there is no executable file {program:?}{place}\nhelp: for a shell line, use `run -- sh -c '...'`");
    }
    Ok(())
}

/// Waits until the guard and all below it have gone. Returns how it ended, and whether a signal asked for that.
fn attend(guard: Pid, has_strangers: bool) -> anyhow::Result<(ExitStatus, bool)> {
    let (mut ended, mut asked_to_stop) = (None, false);
    loop {
        match tree::try_wait() {
            Waited::Changed(pid, status) => ended = ended.or((pid == guard).then_some(status)),
            Waited::NoneLeft => return Ok((ended.context("the guard has vanished")?, asked_to_stop)),
            Waited::Nothing if has_strangers && ended.is_some() => {
                return Ok((ended.unwrap_or_default(), asked_to_stop));
            }
            Waited::Nothing => {
                let signal = signals().wait()?;
                asked_to_stop |= STOPPING.contains(&signal);
                if signal != Signal::SIGCHLD && ended.is_none() {
                    kill(guard, signal)?;
                }
            }
        }
    }
}
