//! Reading an image between its pixels by Gather, which is how GridSample, RoiAlign and DeformConv
//! are decomposed.

use super::*;

/// One of the pixels along an axis that a coordinate reads.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    /// A whole number, in the coordinates' dtype. One that is outside the image is moved into it.
    pub at: Value,
    pub weight: Value,
    /// Where this is false, the tap reads zero.
    pub inside: Option<Value>,
}

/// The taps around coordinates, which count pixels.
pub(super) fn taps(b: &mut Builder<'_>, at: Value, mode: &str) -> Result<Vec<Tap>> {
    let tap = |at, weight| Tap { at, weight, inside: None };
    if mode == "nearest" {
        return Ok(vec![tap(formula!(b, Round(at))?, b.number(at, 1.0)?)]);
    }
    let below = formula!(b, Floor(at))?;
    let past = formula!(b, Sub(at, below))?;
    let short = formula!(b, Sub(1.0, past))?;
    let [first, second] =
        if mode == "linear" { [short, past] } else { [near(b, past)?, near(b, short)?] };
    let mut taps = vec![tap(below, first), tap(formula!(b, Add(below, 1.0))?, second)];
    for (offset, inner, outer) in
        [(-1.0, past, short), (2.0, short, past)].into_iter().filter(|_| mode == "cubic")
    {
        // The cubic kernel with a = -0.75, one pixel further off than `inner`.
        taps.push(tap(
            formula!(b, Add(below, offset))?,
            formula!(b, Mul(Mul(inner, { -0.75 }), Mul(outer, outer)))?,
        ));
    }
    Ok(taps)
}

/// The cubic kernel with a = -0.75, within one pixel.
fn near(b: &mut Builder<'_>, d: Value) -> Result<Value> {
    formula!(b, Add(Mul(Sub(Mul(d, 1.25), 2.25), Mul(d, d)), 1.0))
}

/// The size of an axis, as a scalar of `like`'s dtype.
pub(super) fn length(b: &mut Builder<'_>, x: Value, axis: usize, like: Value) -> Result<Value> {
    let size = b.extent(x, axis).and_then(|size| b.only_element("a size", size))?;
    b.call("CastLike", &[size, like])
}

/// Has the taps that lie outside an axis of this length read zero. A weight of zero would not do
/// that, since the pixel in their place may be NaN.
pub(super) fn zero_outside(b: &mut Builder<'_>, taps: &mut [Tap], length: Value) -> Result<()> {
    for tap in taps {
        let Tap { at, weight, .. } = *tap;
        let inside = formula!(b, And(Greater(at, { -0.5 }), Less(at, length)))?;
        // An infinite coordinate has NaN for its weights.
        (tap.weight, tap.inside) = (formula!(b, Where(inside, weight, 0.0))?, Some(inside));
    }
    Ok(())
}

/// Reads `x`, `[N, C, spatial..]`, in the images `batch` at each combination of the axes' taps.
/// `combine` joins the weighted terms, two at a time, into `[coordinates.., C]`.
pub(super) fn sample(
    b: &mut Builder<'_>,
    x: Value,
    batch: Value,
    mut axes: Vec<Vec<Tap>>,
    combine: &str,
) -> Result<Value> {
    let rank = b.rank_of(x)?;
    let pixels = b.permuted(x, [0].into_iter().chain(2..rank).chain([1]))?;
    let mut rows = b.merge(pixels, &[rank - 1, 1])?;
    if axes.iter().flatten().any(|tap| tap.inside.is_some()) {
        // Row -1 is the zeros.
        rows = formula!(b, Pad(rows, { b.ints([0, 0, 1, 0]) }))?;
    }
    let mut sizes = Vec::new();
    for (axis, taps) in axes.iter_mut().enumerate() {
        let size = length(b, x, 2 + axis, batch)?;
        for tap in taps {
            // It is bounded before the cast, and again after it because of NaN.
            let at = formula!(b, Min(Max({ tap.at }, 0.0), 4e18))?;
            tap.at = formula!(b, Min(Max({ b.cast(at, DType::I64)? }, 0.0), Sub(size, 1.0)))?;
        }
        sizes.push(size);
    }
    let mut terms = Terms { rows, axes: &axes, sizes: &sizes, combine, total: None };
    for &tap in &axes[0] {
        let at = formula!(b, Add(Mul(batch, { sizes[0] }), { tap.at }))?;
        terms.add(b, 1, Tap { at, ..tap })?;
    }
    Ok(terms.total.expect("each axis has a tap"))
}

/// Joins each term as soon as it is made, so that only one is in memory beside the total.
struct Terms<'a> {
    rows: Value,
    axes: &'a [Vec<Tap>],
    sizes: &'a [Value],
    combine: &'a str,
    total: Option<Value>,
}

impl Terms<'_> {
    /// `outer` is one combination of the taps before `axis`.
    fn add(&mut self, b: &mut Builder<'_>, axis: usize, outer: Tap) -> Result<()> {
        let Tap { at, weight, inside } = outer;
        let Some(taps) = self.axes.get(axis) else {
            let row = inside.map_or(Ok(at), |inside| formula!(b, Where(inside, at, { -1.0 })))?;
            let weight = b.with_axes(weight, b.rank_of(weight)?, 1)?;
            let term = formula!(b, Mul(Gather({ self.rows }, row), weight))?;
            self.total = Some(self.total.map_or(Ok(term), |y| b.call(self.combine, &[y, term]))?);
            return Ok(());
        };
        let start = formula!(b, Mul(at, { self.sizes[axis] }))?;
        for tap in taps {
            let both = Tap {
                at: formula!(b, Add(start, { tap.at }))?,
                weight: formula!(b, Mul(weight, { tap.weight }))?,
                inside: inside.zip(tap.inside).map(|(p, q)| b.call("And", &[p, q])).transpose()?,
            };
            self.add(b, axis + 1, both)?;
        }
        Ok(())
    }
}

/// `[N, coordinates.., C]` as `[N, C, coordinates..]` of a dtype.
pub(super) fn channels_first(b: &mut Builder<'_>, y: Value, dtype: DType) -> Result<Value> {
    let rank = b.rank_of(y)?;
    b.permuted(y, [0, rank - 1].into_iter().chain(1..rank - 1)).and_then(|y| b.cast(y, dtype))
}

/// Entry `index` of an axis, which is dropped.
pub(super) fn entry(b: &mut Builder<'_>, x: Value, axis: usize, index: usize) -> Result<Value> {
    let index = b.constant(Array::scalar(index as i64));
    b.along("Gather", &[x, index], axis)
}

/// Refuses to make a result of this shape from images that have no pixels.
pub(super) fn expect_pixels(x: &[i64], y: &[i64]) -> Result<()> {
    if x[2..].contains(&0) && y.iter().all(|&size| size > 0) {
        return Err(Error::invalid(format!("X is {}, so it has no pixels to read", Shown(x))));
    }
    Ok(())
}
