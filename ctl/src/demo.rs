//! `quorumd demo`: five real daemons on loopback, taken through failures.

mod cluster;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use quorumd_config::diagnostic::some_of;
use quorumd_config::format_duration;
use quorumd_ipc::Status;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use cluster::Cluster;

const NODES: [u32; 5] = [1, 2, 3, 4, 5];
const TOKEN_TIMEOUT: Duration = Duration::from_secs(1);
/// For all the steps together.
const PATIENCE: Duration = Duration::from_secs(18);
const POLL: Duration = Duration::from_millis(2);

/// With `keep`, the cluster stays up until a signal comes.
pub fn run(keep: bool) -> ExitCode {
    let signal = Arc::new(AtomicUsize::new(0));
    let Err(error) = Demo::new(&signal).and_then(|demo| demo.play(keep)) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "error: {error:#}");
    match signal.load(Ordering::Relaxed) {
        0 => ExitCode::FAILURE,
        number => ExitCode::from(128 + number as u8),
    }
}

/// A closed output must not cut the clean-up short.
fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}

/// The leader and term of a quorate ring of exactly these nodes, if all of them report it.
fn agreed_leader(nodes: &[u32], statuses: &[Status]) -> Option<(u32, u64)> {
    let first = statuses.first()?;
    let agrees = |status: &Status| status.quorate && status.members == nodes && status.ring_id == first.ring_id;
    first.leader.zip(first.term).filter(|_| statuses.iter().all(agrees))
}

struct Demo {
    cluster: Cluster,
    signal: Arc<AtomicUsize>,
    deadline: Instant,
    step_began: Instant,
}

impl Demo {
    fn new(signal: &Arc<AtomicUsize>) -> Result<Self> {
        for number in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            signal_hook::flag::register_usize(number, Arc::clone(signal), number as usize)?;
        }
        let cluster = Cluster::create(&NODES, TOKEN_TIMEOUT).context("cannot set up the demo's cluster")?;
        let now = Instant::now();
        Ok(Self { cluster, signal: Arc::clone(signal), deadline: now + PATIENCE, step_began: now })
    }

    fn play(mut self, keep: bool) -> Result<()> {
        let timeout = format_duration(TOKEN_TIMEOUT);
        say(&format!("Five real daemons on 127.0.0.1. Quorum is 3 votes of 5, and token_timeout is {timeout}."));

        self.begin("1. Start all five.");
        self.cluster.start(&NODES)?;
        let (leader, term) = self.await_leader(&NODES, 0)?;

        let survivors: Vec<u32> = NODES.into_iter().filter(|&node| node != leader).collect();
        let mut watches = survivors.iter().map(|&node| self.cluster.watch(node)).collect::<Result<Vec<_>>>()?;
        self.begin(&format!("2. Kill the leader, node {leader}, with SIGKILL."));
        self.cluster.kill(&[leader]);
        let (_, term) = self.await_leader(&survivors, term)?;
        for watch in &mut watches {
            while let Some(change) = watch.try_next()? {
                ensure!(change.status.quorate, "node {} lost quorum during the failover", change.status.node_id);
            }
        }
        self.report("no survivor was without quorum at any moment");

        let (minority, victims) = survivors.split_at(2);
        self.begin(&format!("3. Kill nodes {} too: the majority is lost.", some_of(victims)));
        self.cluster.kill(victims);
        let gave_up = |status: &Status| !status.quorate && status.leader.is_none() && status.members == minority;
        self.wait_for("the minority to give up quorum", minority, |statuses| {
            statuses.iter().all(gave_up).then_some(())
        })?;
        self.report(&format!("nodes {} have 2 votes of 5: no quorum, and no leader", some_of(minority)));

        self.begin("4. Start the three again, from their state on disk.");
        self.cluster.start(&[&[leader], victims].concat())?;
        self.await_leader(&NODES, term)?;

        if keep {
            say(&format!("\nThe cluster is up until Ctrl-C. In another terminal, try:\n{}", self.cluster.hints()));
            while !self.is_interrupted() {
                self.cluster.reap();
                sleep(Duration::from_millis(100));
            }
        }
        drop(self.cluster);
        say("\nEvery step happened. The daemons are stopped, and their files removed.");
        Ok(())
    }

    fn is_interrupted(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    fn begin(&mut self, title: &str) {
        say(&format!("\n{title}"));
        self.step_began = Instant::now();
    }

    fn report(&self, outcome: &str) {
        say(&format!("   {:>5} ms  {outcome}", self.step_began.elapsed().as_millis()));
    }

    fn await_leader(&mut self, nodes: &[u32], last_term: u64) -> Result<(u32, u64)> {
        let (leader, term) = self.wait_for("a quorate ring", nodes, |statuses| agreed_leader(nodes, statuses))?;
        ensure!(term > last_term, "node {leader} leads in term {term}, which is not above {last_term}");
        self.report(&format!("nodes {} are quorate; node {leader} leads, in term {term}", some_of(nodes)));
        Ok((leader, term))
    }

    /// Asks these nodes until all of them answer, and `judge` accepts the answers.
    fn wait_for<T>(&mut self, what: &str, nodes: &[u32], judge: impl Fn(&[Status]) -> Option<T>) -> Result<T> {
        loop {
            ensure!(!self.is_interrupted(), "interrupted; the daemons are stopped, and their files removed");
            if let Some(node) = self.cluster.reap().first() {
                bail!("node {node} exited by itself{}", self.cluster.last_words(*node));
            }
            let statuses: Option<Vec<Status>> = nodes.iter().map(|&node| self.cluster.status(node)).collect();
            if let Some(found) = statuses.and_then(|statuses| judge(&statuses)) {
                return Ok(found);
            }
            if Instant::now() >= self.deadline {
                let logs: String = nodes.iter().map(|&node| self.cluster.last_words(node)).collect();
                bail!("gave up waiting for {what}{logs}");
            }
            sleep(POLL);
        }
    }
}
