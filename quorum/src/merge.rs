//! A host's file against its base and the record, key by key, so that a stale file undoes nothing.

use std::collections::BTreeSet;

use totem::NodeId;

use crate::{NodeSpec, Options, Settings};

/// Decides one key from its values in the base, the file and the record.
trait Choose {
    fn choose<T: Clone + PartialEq>(&mut self, key: &str, node: Option<NodeId>, values: [&T; 3]) -> T;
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
        allow_downscale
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
        fn choose<T: Clone + PartialEq>(
            &mut self,
            key: &str,
            node: Option<NodeId>,
            [base, file, record]: [&T; 3],
        ) -> T {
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
        fn choose<T: Clone + PartialEq>(&mut self, _: &str, _: Option<NodeId>, [base, file, record]: [&T; 3]) -> T {
            if file == record { file.clone() } else { base.clone() }
        }
    }
    combine(&mut Follow, [base, file, record])
}
