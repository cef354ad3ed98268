//! The ops around attention in a decoder: its normalisation, its positions and its short convolution.

use smallvec::smallvec;

use super::heads::{REST, count, expect_rank, unpack};
use super::*;
use crate::ir::dtype_from_onnx;

pub(super) fn ops() -> Vec<Definition> {
    let rotary =
        [data("X"), data("cos_cache"), data("sin_cache"), fixed("position_ids").optional()];
    let causal =
        [data("input"), data("weight"), data("bias").optional(), data("past_state").optional()];
    vec![
        Definition::composite("RMSNormalization", [data("X"), fixed("scale")], rms_normalization)
            .attribute("axis", -1)
            .attribute("epsilon", f64::from(1e-5_f32))
            .attribute("stash_type", 1),
        Definition::composite("RotaryEmbedding", rotary, rotary_embedding)
            .attribute("interleaved", 0)
            .attribute("rotary_embedding_dim", 0)
            .with("num_heads", Presence::Optional, 0),
        (Definition::composite("CausalConvWithState", causal, causal_convolution).outputs(2))
            .attribute("activation", "none")
            .attribute("dilation", 1),
    ]
}

fn rms_normalization(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    b.takes(op, inputs, Takes::Floats)?;
    let [x, scale] = required(inputs);
    let rank = b.rank_of(x)?;
    let axes = b.ints((shape::axis(op.int("axis"), rank)? as i64..rank as i64).collect::<Vec<_>>());
    let wide = b.cast(x, dtype_from_onnx(op.int("stash_type"))?)?;
    let root = formula!(b, Sqrt(Add(ReduceMean(Mul(wide, wide), axes), { op.float("epsilon") })))?;
    let y = formula!(b, Mul(CastLike(Div(wide, root), scale), scale))?;
    // A scale that would make the result larger is refused here.
    gives(b.shaped_as(y, x))
}

/// Checks `X`, with its heads on axis `numbers[0]`, against the caches at its positions.
fn check_rotary(site: &Site<'_>) -> Result<Types> {
    let (x, heads) = (site.input(0).shape, site.numbers()[0] as usize);
    let rotated = match site.op.int("rotary_embedding_dim") {
        0 => x[3],
        part if part > 0 && (x[3] == UNKNOWN || part <= x[3]) => part,
        part => return Err(Error::invalid(format!("rotary_embedding_dim cannot be {part}"))),
    };
    if rotated > 0 && rotated % 2 == 1 {
        return Err(Error::invalid(format!("an odd number of elements, {rotated}, cannot rotate")));
    }
    expect_rank(site, &[1, 2], 3)?;
    for index in [1, 2] {
        let size = |axis: usize, own: usize| match site.input(index).shape[axis] {
            1 => 1,
            _ => x[own],
        };
        let half = if rotated == UNKNOWN { UNKNOWN } else { rotated / 2 };
        site.expect_shape(index, &[size(0, 0), size(1, 3 - heads), half])?;
    }
    site.unchanged()
}

fn rotary_embedding(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    b.takes(op, inputs, Takes::Floats)?;
    let [given, mut cos, mut sin] = required(inputs);
    let (x, heads) = match b.rank_of(given)? {
        3 => (unpack(b, op, given, &[count(op, "num_heads")?, REST])?, 2),
        _ => b.inspect(op, inputs, |site| expect_rank(site, &[0], 4)).map(|()| (given, 1))?,
    };
    if let Some(positions) = optional(inputs, 3) {
        b.inspect(op, inputs, |site| expect_rank(site, &[1, 2, 3], 2))?;
        (cos, sin) = (formula!(b, Gather(cos, positions))?, formula!(b, Gather(sin, positions))?);
    }
    let x = b.step(op, "check", &[x, cos, sin].map(Some)).given([heads]).reshape(check_rotary)?;
    let half = b.extent(cos, 2)?;
    let (cos, sin) = (b.with_axes(cos, heads, 1)?, b.with_axes(sin, heads, 1)?);

    let [zero, one, two, last, end] = [0, 1, 2, 3, i64::MAX].map(|number| b.ints([number]));
    let (whole, interleaved) = (formula!(b, Mul(half, two))?, op.int("interleaved") != 0);
    let cuts = match interleaved {
        true => [[zero, whole, two], [one, whole, two]],
        false => [[zero, half, one], [half, whole, one]],
    };
    let [first, second] = cuts.map(|[from, to, step]| b.call("Slice", &[x, from, to, last, step]));
    let (first, second) = (first?, second?);
    let mut parts = vec![
        formula!(b, Sub(Mul(cos, first), Mul(sin, second)))?,
        formula!(b, Add(Mul(sin, first), Mul(cos, second)))?,
    ];
    if interleaved {
        let pair = [b.with_axes(parts[0], 4, 1)?, b.with_axes(parts[1], 4, 1)?];
        let pairs = b.along("Concat", &pair, 4)?;
        parts = vec![b.merge(pairs, &[1, 1, 1, 2])?];
    }
    if op.int("rotary_embedding_dim") != 0 {
        parts.push(formula!(b, Slice(x, whole, end, last))?);
    }
    let y = if let [only] = parts[..] { only } else { b.along("Concat", &parts, 3)? };
    gives(b.shaped_as(y, given))
}

fn check_causal(site: &Site<'_>) -> Result<Types> {
    expect_rank(site, &[0, 1], 3)?;
    let (x, taps, dilation) =
        (site.input(0).shape, site.input(1).shape[2], site.op.int("dilation"));
    let history = if taps == UNKNOWN { Some(UNKNOWN) } else { (taps - 1).checked_mul(dilation) };
    let history = history.filter(|_| taps != 0 && dilation > 0).ok_or_else(|| {
        Error::invalid(format!("a kernel cannot have {taps} taps with a dilation of {dilation}"))
    })?;
    site.expect_shape(1, &[x[1], 1, taps])?;
    site.expect_shape(2, &x[1..2])?;
    site.expect_shape(3, &[x[0], x[1], history])?;
    site.unchanged()
}

/// Each window is gathered, because a Conv's `group` would have to be known before the run.
fn causal_convolution(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let activation = op.choice("activation", &["none", "silu", "swish"])?;
    let (x, [_, weight]) = (b.step(op, "check", inputs).reshape(check_causal)?, required(inputs));
    let (length, taps, dilation) =
        (b.extent(x, 2)?, b.extent(weight, 2)?, b.ints([op.int("dilation")]));
    let past = match optional(inputs, 3) {
        Some(past) => past,
        None => {
            let sizes =
                [b.extent(x, 0)?, b.extent(x, 1)?, formula!(b, Mul(Sub(taps, 1.0), dilation))?];
            formula!(b, Expand({ b.number(x, 0.0)? }, { b.along("Concat", &sizes, 0)? }))?
        }
    };
    let samples = b.along("Concat", &[past, x], 2)?;
    let state = formula!(b, Slice(samples, length, { b.ints([i64::MAX]) }, { b.ints([2]) }))?;
    let positions =
        formula!(b, Add(Mul({ b.counting(taps, 1)? }, dilation), { b.counting(length, 0)? }))?;
    let wide = b.single(samples)?;
    let windows = b.along("Gather", &[wide, positions], 2)?;
    let sums = formula!(b, MatMul({ b.single(weight)? }, windows))?;
    let mut y = b.shaped_as(sums, x)?;
    if let Some(bias) = optional(inputs, 2) {
        let bias = b.single(bias)?;
        y = formula!(b, Add(y, { b.with_axes(bias, 1, 1)? }))?;
    }
    if activation != "none" {
        y = formula!(b, Mul(y, Sigmoid(y)))?;
    }
    Ok(Some(smallvec![b.cast(y, dtype)?, state]))
}
