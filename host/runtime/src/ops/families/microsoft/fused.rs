//! Products, convolutions and activations that ONNX Runtime has fused.
//!
//! Each is written as the ops that it came from, which the planner then fuses as the device allows.

use super::*;
use crate::ops::is_half;

/// The activations of FusedGemm, each with the parameters that it needs.
const AFTER_GEMM: &[(&str, &[&str])] = &[
    ("Relu", &[]),
    ("Sigmoid", &[]),
    ("Softplus", &[]),
    ("Softsign", &[]),
    ("Tanh", &[]),
    ("Elu", &["alpha"]),
    ("LeakyRelu", &["alpha"]),
    ("ThresholdedRelu", &["alpha"]),
    ("HardSigmoid", &["alpha", "beta"]),
    ("ParametricSoftplus", &["alpha", "beta"]),
    ("ScaledTanh", &["alpha", "beta"]),
    ("Selu", &["alpha", "gamma"]),
];

/// Likewise for FusedConv, in the order of `activation_params`.
const AFTER_CONV: &[(&str, &[&str])] = &[
    ("HardSwish", &[]),
    ("Relu", &[]),
    ("Sigmoid", &[]),
    ("Tanh", &[]),
    ("LeakyRelu", &["alpha"]),
    ("Clip", &["min", "max"]),
    ("HardSigmoid", &["alpha", "beta"]),
];

pub(super) fn ops() -> Vec<Definition> {
    let product = |name| {
        Definition::composite(name, [data("A"), data("B")], matmul)
            .attribute("alpha", 1.0)
            .attribute("transA", 0)
            .attribute("transB", 0)
    };
    let gemm_inputs = [data("A"), data("B"), data("C").optional()];
    let conv_inputs = [data("X"), data("W"), data("B").optional(), data("Z").optional()];
    let conv = ["dilations", "kernel_shape", "pads", "strides"]
        .into_iter()
        .fold(Definition::composite("com.microsoft.FusedConv", conv_inputs, conv), |conv, name| {
            conv.with(name, Presence::Optional, Attribute::Ints(vec![]))
        });
    vec![
        Definition::composite("com.microsoft.Gelu", [data("X")], gelu),
        Definition::composite("com.microsoft.BiasGelu", [data("A"), data("B")], gelu),
        Definition::composite("com.microsoft.FastGelu", [data("X"), data("bias").optional()], gelu),
        Definition::composite("com.microsoft.QuickGelu", [data("X")], |b, op, inputs| {
            gives(b.call_with("Swish", &required::<1>(inputs), &forwarded(op)))
        })
        .attribute("alpha", f64::from(1.702_f32)),
        product("com.microsoft.TransposeMatMul"),
        product("com.microsoft.FusedMatMul")
            .attribute("transBatchA", 0)
            .attribute("transBatchB", 0),
        Definition::composite("com.microsoft.FusedGemm", gemm_inputs, gemm)
            .attribute("alpha", 1.0)
            .attribute("beta", 1.0)
            .attribute("transA", 0)
            .attribute("transB", 0)
            .with("activation", Presence::Optional, "")
            .with("activation_alpha", Presence::Optional, 0.0)
            .with("activation_beta", Presence::Optional, 0.0)
            .with("activation_gamma", Presence::Optional, 0.0),
        conv.attribute("auto_pad", "NOTSET")
            .attribute("group", 1)
            .with("activation", Presence::Optional, "")
            .with("activation_params", Presence::Optional, Attribute::Floats(vec![])),
    ]
}

/// The attributes that belong to the op of ONNX's inside.
fn forwarded(op: &Op) -> Vec<(&str, Attribute)> {
    let own = op.named_attributes().filter(|(name, _)| !name.starts_with("activation"));
    own.map(|(name, value)| (name, value.clone())).collect()
}

fn gelu(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    b.takes(op, inputs, Takes::Floats)?;
    let [mut x] = required(inputs);
    if let Some(bias) = optional(inputs, 1) {
        let width = b.ty(x)?.shape.last().copied().unwrap_or(1);
        b.inspect(op, inputs, |site| site.expect_shape(1, &[width]))?;
        x = formula!(b, Add(x, bias))?;
    }
    let approximate = if op.definition.name == "FastGelu" { "tanh" } else { "none" };
    gives(b.call_with("Gelu", &[x], &[("approximate", approximate.into())]))
}

fn matmul(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, alpha) = (b.takes(op, inputs, Takes::Floats)?, op.float("alpha"));
    let mut factors: [Value; 2] = required(inputs);
    for (x, flags) in factors.iter_mut().zip([["transBatchA", "transA"], ["transBatchB", "transB"]])
    {
        let rank = b.rank_of(*x)?;
        let mut order: Vec<_> = (0..rank).collect();
        if op.definition.name == "FusedMatMul" && op.int(flags[0]) != 0 {
            if rank < 3 {
                let (flag, ty) = (flags[0], b.ty(*x)?);
                return Err(Error::invalid(format!("{flag} needs a batch axis, which {ty} lacks")));
            }
            order[..rank - 1].rotate_left(1);
        }
        if op.int(flags[1]) != 0 && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        *x = b.permuted(*x, order)?;
        // The product may be in range only once it has been scaled.
        if is_half(dtype) && alpha != 1.0 {
            *x = b.single(*x)?;
        }
    }
    let product = b.call("MatMul", &factors)?;
    let y = if alpha == 1.0 { product } else { formula!(b, Mul(product, alpha))? };
    gives(b.cast(y, dtype))
}

fn gemm(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    b.takes(op, inputs, Takes::Floats)?;
    let operands: Vec<_> = inputs.iter().flatten().copied().collect();
    let y = b.call_with("Gemm", &operands, &forwarded(op))?;
    gives(activate(b, op, y, AFTER_GEMM, |_, parameter| {
        let name = format!("activation_{parameter}");
        op.get(&name).map(|_| op.float(&name)).ok_or(name)
    }))
}

fn conv(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    b.takes(op, inputs, Takes::Floats)?;
    let operands: Vec<_> = inputs.iter().take(3).flatten().copied().collect();
    let mut y = b.call_with("Conv", &operands, &forwarded(op))?;
    if let Some(residual) = optional(inputs, 3) {
        let sizes = &b.ty(y)?.shape;
        b.inspect(op, inputs, |site| site.expect_shape(3, sizes))?;
        y = formula!(b, Add(y, residual))?;
    }
    gives(activate(b, op, y, AFTER_CONV, |index, parameter| {
        let value = match op.get("activation_params") {
            Some(Attribute::Floats(values)) => values.get(index).copied(),
            _ => None,
        };
        value.ok_or_else(|| format!("activation_params to give its {parameter}"))
    }))
}

/// Applies the op's activation, if it has one. `parameter` gives a value by its position and its
/// name, or else the attribute that lacks it.
fn activate(
    b: &mut Builder<'_>,
    op: &Op,
    x: Value,
    choices: &[(&'static str, &[&'static str])],
    parameter: impl Fn(usize, &str) -> Result<f64, String>,
) -> Result<Value> {
    if op.get("activation").is_none() {
        return Ok(x);
    }
    let name = op.choice("activation", &Vec::from_iter(choices.iter().map(|choice| choice.0)))?;
    let names = choices.iter().find(|choice| choice.0 == name).map_or(&[][..], |choice| choice.1);
    let values = names.iter().enumerate().map(|(index, name)| parameter(index, name));
    let values = values.collect::<Result<Vec<_>, _>>().map_err(|missing| {
        Error::invalid(format!("the activation {name} needs the attribute {missing}"))
    })?;
    match (name, &values[..]) {
        ("Clip", &[low, high]) => formula!(b, Clip(x, low, high)),
        ("ScaledTanh", &[alpha, beta]) => formula!(b, Mul(Tanh(Mul(x, beta)), alpha)),
        ("ParametricSoftplus", &[alpha, beta]) => formula!(b, Mul(Softplus(Mul(x, beta)), alpha)),
        _ => {
            let attributes = names.iter().zip(values).map(|(&name, value)| (name, value.into()));
            b.call_with(name, &[x], &attributes.collect::<Vec<_>>())
        }
    }
}
