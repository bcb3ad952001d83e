//! `quorumctl top`: the cluster, live and full screen.

mod reach;
mod screen;

use std::io::{self, IsTerminal};
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use quorumd_ipc::{Client, Error, HistoryEntry, Page, Report};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::{Context, Outcome};
use screen::Screen;

const REFRESH: Duration = Duration::from_millis(500);
const FRAME: Duration = Duration::from_millis(100);
const ANSWER_TIME: Duration = Duration::from_secs(1);
const MAX_EVENTS: usize = 40;

/// What the daemon last said.
struct Sample {
    report: Report,
    events: Vec<HistoryEntry>,
    page: Page,
}

pub fn run(context: &Context) -> Outcome {
    ensure!(
        io::stdout().is_terminal() && !context.json,
        "top draws on a terminal\nhelp: for a pipe or for JSON, use `quorumctl status` or `quorumctl watch`"
    );
    let screen = Screen::new(sample(&mut context.connect()?)?);
    // On a thread of its own, so that a frozen daemon does not freeze the screen.
    let ((sender, samples), socket) = (mpsc::sync_channel(1), context.socket());
    thread::spawn(move || {
        let mut kept = None;
        let mut next = || {
            let mut client = kept.take().map_or_else(|| Client::connect(&socket), Ok)?;
            client.set_timeout(ANSWER_TIME);
            sample(&mut client).inspect(|_| kept = Some(client))
        };
        while io::stdout().is_terminal() {
            let _ = sender.try_send(next());
            thread::sleep(REFRESH);
        }
        // The terminal has hung up and no SIGHUP came. The reader of keys would spin on it for ever.
        process::exit(1);
    });
    let ended = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, ended.clone())?;
    }
    let outcome = ratatui::try_init().and_then(|terminal| show(terminal, screen, &samples, &ended));
    ratatui::try_restore()?;
    Ok(outcome.map(|()| ExitCode::SUCCESS)?)
}

fn sample(client: &mut Client) -> Result<Sample, Error> {
    Ok(Sample { page: client.page()?, events: client.history(Some(MAX_EVENTS))?.entries, report: client.report()? })
}

fn show(
    mut terminal: DefaultTerminal,
    mut screen: Screen,
    samples: &Receiver<Result<Sample, Error>>,
    ended: &AtomicBool,
) -> io::Result<()> {
    while !ended.load(Relaxed) {
        samples.try_iter().for_each(|sample| screen.update(sample));
        terminal.draw(|frame| screen.draw(frame))?;
        if event::poll(FRAME)?
            && let Event::Key(key) = event::read()?
        {
            match key.code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                code => screen.press(code),
            }
        }
    }
    Ok(())
}
