//! Ops that take or give indices.

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let gather = "data [outer, n, inner]; indices [count], fixed as int64 → Y [outer, count, inner]. A negative index \
                  counts from the end. One out of range is an error or a fault.";
    let arrange = Arrange::With(|site, _| {
        let ([outer, n, inner], count) = (around_axis(site)?, shape::product(site.input(1).shape));
        arrangement(
            [Feed::reshape(&[outer, n, inner]), Feed::reshape(&[count])],
            &[outer, count, inner],
        )
    });
    let non_zero =
        "X, of rank at least 1 → Y [rank, count], fixed as int64. The kernel defines its output.";
    vec![
        Definition::new(
            "Gather",
            1,
            [data("data"), fixed("indices")],
            infer_gather,
            Action::Kernel(arrange, gather),
        )
        .numerics(|_| Numerics::Moves)
        .attribute("axis", 0)
        .lower(|b, op, inputs| {
            let [data, indices] = required(inputs);
            if b.dtype(indices)? != DType::I32 {
                return Ok(None);
            }
            let indices = b.cast(indices, DType::I64)?;
            b.apply(op.clone(), &[Some(data), Some(indices)]).map(Some)
        }),
        Definition::new(
            "NonZero",
            9,
            [data("X")],
            |site| {
                let sizes = site.input(0).shape;
                Type::one(
                    DType::I64,
                    &[sizes.len() as i64, if sizes.contains(&0) { 0 } else { UNKNOWN }][..],
                )
            },
            Action::Kernel(Arrange::AsIs, non_zero),
        )
        .numerics(|_| Numerics::Steps)
        .fixed_output()
        .lower(|b, _, inputs| {
            let [x] = required(inputs);
            if !b.ty(x)?.shape.is_empty() {
                return Ok(None);
            }
            // A scalar has one position or none, of no coordinates.
            let (zero, one) = (b.ints([0]), b.ints([1]));
            let vector = b.call("Reshape", &[x, one])?;
            let positions = b.call("NonZero", &[vector])?;
            gives(b.call("Slice", &[positions, zero, zero]))
        }),
    ]
}

fn infer_gather(site: &Site<'_>) -> Result<Types> {
    let (data, indices, axis) = (site.input(0), site.input(1), site.axis()?);
    if indices.dtype != DType::I64 {
        return Err(Error::invalid(format!(
            "indices must be int64 or int32, but are {}",
            indices.dtype
        )));
    }
    Type::one(data.dtype, [&data.shape[..axis], indices.shape, &data.shape[axis + 1..]].concat())
}
