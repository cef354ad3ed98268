//! Pad and Tile, which extend a tensor with a constant or with its own elements.

use smallvec::smallvec;

use super::*;

const MODES: &[&str] = &["constant", "reflect", "edge", "wrap"];

pub(super) fn ops() -> Vec<Definition> {
    let inputs = [
        data("data"),
        host("pads").attribute_before(11),
        fixed("value").optional().attribute_before(11),
        host("axes").optional(),
    ];
    let text = "X, of rank at least 1; pads, host-valued int64, every leading pad and then every trailing one, none \
                negative; value, a scalar → Y, as in Pad. Only the mode `constant` reads the value, or pads an empty \
                axis. With `reflect` and `wrap`, a pad may be longer than its axis.";
    let arrange = Arrange::With(|site, output| {
        let (x, each) = (site.input(0).shape, pads(site, output.len())?);
        let side =
            |side: usize| each.iter().map(move |pads| pads.map_or(UNKNOWN, |pads| pads[side]));
        let pads = Feed::Ints(side(0).chain(side(1)).collect());
        arrangement([Feed::reshape(x), pads, Feed::reshape(&[])], output)
    });
    let margins = [data("X"), host("pads"), data("value"), host("axes").optional()];
    vec![
        Definition::new("plugbay.Pad", 1, margins, infer_margins, Action::Kernel(arrange, text))
            .traced(Traced::As("Pad"))
            .numerics(|_| Numerics::Moves)
            .attribute("mode", "constant")
            .shown()
            .decompose(axis_by_axis),
        Definition::composite("Pad", inputs, pad)
            .numerics(|_| Numerics::Moves)
            .attribute("mode", "constant"),
        Definition::composite("Tile", [data("input"), host("repeats")], tile)
            .numerics(|_| Numerics::Moves),
    ]
}

/// The two pads of each axis, if they are known.
fn pads(site: &Site<'_>, rank: usize) -> Result<Vec<Option<[i64; 2]>>> {
    let (pads, axes) = match (site.long_list(1)?, site.list(3)?) {
        (pads, List::Known(axes)) => (pads, shape::axes(&axes, rank)?),
        (pads, List::Absent) => (pads, (0..rank).collect()),
        _ => return Ok(vec![None; rank]),
    };
    site.expect_shape(1, &[2 * axes.len() as i64])?;
    let mut each = vec![Some([0, 0]); rank];
    for (index, &axis) in axes.iter().enumerate() {
        each[axis] = match &pads {
            List::Known(pads) => Some([pads[index], pads[axes.len() + index]]),
            _ => None,
        };
    }
    Ok(each)
}

/// What padding makes of one axis: a margin, the elements kept from `start` on, and another margin.
struct Padded {
    start: i64,
    kept: i64,
    margins: [i64; 2],
    size: i64,
}

impl Padded {
    /// For each axis of one of the site's inputs.
    fn all(site: &Site<'_>, input: usize) -> Result<Vec<Self>> {
        let sizes = site.input(input).shape;
        let axes = sizes.iter().zip(pads(site, sizes.len())?).enumerate();
        axes.map(|(axis, (&n, pads))| Self::new(axis, n, pads)).collect()
    }

    /// For the step's axis of one of its inputs.
    fn of(site: &Site<'_>, input: usize) -> Result<Self> {
        let (sizes, axis) = (site.input(input).shape, site.numbers()[0] as usize);
        Self::new(axis, sizes[axis], pads(site, sizes.len())?[axis])
    }

    fn new(axis: usize, n: i64, pads: Option<[i64; 2]>) -> Result<Self> {
        let Some([before, after]) = pads.filter(|_| n != UNKNOWN) else {
            return Ok(Self { start: 0, kept: UNKNOWN, margins: [UNKNOWN; 2], size: UNKNOWN });
        };
        let size = i64::try_from(i128::from(n) + i128::from(before) + i128::from(after));
        let size = size.ok().filter(|&size| size >= 0).ok_or_else(|| {
            Error::invalid(format!("cannot pad axis {axis}, of size {n}, by {before} and {after}"))
        })?;
        let [start, cut] = [before, after].map(|pad| -pad.clamp(-n, 0));
        let (kept, first) = ((n - start - cut).max(0), before.clamp(0, size));
        Ok(Self { start, kept, margins: [first, size - kept - first], size })
    }
}

/// Negative pads are a view, and the rest are left to `plugbay.Pad`.
fn pad(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([mut x, mut amounts], mode) = (required(inputs), op.choice("mode", MODES)?);
    let (dtype, rank) = (b.dtype(x)?, b.rank_of(x)?);
    let fill = match optional(inputs, 2).filter(|_| mode == "constant") {
        Some(value) => {
            b.only_element("constant_value", value).and_then(|value| b.cast(value, dtype))?
        }
        None => b.number(x, 0.0)?,
    };
    let known = b.inspect(op, inputs, |site| pads(site, rank))?;
    let may_have = |sign: i64| {
        known.iter().any(|pads| pads.is_none_or(|pads| pads.iter().any(|pad| pad.signum() == sign)))
    };
    let lists = &[Some(x), Some(amounts), None, optional(inputs, 3)];
    if may_have(-1) {
        x = b.private_op(op, "crop", lists).view(
            |site| {
                let kept: Dims = Padded::all(site, 0)?.iter().map(|axis| axis.kept).collect();
                Type::one(site.input(0).dtype, kept)
            },
            |site, layout, _| {
                let axes = Padded::all(site, 0)?.into_iter().enumerate();
                Ok(smallvec![axes.fold(
                    layout.clone(),
                    |layout, (axis, Padded { start, kept, .. })| {
                        layout.sliced(axis, start, kept, 1)
                    }
                )])
            },
        )?;
        amounts = (b.private_op(op, "margins", lists))
            .table(|site| Type::one(DType::I64, site.input(1).shape), margins)?;
    }
    if !may_have(1) {
        return gives(Ok(x));
    }
    let inputs: Vec<_> = [x, amounts, fill].into_iter().chain(lists[3]).collect();
    gives(b.call_with("plugbay.Pad", &inputs, &[("mode", mode.into())]))
}

/// The pads that are left once the negative ones have been cropped.
fn margins(site: &Site<'_>) -> Result<Option<Array>> {
    let (all, rank) = (Padded::all(site, 0)?, site.input(0).shape.len());
    let axes = match site.list(3)? {
        List::Known(axes) => shape::axes(&axes, rank)?,
        _ => (0..rank).collect(),
    };
    let given = pads(site, rank)?;
    // Pads that crop nothing need no size.
    let left = |axis: usize| {
        given[axis].filter(|pads| pads[0].min(pads[1]) >= 0).unwrap_or(all[axis].margins)
    };
    let list: Vec<_> =
        (0..2).flat_map(|side| axes.iter().map(move |&axis| left(axis)[side])).collect();
    Ok(shape::is_known(&list).then(|| Array::vector(list)))
}

fn infer_margins(site: &Site<'_>) -> Result<Types> {
    let (mode, rank) = (site.op.choice("mode", MODES)?, site.input(0).shape.len());
    site.expect_shape(2, &[])?;
    if rank == 0 || pads(site, rank)?.iter().flatten().flatten().any(|&pad| pad < 0) {
        return Err(Error::invalid("X must not be a scalar, and no pad may be negative"));
    }
    let all = Padded::all(site, 0)?;
    for (axis, padded) in all.iter().enumerate().filter(|_| mode != "constant") {
        expect_elements(axis, padded, mode)?;
    }
    Type::one(site.dtype(Takes::Any)?, all.iter().map(|axis| axis.size).collect::<Dims>())
}

fn expect_elements(axis: usize, padded: &Padded, mode: &str) -> Result<()> {
    if padded.kept == 0 && padded.size > 0 {
        return Err(Error::invalid(format!(
            "axis {axis} has no elements for the mode {mode} to repeat"
        )));
    }
    Ok(())
}

fn axis_by_axis(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([mut x, amounts, fill], mode) = (required(inputs), op.choice("mode", MODES)?);
    let rank = b.rank_of(x)?;
    // The last axis comes first: its rows are the shortest, so it gains most from having fewer.
    for (axis, known) in
        b.inspect(op, inputs, |site| pads(site, rank))?.into_iter().enumerate().rev()
    {
        let inputs = &[Some(x), Some(amounts), None, optional(inputs, 3)];
        if known == Some([0, 0]) {
            continue;
        }
        if mode != "constant" {
            let infer = |site: &Site<'_>| Type::one(DType::I64, &[Padded::of(site, 0)?.size][..]);
            let sources =
                b.private_op(op, "sources", inputs).given([axis]).table(infer, sources)?;
            x = b.along("Gather", &[x, sources], axis)?;
            continue;
        }
        let mut parts = Vec::new();
        for side in (0..2).filter(|&side| known.is_none_or(|pads| pads[side] > 0)) {
            let step = b.private_op(op, "margin", inputs).of(fill).given([axis, side]);
            parts.push(
                step.view(margin, |_, fill, types| Ok(smallvec![fill.broadcast(&types[0].shape)]))?,
            );
        }
        parts.insert(known.is_none_or(|pads| pads[0] > 0).into(), x);
        x = b.along("Concat", &parts, axis)?;
    }
    gives(Ok(x))
}

fn margin(site: &Site<'_>) -> Result<Types> {
    let (x, [axis, side]) = (site.input(4), [0, 1].map(|at| site.numbers()[at] as usize));
    let mut sizes = Dims::from_slice(x.shape);
    sizes[axis] = Padded::of(site, 4)?.margins[side];
    Type::one(x.dtype, sizes)
}

/// The index that each element of a padded axis is copied from.
fn sources(site: &Site<'_>) -> Result<Option<Array>> {
    let (padded, mode) = (Padded::of(site, 0)?, site.op.choice("mode", MODES)?);
    expect_elements(site.numbers()[0] as usize, &padded, mode)?;
    tabulate(&[padded.size], |at| {
        let (at, last) = (at - padded.margins[0], padded.kept - 1);
        match mode {
            "wrap" => at.rem_euclid(padded.kept),
            "reflect" if last > 0 => last - (at.rem_euclid(2 * last) - last).abs(),
            _ => at.clamp(0, last),
        }
    })
}

/// Gives each axis a broadcast one before it, and merges the pairs.
fn tile(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, repeats] = required(inputs);
    let rank = b.rank_of(x)?;
    let spaced = b.merge(x, &[0, 1].repeat(rank))?;
    let repeated = b.private_op(op, "repeat", &[Some(spaced), Some(repeats)]).view(
        |site| {
            let mut sizes = Dims::from_slice(site.input(0).shape);
            site.expect_shape(1, &[sizes.len() as i64 / 2])?;
            let repeats = match site.list(1)? {
                List::Known(repeats) if repeats.iter().any(|&count| count < 0) => {
                    return Err(Error::invalid(format!(
                        "repeats {repeats:?} has a negative count"
                    )));
                }
                List::Known(repeats) => repeats,
                _ => Dims::from_elem(UNKNOWN, sizes.len()),
            };
            sizes.iter_mut().step_by(2).zip(repeats).for_each(|(size, count)| *size = count);
            Type::one(site.input(0).dtype, sizes)
        },
        |_, layout, types| Ok(smallvec![layout.broadcast(&types[0].shape)]),
    )?;
    gives(b.merge(repeated, &vec![2; rank]))
}
