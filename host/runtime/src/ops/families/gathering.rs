//! The relatives of Gather, which read at indices of other kinds.

use smallvec::smallvec;

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let elements = "data [outer, n, inner]; indices [outer, count, inner], fixed as int64 → Y, of the indices' shape, \
                    gathered along n. A negative index counts from the end. One out of range is an error or a fault.";
    let ravel = "indices [count, k], of int64; sizes [k], host-valued int64 → Y [count], the row-major position of each \
                 tuple in an array of those sizes. An index below 0 counts from the end if `negative` is 1. One out of \
                 range is an error or a fault. k may be 0.";
    let arrange_elements = Arrange::With(|site, output| {
        let axis = site.axis()?;
        let picked = around(output, axis..axis + 1);
        arrangement([Feed::reshape(&around_axis(site)?), Feed::reshape(&picked)], &picked)
    });
    let arrange_ravel = Arrange::With(|site, output| {
        let (count, k) = (shape::product(output), site.input(0).shape[output.len()]);
        arrangement([Feed::reshape(&[count, k]), Feed::reshape(&[k])], &[count])
    });
    let reversal = [data("input"), host("sequence_lens")];
    vec![
        Definition::new(
            "GatherElements",
            11,
            [data("data"), fixed("indices")],
            |site| {
                check_elements(site)
                    .and_then(|()| Type::one(site.input(0).dtype, site.input(1).shape))
            },
            Action::Kernel(arrange_elements, elements),
        )
        .numerics(|_| Numerics::Moves)
        .attribute("axis", 0)
        // Set once the data has been cut to the indices' extent on the other axes.
        .attribute("fitted", 0)
        .lower(fit_to_indices),
        Definition::new(
            "plugbay.Ravel",
            1,
            [data("indices"), host("sizes")],
            infer_ravel,
            Action::Kernel(arrange_ravel, ravel),
        )
        .attribute("negative", 1)
        .shown(),
        Definition::composite("GatherND", [data("data"), fixed("indices")], gather_tuples)
            .widened(|_, inputs| if_dtype(inputs, 1, |dtype| dtype == DType::I32, 29))
            .attribute("batch_dims", 0),
        Definition::composite("Compress", [data("input"), fixed("condition")], compress)
            .widened(bfloat16_since_28)
            .with("axis", Presence::Optional, 0),
        Definition::composite("ReverseSequence", reversal, reverse_sequences)
            .widened(bfloat16_since_28)
            .attribute("batch_axis", 1)
            .attribute("time_axis", 0),
    ]
}

/// The shape of the data within reach of indices that have one for each element.
pub(super) fn reach(site: &Site<'_>) -> Result<Dims> {
    let (data, indices, axis) = (site.input(0).shape, site.input(1).shape, site.axis()?);
    let fits = |at: usize| at == axis || data[at] == UNKNOWN || indices[at] <= data[at];
    if data.len() != indices.len() || !(0..data.len()).all(fits) {
        let (data, indices) = (Shown(data), Shown(indices));
        return Err(Error::invalid(format!(
            "the indices {indices} must have the rank of the data {data}, and be no larger except along axis {axis}"
        )));
    }
    Ok((0..data.len()).map(|at| if at == axis { data[at] } else { indices[at] }).collect())
}

fn check_elements(site: &Site<'_>) -> Result<()> {
    site.expect_shape(0, &reach(site)?)
}

fn fit_to_indices(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [mut data, indices] = required(inputs);
    if op.int("fitted") != 0 && b.dtype(indices)? == DType::I64 {
        return Ok(None);
    }
    let (indices, reached) = (b.indices("indices", indices)?, b.inspect(op, inputs, reach)?);
    if !shape::is_known(&reached) || reached != b.ty(data)?.shape {
        data = b.private_op(op, "crop", &[Some(data), Some(indices)]).view(
            |site| Type::one(site.input(0).dtype, reach(site)?),
            |_, layout, types| {
                let sizes = types[0].shape.iter().enumerate();
                Ok(smallvec![
                    sizes.fold(layout.clone(), |layout, (axis, &size)| layout
                        .sliced(axis, 0, size, 1))
                ])
            },
        )?;
    }
    let attributes = [("axis", op.int("axis").into()), ("fitted", 1.into())];
    gives(b.call_with("GatherElements", &[data, indices], &attributes))
}

fn infer_ravel(site: &Site<'_>) -> Result<Types> {
    let (indices, sizes) = (site.input(0), site.input(1));
    match indices.shape.split_last() {
        Some((&k, tuples)) if [indices.dtype, sizes.dtype] == [DType::I64; 2] => {
            site.expect_shape(1, &[k]).and_then(|()| Type::one(DType::I64, tuples))
        }
        _ => Err(Error::invalid("indices and sizes must be int64, with at least one dimension")),
    }
}

/// Indices into an axis of `x`, checked. A negative one counts from the end, or else is refused.
pub(super) fn checked(
    b: &mut Builder<'_>,
    indices: Value,
    (x, axis): Axis,
    negative: bool,
) -> Result<Value> {
    let inputs = [b.with_axes(indices, b.rank_of(indices)?, 1)?, b.extent(x, axis)?];
    b.call_with("plugbay.Ravel", &inputs, &[("negative", i64::from(negative).into())])
}

/// The sizes of input `data` that are batches, that the tuples of input 1 index, and that they
/// leave whole; unless the length of a tuple is unknown. The step is given the number of batch axes.
pub(super) fn indexed<'a>(site: &Site<'a>, data: usize) -> Result<Option<[&'a [i64]; 3]>> {
    let (data, indices, batch) =
        (site.input(data).shape, site.input(1).shape, site.numbers()[0] as usize);
    let k = indices.last().copied().unwrap_or(0);
    if batch >= indices.len()
        || batch > data.len()
        || k > (data.len() - batch) as i64
        || (0..batch).any(|axis| shape::unify(data[axis], indices[axis]).is_none())
    {
        let batches =
            if batch == 0 { String::new() } else { format!(", after {batch} shared batch axes") };
        let (data, indices) = (Shown(data), Shown(indices));
        return Err(Error::invalid(format!(
            "the last axis of the indices {indices} must hold coordinates in the data {data}{batches}"
        )));
    }
    Ok(usize::try_from(k)
        .ok()
        .map(|k| [&data[..batch], &data[batch..batch + k], &data[batch + k..]]))
}

/// The data as a matrix, and the row of it that each tuple of indices names within its batch.
pub(super) fn as_rows(
    b: &mut Builder<'_>,
    op: &Op,
    [data, indices]: [Value; 2],
    batch: usize,
) -> Result<[Value; 2]> {
    let inputs = &[Some(data), Some(indices)];
    let matrix = b.private_op(op, "matrix", inputs).given([batch]).reshape(|site| {
        let Some([batch, rows, row]) = indexed(site, 0)? else {
            return site.reshaped(&[UNKNOWN; 2]);
        };
        site.reshaped(&[shape::product(&[batch, rows].concat()), shape::product(row)])
    })?;
    let sizes = b.private_op(op, "sizes", inputs).given([batch]).table(
        |site| Type::one(DType::I64, &[site.input(1).shape.last().copied().unwrap_or(0)][..]),
        |site| {
            Ok(indexed(site, 0)?
                .filter(|parts| shape::is_known(parts[1]))
                .map(|parts| Array::vector(parts[1])))
        },
    )?;
    Ok([matrix, b.call("plugbay.Ravel", &[indices, sizes])?])
}

fn gather_tuples(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [data, indices] = required(inputs);
    let indices = b.indices("indices", indices)?;
    let batch = usize::try_from(op.int("batch_dims"))
        .map_err(|_| Error::invalid("the attribute batch_dims must not be negative"))?;
    let inputs = &[Some(data), Some(indices)];
    let [matrix, mut rows] = as_rows(b, op, [data, indices], batch)?;
    if batch > 0 {
        let starts = b.private_op(op, "starts", inputs).given([batch]).table(
            |site| Type::one(DType::I64, &site.input(1).shape[..site.numbers()[0] as usize]),
            |site| match indexed(site, 0)? {
                Some([batch, rows, _]) if site.is_settled() => {
                    tabulate(batch, |at| at * shape::product(rows))
                }
                _ => Ok(None),
            },
        )?;
        rows = formula!(b, Add(rows, { b.with_axes(starts, batch, b.rank_of(rows)? - batch)? }))?;
    }
    let gathered = formula!(b, Gather(matrix, rows))?;
    gives(b.private_op(op, "result", inputs).of(gathered).given([batch]).reshape(|site| {
        let (Some([_, _, row]), [tuples @ .., _]) = (indexed(site, 2)?, site.input(1).shape) else {
            return Ok(Types::new());
        };
        site.reshaped(&[tuples, row].concat())
    }))
}

fn compress(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, condition] = required(inputs);
    let (ty, rank) = (b.ty(condition)?, b.rank_of(x)?);
    if ty.dtype != DType::BOOL || ty.shape.len() != 1 {
        return Err(Error::invalid(format!("the condition must be a list of bool, but is {ty}")));
    }
    let (x, axis) = match op.get("axis") {
        Some(_) => (x, shape::axis(op.int("axis"), rank)?),
        None => (b.merge(x, &[rank])?, 0),
    };
    let chosen = formula!(b, Squeeze(NonZero(condition), { b.ints([0]) }))?;
    gives(b.along("Gather", &[x, chosen], axis))
}

fn reverse_sequences(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let rank = b.rank_of(x)?;
    if rank < 2 || !matches!([op.int("batch_axis"), op.int("time_axis")], [0, 1] | [1, 0]) {
        return Err(Error::invalid(
            "batch_axis and time_axis must be the first two axes of the input",
        ));
    }
    let infer = |site: &Site<'_>| {
        let sizes = site.input(0).shape;
        site.expect_shape(1, &[sizes[site.op.int("batch_axis") as usize]])?;
        Type::one(DType::I64, &sizes[..2])
    };
    let sources = b.private_op(op, "sources", inputs).table(infer, |site| {
        let (sizes, time) = (&site.input(0).shape[..2], site.op.int("time_axis") as usize);
        let (List::Known(lengths), true) = (site.long_list(1)?, shape::is_known(sizes)) else {
            return Ok(None);
        };
        if let Some(length) = lengths.iter().find(|length| !(0..=sizes[time]).contains(length)) {
            let most = sizes[time];
            return Err(Error::invalid(format!(
                "a sequence's length is {length}, but must be from 0 to {most}"
            )));
        }
        tabulate(sizes, |at| {
            let mut place = [at / sizes[1], at % sizes[1]];
            let length = lengths[place[1 - time] as usize];
            if place[time] < length {
                place[time] = length - 1 - place[time];
            }
            place[0] * sizes[1] + place[1]
        })
    })?;
    let rows = b.merge(x, &[vec![2], vec![1; rank - 2]].concat())?;
    gives(formula!(b, Gather(rows, sources)))
}
