//! GroupQueryAttention: a decoder's attention, with its cache and its rotary embedding.
//!
//! The host reads the sequences' lengths. They decide where new keys go in the cache, which rows of
//! the angles are taken and which keys are hidden, so a device does no arithmetic on integers.

use std::ops::Range;

use smallvec::smallvec;

use super::super::attention::form::{self, SWAP};
use super::super::heads::{REST, count, expect_rank, per_head, unpack};
use super::refusals::{flags, no_inputs_from, no_last_output, only_defaults, together};
use super::rotary::rotate_leading;
use super::*;
use crate::Code;
use crate::ops::{Splice, builtin};
use crate::tensor::Layout;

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

fn check_attributes(op: &mut Op) -> Result<()> {
    only_defaults(op, &["sliding_window_cache", "qk_output"])?;
    only_defaults(op, &["k_quant_type", "v_quant_type", "kv_cache_bit_width"])?;
    no_last_output(op, "output_qk")?;
    flags(op, &["causal", "do_rotary", "rotary_interleaved"])?;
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
    let mut present = |new, past| match optional(inputs, past) {
        Some(past) => {
            b.private_op(op, "cache", &with_lengths(past, new)).splice(infer_cache, place)
        }
        None => unpack(b, op, new, &[kv_heads, REST]).and_then(|new| b.permuted(new, SWAP)),
    };
    let (present_key, present_value) = (present(k, PAST_KEY)?, present(v, PAST_VALUE)?);
    let q = unpack(b, op, q, &[heads, REST])?;
    let mut seen = |cache| {
        b.private_op(op, "keys", &with_lengths(cache, q)).view(
            |site| {
                let sizes = site.input(0).shape;
                Type::one(
                    site.input(0).dtype,
                    &[sizes[0], key_count(site)?, sizes[1], sizes[3]][..],
                )
            },
            |site, layout, _| Ok(smallvec![cut_to_keys(site, layout, 2)?.permuted(&SWAP)]),
        )
    };
    let (k, v) = (seen(present_key)?, seen(present_value)?);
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

/// The sequences of one call.
struct Sequences {
    /// How many tokens each is given, with any padding.
    tokens: i64,
    total: i64,
    /// How long each is after the call, without padding.
    lengths: Dims,
    window: Option<i64>,
}

impl Sequences {
    /// `None` until enough is known. Input `sized` is [batch, tokens, ..].
    fn of(site: &Site<'_>, sized: usize) -> Result<Option<Self>> {
        let (tokens, total) = (site.input(sized).shape[1], site.integer(TOTAL)?);
        let (Some(last), Some(total), 0..) = (site.input(LENGTHS).value, total, tokens) else {
            return Ok(None);
        };
        if total < tokens {
            return Err(Error::invalid(format!(
                "total_sequence_length is {total}, but must count the query's {tokens} tokens"
            )));
        }
        // Only a first prompt is padded.
        let least = if tokens == total { 1 } else { tokens.max(1) };
        let mut lengths = last.to_indices()?;
        for length in &mut lengths {
            if !(least - 1..total).contains(length) {
                return Err(Error::invalid(format!(
                    "seqlens_k holds {length}, but must be from {} to {}, for {tokens} new tokens \
                     and a total_sequence_length of {total}",
                    least - 1,
                    total - 1
                )));
            }
            *length += 1;
        }
        let window = Some(site.op.int("local_window_size")).filter(|&window| window > 0);
        Ok(Some(Self { tokens, total, lengths, window }))
    }

    fn in_run(site: &Site<'_>) -> Result<Self> {
        Ok(Self::of(site, 1)?.expect("a run knows its sizes and its host-valued inputs"))
    }

    /// How many tokens each had before the call.
    fn pasts(&self) -> impl Iterator<Item = i64> {
        self.lengths.iter().map(|length| (length - self.tokens).max(0))
    }

    /// The keys that some query may see. The last query of the longest sequence stands at their end.
    fn keys(&self) -> Range<i64> {
        let shortest = self.pasts().min().unwrap_or(0);
        let first = self.window.map_or(0, |window| (shortest + 1 - window).max(0));
        first..self.pasts().max().unwrap_or(0) + self.tokens
    }

    /// A mask needs a row for each query, unless the form's causality is all that tells them apart.
    fn mask_shape(&self) -> [i64; 4] {
        let is_even = self.pasts().min() == self.pasts().max();
        let rows = if is_even && self.window.is_none() { 1 } else { self.tokens };
        [self.lengths.len() as i64, 1, rows, self.keys().end - self.keys().start]
    }
}

fn key_count(site: &Site<'_>) -> Result<i64> {
    Ok(Sequences::of(site, 1)?.map_or(UNKNOWN, |it| it.keys().end - it.keys().start))
}

fn cut_to_keys(site: &Site<'_>, layout: &Layout, axis: usize) -> Result<Layout> {
    let keys = Sequences::in_run(site)?.keys();
    Ok(layout.sliced(axis, keys.start, keys.end - keys.start, 1))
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
    match total.filter(|&total| past >= 0 && tokens >= 0 && total > past.saturating_add(tokens)) {
        Some(total) => Err(Error::invalid(format!(
            "total_sequence_length is {total}, but past_key has only {past} tokens and the query {tokens}"
        ))),
        None => Ok(()),
    }
}

fn infer_mask(site: &Site<'_>) -> Result<Types> {
    check(site)?;
    let unknown = [site.input(0).shape[0], 1, UNKNOWN, UNKNOWN];
    Type::one(DType::BOOL, &Sequences::of(site, 0)?.map_or(unknown, |it| it.mask_shape())[..])
}

/// Which of the keys each query sees.
fn mask(site: &Site<'_>) -> Result<Option<Array>> {
    let Some(sequences) = Sequences::of(site, 0)?.filter(|_| site.is_settled()) else {
        return Ok(None);
    };
    let (sizes, keys) = (sequences.mask_shape(), sequences.keys());
    let is_causal = site.op.int("causal") == 1 && sizes[2] == sequences.tokens;
    let (mut seen, size) = (Vec::new(), shape::byte_size(DType::BOOL, &sizes)?);
    seen.try_reserve_exact(size).map_err(|_| {
        Error::new(
            Code::ResourceExhausted,
            format!("there is no memory for a mask of {size} bytes"),
        )
    })?;
    for (&length, past) in sequences.lengths.iter().zip(sequences.pasts()) {
        for next in (past + 1..).take(sizes[2] as usize) {
            let end = if is_causal { next.min(length) } else { length };
            let start = sequences.window.map_or(0, |window| next - window).min(end);
            let row = seen.len();
            for (until, is_seen) in [(start, 0_u8), (end, 1), (keys.end, 0)] {
                seen.resize(row + (until - keys.start).max(0) as usize, is_seen);
            }
        }
    }
    Array::from_bytes(DType::BOOL, &sizes, seen).map(Some)
}

/// The row of the angles for each token.
fn positions(site: &Site<'_>) -> Result<Option<Array>> {
    let Some(sequences) = Sequences::of(site, 1)?.filter(|_| site.is_settled()) else {
        return Ok(None);
    };
    let (sizes, tokens) = (&site.input(1).shape[..2], sequences.tokens);
    let given = site.optional(POSITIONS).and_then(|ids| ids.value).map(Array::to_indices);
    let from = |first: i64| (0..tokens).map(move |token| first.saturating_add(token));
    let rows: Vec<_> = match given.transpose()? {
        None => sequences.pasts().flat_map(from).collect(),
        // By the schema, a first prompt reads only the first of them.
        Some(ids) if tokens == sequences.total && !ids.is_empty() => {
            sequences.pasts().flat_map(|_| from(ids[0])).collect()
        }
        Some(ids) => site.expect_shape(POSITIONS, sizes).map(|()| ids.into_vec())?,
    };
    let most = site.input(COS).shape[0];
    match rows.iter().find(|row| !(0..most).contains(row)) {
        Some(row) => Err(Error::invalid(format!(
            "a token stands at position {row}, but cos_cache has only {most} rows"
        ))),
        None => Array::new(sizes, rows).map(Some),
    }
}

/// A buffer with room to spare keeps its length.
fn infer_cache(site: &Site<'_>) -> Result<Types> {
    site.dtype(Takes::Any)?;
    match (site.input(0).shape[2], site.integer(TOTAL)?) {
        (past @ 0.., Some(total)) => site.resized(2, past.max(total)),
        _ => site.resized(2, UNKNOWN),
    }
}

fn place(site: &Site<'_>, new: &Layout) -> Result<Splice> {
    let (sequences, cache) = (Sequences::in_run(site)?, site.input(0).shape);
    let fits = sequences.lengths.len() as i64 == cache[0]
        && sequences.pasts().all(|past| past <= cache[2])
        && *new.shape() == [cache[0], sequences.tokens, shape::product(&[cache[1], cache[3]])];
    // The mask has said more, unless nothing reads the attention itself.
    let by_heads = fits.then(|| new.reshaped(&[cache[0], sequences.tokens, cache[1], cache[3]]));
    let by_heads = by_heads.flatten().ok_or_else(|| {
        let (cache, new) = (Shown(cache), Shown(new.shape()));
        Error::invalid(format!("the cache {cache} does not fit the new tokens {new} and seqlens_k"))
    })?;
    Ok(Splice { axis: 2, kept: sequences.pasts().collect(), added: by_heads.permuted(&SWAP) })
}
