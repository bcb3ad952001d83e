//! The scenario files and a few random schedules, in the simulator.

use std::fs;
use std::path::Path;

use quorumd_tests::sweep::{Outcome, Sweep};
use quorumd_tests::timeline::Detail;
use quorumd_tests::{loss, random, scale, scenario};

fn sweep(what: &str, seeds: u64, play: impl Fn(u64, Detail) -> Outcome + Sync) {
    Sweep { seeds: 0..seeds, jobs: 1, time_limit: None, until: vec![String::new()] }.assert_passes(what, play);
}

#[test]
fn every_scenario_passes() {
    let files = scenario::files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios")).unwrap();
    assert!(!files.is_empty());
    for file in files {
        let script = fs::read_to_string(&file).unwrap();
        sweep(&file.display().to_string(), 3, |seed, detail| scenario::play(&script, seed, detail));
    }
}

#[test]
fn every_scenario_of_the_full_mesh_passes_under_more_seeds() {
    for file in scenario::files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios/mesh")).unwrap() {
        let script = fs::read_to_string(&file).unwrap();
        sweep(&file.display().to_string(), 10, |seed, detail| scenario::play(&script, seed, detail));
    }
}

#[test]
fn a_scenario_that_expects_the_wrong_thing_fails() {
    let outcome = scenario::play("nodes 3\nstart 1\nexpect 1 quorate", 0, Detail::Nothing);
    assert!(outcome.failure.unwrap().text.starts_with("line 3: expect 1 quorate: after 15 s"));
}

/// It takes bad luck, and so more seeds than the files get. It ends once the dead node is dropped: lasting loss has a
/// rate of gaps, which `sim --loss` measures.
#[test]
fn a_lossy_representative_drops_no_sound_member_along_with_a_dead_one() {
    let script = "nodes 6\nlinks 2\nvotes 1=2 2=5 6=2\nstart 1-2\nexpect 1-2 quorate\nstart 3-6\n\
        expect 1-6 quorate members=1-6\nsleep 2\nmark\nlose 70% 1\nsleep 1\nkill 6\nsleep 3\nnever-inquorate 2-5";
    sweep("a lossy representative", 150, |seed, detail| scenario::play(script, seed, detail));
}

#[test]
fn loss_on_every_path_does_not_let_a_candidate_with_fewer_votes_win() {
    let script = "nodes 5\nstart 1-5\nexpect 1-5 quorate members=1-5\nsleep 2\nmark\nlose 10% 1-5\nsleep 1\ncut 1 2\n\
        cut 4 3,5\nsleep 8\nnever-inquorate 3,5";
    sweep("loss on every path", 60, |seed, detail| scenario::play(script, seed, detail));
}

#[test]
fn sound_nodes_keep_quorum_beside_a_lossy_one() {
    for run in &loss::RUNS {
        sweep(run.name, 30, |seed, detail| run.play(seed, detail));
    }
}

#[test]
fn random_schedules_keep_the_guarantees() {
    sweep("random schedules", 60, random::play);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..4 {
        let (first, second) = (random::play(seed, Detail::Reasons), random::play(seed, Detail::Reasons));
        assert!(first.timeline == second.timeline, "seed {seed} tells two stories");
        assert_eq!(first.counts, random::play(seed, Detail::Nothing).counts);
    }
}

#[test]
fn in_a_crowd_each_change_costs_a_node_a_few_small_packets() {
    let mut figures = Vec::new();
    assert!(scale::measure(60, false, 0, Detail::Nothing, |figure| figures.push(figure)).failure.is_none());
    let [.., vote, mass_crash] = &figures[..] else { panic!() };
    assert!(vote.bytes < 1500 * 60, "{vote}");
    assert!(mass_crash.rings == 1 && mass_crash.packets < 35 * 60, "{mass_crash}");
}

#[test]
fn a_larger_cluster_keeps_the_time_bounds() {
    for multicast in [false, true] {
        sweep("24 nodes", 1, |seed, detail| scale::measure(24, multicast, seed, detail, drop));
    }
}
