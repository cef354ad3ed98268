//! The ops around attention in a decoder: its normalisation, its positions and its short convolution.

use smallvec::smallvec;

use super::heads::{REST, count, expect_rank, per_head, unpack};
use super::normalization::{arrange_layer_norm, infer_layer_norm};
use super::*;
use crate::ir::dtype_from_onnx;
use crate::ops::builtin;

pub(super) fn ops() -> Vec<Definition> {
    let rotary =
        [data("X"), data("cos_cache"), data("sin_cache"), fixed("position_ids").optional()];
    let causal =
        [data("input"), data("weight"), data("bias").optional(), data("past_state").optional()];
    let by_rows =
        Action::Kernel(Arrange::With(arrange_rms), "X [rows, n], scale [n] → Y [rows, n].");
    let by_heads = Action::Kernel(
        Arrange::With(arrange_rotary),
        "X [batch, heads, positions, width]; cos and sin [batch, positions, pairs] → Y, of X's shape. The first \
         2 × pairs of each row turn: element i with i + pairs, or if `interleaved`, 2i with 2i + 1. The rest are copied.",
    );
    vec![
        Definition::new(
            "RMSNormalization",
            23,
            [data("X"), data("scale")],
            infer_layer_norm,
            by_rows,
        )
        .lower(|b, op, inputs| match b.inspect(op, inputs, fits_rms_form)? {
            true => Ok(None),
            false => rms_normalization(b, op, inputs),
        })
        .decompose(rms_normalization)
        .attribute("axis", -1)
        .attribute("epsilon", f64::from(1e-5_f32))
        .shown()
        .attribute("stash_type", 1),
        Definition::new("RotaryEmbedding", 23, rotary, infer_rotary, by_heads)
            .lower(at_positions)
            .decompose(rotary_embedding)
            .attribute("interleaved", 0)
            .shown()
            .attribute("rotary_embedding_dim", 0)
            .with("num_heads", Presence::Optional, 0),
        (Definition::composite("CausalConvWithState", causal, causal_convolution)
            .since(27)
            .outputs(2))
        .attribute("activation", "none")
        .attribute("dilation", 1)
        .attribute_since("dilation", 29),
    ]
}

fn fits_rms_form(site: &Site<'_>) -> Result<bool> {
    let (x, scale) = (site.input(0), site.input(1));
    Ok(x.dtype == scale.dtype
        && scale.shape.len() <= x.shape.len() - site.axis()?
        && dtype_from_onnx(site.op.int("stash_type"))?.size() <= x.dtype.size().max(4))
}

fn arrange_rms(site: &Site<'_>, shape: &[i64]) -> Result<Arrangement> {
    let mut arrangement = arrange_layer_norm(site, shape)?;
    arrangement.inputs.truncate(2);
    Ok(arrangement)
}

fn rms_normalization(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    b.takes(op, &inputs[..1], Takes::Floats)?;
    let [x, scale] = required(inputs);
    let rank = b.rank_of(x)?;
    let axes = b.ints((shape::axis(op.int("axis"), rank)? as i64..rank as i64).collect::<Vec<_>>());
    let stash = dtype_from_onnx(op.int("stash_type"))?;
    let wide = if stash == DType::F64 { b.cast(x, stash)? } else { b.single(x)? };
    let root = formula!(b, Sqrt(Add(ReduceMean(Mul(wide, wide), axes), { op.float("epsilon") })))?;
    let factor = b.single(scale)?;
    let y = formula!(b, CastLike(Mul(CastLike(Div(wide, root), factor), factor), scale))?;
    // A scale that would make the result larger is refused here.
    gives(b.shaped_as(y, x))
}

/// Takes the rows of the caches that `position_ids` name.
fn at_positions(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let Some(positions) = optional(inputs, 3) else { return Ok(None) };
    let [x, cos, sin] = required(inputs);
    b.inspect(op, inputs, |site| expect_rank(site, &[1, 2, 3], 2))?;
    let taken = [x, formula!(b, Gather(cos, positions))?, formula!(b, Gather(sin, positions))?];
    b.apply(op.clone(), &taken.map(Some)).map(Some)
}

/// X's batch, heads, positions and width, whichever way its axes lie.
fn rotary_sizes(site: &Site<'_>) -> Result<[i64; 4]> {
    if let [batch, positions, packed] = *site.input(0).shape {
        let heads = count(site.op, "num_heads")? as i64;
        return Ok([batch, heads, positions, per_head(packed, heads)?]);
    }
    expect_rank(site, &[0], 4)?;
    Ok(std::array::from_fn(|axis| site.input(0).shape[axis]))
}

fn arrange_rotary(site: &Site<'_>, shape: &[i64]) -> Result<Arrangement> {
    let ([batch, heads, positions, width], pairs) = (rotary_sizes(site)?, site.input(1).shape[2]);
    // Where positions come before heads, each is a batch of its own.
    let [outer, inner] = match shape.len() {
        3 => [shape::product(&[batch, positions]), 1],
        _ => [batch, positions],
    };
    let angles = || Feed::broadcast([batch, positions, pairs][..].into(), &[outer, inner, pairs]);
    let sizes = [outer, heads, inner, width];
    arrangement([Feed::reshape(&sizes), angles(), angles()], &sizes)
}

fn infer_rotary(site: &Site<'_>) -> Result<Types> {
    let (_, x) = (site.dtype(Takes::Floats)?, rotary_sizes(site)?);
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
        site.expect_shape(index, &[size(0, 0), size(1, 2), half])?;
    }
    site.unchanged()
}

fn rotary_embedding(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [_, cos, sin] = required(inputs);
    // Steps check sizes that a run may be the first to show.
    let given = b.private_op(op, "check", inputs).reshape(infer_rotary)?;
    let (x, heads) = match b.rank_of(given)? {
        3 => (unpack(b, op, given, &[count(op, "num_heads")?, REST])?, 2),
        _ => (given, 1),
    };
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

/// RotaryEmbedding, except that X [batch, heads, positions, width] also broadcasts against the angles,
/// as it does in the arithmetic that this stands for.
pub(crate) fn rotate_halves(b: &mut Builder<'_>, [x, cos, sin]: [Value; 3]) -> Result<Value> {
    let op = Op::new::<&str>(builtin("RotaryEmbedding"), &[], 1)?;
    let mut inputs = [x, cos, sin].map(Some);
    let shape = &b.ty(x)?.shape;
    if shape[0] < 2 || shape[2] < 2 {
        let stretched = b.private_op(&op, "stretch", &inputs).view(
            |site| {
                let x = site.input(0);
                let stretch = |so_far: Dims, index| {
                    let angles = site.input(index).shape;
                    shape::broadcast(&so_far, &[angles[0], 1, angles[1], 1])
                };
                Type::one(x.dtype, [1, 2].into_iter().try_fold(x.shape.into(), stretch)?)
            },
            |_, layout, outputs| Ok(smallvec![layout.broadcast(&outputs[0].shape)]),
        );
        inputs[0] = Some(stretched?);
    }
    Ok(b.apply(op, &inputs)?[0])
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

fn causal_convolution(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let activation = op.choice("activation", &["none", "silu", "swish"])?;
    let (x, [_, weight]) =
        (b.private_op(op, "check", inputs).reshape(check_causal)?, required(inputs));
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
    let (wide, weight) = (b.single(samples)?, b.single(weight)?);
    let bias = optional(inputs, 2).map(|bias| b.single(bias)).transpose()?;
    // A Conv must know its `group` before the run.
    let mut y = if let channels @ 1.. = b.ty(weight)?.shape[0] {
        // It also needs a window, so an input that may be empty gets a spare one.
        let spare = i64::from(b.ty(x)?.shape[2] < 1);
        let attributes = [
            ("group", channels.into()),
            ("dilations", vec![op.int("dilation")].into()),
            ("pads", vec![0, spare].into()),
        ];
        let operands: Vec<_> = [wide, weight].into_iter().chain(bias).collect();
        let y = b.call_with("Conv", &operands, &attributes)?;
        if spare == 0 {
            y
        } else {
            formula!(b, Slice(y, { b.ints([0]) }, length, { b.ints([2]) }))?
        }
    } else {
        let positions =
            formula!(b, Add(Mul({ b.counting(taps, 1)? }, dilation), { b.counting(length, 0)? }))?;
        let sums = formula!(b, MatMul(weight, { b.along("Gather", &[wide, positions], 2)? }))?;
        let y = b.shaped_as(sums, x)?;
        bias.map_or(Ok(y), |bias| formula!(b, Add(y, { b.with_axes(bias, 1, 1)? })))?
    };
    if activation != "none" {
        y = formula!(b, Mul(y, Sigmoid(y)))?;
    }
    Ok(Some(smallvec![b.cast(y, dtype)?, state]))
}
