//! `QLinearMatMul`: the sums of `MatMulInteger`, and one pass that quantises them. A constant B is
//! packed once.

use plugbay_api::{DType, Result};

use super::{BYTES, Requantizer, bytes, flip};
use crate::kernels::{Call, Kernels, Node, Setup, Spec, output};
use crate::machine::Machine;
use crate::matmul::{Batch, Matrix, Right, Side, multiply};
use crate::simd::Simd;
use crate::weights;

/// The inputs A and B. The zero point of each is two further on.
const A: usize = 0;
const B: usize = 3;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        Spec::new("QLinearMatMul", BYTES),
        move |setup| Ok((simd, prepack(simd, setup)?)),
        |&(simd, packed), call| compute(&Machine { simd, pool: call.host() }, packed, call),
    )
}

/// A or B, at this position in the batch.
fn side<'a>(node: &Node<'a>, input: usize, index: usize) -> Result<Side<'a>> {
    let matrix = Batch::<u8>::of(node.input(input)?)?.matrix(index);
    let values = if input == A { matrix } else { matrix.transposed() };
    let zeros = bytes(node.input(input + 2)?)?;
    let row_stride = isize::from(zeros.len() > 1);
    let zero_points = Some(Matrix { row_stride, ..Matrix::dense(zeros, values.rows, 1) });
    Ok(Side { values, zero_points, flip: flip(node.input(input)?) })
}

/// Whether B was consumed, and lies packed in the retained memory.
fn prepack(simd: Simd, setup: &Setup) -> Result<bool> {
    let b = setup.input(B)?;
    let packs = b.has_data() && b.shape().len() == 2 && setup.input(B + 2)?.has_data();
    if packs {
        let b = side(setup, B, 0)?;
        b.pack(&Machine { simd, pool: setup.host() }, weights::retain(setup, b.packed_len(simd))?);
        setup.consume(B as u32);
    }
    Ok(packs)
}

fn compute(machine: &Machine, is_packed: bool, call: &Call) -> Result<()> {
    let last = |shape: &[i64]| shape.last().map_or(1, |&size| size as usize);
    let (n, y) = (last(call.describe_output(0)?.shape()), output::<u8>(call)?);
    let requantizer = Requantizer::new(call, n)?;
    if call.input(A)?.count() == 0 {
        y.fill(requantizer.zero as u8);
        return Ok(());
    }
    let (m, pairs) = (side(call, A, 0)?.values.rows, last(call.input(A)?.shape()).div_ceil(2));
    let scratch = |count| call.scratch(DType::I32, count)?.values::<i32>();
    let (wide, sums) = (scratch(m * pairs)?, scratch(m * n)?);
    let panels =
        if is_packed { &mut [] } else { scratch(side(call, B, 0)?.packed_len(machine.simd))? };
    for (index, y) in y.chunks_mut(m * n).enumerate() {
        side(call, A, index)?.widen(machine, wide);
        let b = if is_packed {
            weights::retained(call)?
        } else {
            side(call, B, index)?.pack(machine, panels);
            &*panels
        };
        multiply(machine, Matrix::dense(wide, m, pairs).into(), Right::Packed(b), n, None, sums);
        machine.for_rows(y, n, 2 * m * n, &|first, y| {
            machine.simd.run(
                #[inline(always)]
                |_| {
                    for (y, sums) in y.chunks_mut(n).zip(sums[first * n..].chunks(n)) {
                        let factors = requantizer.factors.iter().copied();
                        requantizer.apply(sums.iter().copied().zip(factors), y);
                    }
                },
            );
        });
    }
    Ok(())
}
