//! Ops that rearrange an image's pixels, or choose among its boxes.

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let blocks = |name, lower| {
        (Definition::composite(name, [data("input")], lower).with(
            "blocksize",
            Presence::Required,
            0,
        ))
        .attribute("mode", "DCR")
        .complete(|op| match op.int("blocksize") {
            1..0x8000_0000 => op.choice("mode", &["DCR", "CRD"]).map(drop),
            size => Err(Error::invalid(format!("blocksize is {size}, but must be positive"))),
        })
    };
    let suppression = "boxes [batch, n, 4], scores [batch, classes, n]; the most boxes for a class, the overlap above which \
                       a box is suppressed, and optionally the score that a box must exceed, each one host-valued number → \
                       Y [count, 3], fixed as int64: a batch, a class and a box, in order of those and of falling score. \
                       The kernel defines its output.";
    let limits = ["max_output_boxes_per_class", "iou_threshold", "score_threshold"]
        .map(|name| host(name).optional());
    let inputs =
        [&[data("boxes").meaning(Meaning::Coordinates), data("scores")], &limits[..]].concat();
    vec![
        blocks("DepthToSpace", depth_to_space),
        blocks("SpaceToDepth", space_to_depth).attribute_since("mode", 28),
        (Definition::composite(
            "CenterCropPad",
            [data("input_data"), host("shape")],
            center_crop_pad,
        ))
        .with("axes", Presence::Optional, Attribute::Ints(vec![])),
        (Definition::new(
            "NonMaxSuppression",
            11,
            inputs,
            infer_suppression,
            Action::Kernel(Arrange::AsIs, suppression),
        ))
        .fixed_output()
        .attribute("center_point_box", 0)
        .shown()
        .lower(|b, op, inputs| {
            if (2..4).all(|index| optional(inputs, index).is_some()) {
                return Ok(None);
            }
            let most = optional(inputs, 2).unwrap_or_else(|| b.ints([0]));
            let overlap = optional(inputs, 3).unwrap_or_else(|| b.constant(Array::scalar(0.0_f32)));
            b.apply(
                op.clone(),
                &[inputs[0], inputs[1], Some(most), Some(overlap), optional(inputs, 4)],
            )
            .map(Some)
        }),
    ]
}

/// The sizes of `[N, C, H, W]`, each divided by its divisor.
fn divided(site: &Site<'_>, divisors: [i64; 4]) -> Result<Dims> {
    let x = site.input(0).shape;
    if x.len() != 4 || x.iter().zip(divisors).any(|(&size, by)| size != UNKNOWN && size % by != 0) {
        return Err(Error::invalid(format!(
            "the input must be [N, C, H, W], in multiples of {divisors:?}, but is {}",
            Shown(x)
        )));
    }
    Ok(x.iter()
        .zip(divisors)
        .map(|(&size, by)| if size == UNKNOWN { size } else { size / by })
        .collect())
}

fn is_depth_last(op: &Op) -> bool {
    op.choice("mode", &["DCR"]).is_ok()
}

fn depth_to_space(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let blocks = b.private_op(op, "blocks", inputs).reshape(|site| {
        let size = site.op.int("blocksize");
        let x = divided(site, [1, size * size, 1, 1])?;
        let depth = if is_depth_last(site.op) { [size, size, x[1]] } else { [x[1], size, size] };
        site.reshaped(&[&x[..1], &depth, &x[2..]].concat())
    })?;
    let spread = b.permuted(
        blocks,
        if is_depth_last(op) { [0, 3, 4, 1, 5, 2] } else { [0, 1, 4, 2, 5, 3] },
    )?;
    gives(b.merge(spread, &[1, 1, 2, 2]))
}

fn space_to_depth(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let blocks = b.private_op(op, "blocks", inputs).reshape(|site| {
        let size = site.op.int("blocksize");
        divided(site, [1, 1, size, size])
            .and_then(|x| site.reshaped(&[x[0], x[1], x[2], size, x[3], size]))
    })?;
    let stacked = b.permuted(
        blocks,
        if is_depth_last(op) { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] },
    )?;
    gives(b.merge(stacked, &[1, 3, 1, 1]))
}

/// An odd difference is cropped or padded more at the end.
fn center_crop_pad(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let rank = b.rank_of(x)?;
    let axes = b.ints(op.ints("axes").map_or_else(|| (0..rank as i64).collect(), Vec::from));
    let wanted = b.private_op(op, "shape", &[inputs[1], Some(axes)]).reshape(|site| {
        site.expect_shape(0, site.input(1).shape).and_then(|()| site.unchanged())
    })?;
    let wanted = b.indices("shape", wanted)?;
    let total = formula!(b, Sub(wanted, Gather(Shape(x), axes)))?;
    let sides = [formula!(b, Div(total, 2.0))?, formula!(b, Sub(total, Div(total, 2.0)))?];
    let pads = b.along("Concat", &sides, 0)?;
    b.apply(
        Op::new::<&str>(crate::ops::builtin("Pad"), &[], 1)?,
        &[Some(x), Some(pads), None, Some(axes)],
    )
    .map(Some)
}

fn infer_suppression(site: &Site<'_>) -> Result<Types> {
    site.dtype(Takes::Floats)?;
    site.expect_shape(0, &[UNKNOWN, UNKNOWN, 4])?;
    let boxes = site.input(0).shape;
    site.expect_shape(1, &[boxes[0], UNKNOWN, boxes[1]])?;
    let floats = &[DType::F32, DType::F64][..];
    for (index, dtypes) in [(2, &[DType::I64][..]), (3, floats), (4, floats)] {
        let dtype = dtypes[0];
        if site.optional(index).is_some_and(|limit| {
            !dtypes.contains(&limit.dtype) || shape::unify(shape::product(limit.shape), 1).is_none()
        }) {
            return Err(Error::invalid(format!(
                "{} must be a single {dtype}",
                site.op.definition.inputs[index].name
            )));
        }
    }
    Type::one(DType::I64, &[if site.input(1).shape.contains(&0) { 0 } else { UNKNOWN }, 3][..])
}
