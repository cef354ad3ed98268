//! The classification losses.

use smallvec::smallvec;

use super::gathering::checked;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let loss = |name, [scores, labels, weights]: [&str; 3]| {
        Definition::composite(name, [data(scores), fixed(labels), data(weights).optional()], loss)
            .attribute("reduction", "mean")
            .with("ignore_index", Presence::Optional, 0)
    };
    vec![
        loss("NegativeLogLikelihoodLoss", ["input", "target", "weight"]),
        loss("SoftmaxCrossEntropyLoss", ["scores", "labels", "weights"]).outputs(2),
    ]
}

fn check(site: &Site<'_>) -> Result<Types> {
    let &[batch, classes, ref rest @ ..] = site.input(0).shape else {
        return Err(Error::invalid(format!(
            "takes scores [N, C, ..], but was given {}",
            Shown(site.input(0).shape)
        )));
    };
    site.expect_shape(1, &[&[batch], rest].concat()).and(site.expect_shape(2, &[classes]))?;
    site.unchanged()
}

fn loss(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [_, labels]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let mut scores =
        b.private_op(op, "check", inputs).reshape(check).and_then(|scores| b.single(scores))?;
    if op.is("SoftmaxCrossEntropyLoss") {
        scores = b.along("LogSoftmax", &[scores], 1)?;
    }
    let labels = b.indices("the labels", labels)?;
    let ignore = op.get("ignore_index").map(|_| b.ints([op.int("ignore_index")]));
    let ignored = ignore.map(|ignore| formula!(b, Equal(labels, ignore))).transpose()?;
    let masked = |b: &mut Builder<'_>, x| {
        ignored.map_or(Ok(x), |ignored| formula!(b, Where(ignored, 0.0, x)))
    };
    let labels = masked(b, labels).and_then(|labels| checked(b, labels, (scores, 1), false))?;
    let column = b.with_axes(labels, 1, 1)?;
    let mut losses = formula!(
        b,
        Neg(Squeeze({ b.along("GatherElements", &[scores, column], 1)? }, { b.ints([1]) }))
    )?;
    let weights = match optional(inputs, 2) {
        Some(weights) => {
            let weights = formula!(b, Gather({ b.single(weights)? }, labels))?;
            losses = formula!(b, Mul(losses, weights))?;
            weights
        }
        None => b.filled(labels, b.dtype(scores)?, 1.0)?,
    };
    let total = |b: &mut Builder<'_>, x| {
        masked(b, x).and_then(|x| b.call_with("ReduceSum", &[x], &[("keepdims", 0.into())]))
    };
    let loss = match op.choice("reduction", &["mean", "sum", "none"])? {
        "none" => masked(b, losses)?,
        "sum" => total(b, losses)?,
        _ => formula!(b, Div({ total(b, losses)? }, { total(b, weights)? }))?,
    };
    let mut outputs: Values = smallvec![b.cast(loss, dtype)?];
    if op.outputs > 1 {
        outputs.push(b.cast(scores, dtype)?);
    }
    Ok(Some(outputs))
}
