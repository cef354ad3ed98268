//! Problems for quantising, and for products and convolutions on quantised operands. Their answers
//! come from the real numbers that the operands stand for, and not from another integer kernel.

use plugbay::{Array, Attribute, DType, Result};

use super::products::plain;
use super::windows::{convolutions, padded};
use crate::kernel::elements::{Precision, count, from_floats, range};
use crate::kernel::problem::{Maker, Problem, Set};
use crate::kernel::reference::{Answer, Reference};
use crate::kernel::tolerance::{Tolerance, summing};

/// How far a quantised result may lie from the true number of steps. It is rounded from a `float32`
/// or a fixed-point product.
pub(super) const STEPS: f64 = 9.0 / 16.0;

pub(super) fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

pub(super) fn is_quantized(dtype: DType) -> bool {
    is_byte(dtype) || matches!(dtype, DType::U16 | DType::I16)
}

/// The maker's dtype is the quantised one, and meets each float that the kernel lists.
pub(super) fn linear(op: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let shapes: &[[i64; 3]] = match set {
        Set::Ordinary => &[[1, 1, 1], [1, 1, 67], [3, 19, 1], [2, 5, 33], [1, 4, 9]],
        Set::Large => &[[1, 1, 70_001], [3, 7, 3301]],
        Set::Edges => &[[1, 1, 97], [2, 3, 17]],
        _ => &[],
    };
    let (singles, mut problems) = (maker.of(DType::F32), Vec::new());
    let floats = [DType::F32, DType::F16, DType::BF16].into_iter().filter(|it| listed.contains(it));
    for (float, shape) in floats.flat_map(|float| shapes.iter().map(move |shape| (float, shape))) {
        let scales = match set {
            Set::Edges => singles.among(&shape[1..2], &[0.25, 0.5, 1.0]),
            _ => singles.between(&shape[1..2], 0.015, 0.03),
        };
        let x = match (op, set) {
            ("DequantizeLinear", _) if maker.dtype == DType::I32 => maker.between(shape, -1e6, 1e6),
            ("DequantizeLinear", _) => maker.bits(shape),
            // Ties go to the even step before the zero point is added, and the rest saturate.
            (_, Set::Edges) => {
                let values = [0.125, 0.25, 0.5, 0.75, 1.5, 2.5, 6e4, f64::INFINITY];
                maker.of(float).cycle(shape, values.map(|size| [size, -size]).as_flattened())
            }
            _ => maker.of(float).ordinary(shape),
        };
        for has_zeros in [false, true] {
            let zeros = has_zeros.then(|| maker.ordinary(&shape[1..2]));
            let result = Some(if op == "QuantizeLinear" { maker.dtype } else { float });
            let problem = Problem::with_optional([Some(x.clone()), Some(scales.clone()), zeros]);
            problems.push(Problem { result, is_exact: set == Set::Edges, ..problem });
        }
    }
    problems
}

/// Two of the largest products overflow a 16-bit sum.
pub(super) fn bytes(set: Set, maker: &Maker, shape: &[i64]) -> Array {
    let (least, most) = range(maker.dtype).into_inner();
    match set {
        Set::Edges => maker.among(shape, &[least as f64, most as f64]),
        _ => maker.bits(shape),
    }
}

/// Makers for the weights and for the result, of the kernel's dtypes in turn.
pub(super) fn others(maker: &Maker, listed: &[DType], turn: usize) -> [Maker; 2] {
    let bytes: Vec<_> = listed.iter().copied().filter(|&dtype| is_byte(dtype)).collect();
    [turn, turn / 2].map(|turn| maker.of(bytes[turn % bytes.len()]))
}

/// The eight inputs of a QLinear op whose sums have `depth` terms. Its results fill their range, and
/// some pass it.
fn requantized(
    set: Set,
    [maker, weights, result]: [&Maker; 3],
    [x, w]: [&[i64]; 2],
    [depth, filters]: [i64; 2],
    turn: usize,
) -> Vec<Option<Array>> {
    let singles = maker.of(DType::F32);
    let [scales, zeros] =
        [!turn.is_multiple_of(3), turn % 3 == 1].map(|each| [if each { filters } else { 1 }]);
    let inputs = [
        bytes(set, maker, x),
        singles.between(&[], 0.01, 0.02),
        maker.ordinary(&[]),
        bytes(set, weights, w),
        singles.between(&scales, 0.01, 0.02),
        weights.ordinary(&zeros),
        singles.cycle(&[], &[0.03 * (depth.max(1) as f64).sqrt()]),
        result.ordinary(&[]),
    ];
    inputs.map(Some).into()
}

pub(super) fn product(op: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let problem = |(turn, like): (usize, Problem)| {
        let (a, b) = (like.input(0).shape(), like.input(1).shape());
        let ([weights, result], sizes) = (others(maker, listed, turn), b.last_chunk().unwrap());
        Problem::with_optional(requantized(set, [maker, &weights, &result], [a, b], *sizes, turn))
    };
    plain(op, set, maker, listed).into_iter().enumerate().map(problem).collect()
}

pub(super) fn convolution(op: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (turn, &(x, w, steps, group)) in convolutions(set).iter().enumerate() {
        let ([weights, result], sizes) =
            (others(maker, listed, turn), [count(&w[1..]) as i64, w[0]]);
        let mut inputs = requantized(set, [maker, &weights, &result], [x, w], sizes, turn);
        if op == "QLinearConv" {
            inputs.push((turn % 2 == 0).then(|| maker.of(DType::I32).between(&w[..1], -9e3, 9e3)));
        } else {
            let given = [(0, true), (3, true), (2, turn % 4 != 3), (5, turn % 4 != 2)];
            inputs = given.map(|(at, is_given)| inputs[at].take().filter(|_| is_given)).into();
        }
        problems.push(padded(inputs, steps).attribute("group", group));
    }
    problems
}

pub(super) fn packed(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    // M, K, N and the block size.
    let sizes: &[[i64; 4]] = match set {
        Set::Ordinary => {
            &[[1, 16, 1, 16], [1, 96, 33, 32], [3, 41, 7, 16], [17, 128, 19, 64], [8, 200, 5, 128]]
        }
        Set::Large => &[[1, 1024, 131, 32], [37, 512, 70, 256]],
        Set::Empty => &[[3, 0, 5, 32]],
        Set::Edges => &[[5, 64, 9, 32]],
        _ => &[],
    };
    let (bytes, mut problems) = (maker.of(DType::U8), Vec::new());
    for &[m, k, n, block] in sizes {
        for (bits, given) in [(4, 0), (4, 3), (8, 1), (8, 2), (4, 4), (4, 7), (8, 5)] {
            let (blocks, mut a) = ((k + block - 1) / block, maker.ordinary(&[m, k]).to_f64());
            if set == Set::Edges {
                a[k as usize + 7] = f64::NAN;
                a[2 * k as usize..3 * k as usize].fill(0.0);
            }
            let inputs = [
                Some(maker.cycle(&[m, k], &a)),
                Some(bytes.bits(&[n, blocks, block * bits / 8])),
                Some(maker.among(&[n, blocks], &[-0.031, -0.007, 0.0, 0.011, 0.023])),
                (given & 1 == 1).then(|| bytes.bits(&[n, (blocks * bits + 7) / 8])),
                (given & 2 == 2).then(|| maker.ordinary(&[n])),
            ];
            let problem = Problem::with_optional(inputs).attribute("bits", bits);
            let problem = problem.attribute("block_size", block);
            problems.push(problem.attribute("may_quantize", i64::from(given & 4 == 4)));
        }
    }
    problems
}

/// An input's value for each position in a tensor in which `run` neighbours share one, in turn. It is
/// 0 if the input is left out.
pub(super) fn spread(problem: &Problem, input: usize, run: usize) -> impl Fn(usize) -> f64 {
    let given = problem.inputs.get(input).and_then(Option::as_ref);
    let values = given.map_or(vec![0.0], Array::to_f64);
    move |at| values[at / run.max(1) % values.len()]
}

pub(super) fn mapped(x: &Array, value: impl Fn(usize, f64) -> f64) -> Array {
    let values = x.to_f64().into_iter().enumerate().map(|(at, x)| value(at, x));
    from_floats(DType::F64, x.shape(), values)
}

/// From the true number of steps, with the zero point added.
pub(super) fn saturated(dtype: DType, steps: &Array, bound: f64) -> Answer {
    let (least, most) = range(dtype).into_inner();
    let values = mapped(steps, |_, y| y.clamp(least as f64, most as f64));
    Answer::new(dtype, values, Tolerance::Within(vec![bound; count(steps.shape())]))
}

pub(in crate::kernel) fn linear_answer(problem: &Problem) -> Answer {
    let (x, dtype) = (problem.input(0), problem.result.expect("the problem states it"));
    let [scale, zero] = [1, 2].map(|input| spread(problem, input, x.shape()[2] as usize));
    if !dtype.is_float() {
        let round = |steps: f64| if problem.is_exact { steps.round_ties_even() } else { steps };
        return saturated(dtype, &mapped(x, |at, x| round(x / scale(at)) + zero(at)), STEPS);
    }
    let values = mapped(x, |at, x| (x - zero(at)) * scale(at));
    let bounds = values.to_f64().into_iter().map(|y| 2.0 * Precision::of(dtype).epsilon * y.abs());
    Answer::new(dtype, values.clone(), Tolerance::Within(bounds.collect()))
}

/// For ConvInteger, QLinearConv and QLinearMatMul.
pub(in crate::kernel) fn integer_answer(
    reference: &Reference,
    op: &str,
    problem: &Problem,
) -> Result<Answer> {
    let [x, x_zero, w, w_zero] = if op == "ConvInteger" { [0, 2, 1, 3] } else { [0, 2, 3, 5] };
    let (x, w, is_product) = (problem.input(x), problem.input(w), op == "QLinearMatMul");
    let filter = if is_product { 1 } else { count(&w.shape()[1..]) };
    let (x_zero, w_zero) = (spread(problem, x_zero, 1), spread(problem, w_zero, filter));
    let centred = [mapped(x, |at, x| x - x_zero(at)), mapped(w, |at, w| w - w_zero(at))];
    let mut real = Problem { inputs: centred.map(Some).into(), ..problem.clone() };
    // In the place of the pads.
    real.inputs.extend((!is_product).then_some(None));
    let sums = reference.call(if is_product { "MatMul" } else { "Conv" }, &real)?;
    if op == "ConvInteger" {
        let values = from_floats(DType::I32, sums.shape(), sums.to_f64());
        return Ok(Answer::new(DType::I32, values, Tolerance::Bits));
    }
    let plane = if is_product { 1 } else { count(&sums.shape()[2..]) };
    let [x_scale, w_scale, scale, zero, bias] =
        [1, 4, 6, 7, 8].map(|at| spread(problem, at, plane));
    let steps = mapped(&sums, |at, sum| {
        (sum + bias(at)) * x_scale(at) * w_scale(at) / scale(at) + zero(at)
    });
    Ok(saturated(problem.input(7).dtype(), &steps, STEPS))
}

/// A kernel may multiply by the codes and take the zero points off afterwards, so its error grows
/// with the largest code. With 16 bits it may round each weight. If it may quantise A, each term may
/// also be off by its weight times half a step of its block.
pub(in crate::kernel) fn packed_answer(dtype: DType, problem: &Problem) -> Answer {
    let [bits, block, may_quantize] = ["bits", "block_size", "may_quantize"].map(|name| {
        match problem.attributes.iter().find(|attribute| attribute.0 == name) {
            Some(&(_, Attribute::Int(value))) => value as usize,
            _ => unreachable!("the problem states it"),
        }
    });
    let ([a, scales], shape) =
        ([0, 2].map(|at| problem.input(at).to_f64()), problem.input(0).shape());
    let [m, k, n] = [shape[0], shape[1], problem.input(1).shape()[0]].map(|size| size as usize);
    let code = |packed: &Array, column: usize, at: usize| {
        let byte = packed.bytes()[packed.bytes().len() / n * column + at * bits / 8];
        f64::from((u32::from(byte) >> (at * bits % 8)) % (1 << bits))
    };
    let (zeros, bias) = (problem.inputs.get(3).and_then(Option::as_ref), spread(problem, 4, 1));
    let stored = if dtype.size() < 4 { Precision::of(dtype).epsilon } else { 0.0 };
    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let half_step = |block: &[f64]| match may_quantize {
        0 => 0.0,
        _ => block.iter().fold(0.0, |peak, a| a.abs().max(peak)) / 254.0,
    };
    let half_steps: Vec<_> =
        a.chunks(k.max(1)).flat_map(|row| row.chunks(block)).map(half_step).collect();
    let output = |at: usize| {
        let (mut sum, mut sizes, mut largest, mut moved) = (bias(at), 0.0, bias(at).abs(), 0.0);
        for (term, a) in a[at / n * k..][..k].iter().enumerate() {
            let zero =
                zeros.map_or(f64::from(1 << (bits - 1)), |it| code(it, at % n, term / block));
            let [row, column] = [at / n, at % n].map(|it| it * k.div_ceil(block) + term / block);
            let weight = scales[column] * (code(problem.input(1), at % n, term) - zero);
            (sum, sizes) = (sum + a * weight, sizes + (a * weight).abs());
            largest += (a.abs() + half_steps[row]) * scales[column].abs() * f64::from(1 << bits);
            moved += half_steps[row] * weight.abs();
        }
        let rounding = (summing(k as i64) + 16.0) * epsilon * largest;
        (sum, rounding + moved + stored * (sizes + 2.0 * sum.abs()))
    };
    let (values, bounds): (Vec<_>, _) = (0..m * n).map(output).unzip();
    let values = from_floats(DType::F64, &[m as i64, n as i64], values);
    Answer::new(dtype, values, Tolerance::Within(bounds))
}
