//! `quorumctl watch`: a line for each change.

use std::process::ExitCode;
use std::time::SystemTime;

use quorumd_ipc::Change;

use super::text::{id_list, timestamp};
use super::{Context, Outcome};

pub fn run(context: &Context) -> Outcome {
    for (index, change) in context.connect()?.watch()?.enumerate() {
        let change = change?;
        context.stream(&change, || format!("{}  {}", timestamp(SystemTime::now()), describe(&change, index == 0)))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn describe(Change { status, joined, left, lapsed }: &Change, first: bool) -> String {
    let mut parts = vec![
        if status.quorate { "quorate" } else { "NOT quorate" }.to_owned(),
        format!("ring {}/{}", status.ring_id.seq, status.ring_id.representative),
        format!("members {}", id_list(&status.members)),
        format!("votes {} of {}, {} needed", status.total_votes, status.expected_votes, status.quorum),
    ];
    parts.extend(status.leader.zip(status.term).map(|(leader, term)| format!("leader {leader}, term {term}")));
    parts.extend(left.iter().map(|left| format!("{} left: {}", left.id, left.reason)));
    parts.extend((!first && !joined.is_empty()).then(|| format!("{} joined", id_list(joined))));
    parts.extend(lapsed.then(|| "the lease has ended".to_owned()));
    parts.join("; ")
}
