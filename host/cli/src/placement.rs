//! Says where a plan's nodes run.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use plugbay::{NodePlan, Precision, Route, escape};
use serde_json::{Value, json};

/// Reads the value of `--precision`.
pub fn precisions() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(["float32", "float16", "bfloat16"]).try_map(|name| name.parse())
}

fn is_narrowed(node: &NodePlan) -> bool {
    node.precision != Precision::default()
}

/// What a node's route means for it: the kernels that it launches, or why it falls back.
fn detail(node: &NodePlan) -> String {
    match node.route {
        Route::Fallback => node.reason.clone().unwrap_or_default(),
        _ if is_narrowed(node) => format!("{} in {}", node.kernels.join(", "), node.precision),
        _ => node.kernels.join(", "),
    }
}

/// A longer cell juts out of its column, so that one name cannot make every line long.
const WIDEST: usize = 200;

/// The width that lines up these cells.
pub fn column_width<'a>(cells: impl Iterator<Item = &'a String>) -> usize {
    cells.map(|cell| cell.chars().count()).filter(|&width| width <= WIDEST).max().unwrap_or(0)
}

fn table(out: &mut impl Write, rows: &[[String; 4]]) -> io::Result<()> {
    let rows = Vec::from_iter(rows.iter().map(|row| row.each_ref().map(|cell| escape::name(cell))));
    let [a, b, c] = [0, 1, 2].map(|column| column_width(rows.iter().map(|row| &row[column])));
    rows.iter().try_for_each(|[first, second, third, last]| {
        writeln!(out, "{}", format!("  {first:a$}  {second:b$}  {third:c$}  {last}").trim_end())
    })
}

/// One line for each node, indented under the node whose subgraph or function it is in.
pub fn list(out: &mut impl Write, nodes: &[NodePlan]) -> io::Result<()> {
    let name = |index, node: &NodePlan| {
        let own = if node.name.is_empty() { format!("#{index}") } else { node.name.clone() };
        if node.depth == 0 {
            own
        } else {
            format!("{}{}: {own}", "  ".repeat(node.depth), node.part)
        }
    };
    let rows = nodes.iter().enumerate().map(|(index, node)| {
        [name(index, node), node.op.clone(), node.route.to_string(), detail(node)]
    });
    table(out, &rows.collect::<Vec<_>>())
}

/// One line for each op and way of running it.
pub fn summarize(out: &mut impl Write, nodes: &[NodePlan]) -> io::Result<()> {
    let mut counts = BTreeMap::new();
    nodes
        .iter()
        .for_each(|node| *counts.entry((&node.op, node.route, detail(node))).or_insert(0) += 1);
    let rows = counts.into_iter().map(|((op, route, detail), count)| {
        [op.clone(), format!("{count:>4}"), route.to_string(), detail]
    });
    table(out, &rows.collect::<Vec<_>>())
}

pub fn fallbacks(nodes: &[NodePlan]) -> usize {
    nodes.iter().filter(|node| node.route == Route::Fallback).count()
}

/// How many nodes `--precision` has changed.
pub fn narrowed(nodes: &[NodePlan]) -> usize {
    nodes.iter().filter(|node| is_narrowed(node)).count()
}

/// As in `5 nodes in 2 parts`.
pub fn compiled(nodes: &[NodePlan]) -> String {
    let is_part = |kernel: &&String| kernel.starts_with("part ");
    let parts: BTreeSet<_> = nodes.iter().flat_map(|node| &node.kernels).filter(is_part).collect();
    let count = nodes.iter().filter(|node| node.route == Route::Compiled).count();
    let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    match count {
        0 => "no node".into(),
        _ => format!("{} in {}", counted(count, "node"), counted(parts.len(), "part")),
    }
}

pub fn to_json(nodes: &[NodePlan]) -> Value {
    let entry =
        |NodePlan { name, op, depth, part, route, kernels, reason, precision, .. }: &NodePlan| json!({ "name": name, "op": op, "depth": depth, "part": part, "route": route.to_string(), "kernels": kernels, "reason": reason, "precision": precision.to_string() });
    nodes.iter().map(entry).collect()
}
