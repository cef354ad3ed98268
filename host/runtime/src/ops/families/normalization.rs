//! Softmax and layer normalisation.

use smallvec::smallvec;

use super::*;
use crate::ir::dtype_from_onnx;

pub(super) fn ops() -> Vec<Definition> {
    let softmax = |name| {
        let arrange = Arrange::With(|site, _| {
            around_axis(site).and_then(|sizes| arrangement([Feed::reshape(&sizes)], &sizes))
        });
        let action =
            Action::Kernel(arrange, "X [outer, n, inner] → Y, of the same shape, along n.");
        let infer = |site: &Site<'_>| {
            site.axis().and_then(|_| Type::one(site.dtype(Takes::Floats)?, site.input(0).shape))
        };
        let meaning = if name == "Softmax" { Meaning::Logits } else { Meaning::Values };
        // The default axis changed with the meaning, so `upgrade` must see whether one was given.
        (Definition::new(name, 13, [data("input").meaning(meaning)], infer, action).with(
            "axis",
            Presence::Optional,
            0,
        ))
        .upgrade(13, flattening_softmax)
        .lower(|b, op, inputs| match op.get("axis") {
            None => gives(b.call_with(
                &op.definition.name,
                &required::<1>(inputs),
                &[("axis", (-1).into())],
            )),
            Some(_) => Ok(None),
        })
        .decompose(spelled_softmax)
    };
    let layer_norm = Definition::new(
        "LayerNormalization",
        17,
        [data("X"), data("Scale"), data("B").optional()],
        infer_layer_norm,
        Action::Kernel(
            Arrange::With(arrange_layer_norm),
            "X [rows, n], Scale [n], optional B [n] → Y [rows, n].",
        ),
    );
    let layer_norm = (layer_norm.outputs(3).attribute("axis", -1).attribute("stash_type", 1))
        .attribute("epsilon", f64::from(1e-5_f32))
        .shown()
        .lower(|b, op, inputs| {
            let rank = b.ty(required::<1>(inputs)[0])?.shape.len();
            let normalized = rank - shape::axis(op.int("axis"), rank)?;
            let per_row = inputs[1..]
                .iter()
                .flatten()
                .any(|&value| b.ty(value).is_ok_and(|ty| ty.shape.len() > normalized));
            if op.outputs > 1 || per_row { spelled_layer_norm(b, op, inputs) } else { Ok(None) }
        })
        .decompose(spelled_layer_norm);
    vec![softmax("Softmax"), softmax("LogSoftmax"), layer_norm]
}

/// Before opset 13, everything from `axis` on was one run, and `axis` was 1 by default.
pub(super) fn flattening_softmax(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let ([x], name) = (required(inputs), &op.definition.name);
    let axis = if op.get("axis").is_some() { op.int("axis") } else { 1 };
    if axis == -1 || b.ty(x).is_ok_and(|ty| axis == ty.shape.len() as i64 - 1) {
        return gives(b.call(name, &[x]));
    }
    let flat = b.call_with("Flatten", &[x], &[("axis", axis.into())])?;
    let parts = [b.call(name, &[flat])?, b.call("Shape", &[x])?];
    gives(b.call_with("Reshape", &parts, &[("allowzero", 1.into())]))
}

fn spelled_softmax(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let ([x], axes) = (required(inputs), b.ints([op.int("axis")]));
    let largest = b.call("ReduceMax", &[x, axes])?;
    let shifted = b.call("Sub", &[x, largest])?;
    let power = b.call("Exp", &[shifted])?;
    if op.is("Softmax") {
        let sum = b.call("ReduceSum", &[power, axes])?;
        return gives(b.call("Div", &[power, sum]));
    }
    // The largest power is 1, and adding the others to it could round them away. `peaks` is 1 there
    // and vanishes wherever a power is small, so the two sums give the excess over 1 in full.
    let steep = b.with_number("Mul", shifted, 64.0)?;
    let peaks = b.call("Exp", &[steep])?;
    let rest = b.call("Sub", &[power, peaks])?;
    let (peaks, rest) = (b.call("ReduceSum", &[peaks, axes])?, b.call("ReduceSum", &[rest, axes])?);
    let other_peaks = b.with_number("Sub", peaks, 1.0)?;
    let excess = b.call("Add", &[other_peaks, rest])?;
    let logarithm = log_of_one_plus(b, excess)?;
    gives(b.call("Sub", &[shifted, logarithm]))
}

/// `log(1 + x)`, corrected to first order for what the sum rounds away.
fn log_of_one_plus(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let sum = b.with_number("Add", x, 1.0)?;
    let kept = b.with_number("Sub", sum, 1.0)?;
    let lost = b.call("Sub", &[x, kept])?;
    let terms = [b.call("Log", &[sum])?, b.call("Div", &[lost, sum])?];
    b.call("Add", &terms)
}

pub(super) fn infer_layer_norm(site: &Site<'_>) -> Result<Types> {
    let (shape, axis) = (site.input(0).shape, site.axis()?);
    for factor in site.inputs[1..].iter().flatten() {
        let mut sizes = factor.shape.iter().rev().zip(shape.iter().rev());
        if !sizes.all(|(&size, &own)| size == 1 || shape::unify(size, own).is_some()) {
            let (factor, normalized) = (Shown(factor.shape), Shown(&shape[axis..]));
            return Err(Error::invalid(format!(
                "the scale or bias {factor} does not broadcast to {normalized}"
            )));
        }
    }
    Type::one(site.dtype(Takes::Floats)?, shape)
}

pub(super) fn arrange_layer_norm(site: &Site<'_>, shape: &[i64]) -> Result<Arrangement> {
    let axis = site.axis()?;
    let [rows, n, _] = around(shape, axis..shape.len());
    let factor = || Feed::broadcast(shape[axis..].into(), &[n]);
    arrangement([Feed::reshape(&[rows, n]), factor(), factor()], &[rows, n])
}

fn spelled_layer_norm(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, scale] = required(inputs);
    let (dtype, rank) = (b.takes(op, inputs, Takes::Floats)?, b.rank_of(x)?);
    let axes = b.ints((shape::axis(op.int("axis"), rank)? as i64..rank as i64).collect::<Vec<_>>());
    let wide = b.single(x)?;
    let mean = b.call("ReduceMean", &[wide, axes])?;
    let centred = b.call("Sub", &[wide, mean])?;
    let square = b.call("Mul", &[centred, centred])?;
    let variance = b.call("ReduceMean", &[square, axes])?;
    let variance = b.with_number("Add", variance, op.float("epsilon"))?;
    let deviation = b.call("Sqrt", &[variance])?;
    let normalized = b.call("Div", &[centred, deviation])?;
    let mut y = formula!(b, Mul(normalized, { b.single(scale)? }))?;
    if let Some(bias) = optional(inputs, 2) {
        y = formula!(b, Add(y, { b.single(bias)? }))?;
    }
    let y = b.cast(y, dtype)?;
    if op.outputs == 1 {
        return gives(Ok(y));
    }
    let (stash, inverse) =
        (dtype_from_onnx(op.int("stash_type"))?, b.call("Reciprocal", &[deviation])?);
    Ok(Some(smallvec![y, b.cast(mean, stash)?, b.cast(inverse, stash)?]))
}
