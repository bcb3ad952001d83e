//! Keeps the cluster's host names resolved, on threads that may wait for a name server.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use arc_swap::ArcSwap;
use quorum::Host;
use quorumd_config::diagnostic::some_of;
use totem::BootTime;
use tracing::{info, warn};

use crate::os::{clock, threads};

/// So that a few names whose server hangs do not delay the rest.
const MAX_LOOKUPS: usize = 16;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const REFRESH: Duration = Duration::from_secs(5);
/// A large cluster refreshes more slowly, to spare its name server.
const REFRESH_PER_NAME: Duration = Duration::from_millis(500);
const SLOWEST_REFRESH: Duration = Duration::from_secs(60);

/// The protocol thread's handle. Results reach it as `Command::Resolved`; an empty list means that the name gives
/// only a loopback address, which is of no use in this cluster.
pub struct Resolver {
    hosts: Arc<ArcSwap<Vec<Host>>>,
    news: SyncSender<News>,
}

enum News {
    Hosts,
    Looked(String, io::Result<Vec<IpAddr>>),
}

impl Resolver {
    /// Each name and its addresses go to `deliver`, until that returns false.
    pub fn spawn(deliver: impl Fn(String, Vec<IpAddr>) -> bool + Send + 'static) -> io::Result<Self> {
        let hosts = Arc::<ArcSwap<Vec<Host>>>::default();
        let (news, receiver) = mpsc::sync_channel(MAX_LOOKUPS + 1);
        let resolver = Self { hosts: hosts.clone(), news: news.clone() };
        threads::spawn("dns", move || run(&hosts, &news, &receiver, deliver))?;
        Ok(resolver)
    }

    /// Takes the host of every address in the cluster, with repeats, and looks all names up afresh.
    pub fn resolve(&self, hosts: Vec<Host>) {
        self.hosts.store(Arc::new(hosts));
        // If the queue is full, the thread is about to wake anyway.
        let _ = self.news.try_send(News::Hosts);
    }
}

fn run(
    hosts: &ArcSwap<Vec<Host>>,
    sender: &SyncSender<News>,
    news: &Receiver<News>,
    deliver: impl Fn(String, Vec<IpAddr>) -> bool,
) {
    let mut table = Table::default();
    loop {
        let latest = hosts.load_full();
        if !Arc::ptr_eq(&latest, &table.hosts) {
            table.set_hosts(latest);
        }
        for (name, addresses) in table.changes() {
            if !deliver(name, addresses) {
                return;
            }
        }
        while let Some(name) = table.start_due(clock::now()) {
            let (sender, asked) = (sender.clone(), name.clone());
            let started = threads::spawn("lookup", move || {
                let found = (asked.as_str(), 0).to_socket_addrs().map(|all| all.map(|one| one.ip()).collect());
                let _ = sender.send(News::Looked(asked, found));
            });
            if let Err(cause) = started {
                table.finish(clock::now(), &name, Err(cause));
            }
        }
        if let Ok(News::Looked(name, found)) = news.recv_timeout(table.next_due() - clock::now()) {
            table.finish(clock::now(), &name, found);
        }
    }
}

#[derive(Default)]
struct Table {
    hosts: Arc<Vec<Host>>,
    names: BTreeMap<String, Name>,
    running: BTreeSet<String>,
    /// Whether `changes` may have something to say.
    dirty: bool,
}

#[derive(Default)]
struct Name {
    /// The last answer. It outlasts a failure: the cluster must not depend on its name server.
    found: Vec<IpAddr>,
    told: Option<Vec<IpAddr>>,
    repeat: bool,
    due: BootTime,
    failures: u32,
}

impl Table {
    fn set_hosts(&mut self, hosts: Arc<Vec<Host>>) {
        let mut old = std::mem::take(&mut self.names);
        for host in hosts.iter() {
            if let Host::Name(name) = host {
                let entry = self.names.entry(name.clone()).or_insert_with(|| old.remove(name).unwrap_or_default());
                // The node may have only now begun to care for a name that it was told of before.
                (entry.due, entry.repeat) = (BootTime(0), true);
            }
        }
        (self.hosts, self.dirty) = (hosts, true);
    }

    fn startable(&self) -> Option<(&String, &Name)> {
        let idle = self.names.iter().filter(|(name, _)| !self.running.contains(*name));
        idle.min_by_key(|(_, entry)| entry.due).filter(|_| self.running.len() < MAX_LOOKUPS)
    }

    fn next_due(&self) -> BootTime {
        self.startable().map_or(BootTime::NEVER, |(_, entry)| entry.due)
    }

    fn start_due(&mut self, now: BootTime) -> Option<String> {
        let name = self.startable().filter(|(_, entry)| entry.due <= now)?.0.clone();
        self.running.insert(name.clone());
        Some(name)
    }

    fn finish(&mut self, now: BootTime, name: &str, found: io::Result<Vec<IpAddr>>) {
        self.running.remove(name);
        let refresh = (REFRESH_PER_NAME * self.names.len() as u32).clamp(REFRESH, SLOWEST_REFRESH);
        let Some(entry) = self.names.get_mut(name) else { return };
        match found {
            Ok(mut found) => {
                // Name servers rotate their answers, which is no change.
                found.sort();
                found.dedup();
                self.dirty |= found != entry.found;
                (entry.found, entry.failures, entry.due) = (found, 0, now + refresh);
            }
            Err(cause) => {
                if entry.failures == 0 {
                    warn!("cannot resolve {name}: {cause}; still trying");
                }
                entry.due = now + (FIRST_RETRY * 2u32.saturating_pow(entry.failures)).min(refresh / 2);
                entry.failures = entry.failures.saturating_add(1);
            }
        }
    }

    /// Many hosts map their own name to 127.0.1.1, so one such answer proves nothing.
    fn is_on_loopback(&self) -> bool {
        let mut loopback_hosts = 0;
        for host in self.hosts.iter() {
            let (addresses, deliberate) = match host {
                Host::Ip(ip) => (std::slice::from_ref(ip), true),
                Host::Name(name) => (&self.names[name].found[..], name.eq_ignore_ascii_case("localhost")),
            };
            if !addresses.iter().all(IpAddr::is_loopback) {
                return false;
            }
            if !addresses.is_empty() {
                loopback_hosts += if deliberate { 2 } else { 1 };
            }
        }
        loopback_hosts >= 2
    }

    /// The usable addresses of each name for which they changed.
    fn changes(&mut self) -> Vec<(String, Vec<IpAddr>)> {
        if !std::mem::take(&mut self.dirty) {
            return Vec::new();
        }
        let on_loopback = self.is_on_loopback();
        // First answers that are on their way may yet show that the cluster is on loopback.
        let undecided = self.names.values().any(|entry| entry.found.is_empty() && entry.failures == 0);
        let mut changes = Vec::new();
        for (name, entry) in self.names.iter_mut().filter(|(_, entry)| !entry.found.is_empty()) {
            let usable: Vec<_> = entry.found.iter().copied().filter(|ip| on_loopback || !ip.is_loopback()).collect();
            if usable.is_empty() && undecided {
                self.dirty = true;
            } else if std::mem::take(&mut entry.repeat) || entry.told.as_ref() != Some(&usable) {
                match usable.as_slice() {
                    _ if entry.told.as_ref() == Some(&usable) => {}
                    [] => warn!(
                        "ignoring that {name} resolves to the loopback address {}, which no other host can reach; \
                         correct /etc/hosts, or put an IP address in the config",
                        entry.found[0]
                    ),
                    all => info!("{name} resolves to {}", some_of(all)),
                }
                entry.told = Some(usable.clone());
                changes.push((name.clone(), usable));
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(hosts: &[&str]) -> Table {
        let host = |text: &&str| text.parse().map_or_else(|_| Host::Name(text.to_string()), Host::Ip);
        let mut table = Table::default();
        table.set_hosts(Arc::new(hosts.iter().map(host).collect()));
        table
    }

    /// Gives a look-up's result, where no address is a failure, and describes what the node is told.
    fn answer(table: &mut Table, name: &str, ips: &[&str]) -> String {
        let found = ips.iter().map(|ip| ip.parse().unwrap()).collect();
        table.finish(BootTime(0), name, if ips.is_empty() { Err(io::Error::other("unknown")) } else { Ok(found) });
        table.changes().iter().map(|(name, ips)| format!("{name}={ips:?}")).collect()
    }

    #[test]
    fn only_real_changes_are_told_and_a_failure_keeps_the_last_answer() {
        let mut table = table(&["a"]);
        assert_eq!(answer(&mut table, "a", &[]), "");
        assert_eq!(answer(&mut table, "a", &["192.0.2.2", "192.0.2.1"]), "a=[192.0.2.1, 192.0.2.2]");
        assert_eq!(answer(&mut table, "a", &["192.0.2.1", "192.0.2.2"]), "");
        assert_eq!(answer(&mut table, "a", &[]), "");
        assert_eq!(answer(&mut table, "a", &["192.0.2.3"]), "a=[192.0.2.3]");
    }

    #[test]
    fn a_long_outage_keeps_the_retries_coming() {
        let mut table = table(&["a"]);
        (0..100).for_each(|_| _ = answer(&mut table, "a", &[]));
        assert_eq!(table.next_due(), BootTime(0) + REFRESH / 2);
    }

    #[test]
    fn loopback_is_ignored_unless_the_cluster_is_there() {
        assert_eq!(answer(&mut table(&["a", "192.0.2.2"]), "a", &["127.0.1.1"]), "a=[]");
        assert_eq!(answer(&mut table(&["a"]), "a", &["127.0.1.1", "192.0.2.1"]), "a=[192.0.2.1]");
        assert_eq!(answer(&mut table(&["a", "127.0.0.2"]), "a", &["127.0.1.1"]), "a=[127.0.1.1]");
        assert_eq!(answer(&mut table(&["localhost"]), "localhost", &["127.0.0.1"]), "localhost=[127.0.0.1]");
    }

    #[test]
    fn a_loopback_answer_waits_for_the_first_answers_of_the_others() {
        for (other, told) in [(&["127.0.1.2"][..], "a=[127.0.1.1]b=[127.0.1.2]"), (&[], "a=[]")] {
            let mut table = table(&["a", "b"]);
            assert_eq!(answer(&mut table, "a", &["127.0.1.1"]), "");
            assert_eq!(answer(&mut table, "b", other), told);
        }
    }
}
