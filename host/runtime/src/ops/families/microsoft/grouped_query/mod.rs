//! GroupQueryAttention: a decoder's attention, with its cache and its rotary embedding.
//!
//! The host reads the sequences' lengths. They decide where new keys go in the cache, which rows of
//! the angles are taken and which keys are hidden, so a device does no arithmetic on integers.

mod sequences;

use smallvec::smallvec;

use self::sequences::{
    cut_to_keys, infer_cache, infer_mask, infer_staged, key_count, mask, place, place_in_window,
    positions,
};
use super::super::attention::form::{self, SWAP};
use super::super::heads::{REST, count, expect_rank, per_head, unpack};
use super::refusals::{flags, no_inputs_from, no_last_output, only_defaults, together};
use super::rotary::rotate_leading;
use super::*;
use crate::ops::builtin;

const PAST_KEY: usize = 3;
const PAST_VALUE: usize = 4;
const LENGTHS: usize = 5;
const TOTAL: usize = 6;
const COS: usize = 7;
const SIN: usize = 8;
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;

pub(super) fn ops() -> Vec<Definition> {
    let maybe = |name: &str| data(name).optional();
    let inputs = [
        &[data("query")][..],
        &["key", "value", "past_key", "past_value"].map(maybe),
        &["seqlens_k", "total_sequence_length"].map(host),
        &["cos_cache", "sin_cache"].map(maybe),
        &[host("position_ids").optional()],
        &["attention_bias", "head_sink", "k_scale", "v_scale"].map(maybe),
        &["q_norm_weight", "k_norm_weight", "query_seqlens"].map(maybe),
    ];
    vec![
        Definition::composite("com.microsoft.GroupQueryAttention", inputs.concat(), lower)
            .outputs(4)
            .with("num_heads", Presence::Required, 0)
            .with("kv_num_heads", Presence::Required, 0)
            .attribute("local_window_size", -1)
            .attribute("causal", 1)
            .attribute("scale", 0.0)
            .attribute("softcap", 0.0)
            .attribute("do_rotary", 0)
            .attribute("rotary_interleaved", 0)
            .attribute("smooth_softmax", -1)
            .attribute("sliding_window_cache", 0)
            .attribute("qk_output", 0)
            .attribute("k_quant_type", "NONE")
            .attribute("v_quant_type", "NONE")
            .attribute("kv_cache_bit_width", 0)
            // These apply only to inputs that are refused.
            .with("qk_norm_epsilon", Presence::Optional, 0.0)
            .with("q_norm_epsilon", Presence::Optional, 0.0)
            .with("k_norm_epsilon", Presence::Optional, 0.0)
            .complete(check_attributes),
    ]
}

/// Whether the cache holds only the latest tokens.
fn slides(op: &Op) -> bool {
    op.int("sliding_window_cache") == 1
}

fn check_attributes(op: &mut Op) -> Result<()> {
    only_defaults(op, &["qk_output", "k_quant_type", "v_quant_type", "kv_cache_bit_width"])?;
    no_last_output(op, "output_qk")?;
    flags(op, &["causal", "do_rotary", "rotary_interleaved", "sliding_window_cache"])?;
    if slides(op) && op.int("local_window_size") < 1 {
        return Err(Error::invalid("sliding_window_cache needs a positive local_window_size"));
    }
    let (heads, kv_heads) = (count(op, "num_heads")?, count(op, "kv_num_heads")?);
    if heads % kv_heads != 0 {
        return Err(Error::invalid(format!(
            "num_heads is {heads}, but must be a multiple of kv_num_heads, which is {kv_heads}"
        )));
    }
    match (op.int("local_window_size"), op.int("causal")) {
        (-1, _) | (1.., 1) => Ok(()),
        (window, _) => Err(Error::invalid(format!(
            "the attribute local_window_size is {window}, but must be -1, or positive if causal is 1"
        ))),
    }
}

fn lower(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    no_inputs_from(op, inputs, SINKS + 1)?;
    [[1, 2], [PAST_KEY, PAST_VALUE], [COS, SIN]]
        .into_iter()
        .try_for_each(|pair| together(op, inputs, pair))?;
    if slides(op) && optional(inputs, PAST_KEY).is_none() {
        return Err(Error::invalid(
            "sliding_window_cache needs the inputs past_key and past_value",
        ));
    }
    if slides(op) && optional(inputs, BIAS).is_some() {
        return Err(Error::unimplemented(
            "the input attention_bias is not supported with sliding_window_cache; export the model with a whole cache",
        ));
    }
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let (heads, kv_heads) = (count(op, "num_heads")?, count(op, "kv_num_heads")?);
    // It comes first, since it checks every shape.
    let mask = b.private_op(op, "mask", inputs).table(infer_mask, mask)?;
    let [mut q, mut k, v] = match inputs[..3] {
        [Some(q), Some(k), Some(v)] => [q, k, v],
        _ => split(b, required::<1>(inputs)[0], [heads, kv_heads, kv_heads])?,
    };
    // The inputs of a part that reads the lengths. The second is [batch, tokens, ..].
    let with_lengths = |first, second| {
        [Some(first), Some(second), None, None, None, inputs[LENGTHS], inputs[TOTAL]]
    };
    if op.int("do_rotary") == 1 {
        let (Some(cos), Some(sin)) = (optional(inputs, COS), optional(inputs, SIN)) else {
            return Err(Error::invalid("do_rotary needs the inputs cos_cache and sin_cache"));
        };
        let rest = [Some(cos), None, optional(inputs, POSITIONS)];
        let positions =
            b.private_op(op, "positions", &[&with_lengths(q, q)[..], &rest].concat())
                .table(|site| Type::one(DType::I64, &site.input(1).shape[..2]), positions)?;
        let angles = [formula!(b, Gather(cos, positions))?, formula!(b, Gather(sin, positions))?];
        let interleaved = op.int("rotary_interleaved");
        q = rotate_leading(b, op, (q, heads), angles, interleaved)?;
        k = rotate_leading(b, op, (k, kv_heads), angles, interleaved)?;
    }
    let q = unpack(b, op, q, &[heads, REST])?;
    // Gives the op's output, and the keys or the values with tokens before heads.
    let mut cached = |new, past| {
        let (present, whole) = match optional(inputs, past) {
            None => {
                let new = unpack(b, op, new, &[kv_heads, REST])?;
                return Ok((b.permuted(new, SWAP)?, new));
            }
            // Queries may see tokens that this call pushes out of the cache.
            Some(past) if slides(op) => (
                b.private_op(op, "window", &with_lengths(past, new))
                    .splice(|site| site.unchanged(), place_in_window)?,
                b.private_op(op, "staged", &with_lengths(past, new)).splice(infer_staged, place)?,
            ),
            Some(past) => {
                let cache = b.private_op(op, "cache", &with_lengths(past, new));
                cache.splice(infer_cache, place).map(|present| (present, present))?
            }
        };
        let mut operands = with_lengths(whole, q);
        operands[PAST_KEY] = slides(op).then_some(present);
        let seen = b.private_op(op, "keys", &operands).view(
            |site| {
                let (sizes, keys) = (site.input(0).shape, key_count(site)?);
                Type::one(site.input(0).dtype, &[sizes[0], keys, sizes[1], sizes[3]][..])
            },
            |site, layout, _| Ok(smallvec![cut_to_keys(site, layout, 2)?.permuted(&SWAP)]),
        );
        seen.map(|seen| (present, seen))
    };
    let ((present_key, k), (present_value, v)) = (cached(k, PAST_KEY)?, cached(v, PAST_VALUE)?);
    let bias = optional(inputs, BIAS).map(|bias| {
        b.private_op(op, "bias", &with_lengths(bias, q)).view(
            |site| site.resized(3, key_count(site)?),
            |site, layout, _| Ok(smallvec![cut_to_keys(site, layout, 3)?]),
        )
    });
    let bias = bias.transpose()?;
    let sinks = match optional(inputs, SINKS) {
        None if op.int("smooth_softmax") == 1 => {
            let zero = b.constant(Array::number(dtype, 0.0)?);
            Some(formula!(b, Expand(zero, { b.ints([heads as i64]) }))?)
        }
        given => given,
    };
    let attributes = [
        ("scale", op.float("scale").into()),
        ("softcap", op.float("softcap").into()),
        ("right_window_size", (op.int("causal") - 1).into()),
        // Only a window can leave a row of padding no key.
        ("guard", if op.int("local_window_size") > 0 { "empty" } else { "none" }.into()),
    ];
    let operands = [Some(q), Some(k), Some(v), bias, Some(mask), None, None, sinks];
    let y = b.apply(Op::new(builtin(form::NAME), &attributes, 1)?, &operands)?[0];
    Ok(Some(smallvec![b.merge(y, &[1, 1, 2])?, present_key, present_value]))
}

/// Q, K and V, which have these counts of heads, from the last axis of `packed`.
fn split(b: &mut Builder<'_>, packed: Value, heads: [usize; 3]) -> Result<[Value; 3]> {
    let all = b.ints([heads.iter().sum::<usize>() as i64]);
    let width = formula!(b, Div({ b.extent(packed, 2)? }, all))?;
    let sizes = formula!(b, Mul(width, { b.ints(heads.map(|count| count as i64)) }))?;
    let split = Op::new(builtin("Split"), &[("axis", 2.into())], 3)?;
    let parts = b.apply(split, &[Some(packed), Some(sizes)])?;
    Ok([parts[0], parts[1], parts[2]])
}

/// Checks the shapes of all the op's inputs, and their lengths against the cache's.
fn check(site: &Site<'_>) -> Result<()> {
    expect_rank(site, &[0], 3)?;
    expect_rank(site, &[PAST_KEY, BIAS], 4)?;
    expect_rank(site, &[COS, POSITIONS], 2)?;
    let (heads, kv_heads) = (site.op.int("num_heads"), site.op.int("kv_num_heads"));
    let [batch, tokens, hidden] = std::array::from_fn(|axis| site.input(0).shape[axis]);
    let packed = if site.optional(1).is_some() { heads } else { heads + 2 * kv_heads };
    let width = per_head(hidden, packed).map_err(|error| error.context("query"))?;
    let past = site.optional(PAST_KEY).map_or(0, |past| past.shape[2]);
    for index in [1, 2] {
        site.expect_shape(index, &[batch, tokens, shape::product(&[kv_heads, width])])?;
        site.expect_shape(index + 2, &[batch, kv_heads, past, width])?;
    }
    let lengths = site.input(LENGTHS);
    if !matches!(lengths.dtype, DType::I32 | DType::I64)
        || shape::unify(shape::product(lengths.shape), batch).is_none()
    {
        let (dtype, sizes) = (lengths.dtype, Shown(lengths.shape));
        return Err(Error::invalid(format!(
            "seqlens_k must be an int32 for each sequence of the batch, but is {dtype}{sizes}"
        )));
    }
    if let Some(cos) = site.optional(COS) {
        site.expect_shape(SIN, cos.shape)?;
        if cos.shape[1] == 0 || width != UNKNOWN && cos.shape[1] > width / 2 {
            return Err(Error::invalid(format!(
                "cos_cache {} must have from one column to half as many as a head is wide",
                Shown(cos.shape)
            )));
        }
    }
    site.expect_shape(SINKS, &[heads])?;
    let total = site.integer(TOTAL)?;
    if let Some(bias) = site.optional(BIAS) {
        let or_one = |axis: usize, size| if bias.shape[axis] == 1 { 1 } else { size };
        let keys = total.map_or(UNKNOWN, |total| total.max(0));
        site.expect_shape(BIAS, &[or_one(0, batch), or_one(1, heads), tokens, keys])?;
    }
    if slides(site.op) {
        return sequences::check_capacity(site.op, past);
    }
    total.map_or(Ok(()), |total| sequences::check_total(total, past, tokens))
}
