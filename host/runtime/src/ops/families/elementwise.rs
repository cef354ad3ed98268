//! Ops that compute each element on its own, with broadcasting.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use super::*;
use crate::ir::dtype_from_onnx;
use crate::ops::Rewrite;
use crate::ops::definition::Infer;

pub(super) const NUMBERS: Infer = |site| Type::one(site.dtype(Takes::Numbers)?, site.broadcast()?);
pub(super) const FLOATS: Infer = |site| Type::one(site.dtype(Takes::Floats)?, site.broadcast()?);
const BOOLS: Infer = |site| Type::one(site.dtype(Takes::Bools)?, site.broadcast()?);
const ORDER: Infer =
    |site| site.dtype(Takes::Numbers).and_then(|_| Type::one(DType::BOOL, site.broadcast()?));

pub(super) fn unary(name: &str, form: u32, infer: Infer) -> Definition {
    Definition::new(
        name,
        form,
        [data("X")],
        infer,
        Action::Kernel(Arrange::Broadcast, "X → Y, of one shape."),
    )
}

pub(super) fn binary(name: &str, form: u32, infer: Infer) -> Definition {
    let action =
        Action::Kernel(Arrange::Broadcast, "A, B → C. A and B are broadcast to C's shape.");
    Definition::new(name, form, [data("A"), data("B")], infer, action)
}

fn comparison(name: &str, form: u32, infer: Infer) -> Definition {
    let action = Action::Kernel(
        Arrange::Broadcast,
        "A, B → C, fixed as bool. A and B are broadcast to C's shape.",
    );
    Definition { action, ..binary(name, form, infer).fixed_output() }
}

/// Min or Max, whose kernels take two inputs however many a node has.
fn extremum(name: &str) -> Definition {
    let lower: Rewrite = |b, op, inputs| {
        if inputs.len() == 2 { Ok(None) } else { gives(chain(b, &op.definition.name, inputs)) }
    };
    Definition { inputs: vec![data("data").variadic()], ..binary(name, 8, NUMBERS).lower(lower) }
}

fn chain(b: &mut Builder<'_>, name: &str, inputs: &[Option<Value>]) -> Result<Value> {
    let [first] = required(inputs);
    inputs[1..].iter().flatten().try_fold(first, |so_far, &next| b.call(name, &[so_far, next]))
}

/// `name(number, x)`.
fn number_first(b: &mut Builder<'_>, name: &str, number: f64, x: Value) -> Result<Value> {
    let number = b.number(x, number)?;
    b.call(name, &[number, x])
}

fn or_equal(b: &mut Builder<'_>, strict: &str, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let pair: [Value; 2] = required(inputs);
    let either = [b.call(strict, &pair)?, b.call("Equal", &pair)?];
    gives(b.call("Or", &either))
}

/// `-name(-x, ..)`. Only for floats: the least integer is its own negation.
fn mirrored(b: &mut Builder<'_>, name: &str, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    if !b.dtype(required::<1>(inputs)[0])?.is_float() {
        return Ok(None);
    }
    let negated: Result<Vec<_>> = inputs.iter().flatten().map(|&x| b.call("Neg", &[x])).collect();
    let result = b.call(name, &negated?)?;
    gives(b.call("Neg", &[result]))
}

/// Not, And, Or or Xor, as a choice by the first input.
fn selected_logic(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let [if_true, if_false] = match optional(inputs, 1) {
        None => [b.number(x, 0.0)?, b.number(x, 1.0)?],
        Some(y) if op.is("And") => [y, b.number(x, 0.0)?],
        Some(y) if op.is("Or") => [b.number(x, 1.0)?, y],
        Some(y) => [b.call("Not", &[y])?, y],
    };
    gives(b.call("Where", &[x, if_true, if_false]))
}

/// Zero and NaN are their own sign.
fn sign(b: &mut Builder<'_>, _: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let (negative, positive) = (b.with_number("Less", x, 0.0)?, number_first(b, "Less", 0.0, x)?);
    let (minus_one, one) = (b.number(x, -1.0)?, b.number(x, 1.0)?);
    let otherwise = b.call("Where", &[negative, minus_one, x])?;
    gives(b.call("Where", &[positive, one, otherwise]))
}

/// Cast's attributes for the 8-bit floats, which no dtype here is.
fn with_float8_attributes(definition: Definition) -> Definition {
    definition
        .attribute("saturate", 1)
        .attribute("round_mode", "up")
        .attribute_since("round_mode", 24)
}

pub(super) fn ops() -> Vec<Definition> {
    let floats = [("Sqrt", 6), ("Exp", 6), ("Log", 6), ("Tanh", 6), ("Sin", 7), ("Cos", 7)];
    let whole = |(name, form)| unary(name, form, FLOATS).numerics(|_| Numerics::Steps);
    let floats = floats.map(|(name, form)| unary(name, form, FLOATS)).into_iter();
    let floats = floats.chain([("Floor", 6), ("Round", 11)].map(whole));
    let arithmetic = ["Add", "Mul", "Div"].map(|name| binary(name, 7, NUMBERS));
    let logic = ["And", "Or", "Xor"].map(|name| binary(name, 7, BOOLS).decompose(selected_logic));
    let rest = [
        // Integers wrap, so this is exact for them too.
        binary("Sub", 7, NUMBERS).decompose(|b, _, inputs| {
            let [x, y] = required(inputs);
            let negated = b.call("Neg", &[y])?;
            gives(b.call("Add", &[x, negated]))
        }),
        unary("Erf", 9, FLOATS).upgrade(13, |b, _, inputs| {
            // It also took integers.
            let [x] = required(inputs);
            let Some(dtype) = b.dtype(x).ok().filter(|dtype| dtype.is_integer()) else {
                return Ok(None);
            };
            let y = formula!(b, Erf({ b.cast(x, DType::F64)? }))?;
            gives(b.cast(y, dtype))
        }),
        unary("Ceil", 6, FLOATS)
            .numerics(|_| Numerics::Steps)
            .decompose(|b, _, inputs| mirrored(b, "Floor", inputs)),
        unary("Not", 1, BOOLS).decompose(selected_logic),
        unary("Sign", 9, NUMBERS).numerics(|_| Numerics::Steps).decompose(sign),
        unary("Neg", 6, NUMBERS)
            .numerics(|_| Numerics::Selects)
            .decompose(|b, _, inputs| gives(b.with_number("Mul", required::<1>(inputs)[0], -1.0))),
        unary("Relu", 6, NUMBERS)
            .numerics(|_| Numerics::Selects)
            .decompose(|b, _, inputs| gives(b.with_number("Max", required::<1>(inputs)[0], 0.0))),
        unary("Reciprocal", 6, FLOATS)
            .decompose(|b, _, inputs| gives(number_first(b, "Div", 1.0, required::<1>(inputs)[0]))),
        unary("Abs", 6, NUMBERS).numerics(|_| Numerics::Selects).decompose(|b, _, inputs| {
            let [x] = required(inputs);
            if matches!(b.dtype(x)?, DType::U8 | DType::U16 | DType::U32 | DType::U64) {
                return gives(Ok(x));
            }
            let negated = b.call("Neg", &[x])?;
            gives(b.call("Max", &[x, negated]))
        }),
        unary("Sigmoid", 6, FLOATS).decompose(|b, _, inputs| {
            let negated = b.call("Neg", &required::<1>(inputs))?;
            let power = b.call("Exp", &[negated])?;
            let sum = b.with_number("Add", power, 1.0)?;
            gives(b.call("Reciprocal", &[sum]))
        }),
        (unary("Gelu", 20, FLOATS).attribute("approximate", "none").shown())
            .complete(|op| op.choice("approximate", &["none", "tanh"]).map(drop))
            .decompose(gelu),
        binary("Pow", 7, NUMBERS).lower(mixed_power).decompose(|b, _, inputs| {
            let [x, y] = required(inputs);
            let exponent = b.program.facts(y).constant.as_ref();
            let scalar = exponent
                .filter(|array| shape::product(array.shape()) == 1)
                .map(|array| array.to_f64()[0]);
            let keeps_shape = b.ty(y)?.shape.len() <= b.ty(x)?.shape.len();
            match scalar.filter(|_| keeps_shape) {
                Some(2.0) => gives(b.call("Mul", &[x, x])),
                Some(3.0) => gives(chain(b, "Mul", &[Some(x); 3])),
                _ => Ok(None),
            }
        }),
        extremum("Min")
            .numerics(|_| Numerics::Selects)
            .decompose(|b, _, inputs| mirrored(b, "Max", inputs)),
        extremum("Max").numerics(|_| Numerics::Selects),
        comparison("Equal", 7, |site| {
            site.dtype(Takes::Any).and_then(|_| Type::one(DType::BOOL, site.broadcast()?))
        })
        .numerics(|_| Numerics::Steps),
        comparison("Less", 7, ORDER).numerics(|_| Numerics::Steps),
        comparison("Greater", 7, ORDER).numerics(|_| Numerics::Steps).decompose(|b, _, inputs| {
            let [x, y] = required(inputs);
            gives(b.call("Less", &[y, x]))
        }),
        comparison("LessOrEqual", 12, ORDER)
            .numerics(|_| Numerics::Steps)
            .decompose(|b, _, inputs| or_equal(b, "Less", inputs)),
        comparison("GreaterOrEqual", 12, ORDER)
            .numerics(|_| Numerics::Steps)
            .decompose(|b, _, inputs| or_equal(b, "Greater", inputs)),
        Definition::new(
            "Where",
            9,
            [fixed("condition"), data("X"), data("Y")],
            |site| match site.input(0).dtype {
                DType::BOOL => Type::one(site.dtype(Takes::Any)?, site.broadcast()?),
                other => Err(Error::invalid(format!("the condition must be bool, but is {other}"))),
            },
            Action::Kernel(
                Arrange::Broadcast,
                "condition, fixed as bool; X, Y → Z. All are broadcast to Z's shape.",
            ),
        )
        .numerics(|_| Numerics::Selects),
        with_float8_attributes(
            Definition::new(
                "Cast",
                6,
                [data("input")],
                |site| Type::one(dtype_from_onnx(site.op.int("to"))?, site.input(0).shape),
                Action::Kernel(
                    Arrange::Broadcast,
                    "X → Y, of one shape and different dtypes. The kernel lists both.",
                ),
            )
            .numerics(|_| Numerics::Casts),
        )
        .with("to", Presence::Required, 0)
        .lower(|b, op, inputs| {
            let [x] = required(inputs);
            if b.dtype(x)? == dtype_from_onnx(op.int("to"))? { gives(Ok(x)) } else { Ok(None) }
        }),
        with_float8_attributes(
            Definition::composite(
                "CastLike",
                [data("input"), data("target_type")],
                |b, _, inputs| {
                    let [x, like] = required(inputs);
                    gives(b.cast(x, b.dtype(like)?))
                },
            )
            .numerics(|_| Numerics::Casts),
        ),
        Definition::composite("Sum", [data("data").variadic()], |b, _, inputs| {
            gives(chain(b, "Add", inputs))
        })
        .numerics(|_| Numerics::Rounds),
        Definition::composite("Mean", [data("data").variadic()], |b, _, inputs| {
            let sum = chain(b, "Add", inputs)?;
            gives(b.with_number("Div", sum, inputs.len() as f64))
        })
        .numerics(|_| Numerics::Rounds),
        Definition::composite(
            "Clip",
            [
                data("input"),
                data("min").optional().attribute_before(11),
                data("max").optional().attribute_before(11),
            ],
            |b, _, inputs| {
                let [mut x] = required(inputs);
                for (name, bound) in ["Max", "Min"].into_iter().zip(&inputs[1..]) {
                    if let Some(bound) = *bound {
                        let bound = b.cast(bound, b.dtype(x)?)?;
                        x = b.call(name, &[x, bound])?;
                    }
                }
                gives(Ok(x))
            },
        )
        .numerics(|_| Numerics::Selects)
        .upgrade(11, |b, op, inputs| {
            // The attributes' defaults were the largest finite numbers, so infinities were clipped.
            let mut bound = |index, default| {
                optional(inputs, index).or_else(|| Some(b.constant(Array::scalar(default))))
            };
            let inputs = [inputs[0], bound(1, f32::MIN), bound(2, f32::MAX)];
            b.apply(op.clone(), &inputs).map(Some)
        }),
    ];
    floats.chain(arithmetic).chain(logic).chain(rest).collect()
}

/// Kernels take a base and an exponent of one type. The result has the base's.
fn mixed_power(b: &mut Builder<'_>, _: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, y] = required(inputs);
    let (base, exponent) = (b.dtype(x)?, b.dtype(y)?);
    // Rounding a large integer exponent could make an odd one even.
    let small = |array: &Array| array.numbers().all(|value| value.abs() <= f64::from(1 << 24));
    let may_round = exponent.is_integer()
        && exponent.size() > 2
        && !b.program.facts(y).constant.as_ref().is_some_and(small);
    let common = match (base.is_float(), exponent.is_float()) {
        _ if base == exponent || base == DType::BOOL => return Ok(None),
        (true, _) if may_round => DType::F64,
        (true, _) if base.size() < 4 => DType::F32,
        (true, _) => base,
        (false, true) => DType::F64,
        (false, false) => DType::I64,
    };
    let pair = [b.cast(x, common)?, b.cast(y, common)?];
    let power = b.call("Pow", &pair)?;
    gives(b.cast(power, base))
}

fn gelu(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let curve = if op.choice("approximate", &["none", "tanh"])? == "none" {
        let scaled = b.with_number("Mul", x, FRAC_1_SQRT_2)?;
        b.call("Erf", &[scaled])?
    } else {
        let cube = chain(b, "Mul", &[Some(x); 3])?;
        let cubic = b.with_number("Mul", cube, 0.044715)?;
        let sum = b.call("Add", &[x, cubic])?;
        let scaled = b.with_number("Mul", sum, (2.0 / PI).sqrt())?;
        b.call("Tanh", &[scaled])?
    };
    let factors = [b.with_number("Add", curve, 1.0)?, b.with_number("Mul", x, 0.5)?];
    gives(b.call("Mul", &factors))
}
