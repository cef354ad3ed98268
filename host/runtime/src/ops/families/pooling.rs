//! Ops that reduce each window over the spatial axes of [N, C, spatial..] to one value.

use super::windows::{Sliding, geometry, pooling, unfold};
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let greatest = "X [N, C, spatial..]; pads, host-valued int64, every leading pad and then every trailing one → \
                    Y [N, C, spatial..]. The last window may hang over the padded end.";
    let mean = "X, pads → Y, as for MaxPool. The divisor counts a window's elements in X, and with \
                `count_include_pad` those in the pads, but never those that hang over the padded end.";
    let pool = |name, form, infer, text| {
        let arrange = Arrange::With(|site, output| {
            let x = site.input(0).shape;
            arrangement([Feed::reshape(x), Feed::Ints(Sliding::of(site.op, x, None)?.pads)], output)
        });
        pooling(Definition::new(name, form, [data("X")], infer, Action::Kernel(arrange, text)))
    };
    vec![
        pool("MaxPool", 10, |site| infer(site, Takes::Numbers), greatest)
            .numerics(|_| Numerics::Moves)
            .attribute("storage_order", 0)
            .outputs(2)
            .lower(super::unpooling::with_indices)
            .decompose(|b, op, inputs| {
                let [x] = required(inputs);
                let lowest = match b.dtype(x)? {
                    dtype if dtype.is_float() => f64::NEG_INFINITY,
                    DType::U8 | DType::U16 | DType::U32 | DType::U64 => 0.0,
                    signed => -(2_f64.powi(8 * signed.size() as i32 - 1)),
                };
                gives(reduce_windows(b, op, "ReduceMax", x, [lowest; 2]))
            }),
        pool("AveragePool", 19, infer_average, mean)
            .numerics(|_| Numerics::Sums)
            .attribute("count_include_pad", 0)
            .shown()
            .decompose(spelled_average),
        Definition::composite("GlobalAveragePool", [data("X")], |b, _, inputs| {
            gives(global(b, "ReduceMean", required::<1>(inputs)[0]))
        })
        .numerics(|_| Numerics::Sums),
        pooling(Definition::composite("LpPool", [data("X")], |b, op, inputs| {
            gives(norm(b, op, inputs, |b, powers| window_sums(b, op, powers)))
        }))
        .attribute("p", 2),
        Definition::composite("GlobalLpPool", [data("X")], |b, op, inputs| {
            gives(norm(b, op, inputs, |b, powers| global(b, "ReduceSum", powers)))
        })
        .attribute("p", 2),
        Definition::composite("GlobalMaxPool", [data("X")], |b, _, inputs| {
            gives(global(b, "ReduceMax", required::<1>(inputs)[0]))
        }),
    ]
}

fn infer(site: &Site<'_>, takes: Takes) -> Result<Types> {
    let x = site.input(0).shape;
    let sliding = Sliding::of(site.op, x, None)?;
    Type::one(site.dtype(takes)?, sliding.output(x[0], x[1]))
}

fn infer_average(site: &Site<'_>) -> Result<Types> {
    let is_dilated = site.op.ints("dilations").unwrap_or_default().iter().any(|&step| step > 1);
    if is_dilated && site.op.int("ceil_mode") != 0 && site.op.int("count_include_pad") != 0 {
        return Err(Error::unimplemented(
            "dilations with both ceil_mode and count_include_pad are not supported: ONNX's cases \
             and ONNX Runtime disagree on the divisor; give explicit pads in place of ceil_mode",
        ));
    }
    infer(site, Takes::Floats)
}

fn reduce_windows(
    b: &mut Builder<'_>,
    op: &Op,
    reduction: &str,
    x: Value,
    fill: [f64; 2],
) -> Result<Value> {
    let axes = b.ints((2..b.ty(x)?.shape.len() as i64).collect::<Vec<_>>());
    let windows = unfold(b, op, (x, None), fill)?;
    b.call_with(reduction, &[windows, axes], &[("keepdims", 0.into())])
}

/// As a convolution of each plane with ones where that will do, since it copies out no windows.
fn window_sums(b: &mut Builder<'_>, op: &Op, x: Value) -> Result<Value> {
    let window = Sliding::of(op, &b.ty(x)?.shape, None)?.window;
    if op.int("ceil_mode") != 0 {
        return reduce_windows(b, op, "ReduceSum", x, [0.0; 2]);
    }
    let planes = b.merge(x, &[&[2, 0][..], &vec![1; window.len()]].concat())?;
    let filter = [b.number(x, 1.0)?, b.ints([&[1, 1][..], &window[..]].concat())];
    let ones = b.call("Expand", &filter)?;
    let sums = b.call_with("Conv", &[planes, ones], &geometry(op))?;
    let axis = |axis| vec![(if axis < 2 { x } else { sums }, axis)];
    b.regroup(sums, &(0..window.len() + 2).map(axis).collect::<Vec<_>>())
}

/// The divisors are the same sums over one plane of ones, which the host works out from the shape.
fn spelled_average(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let sums = reduce_windows(b, op, "ReduceSum", x, [0.0; 2])?;
    let sizes = [b.ints([1, 1]), b.call_with("Shape", &[x], &[("start", 2.into())])?];
    let plane = [b.number(x, 1.0)?, b.call_with("Concat", &sizes, &[("axis", 0.into())])?];
    let ones = b.call("Expand", &plane)?;
    let pad = f64::from(op.int("count_include_pad") != 0);
    let counts = reduce_windows(b, op, "ReduceSum", ones, [pad, 0.0])?;
    gives(b.call("Div", &[sums, counts]))
}

/// The `p`th root of what `sum` makes of the `p`th powers of the input's sizes.
fn norm(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    sum: impl FnOnce(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    let (dtype, p) = (b.takes(op, inputs, Takes::Floats)?, op.int("p") as f64);
    if p < 1.0 {
        return Err(Error::invalid(format!("p is {p}, but must be at least 1")));
    }
    // Powers soon leave the range of a narrower type.
    let x = b.cast(
        required::<1>(inputs)[0],
        if p > 2.0 || dtype == DType::F64 { DType::F64 } else { DType::F32 },
    )?;
    let sums = formula!(b, Pow(Abs(x), p)).and_then(|powers| sum(b, powers))?;
    formula!(b, Pow(sums, { p.recip() })).and_then(|y| b.cast(y, dtype))
}

fn global(b: &mut Builder<'_>, reduction: &str, x: Value) -> Result<Value> {
    let ty = b.ty(x)?;
    if ty.shape.len() < 2 {
        return Err(Error::invalid(format!("X must be [N, C, spatial..], but is {ty}")));
    }
    let axes = b.ints((2..ty.shape.len() as i64).collect::<Vec<_>>());
    b.call_with(reduction, &[x, axes], &[("noop_with_empty_axes", 1.into())])
}
