//! Ops that read an image at coordinates that are data: GridSample, RoiAlign and DeformConv, and
//! AffineGrid, which makes such coordinates.

use super::convolution::{output_shape, per_channel};
use super::windows::{Sliding, completed, filtering};
use super::*;

const TRANSFORM: &str = "coordinate_transformation_mode";

pub(super) fn ops() -> Vec<Definition> {
    let deformed =
        [data("X"), data("W"), data("offset"), data("B").optional(), data("mask").optional()];
    vec![
        (Definition::composite("GridSample", [data("X"), fixed("grid")], grid_sample))
            .attribute("align_corners", 0)
            .attribute("mode", "linear")
            .attribute("padding_mode", "zeros")
            .upgrade(20, |b, op, inputs| {
                let mut op = op.clone();
                let mode = op.choice("mode", &["linear", "nearest", "bilinear", "bicubic"])?;
                op.set("mode", mode.trim_start_matches("bi"));
                b.apply(op, inputs).map(Some)
            }),
        Definition::composite("AffineGrid", [data("theta"), host("size")], affine_grid)
            .attribute("align_corners", 0),
        (Definition::composite(
            "RoiAlign",
            [data("X"), data("rois"), fixed("batch_indices")],
            roi_align,
        ))
        .attribute(TRANSFORM, "half_pixel")
        .attribute("mode", "avg")
        .attribute("output_height", 1)
        .attribute("output_width", 1)
        .attribute("sampling_ratio", 0)
        .attribute("spatial_scale", 1.0)
        .upgrade(16, |b, op, inputs| {
            let mut op = op.clone();
            op.set(TRANSFORM, "output_half_pixel");
            b.apply(op, inputs).map(Some)
        }),
        filtering(Definition::composite("DeformConv", deformed, deform_conv))
            .attribute("group", 1)
            .attribute("offset_group", 1),
    ]
}

/// A whole position along one axis, in the coordinates' dtype, and its weight.
type Tap = [Value; 2];

/// The taps around coordinates, which count pixels.
fn taps(b: &mut Builder<'_>, at: Value, mode: &str) -> Result<Vec<Tap>> {
    if mode == "nearest" {
        return Ok(vec![[formula!(b, Round(at))?, b.number(at, 1.0)?]]);
    }
    let below = formula!(b, Floor(at))?;
    let (past, short) = (formula!(b, Sub(at, below))?, formula!(b, Sub(1.0, Sub(at, below)))?);
    let [first, second] =
        if mode == "linear" { [short, past] } else { [near(b, past)?, near(b, short)?] };
    let mut taps = vec![[below, first], [formula!(b, Add(below, 1.0))?, second]];
    for (offset, inner, outer) in
        [(-1.0, past, short), (2.0, short, past)].into_iter().filter(|_| mode == "cubic")
    {
        // The cubic kernel with a = -0.75, one pixel further off than `inner`.
        taps.push([
            formula!(b, Add(below, offset))?,
            formula!(b, Mul(Mul(inner, { -0.75 }), Mul(outer, outer)))?,
        ]);
    }
    Ok(taps)
}

/// The cubic kernel with a = -0.75, within one pixel.
fn near(b: &mut Builder<'_>, d: Value) -> Result<Value> {
    formula!(b, Add(Mul(Sub(Mul(d, 1.25), 2.25), Mul(d, d)), 1.0))
}

/// The size of an axis, as a scalar of `like`'s dtype.
fn length(b: &mut Builder<'_>, x: Value, axis: usize, like: Value) -> Result<Value> {
    let size = b.extent(x, axis).and_then(|size| b.only_element("a size", size))?;
    b.call("CastLike", &[size, like])
}

/// Gives no weight to the taps that lie outside an axis of this length.
fn zero_outside(b: &mut Builder<'_>, taps: &mut [Tap], length: Value) -> Result<()> {
    for [at, weight] in taps {
        let (at, own) = (*at, *weight);
        *weight = formula!(b, Where(And(Greater(at, { -0.5 }), Less(at, length)), own, 0.0))?;
    }
    Ok(())
}

/// Reads `x`, `[N, C, spatial..]`, in the images `batch` at each combination of the axes' taps, which
/// are moved into the image. `combine` joins the weighted terms into `[coordinates.., C]`.
fn sample(
    b: &mut Builder<'_>,
    x: Value,
    batch: Value,
    axes: &[Vec<Tap>],
    combine: &str,
) -> Result<Value> {
    let rank = b.rank_of(x)?;
    let pixels = b.permuted(x, [0].into_iter().chain(2..rank).chain([1]))?;
    let rows = b.merge(pixels, &[rank - 1, 1])?;
    let mut terms = vec![(batch, None)];
    for (axis, taps) in axes.iter().enumerate() {
        let (size, mut longer) = (length(b, x, 2 + axis, batch)?, Vec::new());
        for &[at, weight] in taps {
            // It is bounded before the cast, and again after it because of NaN.
            let at = formula!(b, Min(Max(at, 0.0), 4e18)).and_then(|at| b.cast(at, DType::I64))?;
            let at = formula!(b, Min(Max(at, 0.0), Sub(size, 1.0)))?;
            for &(row, so_far) in &terms {
                let weight =
                    Option::map_or(so_far, Ok(weight), |so_far| b.call("Mul", &[so_far, weight]))?;
                longer.push((formula!(b, Add(Mul(row, size), at))?, Some(weight)));
            }
        }
        terms = longer;
    }
    let term = |(row, weight): (Value, Option<Value>)| {
        let values = b.along("Gather", &[rows, row], 0)?;
        let Some(weight) = weight else { return Ok(values) };
        let weight = b.with_axes(weight, b.rank_of(weight)?, 1)?;
        let values = b.call("CastLike", &[values, weight])?;
        b.call("Mul", &[values, weight])
    };
    let terms = terms.into_iter().map(term).collect::<Result<Vec<_>>>()?;
    b.call(combine, &terms)
}

/// `[N, coordinates.., C]` as `[N, C, coordinates..]` of a dtype.
fn channels_first(b: &mut Builder<'_>, y: Value, dtype: DType) -> Result<Value> {
    let rank = b.rank_of(y)?;
    b.permuted(y, [0, rank - 1].into_iter().chain(1..rank - 1)).and_then(|y| b.cast(y, dtype))
}

/// Entry `index` of an axis, which is dropped.
fn entry(b: &mut Builder<'_>, x: Value, axis: usize, index: usize) -> Result<Value> {
    let index = b.constant(Array::scalar(index as i64));
    b.along("Gather", &[x, index], axis)
}

fn grid_sample(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, _], dtype) = (required(inputs), b.takes(op, inputs, Takes::Numbers)?);
    let mode = op.choice("mode", &["linear", "nearest", "cubic"])?;
    let padding = op.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let (rank, aligned) = (b.rank_of(x)?, op.int("align_corners") != 0);
    let grid = b.step(op, "grid", inputs).of(required::<2>(inputs)[1]).reshape(|site| {
        let (grid, x) = (site.input(0), site.input(2).shape);
        if !(3..=6).contains(&x.len()) || !grid.dtype.is_float() {
            return Err(Error::invalid(
                "X must be [N, C] and then 1 to 4 spatial axes, and the grid floating-point",
            ));
        }
        let wanted = [&x[..1], &vec![UNKNOWN; x.len() - 2], &[x.len() as i64 - 2]].concat();
        site.expect_shape(1, &wanted).and_then(|()| site.unchanged())
    })?;
    let grid = if dtype.size() == 8 { b.cast(grid, DType::F64)? } else { b.single(grid)? };
    let mut axes = Vec::new();
    for axis in 2..rank {
        // The grid names the last axis first.
        let (unit, n) = (entry(b, grid, rank - 1, rank - 1 - axis)?, length(b, x, axis, grid)?);
        let at = match aligned {
            true => formula!(b, Mul(Mul(Add(unit, 1.0), 0.5), Sub(n, 1.0)))?,
            false => formula!(b, Mul(Sub(Mul(Add(unit, 1.0), n), 1.0), 0.5))?,
        };
        let mut taps = taps(b, at, mode)?;
        if padding == "zeros" {
            zero_outside(b, &mut taps, n)?;
        }
        for [at, _] in taps.iter_mut().filter(|_| padding == "reflection") {
            // The mirrors are at the end pixels' centres if the corners are aligned, and else at their edges.
            let (period, edge, own) = (
                formula!(b, Max(Mul(Sub(n, { f64::from(aligned) }), 2.0), 1.0))?,
                f64::from(!aligned),
                *at,
            );
            let phase = formula!(b, Sub(own, Mul(Floor(Div(own, period)), period)))?;
            *at = formula!(b, Min(phase, Sub(Sub(period, edge), phase)))?;
        }
        axes.push(taps);
    }
    let batch = b.extent(x, 0).and_then(|count| b.counting(count, rank - 2))?;
    let y = sample(b, x, batch, &axes, "Sum")?;
    gives(channels_first(b, y, dtype))
}

fn affine_grid(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    /// `[spatial.., axes + 1]`: each pixel's coordinates, the last axis first, and then 1.
    fn sizes(site: &Site<'_>) -> Result<Dims> {
        let (size, axes) = (site.list(1)?, shape::product(site.input(1).shape) - 2);
        let size = if let List::Known(size) = size { Some(size) } else { None };
        if !(2..=3).contains(&axes) || size.iter().flatten().any(|&size| size < 0) {
            return Err(Error::invalid("size must be [N, C, H, W] or [N, C, D, H, W]"));
        }
        let size = size.unwrap_or_else(|| Dims::from_elem(UNKNOWN, axes as usize + 2));
        site.expect_shape(0, &[size[0], axes, axes + 1])?;
        Ok(size[2..].iter().copied().chain([axes + 1]).collect())
    }
    if let later @ Some(_) = b.await_lengths(op, inputs, &[1]) {
        return Ok(later);
    }
    let ([theta], dtype) = (required(inputs), b.takes(op, inputs, Takes::Floats)?);
    let pixels = b.step(op, "pixels", inputs).table(
        |site| Type::one(DType::F64, sizes(site)?),
        |site| {
            let (sizes, aligned) = (sizes(site)?, site.op.int("align_corners") != 0);
            let axes = sizes.len() - 1;
            tabulate(&sizes, |at| {
                let Some(axis) = axes.checked_sub(1 + (at % sizes[axes]) as usize) else {
                    return 1.0;
                };
                let (index, n) = (
                    (at / shape::product(&sizes[axis + 1..]) % sizes[axis]) as f64,
                    sizes[axis] as f64,
                );
                match aligned {
                    _ if n == 1.0 => 0.0,
                    true => 2.0 * index / (n - 1.0) - 1.0,
                    false => (2.0 * index + 1.0) / n - 1.0,
                }
            })
        },
    )?;
    let (pixels, columns) = (b.cast(pixels, dtype)?, b.permuted(theta, [0, 2, 1])?);
    let columns = b.with_axes(columns, 1, b.rank_of(pixels)? - 2)?;
    gives(b.call("MatMul", &[pixels, columns]))
}

/// Samples lie on `[roi, row, sample, column, sample]`. Where boxes choose their own number of
/// samples, all get the largest, and those to spare repeat the last one with no weight.
fn roi_align(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, rois, batch], dtype) = (required(inputs), b.takes(op, inputs, Takes::Floats)?);
    let (is_mean, ratio) = (op.choice("mode", &["avg", "max"])? == "avg", op.int("sampling_ratio"));
    let shifted = op.choice(TRANSFORM, &["half_pixel", "output_half_pixel"])? == "half_pixel";
    let bins = ["output_height", "output_width"].map(|name| op.int(name));
    let x = b.step(op, "check", &[Some(x), Some(rois), Some(batch)]).reshape(|site| {
        site.expect_shape(0, &[UNKNOWN; 4])?;
        site.expect_shape(1, &[UNKNOWN, 4])?;
        site.expect_shape(2, &site.input(1).shape[..1]).and_then(|()| site.unchanged())
    })?;
    if ratio < 0 || bins.iter().any(|&count| count < 1) {
        return Err(Error::invalid(
            "output_height and output_width must be positive, and sampling_ratio not negative",
        ));
    }
    let rois =
        b.single(rois).and_then(|rois| formula!(b, Mul(rois, { op.float("spatial_scale") })))?;
    let mut axes = Vec::new();
    for (axis, bins) in bins.into_iter().enumerate() {
        let corner = |b: &mut Builder<'_>, column| {
            entry(b, rois, 1, column).and_then(|values| b.with_axes(values, 1, 4))
        };
        let (start, end, n) =
            (corner(b, 1 - axis)?, corner(b, 3 - axis)?, length(b, x, 2 + axis, rois)?);
        let extent = if shifted {
            formula!(b, Sub(end, start))?
        } else {
            formula!(b, Max(Sub(end, start), 1.0))?
        };
        let bin = formula!(b, Div(extent, { bins as f64 }))?;
        let count = if ratio > 0 { b.number(bin, ratio as f64)? } else { formula!(b, Ceil(bin))? };
        let most =
            formula!(b, Max(ReduceMax(count), 1.0)).and_then(|most| b.cast(most, DType::I64))?;
        let (most, bins) = (b.only_element("a count", most)?, b.constant(Array::scalar(bins)));
        let (number, samples) = (b.counting(bins, 3 - 2 * axis)?, b.counting(most, 2 - 2 * axis)?);
        let (number, samples) =
            (b.call("CastLike", &[number, bin])?, b.call("CastLike", &[samples, bin])?);
        let divisor = formula!(b, Max(count, 1.0))?;
        let within =
            formula!(b, Div(Mul(Add(Min(samples, Sub(divisor, 1.0)), 0.5), bin), divisor))?;
        let at = formula!(
            b,
            Add(Add(Sub(start, { if shifted { 0.5 } else { 0.0 } }), Mul(number, bin)), within)
        )?;
        // A sample within a pixel of the image is moved into it, and one further off is zero.
        let near = formula!(b, And(GreaterOrEqual(at, { -1.0 }), LessOrEqual(at, n)))?;
        let share = match is_mean {
            true => formula!(b, Where(And(near, Less(samples, count)), Reciprocal(divisor), 0.0))?,
            false => formula!(b, CastLike(And(near, Greater(count, 0.0)), at))?,
        };
        let mut taps =
            formula!(b, Min(Max(at, 0.0), Sub(n, 1.0))).and_then(|at| taps(b, at, "linear"))?;
        taps.iter_mut().try_for_each(|[_, weight]| {
            b.call("Mul", &[*weight, share]).map(|scaled| *weight = scaled)
        })?;
        axes.push(taps);
    }
    let batch = b.indices("batch_indices", batch).and_then(|batch| b.with_axes(batch, 1, 4))?;
    let (terms, samples) =
        (sample(b, x, batch, &axes, if is_mean { "Sum" } else { "Max" })?, b.ints([2, 4]));
    let y = b.call_with(
        if is_mean { "ReduceSum" } else { "ReduceMax" },
        &[terms, samples],
        &[("keepdims", 0.into())],
    )?;
    gives(channels_first(b, y, dtype))
}

/// The result's shape, and where the windows would lie with no offsets.
fn deformed(site: &Site<'_>) -> Result<(Dims, Sliding)> {
    let (x, w, parts) = (site.input(0).shape, site.input(1).shape, site.op.int("offset_group"));
    let op = completed(site.op, x)?;
    let y = output_shape(&op, x, w)?;
    let sliding = Sliding::of(&op, x, Some(w))?;
    if parts < 1 || x[1] != UNKNOWN && x[1] % parts != 0 || x.len() > 6 {
        return Err(Error::invalid(format!(
            "offset_group is {parts}, but must divide the channels of X, which has at most 4 spatial axes"
        )));
    }
    for (index, each) in [(2, x.len() as i64 - 2), (4, 1)] {
        let channels = shape::product(&[parts, shape::product(&sliding.window), each]);
        site.expect_shape(index, &[&[y[0], channels], &y[2..]].concat())?;
    }
    site.expect_shape(3, &y[1..2])?;
    Ok((y, sliding))
}

/// `[taps, axes, count..]` coordinates.
fn undeformed(site: &Site<'_>) -> Result<(Dims, Sliding)> {
    let (y, sliding) = deformed(site)?;
    Ok((
        [shape::product(&sliding.window), y.len() as i64 - 2]
            .into_iter()
            .chain(y[2..].iter().copied())
            .collect(),
        sliding,
    ))
}

fn deform_conv(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, w, offset], dtype) = (required(inputs), b.takes(op, inputs, Takes::Floats)?);
    let regular = b.step(op, "regular", inputs).table(
        |site| Type::one(DType::I64, undeformed(site)?.0),
        |site| {
            let ((sizes, Sliding { window, pads, .. }), op) =
                (undeformed(site)?, completed(site.op, site.input(0).shape)?);
            let [strides, dilations] =
                ["strides", "dilations"].map(|name| op.ints(name).unwrap_or_default());
            let digit = |at: i64, sizes: &[i64], axis: usize| {
                at / shape::product(&sizes[axis + 1..]) % sizes[axis]
            };
            tabulate(&sizes, |at| {
                let axis = digit(at, &sizes, 1) as usize;
                digit(at, &sizes, 2 + axis) * strides[axis]
                    + digit(digit(at, &sizes, 0), &window, axis) * dilations[axis]
                    - pads[axis]
            })
        },
    )?;
    let (rank, parts) = (b.rank_of(x)?, op.int("offset_group"));
    // Stands for the sizes `[offset_group, group]`.
    let counts = [b.constant(Array::scalar(false)), b.ints([parts, op.int("group")])];
    let counts = b.call("Expand", &counts)?;
    let each = |b: &mut Builder<'_>, value, axis, count| {
        let (size, count) = (b.extent(value, axis)?, b.ints([count]));
        let nothing = b.constant(Array::scalar(false));
        formula!(b, Expand(nothing, Div(size, count))).map(|sized| (sized, 0))
    };
    let tail = |value, from: usize, to: usize| (from..to).map(move |axis| vec![(value, axis)]);
    let images = vec![(x, 0), (counts, 0)];
    let groups: Vec<_> =
        [images.clone(), vec![each(b, x, 1, parts)?]].into_iter().chain(tail(x, 2, rank)).collect();
    let parted = b.regroup(x, &groups)?;
    let offset = b.regroup(
        offset,
        &[images.clone()].into_iter().chain(tail(regular, 0, rank)).collect::<Vec<_>>(),
    )?;
    let offset = b.single(offset)?;
    let places = formula!(b, Add(offset, CastLike(regular, offset)))?;
    let mut axes = Vec::new();
    for axis in 0..rank - 2 {
        let (mut taps, n) = (
            entry(b, places, 2, axis).and_then(|at| taps(b, at, "linear"))?,
            length(b, x, 2 + axis, places)?,
        );
        zero_outside(b, &mut taps, n)?;
        axes.push(taps);
    }
    let batch = b.extent(parted, 0).and_then(|count| b.counting(count, rank - 1))?;
    let read = sample(b, parted, batch, &axes, "Sum")?;
    let mut read = channels_first(b, read, dtype)?;
    if let Some(mask) = optional(inputs, 4) {
        let groups: Vec<_> = [images, vec![], vec![(regular, 0)]]
            .into_iter()
            .chain(tail(regular, 2, rank))
            .collect();
        read = b.regroup(mask, &groups).and_then(|mask| b.call("Mul", &[read, mask]))?;
    }
    let (depth, places): (Vec<_>, _) = (
        (1..rank).map(|axis| (w, axis)).collect(),
        (2..rank).map(|axis| (regular, axis)).collect(),
    );
    let columns = b.regroup(read, &[vec![(x, 0)], vec![(counts, 1)], depth.clone(), places])?;
    let maps = each(b, w, 0, op.int("group"))?;
    let filters = b.regroup(w, &[vec![(counts, 1)], vec![maps], depth])?;
    let y = formula!(b, MatMul(filters, columns))?;
    let y = b.regroup(
        y,
        &[vec![(x, 0)], vec![(w, 0)]].into_iter().chain(tail(regular, 2, rank)).collect::<Vec<_>>(),
    )?;
    let Some(bias) = optional(inputs, 3) else { return gives(Ok(y)) };
    gives(per_channel(b, bias, rank).and_then(|bias| b.call("Add", &[y, bias])))
}
