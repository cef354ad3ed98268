//! Problems for transforms, determinants, grouped products and random numbers.

use plugbay::{Array, DType};
use plugbay_api::raw::PLUGBAY_FAULT_INDEX;

use crate::kernel::elements::from_floats;
use crate::kernel::problem::{Maker, Problem, Set};

pub(super) fn transform(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let cases: &[([i64; 3], i64)] = match set {
        Set::Ordinary => &[
            ([1, 1, 1], 1),
            ([2, 8, 1], 8),
            ([3, 7, 2], 7),
            ([1, 10, 5], 16),
            ([2, 65, 1], 30),
            ([1, 257, 1], 257),
        ],
        Set::Large => &[([45, 400, 1], 400)],
        Set::Empty => &[([2, 0, 3], 4)],
        _ => &[],
    };
    let each = |&([outer, n, inner], length): &([i64; 3], i64)| {
        [(1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)].map(
            |(parts, inverse, one_sided)| {
                (Problem::new([maker.ordinary(&[outer, n, inner, parts]), Array::vector([length])])
                    .host_valued(0b10))
                .attribute("inverse", inverse)
                .attribute("onesided", one_sided)
            },
        )
    };
    cases.iter().flat_map(each).collect()
}

pub(super) fn determinant(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let cases: &[(i64, i64)] = match set {
        Set::Ordinary => &[(1, 1), (3, 2), (65, 3), (5, 4), (2, 9), (1, 33)],
        Set::Large => &[(9001, 3)],
        Set::Empty => &[(3, 0)],
        _ => &[],
    };
    // Each is near a permutation with no diagonal, so it is well conditioned only with pivoting.
    let problem = |&(count, n): &(i64, i64)| {
        let noise = maker.between(&[count, n, n], -0.25, 0.25).to_f64().into_iter().zip(0..);
        let values =
            noise.map(|(noise, at)| noise / n as f64 + f64::from((at / n + 1) % n == at % n));
        Problem::new([from_floats(maker.dtype, &[count, n, n], values)])
    };
    cases.iter().map(problem).collect()
}

pub(super) fn grouped(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problem = |&[m, s, g, k, n]: &[i64; 5]| {
        let groups = maker.of(DType::I64).between(&[m, s], 0.0, g as f64);
        Problem::new([maker.ordinary(&[m, k]), maker.ordinary(&[g, k, n]), groups])
    };
    let cases: &[[i64; 5]] = match set {
        Set::Ordinary => &[
            [1, 1, 1, 1, 1],
            [1, 2, 8, 33, 17],
            [7, 1, 3, 5, 65],
            [35, 3, 4, 16, 8],
            [5, 2, 40, 67, 3],
        ],
        Set::Large => &[[130, 2, 3, 70, 131]],
        Set::Empty => &[[3, 2, 2, 0, 5]],
        Set::Edges | Set::Uneven => &[],
        Set::Bad => {
            let spoilt = |group: i64| {
                let groups = Array::new(&[2, 1], [0, group]).expect("there are two");
                problem(&[2, 1, 3, 4, 5]).spoilt(
                    2,
                    groups,
                    Some(PLUGBAY_FAULT_INDEX),
                    &format!("a group is {group}"),
                )
            };
            return [3, -1, (1 << 32) + 1, i64::MIN].map(spoilt).into();
        }
    };
    cases.iter().map(problem).collect()
}

pub(super) fn random(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let shapes: &[&[i64]] = match set {
        Set::Ordinary => &[&[], &[3], &[4], &[259], &[5, 7], &[3, 1, 19]],
        Set::Large => &[&[3, 47_017]],
        _ => &[],
    };
    let problem = |&shape: &&[i64]| {
        (Problem::new([Array::vector(shape), maker.of(DType::I64).bits(&[1])]).host_valued(0b11))
            .attribute("dtype", if maker.dtype == DType::F32 { 1 } else { 11 })
    };
    shapes.iter().map(problem).collect()
}
