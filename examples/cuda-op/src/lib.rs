//! `com.example.SwiGLU`, with a CUDA kernel that runs on the `cuda` plugin's devices.

use plugbay_api::kernel::{
    Call, CudaDevice, CudaFunction, Inference, KernelSpec, Kind, OpSpec, Setup,
};
use plugbay_api::{DType, Error, Plugin, Registrar, Result};

const DOMAIN: &str = "com.example";
const BLOCK: u32 = 256;
const MOST_BLOCKS: u64 = 4096;

plugbay_api::export_plugin!(
    Plugin::new("swiglu", env!("CARGO_PKG_VERSION"), register)
        .description(env!("CARGO_PKG_DESCRIPTION"))
);

fn register(registrar: &mut Registrar) -> Result<()> {
    let op = OpSpec::new(DOMAIN, "SwiGLU", 2, 1).pure().examples(include_str!("examples.json"));
    registrar.op(op, infer)?;
    let kernel = KernelSpec::new("SwiGLU", &[DType::F32]).domain(DOMAIN);
    registrar.prepared_kernel(&Kind::cuda(), kernel, create, compute)
}

/// `gate`, `up` and `Y` have one shape. A size that is not known yet is -1.
fn infer(node: &Inference<'_>) -> Result<()> {
    let (gate, up) = (node.input(0)?, node.input(1)?);
    let (a, b) = (gate.shape(), up.shape());
    if a.len() != b.len() || a.iter().zip(b).any(|(&a, &b)| a != b && a.min(b) >= 0) {
        return Err(Error::invalid(format!("gate is {a:?} but up is {b:?}; they must match")));
    }
    node.define_output(0, gate.dtype(), a)
}

/// The `cuda` plugin compiles the source for the GPU at hand, and keeps the result on disk.
fn create(setup: &Setup<'_, CudaDevice>) -> Result<CudaFunction> {
    setup.cuda()?.compile(include_str!("swiglu.cu"), "swiglu")
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Arguments {
    gate: u64,
    up: u64,
    y: u64,
    count: u64,
}

fn compute(function: &CudaFunction, call: &Call<'_, CudaDevice>) -> Result<()> {
    let (cuda, gate, up, y) = (call.cuda()?, call.input(0)?, call.input(1)?, call.output(0)?);
    let arguments = Arguments {
        gate: cuda.address(&gate)?,
        up: cuda.address(&up)?,
        y: cuda.address(&y)?,
        count: y.count() as u64,
    };
    let blocks = arguments.count.div_ceil(BLOCK.into()).min(MOST_BLOCKS) as u32;
    // SAFETY: the kernel takes these arguments, and touches `count` elements of each tensor, which
    // `infer` has shown to have one shape.
    unsafe { cuda.launch(*function, [blocks, 1, 1], [BLOCK, 1, 1], 0, arguments) }
}
