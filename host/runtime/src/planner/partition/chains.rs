//! Quantise chains: an op between DequantizeLinear and QuantizeLinear, which a compiler runs on
//! integers only if it sees them all. So a chain is in one part, or in none.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::Verdict;
use crate::ops::{Node, Program, Value};

/// A node as the model has it, and the nodes that now do its work.
pub(super) struct Written {
    pub node: Node,
    pub pieces: Range<usize>,
}

/// Gives each output that is dequantised, and that is also read, a DequantizeLinear of its own. Only
/// the one for the readers is then shared.
pub(super) fn separate_outputs(program: &mut Program) {
    let (uses, outputs) = (program.uses(), HashSet::<_>::from_iter(program.outputs.clone()));
    let mut renamed = HashMap::new();
    for index in 0..program.nodes.len() {
        let (node, own) = (&program.nodes[index], Value(program.values.len()));
        let y = node.outputs[0];
        if node.op.is("DequantizeLinear") && outputs.contains(&y) && uses[y.0] > 1 {
            program.nodes.push(Node { outputs: [own].into(), ..node.clone() });
            program.values.push(program.facts(y).clone());
            renamed.insert(y, own);
        }
    }
    program.outputs.iter_mut().for_each(|it| *it = renamed.get(it).copied().unwrap_or(*it));
}

/// Declines each chain that is not accepted whole, and gives every part its own dequantising. A
/// QuantizeLinear needs nothing more, since an accepted node joins the part that it reads from.
///
/// `program` still has the outputs that `written` gives it.
pub(super) fn keep_whole(program: &Program, written: &[Written], verdicts: &mut [Verdict]) {
    // One of constants that has no pieces was folded, and its result is a weight like any other.
    let dequantizes = |it: &Written| it.node.op.is("DequantizeLinear") && !it.pieces.is_empty();
    if !written.iter().any(dequantizes) {
        return;
    }
    let mut makers = vec![None; program.values.len()];
    let mut readers = vec![Vec::new(); program.values.len()];
    for it in written {
        it.node.outputs.iter().for_each(|output| makers[output.0] = Some(it));
        it.node.inputs.iter().flatten().for_each(|input| readers[input.0].push(it));
    }
    let readers_of = |it: &Written| {
        it.node.outputs.iter().flat_map(|output| &readers[output.0]).copied().collect::<Vec<_>>()
    };
    for op in written {
        let sources = op.node.inputs.iter().flatten().filter_map(|input| makers[input.0]);
        let sources: Vec<_> = sources.filter(|it| dequantizes(it)).collect();
        if sources.is_empty() {
            continue;
        }
        let mut rest = vec![op];
        if let [activation] = readers_of(op)[..]
            && (activation.node.op.is("Relu") || activation.node.op.is("Clip"))
            && readers_of(activation).iter().any(|it| it.node.op.is("QuantizeLinear"))
        {
            rest.push(activation);
        }
        let results = readers_of(rest[rest.len() - 1]);
        rest.extend(results.into_iter().filter(|it| it.node.op.is("QuantizeLinear")));
        let pieces = |all: &[&Written]| -> Vec<_> {
            let pieces = all.iter().flat_map(|it| it.pieces.clone());
            pieces.filter(|&it| !program.facts(program.nodes[it].outputs[0]).from_shapes).collect()
        };
        let all = [pieces(&sources), pieces(&rest)].concat();
        let reason = all.into_iter().find_map(|piece| match &verdicts[piece] {
            Verdict::Declined(reason, _) => Some(reason.clone()),
            _ => None,
        });
        let Some(reason) = reason else { continue };
        let reason: Arc<str> = match reason.starts_with(IN_A_CHAIN) {
            true => reason,
            false => format!("{IN_A_CHAIN}{reason}").into(),
        };
        for piece in pieces(&rest) {
            if !matches!(verdicts[piece], Verdict::Declined(..)) {
                verdicts[piece] = Verdict::Declined(reason.clone(), false);
            }
        }
    }
    let mut is_output = vec![false; program.values.len()];
    program.outputs.iter().for_each(|output| is_output[output.0] = true);
    for it in written.iter().filter(|it| dequantizes(it) && !is_output[it.node.outputs[0].0]) {
        for verdict in &mut verdicts[it.pieces.clone()] {
            if matches!(verdict, Verdict::Accepted) {
                *verdict = Verdict::Shared;
            }
        }
    }
}

const IN_A_CHAIN: &str = "its quantise chain is not compiled, since ";
