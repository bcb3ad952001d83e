//! cmap: typed values by key. Clients' writes are local, and last until the daemon exits.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Bound;

use quorumd_ipc::corosync::{Entry, KeyChange, Value, is_key};
use quorumd_ipc::{Refusal, RefusalKind};

use super::keys::Keys;

/// Corosync acts on writes to some of these. This daemon would not, so it refuses them.
const READ_ONLY: [&str; 8] =
    ["config.", "internal_configuration.", "nodelist.", "quorum.", "runtime.", "system.", "totem.", "uidgid.config."];
const RELOADING: &str = "config.reload_in_progress";
/// Each key counts as its name, its value and `OVERHEAD`.
const MAX_BYTES: usize = 16 << 20;
const OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Map {
    values: BTreeMap<String, Value>,
    derived: Keys,
    bytes: usize,
    revision: u64,
}

fn size(key: &str, value: Option<&Value>) -> usize {
    value.map_or(0, |value| key.len() + value.bytes.len() + OVERHEAD)
}

impl Map {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    pub fn entries(&self, prefix: &str) -> Vec<Entry> {
        let from_prefix = self.values.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let under = from_prefix.take_while(|(key, _)| key.starts_with(prefix));
        under.map(|(key, value)| Entry { key: key.clone(), kind: value.kind, len: value.bytes.len() }).collect()
    }

    /// The daemon's own write.
    pub fn put(&mut self, key: String, new: Option<Value>) -> Option<KeyChange> {
        if self.get(&key) == new.as_ref() {
            return None;
        }
        let old = match new.clone() {
            Some(value) => self.values.insert(key.clone(), value),
            None => self.values.remove(&key),
        };
        self.bytes = self.bytes + size(&key, new.as_ref()) - size(&key, old.as_ref());
        self.revision += 1;
        Some(KeyChange { revision: self.revision, key, old, new })
    }

    /// A client's write: `edit` gets the old value, and gives the new.
    pub fn write(
        &mut self,
        key: String,
        edit: impl FnOnce(Option<&Value>) -> Result<Option<Value>, Refusal>,
    ) -> Result<Option<KeyChange>, Refusal> {
        if READ_ONLY.iter().any(|prefix| key.starts_with(prefix)) {
            return Err(RefusalKind::Denied.because("that key is the daemon's; edit the config, and reload"));
        }
        let new = edit(self.get(&key))?;
        if new.as_ref().is_some_and(|value| !is_key(&key) || !value.is_well_formed()) {
            return Err(RefusalKind::Invalid.because("that is no cmap key, or the value does not fit its type"));
        }
        let growth = size(&key, new.as_ref()).saturating_sub(size(&key, self.get(&key)));
        if growth > 0 && self.bytes + growth > MAX_BYTES {
            return Err(RefusalKind::TooLarge.because(format!("cmap holds {} MiB at most", MAX_BYTES >> 20)));
        }
        Ok(self.put(key, new))
    }

    /// Applies how the daemon's keys differ from the last ones, so that what clients wrote stays.
    pub fn derive(&mut self, keys: Keys, reloaded: bool) -> Vec<KeyChange> {
        let before = mem::replace(&mut self.derived, keys);
        let gone = before.keys().filter(|key| !self.derived.contains_key(*key)).map(|key| (key.clone(), None));
        let changed = self.derived.iter().filter(|(key, value)| before.get(*key) != Some(value));
        let edits = gone.chain(changed.map(|(key, value)| (key.clone(), Some(value.clone()))));
        let flag = |on: u8| reloaded.then(|| (RELOADING.to_owned(), Some(on.into())));
        let edits: Vec<_> = flag(1).into_iter().chain(edits).chain(flag(0)).collect();
        edits.into_iter().filter_map(|(key, value)| self.put(key, value)).collect()
    }
}

/// Adds to an integer of any size, and wraps around.
pub fn step(value: &Value, by: i8) -> Result<Value, Refusal> {
    if !value.kind.is_integer() {
        return Err(RefusalKind::Invalid.because("that key holds no integer"));
    }
    let (len, mut wide) = (value.bytes.len(), [0; 8]);
    let low = if cfg!(target_endian = "little") { 0..len } else { wide.len() - len..wide.len() };
    wide[low.clone()].copy_from_slice(&value.bytes);
    let sum = u64::from_ne_bytes(wide).wrapping_add_signed(by.into());
    Ok(Value { kind: value.kind, bytes: sum.to_ne_bytes()[low].into() })
}

#[cfg(test)]
mod tests {
    use quorumd_ipc::corosync::{Kind, MAX_VALUE};

    use super::*;

    fn set(map: &mut Map, key: &str, value: Value) -> Result<(), RefusalKind> {
        map.write(key.into(), |_| Ok(Some(value))).map(drop).map_err(|refusal| refusal.kind)
    }

    #[test]
    fn steps_carry_and_wrap() {
        assert_eq!(step(&255u16.into(), 1), Ok(256u16.into()));
        assert_eq!(step(&255u8.into(), 1), Ok(0u8.into()));
        assert_eq!(step(&0i32.into(), -1), Ok((-1i32).into()));
        assert!(step(&1f32.into(), 1).is_err());
    }

    #[test]
    fn a_clients_write_lasts_until_the_file_changes_that_key() {
        let keys = |debug, token: u32| {
            Keys::from([("logging.debug".into(), Value::text(debug)), ("totem.token".into(), token.into())])
        };
        let mut map = Map::default();
        map.derive(keys("off", 1), false);
        set(&mut map, "logging.debug", Value::text("on")).unwrap();
        let changed: Vec<_> = map.derive(keys("off", 2), true).into_iter().map(|change| change.key).collect();
        assert_eq!(changed, [RELOADING, "totem.token", RELOADING]);
        assert_eq!(map.get("logging.debug"), Some(&Value::text("on")));
        map.derive(keys("trace", 2), false);
        assert_eq!(map.get("logging.debug"), Some(&Value::text("trace")));
    }

    #[test]
    fn bad_writes_are_refused_and_a_full_map_can_be_emptied() {
        let mut map = Map::default();
        assert_eq!(set(&mut map, "totem.token", 1u32.into()), Err(RefusalKind::Denied));
        assert_eq!(set(&mut map, "short", Value { kind: Kind::U64, bytes: vec![0; 9] }), Err(RefusalKind::Invalid));
        let large = Value { kind: Kind::Binary, bytes: vec![0; MAX_VALUE] };
        let refusal = (0..1100).find_map(|index| set(&mut map, &format!("key{index}"), large.clone()).err());
        assert_eq!(refusal, Some(RefusalKind::TooLarge));
        map.write("key0".into(), |_| Ok(None)).unwrap();
        assert_eq!(set(&mut map, "key0", large), Ok(()));
    }
}
