//! Normalisations that are a few elementwise ops around a plain reduction.

use super::norms::scale;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let epsilon = f64::from(1e-5_f32);
    let per_channel = |bias| [data("X"), data("scale"), data(bias)];
    let by_planes = Action::Kernel(
        Arrange::With(by_channels),
        "X [N, C, area], scale [C], B [C] → Y, of X's shape.",
    );
    let along_axis = Action::Kernel(
        Arrange::With(|site, _| {
            around_axis(site).and_then(|sizes| arrangement([Feed::reshape(&sizes)], &sizes))
        }),
        "X [outer, n, inner] → Y, of the same shape, along n. p is 1 or 2. A vector of zeros stays so.",
    );
    vec![
        Definition::new("InstanceNormalization", 6, per_channel("B"), infer_by_planes, by_planes)
            .attribute("epsilon", epsilon)
            .shown()
            .decompose(by_groups),
        Definition::composite("GroupNormalization", per_channel("bias"), by_groups)
            .attribute("epsilon", epsilon)
            .attribute("stash_type", 1)
            .with("num_groups", Presence::Required, 1)
            .complete(|op| positive(op, "num_groups"))
            .upgrade(21, scaled_by_group),
        Definition::new("LpNormalization", 1, [data("input")], infer_along_axis, along_axis)
            .attribute("axis", -1)
            .attribute("p", 2)
            .shown()
            .complete(|op| match op.int("p") {
                1 | 2 => Ok(()),
                p => Err(Error::invalid(format!("the attribute p must be 1 or 2, not {p}"))),
            })
            .decompose(unit_vectors),
        Definition::composite("MeanVarianceNormalization", [data("X")], standardise)
            .attribute("axes", vec![0_i64, 2, 3])
            .attribute("epsilon", f64::from(1e-9_f32))
            .attribute_since("epsilon", 29),
        Definition::composite("LRN", [data("X")], local_response)
            .with("size", Presence::Required, 1)
            .complete(|op| positive(op, "size"))
            .attribute("alpha", f64::from(1e-4_f32))
            .attribute("beta", 0.75)
            .attribute("bias", 1.0),
    ]
}

pub(super) fn positive(op: &Op, name: &str) -> Result<()> {
    match op.int(name) {
        1.. => Ok(()),
        other => {
            Err(Error::invalid(format!("the attribute {name} must be positive, but is {other}")))
        }
    }
}

fn infer_along_axis(site: &Site<'_>) -> Result<Types> {
    site.axis().and_then(|_| Type::one(site.dtype(Takes::Floats)?, site.input(0).shape))
}

fn unit_vectors(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [x]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let (x, axes) = (b.single(x)?, b.ints([op.int("axis")]));
    let peak = formula!(b, ReduceMax(Abs(x), axes))?;
    let x = formula!(b, Div(x, { scale(b, peak)? }))?;
    let norm = match op.int("p") {
        1 => formula!(b, ReduceL1(x, axes))?,
        _ => formula!(b, ReduceL2(x, axes))?,
    };
    // Only a vector of zeros now has a norm below 1.
    let y = formula!(b, Div(x, Max(norm, 1.0)))?;
    gives(b.cast(y, dtype))
}

fn standardise(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [x]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let (x, axes) = (b.single(x)?, b.ints(op.ints("axes").unwrap_or_default()));
    let centred = formula!(b, Sub(x, ReduceMean(x, axes)))?;
    let deviation = formula!(b, Sqrt(ReduceMean(Mul(centred, centred), axes)))?;
    let y = formula!(b, Div(centred, Add(deviation, { op.float("epsilon") })))?;
    gives(b.cast(y, dtype))
}

/// The batch and the channels of input 0.
pub(super) fn batch_and_channels(site: &Site<'_>) -> Result<[i64; 2]> {
    let x = site.input(0).shape;
    x.first_chunk()
        .copied()
        .ok_or_else(|| Error::invalid(format!("takes [N, C, ..], but was given {}", Shown(x))))
}

fn infer_by_planes(site: &Site<'_>) -> Result<Types> {
    let [_, channels] = batch_and_channels(site)?;
    site.expect_shape(1, &[channels]).and(site.expect_shape(2, &[channels]))?;
    Type::one(site.dtype(Takes::Floats)?, site.input(0).shape)
}

/// Presents input 0 as [N, C, area], and each of the others as [C].
pub(super) fn by_channels(site: &Site<'_>, shape: &[i64]) -> Result<Arrangement> {
    let sizes = around(shape, 1..2);
    let vectors = site.inputs[1..].iter().map(|_| Feed::reshape(&sizes[1..2]));
    arrangement([Feed::reshape(&sizes)].into_iter().chain(vectors), &sizes)
}

/// InstanceNormalization, where each channel is a group, or GroupNormalization.
fn by_groups(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [x, scale, bias]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let grouped = b.private_op(op, "groups", inputs).reshape(|site| {
        let [batch, channels] = batch_and_channels(site)?;
        site.expect_shape(1, &[channels]).and(site.expect_shape(2, &[channels]))?;
        let area = shape::product(&site.input(0).shape[2..]);
        if site.op.definition.name.starts_with("Instance") {
            return site.reshaped(&[batch, channels, area]);
        }
        match (site.op.int("num_groups"), channels) {
            (groups, UNKNOWN) => site.reshaped(&[batch, groups, UNKNOWN]),
            (groups, _) if channels % groups == 0 => {
                site.reshaped(&[batch, groups, shape::product(&[channels / groups, area])])
            }
            (groups, _) => Err(Error::invalid(format!(
                "{channels} channels do not make {groups} equal groups"
            ))),
        }
    })?;
    let (grouped, trailing) = (b.single(grouped)?, b.rank_of(x)? - 2);
    let inputs = [grouped, b.number(grouped, 1.0)?];
    let normal =
        b.call_with("LayerNormalization", &inputs, &[("epsilon", op.float("epsilon").into())])?;
    let mut column = |value| b.single(value).and_then(|value| b.with_axes(value, 1, trailing));
    let (scale, bias) = (column(scale)?, column(bias)?);
    let y = formula!(b, Add(Mul({ b.shaped_as(normal, x)? }, scale), bias))?;
    gives(b.cast(y, dtype))
}

/// Before opset 21, the scale and the bias had one value for each group.
fn scaled_by_group(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, scale, bias] = required(inputs);
    let channels = b.call_with("Shape", &[x], &[("start", 1.into()), ("end", 2.into())])?;
    let (groups, flat) = (b.ints([op.int("num_groups")]), b.ints([-1]));
    let repeats = formula!(b, Div(channels, groups))?;
    let grid = b.along("Concat", &[groups, repeats], 0)?;
    let mut spread =
        |value| formula!(b, Reshape(Expand({ b.with_axes(value, 1, 1)? }, grid), flat));
    let inputs = [x, spread(scale)?, spread(bias)?].map(Some);
    b.apply(op.clone(), &inputs).map(Some)
}

fn local_response(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let (dtype, [x]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    b.inspect(op, inputs, batch_and_channels)?;
    let (x, size) = (b.single(x)?, op.int("size"));
    let squares = formula!(b, Mul(x, x))?;
    let planes = b.merge(squares, &[1, 0, 1, b.rank_of(x)? - 2])?;
    let window = [
        ("kernel_shape", vec![size, 1].into()),
        ("pads", vec![(size - 1) / 2, 0, size / 2, 0].into()),
        ("count_include_pad", 1.into()),
    ];
    let mean = b.call_with("AveragePool", &[planes], &window)?;
    let mean = b.shaped_as(mean, x)?;
    let base = formula!(b, Add(Mul(mean, { op.float("alpha") }), { op.float("bias") }))?;
    // Roots are several times faster than a power, and nearly every model has this one.
    let divisor = match op.float("beta") {
        0.75 => formula!(b, Sqrt(base)).and_then(|root| formula!(b, Mul(root, Sqrt(root))))?,
        beta => formula!(b, Pow(base, beta))?,
    };
    let y = formula!(b, Div(x, divisor))?;
    gives(b.cast(y, dtype))
}
