//! Brief by default; `FUZZ_SECONDS=600` makes each run that long.

use quorumd_tests::fuzz::{self, Target};

fn run(target: Target) {
    fuzz::sweep(10).assert_passes(&format!("{target:?}"), |seed, detail| fuzz::play(target, seed, detail));
}

#[test]
fn packets_outside_the_seal() {
    run(Target::OutsideTheSeal);
}

#[test]
fn packets_inside_the_seal() {
    run(Target::InsideTheSeal);
}

#[test]
fn state_file() {
    run(Target::StateFile);
}
