//! ONNX Runtime's rotary embeddings, as ONNX's.

use super::super::attention::form::SWAP;
use super::super::gathering::checked;
use super::super::heads::{REST, expect_rank, per_head, unpack};
use super::refusals::only_defaults;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let inputs = [data("input"), fixed("position_ids"), data("cos_cache"), data("sin_cache")];
    vec![
        Definition::composite("com.microsoft.RotaryEmbedding", inputs, rotary_embedding)
            .attribute("interleaved", 0)
            .attribute("num_heads", 0)
            .attribute("rotary_embedding_dim", 0)
            .attribute("is_packed_batching", 0)
            .attribute("scale", 1.0)
            .complete(|op| only_defaults(op, &["is_packed_batching", "scale"])),
    ]
}

fn rotary_embedding(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    b.takes(op, inputs, Takes::Floats)?;
    b.inspect(op, inputs, |site| expect_rank(site, &[2, 3], 2))?;
    let [x, positions, cos, sin] = required(inputs);
    let rank = b.rank_of(x)?;
    if !(3..=4).contains(&rank) {
        return Err(Error::invalid(format!("input must have 3 or 4 axes, but is {}", b.ty(x)?)));
    }
    let mut positions = b.indices("position_ids", positions)?;
    if b.rank_of(positions)? != 2 {
        let first = b.only_element("position_ids, unless it is [batch, sequence],", positions)?;
        let tokens = b.extent(x, rank - 2)?;
        let counted = formula!(b, Add({ b.counting(tokens, 0)? }, first))?;
        positions = b.with_axes(counted, 0, 1)?;
    } else {
        // ONNX's op would broadcast too few.
        positions =
            b.private_op(op, "positions", &[Some(positions), None, Some(x)]).reshape(|site| {
                let (ids, x) = (site.input(0).shape, site.input(2).shape);
                let wanted = [x[0], x[x.len() - 2]];
                if ids
                    .iter()
                    .zip(wanted)
                    .any(|(&size, wanted)| shape::unify(size, wanted).is_none())
                {
                    let (wanted, ids) = (Shown(&wanted), Shown(ids));
                    return Err(Error::invalid(format!(
                        "position_ids with two axes must have the shape {wanted}, but has {ids}"
                    )));
                }
                site.unchanged()
            })?;
    }
    let positions = checked(b, positions, (cos, 0), false)?;
    let angles = [formula!(b, Gather(cos, positions))?, formula!(b, Gather(sin, positions))?];
    let (interleaved, part) = (op.int("interleaved"), op.int("rotary_embedding_dim"));
    let mut heads = op.int("num_heads");
    if rank == 3 && heads == 0 && part == 0 {
        // A head is then as wide as the caches say.
        let split = b.private_op(op, "heads", &[Some(x), None, Some(cos)]).reshape(|site| {
            let (x, width) = (site.input(0).shape, shape::product(&[2, site.input(2).shape[1]]));
            let heads = per_head(x[2], width).map_err(|_| {
                Error::invalid(format!("input {} is not made of heads of {width}", Shown(x)))
            })?;
            site.reshaped(&[x[0], x[1], heads, width])
        })?;
        heads = b.ty(split)?.shape[2];
        if heads < 1 {
            let y = tokens_first(b, split, angles, interleaved)?;
            return gives(b.merge(y, &[1, 1, 2]));
        }
    }
    gives(standard(b, x, angles, [interleaved, heads, part]))
}

fn standard(
    b: &mut Builder<'_>,
    x: Value,
    [cos, sin]: [Value; 2],
    [interleaved, heads, part]: [i64; 3],
) -> Result<Value> {
    let mut attributes =
        vec![("interleaved", interleaved.into()), ("rotary_embedding_dim", part.into())];
    attributes.extend((heads != 0).then(|| ("num_heads", heads.into())));
    b.call_with("RotaryEmbedding", &[x, cos, sin], &attributes)
}

/// Turns the whole of each head of [batch, tokens, heads, width].
fn tokens_first(
    b: &mut Builder<'_>,
    x: Value,
    angles: [Value; 2],
    interleaved: i64,
) -> Result<Value> {
    let x = b.permuted(x, SWAP)?;
    let y = standard(b, x, angles, [interleaved, 0, 0])?;
    b.permuted(y, SWAP)
}

/// Turns as much of each head of [batch, tokens, heads × width] as there are angles for.
pub(super) fn rotate_leading(
    b: &mut Builder<'_>,
    op: &Op,
    (x, heads): (Value, usize),
    angles: [Value; 2],
    interleaved: i64,
) -> Result<Value> {
    let pairs = b.ty(angles[0])?.shape[2];
    if pairs != UNKNOWN {
        let part = pairs.saturating_mul(2);
        let is_whole = per_head(b.ty(x)?.shape[2], heads as i64)? == part;
        return standard(
            b,
            x,
            angles,
            [interleaved, heads as i64, if is_whole { 0 } else { part }],
        );
    }
    let x = unpack(b, op, x, &[heads, REST])?;
    let [zero, last, end] = [0, 3, i64::MAX].map(|number| b.ints([number]));
    let part = formula!(b, Mul({ b.extent(angles[0], 2)? }, 2.0))?;
    let leading = formula!(b, Slice(x, zero, part, last))?;
    let parts =
        [tokens_first(b, leading, angles, interleaved)?, formula!(b, Slice(x, part, end, last))?];
    let y = b.along("Concat", &parts, 3)?;
    b.merge(y, &[1, 1, 2])
}
