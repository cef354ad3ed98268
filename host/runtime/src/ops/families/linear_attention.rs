//! Attention by a state that each token updates, written as a loop over the tokens.
//!
//! The state is [batch, key heads, value heads of each, key width, value width], so that heads
//! which share a key or a state broadcast against it.

use smallvec::smallvec;

use super::heads::{REST, count, expect_rank, per_head, scale, unpack};
use super::*;
use crate::ops::{Repeat, Sweep};

const PAST: usize = 3;
const DECAY: usize = 4;
const BETA: usize = 5;

pub(super) fn ops() -> Vec<Definition> {
    let rest = [fixed("past_state"), data("decay"), data("beta")].map(|input| input.optional());
    let inputs = [["query", "key", "value"].map(data), rest].concat();
    vec![
        (Definition::composite("LinearAttention", inputs, linear_attention).since(27).outputs(3))
            .with("q_num_heads", Presence::Required, 0)
            .with("kv_num_heads", Presence::Required, 0)
            .attribute("v_num_heads", 0)
            .attribute("update_rule", "gated_delta")
            .attribute("scale", 0.0)
            .attribute("chunk_size", 64)
            .attribute_since("v_num_heads", 29),
    ]
}

/// The count of key heads, and how many query heads and value heads each has.
fn heads(op: &Op) -> Result<[usize; 3]> {
    let (queries, keys) = (count(op, "q_num_heads")?, count(op, "kv_num_heads")?);
    let values = if op.int("v_num_heads") == 0 { keys } else { count(op, "v_num_heads")? };
    if queries % keys != 0 || values % keys != 0 || (op.int("v_num_heads") != 0 && queries != keys)
    {
        return Err(Error::invalid(format!(
            "{keys} key heads cannot serve {queries} query heads and {values} value heads"
        )));
    }
    Ok([keys, queries / keys, values / keys])
}

fn check(site: &Site<'_>) -> Result<Types> {
    let [keys, queries, values] = heads(site.op)?.map(|count| count as i64);
    expect_rank(site, &[0, 1, 2, DECAY, BETA], 3)?;
    let (q, states) = (site.input(0).shape, keys * values);
    let widths = [per_head(q[2], keys * queries)?, per_head(site.input(2).shape[2], states)?];
    let rows = |index, usual: i64, other: &[i64]| {
        let width = site.optional(index).map_or(usual, |input| input.shape[2]);
        site.expect_shape(
            index,
            &[q[0], q[1], if width == usual { usual } else { shape::product(other) }],
        )
    };
    rows(1, UNKNOWN, &[keys, widths[0]])?;
    rows(2, UNKNOWN, &[UNKNOWN])?;
    rows(DECAY, states, &[states, widths[0]])?;
    rows(BETA, 1, &[states])?;
    site.expect_shape(PAST, &[q[0], states, widths[0], widths[1]])?;
    site.unchanged()
}

fn linear_attention(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let rule = op.choice("update_rule", &["linear", "gated", "delta", "gated_delta"])?;
    let [past, decay, beta] = [PAST, DECAY, BETA].map(|index| optional(inputs, index));
    for (name, given, word) in [("decay", decay, "gated"), ("beta", beta, "delta")] {
        if given.is_some() != rule.contains(word) {
            let verb = if given.is_some() { "takes no" } else { "needs the" };
            return Err(Error::invalid(format!("the update_rule {rule} {verb} input {name}")));
        }
    }
    let (q, [_, k, v]) = (b.private_op(op, "check", inputs).reshape(check)?, required(inputs));
    let [keys, queries, values] = heads(op)?;
    let unpacked = |b: &mut Builder<'_>, x, sizes: [usize; 4]| {
        let x = b.single(x)?;
        unpack(b, op, x, &sizes)
    };
    let q = unpacked(b, q, [keys, 1, queries, REST])?;
    let k = unpacked(b, k, [keys, 1, 1, REST])?;
    let v = unpacked(b, v, [keys, values, 1, REST])?;
    let (wide, given) = (b.dtype(q)?, Some(op.float("scale")).filter(|&scale| scale != 0.0));
    let mut scanned = vec![formula!(b, Mul(q, { scale(b, given, q, wide)? }))?, k, v];
    if let Some(decay) = decay {
        scanned.push(formula!(b, Exp({ unpacked(b, decay, [keys, values, REST, 1])? }))?);
    }
    if let Some(beta) = beta {
        let beta = formula!(b, Expand(beta, { b.ints([(keys * values) as i64]) }))?;
        scanned.push(unpacked(b, beta, [keys, values, REST, 1])?);
    }

    let sizes = [(q, 0), (v, 2), (v, 3), (q, 5), (v, 5)];
    let start = match past {
        Some(past) => {
            let past = b.cast(past, wide)?;
            b.regroup(past, &sizes.map(|axis| vec![axis]))?
        }
        None => {
            let sizes =
                sizes.iter().map(|&(of, axis)| b.extent(of, axis)).collect::<Result<Vec<_>>>()?;
            formula!(b, Expand({ b.number(q, 0.0)? }, { b.along("Concat", &sizes, 0)? }))?
        }
    };
    let (tokens, stacks) = (Sweep { axis: 1, backwards: false }, 1 + usize::from(op.outputs == 3));
    let repeat = Repeat {
        carried: vec![start],
        scanned: scanned.into_iter().map(|x| (x, tokens)).collect(),
        stacked: vec![(tokens, None); stacks],
        ..Repeat::default()
    };
    let results = b.repeat(repeat, |b, turn| {
        let (mut state, (q, k, mut update)) =
            (turn.carried[0], (turn.slices[0], turn.slices[1], turn.slices[2]));
        if decay.is_some() {
            state = formula!(b, Mul(state, { turn.slices[3] }))?;
        }
        if let Some(&rate) = turn.slices.last().filter(|_| beta.is_some()) {
            update = formula!(b, Mul(Sub(update, MatMul(k, state)), rate))?;
        }
        state = formula!(b, Add(state, Mul({ b.permuted(k, [0, 1, 2, 4, 3])? }, update)))?;
        Ok((None, [state, formula!(b, MatMul(q, state))?, state][..1 + stacks].to_vec()))
    })?;

    let y =
        b.regroup(results[1], &[vec![(q, 0)], vec![(q, 1)], vec![(v, 2), (v, 3), (q, 4), (v, 5)]])?;
    let (mut outputs, kept): (Values, _) =
        (smallvec![b.cast(y, dtype)?], past.map_or(Ok(dtype), |past| b.dtype(past))?);
    let mut axes = vec![vec![(q, 0)], vec![(v, 2), (v, 3)], vec![(q, 5)], vec![(v, 5)]];
    for &state in results.iter().step_by(2) {
        let state = b.regroup(state, &axes)?;
        outputs.push(b.cast(state, kept)?);
        axes.insert(1, vec![(q, 1)]);
    }
    Ok(Some(outputs))
}
