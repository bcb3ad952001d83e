//! Corosync's stats map, as far as it has a true equivalent here: the links, and the library's open handles.

use std::rc::{Rc, Weak};

use quorumd_ipc::corosync::{KeyChange, Service, Value};

use super::facts::Facts;
use super::keys::Keys;
use super::map::Map;

/// The kernel's own limit is 15.
const MAX_PROCESS_NAME: usize = 64;
const ACTIVE: &str = "stats.ipcs.global.active";

#[derive(Default)]
pub struct Stats {
    pub map: Map,
    /// What the links' keys were made from.
    basis: Weak<Facts>,
    last_client: u64,
    active: u64,
}

impl Stats {
    pub fn update_links(&mut self, facts: &Rc<Facts>) -> Vec<KeyChange> {
        if std::mem::replace(&mut self.basis, Rc::downgrade(facts)).ptr_eq(&self.basis) {
            return Vec::new();
        }
        let mut keys = Keys::new();
        for node in facts.shown() {
            for (position, link) in facts.links(node).into_iter().enumerate() {
                let prefix = format!("stats.knet.node{}.link{}", node.id, link.number);
                let mut set = |key, value| keys.insert(format!("{prefix}.{key}"), value);
                set("enabled", 1u8.into());
                set("connected", u8::from(link.up).into());
                set("mtu", link.packet_size.into());
                if let Some(round_trip) = node.links.get(position).and_then(|path| path.round_trip) {
                    set("latency_ave", (round_trip.as_micros() as u32).into());
                }
            }
        }
        self.map.derive(keys, false)
    }

    /// Also gives the key by which to remove it.
    pub fn add_client(&mut self, service: Service, pid: u32, name: &str) -> (String, Vec<KeyChange>) {
        (self.last_client, self.active) = (self.last_client + 1, self.active + 1);
        let key = format!("stats.ipcs.service{}.{pid}.{:#x}.procname", service as u8, self.last_client);
        let name = Value::text(&name[..name.floor_char_boundary(MAX_PROCESS_NAME)]);
        (key.clone(), self.put_client(key, Some(name)))
    }

    pub fn remove_client(&mut self, key: String) -> Vec<KeyChange> {
        self.active -= 1;
        self.put_client(key, None)
    }

    fn put_client(&mut self, key: String, name: Option<Value>) -> Vec<KeyChange> {
        [self.map.put(key, name), self.map.put(ACTIVE.into(), Some(self.active.into()))].into_iter().flatten().collect()
    }
}
