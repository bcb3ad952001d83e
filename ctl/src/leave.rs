//! `quorumctl leave`: take this node out of the cluster for good.

use std::time::{Duration, Instant};

use anyhow::bail;
use quorumd_ipc::{Client, Done, Error, Exit, RefusalKind, Watch};

use super::text::printable;
use super::{Context, Outcome, change};

/// How often to ask what the wait is for. The end itself comes on the watch, at once.
const PROGRESS: Duration = Duration::from_millis(250);
/// A node that has just left has no wish any more, and has yet to exit.
const EXITING: Duration = Duration::from_secs(5);
const WISH_STAYS: &str = "the wish to leave stays, even through a restart, until `quorumctl leave --cancel`";

#[derive(clap::Args)]
pub struct Args {
    /// Return once the wish is on disk; the node leaves as soon as it safely can
    #[arg(long)]
    no_wait: bool,
    /// Withdraw the wish
    #[arg(long, conflicts_with = "no_wait")]
    cancel: bool,
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let mut client = context.connect()?;
    if args.cancel {
        return change::show(&client.cancel_leave()?, context);
    }
    // Opened first, since a healthy node is gone within milliseconds.
    let mut watch = context.connect()?.watch()?;
    let wish = match client.leave() {
        Ok(done) => Some(done),
        Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::InProgress => {
            Some(Done { changes: vec![refusal.message] })
        }
        Err(Error::Closed) if has_left(&mut watch, Instant::now() + PROGRESS)? => None,
        Err(error) => return Err(error.into()),
    };
    match wish {
        Some(done) if args.no_wait => return change::show(&done, context),
        Some(_) => wait(&mut client, &mut watch, context)?,
        None => {}
    }
    change::show(&Done { changes: vec!["this node has left the cluster, and its daemon has stopped".into()] }, context)
}

fn wait(client: &mut Client, watch: &mut Watch, context: &Context) -> anyhow::Result<()> {
    let began = Instant::now();
    let (mut shown, mut wished_at) = (String::new(), began);
    while !has_left(watch, Instant::now() + PROGRESS)? {
        // A report fails when the daemon ends or freezes, and the watch tells which.
        match client.report().map(|report| report.leaving) {
            Ok(Some(reason)) => {
                wished_at = Instant::now();
                if reason != shown {
                    context.note(&format!("leaving: {}", printable(&reason)));
                    shown = reason;
                }
            }
            Ok(None) if wished_at.elapsed() > EXITING => bail!("the wish to leave was withdrawn"),
            Ok(None) | Err(_) => {}
        }
        if context.timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            bail!("timed out; {WISH_STAYS}");
        }
    }
    Ok(())
}

fn has_left(watch: &mut Watch, deadline: Instant) -> anyhow::Result<bool> {
    loop {
        match watch.next_before(Some(deadline)) {
            Ok(Some(_)) => {}
            Ok(None) => return Ok(false),
            Err(Error::Exited(Exit::Removed)) => return Ok(true),
            Err(error) => bail!("{error}, and this node may not have left yet; {WISH_STAYS}"),
        }
    }
}
