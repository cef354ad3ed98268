//! Ops that compute each element from those at the same place, which all follow strides.

use plugbay_api::{DType, Result};

use super::job::{Job, View};
use super::map::{self, Operands, by_width};
use super::{Kernels, Spec};
use crate::modules::catalog::{COMPARABLE, FLOATS, File, INTEGERS, NUMBERS};
use crate::modules::parameters::type_code;

const BOOLEANS: &[DType] = &[DType::BOOL];

/// Ops whose kernel has the op's name, in the module for the first input's dtype.
const PLAIN: &[(File, &[DType], &[&str])] = &[
    (File::Unary, NUMBERS, &["Abs", "Neg", "Relu", "Sign"]),
    (File::Unary, FLOATS, &["Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Round"]),
    (File::Unary, FLOATS, &["Sigmoid", "Sin", "Sqrt", "Tanh", "Atan", "Expm1", "Log1p"]),
    (File::Unary, FLOATS, &["HardSigmoid", "HardSwish", "LeakyRelu"]),
    (File::Binary, NUMBERS, &["Add", "Sub", "Mul", "Max", "Min", "Pow"]),
    (File::Binary, FLOATS, &["Div", "Mod"]),
    (File::Binary, INTEGERS, &["BitwiseAnd", "BitwiseOr", "BitwiseXor"]),
    (File::Binary, NUMBERS, &["Greater", "GreaterOrEqual", "Less", "LessOrEqual"]),
    (File::Binary, COMPARABLE, &["Equal"]),
    (File::Binary, BOOLEANS, &["And", "Not", "Or", "Xor"]),
];

fn spec(op: &str, dtypes: &[DType]) -> Spec {
    Spec::new(op, dtypes).strided()
}

pub fn register(kernels: &mut Kernels) -> Result<()> {
    for &(file, dtypes, ops) in PLAIN {
        for &op in ops {
            let spec = spec(op, dtypes).in_place(0);
            let spec = if file == File::Binary && op != "Not" { spec.in_place(1) } else { spec };
            kernels.add(spec, move |job| apply(job, file, op, 0))?;
        }
    }
    // Kernels of their own, so that floats do not pay for a fault word.
    for op in ["Div", "Mod"] {
        kernels.add(spec(op, INTEGERS).faults(), move |job| {
            apply(job, File::Binary, op, job.fault()?)
        })?;
    }
    kernels.add(spec("Gelu", FLOATS).in_place(0), |job| {
        let is_tanh = job.call.attribute("approximate").string()? == b"tanh";
        apply(job, File::Unary, if is_tanh { "GeluTanh" } else { "Gelu" }, 0)
    })?;
    kernels.add(spec("Where", DType::ALL).in_place(1).in_place(2), |job| {
        let views = [job.output()?, job.input(0)?, job.input(1)?, job.input(2)?];
        let kernel =
            by_width(File::Movement, &["where1", "where2", "where4", "where8"], views[0].width());
        Operands::new(&views).launch(job, kernel)
    })?;
    kernels.add(spec("Cast", DType::ALL), |job| cast(job, job.output()?, job.input(0)?))?;
    kernels.add(spec("Copy", DType::ALL).domain("plugbay"), |job| {
        map::copy(job, job.output()?, job.input(0)?)
    })
}

fn apply(job: &Job, file: File, name: &'static str, fault: u64) -> Result<()> {
    let views = [job.output()?, job.input(0)?, job.optional_input(1)?];
    let mut operands = Operands::new(&views);
    operands.fault = fault;
    let number = |name| job.call.attribute(name).float().map(|value| value as f32);
    match name {
        "Mod" => operands.mode = job.flag("fmod")?,
        "LeakyRelu" => operands.coefficients[0] = number("alpha")?,
        "HardSigmoid" => operands.coefficients = [number("alpha")?, number("beta")?],
        _ => {}
    }
    operands.launch(job, (file.of(views[1].dtype), name))
}

fn cast(job: &Job, y: View, x: View) -> Result<()> {
    let packed = match (x.dtype, y.dtype) {
        (DType::F32, DType::F16) => Some("f32_to_f16"),
        (DType::F32, DType::BF16) => Some("f32_to_bf16"),
        (DType::F16, DType::F32) => Some("f16_to_f32"),
        (DType::BF16, DType::F32) => Some("bf16_to_f32"),
        _ => None,
    };
    let views = [y, x];
    let mut operands = Operands::new(&views);
    operands.mode = type_code(x.dtype) << 8 | type_code(y.dtype);
    operands.takes_packs = packed.is_some();
    operands.launch(job, (File::Cast.untyped(), packed.unwrap_or("any_to_any")))
}
