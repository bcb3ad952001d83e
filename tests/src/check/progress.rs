//! G3: while the faults stay the same, membership settles, and a node that reaches a quorum gets a quorate ring.

use quorum::{Event, Obstacle};
use totem::NodeId;

use super::mesh::{is_witness, meshes};
use super::unknowable::listening_time;
use super::{Checker, Past, Rules, Verdict, fail};
use crate::timeline::{Seconds, describe_status};
use crate::world::{Cluster, DiskHealth, Host};
use crate::{Time, spans};

/// The wait after a start, the wait for promises, and time to gather. Blank and restored nodes listen first.
fn forming_time(cluster: &Cluster, past: &Past) -> Time {
    let may_listen = past.restored || past.state_lost || past.first_quorum.is_none_or(|at| at >= past.disturbed);
    let waits = 3 * cluster.timeout + if may_listen { listening_time(cluster) * 102 / 100 } else { 0 };
    // A cut between members shows only once they share a ring, and may take two more rings to settle.
    let mesh = if past.full_mesh { 4 * cluster.timeout + 2 * cluster.grace } else { 0 };
    waits.max(5 * cluster.timeout) + mesh + 2 * cluster.grace + 20 * (cluster.network.round_trip() + cluster.sync)
}

/// How long after the last disturbance rings may still change.
pub fn settling_time(cluster: &Cluster, past: &Past) -> Time {
    let recently = past.disturbed.saturating_sub(61 * cluster.timeout);
    let may_back_off = past.drops.iter().any(|[third_last, ..]| third_last.is_some_and(|at| at >= recently));
    forming_time(cluster, past) + if may_back_off { 9 * cluster.timeout } else { cluster.timeout }
}

/// Random loss, random delay and sick disks are faults that never stay the same. Nor do two daemons with one id.
fn is_steady(cluster: &Cluster) -> bool {
    let is_fitful =
        |host: &Host| cluster.network.is_noisy(host.id) || host.disk.health != DiskHealth::Fine || host.is_twin();
    !cluster.hosts.iter().any(|host| host.is_up() && is_fitful(host))
}

/// Whether nodes that have never met can find and understand each other.
fn can_meet(cluster: &Cluster) -> bool {
    let unlisted = cluster.hosts.iter().any(|host| host.file.listed.is_none());
    let mut keys = cluster.hosts.iter().filter_map(|host| host.report(cluster.now)).map(|report| report.key);
    let same_key = keys.next().is_none_or(|first| keys.all(|key| key == first));
    same_key && !(cluster.network.names_broken || (unlisted && cluster.network.multicast_dropped))
}

/// After a renumbering the record's addresses are stale, so one of two nodes must have the other in its file.
fn are_strangers(cluster: &Cluster, a: NodeId, b: NodeId) -> bool {
    a != b && cluster.network.layout.subnet > 0 && !cluster.hosts[a].file.covers(b) && !cluster.hosts[b].file.covers(a)
}

fn describe_all(cluster: &Cluster) -> String {
    let describe = |host: &Host| {
        let report = host.report(cluster.now).filter(|_| !host.is_paused())?;
        let obstacle = report.obstacle.map_or(String::new(), |obstacle| format!(": {obstacle:?}"));
        Some(format!("\n  node {}: {}{obstacle}", host.id, describe_status(&report.status)))
    };
    cluster.hosts.iter().filter_map(describe).collect()
}

/// Whether a ring of these nodes would have to be quorate.
fn deserves_quorum(cluster: &Cluster, past: &Past, reach: &[NodeId]) -> bool {
    let hosts = || reach.iter().map(|&id| &cluster.hosts[id]);
    let holders: Vec<NodeId> = hosts().filter(|host| host.disk.is_founded()).map(|host| host.id).collect();
    if holders.is_empty() {
        // A blank daemon goes by the file that it started with.
        let file = |host: &Host| host.daemon.as_ref().map_or(&host.file, |daemon| &daemon.file).clone();
        let founders = || hosts().filter(|host| !file(host).join_only);
        let votes: u32 = founders().map(|host| file(host).votes_of(host.id)).sum();
        let passes = |host: &Host| {
            let file = file(host);
            let (options, expected) = (&file.options, file.expected_votes());
            let whole = file.listed.iter().flatten().all(|id| reach.contains(id)) && votes >= expected;
            2 * votes > expected && (whole || !options.wait_for_all.unwrap_or(options.two_node))
        };
        let is_first = !past.state_lost && !cluster.hosts.iter().any(|host| host.disk.is_founded());
        let has_permit = founders().any(|host| host.report(cluster.now).is_some_and(|report| report.permit));
        let is_whole = |host: &Host| {
            file(host).listed.as_ref().map_or(votes >= file(host).expected_votes(), |listed| listed.iter().eq(reach))
        };
        let may_found = has_permit || hosts().all(is_whole);
        return is_first && !past.operated && may_found && votes > 0 && founders().all(passes);
    }
    let is_everyone = cluster.hosts.iter().all(|host| {
        reach.contains(&host.id) || host.disk.load().is_ok_and(|stored| stored.is_removed() || host.runs == 0)
    });
    let was_quorate = hosts().any(|host| host.daemon.as_ref().is_some_and(|daemon| daemon.was_quorate));
    Rules::held_by(cluster, holders.iter().copied()).iter().all(|rules| {
        let is_whole = rules.sides.iter().all(|side| side.votes.keys().all(|id| reach.contains(id)));
        let is_intact =
            |id: &NodeId| rules.binds(&cluster.hosts[*id]) && !past.unknowable.is_behind(cluster, &cluster.hosts[*id]);
        let intact: Vec<NodeId> = holders.iter().copied().filter(is_intact).collect();
        // Restored nodes wait for every node that their record or a file lists.
        let is_listed = |id: &NodeId| reach.contains(id) && rules.lists(*id);
        let awaits_more = past.restored
            && !(rules.listed.keys().all(is_listed)
                && hosts().all(|host| host.file.listed.iter().flatten().all(is_listed)));
        let passes = (is_everyone && !past.state_lost && !awaits_more) || rules.passes(&intact);
        passes && (!rules.wait_for_all || was_quorate || is_whole)
    })
}

fn has_leader(cluster: &Cluster) -> bool {
    cluster.hosts.iter().any(|host| host.quorate(cluster.now).is_some_and(|page| page.names_itself_leader()))
}

fn judge_quorum(cluster: &Cluster, past: &Past) -> Verdict {
    if has_leader(cluster) {
        return Ok(());
    }
    let up = || cluster.hosts.iter().filter(|host| host.is_up());
    let mut judged = Vec::new();
    for hub in up().filter(|host| !is_witness(host)) {
        let reach: Vec<NodeId> = up()
            .map(|host| host.id)
            .filter(|&id| cluster.network.is_clean(hub.id, id) && !are_strangers(cluster, hub.id, id))
            .collect();
        let is_listed = || {
            let all = Rules::held_by(cluster, reach.iter().copied());
            all.iter().all(|rules| rules.lists(hub.id))
        };
        if !judged.contains(&reach) && is_listed() {
            let linked = |a, b| cluster.network.is_clean(a, b) && !are_strangers(cluster, a, b);
            let rings = if past.full_mesh { meshes(cluster, &reach, linked) } else { vec![reach.clone()] };
            if let Some(ring) = rings.into_iter().find(|ring| deserves_quorum(cluster, past, ring)) {
                let (reach, since) = (spans(ring), Seconds(past.disturbed));
                let text = format!("node {} has reached {reach} since {since}{}", hub.id, describe_all(cluster));
                return fail("G3 no quorum", text);
            }
            judged.push(reach);
        }
    }
    Ok(())
}

/// In a settled cluster members agree on their ring, and nodes that reach each other and nobody else share one.
fn judge_rings(cluster: &Cluster, past: &Past) -> Verdict {
    let complain = |kind, id| fail(kind, format!("around node {id}{}", describe_all(cluster)));
    let up = || cluster.hosts.iter().filter(|host| host.is_up());
    let page_of = |id: NodeId| cluster.hosts[id].page.as_ref().filter(|_| cluster.hosts[id].is_up());
    for host in up().filter(|host| !is_witness(host)) {
        let Some(page) = &host.page else { continue };
        let (ring, network) = (&page.status.ring, &cluster.network);
        let agrees = |id| page_of(id).is_some_and(|other| other.status.ring.id == ring.id);
        if ring.id.representative != host.id {
            if !agrees(ring.id.representative) {
                return complain("G3 members disagree", host.id);
            }
            continue;
        }
        if !ring.ids().all(agrees) {
            return complain("G3 members disagree", host.id);
        }
        let is_quorate = |id| cluster.hosts[id].quorate(cluster.now).is_some();
        let rules = Rules::of(host, cluster.now);
        let full_nodes = || ring.members.iter().filter(|member| !member.witness).map(|member| member.id);
        let has_cut = full_nodes().any(|a| full_nodes().any(|b| a < b && network.is_severed(a, b)));
        if has_cut && is_quorate(host.id) && rules.as_ref().is_some_and(|it| it.options.full_mesh) && can_meet(cluster)
        {
            return complain("G3 no full mesh", host.id);
        }
        // A node that is added to a `two_node` pair waits for both of the pair.
        let awaits_pair = |id| {
            let old = rules.iter().filter(|rules| rules.is_changing()).map(|rules| &rules.sides[0]).next();
            old.is_some_and(|old| old.two_node && !old.votes.contains_key(&id))
        };
        if is_quorate(host.id) && !ring.ids().all(|id| is_quorate(id) || awaits_pair(id)) {
            return complain("G3 an inquorate member", host.id);
        }
        let island: Vec<NodeId> = up().map(|other| other.id).filter(|&id| !network.is_severed(host.id, id)).collect();
        let fits = |&id: &NodeId| {
            up().all(|other| match island.binary_search(&other.id) {
                Ok(_) => network.is_clean(id, other.id),
                Err(_) => network.is_severed(id, other.id),
            })
        };
        if island.len() == ring.members.len() || !island.iter().all(fits) || !can_meet(cluster) {
            continue;
        }
        // No ring can pass a forced record whose voters are gone or have lost it, so nobody joins its holders.
        let lacks_state = |&id: &NodeId| {
            cluster.hosts[id]
                .report(cluster.now)
                .is_some_and(|report| matches!(report.obstacle, Some(Obstacle::NoState(_) | Obstacle::Restored(_))))
        };
        if past.force.is_some() && (island.iter().any(lacks_state) || !Rules::surely_pass(cluster, &island)) {
            continue;
        }
        let belongs = |id: NodeId| match is_quorate(host.id) {
            true => rules.as_ref().is_some_and(|rules| rules.lists(id)),
            false => {
                // The other may have founded from a file that was edited to lack this one.
                let refuses =
                    is_quorate(id) && Rules::of(&cluster.hosts[id], cluster.now).is_some_and(|it| !it.lists(host.id));
                !past.operated && !refuses && [id, host.id].iter().all(|&id| !cluster.hosts[id].file.join_only)
            }
        };
        if island.iter().any(|&id| belongs(id) && !ring.contains(id) && !are_strangers(cluster, host.id, id)) {
            return complain("G3 a node is left out", host.id);
        }
    }
    Ok(())
}

#[derive(Default)]
pub struct Progress {
    /// For each judgement, the last disturbance and change that it has covered.
    quorum_judged: Option<(Time, Time)>,
    rings_judged: Option<(Time, Time)>,
    /// The last disturbance after which a leader was seen, on no lease from before it.
    led_after: Option<Time>,
}

impl Checker for Progress {
    fn told(&mut self, cluster: &Cluster, past: &Past, id: NodeId, event: &Event) -> Verdict {
        let Event::Ring { ring, .. } = event else { return Ok(()) };
        if cluster.now > past.disturbed + settling_time(cluster, past) && is_steady(cluster) {
            let (members, since) = (spans(ring.ids()), Seconds(past.disturbed));
            return fail("G3 does not settle", format!("node {id} installs {members}; the faults date from {since}"));
        }
        Ok(())
    }

    fn inspect(&mut self, cluster: &Cluster, past: &Past) -> Verdict {
        let (calm, state) = (cluster.now - past.disturbed, Some((past.disturbed, past.changed)));
        if calm > 2 * cluster.timeout && self.led_after != Some(past.disturbed) && has_leader(cluster) {
            self.led_after = Some(past.disturbed);
        }
        if calm < forming_time(cluster, past) || self.rings_judged == state || !is_steady(cluster) {
            return Ok(());
        }
        // A ring that has formed may give way to a better one, for as long as rings may change.
        let may_change_leader = self.led_after == Some(past.disturbed) && calm <= settling_time(cluster, past);
        if self.quorum_judged != state && !may_change_leader && can_meet(cluster) {
            self.quorum_judged = state;
            judge_quorum(cluster, past)?;
        }
        // A ring that began to form within the bound takes a moment to reach every member.
        if calm > settling_time(cluster, past) && cluster.now - past.changed > cluster.timeout / 2 {
            self.rings_judged = state;
            if let Some(host) =
                cluster.hosts.iter().find(|h| h.daemon.as_ref().is_some_and(|d| d.stopping && !d.paused))
            {
                return fail("G3 does not stop", format!("node {} still runs", host.id));
            }
            judge_rings(cluster, past)?;
        }
        Ok(())
    }
}
