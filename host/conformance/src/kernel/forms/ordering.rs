//! Problems for the ops that follow or find an order: running totals, and sorting.

use plugbay::{Array, DType};

use super::reductions::{paired, shapes};
use super::{edges, keep, pick};
use crate::kernel::problem::{Maker, Problem, Set};

pub(super) fn scan(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let values = |shape: &[i64; 3]| match op {
        "CumProd" if maker.dtype.is_float() => maker.between(shape, 0.97, 1.03),
        _ => maker.ordinary(shape),
    };
    let mut inputs: Vec<_> = shapes(set).iter().map(values).collect();
    if set == Set::Edges {
        let plain = |x: f64| {
            !maker.dtype.is_float() || x == 0.0 || !x.is_finite() || (1e-4..2e3).contains(&x.abs())
        };
        inputs.push(paired(&keep(&edges(maker.dtype), plain)));
    }
    let problem = |(x, turn): (Array, i64)| match op {
        "LogCumSumExp" => Problem::new([x]).attribute("axis", 1),
        _ => Problem::new([x]).attribute("exclusive", turn / 2 % 2).attribute("reverse", turn % 2),
    };
    inputs.into_iter().zip(0..).map(problem).collect()
}

pub(super) fn top(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problem = |x: Array, k: i64, largest: i64| {
        (Problem::new([x, Array::vector([k])]).host_valued(0b10))
            .attribute("axis", 1)
            .attribute("largest", largest)
    };
    if set == Set::Edges {
        let values = edges(maker.dtype);
        let n = 2 * values.shape()[0];
        return [0, 1].map(|largest| problem(pick(&values, &[1, n, 1], 0..), n, largest)).into();
    }
    let each = |(shape, turn): (&[i64; 3], i64)| {
        // Few values make many ties.
        let x = if turn % 4 < 2 {
            maker.ordinary(shape)
        } else {
            maker.among(shape, &[-1.0, 0.0, 1.0, 2.0])
        };
        problem(x, [shape[1].min(5), shape[1], 1][turn as usize % 3], turn % 2)
    };
    shapes(set).iter().zip(0..).map(each).collect()
}

pub(super) fn dense_rank(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let shapes: &[[i64; 2]] = match set {
        Set::Ordinary => &[[1, 1], [9, 1], [259, 1], [65, 2], [1031, 3], [7, 35]],
        Set::Large => &[[47_017, 3]],
        Set::Empty => &[[5, 0]],
        Set::Edges => return vec![Problem::new([pick(&edges(maker.dtype), &[70, 1], 0..)])],
        Set::Uneven | Set::Bad => &[],
    };
    shapes
        .iter()
        .map(|shape| Problem::new([maker.among(shape, &[-3.0, 0.0, 1.0, 2.0, 9.0])]))
        .collect()
}
