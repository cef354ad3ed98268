//! ConvTranspose as plain convolutions. The outputs that lie a stride apart, a *phase*, all meet the
//! same taps, so each phase is a convolution of the input. With a Conv kernel, this builds nothing
//! much larger than the result.

use std::ops::Range;

use super::*;

/// One spatial axis, whose taps are next to each other.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub kernel: i64,
    pub stride: i64,
    /// What is cut from either end of all that the taps reach. A negative number adds to it.
    pub cut: [i64; 2],
}

impl Spread {
    /// The runs of phases that have equally many taps, with that number.
    fn runs(self) -> impl Iterator<Item = (Range<i64>, i64)> {
        let (taps, longer) = (self.kernel / self.stride, self.kernel % self.stride);
        [(0..longer, taps + 1), (longer..self.stride, taps)]
            .into_iter()
            .filter(|run| !run.0.is_empty())
    }

    /// How many more outputs each phase has than the input has elements.
    fn surplus(self) -> i64 {
        ((self.kernel - self.cut[1] - 1) / self.stride).max(0)
    }
}

/// The shape of W is known, and along no axis is the stride longer than the kernel.
pub(super) fn convolve(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    axes: &[Spread],
) -> Result<Value> {
    let rank = axes.len();
    let phases = remaining_phases(b, op, inputs, axes, &[])?;
    let order = [0, 1].into_iter().chain((2..2 + rank).flat_map(|axis| [axis + rank, axis]));
    let interleaved = b.permuted(phases, order)?;
    let whole = b.merge(interleaved, &[&[1, 1][..], &vec![2; rank]].concat())?;
    let end = |axis: &Spread| match (axis.surplus() + 1) * axis.stride - axis.kernel + axis.cut[1] {
        0 => i64::MAX,
        excess => -excess,
    };
    let starts = b.ints(axes.iter().map(|axis| axis.cut[0]).collect::<Vec<_>>());
    let ends = b.ints(axes.iter().map(end).collect::<Vec<_>>());
    let spatial = b.ints((2..2 + rank as i64).collect::<Vec<_>>());
    b.call("Slice", &[whole, starts, ends, spatial])
}

/// [N, M, phases.., outputs..], for the runs that are `chosen` on the first axes and all on the rest.
/// Filling out the shorter phases with taps of zero would spread a NaN beyond its own outputs.
fn remaining_phases(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    axes: &[Spread],
    chosen: &[(Range<i64>, i64)],
) -> Result<Value> {
    let Some(axis) = axes.get(chosen.len()) else { return one_run(b, op, inputs, axes, chosen) };
    let part = |run| remaining_phases(b, op, inputs, axes, &[chosen, &[run]].concat());
    match axis.runs().map(part).collect::<Result<Vec<_>>>()?[..] {
        [only] => Ok(only),
        ref parts => b.along("Concat", parts, 2 + chosen.len()),
    }
}

/// One convolution, with a filter for each output channel and each phase of these runs.
fn one_run(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    axes: &[Spread],
    runs: &[(Range<i64>, i64)],
) -> Result<Value> {
    let ([x, mut w], group, rank) = (required(inputs), op.int("group"), axes.len());
    let [channels, filters] = [b.ty(w)?.shape[0] / group, b.ty(w)?.shape[1]];
    let reshape = |b: &mut Builder<'_>, value, sizes: &[&[i64]]| {
        let sizes = b.ints(sizes.concat());
        b.call("Reshape", &[value, sizes])
    };
    // Each spatial axis becomes [phase, tap], with the taps reversed.
    let (mut counts, mut window, mut split) = (Vec::new(), Vec::new(), Vec::new());
    for (at, (axis, (phases, taps))) in axes.iter().zip(runs).enumerate() {
        let sizes = [phases.end - phases.start, *taps];
        let tap =
            |index: i64| phases.start + index / taps + (taps - 1 - index % taps) * axis.stride;
        let indices = b.constant(tabulate(&sizes, tap)?.expect("the sizes are known"));
        w = b.along("Gather", &[w, indices], 2 + 2 * at)?;
        counts.push(sizes[0]);
        window.push(*taps);
        split.extend(sizes);
    }
    let w = reshape(b, w, &[&[group, channels, filters], &split])?;
    let phase_axes = (0..rank).map(|axis| 3 + 2 * axis);
    let order = [0, 2].into_iter().chain(phase_axes.clone()).chain([1]);
    let w = b.permuted(w, order.chain(phase_axes.map(|axis| axis + 1)))?;
    let mut operands = vec![x, reshape(b, w, &[&[-1, channels], &window])?];
    if let Some(bias) = optional(inputs, 2) {
        let repeated = [b.with_axes(bias, 1, 1)?, b.ints([1, shape::product(&counts)])];
        let repeated = b.call("Expand", &repeated)?;
        operands.push(reshape(b, repeated, &[&[-1]])?);
    }
    let pads = window.iter().map(|taps| taps - 1).chain(axes.iter().map(|axis| axis.surplus()));
    let attributes = [("pads", pads.collect::<Vec<_>>().into()), ("group", group.into())];
    let y = b.call_with("Conv", &operands, &attributes)?;
    let sizes = [group * filters].into_iter().chain(counts).map(|size| size as usize);
    b.private_op(op, "phases", &[Some(y)]).given(sizes).reshape(|site| {
        let y = site.input(0).shape;
        site.reshaped(&[&y[..1], site.numbers(), &y[2..]].concat())
    })
}
