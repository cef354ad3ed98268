//! How far a float result may lie from the true value.
//!
//! Bounds are in units of ε, the epsilon of the type that the arithmetic is done in, which for the
//! 16-bit floats is `float32`. Those for single functions admit OpenCL's full profile, and polynomials
//! that are as good as the plain formula, near zero and in the tails too. Those for sums admit any order of adding. `docs/checking.md` has the
//! table.

use plugbay::{Array, Attribute, DType, Result};

use super::elements::Precision;
use super::problem::Problem;

#[derive(Clone)]
pub(super) enum Tolerance {
    /// The very same bytes.
    Bits,
    /// The largest error of each element. Any NaN matches any other, and 0 matches -0.
    Within(Vec<f64>),
}

/// Whether `found`, of the type with this precision, will do for `wanted`.
pub(super) fn admits(precision: &Precision, wanted: f64, bound: f64, found: f64) -> bool {
    if !wanted.is_finite() {
        return found == wanted || (found.is_nan() && wanted.is_nan());
    }
    let overflowed =
        found == f64::INFINITY.copysign(wanted) && wanted.abs() + bound > precision.largest;
    let flushed = found == 0.0 && wanted.abs() < precision.smallest_normal;
    found == wanted
        || overflowed
        || flushed
        || (found.is_finite() && (found - wanted).abs() <= bound)
}

/// Rounding to the nearest, perhaps in two steps.
pub(super) fn rounding(dtype: DType, exact: &Array) -> Tolerance {
    let Precision { epsilon, smallest_normal, .. } = Precision::of(dtype);
    let bound = |y: f64| 0.501 * epsilon * y.abs().max(smallest_normal);
    Tolerance::Within(exact.to_f64().into_iter().map(bound).collect())
}

/// The most that adding `terms` numbers can be off, in any order, as a multiple of the sum of their
/// sizes. Equal terms, as a broadcast gives, round the same way each time and come close to it.
pub(super) fn summing(terms: i64) -> f64 {
    4.0 + terms as f64 / 2.0
}

/// For an op on `dtype`, whose inputs and answer are given in `float64`. `sizes` gives the answer
/// for the inputs' absolute values.
pub(super) fn of(
    op: &str,
    dtype: DType,
    problem: &Problem,
    answer: &Array,
    sizes: &dyn Fn() -> Result<Vec<f64>>,
) -> Result<Tolerance> {
    let (x, y, shape) = (problem.input(0).to_f64(), answer.to_f64(), problem.input(0).shape());
    if problem.is_exact {
        return Ok(Tolerance::Within(vec![0.0; y.len()]));
    }
    let arithmetic = Precision::of(if dtype.size() < 4 { DType::F32 } else { dtype });
    let each = |units: &dyn Fn(f64, f64) -> f64| {
        x.iter().zip(&y).map(|(x, y)| units(x.abs(), y.abs())).collect::<Vec<_>>()
    };
    let scaled = |factor: f64| sizes().map(|all| all.iter().map(|size| factor * size).collect());
    let units: Vec<f64> = match op {
        "Add" | "Sub" | "Mul" | "Mod" => each(&|_, y| y),
        "Div" | "Reciprocal" | "Sqrt" => each(&|_, y| 4.0 * y),
        // A function that scales its argument first passes on that rounding.
        "Exp" => each(&|x, y| (4.0 + 2.0 * x) * y),
        "Pow" => each(&|_, y| (16.0 + 2.0 * y.ln().abs()) * y),
        "Sin" => each(&|x, _| (4.0 + x).min(8.0).min(8.0 * x)),
        "Cos" => each(&|x, _| (4.0 + x).min(8.0)),
        "Log" => each(&|_, y| 2.0 + 4.0 * y),
        "Tanh" => each(&|_, y| 12.0 * y),
        "Sigmoid" => each(&|x, y| (4.0 + 8.0 * y).min((16.0 + 2.0 * x) * y)),
        "Log1p" | "Atan" | "Asin" | "Acos" | "Asinh" | "Acosh" | "Atanh" => each(&|_, y| 8.0 * y),
        "Tan" => each(&|x, y| 8.0 * y + x.min(8.0) * (1.0 + y * y)),
        "Sinh" | "Cosh" => each(&|x, y| (8.0 + 2.0 * x.min(1e3)) * y),
        "Softsign" => each(&|_, y| 5.0 * y),
        "ReduceL1" | "ReduceL2" | "ReduceSumSquare" => {
            y.iter().map(|y| (4.0 + summing(shape[1])) * y).collect()
        }
        "Expm1" => each(&|x, y| (8.0 + 2.0 * x.min(1e3)) * y),
        "LeakyRelu" => each(&|_, y| 2.0 * y),
        "HardSigmoid" => each(&|_, _| 4.0),
        "HardSwish" => each(&|x, _| 4.0 * x),
        "LogCumSumExp" => each(&|_, y| (16.0 + summing(shape[1])) * (1.0 + y)),
        "Erf" => each(&|_, y| 24.0 * y),
        "Gelu" => each(&|x, _| 16.0 * x),
        "Range" => y.iter().map(|y| 2.0 * (x[0].abs() + (y - x[0]).abs())).collect(),
        "ReduceSum" | "ReduceMean" | "CumSum" => scaled(summing(shape[1]))?,
        "plugbay.ChannelSum" => scaled(summing(shape[0] * shape[2]))?,
        "ReduceProd" | "CumProd" => y.iter().map(|y| summing(shape[1]) * y.abs()).collect(),
        "MatMul" | "GroupedMatMul" => scaled(summing(shape[shape.len() - 1]))?,
        "plugbay.FusedMatMul" => scaled(summing(shape[1]) + 16.0)?,
        "Conv" | "plugbay.FusedConv" => {
            scaled(summing(problem.input(1).shape()[1..].iter().product()) + 16.0)?
        }
        "ConvTranspose" => {
            let taps: i64 = problem.input(1).shape()[2..].iter().product();
            scaled(summing(shape[1] * taps) + 16.0)?
        }
        "AveragePool" => scaled(summing(window(problem)) + 4.0)?,
        "plugbay.OverlapAdd" => scaled(summing(shape[2..shape.len() / 2 + 1].iter().product()))?,
        "GridSample" | "RoiAlign" => vec![sampling(problem); y.len()],
        "DeformConv" => deformed(problem, answer),
        "Det" => y.iter().map(|y| 8.0 * shape[1] as f64 * y.abs()).collect(),
        "DFT" => vec![64.0 * y.iter().chain(&x).fold(0.0, |peak, y| y.abs().max(peak)); y.len()],
        "Softmax" => each(&|x, y| (16.0 + summing(shape[1]) + 2.0 * (x + y.ln().abs())) * y),
        "LogSoftmax" => each(&|x, y| 16.0 + summing(shape[1]) + 2.0 * (x + y)),
        "plugbay.Attention" => super::forms::attention::bounds(dtype, problem, &sizes()?, summing),
        "LayerNormalization" => layer_norm(problem, &x, &y),
        _ if op.ends_with("Normalization") || op == "RotaryEmbedding" => {
            super::forms::norms::bounds(op, problem, &y, summing)
        }
        // The rest choose among their inputs, or round them to whole numbers.
        _ => return Ok(Tolerance::Within(vec![0.0; y.len()])),
    };
    let stored = Precision::of(dtype);
    let bound = |(units, y): (f64, &f64)| {
        let narrowing = if dtype.size() < 4 { y.abs().max(stored.smallest_normal) } else { 0.0 };
        // A size that overflowed above, or an infinite input, leaves only the result to go by.
        let error = if units.is_finite() {
            units * arithmetic.epsilon
        } else {
            1024.0 * arithmetic.epsilon * y.abs()
        };
        error + 2.0 * stored.epsilon * narrowing + arithmetic.smallest_normal
    };
    Ok(Tolerance::Within(units.into_iter().zip(&y).map(bound).collect()))
}

/// What a 16-bit FusedMatMul with both a bias and a residual may be off by besides. Like the graph
/// that it stands for, it may round once before its last addition, whichever of the two that adds.
/// `sums` are the results before the activation, whose slope is never more than GELU's 1.13.
pub(super) fn early_rounding(
    dtype: DType,
    bias: &Array,
    residual: &Array,
    sums: &Array,
) -> Vec<f64> {
    let Precision { epsilon, smallest_normal, .. } = Precision::of(dtype);
    let addends = bias.to_f64().into_iter().cycle().zip(residual.to_f64());
    let bound = |(sum, (bias, residual)): (f64, (f64, f64))| {
        let partial = (sum - bias).abs().max((sum - residual).abs()).max(smallest_normal);
        if partial.is_finite() { 1.13 * 0.5 * epsilon * partial } else { 0.0 }
    };
    sums.to_f64().into_iter().zip(addends).map(bound).collect()
}

/// The greatest size of an input's finite elements, or `absent`.
fn peak(problem: &Problem, input: usize, absent: f64) -> f64 {
    let Some(Some(values)) = problem.inputs.get(input) else { return absent };
    values.to_f64().into_iter().filter(|x| x.is_finite()).fold(0.0, |peak, x| x.abs().max(peak))
}

/// For a value that is read between the pixels of input 0. A coordinate's rounding grows with the
/// size of the image, and moves the value towards a neighbour's.
fn sampling(problem: &Problem) -> f64 {
    let sides: i64 = problem.input(0).shape()[2..].iter().sum();
    16.0 * (4 + sides) as f64 * peak(problem, 0, 0.0)
}

/// Each term may be off as a sample is, and then they are added up.
fn deformed(problem: &Problem, answer: &Array) -> Vec<f64> {
    let (w, [_, filters, sizes @ ..]) = (problem.input(1), answer.shape()) else { unreachable!() };
    let (depth, w) = (w.shape()[1..].iter().product::<i64>(), w.to_f64());
    let term = sampling(problem) + summing(depth) * peak(problem, 0, 0.0);
    let (term, bias) = (term * peak(problem, 4, 1.0), summing(depth) * peak(problem, 3, 0.0));
    let plane = |filter: i64| {
        let weights = &w[(filter * depth) as usize..][..depth as usize];
        let units = term * weights.iter().map(|w| w.abs()).sum::<f64>() + bias;
        vec![units; sizes.iter().product::<i64>() as usize]
    };
    (0..*filters).flat_map(plane).collect::<Vec<_>>().repeat(answer.shape()[0] as usize)
}

/// The number of elements in a pool's window.
fn window(problem: &Problem) -> i64 {
    let size = problem.attributes.iter().find_map(|(name, value)| match value {
        Attribute::Ints(sizes) if name == "kernel_shape" => Some(sizes.iter().product()),
        _ => None,
    });
    size.unwrap_or(1)
}

/// ONNX defines the variance as E[x²] − E[x]², which loses digits as the mean outgrows the spread.
fn layer_norm(problem: &Problem, x: &[f64], y: &[f64]) -> Vec<f64> {
    let (scale, n) = (problem.input(1).to_f64(), problem.input(1).shape()[0]);
    let epsilon = problem.attributes.iter().find_map(|(_, value)| match value {
        Attribute::Float(epsilon) => Some(*epsilon),
        _ => None,
    });
    let mut units = Vec::new();
    for (x, y) in x.chunks(scale.len()).zip(y.chunks(scale.len())) {
        let mean = x.iter().sum::<f64>() / n as f64;
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / n as f64;
        let variance = variance + epsilon.unwrap_or(0.0);
        let condition = 1.0 + mean * mean / variance;
        units.extend(x.iter().zip(y).zip(&scale).map(|((x, y), scale)| {
            let normalized = (x - mean).abs() / variance.sqrt();
            (8.0 + summing(n)) * scale.abs() * (condition.sqrt() + condition * normalized)
                + 2.0 * y.abs()
        }));
    }
    units
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(op: &str, inputs: &[&[f64]], wanted: f64, found: f32) -> bool {
        let arrays = inputs.iter().map(|&x| Array::new(&[1, x.len() as i64, 1], x).unwrap());
        let sizes = || Ok(vec![inputs[0].iter().map(|x| x.abs()).sum()]);
        let answer = Array::vector([wanted]);
        match of(op, DType::F32, &Problem::new(arrays), &answer, &sizes).unwrap() {
            Tolerance::Within(bounds) => {
                admits(&Precision::of(DType::F32), wanted, bounds[0], found.into())
            }
            Tolerance::Bits => unreachable!(),
        }
    }

    #[test]
    fn a_plain_sum_passes_and_one_that_loses_a_term_fails() {
        let mut random = fastrand::Rng::with_seed(1);
        let terms: Vec<f32> = (0..1031).map(|_| 1.0 + random.f32()).collect();
        let wide: Vec<f64> = terms.iter().map(|&term| term.into()).collect();
        let check = |found| admitted("ReduceSum", &[&wide], wide.iter().sum(), found);
        assert!(check(terms.iter().sum()) && check(terms.iter().rev().sum()));
        assert!(!check(terms[1..].iter().sum()));
        let tenths = [0.1_f32; 9001];
        let wide = tenths.map(f64::from);
        assert!(admitted("ReduceSum", &[&wide], wide.iter().sum(), tenths.iter().sum()));
    }

    #[test]
    fn a_power_by_way_of_base_two_passes_and_one_of_half_precision_fails() {
        let check = |x: f32, found| admitted("Exp", &[&[x.into()]], f64::from(x).exp(), found);
        for x in [-60.0_f32, -2.9, 0.3, 1.7, 80.0] {
            assert!(check(x, (x * std::f32::consts::LOG2_E).exp2()), "{x}");
            assert!(!check(x, x.exp() * 1.0005), "{x}");
        }
    }

    #[test]
    fn special_values_match_only_themselves() {
        let admits = |wanted, found| admits(&Precision::of(DType::F32), wanted, 1e30, found);
        let infinity = f64::INFINITY;
        assert!(
            admits(f64::NAN, -f64::NAN) && admits(infinity, infinity) && admits(1e39, infinity)
        );
        assert!(!admits(1.0, f64::NAN) && !admits(f64::NAN, 1.0) && !admits(1.0, infinity));
        assert!(!admits(infinity, f32::MAX.into()) && !admits(1e39, -infinity));
    }
}
