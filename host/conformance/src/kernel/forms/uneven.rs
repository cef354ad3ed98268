//! Problems on which a faster algorithm or an approximation parts from the plain one: exact zeros,
//! small integers, one huge value, NaN and infinity, tails, and sums that pass float16's limit.

use plugbay::{Array, DType};

use super::products::ACTIVATIONS;
use super::windows::{SAME, padded};
use crate::kernel::elements::{count, from_floats};
use crate::kernel::problem::{Maker, Problem};

/// Float16 holds this, but not twice as much.
const NEAR_LIMIT: f64 = 6e4;

pub(super) fn problems(op: &str, maker: &Maker) -> Vec<Problem> {
    if !maker.dtype.is_float() {
        return Vec::new();
    }
    match op {
        "Conv" | "plugbay.FusedConv" => convolutions(op, maker),
        "MatMul" | "plugbay.FusedMatMul" => products(op, maker),
        "AveragePool" | "ReduceSum" | "ReduceMean" | "CumSum" => sums(op, maker),
        "Softmax" | "LogSoftmax" => softmax(maker),
        "LayerNormalization" => layer_norm(maker),
        "Exp" | "Expm1" | "Log" | "Log1p" | "Sin" | "Cos" | "Atan" | "Tanh" | "Erf" | "Sigmoid" => {
            vec![Problem::new([every_size(maker)])]
        }
        "Tan" | "Asin" | "Acos" | "Sinh" | "Cosh" | "Asinh" | "Acosh" | "Atanh" | "Softsign" => {
            vec![Problem::new([every_size(maker)])]
        }
        "Gelu" => {
            let problem = Problem::new([every_size(maker)]);
            ["none", "tanh"].map(|how| problem.clone().attribute("approximate", how)).into()
        }
        _ => Vec::new(),
    }
}

/// A value beside which ordinary ones are lost, and whose square the arithmetic can still hold.
fn huge(maker: &Maker) -> f64 {
    if maker.dtype == DType::F16 { NEAR_LIMIT } else { 1e18 }
}

/// The array with some values replaced. Each lies at its share of the way through.
fn with(array: Array, changes: &[(f64, f64)]) -> Array {
    let mut values = array.to_f64();
    for &(share, value) in changes {
        values[(share * count(array.shape()) as f64) as usize] = value;
    }
    from_floats(array.dtype(), array.shape(), values)
}

/// Zeros, but for one place in 29 of each plane, which is the same in all.
fn sparse(array: Array) -> Array {
    let plane = count(&array.shape()[2..]);
    let keep = |(at, value)| if at % plane % 29 == 7 { value } else { 0.0 };
    from_floats(array.dtype(), array.shape(), array.to_f64().into_iter().enumerate().map(keep))
}

/// Operands, and whether their sums are exact.
type Operands = ([Array; 2], bool);

/// Each pair with the activation that is its turn, or with every one if it holds a NaN.
fn fused(operands: Vec<Operands>, problem: impl Fn([Array; 2]) -> Problem) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (turn, (pair, is_exact)) in operands.into_iter().enumerate() {
        let has_nan = pair[0].to_f64().iter().any(|value| value.is_nan());
        let activations = if has_nan { &ACTIVATIONS[..] } else { &ACTIVATIONS[turn % 2..][..1] };
        let problem = Problem { is_exact, ..problem(pair) };
        problems
            .extend(activations.iter().map(|&name| problem.clone().attribute("activation", name)));
    }
    problems
}

fn plain(operands: Vec<Operands>, problem: impl Fn([Array; 2]) -> Problem) -> Vec<Problem> {
    operands.into_iter().map(|(pair, is_exact)| Problem { is_exact, ..problem(pair) }).collect()
}

/// There are enough channels for Winograd's method, and enough taps for a Fourier transform.
fn convolutions(op: &str, maker: &Maker) -> Vec<Problem> {
    let layers: [(&[i64], &[i64], _); 2] = [
        (&[1, 32, 8, 8], &[16, 32, 3, 3], SAME),
        (&[1, 2, 290], &[2, 2, 25], [&[1], &[1], &[12, 12]]),
    ];
    let mut problems = Vec::new();
    for (x, w, steps) in layers {
        let (filters, positive) = (|| maker.between(w, -0.1, 0.1), || maker.between(x, 0.5, 2.0));
        let sobel = maker.cycle(w, &[-1.0, 0.0, 1.0, -2.0, 0.0, 2.0, -1.0, 0.0, 1.0]);
        let operands = vec![
            ([sparse(maker.cycle(x, &[1.0])), maker.cycle(w, &[1.0])], true),
            ([maker.among(x, &[1.0, 1.0, 1.0, 1.0, 2.0]), sobel], true),
            ([sparse(maker.ordinary(x)), filters()], false),
            ([with(maker.ordinary(x), &[(0.42, huge(maker))]), filters()], false),
            ([maker.among(x, &[0.0, 0.7, -0.9]), with(filters(), &[(0.42, huge(maker))])], false),
            ([with(positive(), &[(0.42, f64::INFINITY)]), filters()], false),
            ([with(positive(), &[(0.42, f64::NAN)]), filters()], false),
        ];
        let problem = |pair: [Array; 2]| {
            let absent = if op == "Conv" { 1 } else { 2 };
            let inputs = pair.map(Some).into_iter().chain(vec![None; absent]);
            padded(inputs.collect(), steps).attribute("group", 1)
        };
        problems.extend(if op == "Conv" {
            plain(operands, problem)
        } else {
            fused(operands, problem)
        });
    }
    problems
}

fn products(op: &str, maker: &Maker) -> Vec<Problem> {
    let mut operands = Vec::new();
    for [a, b] in [[[34, 64], [64, 36]], [[1, 64], [64, 36]]] {
        let (few, small) = ([-1.0, 0.0, 0.0, 1.0, 2.0], || maker.between(&b, -0.1, 0.1));
        // Half way through, each sum is far past the limit.
        let returning: Vec<_> = [[256.0; 32], [-255.0; 32]].concat();
        operands.extend([
            ([maker.among(&a, &few), maker.among(&b, &few)], true),
            ([with(maker.ordinary(&a), &[(0.42, huge(maker))]), small()], false),
            ([maker.among(&a, &[0.0, 0.7, -0.9]), with(small(), &[(0.42, huge(maker))])], false),
            ([maker.cycle(&a, &returning), maker.cycle(&b, &[64.0])], false),
            ([with(maker.ordinary(&a), &[(0.42, f64::NAN)]), small()], false),
        ]);
    }
    if op == "MatMul" { plain(operands, Problem::new) } else { fused(operands, Problem::new) }
}

/// A sum that is kept running, or is had as a difference of two, lets a huge value outlast its place.
fn sums(op: &str, maker: &Maker) -> Vec<Problem> {
    let shape = if op == "AveragePool" { [1, 2, 130] } else { [2, 130, 1] };
    let returning = [[NEAR_LIMIT; 65], [-NEAR_LIMIT; 65]].concat();
    let inputs = [
        with(maker.ordinary(&shape), &[(0.21, huge(maker))]),
        maker.among(&shape, &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.3, -0.7]),
        maker.cycle(&shape, &returning),
        maker.cycle(&shape, &[NEAR_LIMIT]),
    ];
    let problem = |x: Array| match op {
        "AveragePool" => padded(vec![Some(x)], [&[1], &[1], &[0, 0]])
            .attribute("kernel_shape", vec![9_i64])
            .attribute("count_include_pad", 0),
        "CumSum" => Problem::new([x]).attribute("exclusive", 1).attribute("reverse", 0),
        _ => Problem::new([x]).attribute("keepdims", 0),
    };
    let whole = (op == "ReduceSum" || op == "CumSum")
        .then(|| Problem { is_exact: true, ..problem(maker.among(&shape, &[-1.0, 0.0, 1.0])) });
    inputs.into_iter().map(problem).chain(whole).collect()
}

fn softmax(maker: &Maker) -> Vec<Problem> {
    let tail: Vec<_> = (0..87).map(|step| f64::from(-step)).collect();
    let masked = [[f64::NEG_INFINITY; 5], [0.5, 1.0, -1.0, 2.0, 0.0]].concat();
    let inputs = [
        maker.cycle(&[1, 87, 1], &tail),
        maker.cycle(&[3, 29, 3], &tail),
        maker.among(&[3, 37, 1], &[NEAR_LIMIT, NEAR_LIMIT - 32.0, 0.0]),
        // A row that is all masked is NaN, and the next is not.
        maker.cycle(&[4, 5, 1], &masked),
    ];
    inputs.map(|x| Problem::new([x]).attribute("axis", 1)).into()
}

fn layer_norm(maker: &Maker) -> Vec<Problem> {
    let inputs = [
        with(maker.ordinary(&[3, 40]), &[(0.42, huge(maker))]),
        maker.among(&[3, 40], &[NEAR_LIMIT, NEAR_LIMIT, -NEAR_LIMIT]),
        with(maker.ordinary(&[3, 40]), &[(0.42, f64::INFINITY)]),
    ];
    inputs.map(|x| Problem::new([x, maker.ordinary(&[40])]).attribute("epsilon", 1e-5)).into()
}

/// Both signs of tiny values, of the tails, and of large values.
fn every_size(maker: &Maker) -> Array {
    let powers = if maker.dtype == DType::F16 { -14..15 } else { -100..60 };
    let sizes = powers.map(|power| 1.37 * 2_f64.powi(power));
    let tails = (1..220).map(|step| 0.4 * f64::from(step));
    let values: Vec<_> = sizes.chain(tails).flat_map(|size| [size, -size]).collect();
    maker.cycle(&[values.len() as i64], &values)
}
