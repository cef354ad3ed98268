//! Problems for attention, and how far their results may be off.

use plugbay::{Array, Attribute, DType};

use crate::kernel::elements::{Precision, from_floats};
use crate::kernel::problem::{Maker, Problem, Set};

const BIAS: usize = 3;
const MASK: usize = 4;
const LENGTHS: usize = 5;
const PAST: usize = 6;
const SINKS: usize = 7;

const NEVER: f64 = f64::NEG_INFINITY;
const GUARDS: [&str; 3] = ["empty", "none", "nan"];

/// A bias below this leaves nothing of a score, so their sum is exact.
const ABSORBING: f64 = -1e30;

/// Batch, queries, heads, keys, heads of K and V, and the widths of those two.
type Sizes = [i64; 7];

fn sizes(set: Set) -> &'static [Sizes] {
    match set {
        Set::Ordinary => &[
            [1, 1, 1, 1, 1, 1, 1],
            [2, 5, 2, 5, 2, 16, 16],
            [2, 1, 4, 67, 2, 32, 32],
            [1, 3, 3, 9, 1, 7, 10],
            [1, 17, 2, 33, 2, 64, 64],
            [2, 9, 2, 4, 1, 8, 3],
        ],
        Set::Large => &[[1, 131, 2, 131, 2, 32, 32], [2, 1, 4, 731, 1, 64, 64]],
        Set::Empty => &[[2, 3, 2, 0, 2, 16, 16], [1, 3, 2, 5, 1, 0, 4]],
        _ => &[[2, 3, 2, 70, 2, 16, 16], [2, 18, 1, 18, 1, 32, 32]],
    }
}

fn plain([batch, queries, heads, keys, kv_heads, width, v_width]: Sizes, maker: &Maker) -> Problem {
    let q = maker.between(&[batch, queries, heads, width], -1.5, 1.5);
    let [k, v] = [width, v_width].map(|width| maker.ordinary(&[batch, keys, kv_heads, width]));
    Problem::new([q, k, v]).host_valued(1 << PAST)
}

fn with(mut problem: Problem, index: usize, input: Array) -> Problem {
    problem.inputs.resize(problem.inputs.len().max(index + 1), None);
    problem.inputs[index] = Some(input);
    problem
}

/// The problem with one input's values changed, given their positions.
fn changed(problem: Problem, index: usize, change: impl Fn(i64, f64) -> f64) -> Problem {
    let x = problem.input(index);
    let values = (0..).zip(x.to_f64()).map(|(at, value)| change(at, value));
    let input = from_floats(x.dtype(), x.shape(), values);
    with(problem, index, input)
}

/// Each feature alone, so that a kernel which declines some is tried on the rest, and then together.
fn features(sizes: Sizes, turn: usize, maker: &Maker) -> Vec<Problem> {
    let [batch, queries, heads, keys, ..] = sizes;
    let plain = || plain(sizes, maker);
    let causal = || plain().attribute("right_window_size", 0);
    let shapes = [[batch, 1, 1, keys], [1, 1, queries, keys], [batch, heads, queries, keys]];
    let bias = |turn: usize| maker.ordinary(&shapes[turn % 3]);
    let mask = |turn: usize| maker.of(DType::BOOL).among(&shapes[turn % 3], &[0.0, 1.0, 1.0]);
    let lengths = || maker.of(DType::I64).between(&[batch], keys as f64 / 2.0, keys as f64 + 1.0);
    let past = |count: i64| Array::vector([count]);
    let everything = [(BIAS, bias(turn + 1)), (MASK, mask(turn)), (LENGTHS, lengths())];
    let everything = everything.into_iter().fold(causal(), |so_far, (at, x)| with(so_far, at, x));
    vec![
        plain(),
        with(plain(), BIAS, bias(turn))
            .attribute("scale", 0.25)
            .attribute("guard", GUARDS[turn % 3]),
        with(plain(), MASK, mask(turn + 1)),
        with(causal(), PAST, past([0, (keys - queries).max(0)][turn % 2])),
        with(causal(), LENGTHS, lengths()),
        causal().attribute("left_window_size", 3),
        with(plain(), PAST, past(1))
            .attribute("left_window_size", 9)
            .attribute("right_window_size", 2),
        plain().attribute("softcap", 1.5),
        with(plain(), SINKS, maker.ordinary(&[heads])),
        everything.attribute("softcap", 4.0).attribute("mask_value", -2.0),
    ]
}

fn edges(sizes: Sizes, maker: &Maker) -> Vec<Problem> {
    let [batch, queries, _, keys, kv_heads, width, v_width] = sizes;
    let lowest = -Precision::of(maker.dtype).largest;
    let mut problems = Vec::new();
    for guard in GUARDS {
        let plain = || plain(sizes, maker).attribute("guard", guard);
        // The first row is wholly masked, and the second until its last key.
        let is_hidden = |at: i64| at < 2 * keys - 1 || at % 3 == 0;
        let term = |dtype, hidden, seen| {
            let values = (0..).map(|at| if is_hidden(at) { hidden } else { seen });
            from_floats(dtype, &[1, 1, queries, keys], values)
        };
        let mask = || term(DType::BOOL, 0.0, 1.0);
        problems.extend([
            with(plain(), BIAS, term(maker.dtype, NEVER, 0.0)),
            with(plain(), BIAS, term(maker.dtype, lowest, 0.0)),
            with(plain(), MASK, mask()),
            with(plain(), MASK, mask()).attribute("mask_value", lowest),
            with(plain(), LENGTHS, Array::vector([0, keys])),
            // A NaN spoils its own row, and no other.
            changed(plain(), 0, |at, x| if at == width + 1 { f64::NAN } else { x }),
            changed(with(plain(), BIAS, term(maker.dtype, 0.0, 0.0)), BIAS, |at, x| match at {
                1 => f64::INFINITY,
                _ if at == 2 * keys => f64::NAN,
                _ => x,
            }),
        ]);
    }
    let plain = || plain(sizes, maker);
    let is_unused = |at: i64, width: i64| at / (kv_heads * width) % keys >= keys - 5;
    let spoil = |problem, index, width| {
        changed(problem, index, move |at, x| if is_unused(at, width) { f64::NAN } else { x })
    };
    let is_used = (0..keys).map(|key| f64::from(key < keys - 5));
    let lengths = Array::vector(vec![keys - 5; batch as usize]);
    problems.extend([
        with(spoil(spoil(plain(), 1, width), 2, v_width), LENGTHS, lengths),
        with(spoil(plain(), 1, width), MASK, from_floats(DType::BOOL, &[1, 1, 1, keys], is_used)),
        // Scores whose exponentials overflow, and whose greatest comes last.
        with(
            plain(),
            BIAS,
            from_floats(maker.dtype, &[1, 1, 1, keys], (0..).map(|it| 8.0 * f64::from(it))),
        ),
        plain().attribute("scale", 8.0),
    ]);
    problems
}

pub(super) fn problems(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let of_sizes = |(turn, &sizes): (usize, &Sizes)| match set {
        Set::Edges => edges(sizes, maker),
        Set::Bad => {
            let problem = with(plain(sizes, maker), LENGTHS, Array::vector([1_i64, 1]));
            let lengths = Array::vector([sizes[3] + (1 << 20), -(1 << 20)]);
            vec![problem.spoilt(LENGTHS, lengths, None, "the lengths are not from 0 to keys")]
        }
        Set::Large => features(sizes, turn, maker).drain(..5).collect(),
        _ => features(sizes, turn, maker),
    };
    sizes(set).iter().enumerate().flat_map(of_sizes).collect()
}

/// The error that each element of the result may have, in epsilons of the arithmetic. `sizes` is the
/// result for the absolute values of V, and `summing` gives the error of adding n terms.
pub(in crate::kernel) fn bounds(
    dtype: DType,
    problem: &Problem,
    sizes: &[f64],
    summing: fn(i64) -> f64,
) -> Vec<f64> {
    let (&[_, queries, heads, width], &[_, keys, kv_heads, v_width]) =
        (problem.input(0).shape(), problem.input(2).shape())
    else {
        unreachable!()
    };
    let number = |wanted: &str| {
        let found = problem.attributes.iter().find(|(name, _)| name == wanted);
        if let Some(&(_, Attribute::Float(value))) = found { value } else { 0.0 }
    };
    let scale = Some(number("scale")).filter(|&it| it != 0.0);
    let scale = scale.unwrap_or((width.max(1) as f64).sqrt().recip());
    let values = |index: usize| problem.inputs.get(index)?.as_ref().map(Array::to_f64);
    let counts = |x: &f64| x.is_finite() && *x > ABSORBING;
    let peak =
        |all: Vec<f64>| all.into_iter().filter(counts).fold(0.0, |peak, x| x.abs().max(peak));
    let addends = [values(BIAS), values(SINKS), Some(vec![number("mask_value")])];
    let addend: f64 = addends.into_iter().flatten().map(peak).sum();

    // 16-bit weights may be rounded for the second product, and the least of them flushed.
    let (stored, single) = (Precision::of(dtype), Precision::of(DType::F32));
    let narrowing = if dtype.size() < 4 { stored.epsilon / single.epsilon } else { 0.0 };
    let lost = narrowing * stored.smallest_normal * keys as f64 * peak(problem.input(2).to_f64());

    let [q, k] = [0, 1].map(|index| problem.input(index).to_f64());
    let line = |all: &'_ [f64], at: i64| all[(at * width) as usize..][..width as usize].to_vec();
    let row = |(at, sizes): (i64, &[f64])| {
        let (batch, kv_head) = (at / heads / queries, at % heads / (heads / kv_heads));
        let query = line(&q, at);
        let terms = |key| {
            let key = line(&k, (batch * keys + key) * kv_heads + kv_head);
            query.iter().zip(key).map(|(q, k)| (q * k).abs()).sum::<f64>()
        };
        let score = scale * peak((0..keys).map(terms).collect());
        let error = (summing(width) + 16.0) * score + 4.0 * addend;
        let relative = 16.0 + summing(keys) + 2.0 * error + narrowing;
        sizes.iter().map(|size| relative * size + lost).collect::<Vec<_>>()
    };
    (0..).zip(sizes.chunks(v_width as usize)).flat_map(row).collect()
}
