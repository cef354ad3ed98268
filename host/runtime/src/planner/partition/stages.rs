//! Groups accepted nodes into parts that are convex, and worth their transfers.
//!
//! Each node gets the earliest *stage* that is not before any of its inputs': an odd one if it is
//! accepted, and an even one if not. No path leads to an earlier stage, so none leaves a stage and
//! comes back, and the accepted nodes of one can run as a single call.

use std::collections::{BTreeMap, HashSet};

use super::{Offered, Verdict};
use crate::Result;
use crate::kernels::{Compiler, runs_on};
use crate::ops::{Action, Node, Numerics};

/// Light work that takes this many nodes or fewer may wait for the part that reads it.
const MOST_DELAYED: usize = 64;
/// Light work is compiled if it has this many ops for each transfer that that adds.
const OPS_PER_TRANSFER: isize = 2;

/// The ops that are worth any transfer.
const HEAVY: &[&str] = &[
    "Attention",
    "Conv",
    "ConvInteger",
    "ConvTranspose",
    "DFT",
    "DeformConv",
    "Einsum",
    "GRU",
    "Gemm",
    "LSTM",
    "MatMul",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
    "RNN",
    "STFT",
];

pub(super) fn is_compiled(stage: usize) -> bool {
    stage % 2 == 1
}

/// Which node makes and which read each value.
struct Edges {
    makers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
    is_output: Vec<bool>,
}

impl Edges {
    fn of(Offered { program, .. }: &Offered) -> Self {
        let count = program.values.len();
        let (makers, readers) = (vec![None; count], vec![Vec::new(); count]);
        let mut edges = Self { makers, readers, is_output: vec![false; count] };
        for (index, node) in program.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| edges.makers[output.0] = Some(index));
            node.inputs.iter().flatten().for_each(|input| edges.readers[input.0].push(index));
        }
        program.outputs.iter().for_each(|output| edges.is_output[output.0] = true);
        edges
    }

    fn before(&self, node: &Node) -> impl Iterator<Item = usize> {
        node.inputs.iter().flatten().filter_map(|input| self.makers[input.0])
    }

    fn after(&self, node: &Node) -> impl Iterator<Item = usize> {
        node.outputs.iter().flat_map(|output| &self.readers[output.0]).copied()
    }
}

/// The stage of each node. Afterwards, the accepted nodes of each odd stage are its part.
pub(super) fn assign(
    offered: &mut Offered,
    compiler: Compiler<'_>,
    strict: bool,
) -> Result<Vec<usize>> {
    let (edges, mut stages) = (Edges::of(offered), Vec::<usize>::new());
    // Ops with effects keep their order.
    let (mut waiting, mut last_effect) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (index, node) in offered.program.nodes.iter().enumerate() {
        let earliest = edges.before(node).map(|maker| stages[maker]).max().unwrap_or(0);
        let verdict = &mut offered.verdicts[index];
        // Only the sizes of a part's value should leave it, and not the value.
        let measures = |(position, input): (usize, &Option<_>)| {
            node.op.definition.reads_only_shape(position)
                && input.is_some_and(|input| !offered.program.facts(input).from_shapes)
        };
        if matches!(verdict, Verdict::Shared) && node.inputs.iter().enumerate().any(measures) {
            if is_compiled(earliest) {
                *verdict = Verdict::Accepted;
            } else if compiler.needs_fixed_shapes() {
                *verdict = Verdict::Declined("the host reads shapes".into(), true);
            }
        }
        stages.push(match verdict {
            Verdict::Accepted => earliest | 1,
            Verdict::Shared => earliest,
            Verdict::Declined(..) if !node.op.definition.pure => {
                last_effect = last_effect.max(earliest.next_multiple_of(2));
                last_effect
            }
            Verdict::Declined(..) => earliest.next_multiple_of(2),
        });
        if is_compiled(stages[index]) {
            waiting.entry(stages[index]).or_default().push(index);
        }
    }
    while let Some((stage, nodes)) = waiting.pop_first() {
        for group in groups(offered, &edges, &stages, &nodes) {
            let nodes = || group.iter().map(|&index| &offered.program.nodes[index]);
            let readers = nodes().flat_map(|node| edges.after(node)).map(|it| stages[it]);
            let next = readers.filter(|&other| other != stage).min();
            if nodes().any(is_heavy) {
                continue;
            }
            if let Some(next) = next.filter(|&it| is_compiled(it) && group.len() <= MOST_DELAYED) {
                group.iter().for_each(|&index| stages[index] = next);
                waiting.entry(next).or_default().extend(group);
            } else if !is_worthwhile(offered, &edges, &group, compiler, strict)? {
                let reason = "its part is too small to be worth the transfers".into();
                let declined = Verdict::Declined(reason, false);
                for index in group {
                    if matches!(offered.verdicts[index], Verdict::Accepted) {
                        offered.verdicts[index] = declined.clone();
                    }
                }
            }
        }
    }
    Ok(stages)
}

/// Splits the nodes of one stage into groups that pass no value to each other.
fn groups(offered: &Offered, edges: &Edges, stages: &[usize], nodes: &[usize]) -> Vec<Vec<usize>> {
    let (mut seen, mut groups) = (HashSet::new(), Vec::new());
    for &start in nodes {
        let (mut group, mut next) = (Vec::from_iter(seen.insert(start).then_some(start)), 0);
        while let Some(&index) = group.get(next) {
            let node = &offered.program.nodes[index];
            let neighbours = edges.before(node).chain(edges.after(node));
            group.extend(neighbours.filter(|&it| stages[it] == stages[start] && seen.insert(it)));
            next += 1;
        }
        groups.extend((!group.is_empty()).then_some(group));
    }
    groups
}

fn is_heavy(node: &Node) -> bool {
    node.op.definition.custom.is_some() || HEAVY.iter().any(|name| node.op.is(name))
}

/// Whether a group with no heavy op is better compiled than left to kernels and the CPU.
fn is_worthwhile(
    Offered { program, verdicts, .. }: &Offered,
    edges: &Edges,
    group: &[usize],
    compiler: Compiler<'_>,
    strict: bool,
) -> Result<bool> {
    let members = group.iter().filter(|&&index| matches!(verdicts[index], Verdict::Accepted));
    let members = members.map(|&index| &program.nodes[index]);
    let (mut work, mut needs_compiler) = (0, false);
    for node in members.filter(|node| !program.facts(node.outputs[0]).from_shapes) {
        let definition = &node.op.definition;
        let is_view = matches!(definition.action, Action::Reshape | Action::View(_));
        work += isize::from(node.op.numerics() != Numerics::Moves);
        let is_free = node.op.is("Identity") || is_view && runs_on(compiler.device, program, node)?;
        needs_compiler |= !is_free;
    }
    if !needs_compiler || strict {
        return Ok(needs_compiler);
    }
    let inside: HashSet<_> = group.iter().copied().collect();
    let is_on_cpu = |index: usize| matches!(verdicts[index], Verdict::Declined(_, false));
    let (mut read, mut added) = (HashSet::new(), 0);
    for node in group.iter().map(|&index| &program.nodes[index]) {
        let data = |value: &&_| !program.facts(**value).from_shapes;
        for input in node.inputs.iter().flatten().filter(data).filter(|&&it| read.insert(it)) {
            added += match edges.makers[input.0] {
                Some(maker) if inside.contains(&maker) => 0,
                Some(maker) if is_on_cpu(maker) => 1,
                _ => -1,
            };
        }
        for output in node.outputs.iter().filter(data) {
            let readers = || edges.readers[output.0].iter().filter(|it| !inside.contains(it));
            added += isize::from(readers().any(|&it| is_on_cpu(it)));
            added -= isize::from(edges.is_output[output.0] || readers().any(|&it| !is_on_cpu(it)));
        }
    }
    Ok(work >= OPS_PER_TRANSFER * added)
}
