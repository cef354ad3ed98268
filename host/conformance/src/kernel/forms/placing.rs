//! Problems for the ops that place elements among an image's: Pad, OverlapAdd and ArgMaxPool.

use plugbay::{Array, DType};

use super::{edges, pick, windows};
use crate::kernel::problem::{Maker, Problem, Set};

pub(super) fn pad(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let cases: &[(&[i64], &[i64])] = match set {
        Set::Ordinary => &[
            (&[1], &[2, 3]),
            (&[3], &[8, 7]),
            (&[2, 3, 5, 67], &[0, 0, 1, 2, 0, 0, 2, 1]),
            (&[2, 4, 5, 3], &[0, 3, 0, 0, 0, 0, 6, 0]),
            (&[3, 2, 4], &[1, 0, 0, 2, 0, 1]),
        ],
        Set::Large => &[(&[5, 131, 113], &[0, 1, 3, 0, 2, 0])],
        Set::Empty => &[(&[2, 0, 3], &[0, 1, 0, 1, 2, 0])],
        Set::Edges if maker.dtype != DType::BOOL => &[(&[5, 7], &[1, 2, 2, 1])],
        _ => &[],
    };
    let modes = ["constant", "reflect", "edge", "wrap"];
    let problem = |&(shape, pads): &(&[i64], &[i64]), mode: &str| {
        let x = match set {
            Set::Edges => pick(&edges(maker.dtype), shape, 0..),
            _ => maker.ordinary(shape),
        };
        (Problem::new([x, Array::vector(pads), maker.ordinary(&[])]).host_valued(0b10))
            .attribute("mode", mode)
    };
    let modes = if set == Set::Empty { &modes[..1] } else { &modes };
    cases.iter().flat_map(|case| modes.iter().map(move |mode| problem(case, mode))).collect()
}

pub(super) fn overlap(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    // X's shape; the sizes and the pads; the strides and the dilations.
    let cases: &[[&[i64]; 5]] = match set {
        Set::Ordinary => &[
            [&[1, 1, 1, 1], &[1], &[0], &[1], &[1]],
            [&[2, 3, 16, 9], &[72], &[4], &[8], &[1]],
            [&[1, 2, 2, 3], &[14], &[0], &[4], &[2]],
            [&[2, 3, 3, 3, 5, 67], &[5, 67], &[1, 1], &[1, 1], &[1, 1]],
            [&[1, 2, 3, 2, 3, 4], &[5, 9], &[2, 0], &[2, 3], &[1, 2]],
            [&[1, 2, 2, 2, 3, 2, 3, 2], &[4, 3, 5], &[0, 1, 0], &[2, 1, 2], &[1, 1, 1]],
        ],
        Set::Large => &[[&[2, 5, 4, 4, 23, 31], &[46, 62], &[1, 1], &[2, 2], &[1, 1]]],
        Set::Empty => &[[&[1, 2, 3, 0], &[2], &[0], &[1], &[1]]],
        Set::Edges if maker.dtype.is_float() => &[[&[1, 2, 3, 4], &[12], &[1], &[2], &[1]]],
        _ => &[],
    };
    let problem = |&[shape, sizes, pads, strides, dilations]: &[&[i64]; 5]| {
        let x = match set {
            Set::Edges => maker.cycle(shape, &[f64::NAN, 1.0, 2.0, 3.0, f64::INFINITY, 4.0, 5.0]),
            _ => maker.ordinary(shape),
        };
        (Problem::new([x, Array::vector(sizes), Array::vector(pads)]).host_valued(0b110))
            .attribute("strides", strides.to_vec())
            .attribute("dilations", dilations.to_vec())
    };
    cases.iter().map(problem).collect()
}

pub(super) fn greatest(_: &str, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
    let mut problems = windows::pool("MaxPool", set, maker, listed);
    if set == Set::Edges {
        let ties = [1.0, 2.0, 2.0, 2.0, if maker.dtype.is_float() { f64::NAN } else { 0.0 }];
        // The second window lies on both sides of the input, and holds none of it.
        let cases: [(&[i64], [&[i64]; 3]); 2] =
            [(&[2, 3, 67], [&[1], &[2], &[1, 1]]), (&[1, 2, 2], [&[1], &[3], &[2, 2]])];
        problems.extend(cases.map(|(shape, steps)| {
            windows::padded(vec![Some(maker.among(shape, &ties))], steps)
                .attribute("kernel_shape", vec![2_i64])
        }));
    }
    problems
}
