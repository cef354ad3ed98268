//! The positions that MaxPool chose, and MaxUnpool, which puts values back at them.

use smallvec::smallvec;

use super::scattering::scatter;
use super::windows::{Sliding, geometry, pooling, unfold};
use super::*;

/// Stands for the padding among positions, and is greater than them all.
const NOWHERE: f64 = (1_u64 << 62) as f64;

pub(super) fn ops() -> Vec<Definition> {
    let inputs = [data("X"), fixed("I"), host("output_shape").optional()];
    let text = "X, pads, as for MaxPool → Y [N, C, spatial..], fixed as int64: the row-major position in all of X of \
                the first greatest element of each window. NaN is the greatest. A window with no element of X gives −1.";
    let infer = |site: &Site<'_>| {
        let x = site.input(0).shape;
        let sliding = site.dtype(Takes::Numbers).and_then(|_| Sliding::of(site.op, x, None))?;
        Type::one(DType::I64, sliding.output(x[0], x[1]))
    };
    let arrange = Arrange::With(|site, output| {
        let x = site.input(0).shape;
        arrangement([Feed::reshape(x), Feed::Ints(Sliding::of(site.op, x, None)?.pads)], output)
    });
    let action = Action::Kernel(arrange, text);
    vec![
        pooling(Definition::new("plugbay.ArgMaxPool", 1, [data("X")], infer, action))
            .fixed_output()
            .decompose(by_comparing),
        pooling(Definition::composite("MaxUnpool", inputs, max_unpool)),
    ]
}

/// Adds another pool, with the windows of `op`.
fn pool(b: &mut Builder<'_>, name: &str, op: &Op, x: Value) -> Result<Value> {
    b.call_with(
        name,
        &[x],
        &[geometry(op), vec![("ceil_mode", op.int("ceil_mode").into())]].concat(),
    )
}

/// The numbers from 0 on, in row-major order, in the shape of `x`.
fn numbered(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let count = b.call("Size", &[x])?;
    b.counting(count, 0).and_then(|numbers| b.shaped_as(numbers, x))
}

/// A MaxPool that also gives the first position of each window that holds its result.
pub(super) fn with_indices(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    if op.outputs == 1 {
        return Ok(None);
    }
    let [x] = required(inputs);
    let (y, rank) = (pool(b, "MaxPool", op, x)?, b.rank_of(x)?);
    let mut indices = pool(b, "plugbay.ArgMaxPool", op, x)?;
    if op.int("storage_order") != 0 {
        // Each coordinate, from the last, moves from the row-major position to the column-major one.
        let (mut rest, mut within, mut area) = (indices, b.number(indices, 0.0)?, None);
        for axis in (2..rank).rev() {
            // An empty axis has no position to divide.
            let size = formula!(b, Max({ b.extent(x, axis)? }, 1.0))?;
            within = formula!(b, Add(Mul(within, size), Mod(rest, size)))?;
            rest = formula!(b, Div(rest, size))?;
            area = Some(area.map_or(Ok(size), |area| formula!(b, Mul(area, size)))?);
        }
        let area = area.expect("a pool has a spatial axis");
        indices = formula!(b, Where(Less(indices, 0.0), indices, Add(Mul(rest, area), within)))?;
    }
    Ok(Some(smallvec![y, indices]))
}

fn by_comparing(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let (y, rank, positions) = (pool(b, "MaxPool", op, x)?, b.rank_of(x)?, numbered(b, x)?);
    let (values, positions) =
        (unfold(b, op, (x, None), [0.0; 2])?, unfold(b, op, (positions, None), [NOWHERE; 2])?);
    let (greatest, window) =
        (b.with_axes(y, 2, rank - 2)?, b.ints((2..rank as i64).collect::<Vec<_>>()));
    let candidates = formula!(
        b,
        Where(Or(Equal(values, greatest), Not(Equal(values, values))), positions, NOWHERE)
    )?;
    let first = b.call_with("ReduceMin", &[candidates, window], &[("keepdims", 0.into())])?;
    gives(formula!(b, Where(Equal(first, NOWHERE), { -1.0 }, first)))
}

fn unpooled(site: &Site<'_>) -> Result<Types> {
    let (x, op) = (site.input(3).shape, site.op);
    let [kernel, strides, dilations, pads] = ["kernel_shape", "strides", "dilations", "pads"]
        .map(|name| op.ints(name).unwrap_or_default());
    if x.len() != kernel.len() + 2 {
        return Err(Error::invalid(format!(
            "a window of {kernel:?} needs an input of rank {}, not {}",
            kernel.len() + 2,
            Shown(x)
        )));
    }
    site.expect_shape(1, x)?;
    site.expect_shape(2, &[x.len() as i64])?;
    let size = |axis: usize| match x[2 + axis] {
        UNKNOWN => None,
        count => Some((count - 1).saturating_mul(strides[axis]).saturating_add(
            (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[kernel.len() + axis],
        )),
    };
    let sizes: Vec<_> = match site.list(2)? {
        List::Known(sizes) => sizes.into_iter().map(Some).collect(),
        List::Unknown(_) => vec![None; x.len()],
        List::Absent => x[..2]
            .iter()
            .map(|&size| (size != UNKNOWN).then_some(size))
            .chain((0..kernel.len()).map(size))
            .collect(),
    };
    if sizes.iter().flatten().any(|&size| size < 0) {
        return Err(Error::invalid("the output would have a negative size"));
    }
    Type::one(
        site.input(0).dtype,
        sizes.into_iter().map(|size| size.unwrap_or(UNKNOWN)).collect::<Dims>(),
    )
}

fn max_unpool(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, indices] = required(inputs);
    let (zero, rank) = (b.number(x, 0.0)?, b.rank_of(x)?);
    let zeros = (b.private_op(op, "zeros", inputs).of(zero))
        .view(unpooled, |_, zero, types| Ok(smallvec![zero.broadcast(&types[0].shape)]))?;
    let [flat, indices, x] = [zeros, indices, x].map(|value| b.merge(value, &[rank]));
    let filled = scatter(b, [flat?, indices?, x?], 0, "none")?;
    gives(b.shaped_as(filled, zeros))
}
