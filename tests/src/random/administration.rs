//! What happens to hosts in ordinary administration: they are rebuilt, backed up, restored, cloned and paused.

use std::rc::Rc;
use std::time::Duration;

use quorum::{AttrWrite, Condition, Request};
use totem::NodeId;

use super::{Dice, Director};
use crate::check::{Rules, Verdict, fail};
use crate::setup::File;
use crate::spans;
use crate::world::{Action, Disk, DiskHealth, Host};

impl Director<'_> {
    /// Some file that was on some host once, which this host can start with.
    fn any_file_for(&mut self, id: NodeId) -> File {
        let own = self.world.cluster.hosts[id].file.clone();
        let files = self.old_files.iter().chain([&self.founding, &own]).filter(|file| file.covers(id));
        let file = self.rng.choice(files.collect::<Vec<_>>()).unwrap_or(&own);
        File { key: own.key.clone(), ..(**file).clone() }
    }

    /// The host loses its state: by `reset`, or by a new installation.
    pub(super) fn rebuild(&mut self, id: NodeId) -> Verdict {
        // With every copy gone, little is left to judge.
        let is_last = !self.world.cluster.hosts.iter().any(|host| host.id != id && host.disk.is_founded());
        if is_last && self.rng.percent(90) {
            return Ok(());
        }
        self.crash(id)?;
        if self.rng.percent(20) {
            self.world.apply(Action::Reset(id))?;
        } else {
            self.world.apply(Action::Wipe(id))?;
            let file = self.any_file_for(id);
            self.world.edit(id, Rc::new(file))?;
        }
        if self.rng.bool() { self.start(id) } else { Ok(()) }
    }

    pub(super) fn back_up(&mut self, id: NodeId) {
        self.world.cluster.has_backups = true;
        self.backups.push((id, self.world.cluster.hosts[id].disk.snapshot()));
    }

    /// From a backup of the files, or from a snapshot of the disk.
    pub(super) fn restore(&mut self, id: NodeId) -> Verdict {
        let own = self.backups.iter().filter(|(of, _)| *of == id).map(|(_, backup)| backup);
        let Some(backup) = self.rng.choice(own.collect::<Vec<_>>()) else {
            self.back_up(id);
            return Ok(());
        };
        let backup = if self.rng.bool() { backup.snapshot() } else { backup.copy(&mut self.rng) };
        self.crash(id)?;
        self.world.apply(Action::Restore(id, Rc::new(backup)))?;
        if self.rng.percent(70) { self.start(id) } else { Ok(()) }
    }

    /// The state goes to a new disk, with nothing lost.
    pub(super) fn move_state(&mut self, ids: &[NodeId]) -> Verdict {
        for &id in ids {
            self.crash(id)?;
            let copy = self.world.cluster.hosts[id].disk.copy(&mut self.rng);
            self.world.apply(Action::Restore(id, Rc::new(copy)))?;
        }
        ids.iter().try_for_each(|&id| self.start(id))
    }

    /// A second host runs under this one's id: a blank one, a clone, or the old one after a replacement.
    pub(super) fn use_id_twice(&mut self, id: NodeId) -> Verdict {
        let Some(twin) = self.twin.filter(|_| self.world.cluster.hosts[id].runs > 0) else { return Ok(()) };
        self.retire_twin()?;
        let file = File { alias: Some(id), ..self.any_file_for(id) };
        self.world.edit(twin, Rc::new(file))?;
        let disk = match self.rng.u8(..4) {
            0 => Disk::default(),
            1 => self.world.cluster.hosts[id].disk.copy(&mut self.rng),
            _ => {
                self.crash(id)?;
                let old = self.world.cluster.hosts[id].disk.snapshot();
                self.world.apply(Action::Wipe(id))?;
                self.start(id)?;
                self.pass_timeouts(0, 3)?;
                old
            }
        };
        self.world.apply(Action::Restore(twin, Rc::new(disk)))?;
        if self.rng.percent(70) {
            self.split_between(id, twin)?;
        }
        self.world.apply(Action::Start(twin))
    }

    pub(super) fn retire_twin(&mut self) -> Verdict {
        let Some(twin) = self.twin.filter(|&twin| self.world.cluster.hosts[twin].is_twin()) else { return Ok(()) };
        self.world.apply(Action::PowerOff(twin))?;
        self.world.apply(Action::Wipe(twin))?;
        self.world.edit(twin, self.founding.clone())
    }

    /// A virtual machine is paused, and its clock with it.
    pub(super) fn stop_clock(&mut self, id: NodeId) -> Verdict {
        self.world.apply(Action::StopClock(id))?;
        if self.rng.percent(15) {
            return Ok(());
        }
        let began = self.world.now();
        self.pass_timeouts(0, 4)?;
        self.world.apply(Action::Resume(id))?;
        if self.rng.percent(60) {
            return self.check_stale_lease_ends(id);
        }
        self.world.tell_clock_stopped(id, Duration::from_nanos(self.world.now() - began))?;
        let (now, host) = (self.world.now(), &self.world.cluster.hosts[id]);
        let needs_promises = Rules::of(host, now).is_some_and(|rules| !rules.passes(&[id]));
        match host.quorate(now).filter(|_| needs_promises && host.daemon.is_some() && !host.is_paused()) {
            Some(_) => fail("G1 stale lease", format!("node {id} knows that its clock has stood still")),
            None => Ok(()),
        }
    }

    /// A quorate ring calls its absent nodes ten times a timeout, and the first call must end the old lease.
    fn check_stale_lease_ends(&mut self, id: NodeId) -> Verdict {
        let (now, cluster) = (self.world.now(), &self.world.cluster);
        let Some(old) = cluster.hosts[id].quorate(now).map(|page| page.status.clone()) else { return Ok(()) };
        let calls = |host: &Host| {
            let is_later = |ring: &totem::Ring| ring.id.representative == host.id && ring.id.seq > old.ring.id.seq;
            let ring =
                host.quorate(now).map(|page| &page.status.ring).filter(|ring| is_later(ring) && !ring.contains(id));
            let is_known = ring.is_some_and(|ring| ring.member(host.id) == old.ring.member(host.id));
            host.is_up() && is_known && cluster.network.is_clean(host.id, id)
        };
        let is_plain = !self.world.checks.past.operated && self.world.checks.past.deceived.is_none();
        let needs_promises = Rules::of(&cluster.hosts[id], now).is_some_and(|rules| !rules.passes(&[id]));
        if !is_plain || !needs_promises || cluster.hosts.iter().any(Host::is_twin) || !cluster.hosts.iter().any(calls) {
            return Ok(());
        }
        self.world.run_for(self.timeout / 4)?;
        let is_stale = |page: &&crate::world::Page| page.status.ring.id == old.ring.id;
        match self.world.cluster.hosts[id].quorate(self.world.now()).filter(is_stale) {
            Some(_) if !self.world.is_trapped() => fail("G1 stale lease", format!("node {id} has heard a later ring")),
            _ => Ok(()),
        }
    }

    /// If `ok-to-stop` says yes in a calm ring, the rest must keep quorum and take writes.
    pub(super) fn stop_if_ok(&mut self, asked: NodeId) -> Verdict {
        self.pass_timeouts(1, 2)?;
        let (now, cluster, past) = (self.world.now(), &self.world.cluster, &self.world.checks.past);
        let host = &cluster.hosts[asked];
        let Some((status, daemon)) = host.status(now).zip(host.daemon.as_ref()) else { return Ok(()) };
        let (stopped, staying): (Vec<_>, Vec<_>) = status.ring.ids().partition(|_| self.rng.percent(35));
        if stopped.is_empty() || !daemon.node.outlasts(host.clock.read(now), &stopped) {
            return Ok(());
        }
        let is_well = |id: NodeId| {
            let host = &cluster.hosts[id];
            // A disk that nobody has written to since it broke cannot be known to be sick.
            let is_known = |report: quorum::Report| {
                report.leaving.is_none()
                    && (host.disk.health == DiskHealth::Fine || host.disk.is_failing_for(now, cluster.timeout))
            };
            host.is_up()
                && host.report(now).is_some_and(is_known)
                && cluster.hosts.iter().all(|other| !other.is_up() || cluster.network.is_clean(id, other.id))
        };
        let is_calm = now > past.disturbed.max(past.changed) + cluster.timeout && status.quorum > 1;
        let is_judged = is_calm
            && past.deceived.is_none()
            && past.force.is_none()
            && !cluster.hosts.iter().any(|host| host.is_twin() || past.edits.of(host).next().is_some())
            && status.ring.ids().all(is_well);
        let writer = staying.iter().copied().find(|&id| status.ring.member(id).is_some_and(|it| !it.witness));
        self.world.apply_to(stopped.iter().copied(), Action::Stop)?;
        let Some(writer) = writer.filter(|_| is_judged) else { return Ok(()) };

        self.world.run_for(3 * self.world.cluster.timeout + self.world.cluster.grace)?;
        let write = AttrWrite { key: format!("stop{now}"), value: Some("done".into()), only_if: Condition::Always };
        let Some(request) = self.world.ask(writer, Request::Write(write))? else { return Ok(()) };
        self.world.run_for(2 * self.world.cluster.timeout)?;
        match self.world.answers.remove(&request) {
            Some(Ok(_)) => Ok(()),
            _ if self.world.is_trapped() => Ok(()),
            answer => {
                fail("G2 ok-to-stop", format!("{} stopped on its word; then a write gave {answer:?}", spans(stopped)))
            }
        }
    }
}
