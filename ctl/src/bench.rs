//! `quorumctl bench`: figures as one line of JSON.

use std::hint::black_box;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::builder::RangedU64ValueParser;
use quorumd_ipc::Error;
use quorumd_ipc::group::{Event, Group, MAX_MESSAGE};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::context::write_out;
use super::{Context, Outcome, group};

/// The most that a flood has sent and not yet got back.
const WINDOW_MESSAGES: u64 = 8192;
const WINDOW_BYTES: u64 = 4 << 20;
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// The group for messages
    #[arg(long, global = true, value_name = "NAME", default_value = "probe")]
    group: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Time the client library's quorum check
    Query {
        /// How many checks to time
        #[arg(default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
        count: u32,
    },
    /// Time group messages, each until its own delivery
    Latency {
        /// The bytes in each message
        #[arg(default_value_t = 100, value_parser = message_size())]
        size: usize,
        /// How many to time
        #[arg(default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
        count: u32,
        /// The pause before each, in microseconds
        #[arg(default_value_t = 10_000)]
        gap: u64,
    },
    /// Send group messages at full speed, and count those delivered
    Flood {
        /// The bytes in each message
        #[arg(default_value_t = 100, value_parser = message_size())]
        size: usize,
        /// For how many seconds
        #[arg(default_value = "2", value_parser = seconds)]
        seconds: Duration,
    },
    /// Be a member of the benchmarks' group; on SIGTERM or Ctrl-C print a count and a hash of the order
    Listen,
}

/// Each message begins with its number.
fn message_size() -> RangedU64ValueParser<usize> {
    (size_of::<u64>() as u64..=MAX_MESSAGE as u64).into()
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim().parse()?)?)
}

pub fn run(Args { group, command }: Args, context: &Context) -> Outcome {
    let join = |size| Member::join(&group, size, context);
    match command {
        Command::Query { count } => query(count, context),
        Command::Latency { size, count, gap } => latency(join(size)?, count, gap),
        Command::Flood { size, seconds } => flood(join(size)?, seconds),
        Command::Listen => listen(join),
    }
}

struct Member {
    group: Group,
    message: Vec<u8>,
    sent: u64,
    own: u64,
    delivered: u64,
    order: u64,
}

impl Member {
    fn join(name: &str, size: usize, context: &Context) -> Result<Self, Error> {
        Ok(Self {
            group: group::join(name.as_bytes(), context)?,
            message: vec![0; size],
            sent: 0,
            own: 0,
            delivered: 0,
            order: 0,
        })
    }

    /// False if the group pushes back.
    fn try_send(&mut self) -> Result<bool, Error> {
        self.message[..size_of::<u64>()].copy_from_slice(&self.sent.to_le_bytes());
        match self.group.try_send(&[&self.message]) {
            Err(Error::Full) => return Ok(false),
            sent => sent?,
        }
        self.sent += 1;
        Ok(true)
    }

    /// Waits that long for an event, then takes those that are there, but not without end.
    fn receive(&mut self, wait: Duration) -> Result<(), Error> {
        let mut next = if wait.is_zero() { self.group.try_recv()? } else { self.group.recv_timeout(wait)? };
        let enough = self.delivered + WINDOW_MESSAGES;
        while let Some(event) = next {
            if let Event::Message { from, data } = event {
                let number = data.first_chunk().copied().map_or(0, u64::from_le_bytes);
                let mixed = number.wrapping_mul(521).wrapping_add(from.node.into());
                self.order = self.order.wrapping_mul(1_099_511_628_211).wrapping_add(mixed);
                self.delivered += 1;
                self.own += u64::from(from == self.group.me());
            }
            next = if self.delivered < enough { self.group.try_recv()? } else { None };
        }
        Ok(())
    }

    /// Others' messages are read as they come, so that their backlog is not timed with the next own one.
    fn receive_for(&mut self, pause: Duration) -> Result<(), Error> {
        let start = Instant::now();
        while let Some(left) = pause.checked_sub(start.elapsed()) {
            self.receive(left)?;
        }
        Ok(())
    }

    fn receive_own(&mut self) -> Result<(), Error> {
        while self.own < self.sent {
            self.receive(PATIENCE)?;
        }
        Ok(())
    }
}

fn latency(mut member: Member, count: u32, gap: u64) -> Outcome {
    let time_one = |_| {
        member.receive_for(Duration::from_micros(gap))?;
        let start = Instant::now();
        while !member.try_send()? {
            member.receive(Duration::from_millis(1))?;
        }
        member.receive_own().map(|()| start.elapsed())
    };
    print_times((0..count).map(time_one).collect::<Result<_, _>>()?)
}

fn flood(mut member: Member, duration: Duration) -> Outcome {
    let (start, size) = (Instant::now(), member.message.len() as u64);
    while start.elapsed() < duration {
        let under_way = member.sent - member.own;
        if under_way >= WINDOW_MESSAGES || under_way * size >= WINDOW_BYTES || !member.try_send()? {
            member.receive(Duration::from_millis(1))?;
        } else if member.sent.is_multiple_of(64) {
            member.receive(Duration::ZERO)?;
        }
    }
    member.receive_own()?;
    let (sent, rate) = (member.sent, member.sent as f64 / start.elapsed().as_secs_f64());
    print_line(format!("{{\"sent\":{sent},\"per_s\":{rate:.0},\"mb_per_s\":{:.1}}}", rate * size as f64 / 1e6))
}

fn listen(join: impl Fn(usize) -> Result<Member, Error>) -> Outcome {
    let stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, stopping.clone())?;
    }
    let mut member = join(0)?;
    while !stopping.load(Ordering::Relaxed) {
        member.receive(PATIENCE)?;
    }
    print_line(format!("{{\"delivered\":{},\"order\":{}}}", member.delivered, member.order))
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
    print_line(format!("{{\"p50_us\":{p50:.3},\"p99_us\":{p99:.3},\"max_us\":{max:.3}}}"))
}

fn print_line(line: String) -> Outcome {
    write_out((line + "\n").as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
