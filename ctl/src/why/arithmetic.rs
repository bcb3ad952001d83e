//! The sums behind a node's quorum.

use quorumd_ipc::{NodeReport, Report};

use crate::text::{count, id_list, nodes};

/// Past this many terms, a sum gives only its nodes.
const MAX_TERMS: usize = 9;

pub fn rows(report: &Report) -> Vec<(&'static str, String)> {
    let status = &report.status;
    let voters = |present: bool| -> Vec<&NodeReport> {
        report.nodes.iter().filter(|node| node.listed && !node.suspended && node.absence.is_none() == present).collect()
    };
    let (here, absent) = (voters(true), voters(false));
    let mut rows = vec![("here", sum(&here))];
    let mut parts = vec![format!("{} here", votes(&here))];
    if !absent.is_empty() {
        rows.push(("absent", sum(&absent)));
        parts.push(format!("{} absent", votes(&absent)));
    }
    parts.extend((report.empty_seats > 0).then(|| format!("{} of no known node", report.empty_seats)));
    let (expected, need, have) = (status.expected_votes, status.quorum, status.total_votes);
    rows.push((
        "expected",
        if parts.len() > 1 { format!("{expected} = {}", parts.join(" + ")) } else { expected.to_string() },
    ));
    let rule =
        if report.options.two_node { "as two_node is set".to_owned() } else { format!("more than half of {expected}") };
    let tie = report.tie_breaker.filter(|_| expected % 2 == 0);
    let tie = tie.map(|id| format!("; or {} with the tie-breaker, node {}", expected / 2, report.label(id)));
    rows.push(("needed", format!("{need}, {rule}{}", tie.unwrap_or_default())));
    if status.quorate {
        rows.push(("spare", format!("{} can be lost", count(report.spare_votes, "more vote"))));
    } else if have < need {
        rows.push(("short by", (need - have).to_string()));
    }
    let suspended = Vec::from_iter(report.nodes.iter().filter(|node| node.suspended).map(|node| node.spec.id));
    rows.extend(
        (!suspended.is_empty())
            .then(|| ("suspended", format!("{}, not counted until back in a ring with quorum", nodes(&suspended)))),
    );
    rows
}

fn votes(voters: &[&NodeReport]) -> u64 {
    voters.iter().map(|node| u64::from(node.spec.votes)).sum()
}

fn sum(voters: &[&NodeReport]) -> String {
    let ids = Vec::from_iter(voters.iter().map(|node| node.spec.id));
    match voters.len() {
        0 => "0".to_owned(),
        2..=MAX_TERMS => {
            let terms = Vec::from_iter(voters.iter().map(|node| node.spec.votes.to_string()));
            format!("{} = {}, from nodes {}", votes(voters), terms.join(" + "), id_list(&ids))
        }
        _ => format!("{}, from {}", votes(voters), nodes(&ids)),
    }
}
