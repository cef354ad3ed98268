//! A custom op for Plugbay: `ScaledAdd(X, Y) = alpha * X + Y`.

use plugbay_api::kernel::{Attribute, Call, Foreign, Inference, KernelSpec, Kind, OpSpec};
use plugbay_api::{DType, Error, Plugin, Registrar, Result};

const NAME: &str = "@NAME@";
const DOMAIN: &str = "com.example.@NAME@";
const OP: &str = "ScaledAdd";

/// What `plugbay check` holds the op's kernels to.
const EXAMPLES: &str = r#"[
    {"attributes": {"alpha": 2.0},
     "inputs": [{"dtype": "float32", "shape": [3], "values": [1, -2, 0.5]},
                {"dtype": "float32", "shape": [3], "values": [10, 20, 30]}],
     "outputs": [{"dtype": "float32", "shape": [3], "values": [12, 16, 31]}]},
    {"inputs": [{"dtype": "float32", "shape": [2, 1], "values": [1, 2]},
                {"dtype": "float32", "shape": [2, 1], "values": [3, 4]}],
     "outputs": [{"dtype": "float32", "shape": [2, 1], "values": [4, 6]}]}
]"#;

plugbay_api::export_plugin!(
    Plugin::new(NAME, env!("CARGO_PKG_VERSION"), register).description("A new op")
);

fn register(registrar: &mut Registrar) -> Result<()> {
    // Two inputs and one output. Being pure lets the host compute it ahead of time on constants.
    let op = OpSpec::new(DOMAIN, OP, 2, 1)
        .attribute("alpha", Attribute::Float(1.0))
        .pure();
    registrar.op(op.examples(EXAMPLES), infer)?;

    // The CPU is another plugin's device. `host.v1` gives the kernel its memory as slices.
    let cpu = Kind::foreign("cpu", "host.v1");
    registrar.kernel(
        &cpu,
        KernelSpec::new(OP, &[DType::F32]).domain(DOMAIN),
        compute,
    )
}

/// Checks the inputs, and gives the output's type and shape. A size that is not known yet is -1.
fn infer(node: &Inference<'_>) -> Result<()> {
    let (x, y) = (node.input(0)?, node.input(1)?);
    let agree = |(&a, &b): (&i64, &i64)| a == b || a == -1 || b == -1;
    if x.shape().len() != y.shape().len() || !x.shape().iter().zip(y.shape()).all(agree) {
        let shapes = format!("{:?} and {:?}", x.shape(), y.shape());
        return Err(Error::invalid(format!(
            "X and Y must have one shape, but have {shapes}"
        )));
    }
    node.define_output(0, x.dtype(), x.shape())
}

/// The inputs are contiguous and have passed `infer`, and the output is allocated.
fn compute(call: &Call<'_, Foreign>) -> Result<()> {
    let alpha = call.attribute("alpha").float()? as f32;
    let (x, y) = (
        call.input(0)?.values::<f32>()?,
        call.input(1)?.values::<f32>()?,
    );
    for (i, z) in call.output(0)?.values::<f32>()?.iter_mut().enumerate() {
        *z = alpha * x[i] + y[i];
    }
    Ok(())
}
