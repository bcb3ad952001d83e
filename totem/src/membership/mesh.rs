//! Whom to leave out so that no two of the rest are cut from each other.

use std::collections::BTreeSet;

use crate::{Cut, NodeId};

/// There may be exponentially many ways. This many are all of them for up to 12 nodes.
const MAX_WAYS: usize = 128;

/// Sets of nodes that each hold an end of every cut. Those that start from the most cut nodes come first.
pub fn ways_to_part(cuts: &[Cut]) -> Vec<BTreeSet<NodeId>> {
    let (mut ways, mut open) = (Vec::new(), vec![BTreeSet::new()]);
    while ways.len() < MAX_WAYS
        && let Some(out) = open.pop()
    {
        let left = cuts.iter().filter(|(a, b)| !out.contains(a) && !out.contains(b));
        let both_ways = BTreeSet::from_iter(left.flat_map(|&(a, b)| [(a, b), (b, a)]));
        let both_ways = Vec::from_iter(both_ways);
        match both_ways.chunk_by(|a, b| a.0 == b.0).max_by_key(|of_one_node| of_one_node.len()) {
            // Either that node goes, or all that it is cut from.
            Some(worst) => {
                open.push(out.iter().copied().chain(worst.iter().map(|cut| cut.1)).collect());
                open.push(out.into_iter().chain([worst[0].0]).collect());
            }
            None => ways.push(out),
        }
    }
    ways
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::tests::id;

    #[test]
    fn every_least_way_is_found_and_the_smallest_first() {
        for (cuts, expected) in [
            (vec![], vec![vec![]]),
            (vec![(2, 3), (3, 2)], vec![vec![3], vec![2]]),
            (vec![(2, 4), (5, 2)], vec![vec![2], vec![4, 5]]),
            (vec![(2, 3), (3, 4), (4, 2)], vec![vec![3, 4], vec![2, 4], vec![2, 3]]),
        ] {
            let ways = ways_to_part(&Vec::from_iter(cuts.iter().map(|&(a, b)| (id(a), id(b)))));
            assert_eq!(Vec::from_iter(ways.iter().map(|way| Vec::from_iter(way.iter().map(|id| id.get())))), expected);
        }
    }

    #[test]
    fn the_search_is_bounded() {
        let pairs = Vec::from_iter((1..=100).map(|nth| (id(2 * nth), id(2 * nth + 1))));
        assert_eq!(ways_to_part(&pairs).len(), MAX_WAYS);
    }
}
