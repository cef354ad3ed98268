//! Ops that compute each element from those at the same place, which all follow strides.

use plugbay_api::{DType, Result};

use super::job::Job;
use super::map::{self, Operands, by_width};
use super::view::View;
use super::{Kernels, Spec};
use crate::modules::catalog::{COMPARABLE, FLOATS, File, INTEGERS, NUMBERS};
use crate::modules::parameters::type_code;

const BOOLEANS: &[DType] = &[DType::BOOL];

/// Kernels that have their op's name, in the module for the inputs' dtype.
const PLAIN: &[(File, &[DType], &[&str])] = &[
    (File::Unary, NUMBERS, &["Abs", "Neg", "Relu", "Sign"]),
    (File::Unary, FLOATS, &["Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Round"]),
    (File::Unary, FLOATS, &["Sigmoid", "Sin", "Sqrt", "Tanh", "Atan", "Expm1", "Log1p"]),
    (File::Unary, FLOATS, &["Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"]),
    (File::Binary, NUMBERS, &["Add", "Sub", "Mul", "Max", "Min", "Pow"]),
    (File::Binary, FLOATS, &["Div", "Mod"]),
    (File::Binary, INTEGERS, &["BitwiseAnd", "BitwiseOr", "BitwiseXor"]),
    (File::Binary, NUMBERS, &["Greater", "GreaterOrEqual", "Less", "LessOrEqual"]),
    (File::Binary, COMPARABLE, &["Equal"]),
    (File::Binary, BOOLEANS, &["And", "Not", "Or", "Xor"]),
];

/// An op, by its kernel's name, with its `alpha` and `beta`.
pub struct Op {
    pub name: &'static str,
    pub coefficients: [f32; 2],
}

/// The name, if that is of a kernel whose last input may have this dtype.
pub fn known(name: &str, dtype: DType) -> Option<&'static str> {
    let rows = PLAIN.iter().filter(|(_, dtypes, _)| dtypes.contains(&dtype));
    let others = ["Cast", "Where"].iter().chain(dtype.is_float().then_some(&"GeluTanh"));
    rows.flat_map(|row| row.2).chain(others).copied().find(|&known| known == name)
}

fn spec(op: &str, dtypes: &[DType]) -> Spec {
    Spec::new(op, dtypes).channels_last()
}

pub fn register(kernels: &mut Kernels) -> Result<()> {
    for &(file, dtypes, ops) in PLAIN {
        for &op in ops {
            let spec = spec(op, dtypes).in_place(0);
            let spec = if file == File::Binary && op != "Not" { spec.in_place(1) } else { spec };
            kernels.add(spec, move |job| apply(job, op, 0))?;
        }
    }
    // Kernels of their own, so that floats do not pay for a fault word.
    for op in ["Div", "Mod"] {
        kernels.add(spec(op, INTEGERS).faults(), move |job| apply(job, op, job.fault()?))?;
    }
    kernels.add(spec("Where", DType::ALL).in_place(1).in_place(2), |job| apply(job, "Where", 0))?;
    kernels.add(spec("Cast", DType::ALL), |job| apply(job, "Cast", 0))?;
    kernels.add(spec("Copy", DType::ALL).domain("plugbay"), |job| {
        map::copy(job, job.output()?, job.input(0)?)
    })
}

fn apply(job: &Job, name: &'static str, fault: u64) -> Result<()> {
    let views = [job.output()?, job.input(0)?, job.optional_input(1)?, job.optional_input(2)?];
    let views = &views[..1 + job.node.input_count()];
    let number = |name| job.node.attribute(name).float().map(|value| value as f32);
    let mut op = Op { name, coefficients: [0.0; 2] };
    match name {
        "Div" | "Mod" => {
            let mut operands = Operands::new(views);
            (operands.fault, operands.mode) =
                (fault, if name == "Mod" { job.flag("fmod")? } else { 0 });
            return operands.launch(job, (File::Binary.of(views[1].dtype), name));
        }
        "Gelu" if job.node.attribute("approximate").string()? == b"tanh" => op.name = "GeluTanh",
        "LeakyRelu" => op.coefficients[0] = number("alpha")?,
        "HardSigmoid" => op.coefficients = [number("alpha")?, number("beta")?],
        _ => {}
    }
    op.launch(job, views)
}

impl Op {
    /// `views` are the output and the inputs.
    pub fn launch(&self, job: &Job, views: &[View]) -> Result<()> {
        let kernel = match (self.name, views) {
            ("Cast", &[y, x]) => return cast(job, y, x),
            ("Where", _) => by_width(
                File::Movement,
                &["where1", "where2", "where4", "where8"],
                views[0].width(),
            ),
            (name, [_, x]) if name != "Not" => (File::Unary.of(x.dtype), name),
            (name, _) => (File::Binary.of(views[1].dtype), name),
        };
        let mut operands = Operands::new(views);
        operands.coefficients = self.coefficients;
        operands.launch(job, kernel)
    }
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
