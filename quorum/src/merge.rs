//! A host's file against its base and the record, key by key, so that a stale file undoes nothing.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};
use totem::{NodeId, codec};

use crate::{NodeSpec, Options, Settings};

trait Value: Clone + PartialEq + Encode<()> {}

impl<T: Clone + PartialEq + Encode<()>> Value for T {}

/// Names a key with its new value, alike on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct EditId(#[n(0)] u32);

impl EditId {
    fn new(key: &str, node: Option<NodeId>, value: &impl Value) -> Self {
        Self(crc32fast::hash(&codec::encode(&(key, node, value))))
    }
}

/// Decides one key from its values in the base, the file and the record.
trait Choose {
    fn choose<T: Value>(&mut self, key: &str, node: Option<NodeId>, values: [&T; 3]) -> T;
}

fn combine(chooser: &mut impl Choose, all: [&Settings; 3]) -> Settings {
    macro_rules! fields {
        ($kind:ident, $three:expr, $node:expr, $($field:ident),*) => {
            $kind { $($field: chooser.choose(stringify!($field), $node, $three.map(|it| &it.$field))),* }
        };
    }
    let options = fields!(
        Options,
        all.map(|it| &it.options),
        None,
        token_timeout,
        stop_grace,
        expected_votes,
        tie_breaker,
        last_man_standing,
        wait_for_all,
        two_node,
        allow_downscale,
        full_mesh
    );
    let listed = chooser.choose("the node list", None, all.map(|it| &it.listed));
    let ids: BTreeSet<NodeId> = all.iter().flat_map(|it| it.nodes.keys().copied()).collect();
    let node = |id: NodeId| match all.map(|it| it.nodes.get(&id)) {
        [Some(base), Some(file), Some(record)] => {
            Some((id, fields!(NodeSpec, [base, file, record], Some(id), name, addresses, votes, witness, priority)))
        }
        specs => Some((id, chooser.choose("the entry", Some(id), specs.each_ref())?.clone())),
    };
    Settings { options, listed, nodes: ids.into_iter().filter_map(node).collect() }
}

/// The record with the file's own changes applied, or the keys that both have changed.
pub fn apply(base: &Settings, file: &Settings, record: &Settings) -> Result<Settings, Vec<String>> {
    struct Apply(Vec<String>);
    impl Choose for Apply {
        fn choose<T: Value>(&mut self, key: &str, node: Option<NodeId>, [base, file, record]: [&T; 3]) -> T {
            if file != base && record != base && file != record {
                self.0.push(node.map_or_else(|| key.to_owned(), |id| format!("{key} of node {id}")));
            }
            if file == base { record.clone() } else { file.clone() }
        }
    }
    let mut conflicts = Apply(Vec::new());
    let merged = combine(&mut conflicts, [base, file, record]);
    if conflicts.0.is_empty() { Ok(merged) } else { Err(conflicts.0) }
}

/// The base, moved up to the record wherever the file agrees with it.
pub fn follow(base: &Settings, file: &Settings, record: &Settings) -> Settings {
    struct Follow;
    impl Choose for Follow {
        fn choose<T: Value>(&mut self, _: &str, _: Option<NodeId>, [base, file, record]: [&T; 3]) -> T {
            if file == record { file.clone() } else { base.clone() }
        }
    }
    combine(&mut Follow, [base, file, record])
}

/// The keys in which the file differs from both its base and the record, sorted.
pub fn edits(base: &Settings, file: &Settings, record: &Settings) -> Vec<EditId> {
    struct Collect(Vec<EditId>);
    impl Choose for Collect {
        fn choose<T: Value>(&mut self, key: &str, node: Option<NodeId>, [base, file, record]: [&T; 3]) -> T {
            self.0.extend((file != base && file != record).then(|| EditId::new(key, node, file)));
            record.clone()
        }
    }
    // Hosts with different bases must name one edit alike, and only a node's presence can add or remove it.
    let mut base = base.clone();
    for (id, spec) in &file.nodes {
        match (base.nodes.contains_key(id), record.nodes.get(id)) {
            (false, Some(recorded)) => base.nodes.insert(*id, recorded.clone()),
            (true, None) => base.nodes.insert(*id, spec.clone()),
            (false, None) | (true, Some(_)) => None,
        };
    }
    // A file without a list says nothing of the other nodes.
    base.nodes.retain(|id, _| file.listed || file.nodes.contains_key(id));
    let mut found = Collect(Vec::new());
    combine(&mut found, [&base, file, record]);
    found.0.sort_unstable();
    found.0
}

/// The record with these edits of the file.
pub fn apply_edits(file: &Settings, record: &Settings, edits: &[EditId]) -> Settings {
    struct Pick<'a>(&'a [EditId]);
    impl Choose for Pick<'_> {
        fn choose<T: Value>(&mut self, key: &str, node: Option<NodeId>, [_, file, record]: [&T; 3]) -> T {
            if file != record && self.0.contains(&EditId::new(key, node, file)) { file } else { record }.clone()
        }
    }
    combine(&mut Pick(edits), [record, file, record])
}
