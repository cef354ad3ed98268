//! Problems for LSTM and GRU, and their answers.

use plugbay::{Array, DType, Result};
use plugbay_api::raw::PLUGBAY_FAULT_INDEX;

use crate::kernel::elements::Precision;
use crate::kernel::problem::{Maker, Problem, Set};
use crate::kernel::reference::{Answer, Reference, retyped};
use crate::kernel::tolerance::{Tolerance, summing};

const DIRECTIONS: [&str; 3] = ["forward", "reverse", "bidirectional"];
const LENGTHS: usize = 4;

/// The steps, the batch, X's width and H.
fn sizes(set: Set) -> &'static [[i64; 4]] {
    match set {
        Set::Ordinary => &[[1, 1, 1, 1], [4, 1, 5, 33], [3, 7, 17, 16], [5, 3, 4, 5]],
        Set::Large => &[[3, 1, 9, 150], [2, 101, 3, 20], [35, 3, 2, 3]],
        Set::Empty => &[[0, 2, 3, 4], [3, 2, 0, 4]],
        Set::Edges | Set::Bad => &[[4, 3, 5, 9]],
        Set::Uneven => &[],
    }
}

/// Bit `i` of `given` stands for optional input `i`.
fn cell(op: &str, maker: &Maker, sizes: [i64; 4], turn: usize, given: u32) -> Problem {
    let ([steps, batch, width, hidden], is_lstm) = (sizes, op == "LSTM");
    let (ways, rows) = (if turn % 3 == 2 { 2 } else { 1 }, if is_lstm { 4 } else { 3 } * hidden);
    // Sums of about 1 lie where the gates bend, and an error shrinks from one step to the next.
    let weights = |depth: i64| {
        let size = 1.0 / (depth.max(1) as f64).sqrt();
        maker.between(&[ways, rows, depth], -size, size)
    };
    let small = |shape: &[i64]| maker.between(shape, -1.0, 1.0);
    let lengths = [steps, steps / 2, 0, 1.min(steps)].map(|length| length as f64);
    let optional = [
        small(&[ways, 2 * rows]),
        maker.of(DType::I32).cycle(&[batch], &lengths),
        small(&[ways, batch, hidden]),
        maker.ordinary(&[ways, batch, hidden]),
        small(&[ways, 3 * hidden]),
    ];
    let optional = (optional.into_iter().take(if is_lstm { 5 } else { 3 }).enumerate())
        .map(|(at, input)| (given >> at & 1 == 1).then_some(input));
    let required = [maker.ordinary(&[steps, batch, width]), weights(width), weights(hidden)];
    let problem = Problem::with_optional(required.map(Some).into_iter().chain(optional))
        .attribute("direction", DIRECTIONS[turn % 3]);
    if is_lstm { problem } else { problem.attribute("linear_before_reset", (turn % 2) as i64) }
}

pub(super) fn cells(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let choices: &[u32] = match set {
        Set::Large => &[0b01111],
        Set::Bad => &[0b00011],
        Set::Edges => &[0b00001, 0b00011],
        _ => &[0b00000, 0b01101, 0b11111, 0b01010],
    };
    let mut problems = Vec::new();
    for (first, &sizes) in sizes(set).iter().enumerate() {
        for (turn, &given) in (first..).zip(choices) {
            let mut problem = cell(op, maker, sizes, turn, given);
            match set {
                Set::Edges => problem.inputs[0] = Some(extreme(maker, problem.input(0))),
                Set::Bad => return bad_lengths(maker, &problem),
                _ => {}
            }
            problems.push(problem);
        }
    }
    problems
}

/// The first sequence has a step that saturates every gate. The second has a NaN at its last step,
/// which spoils no other sequence, and nothing at all if that is past its length.
fn extreme(maker: &Maker, x: &Array) -> Array {
    let (&[steps, batch, width], mut values) = (x.shape(), x.to_f64()) else { unreachable!() };
    values[(batch * width) as usize] = 6e4;
    values[(((steps - 1) * batch + 1) * width) as usize] = f64::NAN;
    maker.cycle(x.shape(), &values)
}

fn bad_lengths(maker: &Maker, sound: &Problem) -> Vec<Problem> {
    let (steps, shape) = (sound.input(0).shape()[0], sound.input(LENGTHS).shape());
    let spoil = |length: i64| {
        let values = maker.of(DType::I32).cycle(shape, &[1.0, length as f64]);
        let flaw = format!("a length is {length}");
        sound.clone().spoilt(LENGTHS, values, Some(PLUGBAY_FAULT_INDEX), &flaw)
    };
    [-1, steps + 1, i32::MAX.into()].map(spoil).into()
}

/// A gate is at most 1, so its error is not relative to its size. A 16-bit kernel may round its
/// states at each step.
pub(in crate::kernel) fn answers(
    reference: &Reference,
    op: &str,
    dtype: DType,
    problem: &Problem,
) -> Result<Vec<Answer>> {
    let terms = problem.input(1).shape()[2] + problem.input(2).shape()[2];
    let stored = Precision::of(dtype).epsilon;
    let sums = 2.0 * (32.0 + summing(terms));
    let unit = match dtype.size() {
        ..4 => sums * f64::from(f32::EPSILON) + 4.0 * stored,
        _ => sums * stored,
    };
    let answer = |values: Array| {
        let bounds = values.to_f64().into_iter().map(|y| unit * y.abs().max(1.0)).collect();
        Answer::new(dtype, values, Tolerance::Within(bounds))
    };
    let (wide, outputs) = (retyped(problem, dtype, DType::F64), if op == "LSTM" { 3 } else { 2 });
    Ok(reference.call_many(op, &wide, outputs)?.into_iter().map(answer).collect())
}
