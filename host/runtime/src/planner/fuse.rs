//! Replaces runs of nodes with one op, where a kernel accepts that op. Every replacement is right
//! for all values of the sizes that are not known yet.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use crate::dispatch::{has_kernel, runs_on};
use crate::ops::{self, Node, Op, Program, Site, Value};
use crate::tensor::shape::{self, UNKNOWN};
use crate::{Attribute, Device, Result};

/// One op that does the work of a node and of `inner`, the nodes that lead only to it.
struct Match {
    op: &'static str,
    attributes: Vec<(&'static str, Attribute)>,
    inputs: Vec<Option<Value>>,
    inner: Vec<usize>,
}

struct Graph<'a> {
    program: &'a Program,
    /// The node that makes each value.
    makers: &'a [Option<usize>],
    /// How many inputs and model outputs each value is.
    uses: &'a [usize],
}

pub(super) fn fuse(program: &mut Program, device: &Device) -> Result<()> {
    // Activations first, so that a product can take them in.
    for pattern in [gelu, layer_norm, epilogue] {
        let (mut makers, mut uses) =
            (vec![None; program.values.len()], vec![0; program.values.len()]);
        for (index, node) in program.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| makers[output.0] = Some(index));
            node.inputs.iter().flatten().for_each(|input| uses[input.0] += 1);
        }
        program.outputs.iter().for_each(|output| uses[output.0] += 1);
        for index in 0..program.nodes.len() {
            let last = &program.nodes[index];
            let candidate = !program.facts(last.outputs[0]).from_shapes;
            let Some(found) = candidate
                .then(|| pattern(&Graph { program, makers: &makers, uses: &uses }, last))
                .flatten()
            else {
                continue;
            };
            if let Some(node) = replacement(program, last, found, device)? {
                program.nodes[index] = node;
            }
        }
        program.prune();
    }
    Ok(())
}

/// The fused node, if the device has a kernel for it; or if the CPU has, and would run all the parts.
fn replacement(
    program: &Program,
    last: &Node,
    found: Match,
    device: &Device,
) -> Result<Option<Node>> {
    let parts = || found.inner.iter().map(|&index| &program.nodes[index]).chain([last]);
    let op = Op::new(ops::builtin(found.op), &found.attributes, 1)?;
    let fits = program
        .operands(&found.inputs)
        .is_some_and(|inputs| (op.definition.infer)(&Site { op: &op, inputs: &inputs }).is_ok());
    let origins = parts().flat_map(|part| part.origins.iter().copied()).collect();
    let node = Node { op, inputs: found.inputs.clone(), outputs: last.outputs.clone(), origins };
    if !fits {
        return Ok(None);
    }
    if has_kernel(device, program, &node)? {
        return Ok(Some(node));
    }
    for part in parts() {
        if runs_on(device, program, part)? {
            return Ok(None);
        }
    }
    Ok(has_kernel(device.cpu(), program, &node)?.then_some(node))
}

/// The two inputs of a binary node, in both orders.
fn either_way(node: &Node) -> impl Iterator<Item = (Value, Value)> + use<> {
    pair(node).into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
}

fn pair(node: &Node) -> Option<(Value, Value)> {
    if let [Some(a), Some(b)] = node.inputs[..] { Some((a, b)) } else { None }
}

impl Graph<'_> {
    /// The node that makes `value`, and its index, if `value` has exactly this many uses.
    fn maker(&self, value: Value, uses: usize) -> Option<(usize, &Node)> {
        let index = self.makers[value.0].filter(|_| self.uses[value.0] == uses)?;
        Some((index, &self.program.nodes[index]))
    }

    /// The node of this op that makes `value`, if nothing else uses `value`.
    fn only(&self, value: Value, op: &str) -> Option<(usize, &Node)> {
        self.maker(value, 1).filter(|(_, node)| node.op.is(op))
    }

    fn shape(&self, value: Value) -> Option<&[i64]> {
        self.program.facts(value).ty.as_ref().map(|ty| &ty.shape[..])
    }

    /// The value of a constant with one element, which broadcasts to `x` without changing its shape.
    fn number(&self, value: Value, x: Value) -> Option<f64> {
        let array = self.program.facts(value).constant.as_ref()?;
        (shape::product(array.shape()) == 1 && array.shape().len() <= self.shape(x)?.len())
            .then(|| array.to_f64()[0])
    }

    /// Whether `value` is such a constant, and is `expected` as `float32` holds it.
    fn is(&self, value: Value, expected: f64, x: Value) -> bool {
        self.number(value, x).is_some_and(|number| (number - expected).abs() <= expected * 1e-7)
    }

    /// Whether `value` is a constant vector as long as the last axis of `x`.
    fn is_row(&self, value: Value, x: Value) -> bool {
        let row = self.program.facts(value).constant.as_ref().map(|array| array.shape());
        self.shape(x).and_then(<[_]>::last).is_some_and(|&length| row == Some(&[length]))
    }

    /// The node and the input of a mean over the last axis alone.
    fn row_mean(&self, value: Value) -> Option<(usize, Value)> {
        let (index, node) = self.only(value, "ReduceMean")?;
        let (x, axes) = pair(node)?;
        let axes = self.program.facts(axes).constant.as_ref()?.to_indices().ok()?;
        let last = axes[..] == [-1] || axes[..] == [self.shape(x)?.len() as i64 - 1];
        (last && node.op.int("keepdims") != 0).then_some((index, x))
    }
}

/// x × (1 + erf(x / √2)) × ½, with its factors in any order.
fn gelu(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let gate = |value: Value, x: Value| {
        let (add, sum) = graph.only(value, "Add")?;
        let (curve, _) = either_way(sum).find(|&(_, one)| graph.is(one, 1.0, x))?;
        let (erf, curve) = graph.only(curve, "Erf")?;
        let (scale, scaled) = graph.maker(curve.inputs[0]?, 1)?;
        let divides = scaled.op.is("Div")
            && pair(scaled).is_some_and(|(a, b)| a == x && graph.is(b, SQRT_2, x));
        let multiplies = scaled.op.is("Mul")
            && either_way(scaled).any(|(a, b)| a == x && graph.is(b, FRAC_1_SQRT_2, x));
        (divides || multiplies).then_some([add, erf, scale])
    };
    either_way(last).filter(|_| last.op.is("Mul")).find_map(|(product, third)| {
        let (mul, product) = graph.only(product, "Mul")?;
        let orders =
            either_way(product).flat_map(|(a, b)| [[a, b, third], [a, third, b], [third, a, b]]);
        orders.into_iter().find_map(|[x, gated, half]| {
            let inner = gate(gated, x).filter(|_| graph.is(half, 0.5, x))?;
            Some(Match {
                op: "Gelu",
                attributes: vec![],
                inputs: vec![Some(x)],
                inner: [&[mul], &inner[..]].concat(),
            })
        })
    })
}

/// d / √(mean(d²) + ε) × scale + bias, where d = x − mean(x), over the last axis.
fn layer_norm(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let (scaled, bias) =
        either_way(last).find(|&(scaled, bias)| last.op.is("Add") && graph.is_row(bias, scaled))?;
    let (mul, scaled) = graph.only(scaled, "Mul")?;
    let (normalized, scale) =
        either_way(scaled).find(|&(normalized, scale)| graph.is_row(scale, normalized))?;
    let (div, normalized) = graph.only(normalized, "Div")?;
    let (centred, deviation) = pair(normalized)?;
    let (sqrt, deviation) = graph.only(deviation, "Sqrt")?;
    let (add, padded) = graph.only(deviation.inputs[0]?, "Add")?;
    let (variance, epsilon) = either_way(padded)
        .find_map(|(variance, small)| Some((variance, graph.number(small, centred)?)))?;
    let (second_mean, square) = graph.row_mean(variance)?;
    let (squaring, square) = graph.maker(square, 1)?;
    let uses = match pair(square)? {
        (base, exponent)
            if square.op.is("Pow") && base == centred && graph.is(exponent, 2.0, centred) =>
        {
            2
        }
        factors if square.op.is("Mul") && factors == (centred, centred) => 3,
        _ => return None,
    };
    let (sub, difference) = graph.maker(centred, uses).filter(|(_, node)| node.op.is("Sub"))?;
    let (x, mean) = pair(difference)?;
    let (first_mean, _) =
        graph.row_mean(mean).filter(|&(_, of)| of == x && graph.is_row(bias, x))?;
    Some(Match {
        op: "LayerNormalization",
        attributes: vec![("epsilon", epsilon.into())],
        inputs: [x, scale, bias].map(Some).into(),
        inner: vec![first_mean, sub, squaring, second_mean, add, sqrt, div, mul],
    })
}

/// A bias, a residual or an activation that follows a product with a matrix of known width.
fn epilogue(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let open_product = |value: Value| {
        let (index, node) = graph.maker(value, 1)?;
        let fused =
            node.op.definition.domain == "plugbay" && node.op.definition.name == "FusedMatMul";
        let open =
            node.op.is("MatMul") || fused && node.op.get("activation") == Some(&"none".into());
        // With a width of 1, an addend could broadcast the product sideways.
        let wide = matches!(graph.shape(node.inputs.get(1).copied()??)?, &[_, width] if width > 1);
        let mut inputs = node.inputs.clone();
        inputs.resize(4, None);
        (open && wide).then(|| Match {
            op: "plugbay.FusedMatMul",
            attributes: vec![],
            inputs,
            inner: vec![index],
        })
    };
    let activation = match last.op.definition.name.as_str() {
        _ if !last.op.definition.domain.is_empty() => return None,
        "Relu" => "relu",
        "Gelu" if last.op.get("approximate") == Some(&"none".into()) => "gelu",
        "Gelu" => "gelu_tanh",
        "Add" => {
            return either_way(last).find_map(|(product, addend)| {
                let mut found = open_product(product)?;
                let (own, other) = (graph.shape(product)?, graph.shape(addend)?);
                // An addend that repeats the product's rows would repeat the work of computing them.
                let repeats = own
                    .iter()
                    .rev()
                    .zip(other.iter().rev())
                    .any(|(&own, &other)| own == 1 && other != 1);
                let position =
                    if graph.is_row(addend, product) && found.inputs[2].is_none() { 2 } else { 3 };
                let fits = !repeats && other.len() <= own.len() && own.last() != Some(&UNKNOWN);
                (fits && found.inputs[position].replace(addend).is_none()).then_some(found)
            });
        }
        _ => return None,
    };
    Some(Match {
        attributes: vec![("activation", activation.into())],
        ..open_product(last.inputs[0]?)?
    })
}
