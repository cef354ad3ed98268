//! Convolution.

use super::matmul::{activate, with_activation};
use super::windows::{Sliding, completing, filtering, geometry, unfold_with};
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let plain = "X [N, C, spatial..], W [M, C/group, kernel..], optional B [M]; pads, as for MaxPool → \
                 Y [N, M, spatial..]. C, or a spatial size of X, may be 0.";
    let fused = "X, W, optional bias [M], optional residual of Y's shape; pads → activation(conv + bias + residual), \
                 as for Conv and FusedMatMul.";
    let define = |name, form, inputs: &[_], text| {
        let action = Action::Kernel(Arrange::With(arrange), text);
        (filtering(Definition::new(name, form, inputs, infer, action)).attribute("group", 1))
            .shown()
            .lower(completing)
    };
    let [x, w] = ["X", "W"].map(data);
    let [b, bias, residual] = ["B", "bias", "residual"].map(|name| data(name).optional());
    vec![
        define("Conv", 11, &[x.clone(), w.clone(), b], plain)
            .numerics(|_| Numerics::Multiplies)
            .decompose(as_product),
        with_activation(
            define("plugbay.FusedConv", 1, &[x, w, bias, residual], fused)
                .numerics(|_| Numerics::Multiplies),
        )
        .decompose(unfuse),
    ]
}

/// The attributes that say how a convolution is taken, for another op that has them.
pub(crate) fn convolving(op: &Op) -> Vec<(&'static str, Attribute)> {
    let mut attributes = geometry(op);
    attributes.push(("group", op.int("group").into()));
    attributes
}

/// Checks that X and W suit a completed op and each other.
pub(super) fn output_shape(op: &Op, x: &[i64], w: &[i64]) -> Result<Dims> {
    let (sliding, group) = (Sliding::of(op, x, Some(w))?, op.int("group"));
    let fits = group > 0
        && (w[0] == UNKNOWN || w[0] % group == 0)
        && shape::unify(x[1], shape::product(&[w[1], group])).is_some();
    if !fits {
        return Err(Error::invalid(format!(
            "with group = {group}, X {} cannot take the filters W {}, which must be [M, C/group, \
             kernel..] with M a multiple of group",
            Shown(x),
            Shown(w)
        )));
    }
    Ok(sliding.output(x[0], w[0]))
}

/// The residual may broadcast to the result, and either may broadcast along the batch. That makes
/// fusing an Add right whatever the batch turns out to be.
fn infer(site: &Site<'_>) -> Result<Types> {
    let (x, w) = (site.input(0).shape, site.input(1).shape);
    let mut output = output_shape(site.op, x, w)?;
    let is_m = |sizes: &[i64]| matches!(sizes, &[size] if shape::unify(size, w[0]).is_some());
    if let Some(bias) = site.optional(2).filter(|bias| !is_m(bias.shape)) {
        let (wanted, given) = (Shown(&w[..1]), Shown(bias.shape));
        return Err(Error::invalid(format!("the bias must be {wanted}, but is {given}")));
    }
    if let Some(residual) = site.optional(3) {
        let both = shape::broadcast(&output, residual.shape)?;
        let mut sizes = both.iter().zip(&output).skip(1);
        if both.len() != output.len() || sizes.any(|(&a, &b)| shape::unify(a, b).is_none()) {
            let (given, wanted) = (Shown(residual.shape), Shown(&output));
            return Err(Error::invalid(format!("the residual {given} must broadcast to {wanted}")));
        }
        output[0] = both[0];
    }
    Type::one(site.dtype(Takes::Floats)?, output)
}

fn arrange(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let (mut x, w) = (Dims::from(site.input(0).shape), site.input(1).shape);
    x[0] = output[0];
    let feeds = [
        Feed::broadcast(x.clone(), &x),
        Feed::reshape(w),
        Feed::reshape(&w[..1]),
        Feed::broadcast(output.into(), output),
    ];
    let feeds = feeds.into_iter().take(site.op.definition.inputs.len());
    arrangement(feeds.chain([Feed::Ints(Sliding::of(site.op, &x, Some(w))?.pads)]), output)
}

/// A vector with a value for each channel, shaped to broadcast against a tensor of this rank.
pub(super) fn per_channel(b: &mut Builder<'_>, values: Value, rank: usize) -> Result<Value> {
    let own = b.ty(values)?.shape.len();
    if own == 0 || own + 1 >= rank {
        return Ok(values);
    }
    let axes = b.ints((own as i64..rank as i64 - 1).collect::<Vec<_>>());
    b.call("Unsqueeze", &[values, axes])
}

/// A convolution with no bias, as `product` of the filters [group, M/group, K] and the windows
/// [N, group, K, count], which are padded with the scalar `fill`.
pub(super) fn multiply_windows(
    b: &mut Builder<'_>,
    op: &Op,
    [x, w]: [Value; 2],
    fill: Value,
    product: impl FnOnce(&mut Builder<'_>, [Value; 2]) -> Result<Value>,
) -> Result<Value> {
    let rank = b.ty(x)?.shape.len() as i64;
    let windows = unfold_with(b, op, (x, Some(w)), [fill; 2])?;
    let mut sizes = |of, start: i64, end: i64| {
        b.call_with("Shape", &[of], &[("start", start.into()), ("end", end.into())])
    };
    let (batch, counts) = (sizes(x, 0, 1)?, sizes(windows, rank, i64::MAX)?);
    let (filters, filter) = (sizes(w, 0, 1)?, sizes(w, 1, rank)?);
    let (depth, count) = (b.call("ReduceProd", &[filter])?, b.call("ReduceProd", &[counts])?);
    let group = b.ints([op.int("group")]);
    let rows = b.call("Div", &[filters, group])?;
    let reshape = |b: &mut Builder<'_>, value, parts: &[Value]| {
        let sizes = b.call_with("Concat", parts, &[("axis", 0.into())])?;
        b.call_with("Reshape", &[value, sizes], &[("allowzero", 1.into())])
    };
    let left = reshape(b, w, &[group, rows, depth])?;
    let right = reshape(b, windows, &[batch, group, depth, count])?;
    let product = product(b, [left, right])?;
    reshape(b, product, &[batch, filters, counts])
}

fn as_product(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, w] = required(inputs);
    let zero = b.number(x, 0.0)?;
    let y = multiply_windows(b, op, [x, w], zero, |b, pair| b.call("MatMul", &pair))?;
    let Some(bias) = optional(inputs, 2) else { return gives(Ok(y)) };
    let bias = per_channel(b, bias, b.ty(y)?.shape.len())?;
    gives(b.call("Add", &[y, bias]))
}

fn unfuse(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let operands: Vec<_> = inputs.iter().take(3).flatten().copied().collect();
    let y = b.call_with("Conv", &operands, &convolving(op))?;
    let sum = optional(inputs, 3).map_or(Ok(y), |residual| b.call("Add", &[y, residual]))?;
    gives(activate(b, op, sum))
}
