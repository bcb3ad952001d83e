//! `quorumctl wait`: block until the state is as asked. It waits for the daemon too, and through its restarts.

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use quorumd_ipc::{Change, Client, Error, NodeRef, Status};

use super::watch::describe;
use super::{Context, Outcome};

pub const RETRY: Duration = Duration::from_millis(20);

/// With no condition it waits for quorum; with several, until all hold at once.
#[derive(clap::Args)]
pub struct Args {
    /// This node has quorum
    #[arg(long)]
    quorate: bool,
    /// This node has no quorum
    #[arg(long, conflicts_with_all = ["quorate", "leader"])]
    inquorate: bool,
    /// This node leads
    #[arg(long)]
    leader: bool,
    /// The ring has at least this many members
    #[arg(long, value_name = "COUNT")]
    members: Option<usize>,
    /// This node, by id or name, is in the ring
    #[arg(long, value_name = "NODE")]
    present: Vec<NodeRef>,
    /// This node, by id or name, is not in the ring
    #[arg(long, value_name = "NODE")]
    absent: Vec<NodeRef>,
}

impl Args {
    fn holds(&self, status: &Status, present: &[u32], absent: &[u32]) -> bool {
        let about_members = self.members.is_some() || !present.is_empty() || !absent.is_empty();
        let needs_quorum = self.quorate || !(self.inquorate || about_members);
        (if status.quorate { !self.inquorate } else { !needs_quorum })
            && (!self.leader || status.is_leader())
            && status.members.len() >= self.members.unwrap_or(0)
            && present.iter().all(|id| status.members.contains(id))
            && !absent.iter().any(|id| status.members.contains(id))
    }
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let deadline = context.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut noted = false;
    loop {
        let error = match follow(&args, context, deadline) {
            Ok(change) => {
                context.show(&change.status, || describe(&change, true))?;
                return Ok(ExitCode::SUCCESS);
            }
            Err(error) => error,
        };
        if !error.downcast_ref().is_some_and(may_return) {
            return Err(error);
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(error.context("timed out"));
        }
        if !std::mem::replace(&mut noted, true) {
            context.note(&format!("waiting for the daemon at {}", context.socket().display()));
        }
        std::thread::sleep(RETRY);
    }
}

pub fn may_return(error: &Error) -> bool {
    match error {
        Error::Connect { cause, .. } => {
            matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::WouldBlock)
        }
        Error::Closed | Error::Timeout(_) | Error::Exited(_) => true,
        _ => false,
    }
}

fn follow(args: &Args, context: &Context, deadline: Option<Instant>) -> anyhow::Result<Change> {
    let mut client = context.connect()?;
    if let Some(deadline) = deadline {
        client.set_timeout(deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(250)));
    }
    let (present, absent) = (ids(&mut client, &args.present)?, ids(&mut client, &args.absent)?);
    let mut watch = client.watch()?;
    let mut last = String::new();
    while let Some(mut change) = watch.next_before(deadline)? {
        // What has already been overtaken does not hold.
        while let Ok(Some(newer)) = watch.try_next() {
            change = newer;
        }
        if args.holds(&change.status, &present, &absent) {
            return Ok(change);
        }
        last = describe(&change, true);
    }
    bail!("timed out; the state is: {last}")
}

fn ids(client: &mut Client, nodes: &[NodeRef]) -> anyhow::Result<Vec<u32>> {
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    let report = client.report()?;
    let names = report.nodes.iter().map(|node| (node.spec.id, node.spec.name.as_deref()));
    let id = |node: &NodeRef| match node {
        // It may be one that has yet to be added.
        NodeRef::Id(id) => Ok(*id),
        NodeRef::Name(_) => node.find(names.clone()).context("cannot wait"),
    };
    nodes.iter().map(id).collect()
}
