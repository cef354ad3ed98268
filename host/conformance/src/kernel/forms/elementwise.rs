//! Problems for the ops that compute each element on its own.

use plugbay::{Array, DType};
use plugbay_api::raw::PLUGBAY_FAULT_DIVISION;

use super::{edges, keep, pairs, pick};
use crate::kernel::elements::{from_integers, is_signed, range};
use crate::kernel::problem::{Maker, Problem, Set};

const SHAPES: &[&[i64]] = &[
    &[],
    &[1],
    &[3],
    &[8],
    &[17],
    &[65],
    &[256],
    &[1031],
    &[5, 7],
    &[1, 33],
    &[33, 1],
    &[35, 67],
    &[2, 3, 4],
    &[3, 1, 19],
    &[2, 5, 3, 4],
    &[2, 1, 3, 2, 3],
    &[2, 2, 1, 2, 3, 2],
    &[2, 1, 2, 2, 1, 2, 2, 2, 3],
];

pub(super) fn each_shape(set: Set, problem: impl Fn(&[i64]) -> Problem) -> Vec<Problem> {
    match set {
        Set::Ordinary => SHAPES.iter().map(|shape| problem(shape)).collect(),
        Set::Large => vec![problem(&[3, 47_017])],
        _ => Vec::new(),
    }
}

pub(super) fn unary(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problems = match (set, op) {
        // ONNX leaves open the sign of NaN, and what Gelu's product makes of the largest values.
        (Set::Edges, "Sign") => vec![Problem::new([keep(&edges(maker.dtype), |x| !x.is_nan())])],
        (Set::Edges, "Gelu") => {
            vec![Problem::new([keep(&edges(maker.dtype), |x| x.is_nan() || x.abs() < 1e4)])]
        }
        (Set::Edges, _) => vec![Problem::new([edges(maker.dtype)])],
        (_, "Sqrt" | "Log") => each_shape(set, |s| Problem::new([maker.between(s, 0.01, 9.0)])),
        (_, "Log1p") => each_shape(set, |s| Problem::new([maker.between(s, -0.9, 3.0)])),
        (_, "Asin" | "Acos" | "Atanh") => {
            each_shape(set, |s| Problem::new([maker.between(s, -0.99, 0.99)]))
        }
        (_, "Acosh") => each_shape(set, |s| Problem::new([maker.between(s, 1.0, 9.0)])),
        (_, "Reciprocal") => each_shape(set, |shape| Problem::new([divisors(maker, shape)])),
        _ => each_shape(set, |shape| Problem::new([maker.ordinary(shape)])),
    };
    if op != "Gelu" {
        return problems;
    }
    let both = |problem: Problem| {
        ["none", "tanh"].map(|how| problem.clone().attribute("approximate", how))
    };
    problems.into_iter().flat_map(both).collect()
}

pub(super) fn activation(op: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let problems = match set {
        Set::Edges => unary("Relu", set, maker, listed),
        _ => each_shape(set, |shape| Problem::new([maker.between(shape, -5.0, 5.0)])),
    };
    let settings = [(0.125, 0.5), (-0.75, 0.25), (0.5, 0.0)].into_iter().cycle();
    let with = |(problem, (alpha, beta)): (Problem, (f64, f64))| match op {
        "LeakyRelu" | "ThresholdedRelu" => problem.attribute("alpha", alpha),
        "HardSigmoid" => problem.attribute("alpha", alpha).attribute("beta", beta),
        _ => problem,
    };
    problems.into_iter().zip(settings).map(with).collect()
}

pub(super) fn infinities(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let values = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 0.0, -2.0];
    let problems = match set {
        Set::Edges => vec![Problem::new([edges(maker.dtype)]); 4],
        _ => each_shape(set, |shape| Problem::new([maker.among(shape, &values)])),
    };
    let settings = [(1, 1), (0, 1), (1, 0), (0, 0)].into_iter().cycle();
    let with = |(problem, (negative, positive)): (Problem, (i64, i64))| {
        problem.attribute("detect_negative", negative).attribute("detect_positive", positive)
    };
    problems.into_iter().zip(settings).map(with).collect()
}

pub(super) fn remainder(_: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let both = |problem: Problem| [0, 1].map(|fmod| problem.clone().attribute("fmod", fmod));
    binary("Div", set, maker, listed).into_iter().flat_map(both).collect()
}

pub(super) fn bitwise(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let width = 8.0 * maker.dtype.size() as f64;
    let problems = match (set, op) {
        (Set::Edges, _) => vec![Problem::new(pairs(&edges(maker.dtype)))],
        (_, "BitShift") => {
            each_shape(set, |s| Problem::new([maker.bits(s), maker.between(s, 0.0, width + 2.0)]))
        }
        _ => each_shape(set, |s| Problem::new([maker.bits(s), maker.bits(s)])),
    };
    let both =
        |problem: Problem| ["LEFT", "RIGHT"].map(|way| problem.clone().attribute("direction", way));
    if op == "BitShift" { problems.into_iter().flat_map(both).collect() } else { problems }
}

fn divisors(maker: &Maker, shape: &[i64]) -> Array {
    let (least, signed) = (if maker.dtype.is_float() { 0.1 } else { 1.0 }, is_signed(maker.dtype));
    maker.map(shape, |unit| match unit < 0.5 && signed {
        true => -least - 20.0 * unit,
        false => least + 10.0 * unit,
    })
}

pub(super) fn binary(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let (dtype, few) = (maker.dtype, [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0]);
    match (set, op) {
        (Set::Edges | Set::Bad, "Div") if dtype.is_integer() => integer_division(set, maker),
        (Set::Edges, "Pow") => power_edges(maker),
        (Set::Edges, _) => vec![Problem::new(pairs(&edges(dtype)))],
        _ => each_shape(set, |shape| {
            Problem::new(match op {
                "Div" => [maker.ordinary(shape), divisors(maker, shape)],
                "Pow" if dtype.is_float() => {
                    [maker.between(shape, 0.1, 3.0), maker.ordinary(shape)]
                }
                "Pow" => [maker.among(shape, &few), maker.between(shape, 0.0, 5.0)],
                "Add" | "Sub" | "Mul" | "Max" | "Min" => [0, 1].map(|_| maker.ordinary(shape)),
                // Few values make many ties.
                _ => [0, 1].map(|_| maker.among(shape, &few)),
            })
        }),
    }
}

fn integer_division(set: Set, maker: &Maker) -> Vec<Problem> {
    let (dtype, fault) = (maker.dtype, Some(PLUGBAY_FAULT_DIVISION));
    let sound = |count| Problem::new([maker.ordinary(&[count]), divisors(maker, &[count])]);
    if set == Set::Bad {
        let with_zero = |(count, at): (i64, i64)| {
            let values = from_integers(dtype, &[count], (0..).map(|index| (index != at).into()));
            sound(count).spoilt(1, values, fault, &format!("divisor {at} is zero"))
        };
        return [(1, 0), (300, 0), (300, 299)].map(with_zero).into();
    }
    let (all, least) = (edges(dtype), *range(dtype).start());
    let safe = keep(&all, |x| x != 0.0 && x != -1.0);
    let shape = [all.shape()[0] * safe.shape()[0]];
    let dividends = pick(&all, &shape, (0..).map(|at| at / safe.shape()[0] as usize));
    let mut problems = vec![Problem::new([dividends, pick(&safe, &shape, 0..)])];
    if least < 0 {
        // The quotient overflows, which on x86 is a signal that ends the process.
        let [a, b, minus_one] = [least, 1, -1].map(|value| from_integers(dtype, &[1], [value]));
        problems.push(Problem::new([a, b]).spoilt(1, minus_one, None, "the lowest value over -1"));
    }
    problems
}

fn power_edges(maker: &Maker) -> Vec<Problem> {
    let dtype = maker.dtype;
    if dtype.is_float() {
        let sizes = [0.0, 0.5, 1.0, 2.0, 3.0, f64::INFINITY];
        let values: Vec<_> = sizes.into_iter().flat_map(|x| [x, -x]).chain([f64::NAN]).collect();
        return vec![Problem::new(pairs(&maker.cycle(&[values.len() as i64], &values)))];
    }
    // The largest power of 3 that fits is too long for a float to hold.
    let exponent = range(dtype).end().ilog(3).into();
    let exact =
        Problem::new([maker.cycle(&[3], &[3.0, 0.0, 1.0]), maker.cycle(&[3], &[exponent, 0.0])]);
    let negative = exact.clone().spoilt(1, maker.cycle(&[3], &[-1.0]), None, "negative exponents");
    [exact].into_iter().chain(is_signed(dtype).then_some(negative)).collect()
}

pub(super) fn select(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let truths = maker.of(DType::BOOL);
    if set == Set::Edges {
        let values = if maker.dtype == DType::BOOL { maker.bits(&[9]) } else { edges(maker.dtype) };
        let [x, y] = pairs(&values);
        let bytes = [0, 1, 0, 2, 0, 128, 255].into_iter().cycle();
        return vec![Problem::new([from_integers(DType::BOOL, x.shape(), bytes), x, y])];
    }
    each_shape(set, |s| Problem::new([truths.ordinary(s), maker.ordinary(s), maker.ordinary(s)]))
}

pub(super) fn copy(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    match set {
        Set::Edges if maker.dtype != DType::BOOL => vec![Problem::new([edges(maker.dtype)])],
        _ => each_shape(set, |shape| Problem::new([maker.bits(shape)])),
    }
}

/// ONNX's number for each dtype.
const ONNX_TYPES: &[(DType, i64)] = &[
    (DType::F32, 1),
    (DType::U8, 2),
    (DType::I8, 3),
    (DType::U16, 4),
    (DType::I16, 5),
    (DType::I32, 6),
    (DType::I64, 7),
    (DType::BOOL, 9),
    (DType::F16, 10),
    (DType::F64, 11),
    (DType::U32, 12),
    (DType::U64, 13),
    (DType::BF16, 16),
];

pub(super) fn cast(_: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let from = maker.dtype;
    let targets = ONNX_TYPES.iter().filter(|(to, _)| *to != from && listed.contains(to));
    let mut problems = Vec::new();
    for (turn, &(to, number)) in targets.enumerate() {
        // ONNX leaves undefined a float that the integer type cannot hold.
        let truncates = from.is_float() && to.is_integer();
        let values = |shape: &[i64]| match truncates {
            true => maker.between(shape, if is_signed(to) { -100.0 } else { 0.0 }, 100.0),
            false => maker.ordinary(shape),
        };
        let made = match set {
            Set::Edges if truncates => {
                let (all, (least, most)) = (edges(from), range(to).into_inner());
                let fits = keep(&all, |x| x >= least as f64 && x < most as f64);
                let sound = Problem::new([pick(&fits, all.shape(), 0..)]);
                vec![sound.clone(), sound.spoilt(0, all, None, "values that do not fit")]
            }
            Set::Edges => vec![Problem::new([edges(from)])],
            // There are many pairs of types, so all but the first get a share of the shapes.
            Set::Large if turn > 0 => Vec::new(),
            _ => {
                let all = each_shape(set, |shape| Problem::new([values(shape)])).into_iter();
                all.skip(turn % 3).step_by(if turn == 0 { 1 } else { 3 }).collect()
            }
        };
        let finish =
            |problem: Problem| Problem { result: Some(to), ..problem.attribute("to", number) };
        problems.extend(made.into_iter().map(finish));
    }
    problems
}
