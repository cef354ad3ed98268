//! Problems for ConvTranspose.

use plugbay::{Array, DType};

use super::windows::{padded, spoilt};
use crate::kernel::problem::{Maker, Problem, Set};

/// The shapes of X and W; the strides, dilations and pads; the output padding; and the groups.
type Layer = (&'static [i64], &'static [i64], [&'static [i64]; 3], &'static [i64], i64);

const DOUBLING: [&[i64]; 3] = [&[2, 2], &[1, 1], &[1, 1, 1, 1]];

fn layers(set: Set) -> &'static [Layer] {
    match set {
        Set::Ordinary => &[
            (&[1, 1, 1], &[1, 1, 1], [&[1], &[1], &[0, 0]], &[0], 1),
            (&[2, 3, 37], &[3, 5, 16], [&[8], &[1], &[4, 4]], &[0], 1),
            // Some outputs lie between the taps, and some past them.
            (&[1, 4, 9], &[4, 3, 2], [&[5], &[2], &[1, 0]], &[3], 2),
            (&[2, 19, 5, 7], &[19, 7, 2, 2], [&[2, 2], &[1, 1], &[0, 0, 0, 0]], &[0, 0], 1),
            (&[1, 5, 6, 19], &[5, 9, 4, 4], DOUBLING, &[0, 0], 1),
            (&[1, 3, 4, 9], &[3, 2, 3, 3], DOUBLING, &[1, 1], 1),
            (&[1, 2, 5, 8], &[2, 3, 3, 2], [&[1, 3], &[3, 2], &[1, 0, 0, 4]], &[0, 2], 1),
            (&[2, 5, 3, 17], &[5, 1, 4, 4], DOUBLING, &[0, 0], 5),
            (&[1, 3, 4, 5], &[3, 2, 3, 3], [&[1, 1], &[1, 1], &[1, 1, 1, 1]], &[0, 0], 3),
            (&[19, 6, 1, 1], &[6, 4, 4, 4], [&[1, 1], &[1, 1], &[0, 0, 0, 0]], &[0, 0], 1),
            (
                &[1, 4, 2, 3, 4],
                &[4, 1, 2, 3, 2],
                [&[2, 1, 3], &[1, 1, 2], &[1, 0, 1, 0, 1, 1]],
                &[1, 0, 0],
                2,
            ),
        ],
        Set::Large => &[
            (&[1, 70, 23, 29], &[70, 9, 3, 3], DOUBLING, &[1, 1], 1),
            (&[1, 4, 47, 53], &[4, 1, 4, 4], DOUBLING, &[0, 0], 4),
        ],
        Set::Empty => &[
            (&[2, 0, 4, 5], &[0, 3, 3, 3], DOUBLING, &[0, 0], 1),
            (&[1, 2, 0], &[2, 3, 4], [&[1], &[1], &[0, 1]], &[0], 1),
        ],
        Set::Edges => &[
            (&[1, 3, 6, 9], &[3, 2, 3, 3], DOUBLING, &[1, 1], 1),
            (&[1, 2, 6, 9], &[2, 1, 4, 4], DOUBLING, &[0, 0], 2),
        ],
        Set::Uneven | Set::Bad => &[],
    }
}

pub(super) fn convolution(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for &(x, w, steps @ [strides, _, pads], extra, group) in layers(set) {
        // The kernel sees the output padding only as less of a trailing pad, or as a longer Y.
        let (leading, trailing) = pads.split_at(strides.len());
        let trailing = trailing.iter().zip(extra).map(|(pad, extra)| (pad - extra).max(0));
        let seen = Array::vector(leading.iter().copied().chain(trailing).collect::<Vec<_>>());
        let (inputs, filters) = match set {
            Set::Edges => (spoilt(maker, x), maker.between(w, 0.5, 2.0)),
            _ => ([x, x].map(|x| maker.ordinary(x)), maker.between(w, -1.0, 1.0)),
        };
        for (choice, x) in inputs.into_iter().enumerate() {
            let bias = (choice == 1).then(|| maker.ordinary(&[w[1] * group]));
            let mut problem = padded(vec![Some(x), Some(filters.clone()), bias], steps)
                .attribute("group", group)
                .attribute("output_padding", extra.to_vec());
            problem.inputs[3] = Some(seen.clone());
            problems.push(problem);
        }
    }
    problems
}
