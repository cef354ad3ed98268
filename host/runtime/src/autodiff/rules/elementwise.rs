//! Gradients of the ops that compute each element on its own.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI};

use std::ops::Neg;

use super::Keeps::{All, Inputs, Nothing, Others, Outputs};
use super::*;

#[inline]
pub(super) fn find(name: &str, inputs: &[Option<&Tensor>]) -> Option<Rule> {
    let one_dtype = || matches!(inputs, [Some(a), Some(b)] if a.dtype() == b.dtype());
    match name {
        "Add" => rule(Nothing, |s, i| s.unbroadcast(s.g().clone(), i)),
        "Sub" => rule(Nothing, |s, i| {
            s.unbroadcast(s.g().clone(), i).and_then(|g| if i == 0 { Ok(g) } else { -g })
        }),
        "Mul" => rule(Others, |s, i| s.unbroadcast((s.g() * s.x(1 - i))?, i)),
        "Div" => rule(Inputs, |s, i| {
            let share = (s.g() / s.x(1))?;
            s.unbroadcast(if i == 0 { share } else { (-(share * (s.x(0) / s.x(1)))?)? }, i)
        }),
        "Pow" if one_dtype() => rule(All, power),
        "Max" | "Min" if one_dtype() => rule(Inputs, extremum),
        "Where" => rule(Nothing, |s, i| {
            let chosen = if i == 1 { s.x(0).clone() } else { (!s.x(0))? };
            s.unbroadcast(s.g().select(&chosen, 0.0)?, i)
        }),
        "Cast" => rule(Nothing, |s, _| s.g().cast(s.input(0).dtype())),
        "Floor" | "Ceil" | "Round" | "Sign" => rule(Nothing, |s, _| s.zeros(0)),
        // Their outputs are bool. With a rule, they are not first written as other ops.
        "Equal" | "Less" | "Greater" | "LessOrEqual" | "GreaterOrEqual" | "IsNaN" | "IsInf" => {
            rule(Nothing, |s, i| s.zeros(i))
        }
        "Neg" => rule(Nothing, |s, _| -s.g()),
        "Abs" => rule(Inputs, |s, _| s.g() * s.x(0).apply("Sign", &[], &[])),
        "Reciprocal" => rule(Outputs, |s, _| (s.g() * s.y(0) * s.y(0))?.neg()),
        "Sqrt" => rule(Outputs, |s, _| s.g() / (s.y(0) * 2.0)),
        "Exp" => rule(Outputs, |s, _| s.g() * s.y(0)),
        "Expm1" => rule(Inputs, |s, _| s.g() * s.x(0).exp()),
        "Log" => rule(Inputs, |s, _| s.g() / s.x(0)),
        "Log1p" => rule(Inputs, |s, _| s.g() / (s.x(0) + 1.0)),
        "Erf" => rule(Inputs, |s, _| s.g() * ((-square(s.x(0))?)?.exp()? * FRAC_2_SQRT_PI)),
        "Sin" => rule(Inputs, |s, _| s.g() * s.x(0).cos()),
        "Cos" => rule(Inputs, |s, _| (s.g() * s.x(0).sin())?.neg()),
        "Tan" => rule(Outputs, |s, _| s.g() * (1.0 + square(s.y(0))?)),
        "Asin" => rule(Inputs, |s, _| s.g() / (1.0 - square(s.x(0))?)?.sqrt()),
        "Acos" => rule(Inputs, |s, _| (s.g() / (1.0 - square(s.x(0))?)?.sqrt())?.neg()),
        "Atan" => rule(Inputs, |s, _| s.g() / (1.0 + square(s.x(0))?)),
        "Sinh" => rule(Inputs, |s, _| s.g() * s.x(0).apply("Cosh", &[], &[])),
        "Cosh" => rule(Inputs, |s, _| s.g() * s.x(0).apply("Sinh", &[], &[])),
        "Tanh" => rule(Outputs, |s, _| s.g() * (1.0 - square(s.y(0))?)),
        "Asinh" => rule(Inputs, |s, _| s.g() / (square(s.x(0))? + 1.0)?.sqrt()),
        "Acosh" => rule(Inputs, |s, _| s.g() / (square(s.x(0))? - 1.0)?.sqrt()),
        "Atanh" => rule(Inputs, |s, _| s.g() / (1.0 - square(s.x(0))?)),
        "Sigmoid" => rule(Outputs, |s, _| s.g() * (s.y(0) * (1.0 - s.y(0)))),
        "Softplus" => rule(Inputs, |s, _| s.g() * s.x(0).sigmoid()),
        "Relu" => rule(Outputs, |s, _| s.g().select(&s.y(0).greater(0.0)?, 0.0)),
        "Gelu" => rule(Inputs, gelu),
        "Elu" | "Selu" | "Celu" => rule(Inputs, elu),
        // The remainder is x - q·y for a whole number q.
        "Mod" => rule(All, |s, i| match i {
            0 => s.unbroadcast(s.g().clone(), 0),
            _ => {
                s.unbroadcast((s.g() * ((s.y(0) - s.x(0)) / s.x(1))?.apply("Round", &[], &[]))?, 1)
            }
        }),
        _ => None,
    }
}

fn square(x: &Tensor) -> Result<Tensor> {
    x * x
}

/// Where a factor is 0 the other may be infinite, so the base is replaced there before it is used.
fn power(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let (base, exponent) = (s.x(0), s.x(1));
    let slope = if index == 0 {
        let base = base.select(&(!exponent.equal(0.0)?)?, 1.0)?;
        exponent * base.pow(exponent - 1.0)
    } else {
        s.y(0) * base.select(&(!base.equal(0.0)?)?, 1.0)?.log()
    };
    s.unbroadcast((s.g() * slope)?, index)
}

/// Equal inputs share the gradient.
fn extremum(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let (own, other) = (s.x(index), s.x(1 - index));
    let wins = if s.op.is("Max") { own.greater(other)? } else { own.less(other)? };
    let shared = (s.g() * 0.5)?.select(&own.equal(other)?, 0.0);
    s.unbroadcast(s.g().select(&wins, shared)?, index)
}

/// Only negative inputs reach the exponential: it overflows for large ones, and 0·∞ is NaN.
fn elu(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let (below, alpha) = (s.x(0).less(0.0)?, s.op.float("alpha"));
    let x = s.x(0).select(&below, 0.0)?;
    let slope = if s.op.is("Celu") { (x / alpha)?.exp()? } else { (x.exp()? * alpha)? };
    let gradient = (s.g() * slope.select(&below, 1.0))?;
    if s.op.is("Selu") { gradient * s.op.float("gamma") } else { Ok(gradient) }
}

/// Gelu is x·Φ(x), whose slope is Φ(x) + x·Φ′(x).
fn gelu(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let (x, squared) = (s.x(0), square(s.x(0))?);
    let (curve, density) = if s.op.choice("approximate", &["none", "tanh"])? == "none" {
        ((x * FRAC_1_SQRT_2)?.erf()?, ((&squared * -0.5)?.exp()? * (2.0 * PI).sqrt().recip())?)
    } else {
        let (scale, cubic) = ((2.0 / PI).sqrt(), 0.044715);
        let curve = (x * ((&squared * (scale * cubic))? + scale))?.tanh()?;
        let inner = ((&squared * (1.5 * scale * cubic))? + 0.5 * scale)?;
        let density = (inner * (1.0 - square(&curve)?))?;
        (curve, density)
    };
    s.g() * (((curve + 1.0)? * 0.5)? + x * density)
}
