//! Batch normalisation. After a convolution it is a product and a sum, for the planner to fold in.

use smallvec::smallvec;

use super::convolution::per_channel;
use super::statistics::{batch_and_channels, by_channels};
use super::*;

/// A product and an offset that cancel lose the digits that the offset takes up. Up to this size,
/// that is 2⁻¹⁶ in `float32`.
pub(crate) const LARGEST_OFFSET: f64 = 256.0;

pub(super) fn ops() -> Vec<Definition> {
    let inputs = ["X", "scale", "B", "input_mean", "input_var"].map(data);
    let text =
        "X [N, C, area]; scale, B, mean and variance, each [C] → Y, of X's shape. Only inference.";
    let action = Action::Kernel(Arrange::With(by_channels), text);
    let infer = |site: &Site<'_>| {
        let [_, channels] = batch_and_channels(site)?;
        (1..5).try_for_each(|index| site.expect_shape(index, &[channels]))?;
        Type::one(site.dtype(Takes::Floats)?, site.input(0).shape)
    };
    vec![
        (Definition::new("BatchNormalization", 15, inputs, infer, action).outputs(3))
            .lower(
                |b, op, inputs| {
                    if fits_form(b, op, inputs)? { Ok(None) } else { batch_norm(b, op, inputs) }
                },
            )
            .decompose(batch_norm)
            .attribute("epsilon", f64::from(1e-5_f32))
            .shown()
            .attribute("momentum", f64::from(0.9_f32))
            .attribute("training_mode", 0)
            .attribute("spatial", 1),
    ]
}

fn fits_form(b: &Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<bool> {
    let [x] = required(inputs);
    let maker = b.program.nodes.iter().rfind(|node| node.outputs.contains(&x));
    Ok((op.int("training_mode"), op.int("spatial"), op.outputs) == (0, 1, 1)
        && maker.is_none_or(|maker| !maker.op.is("Conv"))
        // Whatever else the op takes, and its refusals, are left to the lowering.
        && b.inspect(op, inputs, |site| Ok((op.definition.infer)(site).is_ok()))?)
}

fn batch_norm(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, given @ ..] = required::<5>(inputs);
    let ty = b.ty(x)?.clone();
    if !ty.dtype.is_float() || ty.shape.is_empty() {
        return Err(Error::invalid(format!("X must be floats of shape [N, C, ..], but is {ty}")));
    }
    // Before opset 9, `spatial = 0` gave each position its own statistics.
    let kept = if op.int("spatial") == 0 { ty.shape.len() } else { 2 };
    let wanted = ty.shape.get(1..kept).unwrap_or(&[1]);
    let wide = if ty.dtype.size() < 4 { DType::F32 } else { ty.dtype };
    let mut factors = given;
    for (factor, parameter) in factors.iter_mut().zip(&op.definition.inputs[1..]) {
        let own = &b.ty(*factor)?.shape;
        let mut sizes = own.iter().zip(wanted);
        if own.len() != wanted.len() || sizes.any(|(&a, &b)| shape::unify(a, b).is_none()) {
            let (name, wanted, own) = (&parameter.name, Shown(wanted), Shown(own));
            return Err(Error::invalid(format!("for X {ty}, {name} must be {wanted}, not {own}")));
        }
        let widened = b.cast(*factor, wide)?;
        *factor = per_channel(b, widened, ty.shape.len())?;
    }
    let [scale, bias, mean, variance] = factors;
    let x = b.cast(x, wide)?;
    let factor = |b: &mut Builder<'_>, variance| {
        let padded = b.with_number("Add", variance, op.float("epsilon"))?;
        let deviation = b.call("Sqrt", &[padded])?;
        b.call("Div", &[scale, deviation])
    };
    // Before opset 14, asking for the statistics was what chose training.
    if op.int("training_mode") == 0 && op.outputs == 1 {
        let factor = factor(b, variance)?;
        let moved = b.call("Mul", &[mean, factor])?;
        let is_small = |moved: &Array| moved.numbers().all(|value| value.abs() <= LARGEST_OFFSET);
        let y = match b.program.facts(moved).constant.as_ref().is_some_and(is_small) {
            true => formula!(b, Add(Mul(x, factor), Sub(bias, moved)))?,
            false => formula!(b, Add(Mul(Sub(x, mean), factor), bias))?,
        };
        return gives(b.cast(y, ty.dtype));
    }

    let axes =
        b.ints([0].into_iter().chain(kept as i64..ty.shape.len() as i64).collect::<Vec<_>>());
    let batch_mean = b.call("ReduceMean", &[x, axes])?;
    let centred = b.call("Sub", &[x, batch_mean])?;
    let square = b.call("Mul", &[centred, centred])?;
    let batch_variance = b.call("ReduceMean", &[square, axes])?;
    let factor = factor(b, batch_variance)?;
    let scaled = b.call("Mul", &[centred, factor])?;
    let y = b.call("Add", &[scaled, bias])?;
    let mut outputs: Values = smallvec![b.cast(y, ty.dtype)?];
    let statistics = [(mean, batch_mean, given[2]), (variance, batch_variance, given[3])];
    for (old, new, like) in statistics.into_iter().take(op.outputs - 1) {
        let momentum = op.float("momentum");
        let terms =
            [b.with_number("Mul", old, momentum)?, b.with_number("Mul", new, 1.0 - momentum)?];
        let running = [b.call("Add", &terms)?, b.call("Shape", &[like])?];
        let running = b.call_with("Reshape", &running, &[("allowzero", 1.into())])?;
        outputs.push(b.call("CastLike", &[running, like])?);
    }
    Ok(Some(outputs))
}
