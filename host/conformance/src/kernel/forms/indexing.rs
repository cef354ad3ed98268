//! Problems for the ops that take, give or compute indices.

use plugbay::{Array, DType};
use plugbay_api::raw::PLUGBAY_FAULT_INDEX;

use super::{edges, pick};
use crate::kernel::elements::{self, from_integers, is_signed};
use crate::kernel::problem::{Maker, Problem, Set};

pub(super) fn gather(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let positions = maker.of(DType::I64);
    let problem = |data: Array, indices| Problem::new([data, indices]).attribute("axis", 1);
    let sound = |&(shape, count): &([i64; 3], i64)| {
        problem(maker.ordinary(&shape), positions.between(&[count], 0.0, shape[1] as f64))
    };
    match set {
        Set::Ordinary => [
            ([1, 1, 1], 1),
            ([1, 9, 1], 4),
            ([1, 50, 8], 17),
            ([3, 5, 1], 66),
            ([2, 7, 3], 5),
            ([4, 3, 67], 2),
            ([1, 300, 2], 259),
            ([1, 4, 385], 3),
        ]
        .iter()
        .map(sound)
        .collect(),
        Set::Large => [([1, 70_001, 1], 70_001), ([2, 90, 130], 301)].iter().map(sound).collect(),
        Set::Edges => {
            let values =
                if maker.dtype == DType::BOOL { maker.bits(&[9]) } else { edges(maker.dtype) };
            let n = values.shape()[0];
            let every = from_integers(DType::I64, &[2 * n], (-n).into()..);
            vec![problem(pick(&values, &[2, n, 3], 0..), every)]
        }
        Set::Uneven => Vec::new(),
        Set::Bad => {
            let fault = Some(PLUGBAY_FAULT_INDEX);
            // 2^32 + 1 is in range once it is cut to 32 bits.
            let indices = [5, -6, 1000, (1 << 32) + 1, i64::MAX, i64::MIN].into_iter().enumerate();
            let spoilt = indices.map(|(turn, index)| {
                let mut values = vec![0; 70];
                values[turn % 2 * 69] = index;
                let flaw = format!("an index is {index}");
                sound(&([2, 5, 3], 70)).spoilt(1, Array::vector(values), fault, &flaw)
            });
            let nothing = maker.ordinary(&[2, 0, 3]);
            let empty =
                sound(&([2, 1, 3], 2)).spoilt(0, nothing, fault, "there is nothing to index");
            spoilt.chain([empty]).collect()
        }
        Set::Empty => Vec::new(),
    }
}

pub(super) fn non_zero(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let shapes: &[&[i64]] = match set {
        Set::Ordinary => &[&[1], &[9], &[259], &[1031], &[5, 7], &[3, 1, 19], &[2, 3, 2, 4, 3]],
        Set::Large => &[&[3, 47_017]],
        Set::Empty => &[&[0], &[3, 0, 2]],
        Set::Edges => {
            let inputs =
                [edges(maker.dtype), maker.cycle(&[4, 5], &[0.0]), maker.cycle(&[70], &[1.0])];
            return inputs.map(|x| Problem::new([x])).into();
        }
        Set::Uneven | Set::Bad => &[],
    };
    shapes.iter().map(|shape| Problem::new([maker.among(shape, &[0.0, 0.0, 1.0, -2.0])])).collect()
}

/// Whole coordinates and scores, so that every precision finds the same overlaps and the same ties.
pub(super) fn suppression(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let sizes: &[[i64; 3]] = match set {
        Set::Ordinary => &[[1, 1, 1], [1, 1, 9], [2, 3, 40], [1, 2, 259]],
        Set::Large => &[[1, 2, 3001]],
        _ => &[],
    };
    let problem = |&[batch, classes, n]: &[i64; 3],
                   (centred, most, least): (i64, i64, Option<f32>)| {
        let boxes = maker.among(&[batch, n, 4], &[0.0, 2.0, 4.0, 6.0, 8.0, 10.0]);
        let scores = maker.among(&[batch, classes, n], &[-1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        let inputs = [boxes, scores, Array::vector([most]), Array::scalar(0.3171_f32)];
        (Problem::new(inputs.into_iter().chain(least.map(Array::scalar))).host_valued(0b11100))
            .attribute("center_point_box", centred)
    };
    let limits = [(0, 1000, None), (1, 3, Some(1.0)), (0, 0, None)];
    sizes.iter().flat_map(|sizes| limits.map(|limits| problem(sizes, limits))).collect()
}

pub(super) fn range(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let dtype = maker.dtype;
    let mut steps = match set {
        Set::Ordinary => vec![
            (0.0, 1.0, 1.0),
            (0.0, 1.0, 17.0),
            (3.0, 2.0, 9.0),
            (1.0, 1.0, 65.0),
            (5.0, 7.0, 8.0),
        ],
        Set::Large if dtype.size() >= 4 => vec![(0.0, 1.0, 70_001.0)],
        Set::Edges if dtype.is_float() => vec![(0.5, 0.25, 33.0), (1.0, -0.125, 20.0)],
        Set::Edges => {
            // The end of the type's range, and a start that a float would round.
            let most = (*elements::range(dtype).end()).min(i64::MAX.into());
            let scalars = [most - 9, most, 3].map(|value| from_integers(dtype, &[], [value]));
            return vec![Problem::new(scalars).host_valued(0b111)];
        }
        _ => Vec::new(),
    };
    if set == Set::Ordinary && is_signed(dtype) {
        steps.extend([(10.0, -3.0, 7.0), (-20.0, 4.0, 11.0)]);
    }
    let problem = |(start, delta, count): (f64, f64, f64)| {
        let scalars = [start, start + delta * count, delta].map(|value| maker.cycle(&[], &[value]));
        Problem::new(scalars).host_valued(0b111)
    };
    steps.into_iter().map(problem).collect()
}
