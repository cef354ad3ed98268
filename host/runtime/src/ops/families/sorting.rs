//! Ops that put elements in order: TopK and Unique.

use smallvec::smallvec;

use super::scattering::scatter;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let top = "X [outer, n, inner]; k [1], host-valued int64 → Y [outer, k, inner], fixed as int64: the indices of the k \
               largest or smallest, in order. Ties go to the lower index, and NaN is the largest.";
    let rank = "X [n, width] → Y [n], fixed as int64: how many distinct rows sort before each row. All NaNs are equal, \
                and the largest. The width may be 0.";
    let arrange = Arrange::With(|site, output| {
        let ([outer, n, inner], k) = (around_axis(site)?, output[site.axis()?]);
        arrangement(
            [Feed::reshape(&[outer, n, inner]), Feed::Ints(smallvec![k])],
            &[outer, k, inner],
        )
    });
    let infer_rank = |site: &Site<'_>| {
        site.expect_shape(0, &[UNKNOWN; 2])?;
        Type::one(DType::I64, &site.input(0).shape[..1])
    };
    vec![
        Definition::new(
            "plugbay.ArgTopK",
            1,
            [data("X"), host("K")],
            infer_top,
            Action::Kernel(arrange, top),
        )
        .numerics(|_| Numerics::Steps)
        .fixed_output()
        .attribute("axis", -1)
        .attribute("largest", 1)
        .shown(),
        Definition::composite("TopK", [data("X"), host("K").optional()], top_k)
            .widened(|_, inputs| if_dtype(inputs, 0, |dtype| dtype == DType::BF16, 24))
            .outputs(2)
            .attribute("axis", -1)
            .attribute("largest", 1)
            .attribute("sorted", 1)
            .with("k", Presence::Optional, 0)
            // ONNX requires the indices, and the gradient reads them.
            .complete(|op| {
                op.outputs = 2;
                Ok(())
            }),
        Definition::new(
            "plugbay.DenseRank",
            1,
            [data("X")],
            infer_rank,
            Action::Kernel(Arrange::AsIs, rank),
        )
        .fixed_output(),
        Definition::composite("Unique", [data("X")], unique)
            .widened(bfloat16_since_28)
            .outputs(4)
            .with("axis", Presence::Optional, 0)
            .attribute("sorted", 1),
    ]
}

fn infer_top(site: &Site<'_>) -> Result<Types> {
    site.dtype(Takes::Numbers)?;
    let (axis, mut sizes) = (site.axis()?, Dims::from_slice(site.input(0).shape));
    sizes[axis] = match (site.integer(1)?, sizes[axis]) {
        (Some(k), n) if k < 0 || (k > n && n != UNKNOWN) => {
            let sizes = Shown(&sizes);
            return Err(Error::invalid(format!(
                "cannot take {k} elements along axis {axis} of {sizes}"
            )));
        }
        (k, _) => k.unwrap_or(UNKNOWN),
    };
    Type::one(DType::I64, sizes)
}

fn top_k(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    // Before opset 10, K was an attribute.
    let k = optional(inputs, 1).or_else(|| op.get("k").map(|_| b.ints([op.int("k")])));
    let k = k.ok_or_else(|| Error::invalid("input 1 (K) is missing"))?;
    let [axis, largest] = ["axis", "largest"].map(|name| (name, Attribute::from(op.int(name))));
    let indices = b.call_with("plugbay.ArgTopK", &[x, k], &[axis.clone(), largest])?;
    let values = b.call_with("GatherElements", &[x, indices], &[axis, ("fitted", 1.into())])?;
    Ok(Some(smallvec![values, indices]))
}

/// The indices that put the last axis in rising order, with ties as they stood.
pub(super) fn sorting_order(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let all = b.extent(x, b.rank_of(x)? - 1)?;
    b.call_with("plugbay.ArgTopK", &[x, all], &[("largest", 0.into())])
}

fn unique(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let (x, axis) = match op.get("axis") {
        Some(_) => (x, shape::axis(op.int("axis"), b.rank_of(x)?)?),
        None => (b.merge(x, &[b.rank_of(x)?])?, 0),
    };
    let rank = b.rank_of(x)?;
    let rows = b.permuted(x, [axis].into_iter().chain((0..rank).filter(|&other| other != axis)))?;
    let rows = b.merge(rows, &[1, rank - 1])?;
    // Rows that are equal make a group. There is room for as many groups as rows.
    let groups = b.call("plugbay.DenseRank", &[rows])?;
    let [zeros, ones, past] =
        [0.0, 1.0, f64::MAX].map(|number| b.filled(groups, DType::I64, number));
    let (zeros, positions) = (zeros?, b.positions(groups, 0)?);
    let counts = scatter(b, [zeros, groups, ones?], 0, "add")?;
    let firsts = scatter(b, [past?, groups, positions], 0, "min")?;
    let mut order = formula!(b, Squeeze(NonZero(counts), { b.ints([0]) }))?;
    let mut inverse = groups;
    if op.int("sorted") == 0 {
        let used = formula!(b, Gather(firsts, order))?;
        let places = order;
        order = sorting_order(b, used)?;
        inverse = formula!(b, Gather({ scatter(b, [zeros, order, places], 0, "none")? }, groups))?;
    }
    let (firsts, counts) =
        (formula!(b, Gather(firsts, order))?, formula!(b, Gather(counts, order))?);
    Ok(Some(smallvec![b.along("Gather", &[x, firsts], axis)?, firsts, inverse, counts]))
}
