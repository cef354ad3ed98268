//! ONNX's Attention and FlexAttention, lowered to the form that kernels take or to its decomposition.

mod decomposition;
pub(crate) mod form;

use std::sync::Arc;

use self::decomposition::{Extras, Groups, attend};
use self::form::{SWAP, check_windows, is_factor};
use super::heads::{REST, count, expect_rank, per_head, unpack};
use super::*;
use crate::ir::dtype_from_onnx;
use crate::ops::{builtin, is_half};

const MASK: usize = 3;
const PAST_KEY: usize = 4;
const PAST_VALUE: usize = 5;
const LENGTHS: usize = 6;

pub(super) fn ops() -> Vec<Definition> {
    let qkv = ["Q", "K", "V"].map(data);
    let rest = ["attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"];
    let inputs = [&qkv[..], &rest.map(|name| data(name).optional())].concat();
    let shared = |definition: Definition| {
        definition.with("scale", Presence::Optional, 0.0).with(
            "softmax_precision",
            Presence::Optional,
            0,
        )
    };
    let flex = Definition::composite("ai.onnx.preview.FlexAttention", qkv, |b, op, inputs| {
        gives(flex_attention(b, op, inputs, |_, _, x| Ok(x)))
    });
    vec![
        form::definition(),
        (shared(
            Definition::composite("Attention", inputs, attention)
                .widened(|_, inputs| if_dtype(inputs, 6, |_| true, 24)),
        )
        .outputs(4))
        .attribute("is_causal", 0)
        .attribute("left_window_size", -1)
        .attribute("right_window_size", -1)
        .attribute("qk_matmul_output_mode", 0)
        .attribute("softcap", 0.0)
        .with("q_num_heads", Presence::Optional, 0)
        .with("kv_num_heads", Presence::Optional, 0)
        .complete(|op| match op.int("qk_matmul_output_mode") {
            0..=3 => check_windows(op),
            mode => {
                Err(Error::invalid(format!("the attribute qk_matmul_output_mode cannot be {mode}")))
            }
        })
        .attribute_since("left_window_size", 25)
        .attribute_since("right_window_size", 25),
        shared(flex).with("score_mod", Presence::Optional, Attribute::Graph(Arc::default())).with(
            "prob_mod",
            Presence::Optional,
            Attribute::Graph(Arc::default()),
        ),
    ]
}

/// Checks inputs whose heads have an axis to themselves, and gives the queries' type.
fn check(site: &Site<'_>) -> Result<Types> {
    expect_rank(site, &[0, 1, 2, PAST_KEY, PAST_VALUE], 4)?;
    let [q, k, v] = [0, 1, 2].map(|index| site.input(index).shape);
    per_head(q[1], k[1])?;
    site.expect_shape(1, &[q[0], UNKNOWN, UNKNOWN, q[3]])?;
    site.expect_shape(2, &[q[0], k[1], k[2], UNKNOWN])?;
    let past = site.optional(PAST_KEY).map_or(0, |past| past.shape[2]);
    site.expect_shape(PAST_KEY, &[q[0], k[1], past, q[3]])?;
    site.expect_shape(PAST_VALUE, &[q[0], k[1], past, v[3]])?;
    site.expect_shape(LENGTHS, &q[..1])?;
    if let Some(mask) = site.optional(MASK) {
        let total = if past == UNKNOWN || k[2] == UNKNOWN { UNKNOWN } else { past + k[2] };
        let mut leading = mask.shape.iter().rev().skip(1).zip(q[..3].iter().rev());
        let fits = (1..=4).contains(&mask.shape.len())
            && leading.all(|(&own, &size)| own == 1 || shape::unify(own, size).is_some())
            && (total == UNKNOWN || mask.shape[mask.shape.len() - 1] <= total);
        if !fits {
            let (mask, scores) = (Shown(mask.shape), Shown(&[q[0], q[1], q[2], total]));
            return Err(Error::invalid(format!("attn_mask {mask} does not broadcast to {scores}")));
        }
    }
    site.unchanged()
}

fn given_scale(op: &Op) -> Option<f64> {
    op.get("scale").map(|_| op.float("scale"))
}

fn precision(op: &Op) -> Result<Option<DType>> {
    op.get("softmax_precision").map(|_| dtype_from_onnx(op.int("softmax_precision"))).transpose()
}

fn attention(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let dtype = b.takes(op, &inputs[..2], Takes::Floats)?;
    let [past_key, past_value, lengths] =
        [PAST_KEY, PAST_VALUE, LENGTHS].map(|i| optional(inputs, i));
    if past_key.is_some() != past_value.is_some() || past_key.and(lengths).is_some() {
        return Err(Error::invalid(
            "past_key and past_value go together, and not with nonpad_kv_seqlen",
        ));
    }
    let mut inputs = inputs.to_vec();
    let packed = b.rank_of(required::<1>(&inputs)[0])? == 3;
    if packed {
        b.inspect(op, &inputs, |site| expect_rank(site, &[1, 2], 3))?;
        let names = ["q_num_heads", "kv_num_heads", "kv_num_heads"];
        for (x, name) in inputs.iter_mut().flatten().zip(names) {
            let heads = unpack(b, op, *x, &[count(op, name)?, REST])?;
            *x = b.permuted(heads, SWAP)?;
        }
    }
    let (q, [_, k, v]) = (b.private_op(op, "check", &inputs).reshape(check)?, required(&inputs));
    let mut cached =
        |past: Option<Value>, new| past.map_or(Ok(new), |old| b.along("Concat", &[old, new], 2));
    let (k, v) = (cached(past_key, k)?, cached(past_value, v)?);

    let (left, cap) = (op.int("left_window_size"), op.float("softcap"));
    let right = if op.int("is_causal") != 0 { 0 } else { op.int("right_window_size") };
    let past = match (past_key, lengths) {
        _ if left < 0 && right < 0 => None,
        (Some(past), _) => Some(b.extent(past, 2)?),
        (None, None) => Some(b.ints([0])),
        (None, Some(_)) => None,
    };
    let bias = optional(&inputs, MASK).map(|mask| bias(b, mask, q, k)).transpose()?;
    let lengths = lengths.map(|lengths| b.indices("nonpad_kv_seqlen", lengths)).transpose()?;
    let mut operands = [Some(q), Some(k), Some(b.cast(v, dtype)?), bias, None, lengths, past];

    let stage = (op.outputs == 4).then(|| op.int("qk_matmul_output_mode") as usize);
    let extras = Extras { scale: given_scale(op), precision: precision(op)?, stage };
    let attributes = [
        ("scale", extras.scale.filter(|&scale| is_factor(scale)).unwrap_or(0.0).into()),
        ("softcap", if is_factor(cap) { cap } else { 0.0 }.into()),
        ("left_window_size", left.into()),
        ("right_window_size", right.into()),
    ];
    let form = Op::new(builtin(form::NAME), &attributes, 1)?;
    let is_usual = |precision| precision == dtype || is_half(dtype) && precision == DType::F32;
    let fits_form = stage.is_none()
        && extras.scale.is_none_or(is_factor)
        && extras.precision.is_none_or(is_usual);
    let (y, stage) = if fits_form {
        for x in operands[..3].iter_mut().flatten() {
            *x = b.permuted(*x, SWAP)?;
        }
        (b.apply(form, &operands)?[0], None)
    } else {
        let (y, stage) = attend(b, &form, &operands, extras)?;
        (b.permuted(y, SWAP)?, stage)
    };
    let y = if packed { b.merge(y, &[1, 1, 2])? } else { b.permuted(y, SWAP)? };
    Ok(Some([y, k, v].into_iter().chain(stage).collect()))
}

/// What `attn_mask` adds to the scores. The keys that it does not reach are hidden.
fn bias(b: &mut Builder<'_>, mask: Value, q: Value, k: Value) -> Result<Value> {
    let (zero, never) = (b.number(q, 0.0)?, b.number(q, f64::NEG_INFINITY)?);
    let mut bias = match b.dtype(mask)? {
        DType::BOOL => formula!(b, Where(mask, zero, never))?,
        _ => b.cast(mask, b.dtype(q)?)?,
    };
    let last = b.rank_of(bias)? - 1;
    let (own, wanted) = (b.ty(bias)?.shape[last], b.ty(k)?.shape[2]);
    if own != wanted || own == UNKNOWN {
        let missing = formula!(b, Sub({ b.extent(k, 2)? }, { b.extent(bias, last)? }))?;
        let pads = [b.ints([0]), missing];
        bias = formula!(b, Pad(bias, { b.along("Concat", &pads, 0)? }, never, { b.ints([-1]) }))?;
    }
    b.with_axes(bias, 0, 3 - last)
}

/// `modify` applies the graph in the attribute that it is given the name of.
pub(crate) fn flex_attention(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    mut modify: impl FnMut(&mut Builder<'_>, &'static str, Value) -> Result<Value>,
) -> Result<Value> {
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let (q, [_, k, v]) = (b.private_op(op, "check", inputs).reshape(check)?, required(inputs));
    let wide = precision(op)?.unwrap_or(if dtype == DType::F64 { dtype } else { DType::F32 });
    let groups = Groups::new(b, op, q, k)?;
    let mut stage = |b: &mut Builder<'_>, name, x| {
        if op.get(name).is_none() {
            return Ok(x);
        }
        let whole = groups.merge(b, x)?;
        let modified = modify(b, name, whole)?;
        let modified = b.shaped_as(modified, whole)?;
        groups.split(b, modified)
    };
    let (q, keys) = (b.cast(q, wide)?, b.cast(k, wide)?);
    let scores = groups.scores(b, q, keys, given_scale(op))?;
    let weights = formula!(b, Softmax({ stage(b, "score_mod", scores)? }))?;
    let weights = stage(b, "prob_mod", weights)?;
    let y = groups.weigh(b, weights, v)?;
    let y = groups.merge(b, y)?;
    b.cast(y, dtype)
}
