//! Simulated hosts have the ids 1 to n.

use std::ops::{Index, IndexMut};

use totem::NodeId;

pub fn node(id: usize) -> NodeId {
    NodeId::new(id as u32).expect("ids start at 1")
}

/// Ascending ids as scenarios spell them: `1-3,7`.
pub fn spans(ids: impl IntoIterator<Item = NodeId>) -> String {
    let ids: Vec<u32> = ids.into_iter().map(NodeId::get).collect();
    let spell = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    ids.chunk_by(|a, b| a + 1 == *b).map(spell).collect::<Vec<_>>().join(",")
}

/// One value for each host.
#[derive(Clone, Debug)]
pub struct PerNode<T>(Vec<T>);

impl<T> PerNode<T> {
    pub fn new(hosts: usize, value: impl FnMut(NodeId) -> T) -> Self {
        Self((1..=hosts).map(node).map(value).collect())
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> + Clone + use<T> {
        (1..=self.0.len()).map(node)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }
}

impl<T> Index<NodeId> for PerNode<T> {
    type Output = T;

    fn index(&self, id: NodeId) -> &T {
        &self.0[id.get() as usize - 1]
    }
}

impl<T> IndexMut<NodeId> for PerNode<T> {
    fn index_mut(&mut self, id: NodeId) -> &mut T {
        &mut self.0[id.get() as usize - 1]
    }
}
