//! Resize and Upsample. The form covers the transforms that libraries have. As other ops, each axis in
//! turn is a weighted sum of gathered elements, from two tables.

use std::convert::identity;

use super::sampling::entry;
use super::*;

const MODES: &[&str] = &["nearest", "linear", "cubic"];
const ROUNDINGS: &[&str] = &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
const POLICIES: &[&str] = &["stretch", "not_larger", "not_smaller"];
const TRANSFORM: &str = "coordinate_transformation_mode";
const CROP: &str = "tf_crop_and_resize";
const TRANSFORMS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    CROP,
];
/// Those that the form has.
const USUAL_TRANSFORMS: &[&str] =
    &["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"];
/// The most taps that are read one at a time, which needs no tensor that holds them all.
const UNROLLED: i64 = 64;
const ROI: usize = 1;
const SCALES: usize = 2;
const SIZES: usize = 3;

pub(super) fn ops() -> Vec<Definition> {
    let inputs =
        [data("X"), host("roi").optional(), host("scales").optional(), host("sizes").optional()];
    let text = "X, of any rank; scales [2 × rank], host-valued float64 → Y, of that rank. Each axis has a scale \
                s = p / q, and `scales` has every p and then every q: two sizes, or the node's scale and 1. An axis \
                with s = 1 is left as it is. Along any other, of n elements in X and m in Y, output i lies at i / s \
                for `asymmetric`, at (i + ½) / s − ½ for `half_pixel` and `pytorch_half_pixel`, and at \
                i (n − 1) / (m − 1) for `align_corners`; for those last two, at 0 if m = 1. The mode `nearest` rounds \
                that as `nearest_mode` says. If q = 1, a position that misses a half or a whole number only as float32 \
                arithmetic would may count as it. `linear` and `cubic` weigh each element by the triangle, or by Keys' \
                kernel with `cubic_coeff_a`, of its distance, which `antialias` multiplies by s if s < 1. An element \
                outside X is the nearest inside, and with `exclude_outside` has no weight. The weights are divided by \
                their sum, and an element with none may be read or not. Integers are rounded once, and saturate.";
    let action = Action::Kernel(Arrange::With(arrange), text);
    let resize = (Definition::new("Resize", 19, inputs, infer, action).upgrade(11, by_scales))
        .lower(to_form)
        .decompose(resize)
        .numerics(|op| match op.choice("mode", &["nearest"]) {
            Ok(_) => Numerics::Moves,
            Err(_) => Numerics::Computes,
        })
        .attribute("mode", "nearest")
        .shown()
        .attribute(TRANSFORM, "half_pixel")
        .shown()
        .attribute("nearest_mode", "round_prefer_floor")
        .shown()
        .attribute("antialias", 0)
        .shown()
        .attribute("cubic_coeff_a", -0.75)
        .shown()
        .attribute("exclude_outside", 0)
        .shown()
        .with("axes", Presence::Optional, Attribute::Ints(vec![]))
        .attribute("extrapolation_value", 0.0)
        .attribute("keep_aspect_ratio_policy", "stretch");
    let upsample = Definition::composite(
        "Upsample",
        [data("X"), host("scales").attribute_before(9)],
        by_scales,
    )
    .traced(Traced::Lowered);
    // As an upgrade too, so that a trace of a model has the op that replaced it.
    vec![resize, upsample.upgrade(i64::MAX, by_scales).attribute("mode", "nearest")]
}

/// Upsample, and Resize before opset 11, took only scales, and placed pixels by their corners. The
/// nearest pixel is the next one along an axis that shrinks, as in ONNX Runtime, and otherwise the
/// one before. A newer Resize has one rule for all axes, so shrinking and growing are one each.
fn by_scales(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let mode = op.choice("mode", &["nearest", "linear"])?;
    let resized = |b: &mut Builder<'_>, x, scales, rounding: &str| {
        let attributes = [("mode", mode), (TRANSFORM, "asymmetric"), ("nearest_mode", rounding)]
            .map(|(name, value)| (name, value.into()));
        b.apply(Op::new(crate::ops::builtin("Resize"), &attributes, 1)?, &[x, None, scales])
    };
    let may_shrink = |scales: &Value| {
        let known = b.program.facts(*scales).constant.as_ref();
        mode == "nearest" && known.is_none_or(|known| known.to_f64().iter().any(|&by| by < 1.0))
    };
    let Some(scales) = optional(inputs, 1).filter(may_shrink) else {
        return resized(b, inputs[0], optional(inputs, 1), "floor").map(Some);
    };
    let (scales, one) = (b.cast(scales, DType::F32)?, b.constant(Array::scalar(1.0_f32)));
    let (down, up) = (b.call("Min", &[scales, one])?, b.call("Max", &[scales, one])?);
    let smaller = resized(b, inputs[0], Some(down), "ceil")?[0];
    resized(b, Some(smaller), Some(up), "floor").map(Some)
}

/// What becomes of one axis.
#[derive(Clone, Copy)]
struct Stretch {
    from: i64,
    to: i64,
    /// The scale, as a quotient, which keeps a ratio of sizes exact.
    scale: [f64; 2],
    roi: [f64; 2],
}

/// The axes that are resized, and which of `scales` and `sizes` says how.
fn chosen(site: &Site<'_>) -> Result<(Vec<usize>, usize)> {
    let rank = site.input(0).shape.len();
    let axes =
        site.op.ints("axes").map_or(Ok((0..rank).collect()), |axes| shape::axes(axes, rank))?;
    // An empty list stands for one that is left out.
    let given =
        [SCALES, SIZES].map(|index| site.optional(index).is_some_and(|list| list.shape != [0]));
    let source = match given {
        [true, false] => SCALES,
        [false, true] => SIZES,
        [true, true] if site.input(SIZES).shape == [UNKNOWN] => SCALES,
        _ => return Err(Error::invalid("needs exactly one of the inputs scales and sizes")),
    };
    site.expect_shape(source, &[axes.len() as i64])?;
    if site.op.choice(TRANSFORM, TRANSFORMS)? == CROP
        && site.optional(ROI).is_some_and(|roi| roi.shape != [0])
    {
        site.expect_shape(ROI, &[2 * axes.len() as i64])?;
    }
    Ok((axes.into_vec(), source))
}

impl Stretch {
    /// For one of the chosen axes, as far as it is known. Its sizes may be unknown, and its scale NaN.
    fn of(site: &Site<'_>, axis: usize) -> Result<Self> {
        let ((axes, source), x) = (chosen(site)?, site.input(0).shape);
        let at = axes.iter().position(|&own| own == axis).unwrap_or_default();
        let mut stretch =
            Self { from: x[axis], to: UNKNOWN, scale: [f64::NAN; 2], roi: [0.0, 1.0] };
        let roi = site
            .optional(ROI)
            .filter(|roi| roi.shape != [0] && site.op.choice(TRANSFORM, &[CROP]).is_ok());
        let Some(list) = site.input(source).value.map(Array::to_f64) else { return Ok(stretch) };
        if let Some(roi) = roi {
            let Some(roi) = roi.value.map(Array::to_f64) else { return Ok(stretch) };
            stretch.roi = [roi[at], roi[axes.len() + at]];
        }
        let (name, least) =
            if source == SCALES { ("scales", f64::MIN_POSITIVE) } else { ("sizes", 0.0) };
        if !list.iter().all(|value| (least..1e15).contains(value))
            || !stretch.roi.iter().all(|end| end.is_finite())
        {
            return Err(Error::invalid(format!(
                "{name} is {list:?}, but must be positive; it and roi must be finite"
            )));
        }
        let (from, policy) =
            (x[axis] as f64, site.op.choice("keep_aspect_ratio_policy", POLICIES)?);
        if source == SCALES {
            stretch.scale = [list[at], 1.0];
            // In float32, as the scales are, 10 × 0.7 is 7.
            let extent = (from * (stretch.roi[1] - stretch.roi[0]).abs()) as f32;
            stretch.to =
                if x[axis] == UNKNOWN { UNKNOWN } else { (extent * list[at] as f32) as i64 };
        } else if policy == "stretch" {
            stretch.to = list[at] as i64;
            stretch.scale = if x[axis] == UNKNOWN { stretch.scale } else { [list[at], from] };
        } else if axes.iter().all(|&axis| x[axis] != UNKNOWN) {
            let ratios = axes.iter().zip(&list).map(|(&axis, &size)| [size, x[axis] as f64]);
            let order = |a: &[f64; 2], b: &[f64; 2]| (a[0] / a[1]).total_cmp(&(b[0] / b[1]));
            let ratio =
                if policy == "not_larger" { ratios.min_by(order) } else { ratios.max_by(order) };
            stretch.scale = ratio.unwrap_or([1.0; 2]);
            stretch.to = (from * stretch.scale[0] / stretch.scale[1] + 0.5) as i64;
        }
        if stretch.from == 0 && stretch.to > 0 {
            return Err(Error::invalid(format!(
                "axis {axis} is empty, so it cannot be resized to {}",
                stretch.to
            )));
        }
        Ok(stretch)
    }

    fn of_step(site: &Site<'_>) -> Result<Self> {
        Self::of(site, site.numbers()[0] as usize)
    }

    fn is_known(&self) -> bool {
        self.from != UNKNOWN && self.to != UNKNOWN
    }

    fn is_idle(&self) -> bool {
        self.scale[0] == self.scale[1] && self.roi == [0.0, 1.0]
    }

    /// Where an output element lies in the input. `round` is applied before half a pixel is taken off.
    fn coordinate(&self, transform: &str, at: i64, round: impl Fn(f64) -> f64) -> f64 {
        let (at, from, to) = (at as f64, self.from as f64, self.to as f64);
        let back = |position: f64| position * self.scale[1] / self.scale[0];
        let [start, end] = self.roi.map(|fraction| fraction * (from - 1.0));
        match transform {
            "asymmetric" => back(at),
            "tf_half_pixel_for_nn" => back(at + 0.5),
            "half_pixel_symmetric" => (from - back(to)) / 2.0 + back(at + 0.5) - 0.5,
            "pytorch_half_pixel" | "align_corners" if self.to == 1 => 0.0,
            CROP if self.to == 1 => start.midpoint(end),
            "align_corners" | CROP => start + at * (end - start) / (to - 1.0),
            _ => round(back(at + 0.5)) - 0.5,
        }
    }

    /// How much the filter is narrowed in the input's units: antialiasing widens it to shrink.
    fn sharpness(&self, op: &Op) -> f64 {
        if op.int("antialias") == 0 || self.to == 0 {
            1.0
        } else {
            (self.scale[0] / self.scale[1]).min(1.0)
        }
    }

    /// The input elements that each output element reads.
    fn taps(&self, op: &Op) -> i64 {
        let radius = if op.choice("mode", &["cubic"]).is_ok() { 2.0 } else { 1.0 };
        match self.is_known() {
            false => UNKNOWN,
            true if self.is_idle() => 1,
            true => ((radius / self.sharpness(op)).ceil() as i64).saturating_mul(2),
        }
    }

    /// An output element's taps, as positions that may lie outside the input, and their weights.
    fn filter(self, op: &Op, transform: &str, at: i64) -> impl Iterator<Item = (i64, f64)> {
        let (centre, taps) = (self.coordinate(transform, at, identity), self.taps(op));
        let (cubic, excludes) =
            (op.choice("mode", &["cubic"]).is_ok(), op.int("exclude_outside") != 0);
        let (a, sharpness) = (op.float("cubic_coeff_a"), self.sharpness(op));
        let weigh = move |position: i64| match (position as f64 - centre).abs() * sharpness {
            _ if excludes && !(0..self.from).contains(&position) => 0.0,
            distance if !cubic => (1.0 - distance).max(0.0),
            d if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            d if d < 2.0 => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            _ => 0.0,
        };
        let first = centre.floor().clamp(-1e15, 1e15) as i64 + 1 - taps / 2;
        let sum: f64 = (first..first + taps).map(weigh).sum();
        // A tap of no weight reads the nearest element, so that a NaN further off does not spread.
        // It takes a share of that one's weight, so that an infinity stays one; but not among a
        // cubic's four, whose shares would not add up exactly.
        let (nearest, idle) =
            (centre.round() as i64, (first..first + taps).map(weigh).filter(|&w| w == 0.0));
        let share = if cubic { 0.0 } else { weigh(nearest) / (idle.count() + 1) as f64 };
        let tap = move |position| match weigh(position) {
            _ if taps == 1 => (at, 1.0),
            0.0 if share == 0.0 => (nearest, 0.0),
            weight if share != 0.0 && (weight == 0.0 || position == nearest) => {
                (nearest, share / sum)
            }
            weight => (position, weight / sum),
        };
        (first..first + taps).map(tap)
    }

    /// A `[taps, to]` table of something about each tap.
    fn table<T: crate::Element>(
        site: &Site<'_>,
        entry: fn(&Self, (i64, f64)) -> T,
    ) -> Result<Option<Array>> {
        let (stretch, transform) = (Self::of_step(site)?, site.op.choice(TRANSFORM, TRANSFORMS)?);
        let mut taps = (0..stretch.to).flat_map(|at| stretch.filter(site.op, transform, at));
        tabulate(&[stretch.to, stretch.taps(site.op)], |_| {
            entry(&stretch, taps.next().expect("each output has that many taps"))
        })
    }
}

/// Checks the op, and gives the axes that it may change.
fn stretches(site: &Site<'_>) -> Result<Vec<(usize, Stretch)>> {
    let is_nearest = site.op.choice("mode", MODES)? == "nearest";
    site.op.choice("nearest_mode", ROUNDINGS)?;
    site.dtype(if is_nearest { Takes::Any } else { Takes::Numbers })?;
    let axes = chosen(site)?.0.into_iter().map(|axis| Ok((axis, Stretch::of(site, axis)?)));
    let mut axes = axes.collect::<Result<Vec<_>>>()?;
    axes.retain(|(_, stretch)| !stretch.is_idle());
    Ok(axes)
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let mut types = site.unchanged()?;
    stretches(site)?.into_iter().for_each(|(axis, stretch)| types[0].shape[axis] = stretch.to);
    Ok(types)
}

fn arrange(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let mut scales = vec![1.0; 2 * output.len()];
    for (axis, stretch) in stretches(site)? {
        [scales[axis], scales[output.len() + axis]] = stretch.scale;
    }
    arrangement([Feed::reshape(site.input(0).shape), Feed::Numbers(scales)], output)
}

/// Leaves to the form what it covers, unless nothing changes.
fn to_form(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    // With both lists given, only their lengths tell which is the empty one.
    let lists: &[_] = if optional(inputs, SCALES).and(optional(inputs, SIZES)).is_some() {
        &[SCALES]
    } else {
        &[]
    };
    if let later @ Some(_) = b.await_lengths(op, inputs, lists) {
        return Ok(later);
    }
    let is_idle = b.inspect(op, inputs, stretches)?.is_empty();
    match is_idle || op.choice(TRANSFORM, USUAL_TRANSFORMS).is_err() {
        true => resize(b, op, inputs),
        false => Ok(None),
    }
}

fn resize(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([given], mode, transform) =
        (required(inputs), op.choice("mode", MODES)?, op.choice(TRANSFORM, TRANSFORMS)?);
    let (dtype, rank) = (b.dtype(given)?, b.rank_of(given)?);
    let mut axes = b.inspect(op, inputs, stretches)?;
    // Gathering is slowest along the last axis, so that comes while the tensor is at its smallest.
    axes.sort_by_key(|&(axis, stretch)| match stretch.scale[0] > stretch.scale[1] {
        true => (1, rank - axis),
        false => (0, axis),
    });
    let wide = match dtype.size() {
        _ if mode == "nearest" || axes.is_empty() => dtype,
        ..4 => DType::F32,
        _ if dtype.is_float() => dtype,
        _ => DType::F64,
    };
    let mut x = given;
    for &(axis, _) in &axes {
        if mode == "nearest" {
            let infer = |site: &Site<'_>| Type::one(DType::I64, &[Stretch::of_step(site)?.to][..]);
            let sources =
                b.private_op(op, "nearest", inputs).given([axis]).table(infer, nearest)?;
            x = b.along("Gather", &[x, sources], axis)?;
            continue;
        }
        let sources = b.private_op(op, "sources", inputs).given([axis]).table(
            |site| filters(site, DType::I64),
            |site| {
                Stretch::table(site, |stretch, (position, _)| position.clamp(0, stretch.from - 1))
            },
        )?;
        let weights = (b.private_op(op, "weights", inputs).given([axis])).table(
            |site| filters(site, DType::F64),
            |site| Stretch::table(site, |_, (_, weight)| weight),
        )?;
        let weights = b.cast(weights, wide)?;
        x = weighted_sum(b, x, axis, [sources, weights])?;
    }
    for &(axis, _) in axes.iter().filter(|_| transform == CROP) {
        let infer = |site: &Site<'_>| Type::one(DType::BOOL, &[Stretch::of_step(site)?.to][..]);
        let inside = b.private_op(op, "inside", inputs).given([axis]).table(infer, |site| {
            let stretch = Stretch::of_step(site)?;
            let within = |at| {
                (0.0..=(stretch.from - 1) as f64).contains(&stretch.coordinate(CROP, at, identity))
            };
            tabulate(&[if stretch.is_known() { stretch.to } else { UNKNOWN }], within)
        })?;
        let (inside, outside) = (
            b.with_axes(inside, 1, rank - 1 - axis)?,
            b.number(x, op.float("extrapolation_value"))?,
        );
        x = b.call("Where", &[inside, x, outside])?;
    }
    if wide != dtype && !dtype.is_float() {
        let bits = 8 * dtype.size() as i32;
        let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let least = if is_signed { -(2_f64.powi(bits - 1)) } else { 0.0 };
        x = formula!(b, Min(Max(Round(x), least), { least + 2_f64.powi(bits) - 1.0 }))?;
    }
    gives(b.cast(x, dtype))
}

/// Applies `[to, taps]` tables along an axis. Only the elements that are read are widened.
fn weighted_sum(b: &mut Builder<'_>, x: Value, axis: usize, tables: [Value; 2]) -> Result<Value> {
    let (taps, after) = (b.ty(tables[0])?.shape[1], b.rank_of(x)? - 1 - axis);
    let terms = |b: &mut Builder<'_>, sources, weights| {
        let (values, weights) = (
            b.along("Gather", &[x, sources], axis)?,
            b.with_axes(weights, b.rank_of(weights)?, after)?,
        );
        formula!(b, Mul(CastLike(values, weights), weights))
    };
    if !(1..=UNROLLED).contains(&taps) {
        let [sources, weights] = tables.map(|table| b.permuted(table, [1, 0]));
        let (terms, axes) = (terms(b, sources?, weights?)?, b.ints([axis as i64]));
        return b.call_with("ReduceSum", &[terms, axes], &[("keepdims", 0.into())]);
    }
    let term = |b: &mut Builder<'_>, tap| {
        let [sources, weights] = tables.map(|table| entry(b, table, 1, tap));
        terms(b, sources?, weights?)
    };
    (1..taps as usize).try_fold(term(b, 0)?, |sum, tap| formula!(b, Add(sum, { term(b, tap)? })))
}

fn filters(site: &Site<'_>, dtype: DType) -> Result<Types> {
    Stretch::of_step(site)
        .and_then(|stretch| Type::one(dtype, &[stretch.to, stretch.taps(site.op)][..]))
}

fn nearest(site: &Site<'_>) -> Result<Option<Array>> {
    let (stretch, transform) = (Stretch::of_step(site)?, site.op.choice(TRANSFORM, TRANSFORMS)?);
    let rounding = site.op.choice("nearest_mode", ROUNDINGS)?;
    tabulate(&[if stretch.is_known() { stretch.to } else { UNKNOWN }], |at| {
        if stretch.is_idle() {
            return at;
        }
        // A scale is a float32, so a coordinate that misses a tie only by that rounding is the tie.
        let round = |exact: f64| match stretch.scale[1] == 1.0 && exact < 65536.0 {
            true => f64::from(exact as f32),
            false => exact,
        };
        let coordinate = round(stretch.coordinate(transform, at, round));
        let slack = if stretch.scale[1] == 1.0 { 1e-6 } else { 0.0 };
        let index = match rounding {
            "floor" => coordinate.floor(),
            "ceil" => coordinate.ceil(),
            "round_prefer_ceil" => (coordinate + 0.5 + slack).floor(),
            _ => (coordinate - 0.5 - slack).ceil(),
        };
        (index as i64).clamp(0, stretch.from - 1)
    })
}
