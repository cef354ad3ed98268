//! `MatMul`, `plugbay.FusedMatMul` and `MatMulInteger`. A constant B is packed once, when the node is prepared.

mod epilogue;
mod grouped;
mod integer;
mod matrix;
mod microkernel;
mod pack;
mod quantized;
#[cfg(test)]
mod tests;
mod thin;
mod tiling;

use plugbay_api::{DType, Element, Result};

use self::epilogue::Epilogue;
pub use self::matrix::{Batch, Matrix};
pub use self::microkernel::{HEIGHT, Microkernel, Panels, Tiled};
pub use self::pack::pack;
pub use self::quantized::Side;
use self::thin::Thin;
use self::tiling::Finish;
pub use self::tiling::{PRODUCTS_PER_COST, Right, multiply};
use crate::activation::Activation;
use crate::kernels::{Call, Input, Kernels, Setup, Spec, output, with_type};
use crate::machine::Machine;
use crate::simd::Simd;
use crate::weights;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    quantized::register(kernels)?;
    grouped::register(kernels)?;
    let simd = kernels.simd;
    let dtypes = [DType::F32, DType::F64, DType::I32, DType::I64, DType::U32, DType::U64];
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        Spec::new("MatMul", &dtypes).strided(),
        move |setup| Prepared::new(simd, setup),
        mat_mul,
    )?;
    let fused = Spec::new("FusedMatMul", &[DType::F32]).domain("plugbay").strided();
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        fused.supports(|node| Activation::of(node).map(drop)),
        move |setup| Ok((Activation::of(setup)?, Prepared::new(simd, setup)?)),
        fused_mat_mul,
    )
}

struct Prepared {
    simd: Simd,
    /// Whether B was consumed, and lies packed in the retained memory.
    packed: bool,
}

impl Prepared {
    fn new(simd: Simd, setup: &Setup) -> Result<Self> {
        let b = setup.input(1)?;
        let packed = b.has_data() && b.count() > 0 && b.shape().len() == 2 && b.dtype().is_float();
        if packed {
            with_type!(b.dtype(), floats, T => {
                let (b, width) = (Batch::<T>::of(b)?.first, T::microkernel(simd).width);
                let memory = weights::retain(setup, pack::packed_len(b.rows, b.columns, width))?;
                let machine = &Machine { simd, pool: setup.host() };
                pack::pack_in_parallel(machine, b, width, memory);
                Ok(())
            })?;
            setup.consume(1);
        }
        Ok(Self { simd, packed })
    }

    /// A, B, and the columns of their product.
    fn operands<'a, T: Element>(
        &self,
        call: &Call<'a>,
    ) -> Result<(Batch<'a, T>, Right<'a, T>, usize)> {
        let b = match self.packed {
            true => Right::Packed(weights::retained(call)?),
            false => Right::Plain(Batch::of(call.input(1)?)?),
        };
        let n = call.describe_output(0)?.shape().last().map_or(1, |&n| n as usize);
        Ok((Batch::of(call.input(0)?)?, b, n))
    }

    fn multiply_doubles(&self, call: &Call) -> Result<()> {
        let (a, b, n) = self.operands::<f64>(call)?;
        let machine = &Machine { simd: self.simd, pool: call.host() };
        tiling::multiply(machine, a, b, n, None, output(call)?);
        Ok(())
    }

    fn multiply_singles(&self, call: &Call, epilogue: Option<Epilogue>) -> Result<()> {
        let (machine, y) = (&Machine { simd: self.simd, pool: call.host() }, output(call)?);
        let (a, b, n) = self.operands(call)?;
        if let Right::Plain(b) = b
            && let Some(thin) = Thin::of(a.first, b.first)
        {
            let finish: Finish<f32> = &|row, columns, y| {
                epilogue.iter().for_each(|it| it.apply(self.simd, row, columns.clone(), y));
            };
            thin.multiply(machine, [a, b], epilogue.is_some().then_some(finish), y);
        } else if let Some(epilogue) = epilogue {
            epilogue.multiply(machine, (a, b, n), y);
        } else {
            tiling::multiply(machine, a, b, n, None, y);
        }
        Ok(())
    }
}

fn mat_mul(prepared: &Prepared, call: &Call) -> Result<()> {
    let a = call.input(0)?;
    match a.dtype() {
        DType::F32 => return prepared.multiply_singles(call, None),
        DType::F64 => return prepared.multiply_doubles(call),
        _ => {}
    }
    // Wrapping sums and products have the same bits whether or not they are signed.
    with_type!(crate::number::unsigned_like(a.dtype()), [u32, u64], T => {
        let machine = &Machine { simd: prepared.simd, pool: call.host() };
        integer::multiply::<T>(machine, Batch::of(a)?, Batch::of(call.input(1)?)?, output(call)?);
        Ok(())
    })
}

fn fused_mat_mul((activation, prepared): &(Activation, Prepared), call: &Call) -> Result<()> {
    let bias = call.optional_input(2).map(repeated_row).transpose()?;
    let residual = call.optional_input(3).map(Batch::of).transpose()?.map(|batch| batch.first);
    let epilogue = Epilogue { addends: [bias, residual], activation: *activation };
    prepared.multiply_singles(call, Some(epilogue))
}

/// A vector as a matrix that has it in every row.
fn repeated_row(vector: Input<'_>) -> Result<Matrix<'_, f32>> {
    let ((span, origin), columns) = (vector.span()?, vector.count());
    let stride = vector.strides().last().filter(|_| columns > 1).map_or(1, |&step| step as isize);
    Ok(Matrix { span, origin, rows: usize::MAX, columns, row_stride: 0, column_stride: stride })
}
