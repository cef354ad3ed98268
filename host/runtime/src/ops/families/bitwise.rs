//! Remainders, and ops on the bits of elements.

use super::elementwise::{NUMBERS, binary};
use super::*;
use crate::ir::dtype_from_onnx;

fn integers(site: &Site<'_>) -> Result<Types> {
    match site.dtype(Takes::Any)? {
        dtype if dtype.is_integer() => Type::one(dtype, site.broadcast()?),
        other => Err(Error::invalid(format!("takes integers, but was given {other}"))),
    }
}

pub(super) fn ops() -> Vec<Definition> {
    let documented = |definition, text| Definition {
        action: Action::Kernel(Arrange::Broadcast, text),
        ..definition
    };
    let remainder = "A, B → C, both broadcast to C's shape. C has the sign of B, or of A if `fmod` is 1. An integer \
                     divisor of 0 is an error or a fault.";
    let shift = "X, Y → Z, both broadcast to Z's shape. The direction is `LEFT` or `RIGHT`, which keeps X's sign. A Y \
                 that is negative, or not below the width, shifts every bit out.";
    vec![
        documented(
            binary("Mod", 28, NUMBERS)
                .widened(|op, inputs| {
                    if_dtype(inputs, 0, |it| it.is_float(), 28).filter(|_| op.int("fmod") == 0)
                })
                .numerics(|_| Numerics::Steps),
            remainder,
        )
        .attribute("fmod", 0)
        .shown()
        .complete(|op| match op.int("fmod") {
            0 | 1 => Ok(()),
            other => Err(Error::invalid(format!("the attribute fmod must be 0 or 1, not {other}"))),
        }),
        documented(
            binary("BitShift", 28, integers).widened(|_, inputs| {
                if_dtype(
                    inputs,
                    0,
                    |it| matches!(it, DType::I8 | DType::I16 | DType::I32 | DType::I64),
                    28,
                )
            }),
            shift,
        )
        .with("direction", Presence::Required, "LEFT")
        .shown()
        .complete(|op| op.choice("direction", &["LEFT", "RIGHT"]).map(drop)),
        binary("BitwiseAnd", 18, integers),
        binary("BitwiseOr", 18, integers).decompose(|b, _, inputs| {
            let [x, y] = required(inputs);
            gives(formula!(b, Add(Sub(x, BitwiseAnd(x, y)), y)))
        }),
        binary("BitwiseXor", 18, integers).decompose(|b, _, inputs| {
            let [x, y] = required(inputs);
            gives(formula!(b, Sub(Add(x, y), Mul(BitwiseAnd(x, y), 2.0))))
        }),
        Definition::composite("BitwiseNot", [data("X")], |b, op, inputs| {
            let (_, [x]) = (b.inspect(op, inputs, integers)?, required(inputs));
            gives(formula!(b, Sub({ -1.0 }, x)))
        }),
        Definition::new("BitCast", 26, [data("input")], bit_cast, Action::Reshape)
            .since(26)
            .numerics(|_| Numerics::Opaque)
            .with("to", Presence::Required, 0),
    ]
}

fn bit_cast(site: &Site<'_>) -> Result<Types> {
    let (from, to) = (site.input(0).dtype, dtype_from_onnx(site.op.int("to"))?);
    if from.size() != to.size() {
        return Err(Error::invalid(format!(
            "{from} and {to} differ in width; use Cast to convert values"
        )));
    }
    Type::one(to, site.input(0).shape)
}
