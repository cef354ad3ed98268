//! DeformConv, a convolution in which data moves each tap of each window.

use super::convolution::{output_shape, per_channel};
use super::sampling::{channels_first, entry, length, sample, taps, zero_outside};
use super::windows::{Sliding, completed, filtering};
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let text = "X and W, as for Conv, with k spatial axes, at most 4; offset [N, offset_group × taps × k, sizes..]; \
                optional B [M]; optional mask [N, offset_group × taps, sizes..]; pads, as for MaxPool → \
                Y [N, M, sizes..]. Pixels outside X are 0, whatever X holds. An offset that is not finite may give any \
                result.";
    let inputs = [
        data("X"),
        data("W"),
        data("offset").meaning(Meaning::Coordinates),
        data("B").optional(),
        data("mask").optional(),
    ];
    let infer = |site: &Site<'_>| Type::one(site.dtype(Takes::Floats)?, deformed(site)?.0);
    let arrange = Arrange::With(|site, output| {
        let feed = |index| Feed::reshape(site.optional(index).map_or(&[], |input| input.shape));
        arrangement((0..5).map(feed).chain([Feed::Ints(deformed(site)?.1.pads)]), output)
    });
    vec![
        filtering(Definition::new("DeformConv", 19, inputs, infer, Action::Kernel(arrange, text)))
            .attribute("group", 1)
            .shown()
            .attribute("offset_group", 1)
            .shown()
            .lower(|b, op, inputs| {
                let complete = completed(op, &b.ty(required::<1>(inputs)[0])?.shape)?;
                (complete.attributes != op.attributes)
                    .then(|| b.apply(complete, inputs))
                    .transpose()
            })
            .decompose(by_gathering),
    ]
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

fn by_gathering(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, w, offset], dtype) = (required(inputs), b.takes(op, inputs, Takes::Floats)?);
    let regular = b.private_op(op, "regular", inputs).table(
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
    let read = b.single(parted).and_then(|parted| sample(b, parted, batch, axes, "Add"))?;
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
