//! The rarer elementary functions, and tests for NaN and infinity.
//!
//! Each formula keeps its relative accuracy near the function's zeros, and overflows only where
//! the function does.

use std::f64::consts::LN_2;

use super::activations::curve;
use super::elementwise::{FLOATS, unary};
use super::*;

/// Above this, x² ± 1 is x² in every float type. Below it, x² is finite in `float32`.
const HUGE: f64 = 1e9;

pub(super) fn ops() -> Vec<Definition> {
    vec![
        unary("Log1p", 29, FLOATS).traced(Traced::LoweredIfLate).since(29).decompose(
            |b, _, inputs| {
                // The ratio corrects for what the sum rounds away.
                let [x] = required(inputs);
                let sum = formula!(b, Add(x, 1.0))?;
                let kept = formula!(b, Sub(sum, 1.0))?;
                let ratio = formula!(b, Where(Equal(kept, x), 1.0, Div(x, kept)))?;
                gives(formula!(b, Where(Equal(kept, 0.0), x, Mul(Log(sum), ratio))))
            },
        ),
        unary("Expm1", 29, FLOATS).traced(Traced::LoweredIfLate).since(29).decompose(
            |b, _, inputs| {
                // Near 0, the ratio corrects for the rounding of the power.
                let [x] = required(inputs);
                let power = formula!(b, Exp(x))?;
                let excess = formula!(b, Sub(power, 1.0))?;
                let near =
                    formula!(b, Where(Equal(power, 1.0), x, Mul(excess, Div(x, Log(power)))))?;
                gives(formula!(b, Where(Less(Abs(x), 1.0), near, excess)))
            },
        ),
        unary("Atan", 7, FLOATS),
        curve!("Tan", 7, |b, _, x| formula!(b, Div(Sin(x), Cos(x)))),
        curve!("Asin", 7, |b, _, x| formula!(b, Atan(Div(x, Sqrt(Mul(Sub(1.0, x), Add(1.0, x))))))),
        curve!("Acos", 7, |b, _, x| formula!(
            b,
            Mul(Atan(Div(Sqrt(Sub(1.0, x)), Sqrt(Add(1.0, x)))), 2.0)
        )),
        curve!("Cosh", 9, |b, _, x| {
            let root = formula!(b, Exp(Mul(x, 0.5)))?;
            formula!(b, Add(Mul(Mul(root, 0.5), root), Div(Div(0.5, root), root)))
        }),
        curve!("Sinh", 9, |b, _, x| formula!(b, Mul(Tanh(x), Cosh(x)))),
        curve!("Atanh", 9, |b, _, x| formula!(b, Mul(Sub(Log1p(x), Log1p(Neg(x))), 0.5))),
        curve!("Asinh", 9, |b, _, x| {
            let size = formula!(b, Abs(x))?;
            let square = formula!(b, Mul(x, x))?;
            let excess = formula!(b, Add(size, Div(square, Add(Sqrt(Add(square, 1.0)), 1.0))))?;
            formula!(b, Mul(Sign(x), { inverse_hyperbolic(b, size, excess)? }))
        }),
        curve!("Acosh", 9, |b, _, x| {
            let less = formula!(b, Sub(x, 1.0))?;
            let excess = formula!(b, Add(less, Mul(Sqrt(less), Sqrt(Add(x, 1.0)))))?;
            inverse_hyperbolic(b, x, excess)
        }),
        Definition::composite("IsNaN", [data("X")], |b, op, inputs| {
            let (_, [x]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
            gives(formula!(b, Not(Equal(x, x))))
        }),
        Definition::new(
            "IsInf",
            10,
            [data("X")],
            |site| site.dtype(Takes::Floats).and(Type::one(DType::BOOL, site.input(0).shape)),
            Action::Kernel(Arrange::Broadcast, "X → Y, of one shape, fixed as bool."),
        )
        .fixed_output()
        .decompose(|b, op, inputs| {
            let [x] = required(inputs);
            gives(match (op.int("detect_negative") != 0, op.int("detect_positive") != 0) {
                (true, true) => formula!(b, Equal(Abs(x), { f64::INFINITY })),
                (true, false) => formula!(b, Equal(x, { f64::NEG_INFINITY })),
                (false, true) => formula!(b, Equal(x, { f64::INFINITY })),
                (false, false) => formula!(b, Less(x, x)),
            })
        })
        .attribute("detect_negative", 1)
        .shown()
        .attribute("detect_positive", 1)
        .shown(),
    ]
}

/// `log(1 + excess)`, where that sum tends to twice `x`.
fn inverse_hyperbolic(b: &mut Builder<'_>, x: Value, excess: Value) -> Result<Value> {
    formula!(b, Where(Less(HUGE, x), Add(Log(x), LN_2), Log1p(excess)))
}

/// Whether each element is neither infinite nor NaN.
pub(super) fn is_finite(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    formula!(b, Less(Abs(x), { f64::INFINITY }))
}
