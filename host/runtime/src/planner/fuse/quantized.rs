//! Quantise chains, and the products of dynamic quantisation, as ops on the bytes themselves.

use super::coding::{Coded, Coding, Ending};
use super::matcher::Match;
use super::pattern::{Pattern, any, made_by, unary};
use super::subgraph::{Need, Subgraph};
use super::{Fused, Replacement};
use crate::ops::{Action, Builder, Node, Op, Value, builtin, convolving};
use crate::tensor::shape;
use crate::{Array, DType};

pub(super) const SCALED: &str = "plugbay.ScaledMatMul";
const BINARY: &str = "plugbay.QLinearBinary";

/// The most terms whose sum is sure to fit in 32 bits. The floats that they stand for never wrap.
const MOST_TERMS: i64 = i32::MAX as i64 / (255 * 255);
/// How many steps of the result may be lost by rounding a bias to a whole sum. That is no more than
/// `float32` loses anyway.
const BIAS_ERROR: f64 = 1e-4;
/// The most ops in a row that bytes are moved by.
const MOST_MOVES: usize = 4;

/// The factors of a product or a convolution.
struct Factors {
    x: Coded,
    w: Coded,
    /// What 1 in a sum stands for: for each column or filter, or for all.
    units: Vec<f32>,
    terms: i64,
}

impl Factors {
    fn of(found: &Match<'_>, node: &Node) -> Option<Self> {
        let (x, w) = (Coded::of(found, node.inputs[0]?)?, Coded::of(found, node.inputs[1]?)?);
        let (terms, axis) = match *found.shape(node.inputs[1]?)? {
            [_, ref filter @ ..] if node.op.is("Conv") => (shape::product(filter), 0),
            [ref batch @ .., terms, _] => (terms, batch.len() + 1),
            _ => return None,
        };
        let units: Vec<_> =
            w.coding.scales.iter().map(|scale| x.coding.scales[0] * scale).collect();
        let fits = x.axis.is_none()
            && w.axis.is_none_or(|own| own == axis)
            && (1..=MOST_TERMS).contains(&terms)
            && units.iter().all(|unit| unit.is_normal());
        fits.then_some(Self { x, w, units, terms })
    }

    /// Whether the factor from a sum to the steps of the result is an ordinary number.
    fn suit(&self, result: &Coding) -> bool {
        self.units.iter().all(|unit| (unit / result.scales[0]).is_normal())
    }

    /// A bias in the units of the sums, if it is whole and no sum can then wrap.
    fn whole(&self, bias: &Array, result: &Coding) -> Option<Array> {
        let whole = |(filter, (bias, &unit)): (usize, (f64, &f32))| {
            let sum = (bias / f64::from(unit)).round();
            let lost = (sum * f64::from(unit) - bias).abs() - bias.abs() * f64::from(f32::EPSILON);
            // A quantiser gives a dead filter a scale that makes its bias nearly fill 32 bits.
            let fits = |weights: f64| sum.abs() + 255.0 * weights <= f64::from(i32::MAX);
            let fits = fits(255.0 * self.terms as f64) || self.w.weight(filter).is_some_and(fits);
            (fits && lost <= BIAS_ERROR * f64::from(result.scales[0])).then_some(sum as i32)
        };
        let sums = bias.numbers().zip(self.units.iter().cycle()).enumerate().map(whole);
        sums.collect::<Option<Vec<_>>>().map(Array::vector)
    }
}

/// The nodes that dequantise the first two inputs.
fn sources(node: &Node) -> Vec<Value> {
    node.inputs.iter().take(2).flatten().copied().collect()
}

pub(super) fn product_pattern() -> Pattern {
    Ending::pattern(made_by("Conv") | made_by("MatMul"))
}

pub(super) fn product(found: &Match<'_>) -> Option<Replacement> {
    let (node, ending) = (found.node("y")?, Ending::of(found)?);
    let factors = Factors::of(found, node).filter(|it| it.suit(&ending.coding))?;
    let (op, attributes) = match node.op.is("Conv") {
        true => ("QLinearConv", convolving(&node.op)),
        false => ("QLinearMatMul", vec![]),
    };
    let bias = match node.inputs.get(2) {
        Some(&bias) => Some(factors.whole(found.constant(bias?)?, &ending.coding)?),
        None => None,
    };
    let write = move |b: &mut Builder<'_>| {
        let mut inputs = [factors.x.inputs(b)?, factors.w.inputs(b)?].concat();
        inputs.extend(ending.coding.inputs(b));
        inputs.extend(bias.map(|bias| b.constant(bias)));
        b.call_with(op, &inputs, &attributes).and_then(|y| ending.clamp(b, y))
    };
    Some(Subgraph::new(Need::Kernel(op), write).absorbing(found, sources(node)).into())
}

pub(super) fn binary_pattern() -> Pattern {
    Ending::pattern(made_by("Add") | made_by("Sub") | made_by("Mul"))
}

pub(super) fn binary(found: &Match<'_>) -> Option<Replacement> {
    let (node, ending) = (found.node("y")?, Ending::of(found)?);
    let whole = |input: Option<Value>| Coded::of(found, input?).filter(|it| it.axis.is_none());
    let (left, right) = (whole(node.inputs[0])?, whole(node.inputs[1])?);
    let attributes = [("operation", node.op.definition.name.as_str().into())];
    let write = move |b: &mut Builder<'_>| {
        let mut inputs = [left.inputs(b)?, right.inputs(b)?].concat();
        inputs.extend(ending.coding.inputs(b));
        b.call_with(BINARY, &inputs, &attributes).and_then(|y| ending.clamp(b, y))
    };
    Some(Subgraph::new(Need::Kernel(BINARY), write).absorbing(found, sources(node)).into())
}

pub(super) fn moved_pattern() -> Pattern {
    Ending::pattern(any("y"))
}

/// Ops that only choose among the elements of their first input, between two conversions that undo
/// each other.
pub(super) fn moved(found: &Match<'_>) -> Option<Replacement> {
    let (ending, mut values) = (Ending::of(found)?, vec![found.get("y")?]);
    let (mut moves, mut need) = (Vec::<Node>::new(), Need::NoFallback);
    let x = loop {
        let value = values[moves.len()];
        if let Some(x) = Coded::of(found, value) {
            break x;
        }
        let node =
            found.maker(value).filter(|it| it.outputs.len() == 1 && moves.len() < MOST_MOVES)?;
        if !matches!(node.op.definition.action, Action::Reshape | Action::View(_)) {
            need = Need::Kernel(["MaxPool", "Gather"].into_iter().find(|name| node.op.is(name))?);
        }
        values.push(node.inputs[0].filter(|&x| found.dtype(x) == found.dtype(value))?);
        moves.push(node.clone());
    };
    (x.coding == ending.coding).then_some(())?;
    if let Some(same) = x.value().filter(|_| moves.is_empty() && !ending.clamps()) {
        return Some(Replacement::Same(same));
    }
    let write = move |b: &mut Builder<'_>| {
        let [mut y, ..] = x.inputs(b)?;
        for Node { op, mut inputs, .. } in moves.into_iter().rev() {
            inputs[0] = Some(y);
            y = b.apply(op, &inputs)?[0];
        }
        ending.clamp(b, y)
    };
    Some(Subgraph::new(need, write).absorbing(found, values).into())
}

pub(super) fn shape_pattern() -> Pattern {
    made_by("Shape")
}

/// Floats that only a Shape reads need not be made.
pub(super) fn shape(found: &Match<'_>) -> Option<Replacement> {
    let Node { op, inputs, .. } = found.last();
    let source = found.maker(inputs[0]?).filter(|node| node.op.is("DequantizeLinear"))?;
    Some(Replacement::Always(Ok(op.clone()), vec![source.inputs[0]]))
}

pub(super) fn dequantized_pattern() -> Pattern {
    made_by("Conv") | made_by("MatMul")
}

/// A product or a convolution that no QuantizeLinear follows, or whose bias is not whole.
pub(super) fn dequantized(found: &Match<'_>) -> Option<Replacement> {
    let node = found.last();
    let Factors { x, w, units, .. } = Factors::of(found, node)?;
    let (bias, rank) = (node.inputs.get(2).copied().flatten(), found.shape(node.inputs[1]?)?.len());
    let attributes = node.op.is("Conv").then(|| convolving(&node.op));
    let need = if attributes.is_some() { "ConvInteger" } else { SCALED };
    let write = move |b: &mut Builder<'_>| {
        let ([x, _, x_zero], [w, _, w_zero]) = (x.inputs(b)?, w.inputs(b)?);
        let units = b.constant(Array::vector(units));
        let Some(attributes) = attributes else {
            let inputs = [Some(x), Some(w), None, None, Some(units), Some(x_zero), Some(w_zero)];
            return Ok(b.apply(Op::new::<&str>(builtin(SCALED), &[], 1)?, &inputs)?[0]);
        };
        let sums = b.call_with(need, &[x, w, x_zero, w_zero], &attributes)?;
        let y = b.call("DequantizeLinear", &[sums, units])?;
        let Some(bias) = bias else { return Ok(y) };
        b.with_axes(bias, 1, rank - 2).and_then(|bias| b.call("Add", &[y, bias]))
    };
    Some(Subgraph::new(Need::Kernel(need), write).absorbing(found, sources(node)).into())
}

pub(super) fn scaled_pattern() -> Pattern {
    unary("Cast", made_by("MatMulInteger").named("sums")) * any("scale")
}

pub(super) fn scaled(found: &Match<'_>) -> Option<Replacement> {
    let (given, scale) = (&found.node("sums")?.inputs, found.get("scale")?);
    let &[_, columns @ 1..=i64::MAX] = found.shape(given[1]?)? else { return None };
    let zeros = [2, 3].map(|index| given.get(index).copied().flatten());
    // Whatever else the two ops would broadcast is left to them.
    let is_list = |value: Option<Value>, count: i64| {
        value.is_none_or(|it| {
            found.shape(it).is_some_and(|own| matches!(own, [] | [1]) || own == [count])
        })
    };
    let fits = found.dtype(scale) == Some(DType::F32)
        && is_list(Some(scale), columns)
        && is_list(zeros[0], 1)
        && is_list(zeros[1], columns);
    let mut inputs = vec![given[0], given[1], None, None, Some(scale), zeros[0], zeros[1]];
    while inputs.pop_if(|last| last.is_none()).is_some() {}
    fits.then_some(Replacement::Fused(Fused {
        op: SCALED,
        attributes: vec![],
        inputs,
        is_more_exact: false,
    }))
}
