//! Problems for Resize, and their answers. With `nearest`, each scale is a short binary fraction or
//! no position is a tie, so that `float32` arithmetic picks the right element.

use plugbay::{Array, Attribute, DType, Result};

use crate::kernel::elements::{Precision, convert, from_floats, range};
use crate::kernel::problem::{Maker, Problem, Set};
use crate::kernel::reference::{Answer, Reference};
use crate::kernel::tolerance::Tolerance;

const TRANSFORM: &str = "coordinate_transformation_mode";
const TRANSFORMS: [&str; 4] = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"];
const ROUNDINGS: [&str; 4] = ["round_prefer_floor", "floor", "round_prefer_ceil", "ceil"];

/// How a node says what becomes of each axis.
#[derive(Clone, Copy)]
enum By {
    Scales(&'static [f64]),
    Sizes(&'static [i64]),
}

fn shapes(set: Set) -> &'static [(&'static [i64], By)] {
    match set {
        Set::Ordinary => &[
            (&[1, 2, 3, 9], By::Scales(&[1.0, 1.0, 2.0, 2.0])),
            (&[2, 3, 8, 18], By::Sizes(&[2, 3, 4, 9])),
            // The sizes are rounded down, so the scales are not their ratios.
            (&[1, 2, 7, 11], By::Scales(&[1.0, 1.0, 0.5, 1.5])),
            (&[1, 2, 5, 7], By::Sizes(&[1, 2, 1, 16])),
            (&[2, 3, 37], By::Sizes(&[2, 3, 8])),
            (&[1, 4, 2, 3], By::Scales(&[1.0, 2.0, 4.0, 1.0])),
            (&[1, 2, 4, 33], By::Sizes(&[1, 4, 2, 33])),
            (&[1, 2, 2, 3, 4], By::Scales(&[1.0, 1.0, 2.0, 2.0, 2.0])),
        ],
        Set::Large => &[
            (&[1, 5, 60, 61], By::Scales(&[1.0, 1.0, 2.0, 2.0])),
            (&[1, 1, 9000], By::Scales(&[1.0, 1.0, 0.5])),
        ],
        Set::Edges => &[(&[1, 2, 7, 7], By::Scales(&[1.0, 1.0, 2.0, 2.0]))],
        _ => &[],
    }
}

fn image(set: Set, maker: &Maker, shape: &[i64]) -> Array {
    match set {
        // A NaN in the middle spoils only the outputs that give it a weight.
        Set::Edges if maker.dtype.is_float() => {
            let mut values = maker.ordinary(shape).to_f64();
            values[24] = f64::NAN;
            maker.cycle(shape, &values)
        }
        // A cubic overshoots at an edge.
        Set::Edges if maker.dtype.size() <= 2 => {
            let (least, most) = range(maker.dtype).into_inner();
            maker.among(shape, &[least as f64, most as f64])
        }
        _ => maker.ordinary(shape),
    }
}

pub(super) fn resize(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let modes: &[&str] = match set {
        _ if maker.dtype == DType::BOOL => &["nearest"],
        Set::Ordinary => &["nearest", "linear", "cubic", "nearest", "linear"],
        _ => &["nearest", "linear", "cubic"],
    };
    let mut problems = Vec::new();
    for (first, &(x, by)) in shapes(set).iter().enumerate() {
        let scales: Vec<f64> = match by {
            By::Scales(scales) => scales.iter().copied().chain(x.iter().map(|_| 1.0)).collect(),
            By::Sizes(sizes) => sizes.iter().chain(x).map(|&size| size as f64).collect(),
        };
        for (nth, &mode) in modes.iter().enumerate() {
            // The edge values need every tap to have a weight.
            let turn = if set == Set::Edges { 0 } else { first + nth / 3 };
            // With aligned corners the last output's position is whole, and only exact sums find it.
            let rounding = ((first + nth) % 4) & if turn % 4 == 3 { 2 } else { 3 };
            let problem = Problem::new([image(set, maker, x), Array::vector(scales.clone())])
                .host_valued(2)
                .attribute("mode", mode)
                .attribute(TRANSFORM, TRANSFORMS[turn % 4])
                .attribute("nearest_mode", ROUNDINGS[rounding])
                .attribute("antialias", i64::from(nth == 4 || nth == 2 && first == 4))
                .attribute("cubic_coeff_a", [-0.75, -0.5][first % 2])
                .attribute("exclude_outside", i64::from(nth == 2 && first % 3 == 1));
            problems.push(problem);
        }
    }
    problems
}

/// X, no region, and the scales or the sizes.
pub(in crate::kernel) fn node_inputs(problem: &Problem) -> Vec<Option<Array>> {
    let (x, scales) = (problem.input(0), problem.input(1).to_f64());
    let (p, q) = scales.split_at(x.shape().len());
    let list = |dtype| Some(from_floats(dtype, &[p.len() as i64], p.iter().copied()));
    match q.iter().all(|&q| q == 1.0) {
        true => vec![Some(x.clone()), None, list(DType::F32)],
        false => vec![Some(x.clone()), None, None, list(DType::I64)],
    }
}

/// A position's rounding grows with the size of X, and moves a value towards its neighbour's. An
/// integer may have been summed in fixed point.
pub(in crate::kernel) fn answer(
    reference: &Reference,
    dtype: DType,
    problem: &Problem,
) -> Result<Answer> {
    let (x, mut wide) = (problem.input(0), problem.clone());
    wide.inputs[0] = Some(convert(x, DType::F64));
    let exact = reference.call("Resize", &wide)?;
    if problem.attributes.contains(&("mode".into(), Attribute::from("nearest"))) {
        let bounds = vec![0.0; exact.to_f64().len()];
        return Ok(Answer::new(dtype, convert(&exact, dtype), Tolerance::Within(bounds)));
    }
    let peak = x.to_f64().into_iter().filter(|x| x.is_finite()).fold(0.0, |a, x| x.abs().max(a));
    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let error = 8.0 * (8 + x.shape().iter().sum::<i64>()) as f64 * peak * epsilon;
    let mut values = exact.to_f64();
    let bounds = if dtype.is_float() {
        let stored = if dtype.size() < 4 { 2.0 * Precision::of(dtype).epsilon } else { 0.0 };
        vec![error + stored * peak; values.len()]
    } else {
        let (least, most) = range(dtype).into_inner();
        values.iter_mut().for_each(|y| *y = y.clamp(least as f64, most as f64));
        vec![error + 0.75; values.len()]
    };
    Ok(Answer::new(
        dtype,
        from_floats(DType::F64, exact.shape(), values),
        Tolerance::Within(bounds),
    ))
}
