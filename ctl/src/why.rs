//! `quorumctl why`: why this node has quorum or not, the arithmetic, each absent node, and what to run next.

mod advice;
mod arithmetic;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use quorumd_ipc::{Client, History, HistoryEvent, NodeReport, Reason, Report};
use serde::Serialize;

use super::history::{describe, file_of};
use super::status::{exit_code, warnings};
use super::text::{nodes, printable, table, timestamp};
use super::{Context, Outcome};
use advice::Step;

/// Past this many, nodes with one cause share a line; `--json` has each.
const MAX_SINGLY: usize = 8;
const RECENT_ENTRIES: usize = 20;
const RECENT: Duration = Duration::from_secs(300);
const LINE_WIDTH: usize = 76;
/// How much of its history is shown for a daemon that gives no answer.
const LAST_WORDS: usize = 3;

#[derive(Serialize)]
struct Explanation<'a> {
    node_id: u32,
    quorate: bool,
    summary: String,
    obstacle: Option<&'a Reason>,
    arithmetic: Vec<(&'static str, String)>,
    absent: Vec<Absent<'a>>,
    warnings: Vec<String>,
    next: Vec<Step>,
}

#[derive(Serialize)]
struct Absent<'a> {
    id: u32,
    name: Option<&'a str>,
    cause: &'a str,
    text: String,
}

pub fn run(context: &Context) -> Outcome {
    let ask = |mut client: Client| Ok((client.history(Some(RECENT_ENTRIES))?, client.report()?));
    let (history, report) = context.connect().and_then(ask).inspect_err(|_| last_words(context))?;
    let stall = recent_stall(&history);
    let explanation = Explanation {
        node_id: report.status.node_id,
        quorate: report.status.quorate,
        summary: summary(&report),
        obstacle: report.obstacle.as_ref(),
        arithmetic: arithmetic::rows(&report),
        absent: report.nodes.iter().filter_map(|node| absent(node, &report)).collect(),
        next: advice::steps(&report, stall.is_some()),
        warnings: stall.into_iter().chain(report.planned_stop.clone()).chain(warnings(&report)).collect(),
    };
    context.show(&explanation, || render(&explanation, &report))?;
    Ok(exit_code(&report.status))
}

fn last_words(context: &Context) {
    if let Ok(contents) = quorumd_state::history::read(&file_of(&context.socket())) {
        context.note("The daemon gives no answer. Its history ends:");
        for entry in contents.buffer.last(Some(LAST_WORDS)).entries {
            context.note(&format!("  {}  {}", timestamp(entry.time()), describe(&entry.event)));
        }
    }
}

/// A node that stalls finds fault with all the others, so this comes first.
fn recent_stall(history: &History) -> Option<String> {
    let recent = history.entries.iter().filter(|entry| entry.time().elapsed().is_ok_and(|age| age < RECENT));
    let stalls = recent.filter_map(|entry| match entry.event {
        HistoryEvent::Stalled { length_ms } => Some((length_ms, entry.time())),
        _ => None,
    });
    stalls.max().map(|(ms, at)| format!("this daemon did not run for {:.2}s, until {}", ms as f64 / 1e3, timestamp(at)))
}

fn summary(report: &Report) -> String {
    let (status, me) = (&report.status, report.label(report.status.node_id));
    let (have, expected, need) = (status.total_votes, status.expected_votes, status.quorum);
    match (&report.obstacle, report.tie_breaker) {
        (None, _) if !status.quorate => format!("Node {me} has no quorum: its lease has just run out."),
        (Some(obstacle), _) => format!("Node {me} has no quorum: {}.", obstacle.text),
        (None, Some(holder)) if have < need => {
            format!("Node {me} has quorum: the ring has half of the votes, and the tie-breaker, node {holder}.")
        }
        (None, _) => format!("Node {me} has quorum: the ring has {have} of {expected} votes, and needs {need}."),
    }
}

fn absent<'a>(node: &'a NodeReport, report: &Report) -> Option<Absent<'a>> {
    let Reason { cause, text } = node.absence.as_ref()?;
    let mut text = text.clone();
    if let Some(at) = node.absent_ms.and_then(|ms| SystemTime::now().checked_sub(Duration::from_millis(ms))) {
        let word = if cause == "silent" { "since" } else { "at" };
        text += &format!(", {word} {}", humantime::format_rfc3339_seconds(at.max(SystemTime::UNIX_EPOCH)));
    }
    let sender = report.ignored.iter().find(|it| it.claimed_id == Some(node.spec.id) && it.reason.cause == *cause);
    text.extend(sender.map(|ignored| format!(" (packets from {})", ignored.from)));
    text.extend(node.stateless.then_some("; its state is lost, new or restored"));
    text.extend(node.suspended.then_some("; its votes are suspended"));
    Some(Absent { id: node.spec.id, name: node.spec.name.as_deref(), cause, text })
}

fn render(explanation: &Explanation<'_>, report: &Report) -> String {
    let mut by_cause: BTreeMap<&str, Vec<&Absent<'_>>> = BTreeMap::new();
    explanation.absent.iter().for_each(|node| by_cause.entry(node.cause).or_default().push(node));
    let mut absent = Vec::new();
    for same in by_cause.values() {
        if same.len() > MAX_SINGLY {
            let ids = Vec::from_iter(same.iter().map(|node| node.id));
            absent.push(vec![format!("{}, all like this one:", nodes(&ids))]);
            absent.push(vec![format!("  node {}", report.label(same[0].id)), same[0].text.clone()]);
        } else {
            absent.extend(same.iter().map(|node| vec![format!("node {}", report.label(node.id)), node.text.clone()]));
        }
    }
    let sums = explanation.arithmetic.iter().map(|(name, sum)| vec![format!("{name}:"), sum.clone()]);
    let steps =
        explanation.next.iter().flat_map(|step| wrap(&step.text).into_iter().chain([format!("  $ {}", step.command)]));
    let sections = [
        ("Votes", sums.collect()),
        ("Absent", absent),
        ("Also amiss", explanation.warnings.iter().map(|warning| vec![warning.clone()]).collect()),
        ("Next", steps.map(|line| vec![line]).collect()),
    ];
    let mut text = printable(&explanation.summary) + "\n";
    for (title, rows) in sections.iter().filter(|(_, rows)| !rows.is_empty()) {
        text += &format!("\n{title}\n");
        text.extend(table(rows).lines().map(|line| format!("  {line}\n")));
    }
    text
}

fn wrap(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < LINE_WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}
