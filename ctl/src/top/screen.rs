//! What `top` draws: a heading, a row for each node with its part of the matrix, warnings, and recent events.

use quorumd_ipc::{Error, HistoryEntry, HistoryEvent, NodeReport, Report, clock};
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span, Text};
use ratatui::widgets::{Block, Borders, Row, Table};

use super::Sample;
use super::reach::{self, Matrix};
use crate::history::describe;
use crate::status::{round_trip, state, warnings};
use crate::text::{printable, timestamp};

const HEADING_LINES: u16 = 3;
const MAX_WARNINGS: usize = 3;
const LEAST_EVENT_LINES: u16 = 6;
const LEASE_BAR: usize = 20;
const TITLES: [&str; 6] = ["ID", "NAME", "VOTES", "STATE", "RTT", "LOSS"];
const MAX_NAME: usize = 12;

pub struct Screen {
    sample: Sample,
    /// Why the sample is out of date.
    failure: Option<Error>,
    first_row: usize,
    rows_shown: usize,
}

impl Screen {
    pub fn new(sample: Sample) -> Self {
        Self { sample, failure: None, first_row: 0, rows_shown: 0 }
    }

    pub fn update(&mut self, sample: Result<Sample, Error>) {
        self.failure = sample.map(|sample| self.sample = sample).err();
    }

    pub fn press(&mut self, key: KeyCode) {
        self.first_row = match key {
            KeyCode::Up | KeyCode::Char('k') => self.first_row.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.first_row + 1,
            KeyCode::PageUp => self.first_row.saturating_sub(self.rows_shown),
            KeyCode::PageDown | KeyCode::Char(' ') => self.first_row + self.rows_shown,
            KeyCode::Home | KeyCode::Char('g') => 0,
            KeyCode::End | KeyCode::Char('G') => self.sample.report.nodes.len(),
            _ => self.first_row,
        };
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let (report, area) = (&self.sample.report, frame.area());
        let warnings = warning_lines(report);
        let fixed = HEADING_LINES + warnings.len() as u16 + LEAST_EVENT_LINES.min(area.height / 4) + 1;
        let table_lines = area.height.saturating_sub(fixed).max(3).min(report.nodes.len() as u16 + 2);
        let parts = [Length(HEADING_LINES), Length(table_lines), Length(warnings.len() as u16), Fill(1), Length(1)];
        let [heading, table, alerts, events, footer] = Layout::vertical(parts).areas(area);
        self.rows_shown = table.height.saturating_sub(2).into();
        self.first_row = self.first_row.min(report.nodes.len().saturating_sub(self.rows_shown));

        frame.render_widget(self.heading(), heading);
        self.draw_nodes(frame, table);
        frame.render_widget(Text::from(warnings), alerts);
        let recent = self.sample.events.iter().rev().map(event_line);
        let events = section(frame, events, "Events, newest first (UTC)".into());
        frame.render_widget(Text::from_iter(recent), events);
        frame.render_widget(reach::legend(), footer);
        frame.render_widget(Line::from("↑↓ PgUp PgDn scroll  q quit".dim()).right_aligned(), footer);
        if self.failure.is_some() {
            frame.buffer_mut().set_style(table, Style::new().dark_gray());
        }
    }

    fn heading(&self) -> Text<'static> {
        let (report, status) = (&self.sample.report, &self.sample.report.status);
        // The page is true at this instant, even if the daemon has frozen since its last report.
        let lease = self.sample.page.read().lease;
        let badge = if lease.is_some() { " QUORATE ".black().on_green() } else { " NO QUORUM ".white().on_red() };
        let mut first = vec![badge.bold(), "  ".into()];
        first.extend(field("cluster", &report.cluster.name));
        first.extend(field("node", &report.label(status.node_id)));
        first.extend(field("ring", &format!("{}/{}", status.ring_id.seq, status.ring_id.representative)));

        let spare = lease.map(|_| format!(", {} spare", report.spare_votes)).unwrap_or_default();
        let votes = format!("{} of {}, {} needed{spare}", status.total_votes, status.expected_votes, status.quorum);
        let leader = lease.and_then(|lease| Some(format!("{}, term {}", report.label(lease.leader?), lease.term)));
        let second = [field("votes", &votes), field("leader", leader.as_deref().unwrap_or("none"))].concat();

        let third = match (&self.failure, lease, &report.obstacle) {
            (Some(failure), ..) => Line::from(printable(&format!("out of date: {failure}")).red().bold()),
            (None, Some(lease), _) => lease_line(lease.until_ns, report.options.token_timeout_ms),
            (None, None, Some(obstacle)) => Line::from(printable(&obstacle.text).red()),
            (None, None, None) => Line::from("the lease has ended".red()),
        };
        Text::from(vec![first.into(), second.into(), third])
    }

    fn draw_nodes(&self, frame: &mut Frame<'_>, area: Rect) {
        let report = &self.sample.report;
        let mut rows: Vec<_> = report.nodes.iter().map(|node| (node, cells(node, report))).collect();
        let width = |column: usize| {
            let widest = rows.iter().map(|(_, cells)| Span::raw(&cells[column]).width()).max().unwrap_or(0);
            widest.max(TITLES[column].len()) as u16
        };
        let widths: [u16; TITLES.len()] = std::array::from_fn(width);
        let matrix = Matrix::new(report, area.width.saturating_sub(widths.iter().map(|width| width + 2).sum()).into());

        let mut title = format!("Nodes: {} of {} in the ring", report.status.members.len(), rows.len());
        if rows.len() > self.rows_shown {
            rows.sort_by_cached_key(|(node, _)| {
                node.absence.is_none() && !matrix.has_cut(node.spec.id) && !has_link_down(node)
            });
            title += &format!("; rows {}-{}, trouble first", self.first_row + 1, self.first_row + self.rows_shown);
        }
        let rows = rows.into_iter().skip(self.first_row).take(self.rows_shown).map(|(node, cells)| {
            let (style, last) = match &node.absence {
                Some(absence) => (Style::new().yellow(), printable(&absence.text).into()),
                None if report.status.leader == Some(node.spec.id) => (Style::new().cyan().bold(), matrix.row(node)),
                None => (Style::new(), matrix.row(node)),
            };
            Row::new(cells.map(Line::from).into_iter().chain([last])).style(style)
        });
        let header = Row::new(TITLES.map(String::from).into_iter().chain([matrix.heading()])).bold();
        let table = Table::new(rows, widths.map(Length).into_iter().chain([Fill(1)])).header(header).column_spacing(2);
        let inner = section(frame, area, title);
        frame.render_widget(table, inner);
    }
}

/// Draws a titled rule, and returns the room below it.
fn section(frame: &mut Frame<'_>, area: Rect, title: String) -> Rect {
    let block =
        Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(format!("{title} ").not_dim().bold());
    frame.render_widget(&block, area);
    block.inner(area)
}

fn field(name: &str, value: &str) -> [Span<'static>; 2] {
    [format!("{name} ").dim(), format!("{}   ", printable(value)).into()]
}

fn lease_line(until_ns: u64, token_timeout_ms: u64) -> Line<'static> {
    let (left, whole) = (clock::until(until_ns).as_secs_f64(), token_timeout_ms as f64 / 1e3);
    let filled = ((left / whole * LEASE_BAR as f64).round() as usize).min(LEASE_BAR);
    let bar = Span::from("━".repeat(filled));
    let bar = if filled * 2 >= LEASE_BAR { bar.green() } else { bar.red() };
    Line::from(vec![
        "lease ".dim(),
        bar,
        "─".repeat(LEASE_BAR - filled).dim(),
        format!(" {left:.2}s of {whole:.2}s").into(),
    ])
}

fn has_link_down(node: &NodeReport) -> bool {
    node.links.iter().any(|link| link.up == Some(false))
}

fn cells(node: &NodeReport, report: &Report) -> [String; TITLES.len()] {
    let name = printable(node.spec.name.as_deref().unwrap_or("-"));
    let name = match name.char_indices().nth(MAX_NAME) {
        Some(_) => name.chars().take(MAX_NAME - 1).chain(['…']).collect(),
        None => name,
    };
    let links = node.links.iter().filter(|link| node.absence.is_none() && link.up.is_some());
    let quickest = links.clone().filter(|link| link.up == Some(true)).filter_map(|link| link.round_trip_us).min();
    let loss = match links.map(|link| link.loss).reduce(f32::max) {
        Some(_) if has_link_down(node) => "DOWN".to_owned(),
        Some(worst) => format!("{:.0}%", worst * 100.0),
        None => "-".to_owned(),
    };
    let delay = if node.spec.id == report.status.node_id { "here".to_owned() } else { round_trip(quickest) };
    [node.spec.id.to_string(), name, node.spec.votes.to_string(), state(node, &report.status), delay, loss]
}

fn warning_lines(report: &Report) -> Vec<Line<'static>> {
    let mut warnings = warnings(report);
    if warnings.len() > MAX_WARNINGS {
        let rest = warnings.split_off(MAX_WARNINGS - 1);
        warnings.push(format!("{} more; `quorumctl why` lists them", rest.len()));
    }
    warnings.iter().map(|warning| format!("! {}", printable(warning)).yellow().into()).collect()
}

fn event_line(entry: &HistoryEntry) -> Line<'static> {
    let time = timestamp(entry.time());
    let text = Span::from(describe(&entry.event));
    let text = match &entry.event {
        HistoryEvent::QuorumLost { .. } | HistoryEvent::Stalled { .. } | HistoryEvent::ClockStopped { .. } => {
            text.red()
        }
        HistoryEvent::Ring { left, .. } if !left.is_empty() => text.yellow(),
        _ => text,
    };
    // Month, day and time, out of `2027-01-02T10:20:07.123Z`.
    Line::from(vec![format!("{} {}  ", &time[5..10], &time[11..19]).dim(), text])
}

#[cfg(test)]
mod tests {
    use quorumd_ipc::{NodeSpec, Page, PageWriter, Reason};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    /// 250 nodes, of which the last is silent, and one gets no answers from another.
    fn large_cluster() -> Screen {
        let node = |id| NodeReport {
            spec: NodeSpec {
                id,
                name: Some(format!("host-{id}\x1b[2J")),
                addresses: Vec::new(),
                votes: 1,
                witness: false,
                priority: 0,
            },
            listed: true,
            suspended: false,
            absence: (id == 250).then(|| Reason { cause: "silent".into(), text: "silent for 9s".into() }),
            absent_ms: None,
            stateless: false,
            catching_up: None,
            disk_sick: false,
            links: Vec::new(),
        };
        let report = Report { nodes: (1..=250).map(node).collect(), cuts: vec![(200, 100)], ..Report::default() };
        let page = Page::from_fd(PageWriter::create().unwrap().1).unwrap();
        Screen::new(Sample { report, events: Vec::new(), page })
    }

    fn lines(screen: &mut Screen, width: u16, height: u16) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let frame = terminal.draw(|frame| screen.draw(frame)).unwrap();
        let rows = frame.buffer.content.chunks(width.max(1).into());
        rows.map(|row| row.iter().map(|cell| cell.symbol()).collect()).collect()
    }

    #[test]
    fn trouble_among_250_nodes_shows_on_the_first_page() {
        let mut screen = large_cluster();
        let row = |lines: &[String], id: &str| lines.iter().find(|line| line.starts_with(id)).cloned();
        let first = lines(&mut screen, 80, 24);
        assert!(row(&first, "250 ").unwrap().contains("silent for 9s"));
        assert!(row(&first, "200 ").unwrap().contains('X') && !row(&first, "100 ").unwrap().contains('X'));
        assert!(row(&first, "1 ").unwrap().contains("●·") && row(&first, "249 ").is_none());
        assert!(!first.concat().contains('\x1b'));
        screen.press(KeyCode::End);
        assert!(row(&lines(&mut screen, 80, 24), "249 ").is_some());
    }

    #[test]
    fn any_size_of_terminal_is_filled() {
        let mut screen = large_cluster();
        for (width, height) in [(1, 1), (10, 3), (45, 9), (400, 300)] {
            assert_eq!(lines(&mut screen, width, height).len(), usize::from(height));
        }
    }
}
