//! Ops that write at indices. All come down to `plugbay.Scatter`, the mirror of Gather.

use super::functions::is_finite;
use super::gathering::{as_rows, checked, indexed, reach};
use super::*;

const REDUCTIONS: &[&str] = &["none", "add", "mul", "max", "min", "mean"];

pub(super) fn ops() -> Vec<Definition> {
    let text = "data [outer, n, inner]; indices [count], fixed as int64; updates [outer, count, inner] → Y, the data with \
                each update written at its index. The reduction is `add`, `mul`, `max` or `min`, in any order; or `none`, \
                where any one update to an element stands. Indices are as Gather's, and count may be 0.";
    let arrange = Arrange::With(|site, _| {
        let (sizes, count) = (around_axis(site)?, shape::product(site.input(1).shape));
        arrangement([&sizes[..], &[count], &[sizes[0], count, sizes[2]]].map(Feed::reshape), &sizes)
    });
    let inputs = || [data("data"), fixed("indices"), data("updates")];
    let cache = [data("past_cache"), data("update"), host("write_indices").optional()];
    vec![
        Definition::new("plugbay.Scatter", 1, inputs(), infer, Action::Kernel(arrange, text))
            .numerics(|op| match op.choice("reduction", &["none", "max", "min"]) {
                Ok(_) => Numerics::Moves,
                Err(_) => Numerics::Computes,
            })
            .attribute("axis", 0)
            .attribute("reduction", "none")
            .shown()
            .lower(lower),
        Definition::composite("ScatterND", inputs(), at_tuples)
            .widened(|op, inputs| {
                if_dtype(inputs, 1, |it| it == DType::I32, 29).or(mean_since(op, inputs))
            })
            .attribute("reduction", "none"),
        Definition::composite("ScatterElements", inputs(), at_elements)
            .widened(mean_since)
            .attribute("axis", 0)
            .attribute("reduction", "none"),
        Definition::composite("Scatter", inputs(), |b, op, inputs| {
            gives(b.call_with(
                "ScatterElements",
                &required::<3>(inputs),
                &[("axis", op.int("axis").into())],
            ))
        })
        .traced(Traced::As("ScatterElements"))
        .attribute("axis", 0),
        Definition::composite("TensorScatter", cache, into_cache)
            .since(24)
            .attribute("axis", -2)
            .attribute("mode", "linear"),
    ]
}

pub(super) fn scatter(
    b: &mut Builder<'_>,
    inputs: [Value; 3],
    axis: usize,
    reduction: &str,
) -> Result<Value> {
    b.call_with(
        "plugbay.Scatter",
        &inputs,
        &[("axis", (axis as i64).into()), ("reduction", reduction.into())],
    )
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let (data, axis) = (site.input(0).shape, site.axis()?);
    site.expect_shape(2, &[&data[..axis], site.input(1).shape, &data[axis + 1..]].concat())?;
    Type::one(site.dtype(Takes::Any)?, data)
}

/// Leaves kernels only `int64` indices, no mean, and no arithmetic on bools.
fn lower(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([data, given, updates], reduction) =
        (required(inputs), op.choice("reduction", REDUCTIONS)?);
    let (indices, axis) =
        (b.indices("indices", given)?, b.inspect(op, inputs, |site| site.axis())?);
    let dtype =
        b.takes(op, inputs, if reduction == "mean" { Takes::Numbers } else { Takes::Any })?;
    let (wide, reduction) = match (dtype, reduction) {
        (DType::BOOL, "add" | "max") => (DType::U8, "max"),
        (DType::BOOL, "mul" | "min") => (DType::U8, "min"),
        (DType::U64, "mean") => (dtype, reduction),
        (_, "mean") => (if dtype.is_float() { DType::F64 } else { DType::I64 }, reduction),
        _ if indices == given => return Ok(None),
        _ => (dtype, reduction),
    };
    let inputs = [b.cast(data, wide)?, indices, b.cast(updates, wide)?];
    let y = if reduction == "mean" {
        mean(b, inputs, axis)?
    } else {
        scatter(b, inputs, axis, reduction)?
    };
    gives(b.cast(y, dtype))
}

/// The mean of each element and its updates, rounded down for integers, even if their sum overflows.
fn mean(b: &mut Builder<'_>, [data, indices, updates]: [Value; 3], axis: usize) -> Result<Value> {
    let dtype = b.dtype(data)?;
    let sum =
        |b: &mut Builder<'_>, data, updates| scatter(b, [data, indices, updates], axis, "add");
    let ones = [b.filled(data, dtype, 1.0)?, b.filled(updates, dtype, 1.0)?];
    let counts = sum(b, ones[0], ones[1])?;
    let shares = b.along("Gather", &[counts, indices], axis)?;
    if dtype.is_float() {
        let plain = formula!(b, Div({ sum(b, data, updates)? }, counts))?;
        let parts = [formula!(b, Div(data, counts))?, formula!(b, Div(updates, shares))?];
        return formula!(
            b,
            Where({ is_finite(b, plain)? }, plain, { sum(b, parts[0], parts[1])? })
        );
    }
    let mut divide = |x, by| -> Result<_> {
        let (quotient, rest) = (formula!(b, Div(x, by))?, formula!(b, Mod(x, by))?);
        let rounded_up = formula!(b, Less(x, Mul(quotient, by)))?;
        Ok((formula!(b, Sub(quotient, { b.cast(rounded_up, dtype)? }))?, rest))
    };
    let (own, added) = (divide(data, counts)?, divide(updates, shares)?);
    formula!(b, Add({ sum(b, own.0, added.0)? }, Div({ sum(b, own.1, added.1)? }, counts)))
}

fn at_tuples(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [data, indices, updates] = required(inputs);
    let indices = b.indices("indices", indices)?;
    let [matrix, rows] = as_rows(b, op, [data, indices], 0)?;
    let step = b.private_op(op, "updates", &[data, indices, updates].map(Some));
    let updates = step.of(updates).given([0]).reshape(|site| {
        let (row, tuples) = (indexed(site, 3)?.map(|parts| parts[2]), site.input(1).shape);
        let tuples = &tuples[..tuples.len() - 1];
        row.map_or(Ok(()), |row| site.expect_shape(2, &[tuples, row].concat()))?;
        site.reshaped(&[tuples, &[row.map_or(UNKNOWN, shape::product)]].concat())
    })?;
    let y = scatter(b, [matrix, rows, updates], 0, op.choice("reduction", REDUCTIONS)?)?;
    gives(b.shaped_as(y, data))
}

fn at_elements(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [data, indices, updates] = required(inputs);
    let (axis, rank) =
        (b.inspect(op, inputs, |site| reach(site).and(site.axis()))?, b.rank_of(data)?);
    let indices = b.indices("indices", indices)?;
    let flat = b.private_op(op, "flat", inputs).reshape(|site| {
        site.expect_shape(2, site.input(1).shape).and(reach(site))?;
        site.reshaped(&[shape::product(site.input(0).shape)])
    })?;
    // Horner's rule, in which the coordinates before the axis stay as small as they broadcast.
    let mut offsets = b.number(indices, 0.0)?;
    for at in 0..rank {
        let coordinate = if at == axis {
            checked(b, indices, (data, axis), true)?
        } else {
            b.positions(indices, at)?
        };
        offsets = formula!(b, Add(Mul(offsets, { b.extent(data, at)? }), coordinate))?;
    }
    let y = scatter(b, [flat, offsets, updates], 0, op.choice("reduction", REDUCTIONS)?)?;
    gives(b.shaped_as(y, data))
}

fn into_cache(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [cache, update] = required(inputs);
    let (axis, rank) = (b.inspect(op, inputs, |site| site.axis())?, b.rank_of(cache)?);
    if axis == 0 {
        return Err(Error::invalid("the attribute axis must not be the batch, axis 0"));
    }
    let infer = |site: &Site<'_>| {
        let (axis, mut sizes) = (site.axis()?, Dims::from_slice(site.input(0).shape));
        sizes[axis] = UNKNOWN;
        site.expect_shape(1, &sizes).and(site.expect_shape(2, &sizes[..1]))?;
        Type::one(DType::I64, &site.input(1).shape[..=axis])
    };
    let rows = b.private_op(op, "rows", inputs).table(infer, cache_rows)?;
    let matrix = b.merge(cache, &[vec![axis + 1], vec![1; rank - 1 - axis]].concat())?;
    let y = scatter(b, [matrix, rows, update], 0, "none")?;
    gives(b.shaped_as(y, cache))
}

/// The row of the cache that each row of the update goes to.
fn cache_rows(site: &Site<'_>) -> Result<Option<Array>> {
    let circular = site.op.choice("mode", &["linear", "circular"])? == "circular";
    if !site.is_settled() {
        return Ok(None);
    }
    let (axis, sizes) = (site.axis()?, site.input(1).shape);
    let (room, length, lines) =
        (site.input(0).shape[axis], sizes[axis], shape::product(&sizes[1..axis]));
    let starts =
        if let List::Known(starts) = site.long_list(2)? { starts } else { Dims::from_elem(0, 1) };
    let fits = |start: i64| length <= room && (circular || (0..=room - length).contains(&start));
    if let Some(start) = starts.iter().find(|&&start| !fits(start)) {
        return Err(Error::invalid(format!(
            "an update of length {length} at index {start} does not fit a cache of length {room}"
        )));
    }
    tabulate(&sizes[..=axis], |at| {
        let line = at / length;
        let start = starts[(line / lines) as usize % starts.len()].rem_euclid(room);
        line * room + (start + at % length) % room
    })
}

fn mean_since(op: &Op, _: &[Option<Type>]) -> Option<i64> {
    op.choice("reduction", &["mean"]).is_ok().then_some(29)
}
