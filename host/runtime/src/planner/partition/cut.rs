//! Cuts each stage's part out of a program, and puts one node in its place.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::{Offered, Verdict};
use crate::Result;
use crate::kernels::Part;
use crate::ops::{Action, Node, Op, Program, Value};

/// How many copies of shared nodes the parts may have in all, for each node of the program.
const COPIES_PER_NODE: usize = 4;

/// A part that runs; or why its nodes must stay in the program.
type Compiled = Result<Arc<dyn Part>, Arc<str>>;

/// `compile` gets each part as a program, and which of its inputs are sizes that the host has read.
pub(super) fn cut(
    Offered { mut program, verdicts, .. }: Offered,
    stages: &[usize],
    mut compile: impl FnMut(Program, &[bool]) -> Result<Compiled>,
) -> Result<Program> {
    let nodes = std::mem::take(&mut program.nodes);
    let mut makers = vec![None; program.values.len()];
    let mut by_stage = BTreeMap::<_, Vec<_>>::new();
    for (index, node) in nodes.iter().enumerate() {
        node.outputs.iter().for_each(|output| makers[output.0] = Some(index));
        by_stage.entry(stages[index]).or_default().push(index);
    }
    let is_member = |index: &usize| matches!(verdicts[*index], Verdict::Accepted);
    let reads = |index: usize| nodes[index].inputs.iter().flatten().copied();
    // Some nodes and the shared ones that they read, in order; and what those read from elsewhere.
    // Once the parts have copied too much, the one of a `stage` reads earlier arithmetic as an input.
    let mut copies_left = COPIES_PER_NODE * nodes.len();
    let mut close = |own: Vec<usize>, mut wanted: Vec<Value>, stage: Option<usize>| {
        let may_copy = copies_left > 0;
        let is_copied = |maker: usize| {
            let is_needed = || {
                stage.is_none_or(|stage| stages[maker] == stage)
                    || !program.facts(nodes[maker].outputs[0]).from_shapes
            };
            matches!(verdicts[maker], Verdict::Shared) && (may_copy || is_needed())
        };
        wanted.extend(own.iter().flat_map(|&index| reads(index)));
        let (mut all, mut inputs) = (BTreeSet::from_iter(own), BTreeSet::new());
        while let Some(value) = wanted.pop() {
            match makers[value.0] {
                Some(maker) if all.contains(&maker) => {}
                Some(maker) if is_copied(maker) => {
                    copies_left = copies_left.saturating_sub(1);
                    all.insert(maker);
                    wanted.extend(reads(maker));
                }
                _ if program.facts(value).constant.is_some() => {}
                _ => _ = inputs.insert(value.0),
            }
        }
        (all, inputs.into_iter().map(Value).collect::<Vec<_>>())
    };
    let members = |all: &Vec<usize>| all.iter().copied().filter(is_member).collect();
    let parts: Vec<_> =
        by_stage.iter().map(|(&stage, all)| close(members(all), vec![], Some(stage))).collect();
    let declined = (0..nodes.len()).filter(|&it| matches!(verdicts[it], Verdict::Declined(..)));
    let read = parts.iter().flat_map(|(_, inputs)| inputs).chain(&program.outputs);
    let (_, crossing) = close(declined.collect(), read.copied().collect(), None);
    let mut crosses = vec![false; program.values.len()];
    crossing.into_iter().for_each(|value| crosses[value.0] = true);

    for (stage, (part, inputs)) in by_stage.into_values().zip(parts) {
        let made = stage.iter().filter(|it| is_member(it)).flat_map(|&it| &nodes[it].outputs);
        let outputs: Vec<_> = made.copied().filter(|output| crosses[output.0]).collect();
        let part: Vec<_> = part.into_iter().map(|index| &nodes[index]).collect();
        // A part that reads no input is left to be folded.
        let mut outcome: Option<Compiled> = None;
        if !inputs.is_empty() && !outputs.is_empty() {
            let is_size = |input: &Value| {
                makers[input.0].is_some_and(|maker| {
                    matches!(nodes[maker].op.definition.action, Action::Describe(_))
                        || matches!(verdicts[maker], Verdict::Shared)
                })
            };
            let on_host: Vec<_> = inputs.iter().map(is_size).collect();
            outcome = Some(compile(extract(&program, &part, &inputs, &outputs), &on_host)?);
            if let Some(Ok(runner)) = &outcome {
                let facts = outputs.iter().map(|&output| program.facts(output).clone()).collect();
                let on_host = on_host.iter().map(|&is_size| is_size && runner.reads_sizes());
                program.nodes.push(Node {
                    op: Op::part(on_host, facts, Arc::clone(runner))?,
                    inputs: inputs.into_iter().map(Some).collect(),
                    outputs: outputs.into(),
                    origins: part.iter().flat_map(|node| node.origins.iter().copied()).collect(),
                });
            }
        }
        for index in stage {
            let reason = match (&verdicts[index], &outcome) {
                (Verdict::Accepted, Some(Ok(_))) => continue,
                (Verdict::Accepted, Some(Err(reason))) | (Verdict::Declined(reason, false), _) => {
                    Some(reason)
                }
                _ => None,
            };
            for (&origin, reason) in nodes[index].origins.iter().zip(reason.into_iter().cycle()) {
                program.declined.entry(origin).or_insert_with(|| Arc::clone(reason));
            }
            program.nodes.push(nodes[index].clone());
        }
    }
    program.prune();
    Ok(program)
}

/// Some of a program's nodes, as a program with only their values.
fn extract(program: &Program, nodes: &[&Node], inputs: &[Value], outputs: &[Value]) -> Program {
    let (mut part, mut known) = (Program::default(), HashMap::new());
    let mut own = |value: Value| {
        *known.entry(value).or_insert_with(|| {
            part.values.push(program.facts(value).clone());
            Value(part.values.len() - 1)
        })
    };
    part.inputs = inputs.iter().copied().map(&mut own).collect();
    for &node in nodes {
        let inputs = node.inputs.iter().map(|input| input.map(&mut own)).collect();
        let outputs = node.outputs.iter().copied().map(&mut own).collect();
        part.nodes.push(Node { inputs, outputs, ..node.clone() });
    }
    part.outputs = outputs.iter().copied().map(own).collect();
    part
}
