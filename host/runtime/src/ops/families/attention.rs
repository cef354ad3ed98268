//! Scaled dot-product attention. It is written as product, sum, softmax and product with nothing
//! between them, wherever it can be, since that is the run that the planner fuses.

use std::sync::Arc;

use smallvec::smallvec;

use super::heads::{REST, count, expect_rank, per_head, scale, unpack};
use super::*;
use crate::ir::dtype_from_onnx;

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
        .complete(|op| {
            let window = -1..=i64::MAX;
            let ranges = [
                ("left_window_size", window.clone()),
                ("right_window_size", window),
                ("qk_matmul_output_mode", 0..=3),
            ];
            match ranges.into_iter().find(|(name, range)| !range.contains(&op.int(name))) {
                Some((name, _)) => {
                    Err(Error::invalid(format!("the attribute {name} cannot be {}", op.int(name))))
                }
                None => Ok(()),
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

/// How query heads share the keys' heads.
#[derive(Clone, Copy)]
struct Groups<'a> {
    op: &'a Op,
    /// `None` if each query head is known to have its own.
    keys: Option<Value>,
}

impl<'a> Groups<'a> {
    fn new(b: &Builder<'_>, op: &'a Op, q: Value, k: Value) -> Result<Self> {
        let (queries, keys) = (b.ty(q)?.shape[1], b.ty(k)?.shape[1]);
        Ok(Self { op, keys: (queries != keys || keys == UNKNOWN).then_some(k) })
    }

    /// Splits the heads into groups, so that keys and values broadcast and are never repeated.
    fn split(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        let Some(keys) = self.keys else { return Ok(x) };
        let x = b.with_axes(x, 0, 4 - b.rank_of(x)?)?;
        b.private_op(self.op, "groups", &[Some(x), Some(keys)]).reshape(|site| {
            let (x, keys) = (site.input(0).shape, site.input(1).shape[1]);
            let groups = if matches!(x[1], 1 | UNKNOWN) { x[1] } else { keys };
            site.reshaped(&[x[0], groups, per_head(x[1], groups)?, x[2], x[3]])
        })
    }

    fn merge(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        if self.keys.is_some() { b.merge(x, &[1, 2, 1, 1]) } else { Ok(x) }
    }

    /// The scaled products of queries and keys, with their heads split.
    fn scores(self, b: &mut Builder<'_>, q: Value, k: Value) -> Result<Value> {
        let (dtype, given) = (b.dtype(q)?, self.op.get("scale").map(|_| self.op.float("scale")));
        let (q, k) = (self.split(b, q)?, self.split(b, k)?);
        let rank = b.rank_of(k)?;
        let (k, like) = (b.permuted(k, (0..rank - 2).chain([rank - 1, rank - 2]))?, q);
        let scaled = |b: &mut Builder<'_>, x| {
            let x = b.single(x)?;
            let y = formula!(b, Mul(x, { scale(b, given, like, b.dtype(x)?)? }))?;
            b.cast(y, dtype)
        };
        // In this order, 16 bits overflow only where the scores themselves do.
        if dtype.size() < 4 && given.is_some_and(|scale| scale.abs() > 1.0) {
            formula!(b, MatMul(q, k)).and_then(|products| scaled(b, products))
        } else {
            formula!(b, MatMul({ scaled(b, q)? }, k))
        }
    }

    /// The sums of values under split weights, with their heads still split.
    fn weigh(self, b: &mut Builder<'_>, weights: Value, v: Value) -> Result<Value> {
        let v = b.cast(v, b.dtype(weights)?)?;
        formula!(b, MatMul(weights, { self.split(b, v)? }))
    }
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
            *x = b.permuted(heads, [0, 2, 1, 3])?;
        }
    }
    let (q, [_, k, v]) = (b.private_op(op, "check", &inputs).reshape(check)?, required(&inputs));
    let mut cached =
        |past: Option<Value>, new| past.map_or(Ok(new), |old| b.along("Concat", &[old, new], 2));
    let (k, v) = (cached(past_key, k)?, cached(past_value, v)?);

    let groups = Groups::new(b, op, q, k)?;
    let products = groups.scores(b, q, k)?;
    let capped = match op.float("softcap") {
        cap if cap > 0.0 => formula!(b, Mul(Tanh(Div(products, cap)), cap))?,
        _ => products,
    };
    let bias = bias(b, op, &inputs, q, k)?.map(|bias| groups.split(b, bias)).transpose()?;
    let biased = bias.map_or(Ok(capped), |bias| formula!(b, Add(capped, bias)))?;

    // A query that may see no key gives zeros. Causality alone always leaves it the first.
    let hides = optional(&inputs, MASK).or(lengths).is_some() || op.int("left_window_size") >= 0;
    let blind = match bias.filter(|_| hides) {
        Some(bias) => {
            Some(formula!(b, Equal(ReduceMax(bias, { b.ints([-1]) }), { f64::NEG_INFINITY }))?)
        }
        None => None,
    };
    let guarded =
        |b: &mut Builder<'_>, x| blind.map_or(Ok(x), |blind| formula!(b, Where(blind, 0.0, x)));
    // Its scores are left unmasked, or its weights, and every gradient behind them, would be NaN.
    let scores = match bias.filter(|_| hides) {
        Some(bias) => formula!(b, Add(capped, { guarded(b, bias)? }))?,
        None => biased,
    };
    let weights = formula!(b, Softmax({ b.cast(scores, precision(op)?.unwrap_or(dtype))? }))?;
    let weights = b.cast(weights, dtype)?;
    let y = groups.weigh(b, weights, v)?;
    let y = guarded(b, y)?;
    let mut y = groups.merge(b, y)?;
    if packed {
        y = b.permuted(y, [0, 2, 1, 3])?;
        y = b.merge(y, &[1, 1, 2])?;
    }
    let mut outputs: Values = smallvec![y, k, v];
    if op.outputs == 4 {
        let stages = [products, capped, biased, guarded(b, weights)?];
        outputs.push(groups.merge(b, stages[op.int("qk_matmul_output_mode") as usize])?);
    }
    Ok(Some(outputs))
}

/// What is added to the scores: the mask, and minus infinity where a query may not see a key.
fn bias(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    q: Value,
    k: Value,
) -> Result<Option<Value>> {
    let (queries, total) = (b.extent(q, 2)?, b.extent(k, 2)?);
    let lengths = optional(inputs, LENGTHS).map(|lengths| {
        let lengths = b.indices("nonpad_kv_seqlen", lengths)?;
        b.with_axes(lengths, 1, 3)
    });
    let lengths = lengths.transpose()?;
    let offset = match (optional(inputs, PAST_KEY), lengths) {
        (Some(past), _) => b.extent(past, 2)?,
        (_, Some(lengths)) => formula!(b, Sub(lengths, queries))?,
        _ => b.ints([0]),
    };
    let left = op.int("left_window_size");
    let right = if op.int("is_causal") != 0 { 0 } else { op.int("right_window_size") };
    let key = b.counting(total, 0)?;
    let mut hidden = Vec::new();
    if left >= 0 || right >= 0 {
        let ahead = formula!(b, Sub(key, Add({ b.counting(queries, 1)? }, offset)))?;
        if left >= 0 {
            hidden.push(formula!(b, Less(ahead, { b.ints([-left]) }))?);
        }
        if right >= 0 {
            hidden.push(formula!(b, Less({ b.ints([right]) }, ahead))?);
        }
    }
    if let Some(lengths) = lengths {
        hidden.push(formula!(b, Less(lengths, Add(key, 1.0)))?);
    }
    let (zero, never) = (b.number(q, 0.0)?, b.number(q, f64::NEG_INFINITY)?);
    let mut bias = None;
    for hidden in hidden {
        bias = Some(formula!(b, Where(hidden, never, { bias.unwrap_or(zero) }))?);
    }
    let Some(mask) = optional(inputs, MASK) else { return Ok(bias) };
    let mut mask = match b.dtype(mask)? {
        DType::BOOL => formula!(b, Where(mask, zero, never))?,
        _ => b.cast(mask, b.dtype(q)?)?,
    };
    let last = b.rank_of(mask)? - 1;
    let (own, wanted) = (b.ty(mask)?.shape[last], b.ty(k)?.shape[2]);
    if own != wanted || own == UNKNOWN {
        let missing = [b.ints([0]), formula!(b, Sub(total, { b.extent(mask, last)? }))?];
        mask =
            formula!(b, Pad(mask, { b.along("Concat", &missing, 0)? }, never, { b.ints([-1]) }))?;
    }
    bias.map_or(Ok(mask), |bias| formula!(b, Add(mask, bias))).map(Some)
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
    let scores = groups.scores(b, q, keys)?;
    let weights = formula!(b, Softmax({ stage(b, "score_mod", scores)? }))?;
    let weights = stage(b, "prob_mod", weights)?;
    let y = groups.weigh(b, weights, v)?;
    let y = groups.merge(b, y)?;
    b.cast(y, dtype)
}
