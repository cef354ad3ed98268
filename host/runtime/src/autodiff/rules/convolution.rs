//! The gradients of Conv, each as another Conv, so that any device that runs one can train it.

use super::Keeps::Others;
use super::shaping::{flipped, padded, spread};
use super::*;
use crate::tensor::shape;

/// Any size but the batch must be known. Otherwise the op's decomposition is differentiated.
pub(super) fn find(name: &str, inputs: &[Option<&Tensor>]) -> Option<Rule> {
    let [Some(x), Some(w), ..] = inputs else { return None };
    let known = || x.shape().get(1..).is_some_and(shape::is_known) && shape::is_known(w.shape());
    rule(Others, gradient).filter(|_| name == "Conv" && known() && !x.shape().contains(&0))
}

/// One spatial axis of a convolution or a pool.
pub(super) struct Axis {
    pub size: i64,
    pub kernel: i64,
    pub output: i64,
    pub stride: i64,
    pub dilation: i64,
    pub before: i64,
    pub after: i64,
}

pub(super) fn axes(s: &TapedOp<'_>, kernel: &[i64]) -> Result<Vec<Axis>> {
    let padding = s.op.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let axis = |at: usize| {
        let listed = |name, at: usize, default| {
            s.op.ints(name).and_then(|list| list.get(at).copied()).unwrap_or(default)
        };
        let ([size, output], kernel) =
            ([s.input(0), &s.outputs[0]].map(|end| end.shape()[2 + at]), kernel[at]);
        let (stride, dilation) = (listed("strides", at, 1), listed("dilations", at, 1));
        let total = ((output - 1) * stride + (kernel - 1) * dilation + 1 - size).max(0);
        let (before, after) = match padding {
            "SAME_UPPER" => (total / 2, total - total / 2),
            "SAME_LOWER" => (total - total / 2, total / 2),
            "VALID" => (0, 0),
            _ => (listed("pads", at, 0), listed("pads", s.rank(0) - 2 + at, 0)),
        };
        Axis { size, kernel, output, stride, dilation, before, after }
    };
    Ok((0..s.rank(0) - 2).map(axis).collect())
}

fn gradient(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let (axes, group) = (axes(s, &s.input(1).shape()[2..])?, s.op.int("group"));
    let spatial: Vec<_> = (2..s.rank(0) as i64).collect();
    let each = |value: fn(&Axis) -> i64| axes.iter().map(value).collect::<Vec<_>>();
    let [maps, channels] = [0, 1].map(|axis| s.input(1).shape()[axis]);
    // Reshapes to `[first.., rest..]`, moves the three leading axes, and merges two of them again.
    let regroup =
        |tensor: &Tensor, first: [i64; 3], order: [i64; 3], merged: [i64; 2], rest: Vec<i64>| {
            let order: Vec<_> = order.into_iter().chain(3..3 + rest.len() as i64).collect();
            tensor
                .reshape(&[&first[..], &rest].concat())?
                .permute(&order)?
                .reshape(&[&merged[..], &rest].concat())
        };
    // Pads as asked. Where that is negative, it crops first.
    let convolve =
        |mut x: Tensor, w: &Tensor, pads: Vec<[i64; 2]>, strides: Vec<i64>, dilations: Vec<i64>| {
            let crops = pads.iter().flatten().any(|&pad| pad < 0);
            for (axis, [before, after]) in pads.iter().enumerate().filter(|_| crops) {
                x = padded(&x, 2 + axis, *before, *after)?;
            }
            let pads = (0..2)
                .flat_map(|side| pads.iter().map(move |pair| if crops { 0 } else { pair[side] }));
            let attributes = [
                ("pads", pads.collect::<Vec<_>>().into()),
                ("strides", strides.into()),
                ("dilations", dilations.into()),
                ("group", group.into()),
            ];
            x.apply("Conv", &[w], &attributes)
        };
    match index {
        // The output's gradient, spaced by the stride, under the weights turned round.
        0 => {
            let (mut g, mut pads) = (s.g().clone(), Vec::new());
            for (at, axis) in axes.iter().enumerate() {
                let length = (axis.output - 1) * axis.stride + 1;
                g = spread(&g, 2 + at, length, 0, axis.stride)?;
                pads.push([
                    (axis.kernel - 1) * axis.dilation - axis.before,
                    axis.size + axis.before - length,
                ]);
            }
            let (split, merged) =
                ([group, maps / group, channels], [group * channels, maps / group]);
            let turned = regroup(s.x(1), split, [0, 2, 1], merged, each(|axis| axis.kernel))?;
            convolve(g, &flipped(&turned, &spatial)?, pads, each(|_| 1), each(|axis| axis.dilation))
        }
        // The input under the output's gradient, with the batch as the channels.
        1 => {
            let x = regroup(
                s.x(0),
                [-1, group, channels],
                [2, 1, 0],
                [channels, -1],
                each(|axis| axis.size),
            )?;
            let pads = axes.iter().map(|axis| {
                let reach = (axis.kernel - 1) * axis.dilation + (axis.output - 1) * axis.stride + 1;
                [axis.before, reach - axis.size - axis.before]
            });
            let (strides, dilations) = (each(|axis| axis.dilation), each(|axis| axis.stride));
            convolve(x, &s.g().transpose(0, 1)?, pads.collect(), strides, dilations)?
                .transpose(0, 1)
        }
        _ => s.g().sum(&[&[0], &spatial[..]].concat(), false),
    }
}
