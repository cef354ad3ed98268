//! Problems for the relatives of Gather: GatherElements, Scatter and Ravel.

use plugbay::{Array, DType};
use plugbay_api::raw::PLUGBAY_FAULT_INDEX;

use super::{edges, pairs, pick};
use crate::kernel::elements::{count, from_integers};
use crate::kernel::problem::{Maker, Problem, Set};

/// The data's shape, and how many indices there are along its middle axis.
fn shapes(set: Set) -> &'static [([i64; 3], i64)] {
    match set {
        Set::Ordinary => &[
            ([1, 1, 1], 1),
            ([1, 9, 1], 4),
            ([1, 50, 8], 17),
            ([3, 70, 1], 66),
            ([2, 7, 3], 5),
            ([4, 3, 67], 2),
            ([1, 300, 2], 259),
        ],
        Set::Large => &[([1, 70_003, 1], 70_001), ([2, 311, 130], 301)],
        _ => &[],
    }
}

/// The problem with its first or last index replaced by each that is outside an axis of size 5.
pub(super) fn strays(sound: &Problem, input: usize) -> Vec<Problem> {
    let shape = sound.input(input).shape();
    // 2^32 + 1 is in range once it is cut to 32 bits.
    let indices = [5, -6, 1000, (1 << 32) + 1, i64::MAX, i64::MIN].into_iter().enumerate();
    let spoil = |(turn, index): (usize, i64)| {
        let place = turn % 2 * (count(shape) - 1);
        let values = (0..).map(|at| if at == place { index.into() } else { 0 });
        let (values, flaw) =
            (from_integers(DType::I64, shape, values), format!("an index is {index}"));
        sound.clone().spoilt(input, values, Some(PLUGBAY_FAULT_INDEX), &flaw)
    };
    indices.map(spoil).collect()
}

pub(super) fn gather_elements(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problem = |data: Array, count| {
        let &[outer, n, inner] = data.shape() else { unreachable!("the data has three axes") };
        let indices = maker.of(DType::I64).between(&[outer, count, inner], -n as f64, n as f64);
        Problem::new([data, indices]).attribute("axis", 1)
    };
    match set {
        Set::Edges if maker.dtype != DType::BOOL => {
            vec![problem(pick(&edges(maker.dtype), &[2, 31, 3], 0..), 99)]
        }
        Set::Bad => strays(&problem(maker.ordinary(&[2, 5, 3]), 70), 1),
        _ => shapes(set)
            .iter()
            .map(|(shape, count)| problem(maker.ordinary(shape), *count))
            .collect(),
    }
}

pub(super) fn scatter(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let all = ["none", "add", "mul", "max", "min"];
    let reductions = if maker.dtype == DType::BOOL { &all[..1] } else { &all };
    let problem = |inputs: [Array; 3], how: &str| {
        Problem::new(inputs).attribute("axis", 1).attribute("reduction", how)
    };
    let sound = |&(shape, count): &([i64; 3], i64), how: &str| {
        // Without a reduction, no two indices may meet. With one, about three do.
        let (n, distinct) =
            (i128::from(shape[1]), if how == "none" { count } else { count / 3 + 1 });
        let indices = (0..).map(|at: i128| n - 1 - at % i128::from(distinct.max(1)) - at % 2 * n);
        // Sums and products of these are exact, in any order.
        let [data, updates] = [shape, [shape[0], count, shape[2]]]
            .map(|s| maker.among(&s, &[-2.0, -0.5, 0.0, 1.0, 2.0, 3.0]));
        problem([data, from_integers(DType::I64, &[count], indices), updates], how)
    };
    let each = |&how: &&str| match set {
        Set::Empty => vec![sound(&([2, 5, 3], 0), how)],
        Set::Bad if matches!(how, "none" | "add") => strays(&sound(&([2, 5, 3], 4), how), 1),
        Set::Edges if maker.dtype != DType::BOOL && matches!(how, "none" | "max" | "min") => {
            let [data, updates] =
                pairs(&edges(maker.dtype)).map(|x| pick(&x, &[1, 1, x.shape()[0]], 0..));
            vec![problem([data, Array::vector([0_i64]), updates], how)]
        }
        Set::Large if !matches!(how, "none" | "add") => Vec::new(),
        _ => shapes(set).iter().map(|shape| sound(shape, how)).collect(),
    };
    reductions.iter().flat_map(each).collect()
}

pub(super) fn ravel(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problem = |count: i64, sizes: &[i64], negative: i64| {
        let least = sizes.iter().min().map_or(0.0, |&size| size as f64);
        let indices = maker.between(&[count, sizes.len() as i64], -least * negative as f64, least);
        Problem::new([indices, Array::vector(sizes)])
            .host_valued(0b10)
            .attribute("negative", negative)
    };
    let cases: &[(i64, &[i64])] = match set {
        Set::Ordinary => {
            &[(1, &[1]), (9, &[7]), (66, &[5, 9]), (259, &[4, 11, 6]), (5, &[3, 2, 4, 3, 5])]
        }
        Set::Large => &[(70_001, &[300, 41])],
        Set::Empty => &[(4, &[])],
        Set::Edges => &[(33, &[1 << 20, (1 << 33) + 1])],
        Set::Uneven => &[],
        Set::Bad => {
            let minus_one = maker.cycle(&[3, 1], &[0.0, -1.0]);
            let negative = problem(3, &[5], 0).spoilt(
                0,
                minus_one,
                Some(PLUGBAY_FAULT_INDEX),
                "an index is -1",
            );
            return [strays(&problem(70, &[5, 5], 1), 0), vec![negative]].concat();
        }
    };
    cases
        .iter()
        .flat_map(|&(count, sizes)| [0, 1].map(|negative| problem(count, sizes, negative)))
        .collect()
}
