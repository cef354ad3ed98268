//! Problems for matrix products.

use plugbay::{Array, DType};

use super::{edges, pick};
use crate::kernel::problem::{Maker, Problem, Set};

pub(super) const ACTIVATIONS: [&str; 4] = ["none", "relu", "gelu", "gelu_tanh"];

/// M, K and N.
fn sizes(set: Set) -> &'static [[i64; 3]] {
    match set {
        Set::Ordinary => &[
            [1, 1, 1],
            [2, 3, 4],
            [1, 19, 33],
            [33, 19, 1],
            [5, 1, 7],
            [16, 16, 16],
            [17, 33, 15],
            [7, 65, 67],
            [66, 9, 34],
            [3, 259, 5],
        ],
        Set::Large => &[[131, 70, 133], [3, 1100, 70], [2, 5, 2051]],
        Set::Empty => &[[1, 0, 1], [5, 0, 19]],
        _ => &[],
    }
}

/// NaN or an infinity spoils just its own row or column, even when it meets a zero. Integers wrap.
fn edge_operands(maker: &Maker) -> Vec<[Array; 2]> {
    if !maker.dtype.is_float() {
        let values = edges(maker.dtype);
        return vec![[pick(&values, &[5, 3], 0..), pick(&values, &[3, 5], 2..)]];
    }
    let with = |shape: &[i64], special| {
        let mut values = maker.between(shape, 0.5, 2.0).to_f64();
        values[7] = special;
        maker.cycle(shape, &values)
    };
    let (a, b) = ([9, 5], [5, 19]);
    [f64::NAN, f64::INFINITY]
        .into_iter()
        .flat_map(|special| {
            [
                [with(&a, special), maker.between(&b, 0.5, 2.0)],
                [maker.cycle(&a, &[0.0, 1.0]), with(&b, special)],
            ]
        })
        .collect()
}

pub(super) fn plain(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    if set == Set::Edges {
        return edge_operands(maker).into_iter().map(Problem::new).collect();
    }
    let batched: &[(&[i64], _)] = match set {
        Set::Ordinary => &[
            (&[1], [3, 4, 5]),
            (&[3], [5, 17, 9]),
            (&[2, 3], [4, 8, 18]),
            (&[3, 1, 2], [2, 3, 2]),
            (&[67], [1, 2, 3]),
        ],
        Set::Empty => &[(&[2], [3, 0, 4])],
        _ => &[],
    };
    let all = sizes(set).iter().map(|&sizes| (&[][..], sizes)).chain(batched.iter().copied());
    all.map(|(batch, [m, k, n])| {
        Problem::new([[m, k], [k, n]].map(|matrix| maker.ordinary(&[batch, &matrix].concat())))
    })
    .collect()
}

pub(super) fn fused(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let operands = match set {
        Set::Edges => edge_operands(maker),
        // Sums of about 1 lie where the activations bend.
        _ => (sizes(set).iter())
            .map(|&[m, k, n]| {
                let size = 1.0 / (k.max(1) as f64).sqrt();
                [maker.ordinary(&[m, k]), maker.between(&[k, n], -size, size)]
            })
            .collect(),
    };
    let mut problems = Vec::new();
    for (turn, [a, b]) in operands.into_iter().enumerate() {
        let (m, n) = (a.shape()[0], b.shape()[1]);
        // Over four sizes, each activation meets each choice of the optional inputs.
        for choice in 0..4 {
            let bias = (choice & 1 == 1).then(|| maker.ordinary(&[n]));
            let residual = (choice & 2 == 2).then(|| maker.ordinary(&[m, n]));
            let activation = ACTIVATIONS[(turn + choice) % if set == Set::Edges { 2 } else { 4 }];
            let inputs = [Some(a.clone()), Some(b.clone()), bias, residual];
            problems.push(Problem::with_optional(inputs).attribute("activation", activation));
        }
    }
    problems
}

pub(super) fn quantized(op: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let others: Vec<_> =
        [DType::I8, DType::U8].into_iter().filter(|b| listed.contains(b)).collect();
    // Two of the largest products overflow a 16-bit sum.
    let values = |maker: &Maker, shape: &[i64]| match (set, maker.dtype) {
        (Set::Edges, DType::U8) => maker.among(shape, &[0.0, 255.0]),
        (Set::Edges, _) => maker.among(shape, &[-128.0, 127.0]),
        _ => maker.bits(shape),
    };
    let mut problems = Vec::new();
    for (turn, like) in plain(op, set, maker, listed).iter().enumerate() {
        let (a, b) = (like.input(0).shape(), like.input(1).shape());
        let (mut rows, mut columns) = (a.to_vec(), b.to_vec());
        (rows[a.len() - 1], columns[b.len() - 2]) = (1, 1);
        for choice in 0..4 {
            let other = maker.of(others[(turn + choice) % others.len()]);
            problems.push(Problem::with_optional([
                Some(values(maker, a)),
                Some(values(&other, b)),
                (choice & 1 == 1).then(|| values(maker, &rows)),
                (choice & 2 == 2).then(|| values(&other, &columns)),
            ]));
        }
    }
    problems
}
