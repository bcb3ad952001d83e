//! `quorumctl history`: past rings, losses of quorum and stalls, from the daemon or else from its file.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use quorumd_ipc::{DEFAULT_SOCKET, Error, Exit, History, HistoryEvent};
use quorumd_state::{history, store};

use super::context::write_out;
use super::text::{count, diverged, id_list, nodes, printable, timestamp};
use super::{Context, Outcome};

/// The file is there to be read if the daemon is frozen, so the wait for it is short.
const ANSWER_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Show this many of the latest entries
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 100)]
    last: usize,
    /// Show all that is kept
    #[arg(short, long, conflicts_with = "last")]
    all: bool,
    /// Read the file in this state folder, and ask no daemon
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let last = (!args.all).then_some(args.last);
    let History { entries, older } = match args.state_dir {
        Some(folder) => read(&folder.join(history::FILE), last, context)?,
        None => ask(last, context).or_else(|error| {
            let path = file_of(&context.socket());
            context.note(&printable(&format!("note: {error}; reading {}", path.display())));
            read(&path, last, context)
        })?,
    };
    if older > 0 {
        context.note(&format!(
            "note: the last {} of {} entries; --all shows them all",
            entries.len(),
            entries.len() + older
        ));
    }
    let mut text = String::new();
    for entry in &entries {
        text += &match context.json {
            true => serde_json::to_string(entry)?,
            false => format!("{}  {}", timestamp(entry.time()), describe(&entry.event)),
        };
        text.push('\n');
    }
    write_out(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn ask(last: Option<usize>, context: &Context) -> Result<History, Error> {
    let mut client = context.connect()?;
    client.set_timeout(context.timeout.unwrap_or(ANSWER_TIME));
    client.history(last)
}

/// Where the daemon that uses this socket keeps its history.
pub fn file_of(socket: &Path) -> PathBuf {
    let signpost = history::signpost(socket);
    // A reboot empties /run.
    let usual = (socket == Path::new(DEFAULT_SOCKET)).then(|| Path::new(store::DEFAULT_DIR).join(history::FILE));
    signpost.read_link().ok().or(usual).unwrap_or(signpost)
}

fn read(path: &Path, last: Option<usize>, context: &Context) -> anyhow::Result<History> {
    let contents = history::read(path).map_err(|cause| {
        let help = match cause.kind() {
            ErrorKind::PermissionDenied => "\nhelp: only root and the daemon's user may read its files",
            ErrorKind::NotFound | ErrorKind::NotADirectory => "\nhelp: name the daemon's state folder with --state-dir",
            _ => "",
        };
        anyhow!("cannot read {}: {cause}{help}", path.display())
    })?;
    if contents.damaged_lines > 0 {
        context.note(&format!("note: skipped {}", count(contents.damaged_lines as u32, "damaged line")));
    }
    Ok(contents.buffer.last(last))
}

pub fn describe(event: &HistoryEvent) -> String {
    printable(&match event {
        HistoryEvent::Started { node_id, version, after_crash, after_boot, .. } => {
            let before = match (after_crash, after_boot) {
                (true, true) => "; the host went down under the last run: a fence, a power loss or a reset",
                (true, false) => "; the last run did not stop cleanly: it was killed, or crashed",
                (false, true) => ", after a reboot",
                (false, false) => "",
            };
            format!("quorumd {version} started as node {node_id}{before}")
        }
        HistoryEvent::Stopped { exit: Exit::Stopped } => "stopped cleanly".to_owned(),
        HistoryEvent::Stopped { exit: Exit::Removed } => "stopped: this node was removed from the cluster".to_owned(),
        HistoryEvent::Ring { ring_id, members, joined, left } => {
            let departure = |same: &[quorumd_ipc::Left]| {
                format!("{} left: {}", nodes(&Vec::from_iter(same.iter().map(|left| left.id))), same[0].reason)
            };
            let mut causes: Vec<_> = left.chunk_by(|a, b| a.reason == b.reason).map(departure).collect();
            causes.extend((!joined.is_empty()).then(|| format!("{} joined", nodes(joined))));
            let same_members = "formed anew, for another leader or because the others had gone on without this node";
            let cause = if causes.is_empty() { same_members.to_owned() } else { causes.join("; ") };
            format!("ring {}/{}: {cause}; members {}", ring_id.seq, ring_id.representative, id_list(members))
        }
        HistoryEvent::Quorate { total_votes, expected_votes, leader, term } => {
            let leader = leader.map_or("no node leads".to_owned(), |id| format!("node {id} leads in term {term}"));
            format!("quorate with {total_votes} of {expected_votes} votes; {leader}")
        }
        HistoryEvent::QuorumLost { reason, unanswered } if unanswered.is_empty() => {
            format!("QUORUM LOST: {}", reason.text)
        }
        HistoryEvent::QuorumLost { reason, unanswered } => {
            format!("QUORUM LOST: no answer from {}; {}", nodes(unanswered), reason.text)
        }
        HistoryEvent::NoQuorum { reason } => format!("no quorum: {}", reason.text),
        HistoryEvent::Stalled { length_ms } => {
            format!(
                "STALLED: this daemon did not run for {:.2}s; paused, swapping or overloaded",
                *length_ms as f64 / 1e3
            )
        }
        HistoryEvent::ClockStopped { length_ms } => {
            format!(
                "CLOCK STOPPED: this host was paused or reverted, and lost at least {:.1}s",
                *length_ms as f64 / 1e3
            )
        }
        HistoryEvent::Changed { text } => format!("changed: {text}"),
        HistoryEvent::Diverged { lost_attrs, revision } => format!("DIVERGED: {}", diverged(*lost_attrs, *revision)),
        HistoryEvent::StateSaved { file } => format!("the state that had diverged is saved in {file}"),
        HistoryEvent::Missed { count } => format!("entries lost here, while the disk hung: {count}"),
        HistoryEvent::Other => "an event of a newer quorumd".to_owned(),
    })
}
