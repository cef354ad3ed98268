//! Reductions of the axes on both sides of those that stay, as in a statistic for each channel.
//!
//! The reductions' own forms take neighbouring axes, which here would mean a transposed copy.

use super::reduction::reduced;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let text = "X [N, C, size] → Y [C], the sum over the first axis and the last, or their mean if `mean` is 1. N or the \
                size may be 0.";
    let infer = |site: &Site<'_>| {
        site.expect_shape(0, &[UNKNOWN; 3])?;
        Type::one(site.dtype(Takes::Floats)?, &site.input(0).shape[1..2])
    };
    let action = Action::Kernel(Arrange::AsIs, text);
    let sum = Definition::new("plugbay.ChannelSum", 1, [data("X")], infer, action);
    vec![sum.attribute("mean", 0).shown().decompose(|b, op, inputs| {
        let name = if op.int("mean") != 0 { "ReduceMean" } else { "ReduceSum" };
        let inputs = [b.permuted(required::<1>(inputs)[0], [1, 0, 2])?, b.ints([1, 2])];
        gives(b.call_with(name, &inputs, &[("keepdims", 0.into())]))
    })]
}

/// Lowers such a use of ReduceSum, ReduceMean, ReduceMax or ReduceMin.
pub(super) fn per_channel(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let Ok(axes) = b.inspect(op, inputs, reduced)? else { return Ok(None) };
    let [x] = required(inputs);
    let rank = b.rank_of(x)?;
    let start = axes.iter().zip(0..).take_while(|&(&axis, at)| axis == at).count();
    let kept = start..start + rank - axes.len();
    let is_around =
        start > 0 && kept.end < rank && axes[start..].iter().copied().eq(kept.end..rank);
    let adds = op.is("ReduceSum") || op.is("ReduceMean");
    if !is_around || adds && b.dtype(x)? != DType::F32 {
        return Ok(None);
    }
    let planes = b.merge(x, &[start, kept.len(), rank - kept.end])?;
    let y = if adds {
        // A sum of sums would round twice, and could overflow between.
        let mean = i64::from(op.is("ReduceMean"));
        b.call_with("plugbay.ChannelSum", &[planes], &[("mean", mean.into())])?
    } else {
        let (last, first) = (b.ints([2]), b.ints([0]));
        let extremes = b.call(&op.definition.name, &[planes, last])?;
        b.call(&op.definition.name, &[extremes, first])?
    };
    let group = |axis| match kept.contains(&axis) {
        true => Some(vec![(x, axis)]),
        false => (op.int("keepdims") != 0).then(Vec::new),
    };
    gives(b.regroup(y, &(0..rank).filter_map(group).collect::<Vec<_>>()))
}
