//! Why a node has no quorum and why a peer is absent: a fixed word for programs, and a phrase for people.

use std::time::Duration;

use quorum::{Absence, Obstacle};
use quorumd_ipc::{Reason, text};
use totem::{BootTime, NodeId, Rejection};

fn reason(cause: &str, text: impl Into<String>) -> Reason {
    Reason { cause: cause.to_owned(), text: text.into() }
}

fn nodes(ids: &[NodeId]) -> String {
    text::nodes(&super::ids(ids))
}

fn roughly(time: Duration) -> String {
    match time.as_secs() {
        0..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

fn stateless(ids: &[NodeId]) -> String {
    let (its, has) = if ids.len() == 1 { ("its", "has") } else { ("their", "have") };
    format!("{} lost {its} state, or never had any, and so {has} no vote", nodes(ids))
}

pub fn obstacle(obstacle: &Obstacle) -> Reason {
    match obstacle {
        Obstacle::TooFewVotes { have, need, expected } => {
            reason("too_few_votes", format!("the ring has {have} of {expected} votes, and needs {need}"))
        }
        Obstacle::TieBreakerAbsent(id) => {
            reason("tie_breaker_absent", format!("the ring has half of the votes, but not the tie-breaker, node {id}"))
        }
        Obstacle::UnfinishedChange { have, need } => reason(
            "unfinished_change",
            format!("a change of the voters is unfinished, and its other side needs {need} votes; the ring has {have}"),
        ),
        Obstacle::WaitForAll => reason("wait_for_all", "wait_for_all is set, and not every voter has been seen yet"),
        Obstacle::NoState(ids) => reason("no_state", stateless(ids)),
        Obstacle::JustStarted(ids) => {
            reason("just_started", format!("{} just started, and must wait out one timeout first", nodes(ids)))
        }
        Obstacle::SickDisks(ids) => reason("sick_disks", format!("{} cannot write to disk", nodes(ids))),
        Obstacle::JoinOnly => reason(
            "join_only",
            "no running cluster was reached, and the hosts here cannot found one, since some have join_only in their files",
        ),
        Obstacle::NeedsPermit => reason(
            "needs_permit",
            "no host here has any state; a founding needs every listed node, or a permit, and after a reset always a permit",
        ),
        Obstacle::Listening => reason("listening", "listening for a cluster that may be running already"),
        Obstacle::ClusterExists(id) => {
            reason("cluster_exists", format!("node {id} may have a newer record than any host here"))
        }
        Obstacle::Restored(ids) => reason(
            "restored",
            format!("the state of {} was copied or restored, or another disk has voted in its place", nodes(ids)),
        ),
        Obstacle::Forming => reason("forming", "the ring is being formed"),
        Obstacle::LeaseLapsed => reason("lease_lapsed", "too few of the ring's members have answered lately"),
        Obstacle::NotListed => reason("not_listed", "this node is not one of the cluster's nodes"),
        Obstacle::Stopping => reason("stopping", "this node is stopping"),
    }
}

pub fn absence(absence: Absence, now: BootTime) -> Reason {
    match absence {
        Absence::NeverHeard => reason("never_heard", "not heard since this daemon started"),
        Absence::NoAddress => reason("no_address", "has no address that resolves"),
        Absence::Stopped { at } => reason("stopped", format!("stopped cleanly {} ago", roughly(now - at))),
        Absence::Silent { since } => reason("silent", format!("silent for {}", roughly(now - since))),
        Absence::OneWay => reason("one_way", "heard one way only: it does not hear this node"),
        Absence::CutFrom(member) => reason(
            "cut_from_member",
            format!("cannot talk to node {member}, and `full_mesh` leaves one of the two out"),
        ),
        Absence::Lossy => reason("lossy", "loses too many packets"),
        Absence::BackingOff { until } => {
            reason("backing_off", format!("kept dropping out; may return in {}", roughly(until - now)))
        }
        Absence::Rejected(cause) => rejection(cause),
        Absence::InAnotherRing { representative, quorate } => {
            let quorum = if quorate { "has" } else { "has no" };
            reason("in_another_ring", format!("in the ring of node {representative}, which {quorum} quorum"))
        }
        Absence::FoundedApart => reason("founded_apart", "founded apart: it is in another cluster of this name"),
        Absence::ForcedApart => reason("forced_apart", "forced apart: both its side and this one were forced"),
        Absence::OtherFeatureLevel => {
            reason("other_feature_level", "its release, or this one, lacks features that the cluster uses")
        }
        Absence::Removed => reason("removed", "removed from the cluster"),
        Absence::NotListed => reason("not_listed", "not one of the cluster's nodes"),
    }
}

pub fn rejection(rejection: Rejection) -> Reason {
    match rejection {
        Rejection::Rubbish => reason("rubbish", "sends packets that are not quorumd's"),
        Rejection::WrongVersion => reason("wrong_version", "has the wrong version of the protocol"),
        Rejection::WrongCluster => reason("wrong_cluster", "has the wrong cluster name"),
        Rejection::WrongKey => reason("wrong_key", "has the wrong key"),
        Rejection::Replayed => reason("replayed", "its packets are replayed"),
        Rejection::Misaddressed => reason("misaddressed", "has this host's address for another node"),
        Rejection::DuplicateId => reason("duplicate_id", "duplicate id: two daemons claim it"),
    }
}
