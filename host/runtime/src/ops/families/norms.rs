//! The reductions that sum a function of each element: norms, and logarithms of sums.

use super::functions::is_finite;
use super::reduction::reducing;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    // Kernels see only floats.
    let norm = |name| {
        reducing(name, 18, |site| reduction::infer(site, Takes::Numbers)).decompose(reduce).lower(
            |b, op, inputs| match b.dtype(required::<1>(inputs)[0])?.is_float() {
                true => Ok(None),
                false => reduce(b, op, inputs),
            },
        )
    };
    let logarithm = |name| {
        let inputs = [data("data"), host("axes").optional().attribute_before(18)];
        (Definition::composite(name, inputs, reduce).attribute("keepdims", 1))
            .attribute("noop_with_empty_axes", 0)
    };
    let norms = ["ReduceL1", "ReduceL2", "ReduceSumSquare"]
        .map(|name| norm(name).numerics(|_| Numerics::Sums));
    norms.into_iter().chain(["ReduceLogSum", "ReduceLogSumExp"].map(logarithm)).collect()
}

/// A divisor that brings a group whose greatest size is `peak` near 1, so its squares are in range.
pub(super) fn scale(b: &mut Builder<'_>, peak: Value) -> Result<Value> {
    formula!(b, Where(Less(0.0, peak), Where({ is_finite(b, peak)? }, peak, 1.0), 1.0))
}

fn reduce(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [x]) = (b.takes(op, inputs, Takes::Numbers)?, required(inputs));
    let (name, keep) = (op.definition.name.as_str(), op.int("keepdims"));
    let over = |b: &mut Builder<'_>, name, x, keep: i64| {
        let inputs: Vec<_> = [x].into_iter().chain(optional(inputs, 1)).collect();
        let noop = ("noop_with_empty_axes", op.int("noop_with_empty_axes").into());
        b.call_with(name, &inputs, &[("keepdims", keep.into()), noop])
    };
    let exact = matches!(name, "ReduceL1" | "ReduceSumSquare");
    let x = if dtype.is_float() || exact { b.single(x)? } else { b.cast(x, DType::F64)? };
    let mut offset = None;
    let terms = match name {
        "ReduceL1" => formula!(b, Abs(x))?,
        "ReduceSumSquare" => formula!(b, Mul(x, x))?,
        // Scaling would round a whole root to just below itself, and integers' squares fit anyway.
        "ReduceL2" if !dtype.is_float() => formula!(b, Mul(x, x))?,
        "ReduceL2" => {
            let peak = formula!(b, Abs(x)).and_then(|sizes| over(b, "ReduceMax", sizes, 1))?;
            let scaled = formula!(b, Div(x, { *offset.insert(scale(b, peak)?) }))?;
            formula!(b, Mul(scaled, scaled))?
        }
        "ReduceLogSumExp" => {
            let peak = over(b, "ReduceMax", x, 1)?;
            let shift = formula!(b, Where({ is_finite(b, peak)? }, peak, 0.0))?;
            formula!(b, Exp(Sub(x, { *offset.insert(shift) })))?
        }
        _ => x,
    };
    // The rank is dropped last, since it may not be known.
    let sum = over(b, "ReduceSum", terms, 1)?;
    let y = match (name, offset) {
        ("ReduceL2", Some(scale)) => formula!(b, Mul(Sqrt(sum), scale))?,
        ("ReduceL2", None) => formula!(b, Sqrt(sum))?,
        (_, Some(shift)) => formula!(b, Add(Log(sum), shift))?,
        ("ReduceLogSum", _) => formula!(b, Log(sum))?,
        _ => sum,
    };
    let y = b.cast(y, dtype)?;
    gives(if keep == 0 { over(b, "ReduceSum", y, 0) } else { Ok(y) })
}
