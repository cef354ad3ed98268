//! `MatMul` and `plugbay.FusedMatMul`. A constant B is packed once, when the node is prepared.

mod epilogue;
mod format;
mod grouped;
mod integer;
mod matrix;
mod microkernel;
mod pack;
mod stored;
mod streams;
#[cfg(test)]
mod tests;
mod thin;
mod tiling;

use plugbay_api::{DType, Result};

use self::epilogue::Epilogue;
pub use self::format::{Format, Widens};
pub use self::matrix::{Batch, Matrix};
pub use self::microkernel::{
    CACHE_LINE, HEIGHT, MOST_COLUMNS, Microkernel, Panels, Tiled, prefetch,
};
pub use self::pack::pack;
use self::stored::Stored;
pub use self::stored::vectors_across;
pub use self::streams::{STREAMS, abreast, read_ahead, share_panels, start_streams};
use self::thin::Thin;
use self::tiling::Finish;
pub use self::tiling::{Encoded, PRODUCTS_PER_COST, Right, multiply_and_add};
use crate::activation::Activation;
use crate::kernels::{Call, Input, Kernels, Setup, Spec, output, with_type};
use crate::machine::Machine;
use crate::simd::Simd;
use crate::weights;

pub fn register(kernels: &mut Kernels) -> Result<()> {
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
    /// Of such a B, if it is `f32`.
    format: Format,
}

impl Prepared {
    fn new(simd: Simd, setup: &Setup) -> Result<Self> {
        let (b, machine) = (setup.input(1)?, &Machine { simd, pool: setup.host() });
        let packed = b.has_data() && b.count() > 0 && b.shape().len() == 2 && b.dtype().is_float();
        let mut format = Format::F32;
        if packed && b.dtype() == DType::F32 {
            let b = Batch::of(b)?.first;
            format = stored::format_for(simd, b);
            let len = stored::stored_len(simd, format, [b.rows, b.columns]);
            stored::store(machine, format, b, weights::retain(setup, len)?);
        } else if packed {
            let (b, width) = (Batch::<f64>::of(b)?.first, f64::microkernel(simd).width);
            let memory = weights::retain(setup, pack::packed_len(b.rows, b.columns, width))?;
            pack::pack_in_parallel(machine, b, width, memory);
        }
        if packed {
            setup.consume(1);
        }
        Ok(Self { simd, packed, format })
    }

    fn multiply_doubles(&self, call: &Call) -> Result<()> {
        let b = match self.packed {
            true => Right::Packed(weights::retained(call)?),
            false => Right::Plain(Batch::of(call.input(1)?)?),
        };
        let (machine, a) = (&Machine { simd: self.simd, pool: call.host() }, call.input(0)?);
        tiling::multiply::<f64>(machine, Batch::of(a)?, b, columns(call)?, None, output(call)?);
        Ok(())
    }

    fn multiply_singles(&self, call: &Call, epilogue: Option<Epilogue>) -> Result<()> {
        let (machine, y) = (&Machine { simd: self.simd, pool: call.host() }, output(call)?);
        let (a, n) = (Batch::of(call.input(0)?)?, columns(call)?);
        let finish: Finish<f32> = &|row, columns, y| {
            epilogue.iter().for_each(|it| it.apply(self.simd, row, columns.clone(), y));
        };
        let finish = epilogue.is_some().then_some(finish);
        let stored;
        let b = if self.packed {
            let (sizes, memory) = ([a.first.columns, n], weights::retained(call)?);
            stored = Stored::new(self.simd, self.format, sizes, memory);
            if stored.are_few(a.first.rows) {
                stored.multiply_few(machine, a.first, finish, y);
                return Ok(());
            }
            stored.right()
        } else {
            let b = Batch::of(call.input(1)?)?;
            if let Some(thin) = Thin::of(a.first, b.first) {
                thin.multiply(machine, [a, b], finish, y);
                return Ok(());
            }
            Right::Plain(b)
        };
        match epilogue {
            Some(epilogue) => epilogue.multiply(machine, (a, b, n), y),
            None => tiling::multiply(machine, a, b, n, None, y),
        }
        Ok(())
    }
}

/// Of the product.
fn columns(call: &Call) -> Result<usize> {
    Ok(call.describe_output(0)?.shape().last().map_or(1, |&n| n as usize))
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
