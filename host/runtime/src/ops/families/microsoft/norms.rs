//! Normalisations that take in a residual or the embeddings before them.
//!
//! Sums are plain Adds, with the bias first, so that the product before them can take them in.

use smallvec::smallvec;

use super::super::heads::expect_rank;
use super::refusals::together;
use super::*;
use crate::ir::dtype_from_onnx;

pub(super) fn ops() -> Vec<Definition> {
    let skipping = |name, rest: &[&str]| {
        let rest = rest.iter().map(|name| data(name).optional());
        let inputs: Vec<_> = ["input", "skip", "gamma"].map(data).into_iter().chain(rest).collect();
        Definition::composite(name, inputs, skip)
            .outputs(4)
            .attribute("epsilon", f64::from(1e-12_f32))
    };
    let embedding = [
        fixed("input_ids"),
        fixed("segment_ids").optional(),
        data("word_embedding"),
        data("position_embedding"),
        data("segment_embedding").optional(),
        data("gamma"),
        data("beta"),
        fixed("mask").optional(),
        fixed("position_ids").optional(),
    ];
    vec![
        skipping("com.microsoft.SkipLayerNormalization", &["beta", "bias"]),
        skipping("com.microsoft.SkipSimplifiedLayerNormalization", &["bias"]),
        // ONNX Runtime put it in ONNX's domain, which does not have it.
        Definition::composite(
            "SimplifiedLayerNormalization",
            [data("X"), data("scale")],
            simplified,
        )
        .outputs(2)
        .attribute("axis", -1)
        .attribute("epsilon", f64::from(1e-5_f32))
        .attribute("stash_type", 1)
        .traced(Traced::Lowered),
        Definition::composite("com.microsoft.EmbedLayerNormalization", embedding, embed)
            .outputs(3)
            .attribute("epsilon", f64::from(1e-12_f32))
            // It only tells shape inference whether mask_index is an output.
            .attribute("mask_index_type", 1),
    ]
}

fn epsilon(op: &Op) -> (&'static str, Attribute) {
    ("epsilon", op.float("epsilon").into())
}

/// 1 / √(mean(x²) + ε)
fn inverse_root(b: &mut Builder<'_>, op: &Op, x: Value, axes: Value) -> Result<Value> {
    formula!(b, Reciprocal(Sqrt(Add(ReduceMean(Mul(x, x), axes), { op.float("epsilon") }))))
}

fn simplified(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, scale] = required(inputs);
    let y = b.call_with(
        "RMSNormalization",
        &[x, scale],
        &Vec::from_iter(op.named_attributes().map(|(name, value)| (name, value.clone()))),
    )?;
    if op.outputs == 1 {
        return gives(Ok(y));
    }
    let rank = b.rank_of(x)?;
    let axes = b.ints(Vec::from_iter(shape::axis(op.int("axis"), rank)? as i64..rank as i64));
    let wide = b.single(x)?;
    let inverse = inverse_root(b, op, wide, axes)?;
    Ok(Some(smallvec![y, b.cast(inverse, dtype_from_onnx(op.int("stash_type"))?)?]))
}

fn check_skip(site: &Site<'_>) -> Result<()> {
    site.dtype(Takes::Floats)?;
    let (x, skip) = (site.input(0).shape, site.input(1).shape);
    let [.., tokens, hidden] = *x else {
        return Err(Error::invalid(format!("input must have 2 or 3 axes, but is {}", Shown(x))));
    };
    match *skip {
        [1, _, _] if x.len() == 3 => site.expect_shape(1, &[1, tokens, hidden])?,
        [_, _] => site.expect_shape(1, &[tokens, hidden])?,
        _ => site.expect_shape(1, x)?,
    }
    (2..site.inputs.len()).try_for_each(|index| site.expect_shape(index, &[hidden]))
}

fn skip(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    b.inspect(op, inputs, check_skip)?;
    let is_centred = op.definition.name == "SkipLayerNormalization";
    let [x, skip, gamma] = required(inputs);
    let bias = optional(inputs, op.definition.inputs.len() - 1);
    let sum =
        bias.into_iter().chain([skip]).try_fold(x, |sum, term| formula!(b, Add(sum, term)))?;
    let y = if is_centred {
        let operands: Vec<_> = [sum, gamma].into_iter().chain(optional(inputs, 3)).collect();
        b.call_with("LayerNormalization", &operands, &[epsilon(op)])?
    } else {
        b.call_with("RMSNormalization", &[sum, gamma], &[epsilon(op)])?
    };
    if op.outputs == 1 {
        return gives(Ok(y));
    }
    // The statistics are computed apart, so that they cost nothing where only the sum is read.
    let (wide, last) = (b.cast(sum, DType::F32)?, b.ints([-1]));
    let mut mean = formula!(b, ReduceMean(wide, last))?;
    let centred = if is_centred { formula!(b, Sub(wide, mean))? } else { wide };
    if !is_centred {
        mean = b.filled(mean, DType::F32, 0.0)?;
    }
    Ok(Some(smallvec![y, mean, inverse_root(b, op, centred, last)?, sum]))
}

fn check_embedding(site: &Site<'_>) -> Result<()> {
    site.dtype(Takes::Floats)?;
    expect_rank(site, &[0, 2, 8], 2)?;
    let (ids, hidden) = (site.input(0).shape, site.input(2).shape[1]);
    [1, 7].into_iter().try_for_each(|index| site.expect_shape(index, ids))?;
    [3, 4].into_iter().try_for_each(|index| site.expect_shape(index, &[UNKNOWN, hidden]))?;
    [5, 6].into_iter().try_for_each(|index| site.expect_shape(index, &[hidden]))?;
    let is_shared = site.optional(8).is_some_and(|positions| positions.shape[0] == 1);
    site.expect_shape(8, &[if is_shared { 1 } else { ids[0] }, ids[1]])
}

fn embed(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    together(op, inputs, [1, 4])?;
    b.inspect(op, inputs, check_embedding)?;
    let ([ids], [words, places], [gamma, beta]) =
        (required(inputs), required(&inputs[2..]), required(&inputs[5..]));
    let positions = optional(inputs, 8).map_or_else(|| b.positions(ids, 1), Ok)?;
    let mut sum = formula!(b, Add(Gather(words, ids), Gather(places, positions)))?;
    if let Some((segments, table)) = inputs[1].zip(inputs[4]) {
        sum = formula!(b, Add(sum, Gather(table, segments)))?;
    }
    let y = b.call_with("LayerNormalization", &[sum, gamma, beta], &[epsilon(op)])?;
    let counts = match optional(inputs, 7) {
        Some(mask) => {
            let is_word = formula!(b, Equal({ b.indices("mask", mask)? }, 1.0))?;
            let operands = [b.cast(is_word, DType::I64)?, b.ints([1])];
            let counts = b.call_with("ReduceSum", &operands, &[("keepdims", 0.into())])?;
            b.cast(counts, DType::I32)?
        }
        None => formula!(b, Expand({ b.constant(Array::scalar(0_i32)) }, { b.extent(ids, 0)? }))?,
    };
    Ok(Some(smallvec![y, counts, sum]))
}
