//! Problems for the forms that take bytes in place of a float op's operands. Each answer is that op's,
//! in `float64`, on the numbers that the bytes stand for.

use plugbay::{Array, Attribute, DType, Result};

use super::products::{ACTIVATIONS, plain};
use super::quantized::{STEPS, bytes, mapped, others, saturated, spread};
use super::recurrent::cells;
use crate::kernel::elements::from_floats;
use crate::kernel::problem::{Maker, Problem, Set};
use crate::kernel::reference::{Answer, Reference, retyped};
use crate::kernel::tolerance::Tolerance;

pub(super) fn scaled(op: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let (singles, mut problems) = (maker.of(DType::F32), Vec::new());
    for (turn, like) in plain(op, set, maker, listed).iter().enumerate() {
        let (&[m, k], &[_, n]) = (like.input(0).shape(), like.input(1).shape()) else { continue };
        for choice in 0..4 {
            let ([weights, _], turn) = (others(maker, listed, turn + choice), turn + choice);
            // Sums of about 1 lie where the activations bend.
            let unit = 2e-4 / (k.max(1) as f64).sqrt();
            let inputs = [
                Some(bytes(set, maker, &[m, k])),
                Some(bytes(set, &weights, &[k, n])),
                (choice & 1 == 1).then(|| singles.ordinary(&[n])),
                (choice & 2 == 2).then(|| singles.ordinary(&[m, n])),
                Some(singles.between(&[if turn % 2 == 0 { n } else { 1 }], unit / 2.0, unit)),
                (turn % 5 != 4).then(|| maker.bits(&[])),
                (turn % 3 != 2).then(|| weights.bits(&[if turn % 3 == 0 { n } else { 1 }])),
            ];
            problems.push(
                Problem::with_optional(inputs).attribute("activation", ACTIVATIONS[turn % 4]),
            );
        }
    }
    problems
}

pub(in crate::kernel) fn scaled_answer(reference: &Reference, problem: &Problem) -> Result<Answer> {
    let [scale, a_zero, b_zero] = [4, 5, 6].map(|input| spread(problem, input, 1));
    let mut real = retyped(problem, DType::F32, DType::F64);
    real.inputs.truncate(4);
    real.inputs[0] = Some(mapped(problem.input(0), |at, a| a - a_zero(at)));
    real.inputs[1] = Some(mapped(problem.input(1), |at, b| (b - b_zero(at)) * scale(at)));
    let values = reference.call("plugbay.FusedMatMul", &real)?;
    let sums = reference.call("MatMul", &Problem::with_optional(real.inputs[..2].to_vec()))?;
    // The sum is exact, so only its conversion and what follows it round.
    let [bias, residual] = [2, 3].map(|input| spread(problem, input, 1));
    let sizes = mapped(&sums, |at, sum| 1.0 + sum.abs() + bias(at).abs() + residual(at).abs());
    let bounds = sizes.to_f64().into_iter().map(|size| 8.0 * f64::from(f32::EPSILON) * size);
    Ok(Answer::new(DType::F32, values, Tolerance::Within(bounds.collect())))
}

pub(super) fn binary(_: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let shapes: &[&[i64]] = match set {
        Set::Ordinary => &[&[], &[1], &[67], &[3, 19], &[2, 3, 1, 33]],
        Set::Large => &[&[7, 10_001]],
        Set::Edges => &[&[5, 21]],
        _ => &[],
    };
    let (singles, mut problems) = (maker.of(DType::F32), Vec::new());
    for (turn, shape) in shapes.iter().enumerate() {
        for (choice, operation) in ["Add", "Sub", "Mul"].into_iter().enumerate() {
            let [right, result] = others(maker, listed, turn + choice);
            let scale = || singles.between(&[], 0.01, 0.03);
            let inputs = [
                [bytes(set, maker, shape), scale(), maker.bits(&[])],
                [bytes(set, &right, shape), scale(), right.bits(&[])],
            ];
            let inputs = inputs.into_iter().flatten().chain([scale(), result.bits(&[])]);
            problems.push(Problem::new(inputs).attribute("operation", operation));
        }
    }
    problems
}

pub(in crate::kernel) fn binary_answer(problem: &Problem) -> Answer {
    let [a, a_scale, a_zero, b, b_scale, b_zero, scale, zero] =
        std::array::from_fn(|input| spread(problem, input, 1));
    let is = |name: &str| problem.attributes[0].1 == Attribute::from(name);
    let (is_product, sign) = (is("Mul"), if is("Sub") { -1.0 } else { 1.0 });
    let steps = mapped(problem.input(0), |at, _| {
        let (a, b) = ((a(at) - a_zero(0)) * a_scale(0), (b(at) - b_zero(0)) * b_scale(0));
        (if is_product { a * b } else { a + sign * b }) / scale(0) + zero(0)
    });
    saturated(problem.input(7).dtype(), &steps, STEPS)
}

/// LSTM's problems, with bytes for weights. Its edges are left out, since one huge value takes all the
/// digits of those that are rounded with it.
pub(super) fn lstm(_: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let singles = maker.of(DType::F32);
    let mut problems =
        if set == Set::Edges { vec![] } else { cells("LSTM", set, &singles, listed) };
    for problem in &mut problems {
        problem.inputs.resize(8, None);
        for input in [1, 2] {
            let &[ways, gates, terms] = problem.input(input).shape() else { unreachable!() };
            let unit = 1.0 / (128.0 * (terms.max(1) as f64).sqrt());
            let middle = if maker.dtype == DType::U8 { 128.0 } else { 0.0 };
            let zeros = maker.among(&[ways, gates], &[middle - 9.0, middle, middle + 14.0]);
            problem.inputs[input] = Some(maker.bits(&[ways, terms, gates]));
            problem
                .inputs
                .extend([singles.between(&[ways, gates], unit / 2.0, unit), zeros].map(Some));
        }
    }
    problems
}

/// Rounding moves each element of X by up to half a step, at random, and the weights of a gate have a
/// norm of about ½. A gate then moves by well under one of X's steps, and the states by a few of those.
pub(in crate::kernel) fn lstm_answers(
    reference: &Reference,
    problem: &Problem,
) -> Result<Vec<Answer>> {
    let mut real = retyped(problem, DType::F32, DType::F64);
    real.inputs.truncate(8);
    for (input, scales) in [(1, 8), (2, 10)] {
        let &[ways, terms, gates] = problem.input(input).shape() else { unreachable!() };
        let [code, scale, zero] =
            [input, scales, scales + 1].map(|input| spread(problem, input, 1));
        let weight = |at: i64| {
            let (column, term) = (at / terms, at % terms);
            let stored = (column / gates * terms + term) * gates + column % gates;
            (code(stored as usize) - zero(column as usize)) * scale(column as usize)
        };
        let weights = (0..ways * gates * terms).map(weight);
        real.inputs[input] = Some(from_floats(DType::F64, &[ways, gates, terms], weights));
    }
    let step = problem.input(0).to_f64().into_iter().map(f64::abs).fold(1.0, f64::max) / 127.5;
    let answer = |values: Array| {
        let bounds = values.to_f64().into_iter().map(|y| 2.0 * step * y.abs().max(1.0)).collect();
        Answer::new(DType::F32, values, Tolerance::Within(bounds))
    };
    Ok(reference.call_many("LSTM", &real, 3)?.into_iter().map(answer).collect())
}
