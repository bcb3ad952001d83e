//! The simulator's command line. `docs/guarantees.md` says what it checks.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, io};

use clap::{Parser, ValueEnum};
use quorumd_tests::sweep::{Outcome, Sweep};
use quorumd_tests::timeline::Detail;
use quorumd_tests::{fuzz, loss, random, scale, scenario};

/// Runs the shipping node under seeded faults, with a checker for each guarantee.
#[derive(Parser)]
struct Args {
    /// Replay this one seed, and print its timeline
    #[arg(long)]
    seed: Option<u64>,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds [default: 1000, no limit with --seconds, 10 for each scenario]
    #[arg(long)]
    seeds: Option<u64>,
    /// Begin no seed after this long
    #[arg(long)]
    seconds: Option<u64>,
    #[arg(long, default_value_t = 1)]
    jobs: usize,
    /// Stop at the first failure whose kind starts with one of these, such as G1,G6
    #[arg(long, value_delimiter = ',')]
    until: Vec<String>,
    /// Pass if only G2 and G3 fail, in at most 1 seed of 10,000
    #[arg(long)]
    allow_rare_liveness_failures: bool,
    /// Play these scenario files, or folders of them, in place of random schedules
    #[arg(long, num_args = 1..)]
    scenario: Vec<PathBuf>,
    /// Feed mutated input to the nodes of random schedules
    #[arg(long)]
    fuzz: Option<fuzz::Target>,
    /// Play the directed loss runs whose names start like this, or all, in place of random schedules
    #[arg(long, num_args = 0..=1, default_missing_value = "")]
    loss: Option<String>,
    /// Measure clusters of these sizes in place of random schedules
    #[arg(long, num_args = 1.., value_parser = clap::value_parser!(u16).range(3..=totem::MAX_NODES as i64))]
    scale: Vec<u16>,
    /// Use multicast under --scale
    #[arg(long)]
    multicast: bool,
    /// Print a hash of each seed's timeline, to show that a change keeps the behaviour
    #[arg(long)]
    hashes: bool,
    /// Print a timeline with obstacles, events and disk writes; twice, with packets
    #[arg(short, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Print no timeline for a failure
    #[arg(short, long)]
    quiet: bool,
}

impl Args {
    fn detail(&self) -> Detail {
        [Detail::Story, Detail::Reasons, Detail::Packets][usize::from(self.verbose).min(2)]
    }

    /// Replays one seed, or sweeps many and replays the first that fails. True if all passed.
    fn run(&self, flags: &str, usual_seeds: u64, play: impl Fn(u64, Detail) -> Outcome + Sync) -> bool {
        if self.seed.is_some() || (self.verbose > 0 && self.seeds.is_none()) {
            return show(&play(self.seed.unwrap_or(self.from), self.detail()));
        }
        let seeds = self.seeds.unwrap_or(if self.seconds.is_some() { u64::MAX } else { usual_seeds });
        let sweep = Sweep {
            seeds: self.from..self.from.saturating_add(seeds),
            jobs: self.jobs,
            time_limit: self.seconds.map(Duration::from_secs),
            until: self.until.clone(),
        };
        if self.hashes {
            sweep.hashes(&play).iter().for_each(|(seed, hash)| println!("{flags}{seed} {hash:016x}"));
            return true;
        }
        let began = Instant::now();
        let summary = sweep.run(|seed| play(seed, Detail::Nothing));
        let Some(seed) = summary.first_failed_seed() else {
            println!("ok   {flags}{summary}, in {:.1?}", began.elapsed());
            return true;
        };
        if self.allow_rare_liveness_failures && summary.has_only_rare_liveness_failures() {
            println!("ok   {flags}{summary}");
            return true;
        }
        if !self.quiet {
            show(&play(seed, self.detail()));
        }
        println!("FAIL {flags}{summary}");
        println!("     replay: cargo run --release -p quorumd-tests --example sim -- {flags}--seed {seed} -v");
        false
    }
}

fn show(outcome: &Outcome) -> bool {
    print!("{}", outcome.timeline);
    outcome.failure.as_ref().inspect(|failure| println!("{failure}")).is_none()
}

fn main() -> io::Result<ExitCode> {
    let args = Args::parse();
    let mut passed = true;
    for path in &args.scenario {
        for file in scenario::files(path)? {
            let (script, flags) = (fs::read_to_string(&file)?, format!("--scenario {} ", file.display()));
            passed &= args.run(&flags, 10, |seed, detail| scenario::play(&script, seed, detail));
        }
    }
    for run in loss::RUNS.iter().filter(|run| args.loss.as_ref().is_some_and(|start| run.name.starts_with(start))) {
        passed &= args.run(&format!("--loss {} ", run.name), 1000, |seed, detail| run.play(seed, detail));
    }
    for &nodes in &args.scale {
        let detail = if args.verbose > 0 { args.detail() } else { Detail::Nothing };
        let seed = args.seed.unwrap_or(args.from);
        passed &= show(&scale::measure(nodes.into(), args.multicast, seed, detail, |figure| println!("{figure}")));
    }
    if let Some((target, name)) = args.fuzz.and_then(|target| Some((target, target.to_possible_value()?))) {
        let flags = format!("--fuzz {} ", name.get_name());
        passed &= args.run(&flags, 1000, |seed, detail| fuzz::play(target, seed, detail));
    } else if args.scenario.is_empty() && args.scale.is_empty() && args.loss.is_none() {
        passed = args.run("", 1000, random::play);
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
