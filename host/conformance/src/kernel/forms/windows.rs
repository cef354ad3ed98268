//! Problems for the ops that slide a window: convolutions and pools.

use plugbay::{Array, DType};

use super::products::ACTIVATIONS;
use super::{edges, keep, pick};
use crate::kernel::elements::is_signed;
use crate::kernel::problem::{Maker, Problem, Set};

/// X's shape; the kernel's shape, strides and dilations; the pads; and whether to round up.
type Pooling = (&'static [i64], [&'static [i64]; 3], &'static [i64], bool);

const POOLINGS: &[Pooling] = &[
    (&[1, 1, 1], [&[1], &[1], &[1]], &[0, 0], false),
    (&[2, 3, 37], [&[3], &[2], &[1]], &[1, 0], false),
    (&[1, 2, 20], [&[3], &[1], &[3]], &[2, 1], false),
    (&[1, 1, 4, 4], [&[2, 2], &[2, 2], &[1, 1]], &[0, 0, 0, 0], false),
    (&[2, 3, 9, 35], [&[3, 3], &[2, 2], &[1, 1]], &[1, 1, 1, 1], false),
    (&[1, 2, 7, 10], [&[2, 3], &[1, 2], &[1, 1]], &[0, 2, 1, 0], false),
    (&[1, 2, 6, 8], [&[3, 3], &[2, 2], &[1, 1]], &[0, 0, 0, 0], true),
    (&[1, 2, 9, 8], [&[2, 2], &[1, 3], &[3, 2]], &[1, 0, 0, 1], false),
    (&[3, 7, 6, 7], [&[6, 7], &[1, 1], &[1, 1]], &[0, 0, 0, 0], false),
    (&[1, 2, 6, 11], [&[3, 4], &[2, 3], &[1, 1]], &[1, 1, 1, 1], true),
    (&[1, 2, 4, 5, 6], [&[2, 3, 2], &[2, 1, 3], &[1, 1, 1]], &[1, 0, 1, 0, 1, 1], true),
    (&[2, 16, 5, 6], [&[3, 3], &[2, 2], &[1, 1]], &[1, 1, 1, 1], false),
];

/// A problem whose last input is the pads.
pub(super) fn padded(
    inputs: Vec<Option<Array>>,
    [strides, dilations, pads]: [&[i64]; 3],
) -> Problem {
    let host_valued = 1 << inputs.len();
    Problem::with_optional(inputs.into_iter().chain([Some(Array::vector(pads))]))
        .host_valued(host_valued)
        .attribute("strides", strides.to_vec())
        .attribute("dilations", dilations.to_vec())
        .attribute("pads", pads.to_vec())
}

pub(super) fn pool(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problem = |x: Array, &(_, [window, strides, dilations], pads, ceil): &Pooling| {
        padded(vec![Some(x)], [strides, dilations, pads])
            .attribute("kernel_shape", window.to_vec())
            .attribute("ceil_mode", i64::from(ceil))
    };
    let halving = &POOLINGS[4];
    let problems: Vec<_> = match set {
        Set::Ordinary => POOLINGS.iter().map(|how| problem(maker.ordinary(how.0), how)).collect(),
        Set::Large => vec![problem(maker.ordinary(&[2, 5, 113, 131]), halving)],
        Set::Edges if op == "MaxPool" => {
            // ONNX does not say where NaN ranks. Padding must lose even to the lowest values.
            let exact = |x: f64| maker.dtype.is_float() || x.abs() < 1e15;
            let ranked = keep(&edges(maker.dtype), |x| !x.is_nan() && exact(x));
            let low = keep(&ranked, |x| x.is_finite() && (x < 0.0 || !is_signed(maker.dtype)));
            [ranked, low].map(|values| problem(pick(&values, halving.0, 0..), halving)).into()
        }
        Set::Edges => spoilt(maker, halving.0).map(|x| problem(x, halving)).into(),
        _ => Vec::new(),
    };
    if op == "MaxPool" {
        return problems;
    }
    let both = |problem: Problem| [0, 1].map(|n| problem.clone().attribute("count_include_pad", n));
    problems.into_iter().flat_map(both).collect()
}

/// Inputs with one NaN or infinity at the start of a row, which spoils only the windows that hold it.
pub(super) fn spoilt(maker: &Maker, shape: &[i64]) -> [Array; 2] {
    [f64::NAN, f64::INFINITY].map(|special| {
        let mut values = maker.between(shape, 0.5, 2.0).to_f64();
        values[2 * shape[shape.len() - 1] as usize] = special;
        maker.cycle(shape, &values)
    })
}

/// The shapes of X and W; the strides, dilations and pads; and the number of groups.
type Convolution = (&'static [i64], &'static [i64], [&'static [i64]; 3], i64);

pub(super) const SAME: [&[i64]; 3] = [&[1, 1], &[1, 1], &[1, 1, 1, 1]];
const VALID: [&[i64]; 3] = [&[1, 1], &[1, 1], &[0, 0, 0, 0]];
const HALVING: [&[i64]; 3] = [&[2, 2], &[1, 1], &[1, 1, 1, 1]];

pub(super) fn convolutions(set: Set) -> &'static [Convolution] {
    match set {
        Set::Ordinary => &[
            (&[1, 1, 1], &[1, 1, 1], [&[1], &[1], &[0, 0]], 1),
            (&[2, 3, 37], &[5, 3, 4], [&[3], &[1], &[2, 0]], 1),
            (&[1, 4, 21], &[6, 2, 3], [&[1], &[4], &[4, 4]], 2),
            (&[1, 3, 40], &[3, 1, 7], [&[1], &[1], &[6, 0]], 3),
            (&[2, 3, 7, 9], &[7, 3, 3, 3], SAME, 1),
            (&[2, 19, 5, 7], &[17, 19, 1, 1], VALID, 1),
            (&[1, 5, 7, 6], &[4, 5, 1, 1], [&[2, 2], &[1, 1], &[0, 0, 0, 0]], 1),
            (&[1, 3, 13, 35], &[9, 3, 5, 5], HALVING, 1),
            (&[1, 2, 9, 8], &[3, 2, 2, 3], [&[1, 3], &[3, 2], &[1, 0, 0, 4]], 1),
            (&[2, 5, 6, 19], &[5, 1, 3, 3], SAME, 5),
            (&[1, 3, 9, 18], &[6, 1, 3, 3], HALVING, 3),
            (&[1, 6, 4, 5], &[4, 3, 4, 5], VALID, 2),
            // Enough channels for a kernel to choose Winograd's method, with small tiles and large.
            (&[1, 32, 4, 5], &[17, 32, 3, 3], SAME, 1),
            (&[1, 32, 8, 11], &[16, 32, 3, 3], SAME, 1),
            // Many small planes, which a kernel may take side by side.
            (&[2, 11, 5, 4], &[11, 1, 3, 3], SAME, 11),
            (&[1, 4, 3, 5, 6], &[2, 2, 2, 3, 2], [&[2, 1, 3], &[1, 1, 2], &[1, 0, 1, 0, 1, 1]], 2),
            // Channels in whole vectors, as a kernel for channels-last tensors wants them.
            (&[2, 8, 5, 6], &[16, 8, 1, 1], VALID, 1),
            (&[2, 16, 5, 7], &[16, 1, 3, 3], SAME, 16),
            (&[1, 8, 6, 13], &[8, 1, 3, 5], HALVING, 8),
            (&[1, 8, 14], &[8, 1, 7], [&[1], &[1], &[6, 0]], 8),
            (&[1, 8, 3, 4, 9], &[8, 1, 2, 2, 2], [&[1, 2, 3], &[2, 1, 2], &[1, 0, 1, 0, 1, 1]], 8),
        ],
        Set::Large => &[
            (&[1, 35, 17, 22], &[37, 35, 3, 3], SAME, 1),
            (&[2, 300, 3, 11], &[20, 300, 1, 1], VALID, 1),
            (&[1, 9, 61, 67], &[9, 1, 3, 3], HALVING, 9),
        ],
        Set::Empty => &[
            (&[2, 0, 4, 5], &[3, 0, 3, 3], SAME, 1),
            (&[1, 2, 0], &[3, 2, 2], [&[1], &[1], &[2, 1]], 1),
        ],
        Set::Edges => &[
            (&[1, 3, 6, 9], &[5, 3, 3, 3], SAME, 1),
            (&[1, 4, 6, 9], &[4, 1, 3, 3], SAME, 4),
            (&[1, 8, 6, 9], &[8, 8, 3, 3], SAME, 1),
            (&[1, 8, 6, 9], &[8, 1, 3, 2], SAME, 8),
        ],
        Set::Uneven | Set::Bad => &[],
    }
}

pub(super) fn convolution(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (turn, &(x, w, steps, group)) in convolutions(set).iter().enumerate() {
        let [strides, dilations, pads] = steps;
        let count = |axis: usize| {
            let padded = x[axis + 2] + pads[axis] + pads[strides.len() + axis];
            (padded - (w[axis + 2] - 1) * dilations[axis] - 1) / strides[axis] + 1
        };
        let y: Vec<_> = [x[0], w[0]].into_iter().chain((0..strides.len()).map(count)).collect();
        // Sums of about 1 lie where the activations bend.
        let size = 1.0 / (w[1..].iter().product::<i64>().max(1) as f64).sqrt();
        let (inputs, filters) = match set {
            Set::Edges => (spoilt(maker, x), maker.between(w, 0.5, 2.0)),
            _ => ([x, x].map(|x| maker.ordinary(x)), maker.between(w, -size, size)),
        };
        for (choice, x) in inputs.into_iter().enumerate() {
            let bias = (choice == 1).then(|| maker.ordinary(&w[..1]));
            let mut inputs = vec![Some(x), Some(filters.clone()), bias];
            let problem = |inputs| padded(inputs, steps).attribute("group", group);
            problems.push(if op == "Conv" {
                problem(inputs)
            } else {
                inputs.push(((turn + choice) % 3 != 0).then(|| maker.ordinary(&y)));
                let activation = (turn + choice) % if set == Set::Edges { 2 } else { 4 };
                problem(inputs).attribute("activation", ACTIVATIONS[activation])
            });
        }
    }
    problems
}
