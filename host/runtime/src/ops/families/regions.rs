//! RoiAlign, which pools each of a list of boxes from an image.

use super::sampling::{channels_first, entry, expect_pixels, length, sample, taps, zero_outside};
use super::scattering::scatter;
use super::*;

const TRANSFORM: &str = "coordinate_transformation_mode";
const TRANSFORMS: &[&str] = &["half_pixel", "output_half_pixel"];
const MODES: &[&str] = &["avg", "max"];
const BINS: [&str; 2] = ["output_height", "output_width"];

pub(super) fn ops() -> Vec<Definition> {
    let text = "X [N, C, H, W], with H and W not 0; rois [R, 4]; batch_indices [R], fixed as int64 and as Gather's → \
                Y [R, C, output_height, output_width]. A sample that is more than a pixel outside X is 0, whatever X \
                holds, and so is a bin with no samples. `max` takes the greatest of the samples' weighted corners. A \
                box that is not finite may give any result.";
    let inputs = [data("X"), data("rois").meaning(Meaning::Coordinates), fixed("batch_indices")];
    let infer = |site: &Site<'_>| Type::one(site.dtype(Takes::Floats)?, pooled(site)?);
    vec![
        Definition::new("RoiAlign", 16, inputs, infer, Action::Kernel(Arrange::AsIs, text))
            .attribute(TRANSFORM, "half_pixel")
            .shown()
            .attribute("mode", "avg")
            .shown()
            .attribute(BINS[0], 1)
            .shown()
            .attribute(BINS[1], 1)
            .shown()
            .attribute("sampling_ratio", 0)
            .shown()
            .attribute("spatial_scale", 1.0)
            .shown()
            .upgrade(16, |b, op, inputs| {
                let mut op = op.clone();
                op.set(TRANSFORM, "output_half_pixel");
                b.apply(op, inputs).map(Some)
            })
            .lower(|b, op, inputs| {
                let [x, rois, given] = required(inputs);
                let batch = b.indices("batch_indices", given)?;
                (batch != given)
                    .then(|| b.apply(op.clone(), &[x, rois, batch].map(Some)))
                    .transpose()
            })
            .decompose(by_gathering),
    ]
}

/// The result's shape.
fn pooled(site: &Site<'_>) -> Result<Dims> {
    let (op, [x, rois, batch]) = (site.op, [0, 1, 2].map(|index| site.input(index).shape));
    op.choice("mode", MODES).and(op.choice(TRANSFORM, TRANSFORMS))?;
    site.expect_shape(0, &[UNKNOWN; 4]).and(site.expect_shape(1, &[UNKNOWN, 4]))?;
    site.expect_shape(2, &rois[..1])?;
    let [height, width] = BINS.map(|name| op.int(name));
    if !(0..1 << 31).contains(&op.int("sampling_ratio")) || height < 1 || width < 1 {
        return Err(Error::invalid(
            "output_height and output_width must be positive, and sampling_ratio from 0 to 2^31 - 1",
        ));
    }
    let y = Dims::from_slice(&[rois[0].max(batch[0]), x[1], height, width]);
    expect_pixels(x, &y).map(|()| y)
}

/// The boxes along one axis. Each is `[R]`.
struct Spans {
    start: Value,
    /// The length of a bin.
    bin: Value,
    /// The samples in a bin, as `int64`. A bin that should have none has one, which is not `real`.
    count: Value,
    real: Value,
}

impl Spans {
    fn new(b: &mut Builder<'_>, op: &Op, corners: Value, axis: usize) -> Result<Self> {
        let (start, end) = (entry(b, corners, 1, 1 - axis)?, entry(b, corners, 1, 3 - axis)?);
        let mut extent = formula!(b, Sub(end, start))?;
        if op.choice(TRANSFORM, TRANSFORMS)? == "output_half_pixel" {
            extent = formula!(b, Max(extent, 1.0))?;
        }
        let bin = formula!(b, Div(extent, { op.int(BINS[axis]) as f64 }))?;
        let count = match op.int("sampling_ratio") {
            0 => formula!(b, Ceil(bin))?,
            ratio => b.filled(bin, b.dtype(bin)?, ratio as f64)?,
        };
        let real = formula!(b, Greater(count, 0.0))?;
        let count = formula!(b, Where(real, Min(count, { 2_f64.powi(31) }), 1.0))?;
        Ok(Self { start, bin, count: b.cast(count, DType::I64)?, real })
    }
}

/// For runs of these lengths, none 0, laid end to end: each element's run, and its place in it.
fn runs(b: &mut Builder<'_>, lengths: Value) -> Result<[Value; 2]> {
    let axis = b.constant(Array::scalar(0_i64));
    let starts = b.call_with("CumSum", &[lengths, axis], &[("exclusive", 1.into())])?;
    let numbers = formula!(b, ReduceSum(lengths)).and_then(|total| b.counting(total, 0))?;
    let marks = [b.filled(numbers, DType::I64, 0.0)?, starts, b.filled(starts, DType::I64, 1.0)?];
    let run = formula!(b, Sub(CumSum({ scatter(b, marks, 0, "none")? }, axis), 1.0))?;
    Ok([run, formula!(b, Sub(numbers, Gather(starts, run)))?])
}

/// Samples lie on `[box, sample, row, column]`. Where boxes choose their own number of samples, each
/// is listed once for each of its own, so that a large one costs the others nothing.
fn by_gathering(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, rois, batch] = required(inputs);
    let (dtype, ratio) = (b.dtype(x)?, op.int("sampling_ratio"));
    let is_mean = op.choice("mode", MODES)? == "avg";
    let shift = if op.choice(TRANSFORM, TRANSFORMS)? == "half_pixel" { 0.5 } else { 0.0 };
    let rois = b.private_op(op, "check", inputs).of(rois).reshape(|site| {
        let inputs = [3, 1, 2].map(|index| site.optional(index));
        pooled(&Site { op: site.op, inputs: &inputs }).and_then(|_| site.unchanged())
    })?;
    let (x, rois) = (b.single(x)?, b.single(rois)?);
    let corners = formula!(b, Sub(Mul(rois, { op.float("spatial_scale") }), shift))?;
    let spans = [Spans::new(b, op, corners, 0)?, Spans::new(b, op, corners, 1)?];
    let (owner, nth) = if ratio > 0 {
        let count = b.constant(Array::scalar(ratio * ratio));
        (None, b.counting(count, 2)?)
    } else {
        // No memory holds that many, and their sum does not wrap.
        let counts = formula!(b, Min(Mul({ spans[0].count }, { spans[1].count }), 1e12))?;
        let [owner, nth] = runs(b, counts)?;
        (Some(owner), b.with_axes(nth, 1, 3)?)
    };
    let listed = |b: &mut Builder<'_>, values: Value| {
        let values = owner.map_or(Ok(values), |owner| b.call("Gather", &[values, owner]))?;
        b.with_axes(values, 1, 3)
    };
    let across = listed(b, spans[1].count)?;
    let down = formula!(b, Div(nth, across))?;
    let places = [down, formula!(b, Sub(nth, Mul(down, across)))?];
    let mut axes = Vec::new();
    for (axis, (span, place)) in spans.into_iter().zip(places).enumerate() {
        let [start, bin, count, real] =
            [span.start, span.bin, span.count, span.real].map(|values| listed(b, values));
        let (start, bin, real, n) = (start?, bin?, real?, length(b, x, 2 + axis, rois)?);
        let bins = b.constant(Array::scalar(op.int(BINS[axis])));
        let (number, count) = (b.counting(bins, 1 - axis)?, b.call("CastLike", &[count?, bin])?);
        let within = formula!(b, Div(Mul(Add(CastLike(place, bin), 0.5), bin), count))?;
        let at = formula!(b, Add(Add(start, Mul(CastLike(number, bin), bin)), within))?;
        // A sample within a pixel of the image is moved into it. Any other is moved right outside.
        let near = formula!(b, And(And(GreaterOrEqual(at, { -1.0 }), LessOrEqual(at, n)), real))?;
        let at = formula!(b, Where(near, Min(Max(at, 0.0), Sub(n, 1.0)), n))?;
        let mut taps = taps(b, at, "linear")?;
        zero_outside(b, &mut taps, n)?;
        for tap in taps.iter_mut().filter(|_| is_mean) {
            tap.weight = formula!(b, Div({ tap.weight }, count))?;
        }
        axes.push(taps);
    }
    // Looking each up among the images' numbers checks it.
    let batch =
        formula!(b, Gather({ b.positions(x, 0).and_then(|all| b.merge(all, &[4]))? }, batch))?;
    let batch = listed(b, batch)?;
    let terms = sample(b, x, batch, axes, if is_mean { "Add" } else { "Max" })?;
    let y = if let Some(owner) = owner {
        let terms = b.merge(terms, &[2, 1, 1, 1])?;
        let bins = b.ints(BINS.map(|name| op.int(name)));
        let sizes = [b.extent(rois, 0)?, bins, b.extent(x, 1)?];
        let (least, how) = if is_mean { (0.0, "add") } else { (f64::NEG_INFINITY, "max") };
        let start = [b.number(x, least)?, b.along("Concat", &sizes, 0)?];
        let start = b.call("Expand", &start)?;
        scatter(b, [start, owner, terms], 0, how)?
    } else {
        let (how, axis) = (if is_mean { "ReduceSum" } else { "ReduceMax" }, b.ints([1]));
        b.call_with(how, &[terms, axis], &[("keepdims", 0.into())])?
    };
    gives(channels_first(b, y, dtype))
}
