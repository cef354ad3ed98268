//! Batch normalisation, as a product and a sum that the planner can fold into a convolution.

use smallvec::smallvec;

use super::convolution::per_channel;
use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let inputs = ["X", "scale", "B", "input_mean", "input_var"].map(data);
    vec![
        (Definition::composite("BatchNormalization", inputs, batch_norm).outputs(3))
            .attribute("epsilon", f64::from(1e-5_f32))
            .attribute("momentum", f64::from(0.9_f32))
            .attribute("training_mode", 0)
            .attribute("spatial", 1),
    ]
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
        let terms = [b.call("Mul", &[x, factor])?, b.call("Sub", &[bias, moved])?];
        let y = b.call("Add", &terms)?;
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
