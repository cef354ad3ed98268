//! Attention, which projects its own input, and MultiHeadAttention.

use smallvec::smallvec;

use super::super::attention::form::{self, SWAP};
use super::super::heads::{REST, count, expect_rank, unpack};
use super::refusals::{flags, no_inputs_from, no_last_output, only_defaults, together};
use super::*;
use crate::ops::builtin;

/// The position of `attention_bias` in both ops.
const BIAS: usize = 5;

pub(super) fn ops() -> Vec<Definition> {
    let maybe = |name: &str| data(name).optional();
    let shared = |definition: Definition| {
        definition
            .with("num_heads", Presence::Required, 0)
            .attribute("unidirectional", 0)
            .attribute("scale", 0.0)
            .attribute("mask_filter_value", -10000.0)
    };
    let projecting = [
        &[data("input"), data("weights"), maybe("bias"), fixed("mask_index").optional()][..],
        &["past", "attention_bias", "past_sequence_length"].map(maybe),
    ];
    let projected = [
        &[data("query")][..],
        &["key", "value", "bias"].map(maybe),
        &[fixed("key_padding_mask").optional()],
        &["attention_bias", "past_key", "past_value"].map(maybe),
        &["past_sequence_length", "cache_indirection"].map(maybe),
    ];
    vec![
        shared(Definition::composite("com.microsoft.Attention", projecting.concat(), attention))
            .outputs(2)
            .with("qkv_hidden_sizes", Presence::Optional, Attribute::Ints(vec![]))
            .attribute("do_rotary", 0)
            .attribute("rotary_embedding_dim", 0)
            .attribute("past_present_share_buffer", 0)
            .complete(|op| {
                only_defaults(
                    op,
                    &["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"],
                )?;
                flags(op, &["unidirectional"])
            }),
        shared(Definition::composite(
            "com.microsoft.MultiHeadAttention",
            projected.concat(),
            multi_head,
        ))
        .outputs(4)
        .complete(|op| no_last_output(op, "qk").and_then(|()| flags(op, &["unidirectional"]))),
    ]
}

/// The three parts of `x` along an axis. They are equal unless `sizes` is given.
fn thirds(b: &mut Builder<'_>, x: Value, axis: i64, sizes: Option<Value>) -> Result<[Value; 3]> {
    let parts =
        b.apply(Op::new(builtin("Split"), &[("axis", axis.into())], 3)?, &[Some(x), sizes])?;
    Ok([parts[0], parts[1], parts[2]])
}

fn check_projection(site: &Site<'_>) -> Result<()> {
    site.dtype(Takes::Floats)?;
    expect_rank(site, &[0], 3)?;
    site.expect_shape(1, &[site.input(0).shape[2], UNKNOWN])?;
    let (columns, heads) = (site.input(1).shape[1], count(site.op, "num_heads")? as i64);
    site.expect_shape(2, &[columns])?;
    site.expect_shape(4, &[2, site.input(0).shape[0], heads, UNKNOWN, UNKNOWN])?;
    let is_size = |size: i64| (1..1 << 60).contains(&size) && size % heads == 0;
    match site.op.ints("qkv_hidden_sizes") {
        None if columns == UNKNOWN || columns % (3 * heads) == 0 => Ok(()),
        None => Err(Error::invalid(format!(
            "the {columns} columns of weights do not divide among Q, K and V of {heads} heads"
        ))),
        Some(&[q, k, v]) if q == k && is_size(q) && is_size(v) => {
            site.expect_shape(1, &[UNKNOWN, q + k + v])
        }
        Some(sizes) => Err(Error::invalid(format!(
            "qkv_hidden_sizes is {sizes:?}, but must be three multiples of num_heads, the first two equal"
        ))),
    }
}

fn attention(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    no_inputs_from(op, inputs, BIAS + 1)?;
    b.inspect(op, inputs, check_projection)?;
    let mut packed = b.call("MatMul", &required::<2>(inputs))?;
    if let Some(bias) = optional(inputs, 2) {
        packed = formula!(b, Add(packed, bias))?;
    }
    projected(b, op, packed, inputs)
}

/// The rest of Attention, from Q, K and V side by side. It reads none of the first three inputs.
pub(super) fn projected(
    b: &mut Builder<'_>,
    op: &Op,
    packed: Value,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let (heads, past) = (count(op, "num_heads")?, optional(inputs, 4));
    let sizes = op.ints("qkv_hidden_sizes").map(|sizes| b.ints(sizes));
    let [q, k, v] = thirds(b, packed, 2, sizes)?.map(|x| unpack(b, op, x, &[heads, REST]));
    let (q, mut pair) = (q?, [k?, v?]);
    let mut present = None;
    if past.is_some() || op.outputs > 1 {
        // One tensor holds both caches, as [2, batch, heads, tokens, width].
        let stacked = [b.with_axes(pair[0], 0, 1)?, b.with_axes(pair[1], 0, 1)?];
        let stacked = b.along("Concat", &stacked, 0).map_err(|error| error.context("present"))?;
        let new = b.permuted(stacked, [0, 1, 3, 2, 4])?;
        let whole = past.map_or(Ok(new), |past| b.along("Concat", &[past, new], 3));
        let whole = whole.map_err(|error| error.context("past"))?;
        let halves = b.apply(Op::new::<&str>(builtin("Split"), &[], 2)?, &[Some(whole)])?;
        for (x, half) in pair.iter_mut().zip(halves) {
            let half = formula!(b, Squeeze(half, { b.ints([0]) }))?;
            *x = b.permuted(half, SWAP)?;
        }
        present = Some(whole);
    }
    let y = attend(b, op, [q, pair[0], pair[1]], inputs, 3)?;
    Ok(Some([y].into_iter().chain(present).collect()))
}

/// Q, K and V of MultiHeadAttention with their bias, as [batch, tokens, heads, width].
fn by_heads(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<[Value; 3]> {
    let (heads, bias) = (count(op, "num_heads")?, optional(inputs, 3));
    let given: Vec<_> = inputs.iter().take(3).map_while(|&input| input).collect();
    let ranks = given.iter().map(|&x| b.rank_of(x)).collect::<Result<Vec<_>>>()?;
    let unstacked = |b: &mut Builder<'_>, index: usize, parts: usize| {
        if bias.is_some() {
            return Err(Error::unimplemented(
                "the input bias is not supported with packed inputs; add it to them first",
            ));
        }
        let sizes = [UNKNOWN, UNKNOWN, heads as i64, parts as i64, UNKNOWN];
        b.inspect(op, inputs, |site| site.expect_shape(index, &sizes))?;
        let split = Op::new(builtin("Split"), &[("axis", 3.into())], parts)?;
        let parts = b.apply(split, &[Some(given[index])])?.into_iter();
        parts.map(|part| formula!(b, Squeeze(part, { b.ints([3]) }))).collect::<Result<Vec<_>>>()
    };
    match ranks[..] {
        [5] if optional(inputs, 2).is_none() => unstacked(b, 0, 3).map(|it| [it[0], it[1], it[2]]),
        [3, 5] => {
            let pair = unstacked(b, 1, 2)?;
            Ok([unpack(b, op, given[0], &[heads, REST])?, pair[0], pair[1]])
        }
        [3, 3, 3] | [3, 4, 4] => {
            let mut terms = [None; 3];
            if let Some(bias) = bias {
                b.inspect(op, inputs, |site| expect_rank(site, &[3], 1))?;
                let (own, mut last) = (b.extent(given[0], 2)?, b.extent(given[2], ranks[2] - 1)?);
                if ranks[2] == 4 {
                    last = formula!(b, Mul(last, { heads as f64 }))?;
                }
                let sizes = b.along("Concat", &[own, own, last], 0)?;
                terms = thirds(b, bias, 0, Some(sizes)).map_err(|it| it.context("bias"))?.map(Some);
            }
            // Keys and values that come by heads have had their bias.
            let [q, k, v] = [0, 1, 2].map(|index| match (given[index], ranks[index]) {
                (x, 4) => b.permuted(x, SWAP),
                (x, _) => {
                    let x = terms[index].map_or(Ok(x), |term| formula!(b, Add(x, term)))?;
                    unpack(b, op, x, &[heads, REST])
                }
            });
            Ok([q?, k?, v?])
        }
        _ => Err(Error::invalid(format!(
            "query, key and value have the ranks {ranks:?}, but must have [3, 3, 3] or [3, 4, 4], \
             or be packed as [3, 5] or [5]"
        ))),
    }
}

fn multi_head(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    no_inputs_from(op, inputs, 8)?;
    together(op, inputs, [6, 7])?;
    b.takes(op, inputs, Takes::Floats)?;
    let [mut q, k, v] = by_heads(b, op, inputs)?;
    if op.int("unidirectional") == 1 {
        q = b.private_op(op, "causal", &[Some(q), Some(k)]).reshape(|site| {
            match [0, 1].map(|index| site.input(index).shape[1]) {
                [queries, keys] if queries > 1 && keys != UNKNOWN && queries != keys => Err(Error::invalid(format!(
                    "unidirectional needs a new key for each query, but there are {keys} for {queries}"
                ))),
                _ => site.unchanged(),
            }
        })?;
    }
    let [k, v] = [(k, 6), (v, 7)].map(|(new, index)| {
        let by_heads = b.permuted(new, SWAP)?;
        let Some(past) = optional(inputs, index) else { return Ok((new, by_heads)) };
        let present = b.along("Concat", &[past, by_heads], 2);
        let present = present.map_err(|error| error.context(&op.definition.inputs[index].name))?;
        Ok::<_, Error>((b.permuted(present, SWAP)?, present))
    });
    let ((k, present_key), (v, present_value)) = (k?, v?);
    Ok(Some(smallvec![attend(b, op, [q, k, v], inputs, 4)?, present_key, present_value]))
}

/// Checks Q, K and V as [batch, tokens, heads, width], the bias, and the mask at the given position.
fn check(site: &Site<'_>) -> Result<Types> {
    let [q, k, v] = [0, 1, 2].map(|index| site.input(index).shape);
    let ([batch, queries, heads], keys) = ([q[0], q[1], q[2]], k[1]);
    let fits =
        |x: &[i64], sizes: &[i64]| x.iter().zip(sizes).all(|(&a, &b)| shape::unify(a, b).is_some());
    if !fits(k, &[batch, keys, heads, q[3]]) || !fits(v, &[batch, keys, heads]) {
        let (q, k, v) = (Shown(q), Shown(k), Shown(v));
        return Err(Error::invalid(format!(
            "as [batch, tokens, heads, width], Q {q}, K {k} and V {v} do not fit together"
        )));
    }
    let or_one =
        |sizes: &[i64], axis: usize, size| if sizes.get(axis) == Some(&1) { 1 } else { size };
    if let Some(bias) = site.optional(BIAS).map(|bias| bias.shape) {
        site.expect_shape(BIAS, &[or_one(bias, 0, batch), or_one(bias, 1, heads), queries, keys])?;
    }
    let index = site.numbers()[0] as usize;
    let name = &site.op.definition.inputs[index].name;
    match site.optional(index).map(|mask| mask.shape) {
        None => {}
        Some(&[length]) => {
            let lengths =
                [1, 2, 3].map(|times| batch.saturating_mul(times).saturating_add(times / 3 * 2));
            if batch != UNKNOWN && length != UNKNOWN && !lengths.contains(&length) {
                return Err(Error::invalid(format!(
                    "{name} has {length} values, but a batch of {batch} needs one of {lengths:?}"
                )));
            }
        }
        Some(mask @ [_, _]) => {
            site.expect_shape(index, &[or_one(mask, 0, batch), or_one(mask, 1, keys)])?
        }
        Some([_, _, _]) => site.expect_shape(index, &[batch, queries, keys])?,
        Some(mask) => {
            return Err(Error::unimplemented(format!(
                "{name} {} is not supported; give it from 1 to 3 axes",
                Shown(mask)
            )));
        }
    }
    site.unchanged()
}

/// The result, from Q, K and V with tokens before heads. Input `mask` is the op's mask.
fn attend(
    b: &mut Builder<'_>,
    op: &Op,
    [q, k, v]: [Value; 3],
    inputs: &[Option<Value>],
    mask: usize,
) -> Result<Value> {
    let mut checked = [Some(q), Some(k), Some(v), None, None, optional(inputs, BIAS)];
    checked[mask] = optional(inputs, mask);
    let q = b.private_op(op, "check", &checked).given([mask]).reshape(check)?;
    let mut bias = optional(inputs, BIAS);
    if let Some(given) = optional(inputs, mask) {
        let given = b.indices(&op.definition.inputs[mask].name, given)?;
        let padding = padding(b, op, given, k)?;
        bias = Some(bias.map_or(Ok(padding), |bias| formula!(b, Add(bias, padding)))?);
    }
    let attributes = [
        ("scale", op.float("scale").into()),
        ("right_window_size", (op.int("unidirectional") - 1).into()),
        ("guard", "none".into()),
    ];
    let form = Op::new(builtin(form::NAME), &attributes, 1)?;
    let y = b.apply(form, &[Some(q), Some(k), Some(v), bias])?[0];
    b.merge(y, &[1, 1, 2])
}

/// What a mask adds to the scores.
fn padding(b: &mut Builder<'_>, op: &Op, mask: Value, k: Value) -> Result<Value> {
    // A finite value must stay so, or a wholly masked row would be NaN.
    let lowest = match b.dtype(k)? {
        DType::F16 => half::f16::MIN.to_f64(),
        DType::BF16 => half::bf16::MIN.to_f64(),
        _ => f64::NEG_INFINITY,
    };
    let (zero, filter) =
        (b.number(k, 0.0)?, b.number(k, op.float("mask_filter_value").max(lowest))?);
    let rank = b.rank_of(mask)?;
    if rank > 1 {
        let mask = b.with_axes(mask, 1, 4 - rank)?;
        return formula!(b, Where(Less(0.0, mask), zero, filter));
    }
    // The list holds each sequence's end, and may hold its start. Without one, a zero stands in.
    let list = [mask, b.ints([0])];
    let list = b.along("Concat", &list, 0)?;
    let [end, start] = [0, 1].map(|half| {
        let places = b.private_op(op, "bounds", &[Some(k), Some(mask)]).given([half]).table(
            |site| Type::one(DType::I64, &[site.input(0).shape[0], 1, 1, 1][..]),
            |site| match (site.input(0).shape[0], site.input(1).shape[0], site.numbers()[0]) {
                (_, UNKNOWN, _) => Ok(None),
                (batch, length, 1) if length - batch != batch => {
                    tabulate(&[batch, 1, 1, 1], |_| length)
                }
                (batch, _, half) => tabulate(&[batch, 1, 1, 1], |entry| half * batch + entry),
            },
        )?;
        formula!(b, Gather(list, places))
    });
    let (end, start, keys) = (end?, start?, b.extent(k, 1)?);
    let key = b.counting(keys, 0)?;
    formula!(b, Where(Less(key, end), Where(Less(key, start), filter, zero), filter))
}
