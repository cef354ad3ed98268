//! Attention, as exporters spell it: two products with a softmax between them.

use super::Replacement;
use super::matcher::Match;
use super::pattern::{Pattern, any, binary, made_by, select, unary};
use super::subgraph::{Need, Subgraph};
use crate::Result;
use crate::ops::attention::{NAME, is_factor};
use crate::ops::{Builder, Op, Value, builtin};

pub(super) fn pattern() -> Pattern {
    let cast = |x| unary("Cast", x);
    let times = |name| move |x: Pattern| (x.clone() * any(name)) | (x / any(name)).named("divided");
    let capped = |x: Pattern| {
        let ratio = x.maybe(|x| (x.clone() / any("cap divisor")) | (x * any("cap factor")));
        unary("Tanh", ratio) * any("cap")
    };
    let filled = |x: Pattern| {
        select(any("kept"), x.clone(), any("fill")) | select(any("dropped"), any("fill"), x)
    };
    // IsNaN has been lowered.
    let guarded = |weights: Pattern| {
        let weights = weights.named("unguarded");
        let is_number = binary("Equal", weights.clone(), weights.clone());
        select(unary("Not", is_number), any("zero"), weights)
    };
    let scores = binary("MatMul", any("q"), any("k"))
        .maybe(cast)
        .maybe(times("scale"))
        .maybe(capped)
        .maybe(|x| x + any("first bias"))
        .maybe(filled)
        .maybe(|x| x + any("second bias"))
        .maybe(cast);
    let weights = unary("Softmax", scores).named("softmax").maybe(cast).maybe(guarded).maybe(cast);
    binary("MatMul", weights, any("v"))
}

/// Q or K, before its transposes and the numbers that scale it.
struct Operand {
    x: Value,
    /// The axis of `x` that each axis of the product's operand is.
    order: Vec<usize>,
    scale: f64,
    /// The results of the nodes that scale it.
    scaled: Vec<Value>,
}

impl Operand {
    fn of(found: &Match<'_>, x: Value) -> Option<Self> {
        let order = (0..found.shape(x)?.len()).collect();
        let mut operand = Self { x, order, scale: 1.0, scaled: Vec::new() };
        // A transpose, and a factor on each side of it.
        for _ in 0..3 {
            if let Some((x, order)) = found.transposed(operand.x) {
                operand.order.iter_mut().for_each(|axis| *axis = order[*axis]);
                operand.x = x;
            } else if let Some((x, factor)) = found.scaled(operand.x).filter(|it| is_factor(it.1)) {
                operand.scaled.push(operand.x);
                (operand.x, operand.scale) = (x, operand.scale * factor);
            }
        }
        Some(operand)
    }

    /// It as [batch, tokens, heads, width]. A batch of matrices has one head.
    fn by_tokens(&self, b: &mut Builder<'_>) -> Result<Value> {
        if let [batch, heads, tokens, width] = self.order[..] {
            return b.permuted(self.x, [batch, tokens, heads, width]);
        }
        let x = b.permuted(self.x, self.order.iter().copied())?;
        let x = b.with_axes(x, 0, 3 - self.order.len())?;
        b.with_axes(x, 2, 1)
    }
}

impl Match<'_> {
    /// If `y` is another value times or over a constant number, that value and its factor.
    pub(super) fn scaled(&self, y: Value) -> Option<(Value, f64)> {
        let node = self.maker(y)?;
        let [Some(a), Some(b)] = node.inputs[..] else { return None };
        let times = |x, factor| Some((x, self.number(factor, x)?));
        if node.op.is("Mul") {
            return times(a, b).or_else(|| times(b, a));
        }
        times(a, b).filter(|_| node.op.is("Div")).map(|(x, divisor)| (x, divisor.recip()))
    }
}

pub(super) fn rewrite(found: &Match<'_>) -> Option<Replacement> {
    let (y, softmax) = (found.last().outputs[0], found.node("softmax")?);
    let (dtype, rank) = (found.dtype(y)?, found.shape(y)?.len());
    let [q, k, v] = ["q", "k", "v"].map(|name| found.get(name));
    let terms = ["first bias", "second bias"].map(|name| found.get(name));
    let is_operand = |x: Value| found.shape(x).is_some_and(|shape| shape.len() == rank);
    // A cast may widen the softmax, and must not round it further than the result is.
    let is_as_precise = |x: Value| {
        let is_wider = |own: crate::DType| own.is_float() && own.size() > dtype.size();
        found.dtype(x).is_some_and(|own| own == dtype || is_wider(own))
    };
    let fits = (2..=4).contains(&rank)
        && [q?, k?, v?].into_iter().all(is_operand)
        && [q, k].iter().chain(&terms).flatten().all(|&x| found.dtype(x) == Some(dtype))
        && [-1, rank as i64 - 1].contains(&softmax.op.int("axis"))
        && found.steps().filter(|it| it.op.is("Cast")).all(|it| is_as_precise(it.outputs[0]));
    // A constant of one element, or `absent` if the match has no such step.
    let number = |name, absent| found.get(name).map_or(Some(absent), |it| found.number(it, y));
    if !fits || number("zero", 0.0)? != 0.0 {
        return None;
    }

    let (q, mut k) = (Operand::of(found, q?)?, Operand::of(found, k?)?);
    k.order.swap(rank - 2, rank - 1);
    let v = match found.transposed(v?) {
        Some((x, order)) => Operand { x, order, scale: 1.0, scaled: Vec::new() },
        None => Operand { x: v?, order: (0..rank).collect(), scale: 1.0, scaled: Vec::new() },
    };
    let stated = number("scale", 1.0)?;
    let stated = if found.get("divided").is_some() { stated.recip() } else { stated };
    // c × tanh(a × s) caps the score a × c × s at c.
    let cap = number("cap", 1.0)?;
    let within_cap = cap * number("cap factor", 1.0)? / number("cap divisor", 1.0)?;
    let scale = q.scale * k.scale * stated * within_cap;
    if !is_factor(scale) || !is_factor(cap) {
        return None;
    }
    let attributes = [
        ("scale", scale.into()),
        ("softcap", if found.get("cap").is_some() { cap } else { 0.0 }.into()),
        ("mask_value", number("fill", f64::NEG_INFINITY)?.into()),
        ("guard", if found.get("zero").is_some() { "nan" } else { "none" }.into()),
    ];
    let (kept, dropped) = (found.get("kept"), found.get("dropped"));
    let absorbed = [&q.scaled[..], &k.scaled[..]].concat();

    let write = move |b: &mut Builder<'_>| {
        let mask = dropped.map(|dropped| b.call("Not", &[dropped])).transpose()?.or(kept);
        let [mut first, second] = terms;
        // A fill takes the place of an earlier bias too.
        if let Some((mask, bias)) = mask.zip(first) {
            let zero = b.number(bias, 0.0)?;
            first = Some(b.call("Where", &[mask, bias, zero])?);
        }
        let bias = match (first, second) {
            (Some(first), Some(second)) => Some(b.call("Add", &[first, second])?),
            _ => first.or(second),
        };
        let mut inputs = vec![Some(q.by_tokens(b)?), Some(k.by_tokens(b)?), Some(v.by_tokens(b)?)];
        for term in [bias, mask] {
            inputs.push(term.map(|term| as_scores(b, term, rank)).transpose()?);
        }
        let y = b.apply(Op::new(builtin(NAME), &attributes, 1)?, &inputs)?[0];
        if rank == 4 {
            return b.permuted(y, [0, 2, 1, 3]);
        }
        let added = b.ints(if rank == 3 { vec![2] } else { vec![0, 2] });
        b.call("Squeeze", &[y, added])
    };
    Some(Subgraph::new(Need::Kernel(NAME), write).absorbing(found, absorbed).into())
}

/// What broadcasts against scores of this rank, as [batch, heads, queries, keys].
fn as_scores(b: &mut Builder<'_>, term: Value, rank: usize) -> Result<Value> {
    match b.rank_of(term)? {
        3 if rank == 3 => b.with_axes(term, 1, 1),
        own => b.with_axes(term, 0, 4 - own),
    }
}

pub(super) fn form_pattern() -> Pattern {
    made_by(NAME)
}

/// A device that lacks one step of the decomposition still gets the others.
pub(super) fn taken_apart(found: &Match<'_>) -> Option<Replacement> {
    let node = found.last().clone();
    let decompose = node.op.definition.decompose?;
    let write = move |b: &mut Builder<'_>| {
        Ok(decompose(b, &node.op, &node.inputs)?.expect("it covers every use")[0])
    };
    Some(Subgraph::new(Need::LessFallback, write).into())
}
