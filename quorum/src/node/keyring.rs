//! Which keys seal and open packets just now, given the file's key and the record's rotation.

use totem::{Key, KeyId, Totem};

use crate::electorate::Electorate;
use crate::replica::Replica;

pub struct Keyring {
    file: Key,
    /// Under a corosync.conf, whose tools may bring back a key that the cluster has used before.
    governed: bool,
    /// The key that peers were seen to use when the keys were last installed.
    seen: Option<KeyId>,
}

impl Keyring {
    pub fn new(file: Key, governed: bool) -> Self {
        Self { file, governed, seen: None }
    }

    pub fn allows_reuse(&self) -> bool {
        self.governed
    }

    /// Takes a key as a restart would. False if the record overrides it.
    pub fn replace_file(&mut self, key: Key, replica: &Replica, totem: &mut Totem<Electorate>) -> bool {
        let id = key.id();
        self.file = key;
        self.install(replica, totem);
        self.sealing(replica).id() == id
    }

    /// The key to seal with, and another to accept.
    fn in_force<'a>(&'a self, replica: &'a Replica) -> (&'a Key, Option<&'a Key>) {
        replica.record().map_or((&self.file, None), |record| record.keys.in_force(&self.file, self.seen))
    }

    pub fn sealing<'a>(&'a self, replica: &'a Replica) -> &'a Key {
        self.in_force(replica).0
    }

    pub fn install(&mut self, replica: &Replica, totem: &mut Totem<Electorate>) {
        self.seen = totem.other_key_in_use();
        let (sealing, also) = self.in_force(replica);
        totem.set_keys(sealing, also.as_slice());
        // Else a rotation back to the first key would have this host seal with it before the others accept it.
        if self.governed && also.is_none() {
            self.file = sealing.clone();
        }
    }

    /// Installs the keys again if peers have moved to another.
    pub fn follow_peers(&mut self, replica: &Replica, totem: &mut Totem<Electorate>) {
        if self.seen != totem.other_key_in_use() {
            self.install(replica, totem);
        }
    }
}
