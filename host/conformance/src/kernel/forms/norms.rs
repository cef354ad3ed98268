//! Problems for the normalisations other than LayerNormalization and for RotaryEmbedding, and how
//! far their results may be off.

use plugbay::{Array, Attribute, DType};

use super::reductions::shapes;
use crate::kernel::problem::{Maker, Problem, Set};

fn inputs(set: Set, maker: &Maker) -> Vec<Array> {
    match set {
        Set::Edges => vec![
            // With little or no variance, epsilon decides the result.
            maker.cycle(&[2, 3, 9], &[0.0]),
            maker.between(&[2, 3, 40], -2e-3, 2e-3),
            // A mean that dwarfs the spread, and squares that overflow 16 bits.
            maker.between(&[2, 3, 40], 96.0, 104.0),
            maker.between(&[2, 3, 40], -3e4, 3e4),
            // NaN spoils what shares its statistics, and nothing else.
            maker.cycle(&[2, 2, 2], &[1.0, 2.0, f64::NAN, 1.0, 0.0, 3.0, -1.0, 0.5]),
        ],
        _ => shapes(set).iter().map(|shape| maker.ordinary(shape)).collect(),
    }
}

pub(super) fn normalization(op: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let problem = |x: &Array, second: bool| {
        let (&[outer, n, inner], x) = (x.shape(), x.clone()) else { unreachable!() };
        let vector = || maker.ordinary(&[n]);
        let problem = match op {
            "LpNormalization" => {
                let p = if second { 2 } else { 1 };
                return Problem::new([x]).attribute("axis", 1).attribute("p", p);
            }
            "RMSNormalization" => {
                let rows = crate::kernel::elements::from_floats;
                Problem::new([rows(maker.dtype, &[outer * inner, n], x.to_f64()), vector()])
            }
            "InstanceNormalization" => Problem::new([x, vector(), vector()]),
            _ => {
                let mean = maker.cycle(&[n], &x.to_f64()[..1]);
                Problem::new([x, vector(), vector(), mean, maker.among(&[n], &[0.0, 0.5, 9.0])])
            }
        };
        problem.attribute("epsilon", if second { 0.25 } else { f64::from(1e-5_f32) })
    };
    inputs(set, maker).iter().flat_map(|x| [false, true].map(|it| problem(x, it))).collect()
}

pub(super) fn rotation(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let sizes: &[[i64; 5]] = match set {
        Set::Ordinary => &[
            [1, 1, 1, 2, 1],
            [2, 3, 5, 8, 4],
            [7, 4, 1, 66, 33],
            [1, 2, 9, 128, 64],
            [2, 2, 3, 37, 9],
        ],
        Set::Large => &[[2, 5, 131, 80, 32]],
        _ => &[],
    };
    let both = |&[batch, heads, positions, width, pairs]: &[i64; 5]| {
        let angles = || maker.between(&[batch, positions, pairs], -1.0, 1.0);
        [0, 1].map(|interleaved| {
            Problem::new([maker.ordinary(&[batch, heads, positions, width]), angles(), angles()])
                .attribute("interleaved", interleaved)
                .attribute("rotary_embedding_dim", 2 * pairs)
        })
    };
    sizes.iter().flat_map(both).collect()
}

/// The error that each element of `y` may have, in epsilons. `summing` gives that of adding n terms.
pub(in crate::kernel) fn bounds(
    op: &str,
    problem: &Problem,
    y: &[f64],
    summing: fn(i64) -> f64,
) -> Vec<f64> {
    let (x, shape) = (problem.input(0).to_f64(), problem.input(0).shape());
    let last = shape[shape.len() - 1];
    match op {
        "RMSNormalization" | "LpNormalization" => {
            y.iter().map(|y| (12.0 + summing(shape[1])) * y.abs()).collect()
        }
        "RotaryEmbedding" => {
            let peak = |row: &[f64]| row.iter().fold(0.0, |peak, x| x.abs().max(peak));
            x.chunks(last as usize).flat_map(|row| vec![4.0 * peak(row); row.len()]).collect()
        }
        _ => {
            let [scale, bias] = [1, 2].map(|index| problem.input(index).to_f64());
            let epsilon = problem.attributes.iter().find_map(|(_, value)| match value {
                Attribute::Float(epsilon) => Some(*epsilon),
                _ => None,
            });
            let planes = x.chunks(last as usize).zip(y.chunks(last as usize));
            let plane = |((x, y), channel): ((&[f64], &[f64]), usize)| -> Vec<f64> {
                let scaled = y.iter().map(|y| (y - bias[channel]).abs());
                if op == "BatchNormalization" {
                    return scaled.map(|size| 12.0 * size + bias[channel].abs()).collect();
                }
                let mean = x.iter().sum::<f64>() / last as f64;
                let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / last as f64;
                let offset = (1.0 + mean * mean / (variance + epsilon.unwrap_or(0.0))).sqrt();
                let units = |size| (8.0 + summing(last)) * (scale[channel].abs() * offset + size);
                scaled.map(|size| units(size) + bias[channel].abs()).collect()
            };
            planes.zip((0..scale.len()).cycle()).flat_map(plane).collect()
        }
    }
}
