//! The metrics, in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use quorum::{NodeReport, Report};
use totem::{BootTime, LinkReport, Rejection};

use crate::handle::Files;
use crate::handle::vitals::Vitals;
use crate::view::reason;

#[derive(Default)]
struct Text(String);

impl Text {
    /// A name that ends in `_total` is a counter. Each sample comes with its labels.
    fn family<V: Display>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, V)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP quorumd_{name} {help}\n# TYPE quorumd_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "quorumd_{name}{labels} {value}");
        }
    }

    fn number(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(String::new(), value)]);
    }

    fn flag(&mut self, name: &str, help: &str, value: bool) {
        self.number(name, help, u8::from(value));
    }

    fn seconds(&mut self, name: &str, help: &str, value: Duration) {
        self.number(name, help, value.as_secs_f64());
    }
}

fn labels(pairs: &[(&str, &dyn Display)]) -> String {
    let escaped =
        |value: &dyn Display| value.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

pub fn render(cluster: &str, report: &Report, vitals: &Vitals, files: &Files, now: BootTime) -> String {
    let mut text = Text::default();
    let info =
        labels(&[("cluster", &cluster), ("node", &report.status.node_id), ("version", &env!("CARGO_PKG_VERSION"))]);
    text.family("info", "This daemon's cluster, node id and version.", [(info, 1)]);
    state(&mut text, report, now);
    text.flag(
        "config_invalid",
        "Whether the next start would refuse this host's file.",
        files.config_error.load().is_some(),
    );
    text.number("diverged_states", "Saved states with changes that the cluster lacks.", files.diverged.load().len());
    near_misses(&mut text, vitals, now);
    peers(&mut text, report, now);
    counters(&mut text, report);
    text.0
}

fn state(text: &mut Text, report: &Report, now: BootTime) {
    let (status, lease) = (&report.status, report.status.lease);
    let leader = lease.and_then(|lease| lease.leader);
    text.flag("quorate", "Whether this node has quorum.", lease.is_some());
    text.flag("is_leader", "Whether this node leads.", leader == Some(status.node_id));
    text.number("leader_id", "The leader's node id, or 0.", leader.map_or(0, |id| id.get()));
    text.number("term", "The term, or 0 without quorum.", lease.map_or(0, |lease| lease.term));
    text.number("members", "Nodes in this node's ring.", status.ring.members.len());
    text.number("votes", "Votes in this node's ring.", status.total_votes);
    text.number("expected_votes", "Votes of the whole cluster.", status.expected_votes);
    text.number("quorum_votes", "Votes needed for quorum.", status.quorum);
    text.number("spare_votes", "Votes that can be lost with quorum kept.", report.spare_votes);
    let left = lease.map_or(Duration::ZERO, |lease| lease.until - now);
    text.seconds("lease_seconds", "How long quorum lasts if nothing more is heard.", left);
    text.seconds("token_timeout_seconds", "The token_timeout in force.", report.options.token_timeout);
    text.flag("disk_sick", "Whether the state disk is failing or slow.", report.disk_sick);
    text.number(
        "config_differences",
        "Ways in which this host's file differs from the cluster.",
        report.file_differences.len(),
    );
    text.number("cut_pairs", "Pairs of members of which one gets no answers from the other.", report.cuts.len());
    text.number("multicast_missing", "Members that multicast does not reach.", report.multicast_missing.len());
    text.number("attributes", "Replicated attributes.", report.attr_count);
    text.number("attribute_bytes", "The size of the replicated attributes.", report.attr_bytes);
}

fn near_misses(text: &mut Text, vitals: &Vitals, now: BootTime) {
    let least = vitals.least_lease.lately(now).map(|least| (String::new(), least.as_secs_f64()));
    text.family("least_lease_seconds", "The least lease left in the last 5 minutes of quorum.", least);
    let (stall, sync) = (vitals.longest_stall.lately(now), vitals.slowest_sync.lately(now));
    text.seconds(
        "longest_stall_seconds",
        "The daemon's longest stall in the last 5 minutes.",
        stall.unwrap_or_default(),
    );
    text.seconds(
        "slowest_sync_seconds",
        "The slowest write of the state in the last 5 minutes.",
        sync.unwrap_or_default(),
    );
    text.number("quorum_losses_total", "Times that this node lost quorum.", vitals.quorum_losses.load(Relaxed));
}

fn peers(text: &mut Text, report: &Report, now: BootTime) {
    let presence = |node: &NodeReport| {
        let name = node.spec.name.as_deref().unwrap_or_default();
        (labels(&[("peer", &node.id), ("name", &name)]), u8::from(node.absence.is_none()))
    };
    let listed = report.nodes.iter().filter(|node| node.listed);
    text.family("peer_present", "Whether a node is in this node's ring.", listed.clone().map(presence));
    let cause = |node: &NodeReport| {
        Some((labels(&[("peer", &node.id), ("cause", &reason::absence(node.absence?, now).cause)]), 1))
    };
    text.family("peer_absent", "1 for each absent node, with the cause.", listed.filter_map(cause));

    let members = report.nodes.iter().filter(|node| node.absence.is_none());
    let disk = |node: &NodeReport| (labels(&[("peer", &node.id)]), u8::from(node.disk_sick));
    text.family("peer_disk_sick", "Whether a member's state disk is failing or slow.", members.clone().map(disk));
    let links = members.flat_map(|node| node.links.iter().map(|link| (node.id, link)));
    let mut for_links = |name, help, value: fn(&LinkReport) -> Option<f64>| {
        let sample =
            |(peer, link): (_, &LinkReport)| Some((labels(&[("peer", &peer), ("link", &link.link)]), value(link)?));
        text.family(name, help, links.clone().filter_map(sample));
    };
    for_links("link_up", "Whether a link to a member answers.", |link| link.up.map(f64::from));
    for_links("link_round_trip_seconds", "A link's mean round trip.", |link| Some(link.round_trip?.as_secs_f64()));
    for_links("link_loss_ratio", "The share of a link's recent probes that were lost.", |link| {
        link.up.and(Some(link.loss.into()))
    });
}

fn counters(text: &mut Text, Report { counters, .. }: &Report) {
    text.number("rings_total", "Rings that this node has installed.", counters.rings);
    text.number("packets_sent_total", "Packets sent.", counters.packets_sent);
    text.number("packets_received_total", "Packets received.", counters.packets_received);
    let sample = |cause| (labels(&[("cause", &reason::rejection(cause).cause)]), counters.rejected[cause as usize]);
    text.family("packets_rejected_total", "Packets ignored, by cause.", Rejection::ALL.map(sample));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        assert_eq!(labels(&[("name", &"é\"} 1\n\\"), ("peer", &2)]), r#"{name="é\"} 1\n\\",peer="2"}"#);
    }
}
