//! How a window slides over the spatial axes of [N, C, spatial..]: the geometry that convolutions and
//! pools share, and the views that their decompositions are written with.

use smallvec::smallvec;

use super::*;

const PADDINGS: &[&str] = &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"];
/// The parts of a padded axis that are not the input.
const MARGINS: &[&str] = &["leading", "trailing", "overhang"];
/// The attributes that place the windows.
const GEOMETRY: [&str; 5] = ["kernel_shape", "strides", "dilations", "pads", "auto_pad"];
/// Window sizes, strides, dilations and pads are below this, so that their products cannot overflow.
const LIMIT: i64 = 1 << 31;

pub(super) fn ops() -> Vec<Definition> {
    // Where the window's size is not an attribute, it is that of the filters W.
    let filters = || data("W").optional();
    let margin = Definition::new(
        "plugbay.Margin",
        1,
        [data("fill"), data("X"), filters()],
        infer_margin,
        Action::View(|_, fill, outputs| Ok(smallvec![fill.broadcast(&outputs[0].shape)])),
    );
    let windows = Definition::new(
        "plugbay.Windows",
        1,
        [data("X"), filters()],
        infer_windows,
        Action::View(|site, layout, outputs| {
            let [strides, dilations] = ["strides", "dilations"].map(|name| site.op.ints(name));
            let steps = [dilations, strides].map(Option::unwrap_or_default);
            Ok(smallvec![layout.windows(&outputs[0].shape, steps)])
        }),
    );
    let sliding = |definition| filtering(definition).attribute("ceil_mode", 0);
    vec![sliding(margin).attribute("axis", 0).attribute("part", "leading"), sliding(windows)]
}

fn with_steps(definition: Definition) -> Definition {
    let list = || Attribute::Ints(vec![]);
    (definition.with("strides", Presence::Optional, list()).shown())
        .with("dilations", Presence::Optional, list())
        .shown()
        .with("pads", Presence::Optional, list())
        .attribute("auto_pad", "NOTSET")
}

/// Adds the attributes of a pool.
pub(super) fn pooling(definition: Definition) -> Definition {
    with_steps(definition.with("kernel_shape", Presence::Required, Attribute::Ints(vec![])).shown())
        .attribute("ceil_mode", 0)
        .complete(|op| complete(op, op.ints("kernel_shape").map_or(0, <[_]>::len)))
}

/// Adds the attributes of an op whose filters give the window's size. Their defaults depend on the
/// rank of its input, so its `lower` is [`completing`], or calls [`completed`].
pub(super) fn filtering(definition: Definition) -> Definition {
    with_steps(definition.with("kernel_shape", Presence::Optional, Attribute::Ints(vec![])))
}

/// Checks the attributes for this many spatial axes, and fills in their defaults.
fn complete(op: &mut Op, rank: usize) -> Result<()> {
    for (name, length, least) in [
        ("kernel_shape", rank.max(1), 1),
        ("strides", rank, 1),
        ("dilations", rank, 1),
        ("pads", 2 * rank, 0),
    ] {
        match op.ints(name) {
            None if name == "kernel_shape" => {}
            None => op.set(name, vec![least; length]),
            Some(values)
                if values.len() == length
                    && values.iter().all(|value| (least..LIMIT).contains(value)) => {}
            Some(values) => {
                return Err(Error::invalid(format!(
                    "{name} must have {length} values, from {least} to 2^31 - 1, but is {values:?}"
                )));
            }
        }
    }
    op.choice("auto_pad", PADDINGS).map(drop)
}

/// The op with its attributes checked and filled in for an input of this shape.
pub(super) fn completed(op: &Op, x: &[i64]) -> Result<Op> {
    if x.len() < 3 {
        return Err(Error::invalid(format!("X must be [N, C, spatial..], but is {}", Shown(x))));
    }
    let mut op = op.clone();
    complete(&mut op, x.len() - 2).map(|()| op)
}

/// The lowering that fills in an op's attributes for its first input.
pub(super) fn completing(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let complete = completed(op, &b.ty(required::<1>(inputs)[0])?.shape)?;
    let changed = complete.attributes != op.attributes;
    changed.then(|| b.apply(complete, inputs)).transpose()
}

fn rounds_up(op: &Op) -> bool {
    op.definition.attributes.iter().any(|spec| spec.name == "ceil_mode") && op.int("ceil_mode") != 0
}

/// Where the windows lie. Any of these numbers may be unknown.
pub(super) struct Sliding {
    /// The window's size along each spatial axis.
    pub window: Dims,
    /// The number of windows along each.
    pub counts: Dims,
    /// Every leading pad and then every trailing one, with `auto_pad` resolved.
    pub pads: Dims,
}

/// The size of the window: the attribute's, which must be that of the filters if there are any.
fn window(op: &Op, x: &[i64], filters: Option<&[i64]>) -> Result<Dims> {
    let stated = op.ints("kernel_shape");
    let window = stated.or(filters.and_then(|w| w.get(2..))).unwrap_or_default();
    let fits = |sizes: &[i64]| {
        sizes.len() == window.len() + 2
            && sizes[2..].iter().zip(window).all(|(&a, &b)| shape::unify(a, b).is_some())
    };
    if let Some(w) = filters.filter(|w| !fits(w)) {
        return Err(Error::invalid(format!(
            "W must be [M, C/group, kernel..] with a kernel of {}, but is {}",
            Shown(window),
            Shown(w)
        )));
    }
    let is_complete = [("strides", 1), ("dilations", 1), ("pads", 2)]
        .iter()
        .all(|(name, each)| op.ints(name).is_some_and(|list| list.len() == each * window.len()));
    if x.len() != window.len() + 2 || !is_complete {
        return Err(Error::invalid(format!(
            "a window of {} needs an input of rank {}, not {}",
            Shown(window),
            window.len() + 2,
            Shown(x)
        )));
    }
    if window.iter().any(|&size| size == 0 || size >= LIMIT) {
        let window = Shown(window);
        return Err(Error::invalid(format!(
            "a window's sizes are from 1 to 2^31 - 1, not {window}"
        )));
    }
    Ok(window.into())
}

/// The distance from a window's first element to just past its last.
fn reach(op: &Op, window: &[i64], axis: usize) -> i64 {
    (window[axis] - 1) * op.ints("dilations").unwrap_or_default()[axis] + 1
}

impl Sliding {
    /// For a completed op, the shape of its input, and that of its filters if it has any.
    pub(super) fn of(op: &Op, x: &[i64], filters: Option<&[i64]>) -> Result<Self> {
        let (window, padding) = (window(op, x, filters)?, op.choice("auto_pad", PADDINGS)?);
        let [strides, pads] = ["strides", "pads"].map(|name| op.ints(name).unwrap_or_default());
        let (rank, mut counts, mut pads) = (window.len(), Dims::from(&x[2..]), Dims::from(pads));
        for (axis, size) in counts.iter_mut().enumerate() {
            let (stride, reach) = (strides[axis], reach(op, &window, axis));
            let is_known = *size != UNKNOWN && window[axis] != UNKNOWN;
            if padding != "NOTSET" {
                let total = match padding {
                    "VALID" => 0,
                    _ if !is_known => 2 * UNKNOWN,
                    _ => (reach - 1 - (*size - 1).rem_euclid(stride)).max(0),
                };
                pads[axis] = if padding == "SAME_LOWER" { total - total / 2 } else { total / 2 };
                pads[rank + axis] = total - pads[axis];
            }
            if !is_known {
                *size = UNKNOWN;
                continue;
            }
            let before_end = size.saturating_add(pads[axis]);
            let room = before_end.saturating_add(pads[rank + axis]) - reach;
            let overhangs = rounds_up(op) && room.rem_euclid(stride) != 0;
            let last = room.div_euclid(stride);
            // A window that would start in the trailing pad does not count.
            let count =
                last + 1 + i64::from(overhangs && (last + 1).saturating_mul(stride) < before_end);
            if count < 0 || (count == 0 && *size != 0) {
                return Err(Error::invalid(format!(
                    "a window of {reach} does not fit in a padded axis of {}",
                    room + reach
                )));
            }
            *size = count;
        }
        Ok(Self { window, counts, pads })
    }

    /// The shape of a result with one element for each window.
    pub(super) fn output(&self, batch: i64, channels: i64) -> Dims {
        [batch, channels].into_iter().chain(self.counts.iter().copied()).collect()
    }
}

/// `plugbay.Margin` repeats a scalar to make one part of the padding of X along a spatial axis. For
/// the overhang, X already has the pads that the attribute states.
fn infer_margin(site: &Site<'_>) -> Result<Types> {
    let (mut sizes, filters) = (Dims::from(site.input(1).shape), site.optional(2).map(|w| w.shape));
    let (op, part) = (completed(site.op, &sizes)?, site.op.choice("part", MARGINS)?);
    let (rank, mut x) = (sizes.len() - 2, sizes.clone());
    let axis = shape::axis(op.int("axis"), rank)?;
    if !site.input(0).shape.is_empty() {
        return Err(Error::invalid("fill must be a scalar"));
    }
    if part == "overhang" && op.choice("auto_pad", PADDINGS)? == "NOTSET" {
        let pads = op.ints("pads").unwrap_or_default();
        for (axis, size) in x[2..].iter_mut().enumerate().filter(|(_, size)| **size != UNKNOWN) {
            *size = (*size - pads[axis] - pads[rank + axis]).max(0);
        }
    }
    let Sliding { window, counts, pads } = Sliding::of(&op, &x, filters)?;
    sizes[axis + 2] = match part {
        "leading" => pads[axis],
        "trailing" => pads[rank + axis],
        _ if counts[axis] == UNKNOWN => UNKNOWN,
        _ => {
            let stride = op.ints("strides").unwrap_or_default()[axis];
            let last = (counts[axis] - 1).saturating_mul(stride);
            (last.saturating_add(reach(&op, &window, axis)) - sizes[axis + 2]).max(0)
        }
    };
    Type::one(site.input(0).dtype, sizes)
}

/// `plugbay.Windows` views X, which is already padded, as [N, C, window.., count..].
fn infer_windows(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let op = completed(site.op, x.shape)?;
    let window = window(&op, x.shape, site.optional(1).map(|w| w.shape))?;
    let counts =
        op.ints("strides").unwrap_or_default().iter().enumerate().map(|(axis, &stride)| {
            match (x.shape[axis + 2], window[axis]) {
                (UNKNOWN, _) | (_, UNKNOWN) => UNKNOWN,
                (size, _) => ((size - reach(&op, &window, axis)).div_euclid(stride) + 1).max(0),
            }
        });
    let sizes = x.shape[..2].iter().chain(&window).copied().chain(counts);
    Type::one(x.dtype, sizes.collect::<Dims>())
}

/// The attributes that place an op's windows, for another op that has them.
pub(crate) fn geometry(op: &Op) -> Vec<(&'static str, Attribute)> {
    GEOMETRY.iter().filter_map(|&name| Some((name, op.get(name)?.clone()))).collect()
}

/// The windows of a completed op over `x`, as [N, C, window.., count..]. `fill` gives the value of
/// the pads, and that of what the last window reads beyond them.
pub(super) fn unfold(
    b: &mut Builder<'_>,
    op: &Op,
    (x, filters): (Value, Option<Value>),
    fill: [f64; 2],
) -> Result<Value> {
    let fill = [b.number(x, fill[0])?, b.number(x, fill[1])?];
    unfold_with(b, op, (x, filters), fill)
}

/// [`unfold`], where the fills are scalars that need not be constant.
pub(super) fn unfold_with(
    b: &mut Builder<'_>,
    op: &Op,
    (mut x, filters): (Value, Option<Value>),
    fill: [Value; 2],
) -> Result<Value> {
    let filter_shape = filters.map(|w| b.ty(w).map(|ty| ty.shape.clone())).transpose()?;
    let Sliding { window, pads, .. } = Sliding::of(op, &b.ty(x)?.shape, filter_shape.as_deref())?;
    let mut attributes = geometry(op);
    attributes.push(("ceil_mode", i64::from(rounds_up(op)).into()));
    let filters = filters.filter(|_| !shape::is_known(&window));
    if filters.is_none() {
        attributes.push(("kernel_shape", window.to_vec().into()));
    }
    let mut extend = |axis: usize, fill: Value, sides: [Option<&str>; 2]| {
        let mut margin = |part: &str| {
            let place = [("axis", (axis as i64).into()), ("part", part.into())];
            let inputs: Vec<_> = [fill, x].into_iter().chain(filters).collect();
            b.call_with("plugbay.Margin", &inputs, &[&attributes[..], &place].concat())
        };
        let [before, after] = sides.map(|part| part.map(&mut margin).transpose());
        let parts: Vec<_> = [before?, Some(x), after?].into_iter().flatten().collect();
        if parts.len() > 1 {
            x = b.call_with("Concat", &parts, &[("axis", (axis as i64 + 2).into())])?;
        }
        Ok::<_, Error>(())
    };
    for axis in 0..window.len() {
        let (leading, trailing) = (pads[axis] != 0, pads[window.len() + axis] != 0);
        extend(axis, fill[0], [leading.then_some("leading"), trailing.then_some("trailing")])?;
    }
    // This comes second, so that a corner that is both pad and overhang has the overhang's value.
    if rounds_up(op) && !op.choice("auto_pad", PADDINGS)?.starts_with("SAME") {
        (0..window.len()).try_for_each(|axis| extend(axis, fill[1], [None, Some("overhang")]))?;
    }
    let inputs: Vec<_> = [x].into_iter().chain(filters).collect();
    b.call_with("plugbay.Windows", &inputs, &attributes)
}
