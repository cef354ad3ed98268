//! Problems for the ops that read an image between its pixels. Coordinates are short binary
//! fractions, so that every dtype holds them, and rounding cannot carry one across an edge.

use plugbay::{Array, DType};

use super::scattering::strays;
use super::windows::padded;
use crate::kernel::problem::{Maker, Problem, Set};

/// For the edge values, the first pixel is NaN. No tap that is outside the image may read it.
fn image(set: Set, maker: &Maker, shape: &[i64]) -> Array {
    let mut values = maker.ordinary(shape).to_f64();
    if set == Set::Edges {
        values[0] = f64::NAN;
    }
    maker.cycle(shape, &values)
}

/// Sixteenths, up to `reach` either way. For the edge values they are odd, so no tap has no weight.
fn sixteenths(set: Set, maker: &Maker, shape: &[i64], reach: f64) -> Array {
    maker.map(shape, |unit| {
        let whole = ((2.0 * unit - 1.0) * reach * 16.0) as i64;
        (whole | i64::from(set == Set::Edges)) as f64 / 16.0
    })
}

/// The problem with one input replaced by coordinates that are far off or not finite.
fn wild(sound: Problem, maker: &Maker, input: usize) -> Problem {
    let values = [f64::NAN, 0.5, f64::INFINITY, -1e30, f64::NEG_INFINITY, 3e9, 0.0];
    let values = maker.cycle(sound.input(input).shape(), &values);
    sound.spoilt(input, values, None, "some coordinates are not finite")
}

pub(super) fn grid(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let cases: &[[&[i64]; 2]] = match set {
        Set::Ordinary => &[
            [&[1, 2, 1], &[1, 5, 1]],
            [&[2, 3, 5, 8], &[2, 3, 23, 2]],
            [&[1, 2, 3, 2, 4], &[1, 2, 1, 9, 3]],
        ],
        Set::Large => &[[&[1, 3, 31, 33], &[1, 67, 65, 2]]],
        Set::Edges | Set::Bad => &[[&[1, 2, 7, 9], &[1, 9, 11, 2]]],
        _ => &[],
    };
    let mut problems = Vec::new();
    for (turn, [x, grid]) in cases.iter().enumerate() {
        for way in (0..9).filter(|&way| set != Set::Large || way == 0) {
            let reach = if way % 3 == 2 { 5.0 } else { 1.75 };
            let problem = Problem::new([image(set, maker, x), sixteenths(set, maker, grid, reach)])
                .attribute("align_corners", ((turn + way) % 2) as i64)
                .attribute("mode", ["linear", "nearest", "cubic"][way / 3])
                .attribute("padding_mode", ["zeros", "border", "reflection"][way % 3]);
            problems.push(if set == Set::Bad { wild(problem, maker, 1) } else { problem });
        }
    }
    problems
}

pub(super) fn regions(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    // Boxes that are inside, tiny, over an edge, around the image, far off, empty and reversed.
    let corners = [
        [2.25, 3.25, 14.25, 11.25],
        [5.25, 5.25, 5.75, 6.25],
        [-9.75, 10.25, 6.25, 30.25],
        [-5.75, -7.75, 26.25, 28.25],
        [40.25, -30.75, 50.25, -20.75],
        [7.25, 3.25, 7.25, 9.25],
        [12.25, 9.25, 4.25, 1.25],
    ];
    // X's shape, the number of boxes, and the bins.
    let cases: &[([i64; 4], i64, [i64; 2])] = match set {
        Set::Ordinary => &[([1, 1, 1, 1], 1, [1, 1]), ([2, 5, 8, 9], 7, [2, 3])],
        Set::Large => &[([2, 33, 11, 9], 15, [7, 7])],
        Set::Edges | Set::Bad => &[([5, 2, 8, 9], 7, [3, 2])],
        _ => &[],
    };
    let mut problems = Vec::new();
    for &(x, count, [height, width]) in cases {
        for way in 0..if set == Set::Large { 1 } else { 8 } {
            let images = match set {
                Set::Edges => maker.of(DType::I64).cycle(&[count], &[0.0]),
                _ => maker.of(DType::I64).between(&[count], -x[0] as f64, x[0] as f64),
            };
            let boxes = maker.cycle(&[count, 4], corners.as_flattened());
            let problem = Problem::new([image(set, maker, &x), boxes, images])
                .attribute(
                    "coordinate_transformation_mode",
                    ["half_pixel", "output_half_pixel"][way / 4],
                )
                .attribute("mode", ["avg", "max"][way / 2 % 2])
                .attribute("output_height", height)
                .attribute("output_width", width)
                .attribute("sampling_ratio", [0, 3][way % 2])
                .attribute("spatial_scale", 0.5);
            match set {
                Set::Bad if way == 0 => problems.extend(strays(&problem, 2)),
                // A box that chooses its own number of samples could ask for any amount of work.
                Set::Bad => problems.extend((way % 2 == 1).then(|| wild(problem, maker, 1))),
                _ => problems.push(problem),
            }
        }
    }
    problems
}

/// The shapes of X and W; the strides, dilations and pads; and `group` and `offset_group`.
type Deformed = (&'static [i64], &'static [i64], [&'static [i64]; 3], [i64; 2]);

pub(super) fn deformed(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    const SAME: [&[i64]; 3] = [&[1, 1], &[1, 1], &[1, 1, 1, 1]];
    let cases: &[Deformed] = match set {
        Set::Ordinary => &[
            (&[2, 3, 37], &[5, 3, 4], [&[3], &[1], &[2, 0]], [1, 3]),
            (&[1, 3, 7, 11], &[7, 3, 3, 3], SAME, [1, 1]),
            (&[2, 6, 9, 8], &[4, 3, 2, 3], [&[1, 3], &[3, 2], &[1, 0, 0, 4]], [2, 3]),
            (&[1, 4, 5, 6], &[4, 1, 3, 3], SAME, [4, 2]),
            (
                &[1, 2, 3, 4, 5],
                &[3, 2, 2, 3, 2],
                [&[2, 1, 3], &[1, 1, 2], &[1, 0, 1, 0, 1, 1]],
                [1, 1],
            ),
        ],
        Set::Large => &[(&[1, 70, 9, 15], &[19, 70, 3, 3], SAME, [1, 2])],
        Set::Empty => &[(&[2, 0, 4, 5], &[3, 0, 3, 3], SAME, [1, 1])],
        Set::Edges | Set::Bad => &[(&[1, 2, 6, 9], &[3, 2, 3, 3], SAME, [1, 1])],
        _ => &[],
    };
    let each = |&(x, w, steps @ [strides, dilations, pads], [groups, parts]): &Deformed| {
        let rank = strides.len();
        let count = |axis: usize| {
            let padded = x[axis + 2] + pads[axis] + pads[rank + axis];
            (padded - (w[axis + 2] - 1) * dilations[axis] - 1) / strides[axis] + 1
        };
        let taps = parts * w[2..].iter().product::<i64>();
        let [offsets, mask] = [taps * rank as i64, taps]
            .map(|each| [x[0], each].into_iter().chain((0..rank).map(count)).collect::<Vec<_>>());
        [false, true].map(|full| {
            let inputs = vec![
                Some(image(set, maker, x)),
                Some(maker.ordinary(w)),
                Some(sixteenths(set, maker, &offsets, 3.0)),
                full.then(|| maker.ordinary(&w[..1])),
                full.then(|| maker.between(&mask, 0.25, 1.0)),
            ];
            let problem =
                padded(inputs, steps).attribute("group", groups).attribute("offset_group", parts);
            if set == Set::Bad { wild(problem, maker, 2) } else { problem }
        })
    };
    cases.iter().flat_map(each).collect()
}
