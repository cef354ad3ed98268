//! Activation functions other than Relu, Sigmoid, Tanh and Gelu.

use super::elementwise::{FLOATS, unary};
use super::*;

/// Writes an op of one input as a formula, which is its decomposition if it is given a form.
/// 16-bit floats are rounded once, at the end.
macro_rules! curve {
    ($name:literal, $form:literal, $($formula:tt)*) => {
        unary($name, $form, FLOATS).decompose(curve!($($formula)*))
    };
    ($name:literal, $($formula:tt)*) => {
        Definition::composite($name, [data("X")], curve!($($formula)*))
    };
    (|$b:ident, $op:pat_param, $x:ident| $body:expr) => {
        |$b, op, inputs| {
            let (dtype, $op) = ($b.takes(op, inputs, Takes::Floats)?, op);
            let $x = $b.single(required::<1>(inputs)[0])?;
            let y = $body?;
            gives($b.cast(y, dtype))
        }
    };
}
pub(super) use curve;

pub(super) fn ops() -> Vec<Definition> {
    vec![
        unary("LeakyRelu", 6, FLOATS).attribute("alpha", f64::from(0.01_f32)).shown().decompose(
            |b, op, inputs| {
                let ([x], alpha) = (required(inputs), op.float("alpha"));
                match alpha > 0.0 && alpha <= 1.0 {
                    true => gives(formula!(b, Max(x, Mul(x, alpha)))),
                    false => gives(formula!(b, Where(Less(x, 0.0), Mul(x, alpha), x))),
                }
            },
        ),
        (unary("HardSigmoid", 6, FLOATS).attribute("alpha", f64::from(0.2_f32)).shown())
            .attribute("beta", 0.5)
            .shown()
            .decompose(|b, op, inputs| {
                let ([x], alpha, beta) = (required(inputs), op.float("alpha"), op.float("beta"));
                gives(formula!(b, Min(Max(Add(Mul(x, alpha), beta), 0.0), 1.0)))
            }),
        unary("HardSwish", 14, FLOATS).decompose(|b, _, inputs| {
            let [x] = required(inputs);
            let gate = b.call_with("HardSigmoid", &[x], &[("alpha", (1.0 / 6.0).into())])?;
            gives(formula!(b, Mul(x, gate)))
        }),
        curve!("Softplus", |b, _, x| formula!(b, Add(Relu(x), Log1p(Exp(Neg(Abs(x))))))),
        curve!("Softsign", 1, |b, _, x| formula!(b, Div(x, Add(Abs(x), 1.0)))),
        curve!("Mish", |b, _, x| formula!(b, Mul(x, Tanh(Softplus(x))))),
        curve!("Swish", |b, op, x| swish(b, op, x))
            .traced(Traced::LoweredIfLate)
            .since(24)
            .attribute("alpha", 1.0),
        curve!("Elu", |b, op, x| elu(b, op, x)).attribute("alpha", 1.0),
        curve!("Selu", |b, op, x| formula!(b, Mul({ elu(b, op, x)? }, { op.float("gamma") })))
            .attribute("alpha", f64::from(1.673_263_2_f32))
            .attribute("gamma", f64::from(1.050_701_f32)),
        curve!("Celu", |b, op, x| {
            let alpha = op.float("alpha");
            formula!(b, Where(Less(x, 0.0), Mul(Expm1(Div(x, alpha)), alpha), x))
        })
        .widened(|_, inputs| if_dtype(inputs, 0, |dtype| dtype != DType::F32, 28))
        .attribute("alpha", 1.0)
        .complete(|op| match op.float("alpha") {
            0.0 => Err(Error::invalid("the attribute alpha must not be 0")),
            _ => Ok(()),
        }),
        curve!("ThresholdedRelu", 10, |b, op, x| formula!(
            b,
            Where(Less({ op.float("alpha") }, x), x, 0.0)
        ))
        .attribute("alpha", 1.0)
        .shown(),
        Definition::composite("Shrink", [data("input")], shrink)
            .attribute("bias", 0.0)
            .attribute("lambd", 0.5),
        Definition::composite("PRelu", [data("X"), data("slope")], |b, op, inputs| {
            let x = b.private_op(op, "check", inputs).reshape(check_slope)?;
            let [_, slope] = required(inputs);
            gives(formula!(b, Where(Less(x, 0.0), Mul(x, slope), x)))
        }),
        Definition::composite("SwiGLU", [data("A"), data("B")], gated)
            .traced(Traced::LoweredIfLate)
            .since(28)
            .attribute("alpha", 1.0),
        Definition::composite("GeGLU", [data("A"), data("B")], gated)
            .traced(Traced::LoweredIfLate)
            .since(29)
            .attribute("approximate", "none"),
    ]
}

fn swish(b: &mut Builder<'_>, op: &Op, x: Value) -> Result<Value> {
    let alpha = op.float("alpha");
    let scaled = if alpha == 1.0 { x } else { formula!(b, Mul(x, alpha))? };
    formula!(b, Mul(x, Sigmoid(scaled)))
}

fn elu(b: &mut Builder<'_>, op: &Op, x: Value) -> Result<Value> {
    formula!(b, Where(Less(x, 0.0), Mul(Expm1(x), { op.float("alpha") }), x))
}

fn shrink(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [x]) = (b.takes(op, inputs, Takes::Numbers)?, required(inputs));
    let x = if dtype.is_float() { b.single(x)? } else { b.cast(x, DType::F64)? };
    let (bias, limit) = (op.float("bias"), op.float("lambd"));
    let above = formula!(b, Where(Less(limit, x), Sub(x, bias), 0.0))?;
    let y = formula!(b, Where(Less(x, { -limit }), Add(x, bias), above))?;
    gives(b.cast(y, dtype))
}

fn check_slope(site: &Site<'_>) -> Result<Types> {
    site.dtype(Takes::Numbers)?;
    let (x, slope) = (site.input(0).shape, site.input(1).shape);
    let mut sizes = slope.iter().rev().zip(x.iter().rev());
    if slope.len() > x.len() || !sizes.all(|(&a, &b)| a == 1 || shape::unify(a, b).is_some()) {
        let (x, slope) = (Shown(x), Shown(slope));
        return Err(Error::invalid(format!("the slope {slope} does not broadcast to {x}")));
    }
    site.unchanged()
}

/// SwiGLU or GeGLU.
fn gated(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [_, linear]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let gate = b.private_op(op, "check", inputs).reshape(|site| {
        site.expect_shape(1, site.input(0).shape).and_then(|()| site.unchanged())
    })?;
    let (gate, linear) = (b.single(gate)?, b.single(linear)?);
    let gate = if op.is("SwiGLU") {
        swish(b, op, gate)?
    } else {
        let how = op.choice("approximate", &["none", "tanh"])?;
        b.call_with("Gelu", &[gate], &[("approximate", how.into())])?
    };
    let y = formula!(b, Mul(gate, linear))?;
    gives(b.cast(y, dtype))
}
