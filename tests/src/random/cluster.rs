//! Draws a cluster: its size, wiring and founding file.

use std::time::Duration;

use fastrand::Rng;
use quorum::TieBreaker;

use super::Dice;
use super::theme::Theme;
use crate::node;
use crate::setup::{File, Layout};
use crate::world::Wire;

/// `spares` more hosts are wired up than the file covers.
pub fn draw(rng: &mut Rng, theme: Theme, spares: usize) -> (Layout, Wire, File) {
    let nodes = theme.nodes(rng);
    let layout = Layout {
        links: rng.weighted(&[(if theme == Theme::Stalls { 2 } else { 27 }, 1), (3, 2), (1, 3)]),
        ipv6: rng.percent(10),
        multicast: rng.percent(20),
        named: rng.percent(6),
        ..Layout::new(nodes + spares)
    };
    let mut file = draw_file(rng, theme, nodes);
    if layout.multicast && rng.percent(40) {
        (file.options.expected_votes, file.listed) = (Some(file.expected_votes()), None);
        file.options.two_node = false;
    }
    (layout, draw_wire(rng, file.options.token_timeout), file)
}

fn draw_wire(rng: &mut Rng, timeout: Duration) -> Wire {
    let latency = timeout / rng.weighted(&[(4, 20_000), (3, 2_000), (2, 400), (1, 100)]);
    Wire {
        latency,
        jitter: latency * rng.weighted(&[(1, 0), (3, 1)]),
        echoes: rng.weighted(&[(8, 0), (1, 10), (1, 100)]),
        echo_delay: rng.weighted(&[(1, latency), (1, timeout * 3)]),
        mtu: rng.weighted(&[(6, 1500), (1, 1280), (1, 9000)]),
        loopback: rng.bool(),
    }
}

fn draw_file(rng: &mut Rng, theme: Theme, nodes: usize) -> File {
    let mut file = File::new(nodes);
    let timeout = Duration::from_millis(rng.weighted(&[(7, 1000), (1, 50), (1, 200), (1, 3000)]));
    // One node keeps its single vote and is no witness, so that the cluster can work.
    let plain = node(rng.usize(1..=nodes));
    let (weights, witnesses, priorities) =
        (rng.percent(if theme == Theme::Reach { 50 } else { 20 }), rng.percent(12), rng.percent(20));
    for id in (1..=nodes).map(node).filter(|&id| id != plain) {
        if weights {
            file.votes.insert(id, rng.weighted(&[(1, 0), (4, 1), (2, 2), (1, 3), (1, 5)]));
        }
        if witnesses && rng.percent(40) {
            file.witnesses.insert(id);
        }
        if priorities {
            file.priorities.insert(id, rng.u32(..3));
        }
    }
    let votes = file.expected_votes();
    let options = &mut file.options;
    options.token_timeout = timeout;
    options.stop_grace = timeout * rng.weighted(&[(6, 0), (1, 1), (1, 4)]) / 2;
    options.tie_breaker =
        rng.percent(if theme == Theme::Reach { 80 } else { 35 }).then(|| draw_tie_breaker(rng, nodes));
    options.last_man_standing = rng.percent(30).then(|| timeout * rng.u32(1..6) / 2);
    options.allow_downscale = rng.percent(15);
    options.full_mesh = rng.percent(if theme == Theme::Reach { 40 } else { 15 });
    options.two_node = rng.percent(if nodes == 2 { 30 } else { 3 });
    options.wait_for_all = rng.weighted(&[(18, None), (1, Some(true)), (1, Some(false))]);
    if options.allow_downscale || rng.percent(8) {
        options.expected_votes = Some(rng.u32(1..=votes + votes / 3));
    }
    file
}

pub fn draw_tie_breaker(rng: &mut Rng, nodes: usize) -> TieBreaker {
    let mut list: Vec<_> = (1..=nodes).map(node).collect();
    rng.shuffle(&mut list);
    list.truncate(rng.usize(1..=nodes));
    rng.weighted(&[(2, TieBreaker::Lowest), (1, TieBreaker::Highest), (1, TieBreaker::List(list))])
}
