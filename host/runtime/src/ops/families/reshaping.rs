//! Ops that keep their input's elements in order, and so need no kernel.

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    vec![
        Definition::composite("Identity", [data("input")], |_, _, inputs| {
            gives(Ok(required::<1>(inputs)[0]))
        })
        .untyped(),
        Definition::new("Reshape", 14, [data("data"), host("shape")], reshape, Action::Reshape)
            .attribute("allowzero", 0),
        Definition::new("Flatten", 11, [data("input")], flatten, Action::Reshape)
            .attribute("axis", 1),
        Definition::new(
            "Squeeze",
            13,
            [data("data"), host("axes").optional().attribute_before(13)],
            squeeze,
            Action::Reshape,
        ),
        Definition::new(
            "Unsqueeze",
            13,
            [data("data"), host("axes").attribute_before(13)],
            unsqueeze,
            Action::Reshape,
        ),
    ]
}

fn reshape(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let asked = match site.list(1)? {
        List::Known(asked) => asked,
        List::Unknown(rank) => return Type::of_rank(x.dtype, rank),
        List::Absent => return Type::of_rank(x.dtype, None),
    };
    let mismatch = || Error::invalid(format!("cannot reshape {} to {asked:?}", Shown(x.shape)));
    let (mut sizes, mut free) = (asked.clone(), None);
    for (axis, size) in sizes.iter_mut().enumerate() {
        match *size {
            0 if site.op.int("allowzero") == 0 => {
                *size = *x.shape.get(axis).ok_or_else(mismatch)?
            }
            -1 if free.replace(axis).is_none() => *size = 1,
            ..0 => return Err(mismatch()),
            _ => {}
        }
    }
    match (shape::product(x.shape), shape::product(&sizes), free) {
        (UNKNOWN, _, Some(axis)) | (_, UNKNOWN, Some(axis)) => sizes[axis] = UNKNOWN,
        (count, stated, Some(axis)) if stated != 0 && count % stated == 0 => {
            sizes[axis] = count / stated
        }
        (count, stated, None) if shape::unify(count, stated).is_some() => {}
        _ => return Err(mismatch()),
    }
    Type::one(x.dtype, sizes)
}

fn flatten(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let axis =
        if site.op.int("axis") == x.shape.len() as i64 { x.shape.len() } else { site.axis()? };
    Type::one(x.dtype, &around(x.shape, axis..x.shape.len())[..2])
}

fn squeeze(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let axes = match site.list(1)? {
        List::Known(axes) => shape::axes(&axes, x.shape.len())?,
        List::Absent if shape::is_known(x.shape) => {
            (0..x.shape.len()).filter(|&axis| x.shape[axis] == 1).collect()
        }
        List::Absent => return Type::of_rank(x.dtype, None),
        List::Unknown(count) => {
            return Type::of_rank(
                x.dtype,
                count.and_then(|count| x.shape.len().checked_sub(count)),
            );
        }
    };
    if let Some(axis) = axes.iter().find(|&&axis| shape::unify(x.shape[axis], 1).is_none()) {
        return Err(Error::invalid(format!(
            "cannot squeeze axis {axis} of {}: its size is not 1",
            Shown(x.shape)
        )));
    }
    Type::one(
        x.dtype,
        (0..x.shape.len())
            .filter(|axis| !axes.contains(axis))
            .map(|axis| x.shape[axis])
            .collect::<Dims>(),
    )
}

fn unsqueeze(site: &Site<'_>) -> Result<Types> {
    let x = site.input(0);
    let mut axes = match site.list(1)? {
        List::Known(axes) => shape::axes(&axes, x.shape.len() + axes.len())?,
        List::Unknown(count) => {
            return Type::of_rank(x.dtype, count.map(|count| x.shape.len() + count));
        }
        List::Absent => return Type::of_rank(x.dtype, None),
    };
    axes.sort_unstable();
    let mut sizes = Dims::from_slice(x.shape);
    axes.into_iter().for_each(|axis| sizes.insert(axis, 1));
    Type::one(x.dtype, sizes)
}
