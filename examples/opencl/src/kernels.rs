//! Registers the primitives, and turns each call into a launch. The host builds `Softmax`,
//! `LayerNormalization`, `Gelu`, `Transpose`, `Concat` and many more out of these.

use plugbay_api::kernel::{Call, KernelSpec, Kind, Node, Setup};
use plugbay_api::{DType, Error, Registrar, Result};

use crate::device::OpenCl;
use crate::launch::{Function, GROUP, RANK};

type Compute = fn(&Function, &Call<'_, OpenCl>) -> Result<()>;
/// What follows the op in the name of the function that a node needs.
type Suffix = fn(&Node<'_, OpenCl>) -> Result<String>;

pub fn register(registrar: &mut Registrar, kind: &Kind<OpenCl>) -> Result<()> {
    // Compiling blocks, which `create` may do and `compute` may not.
    let mut add = |op: &'static str, spec, suffix: Suffix, compute: Compute| {
        let create = move |node: &Setup<'_, OpenCl>| {
            Function::load(node.device(), &format!("{op}_{}", suffix(node)?))
        };
        registrar.prepared_kernel(kind, spec, create, compute)
    };
    let dtype: Suffix = |node| Ok(node.input(0)?.dtype().to_string());
    let width: Suffix = |node| Ok(node.input(0)?.dtype().size().to_string());
    let pair: Suffix =
        |node| Ok(format!("{}_{}", node.input(0)?.dtype(), node.describe_output(0)?.dtype()));
    let strided = |op, dtypes| KernelSpec::new(op, dtypes).strided().supports(fits_layout);
    let (floats, casts) = (&[DType::F32], &[DType::F32, DType::I32, DType::I64, DType::BOOL]);

    for op in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sqrt", "Exp", "Erf", "Tanh"] {
        add(op, strided(op, floats), dtype, elementwise)?;
    }
    add("Cast", strided("Cast", casts), pair, elementwise)?;
    add("Copy", strided("Copy", DType::ALL).domain("plugbay"), width, elementwise)?;
    add("Gather", KernelSpec::new("Gather", DType::ALL).faults(), width, gather)?;
    add("ReduceSum", KernelSpec::new("ReduceSum", floats), dtype, reduce)?;
    add("ReduceMax", KernelSpec::new("ReduceMax", floats), dtype, reduce)?;
    add("MatMul", KernelSpec::new("MatMul", floats), dtype, matmul)
}

fn fits_layout(node: &Node<'_, OpenCl>) -> Result<()> {
    match node.describe_output(0)?.shape().len() {
        ..=RANK => Ok(()),
        rank => Err(Error::unimplemented(format!("it takes {RANK} dimensions, not {rank}"))),
    }
}

/// The host has broadcast the inputs, so all the tensors have one shape.
fn elementwise(function: &Function, call: &Call<'_, OpenCl>) -> Result<()> {
    let mut tensors = vec![*call.output(0)?];
    for index in 0..call.input_count() {
        tensors.push(*call.input(index)?);
    }
    fits_layout(call)?;
    let (shape, mut layout) = (tensors[0].shape(), [0; 1 + 4 * RANK]);
    layout[0] = shape.len() as i64;
    let rows = [shape].into_iter().chain(tensors.iter().map(|tensor| tensor.strides()));
    for (slots, row) in layout[1..].chunks_mut(RANK).zip(rows) {
        slots[..row.len()].copy_from_slice(row);
    }
    // SAFETY: each item touches one element of each tensor, found by that tensor's own strides.
    unsafe { function.launch(call, tensors[0].count(), &tensors, layout) }
}

/// `data [outer, n, inner]` and `indices [count]` give `Y [outer, count, inner]`.
fn gather(function: &Function, call: &Call<'_, OpenCl>) -> Result<()> {
    let (data, indices, y) = (call.input(0)?, call.input(1)?, call.output(0)?);
    let sizes = [data.shape()[1], data.shape()[2], indices.shape()[0]];
    // SAFETY: the sizes are the tensors' own, and the function checks each index.
    unsafe { function.launch(call, y.count(), &[*y, *data, *indices, *call.fault()?], sizes) }
}

/// `X [outer, n, inner]` gives `Y [outer, inner]`, with a group for each element of `Y`.
fn reduce(function: &Function, call: &Call<'_, OpenCl>) -> Result<()> {
    let (x, y) = (call.input(0)?, call.output(0)?);
    // SAFETY: the sizes are the tensors' own.
    unsafe { function.launch(call, y.count() * GROUP, &[*y, *x], [x.shape()[1], x.shape()[2]]) }
}

/// `A [batch.., M, K]` and `B [batch.., K, N]`, with an item for each 4×8 tile of the product.
fn matmul(function: &Function, call: &Call<'_, OpenCl>) -> Result<()> {
    let (a, b, y) = (call.input(0)?, call.input(1)?, call.output(0)?);
    let (&[.., m, k], &[.., n]) = (a.shape(), b.shape()) else {
        return Err(Error::invalid("the inputs must be matrices"));
    };
    let (rows, columns) = (m as usize, n as usize);
    let tiles = y.count() / (rows * columns) * rows.div_ceil(4) * columns.div_ceil(8);
    // SAFETY: the sizes are the tensors' own, and tiles stop at the edges.
    unsafe { function.launch(call, tiles, &[*y, *a, *b], [m, k, n]) }
}
