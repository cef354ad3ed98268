//! Ops that only move elements, and so need no kernel but `Copy`.

use smallvec::{SmallVec, smallvec};

use super::*;
use crate::ops::definition::Layouts;
use crate::tensor::Layout;

/// The most outputs of a Split.
const MOST_PARTS: usize = 1 << 16;

pub(super) fn ops() -> Vec<Definition> {
    let copy = "X → Y, of one shape. Both are strided, so the kernel must declare that it follows strides; X's may be \
                zero or negative. It copies bits, so the host also uses it for other dtypes of a listed size.";
    let same = |site: &Site<'_>| Type::one(site.input(0).dtype, site.input(0).shape);
    let bounds = ["starts", "ends"].map(|name| host(name).attribute_before(10));
    let slice_inputs = [
        &[data("data")],
        &bounds[..],
        &[host("axes").optional().attribute_before(10), host("steps").optional()],
    ];
    vec![
        Definition::new("plugbay.Copy", 1, [data("X")], same, Action::Kernel(Arrange::AsIs, copy)),
        Definition::new(
            "Transpose",
            1,
            [data("data")],
            |site| {
                Type::one(
                    site.input(0).dtype,
                    order(site)?.iter().map(|&axis| site.input(0).shape[axis]).collect::<Dims>(),
                )
            },
            Action::View(|site, layout, _| Ok(smallvec![layout.permuted(&order(site)?)])),
        )
        .with("perm", Presence::Optional, Attribute::Ints(vec![])),
        Definition::new(
            "Expand",
            8,
            [data("input"), host("shape")],
            expand,
            Action::View(|_, layout, outputs| Ok(smallvec![layout.broadcast(&outputs[0].shape)])),
        ),
        Definition::new("Slice", 10, slice_inputs.concat(), infer_slice, Action::View(slice)),
        Definition::new(
            "Split",
            13,
            [data("input"), host("split").optional().attribute_before(13)],
            infer_split,
            Action::View(split),
        )
        .outputs(MOST_PARTS)
        .attribute("axis", 0)
        .with("num_outputs", Presence::Optional, 0),
        Definition::new("Concat", 4, [data("inputs").variadic()], concat, Action::Concat).with(
            "axis",
            Presence::Required,
            0,
        ),
    ]
}

fn order(site: &Site<'_>) -> Result<SmallVec<[usize; 4]>> {
    let rank = site.input(0).shape.len();
    match site.op.ints("perm") {
        None => Ok((0..rank).rev().collect()),
        Some(perm) if perm.len() == rank => shape::axes(perm, rank),
        Some(perm) => Err(Error::invalid(format!("perm {perm:?} must name each of {rank} axes"))),
    }
}

fn expand(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let asked = match site.list(1)? {
        List::Known(asked) if asked.iter().any(|&size| size < 0) => {
            return Err(Error::invalid(format!("the shape {asked:?} has a negative size")));
        }
        List::Known(asked) => asked,
        List::Unknown(Some(rank)) => Dims::from_elem(UNKNOWN, rank),
        _ => return Type::of_rank(x.dtype, None),
    };
    Type::one(x.dtype, shape::broadcast(x.shape, &asked)?)
}

/// What a Slice keeps of one axis.
struct Cut {
    axis: usize,
    start: i64,
    /// Unknown if the axis's size or the bounds are.
    count: i64,
    step: i64,
}

/// `None` if it is not known which axes are cut.
fn cuts(site: &Site<'_>) -> Result<Option<SmallVec<[Cut; 2]>>> {
    let sizes = site.input(0).shape;
    let (starts, ends, steps) = (site.list(1)?, site.list(2)?, site.list(4)?);
    let axes = match (site.list(3)?, &starts) {
        (List::Known(axes), _) => axes,
        (List::Absent, List::Known(starts)) => (0..starts.len() as i64).collect(),
        (List::Absent, List::Unknown(Some(count))) => (0..*count as i64).collect(),
        _ => return Ok(None),
    };
    let at = |list: &List, index: usize| match list {
        List::Known(values) if values.len() == axes.len() => Ok(Some(i128::from(values[index]))),
        List::Known(_) => Err(Error::invalid("starts, ends, axes and steps must be of one length")),
        List::Absent => Ok(Some(1)),
        List::Unknown(_) => Ok(None),
    };
    let cut = |(index, axis): (usize, usize)| {
        let size = i128::from(sizes[axis]);
        let (start, count, step) =
            match (at(&starts, index)?, at(&ends, index)?, at(&steps, index)?) {
                (_, _, Some(0)) => return Err(Error::invalid("a step is 0")),
                (Some(start), Some(end), Some(step)) if size > 0 => {
                    let [start, end] = [start, end].map(|at| if at < 0 { at + size } else { at });
                    let (start, end) = match step > 0 {
                        true => (start.clamp(0, size), end.clamp(0, size)),
                        false => (start.clamp(0, size - 1), end.clamp(-1, size - 1)),
                    };
                    (
                        start as i64,
                        ((end - start + step - step.signum()) / step).max(0) as i64,
                        step as i64,
                    )
                }
                _ => (0, if size == 0 { 0 } else { UNKNOWN }, 1),
            };
        Ok(Cut { axis, start, count, step })
    };
    shape::axes(&axes, sizes.len())?
        .into_iter()
        .enumerate()
        .map(cut)
        .collect::<Result<_>>()
        .map(Some)
}

fn infer_slice(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let Some(cuts) = cuts(site)? else { return Type::of_rank(x.dtype, Some(x.shape.len())) };
    let mut sizes = Dims::from_slice(x.shape);
    cuts.iter().for_each(|cut| sizes[cut.axis] = cut.count);
    Type::one(x.dtype, sizes)
}

fn slice(site: &Site<'_>, layout: &Layout, _: &[Type]) -> Result<Layouts> {
    let cuts = cuts(site)?.unwrap_or_default();
    Ok(smallvec![cuts.iter().fold(layout.clone(), |layout, cut| {
        layout.sliced(cut.axis, cut.start, cut.count, cut.step)
    })])
}

fn infer_split(site: &Site<'_>) -> Result<Types> {
    let (x, axis, parts) = (site.input(0), site.axis()?, site.op.outputs);
    let whole = x.shape[axis];
    if site.op.get("num_outputs").is_some() && site.op.int("num_outputs") != parts as i64 {
        return Err(Error::invalid(format!(
            "num_outputs is {}, but there are {parts} outputs",
            site.op.int("num_outputs")
        )));
    }
    let sizes = match site.long_list(1)? {
        List::Known(sizes) => {
            let sum = sizes
                .iter()
                .try_fold(0_i64, |sum, &size| sum.checked_add(size).filter(|_| size >= 0));
            if sizes.len() != parts || sum.and_then(|sum| shape::unify(sum, whole)).is_none() {
                return Err(Error::invalid(format!(
                    "cannot split axis {axis} of {} into {parts} parts of {sizes:?}",
                    Shown(x.shape)
                )));
            }
            sizes
        }
        List::Absent if whole != UNKNOWN => {
            let each = whole.unsigned_abs().div_ceil(parts as u64) as i64;
            (0..parts as i64)
                .map(|part| (whole - part.saturating_mul(each)).clamp(0, each))
                .collect()
        }
        _ => Dims::from_elem(UNKNOWN, parts),
    };
    Ok(sizes.into_iter().map(|size| resized(x.dtype, x.shape, axis, size)).collect())
}

fn resized(dtype: DType, shape: &[i64], axis: usize, size: i64) -> Type {
    let mut shape = Dims::from_slice(shape);
    shape[axis] = size;
    Type { dtype, shape }
}

fn split(site: &Site<'_>, layout: &Layout, outputs: &[Type]) -> Result<Layouts> {
    let (axis, mut end) = (site.axis()?, 0);
    let part = |output: &Type| {
        end += output.shape[axis];
        layout.sliced(axis, end - output.shape[axis], output.shape[axis], 1)
    };
    Ok(outputs.iter().map(part).collect())
}

fn concat(site: &Site<'_>) -> Result<Types> {
    let (first, axis) = (site.input(0), site.axis()?);
    let mut joined = resized(site.dtype(Takes::Any)?, first.shape, axis, 0);
    for part in site.inputs.iter().flatten() {
        let mismatch = || {
            Error::invalid(format!(
                "cannot join {} and {} along axis {axis}",
                Shown(first.shape),
                Shown(part.shape)
            ))
        };
        if part.shape.len() != first.shape.len() {
            return Err(mismatch());
        }
        for (index, (size, &added)) in joined.shape.iter_mut().zip(part.shape).enumerate() {
            *size = match (index == axis, *size, added) {
                (true, UNKNOWN, _) | (true, _, UNKNOWN) => UNKNOWN,
                (true, ..) => size.checked_add(added).ok_or_else(mismatch)?,
                (false, ..) => shape::unify(*size, added).ok_or_else(mismatch)?,
            };
        }
    }
    Ok(smallvec![joined])
}
