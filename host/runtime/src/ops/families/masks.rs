//! Ops that choose each element by its position.

use smallvec::smallvec;

use super::normalization::flattening_softmax;
use super::*;
use crate::ir::dtype_from_onnx;
use crate::ops::builtin;

pub(super) fn ops() -> Vec<Definition> {
    vec![
        Definition::composite("Trilu", [data("input"), fixed("k").optional()], triangle)
            .attribute("upper", 1),
        Definition::composite("EyeLike", [data("input")], eye)
            .with("dtype", Presence::Optional, 0)
            .attribute("k", 0),
        Definition::composite("OneHot", [fixed("indices"), host("depth"), data("values")], one_hot)
            .widened(bfloat16_since_28)
            .attribute("axis", -1),
        Definition::composite("Hardmax", [data("input")], hardmax)
            .with("axis", Presence::Optional, 0)
            .upgrade(13, flattening_softmax),
    ]
}

/// How far above the main one each diagonal of the last two axes is, from below the lowest.
fn diagonals(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let Some(rows) = b.rank_of(x)?.checked_sub(2) else {
        return Err(Error::invalid(format!("takes a matrix, but was given {}", b.ty(x)?)));
    };
    formula!(b, Range(Neg({ b.extent(x, rows)? }), { b.extent(x, rows + 1)? }, 1.0))
}

/// A view with the sizes of the last two axes of `x`, from a value for each of its [`diagonals`].
fn banded(b: &mut Builder<'_>, values: Value, x: Value) -> Result<Value> {
    let first = b.rank_of(x)? - 2;
    let sizes = b.call_with("Shape", &[x], &[("start", (first as i64).into())])?;
    let parent = Op::new::<&str>(builtin("Expand"), &[], 1)?;
    // An unknown size keeps its value through these conversions.
    let known: Vec<_> = b.ty(x)?.shape[first..].iter().map(|&size| size as usize).collect();
    b.private_op(&parent, "banded", &[Some(values), Some(sizes)]).given(known).view(
        |site| match site.list(1)? {
            List::Known(sizes) => Type::one(site.input(0).dtype, sizes),
            _ => Type::one(site.input(0).dtype, site.numbers()),
        },
        |_, layout, outputs| Ok(smallvec![layout.banded(&outputs[0].shape)]),
    )
}

fn triangle(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let diagonals = diagonals(b, x)?;
    let k = match optional(inputs, 1) {
        Some(k) => b.indices("k", k).and_then(|k| b.only_element("k", k))?,
        None => b.number(diagonals, 0.0)?,
    };
    let [low, high] = if op.int("upper") != 0 { [diagonals, k] } else { [k, diagonals] };
    let cleared = formula!(b, Less(low, high)).and_then(|cleared| banded(b, cleared, x))?;
    gives(formula!(b, Where(cleared, 0.0, x)))
}

fn eye(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    b.inspect(op, inputs, |site| site.expect_shape(0, &[UNKNOWN; 2]))?;
    let dtype =
        if op.get("dtype").is_some() { dtype_from_onnx(op.int("dtype"))? } else { b.dtype(x)? };
    let ones = formula!(b, Equal({ diagonals(b, x)? }, { op.int("k") as f64 }))?;
    gives(b.cast(ones, dtype).and_then(|ones| banded(b, ones, x)))
}

fn one_hot(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [indices, depth, values] = required(inputs);
    let rank = b.rank_of(indices)?;
    let axis = shape::axis(op.int("axis"), rank + 1)?;
    let (indices, depth) = (b.cast(indices, DType::I64)?, b.only_element("depth", depth)?);
    let depth = b.cast(depth, DType::I64)?;
    let indices =
        b.private_op(op, "check", &[indices, depth, values].map(Some)).reshape(|site| {
            site.expect_shape(2, &[2])?;
            match site.integer(1)? {
                Some(depth @ ..=0) => {
                    Err(Error::invalid(format!("depth must be positive, but is {depth}")))
                }
                _ => site.unchanged(),
            }
        })?;
    let indices = formula!(b, Where(Less(indices, 0.0), Add(indices, depth), indices))?;
    let hot = formula!(
        b,
        Equal({ b.with_axes(indices, axis, 1)? }, { b.counting(depth, rank - axis)? })
    )?;
    let [zero, one, two] = [0, 1, 2].map(|at| b.ints([at]));
    gives(formula!(b, Where(hot, Slice(values, one, two), Slice(values, zero, one))))
}

fn hardmax(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [x]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let axis = shape::axis(op.get("axis").map_or(-1, |_| op.int("axis")), b.rank_of(x)?)?;
    let padded = if b.ty(x)?.shape[axis] > 0 {
        x
    } else {
        // One more element, which never wins a tie, gives even an empty axis a greatest.
        let (pads, axes) = (b.ints([0, 1]), b.ints([axis as i64]));
        formula!(b, Pad(x, pads, { b.number(x, f64::NEG_INFINITY)? }, axes))?
    };
    let hot =
        formula!(b, Equal({ b.along("ArgMax", &[padded], axis)? }, { b.positions(x, axis)? }))?;
    gives(b.cast(hot, dtype))
}
