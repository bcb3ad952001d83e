//! `quorumctl status`: the state once, with every node and link.

use std::process::ExitCode;
use std::time::Duration;

use quorumd_config::format_duration;
use quorumd_ipc::{Ignored, LinkReport, NodeReport, Report, Status};

use super::text::{self, count, id_list, printable, sick_disks, table};
use super::{Context, Outcome};

const NOT_QUORATE: u8 = 3;
/// The most pairs that cannot talk to name one by one; `--json` has all.
const MAX_CUTS: usize = 20;

pub fn run(context: &Context) -> Outcome {
    let report = context.connect()?.report()?;
    context.show(&report, || {
        let warnings: String = warnings(&report).iter().map(|text| format!("warning: {}\n", printable(text))).collect();
        let gap = if warnings.is_empty() { "" } else { "\n" };
        format!("{}\n{}{gap}{warnings}", summary(&report), nodes(&report))
    })?;
    Ok(exit_code(&report.status))
}

pub fn exit_code(status: &Status) -> ExitCode {
    if status.quorate { ExitCode::SUCCESS } else { ExitCode::from(NOT_QUORATE) }
}

fn summary(report: &Report) -> String {
    let status = &report.status;
    let quorate = match (status.lease_ms, &report.obstacle) {
        (Some(_), _) => "yes".to_owned(),
        (None, Some(obstacle)) => format!("NO: {}", obstacle.text),
        (None, None) => "NO".to_owned(),
    };
    let mut votes = format!("{} of {}, {} needed", status.total_votes, status.expected_votes, status.quorum);
    if status.quorate {
        votes += &format!("; {} can be lost", count(report.spare_votes, "more vote"));
    }
    let leader = match (status.leader, status.term) {
        (Some(leader), Some(term)) => format!("{}, term {term}", report.label(leader)),
        _ => "none".to_owned(),
    };
    let ring = status.ring_id;
    let rows = [
        ("Cluster", report.cluster.name.clone()),
        ("Node", report.label(status.node_id)),
        ("Quorate", quorate),
        ("Votes", votes),
        ("Leader", leader),
        ("Ring", format!("{}/{}, members {}", ring.seq, ring.representative, id_list(&status.members))),
        ("Options", options(report)),
    ];
    let permit = report.permit.then(|| ("Permit", "this host may found the cluster with a majority".to_owned()));
    let leaving = report.leaving.clone().map(|wait| ("Leaving", wait));
    let waiting = report.planned_stop.clone().map(|wait| ("Waiting", wait));
    let rows = rows.into_iter().chain(permit).chain(leaving).chain(waiting);
    table(&rows.map(|(name, value)| vec![format!("{name}:"), value]).collect::<Vec<_>>())
}

fn options(report: &Report) -> String {
    let options = &report.options;
    let time = |name, ms| format!("{name} {}", format_duration(Duration::from_millis(ms)));
    let flags = [
        (options.two_node, "two_node"),
        (options.wait_for_all, "wait_for_all"),
        (options.allow_downscale, "allow_downscale"),
        (options.full_mesh, "full_mesh"),
    ];
    let mut words = vec![time("token_timeout", options.token_timeout_ms)];
    words.extend((options.stop_grace_ms > 0).then(|| time("stop_grace", options.stop_grace_ms)));
    words.extend(report.tie_breaker.map(|id| format!("tie-breaker {}", report.label(id))));
    words.extend(options.last_man_standing_window_ms.map(|ms| time("last_man_standing", ms)));
    words.extend(flags.iter().filter(|(on, _)| *on).map(|(_, name)| (*name).to_owned()));
    words.join(", ")
}

fn nodes(report: &Report) -> String {
    let mut rows =
        vec![["ID", "NAME", "VOTES", "STATE", "ADDRESS", "LINK", "RTT", "LOSS", "SIZE"].map(String::from).into()];
    for node in &report.nodes {
        let spec = &node.spec;
        let name = spec.name.clone().unwrap_or_else(|| "-".into());
        let mut lead = vec![spec.id.to_string(), name, spec.votes.to_string(), state(node, &report.status)];
        let address = |index: usize| spec.addresses.get(index).cloned().unwrap_or_else(|| "-".into());
        let tails = match &node.absence {
            Some(absence) => vec![vec![address(0), absence.text.clone()]],
            None if spec.id == report.status.node_id => vec![vec![address(0), "this node".into()]],
            None if node.links.is_empty() => vec![vec![address(0)]],
            None => node.links.iter().map(|report| link(report, address(report.link.into()))).collect(),
        };
        for tail in tails {
            rows.push([std::mem::replace(&mut lead, vec![String::new(); 4]), tail].concat());
        }
    }
    table(&rows)
}

pub fn state(node: &NodeReport, status: &Status) -> String {
    let place = match node.absence {
        Some(_) => "absent",
        None if status.leader == Some(node.spec.id) => "leader",
        None => "member",
    };
    let marks = [
        (true, place),
        (node.spec.witness, "witness"),
        (node.suspended, "suspended"),
        (!node.listed, "unlisted"),
        (node.disk_sick, "sick-disk"),
        (node.catching_up.is_some(), "catching-up"),
    ];
    marks.iter().filter(|(on, _)| *on).map(|(_, word)| *word).collect::<Vec<_>>().join(",")
}

fn link(link: &LinkReport, configured: String) -> Vec<String> {
    let up = match link.up {
        Some(true) => "up",
        Some(false) => "DOWN",
        None => "untried",
    };
    vec![
        link.address.clone().unwrap_or(configured),
        up.into(),
        round_trip(link.round_trip_us),
        format!("{:.0}%", link.loss * 100.0),
        link.packet_size.to_string(),
    ]
}

pub fn round_trip(micros: Option<u64>) -> String {
    micros.map_or("-".into(), |us| format!("{:.2}ms", us as f64 / 1e3))
}

/// What is amiss, though quorum may hold.
pub fn warnings(report: &Report) -> Vec<String> {
    let cut = |&(from, to)| format!("node {} gets no answers from node {}", report.label(from), report.label(to));
    let lost = |file| format!("this host had acknowledged changes that the cluster lacks; they are saved in {file}");
    let mut warnings: Vec<_> = report.diverged_states.iter().map(lost).collect();
    warnings.extend(report.cuts.iter().take(MAX_CUTS).map(cut));
    if report.cuts.len() > MAX_CUTS {
        warnings.push(format!("{} more pairs of members cannot talk", report.cuts.len() - MAX_CUTS));
    }
    warnings.extend(report.ignored.iter().filter_map(|ignored| stranger(ignored, report)));
    let members = |test: fn(&NodeReport) -> bool| -> Vec<u32> {
        report.nodes.iter().filter(|node| node.absence.is_none() && test(node)).map(|node| node.spec.id).collect()
    };
    let (stateless, sick) = (members(|node| node.stateless), members(|node| node.disk_sick));
    if report.founded && !stateless.is_empty() {
        let who = text::nodes(&stateless);
        warnings
            .push(format!("the state of {who} is lost, new or restored, and gives no vote until a quorate ring forms"));
    }
    if !sick.is_empty() {
        warnings.push(format!("{}; changes must do without", sick_disks(&sick)));
    }
    for (id, it) in report.nodes.iter().filter_map(|node| Some((node.spec.id, node.catching_up?))) {
        let (node, percent, total) = (report.label(id), 100 * it.bytes / it.total_bytes.max(1), it.total_bytes >> 10);
        warnings.push(format!("node {node} is catching up: it has {percent}% of {total} KiB"));
    }
    if !report.multicast_missing.is_empty() {
        warnings.push(format!("multicast does not reach {}; unicast is used", id_list(&report.multicast_missing)));
    }
    if report.changing {
        warnings.push("a change of the voters is under way".into());
    }
    if report.empty_seats > 0 {
        warnings.push(format!("no known node holds {}", count(report.empty_seats, "expected vote")));
    }
    let file = report.cluster.config_file.display();
    // The differences include the edits, in other words.
    let lags = report.file_differences.iter().filter(|_| report.pending_edit.is_empty());
    warnings.extend(lags.map(|line| format!("{file} differs from the cluster: {line}")));
    warnings.extend(report.pending_edit.iter().map(|line| format!("{file} has an edit that is not in force: {line}")));
    warnings.extend(report.file_error.iter().map(|error| format!("the next start would fail: {error}")));
    warnings
}

/// Packets that are ignored, unless an absent node's line says so already.
fn stranger(Ignored { reason, from, claimed_id }: &Ignored, report: &Report) -> Option<String> {
    let id = (*claimed_id)?;
    match report.node(id) {
        Some(node) if node.absence.as_ref() == Some(reason) => None,
        _ if reason.cause != "duplicate_id" => Some(format!("a daemon at {from}, as node {id}, {}", reason.text)),
        _ if id == report.status.node_id => {
            Some(format!("duplicate id: another daemon runs as node {id} too, says {from}"))
        }
        _ => Some(format!("duplicate id: a second daemon, at {from}, runs as node {}", report.label(id))),
    }
}
