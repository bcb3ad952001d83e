//! Local clients: readers and writers of attributes, and holders.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use quorum::{Attr, AttrWrite, Condition, Reply, Request, RequestId};
use totem::NodeId;

use super::{Dice, Director};
use crate::check::Verdict;
use crate::world::Host;

/// Keys are changed after this many requests, which keeps each history short enough to judge.
const REQUESTS_PER_KEYS: u32 = 40;

pub struct Clients {
    /// The chance of each kind of work, whenever clients have a turn.
    attributes: u32,
    holders: u32,
    requests: u32,
    /// The key of each request under way, and the value that it writes.
    under_way: BTreeMap<RequestId, (String, Option<Bytes>)>,
    /// What each key was last seen to hold.
    seen: BTreeMap<String, Attr>,
}

impl Clients {
    pub fn draw(rng: &mut Rng) -> Self {
        let (attributes, holders) = (rng.weighted(&[(4, 0), (4, 15), (2, 60)]), rng.weighted(&[(2, 0), (1, 40)]));
        Self { attributes, holders, requests: 0, under_way: BTreeMap::new(), seen: BTreeMap::new() }
    }

    pub fn change_keys(&mut self) {
        self.requests = (self.requests + 1).next_multiple_of(REQUESTS_PER_KEYS);
    }
}

impl Director<'_> {
    pub(super) fn serve_clients(&mut self) -> Verdict {
        self.collect_answers();
        self.use_groups()?;
        if self.rng.percent(self.clients.holders) {
            let (id, of_leadership) = (self.pick(|_| true).expect("there are hosts"), self.rng.bool());
            let takes = self.rng.weighted(&[(1, 0), (1, self.timeout / 4), (2, self.timeout * 10)]);
            if self.world.cluster.hosts[id].holders.iter().filter(|holder| holder.ends > self.world.now()).count() < 2 {
                let limit =
                    self.rng.weighted(&[(2, 0), (1, self.timeout / 2), (1, self.timeout * 3), (1, self.timeout * 20)]);
                self.world.hold(id, of_leadership, Duration::from_nanos(takes), Duration::from_nanos(limit))?;
            }
        }
        if self.rng.percent(self.clients.attributes) {
            for _ in 0..self.rng.u32(1..4) {
                self.pick(|host| host.daemon.is_some()).map_or(Ok(()), |id| self.use_attribute(id))?;
                self.world
                    .run_for(self.rng.u64(..=self.world.cluster.sync + self.world.cluster.network.round_trip()))?;
            }
        }
        Ok(())
    }

    /// A last read of everything, on any node that can serve it.
    pub(super) fn read_back(&mut self) -> Verdict {
        let now = self.world.now();
        let reader = self.pick(|host: &Host| host.is_up() && host.quorate(now).is_some());
        reader.map_or(Ok(()), |id| self.world.ask(id, Request::List { stale: false }).map(drop))
    }

    fn collect_answers(&mut self) {
        for (number, answer) in std::mem::take(&mut self.world.answers) {
            match (self.clients.under_way.remove(&number), answer) {
                (Some((key, _)), Ok(Reply::Attr(Some(attr)))) => self.clients.seen.extend([(key, attr)]),
                (Some((key, Some(value))), Ok(Reply::Written { revision })) => {
                    self.clients.seen.insert(key, Attr { value, revision });
                }
                _ => {}
            }
        }
    }

    pub(super) fn use_attribute(&mut self, id: NodeId) -> Verdict {
        let (clients, rng) = (&mut self.clients, &mut self.rng);
        let key = format!("{}{}", ["a", "a", "b"][rng.usize(..3)], clients.requests / REQUESTS_PER_KEYS);
        clients.requests += 1;
        let mut value = None;
        let request = match rng.u8(..20) {
            0..7 => Request::Get { key: key.clone(), stale: false },
            7 => Request::List { stale: rng.percent(70) },
            kind => {
                // Some values take many packets.
                let size = rng.weighted(&[(94, 0), (5, 3_000), (1, 20_000)]);
                value = (kind != 8).then(|| format!("{:size$}", format!("v{}", clients.requests)).into());
                let only_if = match (kind, clients.seen.get(&key)) {
                    (9, _) => Condition::Absent,
                    (10 | 11, Some(seen)) => Condition::Value(seen.value.clone()),
                    (12 | 13, Some(seen)) => Condition::Revision(seen.revision),
                    _ => Condition::Always,
                };
                Request::Write(AttrWrite { key: key.clone(), value: value.clone(), only_if })
            }
        };
        self.clients.under_way.extend(self.world.ask(id, request)?.map(|number| (number, (key, value))));
        Ok(())
    }
}
