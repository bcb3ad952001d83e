//! `quorumctl bench`: figures as one line of JSON.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::context::write_out;
use super::{Context, Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time the client library's quorum check
    Query {
        /// How many checks to time
        #[arg(default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
        count: u32,
    },
}

pub fn run(command: Command, context: &Context) -> Outcome {
    match command {
        Command::Query { count } => query(count, context),
    }
}

/// Each figure includes one more reading of the clock, which costs about as much as the check.
fn query(count: u32, context: &Context) -> Outcome {
    let page = context.connect()?.page()?;
    let time_one = |_| {
        let start = Instant::now();
        black_box(page.is_quorate());
        start.elapsed()
    };
    print_times((0..count).map(time_one).collect())
}

/// There must be at least one.
fn print_times(mut times: Vec<Duration>) -> Outcome {
    times.sort_unstable();
    let count = times.len();
    let [p50, p99, max] = [count / 2, count * 99 / 100, count - 1].map(|index| times[index].as_secs_f64() * 1e6);
    write_out(format!("{{\"p50_us\":{p50:.3},\"p99_us\":{p99:.3},\"max_us\":{max:.3}}}\n").as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
