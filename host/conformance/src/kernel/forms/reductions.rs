//! Problems for the ops that work along the middle axis of [outer, n, inner], and along rows.

use plugbay::{Array, DType};

use super::{edges, keep, pairs, pick};
use crate::kernel::elements::{Precision, from_floats};
use crate::kernel::problem::{Maker, Problem, Set};

const INFINITY: f64 = f64::INFINITY;

pub(super) fn shapes(set: Set) -> &'static [[i64; 3]] {
    match set {
        Set::Ordinary => &[
            [1, 1, 1],
            [1, 7, 1],
            [3, 1, 5],
            [4, 16, 1],
            [5, 33, 1],
            [2, 65, 3],
            [3, 257, 1],
            [2, 1031, 1],
            [1, 5, 17],
            [3, 4, 65],
            [2, 9, 259],
            [261, 3, 1],
            [7, 12, 8],
        ],
        Set::Large => &[[2, 9001, 1], [66_001, 2, 1], [2, 130, 270]],
        _ => &[],
    }
}

/// Every pair of a vector's elements, each along the middle axis.
pub(super) fn paired(values: &Array) -> Array {
    let [first, second] = pairs(values);
    let bytes = [&first.bytes()[..], &second.bytes()[..]].concat();
    crate::kernel::elements::from_bytes(values.dtype(), &[1, 2, first.shape()[0]], bytes)
}

/// Rows of `level`, each with one `spike`: at either end, or at the edge of a vector or work group.
fn spikes(maker: &Maker, level: f64, spike: f64) -> Array {
    const PLACES: [i64; 8] = [0, 1, 15, 64, 255, 256, 1024, 1026];
    let row = |place| (0..1027).map(move |at| if at == place { spike } else { level });
    from_floats(maker.dtype, &[8, 1027, 1], PLACES.into_iter().flat_map(row))
}

fn lone_extremes(maker: &Maker) -> [Array; 2] {
    [spikes(maker, 0.0, 1.0), spikes(maker, 1.0, 0.0)]
}

pub(super) fn reduce(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let (dtype, is_float) = (maker.dtype, maker.dtype.is_float());
    let values = |shape: &[i64; 3]| match op {
        // Long products must stay in range, or for integers, must not wrap to zero.
        "ReduceProd" if is_float => {
            let spread = 1.0 / (shape[1] as f64).sqrt();
            maker.map(shape, |unit| ((unit * 2.0 % 1.0 - 0.5) * spread).exp().copysign(unit - 0.5))
        }
        "ReduceProd" => maker.among(shape, &[1.0, 1.0, -1.0, 3.0]),
        _ => maker.ordinary(shape),
    };
    let inputs: Vec<_> = match set {
        // An integer mean of nothing is undefined.
        Set::Empty if op == "ReduceMean" && !is_float => Vec::new(),
        Set::Empty => [[1, 0, 1], [3, 0, 5]].iter().map(|shape| maker.ordinary(shape)).collect(),
        Set::Edges => {
            let all = edges(dtype);
            // Whether a sum or a product overflows depends on how wide its accumulator is.
            let moderate = |x: f64| !x.is_finite() || x == 0.0 || (1e-4..100.0).contains(&x.abs());
            let special = match op {
                "ReduceMax" | "ReduceMin" => all,
                // A norm must not overflow or vanish where only the squares do.
                "ReduceL2" => all,
                "ReduceSum" | "ReduceProd" if !is_float => all,
                _ => keep(&all, moderate),
            };
            let late_nan = is_float.then(|| spikes(maker, 1.0, f64::NAN));
            [paired(&special)].into_iter().chain(lone_extremes(maker)).chain(late_nan).collect()
        }
        _ => shapes(set).iter().map(values).collect(),
    };
    inputs.into_iter().map(|x| Problem::new([x]).attribute("keepdims", 0)).collect()
}

pub(super) fn channel_sum(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let inputs: Vec<_> = match set {
        Set::Empty => [[0, 3, 2], [2, 3, 0]].iter().map(|shape| maker.ordinary(shape)).collect(),
        // Each spoils its own channel, and no other.
        Set::Edges => {
            vec![maker.cycle(&[2, 4, 2], &[1.0, 2.0, f64::NAN, 1.0, INFINITY, 3.0, 0.0, 0.5])]
        }
        _ => shapes(set).iter().map(|shape| maker.ordinary(shape)).collect(),
    };
    let both = |x: Array| [0, 1].map(|mean| Problem::new([x.clone()]).attribute("mean", mean));
    inputs.into_iter().flat_map(both).collect()
}

pub(super) fn position(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let inputs: Vec<_> = match set {
        // ONNX does not say where NaN ranks.
        Set::Edges => {
            let ranked = paired(&keep(&edges(maker.dtype), |x| !x.is_nan()));
            [ranked].into_iter().chain(lone_extremes(maker)).collect()
        }
        _ => (shapes(set).iter())
            .flat_map(|shape| [maker.ordinary(shape), maker.among(shape, &[-1.0, 0.0, 2.0])])
            .collect(),
    };
    let both = |x: Array| {
        let problem = Problem::new([x]).attribute("axis", 1).attribute("keepdims", 0);
        [0, 1].map(|last| problem.clone().attribute("select_last_index", last))
    };
    inputs.into_iter().flat_map(both).collect()
}

pub(super) fn softmax(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let lowest = -Precision::of(maker.dtype).largest;
    let inputs = match set {
        Set::Edges => vec![
            // Their powers overflow, or all vanish, unless the maximum is taken off first.
            maker.between(&[3, 19, 2], 995.0, 1000.0),
            maker.between(&[3, 19, 1], -1000.0, -995.0),
            spikes(maker, 0.0, 900.0),
            // Attention masks.
            maker.cycle(&[4, 37, 1], &[-INFINITY, 0.5, -1.0, -INFINITY, 2.0]),
            maker.cycle(&[4, 37, 1], &[lowest / 2.0, 0.5, -1.0]),
            // NaN spoils its own row, and no other.
            maker.cycle(&[3, 2, 1], &[1.0, 2.0, f64::NAN, 1.0, 0.0, 3.0]),
        ],
        _ => shapes(set).iter().map(|shape| maker.ordinary(shape)).collect(),
    };
    inputs.into_iter().map(|x| Problem::new([x]).attribute("axis", 1)).collect()
}

pub(super) fn layer_norm(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let inputs = match set {
        Set::Edges => vec![
            // With little or no variance, epsilon decides the result.
            maker.cycle(&[2, 9], &[0.0]),
            maker.between(&[3, 40], -2e-3, 2e-3),
            maker.between(&[3, 40], 4.0, 8.0),
            maker.between(&[3, 40], -3e4, 3e4),
            pick(&maker.cycle(&[6], &[1.0, 2.0, f64::NAN, 1.0, 0.0, 3.0]), &[3, 2], 0..),
        ],
        _ => shapes(set)
            .iter()
            .map(|&[outer, n, inner]| maker.ordinary(&[outer * inner, n]))
            .collect(),
    };
    let both = |x: Array| {
        let n = [x.shape()[1]];
        [(None, 1e-5_f32), (Some(maker.ordinary(&n)), 0.25)].map(|(bias, epsilon)| {
            Problem::with_optional([Some(x.clone()), Some(maker.ordinary(&n)), bias])
                .attribute("epsilon", f64::from(epsilon))
        })
    };
    inputs.into_iter().flat_map(both).collect()
}
