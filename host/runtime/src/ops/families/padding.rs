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
    vec![
        Definition::composite("Pad", inputs, pad).attribute("mode", "constant"),
        Definition::composite("Tile", [data("input"), host("repeats")], tile),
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
    axis: usize,
    start: i64,
    kept: i64,
    margins: [i64; 2],
    size: i64,
}

impl Padded {
    /// For the step's axis of one of its inputs.
    fn of(site: &Site<'_>, input: usize) -> Result<Self> {
        let (sizes, axis) = (site.input(input).shape, site.numbers()[0] as usize);
        let n = sizes[axis];
        let Some([before, after]) = pads(site, sizes.len())?[axis].filter(|_| n != UNKNOWN) else {
            return Ok(Self {
                axis,
                start: 0,
                kept: UNKNOWN,
                margins: [UNKNOWN; 2],
                size: UNKNOWN,
            });
        };
        let size = i64::try_from(i128::from(n) + i128::from(before) + i128::from(after));
        let size = size.ok().filter(|&size| size >= 0).ok_or_else(|| {
            Error::invalid(format!("cannot pad axis {axis}, of size {n}, by {before} and {after}"))
        })?;
        let [start, cut] = [before, after].map(|pad| -pad.clamp(-n, 0));
        let (kept, first) = ((n - start - cut).max(0), before.clamp(0, size));
        Ok(Self { axis, start, kept, margins: [first, size - kept - first], size })
    }
}

fn pad(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([mut x, amounts], mode) = (required(inputs), op.choice("mode", MODES)?);
    let (dtype, rank) = (b.dtype(x)?, b.rank_of(x)?);
    let fill = match optional(inputs, 2).filter(|_| mode == "constant") {
        Some(value) => {
            b.only_element("constant_value", value).and_then(|value| b.cast(value, dtype))?
        }
        None => b.number(x, 0.0)?,
    };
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
            let sources = b.step(op, "sources", inputs).given([axis]).table(infer, sources)?;
            x = b.along("Gather", &[x, sources], axis)?;
            continue;
        }
        let mut parts = Vec::new();
        for side in (0..2).filter(|&side| known.is_none_or(|pads| pads[side] > 0)) {
            let step = b.step(op, "margin", inputs).of(fill).given([axis, side]);
            parts.push(
                step.view(margin, |_, fill, types| Ok(smallvec![fill.broadcast(&types[0].shape)]))?,
            );
        }
        if known.is_none_or(|pads| pads[0] < 0 || pads[1] < 0) {
            x = b.step(op, "crop", inputs).given([axis]).view(
                |site| {
                    Padded::of(site, 0).and_then(|padded| site.resized(padded.axis, padded.kept))
                },
                |site, layout, _| {
                    let Padded { axis, start, kept, .. } = Padded::of(site, 0)?;
                    Ok(smallvec![layout.sliced(axis, start, kept, 1)])
                },
            )?;
        }
        if !parts.is_empty() {
            parts.insert(known.is_none_or(|pads| pads[0] > 0).into(), x);
            x = b.along("Concat", &parts, axis)?;
        }
    }
    gives(Ok(x))
}

fn margin(site: &Site<'_>) -> Result<Types> {
    let (x, padded) = (site.input(4), Padded::of(site, 4)?);
    let mut sizes = Dims::from_slice(x.shape);
    sizes[padded.axis] = padded.margins[site.numbers()[1] as usize];
    Type::one(x.dtype, sizes)
}

/// The index that each element of a padded axis is copied from.
fn sources(site: &Site<'_>) -> Result<Option<Array>> {
    let Padded { axis, start, kept, margins, size } = Padded::of(site, 0)?;
    let mode = site.op.choice("mode", MODES)?;
    if kept == 0 && size > 0 {
        return Err(Error::invalid(format!(
            "axis {axis} has no elements for the mode {mode} to repeat"
        )));
    }
    tabulate(&[size], |at| {
        let (at, last) = (at - margins[0], kept - 1);
        start
            + match mode {
                "wrap" => at.rem_euclid(kept),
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
    let repeated = b.step(op, "repeat", &[Some(spaced), Some(repeats)]).view(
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
