//! Replaces runs of nodes with one op, by a table of rules. Every replacement is right for all values
//! of the sizes that are not known yet.

mod angles;
mod attention;
mod coding;
mod composites;
mod epilogue;
mod grouped_heads;
mod matcher;
mod pattern;
mod quantized;
mod rotary;
mod scaling;
mod sizes;
mod subgraph;
mod views;

use std::collections::HashMap;
use std::sync::LazyLock;

use self::matcher::{Match, UseDef};
use self::pattern::Pattern;
use self::subgraph::Subgraph;
use crate::kernels::{Target, has_kernel, runs_on, widen_runs};
use crate::ops::{self, Node, Op, Program, Site, Value};
use crate::{Array, Attribute, Result};

struct Rule {
    name: &'static str,
    pattern: Pattern,
    /// What a match becomes, if it passes the tests that a pattern cannot state.
    rewrite: fn(&Match<'_>) -> Option<Replacement>,
}

/// Each pass goes through the nodes in order, and tries each of its rules at each. So a rule sees
/// what that pass has made of earlier nodes.
struct Table {
    /// These change results, so they apply on every device, whatever else reads their nodes.
    corrections: Vec<Rule>,
    /// These come before any fusion that would take the same nodes as floats.
    quantized: [Vec<Rule>; 2],
    fusions: [Vec<Rule>; 3],
}

static RULES: LazyLock<Table> = LazyLock::new(|| {
    let rule = |name, pattern, rewrite| Rule { name, pattern, rewrite };
    Table {
        corrections: vec![rule("atan2", angles::pattern(), angles::rewrite)],
        quantized: [
            vec![
                rule("quantised product", quantized::product_pattern(), quantized::product),
                rule("quantised arithmetic", quantized::binary_pattern(), quantized::binary),
                rule("moved bytes", quantized::moved_pattern(), quantized::moved),
                rule("shape of bytes", quantized::shape_pattern(), quantized::shape),
            ],
            vec![
                rule("product of bytes", quantized::dequantized_pattern(), quantized::dequantized),
                rule("scaled sums", quantized::scaled_pattern(), quantized::scaled),
            ],
        ],
        fusions: [
            vec![rule("scaled convolution", scaling::pattern(), scaling::rewrite)],
            // Activations come first, so that a product can take them in.
            vec![
                rule("GELU", composites::gelu_pattern(), composites::gelu),
                rule(
                    "layer normalisation",
                    composites::layer_norm_pattern(),
                    composites::layer_norm,
                ),
                rule("log-softmax", composites::log_softmax_pattern(), composites::log_softmax),
                rule("RMS normalisation", composites::rms_norm_pattern(), composites::rms_norm),
                rule("rotary embedding", rotary::pattern(), rotary::rewrite),
                rule(
                    "batched transpose",
                    views::batched_transpose_pattern(),
                    views::batched_transpose,
                ),
                rule("attention", attention::pattern(), attention::rewrite),
                rule("attention in parts", attention::form_pattern(), attention::taken_apart),
            ],
            vec![
                rule("grouped heads", attention::form_pattern(), grouped_heads::rewrite),
                rule("shape of a repeat", grouped_heads::shape_pattern(), grouped_heads::shape),
                rule("check of a repeat", grouped_heads::check_pattern(), grouped_heads::check),
                rule("two transposes", views::transposes_pattern(), views::transposes),
                rule("bias or residual", epilogue::addend_pattern(), epilogue::addend),
                rule("activation", epilogue::activation_pattern(), epilogue::activation),
            ],
        ],
    }
});

/// What takes the place of a match's last node.
enum Replacement {
    /// This op, on any device.
    Always(Result<Op>, Vec<Option<Value>>),
    /// This op, where it serves.
    Fused(Fused),
    /// This convolution, with a value for each channel folded into its weights.
    Scaled(Node, Array),
    /// These nodes, where they serve.
    Subgraph(Subgraph),
    /// Nothing, since its result is this value.
    Same(Value),
}

struct Fused {
    op: &'static str,
    attributes: Vec<(&'static str, Attribute)>,
    inputs: Vec<Option<Value>>,
    /// It is more exact than the match even when it is widened or decomposed, so it needs no kernel.
    is_more_exact: bool,
}

/// The rewrites that are for the result's sake, and not for speed.
pub(super) fn correct(program: &mut Program, device: &Target) -> Result<()> {
    pass(program, device, &RULES.corrections, false)
}

pub(super) fn fuse(program: &mut Program, device: &Target) -> Result<()> {
    let fuse =
        |program: &mut _| RULES.fusions.iter().try_for_each(|it| pass(program, device, it, true));
    correct(program, device)?;
    if program.nodes.iter().any(|it| it.op.is("DequantizeLinear") || it.op.is("MatMulInteger")) {
        RULES.quantized.iter().try_for_each(|rules| pass(program, device, rules, true))?;
    }
    program.values.iter_mut().for_each(|facts| facts.codes = None);
    // What the device can fuse in 16 bits stays so. What is widened may then fuse in `float32`.
    fuse(program)?;
    if widen_runs(program, device)? {
        fuse(program)?;
    }
    Ok(())
}

fn pass(program: &mut Program, device: &Target, rules: &[Rule], is_exclusive: bool) -> Result<()> {
    let (chains, given) = (UseDef::of(program), program.values.len());
    // The chains go by index, so what is added or passed over waits for the end of the pass.
    let (mut added, mut same) = (HashMap::new(), HashMap::new());
    for index in 0..program.nodes.len() {
        let last = &program.nodes[index];
        let found = rules.iter().find_map(|rule| {
            matcher::find((program, &chains), &rule.pattern, last, |found| {
                let replacement =
                    (!is_exclusive || found.is_exclusive()).then(|| (rule.rewrite)(found));
                Some((rule.name, replacement??, found.nodes()))
            })
        });
        let Some((name, replacement, parts)) = found else { continue };
        let node = match replacement {
            Replacement::Always(op, inputs) => {
                op.map(|op| Some(Node { op, inputs, ..last.clone() }))
            }
            Replacement::Fused(fused) => fused.node(program, &parts, device),
            Replacement::Scaled(convolution, values) => {
                scaling::fold(program, device, (convolution, index), &values, given)
            }
            Replacement::Subgraph(subgraph) => {
                let nodes = subgraph.nodes(program, &parts, device);
                nodes.map(|nodes| added.entry(index).or_insert(nodes).pop())
            }
            Replacement::Same(value) => {
                same.insert(last.outputs[0], *same.get(&value).unwrap_or(&value));
                Ok(None)
            }
        };
        if let Some(node) = node.map_err(|error| error.context(format_args!("the {name} rule")))? {
            program.nodes[index] = node;
        }
    }
    let nodes = std::mem::take(&mut program.nodes).into_iter().enumerate();
    let with_added = |(index, node)| added.remove(&index).into_iter().flatten().chain([node]);
    program.nodes = nodes.flat_map(with_added).collect();
    for input in program.nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().flatten()) {
        *input = *same.get(input).unwrap_or(input);
    }
    program.prune();
    Ok(())
}

impl Fused {
    /// The node that does the work of `parts`, if the device has a kernel for it; or if the CPU has,
    /// and would run all the parts.
    fn node(self, program: &Program, parts: &[usize], device: &Target) -> Result<Option<Node>> {
        let parts = || parts.iter().map(|&index| &program.nodes[index]);
        let outputs = parts().next_back().expect("a match has a node").outputs.clone();
        let op = Op::new(ops::builtin(self.op), &self.attributes, 1)?;
        let fits = program.operands(&self.inputs).is_some_and(|inputs| {
            (op.definition.infer)(&Site { op: &op, inputs: &inputs }).is_ok()
        });
        if !fits || program.facts(outputs[0]).from_shapes {
            return Ok(None);
        }
        let origins = parts().flat_map(|part| part.origins.iter().copied()).collect();
        let node = Node { op, inputs: self.inputs, outputs, origins };
        let serves = if self.is_more_exact { runs_on } else { has_kernel };
        if serves(device, program, &node)? {
            return Ok(Some(node));
        }
        if !has_kernel(device.cpu(), program, &node)? {
            return Ok(None);
        }
        for part in parts() {
            if runs_on(device, program, part)? {
                return Ok(None);
            }
        }
        Ok(Some(node))
    }
}
