//! Both methods, on every SIMD level, against the form's definition in `f64`.

use super::*;
use crate::testing::{assert_close, machines, noise};

const INF: f32 = f32::INFINITY;

/// Batch, queries, heads, keys, heads of K and V, and the widths of those two.
type Sizes = [usize; 7];

/// The first five have few rows.
const SIZES: [Sizes; 10] = [
    [1, 1, 1, 1, 1, 1, 1],
    [2, 1, 6, 531, 2, 64, 64],
    [2, 2, 4, 70, 1, 19, 35],
    [1, 3, 2, 2, 2, 8, 3],
    [1, 1, 2, 9, 2, 0, 4],
    [2, 16, 3, 16, 3, 32, 32],
    [1, 150, 1, 150, 1, 16, 8],
    [2, 37, 6, 141, 2, 13, 21],
    [1, 70, 2, 9, 1, 5, 7],
    [1, 20, 1, 9, 1, 0, 4],
];

fn dense<T: Copy>(values: &[T], shape: [usize; 4]) -> Strided<'_, T> {
    let strides = [shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1];
    Strided::new((values, 0), &shape.map(|it| it as i64), &strides.map(|it| it as i64)).unwrap()
}

struct Data {
    sizes: Sizes,
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
}

impl Data {
    fn new(sizes: Sizes) -> Self {
        let [batch, queries, heads, keys, kv_heads, width, v_width] = sizes;
        let [k, v] = [(width, 2), (v_width, 3)]
            .map(|(width, seed)| noise(batch * keys * kv_heads * width, seed));
        Self { sizes, q: noise(batch * queries * heads * width, 1), k, v }
    }

    fn plain(&self) -> Attention<'_> {
        let [batch, queries, heads, keys, kv_heads, width, v_width] = self.sizes;
        Attention {
            q: dense(&self.q, [batch, queries, heads, width]),
            k: dense(&self.k, [batch, keys, kv_heads, width]),
            v: dense(&self.v, [batch, keys, kv_heads, v_width]),
            bias: None,
            mask: None,
            lengths: None,
            past: None,
            sinks: None,
            scale: 0.7,
            softcap: 0.0,
            mask_value: -INF,
            window: [-1, -1],
            guard: Guard::Empty,
        }
    }
}

fn defined(it: &Attention, row: Row) -> Vec<f64> {
    let ([_, keys, kv_heads, width], Row { batch, head, query }) = (it.k.shape, row);
    let (kv_head, [left, right]) = (head / (it.q.shape[2] / kv_heads), it.window);
    let length = it.lengths.map_or(keys as i64, |lengths| lengths.at([0, 0, 0, batch]));
    let position = query as i64 + it.past.unwrap_or(length - it.q.shape[1] as i64);
    let is_seen =
        |&key: &i64| (left < 0 || key >= position - left) && (right < 0 || key <= position + right);
    let seen: Vec<_> = (0..length).filter(is_seen).map(|key| key as usize).collect();
    let score = |&key: &usize| {
        let term = |at| it.q.at([batch, query, head, at]) * it.k.at([batch, key, kv_head, at]);
        let mut score = (0..width).map(|at| f64::from(term(at))).sum::<f64>() * f64::from(it.scale);
        if it.softcap > 0.0 {
            score = f64::from(it.softcap) * (score / f64::from(it.softcap)).tanh();
        }
        if it.mask.is_some_and(|mask| mask.at(row.with(key)) == 0) {
            score = it.mask_value.into();
        }
        score + it.bias.map_or(0.0, |bias| f64::from(bias.at(row.with(key))))
    };
    let sink = it.sinks.map(|sinks| f64::from(sinks.at([0, 0, 0, head])));
    let scores: Vec<f64> = seen.iter().map(score).chain(sink).collect();
    let top = scores.iter().fold(f64::NEG_INFINITY, |top, &score| top.max(score));
    let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
    let is_empty = scores.iter().all(|&score| score == f64::NEG_INFINITY);
    let element = |at| match it.guard {
        Guard::None if is_empty => f64::NAN,
        Guard::Nan if total.is_nan() => 0.0,
        _ if is_empty => 0.0,
        _ => {
            (seen.iter().zip(&scores))
                .map(|(&key, score)| {
                    (score - top).exp() * f64::from(it.v.at([batch, key, kv_head, at]))
                })
                .sum::<f64>()
                / total
        }
    };
    (0..it.v.shape[3]).map(element).collect()
}

#[track_caller]
fn check(problem: &Attention) {
    let [batch, queries, heads, _] = problem.q.shape;
    let row =
        |at| Row { batch: at / heads / queries, head: at % heads, query: at / heads % queries };
    let want: Vec<_> =
        (0..batch * queries * heads).flat_map(|at| defined(problem, row(at))).collect();
    let results = machines().map(|machine| {
        let mut y = vec![7.0; want.len()];
        problem.run(machine, &mut y).unwrap();
        assert_close(&y, &want, 3e-6);
        y.into_iter().map(|y| if y.is_nan() { 0 } else { y.to_bits() }).collect::<Vec<_>>()
    });
    let results: Vec<_> = results.collect();
    assert!(results.chunks(2).all(|pair| pair[0] == pair[1]), "threads changed the result");
}

#[test]
fn windows_lengths_caps_and_sinks_match_the_definition() {
    for sizes in SIZES {
        let (data, [batch, _, heads, keys, ..]) = (Data::new(sizes), sizes);
        let (lengths, sinks) = ([keys as i64 / 2, keys as i64], noise(heads, 4));
        let lengths = Some(dense(&lengths[..batch], [1, 1, 1, batch]));
        let (sinks, plain) = (Some(dense(&sinks, [1, 1, 1, heads])), data.plain());
        check(&plain);
        check(&Attention { window: [-1, 0], past: Some(0), softcap: 1.5, ..plain });
        check(&Attention { window: [-1, 0], lengths, ..plain });
        check(&Attention { window: [5, 2], past: Some(3), lengths, guard: Guard::None, ..plain });
        check(&Attention { window: [70, -1], sinks, ..plain });
    }
}

#[test]
fn a_bias_and_a_mask_broadcast() {
    for sizes in SIZES {
        let (data, [batch, queries, heads, keys, ..]) = (Data::new(sizes), sizes);
        let bias = noise(batch * heads * queries * keys, 5);
        let mask: Vec<u8> = noise(bias.len(), 6).iter().map(|&x| 9 * u8::from(x > 0.0)).collect();
        for shape in [[batch, 1, 1, keys], [1, heads, 1, keys], [batch, heads, queries, keys]] {
            let (bias, mask) = (Some(dense(&bias, shape)), Some(dense(&mask, shape)));
            check(&Attention { bias, ..data.plain() });
            check(&Attention { mask, window: [-1, 1], ..data.plain() });
            check(&Attention { bias, mask, mask_value: -2.0, ..data.plain() });
        }
    }
}

#[test]
fn masked_rows_and_nans_follow_the_guard_even_in_tiles_that_could_be_skipped() {
    for sizes @ [_, queries, _, keys, ..] in [SIZES[1], SIZES[6], SIZES[7]] {
        for (hidden, spoilt) in
            [-INF, f32::MIN].into_iter().flat_map(|it| (0..4).map(move |n| (it, n)))
        {
            let mut data = Data::new(sizes);
            match spoilt {
                1 => *data.k.last_mut().unwrap() = f32::NAN,
                2 => *data.q.last_mut().unwrap() = f32::NAN,
                _ => {}
            }
            let is_seen = |at: usize| {
                at % keys <= at / keys && (spoilt != 3 || !(at / keys).is_multiple_of(40))
            };
            let bias: Vec<_> =
                (0..queries * keys).map(|at| if is_seen(at) { 0.0 } else { hidden }).collect();
            let bias = Some(dense(&bias, [1, 1, queries, keys]));
            for guard in [Guard::None, Guard::Empty, Guard::Nan] {
                check(&Attention { bias, guard, ..data.plain() });
            }
        }
    }
}

#[test]
fn a_score_that_outweighs_its_bias_is_not_skipped() {
    let mut data = Data::new([1, 32, 1, 128, 1, 4, 4]);
    data.q.fill(1.0);
    data.k[4 * 100..][..4].fill(1e3);
    let bias: Vec<_> = (0..128).map(|key| if key < 64 { 0.0 } else { -1e3 }).collect();
    check(&Attention { bias: Some(dense(&bias, [1, 1, 1, 128])), ..data.plain() });
}

#[test]
fn nothing_past_a_length_counts() {
    for sizes @ [batch, _, _, keys, kv_heads, width, v_width] in [SIZES[1], SIZES[7]] {
        let mut data = Data::new(sizes);
        data.k[(batch * keys - 6) * kv_heads * width..].fill(f32::NAN);
        data.v[(batch * keys - 6) * kv_heads * v_width..].fill(INF);
        let lengths = [0, keys as i64 - 6];
        check(&Attention { lengths: Some(dense(&lengths, [1, 1, 1, 2])), ..data.plain() });
    }
}

#[test]
fn keys_and_values_are_read_through_their_strides() {
    for sizes in [SIZES[2], SIZES[7]] {
        let data = Data::new(sizes);
        let [batch, _, _, keys, kv_heads, width, v_width] = sizes.map(|size| size as i64);
        // The keys are transposed, and the values are a cache that runs backwards.
        let k = [keys * kv_heads * width, 1, keys * width, keys];
        let k = Strided::new((&data.k, 0), &[batch, keys, kv_heads, width], &k).unwrap();
        let step = batch * kv_heads * v_width;
        let (v, origin) = ([kv_heads * v_width, -step, v_width, 1], ((keys - 1) * step) as usize);
        let v = Strided::new((&data.v, origin), &[batch, keys, kv_heads, v_width], &v).unwrap();
        check(&Attention { k, ..data.plain() });
        check(&Attention { v, ..data.plain() });
    }
}
