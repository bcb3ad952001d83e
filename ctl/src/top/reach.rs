//! The matrix of who reaches whom. Where the nodes outnumber the columns, a cell shows the worst of several.

use std::collections::HashSet;

use quorumd_ipc::{NodeReport, Report};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

/// From the least to the most worth showing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Itself,
    Answers,
    Absent,
    Cut,
}

impl Reach {
    fn symbol(self) -> Span<'static> {
        match self {
            Self::Itself => "\\".dim(),
            Self::Answers => "●".green(),
            Self::Absent => "·".yellow(),
            Self::Cut => "X".red().bold(),
        }
    }
}

pub struct Matrix<'a> {
    nodes: &'a [NodeReport],
    cuts: HashSet<(u32, u32)>,
    nodes_per_cell: usize,
    cell_width: usize,
}

impl<'a> Matrix<'a> {
    pub fn new(report: &'a Report, width: usize) -> Self {
        let nodes = &report.nodes[..];
        let id_width = nodes.last().map_or(1, |node| node.spec.id.to_string().len()) + 1;
        let cell_width = [id_width, 2].into_iter().find(|cell| cell * nodes.len() <= width).unwrap_or(1);
        let nodes_per_cell = nodes.len().div_ceil(width.max(1)).max(1);
        Self { nodes, cuts: report.cuts.iter().copied().collect(), nodes_per_cell, cell_width }
    }

    /// Each column's id, or as many of its last digits as fit.
    pub fn heading(&self) -> String {
        if self.nodes_per_cell > 1 {
            return format!("REACHES, {} nodes a cell", self.nodes_per_cell);
        }
        let ending = |node: &NodeReport| {
            let id = node.spec.id.to_string();
            format!("{:1$}", &id[id.len().saturating_sub(self.cell_width.max(2) - 1)..], self.cell_width)
        };
        self.nodes.iter().map(ending).collect()
    }

    pub fn row(&self, from: &NodeReport) -> Line<'static> {
        let reach = |to: &NodeReport| match to {
            _ if to.spec.id == from.spec.id => Reach::Itself,
            _ if to.absence.is_some() => Reach::Absent,
            _ if self.cuts.contains(&(from.spec.id, to.spec.id)) => Reach::Cut,
            _ => Reach::Answers,
        };
        let cells = self.nodes.chunks(self.nodes_per_cell).filter_map(|nodes| nodes.iter().map(reach).max());
        cells.flat_map(|cell| [cell.symbol(), " ".repeat(self.cell_width - 1).into()]).collect()
    }

    pub fn has_cut(&self, id: u32) -> bool {
        self.cuts.iter().any(|&(from, to)| from == id || to == id)
    }
}

pub fn legend() -> Line<'static> {
    let keys = [(Reach::Answers, " row reaches column  "), (Reach::Cut, " does not  "), (Reach::Absent, " absent")];
    keys.into_iter().flat_map(|(reach, meaning)| [reach.symbol(), meaning.dim()]).collect()
}
